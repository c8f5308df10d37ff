"""Find where a side's errors lie: in which rollouts, from which position, or at the ends of turns.

Every test asks whether some tokens' winsorised errors have a larger mean than rounding allows. They are
bounded, so Hoeffding's inequality gives the odds whatever their distribution, in the form that `chernoff`
computes. In float32 a token is simply wrong or right, and rounding allows no wrong one.
"""

from __future__ import annotations

import dataclasses
import heapq
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..experiments.rounding import spread_sample, uncertain_sizes
from ..inputs.plan import CheckPlan
from ..scoring.noise import ABSURD, ALLOWANCE, LOCAL_ALARM, TOLERANCE, Noise, Rounding, chernoff
from ..scoring.traces import Trace, Traces
from .shapes import MAX_LINES, Zeros

MAX_SUBJECTS = 8
"""The rollouts that are kept for a closer look."""

_EDGES = (1, 2, 4, 8)  # the numbers of tokens that are tried at a completion's start, and at a turn's ends
_WINDOW = 64  # tokens, over which a rollout's errors are summed to find where they begin
_LEAST_TOKENS = 4  # fewer show no agreement
_NEARLY_ALL = 0.8  # a fault in this share of the rollouts is taken to be in all
_SCATTERED = 0.15  # the share of rollouts that must agree, for the suspects to stand among sound ones
_ROLLOUT_ALLOWANCE = 1.5  # times rounding's level: rollouts differ more than a file's parts do
_MOST_ALLOWANCE = 2.5  # and where that level is only assumed
_NOMINAL_ALLOWANCE = 1.5  # in place of ALLOWANCE, for one part of a file against the rest, with no level
_FLOORS = {True: 0.75, False: 0.4}  # the share of a measured or an assumed level that any part is allowed
_SOUND_BEFORE = 1.4  # times rounding's level: the most that the tokens before an onset may have
_SOON, _MOSTLY = 24, 0.6  # in float32, this share of so many tokens after an onset are wrong
_FILTER_MOVES, _WIDENED = (
    3,
    0.25,
)  # a size of a filter's effect that is clear, and how often rounding undoes it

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
    """By default, of a side with no error."""

    rollouts: int = 0
    suspects: int = 0  # rollouts whose own errors are too large
    places: Sequence[tuple[int, int, int]] = ()  # the first of them: rollout, line and label
    earliest: list[Trace] = dataclasses.field(default_factory=list)  # of the suspects
    worst: list[Trace] = dataclasses.field(
        default_factory=list
    )  # of the suspects, or of all if there is none
    worst_whole: list[Trace] = dataclasses.field(default_factory=list)  # the same, uncut
    rest_agree: bool = True  # most of the other rollouts have errors no larger than rounding's
    scattered: bool = False  # many rollouts agree, and they stand among the suspects
    share_wrong: float = 0.0  # in float32, of the uncertain tokens
    exact_starts: int = 0  # rollouts whose first uncertain tokens are all within a unit of noise
    onset: Region | None = None  # agreement before it, and none after
    edge: Region | None = None
    zeros_at_ends: str | None = None  # what was counted, if ends have too many exact zeros
    zero_places: tuple[tuple[int, int], ...] = ()

    @property
    def alarmed(self) -> bool:
        return bool(self.suspects or self.onset or self.edge or self.zeros_at_ends)

    @property
    def partial(self) -> bool:
        """Whether the fault is in some rollouts only, and not merely clearest in them."""
        return 0 < self.suspects < _NEARLY_ALL * self.rollouts and self.rest_agree

    def lines(self, labels: Sequence[int] = ()) -> tuple[tuple[int, int], ...]:
        """The line and number of the first suspect rollouts, of those with these settings."""
        return tuple((line, number) for number, line, label in self.places if not labels or label in labels)

    def counted(self, plan: CheckPlan) -> str:
        """As in "at least 3 of 12 rollouts (lines 2, 5 and 9)". A slight fault may hide in the others."""
        first = self.lines()[:4]
        listed = plan.where(first) + ", among others" * (self.suspects > len(first))
        if not self.rest_agree:
            return f"most of the {self.rollouts:,} rollouts (most clearly {listed})"
        bound = "at least " if self.suspects < self.rollouts else ""
        return f"{bound}{self.suspects:,} of {self.rollouts:,} rollouts ({listed})"


def survey(plan: CheckPlan, traces: Traces, side: str, rounding: Rounding) -> Survey:
    """One pass over the traces, in memory that does not grow with their number."""
    noise, zeros = traces.noise, Zeros(traces.noise)
    rates = noise.rates(rounding) * _rollout_allowance(traces, side, rounding)
    alarm = LOCAL_ALARM + math.log(3 * traces.count)  # Bonferroni's correction, for three tests of each
    profiles: dict[str, Tensor] = {}
    ranked: list[tuple[bool, float, int, Trace]] = []
    earliest: list[Trace] = []
    places: list[tuple[int, int, int]] = []
    first_suspect: dict[int, int] = {}  # by file, as is the next
    last_agreeing: dict[int, int] = {}
    rollouts = suspects = agreeing = high = exact_starts = 0
    for trace in traces.of(side):
        zeros.add(trace)
        tally = _tally(trace, rounding)
        for name, at in trace.coordinates.items():
            profiles[name] = _added(profiles.get(name), at[trace.shared :], tally[trace.shared :])
        count, *sums = tally.sum(0)[:3].tolist()
        if not count:
            continue
        exact_starts += bool((trace.sizes[trace.uncertain][:_LEAST_TOKENS] < 1).all())
        number, file = trace.one.rollout, plan.file_of(trace.one.rollout)
        nats = max(chernoff(sums, count, rates).max().item(), _unfiltered(trace))
        suspect = nats > alarm or bool(((trace.ours - trace.theirs).abs() > ABSURD * trace.unit).any())
        rollouts, suspects = rollouts + 1, suspects + suspect
        ranked = heapq.nlargest(MAX_SUBJECTS, [*ranked, (suspect, nats + sums[0] / count, -number, trace)])
        if suspect:
            places = heapq.nsmallest(MAX_LINES, [*places, (number, trace.one.line, trace.one.stated.label)])
            earliest = heapq.nsmallest(3, [*earliest, trace], key=lambda one: one.one.rollout)
            first_suspect[file] = min(number, first_suspect.get(file, number))
            continue
        high += noise.seems_high(trace.sizes[trace.uncertain], rounding)
        if count >= _LEAST_TOKENS and sums[0] <= count * ALLOWANCE * noise.rates(rounding)[0]:
            agreeing, last_agreeing[file] = agreeing + 1, max(number, last_agreeing.get(file, 0))
    total = profiles["turn"].sum(0)
    among = any(last_agreeing.get(file, 0) > number for file, number in first_suspect.items())
    worst = [trace for suspect, *_, trace in ranked if suspect or not suspects]
    rest_agree = high <= (rollouts - suspects) / 2
    return Survey(
        rollouts=rollouts,
        suspects=suspects,
        places=places,
        earliest=[focused(trace, rounding) for trace in earliest],
        worst=[focused(trace, rounding) for trace in worst],
        worst_whole=worst,
        rest_agree=rest_agree,
        exact_starts=exact_starts,
        scattered=among and rest_agree and agreeing >= _SCATTERED * rollouts,
        share_wrong=(total[1] / total[0].clamp(min=1)).item(),
        onset=_onset(profiles, rounding, noise),
        edge=_edge(profiles, rounding, noise),
        zeros_at_ends=zeros.at_ends(),
        zero_places=tuple(zeros.places),
    )


def _rollout_allowance(traces: Traces, side: str, rounding: Rounding) -> float:
    """How many times rounding's level a sound rollout may have: rollouts differ more than a file's parts.
    Where the level is only assumed, the file's own median error shows how far off that could be."""
    if rounding.measured or traces.noise.is_float32:
        return _ROLLOUT_ALLOWANCE
    median = uncertain_sizes(spread_sample(traces, side)).median().nan_to_num(math.inf)
    return (4 * median / rounding.level).clamp(1, _MOST_ALLOWANCE).item()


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
    return torch.cat([trace.noise.tally(trace.sizes, trace.uncertain, rounding), same[:, None]], 1)


def _added(profile: Tensor | None, at: Tensor, tally: Tensor) -> Tensor:
    profile = tally.new_zeros((_EDGES[-1] + 1, 4)) if profile is None else profile
    if len(at) and (lacking := int(at.max()) + 1 - len(profile)) > 0:
        profile = torch.cat([profile, profile.new_zeros((lacking, 4))])
    return profile.index_add_(0, at, tally)


def _unfiltered(trace: Trace) -> float:
    """A sign test, on the tokens that the filters move far: whether the side has their unfiltered logprobs.
    Rounding gives that only where it widens a kept set, which is allowed for one such token in four."""
    if trace.noise.is_float32:
        return 0.0
    ours, bare, theirs = map(trace.noise.stabilise, (trace.ours, trace.unfiltered, trace.theirs))
    moved = ((ours - bare).abs() > _FILTER_MOVES * trace.unit) & ~theirs.isnan()
    nearer = moved & (2 * (theirs - bare).abs() < (theirs - ours).abs())
    return chernoff(nearer.sum(), moved.sum(), _WIDENED).item()


def _excess(inside: Tensor, outside: Tensor, rounding: Rounding, noise: Noise) -> float:
    """The evidence, in nats, that the tokens of one tally have larger errors than those of another."""
    rates = noise.rates(rounding)
    # A side that shares our kernels has no error at all until some number is first rounded the other way.
    reference = (outside[1:3] + outside[3] * rates) / outside[0].clamp(min=1)
    floor = _FLOORS[rounding.measured]
    allowance = ALLOWANCE if rounding.measured else _NOMINAL_ALLOWANCE
    limit = (reference.maximum(floor * rates) * allowance).clamp(max=0.99)
    nats = chernoff(inside[1:3], inside[0], limit)
    nats[0] /= _DISPERSION if rounding.measured else 1
    return nats.max().item()


def _onset(profiles: dict[str, Tensor], rounding: Rounding, noise: Noise) -> Region | None:
    """A change-point test: the split that explains the most variance, corrected for the splits tried."""
    splits = []
    for name in ("turn", "position", "index"):  # of equally good ones, the first is taken
        before = profiles[name].cumsum(0) - profiles[name]
        after = profiles[name].sum(0) - before
        rise = (after[:, 1] / after[:, 0] - before[:, 1] / before[:, 0]).clamp(min=0)
        variance = (before[:, 0] * after[:, 0] * rise.square()).nan_to_num(0) * (profiles[name][:, 0] > 0)
        at = int((variance * (before[:, 1] == 0 if noise.is_float32 else 1)).argmax())
        splits.append((round(variance[at].item(), 6), Region(name, at), before[at], after[at]))
    _, region, before, after = max(splits, key=lambda split: split[0])
    tries = 2 * sum(int((profiles[split[1].coordinate][:, 0] > 0).sum()) for split in splits)
    if before[0] < _LEAST_TOKENS or _excess(after, before, rounding, noise) < LOCAL_ALARM + math.log(tries):
        return None
    if noise.is_float32:  # rollouts that each go wrong at a place of their own have no common onset
        soon = profiles[region.coordinate][region.start :].cumsum(0)
        soon = soon[min(int((soon[:, 0] < _SOON).sum()), len(soon) - 1)]
        return region if not before[1] and min(soon[1] / soon[0], after[1] / after[0]) > _MOSTLY else None
    return region if before[1] / before[0] <= _SOUND_BEFORE * noise.rates(rounding)[0] else None


def _edge(profiles: dict[str, Tensor], rounding: Rounding, noise: Noise) -> Region | None:
    """The first tokens of completions, or the first or last of turns, against all the others."""
    tests = []
    for name in ("index", "after_start", "before_end"):
        for width in _EDGES:
            inside, outside = profiles[name][:width].sum(0), profiles[name][width:].sum(0)
            if outside[0] >= _LEAST_TOKENS and not (noise.is_float32 and (outside[1] or inside[1] < 2)):
                tests.append((_excess(inside, outside, rounding, noise), Region(name, 0, width)))
    nats, region = max(tests, key=lambda test: test[0], default=(0.0, None))
    return region if nats > LOCAL_ALARM + math.log(6 * len(_EDGES)) else None
