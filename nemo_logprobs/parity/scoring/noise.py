"""The two models of rounding error, and the thresholds that the checker's tests share.

An error's *size* is its absolute value in units of noise, so that one threshold suits every row.
"""

from __future__ import annotations

import abc
import dataclasses
import math
from typing import ClassVar

import torch
from torch import Tensor

from .table import Table

TOLERANCE, USUAL_LOGIT = 1e-4, 32.0
"""In float32, two logits this close agree if the top logit is below the second number. A larger one widens
the tolerance in proportion. Without a model, the top logit is taken to be that number."""

FLOAT32_NOISE = 5
"""In float32, rounding gives no error of this size."""

MASS_MARGIN, MIN_P_MARGIN = 1e-5, 1e-4
"""In float32, rounding may put a token on either side of top_p ± the first, or min_p times 1 ± the second."""

ALARM = math.log(1e6)
"""The log likelihood ratio that raises an alarm. Chance gives a ratio of 10^6 at most once in 10^6 times."""

LOCAL_ALARM = math.log(1e4)
"""The same for a test of one part of a file, before it is corrected for the number of parts."""

Z_INTERVAL, Z_CLEAR, Z_ALARM = 1.96, 3.0, 5.0
"""Standard errors: for a 95% interval, for a difference that is clear, and for an alarm."""

GROSS, ABSURD, OUTLIER_RATE = 6, 40, 0.01
"""In 16 bits: a size that rounding seldom gives, one that it never gives, and what "seldom" allows."""

MAX_ERROR = 0.4
"""In 16 bits: the largest mean size of a match. Rounding gives about half of it."""

MAX_BIAS, MIN_TOKENS = 0.02, 200
"""In 16 bits: the largest bias of a match, in nats, and the tokens from which a bias is trusted."""

ALLOWANCE = 1.25
"""A sound engine's errors may be this many times those that are measured, since its kernels are others."""

NEAR_GREEDY = 1.0
"""Where the unit of noise exceeds this, rounding chooses the token, so no bias or draw is tested there."""

UNCERTAIN = -1e-3
"""Rounding can move a logprob below this. The tokens above it would make any error look small."""

CAPS = torch.tensor([4.0, 24.0], dtype=torch.float64)
"""Sizes are winsorised at these multiples of rounding's mean: for many small errors, and for a few large."""

NEVER = 1e-30  # the rate of what cannot happen, where a logarithm is taken of it
_WRONG, _FAR = 2, 8  # multiples of 16-bit rounding's mean size: beyond most of its errors, and nearly all
_LEAST_SAMPLE = 64  # a mean over fewer tokens gets no more benefit of the doubt than one over this many


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The mean size of 16-bit rounding errors, under each of the two `caps`."""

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


@dataclasses.dataclass(frozen=True)
class Noise(abc.ABC):
    """The errors that rounding gives in one dtype."""

    dtype: str
    is_float32: ClassVar[bool]
    impossible: ClassVar[float]  # a size that rounding never gives

    def unit(self, rows: Table) -> Tensor:
        """The unit of noise in a logprob: a temperature below 1 magnifies it."""
        return self.of_logits(rows.max_logit) / rows.reported_temperature.clamp(max=1)

    @abc.abstractmethod
    def of_logits(self, max_logit: Tensor) -> Tensor:
        """The unit of noise in a logit."""

    @abc.abstractmethod
    def stabilise(self, logprobs: Tensor) -> Tensor:
        """Logprobs on the scale on which rounding moves every token alike."""

    @abc.abstractmethod
    def wrong(self, rounding: Rounding) -> float:
        """The size beyond which a token is probably wrong."""

    @abc.abstractmethod
    def far(self, rounding: Rounding) -> float:
        """The size beyond which it almost surely is."""

    @abc.abstractmethod
    def tally(self, sizes: Tensor, uncertain: Tensor, rounding: Rounding) -> Tensor:
        """[tokens, 3]: whether the token counts, and its error from 0 to 1 under each of the two caps."""

    @abc.abstractmethod
    def rates(self, rounding: Rounding) -> Tensor:
        """[2]: the means that rounding gives to the last two columns of `tally`."""

    @abc.abstractmethod
    def accounts_for(self, sizes: Tensor, rounding: Rounding) -> bool:
        """Whether errors of these sizes, at uncertain tokens, are what rounding leaves."""

    @abc.abstractmethod
    def seems_high(self, sizes: Tensor, rounding: Rounding) -> bool:
        """Whether one rollout's errors are on the high side, though they may prove nothing alone."""


class Float32Noise(Noise):
    """A token is right or wrong, and one wrong token is a fault."""

    is_float32 = True
    impossible = FLOAT32_NOISE

    def of_logits(self, max_logit: Tensor) -> Tensor:
        return TOLERANCE * (max_logit.abs() / USUAL_LOGIT).clamp(min=1)

    def stabilise(self, logprobs: Tensor) -> Tensor:
        return logprobs.clamp(min=-1e4)

    def wrong(self, rounding: Rounding) -> float:
        return FLOAT32_NOISE

    def far(self, rounding: Rounding) -> float:
        return FLOAT32_NOISE

    def tally(self, sizes: Tensor, uncertain: Tensor, rounding: Rounding) -> Tensor:
        wrong = sizes > FLOAT32_NOISE
        return torch.stack([uncertain | wrong, wrong, wrong], 1).double()

    def rates(self, rounding: Rounding) -> Tensor:
        return torch.full_like(rounding.levels, NEVER)

    def accounts_for(self, sizes: Tensor, rounding: Rounding) -> bool:
        return not (sizes > FLOAT32_NOISE).any()

    def seems_high(self, sizes: Tensor, rounding: Rounding) -> bool:
        return bool((sizes > 1).any())


class HalfNoise(Noise):
    """In bfloat16 and float16 every token is a little off, so only the errors' distribution shows a fault."""

    is_float32 = False
    impossible = ABSURD

    def of_logits(self, max_logit: Tensor) -> Tensor:
        """About an ulp of the top logit. Small logits still carry the rounding of the layers before them."""
        return torch.finfo(getattr(torch, self.dtype)).eps * (0.75 * max_logit.abs()).clamp(min=16)

    def stabilise(self, logprobs: Tensor) -> Tensor:
        """Log-odds: rounding hardly moves a near-certain token's logprob, but moves its odds like any other.

        The odds are capped at 1,000, since a kept set of one token gives a logprob of exactly 0.
        """
        logprobs = logprobs.clamp(min=-1e4)
        return logprobs - (-UNCERTAIN - logprobs.clamp(max=0).expm1()).log()

    def wrong(self, rounding: Rounding) -> float:
        return _WRONG * rounding.level

    def far(self, rounding: Rounding) -> float:
        return _FAR * rounding.level

    def tally(self, sizes: Tensor, uncertain: Tensor, rounding: Rounding) -> Tensor:
        shares = rounding.capped(sizes) / rounding.caps * uncertain[:, None]
        return torch.cat([uncertain[:, None], shares], 1)

    def rates(self, rounding: Rounding) -> Tensor:
        return rounding.levels / rounding.caps

    def accounts_for(self, sizes: Tensor, rounding: Rounding) -> bool:
        if not len(sizes):
            return True
        limit = rounding.level
        if rounding.measured:  # the nominal level is generous already
            limit *= ALLOWANCE + 2 / math.sqrt(max(len(sizes), _LEAST_SAMPLE))
        return rounding.capped(sizes)[:, 0].mean().item() <= limit

    def seems_high(self, sizes: Tensor, rounding: Rounding) -> bool:
        return rounding.capped(sizes)[:, 0].mean().item() > ALLOWANCE * rounding.level


FLOAT32, BFLOAT16 = Float32Noise("float32"), HalfNoise("bfloat16")


def noise_of(dtype: str | None) -> Noise:
    """An unstated dtype is taken to be bfloat16, since that rounds most coarsely."""
    if dtype is None:
        return BFLOAT16
    return FLOAT32 if dtype == "float32" else HalfNoise(dtype)


def chernoff(count: Tensor | float | list[float], total: Tensor | float, rate: Tensor | float) -> Tensor:
    """A one-sided binomial test: -log of the Chernoff bound on `count` or more in `total` at this rate."""
    count, total = (torch.as_tensor(x, dtype=torch.float64) for x in (count, total))
    count = count.minimum(total)  # a sum of shares may round to more
    nats = count.xlogy(count / (total * rate)) + (total - count).xlogy((total - count) / (total * (1 - rate)))
    return nats.where(count > total * rate, 0)
