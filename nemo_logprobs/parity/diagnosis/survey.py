"""Find where a side's errors lie: in which rollouts, from which position, or at the ends of turns.

Every test asks whether some tokens' winsorised errors have a larger mean than rounding allows. They are
bounded, so Hoeffding's inequality gives the odds whatever their distribution, in the form that `chernoff`
computes. In float32 a token is simply wrong or right, and rounding allows no wrong one.
"""

from __future__ import annotations

import dataclasses
import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..experiments.rounding import ALLOWANCE, Rounding, spread_sample, uncertain_sizes
from ..inputs.plan import CheckPlan
from ..scoring.noise import ABSURD, FLOAT32_NOISE, LOCAL_ALARM, TOLERANCE, chernoff
from ..scoring.traces import Trace, Traces
from .shapes import Zeros

MAX_LINES, MAX_SUBJECTS = 32, 8
"""The affected lines that are listed, and the rollouts that are kept for a closer look."""

_EDGES = (1, 2, 4, 8)  # the numbers of tokens that are tried at a completion's start, and at a turn's ends
_WINDOW = 64  # tokens, over which a rollout's errors are summed to find where they begin
_NEVER = 1e-30  # the rate of wrong tokens in float32

_DISPERSION = 0.4
"""The bound allows for errors that are all 0 or at the cap. Under the lower cap, rounding's have about this
share of that variance. It is used only where a paired test against measured rounding follows."""


class Region(NamedTuple):
    """The tokens whose coordinate, a key of `Trace.coordinates`, is in [start, stop)."""

    coordinate: str
    start: int
    stop: float = math.inf

    def mask(self, trace: Trace) -> Tensor:
        at = trace.coordinates[self.coordinate]
        return (at >= self.start) & (at < self.stop)


@dataclasses.dataclass(kw_only=True)
class Survey:
    rollouts: int
    suspects: int  # rollouts whose own errors are too large
    places: list[tuple[int, int, int]]  # the first of them: rollout, line and label
    earliest: list[Trace]  # of the suspects
    worst: list[Trace]  # of the suspects, or of all if there is none
    scattered: bool  # many rollouts agree, and they stand among the suspects
    share_wrong: float  # in float32, of the uncertain tokens
    onset: Region | None  # agreement before it, and none after
    edge: Region | None
    zeros: Zeros

    @property
    def alarmed(self) -> bool:
        return bool(self.suspects or self.onset or self.edge or self.zeros.at_ends())

    @property
    def partial(self) -> bool:
        return 0 < self.suspects < 0.8 * self.rollouts


def survey(plan: CheckPlan, traces: Traces, side: str, rounding: Rounding) -> Survey:
    """One pass over the traces, in memory that does not grow with their number."""
    exact, zeros = traces.noise.exact, Zeros()
    rates = _rates(rounding, exact) * _rollout_allowance(traces, side, rounding)
    alarm = LOCAL_ALARM + math.log(3 * traces.count)  # Bonferroni's correction, for three tests of each
    profiles: dict[str, Tensor] = {}
    ranked: list[tuple[bool, float, int, Trace]] = []
    earliest: list[Trace] = []
    places: list[tuple[int, int, int]] = []
    first_suspect: dict[int, int] = {}  # by file, as is the next
    last_agreeing: dict[int, int] = {}
    rollouts = suspects = agreeing = 0
    for trace in traces.of(side):
        zeros.add(trace)
        tally = _tally(trace, rounding)
        for name, at in trace.coordinates.items():
            profiles[name] = _added(profiles.get(name), at[trace.shared :], tally[trace.shared :])
        count, *sums = tally.sum(0)[:3].tolist()
        if not count:
            continue
        number, file = trace.one.rollout, plan.file_of(trace.one.rollout)
        nats = max(chernoff(sums, count, rates).max().item(), _unfiltered(trace))
        suspect = nats > alarm or bool(((trace.ours - trace.theirs).abs() > ABSURD * trace.unit).any())
        rollouts, suspects = rollouts + 1, suspects + suspect
        ranked = heapq.nlargest(MAX_SUBJECTS, [*ranked, (suspect, nats + sums[0] / count, -number, trace)])
        if suspect:
            places = heapq.nsmallest(MAX_LINES, [*places, (number, trace.one.line, trace.one.claim.label)])
            earliest = heapq.nsmallest(3, [*earliest, trace], key=lambda one: one.one.rollout)
            first_suspect[file] = min(number, first_suspect.get(file, number))
        elif count >= 4 and sums[0] <= count * ALLOWANCE * _rates(rounding, exact)[0]:
            agreeing, last_agreeing[file] = agreeing + 1, max(number, last_agreeing.get(file, 0))
    total = profiles["turn"].sum(0)
    among = any(last_agreeing.get(file, 0) > number for file, number in first_suspect.items())
    return Survey(
        rollouts=rollouts,
        suspects=suspects,
        places=places,
        earliest=[focused(trace, rounding) for trace in earliest],
        worst=[focused(trace, rounding) for suspect, *_, trace in ranked if suspect or not suspects],
        scattered=among and agreeing >= 0.15 * rollouts,
        share_wrong=(total[1] / total[0].clamp(min=1)).item(),
        onset=_onset(profiles, rounding, exact),
        edge=_edge(profiles, rounding, exact),
        zeros=zeros,
    )


def _rollout_allowance(traces: Traces, side: str, rounding: Rounding) -> float:
    """How many times rounding's level a sound rollout may have: rollouts differ more than a file's parts.
    Where the level is only assumed, the file's own median error shows how far off that could be."""
    if rounding.measured or traces.noise.exact:
        return 1.5
    median = uncertain_sizes(spread_sample(traces, side, pilot=False)).median().nan_to_num(math.inf)
    return (4 * median / rounding.level).clamp(1, 2.5).item()


def worst_in(region: Region, traces: Iterable[Trace], rounding: Rounding) -> list[Trace]:
    """The rollouts with the most error in a region, cut a little way into it."""

    def error(trace: Trace) -> float:
        return _tally(trace, rounding)[region.mask(trace), 1].sum().item()

    def cut(trace: Trace) -> Trace:
        return trace.cut(int(region.mask(trace).nonzero()[: 2 * _WINDOW][-1]) + 1)

    return [cut(trace) for trace in heapq.nlargest(MAX_SUBJECTS, traces, key=error) if error(trace)]


def focused(trace: Trace, rounding: Rounding) -> Trace:
    """The rollout up to a little past where its errors begin, so that experiments on it are cheap."""
    if len(trace.sizes) <= 2 * _WINDOW:
        return trace
    sums = _tally(trace, rounding)[:, 1:3].sum(1).unfold(0, _WINDOW, 1).sum(1)
    return trace.cut(int((sums >= 0.7 * sums.max()).nonzero()[0]) + 2 * _WINDOW)


def _tally(trace: Trace, rounding: Rounding) -> Tensor:
    """[tokens, 4]: whether it counts, its error as a share of each cap, and whether it has none at all."""
    same = trace.uncertain & ((trace.ours - trace.theirs).abs() < TOLERANCE)
    if trace.noise.exact:
        wrong = trace.sizes > FLOAT32_NOISE
        return torch.stack([trace.uncertain | wrong, wrong, wrong, same], 1).double()
    shares = rounding.capped(trace.sizes) / rounding.caps * trace.uncertain[:, None]
    return torch.cat([trace.uncertain[:, None], shares, same[:, None]], 1)


def _rates(rounding: Rounding, exact: bool) -> Tensor:
    return torch.full_like(rounding.levels, _NEVER) if exact else rounding.levels / rounding.caps


def _added(profile: Tensor | None, at: Tensor, tally: Tensor) -> Tensor:
    profile = tally.new_zeros((_EDGES[-1] + 1, 4)) if profile is None else profile
    if len(at) and (lacking := int(at.max()) + 1 - len(profile)) > 0:
        profile = torch.cat([profile, profile.new_zeros((lacking, 4))])
    return profile.index_add_(0, at, tally)


def _unfiltered(trace: Trace) -> float:
    """A sign test, on the tokens that the filters move far: whether the side has their unfiltered logprobs.
    Rounding gives that only where it widens a kept set, which is allowed for one such token in four."""
    if trace.noise.exact:
        return 0.0
    ours, bare, theirs = map(trace.noise.stabilise, (trace.ours, trace.unfiltered, trace.theirs))
    moved = ((ours - bare).abs() > 3 * trace.unit) & ~theirs.isnan()
    nearer = moved & (2 * (theirs - bare).abs() < (theirs - ours).abs())
    return chernoff(nearer.sum(), moved.sum(), 0.25).item()


def _excess(inside: Tensor, outside: Tensor, rounding: Rounding, exact: bool) -> float:
    """The evidence, in nats, that the tokens of one tally have larger errors than those of another."""
    rates = _rates(rounding, exact)
    # A side that shares our kernels has no error at all until some number is first rounded the other way.
    reference = (outside[1:3] + outside[3] * rates) / outside[0].clamp(min=1)
    floor, allowance = (0.75, ALLOWANCE) if rounding.measured else (0.4, 1.5)
    limit = (reference.maximum(floor * rates) * allowance).clamp(max=0.99)
    nats = chernoff(inside[1:3], inside[0], limit)
    nats[0] /= _DISPERSION if rounding.measured else 1
    return nats.max().item()


def _onset(profiles: dict[str, Tensor], rounding: Rounding, exact: bool) -> Region | None:
    """A change-point test: the split that explains the most variance, corrected for the splits tried."""
    splits = []
    for name in ("turn", "position", "index"):  # of equally good ones, the first is taken
        before = profiles[name].cumsum(0) - profiles[name]
        after = profiles[name].sum(0) - before
        rise = (after[:, 1] / after[:, 0] - before[:, 1] / before[:, 0]).clamp(min=0)
        variance = (before[:, 0] * after[:, 0] * rise.square()).nan_to_num(0) * (profiles[name][:, 0] > 0)
        at = int((variance * (before[:, 1] == 0 if exact else 1)).argmax())
        splits.append((round(variance[at].item(), 6), Region(name, at), before[at], after[at]))
    _, region, before, after = max(splits, key=lambda split: split[0])
    tries = 2 * sum(int((profiles[split[1].coordinate][:, 0] > 0).sum()) for split in splits)
    if before[0] < 4 or _excess(after, before, rounding, exact) < LOCAL_ALARM + math.log(tries):
        return None
    if exact:  # rollouts that each go wrong at a place of their own have no common onset
        soon = profiles[region.coordinate][region.start :].cumsum(0)
        soon = soon[min(int((soon[:, 0] < 24).sum()), len(soon) - 1)]
        return region if not before[1] and min(soon[1] / soon[0], after[1] / after[0]) > 0.6 else None
    return region if before[1] / before[0] <= 1.4 * _rates(rounding, exact)[0] else None


def _edge(profiles: dict[str, Tensor], rounding: Rounding, exact: bool) -> Region | None:
    """The first tokens of completions, or the first or last of turns, against all the others."""
    tests = []
    for name in ("index", "after_start", "before_end"):
        for width in _EDGES:
            inside, outside = profiles[name][:width].sum(0), profiles[name][width:].sum(0)
            if outside[0] >= 4 and not (exact and (outside[1] or inside[1] < 2)):
                tests.append((_excess(inside, outside, rounding, exact), Region(name, 0, width)))
    nats, region = max(tests, key=lambda test: test[0], default=(0.0, None))
    return region if nats > LOCAL_ALARM + math.log(6 * len(_EDGES)) else None
