"""The divergence between two fused heads, a chunk of rows at a time.

If a chunk's kept tokens are few, only their logits are computed for the teacher, and backward is sparse.
Otherwise the products are dense, and backward recomputes both sides' logits unless replayed sets list them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.ragged import Listing, find_kept, list_columns, put, take
from ...result import shaped
from ...search import search
from .. import divergence, scoring
from ..autograd import first_order, restore, save
from ..call import Call
from ..divergence import Listed, pair_of, weighted
from .products import Entries, Projection, occupied, sum_gradients
from .schedule import Rows, cut, select


class _Chunk(NamedTuple):
    numbers: Tensor  # of its rows
    table: Tensor
    listed: Listed | None = None
    tokens: int | None = None  # how many are listed, if backward is sparse


def score_heads(call: Call) -> Tensor:
    assert call.head is not None
    with torch.autocast(call.head.weight.device.type, enabled=False):
        return _TwoHeads.apply(*call.head.tensors, call)


def _compare(call: Call, rows: Rows, student: Projection, teacher: Projection) -> tuple[Tensor, _Chunk]:
    """`call` has only the chunk's rows."""
    table = divergence.open_rows(call)
    sides = [(each, each.rows(rows.numbers)) for each in (student, teacher)]

    def from_list(listing: Listing, count: int | None) -> tuple[Tensor, _Chunk]:
        """Both sides are computed alike, so that equal heads give equal logits: sparsely, given a `count`."""
        values = (
            take(side.dense(hidden), listing.row, listing.columns)
            if count is None
            else side.sparse(hidden, listing, count)
            for side, hidden in sides
        )
        listed = Listed(torch.ones_like(rows.numbers, dtype=torch.bool), listing, pair_of(call, *values))
        return divergence.compare(call, table, None, listed), _Chunk(rows.numbers, table, listed, count)

    if call.kept is not None:
        listing = divergence.list_replayed(call, table)[1]
        return from_list(listing, None if rows.projected else int((listing.columns >= 0).sum()))
    logits = student.dense(sides[0][1])
    if call.plan.filters:
        bound = scoring.bind(call.backend, call.shard, logits)
        scores = search(bound, call.query)
        divergence.apply_filters(call, table, bound, scores)
        if (scores.results.num_kept.sum() <= rows.sparse_limit) & divergence.is_filtered(call).all():
            row, column = find_kept(bound, scores)
            return from_list(list_columns(row, column, torch.full_like(rows.numbers, -1)), len(row))
    dense = pair_of(call, logits, teacher.dense(sides[1][1]))
    return divergence.compare(call, table, dense, None), _Chunk(rows.numbers, table)


class _TwoHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        assert call.head is not None and call.teacher is not None and call.teacher.head is not None
        heads, pair = (call.head, call.teacher.head), pair_of(call, call.logits, call.teacher.logits)
        student, teacher = (Projection(head, call.shard.columns) for head in heads)
        out, chunks = weight.new_zeros(len(call.targets), dtype=pair.compute), []
        for rows in cut(call, call.head, edited=False):
            values, chunk = _compare(select(call, rows, rows.replayed > 0), rows, student, teacher)
            out[rows.numbers] = values
            chunks += [chunk] if any(ctx.needs_input_grad) else []
        broken = out.isnan().view(hidden.shape[:-1])
        save(ctx, (heads, chunks, broken if broken.any() else None))
        ctx.shard, ctx.pair = call.shard, pair
        return shaped(out, hidden.shape[:-1])

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor | None, ...]:
        (head, teacher_head), chunks, broken = restore(ctx, tensors)
        student, teacher = (Projection(each, ctx.shard.columns) for each in (head, teacher_head))
        upstream = upstream.flatten()

        def of_tiles(chunk: _Chunk, listed: Listed) -> Tensor:
            """The gradient of the listed tokens' products."""
            logits, table = listed.pair.student, weighted(chunk.table, upstream[chunk.numbers])
            grad = listed.pair.gradient(listed.per_tile(table), torch.empty_like(logits))
            return student.backward(grad, logits.clone())  # which may overwrite them

        def sparse(chunk: _Chunk) -> Entries:
            assert chunk.listed is not None and chunk.tokens is not None
            slots, row, column = occupied(chunk.listed.listing, chunk.tokens)
            grad = of_tiles(chunk, chunk.listed).take(slots)
            return Entries(chunk.numbers, row.int(), column, grad, grad.is_cpu)

        def dense(chunk: _Chunk) -> tuple[Tensor, Tensor, Tensor]:
            hidden = student.rows(chunk.numbers)
            if chunk.listed is not None:
                listing, grad = chunk.listed.listing, hidden.new_zeros((len(hidden), ctx.shard.columns))
                put(grad, listing.row, listing.columns, of_tiles(chunk, chunk.listed))
                return chunk.numbers, hidden, grad
            logits = student.dense(hidden)
            pair = ctx.pair._replace(student=logits, teacher=teacher.dense(teacher.rows(chunk.numbers)))
            capped = head.softcap is not None  # Its gradient needs the logits.
            grad = torch.empty_like(logits) if capped else logits
            pair.gradient(weighted(chunk.table, upstream[chunk.numbers]), grad)
            return chunk.numbers, hidden, student.backward(grad, logits)

        parts = (
            (sparse(chunk) for chunk in chunks if chunk.tokens is not None),
            (partial(dense, chunk) for chunk in chunks if chunk.tokens is None),
        )
        return *sum_gradients(head, (student, teacher), ctx.needs_input_grad, *parts, broken, ctx.shard), None
