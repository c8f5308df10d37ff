"""Build the report's data: the versioned JSON, and the numbers behind the page's charts."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

from ..diagnosis.diagnose import Finding
from ..diagnosis.examine import Outcome
from ..diagnosis.verdict import Z_INTERVAL, judge
from ..inputs.plan import CheckPlan
from ..scoring.stats import POSITION_EDGES, RATIO_RANGE, Errors, RunningStats, Totals
from . import ParityReport
from .advice import advise
from .steps import add_steps, error_map

FORMAT_VERSION = 1

Decode = Callable[[list[int]], str]


def summarise(
    plan: CheckPlan, outcome: Outcome, ranks: int, device: str, decode: Decode | None
) -> ParityReport:
    stats, judgement = outcome.stats, judge(plan, outcome)
    diagnosis = {side: _diagnosis(plan, side, found) for side, found in judgement.findings.items()}
    worst = {
        side: [_decoded(plan, item[-1], decode) for item in items] for side, items in stats.worst.items()
    }
    faults = [entry["summary"] for entry in diagnosis.values() if entry["cause"] != "none"]
    notes = list(plan.notes)
    if plan.model is None and plan.dtype is None:
        notes.append(f"No dtype is stated, so rounding in {stats.noise.dtype} is allowed for.")
    data = {
        "format_version": FORMAT_VERSION,
        "verdict": judgement.verdict,
        "reason": judgement.reason or faults[0],
        "diagnosis": {"trainer": None} | diagnosis,
        "warnings": judgement.warnings + _kept_warning(stats.all),
        "model": plan.model,
        "dtype": plan.dtype,
        "engines": plan.engines,
        "tp": ranks,
        "device": device,
        **_statistics(stats.all),
        "masked": plan.masked,
        "missing": plan.missing,
        "worst": worst["sampler"][0],
        "worst_tokens": worst["sampler"],
        "trainer": _trainer(plan, stats, worst["trainer"]) if plan.has_trainer else None,
        "kept_sets": _kept_sets(stats.all),
        "settings": [
            {"setting": label, **_statistics(totals)}
            for label, totals in zip(plan.labels, stats.settings, strict=True)
            if totals.errors["sampler"].count
        ],
        "not_compared": [{"reason": reason, **counts} for reason, counts in plan.not_compared.items()],
        "notes": notes,
    }
    add_steps(data, plan, stats.places, stats.noise.exact)
    strict = json.loads(json.dumps(data), parse_constant=lambda _: None)  # a metric may have overflowed
    return ParityReport(strict, _pictures(plan, stats))


def _diagnosis(plan: CheckPlan, side: str, findings: list[Finding]) -> dict[str, Any]:
    def entry(finding: Finding) -> dict[str, Any]:
        summary, remedy = advise(plan, side, finding)
        return {
            "cause": finding.cause,
            "fitted": dict(finding.fitted),
            "declared": {name: finding.declared[name] for name in finding.fitted if name in finding.declared},
            "summary": summary,
            "remedy": remedy,
            "settings": [label for number, label in enumerate(plan.labels) if number in finding.labels],
            "evidence": finding.evidence,
            "confirmed": finding.confirmed and not finding.rivalled,
            "basis": finding.basis,
            "lines": [plan.place(*place) for place in finding.places],
            "onset": finding.onset and dict(finding.onset),
        }

    return entry(findings[0]) | {"others": [entry(finding) for finding in findings[1:]]}


def _errors(errors: Errors, prefix: str = "") -> dict[str, Any]:
    names = ("mean_error", "mean_error_interval", "mean_abs_error", "max_abs_error")
    if not errors.count:
        return {prefix + name: None for name in names}
    interval = [errors.mean + sign * Z_INTERVAL * errors.standard_error for sign in (-1, 1)]
    values = errors.mean, interval, errors.absolute / errors.count, errors.largest
    return {prefix + name: value for name, value in zip(names, values, strict=True)}


def _statistics(totals: Totals) -> dict[str, Any]:
    counts = {name: totals.sums[name] for name in ("outside", "neighbouring")}
    ours, unfiltered = totals.errors["sampler"], totals.errors["unfiltered"]
    trainer = _errors(totals.errors["direct"], "trainer_")
    return {"tokens": ours.tokens, **counts, **_errors(ours), **_errors(unfiltered, "unfiltered_"), **trainer}


def _trainer(plan: CheckPlan, stats: RunningStats, worst: list[dict[str, Any]]) -> dict[str, Any]:
    count = stats.all.errors["direct"].count
    metrics = {name: total / count for name, total in stats.metrics.items()}
    if count:
        ratio, square = metrics["sampling_importance_ratio"], metrics.pop("square")
        metrics["rollout_is_eff_sample_size"] = ratio * ratio / square if square else math.nan
    return {
        "tokens": stats.all.errors["direct"].tokens,
        "missing": plan.trainer_missing,
        **_errors(stats.all.errors["trainer"]),
        "metrics": metrics,
        "worst_tokens": worst,
    }


def _kept_sets(totals: Totals) -> dict[str, Any] | None:
    if not (count := totals.errors["replayed"].tokens):
        return None
    return {
        "tokens": count,
        "mean_size": totals.sums["kept_size"] / count,
        "recomputed_mean_size": totals.sums["recomputed_size"] / count,
        "recomputed_other_size": totals.sums["other_size"],
        "recomputed_outside": totals.sums["recomputed_outside"],
        **_errors(totals.errors["replayed"]),
        **_errors(totals.errors["recomputed"], "recomputed_"),
    }


def _kept_warning(totals: Totals) -> list[str]:
    """Replaying the sets would hide that the engine had other filters than those stated."""
    count = totals.errors["replayed"].tokens
    sizes = totals.sums["kept_size"], totals.sums["recomputed_size"]
    if not count or abs(sizes[0] - sizes[1]) <= 0.1 * max(sizes) + 10:
        return []
    return [
        f"The file's kept sets have {sizes[0] / count:.3g} tokens on average, but the stated filters keep "
        f"{sizes[1] / count:.3g}. Check that the engine had those filters."
    ]


def _decoded(plan: CheckPlan, entry: dict[str, Any], decode: Decode | None) -> dict[str, Any]:
    spell = decode or (lambda ids: "".join(f"<{token}>" for token in ids))  # without a tokenizer, the ids
    entry = entry | plan.place(entry["line"], entry["rollout"])
    return entry | {"context": spell(entry["context"]), "token": spell([entry["token_id"]])}


def _pictures(plan: CheckPlan, stats: RunningStats) -> dict[str, Any]:
    starts, positions = [0, *POSITION_EDGES.tolist()], {}
    for name in stats.histograms:
        cells = [(starts[at], totals.errors[name]) for at, totals in sorted(stats.positions.items())]
        positions[name] = [(start, errors.absolute / errors.count) for start, errors in cells if errors.count]
    return {
        "source": plan.source,
        "map": error_map(plan, stats.places, stats.noise.exact),
        "points": stats.points,
        "ratio_range": RATIO_RANGE,
        "histograms": {name: counts.tolist() for name, counts in stats.histograms.items()},
        "positions": positions,
    }
