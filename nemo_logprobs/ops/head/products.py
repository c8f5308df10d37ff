"""The head's products with the weight: dense for a chunk of rows, or sparse for listed tokens.

No sum uses atomics, so the results are deterministic.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ...distributed.shard import Shard
from ...kernels.keys import FORMATS
from ...kernels.pages import prefer_huge_pages
from ...kernels.ragged import Listing, unravel
from ..call import Head

CPU_SLAB, DEVICE_SLAB = 1 << 18, 1 << 22  # the weight is processed in slabs of this many elements
CPU_PRODUCT = 1 << 22  # the most logits at once, since a CPU without 16-bit arithmetic copies them to float32

# Whether CUDA's mm gives a 16-bit product in float32, and whether its addmm adds one to a float32 sum.
MIXED_MM = torch.version.cuda is not None and torch.__version__ >= "2.8"
MIXED_ADDMM = torch.version.cuda is not None and torch.__version__ >= "2.11"


class Entries(NamedTuple):
    """A chunk's sparse gradient."""

    numbers: Tensor  # of its rows
    row: Tensor  # for each token, as are the rest: an index into `numbers`, ascending
    column: Tensor
    grad: Tensor
    free_to_read: bool  # whether the host can read tensors without waiting for a device


class Projection:
    """From hidden states to logits, rounded as `linear`, `tanh(x / cap) * cap` and `* scale` would be.

    `dense` and `sparse` give logits in the head's `dtype`, and `backward` takes their gradient.
    """

    def __init__(self, head: Head, columns: int) -> None:
        """Rows of the weight from `columns` on are padding, and are never read."""
        self.hidden, self.weight = torch.atleast_2d(head.hidden.detach()), head.weight.detach()[:columns]
        self.bias = None if head.bias is None else head.bias.detach()[:columns]
        self.softcap, self.scale = head.softcap, head.logit_scale
        self.dtype, self.compute = head.dtype, FORMATS[head.dtype].compute
        self.slab = max((CPU_SLAB if self.weight.is_cpu else DEVICE_SLAB) // self.weight.shape[1], 1)
        self.release()

    def release(self) -> None:
        """Let the logits' buffer go."""
        self._buffer = self.weight.new_empty((0, len(self.weight)), dtype=self.dtype)

    def rows(self, numbers: Tensor) -> Tensor:
        return self.hidden[unravel(numbers, self.hidden)]

    def dense(self, hidden: Tensor, sizes: list[int] | None = None) -> Tensor:
        """[rows, columns], in a buffer that the next call overwrites.

        A product's last bit can depend on its shape. So backward gives the `sizes` that forward used.
        """
        if len(hidden) > len(self._buffer):
            self.release()  # so that the two don't coexist
            stride = -(-len(self.weight) // 8) * 8  # cuBLAS's fast kernels need aligned rows
            self._buffer = prefer_huge_pages(self.weight.new_empty((len(hidden), stride), dtype=self.dtype))
        out = self._buffer[: len(hidden), : len(self.weight)]
        for rows, part in zip(hidden.split(sizes or len(out)), out.split(sizes or len(out)), strict=True):
            self._linear(rows, part)
        return self._cap_and_scale(out)

    def sparse(self, hidden: Tensor, listing: Listing, count: int) -> Tensor:
        """The logits of the `count` listed tokens, with -inf in the empty slots."""
        slots, row, column = occupied(listing, count)
        hidden, dots = hidden.to(self.compute), self.weight.new_empty(len(row), dtype=self.compute)
        for rows, columns, out in zip(*(each.split(self.slab) for each in (row, column, dots)), strict=True):
            terms = hidden.index_select(0, rows).mul_(self.weight.index_select(0, columns))
            torch.sum(terms, 1, out=out)
        if self.bias is not None:
            dots += self.bias[column]
        values = self.weight.new_full(listing.columns.shape, -math.inf, dtype=self.dtype)
        values.view(-1)[slots] = self._cap_and_scale(dots.to(values.dtype))
        return values

    def backward(self, grad: Tensor, logits: Tensor) -> Tensor:
        """From the logits' gradient to the product's, in the weight's dtype, as `sum_gradients` takes it.

        It overwrites `grad`. Only with a soft cap does it read `logits`, and then it overwrites them too.
        """
        if self.scale is not None:
            grad.mul_(self.scale)
        if self.softcap is not None:
            tanh = logits.div_(self.softcap * (self.scale or 1))
            torch.ops.aten.tanh_backward.grad_input(grad, tanh, grad_input=grad)
        return _cast(grad, self.weight.dtype)

    def _linear(self, hidden: Tensor, out: Tensor) -> None:
        if out.dtype == hidden.dtype:
            bounded = out.is_cpu and out.dtype != self.compute
            size = max(CPU_PRODUCT // max(len(out), 1), self.slab) if bounded else max(len(self.weight), 1)
            for first in range(0, len(self.weight), size):
                slab, part = self.weight[first : first + size].T, out[:, first : first + size]
                if self.bias is None:
                    torch.mm(hidden, slab, out=part)
                else:
                    torch.addmm(self.bias[first : first + size], hidden, slab, out=part)
            return
        if out.is_cuda and MIXED_MM:
            torch.mm(hidden, self.weight.T, out_dtype=out.dtype, out=out)
        else:  # in float32, with a copy of only a slab of the weight
            hidden, size = hidden.to(out.dtype), 4 * self.slab
            for slab, part in zip(self.weight.split(size), out.split(size, 1), strict=True):
                torch.mm(hidden, slab.to(out.dtype).T, out=part)
        if self.bias is not None:
            out += self.bias

    def _cap_and_scale(self, logits: Tensor) -> Tensor:
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale is None else logits.mul_(self.scale)


def sum_gradients(
    head: Head,
    projections: Sequence[Projection],
    needed: tuple[bool, ...],
    sparse: Iterable[Entries],
    dense: Iterable[Callable[[], tuple[Tensor, Tensor, Tensor]]],
    broken: Tensor | None,
    shard: Shard,
) -> list[Any]:
    """The gradients of the head's three tensors, from chunks that are computed as they are asked for.

    A `dense` chunk gives its rows' numbers, their hidden states, and the gradient of their product. The first
    of the `projections` is the head's own.
    """
    with torch.autocast(head.weight.device.type, enabled=False):
        totals = _Gradients(head, projections[0], needed[:3], list(sparse))
        for chunk in dense:
            totals.widen()
            totals.add_dense(*chunk())
    for projection in projections:  # before the weight's gradient takes its memory
        projection.release()
    grads = totals.finish(broken)
    if grads[0] is not None and head.reduce_hidden_grad:
        shard.sum(grads[0])
    return grads


class _Gradients:
    """Sums the chunks' gradients for the hidden states, and in float32 or better for the weight and bias."""

    def __init__(
        self, head: Head, projection: Projection, needed: tuple[bool, ...], sparse: list[Entries]
    ) -> None:
        """Starts with the `sparse` chunks, whose weight gradient is a single sparse product."""
        self.head, self.weight, self.slab = head, projection.weight, 4 * projection.slab
        self.compute, hidden = projection.compute, projection.hidden
        self.of_hidden = self.of_weight = self.of_bias = None
        if sparse and (needed[1] or needed[2]):
            row, starts, grad = _by_column(sparse, len(head.weight))
            if needed[1]:
                sums = self._sums_by_slabs if sparse[0].free_to_read else _sums
                self.of_weight = sums(hidden.flatten(0, -2).contiguous(), row, starts, grad)
            if needed[2]:
                ones = hidden.new_ones((hidden.shape[:-1].numel(), 1), dtype=self.compute)
                self.of_bias = _sums(ones, row, starts, grad.to(self.compute))[:, 0]
            del row, grad
        else:
            self.of_weight = _zeros(hidden, head.weight.shape, self.compute) if needed[1] else None
            self.of_bias = _zeros(hidden, head.weight.shape[:1], self.compute) if needed[2] else None
        if needed[0]:
            self.of_hidden = _zeros(hidden, head.hidden.shape, hidden.dtype)
            for numbers, row, column, grad, _ in sparse if len(self.weight) else ():
                every_row = torch.arange(len(numbers), dtype=row.dtype, device=row.device)
                starts = torch.searchsorted(row, every_row)
                self.of_hidden.view(-1, hidden.shape[-1])[numbers] = _sums(self.weight, column, starts, grad)

    def widen(self) -> None:
        """Make the weight's sum float32, before a dense chunk takes its own memory."""
        if self.of_weight is not None:
            self.of_weight = _cast(self.of_weight, self.compute)

    def add_dense(self, numbers: Tensor, hidden: Tensor, grad: Tensor) -> None:
        if self.of_hidden is not None:
            self.of_hidden.view(-1, hidden.shape[1])[numbers] = grad @ self.weight
        if self.of_weight is not None:
            self._add_product(self.of_weight[: grad.shape[1]], grad.T, hidden)
        if self.of_bias is not None:
            for total, part in self._slabs(self.of_bias[: grad.shape[1]], grad.T):
                total += part.sum(1, dtype=self.compute)

    def finish(self, broken: Tensor | None) -> list[Any]:
        """The three gradients. The rows in `broken` make them NaN wherever a dense product would."""
        grads = [self.of_hidden, self.of_weight, self.of_bias]
        grads = [grad if grad is None else _cast(grad, self.weight.dtype) for grad in grads]
        if broken is not None:
            for grad, mask in zip(grads, (broken[..., None], broken.any(), broken.any()), strict=True):
                if grad is not None:
                    grad.masked_fill_(mask, math.nan)
        return grads

    def _add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        elif total.is_cuda and MIXED_ADDMM:
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        else:
            for some, part in self._slabs(total, left):
                some += part @ right

    def _sums_by_slabs(self, table: Tensor, index: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
        """`_sums` into huge pages. On a CPU, page faults on an ordinary output take longer than the sums."""
        out = prefer_huge_pages(table.new_empty((len(starts), table.shape[1])))
        edges = itertools.pairwise([*starts[:: self.slab].tolist(), len(index)])
        for (first, last), (some, part) in zip(edges, self._slabs(starts, out), strict=False):
            part.copy_(_sums(table, index[first:last], some - first, weights[first:last]))
        return out

    def _slabs(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(tensor.split(self.slab) for tensor in tensors), strict=True)


def occupied(listing: Listing, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` slots that hold a token, as indices into the flat tiles, and their rows and columns."""
    slots = torch.nonzero_static(listing.columns.flatten() >= 0, size=count)[:, 0]
    return slots, listing.row[slots // listing.columns.shape[1]], listing.columns.take(slots)


def _by_column(chunks: list[Entries], width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The entries in the order of their columns: their row numbers, each column's start, and their values."""
    column, order = torch.cat([chunk.column for chunk in chunks]).sort(stable=True)
    starts = torch.searchsorted(column, torch.arange(width, dtype=column.dtype, device=column.device))
    row = torch.cat([chunk.numbers[chunk.row] for chunk in chunks])[order]
    return row, starts, torch.cat([chunk.grad for chunk in chunks])[order]


def _sums(table: Tensor, index: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """A sparse matrix, whose rows begin at `starts`, times a dense one. It sums in float32 or better."""
    return embedding_bag(index, table, starts, mode="sum", per_sample_weights=weights)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    return prefer_huge_pages(torch.empty_like(tensor, dtype=dtype)).copy_(tensor)


def _zeros(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return prefer_huge_pages(like.new_empty(shape, dtype=dtype)).zero_()
