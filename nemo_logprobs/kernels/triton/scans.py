"""The kernels of `contract.py` that reduce rows of logits to a few numbers. One program takes one row.

UNIT says that the columns are adjacent. Loops are `while` loops, which every version's interpreter can run.
"""

from typing import NamedTuple

import triton.language as tl

from ..state import Bracket, Kept, Rows, Ties
from .floats import (
    FLOAT32,
    INF,
    LN2,
    decode,
    fixed,
    infinity,
    key_below,
    key_of,
    missing,
    power,
    squash,
    value_of,
)
from .launch import inline, kernel
from .names import (
    ALL_MASS,
    ALL_MOMENT,
    BOUND,
    COUNT,
    END,
    IGNORE_INDEX,
    MASS,
    MASSLESS,
    MOMENT,
    SCORED,
    TARGET,
    TIED_MASS,
    TIED_MOMENT,
    TIES,
    TOP,
    TOP_K,
)
from .tiles import (
    BLOCK,
    TILE,
    Grid,
    Row,
    at,
    index_size,
    list_blocks,
    load,
    load_raw,
    open_row,
    per_vector,
    rim_of,
    row_pointer,
    tile_of,
)

FOLDED = tl.constexpr(2048)  # the most entries that top-k's bound is chosen from


class Source(NamedTuple):
    """The logits, their index, and room to list blocks. The last entry of a row's index is its head."""

    logits: Grid
    index: tl.tensor
    live: tl.tensor


@inline
def open_source(source: Source, columns: tl.tensor, M: tl.constexpr) -> tl.tuple:
    """This program's row number, its row, its index and its list."""
    r = tl.program_id(0).to(tl.int64)
    row, entries = open_row(row_pointer(source.logits, r), columns, M), index_size(columns)
    return r, row, source.index + r * entries, source.live + r * entries


@inline
def lowest_live(row: Row, index: tl.tensor, key: tl.tensor, M: tl.constexpr) -> tl.tensor:
    """The least entry of a live block. Recomputed logits may be aligned otherwise: then all are live."""
    return tl.where(tl.load(index + index_size(row.columns) - 1) == row.head, key.to(tl.int32), missing(M))


@inline
def scaling(rows: Rows, r: tl.tensor) -> tl.tuple:
    """The arguments of `power`."""
    return tl.load(rows.peak + r).to(tl.float32), (1.0 / (tl.load(rows.temperature + r) * LN2)).to(tl.float32)


@inline
def is_kept(
    x: tl.tensor, offset: tl.tensor, edge: tl.tensor, stop: tl.tensor, target: tl.tensor
) -> tl.tensor:
    """`stop` and `target` are offsets from the head too. Without a target, it counts as any token."""
    survives = offset < stop
    if target is not None:
        survives |= offset == target
    return (x > edge) | ((x == edge) & survives)


@inline
def open_kept(kept: Kept, r: tl.tensor, row: Row, M: tl.constexpr) -> tl.tuple:
    """The cutoff's key, then the arguments of `is_kept`."""
    key, stop, target = tl.load(kept.key + r), tl.load(kept.stop + r), tl.load(kept.target + r)
    return key, value_of(key, M), stop.to(tl.int32) - row.head, target.to(tl.int32) - row.head


@kernel
def index(
    source: Source,
    columns: tl.int32,
    targets: tl.tensor,
    settings: tl.tensor,
    first_id: tl.int32,
    peaks: tl.tensor,
    WITH_TOP_K: tl.constexpr,
    M: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    r, row, entries, _ = open_source(source, columns, M)
    target = tl.load(targets + r)
    read = target != IGNORE_INDEX
    blocks = tl.where(read, row.blocks, 0)
    offset, used = rim_of(row, read)
    top = tl.max(key_of(load_raw(row, offset, used, M, False), M))

    tops, first = tl.full([2 * TILE], 0, tl.int32) + top, 0
    while first < index_size(columns):
        block = first + tl.arange(0, 2 * TILE)
        within = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        entry = tl.max(key_of(load_raw(row, within, block[:, None] < blocks, M, UNIT), M), 1)
        stored = tl.where(block == index_size(columns) - 1, row.head, entry)
        tl.store(entries + block, stored, mask=block < index_size(columns))
        tops = tl.maximum(tops, entry)
        first += 2 * TILE

    held = (target >= first_id) & (target < first_id + columns)
    raw = tl.load(row.first + tl.where(held, target - first_id, 0) * row.stride, mask=held, other=0)
    bound = missing(M)
    if WITH_TOP_K:  # fold the index into registers, and bisect for 16 bits of its k-th greatest entry
        tl.debug_barrier()
        folded, first = tl.full([FOLDED], 0, tl.int32) + bound, 0
        while first < row.blocks:
            some = first + tl.arange(0, FOLDED)
            more = tl.load(entries + some, mask=some < index_size(columns)).to(tl.int32)
            folded = tl.where(some < row.blocks, tl.maximum(folded, more), folded)
            first += FOLDED
        k = tl.load(settings + r * 4 + TOP_K)
        k = tl.where((k >= 1) & (k <= FOLDED), k, FOLDED + 1).to(tl.int32)
        bound = tl.where(tl.sum((folded >= 0).to(tl.int32)) >= k, 0, bound)
        for bit in range(15):
            higher = bound + ((1 << (30 if M == FLOAT32 else 14)) >> bit)
            bound = tl.where(tl.sum((folded >= higher).to(tl.int32)) >= k, higher, bound)
    tl.store(peaks + r * 4 + TOP, tl.max(tops))
    tl.store(peaks + r * 4 + TARGET, tl.where(held, key_of(raw, M), missing(M)))
    tl.store(peaks + r * 4 + BOUND, bound)
    tl.store(peaks + r * 4 + END, tl.where(columns > 0, first_id + columns, missing(M)))


class Bins(NamedTuple):
    """One row's bracket, with its ends as floats, and with `zone` and `shift` for keys that fill 32 bits."""

    origin: tl.tensor  # a key's bin is at origin + (~squash(key) >> shift)
    low: tl.tensor
    high: tl.tensor
    zone: tl.tensor
    shift: tl.tensor


@inline
def _spare_bits(M: tl.constexpr) -> tl.tensor:
    return tl.full([], 0 if M == FLOAT32 else 16, tl.int32)


@inline
def _flat(tile: tl.tensor) -> tl.tensor:
    return tl.reshape(tile, [tile.shape[0] * tile.shape[1]])


@inline
def _mass(x: tl.tensor, floor: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Given a `floor`, 0 at or below it."""
    t = (x - peak) * scale
    if floor is not None:
        t = tl.where(x > floor, t, -INF)
    return fixed(tl.exp2(t))


@inline
def _bin(
    raw: tl.tensor,
    bins: Bins,
    peak: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    BY_MASS: tl.constexpr,
    M: tl.constexpr,
) -> tl.tuple:
    """Add a tile to the bins. For each vector: its mass above `floor`, and whether it was in any bin."""
    raw = tl.trans(raw)  # atomics are dealt out to the threads in turn: let each get its own vector's
    x, word = decode(raw, M), raw.to(tl.int32) << _spare_bits(M)
    inside, zone = x >= bins.low, bins.zone
    if floor is None:  # only top-p's first bracket has a zone, and it reaches the top
        inside, zone = inside & (x <= bins.high), 0
    # ~squash(key), from the float's own bits
    depth = tl.where(x < 0, tl.maximum(word + (0x7FFFFFFF - zone), 0), (zone - 1) - tl.maximum(word, zone))
    mass = _mass(x, floor, peak, scale)
    pointers, weight = bins.origin + _flat(depth >> bins.shift), mass if BY_MASS else inside.to(tl.int32)
    tl.atomic_add(pointers, _flat(weight), mask=_flat(inside), sem="relaxed")
    return tl.sum(mass, 0), tl.max(inside.to(tl.int32), 0)


@kernel
def tally(
    source: Source,
    columns: tl.int32,
    rows: Rows,
    brackets: Bracket,
    floors: tl.tensor,
    stamps: tl.tensor,
    stamp: tl.int32,
    out: tl.tensor,
    width: tl.int32,
    BY_MASS: tl.constexpr,
    M: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    """Given `stamps`, it visits only blocks with this `stamp`, and raises it in those that have a token."""
    r, row, entries, live = open_source(source, columns, M)
    out += r * width
    tl.store(out + tl.arange(0, 128), 0, mask=tl.arange(0, 128) < width)
    low, high = tl.load(brackets.low + r).to(tl.int32), tl.load(brackets.high + r).to(tl.int32)
    if low <= high:
        zone, shift = tl.load(brackets.zone + r).to(tl.int32), tl.load(brackets.shift + r).to(tl.int32)
        origin, spare = out + 1 + (squash(high, zone) >> shift), _spare_bits(M)
        bins = Bins(origin, value_of(low, M), value_of(high, M), zone << spare, shift + spare)
        peak, scale = scaling(rows, r)
        floor = None
        if floors is not None:
            massless = key_below(tl.load(rows.peak + r), tl.load(rows.temperature + r) * MASSLESS, M)
            floor_key = tl.minimum(tl.maximum(tl.load(floors + r), massless).to(tl.int32), low - 1)
            floor = value_of(floor_key, M)
        row_stamps = None
        if stamps is not None:
            row_stamps = stamps + r * index_size(columns)

        count = list_blocks(row, entries, low, infinity(M), row_stamps, stamp, live)  # also awaits the zeros
        rim, rim_used = rim_of(row)
        total = tl.sum(_bin(load_raw(row, rim, rim_used, M, False), bins, peak, scale, floor, BY_MASS, M)[0])
        binned, first = per_vector(tl.int64, M, TILE // 2), 0  # atomics take registers for their addresses
        while first < count:
            offset, used = tile_of(row, live, count, first, M, TILE // 2)
            mass, found = _bin(load_raw(row, offset, used, M, UNIT), bins, peak, scale, floor, BY_MASS, M)
            if stamps is not None:
                tl.store(row_stamps + tl.min(offset, 1) // BLOCK, stamp + 1, mask=found > 0)
            binned += mass
            first += TILE // 2

        if floors is not None:  # the blocks wholly below the bracket only add to the total
            total, masses = total + tl.sum(binned), per_vector(tl.int64, M)
            tl.debug_barrier()
            count, first = list_blocks(row, entries, floor_key + 1, low - 1, None, stamp, live), 0
            while first < count:
                offset, used = tile_of(row, live, count, first, M)
                masses += tl.sum(_mass(load(row, offset, used, M, UNIT), floor, peak, scale), 1)
                first += TILE
            tl.store(out + width - 1, total + tl.sum(masses))


@inline
def _terms(x: tl.tensor, edge: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """For each vector: (tokens above the edge << 32) + those at it, then sums, which are free if unused."""
    t, mass = power(x, peak, scale)
    above, moment, mass = x > edge, fixed(mass * (t * -LN2)), fixed(mass)
    counts = tl.sum(tl.where(above, 1 << 16, (x == edge).to(tl.int32)), 1)
    counts = ((counts >> 16).to(tl.int64) << 32) + (counts & 0xFFFF)
    return (
        counts,
        tl.sum(tl.where(above, mass, 0), 1),
        tl.sum(tl.where(above, moment, 0), 1),
        tl.sum(mass, 1),
        tl.sum(moment, 1),
    )


@kernel
def sums(
    source: Source,
    columns: tl.int32,
    rows: Rows,
    keys: tl.tensor,
    first_id: tl.int32,
    out: tl.tensor,
    rank: tl.int32,
    ranks: tl.int32,
    ENTROPY: tl.constexpr,
    UNFILTERED: tl.constexpr,
    M: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    r, row, entries, live = open_source(source, columns, M)
    scored, key = tl.load(rows.state + r) == SCORED, tl.load(keys + r).to(tl.int32)
    peak, scale = scaling(rows, r)
    edge = value_of(key, M)
    low = missing(M) if UNFILTERED else key
    count, first = list_blocks(row, entries, low, tl.where(scored, infinity(M), missing(M)), None, 0, live), 0

    counts = per_vector(tl.int64, M)
    mass, moment, all_mass, all_moment = counts, counts, counts, counts
    while first < count:
        offset, used = tile_of(row, live, count, first, M)
        terms = _terms(load(row, offset, used, M, UNIT), edge, peak, scale)
        counts, mass, moment = counts + terms[0], mass + terms[1], moment + terms[2]
        all_mass, all_moment = all_mass + terms[3], all_moment + terms[4]
        first += TILE
    rim, rim_used = rim_of(row, scored)
    last = _terms(load(row, rim, rim_used, M, False), edge, peak, scale)

    both = tl.sum(counts) + tl.sum(last[0])
    tied = tl.where(edge > -INF, both & 0xFFFFFFFF, 0)  # -inf is no token
    t, each = power(edge, peak, scale)
    out += r * (TIES + ranks)
    tl.store(out + COUNT, both >> 32)
    tl.store(out + MASS, tl.sum(mass) + tl.sum(last[1]))
    tl.store(out + MOMENT, tl.sum(moment) + tl.sum(last[2]) if ENTROPY else 0)
    tl.store(out + TIED_MASS, tied * fixed(each))
    tl.store(out + TIED_MOMENT, tied * fixed(each * (t * -LN2)) if ENTROPY else 0)
    tl.store(out + ALL_MASS, tl.sum(all_mass) + tl.sum(last[3]) if UNFILTERED else 0)
    tl.store(out + ALL_MOMENT, tl.sum(all_moment) + tl.sum(last[4]) if ENTROPY and UNFILTERED else 0)
    other = 0
    while other < ranks:
        tl.store(out + TIES + other, tl.where(other == rank, (first_id.to(tl.int64) << 32) + tied, 0))
        other += 1


@inline
def _tied(x: tl.tensor, offset: tl.tensor, edge: tl.tensor, target: tl.tensor) -> tl.tensor:
    return ((x == edge) & (offset != target)).to(tl.int32)


@inline
def _take(
    x: tl.tensor, offset: tl.tensor, edge: tl.tensor, target: tl.tensor, quota: tl.tensor, stop: tl.tensor
) -> tl.tuple:
    """Spend the quota on a tile's ties. Gives what is left, and the offset after the tie that used it up."""
    tied = _tied(x, offset, edge, target)
    in_vector = tl.sum(tied, 1)
    count = tl.sum(in_vector)
    if (quota > 0) & (quota <= count):
        place = (tl.cumsum(in_vector, 0) - in_vector)[:, None] + tl.cumsum(tied, 1)
        stop = tl.sum(tl.where((tied > 0) & (place == quota), offset + 1, 0))
    return quota - count, stop


@kernel
def locate(
    source: Source, columns: tl.int32, ties: Ties, stops: tl.tensor, M: tl.constexpr, UNIT: tl.constexpr
) -> None:
    r, row, entries, live = open_source(source, columns, M)
    whole_quota, key = tl.load(ties.quota + r), tl.load(ties.key + r)
    stop = tl.where(whole_quota > 0, columns, 0) - row.head
    if (whole_quota > 0) & (whole_quota < columns):
        edge, target = value_of(key, M), tl.load(ties.target + r).to(tl.int32) - row.head
        count = list_blocks(row, entries, lowest_live(row, entries, key, M), infinity(M), None, 0, live)
        rim, rim_used = rim_of(row)
        ends = load(row, rim, rim_used, M, False)
        quota, stop = _take(tl.where(rim < 0, ends, -INF), rim, edge, target, whole_quota.to(tl.int32), stop)
        offset, used = tile_of(row, live, 0, 0, M)
        x, in_tile, first = tl.full(offset.shape, -INF, tl.float32), 0, 0
        while (first < count) & (in_tile < quota):  # only count, as far as the tile that uses the quota up
            offset, used = tile_of(row, live, count, first, M)
            x, quota = load(row, offset, used, M, UNIT), quota - in_tile
            in_tile = tl.sum(tl.sum(_tied(x, offset, edge, target), 1))
            first += TILE
        quota, stop = _take(x, offset, edge, target, quota, stop)
        quota, stop = _take(tl.where(rim < 0, -INF, ends), rim, edge, target, quota, stop)
    tl.store(stops + r, stop + row.head)


@kernel
def sum_kept(
    source: Source,
    columns: tl.int32,
    rows: Rows,
    kept: Kept,
    upstream: Grid,
    out: tl.tensor,
    M: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    r, row, entries, live = open_source(source, columns, M)
    scored = tl.load(rows.state + r) == SCORED
    key, edge, stop, target = open_kept(kept, r, row, M)
    dense, stride = row_pointer(upstream, r)
    high = tl.where(scored, infinity(M), missing(M))
    count, first = list_blocks(row, entries, lowest_live(row, entries, key, M), high, None, 0, live), 0
    totals = per_vector(tl.float64, M, TILE // 2)  # single loads take registers for their addresses
    while first < count:
        offset, used = tile_of(row, live, count, first, M, TILE // 2)
        wanted = used & is_kept(load(row, offset, used, M, UNIT), offset, edge, stop, target)
        terms = tl.load(at(dense, stride, row.head, offset, False), mask=wanted, other=0)
        totals += tl.sum(decode(terms, FLOAT32), 1).to(tl.float64)
        first += TILE // 2
    rim, rim_used = rim_of(row, scored)
    rim_used &= is_kept(load(row, rim, rim_used, M, False), rim, edge, stop, target)
    ends = decode(tl.load(at(dense, stride, row.head, rim, False), mask=rim_used, other=0), FLOAT32)
    tl.store(out + r, tl.sum(totals) + tl.sum(ends.to(tl.float64)))
