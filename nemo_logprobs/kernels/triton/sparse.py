"""Sparse products with a matrix's rows: `Kernels.gather_dot` and `Kernels.segment_sums`.

They read each row where it lies, and sum in float32 in a fixed order. A common token's segment can have an
entry for every row of the batch. So each whole group of GROUP entries within one segment is first summed by a
program of its own, and the segment's program adds up those sums and the entries around them.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..keys import FORMATS
from .floats import decode, encode
from .launch import Bits, Float32s, Int32, Int32s, Int64, Kernel, inline
from .tiles import at, row_number

GROUP = tl.constexpr(256)
ENTRIES, COLUMNS = tl.constexpr(8), tl.constexpr(512)  # the shape of a tile


class Matrix(NamedTuple):
    data: Bits
    row_stride: Int64
    stride: Int64
    width: Int32


class Entries(NamedTuple):
    """The terms of the sums, in the order of their segments."""

    index: Int32s
    weights: Float32s
    bounds: Int32s
    segments: Int32


def gather_dot(left: Tensor, right: Tensor, row: Tensor, column: Tensor) -> Tensor:
    out = left.new_empty(len(row), dtype=torch.float32)
    constants = FORMATS[left.dtype].mantissa, _is_aligned(left) and _is_aligned(right)
    arguments = _matrix(left), _matrix(right), row, column, len(row), out
    dot_rows(left.device, constants, -(-len(row) // ENTRIES.value), *arguments, *constants)
    return out


def segment_sums(table: Tensor, index: Tensor, weights: Tensor, bounds: Tensor) -> Tensor:
    entries, groups = Entries(index, weights.float(), bounds, len(bounds) - 1), len(index) // GROUP.value
    of_groups = table.new_empty((groups, table.shape[1]), dtype=torch.float32)
    out = table.new_empty((entries.segments, table.shape[1]))
    constants = FORMATS[table.dtype].mantissa, _is_aligned(table)
    arguments = _matrix(table), entries, of_groups
    sum_groups(table.device, constants, groups, *arguments, *constants)
    sum_segments(table.device, constants, entries.segments, *arguments, _matrix(out), *constants)
    return out


def _matrix(tensor: Tensor) -> Matrix:
    return Matrix(tensor, tensor.stride(0), tensor.stride(1), tensor.shape[1])


def _is_aligned(matrix: Tensor) -> bool:
    """Whether every row is a whole number of aligned vectors of 8."""
    whole = matrix.shape[1] % 8 == 0 and matrix.stride(0) % 8 == 0
    return whole and matrix.stride(1) == 1 and matrix.data_ptr() % 16 == 0


@inline
def _columns(matrix: Matrix, first: tl.tensor, ALIGNED: tl.constexpr) -> tl.tuple:
    """A tile's columns, and which of them exist. Aligned ones do so by whole vectors."""
    column = first + tl.arange(0, COLUMNS)
    return column, column < (matrix.width // 8 * 8 if ALIGNED else matrix.width)


@inline
def _load_rows(
    matrix: Matrix,
    rows: tl.tensor,
    used: tl.tensor,
    first: tl.tensor,
    MANTISSA: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """[ENTRIES, COLUMNS] in float32, with 0 where nothing is read."""
    column, exists = _columns(matrix, first, ALIGNED)
    if ALIGNED:
        start = (rows.to(tl.int64) * (matrix.row_stride // 8) * 8)[:, None]
        pointers = at(matrix.data, 1, 0, start + column[None, :], True)
    else:
        pointers = at(
            matrix.data + rows.to(tl.int64)[:, None] * matrix.row_stride,
            matrix.stride,
            0,
            column[None, :],
            False,
        )
    return decode(tl.load(pointers, mask=used[:, None] & exists[None, :], other=0), MANTISSA)


@Kernel
def dot_rows(
    left: Matrix,
    right: Matrix,
    rows: Int32s,
    columns: Int32s,
    count: Int64,
    out: Float32s,
    MANTISSA: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    slot = row_number() * ENTRIES + tl.arange(0, ENTRIES)
    row, column = tl.load(rows + slot, slot < count, 0), tl.load(columns + slot, slot < count, -1)
    sums, first = tl.zeros([ENTRIES, COLUMNS], tl.float32), 0
    width = tl.where(tl.max(column) >= 0, left.width, 0)
    while first < width:
        a = _load_rows(left, row, column >= 0, first, MANTISSA, ALIGNED)
        sums = tl.fma(a, _load_rows(right, column, column >= 0, first, MANTISSA, ALIGNED), sums)
        first += COLUMNS
    tl.store(out + slot, tl.sum(sums, 1), mask=slot < count)


@inline
def _sum_entries(
    table: Matrix,
    entries: Entries,
    start: tl.tensor,
    stop: tl.tensor,
    first: tl.tensor,
    MANTISSA: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """[COLUMNS]: the weighted sum of some entries' rows, from the column `first` on."""
    sums = tl.zeros([ENTRIES, COLUMNS], tl.float32)
    while start < stop:
        slot = start + tl.arange(0, ENTRIES)
        index, weight = (
            tl.load(entries.index + slot, slot < stop, 0),
            tl.load(entries.weights + slot, slot < stop, 0.0),
        )
        sums += _load_rows(table, index, slot < stop, first, MANTISSA, ALIGNED) * weight[:, None]
        start += ENTRIES
    return tl.sum(sums, 0)


@Kernel
def sum_groups(
    table: Matrix, entries: Entries, out: Float32s, MANTISSA: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    start, low, high = tl.program_id(0) * GROUP, 0, entries.segments
    while low < high:  # bisect for the first bound after the group's start
        middle = (low + high) // 2
        is_after = tl.load(entries.bounds + middle) > start
        low, high = tl.where(is_after, low, middle + 1), tl.where(is_after, middle, high)
    first, width = 0, tl.where(tl.load(entries.bounds + low) >= start + GROUP, table.width, 0)
    while first < width:
        column, exists = _columns(table, first, ALIGNED)
        sums = _sum_entries(table, entries, start, start + GROUP, first, MANTISSA, ALIGNED)
        tl.store(out + row_number() * table.width + column, sums, mask=exists)
        first += COLUMNS


@Kernel
def sum_segments(
    table: Matrix,
    entries: Entries,
    of_groups: Float32s,
    out: Matrix,
    MANTISSA: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    start, stop = tl.load(entries.bounds + row_number()), tl.load(entries.bounds + row_number() + 1)
    groups_start = tl.minimum((start + GROUP - 1) // GROUP * GROUP, stop)
    groups_stop, first = tl.maximum(stop // GROUP * GROUP, groups_start), 0
    while first < table.width:
        column, exists = _columns(table, first, ALIGNED)
        sums, group = tl.zeros([COLUMNS], tl.float32), groups_start
        if start < groups_start:
            sums = _sum_entries(table, entries, start, groups_start, first, MANTISSA, ALIGNED)
        while group < groups_stop:
            sums += tl.load(of_groups + (group // GROUP).to(tl.int64) * table.width + column, exists, 0.0)
            group += GROUP
        if groups_stop < stop:
            sums += _sum_entries(table, entries, groups_stop, stop, first, MANTISSA, ALIGNED)
        pointers = at(out.data + row_number() * out.row_stride, 1, 0, column, ALIGNED)
        tl.store(pointers, encode(sums, MANTISSA), mask=exists)
        first += COLUMNS
