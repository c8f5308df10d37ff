"""Run the table of causes on each side's evidence, and set the verdict."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

from .causes import CAUSES, FITTED
from .causes.cause import Cause, Finding, Standing, Suspicion, worded
from .doubts import doubt, warnings
from .evidence.side import Evidence, ModelEvidence
from .evidence.steps import BadSteps, bad_steps
from .scoring.noise import NOMINAL, TOLERANCE

Verdict = Literal["match", "mismatch", "inconclusive"]
Sides = dict[str, Evidence]


class Judgement(NamedTuple):
    verdict: Verdict
    reason: str
    findings: dict[str, list[Finding]]  # by side, the main one first. A side that was not checked has none
    warnings: list[str]
    steps: BadSteps


def judge(
    sides: Sides, side_against_side: Callable[[], AbstractContextManager[Sides]] | None = None
) -> Judgement:
    """`side_against_side` gives the evidence without the model, for a check that has one."""
    findings = {side: diagnose(evidence) for side, evidence in sides.items()}
    sampler = sides["sampler"]
    comparable = sampler.stats.all.errors["direct"].count and not sampler.noise.is_float32
    if side_against_side and comparable and not any(_stands_out(found[0]) for found in findings.values()):
        # The sides may be nearer to each other than to us, and then a small fault shows only between them.
        with side_against_side() as direct:
            findings |= _between_the_sides(sides, direct)
    mismatch = any(found[0].is_fault for found in findings.values())
    steps = bad_steps(sampler.stats.places, sampler.noise, sampler.has_model, mismatch)
    verdict, reason = _verdict(sides, [found[0] for found in findings.values()], steps)
    return Judgement(verdict, reason, findings, warnings(sampler, mismatch), steps)


def _verdict(sides: Sides, findings: list[Finding], steps: BadSteps) -> tuple[Verdict, str]:
    for finding in findings:
        if finding.is_fault:
            return "mismatch", finding.summary

    plan, stats = sides["sampler"].plan, sides["sampler"].stats
    left_out = sum(counts["tokens"] for counts in plan.not_compared.values())
    remainder = f" Another {left_out:,} tokens were not compared." if left_out else ""
    excuses = [finding.summary for finding in findings if finding.summary]
    reason = excuses[0] if excuses else doubt(list(sides.values()))
    if reason:
        return "inconclusive", reason + remainder
    if left_out > sum(stats.sizes):
        return "inconclusive", f"Most of the tokens are left out. {_agreement(sides)}{remainder}"
    if any(steps.faults):
        return (
            "inconclusive",
            "The errors pass for rounding over all the files, but not in each. Check the bad one.",
        )
    return "match", _agreement(sides) + remainder


def _agreement(sides: Sides) -> str:
    plan, stats = sides["sampler"].plan, sides["sampler"].stats
    series = [evidence.series for evidence in sides.values() if evidence.series]
    if any(stats.all.sums[f"{name}_inexact"] for name in series):
        reason = (
            f"The errors are {stats.noise.dtype}'s rounding: no fault fits better, and they show no bias."
        )
    else:
        whose = "the sampler's and the trainer's logprobs" if len(series) > 1 else "the sampler's logprob"
        largest = max(TOLERANCE, *(stats.all.errors[name].largest for name in series))
        reason = f"Every compared token is within {largest:.2g} of {whose}."
    if plan.excused:
        reason += (
            f" That leaves aside {plan.excused:,} tokens that another version of the weights had a part in."
        )
    return reason


def diagnose(evidence: Evidence) -> list[Finding]:
    """One side's findings: the best-founded cause, and then any that other sampling settings have."""
    found: list[tuple[Cause, Suspicion]] = []
    for cause in CAUSES:
        suspicion = cause.detect(evidence)
        if suspicion and cause.experiment and isinstance(evidence, ModelEvidence):
            suspicion = cause.experiment(evidence) or suspicion
        if suspicion and suspicion.standing > Standing.POSSIBLE:
            found.append((cause, suspicion))
            if suspicion.standing >= Standing.EVIDENT:
                break
    if not found:
        return [Finding(cause="none", suspicion=Suspicion(Standing.POSSIBLE, fit=evidence.fit))]

    cause, suspicion = max(found, key=lambda pair: (pair[1].standing, pair[1].share_removed))
    rivals = [pair for pair in found if pair[1].standing == suspicion.standing == Standing.FITS]
    if len({rival.name for rival, _ in rivals}) > 1:
        return [_undecided(evidence, rivals)]
    return [worded(cause, suspicion, evidence), *_in_other_settings(evidence, cause, suspicion)]


def _undecided(evidence: Evidence, rivals: list[tuple[Cause, Suspicion]]) -> Finding:
    """The errors fit several causes, so none is named, and no remedy is given that might be the wrong one."""
    names = tuple(dict.fromkeys(cause.name for cause, _ in rivals))
    seen = dict.fromkeys(suspicion.basis for _, suspicion in rivals if suspicion.basis)
    tests = dict.fromkeys(f"For {cause.name}, {cause.tell_apart}" for cause, _ in rivals)
    summary = f"The {{side}}'s logprobs are off, and {' or '.join(names)} could be the cause."
    undecided = Cause("unexplained", lambda _: None, summary, "Run an experiment. " + " ".join(tests))
    suspicion = Suspicion(Standing.FITS, basis=" ".join(seen), places=rivals[0][1].places, candidates=names)
    return worded(undecided, suspicion, evidence)


def _in_other_settings(evidence: Evidence, first: Cause, main: Suspicion) -> Iterator[Finding]:
    """Beside a fault of another kind, a fit counts only if it is confirmed, and no experiment explains it."""
    for fit in () if first.experiment else evidence.fits:
        if fit is main.fit or not (main.fit or fit.confirmed) or fit.kind == "none":
            continue
        alone = copy.copy(evidence)
        alone.fits = [fit]
        for cause in FITTED:
            suspicion = cause.detect(alone)
            if suspicion:
                yield worded(cause, suspicion, alone)
                break


def _stands_out(finding: Finding) -> bool:
    return finding.is_fault and finding.suspicion.standing > Standing.IN_THE_TOTALS


def _between_the_sides(sides: Sides, direct: Sides) -> dict[str, list[Finding]]:
    """If comparing the two sides shows a fault, the findings of the one that is further from the model."""
    faults = {side: diagnose(evidence)[0] for side, evidence in direct.items()}
    blamed = next((side for side, finding in faults.items() if _stands_out(finding)), None)
    if blamed is None:
        return {}
    further = max(sides.values(), key=lambda one: one.stats.all.errors[one.side].mean_absolute)
    assert isinstance(further, ModelEvidence)
    further.gather(insist=True)
    found, fault = diagnose(further), faults[blamed]
    # That comparison assumed a level of rounding, which this model may exceed.
    noisier = further.routers_flip or further.rounding.levels[1] > NOMINAL.levels[1]
    if _stands_out(found[0]) or (fault.cause == "unexplained" and noisier):
        return {further.side: found}
    if blamed == further.side and fault.cause not in ("temperature", "filter"):  # those need fitted values
        summary = f"{fault.summary} That shows against the other side, which is nearer to the model."
        return {further.side: [dataclasses.replace(fault, summary=summary)]}
    unnamed = Finding(
        cause="unexplained",
        summary=f"No sampling setting explains the {further.side}'s logprobs. They differ from the other "
        "side's by more than rounding gives, and are the further from the model.",
        remedy="Record more rollouts, or some in float32, so that the cause can be told from rounding.",
        suspicion=Suspicion(Standing.LAST_RESORT, basis=fault.suspicion.basis, places=fault.suspicion.places),
    )
    return {further.side: [unnamed]}
