"""A run as text for a person, and as JSON for a program."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterable
from typing import Any

from . import targets
from .records import FORMAT_VERSION, SETTINGS, Collectives, Result, Run

LEGEND = """\
ms        median of forward plus backward on the slowest rank, over n repeats
GB/s      one read and one write of the shard in that time; clone's is the device's copy speed
peak      extra memory in shards, gradient included; no_grad is the same for forward alone
forward   bytes per token that a rank puts into collectives (and how many collectives); backward likewise
error     the largest difference in a logprob from the setting's first contender
Megatron's losses overwrite float32 logits, so there they get a copy that is neither timed nor counted."""

HOST_LEGEND = """\
host ms   until forward plus backward return, with any wait for the device; x launch is in trivial launches
device ms the sum of the kernels' times, which follow with their launches. A CPU shows torch's operations"""

SHARD_LEGEND = """\
A rank that runs alone gets each collective's recorded result by a copy. Its kernels do their real work,
but communication and waiting for the other ranks are left out."""

CALL_LEGEND = """\
ms        median of forward plus backward; speed-up is over the fastest way in plain torch, or else Liger's
peak      extra memory, in units of the logits' size: on logits with the gradient, for a head beyond its own
docs/benchmark.md describes each contender."""

KERNELS_SHOWN, LONGEST_NAME = 6, 24  # The JSON has them all, in full.


def as_json(run: Run) -> str:
    body = {"head": _head_json(run)} if run.plan.head else dataclasses.asdict(run)
    return document(body, targets.evaluate(run.results))


def document(body: dict[str, Any], verdicts: Iterable[targets.Verdict]) -> str:
    fields = {"format_version": FORMAT_VERSION, **body, "sampling": SETTINGS, "targets": list(verdicts)}
    return json.dumps(fields, indent=2, allow_nan=False, default=dataclasses.asdict) + "\n"


def _head_json(run: Run) -> dict[str, Any]:
    return {
        "environment": run.environment,
        "threads": run.plan.threads,
        "repeats": run.plan.repeats,
        "weight_shape": (run.results[0].case.vocab_size, run.results[0].case.hidden_size),
        "results": [
            {
                "contender": result.contender,
                "dtype": result.case.dtype,
                "rows": result.case.rows,
                "mean_kept": result.mean_kept,
                "median_ms": {allocator: timing.median_ms for allocator, timing in result.time.items()},
                "peak": targets.ratio(result.peak_bytes, result.case.shard_bytes),
            }
            for result in run.results
            if result.time or result.peak_bytes is not None
        ],
        "unavailable": run.unavailable | {r.contender: r.reason for r in run.results if r.reason},
    }


def as_text(run: Run) -> str:
    legend, tabulate = (CALL_LEGEND, _call_table) if run.plan.has_suite else (LEGEND, _table)
    legends = [legend]
    legends += [HOST_LEGEND] * any(result.host for result in run.results)
    legends += [SHARD_LEGEND] * (max(run.plan.shard_of) > 1)
    sections = [_heading(run)]
    for _, group in itertools.groupby(run.results, lambda result: result.case):
        results = list(group)
        sections += [tabulate(results, run), _host_and_device(results)]
    sections += ["\n".join(legends), _targets(run), _problems(run)]
    return "\n\n".join(section for section in sections if section)


def _heading(run: Run) -> str:
    hardware = run.environment["gpu"] or run.environment["cpu"]
    versions = ", ".join(f"{name} {number}" for name, number in run.environment["versions"].items() if number)
    settings = "; ".join(
        f"{name}: T={s.temperature}, k={s.top_k or 'off'}, p={s.top_p or 'off'}"
        for name, s in SETTINGS.items()
    )
    return (
        f"{hardware}; ranks: {run.plan.ranks}; threads per rank: {run.plan.threads}\n{versions}\n{settings}"
    )


def _table(results: list[Result], run: Run) -> str:
    case, header = results[0].case, ["setting", "contender"]
    for allocator in run.plan.allocators:
        header += ["ms" if allocator == "default" else f"{allocator} ms", "n", "x clone", "GB/s"]
    header += ["peak", "no_grad", "forward", "backward", "error"]
    rows = table([header, *(_row(result, run) for result in results)], left=2)
    return f"{case}; a shard is {case.shard_bytes / 1e6:,.1f} MB\n{rows}"


def _call_table(results: list[Result], run: Run) -> str:
    case, header = results[0].case, ["setting", "contender", "mean kept"]
    for allocator in run.plan.allocators:
        header += ["ms" if allocator == "default" else f"{allocator} ms", "speed-up"]
    rows = [[*header, "peak"]]
    for result in results:
        cells = [result.setting or "", result.contender, number(result.mean_kept)]
        for allocator in run.plan.allocators:
            ms = result.time[allocator].median_ms if allocator in result.time else None
            cells += [number(ms), number(targets.speed_up(result, results, allocator))]
        rows.append([*cells, number(targets.ratio(result.peak_bytes, case.shard_bytes), ".3f")])
    title = f"{case.dtype}, {case.rows:,} rows, a weight of {case.vocab_size:,} x {case.hidden_size:,}"
    return f"{title}\n{table(rows, left=2)}"


def _host_and_device(results: list[Result]) -> str:
    rows, kernels = [["setting", "contender", "host ms", "x launch", "device ms"]], ["kernels"]
    for result in results:
        if host := result.host:
            figures = f"{host.ms:.3f}", f"{host.launches:.1f}", number(result.device_ms, ".3f")
            rows.append([str(result.setting), result.contender, *figures])
            slowest = itertools.islice(result.kernels.items(), KERNELS_SHOWN)
            kernels.append(
                ", ".join(f"{name[:LONGEST_NAME]} {k.ms:.3f} ({k.launches:g})" for name, k in slowest)
            )
    lines = zip(table(rows, left=2).splitlines(), kernels, strict=True)
    return "\n".join(map("  ".join, lines)) if len(rows) > 1 else ""


def _row(result: Result, run: Run) -> list[str]:
    cells = [result.setting or "none", result.contender]
    if result.status != "ok" and not result.time:
        return [*cells, result.status]
    clone = targets.rival(result, "clone", run.results)
    for allocator in run.plan.allocators:
        if timing := result.time.get(allocator):
            copies = number(targets.time_ratio(result, clone, allocator))
            cells += [number(timing.median_ms), str(timing.repeats), copies, number(timing.gb_per_s)]
        else:
            cells += ["-"] * 4
    for peak in (result.peak_bytes, result.no_grad_peak_bytes):
        cells.append(number(targets.ratio(peak, result.case.shard_bytes)))
    error = result.agreement.max_abs_error if result.agreement else None
    return [*cells, _traffic(result.forward), _traffic(result.backward), number(error, ".0e")]


def _targets(run: Run) -> str:
    conditions = "" if run.plan.has_suite else f"{targets.CONDITIONS}\n"
    verdicts = list(targets.evaluate(run.results))
    return conditions + verdict_table(verdicts) if verdicts else ""


def verdict_table(verdicts: Iterable[targets.Verdict]) -> str:
    rows = []
    for v in sorted(verdicts, key=lambda verdict: verdict.target):
        shard = f"1/{v.shard_of}" if v.shard_of > 1 else ""
        where = [v.logits, v.dtype, v.setting or "", f"{v.rows:,}", shard]
        rows.append([v.target, *where, number(v.value), f"{v.relation} {v.bound:,g}", v.outcome])
    header = ["target", "logits", "dtype", "setting", "rows", "shard", "found", "bound", "outcome"]
    return table([header, *rows], left=4)


def _problems(run: Run) -> str:
    lines = [f"No {name}: {reason}" for name, reason in run.unavailable.items()]
    everyone = dict.fromkeys(itertools.chain(*run.plan.contenders.values()))
    for kind, names in run.plan.contenders.items():
        if left_out := ", ".join(name for name in everyone if name not in names):
            lines.append(f"Not run on {kind} logits, to save time: {left_out}. Name them in --contenders.")
    for result in run.results:
        if result.status != "ok":
            lines.append(f"{result.contender}: {result.status}. {result.reason}")
        if (check := result.agreement) and not check.agrees:
            where = f"{check.rows_apart} rows: {result.case.logits}, {result.case.dtype}, {result.setting}"
            lines.append(f"{result.contender} DISAGREES with {check.against} on {where}.")
    return "\n".join(dict.fromkeys(lines))


def number(value: float | None, form: str | None = None) -> str:
    if value is None:
        return "-"
    return format(value, form or (",.0f" if value >= 100 or isinstance(value, int) else ".2f"))


def _traffic(collectives: Collectives | None) -> str:
    return f"{collectives.bytes_per_token:,.0f} ({collectives.count})" if collectives else "-"


def table(rows: list[list[str]], left: int) -> str:
    """Aligned columns: the first `left` of them to the left. A row may stop early."""
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    )
