"""The steps of `torch/row_ops.py` for one row."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from ...sampling import IGNORE_INDEX, MAX_TEMPERATURE, MIN_TEMPERATURE
from .. import state as s
from ..state import ALL, Bracket, Cutoff, Plan, RowState, Stats
from .floats import LN2, Span, fixed_sum, nearest_key, power, raw_of, values
from .lanes import lane, repeat
from .pipeline import function, inline
from .scalars import as_double, as_word, larger, smaller

Array = Any  # of NumPy's
LOWEST_DOUBLE = -sys.float_info.max


class KeyFormat(NamedTuple):
    """The numbers of a `Format`."""

    bits: int
    mantissa: int
    compression: int
    infinity: int
    missing: int
    lowest: float  # of a result
    span: Span  # an empty one, whose type names the format


class Request(NamedTuple):
    """A Query, as a kernel's argument."""

    targets: Array
    settings: Array  # a table with a row for each target, or with one for all
    plan: Plan
    format: KeyFormat


class Outputs(NamedTuple):
    """The tensors of a Scores, flattened. Those that were not asked for are empty."""

    logprobs: Array
    entropy: Array
    unfiltered_logprobs: Array
    unfiltered_entropy: Array
    logsumexp: Array
    in_support: Array
    num_kept: Array
    token_rank: Array
    state: Array


class Task(NamedTuple):
    """What is known of a row once its statistics are."""

    plan: Plan
    format: KeyFormat
    stats: Stats
    target: int
    top_k: float
    top_p: float
    status: int
    filtered: bool  # scored, and not greedy
    peak: float
    temperature: float  # 1 unless it is filtered
    scale: float  # from a logit to z / ln 2
    early_min_p: int  # min-p's cutoff key if it comes before the searches, or else the key of -inf
    late_min_p: int  # the same if it comes after top-p


@inline
def value_of(form: KeyFormat, key: int) -> float:
    return np.float64(lane(values(repeat(raw_of(form.span, key), 1)), 0))


@inline
def key_below(form: KeyFormat, peak: float, gap: float) -> int:
    nearest = nearest_key(form.span, peak + gap)
    return larger(nearest - (value_of(form, nearest) - peak >= gap), -form.infinity)


@inline
def compress(key: int, zero_band: int, form: KeyFormat) -> int:
    near = smaller(larger(key, -zero_band), zero_band)
    return key - near + (near >> form.compression)


@inline
def expand(compressed: int, zero_band: int, form: KeyFormat) -> int:
    near = smaller(larger(compressed, -zero_band >> form.compression), zero_band >> form.compression)
    return compressed - near + (near << form.compression)


@function
def terms_of(task: Task, key: int, second_limb: bool) -> tuple[int, int]:
    """The mass and the moment of one token."""
    t, mass = power((values(repeat(raw_of(task.format.span, key), 1)) - task.peak) * task.scale)
    return fixed_sum(mass, second_limb), fixed_sum(mass * t * -LN2, second_limb)


@inline
def settings_of(request: Request, r: int) -> tuple[float, float, float, float]:
    own = request.settings[smaller(r, len(request.settings) - 1)]
    return own[0], own[1], own[2], own[3]


@function
def start(request: Request, r: int, stats: Stats) -> Task:
    plan, form, target = request.plan, request.format, request.targets[r]
    temperature, top_k, top_p, min_p = settings_of(request, r)
    sound = -form.infinity < stats.top < form.infinity and (
        stats.target_key != form.missing or target == s.NO_TARGET
    )
    sound &= temperature == 0 or MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE
    sound &= top_k >= -1 and 0 < top_p <= 1 and 0 <= min_p <= 1
    status = s.IGNORED if target == IGNORE_INDEX else s.SCORED if sound else s.BROKEN
    filtered = status == s.SCORED and temperature != 0
    peak, temperature = (
        value_of(form, stats.top) if status == s.SCORED else 0.0,
        temperature if filtered else 1.0,
    )
    key = key_below(form, peak, temperature * np.log(min_p)) if plan.min_p and filtered else -form.infinity
    waits = plan.min_p_last and plan.top_p  # min-p commutes with top-k
    early_min_p, late_min_p = (-form.infinity, key) if waits else (key, -form.infinity)
    scale = 1 / (LN2 * temperature)
    return Task(
        plan,
        form,
        stats,
        target,
        top_k,
        top_p,
        status,
        filtered,
        peak,
        temperature,
        scale,
        early_min_p,
        late_min_p,
    )


@inline
def first_cutoff(task: Task) -> Cutoff:
    return Cutoff(task.early_min_p, 0, ALL)


@inline
def closed() -> Bracket:
    return Bracket(1, 0, 0, 0)


@function
def open_search(task: Task, cutoff: Cutoff, by_mass: bool) -> Bracket:
    form, (top, _, bound, end) = task.format, task.stats
    if not by_mass:
        on = task.filtered and 0 < task.top_k < end
        return Bracket(larger(bound, cutoff.key + 1), top, 0, np.int64(task.top_k)) if on else closed()
    if not task.filtered or task.top_p >= 1:
        return closed()
    light = key_below(form, task.peak, task.temperature * np.log((1 - task.top_p) / end))
    low = larger(light, larger(cutoff.key, task.late_min_p)) + 1
    return Bracket(low, top, larger((larger(abs(low), abs(top)) >> form.mantissa) - 7, 0) << form.mantissa, 1)


@inline
def measured(task: Task, cutoff: Cutoff) -> Cutoff:
    return first_cutoff(task) if task.plan.top_p_first else cutoff


@function
def set_top_p_target(task: Task, bracket: Bracket, cutoff: Cutoff, above: int) -> tuple[Bracket, Cutoff]:
    key, limit, _ = measured(task, cutoff)
    total = above + terms_of(task, key, False)[0] * limit
    remaining = larger(math.ceil(total * task.top_p), 1) if bracket.remaining > 0 else 0
    raised = cutoff if task.late_min_p < cutoff.key else Cutoff(task.late_min_p, 0, cutoff.need)
    return Bracket(bracket.low, bracket.high, bracket.zero_band, remaining), raised


@inline
def bin_shift(bracket: Bracket, bins: int, form: KeyFormat) -> int:
    low, high, shift = (
        compress(bracket.low, bracket.zero_band, form),
        compress(bracket.high, bracket.zero_band, form),
        0,
    )
    while (high >> shift) - bins >= low >> shift:
        shift += 1
    return shift


@inline
def total_of(numbers: Array) -> Any:
    total = 0
    for number in numbers:
        total += number
    return total


@function
def select_bin(
    task: Task, bracket: Bracket, cutoff: Cutoff, weights: Array, by_mass: bool
) -> tuple[Bracket, Cutoff]:
    low, high, zero_band, remaining = bracket
    form, plan, chosen = task.format, task.plan, 0
    if remaining == 0:
        return closed(), cutoff
    if low > cutoff.key + 1:
        remaining = smaller(remaining, total_of(weights))
    while chosen < len(weights) and weights[chosen] < remaining:
        remaining, chosen = remaining - weights[chosen], chosen + 1

    key, limit, need = cutoff
    if chosen < len(weights):
        top, shift = compress(high, zero_band, form), bin_shift(bracket, len(weights), form)
        first = ((top >> shift) - chosen) << shift
        low = larger(low, expand(first, zero_band, form))
        high = smaller(high, expand(smaller(first + ((1 << shift) - 1), top) + 1, zero_band, form) - 1)
        if low < high:
            return Bracket(low, high, 0, remaining), cutoff
        key, limit = low, ALL if by_mass else weights[chosen] if plan.keep_top_k_ties else remaining
    return closed(), Cutoff(key, limit, remaining if by_mass and not plan.keep_top_p_ties else need)


@inline
def _real(sums: Array, column: int, tied_column: int, tied: int, taken: int) -> float:
    """A column of [limbs, columns] sums as a float, with so many `taken` of the ties."""
    total, unit = 0.0, 1.0
    for limb in sums:
        unit /= s.ONE
        total += (limb[column] + limb[tied_column] // larger(tied, 1) * taken) * unit
    return total


@inline
def _softmax(z: float, member: bool, mass: float, moment: float) -> tuple[float, float, float]:
    mass = larger(mass, 1.0)
    log_mass = np.log(mass)
    return z - log_mass if member else -math.inf, log_mass, log_mass + moment / mass


@inline
def _store_result(out: Array, r: int, value: float, task: Task) -> None:
    if len(out):
        value = larger(value, task.format.lowest) if value > -math.inf else value
        out[r] = value if task.status == s.SCORED else math.nan if task.status == s.BROKEN else 0.0


@function
def finish_row(
    task: Task, cutoff: Cutoff, sums: Array, first_id: int, columns: int, r: int, out: Outputs
) -> None:
    """`sums` are the row's, [limbs, columns]."""
    plan, target_key, scored, tied, ahead = task.plan, task.stats.target_key, task.status == s.SCORED, 0, 0
    for packed in sums[0, s.TIES :]:
        tied += packed & 0xFFFFFFFF
        ahead += packed & 0xFFFFFFFF if packed >> 32 < first_id else 0
    taken = smaller(tied, cutoff.limit)
    if cutoff.need != ALL:
        taken = smaller(taken, (cutoff.need - 1) // larger(sums[0, s.TIED_MASS] // larger(tied, 1), 1) + 1)

    target_tied = target_key == cutoff.key and taken > 0
    inside = target_key > cutoff.key or target_tied
    quota = ALL if 0 < taken == tied else larger(taken - ahead - (target_tied and task.target >= first_id), 0)
    column = task.target - first_id if scored and first_id <= task.target < first_id + columns else -1

    finite = target_key > -task.format.infinity
    z = larger((value_of(task.format, target_key) - task.peak) / task.temperature, LOWEST_DOUBLE)
    mass, moment = (
        _real(sums, s.MASS, s.TIED_MASS, tied, taken),
        _real(sums, s.MOMENT, s.TIED_MOMENT, tied, taken),
    )
    if plan.include_outside and finite and not inside:
        mass, moment = mass + np.exp(z), moment - z * np.exp(z)
    kept = _softmax(z, finite if plan.include_outside else inside, mass, moment)
    every = _softmax(z, finite, _real(sums, s.ALL_MASS, 0, 0, 0), _real(sums, s.ALL_MOMENT, 0, 0, 0))

    _store_result(out.logprobs, r, kept[0], task)
    _store_result(out.entropy, r, kept[2], task)
    _store_result(out.unfiltered_logprobs, r, every[0], task)
    _store_result(out.unfiltered_entropy, r, every[2], task)
    _store_result(out.logsumexp, r, task.peak / task.temperature + every[1], task)
    out.in_support[r] = inside if scored else task.status == s.IGNORED
    out.num_kept[r] = sums[0, s.COUNT] + taken if scored else 0
    if plan.token_rank:
        out.token_rank[r] = sums[0, s.ABOVE_TARGET] + 1 if scored else 0
    state = out.state[r]
    for i, integer in enumerate((task.status, cutoff.key, quota, column if target_tied else -1, column)):
        state[i] = integer
    for i, double in enumerate((task.peak, task.temperature, *kept, *every)):
        state[s.STATE_INTEGERS + i] = as_word(double)


@inline
def load_state(table: Array, r: int) -> RowState:
    row = table[r]
    doubles = as_double(row[5]), as_double(row[6])
    kept = as_double(row[7]), as_double(row[8]), as_double(row[9])
    every = as_double(row[10]), as_double(row[11]), as_double(row[12])
    return RowState(row[0], row[1], row[2], row[3], row[4], *doubles, *kept, *every)


@inline
def grad_coeffs(
    logprob: float, log_mass: float, entropy: float, g: float, h: float
) -> tuple[float, float, float]:
    member, per_mass = logprob > -math.inf, -np.exp(-log_mass)
    g = g if member else 0.0
    target = -g * np.expm1(logprob) - h * np.exp(logprob) * (logprob + entropy) if member else 0.0
    return (g + h * (entropy - log_mass)) * per_mass, h * per_mass, target
