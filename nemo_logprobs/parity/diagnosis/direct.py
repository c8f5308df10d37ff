"""Diagnose without a model, by comparing the trainer's logprobs directly with the sampler's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

from torch import Tensor

from ..experiments.rounding import NOMINAL
from ..inputs.plan import CheckPlan
from ..scoring.noise import ALARM, FLOAT32_NOISE, MASS_MARGIN, Noise, chernoff
from ..scoring.table import SIDES, Table
from ..scoring.traces import Traces
from . import patterns
from .diagnose import Finding, positive
from .hypotheses import MAX_NOISE, OUTLIER
from .shapes import like_flips
from .survey import survey, worst_in


def compare(table: Table | None, noise: Noise) -> dict[str, list[Finding]]:
    """Each side's findings. Where either side could be at fault, the trainer is named."""
    findings = {"sampler": [Finding(cause="none")], "trainer": [Finding(cause="none")]}
    if table is None:
        return findings
    groups = table.group["sampler"]
    parts = [table, table.take(groups % 2 == 1)]  # all the rows, then the suspect rollouts, then each group
    parts += [table.take(groups == group) for group in groups.unique()]
    for part in parts:
        if len(part) and _differ(part, noise):
            side, finding = _explain(part, noise)
            if findings["trainer"][0].cause == "none" or finding.cause != "unexplained":
                findings = findings | {"trainer": [Finding(cause="none")], side: [finding]}
            if finding.cause != "unexplained":
                break
    return findings


def locate(plan: CheckPlan, traces: Traces, findings: dict[str, list[Finding]]) -> dict[str, list[Finding]]:
    """`compare`'s findings with their lines, or a fault in a part of the file that the pooled rows hide."""
    side, pooled = next(((s, x[0]) for s, x in findings.items() if x[0].cause != "none"), ("trainer", None))
    found, sound = survey(plan, traces, "trainer", NOMINAL), {name: [Finding(cause="none")] for name in SIDES}

    def named(side: str, finding: Finding) -> dict[str, list[Finding]]:
        remarks = tuple(dict.fromkeys(("no_model", *finding.remarks)))
        return sound | {side: [dataclasses.replace(finding, remarks=remarks, confirmed=False)]}

    if not (pooled and pooled.cause == "shifted"):
        if finding := patterns.retokenized(plan, found):
            return named("trainer", finding)
        if finding := patterns.zeroed(plan, found):
            return named("trainer", finding)
        if finding := patterns.zeroed(plan, survey(plan, traces, "sampler", NOMINAL)):
            return named("sampler", finding)
    if pooled is None or {"weights", "small"} & set(pooled.remarks):
        if found.onset:
            subjects = worst_in(found.onset, traces.of("trainer"), NOMINAL)
            return named("trainer", patterns.from_a_position(plan, found.onset, subjects, {}))
        if found.edge:
            subjects = worst_in(found.edge, traces.of("trainer"), NOMINAL)
            return named("trainer", patterns.at_an_edge(plan, found.edge, subjects))
    unnamed = pooled is None or (found.partial and "weights" in pooled.remarks)
    if unnamed and found.suspects and like_flips(found.worst):  # only the model shows whether it has routers
        return sound | {"trainer": [Finding(cause="none", remarks=("flips",))]}
    if not found.partial:
        return findings
    basis = f"It shows in {patterns.counted(plan, found)}."
    if pooled is None or ("weights" in pooled.remarks and found.scattered):
        pooled = Finding(cause="unexplained", remarks=("some",))
    return named(side, dataclasses.replace(pooled, basis=basis, places=patterns.places(found)))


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
    margin / d. So the flips' sizes sum to about a margin a token. The largest may be 100 times that.
    """
    total = largest = allowed = 0.0
    for table in tables:
        gaps, flipped = (table.trainer - table.sampler).abs(), flips(table, noise)
        if (~flipped & (gaps > FLOAT32_NOISE * noise.unit(table))).any():
            return False
        sizes = gaps.where(flipped & ~table.copied, 0)
        total, largest = total + sizes.sum().item(), max(largest, sizes.max().item())
        allowed += 2 * MASS_MARGIN * (~table.copied / table.reported_temperature.clamp(max=1)).sum().item()
    return total - largest <= allowed and largest <= 100 * allowed


def _gaps(table: Table, noise: Noise) -> Tensor:
    """The trainer's logprobs minus the sampler's, in units of noise."""
    return (noise.stabilise(table.trainer) - noise.stabilise(table.sampler)) / noise.unit(table)


def _differ(table: Table, noise: Noise) -> bool:
    gaps, trainer = _gaps(table, noise), table.trainer
    if noise.exact:
        return bool((gaps.abs() > FLOAT32_NOISE).any())
    outliers = (trainer - table.sampler).abs() > OUTLIER * noise.unit(table)
    uncertain = (trainer.minimum(table.sampler) < -1e-3) & ~gaps.isnan()
    likely, gaps = gaps[uncertain & (trainer + table.sampler > -1)], gaps[uncertain]
    # Sign tests: rounding is symmetric, a filter raises every logprob, and a temperature the likely ones.
    signs = [((gaps > 1).sum(), (gaps < -1).sum()), ((likely > 0.25).sum(), (likely < -0.25).sum())]
    tests = [chernoff(max(up, down), up + down, 0.6) for up, down in signs]
    tests.append(chernoff((gaps.abs() > MAX_NOISE).sum(), len(gaps), 0.5))
    tests.append(chernoff(outliers.sum(), len(outliers), 0.01))
    return bool(max(tests) > ALARM + math.log(len(tests)))  # Bonferroni's correction


def _explain(table: Table, noise: Noise) -> tuple[str, Finding]:
    def found(cause: str, *remarks: str, **fitted: float) -> Finding:
        labels, remarks = tuple(table.label.unique().tolist()), ("no_model", *remarks)
        return Finding(cause=cause, labels=labels, tokens=len(table), fitted=fitted, remarks=remarks)

    for side in SIDES:
        if positive(table[side]):
            return side, found("unexplained", "positive")

    coarse = Noise("bfloat16")
    for shift in (1, -1):
        moved = table.logprobs_near["trainer"][:, 1 + shift]
        before, after = ((x - table.sampler).abs().nanmean() for x in (table.trainer, moved))
        if (~moved.isnan()).sum() >= 3 and after < before / 4:
            return "trainer", found("shifted", shift=shift)

    for side, other in (SIDES, SIDES[::-1]):  # no setting makes the rare tokens certain
        rare = table[side][table[other] < -2]
        if (rare == 0).sum() > len(rare) / 4:
            return side, found("unexplained", "zeros")

    beyond_16_bits = _differ(table, coarse)
    if not table.reports_drawn.all() and beyond_16_bits:
        return "sampler", found("raw_logprobs" if (table.reported_temperature == 1).all() else "unfiltered")

    # A filter only raises logprobs, and where it keeps one token it gives exactly 0.
    stated = table.stated
    filtered = (stated["top_k"] > 0) | (stated["top_p"] < 1) | (stated["min_p"] > 0)
    if filtered.any() and (
        sign := _one_sided(table, noise) or (beyond_16_bits and _one_sided(table, coarse))
    ):
        side, other = ("trainer", "sampler") if sign < 0 else ("sampler", "trainer")
        hotter = _beyond_the_filters(table, side, other)
        if (table[side] == 0).sum() > (table[other] == 0).sum() / 4 > 0:
            both = hotter and side == "trainer"  # only then is the other side's filter the stated one
            return "trainer", found("temperature", "hotter") if both else found("filter")
        if (stated["temperature"] == 1).all() or (hotter and (stated["temperature"] <= 1).all()):
            return side, found("raw_logprobs")
        return side, found("unfiltered", *["perhaps_raw"] * (hotter is None))
    if not beyond_16_bits:
        errors = (table.trainer - table.sampler).abs() / coarse.unit(table)
        small = noise.exact and (errors > MAX_NOISE).sum() <= 0.01 * len(errors)
        return "trainer", found("unexplained", "small" if small else "weights")

    # A lower temperature raises the likely tokens and lowers the rare ones.
    gaps, mean = _gaps(table, coarse), (table.trainer + table.sampler) / 2
    likely, rare = gaps[(mean > -0.5) & (gaps != 0)], gaps[(mean < -2) & (gaps != 0)]
    certain = (table.trainer == 0).any()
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
    stated = table.stated
    wide = (stated["top_k"] == 0) | (stated["top_k"] >= 10)
    bounded = wide & (stated["top_p"] < 1) & (stated["min_p"] == 0) & (stated["temperature"] <= 1)
    excess = (table[other] - table[side] + stated["top_p"].log())[bounded & (table[other] > -0.5)]
    excess = excess[~excess.isnan()]
    return bool((excess > 0.1).float().mean() > 0.1) if len(excess) >= 20 else None


def _one_sided(table: Table, noise: Noise) -> int:
    """-1 if the trainer's logprobs are never clearly above the sampler's, 1 if never below, and else 0."""
    gaps, margin = _gaps(table, noise), FLOAT32_NOISE if noise.exact else MAX_NOISE
    rare = table.sampler.minimum(table.trainer) < -2  # a temperature moves these the other way
    sign = 1 if (gaps > margin).sum() > (gaps < -margin).sum() else -1
    against = sign * gaps < -margin
    return sign if against.sum() <= 0.02 * len(gaps) and against[rare].sum() <= 0.1 * rare.sum() else 0
