"""The kernels of `contract.py`, each over a range of rows. Per-row tensors arrive as NumPy arrays."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ...sampling import IGNORE_INDEX
from .. import state as s
from ..state import BLOCK, Bracket, Kept, Rows, Slopes, Ties
from .compiler import Kernel, inline
from .floats import (
    LIGHT,
    LN2,
    Row,
    doubles,
    fixed,
    fixed_sum,
    keys,
    light_sum,
    load,
    power,
    prefetch,
    raw_of,
    round_like,
    store,
    values,
    widen,
)
from .lanes import bits, count_ones, greatest, lane, lowest_one, ramp, repeat, save, truncate, where
from .steps import squash

Array = Any  # of NumPy's
Vector = Any  # Lanes, a block wide unless it says otherwise
AHEAD = 12  # live blocks that are on their way to the cache


class Grid(NamedTuple):
    """A [..., width] tensor of any strides."""

    addresses: Array  # of each row
    stride: int
    width: int
    fill: Any  # as in Row


@inline
def _row(grid: Grid, r: int, width: int) -> Row:
    return Row(grid.addresses[r], grid.stride, width, grid.fill)


@inline
def _value(row: Row, key: int) -> Vector:
    return values(repeat(raw_of(row, key), BLOCK))


@inline
def _mass(x: Vector, peak: float, scale: float) -> tuple[Vector, Vector]:
    """z / ln 2, and exp(z)."""
    return power((x - peak) * scale)


@inline
def _if_kept(
    x: Vector, start: int, edge: Vector, stop: int, target: int, kept: Vector, other: float
) -> Vector:
    if start <= target < start + BLOCK or start < stop < start + BLOCK:
        column = ramp(BLOCK) + start
        return where((x > edge) | ((x == edge) & ((column < stop) | (column == target))), kept, other)
    return where(x >= edge, kept, other) if start < stop else where(x > edge, kept, other)


@inline
def _fill(row: Row, start: int, value: float) -> None:
    """From `start` to the row's end."""
    lanes = values(repeat(row.fill, BLOCK))
    for column in range(start, row.width, BLOCK):
        store(row, column, where(lanes > lanes, lanes, value))


@inline
def _find_live(row: Row, index: Grid, r: int, key: int, starts: Array) -> int:
    """List the first columns of the blocks that reach a key."""
    entries, n = _row(index, r, index.width), 0
    for first in range(0, entries.width, BLOCK):
        live = bits(load(entries, first, BLOCK) >= key)
        while live:
            starts[n] = (first + lowest_one(live)) * BLOCK
            if n < AHEAD:
                prefetch(row, starts[n])
            n, live = n + 1, live & (live - 1)
    return n


@inline
def _visit(row: Row, starts: Array, i: int, live: int) -> Vector:
    """Load a listed block. Waiting for memory one block at a time would cost more than the arithmetic."""
    prefetch(row, starts[np.uint64(min(i + AHEAD, live - 1))])
    return load(row, starts[np.uint64(i)], BLOCK)


@Kernel
def index(
    first: int,
    last: int,
    logits: Grid,
    blocks: Grid,
    targets: Array,
    settings: Array,
    top_k: bool,
    first_id: int,
    key_bits: int,
    peaks: Array,
) -> None:
    for r in range(first, last):
        row, entries, top = _row(logits, r, logits.width), _row(blocks, r, blocks.width), blocks.fill
        peaks[r, :] = blocks.fill
        for block in range(entries.width):
            entry = (
                blocks.fill if targets[r] == IGNORE_INDEX else greatest(keys(load(row, block * BLOCK, BLOCK)))
            )
            store(entries, block, repeat(entry, 1))
            top = max(top, entry)
        if row.width:
            peaks[r, s.TOP], peaks[r, s.END] = top, first_id + row.width
        if first_id <= targets[r] < first_id + row.width:
            peaks[r, s.TARGET] = lane(keys(load(row, targets[r] - first_id, 1)), 0)

        k, bound = settings[r, s.TOP_K], blocks.fill + 0  # as an int64
        if top_k and 0 < k <= entries.width:  # bisect for the 16 leading bits of the k-th greatest entry
            for bit in range(key_bits - 1, key_bits - 17, -1):
                higher, reach = (0 if bit == key_bits - 1 else bound + (1 << bit)), 0
                for start in range(0, entries.width, BLOCK):
                    reach += count_ones(bits(load(entries, start, BLOCK) >= higher))
                bound = higher if reach >= k else bound
            peaks[r, s.BOUND] = bound


@inline
def _mass_between(row: Row, starts: Array, live: int, floor: int, low: int, peak: float, scale: float) -> int:
    """Of the tokens above the key `floor` and below the key `low`."""
    above, under, total = _value(row, floor), _value(row, low), 0
    if lane(_mass(under, peak, scale)[1], 0) <= LIGHT and lane(_mass(above, peak, scale)[1], 0) * s.ONE < 0.5:
        for i in range(live):  # top-p alone spends most of its time here
            x = values(_visit(row, starts, i, live))
            if bits(x < under):
                total += light_sum(where(x < under, _mass(x, peak, scale)[1], 0))
    else:
        for i in range(live):
            x = values(_visit(row, starts, i, live))
            total += fixed_sum(where((x > above) & (x < under), _mass(x, peak, scale)[1], 0), False)
    return total


@inline
def _gather(row: Row, entries: Row, starts: Array, live: int, low: int, high: int, buffer: Array) -> int:
    """Copy the tokens in [low, high] to the buffer, and count them. Blocks with none leave `entries`."""
    found, n = Row(buffer.ctypes.data, 1, len(buffer), row.fill), 0
    for i in range(live):
        raw = _visit(row, starts, i, live)
        inside = bits((keys(raw) >= low) & (keys(raw) <= high))
        source, end = np.uint64(n if inside == -1 else len(buffer) - 2 * BLOCK), n + count_ones(inside)
        store(found, source, raw)
        if inside == 0:
            store(entries, starts[i] // BLOCK, repeat(entries.fill, 1))
        n = end if inside == -1 else n
        while n < end:
            for _ in range(4):  # a few too many cost less than guessing wrong where the loop ends
                buffer[np.uint64(n)] = buffer[source + np.uint64(lowest_one(inside))]
                n, inside = n + 1, inside & (inside - 1)
        n = end
    return n


@Kernel
def tally(
    first: int,
    last: int,
    logits: Grid,
    blocks: Grid,
    rows: Rows,
    bracket: Bracket,
    bins: int,
    by_mass: bool,
    floors: Array,
    out: Array,
) -> None:
    """`blocks` is the search's own copy of the index."""
    buffer, starts = np.full(logits.width + 3 * BLOCK, logits.fill), np.empty(blocks.width, np.int64)
    slots, weights = np.empty(BLOCK, np.int32), np.ones(BLOCK, np.int64)
    sums = np.empty(4 * bins, np.int64)  # four for each bin, so that neighbours don't wait for each other
    for r in range(first, last):
        out[r, :] = 0
        low, high, zone, shift = bracket.low[r], bracket.high[r], bracket.zone[r], bracket.shift[r]
        if low > high:
            continue
        row, found = _row(logits, r, logits.width), Row(buffer.ctypes.data, 1, len(buffer), logits.fill)
        peak, scale, total = rows.peak[r], 1 / (LN2 * rows.temperature[r]), 0
        if len(floors) and floors[r] < low - 1:
            live = _find_live(row, blocks, r, floors[r] + 1, starts)
            total = _mass_between(row, starts, live, floors[r], low, peak, scale)
        live = _find_live(row, blocks, r, low, starts)
        n = _gather(row, _row(blocks, r, blocks.width), starts, live, low, high, buffer)

        sums[:] = 0
        top_bin = squash(high, zone) >> shift
        for start in range(0, n, BLOCK):
            raw = load(found, start, BLOCK)
            key = widen(keys(raw))
            key = where(key >= 0, where(key > zone, key - zone, 0), where(key < -zone, key + zone, -1))
            save(slots, truncate((key >> shift) - top_bin) * -4 + (ramp(BLOCK) & 3))
            if by_mass:
                save(weights, fixed(_mass(values(raw), peak, scale)[1]))
            for i in range(min(BLOCK, n - start)):
                sums[np.uint32(slots[i])] += weights[i]
        for i in range(bins):
            out[r, i] = sums[4 * i] + sums[4 * i + 1] + sums[4 * i + 2] + sums[4 * i + 3]
            total += out[r, i]
        if len(floors):
            out[r, bins] = total


@Kernel
def sums(
    first: int,
    last: int,
    logits: Grid,
    blocks: Grid,
    rows: Rows,
    cutoffs: Array,
    entropy: bool,
    unfiltered: bool,
    own: int,
    first_id: int,
    out: Array,
) -> None:
    starts = np.empty(blocks.width, np.int64)
    for r in range(first, last):
        out[:, r, :] = 0
        out[0, r, own] = first_id << 32
        if rows.state[r] != s.SCORED:
            continue
        row, key = _row(logits, r, logits.width), cutoffs[r]
        edge, peak, scale = _value(row, key), rows.peak[r], 1 / (LN2 * rows.temperature[r])
        live = _find_live(row, blocks, r, blocks.fill + 1 if unfiltered else key, starts)
        for limb in range(len(out)):
            fine, count, tied, mass, moment, all_mass, all_moment = limb > 0, 0, 0, 0, 0, 0, 0
            for i in range(live):
                raw = _visit(row, starts, i, live)
                count += count_ones(bits(keys(raw) > key))
                tied += count_ones(bits(keys(raw) == key))
                t, weight = _mass(values(raw), peak, scale)
                if unfiltered:
                    all_mass += fixed_sum(weight, fine)
                    all_moment += fixed_sum(weight * t * -LN2, fine) if entropy else 0
                weight = where(values(raw) > edge, weight, 0)
                mass += fixed_sum(weight, fine)
                moment += fixed_sum(weight * t * -LN2, fine) if entropy else 0
            tied = tied if raw_of(row, key) != row.fill else 0  # -inf is no token
            if limb == 0:
                out[0, r, s.COUNT], out[0, r, own] = count, (first_id << 32) + tied
            out[limb, r, s.MASS], out[limb, r, s.MOMENT] = mass, moment
            out[limb, r, s.ALL_MASS], out[limb, r, s.ALL_MOMENT] = all_mass, all_moment
            t, weight = _mass(values(repeat(raw_of(row, key), 1)), peak, scale)
            out[limb, r, s.TIED_MASS] = tied * fixed_sum(weight, fine)
            out[limb, r, s.TIED_MOMENT] = tied * fixed_sum(weight * t * -LN2, fine) if entropy else 0


@Kernel
def locate(first: int, last: int, logits: Grid, blocks: Grid, ties: Ties, stops: Array) -> None:
    starts = np.empty(blocks.width, np.int64)
    for r in range(first, last):
        row, key, quota, target = _row(logits, r, logits.width), ties.key[r], ties.quota[r], ties.target[r]
        stops[r] = row.width if quota else 0
        live = _find_live(row, blocks, r, key, starts) if 0 < quota < s.ALL else 0
        for i in range(live):
            start = starts[i]
            tied = bits(keys(_visit(row, starts, i, live)) == key)
            if start <= target < start + BLOCK:
                tied &= ~(1 << (target - start))
            if count_ones(tied) >= quota:
                for _ in range(quota - 1):
                    tied &= tied - 1
                stops[r] = start + lowest_one(tied) + 1
                break
            quota -= count_ones(tied)


@Kernel
def gradient(
    first: int,
    last: int,
    logits: Grid,
    blocks: Grid,
    rows: Rows,
    kept: Kept,
    slopes: Slopes,
    unfiltered: bool,
    upstream: Grid | None,
    out: Grid,
) -> None:
    starts = np.empty(blocks.width, np.int64)
    for r in range(first, last):
        row, whole, done = _row(logits, r, logits.width), _row(out, r, out.width), 0
        if rows.state[r] != s.SCORED:
            _fill(whole, 0, math.nan if rows.state[r] == s.BROKEN else 0.0)
            continue
        key, stop, target = kept.key[r], kept.stop[r], kept.target[r]
        edge, peak, scale = _value(row, key), rows.peak[r], 1 / (LN2 * rows.temperature[r])
        a, b, c, d = slopes.kept[r], slopes.kept_z[r] * LN2, slopes.all[r], slopes.all_z[r] * LN2
        live = _find_live(row, blocks, r, blocks.fill + 1 if unfiltered else key, starts)
        for i in range(live):
            start = starts[i]
            x = values(_visit(row, starts, i, live))
            t, mass = _mass(x, peak, scale)
            grad = mass * (t * b + a)
            if upstream is not None:
                grad = grad + values(load(_row(upstream, r, row.width), start, BLOCK)) * (scale * LN2)
            grad = _if_kept(x, start, edge, stop, target, grad, 0.0)
            if unfiltered:
                grad = grad + mass * (t * d + c)
            if done < start:
                _fill(_row(out, r, start), done, 0.0)
            store(whole, start, grad)
            done = start + BLOCK
        _fill(whole, min(done, row.width), 0.0)
        if upstream is None and target >= 0:
            _fill(_row(out, r, target + 1), target, slopes.target[r])


@Kernel
def log_softmax(
    first: int, last: int, logits: Grid, blocks: Grid, rows: Rows, kept: Kept, log_masses: Array, out: Grid
) -> None:
    starts = np.empty(blocks.width, np.int64)
    for r in range(first, last):
        row, whole = _row(logits, r, logits.width), _row(out, r, out.width)
        if rows.state[r] != s.SCORED:
            _fill(whole, 0, math.nan if rows.state[r] == s.BROKEN else 0.0)
            continue
        key, stop, target = kept.key[r], kept.stop[r], kept.target[r]
        edge, peak, scale, log_mass = _value(row, key), rows.peak[r], 1 / rows.temperature[r], log_masses[r]
        live = _find_live(row, blocks, r, key, starts)
        _fill(whole, 0, -math.inf)
        for i in range(live):
            x = values(_visit(row, starts, i, live))
            logprobs = round_like((doubles(x) - peak) * scale - log_mass, x)
            store(whole, starts[i], _if_kept(x, starts[i], edge, stop, target, logprobs, -math.inf))


@Kernel
def sum_kept(
    first: int, last: int, logits: Grid, blocks: Grid, rows: Rows, kept: Kept, upstream: Grid, out: Array
) -> None:
    starts, parts = np.empty(blocks.width, np.int64), np.empty(BLOCK, np.float64)
    for r in range(first, last):
        row, dense, lanes = _row(logits, r, logits.width), _row(upstream, r, logits.width), repeat(0.0, BLOCK)
        key, stop, target = kept.key[r], kept.stop[r], kept.target[r]
        live = _find_live(row, blocks, r, key, starts) if rows.state[r] == s.SCORED else 0
        for i in range(live):
            x, terms = values(_visit(row, starts, i, live)), values(load(dense, starts[i], BLOCK))
            lanes = lanes + doubles(_if_kept(x, starts[i], _value(row, key), stop, target, terms, 0.0))
        save(parts, lanes)
        out[r] = parts.sum()
