"""Faults that the shape of the errors gives away, with no further forward pass."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..scoring.noise import (
    BFLOAT16,
    FLOAT32_NOISE,
    GROSS,
    LOCAL_ALARM,
    NEVER,
    TOLERANCE,
    UNCERTAIN,
    Z_CLEAR,
    Noise,
    chernoff,
)
from ..scoring.table import Table
from ..scoring.traces import Trace

MAX_SLIDE, _AFTER_SLIDE = 3, 48  # places, and the tokens on which a slide is judged
_REMEMBERED = 4096  # zeros at ends, among which the repeated ones are found
_FAR = 1.5  # in units of bfloat16's noise: about four times rounding's mean error
_FEW_FAR = 0.2  # the share of uncertain tokens that flips put that far off, or half of it of all tokens
_BEYOND_LOGITS = 256  # in those units, 1.5 times the top logit: a mask's error, and not another expert's
MAX_LINES = 32  # the affected lines that are listed
_ZERO_RATES = (0.02, 0.002)  # in 16 bits, how often a flip at a filter's edge zeroes any token, or a far one
_LARGEST = 2  # nats: a larger error counts as this, so that one token does not decide an alignment
_LEAST_TOKENS = 6  # for any mean or correlation below
_ALIGNED_ERROR, _ALIGNED_GAIN = 0.75, 0.25  # an alignment leaves under this share, and adds this correlation
DERAILED = 0.5  # nats: the mean error after other tokens, far more than an update of the weights gives
_EARLY, _LATE = 6, 16  # a completion's start ends at the first index, and its later part begins at the second
_LEAST_SLIDE_NATS = 3  # the evidence that a file's slides need between them
_LEAST_STEP = math.log(2)  # an update changes a rollout's typical error by more than this factor's log
_LEAST_PAIRS, _REPEATED_TOKENS = (
    4,
    8,
)  # repeats are judged on so many pairs, among each rollout's first tokens
_VARY, _REPEAT = 0.5, 0.1  # repeats differ by over the first share of their error, or by under the second
_Z_RAYLEIGH = 3.3  # a chance of 1 in 1,000, for the two dtypes together
_ENDS = (
    "the last token of a completion",
    "the first token of a completion",
    "the last token of a turn",
    "the first token of a turn",
)


class Zeros:
    """Counts of exact zeros where our logprob is not 0: at each kind of end, and inside turns."""

    def __init__(self, noise: Noise) -> None:
        self.counts = torch.zeros((len(_ENDS) + 1, 2, 2), dtype=torch.float64)  # place, [any, far], [0s, all]
        self.others = 0  # tokens that are wrong in another way
        self.places: list[tuple[int, int]] = []
        self._is_float32 = noise.is_float32
        self._seen: set[int] = set()

    def add(self, trace: Trace) -> None:
        at = trace.coordinates
        zero, first, last = trace.theirs == 0, at["after_start"] == 0, at["before_end"] == 0
        known = (trace.ours < UNCERTAIN) & ~trace.theirs.isnan()
        padding = _padding(zero, first, last, at["turn"]) if (zero & known).any() else torch.zeros_like(zero)
        inner = ~padding & (zero | ~(first | last))
        final, opening = at["turn"] == at["turn"][-1], at["turn"] == 1
        places = torch.stack([*(x & ~inner for x in (last & final, first & opening, last, first)), inner])
        kinds = torch.stack([known, known & (trace.ours < -GROSS * trace.unit)])
        if not trace.one.copied:
            fresh = ~self._repeated(trace, padding & known & (first | last))
            tokens = (places[:, None] & kinds & fresh).double()
            self.counts += torch.stack([tokens @ zero.double(), tokens.sum(2)], 2)
        self.others += int(((trace.sizes > FLOAT32_NOISE) & ~padding).sum()) if self._is_float32 else 2
        if (padding & known & (first | last)).any():
            self.places = sorted([*self.places, trace.place], key=lambda place: place[1])[:MAX_LINES]

    def _repeated(self, trace: Trace, zeros: Tensor) -> Tensor:
        """Those of these zeros that an earlier rollout had, at the same token in the same context. One flip
        at a filter's edge gives such a zero to a whole group."""
        if len(self._seen) > _REMEMBERED:
            self._seen.clear()
        repeated = torch.zeros_like(zeros)
        for token in zeros.nonzero()[:, 0].tolist():
            key = hash(tuple(trace.one.ids[: trace.one.compared[token] + 1]))
            repeated[token] = key in self._seen
            self._seen.add(key)
        return repeated

    def at_ends(self) -> str | None:
        """A binomial test of each kind of end against the inside, where a filter's edge also gives zeros.
        Returns what was counted, in words."""
        ends, inner = self.counts[:-1], self.counts[-1]
        rates = 2 * (inner[:, 0] + min(self.others, 2) / 2) / inner[:, 1].clamp(min=1)
        rates = rates.maximum(rates.new_tensor((NEVER, NEVER) if self._is_float32 else _ZERO_RATES))
        nats = chernoff(ends[..., 0], ends[..., 1], rates.clamp(max=0.99)).amax(1)
        if nats.max() <= LOCAL_ALARM + math.log(2 * len(_ENDS)):
            return None
        end = int(nats.argmax())
        zeros, total = ends[end, 0].long().tolist()
        return f"At {_ENDS[end]}, {zeros:,} of the {total:,} logprobs that should be below 0 are exactly 0"


def _padding(zero: Tensor, first: Tensor, last: Tensor, turn: Tensor) -> Tensor:
    """The runs of zeros that touch one end of a turn. A turn of nothing but zeros is another fault."""
    changes = (zero[1:] != zero[:-1]) | (turn[1:] != turn[:-1])
    run = torch.cat([changes.new_zeros(1), changes]).cumsum(0)
    return zero & (torch.isin(run, run[first]) != torch.isin(run, run[last]))


class Slide(NamedTuple):
    """From the token at `start` on, the side has our logprob of the token `shift` places before."""

    trace: Trace
    start: int
    shift: int
    nats: float  # the evidence in their rank correlation, less the cost of having chosen the shift
    before: float  # the mean errors there, as they stand and once aligned
    after: float


def slide(trace: Trace) -> Slide | None:
    """The best alignment with one gap, if it is clearly better than none. The values cannot agree exactly
    after the gap, since the two sequences then differ in their contexts."""
    theirs, count = trace.theirs, len(trace.theirs)
    straight = (trace.ours - theirs).abs().clamp(max=_LARGEST)
    padded = torch.nn.functional.pad(trace.ours, (MAX_SLIDE, MAX_SLIDE), value=math.nan)
    slid = (padded.unfold(0, count, 1) - theirs).abs().clamp(max=_LARGEST)  # [shifts, tokens]
    gains = (straight - slid).nan_to_num(0)
    row, start = divmod(int(gains.flip(1).cumsum(1).flip(1).argmax()), count)
    span = slice(start, start + _AFTER_SLIDE)
    known = ~(straight - slid[row])[span].isnan()
    before, after = (errors[span][known].mean().item() for errors in (straight, slid[row]))
    if known.sum() < _LEAST_TOKENS or not after < _ALIGNED_ERROR * before:
        return None
    series = torch.stack([theirs, trace.ours, padded[row : row + count]])[:, span][:, known]
    ranks = (series[:, :, None] - series[:, None]).sign().sum(2)
    in_place, aligned = ranks.corrcoef()[0, 1:].nan_to_num(0).tolist()
    if aligned < max(in_place, 0) + _ALIGNED_GAIN:
        return None
    nats = -(len(series[0]) - 2) / 2 * math.log(max(1 - aligned**2, 1e-3))
    return Slide(trace, start, MAX_SLIDE - row, nats - math.log(2 * MAX_SLIDE), before, after)


def slides(traces: Sequence[Trace]) -> list[Slide]:
    """The slides of these rollouts, if half of them have one."""
    found = [one for one in map(slide, traces) if one]
    convincing = 2 * len(found) >= len(traces) and sum(one.nats for one in found) >= _LEAST_SLIDE_NATS
    return found if convincing else []


def derails(trace: Trace, far: float) -> int | None:
    """The index in `token_ids` of the first token that is off by `far` units, if some agree before it and
    the rest are off by half a nat on average. Another context would show from the first token."""
    if not len(off := (trace.sizes > far).nonzero()):
        return None
    start = int(off[0])
    rest = (trace.ours - trace.theirs)[start:].abs().clamp(max=_LARGEST)
    agrees_first = start >= 3 and trace.uncertain[:start].sum() >= 2
    sharp = agrees_first and len(rest) >= _LEAST_TOKENS and rest.nanmean() > DERAILED
    return int(trace.coordinates["index"][start]) if sharp else None


def like_flips(traces: Sequence[Trace]) -> bool:
    """Whether these 16-bit rollouts agree but for a few tokens, as when rounding flips a router. A flip also
    moves the later tokens a little, and as far in any dtype, so they are judged by bfloat16's noise."""
    if not traces or traces[0].noise.is_float32:
        return False
    finer = torch.finfo(torch.bfloat16).eps / torch.finfo(getattr(torch, traces[0].noise.dtype)).eps
    sizes = torch.cat([trace.sizes[trace.uncertain] for trace in traces]) / finer
    few = max(_FEW_FAR * len(sizes), _FEW_FAR / 2 * sum(len(trace.sizes) for trace in traces))
    return bool((sizes > _FAR).sum() <= len(traces) + few and (sizes < _BEYOND_LOGITS).all())


def log_errors(traces: Sequence[Trace]) -> list[Tensor]:
    """For each trace, the logs of its uncertain tokens' absolute errors in log-odds. Errors far below the
    median count alike: how near to 0 an error happens to be means nothing."""
    odds = BFLOAT16.stabilise
    sizes = [(odds(x.ours) - odds(x.theirs)).abs()[x.uncertain] for x in traces]
    floor = torch.cat(sizes).nanmedian().item() / 10 + 1e-9
    return [size.clamp(min=floor).log() for size in sizes]


class Start(NamedTuple):
    times: float  # the geometric mean of the completions' early errors, over that of their later ones
    error: float  # the mean of the early ones


def largest_at_the_start(traces: Sequence[Trace]) -> Start | None:
    """None unless the early errors are clearly more than twice the later ones."""
    index = torch.cat([trace.coordinates["index"][trace.uncertain] for trace in traces])
    logs = torch.cat(log_errors(traces))
    early, late = logs[index < _EARLY], logs[index >= _LATE]
    if min(len(early), len(late)) < _LEAST_TOKENS:
        return None
    gap, error = early.mean() - late.mean(), (early.var() / len(early) + late.var() / len(late)).sqrt()
    if gap <= math.log(2) or gap <= Z_CLEAR * error:
        return None
    errors = torch.cat([(trace.ours - trace.theirs)[trace.uncertain] for trace in traces])
    return Start(gap.exp().item(), errors[index < _EARLY].abs().mean().item())


class Steps(NamedTuple):
    """Each rollout's error steps the same way, at a token of its own."""

    trace: Trace  # the clearest,
    at: int  # and where in its `token_ids` it steps
    before: float  # the mean errors over all the rollouts
    after: float


def steps(traces: Sequence[Trace]) -> Steps | None:
    """A likelihood ratio on the errors' logs: a change point for each rollout, against the best one that they
    all share, and against errors that fade smoothly from the start, as another prompt's do."""
    traces = [trace for trace in traces if trace.uncertain.sum() >= 2 * _LEAST_TOKENS]
    if len(traces) < 2:
        return None
    logs = [x - x.mean() for x in log_errors(traces)]
    squares, tokens = sum(x.square().sum().item() for x in logs), sum(map(len, logs))

    # [splits] for each rollout: the root of the sum of squares that a step explains, positive for a rise.
    rises = []
    for x in logs:
        before = torch.arange(1, len(x))
        rises.append(-x.cumsum(0)[:-1] * (len(x) / (before * (len(x) - before))).sqrt())
    sign = 1 if sum(x.max() ** 2 - x.min() ** 2 for x in rises) > 0 else -1
    gains = [(sign * x).clamp(min=0).square() for x in rises]

    shared = []
    for name in ("index", "position"):
        places = [trace.coordinates[name][trace.uncertain] for trace in traces]
        splits = torch.cat(places).unique()
        total = torch.zeros(len(splits), dtype=torch.float64)
        for at, gain in zip(places, gains, strict=True):
            total += torch.nn.functional.pad(gain, (1, 1))[torch.searchsorted(at, splits)]
        shared.append(total.max().item())
    fades = [trace.coordinates["index"][trace.uncertain].double().log1p() for trace in traces]
    fade = torch.cat([x - x.mean() for x in fades])
    shared.append(((fade @ torch.cat(logs)).square() / (fade @ fade)).item())

    # Each change point is unknown, so its likelihood is averaged over the places where it could be.
    variance = max(squares - sum(gain.max().item() for gain in gains), NEVER) / (tokens - 3 * len(logs))
    own = sum((gain / (2 * variance)).logsumexp(0).item() - math.log(len(gain)) for gain in gains)
    if own - max(shared) / (2 * variance) < LOCAL_ALARM:
        return None
    starts = [int(gain.argmax()) + 1 for gain in gains]
    errors = [(trace.ours - trace.theirs)[trace.uncertain].abs().clamp(max=_LARGEST) for trace in traces]
    earlier = torch.cat([x[:start] for x, start in zip(errors, starts, strict=True)]).mean().item()
    later = torch.cat([x[start:] for x, start in zip(errors, starts, strict=True)]).mean().item()
    if later > DERAILED or abs(math.log(max(later, NEVER) / max(earlier, NEVER))) < _LEAST_STEP:
        return None
    clearest = max(range(len(traces)), key=lambda number: gains[number].max())
    trace = traces[clearest]
    return Steps(trace, int(trace.coordinates["index"][trace.uncertain][starts[clearest]]), earlier, later)


class Repeats(NamedTuple):
    """Of the tokens that an earlier rollout has too, after the same context, as in a group."""

    pairs: int
    gap: float  # the mean difference between the side's two logprobs
    error: float  # and the mean error of those

    @property
    def vary(self) -> bool:
        return self.pairs >= _LEAST_PAIRS and self.gap > _VARY * self.error > TOLERANCE

    @property
    def agree(self) -> bool:
        return self.pairs >= _LEAST_PAIRS and self.gap < _REPEAT * self.error


def repeats(traces: Iterable[Trace]) -> Repeats:
    seen: dict[int, tuple[float, float]] = {}
    pairs, gap, error = 0, 0.0, 0.0
    for trace in traces:
        if len(seen) > _REMEMBERED:
            seen.clear()
        one = trace.one
        for token in trace.uncertain[:_REPEATED_TOKENS].nonzero()[:, 0].tolist() if not one.copied else ():
            key = hash((one.stated.label, *one.ids[: one.compared[token] + 1]))
            ours, theirs = trace.ours[token].item(), trace.theirs[token].item()
            if key in seen:  # without a model "ours" is the other side, whose own variation does not count
                moved = abs(theirs - seen[key][1]) - abs(ours - seen[key][0])
                pairs, gap = pairs + 1, gap + min(max(moved, 0), _LARGEST)
                error += min(abs(ours - theirs), _LARGEST)
            seen[key] = ours, theirs
    return Repeats(pairs, gap / max(pairs, 1), error / max(pairs, 1))


def rounded_to_16_bits(table: Table, side: str) -> bool:
    """Whether a side's logprobs have the shape that 16-bit rounding leaves, in sketched float32 rows.

    Rounded logits differ by a whole number of ulps. Where a token and one rival share nearly all the mass,
    its log-odds give that difference, so its phase on the grid of ulps is near 0. Other weights give any
    phase. This is a Rayleigh test, in which each row is weighted by how well its phase is known.
    """
    theirs, ours, temperature = table[side], table.reported.double(), table.reported_temperature
    used = (theirs.maximum(ours) < UNCERTAIN) & ((ours - theirs).abs() > TOLERANCE / 10)
    for dtype in (torch.bfloat16, torch.float16):  # as from a log_softmax in 16 bits
        if used.sum() >= 8 and (theirs.to(dtype) == theirs.float())[used].all():
            return True
    target, (first, second) = table.target_logits[:, 1].double(), table.logits[:, :2].double().T
    rival = second.where((target - first).abs() < TOLERANCE, first)
    our_odds, their_odds = (x - (-x.expm1()).log() for x in (ours, theirs))
    unknown = (1 - ((rival - target) / temperature + our_odds).exp()).abs()  # the others' share of the rest
    change = temperature * (their_odds - our_odds)
    spread = 1.5 * change[used].abs().median() if used.any() else 0
    for dtype in (torch.bfloat16, torch.float16):
        ulp = torch.finfo(dtype).eps * target.abs().minimum(rival.abs()).log2().floor().exp2()
        weights = (-2 * (math.pi * unknown * spread / ulp).square()).exp()
        cosines = (2 * math.pi * (target - rival + change) / ulp).cos()
        weights, cosines = (x[used].nan_to_num(0) for x in (weights, cosines))
        if weights @ cosines > _Z_RAYLEIGH * (weights @ weights / 2).sqrt():
            return True
    return False
