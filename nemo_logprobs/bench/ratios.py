"""Ratios between the results of one run."""

from __future__ import annotations

from .records import Result


def rival(result: Result, contender: str, results: list[Result]) -> Result | None:
    """Another contender's result on the same logits, under the same setting if it takes one."""
    same = (r for r in results if r.case == result.case and r.setting in (result.setting, None))
    return next((r for r in same if r.contender == contender), None)


def time_ratio(a: Result | None, b: Result | None, allocator: str = "default") -> float | None:
    if a and b and allocator in a.time and allocator in b.time:
        return a.time[allocator].median_ms / b.time[allocator].median_ms
    return None


def ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a is not None and b else None


def speed_up(result: Result, results: list[Result], allocator: str | None = None) -> float | None:
    """Over the fastest contender that it is `against`. By default, with the last allocator that timed it."""
    allocator = allocator or next(reversed(result.time), "default")
    ratios = [time_ratio(rival(result, name, results), result, allocator) for name in result.against]
    return min(filter(None, ratios)) if ratios and all(ratios) else None
