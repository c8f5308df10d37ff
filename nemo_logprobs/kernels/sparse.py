"""Sparse products with a matrix's rows, in torch operations. No sum uses atomics, so each one repeats.

These are `Kernels.gather_dot` and `Kernels.segment_sums` for the backends that have none of their own.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .keys import FORMATS
from .pages import prefer_huge_pages

CPU_PIECE, DEVICE_PIECE = 1 << 18, 1 << 22  # the most elements of a matrix that are copied at a time


def gather_dot(left: Tensor, right: Tensor, row: Tensor, column: Tensor) -> Tensor:
    left = left.to(FORMATS[left.dtype].compute)
    out = left.new_zeros(len(row))
    if not len(right):
        return out
    # On a device, leaving the empty slots out would mean waiting. They read the first row instead.
    slots = (column >= 0).nonzero()[:, 0] if out.is_cpu else torch.arange(len(row), device=out.device)
    for some in slots.split(_piece_rows(right)):
        terms = left.index_select(0, row[some])
        terms *= right.index_select(0, column[some].clamp(min=0))
        out[some] = terms.sum(1)
    return out


def segment_sums(table: Tensor, index: Tensor, weights: Tensor, bounds: Tensor) -> Tensor:
    weights, count = weights.to(table.dtype), len(bounds) - 1
    if not table.is_cpu:  # The last bag takes the entries that are in no segment.
        return embedding_bag(index, table, bounds, mode="sum", per_sample_weights=weights)[:count]

    # On a CPU, page faults on an ordinary output take longer than the sums. So they go to huge pages.
    out = prefer_huge_pages(table.new_empty((count, table.shape[1])))
    edges = [*range(0, count, 4 * _piece_rows(table)), count]
    for (start, stop), (first, last) in zip(
        itertools.pairwise(edges), itertools.pairwise(bounds[edges].tolist()), strict=True
    ):
        offsets = bounds[start:stop] - first
        out[start:stop] = embedding_bag(
            index[first:last], table, offsets, mode="sum", per_sample_weights=weights[first:last]
        )
    return out


def _piece_rows(matrix: Tensor) -> int:
    return max((CPU_PIECE if matrix.is_cpu else DEVICE_PIECE) // matrix.shape[1], 1)
