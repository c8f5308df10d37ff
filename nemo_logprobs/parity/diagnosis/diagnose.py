"""Name the cause, for one side, from a sample of sketched rows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from ..scoring.noise import ALARM, FLOAT32_NOISE, Noise
from ..scoring.sketch import NEUTRAL
from ..scoring.table import Table, take
from .hypotheses import DECLARED, DRAWN, FAMILY, RECOMPUTED, Evidence, Hypothesis
from .search import search


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause, and the rows that it was found on."""

    cause: str
    labels: tuple[int, ...] = ()  # the settings that it affects
    tokens: int = 0  # how many of the sampled rows it moves
    fitted: Mapping[str, float] = dataclasses.field(default_factory=dict)
    declared: Mapping[str, float] = dataclasses.field(default_factory=dict)  # for the commonest of `labels`
    remarks: tuple[str, ...] = ()  # keys of advice.REMARKS
    evidence: float | None = None  # against the declared settings, in nats


@dataclasses.dataclass(frozen=True)
class _Fit:
    """Some evidence, and the hypothesis that is taken to be true of it."""

    evidence: Evidence
    hypothesis: Hypothesis
    gain: float  # the best rival's lead over the declared settings, in nats
    fits: bool


def diagnose(
    table: Table, side: str, noises: Sequence[Noise], lenient: bool, defaults: Mapping[str, float]
) -> list[Finding]:
    """The findings, weightiest first.

    Args:
        table: Its `group` tells apart the settings, and the rollouts that are plainly wrong from the rest.
        noises: The expected one, and perhaps a coarser one.
        lenient: The side's dtype is not known, so a cause that leaves the coarser noise may be named.
        defaults: The checkpoint's settings.
    """
    accounts = _fit_groups(table, side, noises[0], defaults)
    rounding = False
    if len(noises) > 1 and not all(account.fits for account in accounts):
        coarse = _fit_groups(table, side, noises[1], defaults if lenient else None)
        if all(account.fits for account in coarse):
            rounding = all(account.hypothesis.cause == "none" for account in coarse)
            accounts = accounts if rounding else coarse
    findings = [_finding(account, noises[0], defaults, rounding) for account in accounts]
    faults = sorted((one for one in findings if one.cause != "none"), key=lambda one: -one.tokens)
    return faults or [max(findings, key=lambda one: one.evidence or 0)]


def _fit_groups(table: Table, side: str, noise: Noise, defaults: Mapping[str, float] | None) -> list[_Fit]:
    """One hypothesis for all the rows, or one for each group if that is the shorter story."""
    whole, groups = _fit(Evidence(table, side, noise), defaults, ALARM), table["group"].unique()
    if len(groups) == 1 or (noise.exact and whole.fits):
        return [whole]
    evidences = [Evidence(take(table, table["group"] == group), side, noise) for group in groups]
    rule = whole.hypothesis
    if (
        rule.cause != "none"
        and not rule.fitted
        and all(e.loss(rule) <= e.loss(DECLARED) + 1 and e.fits(rule) for e in evidences)
    ):
        return [whole]
    alarm = ALARM + math.log(len(groups))  # for looking in several places
    parts = [_fit(evidence, defaults, alarm) for evidence in evidences]
    if not (whole.fits or any(part.fits for part in parts)):
        return [whole]
    named = any(part.hypothesis.cause != "none" for part in parts)
    # Each group measures its own noise, so both stories are told in the groups' terms.
    together = sum(evidence.loss(rule) for evidence in evidences) + _price(rule)
    apart = sum(part.evidence.loss(part.hypothesis) + _price(part.hypothesis) for part in parts)
    hidden = rule.cause == "none" and not all(part.fits for part in parts)
    return parts if (named and apart < together) or hidden else [whole]


def _price(hypothesis: Hypothesis) -> float:
    return hypothesis.cost + ALARM * (hypothesis.cause != "none")


def _fit(evidence: Evidence, defaults: Mapping[str, float] | None, alarm: float) -> _Fit:
    """Without `defaults`, only the declared settings are tried."""
    null = min(DECLARED, RECOMPUTED, key=evidence.loss) if evidence.table["kept_size"].any() else DECLARED
    rival = null if defaults is None else search(evidence, null, defaults)
    gain = evidence.loss(null) - evidence.score(rival)
    if evidence.noise.exact:
        stands = not (evidence.misses(null) > FLOAT32_NOISE).any()
    else:
        gain /= max(evidence.spread(rival), 1) ** 2  # louder noise makes weaker evidence
        stands = gain < alarm and evidence.fits(null)
    if stands:
        return _Fit(evidence, null, gain, True)
    fits = evidence.fits(rival)
    return _Fit(evidence, rival if fits and gain > -ALARM else null, gain, fits and gain > -ALARM)


def _finding(account: _Fit, expected: Noise, defaults: Mapping[str, float], rounding: bool) -> Finding:
    """`rounding` says that the errors are no larger than a coarser dtype's."""
    evidence, hypothesis = account.evidence, account.hypothesis
    table, coarser = evidence.table, evidence.noise != expected
    labels = tuple(table["label"].unique().tolist())
    if not account.fits:
        words = (_suspicion(evidence) or ("dtype" if rounding else "weights"), *["rounding"] * rounding)
        return Finding(cause="unexplained", labels=labels, tokens=len(table["label"]), remarks=words)
    if hypothesis.cause == "none":
        return Finding(cause="none", evidence=account.gain)

    distance = (evidence.predict(hypothesis).logprobs[:, 1] - table["reported"]).abs()
    apart = distance > 10 * Noise("float32").unit(table)
    affected = table["label"][apart] if apart.any() and not hypothesis.shift else table["label"]
    row = (table["label"] == affected.mode().values).nonzero()[0, 0]
    declared = {name: _plain(name, table[name][row].item()) for name in NEUTRAL}
    values = declared if hypothesis is DRAWN else dict(hypothesis.change)
    if values.get("twice"):
        values["temperature"] = declared["temperature"] ** 2
    before = NEUTRAL if hypothesis is DRAWN else declared
    fitted = {
        n: _plain(n, values[n])
        for n in NEUTRAL
        if n in values and (values[n] != before[n] or n in hypothesis.fitted)
    }
    if hypothesis.cause in ("raw_logprobs", "unfiltered", "shifted"):
        fitted = {"shift": hypothesis.shift} if hypothesis.shift else {}

    temperature = fitted.get("temperature", math.nan)
    remarks = {
        "twice": math.isclose(temperature, declared["temperature"] ** 2, rel_tol=0.02),
        "untempered": temperature == 1,
        "default": any(defaults.get(name) == value != NEUTRAL[name] for name, value in fitted.items()),
        "labels": hypothesis.labels,
        "min_p_first": hypothesis.cause == "min_p_order" and bool(table["min_p_last"][row]),
        "processed": hypothesis is DRAWN,
        "coarser": coarser,
    }
    return Finding(
        cause=next((FAMILY[name] for name in fitted), "penalty") if hypothesis is DRAWN else hypothesis.cause,
        labels=tuple(affected.unique().tolist()),
        tokens=evidence.moved(hypothesis),
        fitted=fitted,
        declared=declared,
        remarks=tuple(name for name, holds in remarks.items() if holds),
        evidence=account.gain,
    )


def _plain(name: str, value: float) -> float:
    return int(value) if name == "top_k" else float(f"{value:.6g}")


def positive(logprobs: Tensor) -> bool:
    """Whether many are above 0, so that they are no logprobs."""
    return bool((logprobs > 1e-3).sum() > len(logprobs) / 10)


def _suspicion(evidence: Evidence) -> str | None:
    """What the errors look like, when no hypothesis fits."""
    table = evidence.table
    recorded, wrong = (
        table[evidence.side],
        evidence.misses(DECLARED) > (FLOAT32_NOISE if evidence.noise.exact else 2),
    )
    errors, unit = (table["reported"] - recorded)[wrong], evidence.unit[wrong]
    likeliest = Evidence(
        table | {"target_logits": table["logits"][:, :1].expand(-1, 3)}, evidence.side, evidence.noise
    )
    looks = {
        "positive": positive(recorded),
        "isolated": wrong.sum() <= max(len(wrong) // 50, 1),
        "zeros": (recorded[wrong] == 0).float().mean() > 0.9,
        "likeliest": likeliest.fits(Hypothesis("none")),
        "tokenizer": table["raw"].median() < -5 and errors.median() < -3,
        "offset": ((errors - errors.median()).abs() < 2 * unit).float().mean() > 0.9
        and wrong.float().mean() > 0.9,
    }
    return next((name for name, holds in looks.items() if holds), None)
