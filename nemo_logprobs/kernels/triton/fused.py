"""Each method of `steps.py` as one kernel, line for line. A program takes ROWS rows."""

import sys

import torch
import triton.language as tl

from ..state import Bracket, Cutoff, Outputs, Rows, Slopes, Softmax, Ties
from .floats import INF, ONE, infinity, key_below, missing, squash, value_of
from .launch import inline, kernel
from .names import (
    ALL,
    ALL_MASS,
    ALL_MOMENT,
    BOUND,
    BROKEN,
    COUNT,
    END,
    IGNORE_INDEX,
    IGNORED,
    MASS,
    MAX_TEMPERATURE,
    MIN_P,
    MIN_TEMPERATURE,
    MOMENT,
    NO_TARGET,
    SCORED,
    TARGET,
    TEMPERATURE,
    TIED_MASS,
    TIED_MOMENT,
    TIES,
    TOP,
    TOP_K,
    TOP_P,
)

ROWS = tl.constexpr(128)
NARROWED = tl.constexpr(4)  # the rows of a program that also holds their bins
LOWEST, LOWEST_DOUBLE = tl.constexpr(torch.finfo(torch.float32).min), tl.constexpr(-sys.float_info.max)


@inline
def _rows(n: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """This program's rows, and which exist. The rest repeat the last row, so that loads need no mask."""
    r = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)
    return tl.minimum(r, n - 1), r < n


@inline
def _store(tensors: tl.tuple, r: tl.tensor, mask: tl.tensor, values: tl.tuple) -> None:
    for i in tl.static_range(len(values)):
        tl.store(tensors[i] + r, values[i], mask=mask)


@inline
def _double(value: tl.constexpr) -> tl.tensor:
    return tl.full([], value, tl.float64)  # a bare literal would pass through float32


@inline
def _load_rows(rows: Rows, r: tl.tensor) -> Rows:
    return Rows(tl.load(rows.state + r), tl.load(rows.peak + r), tl.load(rows.temperature + r))


@inline
def _load_cutoff(cutoff: Cutoff, r: tl.tensor) -> Cutoff:
    return Cutoff(tl.load(cutoff.key + r), tl.load(cutoff.limit + r), tl.load(cutoff.need + r))


@inline
def _filtered(row: Rows, settings: tl.tensor) -> tl.tensor:
    return (row.state == SCORED) & (tl.load(settings + TEMPERATURE) != 0)


@inline
def _z(key: tl.tensor, row: Rows, M: tl.constexpr) -> tl.tensor:
    return tl.maximum((value_of(key, M).to(tl.float64) - row.peak) / row.temperature, _double(LOWEST_DOUBLE))


@inline
def _min_p_key(row: Rows, settings: tl.tensor, M: tl.constexpr) -> tl.tensor:
    min_p = tl.where(_filtered(row, settings), tl.load(settings + MIN_P), 0.0)
    return key_below(row.peak, row.temperature * tl.log(min_p), M)


@inline
def _bracket(
    on: tl.tensor, low: tl.tensor, high: tl.tensor, zone: tl.tensor, goal: tl.tensor, bins: tl.tensor
) -> tl.tuple:
    low, high = tl.where(on, low, 1), tl.where(on, high, 0)
    first, last, shift = squash(low, zone), squash(high, zone), tl.zeros_like(low)
    for bit in tl.static_range(4, -1, -1):  # bisect for the least shift that is not too fine
        trial = shift + ((1 << bit) - 1)
        shift += ((last >> trial) - bins >= first >> trial).to(tl.int64) << bit
    return low, high, zone, shift, tl.where(on, goal, 0)


@kernel
def start(
    n: tl.int32,
    peaks: tl.tensor,
    targets: tl.tensor,
    settings: tl.tensor,
    rows: Rows,
    cutoff: Cutoff,
    WITH_MIN_P: tl.constexpr,
    M: tl.constexpr,
) -> None:
    r, mask = _rows(n, ROWS)
    peaks, settings, target = peaks + r * 4, settings + r * 4, tl.load(targets + r)
    top, temperature = tl.load(peaks + TOP), tl.load(settings + TEMPERATURE)
    top_p, min_p = tl.load(settings + TOP_P), tl.load(settings + MIN_P)
    sound = (top > -infinity(M)) & (top < infinity(M))
    sound &= (tl.load(peaks + TARGET) != missing(M)) | (target == tl.full([], NO_TARGET, tl.int64))
    usable = (temperature >= _double(MIN_TEMPERATURE)) & (temperature <= _double(MAX_TEMPERATURE))
    sound &= (usable | (temperature == 0)) & (tl.load(settings + TOP_K) >= -1)
    sound &= (top_p > 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    state = tl.where(target == IGNORE_INDEX, IGNORED, tl.where(sound, SCORED, BROKEN))
    peak = tl.where(state == SCORED, value_of(top, M), 0.0).to(tl.float64)
    row = Rows(state, peak, tl.where((state == SCORED) & usable, temperature, 1.0))
    zero = tl.zeros([ROWS], tl.int64)
    key = _min_p_key(row, settings, M) if WITH_MIN_P else zero - infinity(M)
    _store(rows, r, mask, row)
    _store(cutoff, r, mask, (key, zero, zero + ALL))


@kernel
def open_top_k(
    n: tl.int32,
    peaks: tl.tensor,
    settings: tl.tensor,
    rows: Rows,
    cutoff: Cutoff,
    bins: tl.int32,
    out: Bracket,
) -> None:
    r, mask = _rows(n, ROWS)
    peaks, settings = peaks + r * 4, settings + r * 4
    k = tl.load(settings + TOP_K)
    on = _filtered(_load_rows(rows, r), settings) & (k > 0) & (k < tl.load(peaks + END).to(tl.float64))
    low = tl.maximum(tl.load(peaks + BOUND), tl.load(cutoff.key + r) + 1)
    high = tl.load(peaks + TOP).to(tl.int64)
    _store(out, r, mask, _bracket(on, low, high, tl.zeros_like(low), tl.where(on, k, 0.0).to(tl.int64), bins))


@kernel
def open_top_p(
    n: tl.int32,
    peaks: tl.tensor,
    settings: tl.tensor,
    rows: Rows,
    before: Cutoff,
    bins: tl.int32,
    out: Bracket,
    standing: Cutoff,
    WITH_MIN_P: tl.constexpr,
    M: tl.constexpr,
) -> None:
    r, mask = _rows(n, ROWS)
    peaks, settings, row = peaks + r * 4, settings + r * 4, _load_rows(rows, r)
    key, limit, need = _load_cutoff(before, r)
    if WITH_MIN_P:
        floor = _min_p_key(row, settings, M)
        key, limit = tl.maximum(floor, key), tl.where(floor < key, limit, 0)
    p = tl.load(settings + TOP_P)
    on = _filtered(row, settings) & (p < 1)
    gap = row.temperature * tl.log((1 - p) / tl.load(peaks + END).to(tl.float64))
    low, high = tl.maximum(key_below(row.peak, gap, M), key) + 1, tl.load(peaks + TOP).to(tl.int64)
    zone = tl.maximum((tl.maximum(tl.abs(low), tl.abs(high)) >> M) - 7, 0) << M
    _store(out, r, mask, _bracket(on, low, high, zone, tl.zeros_like(low) + 1, bins))
    _store(standing, r, mask, (key, limit, need))


@kernel
def aim(
    n: tl.int32,
    settings: tl.tensor,
    rows: Rows,
    before: Cutoff,
    goals: tl.tensor,
    tally: tl.tensor,
    width: tl.int32,
    out: tl.tensor,
    M: tl.constexpr,
) -> None:
    r, mask = _rows(n, ROWS)
    each = tl.floor(tl.exp(_z(tl.load(before.key + r), _load_rows(rows, r), M)) * ONE + 0.5)
    total = tl.load(tally + r * width + width - 1).to(tl.float64) + each * tl.load(before.limit + r).to(
        tl.float64
    )
    goal = tl.maximum(tl.ceil(total * tl.load(settings + r * 4 + TOP_P)).to(tl.int64), 1)
    tl.store(out + r, tl.where(tl.load(goals + r) > 0, goal, 0), mask=mask)


@kernel
def narrow(
    n: tl.int32,
    bracket: Bracket,
    cutoff: Cutoff,
    tally: tl.tensor,
    width: tl.int32,
    bins: tl.int32,
    next_bins: tl.int32,
    narrowed: Bracket,
    out: Cutoff,
    BY_MASS: tl.constexpr,
    KEEP_TIES: tl.constexpr,
) -> None:
    r, mask = _rows(n, NARROWED)
    low, high, zone = tl.load(bracket.low + r), tl.load(bracket.high + r), tl.load(bracket.zone + r)
    shift, goal = tl.load(bracket.shift + r), tl.load(bracket.goal + r)
    key, limit, need = _load_cutoff(cutoff, r)
    slot = tl.arange(0, 64)[None, :]
    weights = tl.load(tally + r[:, None] * width + slot, mask=slot < bins, other=0).to(tl.int64)
    total, live = tl.sum(weights, 1), goal > 0
    goal = tl.where(low > key + 1, tl.minimum(goal, total), goal)
    reached = live & (goal <= total)
    short = tl.cumsum(weights, 1) < goal[:, None]
    chosen = tl.sum(short.to(tl.int32), 1)
    weight = tl.sum(tl.where(slot == chosen[:, None], weights, 0), 1)
    goal -= tl.sum(tl.where(short, weights, 0), 1)

    first = ((squash(high, zone) >> shift) - chosen) << shift
    last = first + (tl.full([], 1, tl.int64) << shift) - 1
    low = tl.maximum(low, first + tl.where(first > 0, zone, tl.where(first < 0, -zone, 0)))
    high = tl.minimum(high, last + tl.where(last > -1, zone, tl.where(last < -1, -zone, 0)))

    found = reached & (low == high)
    if not BY_MASS:
        limit = tl.where(found, weight if KEEP_TIES else goal, limit)
    else:
        limit = tl.where(found, ALL, limit)
        if not KEEP_TIES:
            need = tl.where(found | (live & ~reached), goal, need)
    _store(out, r, mask, (tl.where(found, low, key), limit, need))
    _store(narrowed, r, mask, _bracket(reached & ~found, low, high, tl.zeros_like(zone), goal, next_bins))


@inline
def _softmax(z: tl.tensor, member: tl.tensor, mass: tl.tensor, moment: tl.tensor) -> Softmax:
    mass = tl.maximum(mass, 1.0)
    log_mass = tl.log(mass)
    return Softmax(tl.where(member, z - log_mass, -INF), log_mass, log_mass + moment / mass)


@inline
def _real(fixed: tl.tensor) -> tl.tensor:
    return fixed.to(tl.float64) * (1 / ONE)


@inline
def _nearest_quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of a and max(b, 1). A GPU divides int64 in a subroutine, around which it spills registers."""
    return (a.to(tl.float64) / tl.maximum(b, 1).to(tl.float64) + 0.5).to(tl.int64)


@inline
def _output(value: tl.tensor, state: tl.tensor) -> tl.tensor:
    value = tl.where(value > -INF, tl.maximum(value, LOWEST), value).to(tl.float32)
    otherwise = tl.where(state == BROKEN, 0x7FC00000, 0).to(tl.float32, bitcast=True)
    return tl.where(state == SCORED, value, otherwise)


@kernel
def finish(
    n: tl.int32,
    peaks: tl.tensor,
    targets: tl.tensor,
    rows: Rows,
    cutoff: Cutoff,
    sums: tl.tensor,
    ranks: tl.int32,
    first_id: tl.int32,
    columns: tl.int32,
    outputs: Outputs,
    ties: Ties,
    filtered: Softmax,
    unfiltered: Softmax,
    INCLUDE_OUTSIDE: tl.constexpr,
    M: tl.constexpr,
) -> None:
    r, mask = _rows(n, ROWS)
    row, sums = _load_rows(rows, r), sums + r * (TIES + ranks)
    key, limit, need = _load_cutoff(cutoff, r)
    tied, ahead, rank = tl.zeros_like(key), tl.zeros_like(key), 0
    while rank < ranks:
        packed = tl.load(sums + TIES + rank)
        tied += packed & 0xFFFFFFFF
        ahead += tl.where(packed >> 32 < first_id, packed & 0xFFFFFFFF, 0)
        rank += 1
    each_mass = _nearest_quotient(tl.load(sums + TIED_MASS), tied)
    each_moment = _nearest_quotient(tl.load(sums + TIED_MOMENT), tied)
    needed = tl.minimum(_nearest_quotient(need, each_mass), tied)
    needed += (needed * tl.maximum(each_mass, 1) < need).to(tl.int64)
    taken = tl.minimum(tl.minimum(tied, limit), tl.where(need != ALL, needed, ALL))

    target, id, scored = tl.load(peaks + r * 4 + TARGET), tl.load(targets + r), row.state == SCORED
    target_tied = (target == key) & (taken > 0)
    inside = (target > key) | target_tied
    quota = tl.maximum(taken - ahead - (target_tied & (id >= first_id)).to(tl.int64), 0)
    quota = tl.where((taken == tied) & (taken > 0), ALL, quota)
    column = tl.where(scored & (id >= first_id) & (id < first_id + columns), id - first_id, -1)

    finite = target > -infinity(M)
    z = _z(target, row, M)
    mass = _real(tl.load(sums + MASS) + each_mass * taken)
    moment = _real(tl.load(sums + MOMENT) + each_moment * taken)
    if INCLUDE_OUTSIDE:
        added = tl.where(finite & ~inside, tl.exp(z), 0.0)
        mass, moment = mass + added, moment - tl.where(added > 0, z * added, 0.0)
    kept = _softmax(z, finite if INCLUDE_OUTSIDE else inside, mass, moment)
    every = _softmax(z, finite, _real(tl.load(sums + ALL_MASS)), _real(tl.load(sums + ALL_MOMENT)))

    results = (
        _output(kept.logprob, row.state),
        _output(kept.entropy, row.state),
        _output(every.logprob, row.state),
        _output(every.entropy, row.state),
        tl.where(scored, inside, row.state == IGNORED),
        tl.where(scored, tl.load(sums + COUNT) + taken, 0),
    )
    _store(outputs, r, mask, results)
    tl.store(ties.quota + r, quota, mask=mask)
    tl.store(ties.target + r, column, mask=mask)
    _store(filtered, r, mask, kept)
    _store(unfiltered, r, mask, every)


@inline
def _slopes(
    r: tl.tensor, temperature: tl.tensor, softmax: Softmax, of_logprob: tl.tensor, of_entropy: tl.tensor
) -> tl.tuple:
    logprob, log_mass = tl.load(softmax.logprob + r), tl.load(softmax.log_mass + r)
    entropy = tl.load(softmax.entropy + r)
    member = logprob > -INF
    g, h = tl.where(member, of_logprob, 0.0) / temperature, of_entropy / temperature
    per_mass, p = -tl.exp(-log_mass), tl.exp(logprob)
    target = g * (1 - p) - h * p * (logprob + entropy)  # float64 resolves 1 - p more finely than the sums do
    return (g + h * (entropy - log_mass)) * per_mass, h * per_mass, tl.where(member, target, 0.0)


@inline
def _upstream(grad: tl.tensor, stride: tl.tensor, r: tl.tensor) -> tl.tensor:
    return tl.zeros([ROWS], tl.float64) if grad is None else tl.load(grad + r * stride).to(tl.float64)


@kernel
def slopes(
    n: tl.int32,
    temperatures: tl.tensor,
    filtered: Softmax,
    unfiltered: Softmax,
    grad0: tl.tensor,
    stride0: tl.int64,
    grad1: tl.tensor,
    stride1: tl.int64,
    grad2: tl.tensor,
    stride2: tl.int64,
    grad3: tl.tensor,
    stride3: tl.int64,
    out: Slopes,
) -> None:
    """Takes the upstream gradients of the four float outputs, each with its stride, or None."""
    r, mask = _rows(n, ROWS)
    temperature = tl.load(temperatures + r)
    kept = _slopes(r, temperature, filtered, _upstream(grad0, stride0, r), _upstream(grad1, stride1, r))
    every = _slopes(r, temperature, unfiltered, _upstream(grad2, stride2, r), _upstream(grad3, stride3, r))
    _store(out, r, mask, (kept[0], kept[1], every[0], every[1], kept[2] + every[2]))
