"""The one place that chooses how the head runs: its chunks, and what forward leaves for backward.

All ranks get the same chunks, since each chunk takes collectives. A *product* is one rows x hidden size x
vocabulary matrix product. A dense head takes three.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.keys import FORMATS
from ...kernels.pages import ALIGNMENT
from ...kernels.state import BLOCK
from ...sampling import IGNORE_INDEX
from ..call import SMALL_BYTES, Call, Head
from .scorer import Scorer

CHUNKS, FEWEST_ROWS = 32, 512  # by default, a chunk is a 32nd of the scored rows, or 512 of them

# Kept tokens are listed if their rows average at most this share of a shard, or SPARSE_FLOOR. A listed token
# costs a read of 2H bytes where a dense row costs 2VH operations, and a GPU does about 200 of those a byte.
SPARSE_SHARE_CPU, SPARSE_SHARE_GPU, SPARSE_FLOOR = 128, 256, 64
SAMPLED_SHARE, SAMPLED_FLOOR = 32, 1024  # If a row may sample more tokens, the exact gradient costs less.

JOINED, LISTED_BYTES = 8, 64  # the most chunks that are merged; the temporary bytes for a listed token
NARROWEST_SLAB = 128  # columns


class Strategy(enum.Enum):
    """What forward leaves for the dense part of the gradient. Listed tokens need no dense product."""

    NO_GRADIENT = enum.auto()  # 1 product
    SAMPLE = enum.auto()  # a sparse sample of each term: 1 product
    KEEP_LOGITS = enum.auto()  # 3 products, or 2 for a frozen head
    KEEP_GRADIENT = enum.auto()  # the one term, in the logits' place: the same
    MULTIPLY = enum.auto()  # for a frozen head, each term times the weight: 1 product, and 1 for each term
    RECOMPUTE = enum.auto()  # nothing: 4 products, or 3 for a frozen head

    @property
    def forms_terms(self) -> bool:
        """Whether forward computes each term of the gradient, while the logits are at hand."""
        return self in (Strategy.SAMPLE, Strategy.KEEP_GRADIENT, Strategy.MULTIPLY)

    @property
    def keeps(self) -> bool:
        return self in (Strategy.KEEP_LOGITS, Strategy.KEEP_GRADIENT)


class Chunk(NamedTuple):
    """Some of the scored rows. Either all of them are replayed, or none is."""

    span: slice  # of the scored rows
    replayed: int  # how many ids their sets list
    projects: bool  # whether forward computes all their logits, not just the listed tokens'
    is_listed: bool = False  # whether forward has listed their kept tokens

    @property
    def rows(self) -> int:
        return self.span.stop - self.span.start


class Schedule(NamedTuple):
    strategy: Strategy
    chunks: list[Chunk]
    chunk_rows: int  # the most that fit the budget
    room: int  # how many kept tokens a row may list, on average
    samples: int  # the most tokens that a row samples for each term
    may_wait: bool


class Tiling(NamedTuple):
    """The shape of the logits that backward recomputes at a time."""

    rows: int
    columns: int


def choose(
    call: Call, scorer: Scorer, needed: tuple[bool, ...], static: bool = False
) -> tuple[Schedule, Tensor]:
    """The schedule, and the indices of the rows that it scores. It waits for the device once.

    While a CUDA graph is captured it doesn't, and scores every row. If `static`, the strategy depends on
    shapes alone, as a compiled graph needs.
    """
    total, may_wait = len(call.targets), not is_capturing(call.targets)
    if may_wait:
        row_indices, offsets, widest = _scored_rows(call, static)
    elif call.kept is None:
        row_indices, offsets, widest = torch.arange(total, device=call.targets.device), [0], call.even_width
    else:
        raise ValueError(
            "The fused head can't replay kept sets in a CUDA graph. Call it outside the capture."
        )

    schedule = for_shapes(call, scorer, needed, total if static else len(row_indices), widest, static)
    schedule = schedule._replace(may_wait=may_wait, room=schedule.room if may_wait else 0)
    chunks = _cut(call, schedule, len(row_indices), offsets, widest)
    if schedule.strategy.keeps and not all(chunk.projects for chunk in chunks):
        schedule = schedule._replace(strategy=Strategy.RECOMPUTE)
    return schedule._replace(chunks=chunks), row_indices


def for_shapes(
    call: Call, scorer: Scorer, needed: tuple[bool, ...], rows: int, widest: int, static: bool
) -> Schedule:
    """All but the chunks, for so many rows. `needed` says which of the head's tensors get a gradient."""
    head = call.head
    assert head is not None
    chunk_rows = _chunk_rows(call, scorer, rows, widest)
    room = 0
    if not scorer.is_edited:
        room = max(widest // (SPARSE_SHARE_CPU if head.weight.is_cpu else SPARSE_SHARE_GPU), SPARSE_FLOOR)
    expects_lists = room > 0 and (call.plan.filters or call.kept is not None)
    terms = len(scorer.terms(expects_lists))

    # With chunks, a 16-bit weight's gradient would be summed in float32. The logits may take that memory.
    spare_bytes = _accumulator_bytes(head, needed, widest)
    if static:  # A compiled backward may not overwrite what was saved, so it makes a copy.
        spare_bytes //= 2
    fits = rows <= chunk_rows or (terms > 0 and rows * widest * head.dtype.itemsize <= spare_bytes)
    below, samples = head.sample_grad_below, 0
    if not any(needed):
        strategy = Strategy.NO_GRADIENT
    elif below is not None and 1 / below <= max(widest * call.shard.ranks // SAMPLED_SHARE, SAMPLED_FLOOR):
        strategy, samples = Strategy.SAMPLE, min(int(1 / below) + 3, call.shard.columns)
    elif fits:
        strategy = Strategy.KEEP_GRADIENT if scorer.keeps_gradient else Strategy.KEEP_LOGITS
    elif not (needed[1] or needed[2]) and terms <= 2:
        strategy = Strategy.MULTIPLY
    else:
        strategy = Strategy.RECOMPUTE

    if strategy.forms_terms and terms > 1:  # Each term but the last needs memory beside the logits.
        each = _row_bytes(head, widest, scorer.is_edited)
        chunk_rows = max(chunk_rows * each // (each + widest * head.dtype.itemsize), 1)
    return Schedule(strategy, [], chunk_rows, room, samples, may_wait=True)


def tiling(head: Head, schedule: Schedule, needed: tuple[bool, ...], rows: int, columns: int) -> Tiling:
    """For recomputing so many rows whose gradient doesn't depend on a cutoff.

    By slabs of the vocabulary, the hidden states' gradient is summed in float32. By rows, the weight's is.
    """
    slab = schedule.chunk_rows * columns // max(rows, 1) // ALIGNMENT * ALIGNMENT
    # A slab; and for each row its hidden state, and its gradient's float32 sum and next term.
    by_slabs_bytes = rows * (
        slab * head.dtype.itemsize + head.weight.shape[1] * (4 + 2 * head.weight.itemsize)
    )
    has_accumulator = needed[1] and head.weight.itemsize == 2
    if has_accumulator and NARROWEST_SLAB <= slab < columns and by_slabs_bytes <= 2 * head.weight.nbytes:
        return Tiling(rows, slab)
    return Tiling(joined_rows(head, schedule, needed, columns), max(columns, 1))


def joined_rows(head: Head, schedule: Schedule, needed: tuple[bool, ...], columns: int) -> int:
    """How many whole rows backward may hold at once.

    Each product rewrites the weight's float32 gradient, so fewer are faster. Its 16-bit copy comes only at
    the end, so until then the logits can take that much memory without raising the peak.
    """
    each = _row_bytes(head, columns, False) + columns // BLOCK * 4 + 2 * head.weight.shape[1] * 2
    return max(_accumulator_bytes(head, needed, columns) // 2 // each, schedule.chunk_rows)


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def without_ignored_rows(call: Call) -> Call:
    """In a CUDA graph every row is projected. An ignored one may hold NaN, so it is set to zeros."""
    if call.head is None or not is_capturing(call.targets):
        return call
    is_ignored = (call.targets == IGNORE_INDEX).view(*call.head.hidden.shape[:-1], 1)
    return dataclasses.replace(
        call, head=call.head._replace(hidden=call.head.hidden.masked_fill(is_ignored, 0))
    )


def _scored_rows(call: Call, static: bool) -> tuple[Tensor, list[int], int]:
    """The scored rows, replayed ones first; the offsets of their sets; and the widest shard's columns."""
    is_ignored = call.targets == IGNORE_INDEX
    rank, to_read = is_ignored.int(), [is_ignored.sum().view(1)]
    if call.group is not None and not static:
        to_read.append(call.shard.max(call.targets.new_full((1,), call.shard.columns)))
    counts = None if call.kept is None else call.kept.counts.masked_fill(is_ignored, 0)
    order = (rank if counts is None else rank + (counts == 0)).argsort(stable=True)
    if counts is not None:
        to_read += [(counts > 0).sum().view(1), counts[order].cumsum(0)]

    numbers = iter(torch.cat(to_read).tolist())
    scored = len(order) - next(numbers)
    widest = call.even_width if call.group is None or static else next(numbers)
    replayed = next(numbers, 0)
    return order[:scored], [0, *itertools.islice(numbers, replayed)], widest


def _cut(call: Call, schedule: Schedule, scored: int, offsets: list[int], widest: int) -> list[Chunk]:
    """The replayed rows' chunks, then the searched rows'."""
    assert call.head is not None
    size, replayed = schedule.chunk_rows, len(offsets) - 1
    needs_whole_rows = call.plan.unfiltered or call.plan.token_rank

    def chunk(span: range) -> Chunk:
        ids = offsets[span.stop] - offsets[span.start] if span.start < replayed else 0
        is_sparse = 0 < ids <= len(span) * schedule.room
        return Chunk(slice(span.start, span.stop), ids, projects=needs_whole_rows or not is_sparse)

    chunks: list[Chunk] = []
    # Rows that need no logits take far less memory, so several of their chunks may be merged.
    for span in _evenly(range(replayed), size * JOINED):
        merged = chunk(span)
        scratch = (
            len(span) * 6 * call.head.hidden.shape[-1] + (len(span) * BLOCK + merged.replayed) * LISTED_BYTES
        )
        fits = not merged.projects and scratch <= size * widest * call.head.dtype.itemsize
        chunks += [merged] if fits else map(chunk, _evenly(span, size))
    return [*chunks, *map(chunk, _evenly(range(replayed, scored), size))]


def _accumulator_bytes(head: Head, needed: tuple[bool, ...], columns: int) -> int:
    """The size of the weight's float32 gradient, if a budget doesn't forbid using that memory otherwise."""
    if head.max_scratch_bytes is not None or head.weight.itemsize > 2 or not needed[1]:
        return 0
    return 4 * columns * head.weight.shape[1]


def _row_bytes(head: Head, columns: int, is_edited: bool) -> int:
    """The temporary memory for one row's logits.

    A soft cap and logits processors each need a copy, as does rounding a float32 gradient to 16 bits.
    """
    each = head.dtype.itemsize * (1 if head.softcap is None else 2)
    if is_edited:
        each += head.dtype.itemsize + FORMATS[head.dtype].compute.itemsize
    if head.dtype != head.weight.dtype:
        each += head.weight.itemsize
    return max(columns, 1) * each


def _chunk_rows(call: Call, scorer: Scorer, rows: int, widest: int) -> int:
    head, teacher = call.head, call.teacher and call.teacher.head
    assert head is not None
    of_teacher = 0 if teacher is None else widest * teacher.dtype.itemsize
    scratch = _row_bytes(head, widest, scorer.is_edited) + of_teacher
    if head.max_scratch_bytes is None:
        by_rows = max(rows // CHUNKS, FEWEST_ROWS)  # An int() here would compile again for each batch size.
        if teacher is not None or head.softcap is not None:  # Either doubles a row's memory.
            by_rows = by_rows * 3 // 4
        return by_rows if head.weight.is_cpu else max(by_rows, SMALL_BYTES // scratch)
    least = widest * head.dtype.itemsize + of_teacher
    if head.max_scratch_bytes < least:
        raise ValueError(
            f"max_scratch_bytes is {head.max_scratch_bytes:,}, but one row of logits takes {least:,} bytes. "
            f"Allow some hundreds of rows, such as {scratch * FEWEST_ROWS:,} bytes, or pass None."
        )
    return max(head.max_scratch_bytes // scratch, 1)


def _evenly(span: range, most: int) -> list[range]:
    """Splits `span` into the fewest near-equal parts of at `most` rows each."""
    parts = -(-len(span) // most)
    size, longer = divmod(len(span), max(parts, 1))
    edges = [span.start + i * size + min(i, longer) for i in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]
