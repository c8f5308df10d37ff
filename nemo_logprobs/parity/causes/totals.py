"""Causes that show in the sums over all the rows, though no sample of them does."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...rollouts.record import NO_LOGPROB
from ..evidence.side import Evidence
from ..scoring.noise import ALARM, LOCAL_ALARM, MAX_BIAS, MIN_TOKENS, NEVER, Z_ALARM, chernoff
from ..scoring.stats import Totals
from .cause import Cause, Standing, Suspicion
from .patterns import UNFIT
from .settings import ISOLATED, LIKE_WEIGHTS, NO_GRAMMAR, OFFSET, RAW, UNFILTERED, Detect
from .staged import FLIPS, flips_advice

_RECOMPUTED = 1 / 200  # the share of tokens at which rounding alone may give a set other than the file's
_OUTSIDE = {
    True: 0.001,
    False: 0.005,
}  # in float32 and in 16 bits, the share of true draws that may seem impossible
_PROCESSED = ("unfiltered", "temperature", "filter", "min_p_order", "top_p_first", "penalty")


def _in_any_setting(test: Callable[[Evidence, Totals], object]) -> Detect:
    """Apply a test to each setting's totals, and then to all together."""

    def detect(evidence: Evidence) -> Suspicion | None:
        stats = evidence.stats
        labels = tuple(label for label, totals in enumerate(stats.settings) if test(evidence, totals))
        if not labels and test(evidence, stats.all):
            labels = tuple(range(len(stats.settings)))
        return Suspicion(Standing.IN_THE_TOTALS, labels=labels) if labels else None

    return detect


def _masked(evidence: Evidence, totals: Totals) -> bool:
    return evidence.series is not None and totals.errors[evidence.series].largest >= -NO_LOGPROB


def _gross(evidence: Evidence, totals: Totals) -> bool:
    return bool(totals.sums[f"{evidence.series}_suspect"])


def _perhaps_flips(evidence: Evidence) -> Suspicion | None:
    """Only the model shows whether it has routers."""
    if evidence.has_model or evidence.noise.is_float32 or not evidence.gross:
        return None
    return Suspicion(Standing.IN_THE_TOTALS, words={"advice": flips_advice(evidence)})


def _biased(evidence: Evidence, totals: Totals) -> bool:
    errors = totals.errors[f"{evidence.series}_mild"]
    if errors.count < MIN_TOKENS or evidence.noise.is_float32:
        return False
    return abs(errors.bias(str(evidence.series))) - Z_ALARM * errors.standard_error > MAX_BIAS


def _offset(evidence: Evidence, totals: Totals) -> bool:
    errors = totals.errors[f"{evidence.series}_mild"]
    return _biased(evidence, totals) and abs(errors.total) > errors.absolute / 2


def _recomputes(evidence: Evidence) -> Suspicion | None:
    """The side recomputes the stated filters, and the sampler's own sets are not of those."""
    stats = evidence.stats
    counts = [totals.sums[f"{evidence.side}_recomputes"] for totals in stats.settings]
    labels = tuple(label for label, count in enumerate(counts) if count > _RECOMPUTED * stats.sizes[label])
    return Suspicion(Standing.CONFIRMED, labels=labels) if labels and not evidence.gross else None


def _stated_to_be(gap: str) -> Detect:
    """A sampler that is stated to be raw is at fault, if the trainer scores a processed distribution."""

    def detect(evidence: Evidence) -> Suspicion | None:
        trainer = evidence.other
        if evidence.plan.declared_gap != gap or evidence.side != "sampler" or trainer is evidence:
            return None
        sound = evidence.fit.kind == "none" and not (evidence.beyond_rounding or evidence.gross)
        processed = trainer.fit.kind in _PROCESSED and (trainer.fit.confirmed or trainer.fit_explains_most)
        return Suspicion(Standing.CONFIRMED, labels=trainer.fit.labels) if sound and processed else None

    return detect


def _impossible_draws(evidence: Evidence, totals: Totals) -> bool:
    rate = _OUTSIDE[evidence.noise.is_float32]
    return evidence.side == "sampler" and bool(
        chernoff(totals.sums["impossible"], totals.sums["draws"], rate) > ALARM
    )


def _drawn(rival: str) -> Detect:
    """If the tokens are draws from the stated distribution, a rival's likelihood ratio is a martingale, and
    by Ville's inequality it reaches 10^6 with a probability of at most 10^-6.

    Rollouts that share a seed share their luck at each step, and break that bound. Different steps still
    don't, so the steps' sums must also pass a t-test."""

    def test(evidence: Evidence, totals: Totals) -> bool:
        if evidence.side != "sampler" or not totals.by_step:
            return False
        sums = totals.by_step[rival][totals.by_step["draws"] > 0]
        alike = (sums.mean().square() / sums.square().mean()).nan_to_num().item()
        consistent = -(len(sums) - 1) / 2 * math.log(max(1 - alike, NEVER)) > LOCAL_ALARM
        return consistent and sums.sum().item() > ALARM

    return _in_any_setting(test)


CAUSES = (
    Cause(
        "unexplained",
        _in_any_setting(_masked),
        summary=UNFIT + "A sampled token is one that the stated edits forbid.",
        remedy="Check that bad_words, allowed_token_ids and min_tokens reached the engine.",
    ),
    FLIPS._replace(detect=_perhaps_flips),
    ISOLATED._replace(detect=_in_any_setting(_gross)),
    OFFSET._replace(detect=_in_any_setting(_offset)),
    LIKE_WEIGHTS._replace(detect=_in_any_setting(_biased)),
    NO_GRAMMAR._replace(detect=lambda evidence: _recomputes(evidence) if evidence.plan.constrained else None),
    Cause(
        "filter",
        _recomputes,
        summary="The {side}'s logprobs have the stated filters, but the file's kept sets have others.",
        remedy="Check that the engine had the stated {active}, or score with its sets, as kept= does.",
    ),
    RAW._replace(detect=_stated_to_be("raw_logprobs")),
    UNFILTERED._replace(detect=_stated_to_be("unfiltered")),
    Cause(
        "unexplained",
        _in_any_setting(_impossible_draws),
        summary="Many tokens are ones that the stated filters would drop.",
        remedy="Check that the engine had these settings: {active}.",
    ),
    Cause(
        "unexplained",
        _drawn("colder"),
        summary="The tokens are likelier than draws from the stated distribution would be.",
        remedy="Check that {temperature} and the filters reached the engine, and that samples were "
        "not selected.",
    ),
    Cause(
        "unexplained",
        _drawn("hotter"),
        summary="The tokens are rarer than draws from the stated distribution would be.",
        remedy="Check that {temperature} reached the engine, and that this model wrote the tokens.",
    ),
)
