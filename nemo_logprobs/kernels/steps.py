"""The arithmetic between the scans of the logits. It touches only a few numbers for each row.

Each step is a function of all-reduced integers, so every rank comes to the same decisions. A backend may
fuse a step into a kernel of its own, where this many small operations would cost more than the scans.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..sampling import IGNORE_INDEX, OFF, in_range
from ..shard import Shard
from . import state as s
from .keys import FORMATS, key_below, squash, value_of
from .state import Bracket, Cutoff, Outputs, Rows, Scores, Slopes, Softmax, Ties


class Steps:
    def __init__(self, dtype: torch.dtype, shard: Shard) -> None:
        self.dtype, self.format, self.shard = dtype, FORMATS[dtype], shard

    def start(self, peaks: Tensor, targets: Tensor, settings: Tensor, min_p: bool) -> tuple[Rows, Cutoff]:
        """Tell scored rows from ignored and broken ones, and keep what `min_p` leaves, or all but -inf."""
        top = peaks[:, s.TOP].long()
        sound = (top > -self.format.infinity) & (top < self.format.infinity)
        sound &= (peaks[:, s.TARGET] != self.format.missing) | (targets == s.NO_TARGET)
        for name, column in zip(OFF, settings.unbind(1), strict=True):
            sound &= in_range(name, column)
        state = torch.where(targets == IGNORE_INDEX, s.IGNORED, torch.where(sound, s.SCORED, s.BROKEN))
        scored, temperature = state == s.SCORED, settings[:, s.TEMPERATURE]
        peak = value_of(top, self.dtype).where(scored, 0)
        rows = Rows(state, peak, temperature.where(scored & (temperature != 0), 1))
        key = self._min_p_key(rows, settings) if min_p else torch.full_like(top, -self.format.infinity)
        return rows, Cutoff(key, torch.zeros_like(key), torch.full_like(key, s.ALL))

    def open_top_k(self, peaks: Tensor, settings: Tensor, rows: Rows, cutoff: Cutoff, bins: int) -> Bracket:
        k = settings[:, s.TOP_K]
        on = _filtered(rows, settings) & (k > 0) & (k < peaks[:, s.END])
        low = torch.maximum(peaks[:, s.BOUND].long(), cutoff.key + 1)
        return self._bracket(on, low, peaks[:, s.TOP].long(), torch.zeros_like(low), k.long(), bins)

    def open_top_p(
        self, peaks: Tensor, settings: Tensor, rows: Rows, cutoff: Cutoff, min_p: bool, bins: int
    ) -> tuple[Bracket, Cutoff]:
        """The first bracket, and the cutoff that stands if top-p needs all of it. `min_p` may raise both."""
        if min_p:
            key = self._min_p_key(rows, settings)
            cutoff = Cutoff(
                torch.maximum(key, cutoff.key), cutoff.limit.where(key < cutoff.key, 0), cutoff.need
            )
        p = settings[:, s.TOP_P]
        on = _filtered(rows, settings) & (p < 1)
        # Tokens that each have under (1 - p) / V of the top one's mass can't add up to 1 - p.
        gap = rows.temperature * ((1 - p) / peaks[:, s.END]).log()
        low = torch.maximum(key_below(rows.peak, gap, self.dtype), cutoff.key) + 1
        high = peaks[:, s.TOP].long()
        # Nearly all keys lie close to zero, and few logits do: spend these bins on the top eight binades.
        binade = torch.maximum(low.abs(), high.abs()) >> self.format.mantissa
        zone = (binade - 7).clamp(min=0) << self.format.mantissa
        return self._bracket(on, low, high, zone, torch.ones_like(low), bins), cutoff

    def aim(self, settings: Tensor, rows: Rows, before: Cutoff, bracket: Bracket, tally: Tensor) -> Bracket:
        """Set top-p's goal: p times the mass that the filters `before` it have left."""
        tied = (self.z(before.key, rows).exp() * s.ONE).round() * before.limit
        goal = ((tally[:, -1] + tied) * settings[:, s.TOP_P]).ceil().long().clamp(min=1)
        return bracket._replace(goal=goal.where(bracket.goal > 0, 0))

    def narrow(
        self, bracket: Bracket, cutoff: Cutoff, tally: Tensor, by_mass: bool, keep_ties: bool, bins: int
    ) -> tuple[Bracket, Cutoff]:
        """Close in on the bin where the goal is reached, and split it in `bins`. One key is the cutoff."""
        low, high, zone, shift, goal = bracket
        running = tally.cumsum(1)
        total, live = running[:, -1], goal > 0
        # Where a bound set `low`, the cutoff is in the bracket, and only rounding can suggest otherwise.
        goal = torch.where(low > cutoff.key + 1, torch.minimum(goal, total), goal)
        reached = live & (goal <= total)
        chosen = torch.searchsorted(running, goal[:, None]).clamp(max=tally.shape[1] - 1)
        weight = tally.gather(1, chosen)[:, 0].long()
        goal = goal - torch.where(reached, running.gather(1, chosen)[:, 0] - weight, total)

        first = ((squash(high, zone) >> shift) - chosen[:, 0]) << shift
        last = first + ((1 << shift) - 1)
        low = torch.maximum(low, first + first.sign() * zone)
        high = torch.minimum(high, last + (last + 1).sign() * zone)

        found = reached & (low == high)
        key, limit, need = torch.where(found, low, cutoff.key), cutoff.limit, cutoff.need
        if not by_mass:
            limit = torch.where(found, weight if keep_ties else goal, limit)
        else:
            limit = limit.masked_fill(found, s.ALL)
            if not keep_ties:  # a goal that the bracket falls short of goes on to the standing cutoff's ties
                need = torch.where(found | (live & ~reached), goal, need)
        bracket = self._bracket(reached & ~found, low, high, torch.zeros_like(zone), goal, bins)
        return bracket, Cutoff(key, limit, need)

    def finish(
        self, peaks: Tensor, targets: Tensor, rows: Rows, cutoff: Cutoff, sums: Tensor, include_outside: bool
    ) -> Scores:
        """Cut the ties, share them out between the ranks, and score the targets."""
        starts, counts = sums[0, :, s.TIES :] >> 32, sums[0, :, s.TIES :] & 0xFFFFFFFF
        tied, scored = counts.sum(1), rows.state == s.SCORED
        each = sums[:, :, s.TIED_MASS : s.TIED_MOMENT + 1] // tied.clamp(min=1)[:, None]
        needed = (cutoff.need - 1) // each[0, :, 0].clamp(min=1) + 1
        taken = torch.minimum(torch.minimum(tied, cutoff.limit), needed.where(cutoff.need != s.ALL, s.ALL))

        target = peaks[:, s.TARGET].long()
        target_tied = (target == cutoff.key) & (taken > 0)
        inside = (target > cutoff.key) | target_tied
        # The target takes the first place among the ties, and the lowest ids take the rest.
        ahead = (counts * (starts < self.shard.start)).sum(1)
        quota = (taken - ahead - (target_tied & (targets >= self.shard.start)).long()).clamp(min=0)
        quota = quota.masked_fill((taken == tied) & (taken > 0), s.ALL)
        column = self.shard.columns_of(targets).where(scored, -1)

        finite = target > -self.format.infinity
        z = self.z(target, rows)
        added = torch.where(finite & ~inside & include_outside, z.exp(), 0)
        mass, moment = _real(sums[:, :, s.MASS : s.MOMENT + 1] + each * taken[:, None])
        filtered = _softmax(z, finite if include_outside else inside, mass + added, moment - z * added)
        unfiltered = _softmax(z, finite, *_real(sums[:, :, s.ALL_MASS : s.ALL_MOMENT + 1]))

        floats = torch.stack([filtered.logprob, filtered.entropy, unfiltered.logprob, unfiltered.entropy])
        floats = floats.clamp(min=torch.finfo(self.format.compute).min).where(floats > -math.inf, floats)
        floats = floats.where(scored, 0).masked_fill(rows.state == s.BROKEN, math.nan)
        logprobs, entropy, all_logprobs, all_entropy = (
            row.to(self.format.compute, copy=True) for row in floats
        )
        in_support = torch.where(scored, inside, rows.state == s.IGNORED)
        num_kept = (sums[0, :, s.COUNT] + taken).where(scored, 0)
        outputs = Outputs(logprobs, entropy, all_logprobs, all_entropy, in_support, num_kept)
        return Scores(outputs, Ties(cutoff.key, quota, column), filtered, unfiltered)

    def slopes(
        self, rows: Rows, filtered: Softmax, unfiltered: Softmax, grads: Sequence[Tensor | None]
    ) -> Slopes:
        """The gradient's coefficients, from the upstream gradients of the four float outputs."""
        kept, kept_z, kept_target = _slopes(rows, filtered, *grads[:2])
        every, every_z, every_target = _slopes(rows, unfiltered, *grads[2:])
        return Slopes(kept, kept_z, every, every_z, kept_target + every_target)

    def massless(self, rows: Rows) -> Tensor:
        """A key at or below which no token adds to a sum."""
        return key_below(rows.peak, rows.temperature * s.MASSLESS * self.format.limbs, self.dtype)

    def z(self, keys: Tensor, rows: Rows) -> Tensor:
        z = (value_of(keys, self.dtype) - rows.peak) / rows.temperature
        return z.clamp(min=torch.finfo(torch.float64).min)

    def _min_p_key(self, rows: Rows, settings: Tensor) -> Tensor:
        min_p = settings[:, s.MIN_P].where(_filtered(rows, settings), 0)
        return key_below(rows.peak, rows.temperature * min_p.log(), self.dtype)

    def _bracket(
        self, on: Tensor, low: Tensor, high: Tensor, zone: Tensor, goal: Tensor, bins: int
    ) -> Bracket:
        """Use the finest bins that cover [low, high]. Their edges are multiples of their width."""
        low, high = low.where(on, 1), high.where(on, 0)
        shifts = torch.arange(self.format.bits, device=low.device)
        too_fine = (squash(high, zone)[:, None] >> shifts) - bins >= squash(low, zone)[:, None] >> shifts
        return Bracket(low, high, zone, too_fine.sum(1), goal.where(on, 0))


def _filtered(rows: Rows, settings: Tensor) -> Tensor:
    return (rows.state == s.SCORED) & (settings[:, s.TEMPERATURE] != 0)


def _real(limbs: Tensor) -> tuple[Tensor, ...]:
    """Each column of fixed-point [limbs, rows, columns] as float64."""
    total = limbs[0].double() / s.ONE
    if len(limbs) > 1:
        total += limbs[1].double() / s.ONE**2
    return total.T.contiguous().unbind()


def _softmax(z: Tensor, member: Tensor, mass: Tensor, moment: Tensor) -> Softmax:
    mass = mass.clamp(min=1)  # a sum that was taken has the top token in it; one that wasn't is 0
    log_mass = mass.log()
    return Softmax((z - log_mass).where(member, -math.inf), log_mass, log_mass + moment / mass)


def _slopes(
    rows: Rows, softmax: Softmax, of_logprob: Tensor | None, of_entropy: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    # Over the temperature: d logprob = onehot - p, and d entropy = -p (log p + entropy).
    logprob, log_mass, entropy = softmax
    member, zero = logprob > -math.inf, torch.zeros_like(logprob)
    g = zero if of_logprob is None else of_logprob.where(member, 0) / rows.temperature
    h = zero if of_entropy is None else of_entropy / rows.temperature
    per_mass = -(-log_mass).exp()
    target = -g * logprob.expm1() - h * logprob.exp() * (logprob + entropy)
    return (g + h * (entropy - log_mass)) * per_mass, h * per_mass, target.where(member, 0)
