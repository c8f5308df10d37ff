"""From the gradient of the head's product to those of its hidden states, weight and bias."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ...kernels.pages import prefer_huge_pages
from ..call import Head
from .listed import Listed
from .projection import Projection

MIXED_ADDMM = torch.version.cuda is not None and torch.__version__ >= "2.11"
"""Whether CUDA's addmm adds a 16-bit product to a float32 sum."""


class Gradients:
    """The three sums. Where one has several terms, it is kept in float32 or better."""

    def __init__(self, head: Head, projection: Projection, needed: tuple[bool, ...]) -> None:
        self.head, self.projection = head, projection
        self.needs_hidden, self.needs_weight, self.needs_bias = needed
        weight = projection.weight
        self.of_hidden = _empty(weight, head.hidden.shape, weight.dtype).zero_() if needed[0] else None
        self.of_weight: Tensor | None = None  # allocated by its first term
        self.of_bias = weight.new_zeros(len(head.weight), dtype=projection.compute) if needed[2] else None

    def set_hidden(self, row_indices: Tensor, grad: Tensor) -> None:
        assert self.of_hidden is not None
        self.of_hidden.view(-1, grad.shape[1]).index_copy_(0, row_indices, grad.to(self.of_hidden.dtype))

    def add_sparse(self, row_indices: Tensor, grad: Listed, to_hidden: Tensor | None = None) -> None:
        """It must come first. `to_hidden` is another term of those rows' gradient, in the `compute` dtype."""
        if self.needs_hidden and len(self.projection.weight):
            self._add_sparse_to_hidden(row_indices, grad, to_hidden)
        if not (self.needs_weight or self.needs_bias):
            return
        projection, segment_sums = self.projection, self.projection.backend.segment_sums
        order, bounds = _segments(grad, grad.column, len(self.head.weight))
        terms = row_indices.int()[grad.row[order]], grad.value[order], bounds
        del order  # before the weight's gradient is allocated, which is the peak
        hidden = projection.hidden.flatten(0, -2).contiguous()
        if self.needs_weight:
            self.of_weight = segment_sums(hidden, *terms)
        if self.needs_bias:
            ones = hidden.new_ones((len(hidden), 1), dtype=projection.compute)
            self.of_bias = segment_sums(ones, *terms)[:, 0]

    def _add_sparse_to_hidden(self, row_indices: Tensor, grad: Listed, other: Tensor | None) -> None:
        order, bounds = _segments(grad, grad.row, len(row_indices))
        terms = grad.column[order].clamp_(min=0), grad.value[order], bounds
        del order
        sums = self.projection.backend.segment_sums(self.projection.weight, *terms)
        self.set_hidden(row_indices, sums if other is None else other.add_(sums))

    def widen(self) -> None:
        """Make room for more terms, before their logits take memory too."""
        if self.of_weight is not None:
            self.of_weight = _cast(self.of_weight, self.projection.compute)

    def add_dense(
        self, row_indices: Tensor, hidden: Tensor, slabs: Iterable[tuple[int, Tensor]], is_only: bool
    ) -> None:
        """`slabs` gives each slab's first column and gradient. If these rows are the only ones with a
        gradient, each slab of the weight's is final, and is rounded as it is written.
        """
        projection, is_first, of_hidden = self.projection, self.of_weight is None, None
        hidden = hidden.to(projection.product_dtype)
        for first, grad in slabs:
            if self.needs_weight and self.of_weight is None:
                dtype = projection.weight.dtype if is_only else projection.compute
                self.of_weight = _empty(hidden, self.head.weight.shape, dtype)
                self.of_weight[len(projection.weight) :] = 0
            if self.needs_hidden:
                of_hidden = times_weight(projection, grad, first, of_hidden)
            for piece in _pieces(projection, grad) if self.of_weight is not None else ():
                assert self.of_weight is not None
                left = grad[:, piece].to(hidden.dtype).T
                _multiply(projection, self.of_weight[first:][piece], left, hidden, add=not is_first)
            for piece in projection.pieces(*grad.shape) if self.of_bias is not None else ():
                assert self.of_bias is not None
                self.of_bias[first:][piece] += grad[:, piece].sum(0, dtype=projection.compute)
        if of_hidden is not None:
            self.set_hidden(row_indices, of_hidden)

    def finish(self, broken: Tensor | None) -> list[Tensor | None]:
        """The three gradients. The rows in `broken` make them NaN wherever a dense product would."""
        weight = self.projection.weight
        if self.needs_weight and self.of_weight is None:
            self.of_weight = _empty(weight, self.head.weight.shape, weight.dtype).zero_()
        grads = [self.of_hidden, self.of_weight, self.of_bias]
        grads = [grad if grad is None else _cast(grad, weight.dtype) for grad in grads]
        if broken is not None:
            masks = broken.view(*self.head.hidden.shape[:-1], 1), broken.any(), broken.any()
            for grad, mask in zip(grads, masks, strict=True):
                if grad is not None:
                    grad.masked_fill_(mask, math.nan)
        return grads


def times_weight(projection: Projection, grad: Tensor, first: int = 0, total: Tensor | None = None) -> Tensor:
    """`total` plus `grad` times the weight's rows from `first` on. It may overwrite `total`."""
    dtype = projection.product_dtype
    is_ready = grad.dtype == projection.weight.dtype == dtype
    for piece in [slice(0, grad.shape[1])] if is_ready else _pieces(projection, grad):
        left, right = grad[:, piece].to(dtype), projection.weight[first:][piece].to(dtype)
        if total is None:
            total = left @ right
        else:
            total = total.to(projection.compute)
            _multiply(projection, total, left, right, add=True)
    return grad.new_zeros((len(grad), projection.weight.shape[1])) if total is None else total


def _pieces(projection: Projection, grad: Tensor) -> Iterable[slice]:
    """One product takes all the columns, unless a CPU would then copy them all to float32."""
    if grad.is_cpu and projection.weight.itemsize == 2:
        return projection.pieces(*grad.shape)
    return [slice(0, grad.shape[1])]


def _multiply(projection: Projection, out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """Write or add left @ right to `out`, whose dtype may differ."""
    if out.dtype == left.dtype:
        torch.addmm(out, left, right, beta=int(add), out=out)
    elif out.is_cuda and MIXED_ADDMM:
        torch.addmm(out, left, right, beta=int(add), out_dtype=out.dtype, out=out)
    else:
        for piece in projection.pieces(1, len(out)):
            if add:
                out[piece] += left[piece] @ right
            else:
                out[piece] = left[piece] @ right


def _segments(grad: Listed, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The stable order of the entries by int32 keys, and in it the bounds of the keys 0 to count - 1."""
    is_empty = (grad.column < 0) | (grad.value == 0)  # these sort after every segment
    keys, order = keys.masked_fill(is_empty, count).sort(stable=True)
    every = torch.arange(count + 1, dtype=keys.dtype, device=keys.device)
    return order, torch.searchsorted(keys, every, out_int32=True)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else _empty(tensor, tensor.shape, dtype).copy_(tensor)


def _empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return prefer_huge_pages(like.new_empty(shape, dtype=dtype))
