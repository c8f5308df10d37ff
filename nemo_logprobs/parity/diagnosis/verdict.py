"""The verdict, from the findings and from tests over all the rows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from ...rollouts.record import NO_LOGPROB
from ..inputs.plan import CheckPlan
from ..scoring.noise import ALARM, LOCAL_ALARM, MAX_ERROR, TOLERANCE, chernoff
from ..scoring.score import RIVALS
from ..scoring.stats import Errors, RunningStats, Totals
from .diagnose import Finding
from .examine import Outcome

Verdict = Literal["match", "mismatch", "inconclusive"]

MARGIN, MIN_TOKENS = 0.02, 200
"""In 16 bits a match needs this many tokens, and the interval of their bias within ± the margin."""

Z_INTERVAL, Z_ALARM = 1.96, 5.0
"""Standard errors: for a 95% interval, and for an alarm."""

_FLIPS = (
    "A few tokens are far off, but rounding alone can do that, by flipping this model's routers. Replay the "
    "sampler's experts in the trainer, or record in float32."
)
_PERHAPS_FLIPS = (
    "A few tokens are far off, and the rest agree. In a dense model that is a fault: look at the worst "
    "tokens. In an MoE model rounding alone can do it, by flipping routers. Check with the model."
)


class Judgement(NamedTuple):
    verdict: Verdict
    reason: str | None  # None for a mismatch, whose reason is the first fault's summary
    findings: dict[str, list[Finding]]
    warnings: list[str]


def judge(plan: CheckPlan, outcome: Outcome) -> Judgement:
    stats, findings = outcome.stats, dict(outcome.findings)
    measured = ["sampler"] if plan.model is None else list(findings)
    if plan.dtype is None and plan.model:  # 16-bit rounding is no fault of a dtype that nobody stated
        vague = [side for side, found in findings.items() if "rounding" in found[0].remarks]
        findings |= {side: [Finding(cause="none")] for side in vague}
    flips = [side for side, found in findings.items() if "flips" in found[0].remarks]
    for side in [side for side in measured if side not in flips]:
        sound = all(findings[one][0].cause == "none" for one in ([side] if plan.model else findings))
        if sound and (finding := _from_totals(stats, side)):
            if finding.remarks == ("isolated",) and not (plan.model or stats.noise.exact):
                flips = ["trainer"]
                continue
            if plan.strays and plan.model and finding.remarks == ("isolated",):
                finding = dataclasses.replace(finding, remarks=("strays",))
            findings[side if plan.model else "trainer"] = [finding]
    for side in findings:
        if findings[side][0].cause == "none" and (finding := _against_the_sets(stats, side)):
            findings[side] = [finding]
    if stats.all.sums["positive"] > sum(stats.sizes) / 10:  # even if the trainer's agree
        findings["sampler"] = [Finding(cause="unexplained", remarks=("positive",))]
    _blame_a_raw_sampler(plan, findings)

    warnings: list[str] = []
    if plan.strays:
        warnings.append(
            f"{plan.strays:,} sampled tokens are not in their own sampling_mask, so those are not the sets "
            "that they were drawn from. Check that each set stands at its own token."
        )
    if findings["sampler"][0].cause == "none" and (finding := _implausible(stats)):
        findings["sampler"] = [finding]
    if any(found[0].cause != "none" for found in findings.values()):
        return Judgement("mismatch", None, findings, warnings)
    if plan.declared_gap:
        who = "Both sides' logprobs agree, but they" if plan.has_trainer else "The sampler's logprobs"
        what = "are raw" if plan.declared_gap == "raw_logprobs" else "leave out the filters"
        warnings.append(
            f"{who} {what}, and the tokens were drawn from a tempered or filtered distribution. A policy "
            f"gradient taken from them is biased. {plan.mode_remedies[plan.declared_gap]} The trainer must "
            "then score with the same settings."
        )
    elif any(one.sums["almost"] >= max(10, one.sums["certain"]) for one in (*stats.settings, stats.all)):
        warnings.append(
            "Both sides' logprobs agree, but they seem to leave out the filters, which would make those of "
            "near-certain tokens exactly 0. A policy gradient taken from them is then biased. Check with the "
            f"model. {plan.mode_remedies['unfiltered']}"
        )
    verdict, reason = _without_fault(plan, stats, measured)
    if flips:
        verdict, reason = "inconclusive", _FLIPS if plan.model else _PERHAPS_FLIPS
    if left_out := sum(counts["tokens"] for counts in plan.not_compared.values()):
        reason += f" Another {left_out:,} tokens were not compared."
        if verdict == "match" and left_out > sum(stats.sizes):
            verdict, reason = "inconclusive", f"Most of the tokens are left out. {reason}"
    return Judgement(verdict, reason, findings, warnings)


def bias(errors: Errors, side: str) -> float:
    """The mean error without its selection bias: a token whose logit is rounded up is drawn more often.
    A trainer has as much of that bias as it has of the sampler's rounding: anything from none to all."""
    if side == "trainer" and errors.mean > -errors.variance / 2:
        return max(errors.mean, 0)
    return errors.mean + errors.variance / 2


def _from_totals(stats: RunningStats, side: str) -> Finding | None:
    """A fault that shows over all the rows, and did not in the sample."""

    def remark(totals: Totals) -> str | None:
        errors = totals.errors[side]
        if errors.largest >= -NO_LOGPROB:
            return "masked"
        if totals.sums[f"{side}_suspect"]:
            return "isolated"
        errors = totals.errors[f"{side}_mild"]
        enough = errors.count >= MIN_TOKENS and not stats.noise.exact
        if not enough or abs(bias(errors, side)) - Z_ALARM * errors.standard_error <= MARGIN:
            return None
        return "offset" if abs(errors.total) > errors.absolute / 2 else "weights"

    return _unexplained(stats, remark)


def _against_the_sets(stats: RunningStats, side: str) -> Finding | None:
    """The side recomputes the stated filters, and the sampler's own sets are not of those."""
    counts = [totals.sums[f"{side}_recomputes"] for totals in stats.settings]
    labels = tuple(label for label, count in enumerate(counts) if count > stats.sizes[label] / 200)
    return Finding(cause="filter", labels=labels, remarks=("recomputes",), confirmed=True) if labels else None


def _implausible(stats: RunningStats) -> Finding | None:
    """Test that the tokens are draws from the stated distribution. Then each rival's likelihood ratio is a
    martingale, and by Ville's inequality it reaches 10^6 with a probability of at most 10^-6.

    Rollouts that share a seed share their luck at each step, and break that bound. Different steps still
    don't, so the steps' sums must also pass a t-test."""

    def remark(totals: Totals) -> str | None:
        rate = 0.001 if stats.noise.exact else 0.005
        nats = {"impossible": chernoff(totals.sums["impossible"], totals.sums["draws"], rate).item()}
        steps = totals.by_step["draws"] > 0 if totals.by_step else None
        for name in RIVALS if steps is not None else ():
            sums = totals.by_step[name][steps]
            alike = (sums.mean().square() / sums.square().mean()).nan_to_num().item()
            if -(len(sums) - 1) / 2 * math.log(max(1 - alike, 1e-300)) > LOCAL_ALARM:
                nats[name] = sums.sum().item()
        return next((f"{name}_draws" for name, evidence in nats.items() if evidence > ALARM), None)

    return _unexplained(stats, remark)


def _unexplained(stats: RunningStats, test: Callable[[Totals], str | None]) -> Finding | None:
    """Apply a test to each setting, and then to all together. It returns a remark if it finds a fault."""
    remarks = [test(totals) for totals in (*stats.settings, stats.all)]
    if (first := next(filter(None, remarks), None)) is None:
        return None
    labels = [label for label, remark in enumerate(remarks[:-1]) if remark] or range(len(stats.sizes))
    return Finding(cause="unexplained", labels=tuple(labels), remarks=(first,))


def _blame_a_raw_sampler(plan: CheckPlan, findings: dict[str, list[Finding]]) -> None:
    """A sampler that is stated to be raw is at fault, if the trainer scores a processed distribution."""
    if not (plan.declared_gap and plan.model and "trainer" in findings):
        return
    trainer = findings["trainer"][0]
    if trainer.cause in ("unfiltered", "temperature", "filter", "min_p_order", "top_p_first", "penalty"):
        if findings["sampler"][0].cause == "none":
            findings["sampler"] = [Finding(cause=plan.declared_gap, labels=trainer.labels, confirmed=True)]
        if "processed" in trainer.remarks:  # it scores the draws, as it should
            findings["trainer"] = [Finding(cause="none")]


def _without_fault(plan: CheckPlan, stats: RunningStats, sides: list[str]) -> tuple[Verdict, str]:
    inexact = [side for side in sides if stats.all.sums[f"{side}_inexact"]]
    beyond = f"Errors exceed {TOLERANCE:g}, but"
    if inexact and plan.dtype is None and plan.model:
        return "inconclusive", f"{beyond} rounding in 16 bits could cause them. Give the engine's --dtype."
    if inexact and stats.noise.exact:
        cause = "a low temperature or another order of sums"
        return "inconclusive", f"{beyond} only by as much as {cause} gives."
    for side in inexact:
        errors = stats.all.errors[side]
        # Slightly different weights have the same selection bias as rounding, so only the size shows them.
        if errors.count >= MIN_TOKENS and errors.absolute > MAX_ERROR * stats.all.sums[f"{side}_unit"]:
            return "inconclusive", (
                f"No fault is named, but errors of {errors.absolute / errors.count:.2g} a token are more "
                f"than {stats.noise.dtype}'s rounding usually gives. Check for stale or quantised weights"
                f"{'' if plan.model else ', and with the model'}."
            )
        reach = abs(bias(errors, side)) + Z_INTERVAL * errors.standard_error
        if errors.count < MIN_TOKENS or reach > MARGIN:
            for_margin = errors.count * (2 * Z_INTERVAL * errors.standard_error / MARGIN) ** 2
            needed = max(MIN_TOKENS, 2 * errors.count, for_margin)
            return "inconclusive", (
                f"No fault shows, but {errors.count:,} tokens are too few to tell a bias of {MARGIN} from "
                f"{stats.noise.dtype}'s rounding. Record about {float(f'{needed:.1g}'):,.0f}, or in float32."
            )
    if plan.model is None and not stats.all.sums["negative"]:
        return "inconclusive", "Every logprob is 0, as a placeholder would be. Check with the model."
    if missing := plan.missing + plan.trainer_missing:
        return "inconclusive", f"Sampled tokens lack a logprob ({missing:,}). The others agree."
    if inexact:
        rounding = f"The errors are {stats.noise.dtype}'s rounding"
        return "match", f"{rounding}: no fault fits better, and their bias is below {MARGIN}."
    whose = "the sampler's and the trainer's logprobs" if len(sides) > 1 else "the sampler's logprob"
    largest = max(TOLERANCE, *(stats.all.errors[side].largest for side in sides))
    return "match", f"Every compared token is within {largest:.2g} of {whose}."
