"""What an entry of the table is, and the helpers that entries share."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..evidence.fit import SettingsFit
from ..evidence.side import Evidence, ModelEvidence
from ..evidence.survey import Region
from ..experiments.staging import Variants
from ..inputs.plan import NEUTRAL
from ..scoring.traces import Trace

_HALVED = 0.5  # a staged fault that removes this share of the error is likely, though it is not confirmed
_LARGEST = 1e4  # a masked token's error, which is infinite, counts as this in a mean


class Standing(enum.IntEnum):
    """How well founded a suspicion is. The judge takes the highest."""

    POSSIBLE = 0  # worth an experiment, and never named without one
    IN_THE_TOTALS = 1  # shows only over all the rows
    LAST_RESORT = 2  # fits whatever nothing else does
    FITS = 3  # the errors have its shape. It is named only if no other cause fits too
    LIKELY = 4  # they have a shape that is its own, or an experiment removes most of them
    EVIDENT = 5  # no experiment is needed
    CONFIRMED = 6  # scoring under it reproduces the side's logprobs


@dataclasses.dataclass(frozen=True)
class Suspicion:
    standing: Standing
    _: dataclasses.KW_ONLY
    basis: str | None = None  # what was seen, in a sentence
    words: Mapping[str, str] = dataclasses.field(default_factory=dict)  # for the summary and the remedy
    remarks: tuple[str, ...] = ()  # sentences that follow the summary
    places: tuple[tuple[int, int], ...] = ()  # the line and number of the first rollouts that it shows in
    labels: tuple[int, ...] = ()  # the settings that it affects
    fit: SettingsFit | None = None  # the settings that it rests on
    fitted: Mapping[str, float] = dataclasses.field(default_factory=dict)
    onset: Mapping[str, int] | None = None  # where it begins, by a key of `Trace.coordinates`
    candidates: tuple[str, ...] = ()  # the causes that fit, if several do
    share_removed: float = 0.0  # of the error, by an experiment


class Cause(NamedTuple):
    """The texts may hold {side}, a setting's name for the user's own key, and the suspicion's `words`.

    An entry named "none" excuses the errors, and its summary, if any, says why the verdict is inconclusive.
    """

    name: str
    detect: Callable[[Evidence], Suspicion | None]  # from the numbers alone
    summary: str
    remedy: str = ""
    experiment: Callable[[ModelEvidence], Suspicion | None] | None = None  # score again as if it were so
    trainer_remedy: str = ""  # if it is another
    tell_apart: str = ""  # for a cause that only FITS: an experiment that the user can run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    cause: str
    suspicion: Suspicion
    summary: str = ""
    remedy: str | None = None

    @property
    def is_fault(self) -> bool:
        return self.cause != "none"


def worded(cause: Cause, suspicion: Suspicion, evidence: Evidence) -> Finding:
    plan = evidence.plan
    active = joined([plan.keys[name] for name in NEUTRAL if name in plan.active] or ["settings"])
    words = {**plan.keys, **plan.mode_remedies, "side": evidence.side, "active": active, **suspicion.words}
    summary = " ".join([cause.summary.format(**words), *suspicion.remarks])
    if cause.name == "none":
        return Finding(cause="none", suspicion=suspicion, summary=summary)
    remedy = cause.trainer_remedy if evidence.side == "trainer" and cause.trainer_remedy else cause.remedy
    if plan.model is None:
        remedy += " To be sure which side is at fault, and to fit the numbers, check with the model."
    return Finding(cause=cause.name, suspicion=suspicion, summary=summary, remedy=remedy.format(**words))


def joined(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def mean_error(traces: Sequence[Trace], region: Region | None = None, inside: bool = True) -> float:
    errors = ((x.ours - x.theirs)[region.mask(x) == inside] if region else x.ours - x.theirs for x in traces)
    return torch.cat(list(errors)).abs().clamp(max=_LARGEST).nanmean().nan_to_num().item()


def where(evidence: Evidence) -> str:
    survey = evidence.survey
    return f"in {survey.counted(evidence.plan)}" if survey.partial else "all over the file"


def stands_out_in(evidence: Evidence) -> str:
    """A sentence, after a space, if the fault is in some rollouts only."""
    return f" The errors stand out {where(evidence)}." if evidence.survey.partial else ""


def both_sides(evidence: Evidence) -> tuple[str, ...]:
    """A remark, for a fault that may be the check's own."""
    remark = "The two sides agree with each other, so the check may have the wrong model or prompt."
    return (remark,) if evidence.sides_agree else ()


def unexplained_errors(evidence: Evidence) -> Suspicion | None:
    """The test of a cause that has no shape of its own, so that only its experiment can find it."""
    return Suspicion(Standing.POSSIBLE) if evidence.worth_experiments else None


def staged(
    evidence: ModelEvidence, action: str, variants: Variants, subjects: Sequence[Trace] | None = None
) -> Suspicion | None:
    """Score the worst rollouts again, each under the best of its `variants`. `action` says how, in words."""
    trial = evidence.stage.run(evidence.subjects if subjects is None else subjects, variants)
    if trial is None or not (trial.confirmed or trial.share_removed > _HALVED):
        return None
    if not (trial.fell or evidence.beyond_rounding):  # Chance can halve a few tokens' rounding errors.
        return None
    tried = tuple(trace.place for trace in trial.before)
    basis = (
        f"Scored again {action}, the mean error on {evidence.plan.where(tried)} falls from "
        f"{mean_error(trial.before):.2g} to {mean_error(trial.after):.2g}.{stands_out_in(evidence)}"
    )
    return Suspicion(
        Standing.CONFIRMED if trial.confirmed else Standing.LIKELY,
        basis=basis,
        places=evidence.survey.lines() or tried,
        share_removed=trial.share_removed,
    )


def best_of(suspicions: Iterable[Suspicion | None]) -> Suspicion | None:
    """The first that is confirmed, or else the one that removes the most error."""
    found = []
    for suspicion in filter(None, suspicions):
        if suspicion.standing == Standing.CONFIRMED:
            return suspicion
        found.append(suspicion)
    return max(found, key=lambda one: one.share_removed, default=None)


def with_remarks(suspicion: Suspicion | None, remarks: tuple[str, ...]) -> Suspicion | None:
    return suspicion and dataclasses.replace(suspicion, remarks=remarks)


def of_the_fit(evidence: Evidence, standing: Standing, **more: Any) -> Suspicion:
    """A suspicion that rests on the sampling settings that were fitted, or on there being none that fit."""
    fit, survey = evidence.fit, evidence.survey
    basis = ""
    places: tuple[tuple[int, int], ...] = ()
    if fit.residuals is not None:
        basis = f"Scored that way, the model {'reproduces' if fit.confirmed else 'comes nearer to'} them."
    if survey.partial and (fit.differs or not evidence.has_model):
        places = survey.lines(fit.labels)
        if places and len(places) == len(survey.lines()):
            basis += stands_out_in(evidence)
    return Suspicion(
        standing,
        basis=basis.strip() or None,
        places=places,
        labels=fit.labels,
        fit=fit,
        fitted=fit.fitted,
        **more,
    )


def standing_of_the_fit(evidence: Evidence) -> Standing:
    if evidence.fit.confirmed:
        return Standing.CONFIRMED
    if not evidence.has_model:
        return Standing.EVIDENT
    return Standing.LIKELY if evidence.fit_explains_most else Standing.IN_THE_TOTALS
