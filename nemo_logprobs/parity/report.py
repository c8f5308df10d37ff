"""From errors to a verdict, as JSON and as text."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from ..rollouts.record import NO_LOGPROB
from .plan import Plan
from .score import TOLERANCE, Errors

FORMAT_VERSION = 1

FLOAT32_NOISE = 5e-4
"""In float32, rounding does not move any one logprob this far at temperature 1."""

HALF_NOISE, HALF_MIN_TOKENS = 0.5, 30
"""In 16 bits, it does not move a setting's logprobs this far on average, given this many tokens."""


def summarise(plan: Plan, errors: list[Errors], ranks: int) -> dict[str, Any]:
    """The report, ready for strict JSON."""
    # JSON has no -inf, so the error of a token that the edits mask is written as vLLM's server would.
    errors = [
        dataclasses.replace(part, filtered=part.filtered.nan_to_num(neginf=NO_LOGPROB)) for part in errors
    ]
    pairs = list(zip(plan.comparisons, errors, strict=True))
    settings: dict[str, tuple[float, list[Errors]]] = {}
    for comparison, part in pairs:
        settings.setdefault(comparison.setting, (float(comparison.sampling.temperature), []))[1].append(part)
    merged = {name: (temperature, Errors.cat(parts)) for name, (temperature, parts) in settings.items()}
    faulty = [name for name, group in merged.items() if _beyond_rounding(*group, plan.dtype)]
    total = _statistics(Errors.cat(errors))
    verdict, reason = _verdict(plan, total["max_abs_error"], faulty)

    comparison, part = max(pairs, key=lambda pair: pair[1].filtered.abs().max().item())
    index = int(part.filtered.abs().argmax())
    position, recorded = list(comparison.recorded.items())[index]
    return {
        "format_version": FORMAT_VERSION,
        "verdict": verdict,
        "reason": reason,
        "model": plan.model,
        "dtype": plan.dtype,
        "tp": ranks,
        **total,
        "masked": plan.masked,
        "missing": plan.missing,
        "worst": {
            "line": comparison.line,
            "index": position - comparison.prompt_length,
            "token_id": comparison.ids[position],
            "recorded": recorded,
            "computed": recorded + part.filtered[index].item(),
        },
        "settings": [{"setting": name, **_statistics(group)} for name, (_, group) in merged.items()],
        "not_compared": [
            {"reason": why, "rollouts": len(sizes), "tokens": sum(sizes)}
            for why, sizes in plan.not_compared.items()
        ],
        "notes": plan.notes,
    }


def _statistics(errors: Errors) -> dict[str, Any]:
    return {
        "tokens": len(errors.filtered),
        "outside": int(errors.outside.sum()),
        "neighbouring": int(errors.neighbouring.sum()),
        "mean_error": errors.filtered.mean().item(),
        "mean_abs_error": errors.filtered.abs().mean().item(),
        "max_abs_error": errors.filtered.abs().max().item(),
        "unfiltered_mean_error": errors.unfiltered.mean().item(),
        "unfiltered_mean_abs_error": errors.unfiltered.abs().mean().item(),
        "unfiltered_max_abs_error": errors.unfiltered.abs().max().item(),
    }


def _beyond_rounding(temperature: float, errors: Errors, dtype: str | None) -> bool:
    if (errors.filtered == NO_LOGPROB).any():
        return True
    size = errors.filtered.abs() * min(temperature, 1)  # a low temperature magnifies the logits' rounding
    if dtype == "float32":
        return bool(size.max() > FLOAT32_NOISE)
    if len(size) < HALF_MIN_TOKENS:
        return False
    return bool(size.mean() - 3 * size.std() / math.sqrt(len(size)) > HALF_NOISE)


def _verdict(plan: Plan, max_abs_error: float, faulty: list[str]) -> tuple[str, str]:
    if faulty:
        return "mismatch", f"The errors are too large to be rounding, for: {'; '.join(faulty)}."
    if max_abs_error > TOLERANCE:
        advice = {
            None: "If the engine ran in float32, say so with --dtype.",
            "float32": "They are small, and come with a low temperature or another order of summation.",
        }.get(plan.dtype, "Record in float32 to tell that from a fault.")
        rounding = f"rounding in {plan.dtype or '16 bits'}"
        return "inconclusive", f"Errors exceed {TOLERANCE:g}, but {rounding} could cause them. {advice}"
    if plan.missing:
        return "inconclusive", f"Sampled tokens lack a logprob ({plan.missing:,}). The others agree."
    return "match", f"Every compared token is within {TOLERANCE:g} of the sampler's logprob."


def render(report: dict[str, Any]) -> list[str]:
    """The lines for a terminal, verdict first. They quote the file, so the caller must escape them."""
    rows = [*report["settings"], {**report, "setting": "all"}]
    width = max(len("setting"), *(len(row["setting"]) for row in rows))
    lines = [
        f"{report['verdict'].upper()}: {report['reason']}",
        f"{report['model']} in {report['dtype'] or 'float32'}, TP={report['tp']}",
        "",
        f"{'':{width + 17}}  {'|error|, with filter':>20}  {'without filter':>20}",
        f"{'setting':{width}}  {'tokens':>6}  outside" + f"  {'mean':>11}{'max':>9}" * 2,
    ]
    for row in rows:
        line = f"{row['setting']:{width}}  {row['tokens']:6}  {row['outside']:7}"
        for prefix in ("", "unfiltered_"):
            line += f"  {row[prefix + 'mean_abs_error']:11.1e}{row[prefix + 'max_abs_error']:9.1e}"
        lines.append(line)
    lines.append("")

    if report["max_abs_error"] > TOLERANCE:
        worst = report["worst"]
        lines += [
            f"Mean signed error, ours less the sampler's: {report['mean_error']:+.4f} with the filter, "
            f"{report['unfiltered_mean_error']:+.4f} without.",
            f"Worst: line {worst['line']}, token_ids[{worst['index']}] = {worst['token_id']}: "
            f"recorded {worst['recorded']:.6f}, computed {worst['computed']:.6f}.",
        ]
    counts = {
        "neighbouring": "Tokens that matched under a neighbouring kept set",
        "missing": "Tokens without a logprob",
        "masked": "Tokens masked by loss_mask",
    }
    lines += [f"{text}: {report[key]:,}." for key, text in counts.items() if report[key]]
    for entry in report["not_compared"]:
        lines.append("Not compared: {tokens:,} tokens in {rollouts:,} rollouts ({reason}).".format(**entry))
    return lines + [f"Note: {note}" for note in report["notes"]]
