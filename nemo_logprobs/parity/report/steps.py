"""The error in each file, which is usually a training step's, and the data of the page's map."""

from __future__ import annotations

from typing import Any

from ..evidence.steps import BadSteps
from ..inputs.plan import CheckPlan
from ..scoring.noise import TOLERANCE, Noise
from ..scoring.places import Places, Sums


def step_entries(plan: CheckPlan, places: Places, bad: BadSteps) -> dict[str, Any]:
    """The report's `steps` and `first_bad_step`."""
    sums = {name: places.by_file(name) for name in places.sums}
    steps = []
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
        steps.append(row | {"bad": bad.faults[index]})

    for index, fault in enumerate(bad.faults):
        if fault:
            first = steps[index] | {"summary": _describe(steps, index, bad.series)}
            return {"steps": steps, "first_bad_step": first}
    return {"steps": steps, "first_bad_step": None}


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


def error_map(plan: CheckPlan, places: Places, noise: Noise) -> dict[str, Any]:
    """For each series, rows of cells. A cell is how many `edges` its RMS error reaches, or -1."""
    sums = Sums(*places.sums["sampler"].sum(0).tolist())
    base = sums.unit / sums.tokens
    edges = [TOLERANCE * 10**n if noise.is_float32 else float(f"{0.5 * base * 2**n:.1g}") for n in range(5)]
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
