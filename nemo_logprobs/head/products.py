"""The head's products with the weight: dense for a chunk of rows, or sparse for listed tokens.

Each sum is taken in an order that the inputs fix, so the results repeat bit for bit.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..kernels.keys import FORMATS
from ..kernels.listed import Listing, unravel
from ..kernels.pages import prefer_huge_pages
from .inputs import Head

CPU_SLAB, DEVICE_SLAB = 1 << 18, 1 << 22  # elements of a temporary that is shaped like part of the weight


class Projection:
    """From hidden states to logits, rounded as `linear` and then `tanh(x / cap) * cap` would round them."""

    def __init__(self, head: Head, columns: int) -> None:
        """Rows of the weight from `columns` on are padding, and are never read."""
        self.hidden, self.weight = torch.atleast_2d(head.hidden.detach()), head.weight.detach()[:columns]
        self.bias = None if head.bias is None else head.bias.detach()[:columns]
        self.softcap, self.compute = head.softcap, FORMATS[self.weight.dtype].compute
        self.slab = max((CPU_SLAB if self.weight.is_cpu else DEVICE_SLAB) // self.weight.shape[1], 1)
        self._buffer = self.weight.new_empty((0, columns))

    def rows(self, numbers: Tensor) -> Tensor:
        return self.hidden[unravel(numbers, self.hidden)]

    def dense(self, hidden: Tensor) -> Tensor:
        """[rows, columns], in memory that the next call uses again."""
        if len(hidden) > len(self._buffer):
            self._buffer = self.weight.new_empty((0, len(self.weight)))  # so that the two don't coexist
            stride = -(-len(self.weight) // 8) * 8  # cuBLAS's fast kernels need aligned rows
            self._buffer = prefer_huge_pages(self.weight.new_empty((len(hidden), stride)))
        out = self._buffer[: len(hidden), : len(self.weight)]
        if self.bias is None:
            return self._cap(torch.mm(hidden, self.weight.T, out=out))
        return self._cap(torch.addmm(self.bias, hidden, self.weight.T, out=out))

    def sparse(self, hidden: Tensor, listing: Listing) -> Tensor:
        """The logits of the listed tokens, with -inf in the empty slots."""
        slots, row, column = occupied(listing)
        hidden, dots = hidden.to(self.compute), self.weight.new_empty(len(row), dtype=self.compute)
        for rows, columns, out in zip(*(each.split(self.slab) for each in (row, column, dots)), strict=True):
            terms = hidden.index_select(0, rows).mul_(self.weight.index_select(0, columns))
            torch.sum(terms, 1, out=out)
        if self.bias is not None:
            dots += self.bias[column]
        values = self.weight.new_full(listing.columns.shape, -math.inf)
        values.view(-1)[slots] = self._cap(dots.to(values.dtype))
        return values

    def uncap(self, grad: Tensor, logits: Tensor) -> Tensor:
        """Turns the gradient of capped logits into that of the product. It overwrites both."""
        if self.softcap is not None:
            torch.ops.aten.tanh_backward.grad_input(grad, logits.div_(self.softcap), grad_input=grad)
        return grad

    def _cap(self, logits: Tensor) -> Tensor:
        return logits if self.softcap is None else logits.div_(self.softcap).tanh_().mul_(self.softcap)


class Gradients:
    """Sums the chunks' gradients for the hidden states, and in float32 or better for the weight and bias."""

    def __init__(
        self, head: Head, projection: Projection, needed: tuple[bool, ...], touched: Tensor | None
    ) -> None:
        """`touched` is a mask of the columns that will get a gradient, or None for all of them."""
        self.head, self.weight, self.slab = head, projection.weight, projection.slab
        self.compute, width = projection.compute, len(head.weight)
        # A float32 sum for a 16-bit weight is scratch, so it has only the rows that are touched.
        self.touched = None if touched is None or self.compute == self.weight.dtype else touched
        self.places = None if self.touched is None else self.touched.cumsum(0) - 1
        rows = width if self.touched is None else int(self.touched.sum())
        hidden_size, like = self.weight.shape[1], self.weight
        self.of_hidden = _zeros(like, head.hidden.shape, like.dtype) if needed[0] else None
        self.of_weight = _zeros(like, (rows, hidden_size), self.compute) if needed[1] else None
        self.of_bias = _zeros(like, (width,), self.compute) if needed[2] else None

    def add_dense(self, numbers: Tensor, hidden: Tensor, grad: Tensor) -> None:
        if self.of_hidden is not None:
            self.of_hidden.view(-1, hidden.shape[1])[numbers] = grad @ self.weight
        for start in range(0, grad.shape[1], 4 * self.slab):
            part = grad[:, start : start + 4 * self.slab]
            columns = slice(start, start + part.shape[1])
            if self.of_weight is not None and hidden.dtype == self.compute:
                self.of_weight[columns].addmm_(part.T, hidden)
            elif self.of_weight is not None:
                self.of_weight[columns] += part.T @ hidden
            if self.of_bias is not None:
                self.of_bias[columns] += part.sum(0, dtype=self.compute)

    def add_sparse(self, numbers: Tensor, hidden: Tensor, row: Tensor, column: Tensor, grad: Tensor) -> None:
        """`row`, which ascends, `column` and `grad` have an entry for each token."""
        if not len(row):
            return
        if self.of_hidden is not None:
            starts = torch.searchsorted(row, torch.arange(len(hidden), device=row.device))
            self.of_hidden.view(-1, hidden.shape[1])[numbers] = _sums(self.weight, column, starts, grad)

        column, order = column.sort(stable=True)
        columns, counts = column.unique_consecutive(return_counts=True)
        row, grad, starts = row[order], grad[order].to(self.compute), counts.cumsum(0) - counts
        if self.of_bias is not None:
            self.of_bias[columns] += _sums(grad.new_ones((len(hidden), 1)), row, starts, grad)[:, 0]
        if self.of_weight is not None:
            hidden, places = hidden.to(self.compute), columns if self.places is None else self.places[columns]
            edges = [*starts[:: self.slab].tolist(), len(row)]
            for i, (some, first) in enumerate(
                zip(places.split(self.slab), starts.split(self.slab), strict=True)
            ):
                span = slice(edges[i], edges[i + 1])
                self.of_weight.index_add_(0, some, _sums(hidden, row[span], first - span.start, grad[span]))

    def finish(self, broken: Tensor) -> list[Any]:
        """The three gradients. The rows in `broken` make them NaN wherever a dense product would."""
        dtype, of_weight = self.weight.dtype, self.of_weight
        if of_weight is not None and of_weight.dtype != dtype:
            whole = prefer_huge_pages(self.weight.new_empty(self.head.weight.shape))
            if self.touched is None:
                whole.copy_(of_weight)
            else:
                whole.zero_()
                columns = self.touched.nonzero()[:, 0]
                for some, sums in zip(columns.split(self.slab), of_weight.split(self.slab), strict=True):
                    whole.index_copy_(0, some, sums.to(dtype))
            of_weight = whole
        grads = [self.of_hidden, of_weight, None if self.of_bias is None else self.of_bias.to(dtype)]
        if broken.any():
            masks = broken.view(*self.head.hidden.shape[:-1], 1), broken.any(), broken.any()
            grads = [
                g if g is None else g.masked_fill_(m, math.nan) for g, m in zip(grads, masks, strict=True)
            ]
        return grads


def occupied(listing: Listing) -> tuple[Tensor, Tensor, Tensor]:
    """The slots that hold a token, as indices into the flattened pieces, and each one's row and column."""
    slots = (listing.columns.flatten() >= 0).nonzero()[:, 0]
    return slots, listing.row[slots // listing.columns.shape[1]], listing.columns.take(slots).long()


def _sums(table: Tensor, index: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """A sparse matrix, whose rows begin at `starts`, times a dense one. It sums in float32 or better."""
    return embedding_bag(index, table, starts, mode="sum", per_sample_weights=weights)


def _zeros(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return prefer_huge_pages(like.new_empty(shape, dtype=dtype)).zero_()
