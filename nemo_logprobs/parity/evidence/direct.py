"""The settings that fit without a model, found by comparing the trainer's logprobs with the sampler's."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch import Tensor

from ..scoring.noise import (
    ALARM,
    BFLOAT16,
    FLOAT32_NOISE,
    MASS_MARGIN,
    OUTLIER_RATE,
    UNCERTAIN,
    Noise,
    chernoff,
)
from ..scoring.table import SIDES, Table
from .fit import AS_STATED, SettingsFit, positive
from .hypotheses import MAX_NOISE, OUTLIER

_LIKELY, _RARE = -0.5, -2  # logprobs: a temperature moves those above the first and below the second apart
_FAIR_SIGN = 0.6  # the largest share of rounding errors that have one sign, selection bias included
_LIKELY_GAP = 0.25  # a size that counts in the likely tokens' sign test: a temperature moves them little
_LIKELY_AGREE, _RARE_AGREE = 0.8, 0.6  # the shares of each that a temperature moves its own way
_SHIFT_LEAVES = 1 / 4  # the most of the error that undoing a true shift leaves
_MANY_ZEROS = 1 / 4  # a share of exact zeros that is no accident
_AGAINST, _RARE_AGAINST = (
    0.02,
    0.1,
)  # the shares of all and of rare tokens that may go against a filter's sign
_WIDE_TOP_K = 10  # from here on, top-k hardly raises a likely token's logprob
_BEYOND, _BEYOND_SHARE, _BEYOND_TOKENS = 0.1, 0.1, 20  # nats past top-p's reach, in this share of so many
_LARGEST_FLIP = 100  # times the flips' expected sum: one flip is that large in 1 file of 100


def compare(table: Table | None, noise: Noise, has_grammar: bool) -> dict[str, SettingsFit]:
    """Each side's fit. One side at most differs, and where either could, it is the trainer."""
    sound = dict.fromkeys(SIDES, AS_STATED)
    if table is None:
        return sound
    groups = table.group["sampler"]
    parts = [table, table.take(groups % 2 == 1)]  # all the rows, then the suspect rollouts, then each group
    parts += [table.take(groups == group) for group in groups.unique()]
    found = sound
    for part in parts:
        if len(part) and _differ(part, noise):
            side, fit = _explain(part, noise, has_grammar)
            if fit.differs:
                return sound | {side: fit}
            if found is sound:
                found = sound | {side: fit}
    return found


def flips(table: Table, noise: Noise) -> Tensor:
    """The rows in which the two sides may have kept sets that differ by the one token at a filter's edge.

    That token is no likelier than the sampled one. At top-p's edge the other tokens have a mass of top_p,
    and at min-p's it has min_p times the likeliest's.
    """
    top_p, min_p = table.stated["top_p"], table.stated["min_p"]
    gap, unit = (table.trainer - table.sampler).abs(), noise.unit(table)
    most = (1 / top_p - 1).maximum(min_p).minimum(table.trainer.maximum(table.sampler).exp())
    return (gap > unit) & (gap <= most.log1p() + unit) & (most > 0) & table.reports_drawn


def only_flips(tables: Iterable[Table], noise: Noise) -> bool:
    """Whether every float32 error could be a flip, and rounding could give that many.

    A flip that moves a logprob by d needs the edge within a margin of it, which has a chance of about
    margin / d. So the flips' sizes sum to about a margin a token. The largest may be far more.
    """
    total = largest = allowed = 0.0
    for table in tables:
        gaps, flipped = (table.trainer - table.sampler).abs(), flips(table, noise)
        if (~flipped & (gaps > FLOAT32_NOISE * noise.unit(table))).any():
            return False
        sizes = gaps.where(flipped & ~table.copied, 0)
        total, largest = total + sizes.sum().item(), max(largest, sizes.max().item())
        allowed += 2 * MASS_MARGIN * (~table.copied / table.reported_temperature.clamp(max=1)).sum().item()
    return total - largest <= allowed and largest <= _LARGEST_FLIP * allowed


def _gaps(table: Table, noise: Noise) -> Tensor:
    """The trainer's logprobs minus the sampler's, in units of noise."""
    return (noise.stabilise(table.trainer) - noise.stabilise(table.sampler)) / noise.unit(table)


def _differ(table: Table, noise: Noise) -> bool:
    gaps, trainer = _gaps(table, noise), table.trainer
    if noise.is_float32:
        return bool((gaps.abs() > FLOAT32_NOISE).any())
    outliers = (trainer - table.sampler).abs() > OUTLIER * noise.unit(table)
    uncertain = (trainer.minimum(table.sampler) < UNCERTAIN) & ~gaps.isnan()
    likely, gaps = gaps[uncertain & (trainer + table.sampler > 2 * _LIKELY)], gaps[uncertain]
    # Sign tests: rounding is symmetric, a filter raises every logprob, and a temperature the likely ones.
    signs = [
        ((gaps > 1).sum(), (gaps < -1).sum()),
        ((likely > _LIKELY_GAP).sum(), (likely < -_LIKELY_GAP).sum()),
    ]
    tests = [chernoff(max(up, down), up + down, _FAIR_SIGN) for up, down in signs]
    tests.append(chernoff((gaps.abs() > MAX_NOISE).sum(), len(gaps), 0.5))
    tests.append(chernoff(outliers.sum(), len(outliers), OUTLIER_RATE))
    return bool(max(tests) > ALARM + math.log(len(tests)))  # Bonferroni's correction


def _explain(table: Table, noise: Noise, has_grammar: bool) -> tuple[str, SettingsFit]:
    labels = tuple(table.label.unique().tolist())

    def found(kind: str, *traits: str, **fitted: float) -> SettingsFit:
        return SettingsFit(
            kind=kind, labels=labels, tokens=len(table), fitted=fitted, traits=frozenset(traits)
        )

    def unfit(look: str) -> SettingsFit:
        return SettingsFit(kind=None, look=look, labels=labels, tokens=len(table))

    for side in SIDES:
        if positive(table[side]):
            return side, unfit("positive")

    for shift in (1, -1):
        moved = table.logprobs_near["trainer"][:, 1 + shift]
        before, after = ((x - table.sampler).abs().nanmean() for x in (table.trainer, moved))
        if (~moved.isnan()).sum() >= 3 and after < _SHIFT_LEAVES * before:
            return "trainer", found("shifted", shift=shift)

    # A grammar only raises logprobs, and gives exactly 0 to a token that it forces, however rare.
    if has_grammar and _differ(table, BFLOAT16) and _one_sided(table, BFLOAT16) < 0:
        return "trainer", found("filter", "no_grammar")

    for side, other in (SIDES, SIDES[::-1]):  # no setting makes the rare tokens certain
        rare = table[side][table[other] < _RARE]
        if (rare == 0).sum() > _MANY_ZEROS * len(rare):
            return side, unfit("zeros")

    beyond_16_bits = _differ(table, BFLOAT16)
    if not table.reports_drawn.all() and beyond_16_bits:
        return "sampler", found("raw_logprobs" if (table.reported_temperature == 1).all() else "unfiltered")

    # A filter only raises logprobs, and where it keeps one token it gives exactly 0.
    stated = table.stated
    filtered = (stated["top_k"] > 0) | (stated["top_p"] < 1) | (stated["min_p"] > 0)
    if filtered.any() and (
        sign := _one_sided(table, noise) or (beyond_16_bits and _one_sided(table, BFLOAT16))
    ):
        side, other = ("trainer", "sampler") if sign < 0 else ("sampler", "trainer")
        hotter = _beyond_the_filters(table, side, other)
        if (table[side] == 0).sum() > _MANY_ZEROS * (table[other] == 0).sum() > 0:
            both = hotter and side == "trainer"  # only then is the other side's filter the stated one
            return "trainer", found("temperature", "hotter") if both else found("filter")
        if (stated["temperature"] == 1).all() or (hotter and (stated["temperature"] <= 1).all()):
            return side, found("raw_logprobs")
        return side, found("unfiltered", *["perhaps_raw"] * (hotter is None))
    if not beyond_16_bits:
        errors = (table.trainer - table.sampler).abs() / BFLOAT16.unit(table)
        small = noise.is_float32 and (errors > MAX_NOISE).sum() <= OUTLIER_RATE * len(errors)
        return "trainer", unfit("small" if small else "weights")

    # A lower temperature raises the likely tokens and lowers the rare ones.
    gaps, mean = _gaps(table, BFLOAT16), (table.trainer + table.sampler) / 2
    likely, rare = gaps[(mean > _LIKELY) & (gaps != 0)], gaps[(mean < _RARE) & (gaps != 0)]
    certain = (table.trainer == 0).any()
    if (
        (likely < 0).float().mean() > _LIKELY_AGREE
        and not certain
        and _beyond_the_filters(table, "trainer", "sampler")
    ):
        return "trainer", found("raw_logprobs")
    for trait, sign in (("colder", 1), ("hotter", -1)):
        if (sign * likely > 0).float().mean() > _LIKELY_AGREE and (
            sign * rare < 0
        ).float().mean() > _RARE_AGREE:
            return "trainer", found("temperature", trait)
    return "trainer", unfit("weights")


def _beyond_the_filters(table: Table, side: str, other: str) -> bool | None:
    """Whether `side` lies further below `other` than the filters could put it. None if that has no bound.

    Top-p raises a logprob by -log(top_p) at most, and where one token is likely a wide top-k adds little.
    """
    stated = table.stated
    wide = (stated["top_k"] == 0) | (stated["top_k"] >= _WIDE_TOP_K)
    bounded = wide & (stated["top_p"] < 1) & (stated["min_p"] == 0) & (stated["temperature"] <= 1)
    excess = (table[other] - table[side] + stated["top_p"].log())[bounded & (table[other] > _LIKELY)]
    excess = excess[~excess.isnan()]
    return bool((excess > _BEYOND).float().mean() > _BEYOND_SHARE) if len(excess) >= _BEYOND_TOKENS else None


def _one_sided(table: Table, noise: Noise) -> int:
    """-1 if the trainer's logprobs are never clearly above the sampler's, 1 if never below, and else 0."""
    gaps, margin = _gaps(table, noise), FLOAT32_NOISE if noise.is_float32 else MAX_NOISE
    rare = table.sampler.minimum(table.trainer) < _RARE  # a temperature moves these the other way
    sign = 1 if (gaps > margin).sum() > (gaps < -margin).sum() else -1
    against = sign * gaps < -margin
    few_against = against.sum() <= _AGAINST * len(gaps) and against[rare].sum() <= _RARE_AGAINST * rare.sum()
    return sign if few_against else 0
