"""Faults that the shape of the errors gives away, with no further forward pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..scoring.noise import FLOAT32_NOISE, GROSS, LOCAL_ALARM, TOLERANCE, Noise, chernoff
from ..scoring.table import Table
from ..scoring.traces import UNCERTAIN, Trace

MAX_SLIDE, _AFTER_SLIDE = 3, 48  # places, and the tokens on which a slide is judged
_REMEMBERED = 4096  # zeros at ends, among which the repeated ones are found
_FAR = 1.5  # in units of bfloat16's noise: about four times rounding's mean error
_BEYOND_LOGITS = 256  # in those units, 1.5 times the top logit: a mask's error, and not another expert's
_ENDS = (
    "the last token of a completion",
    "the first token of a completion",
    "the last token of a turn",
    "the first token of a turn",
)


class Zeros:
    """Counts of exact zeros where our logprob is not 0: at each kind of end, and inside turns."""

    def __init__(self) -> None:
        self.counts = torch.zeros((len(_ENDS) + 1, 2, 2), dtype=torch.float64)  # place, [any, far], [0s, all]
        self.others = 0  # tokens that are wrong in another way
        self.places: list[tuple[int, int]] = []
        self._exact = False
        self._seen: set[int] = set()

    def add(self, trace: Trace) -> None:
        self._exact, at = trace.noise.exact, trace.coordinates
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
        self.others += int(((trace.sizes > FLOAT32_NOISE) & ~padding).sum()) if self._exact else 2
        if (padding & known & (first | last)).any():
            self.places = sorted([*self.places, trace.place], key=lambda place: place[1])[:32]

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
        rates = rates.maximum(rates.new_tensor([1e-30] * 2 if self._exact else [0.02, 0.002]))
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
    straight = (trace.ours - theirs).abs().clamp(max=2)
    padded = torch.nn.functional.pad(trace.ours, (MAX_SLIDE, MAX_SLIDE), value=math.nan)
    slid = (padded.unfold(0, count, 1) - theirs).abs().clamp(max=2)  # [shifts, tokens]
    gains = (straight - slid).nan_to_num(0)
    row, start = divmod(int(gains.flip(1).cumsum(1).flip(1).argmax()), count)
    span = slice(start, start + _AFTER_SLIDE)
    known = ~(straight - slid[row])[span].isnan()
    before, after = (errors[span][known].mean().item() for errors in (straight, slid[row]))
    if known.sum() < 6 or not after < 0.75 * before:
        return None
    series = torch.stack([theirs, trace.ours, padded[row : row + count]])[:, span][:, known]
    ranks = (series[:, :, None] - series[:, None]).sign().sum(2)
    in_place, aligned = ranks.corrcoef()[0, 1:].nan_to_num(0).tolist()
    if aligned < max(in_place, 0) + 0.25:
        return None
    nats = -(len(series[0]) - 2) / 2 * math.log(max(1 - aligned**2, 1e-3))
    return Slide(trace, start, MAX_SLIDE - row, nats - math.log(2 * MAX_SLIDE), before, after)


def derails(trace: Trace, far: float) -> int | None:
    """The index in `token_ids` of the first token that is off by `far` units, if some agree before it and
    the rest are off by half a nat on average. Another context would show from the first token."""
    if not len(off := (trace.sizes > far).nonzero()):
        return None
    start = int(off[0])
    rest = (trace.ours - trace.theirs)[start:].abs().clamp(max=2)
    sharp = start >= 3 and trace.uncertain[:start].sum() >= 2 and len(rest) >= 6 and rest.nanmean() > 0.5
    return int(trace.coordinates["index"][start]) if sharp else None


def like_flips(traces: Sequence[Trace]) -> bool:
    """Whether these 16-bit rollouts agree but for a few tokens, as when rounding flips a router. A flip also
    moves the later tokens a little, and as far in any dtype, so they are judged by bfloat16's noise."""
    if not traces or traces[0].noise.exact:
        return False
    finer = torch.finfo(torch.bfloat16).eps / torch.finfo(getattr(torch, traces[0].noise.dtype)).eps
    sizes = torch.cat([trace.sizes[trace.uncertain] for trace in traces]) / finer
    return bool((sizes > _FAR).sum() <= len(traces) + len(sizes) / 5 and (sizes < _BEYOND_LOGITS).all())


def largest_at_the_start(traces: Sequence[Trace]) -> float | None:
    """How many times the errors of completions' first 6 tokens are those from the 16th on, if clearly more.
    These are geometric means, of errors in log-odds."""
    odds = Noise("bfloat16").stabilise
    index = torch.cat([trace.coordinates["index"][trace.uncertain] for trace in traces])
    sizes = torch.cat([(odds(x.ours) - odds(x.theirs)).abs()[x.uncertain] for x in traces])
    logs = sizes.clamp(min=sizes.nanmedian().item() / 10 + 1e-9).log()
    early, late = logs[index < 6], logs[index >= 16]
    if min(len(early), len(late)) < 6:
        return None
    gap, error = early.mean() - late.mean(), (early.var() / len(early) + late.var() / len(late)).sqrt()
    return gap.exp().item() if gap > math.log(2) and gap > 3 * error else None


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
        if weights @ cosines > 3.3 * (weights @ weights / 2).sqrt():  # chance: 1 in 1,000, for the two dtypes
            return True
    return False
