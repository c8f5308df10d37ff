"""Which files, each usually a training step's, have errors that stand out."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..scoring.noise import MAX_BIAS, MAX_ERROR, TOLERANCE, Z_CLEAR, Noise
from ..scoring.places import Places, Sums

_RISE, _BASELINE = 2.0, 5  # a step is bad with this many times the error of so many steps before it
_LEAST_TOKENS = 30  # for a standard error to be trusted in 16 bits


class BadSteps(NamedTuple):
    faults: list[str | None]  # for each file: "rose", "large", "biased" or None
    series: str  # the errors that they were found in, as in `Places`


def bad_steps(places: Places, noise: Noise, has_model: bool, mismatch: bool) -> BadSteps:
    """Where there are a trainer's logprobs, they are what the sampler's are held against: training moves
    both sides away from any one checkpoint."""
    series = "direct" if "direct" in places.sums else "sampler"
    if len(places.firsts) == 1 or series not in places.sums:
        return BadSteps([None] * len(places.firsts), series)
    faults = _faults(places.by_file(series), noise, sides=2 if series == "direct" else 1)
    if has_model and mismatch and not any(faults):
        return BadSteps(_faults(places.by_file("sampler"), noise, sides=1), "sampler")
    return BadSteps(faults, series)


def _faults(steps: list[Sums], noise: Noise, sides: int) -> list[str | None]:
    """`sides` counts the logprobs that are rounded."""
    least_tokens, largest = (1, 1.0) if noise.is_float32 else (_LEAST_TOKENS, MAX_ERROR * math.sqrt(sides))
    faults: list[str | None] = []
    steady: list[Sums] = []
    for step in steps:
        fault = None
        if step.tokens >= least_tokens:
            least = step.absolute - Z_CLEAR * step.spread(step.absolute)
            # A token whose logit is rounded up is drawn more often. That shifts the mean by variance / 2.
            bias = min(abs(step.total), abs(step.total + step.square / 2)) - Z_CLEAR * step.spread(step.total)
            if steady and least > TOLERANCE * step.tokens and least > _RISE * _level(steady) * step.unit:
                fault = "rose"
            elif least > largest * step.unit:
                fault = "large"
            elif bias > MAX_BIAS * step.tokens:
                fault = "biased"
            if fault != "rose":
                steady = [*steady, step][-_BASELINE:]
        faults.append(fault)
    return faults


def _level(steps: list[Sums]) -> float:
    """Their mean |error|, in units of rounding."""
    return sum(step.absolute for step in steps) / sum(step.unit for step in steps)
