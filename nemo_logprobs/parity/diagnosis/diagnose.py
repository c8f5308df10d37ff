"""Name the cause, for one side, from a sample of sketched rows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from ..inputs.plan import NEUTRAL
from ..scoring.noise import ALARM, FLOAT32_NOISE, Noise
from ..scoring.table import Table
from .hypotheses import CAUSE_OF, DECLARED, DRAWN, RECOMPUTED, Evidence, Hypothesis, unfitted
from .search import search
from .shapes import rounded_to_16_bits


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
    confirmed: bool = False  # scoring under this cause reproduces the side's logprobs
    basis: str | None = None  # what was seen, in words
    places: tuple[tuple[int, int], ...] = ()  # the line and number of the first rollouts that it shows in
    onset: Mapping[str, int] | None = None  # where it begins, by a key of `Trace.coordinates`
    residuals: tuple[Tensor, Tensor] | None = None  # errors' sizes, under the stated and the fitted settings

    @property
    def rivalled(self) -> bool:
        """Whether another cause reproduces the logprobs too, so that the report only suggests this one."""
        return "either_order" in self.remarks


@dataclasses.dataclass(frozen=True)
class _Fit:
    """The hypothesis that is accepted for some rows."""

    evidence: Evidence
    hypothesis: Hypothesis
    gain: float  # the best rival's lead over the declared settings, in nats
    fits: bool


def diagnose(
    table: Table, side: str, noises: Sequence[Noise], lenient: bool, defaults: Mapping[str, float]
) -> list[Finding]:
    """The findings, those that move the most tokens first.

    Args:
        noises: The expected rounding, and perhaps a coarser one to try if that does not fit.
        lenient: The side's dtype is not known, so a cause that leaves the coarser noise may be named.
        defaults: The checkpoint's settings.
    """
    results = _fit_groups(table, side, noises[0], defaults)
    rounding = False
    if len(noises) > 1 and not all(result.fits for result in results):
        coarse = _fit_groups(table, side, noises[1], defaults if lenient else None)
        if all(result.fits for result in coarse):
            rounding = all(result.hypothesis.cause == "none" for result in coarse)
            results = results if rounding else coarse
    findings = [_finding(result, noises[0], defaults, rounding) for result in results]
    faults = sorted((one for one in findings if one.cause != "none"), key=lambda one: -one.tokens)
    return faults or [max(findings, key=lambda one: one.evidence or 0)]


def _fit_groups(table: Table, side: str, noise: Noise, defaults: Mapping[str, float] | None) -> list[_Fit]:
    """One hypothesis for all the rows, or one for each group: whichever has minimum description length."""
    whole, groups = _fit(Evidence(table, side, noise), defaults, ALARM), table.group[side].unique()
    if len(groups) == 1 or (noise.exact and whole.fits):
        return [whole]
    evidences = [Evidence(table.take(table.group[side] == group), side, noise) for group in groups]
    rule = whole.hypothesis
    no_parameters = rule.cause != "none" and not rule.fitted
    if no_parameters and all(e.loss(rule) <= e.loss(DECLARED) + 1 and e.fits(rule) for e in evidences):
        return [whole]
    alarm = ALARM + math.log(len(groups))  # Bonferroni's correction
    parts = [_fit(evidence, defaults, alarm) for evidence in evidences]
    if not (whole.fits or any(part.fits for part in parts)):
        return [whole]
    named = any(part.hypothesis.cause != "none" for part in parts)
    # Each group estimates its own noise scale, so both lengths are summed over the groups.
    together = sum(evidence.loss(rule) for evidence in evidences) + _price(rule)
    apart = sum(part.evidence.loss(part.hypothesis) + _price(part.hypothesis) for part in parts)
    hidden = rule.cause == "none" and not all(part.fits for part in parts)
    return parts if (named and apart < together) or hidden else [whole]


def _price(hypothesis: Hypothesis) -> float:
    """Its description length, with a prior of 10^-6 on there being any fault."""
    return hypothesis.cost + ALARM * (hypothesis.cause != "none")


def _fit(evidence: Evidence, defaults: Mapping[str, float] | None, alarm: float) -> _Fit:
    """Without `defaults`, only the declared settings are tried."""
    null = min(DECLARED, RECOMPUTED, key=evidence.loss) if evidence.table.kept_size.any() else DECLARED
    rival = null if defaults is None else search(evidence, null, defaults)
    gain = evidence.loss(null) - evidence.description_length(rival)
    if evidence.noise.exact:
        stands = not (evidence.misses(null) > FLOAT32_NOISE).any()
    else:
        gain /= max(evidence.spread(rival), 1) ** 2  # corrects for overdispersion
        stands = gain < alarm and evidence.fits(null)
    if stands:
        return _Fit(evidence, null, gain, True)
    fits = evidence.fits(rival)
    return _Fit(evidence, rival if fits and gain > -ALARM else null, gain, fits and gain > -ALARM)


def _finding(result: _Fit, expected: Noise, defaults: Mapping[str, float], rounding: bool) -> Finding:
    """`rounding` says that the errors are no larger than a coarser dtype's."""
    evidence, hypothesis = result.evidence, result.hypothesis
    table, coarser = evidence.table, evidence.noise != expected
    labels = tuple(table.label.unique().tolist())
    if not result.fits:
        shaped = rounding and rounded_to_16_bits(table, evidence.side)
        words = (_suspicion(evidence) or ("dtype" if shaped else "weights"), *["rounding"] * rounding)
        return Finding(cause="unexplained", labels=labels, tokens=len(table), remarks=words)
    if hypothesis.cause == "none":
        return Finding(cause="none", evidence=result.gain)

    distance = (evidence.predict(hypothesis).logprobs[:, 1] - table.reported).abs()
    apart = distance > 10 * Noise("float32").unit(table)
    affected = table.label[apart] if apart.any() and not hypothesis.shift else table.label
    row = (table.label == affected.mode().values).nonzero()[0, 0]
    declared = {name: _plain(name, table.stated[name][row].item()) for name in NEUTRAL}
    values = declared if hypothesis is DRAWN else dict(hypothesis.change)
    if values.get("twice"):
        values["temperature"] = declared["temperature"] ** 2
    before = NEUTRAL if hypothesis is DRAWN else declared
    changed = [n for n in NEUTRAL if n in values and (values[n] != before[n] or n in hypothesis.fitted)]
    fitted = {name: _plain(name, values[name]) for name in changed}
    if hypothesis.cause in ("raw_logprobs", "unfiltered", "shifted"):
        fitted = {"shift": hypothesis.shift} if hypothesis.shift else {}

    temperature = fitted.get("temperature", math.nan)
    remarks = {
        "twice": math.isclose(temperature, declared["temperature"] ** 2, rel_tol=0.02),
        "untempered": temperature == 1,
        "default": any(defaults.get(name) == value != NEUTRAL[name] for name, value in fitted.items()),
        "labels": hypothesis.wrong_logits,
        "min_p_first": hypothesis.cause == "min_p_order" and bool(table.stated["min_p_last"][row]),
        "top_p_last": hypothesis.cause == "top_p_first" and bool(table.stated["top_p_first"][row]),
        "either_order": _other_order_fits(evidence, hypothesis),
        "processed": hypothesis is DRAWN,
        "coarser": coarser,
    }
    cause = next((CAUSE_OF[name] for name in fitted), "penalty") if hypothesis is DRAWN else hypothesis.cause
    return Finding(
        cause=cause,
        labels=tuple(affected.unique().tolist()),
        tokens=evidence.moved(hypothesis),
        fitted=fitted,
        declared=declared,
        remarks=tuple(name for name, holds in remarks.items() if holds),
        evidence=result.gain,
        confirmed=evidence.noise.exact,
        residuals=(evidence.sizes(DECLARED), evidence.sizes(hypothesis)),
    )


def _other_order_fits(evidence: Evidence, hypothesis: Hypothesis) -> bool:
    """Moving min-p last and moving top-p first differ only in top-k's place, which 16 bits may hide."""
    orders = {"min_p_order", "top_p_first"}
    if evidence.noise.exact or hypothesis.cause not in orders:
        return False
    rivals = (h for h in unfitted(evidence.table, {}) if h.cause in orders - {hypothesis.cause})
    ruled_out = evidence.loss(hypothesis) + ALARM
    return any(evidence.loss(h) < ruled_out and evidence.moved(h, hypothesis) for h in rivals)


def _plain(name: str, value: float) -> float:
    return int(value) if name == "top_k" else float(f"{value:.6g}")


def positive(logprobs: Tensor) -> bool:
    """Whether many are above 0, and so cannot be logprobs."""
    return bool((logprobs > 1e-3).sum() > len(logprobs) / 10)


def _suspicion(evidence: Evidence) -> str | None:
    """What the errors look like, when no hypothesis fits."""
    table, recorded = evidence.table, evidence.table[evidence.side]
    wrong = evidence.misses(DECLARED) > (FLOAT32_NOISE if evidence.noise.exact else 2)
    errors, unit = (table.reported - recorded)[wrong], evidence.unit[wrong]
    of_argmax = dataclasses.replace(table, target_logits=table.logits[:, :1].expand(-1, 3))
    constant = ((errors - errors.median()).abs() < 2 * unit).float().mean() > 0.9
    looks = {
        "positive": positive(recorded),
        "isolated": wrong.sum() <= max(len(wrong) // 50, 1),
        "zeros": (recorded[wrong] == 0).float().mean() > 0.9,
        "likeliest": Evidence(of_argmax, evidence.side, evidence.noise).fits(Hypothesis("none")),
        "tokenizer": table.raw.median() < -5 and errors.median() < -3,
        "offset": constant and wrong.float().mean() > 0.9,
    }
    return next((name for name, holds in looks.items() if holds), None)
