"""Measure how much this model's own 16-bit rounding moves the logprobs of these tokens."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..scoring.stats import Errors
from ..scoring.traces import Trace, Traces
from .lab import Lab
from .variants import Variant

CAPS = torch.tensor([4.0, 24.0], dtype=torch.float64)
"""Errors are winsorised at these multiples of rounding's mean: for many small errors, and for a few large."""

ALLOWANCE = 1.25
"""A sound engine's errors may be this many times those that are measured, since its kernels are others."""

PILOT_SHARE, MAX_IDS, MAX_ROLLOUTS, MAX_TOKENS = 1 / 20, 4096, 48, 256
"""Every file has this share of its ids scored twice, and a doubtful one up to these limits."""

_LEAST_LEVEL = 0.05  # in units of noise. A few tokens may happen to round as they did before


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The mean size of rounding errors, in units of noise, under each of the two `caps`."""

    levels: Tensor
    measured: bool

    @property
    def level(self) -> float:
        return self.levels[0].item()

    @property
    def caps(self) -> Tensor:
        return CAPS * self.level

    def capped(self, sizes: Tensor) -> Tensor:
        """[tokens, 2]"""
        return sizes[:, None].minimum(self.caps)


NOMINAL = Rounding(torch.tensor([0.75, 1.5], dtype=torch.float64), measured=False)
"""What is assumed where nothing can be measured. Real recordings in bfloat16 have about half of it."""


def spread_sample(traces: Traces, side: str, pilot: bool) -> list[Trace]:
    """The starts of rollouts from all over the file, chosen without regard to their errors."""
    budget = min(traces.ids * PILOT_SHARE, MAX_IDS / 4) if pilot else MAX_IDS
    wanted = min(max(budget / min(traces.ids / traces.count, MAX_TOKENS), 1), MAX_ROLLOUTS)
    tokens = int(min(max(budget, 32), MAX_TOKENS))
    sample = [trace.cut(tokens) for trace in traces.of(side, every=math.ceil(traces.count / wanted))]
    # A prompt cannot be cut, so a pilot of a few long ones would cost a sound file too much.
    return [] if pilot and sum(len(trace.one.ids) for trace in sample) > traces.ids / 10 else sample


def rerounded(lab: Lab, side: str, traces: Sequence[Trace]) -> list[Trace] | None:
    """The same traces, with the model's logprobs under other rounding in place of the side's."""
    again = lab.rescore(side, traces, Variant(dithered=True)) if traces and lab.measures_rounding else None
    if again is None:
        return None
    pairs = zip(traces, again, strict=True)
    return [
        dataclasses.replace(old, theirs=new.ours.where(~old.theirs.isnan(), math.nan)) for old, new in pairs
    ]


def uncertain_sizes(traces: Sequence[Trace]) -> Tensor:
    return torch.cat([torch.zeros(0), *(trace.sizes[trace.uncertain] for trace in traces)])


def measure(rounded: Sequence[Trace] | None) -> Rounding:
    """From `rerounded` traces. Too few tokens tell nothing, and a context that rollouts share is one."""
    if not rounded or sum(int(trace.uncertain[trace.shared :].sum()) for trace in rounded) < 16:
        return NOMINAL
    sizes = uncertain_sizes(rounded)
    level = sizes.mean()
    for _ in range(8):  # the cap depends on the mean, and the mean on the cap
        level = sizes.minimum(CAPS[0] * level).mean().clamp(min=_LEAST_LEVEL)
    return Rounding(sizes[:, None].minimum(CAPS * level).mean(0).clamp(min=level), measured=True)


def at_rounding(sizes: Tensor, rounding: Rounding) -> bool:
    """Whether errors of these sizes, in 16 bits, are what rounding leaves."""
    if not len(sizes):
        return True
    mean = rounding.capped(sizes)[:, 0].mean().item()
    return mean <= rounding.level * (
        ALLOWANCE + 2 / math.sqrt(max(len(sizes), 64)) if rounding.measured else 1
    )


def lead(
    larger: Sequence[Trace],
    smaller: Sequence[Trace],
    rounding: Rounding,
    factor: float = ALLOWANCE,
    masks: Sequence[Tensor] | None = None,
) -> Tensor:
    """A paired test, for each cap: by how many standard errors the first errors exceed `factor` times the
    second, on the same tokens. The standard error is clustered by rollout."""
    totals = [Errors() for _ in CAPS]
    for number, (first, second) in enumerate(zip(larger, smaller, strict=True)):
        used = (first.uncertain | second.uncertain) & (masks[number] if masks else True)
        gaps = (rounding.capped(first.sizes) - factor * rounding.capped(second.sizes))[used]
        repeated = (torch.arange(len(used)) < first.shared)[used] & (masks is None)
        for total, column in zip(totals, gaps.T, strict=True):
            total.add(column, torch.zeros(len(column), dtype=torch.int64), repeated)
    return torch.tensor(
        [x.mean / max(x.standard_error, rounding.level / x.count**0.5) if x.count else 0 for x in totals]
    )
