"""Search for the hypothesis of minimum description length: grids for filters, Gauss-Newton for the rest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence

import torch

from ...config.values import PENALTIES
from ..inputs.plan import NEUTRAL
from .hypotheses import (
    DRAWN,
    FILTERS,
    NO_FILTER,
    PARAMETER_COST,
    SIMPLEST_FIRST,
    Hypothesis,
    Likelihood,
    unfitted,
)

_GRIDS: dict[str, Sequence[float]] = {
    "temperature": (0.2, 0.5, 0.8, 0.97, 1.03, 1.25, 2.5),  # times the declared one
    "top_k": (1, 3, 5, 10, 20, 50, 100, 1000, 10000, 0),
    "top_p": (0.1, 0.5, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.98, 1),
    "min_p": (0, 0.001, 0.01, 0.02, 0.05, 0.1, 0.3, 0.9),
    "repetition_penalty": (0.98, 1, 1.02, 1.05, 1.1, 1.3),
    "presence_penalty": (-0.2, 0, 0.2),
    "frequency_penalty": (-0.05, 0, 0.05),
}
_LOWER_BOUNDS = {"temperature": 0.01, "repetition_penalty": 0.05}
_MAX_FITTED = 4
_PROMISING = 0.9  # the share of the error that may be left
_CREEPING = 0.03  # a step that moves the residuals by less than this share of their size leads nowhere
_ROUNDING_COST = 2  # nats: what a rounder value may lose
_ROUNDED_TEMPERATURE = 0.005  # and the share by which a rounder temperature may differ


def search(rows: Likelihood, null: Hypothesis, defaults: Mapping[str, float]) -> Hypothesis:
    """The best alternative to `null`. `defaults` are the checkpoint's settings."""
    length = rows.description_length
    gross = rows.noise.is_float32 or rows.spread(null) > 1 or not rows.fits(null)
    candidates = [h for h in unfitted(rows.table, defaults) if gross or h.cause != "shifted"]

    def best() -> Hypothesis:
        return min(candidates, key=length)

    if not rows.proves(best()):
        starts = [Hypothesis("none")]
        unfiltered = [h for h in candidates if h.cause == "unfiltered"]
        if any(gross or rows.loss(h) < rows.loss(null) for h in unfiltered):
            starts.append(Hypothesis("none", NO_FILTER | PENALTIES))
        starts += [Hypothesis("none", {"recompute": 1})] * bool(rows.table.kept_size.any())
        for start in starts:
            candidates += _extensions(rows, start, NEUTRAL if not start.change else ["temperature"])

    # Several wrong settings are worth a search only if one of them alone removes some of the error.
    promising = rows.fits(best()) or any(
        rows.mean_error(h) < _PROMISING * rows.mean_error(null)
        for h in (best(), *(h for h in candidates if h.fitted))
    )

    # A lower temperature can stand in for a lower top-p, so that pair is searched together.
    tempered = next((h for h in candidates if h.fitted == ("temperature",)), None)
    if promising and tempered and not rows.fits(best()):
        pairs = (_gauss_newton(rows, tempered.fit({"top_p": value})) for value in _GRIDS["top_p"])
        candidates += [h for h in [_polished(rows, min(pairs, key=rows.loss))] if h.fitted]

    # Forward selection: add one parameter at a time, while that shortens the description.
    grown = min((h for h in candidates if h.fitted), key=length, default=None)
    while promising and grown and len(grown.fitted) < _MAX_FITTED and length(grown) < rows.loss(null):
        others = () if rows.proves(best()) else NEUTRAL.keys() - grown.fitted
        more = min(_extensions(rows, grown, others), key=length, default=grown)
        more = _polished(rows, more) if length(more) < length(grown) else grown
        if not more.fitted or length(more) >= length(grown):
            break
        candidates.append(grown := more)

    if length(winner := best()) > rows.loss(null) and not gross:
        return winner
    # Of the hypotheses that give the winner's logprobs, name DRAWN, or else the earliest in SIMPLEST_FIRST.
    simple = [h for h in candidates if len(h.fitted) <= max(len(winner.fitted), 1)]
    same = [winner, *(h for h in simple if h.cause != winner.cause and not rows.moved(h, winner))]
    return min(same, key=lambda h: (h is not DRAWN and 1 + SIMPLEST_FIRST.index(h.cause), length(h)))


def _extensions(rows: Likelihood, start: Hypothesis, names: Container[str]) -> Iterator[Hypothesis]:
    """`start` with one more number fitted, for each of the names for which a coarse grid shows promise."""
    for name in (name for name in NEUTRAL if name in names):
        factor = rows.table.stated[name].mode().values.item() if name == "temperature" else 1
        declared = start.change.get(name, rows.table.stated[name])
        values = [factor * value for value in _GRIDS[name]] + [1.0] * (name == "temperature")
        options = [start.fit({name: value}) for value in values if torch.as_tensor(declared != value).any()]
        coarse = min(options, key=rows.loss)
        if rows.promises(coarse, start):
            fine = _refine_grid(rows, coarse, name, values)
            fine = fine if name in FILTERS else _gauss_newton(rows, fine)
            if (fine := _rounded(rows, fine)).fitted:
                yield fine


def _polished(rows: Likelihood, best: Hypothesis) -> Hypothesis:
    """Coordinate descent: each parameter is fitted again given the others, while that helps."""
    for _ in range(6):
        before, best = rows.loss(best), _gauss_newton(rows, best)
        for name in (name for name in best.fitted if name in FILTERS):
            coarse = min([best, *(best.fit({name: x}) for x in _GRIDS[name])], key=rows.loss)
            best = _refine_grid(rows, coarse, name, _GRIDS[name])
        if rows.loss(best) > before - 1 or not set(best.fitted) & set(FILTERS):
            break
    return _rounded(rows, best)


def _refine_grid(rows: Likelihood, best: Hypothesis, name: str, values: Sequence[float]) -> Hypothesis:
    """Ever finer grids. A filter's loss is a step function, so it has no useful gradient."""
    grid = sorted(x for x in values if x or name != "top_k")
    for _ in range(rows.grid_rounds if name in FILTERS else 1):
        if not (value := best.change[name]) and name == "top_k":
            break
        low = max((x for x in grid if x < value), default=value)
        high = min((x for x in grid if x > value), default=value)
        grid = [value + (end - value) * step / 4 for end in (low, high) for step in range(1, 5)]
        grid = [round(x) for x in grid] if name == "top_k" else grid
        best = min([best, *(best.fit({name: x}) for x in grid)], key=rows.loss)
    return best


def _gauss_newton(rows: Likelihood, best: Hypothesis) -> Hypothesis:
    """Fit the temperature and penalties jointly: iteratively reweighted, with finite differences."""
    names, current, step = [name for name in best.fitted if name not in FILTERS], best, 1e-3
    for _ in range(20 if names else 0):
        values = torch.tensor([current.change[name] for name in names], dtype=torch.float64)
        residuals, *nudged = (
            rows.residuals(current.fit({name: current.change[name] + nudge}))[:, 1].nan_to_num(0, 0, 0)
            for name, nudge in [(names[0], 0), *itertools.product(names, (step, -step))]
        )
        up, down = (torch.stack(nudged[i::2], 1) - residuals[:, None] for i in (0, 1))
        slopes = up.where(up.abs() < down.abs(), -down).double() / step  # the other may cross a step
        if not (live := slopes.any(1)).any():
            break
        scale = residuals[live].abs().median().clamp(min=1)
        weights = (1 + (residuals[live] / scale).square()).rsqrt()[:, None]
        inverse = torch.linalg.pinv(slopes[live] * weights, rtol=1e-6)
        move = inverse @ (residuals[live, None] * weights).double()
        least = values.new_tensor([_LOWER_BOUNDS.get(name, -100) for name in names])
        moved = (values - move[:, 0]).clamp(max=100).maximum(least)
        current = current.fit(dict(zip(names, moved.tolist(), strict=True)))
        best = min(best, current, key=rows.loss)
        if (moved - values).abs().max() < rows.precision:
            break
        # Stop early if a step barely moves the residuals: these parameters cannot explain them.
        creeping = (slopes[live] @ (moved - values)).abs().median() < _CREEPING * scale
        if rows.noise.is_float32 and creeping and best is not current:
            break
    return best


def _rounded(rows: Likelihood, best: Hypothesis) -> Hypothesis:
    """Drop each parameter that is not worth its cost, and round the rest to the fewest digits that fit."""

    def as_good(other: Hypothesis, nats: float) -> bool:
        return rows.proves(other) or rows.loss(other) <= rows.loss(best) + nats

    for name in best.fitted:
        value = best.change[name]
        slight = rows.is_slight(name, value)
        if slight or (len(best.fitted) > 1 and as_good(best.without(name), PARAMETER_COST)):
            best = best.without(name)
            continue
        magnitude = math.floor(math.log10(abs(value))) if value else 0
        values = [NEUTRAL[name], *(round(value, digits - magnitude) for digits in range(5))]
        if name == "temperature":  # any value may be the true one, so rounding must not cost accuracy
            values = [x for x in values if abs(x / value - 1) < _ROUNDED_TEMPERATURE]
        best = next((short for x in values if as_good(short := best.fit({name: x}), _ROUNDING_COST)), best)
    return best
