"""Build the report's data: the versioned JSON, and the numbers behind the page's charts."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

from ..causes.cause import Finding, Standing
from ..examine import Outcome
from ..inputs.plan import NO_VERSION, CheckPlan
from ..scoring.highlights import POSITION_EDGES, RATIO_RANGE, Highlights
from ..scoring.noise import Z_INTERVAL
from ..scoring.stats import Errors, RunningStats, Totals
from .result import ParityReport
from .steps import error_map, step_entries

FORMAT_VERSION = 1

Decode = Callable[[list[int]], str]


def summarise(
    plan: CheckPlan, outcome: Outcome, ranks: int, device: str, decode: Decode | None
) -> ParityReport:
    stats, highlights, judgement = outcome
    diagnosis = {side: _diagnosis(plan, found) for side, found in judgement.findings.items()}
    worst = {
        side: {
            "worst_tokens": [_decoded(plan, entry, decode) for _, entry in tokens],
            "worst_sequences": [
                entry | plan.place(entry["line"], entry["rollout"])
                for _, entry in highlights.worst_rollouts[side]
            ],
        }
        for side, tokens in highlights.worst_tokens.items()
    }
    notes = list(plan.notes)
    if plan.model is None and plan.dtype is None:
        notes.append(f"No dtype is stated, so rounding in {stats.noise.dtype} is allowed for.")
    data = {
        "format_version": FORMAT_VERSION,
        "verdict": judgement.verdict,
        "reason": judgement.reason,
        "diagnosis": {"trainer": None} | diagnosis,
        "warnings": judgement.warnings,
        "model": plan.model,
        "dtype": plan.dtype,
        "engines": plan.engines,
        "tp": ranks,
        "device": device,
        **_statistics(stats.all),
        "masked": plan.masked,
        "missing": plan.missing,
        "worst": worst["sampler"]["worst_tokens"][0],
        **worst["sampler"],
        "trainer": _trainer(plan, stats, highlights) | worst["trainer"] if plan.has_trainer else None,
        "kept_sets": _kept_sets(stats.all),
        "settings": [
            {"setting": label, **_statistics(totals)}
            for label, totals in zip(plan.labels, stats.settings, strict=True)
            if totals.errors["sampler"].count
        ],
        "not_compared": [{"reason": reason, **counts} for reason, counts in plan.not_compared.items()],
        "notes": notes,
        "versions": _versions(stats),
        **step_entries(plan, stats.places, judgement.steps),
    }
    strict = json.loads(json.dumps(data), parse_constant=lambda _: None)  # a metric may have overflowed
    return ParityReport(strict, _pictures(plan, stats, highlights))


def _diagnosis(plan: CheckPlan, findings: list[Finding]) -> dict[str, Any]:
    def entry(finding: Finding) -> dict[str, Any]:
        suspicion, fit = finding.suspicion, finding.suspicion.fit
        return {
            "cause": finding.cause,
            "fitted": dict(suspicion.fitted),
            "declared": {name: fit.declared[name] for name in fit.fitted if name in fit.declared}
            if fit
            else {},
            "summary": finding.summary if finding.is_fault else "No fault was found.",
            "remedy": finding.remedy,
            "settings": [label for number, label in enumerate(plan.labels) if number in suspicion.labels],
            "evidence": fit.nats if fit else None,
            "confirmed": suspicion.standing == Standing.CONFIRMED,
            "candidates": list(suspicion.candidates),
            "basis": suspicion.basis,
            "lines": [plan.place(*place) for place in suspicion.places],
            "onset": suspicion.onset and dict(suspicion.onset),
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


def _trainer(plan: CheckPlan, stats: RunningStats, highlights: Highlights) -> dict[str, Any]:
    count = stats.all.errors["direct"].count
    metrics = {name: total / count for name, total in highlights.metrics.items()}
    if count:
        ratio, square = metrics["sampling_importance_ratio"], metrics.pop("square")
        metrics["rollout_is_eff_sample_size"] = ratio * ratio / square if square else math.nan
    return {
        "tokens": stats.all.errors["direct"].tokens,
        "missing": plan.trainer_missing,
        **_errors(stats.all.errors["trainer"]),
        "metrics": metrics,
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


def _versions(stats: RunningStats) -> list[dict[str, Any]]:
    return [
        {
            "version": None if version == NO_VERSION else version,
            "after_update": after_update,
            "tokens": totals.errors["sampler"].tokens,
            "stale": totals.sums["excused"],
            **_errors(totals.errors["sampler"]),
            **_errors(totals.errors["direct"], "trainer_"),
        }
        for (version, after_update), totals in sorted(stats.versions.items())
    ]


def _decoded(plan: CheckPlan, entry: dict[str, Any], decode: Decode | None) -> dict[str, Any]:
    spell = decode or (lambda ids: "".join(f"<{token}>" for token in ids))  # without a tokenizer, the ids
    entry = entry | plan.place(entry["line"], entry["rollout"])
    return entry | {"context": spell(entry["context"]), "token": spell([entry["token_id"]])}


def _pictures(plan: CheckPlan, stats: RunningStats, highlights: Highlights) -> dict[str, Any]:
    starts, positions = [0, *POSITION_EDGES.tolist()], {}
    for name in highlights.histograms:
        cells = [(starts[at], totals.errors[name]) for at, totals in sorted(highlights.positions.items())]
        positions[name] = [(start, errors.absolute / errors.count) for start, errors in cells if errors.count]
    return {
        "source": plan.source,
        "map": error_map(plan, stats.places, stats.noise),
        "points": highlights.points,
        "ratio_range": RATIO_RANGE,
        "histograms": {name: counts.tolist() for name, counts in highlights.histograms.items()},
        "positions": positions,
    }
