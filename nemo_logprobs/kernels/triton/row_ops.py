"""The steps of `torch/row_ops.py` for one row. Keys are int32, and counts and masses int64."""

import sys
from typing import NamedTuple

import torch
import triton.language as tl

from ..state import Bracket, Cutoff, Plan, RowState, Stats, Sums
from .floats import (
    INF,
    ONE,
    compress,
    double,
    expand,
    infinity,
    key_below,
    mass_of,
    missing,
    scale_of,
    value_of,
)
from .launch import Bytes, Float32s, Float64s, Int32, Int64, Int64s, inline
from .names import (
    ALL,
    BROKEN,
    IGNORE_INDEX,
    IGNORED,
    MAX_BINS,
    MAX_TEMPERATURE,
    MIN_TEMPERATURE,
    NO_TARGET,
    SCORED,
    STATE_COLUMNS,
)
from .tiles import row_number

LOWEST, LOWEST_DOUBLE = tl.constexpr(torch.finfo(torch.float32).min), tl.constexpr(-sys.float_info.max)


class Request(NamedTuple):
    """A Query, as a kernel's argument. Options are tested at run time, so that one binary serves them all."""

    targets: Int64s
    table: Float64s
    options: Int32  # a bit for each field of Plan, then one for whether there is a table
    temperature: Int64  # the bits of a float64, as are the rest
    top_k: Int64
    top_p: Int64
    min_p: Int64


class Outputs(NamedTuple):
    """The tensors of a Scores."""

    logprobs: Float32s
    entropy: Float32s
    unfiltered_logprobs: Float32s
    unfiltered_entropy: Float32s
    logsumexp: Float32s
    in_support: Bytes
    num_kept: Int64s
    token_rank: Int64s
    state: Int64s


class Asked(NamedTuple):
    """One row of a Request."""

    plan: Plan
    target: tl.tensor
    temperature: tl.tensor
    top_k: tl.tensor
    top_p: tl.tensor
    min_p: tl.tensor


class Task(NamedTuple):
    """What is known of a row once its statistics are."""

    asked: Asked
    stats: Stats
    status: tl.tensor
    filtered: tl.tensor  # scored, and not greedy
    temperature: tl.tensor  # 1 unless it is filtered
    peak: tl.tensor  # float32, as is the scale: the arguments of `power`
    scale: tl.tensor
    early_min_p: tl.tensor  # min-p's cutoff key if it comes before the searches, or else the key of -inf
    late_min_p: tl.tensor  # the same if it comes after top-p


@inline
def _bit(options: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    return (options & (1 << PLACE)) != 0


@inline
def _float64(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@inline
def read_request(request: Request, POSSIBLE: tl.constexpr = -1) -> Asked:
    """Options whose bits are not in POSSIBLE are known to be off, so their code is left out."""
    r, options = row_number(), request.options & POSSIBLE
    plan = Plan(
        _bit(options, 0),
        _bit(options, 1),
        _bit(options, 2),
        _bit(options, 3),
        _bit(options, 4),
        _bit(options, 5),
        _bit(options, 6),
        _bit(options, 7),
        _bit(options, 8),
        _bit(options, 9),
        _bit(options, 10),
    )
    temperature, top_k = _float64(request.temperature), _float64(request.top_k)
    top_p, min_p = _float64(request.top_p), _float64(request.min_p)
    if _bit(options, 11):
        own = request.table + r * 4
        temperature, top_k, top_p, min_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    return Asked(plan, tl.load(request.targets + r), temperature, top_k, top_p, min_p)


@inline
def start(asked: Asked, stats: Stats, MANTISSA: tl.constexpr) -> Task:
    plan, inf = asked.plan, infinity(MANTISSA)
    sound = (stats.top > -inf) & (stats.top < inf)
    sound &= (stats.target_key != missing(MANTISSA)) | (asked.target == tl.full([], NO_TARGET, tl.int64))
    usable = (asked.temperature >= double(MIN_TEMPERATURE)) & (asked.temperature <= double(MAX_TEMPERATURE))
    sound &= (usable | (asked.temperature == 0)) & (asked.top_k >= -1)
    sound &= (asked.top_p > 0) & (asked.top_p <= 1) & (asked.min_p >= 0) & (asked.min_p <= 1)
    status = tl.where(asked.target == IGNORE_INDEX, IGNORED, tl.where(sound, SCORED, BROKEN))
    filtered = (status == SCORED) & usable
    peak = tl.where(status == SCORED, value_of(stats.top, MANTISSA), 0.0)
    temperature, key = tl.where(filtered, asked.temperature, 1.0), -inf
    if plan.min_p & filtered:
        key = key_below(peak.to(tl.float64), temperature * tl.log(asked.min_p), MANTISSA)
    waits = plan.min_p_last & plan.top_p  # min-p commutes with top-k
    early_min_p, late_min_p = tl.where(waits, -inf, key), tl.where(waits, key, -inf)
    return Task(
        asked, stats, status, filtered, temperature, peak, scale_of(temperature), early_min_p, late_min_p
    )


@inline
def first_cutoff(task: Task) -> Cutoff:
    return Cutoff(task.early_min_p, tl.zeros([], tl.int64), tl.full([], ALL, tl.int64))


@inline
def bracket_if(
    on: tl.tensor, low: tl.tensor, high: tl.tensor, zero_band: tl.tensor, remaining: tl.tensor
) -> Bracket:
    remaining = tl.where(on, remaining, tl.zeros([], tl.int64))
    return Bracket(tl.where(on, low, 1), tl.where(on, high, 0), tl.where(on, zero_band, 0), remaining)


@inline
def closed() -> Bracket:
    return bracket_if(tl.zeros([], tl.int1), 1, 0, 0, 0)


@inline
def key_with_mass(task: Task, mass: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """The highest key of a token with less than this mass, where the top token has 1."""
    return key_below(task.peak.to(tl.float64), task.temperature * tl.log(mass), MANTISSA)


@inline
def open_top_k(task: Task, cutoff: Cutoff) -> Bracket:
    k = task.asked.top_k
    on = task.filtered & (k > 0) & (k < task.stats.end.to(tl.float64))
    low = tl.maximum(task.stats.bound, cutoff.key + 1)
    return bracket_if(on, low, task.stats.top, 0, tl.where(on, k, 0.0).to(tl.int64))


@inline
def open_top_p(task: Task, cutoff: Cutoff, MANTISSA: tl.constexpr) -> Bracket:
    p, top = task.asked.top_p, task.stats.top
    light = key_with_mass(task, (1 - p) / task.stats.end.to(tl.float64), MANTISSA)
    low = tl.maximum(light, tl.maximum(cutoff.key, task.late_min_p)) + 1
    zero_band = tl.maximum((tl.maximum(tl.abs(low), tl.abs(top)) >> MANTISSA) - 7, 0) << MANTISSA
    return bracket_if(task.filtered & (p < 1), low, top, zero_band, 1)


@inline
def open_search(task: Task, cutoff: Cutoff, by_mass: tl.tensor, MANTISSA: tl.constexpr) -> Bracket:
    bracket = open_top_k(task, cutoff)
    if by_mass:
        bracket = open_top_p(task, cutoff, MANTISSA)
    return bracket


@inline
def measured(task: Task, cutoff: Cutoff) -> Cutoff:
    first = task.asked.plan.top_p_first
    return Cutoff(
        tl.where(first, task.early_min_p, cutoff.key), tl.where(first, 0, cutoff.limit), cutoff.need
    )


@inline
def top_p_share(task: Task, total: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.ceil(total.to(tl.float64) * task.asked.top_p).to(tl.int64), 1)


@inline
def set_top_p_target(
    task: Task, bracket: Bracket, cutoff: Cutoff, above: tl.tensor, MANTISSA: tl.constexpr
) -> tl.tuple:
    of = measured(task, cutoff)
    total = above + mass_of(value_of(of.key, MANTISSA), task.peak, task.scale) * of.limit
    remaining = tl.where(bracket.remaining > 0, top_p_share(task, total), 0)
    limit = tl.where(task.late_min_p < cutoff.key, cutoff.limit, 0)
    raised = Cutoff(tl.maximum(task.late_min_p, cutoff.key), limit, cutoff.need)
    return Bracket(bracket.low, bracket.high, bracket.zero_band, remaining), raised


@inline
def bin_shift(bracket: Bracket, bins: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    low = compress(bracket.low, bracket.zero_band, MANTISSA).to(tl.int64)
    high, shift = compress(bracket.high, bracket.zero_band, MANTISSA).to(tl.int64), 0
    for bit in tl.static_range(4, -1, -1):  # bisect for the least shift that is not too fine
        trial = shift + ((1 << bit) - 1)
        shift += ((high >> trial) - bins >= low >> trial).to(tl.int32) << bit
    return shift


@inline
def reachable(bracket: Bracket, cutoff: Cutoff, total: tl.tensor) -> tl.tensor:
    """What remains to keep, given the bracket's total weight. If a bound set `low`, the cutoff is inside."""
    return tl.where(bracket.low > cutoff.key + 1, tl.minimum(bracket.remaining, total), bracket.remaining)


@inline
def settle(
    task: Task,
    cutoff: Cutoff,
    by_mass: tl.tensor,
    found: tl.tensor,
    fell_short: tl.tensor,
    key: tl.tensor,
    weight: tl.tensor,
    remaining: tl.tensor,
) -> Cutoff:
    """The cutoff after a search that `found` a key, whose tokens have this weight, or that `fell_short`."""
    plan = task.asked.plan
    limit = tl.where(by_mass, ALL, tl.where(plan.keep_top_k_ties, weight, remaining))
    need = tl.where(by_mass & ~plan.keep_top_p_ties & (found | fell_short), remaining, cutoff.need)
    return Cutoff(tl.where(found, key, cutoff.key), tl.where(found, limit, cutoff.limit), need)


@inline
def select_bin(
    task: Task,
    bracket: Bracket,
    cutoff: Cutoff,
    weights: tl.tensor,
    bins: tl.tensor,
    by_mass: tl.tensor,
    MANTISSA: tl.constexpr,
) -> tl.tuple:
    """`weights` is the histogram, with zeros after its `bins`."""
    total, live, band = tl.sum(weights), bracket.remaining > 0, bracket.zero_band
    remaining = reachable(bracket, cutoff, total)
    reached = live & (remaining <= total)
    short = tl.cumsum(weights, 0) < remaining
    chosen = tl.sum(short.to(tl.int32))
    weight = tl.sum(tl.where(tl.arange(0, MAX_BINS) == chosen, weights, 0))
    remaining -= tl.sum(tl.where(short, weights, 0))

    top, shift = compress(bracket.high, band, MANTISSA), bin_shift(bracket, bins, MANTISSA)
    first = ((top >> shift) - chosen) << shift
    last = tl.minimum(first + ((1 << shift) - 1), top)
    low = tl.maximum(bracket.low, expand(first, band, MANTISSA))
    high = tl.minimum(bracket.high, expand(last + 1, band, MANTISSA) - 1)
    found = reached & (low == high)
    settled = settle(task, cutoff, by_mass, found, live & ~reached, low, weight, remaining)
    return bracket_if(reached & ~found, low, high, 0, remaining), settled


@inline
def nearest_quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of a and max(b, 1). A GPU divides int64 in a subroutine, around which it spills registers."""
    return (a.to(tl.float64) / tl.maximum(b, 1).to(tl.float64) + 0.5).to(tl.int64)


@inline
def ties_taken(cutoff: Cutoff, sums: Sums) -> tl.tensor:
    needed = tl.minimum(nearest_quotient(cutoff.need, sums.each_mass), sums.tied)
    needed += (needed * tl.maximum(sums.each_mass, 1) < cutoff.need).to(tl.int64)
    return tl.minimum(tl.minimum(sums.tied, cutoff.limit), tl.where(cutoff.need != ALL, needed, ALL))


@inline
def _real(fixed: tl.tensor) -> tl.tensor:
    return fixed.to(tl.float64) * (1 / ONE)


@inline
def _softmax(z: tl.tensor, member: tl.tensor, mass: tl.tensor, moment: tl.tensor) -> tl.tuple:
    mass = tl.maximum(mass, 1.0)
    log_mass = tl.log(mass)
    return tl.where(member, z - log_mass, -INF), log_mass, log_mass + moment / mass


@inline
def _store_result(pointer: tl.tensor, value: tl.tensor, status: tl.tensor) -> None:
    value = tl.where(value > -INF, tl.maximum(value, LOWEST), value).to(tl.float32)
    otherwise = tl.where(status == BROKEN, 0x7FC00000, 0).to(tl.float32, bitcast=True)
    tl.store(pointer + row_number(), tl.where(status == SCORED, value, otherwise))


@inline
def finish_row(
    task: Task,
    cutoff: Cutoff,
    sums: Sums,
    first_id: tl.tensor,
    columns: tl.tensor,
    out: Outputs,
    MANTISSA: tl.constexpr,
) -> None:
    plan, id, target_key, status = task.asked.plan, task.asked.target, task.stats.target_key, task.status
    r, scored, taken = row_number(), status == SCORED, ties_taken(cutoff, sums)
    target_tied = (target_key == cutoff.key) & (taken > 0)
    inside = (target_key > cutoff.key) | target_tied
    quota = tl.maximum(taken - sums.tied_ahead - (target_tied & (id >= first_id)).to(tl.int64), 0)
    quota = tl.where((taken == sums.tied) & (taken > 0), ALL, quota)
    column = tl.where(scored & (id >= first_id) & (id < first_id + columns), id - first_id, -1)

    finite, peak = target_key > -infinity(MANTISSA), task.peak.to(tl.float64)
    z = (value_of(target_key, MANTISSA).to(tl.float64) - peak) / task.temperature
    z = tl.maximum(z, double(LOWEST_DOUBLE))
    mass, moment = _real(sums.mass + sums.each_mass * taken), _real(sums.moment + sums.each_moment * taken)
    if plan.include_outside & finite & ~inside:
        added = tl.exp(z)
        mass, moment = mass + added, moment - z * added
    kept = _softmax(z, tl.where(plan.include_outside, finite, inside), mass, moment)
    every = kept  # any finite numbers serve, if their results get no gradient
    if plan.unfiltered:
        every = _softmax(z, finite, _real(sums.all_mass), _real(sums.all_moment))
        _store_result(out.unfiltered_logprobs, every[0], status)
        _store_result(out.logsumexp, peak / task.temperature + every[1], status)
        if plan.entropy:
            _store_result(out.unfiltered_entropy, every[2], status)

    _store_result(out.logprobs, kept[0], status)
    if plan.entropy:
        _store_result(out.entropy, kept[2], status)
    tl.store(out.in_support + r, tl.where(scored, inside, status == IGNORED).to(tl.int8))
    tl.store(out.num_kept + r, tl.where(scored, sums.above + taken, 0))
    if plan.token_rank:
        tl.store(out.token_rank + r, tl.where(scored, sums.above_target + 1, 0))

    integers = (status, cutoff.key, quota, tl.where(target_tied, column, -1), column)
    doubles = (peak, task.temperature, kept[0], kept[1], kept[2], every[0], every[1], every[2])
    store_all(out.state + r * STATE_COLUMNS, integers)
    store_all((out.state + r * STATE_COLUMNS + len(integers)).to(tl.pointer_type(tl.float64)), doubles)


@inline
def store_all(pointer: tl.tensor, values: tl.tuple) -> None:
    for i in tl.static_range(len(values)):
        tl.store(pointer + i, values[i])


@inline
def load_state(table: tl.tensor) -> RowState:
    integers = table + row_number() * STATE_COLUMNS
    doubles = integers.to(tl.pointer_type(tl.float64))
    return RowState(
        tl.load(integers).to(tl.int32),
        tl.load(integers + 1).to(tl.int32),
        tl.load(integers + 2),
        tl.load(integers + 3).to(tl.int32),
        tl.load(integers + 4).to(tl.int32),
        tl.load(doubles + 5),
        tl.load(doubles + 6),
        tl.load(doubles + 7),
        tl.load(doubles + 8),
        tl.load(doubles + 9),
        tl.load(doubles + 10),
        tl.load(doubles + 11),
        tl.load(doubles + 12),
    )


@inline
def grad_coeffs(
    logprob: tl.tensor, log_mass: tl.tensor, entropy: tl.tensor, g: tl.tensor, h: tl.tensor
) -> tl.tuple:
    member = logprob > -INF
    g, per_mass, p = tl.where(member, g, 0.0), -tl.exp(-log_mass), tl.exp(logprob)
    target = g * (1 - p) - h * p * (logprob + entropy)  # float64 resolves 1 - p more finely than the sums do
    return (g + h * (entropy - log_mass)) * per_mass, h * per_mass, tl.where(member, target, 0.0)
