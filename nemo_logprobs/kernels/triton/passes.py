"""The passes over one row of logits, from which the kernels are made.

CONTIGUOUS says that the columns are adjacent. Loops are `while` loops, which every interpreter can run.
"""

from typing import NamedTuple

import triton.language as tl

from ..state import Bracket, Cutoff, Stats, Sums
from .floats import (
    FLOAT32,
    INF,
    ONE,
    compress,
    decode,
    double,
    fixed,
    greatest_keys,
    infinity,
    key_below,
    key_of,
    mass_of,
    missing,
    moment_of,
    scale_of,
    value_of,
)
from .launch import INTERPRETED, inline
from .names import IGNORE_INDEX, MASSLESS, MAX_BINS, SCORED
from .row_ops import LOWEST, Asked, Task, bin_shift, measured
from .tiles import (
    BLOCK,
    TILE,
    Logits,
    append,
    ends_of,
    flat,
    list_blocks,
    load,
    load_pairs,
    load_raw,
    per_vector,
    stamps_of,
    table_size,
    tile_of,
)

FOLDED = tl.constexpr(2048)  # the most block maxima that top-k's bound is chosen from


class Edge(NamedTuple):
    """A token is kept if it is above `value`, or at it and either before `stop` or at `target`.

    Both are offsets from the row's head.
    """

    value: tl.tensor
    stop: tl.tensor
    target: tl.tensor


@inline
def is_kept(x: tl.tensor, offset: tl.tensor, edge: Edge) -> tl.tensor:
    return (x > edge.value) | ((x == edge.value) & ((offset < edge.stop) | (offset == edge.target)))


@inline
def find_block_max(
    row: Logits,
    asked: Asked,
    WEIGH: tl.constexpr,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
    BLOCKS: tl.constexpr = TILE,
) -> tl.tuple:
    """Fill `row.block_max`, and give the greatest key. With WEIGH, also an estimate of the row's mass.

    The estimate is an online softmax's normaliser, in float32. `estimate_error` bounds how far off it is.
    """
    read = asked.target != IGNORE_INDEX
    blocks, scale = tl.where(read, row.blocks, 0), scale_of(asked.temperature)
    ends, used = ends_of(row, read)
    raw_ends = load_raw(row, ends, used, MANTISSA, False)
    tops = tl.full([2 * BLOCKS], 0, tl.int32) + tl.max(key_of(raw_ends, MANTISSA))
    # Each lane has its mass relative to its own peak so far, which is finite even if all it has met is -inf.
    peaks, masses, first = tl.full([2 * BLOCKS], LOWEST, tl.float32), tl.zeros([2 * BLOCKS], tl.float32), 0
    while first < table_size(row.columns):
        block = first + tl.arange(0, 2 * BLOCKS)
        if CONTIGUOUS and MANTISSA != FLOAT32 and not INTERPRETED and tl.target_info.cuda_capability_geq(8):
            pairs = load_pairs(row, block, block < blocks, MANTISSA)
            entry = greatest_keys(pairs, MANTISSA)
            raw = tl.reshape(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)), [2 * BLOCKS, BLOCK])
        else:
            within = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
            raw = load_raw(row, within, block[:, None] < blocks, MANTISSA, CONTIGUOUS)
            entry = tl.max(key_of(raw, MANTISSA), 1)
        # The last entry records the row's alignment, which backward checks before it trusts the maxima.
        stored = tl.where(block == table_size(row.columns) - 1, row.head, entry)
        tl.store(row.block_max + block, stored, mask=block < table_size(row.columns))
        tops = tl.maximum(tops, entry)
        if WEIGH:
            higher = tl.maximum(peaks, value_of(entry, MANTISSA))
            more = tl.sum(tl.exp2((decode(raw, MANTISSA) - higher[:, None]) * scale), 1)
            peaks, masses = higher, tl.fma(masses, tl.exp2((peaks - higher) * scale), more)
        first += 2 * BLOCKS
    top, mass = tl.max(tops), double(0)
    if WEIGH:
        peak = value_of(top, MANTISSA)
        mass = tl.sum((masses * tl.exp2((peaks - peak) * scale)).to(tl.float64))
        mass += tl.sum(tl.exp2((decode(raw_ends, MANTISSA) - peak) * scale).to(tl.float64))
    return top, mass * ONE


@inline
def estimate_error(row: Logits) -> tl.tensor:
    """A bound on the relative gap between that estimate and the sum of the tokens' integer masses.

    In units of 2^-24, the rounding error of one float32 operation:
    - 62 for the exponents. Each sum rounds z twice, and the mass-weighted mean of -z is below ln(2^22).
    - 12 for three exponentials, each within 2 ulp, 64 for a block's sum in any order, and 2 to spare.
    - 5 for each tile, which rescales a lane and adds to it.
    - 2^-17 for each token, since an integer mass is within 2^-41 of the top token's.
    """
    tiles = row.blocks // (2 * TILE) + 1
    return (140 + 5 * tiles + (row.columns >> 17) + 1).to(tl.float64) * (1 / (1 << 24))


@inline
def local_stats(
    row: Logits, asked: Asked, top: tl.tensor, first_id: tl.tensor, MANTISSA: tl.constexpr
) -> Stats:
    """After `find_block_max`, which gave `top`."""
    held = (asked.target >= first_id) & (asked.target < first_id + row.columns)
    raw = tl.load(row.first + tl.where(held, asked.target - first_id, 0) * row.stride, mask=held, other=0)
    bound = missing(MANTISSA)
    if asked.plan.top_k:  # fold the maxima into registers, and bisect for 16 bits of the k-th greatest
        tl.debug_barrier()
        folded, first = tl.full([FOLDED], 0, tl.int32) + bound, 0
        while first < row.blocks:
            some = first + tl.arange(0, FOLDED)
            more = tl.load(row.block_max + some, mask=some < table_size(row.columns)).to(tl.int32)
            folded = tl.where(some < row.blocks, tl.maximum(folded, more), folded)
            first += FOLDED
        k = tl.where((asked.top_k >= 1) & (asked.top_k <= FOLDED), asked.top_k, FOLDED + 1).to(tl.int32)
        bound = tl.where(tl.sum((folded >= 0).to(tl.int32)) >= k, 0, bound)
        for bit in range(15):
            higher = bound + ((1 << (30 if MANTISSA == FLOAT32 else 14)) >> bit)
            bound = tl.where(tl.sum((folded >= higher).to(tl.int32)) >= k, higher, bound)
    end = tl.where(row.columns > 0, first_id + row.columns, missing(MANTISSA))
    return Stats(top, tl.where(held, key_of(raw, MANTISSA), missing(MANTISSA)), bound, end)


@inline
def _mass_above(x: tl.tensor, floor: tl.tensor, task: Task) -> tl.tensor:
    return fixed(tl.exp2(tl.where(x > floor, (x - task.peak) * task.scale, -INF)))


@inline
def _bin(
    raw: tl.tensor,
    task: Task,
    bracket: Bracket,
    shift: tl.tensor,
    floor: tl.tensor,
    by_mass: tl.tensor,
    histogram: tl.tensor,
    MANTISSA: tl.constexpr,
) -> tl.tuple:
    """Add a tile to the bins. For each vector: its mass above `floor`, and whether it was in any bin."""
    raw = tl.trans(raw)  # so that each thread's atomics use the values that it already holds
    key, mass = key_of(raw, MANTISSA), _mass_above(decode(raw, MANTISSA), floor, task)
    inside = (key >= bracket.low) & (key <= bracket.high)
    top_bin = compress(bracket.high, bracket.zero_band, MANTISSA) >> shift
    slot = flat(top_bin - (compress(key, bracket.zero_band, MANTISSA) >> shift))
    if by_mass:
        tl.atomic_add(histogram.to(tl.pointer_type(tl.int64)) + slot, flat(mass), flat(inside), "relaxed")
    else:
        tl.atomic_add(histogram.to(tl.pointer_type(tl.int32)) + slot, 1, flat(inside), "relaxed")
    return tl.sum(mass, 0), tl.max(inside.to(tl.int32), 0)


@inline
def fill_histogram(
    row: Logits,
    task: Task,
    bracket: Bracket,
    cutoff: Cutoff,
    by_mass: tl.tensor,
    round: tl.tensor,
    bins: tl.tensor,
    histogram: tl.tensor,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> tl.tensor:
    """int32 counts or int64 masses. In round 0 by mass, it gives the mass above the `measured` cutoff.

    Only float32 takes enough rounds to repay remembering which blocks have left the bracket.
    """
    word, total = tl.arange(0, 2 * MAX_BINS), tl.zeros([], tl.int64)
    tl.store(histogram.to(tl.pointer_type(tl.int32)) + word, 0, mask=word < tl.where(by_mass, 2 * bins, bins))
    if bracket.remaining > 0:
        massless = key_below(task.peak.to(tl.float64), task.temperature * MASSLESS, MANTISSA)
        floor_key = tl.minimum(tl.maximum(measured(task, cutoff).key, massless), bracket.low - 1)
        floor, shift = value_of(floor_key, MANTISSA), bin_shift(bracket, bins, MANTISSA)
        if MANTISSA == FLOAT32:
            count = list_blocks(row, bracket.low, infinity(MANTISSA), round)
        else:
            count = list_blocks(row, bracket.low, infinity(MANTISSA))
        ends, ends_used = ends_of(row)
        raw_ends = load_raw(row, ends, ends_used, MANTISSA, False)
        total = tl.sum(_bin(raw_ends, task, bracket, shift, floor, by_mass, histogram, MANTISSA)[0])
        binned, first = per_vector(tl.int64, MANTISSA, TILE // 2), 0  # atomics take registers for addresses
        while first < count:
            offset, used = tile_of(row, count, first, MANTISSA, TILE // 2)
            raw = load_raw(row, offset, used, MANTISSA, CONTIGUOUS)
            mass, found = _bin(raw, task, bracket, shift, floor, by_mass, histogram, MANTISSA)
            if MANTISSA == FLOAT32:
                tl.store(stamps_of(row) + tl.min(offset, 1) // BLOCK, round + 1, mask=found > 0)
            binned += mass
            first += TILE // 2

        if by_mass & (round == 0):  # the blocks wholly below the bracket only add to the total
            total, masses = total + tl.sum(binned), per_vector(tl.int64, MANTISSA)
            count, first = list_blocks(row, floor_key + 1, bracket.low - 1), 0
            while first < count:
                below, in_use = tile_of(row, count, first, MANTISSA)
                masses += tl.sum(_mass_above(load(row, below, in_use, MANTISSA, CONTIGUOUS), floor, task), 1)
                first += TILE
            total += tl.sum(masses)
    return total


@inline
def read_histogram(histogram: tl.tensor, bins: tl.tensor, by_mass: tl.tensor) -> tl.tensor:
    """Volatile, since the atomics that filled it don't pass through this processor's cache."""
    slot = tl.arange(0, MAX_BINS)
    masses = tl.load(
        histogram.to(tl.pointer_type(tl.int64)) + slot, by_mass & (slot < bins), 0, volatile=True
    )
    counts = tl.load(
        histogram.to(tl.pointer_type(tl.int32)) + slot, ~by_mass & (slot < bins), 0, volatile=True
    )
    return masses + counts


@inline
def _terms(x: tl.tensor, edge: tl.tensor, task: Task) -> tl.tuple:
    """For each vector: (tokens above the edge << 32) + those at it, then sums, which are free if unused."""
    above, mass, moment = x > edge, mass_of(x, task.peak, task.scale), moment_of(x, task.peak, task.scale)
    counts = tl.sum(tl.where(above, 1 << 16, (x == edge).to(tl.int32)), 1)
    return (
        ((counts >> 16).to(tl.int64) << 32) + (counts & 0xFFFF),
        tl.sum(tl.where(above, mass, 0), 1),
        tl.sum(mass, 1),
        tl.sum(tl.where(above, moment, 0), 1),
        tl.sum(moment, 1),
    )


@inline
def _sum_blocks(
    row: Logits,
    count: tl.tensor,
    edge: tl.tensor,
    task: Task,
    TERMS: tl.constexpr,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tuple:
    """The first so many of `_terms`, over the listed blocks. The rest are 0."""
    counts, zero, first = per_vector(tl.int64, MANTISSA, BLOCKS), tl.zeros([], tl.int64), 0
    mass, all_mass, moment, all_moment = counts, counts, counts, counts
    while first < count:
        offset, used = tile_of(row, count, first, MANTISSA, BLOCKS)
        terms = _terms(load(row, offset, used, MANTISSA, CONTIGUOUS), edge, task)
        counts, mass, all_mass = counts + terms[0], mass + terms[1], all_mass + terms[2]
        moment, all_moment = moment + terms[3], all_moment + terms[4]
        first += BLOCKS
    return (
        tl.sum(counts),
        tl.sum(mass),
        tl.sum(all_mass) if TERMS > 2 else zero,
        tl.sum(moment) if TERMS > 3 else zero,
        tl.sum(all_moment) if TERMS > 4 else zero,
    )


@inline
def sum_row(
    row: Logits,
    task: Task,
    key: tl.tensor,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
    BLOCKS: tl.constexpr = TILE,
) -> Sums:
    """For a cutoff at `key`. A sum that the plan doesn't ask for holds nothing of use."""
    plan, scored, edge = task.asked.plan, task.status == SCORED, value_of(key, MANTISSA)
    count = tl.where(scored, row.blocks, 0)
    if scored & ~plan.unfiltered & (key > -infinity(MANTISSA)):
        count = list_blocks(row, key, infinity(MANTISSA))
    if plan.entropy:
        blocks = _sum_blocks(row, count, edge, task, 5, MANTISSA, CONTIGUOUS, BLOCKS // 2)
    elif plan.unfiltered:
        blocks = _sum_blocks(row, count, edge, task, 3, MANTISSA, CONTIGUOUS, BLOCKS)
    else:
        blocks = _sum_blocks(row, count, edge, task, 2, MANTISSA, CONTIGUOUS, BLOCKS)
    offsets, ends_used = ends_of(row, scored)
    ends = load(row, offsets, ends_used, MANTISSA, False)
    last = _terms(ends, edge, task)

    above_target = tl.zeros([], tl.int32)
    if scored & plan.token_rank:
        target, greater = value_of(task.stats.target_key, MANTISSA), per_vector(tl.int32, MANTISSA)
        count, first = list_blocks(row, task.stats.target_key + 1, infinity(MANTISSA)), 0
        while first < count:
            offset, used = tile_of(row, count, first, MANTISSA)
            greater += tl.sum((load(row, offset, used, MANTISSA, CONTIGUOUS) > target).to(tl.int32), 1)
            first += TILE
        above_target = tl.sum(greater) + tl.sum((ends > target).to(tl.int32))

    counts = blocks[0] + tl.sum(last[0])
    return Sums(
        counts >> 32,
        blocks[1] + tl.sum(last[1]),
        blocks[3] + tl.sum(last[3]),
        mass_of(edge, task.peak, task.scale),
        moment_of(edge, task.peak, task.scale),
        blocks[2] + tl.sum(last[2]),
        blocks[4] + tl.sum(last[4]),
        above_target.to(tl.int64),
        tl.where(edge > -INF, counts & 0xFFFFFFFF, 0),  # -inf is no token
        tl.zeros([], tl.int64),
    )


@inline
def collect(
    row: Logits,
    count: tl.tensor,
    edge: Edge,
    out: tl.tensor,
    room: tl.tensor,
    COLUMNS: tl.constexpr,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> tl.tensor:
    """Write the keys or the COLUMNS of the kept tokens in order, from the ends and the listed blocks.

    It gives their number, or as soon as there are more than `room`, some greater one.
    """
    ends, ends_used = ends_of(row)
    raw_ends = load_raw(row, ends, ends_used, MANTISSA, False)
    of_ends = ends + row.head if COLUMNS else key_of(raw_ends, MANTISSA)
    ends_kept = ends_used & is_kept(decode(raw_ends, MANTISSA), ends, edge)
    size, first = append(of_ends, ends_kept & (ends < 0), out, 0, room), 0
    while (first < count) & (size <= room):
        offset, used = tile_of(row, count, first, MANTISSA, TILE // 2)
        raw = load_raw(row, offset, used, MANTISSA, CONTIGUOUS)
        values = offset + row.head if COLUMNS else key_of(raw, MANTISSA)
        size = append(values, used & is_kept(decode(raw, MANTISSA), offset, edge), out, size, room)
        first += TILE // 2
    return append(of_ends, ends_kept & (ends >= 0), out, size, room)


@inline
def collect_above(
    row: Logits,
    key: tl.tensor,
    out: tl.tensor,
    room: tl.tensor,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> tl.tensor:
    """`collect` for the keys above `key`."""
    count, edge = (
        list_blocks(row, key + 1, infinity(MANTISSA)),
        Edge(value_of(key, MANTISSA), -2 * BLOCK, -2 * BLOCK),
    )
    return collect(row, count, edge, out, room, False, MANTISSA, CONTIGUOUS)


@inline
def _tied(x: tl.tensor, offset: tl.tensor, value: tl.tensor, target: tl.tensor) -> tl.tensor:
    return ((x == value) & (offset != target)).to(tl.int32)


@inline
def _take(
    x: tl.tensor, offset: tl.tensor, value: tl.tensor, target: tl.tensor, quota: tl.tensor, stop: tl.tensor
) -> tl.tuple:
    """Spend the quota on a tile's ties. Gives what is left, and the offset after the tie that used it up."""
    tied = _tied(x, offset, value, target)
    in_vector = tl.sum(tied, 1)
    count = tl.sum(in_vector)
    if (quota > 0) & (quota <= count):
        place = (tl.cumsum(in_vector, 0) - in_vector)[:, None] + tl.cumsum(tied, 1)
        stop = tl.sum(tl.where((tied > 0) & (place == quota), offset + 1, 0))
    return quota - count, stop


@inline
def locate_edge(row: Logits, state: tl.tuple, MANTISSA: tl.constexpr, CONTIGUOUS: tl.constexpr) -> tl.tuple:
    """List the blocks that may hold a kept token, and find the last tie that the quota covers.

    It gives the least maximum of a listed block, their number, and the Edge.
    """
    # Recomputed logits may be aligned unlike those that gave the maxima. Then all blocks are live.
    low = tl.where(
        tl.load(row.block_max + table_size(row.columns) - 1) == row.head, state.key, missing(MANTISSA)
    )
    count = row.blocks
    if low > -infinity(MANTISSA):
        count = list_blocks(row, low, infinity(MANTISSA))
    value, target = value_of(state.key, MANTISSA), state.tied_target - row.head
    stop = tl.where(state.quota > 0, row.columns, 0) - row.head
    if (state.quota > 0) & (state.quota < row.columns):
        ends, ends_used = ends_of(row)
        at_ends = load(row, ends, ends_used, MANTISSA, False)
        quota, stop = _take(
            tl.where(ends < 0, at_ends, -INF), ends, value, target, state.quota.to(tl.int32), stop
        )
        offset, used = tile_of(row, 0, 0, MANTISSA)
        x, in_tile, first = tl.full(offset.shape, -INF, tl.float32), 0, 0
        while (first < count) & (in_tile < quota):  # only count, as far as the tile that uses the quota up
            offset, used = tile_of(row, count, first, MANTISSA)
            x, quota = load(row, offset, used, MANTISSA, CONTIGUOUS), quota - in_tile
            in_tile = tl.sum(tl.sum(_tied(x, offset, value, target), 1))
            first += TILE
        quota, stop = _take(x, offset, value, target, quota, stop)
        quota, stop = _take(tl.where(ends < 0, -INF, at_ends), ends, value, target, quota, stop)
    return low, count, Edge(value, stop, target)
