"""Cuts the scored rows into chunks. All ranks get the same chunks, since each chunk takes collectives."""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ...kept import gather
from ...kernels.keys import FORMATS
from ...kernels.state import BLOCK
from ...sampling import IGNORE_INDEX
from ..call import Call, Head

CHUNKS, FEWEST_ROWS = 32, 512  # by default, a chunk is a 32nd of the scored rows, or 512 of them
WITH_TWO_BUFFERS = 0.75  # the share of those rows with a teacher or a soft cap, which doubles a row's memory
SPARSE_SHARE, SPARSE_FLOOR = 128, 64  # a chunk is sparse if its rows average a 128th of a shard, or 64 tokens
JOINED, LISTED_BYTES = 8, 64  # the most chunks that are merged; the temporary bytes for a listed token


class Rows(NamedTuple):
    """The rows of a chunk. Either all of them are replayed, or none is."""

    numbers: Tensor
    replayed: int  # how many ids their sets list
    sparse_limit: int  # the most kept tokens for a sparse backward. 0 with logits processors
    projected: bool  # whether forward computes all their logits, not just the listed tokens'


def cut(call: Call, head: Head, edited: bool) -> list[Rows]:
    """The replayed rows' chunks, then the searched rows'. It waits for the device once."""
    scored = call.targets != IGNORE_INDEX
    counts = torch.zeros_like(call.targets) if call.kept is None else call.kept.counts * scored
    order = ((counts == 0).int() - scored.int()).argsort(stable=True)  # replayed, recomputed, then ignored
    facts = [
        call.shard.max(counts.new_full((1,), call.shard.columns)),
        torch.stack([scored.sum(), (counts > 0).sum(), counts.new_zeros(())]),
        counts[:0] if call.kept is None else counts[order].cumsum(0),
    ]
    widest, scored_rows, replayed_rows, *offsets = torch.cat(facts).tolist()
    size = _chunk_rows(head, call.teacher and call.teacher.head, scored_rows, widest, edited)
    each = 0 if edited else max(widest // SPARSE_SHARE, SPARSE_FLOOR)

    def rows(span: range) -> Rows:
        ids = offsets[span.stop] - offsets[span.start] if span.start < replayed_rows else 0
        sparse = 0 < ids <= len(span) * each and not (call.plan.unfiltered or call.plan.token_rank)
        return Rows(order[span.start : span.stop], ids, len(span) * each, not sparse)

    chunks: list[Rows] = []
    # Rows that need no logits take far less memory, so several of their chunks may be merged.
    for span in _evenly(range(replayed_rows), size * JOINED):
        group = rows(span)
        scratch = len(span) * 6 * head.hidden.shape[-1] + (len(span) * BLOCK + group.replayed) * LISTED_BYTES
        joined = not group.projected and scratch <= size * widest * head.dtype.itemsize
        chunks += [group] if joined else map(rows, _evenly(span, size))
    return [*chunks, *map(rows, _evenly(range(replayed_rows, scored_rows), size))]


def select(call: Call, rows: Rows, with_sets: bool) -> Call:
    """The call on a chunk's rows."""
    kept = None
    if call.kept is not None and with_sets:
        kept = gather(call.kept, rows.numbers, rows.replayed)
    plan = call.plan.without_filters() if rows.replayed else call.plan
    return dataclasses.replace(call.select(rows.numbers, kept), plan=plan)


def row_bytes(head: Head, columns: int, edited: bool) -> int:
    """The temporary memory for one row's logits.

    A softcap and logits processors each need a copy, as does rounding a float32 gradient to 16 bits.
    """
    each, compute = head.dtype.itemsize, FORMATS[head.dtype].compute.itemsize
    rounded = 0 if head.dtype == head.weight.dtype else head.weight.itemsize
    return max(columns, 1) * (each * (1 if head.softcap is None else 2) + edited * (each + compute) + rounded)


def _chunk_rows(head: Head, teacher: Head | None, scored: int, widest: int, edited: bool) -> int:
    budget, scratch = head.max_scratch_bytes, row_bytes(head, widest, edited)
    least = widest * head.dtype.itemsize
    if teacher is not None:
        scratch, least = scratch + widest * teacher.dtype.itemsize, least + widest * teacher.dtype.itemsize
    if budget is None:
        share = 1 if teacher is None and head.softcap is None else WITH_TWO_BUFFERS
        return int(max(scored // CHUNKS, FEWEST_ROWS) * share)
    if budget < least:
        raise ValueError(
            f"max_scratch_bytes is {budget:,}, but one row of logits takes {least:,} bytes. Allow "
            f"some hundreds of rows, such as {scratch * FEWEST_ROWS:,} bytes, or pass None."
        )
    return max(budget // scratch, 1)


def _evenly(span: range, most: int) -> list[range]:
    """Splits `span` into the fewest near-equal parts of at `most` rows each."""
    parts = -(-len(span) // most)
    size, longer = divmod(len(span), max(parts, 1))
    edges = [span.start + i * size + min(i, longer) for i in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]
