"""Take one side from its fitted settings to a cause: by experiment if possible, and else by suggestion."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch import Tensor

from ..experiments.rounding import NOMINAL, at_rounding, uncertain_sizes
from ..experiments.routing import swap_experts
from ..experiments.trials import Trial, Trials
from ..scoring.noise import FLOAT32_NOISE
from ..scoring.table import Table
from . import patterns
from .diagnose import Finding
from .extent import Extent
from .shapes import derails, largest_at_the_start

SUBJECTS = 4
"""The rollouts on which a fault is staged."""

_CLEAR = {"positive", "zeros", "likeliest", "offset"}  # errors that look so need no experiment
_SOUND = [Finding(cause="none")]


class Inquiry:
    """`fit` diagnoses the settings of some sketched rows."""

    def __init__(self, extent: Extent, fit: Callable[[Table], list[Finding]]) -> None:
        self.extent, self.fit = extent, fit
        self.lab, self.plan, self.side = extent.lab, extent.lab.plan, extent.side
        self.exact = self.lab.noise.exact
        sample = extent.stats.sample(self.side)
        self._pooled = _SOUND if sample is None else fit(sample)

    def findings(self, insist: bool = False) -> list[Finding]:
        """`insist` says that the side is known to differ from the other, and so is looked at in any case."""
        extent, fitted = self.extent, self._judged(self._pooled)
        first = fitted[0]
        if first.cause == "shifted" and first.confirmed:
            return fitted
        if shape := patterns.retokenized(self.plan, extent.survey) or patterns.zeroed(
            self.plan, extent.survey
        ):
            return fitted if shape.cause == first.cause else [shape, *(x for x in fitted if x.confirmed)]
        if not first.confirmed:
            # With no dtype stated, errors of rounding's size are no fault.
            quiet = first.cause == "none" or (self.plan.dtype is None and "rounding" in first.remarks)
            # In float16, the routers' flips alone may look like a coarser dtype. Measuring rounding tells.
            clear = _CLEAR if self.lab.measures_rounding else _CLEAR | {"dtype"}
            if not (insist or extent.doubtful) if quiet else clear.intersection(first.remarks):
                return fitted
            if self.plan.strays and extent.gross:  # the kept sets are known to be wrong
                return _SOUND if first.cause == "unexplained" else fitted
            extent.look_closer()
            if not (fitted := self._judged(self._pooled))[0].confirmed:
                if extent.routers_flip:
                    return [Finding(cause="none", remarks=("flips",))]
                return self._by_experiment(insist) or self._by_shape(fitted, quiet)
        return self._unless_scaled(fitted)

    def between_the_sides(self, direct: Finding, blamed: bool) -> list[Finding]:
        """For the side that is further from the model, when only comparing the two sides shows a fault.
        `blamed` says that the comparison named this side."""
        if (found := self.findings(insist=True))[0].cause != "none":
            return found
        noisier = "flips" in found[0].remarks or self.extent.rounding.levels[1] > NOMINAL.levels[1]
        if direct.cause == "unexplained" and noisier:
            return found  # that comparison assumed less rounding than this model has
        if blamed and direct.cause not in ("temperature", "filter"):  # those two need fitted values
            remarks = (*(name for name in direct.remarks if name != "no_model"), "between")
            return [dataclasses.replace(direct, remarks=remarks)]
        return [Finding(cause="unexplained", remarks=("differs",), basis=direct.basis, places=direct.places)]

    def _judged(self, findings: list[Finding]) -> list[Finding]:
        """A setting is confirmed if the errors that it leaves are no larger than rounding's."""
        survey = self.extent.survey

        def judged(one: Finding) -> Finding:
            if one.residuals is None:
                return one
            confirmed = one.confirmed or (
                not self.exact and at_rounding(one.residuals[1], self.extent.rounding)
            )
            basis = f"Scored that way, the model {'reproduces' if confirmed else 'comes nearer to'} them."
            lines = patterns.places(survey, one.labels) if survey.partial else ()
            basis += self._shows_in() if lines and len(findings) == 1 else ""
            return dataclasses.replace(one, confirmed=confirmed, basis=basis, places=lines)

        return [judged(one) for one in findings]

    def _shows_in(self) -> str:
        survey = self.extent.survey
        return f" The errors stand out in {patterns.counted(self.plan, survey)}." if survey.partial else ""

    def _unless_scaled(self, fitted: list[Finding]) -> list[Finding]:
        """A missing scale is the same as another temperature, and a missing soft cap may be close to one."""
        trial = Trials(self.lab, self.side, self.extent.survey.worst[:SUBJECTS], []).unscaled()
        return self._staged(trial) if trial and trial.confirmed else fitted

    def _by_experiment(self, insist: bool) -> list[Finding] | None:
        extent, survey = self.extent, self.extent.survey
        if not survey.worst or (extent.rounding.measured and not (insist or extent.anywhere)):
            return None
        if not self.exact and (survey.partial or insist):  # in float32 only the suspects were sampled
            fitted = self._judged(self.fit(self.lab.sketched(survey.worst)))
            if fitted[0].confirmed:
                return self._unless_scaled(fitted)
        subjects = (extent.after_onset or survey.worst)[:SUBJECTS]
        trial = Trials(self.lab, self.side, subjects, survey.earliest or subjects).best()
        if trial and trial.confirmed:
            return self._staged(trial)
        return self._routing() or (self._staged(trial) if trial else None)

    def _staged(self, trial: Trial) -> list[Finding]:
        before, after = map(patterns.mean_error, (trial.before, trial.after))
        tried = tuple(trace.place for trace in trial.before)
        basis = (
            f"Scored again {trial.action}, the mean error on {self.plan.where(tried)} falls from "
            f"{before:.2g} to {after:.2g}.{self._shows_in()}"
        )
        lines = patterns.places(self.extent.survey) or tried
        finding = Finding(cause=trial.cause, remarks=(trial.remark,), basis=basis, places=lines)
        return [dataclasses.replace(finding, confirmed=trial.confirmed)]

    def _routing(self) -> list[Finding] | None:
        """Any other fault flips some routers too. So in 16 bits, the bulk of the tokens must agree."""
        extent = self.extent
        alone = extent.bulk_agrees and (extent.heavy_tailed or extent.gross) and not extent.after_onset
        if not (self.lab.has_experts and (self.exact or alone)):
            return None
        swaps = swap_experts(self.lab, self.side, extent.survey.worst, extent.rounding)
        if not swaps.confirmed:
            return None
        example = swaps.mended[0]
        basis = (
            f"Swapping one marginal expert reproduces {len(swaps.mended)} of the {swaps.tried} wrong tokens "
            f"that were tried, such as token_ids[{example.coordinates['index'][-1]}] on "
            f"{self.plan.where([example.place])}."
        )
        lines = patterns.places(extent.survey) or tuple(dict.fromkeys(x.place for x in swaps.mended))
        return [Finding(cause="routing", confirmed=True, basis=basis, places=lines)]

    def _by_shape(self, fitted: list[Finding], quiet: bool) -> list[Finding]:
        """What the errors suggest, when no experiment reproduces them."""
        extent, survey, first = self.extent, self.extent.survey, fitted[0]
        if first.residuals is not None and self._explains_most(*first.residuals):
            return fitted
        if survey.onset and extent.after_onset:
            config = self.lab.config.to_dict()
            return [patterns.from_a_position(self.plan, survey.onset, extent.after_onset, config)]
        if survey.edge and extent.at_edge and (survey.edge.coordinate == "index" or not extent.everywhere):
            return [patterns.at_an_edge(self.plan, survey.edge, extent.at_edge)]
        unfit = first.cause == "unexplained" and not quiet
        # In 16 bits rounding alone flips a router now and then, which moves the rest of that rollout.
        routers = self.lab.has_experts and extent.rounding.measured
        in_part = extent.heavy_tailed if routers else extent.in_rollouts
        if not (extent.everywhere or extent.gross or in_part or (unfit and not extent.rounding.measured)):
            return _SOUND if unfit else fitted
        named = "tokenizer" in first.remarks or ("dtype" in first.remarks and extent.everywhere)
        return fitted if named or not survey.worst else [self._suggestion()]

    def _explains_most(self, before: Tensor, after: Tensor) -> bool:
        """Some setting may fit another fault a little better than none. A true one leaves little excess."""
        extent = self.extent
        rounding = 0 if self.exact else 1.6 * extent.rounding.level**2  # a normal's variance, from its mean
        old, new = (sizes.clamp(max=8).square().mean() - rounding for sizes in (before, after))
        return not new > old / 2 or not (
            self.exact or extent.everywhere or extent.after_onset or extent.at_edge
        )

    def _suggestion(self) -> Finding:
        extent, survey = self.extent, self.extent.survey
        errors = extent.stats.all.errors[self.side]
        where = f"in {patterns.counted(self.plan, survey)}" if survey.partial else "all over the file"

        def found(cause: str, basis: str | None, *remarks: str) -> Finding:
            return Finding(cause=cause, remarks=remarks, basis=basis, places=patterns.places(survey))

        # The changed tokens may move the later logprobs too far for an alignment to show the slide.
        far = FLOAT32_NOISE if self.exact else 8 * extent.rounding.level
        starts = [(trace, at) for trace in survey.worst if (at := derails(trace, far)) is not None]
        if survey.partial and 2 * len(starts) > len(survey.worst):
            trace, at = starts[0]
            basis = (
                f"They agree at first and are then far off, {where}: on {self.plan.where([trace.place])}, "
                f"from token_ids[{at}]."
            )
            return dataclasses.replace(found("retokenized", basis), onset={"index": at})
        few = uncertain_sizes(survey.worst).median() < (
            FLOAT32_NOISE if self.exact else 2 * extent.rounding.level
        )
        sparse = extent.bulk_agrees and (few or not survey.scattered)
        if self.lab.has_experts and (sparse or (few and not extent.everywhere)):
            return found(
                "routing", f"The model has experts, and the large errors are at few tokens, {where}."
            )
        if few and not extent.everywhere:
            return found("unexplained", self._shows_in().strip() or None, "isolated")
        if survey.scattered and not few:
            size, some = patterns.mean_error(survey.worst), patterns.counted(self.plan, survey)
            return found("context", f"The error is about {size:.2g} in {some}, and those between them agree.")
        if times := largest_at_the_start(survey.worst):
            return found(
                "prompt", f"The first tokens have {times:.2g} times the error of later ones, {where}."
            )
        if errors.mean**2 > 2 * errors.variance:
            return found("unexplained", None, "offset")
        beyond = "lacks the shape of 16-bit rounding" if self.exact else "is beyond rounding"
        size = patterns.mean_error(survey.worst) if survey.partial else errors.absolute / errors.count
        return found("weights", f"An error of about {size:.2g} lies {where}, and {beyond}.")
