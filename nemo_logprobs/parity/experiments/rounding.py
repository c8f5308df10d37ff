"""Measure how much this model's own 16-bit rounding moves the logprobs of these tokens."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..scoring.noise import ALLOWANCE, CAPS, NOMINAL, Z_INTERVAL, Rounding
from ..scoring.stats import Errors
from ..scoring.traces import Trace, Traces
from .rescore import Rescorer
from .variants import Variant

PILOT_SHARE, MAX_IDS, MAX_ROLLOUTS, MAX_TOKENS = 1 / 20, 4096, 256, 256
"""Every file has this share of its ids scored twice, and a doubtful one up to these limits."""

MAX_RATIO = 1.3
"""A match shows, at 95%, a side's errors to be under this many times the measured rounding. vLLM has 1.1."""

_MAX_ESTIMATE = {"sampler": math.inf, "trainer": 1.15}
"""A trainer that shares most of our kernels has as little as 0.6, which a fault may double to under 1.3."""

LEAST_TOKENS = 64
"""A ratio is trusted from this many uncertain tokens, and a match from this many tokens."""

_LEAST_SHARE = 0.2  # with fewer uncertain tokens decoding is nearly greedy, and its errors are rare jumps
_LEAST_LEVEL = 0.05  # in units of noise. A few tokens may happen to round as they did before
_LEAST_CONTEXTS = 16  # fewer distinct ones say nothing of rounding's level
_LEAST_LENGTH = 32  # no rollout of a sample is cut shorter
_SECOND_LOOK = 512  # ids: about the fewest that can bound a sound side's ratio


def spread_sample(traces: Traces, side: str, budget: float = MAX_IDS) -> list[Trace]:
    """The starts of rollouts from all over the file, chosen without regard to their errors, with about
    `budget` ids in all."""
    wanted = min(max(budget / min(traces.ids / traces.count, MAX_TOKENS), 1), MAX_ROLLOUTS)
    tokens = int(min(max(budget, _LEAST_LENGTH), MAX_TOKENS))
    return [trace.cut(tokens) for trace in traces.of(side, int(wanted))]


def pilot_sample(traces: Traces, side: str) -> list[Trace]:
    sample = spread_sample(traces, side, _pilot_budget(traces))
    # A prompt cannot be cut, so a pilot of a few long ones would cost a sound file too much.
    too_long = sum(len(trace.one.ids) for trace in sample) > 2 * PILOT_SHARE * traces.ids
    return [] if too_long else sample


def _pilot_budget(traces: Traces) -> float:
    return min(traces.ids * PILOT_SHARE, MAX_IDS / 4)


def rerounded(rescorer: Rescorer, side: str, traces: Sequence[Trace]) -> list[Trace] | None:
    """The same traces, with the model's logprobs under other rounding in place of the side's."""
    if not (traces and rescorer.measures_rounding):
        return None
    return in_place_of_theirs(traces, rescorer.rescore(side, traces, Variant(dithered=True)))


def in_place_of_theirs(traces: Sequence[Trace], again: Sequence[Trace] | None) -> list[Trace] | None:
    """What the traces would be, had the side computed `again`."""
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
    if not rounded or sum(int(x.uncertain[x.shared :].sum()) for x in rounded) < _LEAST_CONTEXTS:
        return NOMINAL
    sizes = uncertain_sizes(rounded)
    level = sizes.mean()
    for _ in range(8):  # the cap depends on the mean, and the mean on the cap
        level = sizes.minimum(CAPS[0] * level).mean().clamp(min=_LEAST_LEVEL)
    return Rounding(sizes[:, None].minimum(CAPS * level).mean(0).clamp(min=level), measured=True)


def lead(
    larger: Sequence[Trace],
    smaller: Sequence[Trace],
    rounding: Rounding,
    factor: float = ALLOWANCE,
    masks: Sequence[Tensor] | None = None,
) -> Tensor:
    """A paired test, for each cap: by how many standard errors the first errors exceed `factor` times the
    second, on the same tokens. The standard error is clustered by rollout."""
    pairs = list(zip(larger, smaller, strict=True))
    used = torch.cat([first.uncertain | second.uncertain for first, second in pairs])
    repeated = torch.cat([torch.arange(len(trace.sizes)) < trace.shared for trace in larger])
    used &= torch.cat(list(masks)) if masks else ~repeated
    rollouts = torch.repeat_interleave(torch.tensor([len(trace.sizes) for trace in larger]))
    first, second = (rounding.capped(torch.cat([x.sizes for x in traces])) for traces in (larger, smaller))
    leads = []
    for gaps in (first - factor * second).T:
        total = Errors()
        total.add(gaps, rollouts, ~used)
        if total.count:
            leads.append(total.mean / max(total.standard_error, rounding.level / math.sqrt(total.count)))
    return torch.tensor(leads or [0.0, 0.0])


class Ratio(NamedTuple):
    """A side's mean error over rounding's, on the same tokens."""

    value: float
    tokens: int  # the uncertain ones that it was measured on
    share: float  # of all the tokens
    bounded: bool  # it is shown to be as low as a match needs
    raised: bool  # it isn't, and its 95% interval lies above 1


def ratio_to_rounding(rescorer: Rescorer, traces: Traces, side: str) -> Ratio | None:
    """On ever larger samples, until it is bounded. None if it cannot be measured on enough tokens."""
    if not rescorer.measures_rounding:
        return None
    ratio = _ratio(rescorer, side, pilot_sample(traces, side))
    second = max(2 * _pilot_budget(traces), _SECOND_LOOK)
    for budget in (second, min(2 * second, MAX_IDS), MAX_IDS):
        if ratio and ratio.bounded and ratio.tokens >= LEAST_TOKENS:
            break
        ratio = _ratio(rescorer, side, spread_sample(traces, side, budget))
    if ratio is None or ratio.raised:
        return ratio
    trusted = ratio.tokens >= LEAST_TOKENS and (ratio.bounded or ratio.share >= _LEAST_SHARE)
    return ratio if trusted else None


def _ratio(rescorer: Rescorer, side: str, sample: list[Trace]) -> Ratio | None:
    rounded = rerounded(rescorer, side, sample)
    rounding = measure(rounded)
    if not (rounded and rounding.measured):
        return None
    sizes = uncertain_sizes(sample)
    value = rounding.capped(sizes)[:, 0].mean().nan_to_num().item() / rounding.level
    bounded = value < _MAX_ESTIMATE[side] and bool(
        lead(sample, rounded, rounding, MAX_RATIO)[0] < -Z_INTERVAL
    )
    raised = not bounded and bool(lead(sample, rounded, rounding, 1)[0] > Z_INTERVAL)
    return Ratio(value, len(sizes), len(sizes) / sum(len(trace.sizes) for trace in sample), bounded, raised)
