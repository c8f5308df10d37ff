"""A run as text for a person, and as JSON for a program."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import Any

from .ratios import ratio, rival, speed_up, time_ratio
from .records import FORMAT_VERSION, SETTINGS, Case, Collectives, Result, Run

ABSENT = "-"

LEGEND = {
    "n": "repeats. ms is their median, for forward plus backward on the slowest rank",
    "speed-up": "over the fastest way in plain torch, or else Liger's",
    "GB/s": "one read and one write of the shard in that time; clone's is the device's copy speed",
    "peak": "extra memory in shards of logits, with their gradient; for a head, beyond its own gradients",
    "no_grad": "the same for forward alone",
    "forward": "bytes per token that a rank puts into collectives (and how many); backward likewise",
    "error": "the largest difference in a logprob from the setting's first contender",
}

HOST_LEGEND = """\
host ms   until forward plus backward return, with any wait for the device; x launch is in trivial launches
device ms the sum of the kernels' times, which follow with their launches. A CPU shows torch's operations"""

SHARD_LEGEND = """\
A rank that runs alone gets each collective's recorded result by a copy. Its kernels do their real work,
but communication and waiting for the other ranks are left out."""

KERNELS_SHOWN, LONGEST_NAME = 6, 24  # The JSON has them all, in full.


def as_json(run: Run) -> str:
    return document(format_version=FORMAT_VERSION, **vars(run))


def document(**fields: Any) -> str:
    fields["sampling"] = SETTINGS
    return json.dumps(fields, indent=2, allow_nan=False, default=dataclasses.asdict) + "\n"


def as_text(run: Run) -> str:
    sections, shown = [_heading(run)], set[str]()
    for case, group in itertools.groupby(run.results, lambda result: result.case):
        results = list(group)
        rows = _table(results, run.plan.allocators)
        shown.update(rows[0])
        sections += [f"{_title(case)}\n{table(rows, left=2)}", _host_and_device(results)]
    legend = [f"{column:<10}{meaning}" for column, meaning in LEGEND.items() if column in shown]
    legend += [HOST_LEGEND] * any(result.host for result in run.results)
    legend += [SHARD_LEGEND] * (max(run.plan.shard_of) > 1)
    legend.append("docs/benchmark.md describes each contender.")
    sections += ["\n".join(legend), _problems(run)]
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


def _title(case: Case) -> str:
    if case.hidden_size:
        return f"{case.dtype}, {case.rows:,} rows, a weight of {case.vocab_size:,} x {case.hidden_size:,}"
    return f"{case}; a shard is {case.shard_bytes / 1e6:,.1f} MB"


def _table(results: list[Result], allocators: list[str]) -> list[list[str]]:
    """One case's header and rows, without the columns that none of its results has a figure for."""
    rows = [list(_cells(result, results, allocators)) for result in results]
    columns = [column for column in zip(*rows, strict=True) if any(text != ABSENT for _, text in column)]
    header = [column[0][0] for column in columns]
    return [header, *([text for _, text in row] for row in zip(*columns, strict=True))]


def _cells(result: Result, results: list[Result], allocators: list[str]) -> Iterator[tuple[str, str]]:
    """Each column's name and text."""
    case, clone = result.case, rival(result, "clone", results)
    yield "setting", result.setting or ""
    yield "contender", result.contender
    yield "mean kept", number(result.mean_kept)
    for allocator in allocators:
        timing = result.time.get(allocator)
        yield (
            "ms" if allocator == "default" else f"{allocator} ms",
            number(timing.median_ms if timing else None),
        )
        yield "n", number(timing.repeats if timing else None)
        yield "speed-up", number(speed_up(result, results, allocator))
        yield "x clone", number(time_ratio(result, clone, allocator))
        yield "GB/s", number(timing.gb_per_s if timing and not case.hidden_size else None)
    yield "peak", number(ratio(result.peak_bytes, case.shard_bytes), ".3f")
    yield "no_grad", number(ratio(result.no_grad_peak_bytes, case.shard_bytes), ".3f")
    yield "forward", _traffic(result.forward)
    yield "backward", _traffic(result.backward)
    yield "error", number(result.agreement.max_abs_error if result.agreement else None, ".0e")
    yield "status", ABSENT if result.status == "ok" else result.status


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
        return ABSENT
    return format(value, form or (",.0f" if value >= 100 or isinstance(value, int) else ".2f"))


def _traffic(collectives: Collectives | None) -> str:
    return f"{collectives.bytes_per_token:,.0f} ({collectives.count})" if collectives else ABSENT


def table(rows: list[list[str]], left: int) -> str:
    """Aligned columns: the first `left` of them to the left. A row may stop early."""
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    )
