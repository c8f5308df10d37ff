"""The report on one screen, verdict first."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from ...text import printable
from ..scoring.noise import TOLERANCE

WIDTH, MAX_SETTINGS, MAX_FAULTS, MAX_NOTES, MAX_STEPS = 110, 9, 3, 2, 12
MAX_SEQUENCES, MAX_VERSIONS = 3, 8


def render(report: dict[str, Any]) -> list[str]:
    lines = _wrap(f"{report['verdict'].upper()}: {report['reason']}", "")
    for side, entry in faults(report)[:MAX_FAULTS]:
        said = [entry["summary"]] * (entry["summary"] != report["reason"])
        heading = f"{side.capitalize()}: {entry['cause']}{scope(report, entry)}."
        lines += _wrap(" ".join([heading, *said]), "  ")
        lines += _wrap(evidence(entry), "  ")
        lines += _wrap(f"Remedy: {entry['remedy']}", "  ")
    if first := report["first_bad_step"]:
        lines += _wrap(f"First bad step: {first['summary']}", "  ")
    for warning in report["warnings"]:
        lines += _wrap(f"Warning: {warning}", "  ")
    lines += ["", printable(provenance(report)), *map(printable, _table(report)), ""]
    if report["versions"]:
        lines += [*_version_table(report), ""]
    if len(report["steps"]) > 1:
        lines += [*map(printable, _step_table(report)), ""]
    notes = remarks(report)
    for fact in [*facts(report), *notes[:MAX_NOTES]]:
        lines += _wrap(fact, "")
    if len(notes) > MAX_NOTES or len(faults(report)) > MAX_FAULTS:
        lines.append("There are further notes or findings, which --json and --html give.")
    return lines if lines[-1] else lines[:-1]


def faults(report: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Each side's main finding, and then the others."""
    found = [(side, entry) for side, entry in sorted(report["diagnosis"].items()) if entry]
    found += [(side, other) for side, entry in found for other in entry["others"]]
    return [(side, entry) for side, entry in found if entry["cause"] != "none"]


def evidence(entry: dict[str, Any]) -> str:
    """Whether an experiment confirmed the cause, and what shows it."""
    if not (basis := entry["basis"]) or entry["cause"] == "unexplained":
        return basis or ""
    return f"{'Confirmed' if entry['confirmed'] else 'Suggested'}: {basis}"


def scope(report: dict[str, Any], entry: dict[str, Any]) -> str:
    count, total = len(entry["settings"]), len(report["settings"])
    if total == 1 or not count:
        return ""
    if count == total:
        return ", in every setting"
    return f", in {'; '.join(entry['settings'])}" if count <= 2 else f", in {count} of {total} settings"


def provenance(report: dict[str, Any]) -> str:
    if report["model"] is None:
        return "No model: errors are the trainer's logprobs less the sampler's"
    device = "CPU" if report["device"] == "cpu" else "GPU"
    engines = f", against {textwrap.shorten(', '.join(report['engines']), 44)}" * bool(report["engines"])
    return f"{report['model']} in {report['dtype'] or 'float32'}, TP={report['tp']}, on the {device}{engines}"


def signed(row: dict[str, Any], prefix: str = "") -> str:
    """A mean error with its interval."""
    low, high = row[f"{prefix}mean_error_interval"]
    return f"{row[f'{prefix}mean_error']:+.4f} ± {(high - low) / 2:.4f}"


def facts(report: dict[str, Any]) -> Iterator[str]:
    """Sentences on the numbers that the table lacks."""
    trainer, kept = report["trainer"], report["kept_sets"]
    if report["max_abs_error"] > TOLERANCE and report["model"]:
        yield (
            f"Mean signed error, ours less the sampler's (95%): {signed(report)} with the filter, "
            f"{signed(report, 'unfiltered_')} without."
        )
    if trainer and trainer["tokens"]:
        metrics = {"ratio": "sampling_importance_ratio"} | {n: n for n in ("token_mult_prob_error", "k3_kl")}
        values = {name: trainer["metrics"][key] for name, key in metrics.items()}
        listed = ", ".join(f"{name} {'inf' if x is None else format(x, '.4g')}" for name, x in values.items())
        yield f"Trainer less sampler (95%): {signed(report, 'trainer_')}; {listed}."
    if kept:
        yield (
            f"Kept sets replayed for {kept['tokens']:,} tokens: mean |error| {kept['mean_abs_error']:.2g}. "
            f"Recomputed: {kept['recomputed_mean_abs_error']:.2g}, with {kept['recomputed_other_size']:,} "
            f"sets of another size and {kept['recomputed_outside']:,} tokens outside."
        )
    side, (first, *_) = worst(report, "worst_tokens")
    if abs(first["computed"] - first["recorded"]) > TOLERANCE:
        text = f", {first['token']!r} after {first['context'][-20:]!r}" if report["model"] else ""
        yield (
            f"Worst: {first['where']}, "
            f"token_ids[{first['index']}] = {first['token_id']}{text}: "
            f"{side} {first['recorded']:.5f}, "
            f"{'ours' if report['model'] else 'trainer'} {first['computed']:.5f}."
        )
        sequences = worst(report, "worst_sequences")[1][:MAX_SEQUENCES]
        listed = "; ".join(f"{one['where']} ({one['mean_abs_error']:.2g})" for one in sequences)
        yield f"Worst sequences, by mean |error|: {listed}."
    counts = {
        "Tokens that matched under a neighbouring kept set": report["neighbouring"],
        "Tokens without a logprob": report["missing"],
        "Tokens without a logprob from the trainer": trainer and trainer["missing"],
        "Tokens masked by loss_mask": report["masked"],
    }
    yield from (f"{text}: {count:,}." for text, count in counts.items() if count)


def remarks(report: dict[str, Any]) -> list[str]:
    left_out = "Not compared: {tokens:,} tokens in {rollouts:,} rollouts ({reason})."
    notes = [f"Note: {note}" for note in report["notes"]]
    return [left_out.format(**entry) for entry in report["not_compared"]] + notes


def worst(report: dict[str, Any], key: str) -> tuple[str, list[dict[str, Any]]]:
    """The "worst_tokens" or "worst_sequences" of the side that is at fault, or else of the sampler."""
    sides = {side for side, _ in faults(report)}
    if sides == {"trainer"} and report["trainer"][key]:
        return "trainer", report["trainer"][key]
    return "sampler", report[key]


def version_name(row: dict[str, Any]) -> str:
    name = "not stated" if row["version"] is None else str(row["version"])
    return f"{name}, after an update" if row["after_update"] else name


def _version_table(report: dict[str, Any]) -> Iterator[str]:
    rows, shown = report["versions"][-MAX_VERSIONS:], step_columns(report)
    width = max(len("weights' version"), *(len(version_name(row)) for row in rows))
    yield " " * (width + 18) + "".join(f"{heading:>19}" for heading in shown.values())
    heading = "weights' version".ljust(width)
    yield f"{heading} {'tokens':>8} {'stale':>8}" + f"{'mean |e|':>10}{'max':>9}" * len(shown)
    if len(report["versions"]) > len(rows):
        yield f"... {len(report['versions']) - len(rows):,} more"
    for row in rows:
        yield f"{version_name(row):{width}} {row['tokens']:8} {row['stale']:8}" + _sizes(row, shown)


def step_columns(report: dict[str, Any]) -> dict[str, str]:
    """As `columns`, for the steps."""
    shown = columns(report)
    shown.pop("unfiltered_", None)
    return shown | {"": "ours - sampler"} if report["model"] else shown


def some_steps(report: dict[str, Any]) -> list[dict[str, Any] | int]:
    """Of many steps: the ends, and those around the first bad one and the first rise. A number is a gap."""
    steps = report["steps"]
    bad = [at for at, row in enumerate(steps) if row["bad"]]
    centres = bad[:1] + [at for at in bad if steps[at]["bad"] == "rose"][:1] or [2, len(steps) - 3]
    chosen = {0, len(steps) - 1} | {at + by for at in centres for by in range(-2, 3)}
    chosen |= {at + 1 for at in chosen if at + 2 in chosen}  # a gap of one would save no line
    chosen = {at for at in range(len(steps)) if at in chosen or len(steps) <= MAX_STEPS}
    rows: list[dict[str, Any] | int] = []
    for before, at in itertools.pairwise([-1, *sorted(chosen)]):
        rows += [at - before - 1] * (at - before > 1) + [steps[at]]
    return rows


def step_mark(report: dict[str, Any], row: dict[str, Any]) -> str:
    return "" if not row["bad"] else "first bad" if row["file"] == report["first_bad_step"]["file"] else "bad"


def _step_table(report: dict[str, Any]) -> Iterator[str]:
    rows, shown = some_steps(report), step_columns(report)
    width = min(max(len("file"), *(len(row["name"]) for row in report["steps"])), 38)
    yield " " * (width + 15) + "".join(f"{heading:>19}" for heading in shown.values())
    yield f"{'file':{width}} {'step':>5} {'tokens':>8}" + f"{'mean |e|':>10}{'max':>9}" * len(shown)
    for row in rows:
        if isinstance(row, int):
            yield f"... {row:,} more"
            continue
        name = row["name"] if len(row["name"]) <= width else "..." + row["name"][3 - width :]
        line = f"{name:{width}} {'-' if row['step'] is None else row['step']:>5} {row['tokens']:8}"
        mark = step_mark(report, row)
        yield line + _sizes(row, shown) + f"  <- {mark}" * bool(mark)


def _sizes(row: dict[str, Any], prefixes: Iterable[str]) -> str:
    pairs = ((row[f"{prefix}mean_abs_error"], row[f"{prefix}max_abs_error"]) for prefix in prefixes)
    return "".join(
        f"{'-':>10}{'-':>9}" if mean is None else f"{mean:10.1e}{most:9.1e}" for mean, most in pairs
    )


def columns(report: dict[str, Any]) -> dict[str, str]:
    """The kinds of error that the report has: the prefix of their keys, and a heading."""
    if report["model"] is None:
        return {"": "trainer - sampler"}
    known = {"": "with filter", "unfiltered_": "without filter", "trainer_": "trainer - sampler"}
    return {prefix: heading for prefix, heading in known.items() if report[f"{prefix}mean_error"] is not None}


def _table(report: dict[str, Any]) -> Iterator[str]:
    rows, shown = report["settings"], columns(report)
    if len(rows) > MAX_SETTINGS:
        rows = sorted(rows, key=lambda row: -row["mean_abs_error"])[: MAX_SETTINGS - 1]
    rows = rows + [{**report, "setting": "all"}] * (len(report["settings"]) > 1)
    names = [textwrap.shorten(printable(row["setting"]), 38, placeholder=" ...") for row in rows]
    width = max(len("setting"), *map(len, names))
    yield " " * (width + 15) + "".join(f"{heading:>19}" for heading in shown.values())
    yield f"{'setting':{width}} {'tokens':>6} outside" + f"{'mean |e|':>10}{'max':>9}" * len(shown)
    for name, row in zip(names, rows, strict=True):
        line = f"{name:{width}} {row['tokens']:6} {row['outside'] if report['model'] else '-':>7}"
        yield line + _sizes(row, shown)


def _wrap(text: str, indent: str) -> list[str]:
    return textwrap.TextWrapper(WIDTH, indent, indent + "  ", break_on_hyphens=False).wrap(printable(text))
