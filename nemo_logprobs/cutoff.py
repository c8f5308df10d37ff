"""The distributed search for each row's cutoff.

Every filter keeps a prefix of the vocabulary in descending order, so a kept set is one cutoff. The ranks
agree on it by all-reducing counts and masses. Nobody moves or sorts a logit.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .kernels.contract import Kernels, Scans
from .kernels.state import COUNT, SCORED, TARGET, Bracket, Cutoff, Rows, Scores


class Plan(NamedTuple):
    """What a call does. It is known on the host, and is the same on every rank."""

    top_k: bool  # whether any row may have this filter
    top_p: bool
    min_p: bool
    keep_top_k_ties: bool
    keep_top_p_ties: bool
    min_p_last: bool
    include_outside: bool
    entropy: bool
    unfiltered: bool
    token_rank: bool = False

    def without_filters(self) -> Plan:
        return self._replace(top_k=False, top_p=False, min_p=False)


def schedule(key_bits: int, by_mass: bool) -> list[int]:
    """The number of bins in each round of a search. They narrow any bracket to one key."""
    # Top-p's first bins are uneven, so all that they are sure to settle is the sign.
    left = key_bits - (1 if by_mass else 6)
    return [64] * (1 + left % 5) + [32] * (left // 5 - left % 5)


def search(kernels: Scans, targets: Tensor, settings: Tensor, plan: Plan) -> tuple[Rows, Scores, Tensor]:
    """Find the kept sets, then score and rank the targets.

    It takes two all-reduces, one for each round of a search, and one for `token_rank`.
    """
    shard, steps = kernels.shard, kernels.steps
    min_p_waits = plan.min_p and plan.min_p_last and plan.top_p  # it commutes with top-k

    peaks = shard.max(kernels.index(targets, settings, plan.top_k))
    rows, cutoff = steps.start(peaks, targets, settings, plan.min_p and not min_p_waits)

    def close(bracket: Bracket, cutoff: Cutoff, before: Cutoff | None, keep_ties: bool) -> Cutoff:
        """Search by count, or by mass among the tokens that the cutoff `before` keeps."""
        assert isinstance(kernels, Kernels)
        by_mass = before is not None
        rounds = schedule(kernels.format.bits, by_mass)
        kernels.begin_search()
        for bins, next_bins in zip(rounds, [*rounds[1:], 1], strict=True):
            if kernels.free_to_read and not bracket.goal.any():
                break  # on every rank alike, since they hold the same brackets
            tally = shard.sum(kernels.tally(rows, bracket, bins, by_mass, before.key if before else None))
            if before:
                bracket, before = steps.aim(settings, rows, before, bracket, tally), None
            bracket, cutoff = steps.narrow(bracket, cutoff, tally[:, :bins], by_mass, keep_ties, next_bins)
        return cutoff

    if plan.top_k:
        bracket = steps.open_top_k(peaks, settings, rows, cutoff, 64)
        cutoff = close(bracket, cutoff, None, plan.keep_top_k_ties)
    if plan.top_p:
        bracket, standing = steps.open_top_p(peaks, settings, rows, cutoff, min_p_waits, 64)
        cutoff = close(bracket, standing, cutoff, plan.keep_top_p_ties)

    sums = shard.sum(kernels.sums(rows, cutoff.key, plan.entropy, plan.unfiltered))
    scores = steps.finish(peaks, targets, rows, cutoff, sums, plan.include_outside)
    if not plan.token_rank:
        return rows, scores, torch.zeros_like(targets)
    greater = kernels.sums(rows, peaks[:, TARGET].long().contiguous(), False, False)[0, :, COUNT]
    return rows, scores, (shard.sum(greater.contiguous()) + 1).where(rows.state == SCORED, 0)
