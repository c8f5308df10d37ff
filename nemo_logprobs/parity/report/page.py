"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...text import printable
from . import charts, terminal

_STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1b1f27; --soft: #5a6272;
  --rule: #dfe3ea; --match: #15753b; --mismatch: #c0262d; --inconclusive: #8f5c00; --mark: #ffe29a;
  --sampler: #1f68d1; --unfiltered: #b86200; --direct: #9b34b8 }
@media (prefers-color-scheme: dark) {
  :root { --page: #111419; --card: #1a1e26; --ink: #e6e9ef; --soft: #9ba4b5;
    --rule: #2e3542; --match: #55cc82; --mismatch: #ff7b7f; --inconclusive: #eab543; --mark: #6b5212;
    --sampler: #66a6ff; --unfiltered: #f2a23c; --direct: #d98bf0 } }
body { margin: 0; background: var(--page); color: var(--ink); font: 15px/1.45 system-ui, sans-serif }
main { max-width: 1180px; margin: auto; padding: 16px; display: grid; gap: 12px; grid-template-columns: 100% }
header, section, figure { margin: 0; padding: 14px 18px; background: var(--card); border-radius: 8px;
  border: 1px solid var(--rule); overflow-x: auto; overflow-wrap: anywhere }
header { border-left: 6px solid var(--verdict) }
h1 { margin: 0; font-size: 20px; font-weight: 600 } h1 b { color: var(--verdict) }
h2 { margin: 0 0 4px; font-size: 15px } p { margin: 6px 0 0 } ul { margin: 0; padding-left: 18px }
small, th, .legend { color: var(--soft); font-size: 13px; font-weight: 400 }
.warning b { color: var(--inconclusive) } .legend.short { min-height: 0 } .narrow { max-width: 420px }
.figures { display: grid; gap: 12px; grid-template-columns: repeat(auto-fit, minmax(min(300px, 100%), 1fr)) }
.legend { min-height: 42px } .legend span { margin-right: 10px; white-space: nowrap; color: var(--series) }
.sampler { --series: var(--sampler) } .unfiltered { --series: var(--unfiltered) }
.direct { --series: var(--direct) }
svg { width: 100%; display: block } svg text { fill: var(--soft); font-size: 11.5px }
svg path { fill: none; stroke: var(--series) } svg .grid { stroke: var(--rule) }
svg .guide { stroke: var(--soft); stroke-dasharray: 4 3 } svg .line { stroke-width: 1.8 }
svg .dots { stroke-width: 3.5; stroke-linecap: round; opacity: .75 }
svg .area { fill: var(--series); fill-opacity: .14; stroke-width: 1.5 }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { padding: 3px 0 3px 14px; text-align: right; white-space: nowrap }
td { border-top: 1px solid var(--rule) } code { font: 13px ui-monospace, monospace }
tr > :first-child { padding-left: 0; text-align: left; white-space: pre-wrap; min-width: 220px }
.map path { stroke: none; fill: var(--heat); shape-rendering: crispEdges }
.map { min-width: 440px } .map .cut { stroke: var(--ink); stroke-width: .6 } .scale { margin-bottom: 6px }
.scale i { display: inline-block; width: 14px; height: 10px; margin: 0 3px 0 9px; background: var(--heat) }
.h0 { --heat: var(--rule) } .h1 { --heat: #f4dc8a } .h2 { --heat: #f6b04e } .h3 { --heat: #ee7434 }
.h4 { --heat: #cf2f33 } .h5 { --heat: #7d1150 }
@media (prefers-color-scheme: dark) { .h1 { --heat: #5c3066 } .h2 { --heat: #9c3564 } .h3 { --heat: #dc5349 }
  .h4 { --heat: #f99a2b } .h5 { --heat: #fbea7c } }
.wide { grid-template-columns: repeat(auto-fit, minmax(min(480px, 100%), 1fr)) }
.bad { color: var(--mismatch) }
svg .first { stroke: var(--mismatch); stroke-width: 1.5; stroke-dasharray: 4 3 }
mark { background: var(--mark); color: inherit; border-radius: 3px }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render(report: dict[str, Any], pictures: dict[str, Any]) -> str:
    verdict = report["verdict"]
    details = [*terminal.facts(report), *terminal.remarks(report)]
    header = "".join(_header(report, pictures["source"]))
    body = [
        f'<header style="--verdict: var(--{verdict})">{header}</header>',
        _steps(report),
        f'<div class="figures">{"".join(_figures(report, pictures))}</div>',
        _maps(pictures["map"]),
        _versions(report),
        _worst_sequences(report),
        _worst(report),
        _settings(report),
        _metrics(report),
        _section("Details", f"<ul>{_each('li', map(_text, details))}</ul>") if details else "",
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><link rel="icon" href="data:,">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Logprob parity: {verdict}</title><style>{_STYLE}</style></head>\n"
        f"<body><main>{''.join(body)}</main></body></html>\n"
    )


def _text(text: str) -> str:
    return html.escape(printable(text))


def _each(tag: str, items: Iterable[str]) -> str:
    return "".join(f"<{tag}>{item}</{tag}>" for item in items)


def _section(title: str, content: str) -> str:
    return f"<section><h2>{title}</h2>{content}</section>"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return f"<table>{_each('tr', [_each('th', headings), *(_each('td', row) for row in rows)])}</table>"


def _header(report: dict[str, Any], source: str) -> Iterator[str]:
    yield f"<h1><b>{report['verdict'].capitalize()}.</b> {_text(report['reason'])}</h1>"
    for side, entry in terminal.faults(report):
        summary = entry["summary"] if entry["summary"] != report["reason"] else ""
        yield f"<p><b>{side.capitalize()}: <code>{entry['cause']}</code></b>"
        said = " ".join(filter(None, [summary, terminal.evidence(entry)]))
        yield f"{_text(terminal.scope(report, entry))}. {_text(said)}<br>Remedy: {_text(entry['remedy'])}</p>"
    for side, entry in sorted(report["diagnosis"].items()):
        if entry and entry["cause"] == "none" and report["verdict"] == "mismatch" and report["model"]:
            yield f"<p><b>{side.capitalize()}:</b> {_text(entry['summary'])}</p>"
    if first := report["first_bad_step"]:
        yield f'<p><b class="bad">First bad step:</b> {_text(first["summary"])}</p>'
    for warning in report["warnings"]:
        yield f'<p class="warning"><b>Warning.</b> {_text(warning)}</p>'
    ran = [source, f"{report['tokens']:,} tokens", terminal.provenance(report)]
    yield f"<p><small>{_text(' · '.join(ran))}</small></p>"


def _steps(report: dict[str, Any]) -> str:
    if len(steps := report["steps"]) < 2:
        return ""
    shown = terminal.step_columns(report)
    series = {prefix: "sampler" if report["model"] and not prefix else "direct" for prefix in shown}
    legend = " ".join(f'<span class="{series[prefix]}">■ {name}</span>' for prefix, name in shown.items())
    values = {series[prefix]: [row[f"{prefix}mean_abs_error"] for row in steps] for prefix in shown}
    numbered = all(row["step"] is not None for row in steps)
    labels = [row["step"] if numbered else number for number, row in enumerate(steps, 1)]
    first = next((index for index, row in enumerate(steps) if row["bad"]), None)
    chart = charts.by_step(values, labels, first, ("step" if numbered else "file", "mean |error|"))

    def cells(row: dict[str, Any] | int) -> list[str]:
        if isinstance(row, int):
            return [f"<small>{row:,} more</small>", *[""] * (len(shown) + 2)]
        sizes = (row[f"{prefix}mean_abs_error"] for prefix in shown)
        mark = f'<b class="bad">{terminal.step_mark(report, row)}</b>'
        return [
            _text(row["name"]),
            f"{row['tokens']:,}",
            *("" if x is None else f"{x:.2g}" for x in sizes),
            mark,
        ]

    headings = ["file", "tokens", *(f"mean<br>|{name}|" for name in shown.values()), ""]
    table = _table(headings, map(cells, terminal.some_steps(report)))
    figure = f'<figure><h2>Error by step</h2><div class="legend short">{legend}</div>{chart}</figure>'
    return f'<div class="figures wide">{figure}<section>{table}</section></div>'


def _maps(data: dict[str, Any]) -> str:
    titles = {"sampler": "ours - sampler", "trainer": "ours - trainer", "direct": "trainer - sampler"}
    edges = [f"&lt; {edge:g}" for edge in data["edges"]]
    scale = "".join(f'<i class="h{level}"></i>{edge}' for level, edge in enumerate([*edges, "more"]))
    figures = []
    for name, levels in data["levels"].items():
        rollouts, positions = data["rollouts"] / len(levels), data["longest"] / len(levels[0])
        legend = f"|error| {scale}"
        if rollouts * positions > 1:
            legend += (
                f"<br>A cell is a root mean square, of about {rollouts:,.0f} &times; {positions:,.0f} tokens."
            )
        width = 540 if len(data["levels"]) > 1 else 1100
        svg = charts.heat_map(levels, data["rollouts"], data["longest"], data["files"], width)
        title = f"Error by rollout and position: {titles[name]}"
        figures.append(
            f'<figure><h2>{title}</h2><div class="scale"><small>{legend}</small></div>{svg}</figure>'
        )
    return f'<div class="figures wide">{"".join(figures)}</div>'


def _figures(report: dict[str, Any], pictures: dict[str, Any]) -> Iterator[str]:
    def figure(title: str, legend: str, svg: str) -> str:
        return f'<figure><h2>{title}</h2><div class="legend">{legend}</div>{svg}</figure>'

    names = {"sampler": "ours, with the filter", "unfiltered": "ours, without", "direct": "trainer"}
    shown = [name for name in names if any(pictures["histograms"].get(name, ()))]
    shown = shown if report["model"] else ["direct"]
    legend = " ".join(f'<span class="{name}">■ {names[name]}</span>' for name in shown)

    who, series, column = ("trainer", "direct", 1) if "direct" in shown else ("ours", "sampler", 2)
    points = [(point[0], point[column]) for point in pictures["points"] if not math.isnan(point[column])]
    yield figure(
        f"{who.capitalize()} against sampler",
        f"The probabilities of {len(points):,} tokens. Those that agree lie on the diagonal.",
        charts.scatter(series, points, ("sampler", who)),
    )
    counts = {name: pictures["histograms"][name] for name in shown}
    name = "probability / sampler's (the ends take the rest)"
    yield figure("Ratio to the sampler", legend, charts.histogram(counts, pictures["ratio_range"], name))
    lines = {name: pictures["positions"][name] for name in shown}
    axes = "position in the completion", "mean |error|"
    yield figure("Error by position", legend, charts.curves(lines, axes))


def _versions(report: dict[str, Any]) -> str:
    shown, rows = terminal.step_columns(report), []
    for row in report["versions"]:
        sizes = (row[f"{prefix}mean_abs_error"] for prefix in shown)
        cells = [terminal.version_name(row), f"{row['tokens']:,}", f"{row['stale']:,}"]
        rows.append(cells + ["" if x is None else f"{x:.2g}" for x in sizes])
    headings = ["version", "tokens", "stale", *(f"mean |{name}|" for name in shown.values())]
    return _section("Error by the version of the sampler's weights", _table(headings, rows)) if rows else ""


def _worst_sequences(report: dict[str, Any]) -> str:
    side, sequences = terminal.worst(report, "worst_sequences")
    rows = [
        [
            _text(one["where"]),
            f"{one['tokens']:,}",
            *(f"{one[key]:.2g}" for key in ("mean_abs_error", "max_abs_error")),
            f"{one['log_ratio']:+.3g}",
        ]
        for one in sequences
    ]
    total = f"sum of {'ours' if report['model'] else 'trainer'} - {side}"
    return _section("Worst sequences", _table(["where", "tokens", "mean |error|", "max", total], rows))


def _worst(report: dict[str, Any]) -> str:
    side, tokens = terminal.worst(report, "worst_tokens")
    rows = [
        [
            f"<code>{_text(one['context'])}<mark>{_text(one['token'])}</mark></code>",
            _text(one["where"]),
            *(str(one[key]) for key in ("index", "token_id")),
            *(f"{one[key]:.5f}" for key in ("recorded", "computed")),
            f"{one['computed'] - one['recorded']:+.5f}",
        ]
        for one in tokens
    ]
    other = "ours" if report["model"] else "trainer"
    return _section(
        "Worst tokens", _table(["in context", "where", "index", "id", side, other, "error"], rows)
    )


def _settings(report: dict[str, Any]) -> str:
    def cells(row: dict[str, Any], prefix: str) -> list[str]:
        size = row[f"{prefix}mean_abs_error"]
        return ["", ""] if size is None else [terminal.signed(row, prefix), f"{size:.2g}"]

    shown, rows = terminal.columns(report), report["settings"]
    rows = rows + [{**report, "setting": "all"}] * (len(rows) > 1)
    headings = ["setting", "tokens", "outside"]
    for heading in shown.values():
        headings += [f"{heading}:<br>mean ± 95%", "mean<br>|error|"]
    table = [
        [_text(row["setting"]), f"{row['tokens']:,}", f"{row['outside']:,}" if report["model"] else ""]
        + [cell for prefix in shown for cell in cells(row, prefix)]
        for row in rows
    ]
    return _section("Error against the sampler, by setting", _table(headings, table))


def _metrics(report: dict[str, Any]) -> str:
    metrics = report["trainer"]["metrics"] if report["trainer"] else {}
    rows = [[f"<code>{name}</code>", "inf" if x is None else f"{x:.5g}"] for name, x in metrics.items()]
    table = _table(["metric", "value"], rows)
    return _section("What a trainer would log", f'<div class="narrow">{table}</div>') if rows else ""
