"""What the trainer's logprobs and the sampler's say of each other, with no model to judge between them."""

from __future__ import annotations

import math

from torch import Tensor

from ..scoring.noise import ALARM, FLOAT32_NOISE, Noise, chernoff
from ..scoring.table import SIDES, Table, take
from .diagnose import Finding, positive
from .hypotheses import MAX_NOISE, OUTLIER


def compare(table: Table | None, noise: Noise) -> dict[str, list[Finding]]:
    """Each side's findings. Where either side could be at fault, the trainer is named."""
    findings = {"sampler": [Finding(cause="none")], "trainer": [Finding(cause="none")]}
    if table is None:
        return findings
    parts = [table, take(table, table["group"] % 2 == 1)]  # all, and the rollouts that are plainly wrong
    parts += [take(table, table["group"] == group) for group in table["group"].unique()]
    for part in parts:
        if len(part["line"]) and _differ(part, noise):
            side, finding = _explain(part, noise)
            if findings["trainer"][0].cause == "none" or finding.cause != "unexplained":
                findings = findings | {"trainer": [Finding(cause="none")], side: [finding]}
            if finding.cause != "unexplained":
                break
    return findings


def _gaps(table: Table, noise: Noise) -> Tensor:
    """The trainer's logprobs less the sampler's, in units of noise."""
    return (noise.stabilise(table["trainer"]) - noise.stabilise(table["sampler"])) / noise.unit(table)


def _differ(table: Table, noise: Noise) -> bool:
    gaps, trainer = _gaps(table, noise), table["trainer"]
    if noise.exact:
        return bool((gaps.abs() > FLOAT32_NOISE).any())
    wild = (trainer - table["sampler"]).abs() > OUTLIER * noise.unit(table)
    uncertain = (trainer.minimum(table["sampler"]) < -1e-3) & ~gaps.isnan()
    likely, gaps = gaps[uncertain & (trainer + table["sampler"] > -1)], gaps[uncertain]
    # Rounding has no direction. A filter raises every logprob, and a temperature raises the likely ones only.
    signs = [((gaps > 1).sum(), (gaps < -1).sum()), ((likely > 0.25).sum(), (likely < -0.25).sum())]
    tests = [chernoff(max(up, down), up + down, 0.6) for up, down in signs]
    tests += [
        chernoff((gaps.abs() > MAX_NOISE).sum(), len(gaps), 0.5),
        chernoff(wild.sum(), len(wild), 0.01),
    ]
    return bool(max(tests) > ALARM + math.log(len(tests)))


def _explain(table: Table, noise: Noise) -> tuple[str, Finding]:
    def found(cause: str, *remarks: str, **fitted: float) -> Finding:
        labels, count = tuple(table["label"].unique().tolist()), len(table["label"])
        return Finding(
            cause=cause, labels=labels, tokens=count, fitted=fitted, remarks=("no_model", *remarks)
        )

    for side in SIDES:
        if positive(table[side]):
            return side, found("unexplained", "positive")

    coarse = Noise("bfloat16")
    for shift in (1, -1):
        moved = table["trainer_near"][:, 1 + shift]
        before, after = ((x - table["sampler"]).abs().nanmean() for x in (table["trainer"], moved))
        if (~moved.isnan()).sum() >= 3 and after < before / 4:
            return "trainer", found("shifted", shift=shift)

    for side, other in (SIDES, SIDES[::-1]):  # no setting makes the rare tokens certain
        rare = table[side][table[other] < -2]
        if (rare == 0).sum() > len(rare) / 4:
            return side, found("unexplained", "zeros")

    loose = _differ(table, coarse)
    if not table["reports_drawn"].all() and loose:
        return "sampler", found("raw_logprobs" if (table["scale"] == 1).all() else "unfiltered")

    # A filter only raises logprobs, and where it keeps one token it gives exactly 0.
    filtered = (table["top_k"] > 0) | (table["top_p"] < 1) | (table["min_p"] > 0)
    if filtered.any() and (sign := _one_sided(table, noise) or (loose and _one_sided(table, coarse))):
        side, other = ("trainer", "sampler") if sign < 0 else ("sampler", "trainer")
        hotter = _beyond_the_filters(table, side, other)
        if (table[side] == 0).sum() > (table[other] == 0).sum() / 4 > 0:
            both = hotter and side == "trainer"  # only then is the other side's filter the stated one
            return "trainer", found("temperature", "hotter") if both else found("filter")
        if (table["temperature"] == 1).all() or (hotter and (table["temperature"] <= 1).all()):
            return side, found("raw_logprobs")
        return side, found("unfiltered", *["perhaps_raw"] * (hotter is None))
    if not loose:
        errors = (table["trainer"] - table["sampler"]).abs() / coarse.unit(table)
        small = noise.exact and (errors > MAX_NOISE).sum() <= 0.01 * len(errors)
        return "trainer", found("unexplained", "dtype" if small else "weights")

    # A lower temperature raises the likely tokens and lowers the rare ones.
    gaps, mean = _gaps(table, coarse), (table["trainer"] + table["sampler"]) / 2
    likely, rare = gaps[(mean > -0.5) & (gaps != 0)], gaps[(mean < -2) & (gaps != 0)]
    certain = (table["trainer"] == 0).any()
    if (likely < 0).float().mean() > 0.8 and not certain and _beyond_the_filters(table, "trainer", "sampler"):
        return "trainer", found("raw_logprobs")
    for remark, sign in (("colder", 1), ("hotter", -1)):
        if (sign * likely > 0).float().mean() > 0.8 and (sign * rare < 0).float().mean() > 0.6:
            return "trainer", found("temperature", remark)
    return "trainer", found("unexplained", "weights")


def _beyond_the_filters(table: Table, side: str, other: str) -> bool | None:
    """Whether `side` lies further below `other` than the filters could put it. None if that has no bound.

    Top-p raises a logprob by -log(top_p) at most, and where one token is likely a wide top-k adds little.
    """
    wide = (table["top_k"] == 0) | (table["top_k"] >= 10)
    bounded = wide & (table["top_p"] < 1) & (table["min_p"] == 0) & (table["temperature"] <= 1)
    excess = (table[other] - table[side] + table["top_p"].log())[bounded & (table[other] > -0.5)]
    excess = excess[~excess.isnan()]
    return bool((excess > 0.1).float().mean() > 0.1) if len(excess) >= 20 else None


def _one_sided(table: Table, noise: Noise) -> int:
    """-1 if the trainer's logprobs are never clearly above the sampler's, 1 if never below, and else 0."""
    gaps, margin = _gaps(table, noise), FLOAT32_NOISE if noise.exact else MAX_NOISE
    rare = table["sampler"].minimum(table["trainer"]) < -2  # a temperature moves these the other way
    sign = 1 if (gaps > margin).sum() > (gaps < -margin).sum() else -1
    against = sign * gaps < -margin
    return sign if against.sum() <= 0.02 * len(gaps) and against[rare].sum() <= 0.1 * rare.sum() else 0
