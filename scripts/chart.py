"""Draw the README's chart from two runs of the benchmark. It needs matplotlib.

Usage: chart.py LOGITS.json HEAD.json OUT.png. docs/benchmark.md has the two commands.
"""

import json
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS, OTHERS = "#1f6fb2", "#9a9a9a"

Bars = dict[tuple[str, str | None], tuple[str, str]]
"""For a contender and its setting: the bar's label and colour."""

ON_LOGITS: Bars = {
    ("megatron-fused", None): ("Megatron's fused loss, no filter", OTHERS),
    ("ours", "no-filter"): ("Ours, no filter", OURS),
    ("ours", "top-p"): ("Ours, top-p", OURS),
    ("ours", "both"): ("Ours, top-k and top-p", OURS),
}
HEADS: Bars = {
    ("liger", None): ("Liger, no filter", OTHERS),
    ("dense", None): ("Plain torch, no filter", OTHERS),
    ("no-filter", None): ("Ours, no filter", OURS),
    ("sampled", None): ("Ours, no filter, sampled gradient", OURS),
    ("top-p", None): ("Ours, top-p", OURS),
}


def draw(axes: Axes, path: str, bars: Bars, title: str) -> None:
    """Of the run's first case, with the last allocator. A contender that it lacks gets no bar."""
    results = [each for each in json.loads(Path(path).read_text())["results"] if each["time"]]
    case = results[0]["case"]
    times = {
        (each["contender"], each["setting"]): list(each["time"].values())[-1]["median_ms"]
        for each in results
        if each["case"] == case
    }
    shown = [key for key in bars if key in times]
    labels, colours = zip(*(bars[key] for key in shown), strict=True)
    axes.bar_label(axes.barh(labels, [times[key] for key in shown], color=colours), fmt="%.0f", padding=3)
    axes.set_title(f"{title}\n{case['rows']:,} × {case['vocab_size']:,}, {case['dtype']}", fontsize=10)  # noqa: RUF001
    axes.set_xlabel("ms for forward and backward")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def chart(logits_run: str, head_run: str) -> Figure:
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw(left, logits_run, ON_LOGITS, "From logits")
    draw(right, head_run, HEADS, "From hidden states")
    return figure


if __name__ == "__main__":
    if len(sys.argv) != 4:
        raise SystemExit(__doc__)
    chart(*sys.argv[1:3]).savefig(sys.argv[3], dpi=110)
