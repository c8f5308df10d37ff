"""What keeps a file with no fault from being a match, and what is wrong with a file even if it is one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .evidence.side import Evidence, ModelEvidence
from .experiments.rounding import LEAST_TOKENS, MAX_RATIO, Ratio
from .scoring.noise import MAX_BIAS, MAX_ERROR, MIN_TOKENS, TOLERANCE, Z_INTERVAL
from .scoring.stats import Errors

_LEAST_ALMOST = 10  # logprobs that are almost 0, where a filter would make them 0, before that is pointed out
_OTHER_SIZE, _OTHER_TOKENS = 0.1, 10  # rounding changes the sets' total size by less than both together
_ONE_TOKEN = 0.1  # a share of a file's whole error that only a router's flip gives to one token
_RATIO_TOKENS = 1000  # with so many, the ratio to rounding is known to about a tenth


def doubt(sides: Sequence[Evidence]) -> str | None:
    """Why the sides can't be said to match, if no fault was found."""
    plan, stats = sides[0].plan, sides[0].stats
    judged = stats.all.errors["sampler"].count
    if not judged:
        return (
            "Every token was drawn by other weights than the trainer's, so the errors are expected, "
            "and may hide "
            "a fault. Check a batch that was drawn just after an update."
        )
    if judged < min(plan.excused, LEAST_TOKENS):
        return (
            f"Other weights than the trainer's had a part in all but {judged:,} of the tokens, which is too "
            "few to clear the sampler. Check a batch that was drawn just after an update."
        )
    inexact = [one for one in sides if stats.all.sums[f"{one.series}_inexact"]]
    beyond = f"Errors exceed {TOLERANCE:g}, but"
    if inexact and plan.dtype is None and plan.model:
        return f"{beyond} rounding in 16 bits could cause them. Give the engine's --dtype."
    if inexact and stats.noise.is_float32:
        return f"{beyond} only by as much as a low temperature or another order of sums gives."
    for evidence in inexact:
        reason = _in_16_bits(evidence)
        if reason:
            return reason
    if plan.model is None and not stats.all.sums["negative"]:
        return "Every logprob is 0, as a placeholder would be. Check with the model."
    missing = plan.missing + plan.trainer_missing
    return f"Sampled tokens lack a logprob ({missing:,}). The others agree." if missing else None


def _in_16_bits(evidence: Evidence) -> str | None:
    """Slightly different weights have the same selection bias as rounding, so only their size shows them.
    That is held against the model's own rounding where it can be measured, and else against a usual level."""
    series, totals, ratio = str(evidence.series), evidence.stats.all, evidence.ratio
    errors, dtype = totals.errors[series], evidence.noise.dtype
    if ratio and not ratio.bounded:
        return _not_bounded(evidence, ratio, errors)
    if not ratio and errors.count >= MIN_TOKENS and evidence.stats.mean_size(series) > MAX_ERROR:
        return (
            f"No fault is named, but errors of {errors.mean_absolute:.2g} a token are more than {dtype}'s "
            "rounding usually gives, and more tokens would not settle it. Check for stale or quantised "
            f"weights{'' if evidence.has_model else ', and with the model'}."
        )

    routed = isinstance(evidence, ModelEvidence) and evidence.rescorer.has_experts
    if routed and errors.count < _RATIO_TOKENS and errors.largest > _ONE_TOKEN * errors.absolute:
        return (
            f"No fault shows, but one token has much of the {evidence.side}'s error. In so small a file, a "
            f"router that rounding flips looks like one that a fault flips. {_record(2 * _RATIO_TOKENS)}"
        )

    least = LEAST_TOKENS if ratio else MIN_TOKENS
    needed = least if errors.count < least else 0
    mild = totals.errors[f"{series}_mild"]  # rounding chooses the other tokens, so their mean says nothing
    if mild.count:
        # Errors that are shown to be of rounding's size have little room for a bias, so need not exclude one.
        reach = abs(mild.bias(series)) + (-1 if ratio else 1) * Z_INTERVAL * mild.standard_error
        if reach > MAX_BIAS:
            for_the_margin = errors.count * (2 * Z_INTERVAL * mild.standard_error / MAX_BIAS) ** 2
            needed = max(least, 2 * errors.count, math.ceil(for_the_margin))
    if needed:
        return (
            f"No fault shows, but {errors.count:,} tokens are too few to tell a bias of {MAX_BIAS} from "
            f"{dtype}'s rounding. {_record(needed)}"
        )
    return None


def _not_bounded(evidence: Evidence, ratio: Ratio, errors: Errors) -> str:
    times = f"the {evidence.side}'s errors are {ratio.value:.2g} times this model's own rounding"
    needed = max(2 * errors.count, math.ceil(_RATIO_TOKENS * errors.count / max(ratio.tokens, 1)))
    if ratio.raised:
        return (
            f"No fault is named, but {times}. Check for an adapter that is off, and for stale or quantised "
            f"weights. {_record(needed)}"
        )
    return (
        f"No fault shows, but {times}, and {errors.count:,} tokens are too few to show that they are under "
        f"{MAX_RATIO} times it. {_record(needed)}"
    )


def _record(tokens: int) -> str:
    magnitude = 10 ** (len(str(tokens)) - 1)
    return f"To settle it, record about {math.ceil(tokens / magnitude) * magnitude:,} tokens, or in float32."


def warnings(sampler: Evidence, mismatch: bool) -> list[str]:
    plan, stats, found = sampler.plan, sampler.stats, []
    if plan.outside_own_set:
        found.append(
            f"{plan.outside_own_set:,} sampled tokens are not in their own sampling_mask, so those "
            "are not the "
            "sets that they were drawn from. Check that each set stands at its own token."
        )
    if sampler.flips_repeat or sampler.other.flips_repeat:
        found.append(
            "Rounding flips this model's routers, which puts a few tokens far off. To be rid of that, replay "
            "the sampler's experts in the trainer."
        )
    unfiltered = (
        one.sums["almost"] >= max(_LEAST_ALMOST, one.sums["certain"]) for one in (*stats.settings, stats.all)
    )
    if plan.declared_gap and not mismatch:
        who = "Both sides' logprobs agree, but they" if plan.has_trainer else "The sampler's logprobs"
        what = "are raw" if plan.declared_gap == "raw_logprobs" else "leave out the filters"
        found.append(
            f"{who} {what}, and the tokens were drawn from a tempered or filtered distribution. A policy "
            f"gradient taken from them is biased. {plan.mode_remedies[plan.declared_gap]} The trainer must "
            "then score with the same settings."
        )
    elif any(unfiltered) and not (mismatch or plan.constrained):
        found.append(
            "Both sides' logprobs agree, but they seem to leave out the filters, which would make those of "
            "near-certain tokens exactly 0. A policy gradient taken from them is then biased. Check with the "
            f"model. {plan.mode_remedies['unfiltered']}"
        )

    # Replaying the sets would hide that the engine had other filters than those stated.
    count = stats.all.sums["replayed"]
    sizes = stats.all.sums["kept_size"], stats.all.sums["recomputed_size"]
    if count and not plan.constrained and abs(sizes[0] - sizes[1]) > _OTHER_SIZE * max(sizes) + _OTHER_TOKENS:
        found.append(
            f"The file's kept sets have {sizes[0] / count:.3g} tokens on average, but the stated "
            "filters keep "
            f"{sizes[1] / count:.3g}. Unless a grammar shaped the sets, check that the engine had "
            "those filters."
        )
    return found
