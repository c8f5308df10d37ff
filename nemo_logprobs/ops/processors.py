"""Scoring after logits processors: penalties, a bias and masks."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..edits import Edits, History, Index, validate
from ..kept import KeptSets, gather
from ..kernels.edits import Editor
from ..kernels.pages import prefer_huge_pages
from ..kernels.state import Results, Upstream
from ..result import shaped
from ..sampling import IGNORE_INDEX
from . import replay, scoring
from .autograd import first_order, restore, save
from .call import Call
from .head.function import score_head
from .processor_tables import Place, Prepared


def edited_rows(logits: Tensor, rows: Index, edits: Edits, history: History, vocab_start: int = 0) -> Tensor:
    """An edited copy of `logits[rows]`, with no gradient. `history` is that of those rows."""
    given = logits.detach()[rows]
    place = Place(vocab_start, given.shape[1], given.dtype, given.device, divided_by=1.0)
    prepared = _prepared(_Same(edits), place, None)
    backend = kernels.choose(None, given.device.type, given.dtype)
    return prepared.editor(backend, history, torch.ones_like(history.end, dtype=torch.bool)).edit(given)


def score_edited(call: Call) -> Results:
    """Scores each row after the logits processors. The unfiltered results are those of the raw logits."""
    assert call.edits is not None
    edits, history, divided_by = call.edits
    if call.vocab_size is None:
        raise ValueError(
            "With check=False, edits to plain shards need vocab_size to check their ids. Pass it."
        )
    logits, shard = call.logits, call.shard
    width = logits.shape[-1] if call.head is None else shard.columns
    place = Place(shard.start, width, logits.dtype, logits.device, divided_by)
    prepared = _prepared(_Same(edits), place, call.vocab_size)
    backend = kernels.choose(call.backend, logits.device.type, logits.dtype)
    editor = prepared.editor(backend, history, call.targets != IGNORE_INDEX)
    if call.head is not None:
        return Results._make(score_head(call, editor))
    if not call.plan.unfiltered:
        return _score(call, editor)

    call = dataclasses.replace(call, inplace_backward=False)
    raw = dataclasses.replace(call, plan=call.plan.without_filters()._replace(token_rank=False), kept=None)
    # This comes first so that its backward runs last, once the processed copy has been freed.
    unedited = scoring.score_targets(raw)
    edited = _score(dataclasses.replace(call, plan=call.plan._replace(unfiltered=False)), editor)
    return edited._replace(
        unfiltered_logprobs=unedited.logprobs,
        unfiltered_entropy=unedited.entropy,
        logsumexp=unedited.logsumexp,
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


def _score(call: Call, editor: Editor) -> Results:
    return Results._make(_ScoreEdited.apply(call.logits, call, editor))


class _ScoreEdited(torch.autograd.Function):
    """Searches a processed copy of the rows, a chunk at a time. Backward remakes the blocks it needs."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: Call, editor: Editor) -> tuple[Tensor | None, ...]:
        backend, shard = kernels.load(editor.backend), call.shard
        # The chunks share a buffer of half the logits' bytes. All ranks use the same chunks.
        count = len(call.targets)
        size = max(math.ceil(count * logits.dtype.itemsize / editor.dtype.itemsize / 2), 1)
        spans = [slice(start, min(start + size, count)) for start in range(0, max(count, 1), size)]
        buffer, results, chunks = editor.new_rows(spans[0].stop), [], []
        for span, part in zip(spans, _parts(call, spans), strict=True):
            bound = backend(editor.select(span).edit(logits, span.start, buffer), shard)
            scores, sets = replay.forward(bound, part)
            results.append(scores.results)
            chunks.append((bound.block_max, scores.state, sets))
        save(ctx, (logits, chunks))
        ctx.set_materialize_grads(False)
        ctx.editor, ctx.spans, ctx.shard, ctx.inplace = editor, spans, shard, call.inplace_backward
        return tuple(
            None if parts[0] is None else shaped(torch.cat(parts), logits.shape[:-1])
            for parts in zip(*results, strict=True)
        )

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (logits, chunks), backend = restore(ctx, tensors), kernels.load(ctx.editor.backend)
        out = logits.detach() if ctx.inplace else prefer_huge_pages(logits.new_empty(logits.shape))
        buffer = ctx.editor.new_rows(ctx.spans[0].stop)
        flat = Upstream.of(grads).map(torch.flatten)
        for span, (block_max, state, sets) in zip(ctx.spans, chunks, strict=True):
            upstream = flat.map(operator.itemgetter(span))
            editor = ctx.editor.select(span)
            if sets is None:
                editor = editor.for_gradient(block_max, state, ctx.shard.columns)
            bound = backend(editor.edit(logits, span.start, buffer), ctx.shard, block_max)
            editor.chain(replay.backward(bound, state, sets, upstream, bound.logits), logits, out, span.start)
        if ctx.inplace:  # so that autograd refuses to use these logits again
            torch.autograd.graph.increment_version(out)
        return out, None, None


def _parts(call: Call, spans: list[slice]) -> Iterator[Call]:
    """The call on each span of rows. With kept sets it waits for the device once."""
    sets: Iterable[KeptSets | None] = [None] * len(spans)
    if call.kept is not None:
        offsets = call.kept.offsets
        sizes = torch.stack([offsets[span.stop] - offsets[span.start] for span in spans]).tolist()
        sets = (gather(call.kept, span, size) for span, size in zip(spans, sizes, strict=True))
    for span, kept in zip(spans, sets, strict=True):
        yield call.select(span, kept)
