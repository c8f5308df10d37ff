"""Hypotheses about what a side computed, and the likelihood of its logprobs under each."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from ...config.values import PENALTIES
from ..inputs.plan import NEUTRAL
from ..scoring.noise import (
    ALARM,
    FLOAT32,
    FLOAT32_NOISE,
    NEAR_GREEDY,
    OUTLIER_RATE,
    UNCERTAIN,
    Noise,
    chernoff,
)
from ..scoring.sketch import Prediction, Sketches
from ..scoring.table import Table

SIMPLEST_FIRST = (
    "none",
    "raw_logprobs",
    "unfiltered",
    "temperature",
    "filter",
    "min_p_order",
    "top_p_first",
    "penalty",
    "shifted",
)
"""Of two that give the same logprobs, the earlier is named."""

FILTERS = ("top_k", "top_p", "min_p")
CAUSE_OF = {"temperature": "temperature"} | dict.fromkeys(FILTERS, "filter")
CAUSE_OF |= dict.fromkeys(PENALTIES, "penalty")
NO_FILTER = {name: NEUTRAL[name] for name in FILTERS} | {"recompute": 1}

PARAMETER_COST = 5.0
"""A fitted parameter's description length, in nats: about the log of its number of distinct values."""

MAX_NOISE, OUTLIER = 2.0, 8.0
"""In units of 16-bit noise: the largest median error that rounding explains, and an outlier's size."""

_LEFT_WRONG = 1 / 20  # in float32, the share of wrong rows that a sketch's error may leave wrong
_SLIGHT = 0.01  # in 16 bits, an engine's rounding of a temperature or a penalty changes it by less
_MISFIT = 0.006  # nats a token, at T=1, that a free temperature gains just because the noise model is inexact
_MIN_NOISE = 0.4  # rounding both sides' logits alone gives this
_EDGE_PRIOR = torch.tensor([0.15, 0.7, 0.15])  # that rounding narrows, leaves or widens a kept set


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """That a side's logprobs are an exact `column` of the table, or else `Sketches.predict(change)`."""

    cause: str
    change: Mapping[str, float] = dataclasses.field(default_factory=dict)
    column: str | None = None
    fitted: tuple[str, ...] = ()  # the names in `change` whose values came from the data
    shift: int = 0  # each logprob is stored this many places late
    wrong_logits: bool = False  # and was scored with that place's logits, as when labels are not shifted

    def fit(self, values: Mapping[str, float]) -> Hypothesis:
        change = {**self.change, **values} | ({"recompute": 1} if values.keys() & FILTERS else {})
        fitted = tuple(dict.fromkeys((*self.fitted, *values)))
        return Hypothesis(
            min((CAUSE_OF[name] for name in fitted), key=SIMPLEST_FIRST.index), change, fitted=fitted
        )

    def without(self, name: str) -> Hypothesis:
        change = {key: value for key, value in self.change.items() if key not in self.fitted}
        rest = {key: self.change[key] for key in self.fitted if key != name}
        return Hypothesis("none", change).fit(rest) if rest else Hypothesis("none", change)

    @property
    def cost(self) -> float:
        """Its description length, in nats. Also dropping the filters counts as half a parameter."""
        drops_filters = self.cause != "unfiltered" and bool((self.change.keys() - self.fitted) & set(FILTERS))
        return PARAMETER_COST * (len(self.fitted) + (drops_filters and not self.column) / 2)


DECLARED = Hypothesis("none", column="reported")  # the null hypothesis
RECOMPUTED = Hypothesis("none", {"recompute": 1}, "recomputed")
DRAWN = Hypothesis("processed", column="drawn")
"""The logprobs describe the draws, though the file says that they leave something out."""


def unfitted(table: Table, defaults: Mapping[str, float]) -> Iterator[Hypothesis]:
    """The hypotheses with no number to fit. `defaults` are the checkpoint's settings."""
    filtered = any((table.stated[name] != NEUTRAL[name]).any() for name in FILTERS) or bool(
        table.kept_size.any()
    )
    if not table.reports_drawn.all():
        yield DRAWN
    yield Hypothesis("raw_logprobs", NO_FILTER, "raw")
    if filtered:
        yield Hypothesis("unfiltered", NO_FILTER, "tempered")
        yield Hypothesis("unfiltered", NO_FILTER)
        yield Hypothesis("temperature", {"twice": 1} | NO_FILTER | PENALTIES)
    yield Hypothesis("temperature", {"twice": 1})
    if table.kept_size.any():
        yield Hypothesis("temperature", {"twice": 1, "recompute": 1})
    if other := {name: value for name, value in defaults.items() if (table.stated[name] != value).any()}:
        yield dataclasses.replace(Hypothesis("none").fit(other), fitted=())
    has_min_p = table.stated["min_p"] > 0
    if has_min_p.any():
        yield Hypothesis("min_p_order", {"swap": 1, "recompute": 1})
    if ((table.stated["top_p"] < 1) & (has_min_p | (table.stated["top_k"] > 0))).any():
        yield Hypothesis("top_p_first", {"reorder": 1, "recompute": 1})
        if (has_min_p & table.stated["top_p_first"]).any():  # without it, min-p has two possible places
            yield Hypothesis("top_p_first", {"reorder": 1, "swap": 1, "recompute": 1})
    yield Hypothesis("penalty", PENALTIES | {"recompute": 1}, "unedited")
    for shift in (1, -1):
        for column in ("reported", "tempered", "raw"):
            yield Hypothesis("shifted", {} if column == "reported" else NO_FILTER, column, shift=shift)
        for change in ({"recompute": 1}, NO_FILTER | PENALTIES):
            yield Hypothesis("shifted", change, shift=shift, wrong_logits=True)


class Likelihood(abc.ABC):
    """One side's logprobs for some sketched rows, under one dtype's noise. `likelihood` makes one."""

    edge_margin: ClassVar[float]  # units of noise by which rounding may move a logit over a filter's edge
    selection_shares: ClassVar[tuple[float, ...]]  # of the sampler's selection bias, that a side may have
    miss: ClassVar[float]  # a row is wrong if it `misses` by more
    grid_rounds: ClassVar[int]  # how often a filter's grid is refined
    precision: ClassVar[float]  # to which the other settings are fitted

    def __init__(self, table: Table, side: str, noise: Noise) -> None:
        self.table, self.side, self.noise = table, side, noise
        self.unit = noise.unit(table).float()
        self.sketches = Sketches(table, noise.of_logits(table.max_logit) * self.edge_margin)
        self.recorded = noise.stabilise(table.logprobs_near[side]).float()
        self._losses: dict[str, float] = {}
        self._latest: tuple[Hypothesis, Tensor] | None = None  # a search often asks twice in a row

    def predict(self, hypothesis: Hypothesis) -> Prediction:
        target = 1 + hypothesis.shift * hypothesis.wrong_logits
        if hypothesis.column is None:
            return self.sketches.predict(hypothesis.change, target)
        logprobs = self.table[hypothesis.column][:, None].expand(-1, 3)
        if hypothesis.change != NO_FILTER:  # the sketches say how far rounding could move the filter's edge
            near = self.sketches.predict(hypothesis.change).logprobs
            filters = self.table.reports_drawn[:, None] | (hypothesis.column in ("drawn", "unedited"))
            logprobs = logprobs + (near - near[:, 1:2]).nan_to_num(0, 0, 0) * filters
        return Prediction(logprobs, torch.zeros_like(self.unit))

    def residuals(self, hypothesis: Hypothesis) -> Tensor:
        """[rows, 3], in units of noise. NaN where a shift leaves nothing to compare."""
        if self._latest is None or self._latest[0] != hypothesis:
            logprobs, unit = self._expected(hypothesis)
            recorded = self.recorded[:, 1 + hypothesis.shift, None]
            self._latest = hypothesis, (self.noise.stabilise(logprobs) - recorded) / unit[:, None]
        return self._latest[1]

    @abc.abstractmethod
    def _expected(self, hypothesis: Hypothesis) -> tuple[Tensor, Tensor]:
        """The logprobs, [rows, 3], and each row's unit of noise."""

    @abc.abstractmethod
    def fits(self, hypothesis: Hypothesis) -> bool:
        """A goodness-of-fit test: whether rounding accounts for the residuals."""

    @abc.abstractmethod
    def proves(self, hypothesis: Hypothesis) -> bool:
        """Whether it fits so closely that no other need be tried."""

    @abc.abstractmethod
    def weigh(self, null: Hypothesis, rival: Hypothesis, alarm: float) -> tuple[float, bool]:
        """The rival's lead over the null in nats, and whether the null stands."""

    @abc.abstractmethod
    def promises(self, step: Hypothesis, start: Hypothesis) -> bool:
        """Whether a coarse value of one more setting is worth refining."""

    @abc.abstractmethod
    def is_slight(self, name: str, value: float) -> bool:
        """Whether the value is the stated one, but for an engine's rounding of the parameter."""

    def loss(self, hypothesis: Hypothesis) -> float:
        """The negative log-likelihood, under a heavy-tailed mixture: Student's t (4 d.o.f.) and a Cauchy."""
        if (key := repr(hypothesis)) not in self._losses:
            squares = ((self.residuals(hypothesis) + self._selection_bias) / self._scale).square_()
            core = (squares / 4 + 1).rsqrt_()
            density = core.square().square_().mul_(core).add_(0.003 / (1 + squares / 64))
            losses = -(density @ _EDGE_PRIOR).log()
            enough = 2 * losses[0].isnan().sum() < losses.shape[1]
            self._losses[key] = losses.nanmean(1).min().item() * losses.shape[1] if enough else math.inf
        return self._losses[key]

    @functools.cached_property
    def _scale(self) -> float:
        """The noise's scale, in units."""
        return 1.0

    @functools.cached_property
    def _selection_bias(self) -> Tensor:
        """A token whose logit was rounded up is drawn more often, so the sampler's logprobs of its own draws
        exceed ours by up to the noise's variance. `loss` takes the best of none, half or all of that."""
        shares = torch.tensor(self.selection_shares)
        most = self._scale**2 * self.unit * -self.table[self.side].clamp(max=0).expm1().float()
        return shares[:, None, None] * most[:, None]

    def description_length(self, hypothesis: Hypothesis) -> float:
        return self.loss(hypothesis) + hypothesis.cost

    @functools.cached_property
    def uncertain(self) -> Tensor:
        """The rows whose logprobs rounding can move. The others would make any noise look small."""
        return self.table[self.side] < UNCERTAIN

    def misses(self, hypothesis: Hypothesis) -> Tensor:
        """How many units each row lies beyond what any neighbouring kept set gives."""
        residuals = self.residuals(hypothesis)
        return residuals.amin(1).clamp(min=0) - residuals.amax(1).clamp(max=0)

    def spread(self, hypothesis: Hypothesis) -> float:
        """A robust standard deviation of the residuals: their 85th percentile over a unit normal's."""
        errors = self.residuals(hypothesis)[self.uncertain, 1].abs()
        return errors.nanquantile(0.85).nan_to_num().item() / 1.44 if len(errors) else 0.0

    def mean_error(self, hypothesis: Hypothesis) -> float:
        """The mean absolute residual in nats, up to 1 a row."""
        return (self.residuals(hypothesis)[:, 1] * self.unit).abs().clamp(max=1).nanmean().item()

    def sizes(self, hypothesis: Hypothesis) -> Tensor:
        """The absolute residuals of the uncertain rows, in units of the noise that the hypothesis implies."""
        sizes = (self.residuals(hypothesis)[:, 1].abs() / self._colder(hypothesis))[self.uncertain]
        return sizes[~sizes.isnan()]

    def _colder(self, hypothesis: Hypothesis) -> Tensor:
        """The factor by which a lower temperature than the stated one magnifies the noise."""
        temperature = hypothesis.change.get("temperature", self.table.stated["temperature"])
        temperature = temperature ** (2 if hypothesis.change.get("twice") else 1)
        colder = (self.table.reported_temperature.clamp(max=1) / temperature).clamp(min=1)
        return colder if hypothesis.column in (None, "drawn", "tempered") else torch.ones_like(colder)

    def moved(self, hypothesis: Hypothesis, other: Hypothesis = DECLARED) -> int:
        """The number of rows to which two hypotheses give different logprobs."""
        first, second = self.predict(hypothesis), self.predict(other)
        apart = (first.logprobs - second.logprobs)[:, 1].abs()
        tolerance = FLOAT32.unit(self.table) + first.slack + second.slack
        return int((apart > tolerance).sum()) if hypothesis.shift == other.shift else len(apart)


class _Float32Likelihood(Likelihood):
    edge_margin, selection_shares, miss, grid_rounds, precision = 1.0, (0.0,), FLOAT32_NOISE, 5, 1e-6

    def _expected(self, hypothesis: Hypothesis) -> tuple[Tensor, Tensor]:
        logprobs, slack = self.predict(hypothesis)
        return logprobs, self.unit + slack / FLOAT32_NOISE

    def fits(self, hypothesis: Hypothesis) -> bool:
        wrong, declared = (int((self.misses(h) > FLOAT32_NOISE).sum()) for h in (hypothesis, DECLARED))
        return wrong <= declared * _LEFT_WRONG and self.loss(hypothesis) < math.inf

    def proves(self, hypothesis: Hypothesis) -> bool:
        return self.fits(hypothesis)

    def weigh(self, null: Hypothesis, rival: Hypothesis, alarm: float) -> tuple[float, bool]:
        gain = self.loss(null) - self.description_length(rival)
        return gain, not (self.misses(null) > FLOAT32_NOISE).any()

    def promises(self, step: Hypothesis, start: Hypothesis) -> bool:
        return True  # a value that is nearly right is as far from fitting as any other

    def is_slight(self, name: str, value: float) -> bool:
        return False


class _HalfLikelihood(Likelihood):
    edge_margin, selection_shares, miss, grid_rounds, precision = 1.5, (0.0, 0.5, 1.0), MAX_NOISE, 2, 1e-3

    def _expected(self, hypothesis: Hypothesis) -> tuple[Tensor, Tensor]:
        logprobs = self.predict(hypothesis).logprobs
        if self._ceiling is not None and not hypothesis.shift:
            logprobs = logprobs.minimum(self._ceiling)
        return logprobs, self.unit

    @functools.cached_property
    def _ceiling(self) -> Tensor | None:
        """Where rounding chooses the token, a sound sampler has nearly 0 for whichever it chose, just as a
        greedy one would. So in those rows no hypothesis gains by giving more than the stated settings do."""
        chosen = self.unit > 2 * NEAR_GREEDY
        return self.predict(DECLARED).logprobs.where(chosen[:, None], math.inf) if chosen.any() else None

    @functools.cached_property
    def _scale(self) -> float:
        """It is estimated under the null, which can only overstate it."""
        return min(max(self.spread(DECLARED), _MIN_NOISE), 1.0)

    def fits(self, hypothesis: Hypothesis) -> bool:
        misses, errors = self.misses(hypothesis) / self._colder(hypothesis), self.sizes(hypothesis)
        median_test = chernoff((errors > MAX_NOISE).sum(), len(errors), 0.5)
        outlier_test = chernoff((misses > OUTLIER).sum(), len(misses), OUTLIER_RATE)
        return bool(max(median_test, outlier_test) < ALARM) and self.loss(hypothesis) < math.inf

    def proves(self, hypothesis: Hypothesis) -> bool:
        return hypothesis.cause == "shifted" and self.fits(hypothesis)

    def weigh(self, null: Hypothesis, rival: Hypothesis, alarm: float) -> tuple[float, bool]:
        overdispersion = max(self.spread(rival), 1) ** 2
        gain = (self.loss(null) - self.description_length(rival)) / overdispersion
        if "temperature" in rival.fitted:
            alarm += _MISFIT * (self.uncertain / self.table.reported_temperature.clamp(max=1)).sum().item()
        return gain, gain < alarm and self.fits(null)

    def promises(self, step: Hypothesis, start: Hypothesis) -> bool:
        return self.loss(step) < self.loss(start) - PARAMETER_COST

    def is_slight(self, name: str, value: float) -> bool:
        declared = self.table.stated[name]
        margin = _SLIGHT if name in PENALTIES else _SLIGHT * declared
        return name not in FILTERS and bool(((declared - value).abs() < margin).all())


def likelihood(table: Table, side: str, noise: Noise) -> Likelihood:
    return (_Float32Likelihood if noise.is_float32 else _HalfLikelihood)(table, side, noise)
