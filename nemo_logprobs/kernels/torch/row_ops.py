"""The arithmetic between the passes over the logits, for all rows at once.

Each step is a function of all-reduced integers, so every rank comes to the same decisions. The compiled
backends have the same steps, under the same names, for one row at a time.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...distributed.shard import Shard
from ...sampling import IGNORE_INDEX, OFF, in_range
from .. import state as s
from ..keys import FORMATS, compress, expand, key_below, value_of, z_of
from ..state import Bracket, Cutoff, Query, Results, RowState, Upstream


class GradCoeffs(NamedTuple):
    """A row's gradient, in float64.

    A token gets exp(z) (all + all_z z), plus exp(z) (kept + kept_z z) if it is kept. The target gets
    `target` instead, which is worked out apart because the formula cancels when it is nearly certain.
    """

    kept: Tensor
    kept_z: Tensor
    all: Tensor
    all_z: Tensor
    target: Tensor


class RowOps:
    """The steps of one query, given its reduced row statistics."""

    def __init__(self, dtype: torch.dtype, shard: Shard, query: Query, stats: Tensor) -> None:
        self.dtype, self.format, self.shard = dtype, FORMATS[dtype], shard
        self.targets, self.plan = query.targets, query.plan
        self.top, self.target_key, self.bound, self.end = stats.long().unbind(1)
        settings = query.settings.per_row(query.targets).unbind(1)
        temperature, self.top_k, self.top_p, self.min_p = settings

        sound = (self.top > -self.format.infinity) & (self.top < self.format.infinity)
        sound &= (self.target_key != self.format.missing) | (self.targets == s.NO_TARGET)
        for name, column in zip(OFF, settings, strict=True):
            sound &= in_range(name, column)
        status = torch.where(self.targets == IGNORE_INDEX, s.IGNORED, torch.where(sound, s.SCORED, s.BROKEN))
        self.filtered = (status == s.SCORED) & (temperature != 0)  # a greedy row is scored as it is
        self.status, self.peak = status, value_of(self.top, dtype).where(status == s.SCORED, 0)
        self.temperature = temperature.where(self.filtered, 1)
        # Min-p commutes with top-k, so it has to wait only for top-p.
        self.min_p_waits = self.plan.min_p and self.plan.min_p_last and self.plan.top_p

    def first_cutoff(self) -> Cutoff:
        """What min-p leaves if it comes first, or else all but -inf."""
        key = self._min_p_key(self.plan.min_p and not self.min_p_waits)
        return Cutoff(key, torch.zeros_like(key), torch.full_like(key, s.ALL))

    def open_top_k(self, cutoff: Cutoff) -> Bracket:
        on = self.filtered & (self.top_k > 0) & (self.top_k < self.end)
        low = torch.maximum(self.bound, cutoff.key + 1)
        return _bracket(on, low, self.top, torch.zeros_like(low), self.top_k.long())

    def open_top_p(self, cutoff: Cutoff) -> Bracket:
        """The mass to keep is not known yet: `set_top_p_target` follows the first round."""
        # Tokens that each have under (1 - p) / V of the top one's mass can't add up to 1 - p.
        gap = self.temperature * ((1 - self.top_p) / self.end).log()
        floor = torch.maximum(cutoff.key, self._min_p_key(self.min_p_waits))
        low = torch.maximum(key_below(self.peak, gap, self.dtype), floor) + 1
        binade = torch.maximum(low.abs(), self.top.abs()) >> self.format.mantissa
        zero_band = (binade - 7).clamp(min=0) << self.format.mantissa  # all below the top eight binades
        return _bracket(self.filtered & (self.top_p < 1), low, self.top, zero_band, torch.ones_like(low))

    def measured(self, cutoff: Cutoff) -> Cutoff:
        """The tokens whose mass top-p takes its share of, given that top-k left `cutoff`."""
        return self.first_cutoff() if self.plan.top_p_first else cutoff

    def set_top_p_target(self, bracket: Bracket, cutoff: Cutoff, above: Tensor) -> tuple[Bracket, Cutoff]:
        """Ask for p times the `measured` mass, of which `above` lies above its key.

        Also gives the cutoff that stands if top-p needs the whole bracket. A last min-p may raise it.
        """
        measured = self.measured(cutoff)
        tied = (self._z(measured.key).exp() * s.ONE).round() * measured.limit
        remaining = ((above + tied) * self.top_p).ceil().long().clamp(min=1).where(bracket.remaining > 0, 0)
        floor = self._min_p_key(self.min_p_waits)
        raised = Cutoff(
            torch.maximum(floor, cutoff.key), cutoff.limit.where(floor < cutoff.key, 0), cutoff.need
        )
        return bracket._replace(remaining=remaining), raised

    def bin_shift(self, bracket: Bracket, bins: int) -> Tensor:
        """Of the finest bins that cover the bracket. Their edges are multiples of their width."""
        low, high = (compress(end, bracket.zero_band, self.format)[:, None] for end in bracket[:2])
        shifts = torch.arange(self.format.bits, device=low.device)
        return ((high >> shifts) - bins >= low >> shifts).sum(1)

    def select_bin(
        self, bracket: Bracket, cutoff: Cutoff, histogram: Tensor, by_mass: bool
    ) -> tuple[Bracket, Cutoff]:
        """Narrow the bracket to the bin in which `remaining` runs out. A bin of one key is the cutoff."""
        low, high, zero_band, remaining = bracket
        running, shift = histogram.cumsum(1), self.bin_shift(bracket, histogram.shape[1])
        total, live = running[:, -1], remaining > 0
        # Where a bound set `low`, the cutoff is in the bracket, and only rounding can suggest otherwise.
        remaining = torch.where(low > cutoff.key + 1, torch.minimum(remaining, total), remaining)
        reached = live & (remaining <= total)
        chosen = torch.searchsorted(running, remaining[:, None]).clamp(max=histogram.shape[1] - 1)
        weight = histogram.gather(1, chosen)[:, 0].long()
        remaining = remaining - torch.where(reached, running.gather(1, chosen)[:, 0] - weight, total)

        top = compress(high, zero_band, self.format)
        first = ((top >> shift) - chosen[:, 0]) << shift
        last = torch.minimum(first + ((1 << shift) - 1), top)
        low = torch.maximum(low, expand(first, zero_band, self.format))
        high = torch.minimum(high, expand(last + 1, zero_band, self.format) - 1)

        found = reached & (low == high)
        key, limit, need = torch.where(found, low, cutoff.key), cutoff.limit, cutoff.need
        if not by_mass:
            limit = torch.where(found, weight if self.plan.keep_top_k_ties else remaining, limit)
        else:
            limit = limit.masked_fill(found, s.ALL)
            if not self.plan.keep_top_p_ties:  # what the bracket falls short of goes to the standing ties
                need = torch.where(found | (live & ~reached), remaining, need)
        return _bracket(reached & ~found, low, high, torch.zeros_like(low), remaining), Cutoff(
            key, limit, need
        )

    def finish(self, cutoff: Cutoff, sums: Tensor) -> tuple[Results, RowState]:
        """Every result, asked for or not, with the floats in float64."""
        status, targets, include_outside = self.status, self.targets, self.plan.include_outside
        starts, counts = sums[0, :, s.TIES :] >> 32, sums[0, :, s.TIES :] & 0xFFFFFFFF
        tied, scored = counts.sum(1), status == s.SCORED
        each = sums[:, :, s.TIED_MASS : s.TIED_MOMENT + 1] // tied.clamp(min=1)[:, None]
        needed = (cutoff.need - 1) // each[0, :, 0].clamp(min=1) + 1
        taken = torch.minimum(torch.minimum(tied, cutoff.limit), needed.where(cutoff.need != s.ALL, s.ALL))

        target_tied = (self.target_key == cutoff.key) & (taken > 0)
        inside = (self.target_key > cutoff.key) | target_tied
        # The target takes the first place among the ties, and the lowest ids take the rest.
        ahead = (counts * (starts < self.shard.start)).sum(1)
        quota = (taken - ahead - (target_tied & (targets >= self.shard.start)).long()).clamp(min=0)
        quota = quota.masked_fill((taken == tied) & (taken > 0), s.ALL)
        column = self.shard.columns_of(targets).where(scored, -1)

        finite, z = self.target_key > -self.format.infinity, self._z(self.target_key)
        added = torch.where(finite & ~inside & include_outside, z.exp(), 0)
        mass, moment = _real(sums[:, :, s.MASS : s.MOMENT + 1] + each * taken[:, None])
        kept = _softmax(z, finite if include_outside else inside, mass + added, moment - z * added)
        every = _softmax(z, finite, *_real(sums[:, :, s.ALL_MASS : s.ALL_MOMENT + 1]))

        floats = torch.stack([kept[0], kept[2], every[0], every[2], self.peak / self.temperature + every[1]])
        floats = floats.clamp(min=torch.finfo(self.format.compute).min).where(floats > -math.inf, floats)
        floats = floats.where(scored, 0).masked_fill(status == s.BROKEN, math.nan)
        in_support = torch.where(scored, inside, status == s.IGNORED)
        counted = (
            (sums[0, :, s.COUNT] + taken).where(scored, 0),
            (sums[0, :, s.ABOVE_TARGET] + 1).where(scored, 0),
        )
        ties = cutoff.key, quota, column.where(target_tied, -1)
        state = RowState._make([status, *ties, column, self.peak, self.temperature, *kept, *every])
        return Results._make([*floats, in_support, *counted]), state

    def massless(self) -> Tensor:
        """A key at or below which no token adds to a sum."""
        return key_below(self.peak, self.temperature * s.MASSLESS * self.format.limbs, self.dtype)

    def _z(self, keys: Tensor) -> Tensor:
        return z_of(keys, self.peak, self.temperature, self.dtype)

    def _min_p_key(self, on: bool) -> Tensor:
        if not on:
            return torch.full_like(self.top, -self.format.infinity)
        gap = self.temperature * self.min_p.where(self.filtered, 0).log()
        return key_below(self.peak, gap, self.dtype)


def grad_coeffs(row: RowState, upstream: Upstream) -> GradCoeffs:
    g, h, all_g, all_h, of_logsumexp = (
        0 * row.temperature if each is None else each.flatten() / row.temperature for each in upstream
    )
    kept, kept_z, kept_target = _coeffs(row.logprob, row.log_mass, row.entropy, g, h)
    every, every_z, every_target = _coeffs(row.all_logprob, row.all_log_mass, row.all_entropy, all_g, all_h)
    if upstream.logsumexp is not None:  # its gradient is the unfiltered softmax
        every = every + of_logsumexp * (-row.all_log_mass).exp()
        every_target = every_target + of_logsumexp * row.all_logprob.exp()
    return GradCoeffs(kept, kept_z, every, every_z, kept_target + every_target)


def listed_gradient(
    state: RowState, upstream: Upstream, row: Tensor, column: Tensor, logit: Tensor
) -> Tensor:
    """The gradient at some tokens, each of which is kept or is its row's target. The column -1 gets 0."""
    coeffs = grad_coeffs(state, upstream)
    z = ((logit - state.peak[row]) / state.temperature[row]).clamp_(max=0)
    grad = z.exp() * ((coeffs.kept + coeffs.all)[row] + (coeffs.kept_z + coeffs.all_z)[row] * z)
    grad = torch.where(column == state.target[row], coeffs.target[row], grad.where(z > -math.inf, 0))
    is_token = (column >= 0) & (state.status[row] == s.SCORED)
    return grad.where(is_token, 0).to(FORMATS[logit.dtype].compute)


def _coeffs(logprob: Tensor, log_mass: Tensor, entropy: Tensor, g: Tensor, h: Tensor) -> tuple[Tensor, ...]:
    """g and h are the upstream gradients of the logprob and the entropy, over the temperature."""
    # d logprob = onehot - p, and d entropy = -p (log p + entropy).
    member, per_mass = logprob > -math.inf, -(-log_mass).exp()
    g = g.where(member, 0)
    target = -g * logprob.expm1() - h * logprob.exp() * (logprob + entropy)
    return (g + h * (entropy - log_mass)) * per_mass, h * per_mass, target.where(member, 0)


def _bracket(on: Tensor, low: Tensor, high: Tensor, zero_band: Tensor, remaining: Tensor) -> Bracket:
    return Bracket(low.where(on, 1), high.where(on, 0), zero_band.where(on, 0), remaining.where(on, 0))


def _real(limbs: Tensor) -> tuple[Tensor, ...]:
    """Each column of fixed-point [limbs, rows, columns] as float64."""
    total = limbs[0].double() / s.ONE
    if len(limbs) > 1:
        total += limbs[1].double() / s.ONE**2
    return total.T.contiguous().unbind()


def _softmax(z: Tensor, member: Tensor, mass: Tensor, moment: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The target's logprob, the log of the mass, and the entropy."""
    mass = mass.clamp(min=1)  # a sum that was taken has the top token in it; one that wasn't is 0
    log_mass = mass.log()
    return (z - log_mass).where(member, -math.inf), log_mass, log_mass + moment / mass
