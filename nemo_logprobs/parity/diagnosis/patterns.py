"""Findings that follow from where the errors lie. They need no model."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..inputs.plan import CheckPlan
from ..scoring.noise import LOCAL_ALARM
from ..scoring.traces import Trace
from .diagnose import Finding
from .shapes import slide
from .survey import Region, Survey

_FROM = {"position": "position {} (counting the prompt)", "index": "token_ids[{}]", "turn": "turn {}"}
_LENGTHS = ("window", "position", "chunk")  # in the names of a config's values that an onset may equal


def places(found: Survey, labels: Sequence[int] = ()) -> tuple[tuple[int, int], ...]:
    """The first suspect rollouts, of those with these settings."""
    return tuple((line, number) for number, line, label in found.places if not labels or label in labels)


def counted(plan: CheckPlan, found: Survey) -> str:
    """As in "3 of 12 rollouts (lines 2, 5 and 9)"."""
    first = places(found)[:4]
    listed = plan.where(first) + ", among others" * (found.suspects > len(first))
    return f"{found.suspects:,} of {found.rollouts:,} rollouts ({listed})"


def mean_error(traces: Sequence[Trace], region: Region | None = None, inside: bool = True) -> float:
    errors = ((x.ours - x.theirs)[region.mask(x) == inside] if region else x.ours - x.theirs for x in traces)
    return torch.cat(list(errors)).abs().clamp(max=1e4).nanmean().nan_to_num().item()


def zeroed(plan: CheckPlan, found: Survey) -> Finding | None:
    if (count := found.zeros.at_ends()) is None:
        return None
    lines = tuple(found.zeros.places)
    return Finding(cause="zeroed", places=lines, basis=f"{count}, first on {plan.where(lines[:4])}.")


def retokenized(plan: CheckPlan, found: Survey) -> Finding | None:
    """Half of the worst rollouts must slide. If each does so from its start, the values are just shifted."""
    slides = [one for one in map(slide, found.worst if found.suspects else ()) if one]
    nats = sum(one.nats for one in slides)
    if not slides or 2 * len(slides) < len(found.worst) or nats < 3:
        return None
    clearest = max(slides, key=lambda one: one.nats)
    index, distance = int(clearest.trace.coordinates["index"][clearest.start]), abs(clearest.shift)
    way = f"{distance} place{'s' * (distance > 1)} {'late' if clearest.shift > 0 else 'early'}"
    basis = (
        f"It strikes {counted(plan, found)}. On {plan.where([clearest.trace.place])} the logprobs are {way} "
        f"from token_ids[{index}], and aligning them cuts the error from {clearest.before:.2g} to "
        f"{clearest.after:.2g}."
    )
    common: dict[str, Any] = {"places": places(found), "basis": basis, "confirmed": nats > LOCAL_ALARM}
    if statistics.median(one.start for one in slides) <= 1:
        return Finding(cause="shifted", fitted={"shift": clearest.shift}, **common)
    return Finding(cause="retokenized", onset={"index": index}, **common)


def from_a_position(
    plan: CheckPlan, onset: Region, subjects: Sequence[Trace], config: Mapping[str, Any]
) -> Finding:
    lines = tuple(sorted((trace.place for trace in subjects), key=lambda place: place[1]))
    before, after = (mean_error(subjects, onset, inside) for inside in (False, True))
    basis = (
        f"On {plan.where(lines[:4])}, where it is worst, the mean error is {before:.2g} before "
        f"{_FROM[onset.coordinate].format(onset.start)} and {after:.2g} from there on."
    )
    # A token is predicted at the position before its own. In 16 bits the onset is only an estimate.
    starts = [int(trace.coordinates["position"][onset.mask(trace)][0]) for trace in subjects]
    reach = 3 if subjects[0].noise.exact else max(min(starts) // 8, 3)
    equal = [f"{name} is {x}" for name, x in _lengths(config) if abs(min(starts) - 1 - x) <= reach]
    basis += f" The model's {' and '.join(dict.fromkeys(equal))}." if equal else ""
    return Finding(cause="position", places=lines, basis=basis, onset={onset.coordinate: onset.start})


def _lengths(config: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _lengths(value)
        elif type(value) is int and any(word in str(name) for word in _LENGTHS) and "layer" not in str(name):
            yield name, value


def at_an_edge(plan: CheckPlan, edge: Region, subjects: Sequence[Trace]) -> Finding:
    lines = tuple(sorted((trace.place for trace in subjects), key=lambda place: place[1]))
    end = "last" if edge.coordinate == "before_end" else "first"
    tokens = f"the {end} token" if edge.stop == 1 else f"the {end} {edge.stop} tokens"
    part = "completion" if edge.coordinate == "index" else "turn"
    basis = (
        f"On {plan.where(lines[:4])}, where it is worst, the mean error is "
        f"{mean_error(subjects, edge):.2g} at {tokens} of a {part}."
    )
    # Another prompt would move every token a little, which float32 would show.
    if edge.coordinate == "index" and not subjects[0].noise.exact:
        return Finding(cause="prompt", places=lines, basis=basis)
    return Finding(cause="unexplained", remarks=("ends",), places=lines, basis=basis)
