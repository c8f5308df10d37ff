"""Causes that are plain from the numbers, with or without a model."""

from __future__ import annotations

import dataclasses
import statistics

from ..evidence.fit import POSITIVE_SHARE
from ..evidence.shapes import slides
from ..evidence.side import Evidence
from ..scoring.noise import LOCAL_ALARM
from .cause import Cause, Standing, Suspicion, of_the_fit, standing_of_the_fit

UNFIT = "No sampling setting explains the {side}'s logprobs. "


def _positive(evidence: Evidence) -> Suspicion | None:
    if evidence.fit.look == "positive":
        return of_the_fit(evidence, Standing.EVIDENT)
    stats = evidence.stats  # the sampler's may be so even if the trainer's agree with them
    many = stats.all.sums["positive"] > POSITIVE_SHARE * sum(stats.sizes)
    return Suspicion(Standing.EVIDENT) if many and evidence.side == "sampler" else None


def _shifted(evidence: Evidence) -> Suspicion | None:
    """By the fit of the settings, or else because each of the worst rollouts slides from its start."""
    slid, from_the_start = _slid(evidence)
    if evidence.fit.kind == "shifted":
        standing = standing_of_the_fit(evidence)
        labels = "labels" in evidence.fit.traits
        suspicion = of_the_fit(
            evidence,
            max(standing, Standing.EVIDENT) if from_the_start else standing,
            remarks=("Each token is scored with a neighbouring position's logits.",) if labels else (),
        )
    elif slid and from_the_start:
        suspicion = dataclasses.replace(slid, onset=None)
    else:
        return None
    return dataclasses.replace(
        suspicion, words={"when": "late" if suspicion.fitted["shift"] > 0 else "early"}
    )


def _retokenized(evidence: Evidence) -> Suspicion | None:
    slid, from_the_start = _slid(evidence)
    return dataclasses.replace(slid, fitted={}) if slid and not from_the_start else None


def _slid(evidence: Evidence) -> tuple[Suspicion | None, bool]:
    """What the worst rollouts' slides show, and whether those begin at the start."""
    survey, plan = evidence.survey, evidence.plan
    found = slides(survey.worst) if survey.suspects else []
    if not found:
        return None, False
    clearest = max(found, key=lambda one: one.nats)
    index, distance = int(clearest.trace.coordinates["index"][clearest.start]), abs(clearest.shift)
    way = f"{distance} place{'s' * (distance > 1)} {'late' if clearest.shift > 0 else 'early'}"
    confirmed = evidence.has_model and sum(one.nats for one in found) > LOCAL_ALARM
    suspicion = Suspicion(
        Standing.CONFIRMED if confirmed else Standing.EVIDENT,
        basis=f"It strikes {survey.counted(plan)}. On {plan.where([clearest.trace.place])} the logprobs are "
        f"{way} from token_ids[{index}], and aligning them cuts the error from {clearest.before:.2g} to "
        f"{clearest.after:.2g}.",
        places=survey.lines(),
        fitted={"shift": clearest.shift},
        onset={"index": index},
    )
    return suspicion, statistics.median(one.start for one in found) <= 1


def _zeroed(evidence: Evidence) -> Suspicion | None:
    survey = evidence.survey
    if not survey.zeros_at_ends:
        return None
    basis = f"{survey.zeros_at_ends}, first on {evidence.plan.where(survey.zero_places[:4])}."
    return Suspicion(Standing.EVIDENT, basis=basis, places=survey.zero_places)


SHIFTED = Cause(
    "shifted",
    _shifted,
    summary="The {side}'s logprobs are one token {when}.",
    remedy="Store with each token the logprob of that token itself.",
    trainer_remedy="Score token t with the logits at t - 1, and store the result at t.",
)
RETOKENIZED = Cause(
    "retokenized",
    _retokenized,
    summary="The {side}'s logprobs slide out of step in mid-rollout, as when the text is encoded again into "
    "other tokens.",
    remedy="Keep the sampler's own token ids from end to end. Never decode them and encode the text again.",
)
CAUSES = (
    Cause(
        "unexplained",
        _positive,
        summary=UNFIT + "Many are above 0, as no logprob is.",
        remedy="Record logprobs: not logits, probabilities, or the cross-entropy, which is their negative.",
    ),
    SHIFTED,
    RETOKENIZED,
    Cause(
        "zeroed",
        _zeroed,
        summary="The {side}'s logprobs are exactly 0 at the ends of completions or turns.",
        remedy="Check the {side}'s mask for a shift of one. A token that was not sampled needs a "
        "loss_mask of 0.",
    ),
)
