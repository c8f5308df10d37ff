"""The one step that runs in every round, compiled. As torch operations it outweighs the later scans."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..state import ALL, Bracket, Cutoff
from ..steps import Steps
from .compiler import Kernel, inline


@inline
def squash(key: int, zone: int) -> int:
    return max(key - zone, 0) if key >= 0 else min(key + zone, -1)


@Kernel
def _narrow(
    first: int,
    last: int,
    bracket: Bracket,
    cutoff: Cutoff,
    tally: Any,
    by_mass: bool,
    keep_ties: bool,
    bins: int,
) -> None:
    """`Steps.narrow`, in place."""
    for r in range(first, last):
        low, high, zone, shift = bracket.low[r], bracket.high[r], bracket.zone[r], bracket.shift[r]
        goal, chosen = bracket.goal[r], 0
        bracket.low[r], bracket.high[r], bracket.zone[r], bracket.shift[r], bracket.goal[r] = 1, 0, 0, 0, 0
        if goal == 0:
            continue
        if low > cutoff.key[r] + 1:
            goal = min(goal, tally[r].sum())
        while chosen < tally.shape[1] and tally[r, chosen] < goal:
            goal, chosen = goal - tally[r, chosen], chosen + 1

        if chosen < tally.shape[1]:
            start = ((squash(high, zone) >> shift) - chosen) << shift
            end = start + ((1 << shift) - 1)
            low = max(low, start + zone * ((start > 0) - (start < 0)))
            high = min(high, end + zone * ((end > -1) - (end < -1)))
            if low < high:
                bracket.low[r], bracket.high[r], bracket.goal[r] = low, high, goal
                while (high >> bracket.shift[r]) - bins >= low >> bracket.shift[r]:
                    bracket.shift[r] += 1
                continue
            cutoff.key[r] = low
            cutoff.limit[r] = ALL if by_mass else tally[r, chosen] if keep_ties else goal
        if by_mass and not keep_ties:
            cutoff.need[r] = goal


class NumbaSteps(Steps):
    def narrow(
        self, bracket: Bracket, cutoff: Cutoff, tally: Tensor, by_mass: bool, keep_ties: bool, bins: int
    ) -> tuple[Bracket, Cutoff]:
        out = Bracket(*map(torch.clone, bracket)), Cutoff(*map(torch.clone, cutoff))
        _narrow(len(tally), 0, *out, tally.contiguous(), by_mass, keep_ties, bins)
        return out
