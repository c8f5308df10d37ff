"""`gather_logprobs` through the fused head, a chunk of rows at a time. Backward recomputes the logits."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import kernels
from .. import selection
from ..autograd import first_order, restore, save
from ..call import Call
from .products import Projection, sum_gradients
from .schedule import cut, select


def gather_from_head(call: Call) -> Tensor:
    """[rows, n]: the logprobs of `call.ids`."""
    assert call.head is not None
    with torch.autocast(call.head.weight.device.type, enabled=False):
        return _GatherFromHead.apply(*call.head.tensors, call)


class _GatherFromHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        assert call.head is not None and call.ids is not None
        projection, chunks = Projection(call.head, call.shard.columns), []
        out = weight.new_zeros(call.ids.shape, dtype=projection.compute)
        for rows in cut(call, call.head, edited=False):
            logits = projection.dense(projection.rows(rows.numbers))
            part = dataclasses.replace(select(call, rows, with_sets=False), logits=logits)
            _, out[rows.numbers], _, gathered = selection.gather(part, call.ids[rows.numbers])
            chunks.append((rows.numbers, gathered))
        broken = out.isnan().any(1).view(hidden.shape[:-1])
        save(ctx, (call.head, chunks, broken if broken.any() else None))
        ctx.backend, ctx.shard = kernels.for_logits(call.backend, call.logits), call.shard
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor | None, ...]:
        head, chunks, broken = restore(ctx, tensors)
        projection = Projection(head, ctx.shard.columns)

        def dense(numbers: Tensor, gathered: selection.Gathered) -> tuple[Tensor, Tensor, Tensor]:
            hidden = projection.rows(numbers)
            bound = ctx.backend(projection.dense(hidden), ctx.shard)
            bound.find_block_max()
            grad = selection.gather_gradient(bound, gathered, upstream[numbers], inplace=head.softcap is None)
            return numbers, hidden, projection.backward(grad, bound.logits)

        parts = (partial(dense, *chunk) for chunk in chunks)
        return *sum_gradients(head, [projection], ctx.needs_input_grad, (), parts, broken, ctx.shard), None
