"""`Evidence`: all that is measured about one side. It names no cause."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from ..experiments.rescore import Rescorer
from ..experiments.rounding import Ratio, ratio_to_rounding, uncertain_sizes
from ..experiments.staging import Stage
from ..inputs.plan import CheckPlan
from ..scoring.noise import NOMINAL
from ..scoring.stats import RunningStats
from ..scoring.table import SIDES, Table
from ..scoring.traces import Trace, Traces
from .direct import compare
from .excess import Excess
from .fit import AS_STATED, SettingsFit
from .shapes import Repeats, Steps, like_flips, repeats, slides, steps
from .survey import Survey, survey, worst_in

SUBJECTS = 4
"""The rollouts on which a fault is staged."""

PLAIN_LOOKS = ("positive", "zeros", "likeliest", "offset")
"""Errors that look so need no experiment."""

_AGREE = 1 / 3  # the sides agree if they are this much nearer to each other than the further is to the model
_STEP_ROLLOUTS = 32  # so many, from all over the file, are searched for steps
_VARIANCE = 1.6  # of a normal, over the square of its mean absolute value
_LARGEST_SIZE = 8  # a larger residual counts as this in a variance


class Evidence:
    """As it is made, nothing stands out. `gather` and `gather_without_model` fill it in."""

    def __init__(self, plan: CheckPlan, stats: RunningStats, traces: Traces, side: str) -> None:
        self.plan, self.stats, self.traces, self.side = plan, stats, traces, side
        self.noise = traces.noise
        self.series: str | None = side  # the errors in `stats` that are laid to this side
        self.other = self  # the other side's, if that has logprobs
        self.fits = [AS_STATED]  # one for each group of settings with a fault, the largest first
        self.survey = Survey()
        self.rounding = NOMINAL

        # Of the errors that no confirmed fit takes away:
        self.beyond_rounding = False  # they are a fault
        self.worth_experiments = False  # they may be one
        self.everywhere = False  # they lie all over the file
        self.bulk_agrees = True  # the median token is sound
        self.heavy_tailed = False  # the few largest are beyond rounding's
        self.routers_flip = False  # rounding could give them, by flipping an MoE model's routers
        self.flips_repeat = False  # and rounding anew does
        self.after_onset: list[Trace] = []  # the worst rollouts in `survey.onset`, if it is beyond rounding
        self.at_edge: list[Trace] = []  # and in `survey.edge`

    @property
    def has_model(self) -> bool:
        return isinstance(self, ModelEvidence)

    @property
    def fit(self) -> SettingsFit:
        return self.fits[0]

    @property
    def gross(self) -> bool:
        """Whether some rollout has errors that rounding never gives."""
        return bool(self.stats.all.sums[f"{self.series}_suspect"])

    @property
    def few_wrong(self) -> bool:
        """Whether even the worst rollouts agree at most of their tokens."""
        return bool(uncertain_sizes(self.survey.worst).median() < self.noise.wrong(self.rounding))

    @property
    def sides_agree(self) -> bool:
        """Whether the two sides are much nearer to each other than to the model."""
        errors = self.stats.all.errors
        further = max(errors[side].mean_absolute for side in SIDES)
        return bool(errors["direct"].count) and errors["direct"].mean_absolute < _AGREE * further

    @property
    def fit_explains_most(self) -> bool:
        """Some setting may fit another fault a little better than none. A true one leaves little excess."""
        widely = self.noise.is_float32 or self.everywhere or self.after_onset or self.at_edge
        if self.fit.residuals is None or not widely:
            return True
        rounding = 0 if self.noise.is_float32 else _VARIANCE * self.rounding.level**2
        before, after = (x.clamp(max=_LARGEST_SIZE).square().mean() - rounding for x in self.fit.residuals)
        return not after > before / 2

    @functools.cached_property
    def steps(self) -> Steps | None:
        return _steps(self.survey, self.traces, self.side)

    @functools.cached_property
    def repeats(self) -> Repeats:
        return repeats(self.traces.of(self.side))

    @property
    def ratio(self) -> Ratio | None:
        """The errors' size over that of the model's own rounding, where that can be measured."""
        return None

    def _has_a_plain_shape(self) -> bool:
        return bool(self.survey.zeros_at_ends or (self.survey.suspects and slides(self.survey.worst)))


class ModelEvidence(Evidence):
    """A side against the model. `fit_rows` fits the settings of some sketched rows."""

    def __init__(
        self,
        rescorer: Rescorer,
        stats: RunningStats,
        traces: Traces,
        side: str,
        fit_rows: Callable[[Table], list[SettingsFit]],
    ) -> None:
        super().__init__(rescorer.plan, stats, traces, side)
        self.rescorer, self.stage, self._fit_rows = rescorer, Stage(rescorer, side), fit_rows
        self._excess: Excess | None = None
        self._pooled = self.fits

    @property
    def subjects(self) -> list[Trace]:
        return (self.after_onset or self.survey.worst)[:SUBJECTS]

    @functools.cached_property
    def ratio(self) -> Ratio | None:
        return ratio_to_rounding(self.rescorer, self.traces, self.side)

    def gather(self, insist: bool = False) -> None:
        """Measure no more than the errors call for. `insist` says that they are known to be a fault."""
        if not self.stats.all.sums[f"{self.side}_inexact"]:
            return
        if self._excess is None:
            self._excess = Excess(self.rescorer, self.stats, self.traces, self.side)
            sample = self.stats.sample(self.side)
            self._pooled = self.fits if sample is None else self._fit_rows(sample)
        excess = self._excess
        self._read(excess)
        if self.fit.confirmed or self._has_a_plain_shape() or self.is_plainly_unfit:
            return
        if self.plan.outside_own_set and self.gross:  # the kept sets are known to be wrong
            return
        if self.fit.kind == "none" and not (insist or excess.doubtful or self._is_raised()):
            return

        excess.look_closer()
        self._read(excess)
        if self.fit.confirmed:
            return
        self.everywhere, self.bulk_agrees = excess.everywhere, excess.bulk_agrees
        self.heavy_tailed, self.routers_flip = excess.heavy_tailed, excess.routers_flip
        if self.routers_flip:
            self.flips_repeat = excess.flips_repeat
            return
        self.after_onset, self.at_edge = excess.after_onset, excess.at_edge
        # In 16 bits rounding alone flips a router now and then, which moves the rest of that rollout.
        flips_anyway = self.rescorer.has_experts and self.rounding.measured
        in_part = excess.heavy_tailed if flips_anyway else excess.in_rollouts
        unfit = self.fit.kind is None and not self.rounding.measured
        self.beyond_rounding = excess.everywhere or excess.gross or in_part or unfit
        suspicious = insist or excess.anywhere or not self.rounding.measured or self._is_raised()
        self.worth_experiments = suspicious and bool(self.survey.worst)

        # In 16 bits the fit was to a sample of all the rows, in which a fault of a few rollouts is lost.
        if self.worth_experiments and not self.noise.is_float32 and (self.survey.partial or insist):
            fits = self._tested(self._fit_rows(self.rescorer.sketched(self.survey.worst)))
            if fits[0].confirmed:
                self.fits, self.beyond_rounding, self.worth_experiments = fits, False, False

    @property
    def is_plainly_unfit(self) -> bool:
        # In float16, the routers' flips alone may look like a coarser dtype. Measuring rounding tells.
        coarser = self.fit.look == "dtype" and not self.rescorer.measures_rounding and not self.steps
        return coarser or self.fit.look in PLAIN_LOOKS

    def _is_raised(self) -> bool:
        return self.ratio is not None and self.ratio.raised

    def _read(self, excess: Excess) -> None:
        self.survey, self.rounding = excess.survey, excess.rounding
        self.fits = self._tested(self._pooled)

    def _tested(self, fits: list[SettingsFit]) -> list[SettingsFit]:
        """Settings are confirmed if the errors that they leave are no larger than rounding's."""
        if self.plan.dtype is None and "rounding" in fits[0].traits:  # no fault of a dtype that nobody stated
            return [AS_STATED]
        tested = []
        for fit in fits:
            if fit.residuals is not None and not self.noise.is_float32:
                at_rounding = self.noise.accounts_for(fit.residuals[1], self.rounding)
                fit = dataclasses.replace(fit, confirmed=fit.confirmed or at_rounding)
            tested.append(fit)
        return tested


def _steps(found: Survey, traces: Traces, side: str) -> Steps | None:
    """The worst rollouts may be the only ones with a step, or may all have it near one end."""
    spread = traces.of(side, _STEP_ROLLOUTS)
    return steps(found.worst_whole) or steps(list(spread))


def gather_without_model(plan: CheckPlan, stats: RunningStats, traces: Traces) -> dict[str, Evidence]:
    """Each side stands in for the model, so the errors are laid to one of them: the trainer, unless they
    show that it is the sampler."""
    sides = {side: Evidence(plan, stats, traces, side) for side in SIDES}
    fits = compare(stats.sample("sampler"), traces.noise, plan.constrained)
    side = "trainer" if fits["sampler"] is AS_STATED else "sampler"
    fit, found = fits[side], Survey()
    if stats.all.sums["sampler_inexact"]:
        found = survey(plan, traces, "trainer", NOMINAL)
        if fit.kind != "shifted" and not found.zeros_at_ends:
            samplers = survey(plan, traces, "sampler", NOMINAL)
            if samplers.zeros_at_ends:
                side, found = "sampler", samplers

    vague = fit.kind == "none" or fit.look in ("weights", "small")
    beyond_rounding = vague and (fit.kind is None or found.partial)
    slid = found.suspects and slides(found.worst)
    if beyond_rounding and not (slid or found.zeros_at_ends) and _steps(found, traces, "trainer"):
        side = "sampler"  # only an engine's weights change within a sequence

    for one in sides.values():
        one.series = "sampler" if one.side == side else None
    blamed = sides[side]
    blamed.fits, blamed.survey = [fit], found
    if vague:
        blamed.beyond_rounding = beyond_rounding
        blamed.after_onset = worst_in(found.onset, traces.of("trainer"), NOMINAL) if found.onset else []
        blamed.at_edge = worst_in(found.edge, traces.of("trainer"), NOMINAL) if found.edge else []
        unnamed = fit.kind == "none" or (found.partial and fit.look == "weights")
        located = blamed.after_onset or blamed.at_edge
        blamed.routers_flip = bool(unnamed and found.suspects and not located and like_flips(found.worst))
    return sides
