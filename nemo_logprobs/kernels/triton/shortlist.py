"""The search on a short list of a row's greatest keys. It bisects in registers, with no atomic."""

from typing import NamedTuple

import triton.language as tl

from ..state import Bracket, Cutoff, Sums
from .floats import infinity, mass_of, moment_of, value_of
from .launch import inline
from .row_ops import Task, first_cutoff, open_top_k, open_top_p, reachable, set_top_p_target, settle


class Shortlist(NamedTuple):
    """It has every token from the key `low` up. Each entry stands for `counts` tokens, which may be none."""

    keys: tl.tensor
    counts: tl.tensor
    low: tl.tensor


@inline
def _masses(tokens: Shortlist, task: Task, MANTISSA: tl.constexpr) -> tl.tensor:
    return mass_of(value_of(tokens.keys, MANTISSA), task.peak, task.scale) * tokens.counts


@inline
def _select(
    tokens: Shortlist, weights: tl.tensor, task: Task, given: Bracket, cutoff: Cutoff, by_mass: tl.tensor
) -> Cutoff:
    """As the rounds would, find the highest key from which the weights reach `remaining`."""
    low, high, live = tl.maximum(given.low, tokens.low), given.high, given.remaining > 0
    total = tl.sum(tl.where(tokens.keys >= low, weights, 0))
    remaining = reachable(Bracket(low, high, given.zero_band, given.remaining), cutoff, total)
    reached = live & (remaining <= total)
    from_low, above_high = total, tl.where(reached, 0, total)
    while reached & (low < high):
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        from_middle = tl.sum(tl.where(tokens.keys >= middle, weights, 0))
        if from_middle >= remaining:
            low, from_low = middle, from_middle
        else:
            high, above_high = middle - 1, from_middle
    weight = (from_low - above_high).to(tl.int64)
    return settle(task, cutoff, by_mass, reached, live & ~reached, low, weight, remaining - above_high)


@inline
def search_shortlist(tokens: Shortlist, task: Task, row_mass: tl.tensor, MANTISSA: tl.constexpr) -> Cutoff:
    """Top-p keeps its share of `row_mass`, or if that is 0, of the mass that the list has left."""
    cutoff, by_mass = first_cutoff(task), tl.full([], True, tl.int1)
    if task.asked.plan.top_k:
        cutoff = _select(tokens, tokens.counts, task, open_top_k(task, cutoff), cutoff, ~by_mass)
    if task.asked.plan.top_p:
        masses = _masses(tokens, task, MANTISSA)
        above = tl.where(row_mass > 0, row_mass, tl.sum(tl.where(tokens.keys > cutoff.key, masses, 0)))
        bracket, cutoff = set_top_p_target(task, open_top_p(task, cutoff, MANTISSA), cutoff, above, MANTISSA)
        cutoff = _select(tokens, masses, task, bracket, cutoff, by_mass)
    return cutoff


@inline
def sum_shortlist(
    tokens: Shortlist, ahead: tl.tensor, task: Task, key: tl.tensor, MANTISSA: tl.constexpr
) -> Sums:
    """The sums that need no dropped token. `ahead` marks the entries from ranks with lower ids."""
    above, edge, zero = tokens.keys > key, value_of(key, MANTISSA), tl.zeros([], tl.int64)
    ties, moment = tl.where((tokens.keys == key) & (key > -infinity(MANTISSA)), tokens.counts, 0), zero
    if task.asked.plan.entropy:
        moments = moment_of(value_of(tokens.keys, MANTISSA), task.peak, task.scale) * tokens.counts
        moment = tl.sum(tl.where(above, moments, 0))
    return Sums(
        tl.sum(tl.where(above, tokens.counts, 0)).to(tl.int64),
        tl.sum(tl.where(above, _masses(tokens, task, MANTISSA), 0)),
        moment,
        mass_of(edge, task.peak, task.scale),
        moment_of(edge, task.peak, task.scale),
        zero,
        zero,
        zero,
        tl.sum(ties).to(tl.int64),
        tl.sum(tl.where(ahead, ties, 0)).to(tl.int64),
    )
