"""The model of rounding error, and the threshold of the checker's statistical tests."""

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
"""The log likelihood ratio that raises an alarm. Chance gives a ratio of 10^6 at most once in 10^6 times."""

LOCAL_ALARM = math.log(1e4)
"""The same for a test of one part of a file, before it is corrected for the number of parts."""

GROSS, ABSURD = 6, 40
"""In units of 16-bit noise: errors that rounding seldom reaches, and never."""

MAX_ERROR = 0.4
"""In units of 16-bit noise: the largest mean absolute error of a match. Rounding gives about half of it."""

NEAR_GREEDY = 1.0
"""Where the unit of noise exceeds this, rounding chooses the token, so no bias or draw is tested there."""


@dataclasses.dataclass(frozen=True)
class Noise:
    """The size of rounding errors in one dtype."""

    dtype: str

    @property
    def exact(self) -> bool:
        return self.dtype == "float32"

    def of_logits(self, max_logit: Tensor) -> Tensor:
        """The unit of noise in a logit: the tolerance in float32, and in 16 bits about an ulp of the top."""
        if self.exact:
            return TOLERANCE * (max_logit.abs() / 32).clamp(min=1)
        return torch.finfo(getattr(torch, self.dtype)).eps * (0.75 * max_logit.abs()).clamp(min=16)

    def unit(self, rows: Table) -> Tensor:
        """The unit of noise in a logprob: a temperature below 1 magnifies it."""
        return self.of_logits(rows.max_logit) / rows.reported_temperature.clamp(max=1)

    def stabilise(self, logprobs: Tensor) -> Tensor:
        """A variance-stabilising transform: in 16 bits, from logprobs to log-odds.

        Rounding hardly moves a near-certain token's logprob, but moves every token's log-odds alike.
        The odds are capped at 1,000, since a kept set of one token gives a logprob of exactly 0.
        """
        logprobs = logprobs.clamp(min=-1e4)
        if self.exact:
            return logprobs
        return logprobs - (1e-3 - logprobs.clamp(max=0).expm1()).log()


def chernoff(count: Tensor | float | list[float], total: Tensor | float, rate: Tensor | float) -> Tensor:
    """A one-sided binomial test: -log of the Chernoff bound on `count` or more in `total` at this rate."""
    count, total = (torch.as_tensor(x, dtype=torch.float64) for x in (count, total))
    count = count.minimum(total)  # a sum of shares may round to more
    nats = count.xlogy(count / (total * rate)) + (total - count).xlogy((total - count) / (total * (1 - rate)))
    return nats.where(count > total * rate, 0)
