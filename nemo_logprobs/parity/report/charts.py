"""Small SVG charts. A series is a class name, which the page's style sheet gives a colour."""

from __future__ import annotations

import html
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

_WIDTH, _HEIGHT = 350, 270
_LEFT, _MARGIN, _TOP, _BOTTOM = 52, 10, 8, 228

Ticks = Mapping[float, str]
Points = Sequence[tuple[float, float]]


class _Frame:
    """Axes with grid lines. Values beyond a range are drawn at its end."""

    def __init__(self, x: tuple[float, float], y: tuple[float, float], width: int = _WIDTH) -> None:
        self.width, self.right = width, width - _MARGIN
        self.x, self.y = _scale(*x, _LEFT, self.right), _scale(*y, _BOTTOM, _TOP)

    def draw(
        self, names: tuple[str, str], x_ticks: Ticks, y_ticks: Ticks, marks: Iterable[str], kind: str = "plot"
    ) -> str:
        x_name, y_name = map(html.escape, names)
        label = f"{y_name} against {x_name}"
        parts = [f'<svg class="{kind}" viewBox="0 0 {self.width} {_HEIGHT}" role="img" aria-label="{label}">']
        for value, text in x_ticks.items():
            parts.append(f'<path class="grid" d="M{self.x(value)} {_TOP}V{_BOTTOM}"/>')
            parts.append(_text(f'x="{self.x(value)}" y="{_BOTTOM + 16}"', text))
        for value, text in y_ticks.items():
            parts.append(f'<path class="grid" d="M{_LEFT} {self.y(value)}H{self.right}"/>')
            parts.append(_text(f'x="{_LEFT - 6}" y="{self.y(value) + 4}"', text, "end"))
        parts.append(_text(f'x="{(_LEFT + self.right) / 2}" y="{_HEIGHT - 6}"', x_name))
        parts.append(_text(f'transform="translate(11 {_BOTTOM / 2})rotate(-90)"', y_name))
        return "".join([*parts, *marks, "</svg>"])

    def path(self, points: Points) -> str:
        return "M" + "L".join(f"{self.x(x)} {self.y(y)}" for x, y in points)

    def dots(self, series: str, points: Points) -> str:
        return f'<path class="dots {series}" d="{"".join(self.path([p]) + "h0" for p in points)}"/>'


def scatter(series: str, logprobs: Points, names: tuple[str, str]) -> str:
    """Plotted as probabilities, where a missing filter and a wrong temperature look different."""
    frame, ticks = _Frame((0, 1), (0, 1)), {x / 4: f"{x / 4:g}" for x in range(5)}
    points = [(math.exp(min(x, 0)), math.exp(min(y, 0))) for x, y in logprobs]
    diagonal = f'<path class="guide" d="{frame.path([(0, 0), (1, 1)])}"/>'
    return frame.draw(names, ticks, ticks, [diagonal, frame.dots(series, points)])


def histogram(counts: Mapping[str, Sequence[float]], reach: float, name: str) -> str:
    """Of log ratios from -reach to reach, with the counts on a log scale."""
    top = math.ceil(math.log10(max(max(bins) for bins in counts.values()) + 1))
    frame, marks = _Frame((-reach, reach), (-0.3, top)), []
    for series, bins in counts.items():
        edges = [reach * (2 * i / len(bins) - 1) for i in range(len(bins) + 1)]
        steps = [(x, math.log10(n) if n else -1) for i, n in enumerate(bins) for x in edges[i : i + 2]]
        marks.append(f'<path class="area {series}" d="{frame.path([(-reach, -1), *steps, (reach, -1)])}"/>')
    x_ticks = {math.log(ratio): f"{ratio:g}" for ratio in (0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.4)}
    return frame.draw((name, "tokens"), x_ticks, {n: _power(n) for n in range(top + 1)}, marks)


def curves(points: Mapping[str, Points], names: tuple[str, str]) -> str:
    """A log-log plot of positive values against positions."""
    logs = {s: [(math.log2(x + 4), math.log10(max(y, 1e-8))) for x, y in line] for s, line in points.items()}
    xs, ys = zip(*(point for line in logs.values() for point in line), strict=True)
    low, high, end = math.floor(min(ys) - 0.05), math.ceil(max(ys) + 0.05), max(*xs, 3) + 0.1
    frame = _Frame((1.9, end), (low, high))
    places = [0, *(2**n for n in range(2, 24, 1 if end < 9 else 2 if end < 15 else 3))]
    ticks = {math.log2(x + 4): f"{x // 1024}k" if x >= 1024 else str(x) for x in places}
    x_ticks = {x: text for x, text in ticks.items() if x <= end}
    marks = [f'<path class="line {s}" d="{frame.path(xy)}"/>{frame.dots(s, xy)}' for s, xy in logs.items()]
    return frame.draw(names, x_ticks, {n: _power(n) for n in range(low, high + 1)}, marks)


def by_step(
    values: Mapping[str, Sequence[float | None]],
    labels: Sequence[int],
    first: int | None,
    names: tuple[str, str],
) -> str:
    """Positive values on a log scale, one for each label, with a rule at the index `first`."""
    logs = {
        series: [(x, math.log10(max(y, 1e-8))) for x, y in enumerate(line) if y is not None]
        for series, line in values.items()
    }
    ys = [y for line in logs.values() for _, y in line]
    low, high = math.floor(min(ys) - 0.05), math.ceil(max(ys) + 0.05)
    frame = _Frame((-0.5, len(labels) - 0.5), (low, high), 540)
    marks = (
        [] if first is None else [f'<path class="first" d="{frame.path([(first, low), (first, high)])}"/>']
    )
    for series, line in logs.items():
        marks.append(f'<path class="line {series}" d="{frame.path(line)}"/>')
        marks += [frame.dots(series, line)] * (len(line) <= 100)
    x_ticks: Ticks = {x: str(labels[x]) for x in range(0, len(labels), _round_step(len(labels) / 10))}
    return frame.draw(names, x_ticks, {n: _power(n) for n in range(low, high + 1)}, marks)


def heat_map(
    levels: Sequence[Sequence[int]],
    rollouts: int,
    positions: int,
    files: Sequence[tuple[int, int | None]],
    width: int,
) -> str:
    """Rows of cells, each of a level or -1 for none. `files` has each one's first rollout and its step."""
    frame = _Frame((0, positions), (rollouts, 0), width)
    shapes: dict[int, list[str]] = {}
    for row, cells in enumerate(levels):
        top, bottom = (frame.y(-(-n * rollouts // len(levels))) for n in (row, row + 1))
        column = 0
        for level, run in itertools.groupby(cells):
            start, column = column, column + len(list(run))
            left, right = (frame.x(-(-n * positions // len(cells))) for n in (start, column))
            shapes.setdefault(level, []).append(f"M{left:g} {top:g}H{right:g}V{bottom:g}H{left:g}")
    marks = [f'<path class="h{n}" d="{"".join(parts)}"/>' for n, parts in sorted(shapes.items()) if n >= 0]

    every = _round_step(positions / 8)
    x_ticks = {x + 0.5: f"{x:,}" for x in range(0, math.ceil(positions * 0.98), every)}
    every, name = _round_step(rollouts / 8), "rollout"
    y_ticks = {n - 0.5: str(n) for n in (1, *range(every, rollouts + 1, every))}
    if len(files) > 1:
        numbered, y_ticks = all(step is not None for _, step in files), {}
        name = "rollouts, by step" if numbered else "rollouts, by file"
        for number, (first, step) in enumerate(files, 1):
            if first <= rollouts and first - 1 - max(y_ticks, default=-rollouts) >= rollouts / 10:
                y_ticks[first - 1] = str(step if numbered else number)
        marks += [f'<path class="cut" d="{frame.path([(0, y), (positions, y)])}"/>' for y in y_ticks]
    return frame.draw(("position in the completion", name), x_ticks, y_ticks, marks, "map")


def _round_step(least: float) -> int:
    """The first of 1, 2, 5, 10, 20, ... that is large enough."""
    return next(step for power in itertools.count() for n in (1, 2, 5) if (step := n * 10**power) >= least)


def _text(place: str, text: str, anchor: str = "middle") -> str:
    return f'<text {place} text-anchor="{anchor}">{text}</text>'


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * min(max((value - low) / (high - low), 0), 1), 1)


def _power(exponent: int) -> str:
    return f"{10.0**exponent:g}" if -2 <= exponent <= 3 else f"1e{exponent}"
