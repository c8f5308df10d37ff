"""The sampling settings that best fit one side's logprobs, on a sample of sketched rows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from ..inputs.plan import NEUTRAL
from ..scoring.noise import ALARM, FLOAT32, UNCERTAIN, Noise
from ..scoring.table import Table
from .hypotheses import CAUSE_OF, DECLARED, DRAWN, RECOMPUTED, Hypothesis, Likelihood, likelihood, unfitted
from .search import search
from .shapes import rounded_to_16_bits

POSITIVE_SHARE = 0.1
"""If this share of a side's numbers is above 0, they are not logprobs."""

_NEARLY_ALL = 0.9  # the share of the wrong rows that must have a look
_ISOLATED = 1 / 50  # so few wrong rows are stray ones
_ABSURD_LOGPROB, _ABSURD_ERROR = -5, -3  # medians, in nats, that no model has for its own samples
_MOVED = 10  # in units of float32's noise: a fitted setting affects the rows that it moves by more
_SQUARED = 0.02  # the share by which a fitted temperature may differ from the stated one's square


@dataclasses.dataclass(frozen=True, kw_only=True)
class SettingsFit:
    """What the search found for some of the sampling settings' rows."""

    kind: str | None  # how the settings differ, as in SIMPLEST_FIRST. None if no settings fit
    look: str | None = None  # in that case, what the errors look like
    labels: tuple[int, ...] = ()  # the settings that it affects
    tokens: int = 0  # how many of the sampled rows it moves
    fitted: Mapping[str, float] = dataclasses.field(default_factory=dict)
    declared: Mapping[str, float] = dataclasses.field(default_factory=dict)  # for the commonest of `labels`
    traits: frozenset[str] = frozenset()  # see `_described`
    nats: float | None = None  # the evidence against the declared settings
    confirmed: bool = False  # scoring under these settings reproduces the side's logprobs
    residuals: tuple[Tensor, Tensor] | None = None  # errors' sizes, under the stated and the fitted settings

    @property
    def differs(self) -> bool:
        """Whether other settings than the stated ones fit."""
        return self.kind not in (None, "none")


AS_STATED = SettingsFit(kind="none")


@dataclasses.dataclass(frozen=True)
class _Fit:
    """The hypothesis that is accepted for some rows."""

    rows: Likelihood
    hypothesis: Hypothesis
    gain: float  # the best rival's lead over the declared settings, in nats
    fits: bool


def fit_settings(
    table: Table, side: str, noises: Sequence[Noise], lenient: bool, defaults: Mapping[str, float]
) -> list[SettingsFit]:
    """The fits, those that move the most tokens first.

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
    fits = [_described(result, noises[0], defaults, rounding) for result in results]
    faults = sorted((fit for fit in fits if fit.kind != "none"), key=lambda fit: -fit.tokens)
    return faults or [max(fits, key=lambda fit: fit.nats or 0)]


def _fit_groups(table: Table, side: str, noise: Noise, defaults: Mapping[str, float] | None) -> list[_Fit]:
    """One hypothesis for all the rows, or one for each group: whichever has minimum description length."""
    whole, groups = _fit(likelihood(table, side, noise), defaults, ALARM), table.group[side].unique()
    if len(groups) == 1 or (noise.is_float32 and whole.fits):
        return [whole]
    groups_rows = [likelihood(table.take(table.group[side] == group), side, noise) for group in groups]
    rule = whole.hypothesis
    no_parameters = rule.cause != "none" and not rule.fitted
    if no_parameters and all(e.loss(rule) <= e.loss(DECLARED) + 1 and e.fits(rule) for e in groups_rows):
        return [whole]
    alarm = ALARM + math.log(len(groups))  # Bonferroni's correction
    parts = [_fit(rows, defaults, alarm) for rows in groups_rows]
    if not (whole.fits or any(part.fits for part in parts)):
        return [whole]
    named = any(part.hypothesis.cause != "none" for part in parts)
    # Each group estimates its own noise scale, so both lengths are summed over the groups.
    together = sum(rows.loss(rule) for rows in groups_rows) + _price(rule)
    apart = sum(part.rows.loss(part.hypothesis) + _price(part.hypothesis) for part in parts)
    hidden = rule.cause == "none" and not all(part.fits for part in parts)
    return parts if (named and apart < together) or hidden else [whole]


def _price(hypothesis: Hypothesis) -> float:
    """Its description length, with a prior of 10^-6 on there being any fault."""
    return hypothesis.cost + ALARM * (hypothesis.cause != "none")


def _fit(rows: Likelihood, defaults: Mapping[str, float] | None, alarm: float) -> _Fit:
    """Without `defaults`, only the declared settings are tried."""
    null = min(DECLARED, RECOMPUTED, key=rows.loss) if rows.table.kept_size.any() else DECLARED
    rival = null if defaults is None else search(rows, null, defaults)
    gain, stands = rows.weigh(null, rival, alarm)
    if stands:
        return _Fit(rows, null, gain, True)
    fits = rows.fits(rival)
    return _Fit(rows, rival if fits and gain > -ALARM else null, gain, fits and gain > -ALARM)


def _described(result: _Fit, expected: Noise, defaults: Mapping[str, float], rounding: bool) -> SettingsFit:
    """`rounding` says that the errors are no larger than a coarser dtype's."""
    rows, hypothesis = result.rows, result.hypothesis
    table, coarser = rows.table, rows.noise != expected
    labels = tuple(table.label.unique().tolist())
    if not result.fits:
        shaped = rounding and rounded_to_16_bits(table, rows.side)
        look = _look(rows) or ("dtype" if shaped else "weights")
        return SettingsFit(
            kind=None,
            look=look,
            labels=labels,
            tokens=len(table),
            traits=frozenset(["rounding"] if rounding else []),
        )
    if hypothesis.cause == "none":
        return SettingsFit(kind="none", nats=result.gain)

    distance = (rows.predict(hypothesis).logprobs[:, 1] - table.reported).abs()
    apart = distance > _MOVED * FLOAT32.unit(table)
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
    traits = {
        "twice": math.isclose(temperature, declared["temperature"] ** 2, rel_tol=_SQUARED),
        "untempered": temperature == 1,
        "default": any(defaults.get(name) == value != NEUTRAL[name] for name, value in fitted.items()),
        "labels": hypothesis.wrong_logits,
        "min_p_first": hypothesis.cause == "min_p_order" and bool(table.stated["min_p_last"][row]),
        "top_p_last": hypothesis.cause == "top_p_first" and bool(table.stated["top_p_first"][row]),
        "either_order": _other_order_fits(rows, hypothesis),
        "processed": hypothesis is DRAWN,
        "coarser": coarser,
    }
    cause = next((CAUSE_OF[name] for name in fitted), "penalty") if hypothesis is DRAWN else hypothesis.cause
    return SettingsFit(
        kind=cause,
        labels=tuple(affected.unique().tolist()),
        tokens=rows.moved(hypothesis),
        fitted=fitted,
        declared=declared,
        traits=frozenset(name for name, holds in traits.items() if holds),
        nats=result.gain,
        confirmed=rows.noise.is_float32,
        residuals=(rows.sizes(DECLARED), rows.sizes(hypothesis)),
    )


def _other_order_fits(rows: Likelihood, hypothesis: Hypothesis) -> bool:
    """Moving min-p last and moving top-p first differ only in top-k's place, which 16 bits may hide."""
    orders = {"min_p_order", "top_p_first"}
    if rows.noise.is_float32 or hypothesis.cause not in orders:
        return False
    rivals = (h for h in unfitted(rows.table, {}) if h.cause in orders - {hypothesis.cause})
    ruled_out = rows.loss(hypothesis) + ALARM
    return any(rows.loss(h) < ruled_out and rows.moved(h, hypothesis) for h in rivals)


def _plain(name: str, value: float) -> float:
    return int(value) if name == "top_k" else float(f"{value:.6g}")


def positive(logprobs: Tensor) -> bool:
    """Whether many are above 0, and so cannot be logprobs."""
    return bool((logprobs > -UNCERTAIN).sum() > POSITIVE_SHARE * len(logprobs))


def _look(rows: Likelihood) -> str | None:
    """What the errors look like, when no hypothesis fits."""
    table, recorded = rows.table, rows.table[rows.side]
    wrong = rows.misses(DECLARED) > rows.miss
    errors, unit = (table.reported - recorded)[wrong], rows.unit[wrong]
    of_argmax = dataclasses.replace(table, target_logits=table.logits[:, :1].expand(-1, 3))
    constant = ((errors - errors.median()).abs() < 2 * unit).float().mean() > _NEARLY_ALL
    looks = {
        "positive": positive(recorded),
        "isolated": wrong.sum() <= max(_ISOLATED * len(wrong), 1),
        "zeros": (recorded[wrong] == 0).float().mean() > _NEARLY_ALL,
        "likeliest": likelihood(of_argmax, rows.side, rows.noise).fits(Hypothesis("none")),
        "tokenizer": table.raw.median() < _ABSURD_LOGPROB and errors.median() < _ABSURD_ERROR,
        "offset": constant and wrong.float().mean() > _NEARLY_ALL,
    }
    return next((name for name, holds in looks.items() if holds), None)
