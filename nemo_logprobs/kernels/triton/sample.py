"""The kernel that makes a dense gradient sparse, without bias. See `Kernels.sample`."""

from typing import NamedTuple

import triton.language as tl

from .. import state
from .floats import INF
from .launch import Float32s, Int32, Int32s, Int64s, inline, with_registers
from .tiles import TILE, Source, ends_of, flat, load, open_logits, per_vector, row_number, tile_of

LEAST_STEP = tl.constexpr(state.LEAST_STEP)
BITS = tl.constexpr(27)  # of a probability in fixed point. A vector's sum, and one more, fit an int32
UNIT = tl.constexpr(1 << 27)


class Slots(NamedTuple):
    """The output: [rows, count] tables."""

    columns: Int32s
    grads: Float32s
    count: Int32


@inline
def _sample_tile(
    x: tl.tensor, column: tl.tensor, exact: tl.tensor, step: tl.tensor, running: tl.tensor, out: Slots
) -> tl.tensor:
    """Adds a tile's probabilities to `running`. A token's slot is the whole number that it passes."""
    chance = tl.where(exact, 1.0, tl.minimum(tl.abs(x) * (1.0 / step), 1.0))
    units = tl.fma(chance, 1.0 * UNIT, 0.5).to(tl.int32)
    in_vector = tl.sum(units, 1).to(tl.int64)
    after_tile = running + tl.sum(in_vector)
    if after_tile >> BITS > running >> BITS:
        before = running + tl.cumsum(in_vector, 0) - in_vector
        after = (before & (UNIT - 1)).to(tl.int32)[:, None] + tl.cumsum(units, 1)
        taken = after >> BITS > (after - units) >> BITS
        slot = tl.where(taken, (before >> BITS).to(tl.int32)[:, None] + (after >> BITS) - 1, out.count)
        value = tl.where(units == UNIT, x, tl.where(x > 0, step, -step))
        slot, first = flat(tl.trans(slot)), row_number() * out.count  # transposed, as in `tiles.append`
        tl.store(out.columns + first + slot, flat(tl.trans(column)), mask=slot < out.count)
        tl.store(out.grads + first + slot, flat(tl.trans(value)), mask=slot < out.count)
    return after_tile


@with_registers(128)
def sample(
    source: Source,
    exact_columns: Int64s,
    noise: Float32s,
    below: Int32,
    least_norm: Int32,
    out: Slots,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> None:
    """`below` and `least_norm` are the bits of float32s."""
    row, exact = open_logits(source, MANTISSA), tl.load(exact_columns + row_number()).to(tl.int32)
    ends, ends_used = ends_of(row)
    at_ends = tl.where(ends_used, load(row, ends, ends_used, MANTISSA, False), 0.0)
    exact_end = ends_used & (ends + row.head == exact)
    sizes, first = per_vector(tl.float32, MANTISSA), 0
    while first < row.blocks:
        offset, used = tile_of(row, row.blocks, first, MANTISSA)
        size = tl.abs(load(row, offset, used, MANTISSA, CONTIGUOUS))
        sizes += tl.sum(tl.where(used & (offset + row.head != exact), size, 0.0), 1)
        first += TILE
    norm = tl.sum(sizes) + tl.sum(tl.where(exact_end, 0.0, tl.abs(at_ends)))

    if norm < INF:  # or else the row is broken
        norm = tl.maximum(norm, least_norm.to(tl.float32, bitcast=True))
        step = tl.maximum(below.to(tl.float32, bitcast=True) * norm, LEAST_STEP)
        running = (tl.load(noise + row_number()) * UNIT).to(tl.int64)
        running, first = _sample_tile(at_ends, ends + row.head, exact_end, step, running, out), 0
        while first < row.blocks:
            offset, used = tile_of(row, row.blocks, first, MANTISSA, TILE // 2)
            x, column = tl.where(used, load(row, offset, used, MANTISSA, CONTIGUOUS), 0.0), offset + row.head
            running = _sample_tile(x, column, used & (column == exact), step, running, out)
            first += TILE // 2
