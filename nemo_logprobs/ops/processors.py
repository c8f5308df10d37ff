"""Scoring after logits processors: penalties, a bias and masks."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..edits import Edits, History, Index, ProcessorInputs, validate
from ..kept import KeptSets, gather
from ..kernels import choose
from ..kernels.edits import Processors
from ..kernels.state import Results, Upstream
from ..result import shaped
from ..sampling import IGNORE_INDEX
from .autograd import readable
from .call import SMALL_BYTES, Call
from .operation import Operation, Outputs, ScoreLogits, Searched, TargetLogprobs
from .processor_tables import Place, Prepared

CACHED_BYTES = 8 << 20  # A copy this small stays in a CPU's last-level cache from one kernel to the next.


def edited_rows(logits: Tensor, rows: Index, edits: Edits, history: History, vocab_start: int = 0) -> Tensor:
    """An edited copy of `logits[rows]`, with no gradient. `history` is that of those rows."""
    given = logits.detach()[rows]
    place = Place(vocab_start, given.shape[1], given.dtype, given.device, divided_by=1.0)
    prepared = _prepared(_Same(edits), place, None)
    backend = choose(None, given.device.type, given.dtype)
    return prepared.for_rows(backend, history, torch.ones_like(history.end, dtype=torch.bool)).edit(given)


def processors_for(call: Call, processor_inputs: ProcessorInputs) -> Processors:
    edits, history, divided_by = processor_inputs
    if call.vocab_size is None:
        raise ValueError(
            "With check=False, edits to plain shards need vocab_size to check their ids. Pass it."
        )
    logits, shard = call.logits, call.shard
    width = logits.shape[-1] if call.head is None else shard.columns
    place = Place(shard.start, width, logits.dtype, logits.device, divided_by)
    prepared = _prepared(_Same(edits), place, call.vocab_size)
    backend = choose(call.backend, logits.device.type, logits.dtype)
    return prepared.for_rows(backend, history, call.targets != IGNORE_INDEX)


def score_edited(call: Call, processors: Processors) -> Results:
    """Scores each row after the logits processors. The unfiltered results are those of the raw logits."""
    if not call.plan.unfiltered:
        return Results(*ScoreLogits.apply(call.logits, call, _EditedLogprobs(call, processors)))

    call = dataclasses.replace(call, logits=readable(call.logits), inplace_backward=False)
    raw = dataclasses.replace(call, plan=call.plan.without_filters()._replace(token_rank=False), kept=None)
    # This comes first so that its backward runs last, once the processed copy has been freed.
    of_raw = Results(*ScoreLogits.apply(call.logits, raw, TargetLogprobs(raw)))
    return score_edited(call.with_plan(call.plan._replace(unfiltered=False)), processors).with_unfiltered(
        of_raw
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Same:
    """A cache key that compares `Edits` by identity. By value, each call would read all their ids."""

    edits: Edits

    def __hash__(self) -> int:
        return id(self.edits)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.edits is self.edits


@functools.lru_cache(maxsize=16)
def _prepared(same: _Same, place: Place, vocab_size: int | None) -> Prepared:
    """Given `vocab_size`, it validates the edits first."""
    if vocab_size is not None:
        validate(same.edits, vocab_size)
    return Prepared(same.edits, place)


class _EditedLogprobs(Operation):
    """Searches a processed copy of the rows, a chunk at a time. Backward remakes the blocks it needs."""

    def __init__(self, call: Call, processors: Processors) -> None:
        super().__init__(call)
        self.processors, self.of_copy = processors, TargetLogprobs(call)
        count, itemsize = len(call.targets), processors.dtype.itemsize
        half = max(math.ceil(count * call.logits.dtype.itemsize / itemsize / 2), 1)  # of the logits' bytes
        cached = max(CACHED_BYTES // max(call.logits.shape[-1] * itemsize, 1), 1)
        piece_rows = min(half, cached) if call.logits.is_cpu else half

        # Forward searches a chunk at a time, and backward cuts each chunk into pieces.
        if call.kept is not None:  # A chunk's sets can't be cut.
            chunk_rows = piece_rows = half
        elif call.group is None and call.logits.is_cpu:
            chunk_rows = piece_rows
        elif count * call.even_width * itemsize <= SMALL_BYTES:  # Each search has launches and collectives.
            chunk_rows = max(count, 1)
        else:
            chunk_rows = half
        self.spans, self.piece_rows = _spans(count, chunk_rows), piece_rows

    def forward(self, call: Call) -> tuple[Outputs, list[Searched]]:
        buffer, results, chunks = self.processors.new_rows(self.spans[0].stop), [], []
        for span, part in zip(self.spans, _parts(call, self.spans), strict=True):
            part.logits = self.processors.select(span).edit(call.logits, span.start, buffer)
            part.backend = self.processors.backend
            found, searched = self.of_copy.forward(part)
            results.append(found)
            chunks.append(searched)
        rows = call.logits.shape[:-1]
        joined = [
            None if parts[0] is None else shaped(torch.cat(parts), rows)
            for parts in zip(*results, strict=True)
        ]
        return joined, chunks

    def backward(self, logits: Tensor, saved: list[Searched], upstream: Outputs, out: Tensor) -> None:
        """In pieces, which here cost no collectives, and leave room for the gradient."""
        flat, buffer = Upstream.of(upstream).map(torch.flatten), self.processors.new_rows(self.piece_rows)
        for span, (block_max, state, sets) in zip(self.spans, saved, strict=True):
            of_chunk, grads = self.processors.select(span), flat.map(operator.itemgetter(span))
            if sets is None:
                of_chunk = of_chunk.for_gradient(block_max, state, self.shard.columns)
            for piece in _spans(len(state), self.piece_rows):
                processors, start = of_chunk.select(piece), span.start + piece.start
                edited = processors.edit(logits, start, buffer)
                searched = Searched(block_max[piece], state[piece], sets)
                self.of_copy.backward(edited, searched, grads.map(operator.itemgetter(piece)), out=edited)
                processors.backward(edited, logits, out, start)


def _spans(count: int, rows: int) -> list[slice]:
    return [slice(start, min(start + rows, count)) for start in range(0, max(count, 1), rows)]


def _parts(call: Call, spans: list[slice]) -> Iterator[Call]:
    """The call on each span of rows. With kept sets it waits for the device once."""
    sets: Iterable[KeptSets | None] = [None] * len(spans)
    if call.kept is not None:
        offsets = call.kept.offsets
        sizes = torch.stack([offsets[span.stop] - offsets[span.start] for span in spans]).tolist()
        sets = (gather(call.kept, span, size) for span, size in zip(spans, sizes, strict=True))
    for span, kept in zip(spans, sets, strict=True):
        yield call.select(span, kept)
