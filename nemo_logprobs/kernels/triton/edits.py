"""The kernels of `kernels/edits.py`. One program takes one row."""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from .. import edits
from ..keys import FORMATS
from .floats import FLOAT32, INF, decode, encode
from .launch import Bytes, Float32s, Int32, Int64s, Kernel, inline
from .tiles import BLOCK, Grid, at, grid_of, is_aligned, row_number, row_pointer

USED, OUTPUT, END, FIRST, LAST, SPANS = map(
    tl.constexpr, (edits.USED, edits.OUTPUT, edits.END, edits.FIRST, edits.LAST, edits.SPANS)
)
VECTORS, TOKENS = tl.constexpr(256), tl.constexpr(256)  # taken at a time, in a dense pass and in a sparse one


class Tables(NamedTuple):
    """Those of a `Processors`."""

    rows: Int64s
    bias: Float32s
    masked: Int64s
    repetition: Float32s
    lowered: Float32s
    tokens: Int64s
    occurrences: Int64s
    live: Bytes
    bias_last: Int32
    live_size: Int32
    row_size: Int32
    width: Int32


def edit(processors: edits.Processors, logits: Tensor, start: int, out: Tensor) -> None:
    _launch(edit_rows, processors, logits, start, out)


def backward(processors: edits.Processors, grad: Tensor, logits: Tensor, start: int, out: Tensor) -> None:
    _launch(backward_rows, processors, logits, start, grad, grid_of(out))


def _launch(
    kernel: Kernel, processors: edits.Processors, logits: Tensor, start: int, edited: Tensor, *out: Any
) -> None:
    tables = Tables(*processors[2:], processors.live.shape[1], processors.rows.shape[1], len(processors.bias))
    grid, formats = grid_of(logits), (FORMATS[logits.dtype].mantissa, FORMATS[edited.dtype].mantissa)
    variant = formats, len(grid.sizes)
    kernel(logits.device, variant, len(edited), tables, grid, start, grid_of(edited), *out, *formats)


@inline
def _is_live(tables: Tables, block: tl.tensor, used: tl.tensor) -> tl.tensor:
    entry = tables.live + row_number() * tables.live_size + block
    return used & (tl.load(entry, mask=used & (tables.live_size > 0), other=1) != 0)


@inline
def _copy_tile(
    tables: Tables,
    rows: tl.tuple,
    tile: tl.tuple,
    FROM_TO: tl.constexpr,
    FORWARD: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    source, target = rows
    column, block, used = tile
    live = _is_live(tables, block, used)
    x = decode(tl.load(at(source[0], source[1], 0, column, ALIGNED), mask=live, other=0), FROM_TO[0])
    if FORWARD:
        bias = tl.load(at(tables.bias, 1, 0, column, ALIGNED), mask=live, other=0.0)
        x, used = tl.where(bias == -INF, bias, x + bias), live
    tl.store(at(target[0], target[1], 0, column, ALIGNED), encode(x, FROM_TO[1]), mask=used)


@inline
def _copy(tables: Tables, rows: tl.tuple, FROM_TO: tl.constexpr, FORWARD: tl.constexpr) -> None:
    """The live blocks of one row into another: FORWARD with the bias, and otherwise with zeros between."""
    aligned = is_aligned(rows[0][0], rows[0][1], 0) & is_aligned(rows[1][0], rows[1][1], 0)
    vectors, first = tl.where(aligned, tables.width // 8, 0), 0
    while first < vectors:
        vector = first + tl.arange(0, VECTORS)[:, None]
        tile = (vector * 8 + tl.arange(0, 8)[None, :], vector // (BLOCK // 8), vector < vectors)
        _copy_tile(tables, rows, tile, FROM_TO, FORWARD, True)
        first += VECTORS
    first = vectors * 8
    while first < tables.width:
        column = first + tl.arange(0, 8 * BLOCK)
        _copy_tile(tables, rows, (column, column // BLOCK, column < tables.width), FROM_TO, FORWARD, False)
        first += 8 * BLOCK


@inline
def _before(tables: Tables, start: tl.tensor, stop: tl.tensor, position: tl.tensor) -> tl.tensor:
    """For each token, where its occurrences before `position` end."""
    low, high, key = start, stop, (start.to(tl.int64) << 32) + position
    while tl.max(high - low) > 0:
        middle, unsettled = low + (high - low) // 2, low < high
        earlier = tl.load(tables.occurrences + middle, mask=unsettled, other=0) < key
        low, high = tl.where(unsettled & earlier, middle + 1, low), tl.where(earlier, high, middle)
    return low


@inline
def _repeat(x: tl.tensor, logit: tl.tensor, penalty: tl.tensor) -> tl.tensor:
    return tl.where(logit > 0, tl.div_rn(x, penalty), x * penalty)


@inline
def _penalised(
    tables: Tables,
    row: tl.tensor,
    given: tl.tuple,
    first: tl.tensor,
    MANTISSA: tl.constexpr,
    AFTER: tl.constexpr,
) -> tl.tuple:
    """For some of the row's tokens: the column, whether to edit it, x + before, and with AFTER `after`."""
    output, end, slot = tl.load(row + OUTPUT), tl.load(row + END), first + tl.arange(0, TOKENS)
    token, listed, bias_last = tables.tokens + 3 * slot, slot < tl.load(row + LAST), tables.bias_last != 0
    column = tl.load(token, mask=listed, other=0)
    bias = tl.load(tables.bias + column)
    used = _is_live(tables, column // BLOCK, listed) & (bias > -INF)
    counted = used & (output < end) & (bias_last | AFTER)  # Counting takes two binary searches.
    low = tl.load(token + 1, mask=counted, other=0).to(tl.int32)
    high = tl.load(token + 2, mask=counted, other=0).to(tl.int32)
    count = _before(tables, low, high, end) - _before(tables, low, high, output)
    used &= (count > 0) | ~bias_last
    x = decode(tl.load(given[0] + column * given[1], mask=used, other=0), MANTISSA)
    raised = -tl.load(tables.lowered + count)
    return column, used, x + tl.where(bias_last, raised, bias), tl.where(bias_last, bias, raised)


@Kernel
def edit_rows(
    tables: Tables, logits: Grid, start: Int32, out: Grid, MANTISSA: tl.constexpr, EDITED: tl.constexpr
) -> None:
    row = tables.rows + row_number() * tables.row_size
    if tl.load(row + USED) != 0:
        given, edited = row_pointer(logits, start), row_pointer(out)
        _copy(tables, (given, edited), (MANTISSA, EDITED), True)
        tl.debug_barrier()

        if EDITED == FLOAT32:
            first, last, penalty = tl.load(row + FIRST), tl.load(row + LAST), tl.load(tables.repetition)
            while first < last:
                column, used, x, after = _penalised(tables, row, given, first, MANTISSA, True)
                tl.store(edited[0] + column, encode(_repeat(x, x, penalty) + after, EDITED), mask=used)
                first += TOKENS

        span = tl.full([], SPANS, tl.int32)
        while span < tables.row_size:
            tl.debug_barrier()
            first, last = tl.load(row + span), tl.load(row + span + 1)
            while first < last:
                slot = first + tl.arange(0, TOKENS)
                column = tl.load(tables.masked + slot, mask=slot < last, other=0)
                tl.store(
                    edited[0] + column, encode(tl.full([TOKENS], -INF, tl.float32), EDITED), mask=slot < last
                )
                first += TOKENS
            span += 2


@Kernel
def backward_rows(
    tables: Tables,
    logits: Grid,
    start: Int32,
    grad: Grid,
    out: Grid,
    MANTISSA: tl.constexpr,
    EDITED: tl.constexpr,
) -> None:
    row, edited = tables.rows + row_number() * tables.row_size, row_pointer(grad)
    if EDITED == FLOAT32:
        given, penalty = row_pointer(logits, start), tl.load(tables.repetition)
        first, last = tl.load(row + FIRST), tl.where(penalty == 1, 0, tl.load(row + LAST))
        while first < last:
            column, used, x, _ = _penalised(tables, row, given, first, MANTISSA, False)
            slope = _repeat(decode(tl.load(edited[0] + column, mask=used, other=0), EDITED), x, penalty)
            tl.store(edited[0] + column, encode(slope, EDITED), mask=used)
            first += TOKENS
        tl.debug_barrier()
    _copy(tables, (edited, row_pointer(out, start)), (EDITED, MANTISSA), False)
