"""The error in each file, which is usually a training step's, and the data of the page's map."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..diagnosis.verdict import MARGIN
from ..inputs.plan import CheckPlan
from ..scoring.noise import MAX_ERROR, TOLERANCE
from ..scoring.places import Places

_Z = 3.0  # standard errors by which a step must be off
_RISE, _BASELINE = 2.0, 5  # a step is bad with this many times the error of so many steps before it
_LEAST_TOKENS = 30  # for a standard error to be trusted in 16 bits


class _Sums(NamedTuple):
    """`places.SUMS`."""

    tokens: float
    total: float
    absolute: float
    square: float
    unit: float

    def spread(self, total: float) -> float:
        """The standard error of a sum of the errors, or of their sizes."""
        return math.sqrt(max(self.square - total**2 / self.tokens, 0))


def add_steps(report: dict[str, Any], plan: CheckPlan, places: Places, exact: bool) -> None:
    """Add `steps` and `first_bad_step`. `exact` says that the dtype is float32.

    Where there are a trainer's logprobs, they are what the sampler's are held against: training moves both
    sides away from any one checkpoint.
    """
    sums = {name: [_Sums(*row) for row in table.tolist()] for name, table in places.sums.items()}
    faults: list[str | None] = [None] * len(plan.files)
    series = "direct" if "direct" in sums else "sampler"
    if len(plan.files) > 1:
        faults = _faults(sums[series], exact, 2 if series == "direct" else 1)
        if not any(faults) and plan.model and report["verdict"] == "mismatch":
            series, faults = "sampler", _faults(sums["sampler"], exact, 1)

    report["steps"] = []
    for index, file in enumerate(plan.files):
        row = {"file": file.name, "name": plan.short_name(index), "step": file.step}
        row["tokens"] = int(sums["sampler"][index].tokens)
        for prefix, name in (("", "sampler"), ("trainer_", "direct")):
            one = sums[name][index] if name in sums else None
            values: Any = [None] * 3
            if one and one.tokens:
                values = one.total / one.tokens, one.absolute / one.tokens, places.largest[name][index].item()
            keys = (f"{prefix}{key}_error" for key in ("mean", "mean_abs", "max_abs"))
            row |= dict(zip(keys, values, strict=True))
        report["steps"].append(row | {"bad": faults[index]})

    first = next((index for index, fault in enumerate(faults) if fault), None)
    report["first_bad_step"] = None
    if first is not None:
        summary = _describe(report["steps"], first, series)
        report["first_bad_step"] = report["steps"][first] | {"summary": summary}
        if report["verdict"] == "match":
            reason = "The errors pass for rounding over all the files, but not in each. Check the bad one."
            report |= {"verdict": "inconclusive", "reason": reason}


def _faults(steps: list[_Sums], exact: bool, sides: int) -> list[str | None]:
    """For each step "rose", "large", "biased" or None. `sides` counts the logprobs that are rounded."""
    faults: list[str | None] = []
    steady: list[_Sums] = []
    for step in steps:
        fault = None
        if step.tokens >= (1 if exact else _LEAST_TOKENS):
            least = step.absolute - _Z * step.spread(step.absolute)
            # A token whose logit is rounded up is drawn more often. That shifts the mean by variance / 2.
            bias = min(abs(step.total), abs(step.total + step.square / 2)) - _Z * step.spread(step.total)
            if steady and least > TOLERANCE * step.tokens and least > _RISE * _level(steady) * step.unit:
                fault = "rose"
            elif least > (1 if exact else MAX_ERROR * math.sqrt(sides)) * step.unit:
                fault = "large"
            elif bias > MARGIN * step.tokens:
                fault = "biased"
            steady = steady if fault == "rose" else [*steady, step][-_BASELINE:]
        faults.append(fault)
    return faults


def _level(steps: list[_Sums]) -> float:
    """Their mean |error|, in units of rounding."""
    return sum(step.absolute for step in steps) / sum(step.unit for step in steps)


def _describe(steps: list[dict[str, Any]], first: int, series: str) -> str:
    prefix, what = ("trainer_", "trainer - sampler") if series == "direct" else ("", "ours - sampler")

    def named(row: dict[str, Any]) -> str:
        return row["name"] if row["step"] is None else f"{row['step']} ({row['name']})"

    row = steps[first]
    key, measure = ("mean_error", what) if row["bad"] == "biased" else ("mean_abs_error", f"|{what}|")
    earlier = [one[prefix + key] for one in steps[:first] if one[prefix + key] is not None]
    before = f"up from {earlier[-1]:.2g}" if row["bad"] == "rose" else "more than rounding gives"
    text = f"{named(row)}, where the mean {measure} is {row[prefix + key]:.2g}, {before}."
    rose = next((one for one in steps if one["bad"] == "rose"), row)
    if rose is not row:
        text += f" The error at least doubles at {named(rose)}."
    if later := [bool(one["bad"]) for one in steps[first + 1 :]]:
        text += f" Bad after it: {sum(later):,} of {len(later):,}."
    return text


def error_map(plan: CheckPlan, places: Places, exact: bool) -> dict[str, Any]:
    """For each series, rows of cells. A cell is how many `edges` its RMS error reaches, or -1."""
    sums = _Sums(*places.sums["sampler"].sum(0).tolist())
    base = sums.unit / sums.tokens
    edges = [TOLERANCE * 10**n if exact else float(f"{0.5 * base * 2**n:.1g}") for n in range(5)]
    levels = {}
    for name in ("sampler", "trainer") if plan.model else ("direct",):
        if name in places.cells:
            count, square = places.cells[name].unbind(1)
            reached = sum((square / count).sqrt() >= edge for edge in edges)
            levels[name] = reached.where(count > 0, -1).view(places.shape).tolist()  # type: ignore[union-attr]
    starts = [(file.first, file.step) for file in plan.files]
    return {
        "levels": levels,
        "edges": edges,
        "rollouts": places.rollouts,
        "longest": places.longest,
        "files": starts,
    }
