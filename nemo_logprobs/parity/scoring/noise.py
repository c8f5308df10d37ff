"""How far rounding moves a logprob, and how unlikely a count must be to be blamed on something else."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from .table import Table

TOLERANCE = 1e-4
"""Two logprobs this close agree, if the logits are below 32. Larger logits widen it in proportion."""

FLOAT32_NOISE = 5
"""In float32, rounding moves no logprob by this many tolerances at temperature 1."""

MASS_MARGIN, MIN_P_MARGIN = 1e-5, 1e-4
"""In float32, rounding may put a token on either side of top_p ± the first, or min_p times 1 ± the second."""

ALARM = math.log(1e6)
"""The evidence, in nats, that raises an alarm. Chance reaches a likelihood ratio of e^x with odds of e^-x."""


@dataclasses.dataclass(frozen=True)
class Noise:
    """Rounding in one dtype. It takes a table's `largest`, the top logit, and `scale`, the temperature."""

    dtype: str

    @property
    def exact(self) -> bool:
        return self.dtype == "float32"

    def of_logits(self, largest: Tensor) -> Tensor:
        """A unit for the difference of two logits. In 16 bits it is about the step between large ones."""
        if self.exact:
            return TOLERANCE * (largest.abs() / 32).clamp(min=1)
        return torch.finfo(getattr(torch, self.dtype)).eps * (0.75 * largest.abs()).clamp(min=16)

    def unit(self, rows: Table) -> Tensor:
        """The same after the temperature."""
        return self.of_logits(rows["largest"]) / rows["scale"].clamp(max=1)

    def stabilise(self, logprobs: Tensor) -> Tensor:
        """Logprobs on a scale on which every token is about as noisy.

        That is the log-odds: a near-certain token's logprob hardly feels its logit's rounding, so a small
        error there says much. They are capped, since a kept set of one gives exactly 0.
        """
        logprobs = logprobs.clamp(min=-1e4)
        if self.exact:
            return logprobs
        return logprobs - (1e-3 - logprobs.clamp(max=0).expm1()).log()


def chernoff(count: Tensor | float, total: Tensor | float, rate: float) -> Tensor:
    """The evidence that `count` of `total` is more than `rate` allows: Chernoff's bound, in nats."""
    count, total = (torch.as_tensor(x, dtype=torch.float64) for x in (count, total))
    nats = count.xlogy(count / (total * rate)) + (total - count).xlogy((total - count) / (total * (1 - rate)))
    return nats.where(count > total * rate, 0)
