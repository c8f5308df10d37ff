"""The kernels of `contract.py`, each over a range of rows. Per-row tensors arrive as NumPy arrays."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ...sampling import IGNORE_INDEX
from .. import state as s
from ..state import BLOCK
from .compiler import Kernel, inline
from .floats import (
    LN2,
    ROUNDER,
    Row,
    doubles,
    fixed,
    keys,
    load,
    power,
    raw_of,
    round_like,
    store,
    values,
    widen,
)
from .lanes import bits, count_ones, greatest, lane, lowest_one, ramp, repeat, total, where

STEP = 16  # lanes for arithmetic, few enough to stay in registers; a comparison takes a whole block


class Grid(NamedTuple):
    """A [..., width] tensor of any strides."""

    addresses: Any  # of each row
    stride: int
    width: int
    fill: Any  # as in Row


@inline
def _row(grid: Any, r: int, width: int) -> Row:
    return Row(grid.addresses[r], grid.stride, width, grid.fill)


@inline
def _value(row: Any, key: int) -> Any:
    return values(repeat(raw_of(row, key), STEP))


@inline
def _mass(x: Any, peak: float, scale: float) -> Any:
    """z / ln 2, and exp(z)."""
    return power((x - peak) * scale)


@inline
def _limb(real: Any, fine: bool) -> Any:
    return fixed((real - ((real + ROUNDER) - ROUNDER)) * s.ONE if fine else real)


@inline
def _is_kept(x: Any, start: int, edge: Any, stop: int, target: int) -> Any:
    column = ramp(STEP) + start
    return (x > edge) | ((x == edge) & ((column < stop) | (column == target)))


@inline
def _fill(row: Any, start: int, value: float) -> None:
    """From `start` to the row's end."""
    lanes = values(repeat(row.fill, BLOCK))
    for column in range(start, row.width, BLOCK):
        store(row, column, where(lanes > lanes, lanes, value))


@Kernel
def index(first, last, logits, entries, blocks, targets, settings, top_k, first_id, key_bits, peaks):  # type: ignore[no-untyped-def]
    missing = entries.fill
    for r in range(first, last):
        peaks[r, :] = missing
        if targets[r] == IGNORE_INDEX or logits.width == 0:
            blocks[r, :] = missing
            continue
        row, top = _row(logits, r, logits.width), missing
        for block in range(blocks.shape[1]):
            entry = greatest(keys(load(row, block * BLOCK, BLOCK)))
            blocks[r, block], top = entry, max(top, entry)
        peaks[r, s.TOP], peaks[r, s.END] = top, first_id + row.width
        if first_id <= targets[r] < first_id + row.width:
            peaks[r, s.TARGET] = lane(keys(load(row, targets[r] - first_id, 1)), 0)

        k = settings[r, s.TOP_K]
        if top_k and 0 < k <= entries.width:  # bisect for the 16 leading bits of the k-th greatest entry
            row, bound = _row(entries, r, entries.width), np.int64(missing)
            for bit in range(key_bits - 1, key_bits - 17, -1):
                higher, reach = (0 if bit == key_bits - 1 else bound + (1 << bit)), 0
                for start in range(0, row.width, BLOCK):
                    reach += count_ones(bits(load(row, start, BLOCK) >= higher))
                bound = higher if reach >= k else bound
            peaks[r, s.BOUND] = bound


@Kernel
def tally(first, last, logits, blocks, rows, bracket, bins, by_mass, floors, out):  # type: ignore[no-untyped-def]
    # Gather the tokens in the bracket, then weigh them a vector at a time. `blocks` is this search's own copy.
    buffer = np.full(logits.width + BLOCK, logits.fill)
    weights = np.empty(bins + 1, np.int64)
    for r in range(first, last):
        out[r, :] = 0
        low, high, zone, shift = bracket.low[r], bracket.high[r], bracket.zone[r], bracket.shift[r]
        if low > high:
            continue
        row, found = _row(logits, r, logits.width), Row(buffer.ctypes.data, 1, len(buffer), logits.fill)
        peak, scale, n, below = rows.peak[r], 1 / (LN2 * rows.temperature[r]), 0, 0
        floor = floors[r] if len(floors) else high
        above, under = _value(row, floor), _value(row, low)
        for block in range(blocks.shape[1]):
            start, entry, inside = block * BLOCK, blocks[r, block], 0
            if entry >= low:
                raw = load(row, start, BLOCK)
                inside = bits((keys(raw) >= low) & (keys(raw) <= high))
                if inside == -1:
                    store(found, n, raw)
                    n += BLOCK
                    continue
                if inside == 0:
                    blocks[r, block] = low - 1
                while inside:
                    buffer[n] = lane(load(row, start + lowest_one(inside), 1), 0)
                    n, inside = n + 1, inside & (inside - 1)
            if entry > floor:
                lanes = repeat(0, STEP)
                for step in range(0, BLOCK, STEP):
                    x = values(load(row, start + step, STEP))
                    lanes = lanes + fixed(where((x > above) & (x < under), _mass(x, peak, scale)[1], 0))
                below += total(lanes)

        weights[:] = 0
        top_bin = (max(high - zone, 0) if high >= 0 else min(high + zone, -1)) >> shift
        for start in range(0, n, STEP):
            raw = load(found, start, STEP)
            key = widen(keys(raw))
            key = where(key >= 0, where(key > zone, key - zone, 0), where(key < -zone, key + zone, -1))
            slot = where(ramp(STEP) < n - start, ((key >> shift) - top_bin) * -1, bins)
            weight = fixed(_mass(values(raw), peak, scale)[1]) if by_mass else repeat(1, STEP)
            for i in range(STEP):
                weights[np.uint32(lane(slot, i))] += lane(weight, i)
        for i in range(bins):
            out[r, i], below = weights[i], below + weights[i]
        if len(floors):
            out[r, bins] = below


@inline
def _weigh(row: Any, entries: Any, key: int, peak: float, scale: float, entropy: bool, fine: bool) -> Any:
    """The mass and the moment of the tokens above a key."""
    edge, mass, moment = _value(row, key), 0, 0
    for block in range(len(entries)):
        if entries[block] > key:
            masses = moments = repeat(0, STEP)
            for step in range(0, BLOCK, STEP):
                x = values(load(row, block * BLOCK + step, STEP))
                t, weight = _mass(x, peak, scale)
                weight = where(x > edge, weight, 0)
                masses = masses + _limb(weight, fine)
                if entropy:
                    moments = moments + _limb(weight * t * -LN2, fine)
            mass, moment = mass + total(masses), moment + total(moments)
    return mass, moment


@Kernel
def sums(first, last, logits, blocks, rows, cutoffs, massless, entropy, unfiltered, own, first_id, out):  # type: ignore[no-untyped-def]
    for r in range(first, last):
        out[:, r, :] = 0
        out[0, r, own] = first_id << 32
        if rows.state[r] != s.SCORED:
            continue
        row, key, count, tied = _row(logits, r, logits.width), cutoffs[r], 0, 0
        for block in range(blocks.shape[1]):
            if blocks[r, block] >= key:
                found = keys(load(row, block * BLOCK, BLOCK))
                count, tied = count + count_ones(bits(found > key)), tied + count_ones(bits(found == key))
        tied = tied if raw_of(row, key) != row.fill else 0  # -inf is no token
        out[0, r, s.COUNT], out[0, r, own] = count, out[0, r, own] + tied

        peak, scale = rows.peak[r], 1 / (LN2 * rows.temperature[r])
        t, weight = _mass(_value(row, key), peak, scale)
        for limb in range(len(out)):
            fine = limb > 0
            out[limb, r, s.TIED_MASS] = tied * lane(_limb(weight, fine), 0)
            out[limb, r, s.TIED_MOMENT] = tied * lane(_limb(weight * t * -LN2, fine), 0) if entropy else 0
            for column in range(s.MASS, s.ALL_MASS + 1 if unfiltered else s.MASS + 1, s.ALL_MASS - s.MASS):
                floor = max(key, massless[r]) if column == s.MASS else massless[r]
                mass, moment = _weigh(row, blocks[r], floor, peak, scale, entropy, fine)
                out[limb, r, column], out[limb, r, column + 1] = mass, moment


@Kernel
def locate(first, last, logits, blocks, ties, stops):  # type: ignore[no-untyped-def]
    for r in range(first, last):
        row, key, quota, target = _row(logits, r, logits.width), ties.key[r], ties.quota[r], ties.target[r]
        stops[r] = row.width if quota else 0
        for block in range(blocks.shape[1] if 0 < quota < s.ALL else 0):
            if blocks[r, block] >= key:
                start = block * BLOCK
                tied = bits(keys(load(row, start, BLOCK)) == key)
                if start <= target < start + BLOCK:
                    tied &= ~(1 << (target - start))
                if count_ones(tied) >= quota:
                    for _ in range(quota - 1):
                        tied &= tied - 1
                    stops[r] = start + lowest_one(tied) + 1
                    break
                quota -= count_ones(tied)


@Kernel
def gradient(first, last, logits, blocks, rows, kept, slopes, unfiltered, upstream, out):  # type: ignore[no-untyped-def]
    for r in range(first, last):
        row, whole, tokens = (
            _row(logits, r, logits.width),
            _row(out, r, out.width),
            _row(out, r, logits.width),
        )
        if rows.state[r] != s.SCORED:
            _fill(whole, 0, math.nan if rows.state[r] == s.BROKEN else 0.0)
            continue
        key, stop, target = kept.key[r], kept.stop[r], kept.target[r]
        edge, peak, scale = _value(row, key), rows.peak[r], 1 / (LN2 * rows.temperature[r])
        a, b, c, d = slopes.kept[r], slopes.kept_z[r] * LN2, slopes.all[r], slopes.all_z[r] * LN2
        for block in range(blocks.shape[1]):
            if blocks[r, block] < key and not unfiltered:
                store(tokens, block * BLOCK, repeat(raw_of(row, 0), BLOCK))
                continue
            for step in range(0, BLOCK, STEP):
                start = block * BLOCK + step
                x = values(load(row, start, STEP))
                t, mass = _mass(x, peak, scale)
                grad = mass * (t * b + a)
                if upstream is not None:
                    grad = grad + values(load(_row(upstream, r, row.width), start, STEP)) * (scale * LN2)
                grad = where(_is_kept(x, start, edge, stop, target), grad, 0)
                store(tokens, start, grad + mass * (t * d + c) if unfiltered else grad)
        _fill(whole, row.width, 0.0)
        if upstream is None and target >= 0:
            _fill(_row(out, r, target + 1), target, slopes.target[r])


@Kernel
def log_softmax(first, last, logits, blocks, rows, kept, log_masses, out):  # type: ignore[no-untyped-def]
    for r in range(first, last):
        row, whole = _row(logits, r, logits.width), _row(out, r, out.width)
        if rows.state[r] != s.SCORED:
            _fill(whole, 0, math.nan if rows.state[r] == s.BROKEN else 0.0)
            continue
        key, stop, target = kept.key[r], kept.stop[r], kept.target[r]
        edge, peak, scale, log_mass = _value(row, key), rows.peak[r], 1 / rows.temperature[r], log_masses[r]
        _fill(whole, 0, -math.inf)
        for block in range(blocks.shape[1]):
            if blocks[r, block] >= key:
                for start in range(block * BLOCK, (block + 1) * BLOCK, STEP):
                    x = values(load(row, start, STEP))
                    logprobs = round_like((doubles(x) - peak) * scale - log_mass, x)
                    store(whole, start, where(_is_kept(x, start, edge, stop, target), logprobs, -math.inf))


@Kernel
def sum_kept(first, last, logits, blocks, rows, kept, upstream, out):  # type: ignore[no-untyped-def]
    for r in range(first, last):
        row, dense, lanes = _row(logits, r, logits.width), _row(upstream, r, logits.width), repeat(0.0, STEP)
        key, stop, target = kept.key[r], kept.stop[r], kept.target[r]
        edge = _value(row, key)
        for block in range(blocks.shape[1] if rows.state[r] == s.SCORED else 0):
            if blocks[r, block] >= key:
                for start in range(block * BLOCK, (block + 1) * BLOCK, STEP):
                    is_kept = _is_kept(values(load(row, start, STEP)), start, edge, stop, target)
                    lanes = lanes + doubles(where(is_kept, values(load(dense, start, STEP)), 0))
        out[r] = 0.0
        for i in range(STEP):
            out[r] += lane(lanes, i)
