"""A sketch compresses a row of logits to about 2 kB, from which any other settings' logprobs are estimated.

It lists the likeliest tokens, then the likeliest others that a penalty would touch, and keeps the rest, the
tail, as a histogram. Each entry is a logit and a count: 1 for a listed token, or the size of a bin.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import gather_logprobs, top_logprobs
from ...config.values import PENALTIES
from ...edits import History
from ...kept import NO_TOKEN
from ...sampling import Sampling
from ..inputs.plan import NEUTRAL
from .score import LogitRows
from .table import Table, map_columns

LIKELIEST, SEEN, BINS = 112, 48, 40
_STEPS, _DEPTH = 64, 32  # the tail is first counted in steps of 1/64 nat, to 32 nats below the floor
_SIGNS = torch.tensor([-1, 0, 1])  # rounding narrows a kept set, leaves it, or widens it
_TAIL_ERROR = 0.005  # the share of the tail's mass by which its bins may be wrong
_BLOCK = 32  # rows, so that the passes over them stay in the cache


def sketch(rows: LogitRows, scored: Table) -> Table:
    """`scored` with the sketch's columns added. Every rank runs this."""
    stated, tokens = rows.stated, scored.tokens_near.to(rows.logits.device)
    logits = rows.edit(dataclasses.replace(stated.edits, **PENALTIES))  # type: ignore[arg-type]
    top = top_logprobs(logits, min(LIKELIEST, rows.place["vocab_size"]), **rows.place)
    logsumexp = rows.max_logit(logits)[:, None] - top.logprobs[:, :1]  # turns logprobs back into logits
    floor = top.logprobs[:, -1:].maximum(top.logprobs[:, :1] - 1e4)
    seen_ids = _seen_ids(rows)
    gathered = gather_logprobs(logits, torch.cat([tokens, seen_ids], 1), **rows.place)
    targets, others = gathered.tensor_split([3], 1)
    others, order = others.where(others < floor, -math.inf).sort(1, descending=True)
    listed = torch.cat([top.logprobs, others[:, :SEEN]], 1) + logsumexp
    ids = torch.cat([top.ids, seen_ids.gather(1, order[:, :SEEN]), tokens], 1)
    means, counts = _tail(rows, logits, listed, floor + logsumexp)
    seen, repeats = _occurrences(rows.history, ids, rows.place["vocab_size"])
    late_bias = torch.zeros_like(repeats)
    if stated.edits.order == "sglang":  # its repetition penalty leaves out the prompt, and precedes the bias
        seen = repeats > 0
        if stated.edits.logit_bias:
            biased, biases = zip(*stated.edits.logit_bias, strict=True)
            by_id = late_bias.new_zeros(rows.place["vocab_size"])
            by_id[list(biased)] = by_id.new_tensor(biases)
            late_bias = by_id[ids]
    unlisted_seen_mass = (others[:, SEEN:] - floor).exp().sum(1)
    tail_mass = (counts * (means - floor - logsumexp).exp()).sum(1)

    def logprobs(sampling: Sampling) -> Tensor:
        if sampling == stated.drawn and stated.reports_drawn and not stated.edits:
            return scored.recomputed
        if sampling == Sampling(temperature=stated.reported.temperature or 1.0):
            return scored.unfiltered
        return rows.score(rows.logits, sampling).logprobs

    table = dataclasses.replace(
        scored,
        raw=logprobs(Sampling()),
        tempered=logprobs(Sampling(temperature=stated.drawn.temperature or 1.0)),
        unedited=logprobs(stated.drawn),
        logits=torch.cat([listed, means], 1),
        counts=torch.cat([listed.isfinite().float(), counts], 1),
        floor=floor + logsumexp,
        target_logits=targets + logsumexp,
        seen=seen,
        late_bias=late_bias,
        repeats=repeats,
        seen_in_tail=(unlisted_seen_mass / tail_mass).nan_to_num(0, 0),
    )
    return map_columns(Tensor.cpu, table)


def _seen_ids(rows: LogitRows) -> Tensor:
    """The tokens that have occurred before each row, padded to SEEN or more."""
    history = rows.history
    occurring = history.ids[int(history.prompt.min()) : int(history.end.max())].unique()
    ids = torch.cat([occurring, occurring.new_full((SEEN,), NO_TOKEN)]).expand(len(rows.targets), -1)
    return ids.where(_occurrences(history, ids, rows.place["vocab_size"])[0], NO_TOKEN)


def _tail(rows: LogitRows, logits: Tensor, listed: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """A histogram of the unlisted logits, in bins that widen downward: each bin's log-mean-exp and count."""
    last = _STEPS * _DEPTH

    def steps(x: Tensor, floor: Tensor) -> Tensor:
        return torch.add(floor * _STEPS + 0.5, x, alpha=-_STEPS).clamp_(0, last).long()

    fine = listed.new_zeros((len(logits), last + 1))
    for block, below, into in zip(*(x.split(_BLOCK) for x in (logits, floor, fine)), strict=True):
        into.scatter_add_(1, steps(block, below), into.new_ones(()).expand(block.shape))
    fine = rows.reduce(fine, dist.ReduceOp.SUM)
    fine = fine.scatter_add_(1, steps(listed, floor), -torch.ones_like(listed))[:, :last]

    depth = torch.arange(last, device=fine.device) / _STEPS
    bins = ((depth / _DEPTH).pow(2 / 3) * BINS).long()
    counts = fine.new_zeros((len(fine), BINS)).index_add_(1, bins, fine)
    masses = torch.zeros_like(counts).index_add_(1, bins, fine * (-depth).exp())
    starts = torch.searchsorted(bins, torch.arange(BINS, device=fine.device))
    means = (masses / counts).log().where(counts > 0, -depth[starts]).nan_to_num(0)
    return floor + means, counts.clamp(min=0)


def _occurrences(history: History, tokens: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Whether each token has occurred before its row, and how often in the output."""
    length = len(history.ids)
    ids = history.ids.where(history.ids >= 0, vocab_size)
    keys = (ids * length + torch.arange(length, device=ids.device)).sort().values
    prompt, output, end = (torch.searchsorted(keys, tokens * length + at[:, None]) for at in history[1:])
    return end > prompt, (end - output).float()


class Prediction(NamedTuple):
    """Each row's logprob under a hypothesis."""

    logprobs: Tensor  # [rows, 3]: for each of _SIGNS
    slack: Tensor  # [rows]: how far the sketch itself may be off


class _Ranked(NamedTuple):
    """A sketch after the penalties, likeliest entry first. A depth is the top logit minus another."""

    depths: Tensor
    counts: Tensor
    ranks: Tensor  # the running sum of `counts`
    target_depths: Tensor
    floor_depth: Tensor
    tail_error: Tensor  # the share of the tail's mass that may be wrong


class Sketches:
    """The sketches of some rows. `margin` is how far rounding may move each row's logits."""

    def __init__(self, table: Table, margin: Tensor) -> None:
        self.table, self.margin = table, margin[:, None].float()
        self._ranked: dict[tuple[float | None, ...], _Ranked] = {}
        self._weighed: tuple[object, tuple[Tensor, ...]] = None, ()

    def predict(self, change: Mapping[str, float], target: int = 1) -> Prediction:
        """The logprob of `tokens_near[:, target]`, with `change` applied to the stated settings.

        Its keys are those of NEUTRAL, and four switches: "twice" applies the temperature twice, "swap" moves
        min-p to the other side of top-k and top-p, "reorder" inverts `top_p_first`, and "recompute" ignores
        the file's kept sets.
        """
        value = {name: self._column(name, change) for name in NEUTRAL}
        temperature = value["temperature"] ** (2 if change.get("twice") else 1)
        penalties = tuple(change.get(name) for name in PENALTIES)
        if penalties not in self._ranked:  # cache the stated penalties and the latest others
            self._ranked = {key: x for key, x in self._ranked.items() if set(key) == {None}}
            self._ranked[penalties] = self._rank(value)
        depths, counts, ranks, targets, floor, error = self._ranked[penalties]
        if self._weighed[0] != (key := (penalties, change.get("temperature"), change.get("twice"))):
            weights = (depths / -temperature).clamp_(min=-60).exp_()
            self._weighed = key, (weights, (weights * counts).cumsum(1))
        weights, masses = self._weighed[1]

        def entry(column: Tensor, reach: Tensor) -> Tensor:
            return torch.searchsorted(column, reach).clamp_(max=column.shape[1] - 1)

        def mass_of(size: Tensor) -> Tensor:
            at = entry(ranks, size)
            return masses.gather(1, at) - (ranks.gather(1, at) - size) * weights.gather(1, at)

        def count_above(depth: Tensor) -> Tensor:
            return ranks.gather(1, (torch.searchsorted(depths, depth, right=True) - 1).clamp_(min=0))

        everything, top_k, top_p, min_p = ranks[:, -1:], value["top_k"], value["top_p"], value["min_p"]
        listed = count_above(floor + 1e-5)
        tail = 1 - mass_of(listed) / masses[:, -1:]
        nudge = _SIGNS * self.margin

        # A kept set is a prefix of the ranking, so each filter only lowers its size: [rows, 3].
        size = top_k.where(top_k > 0, everything).minimum(everything).expand(-1, 3).contiguous()
        ties = self.table.stated["keep_top_k_ties"][:, None] & (size < listed) & (_SIGNS >= 0)
        kth_depth = depths.gather(1, entry(ranks, size))
        size = count_above(kth_depth + nudge * (self.margin > 0.01)).where(ties, size)
        min_p_size = count_above(nudge - temperature * min_p.log())
        last = self.table.stated["min_p_last"][:, None] ^ bool(change.get("swap"))
        size = size.where(last, size.minimum(min_p_size))
        first = self.table.stated["top_p_first"][:, None] ^ bool(change.get("reorder"))
        measured = everything.where(first, size)  # the tokens of whose mass top-p takes its share
        bin_error = _SIGNS * error * tail * (measured > listed)
        goal = ((top_p.logit() + nudge / temperature).sigmoid() + bin_error) * mass_of(measured)
        at = entry(masses, goal)
        top_p_size = ranks.gather(1, at) - ((masses.gather(1, at) - goal) / weights.gather(1, at)).floor()
        size = size.minimum(top_p_size.where(top_p < 1, size)).minimum(min_p_size).clamp_(min=1)
        if not change.get("recompute"):
            replayed = self.table.kept_size[:, None]
            size = size.where(replayed == 0, replayed.float().minimum(everything))

        # A target outside the kept set is added to it, as `token_logprobs` does.
        depth, mass, edge = targets[:, target, None], mass_of(size), entry(ranks, size)
        z = depth / -temperature
        inside = (depth <= depths.gather(1, edge) + 1e-5) | (size == everything)
        in_bins = (mass - mass_of(size.minimum(listed)))[:, 1] / mass[:, 1]
        slack = error[:, 0] * in_bins + (in_bins > 0) * (weights.gather(1, edge) / mass)[:, 1]
        return Prediction(z - mass.where(inside, mass + z.exp()).log(), slack)

    def _column(self, name: str, change: Mapping[str, float]) -> Tensor:
        declared = self.table.stated[name][:, None].float()
        return torch.full_like(declared, change[name]) if name in change else declared

    def _rank(self, value: dict[str, Tensor]) -> _Ranked:
        table, (repetition, presence, frequency) = self.table, (value[name] for name in PENALTIES)
        x, repeats = torch.cat([table.logits[:, :-BINS], table.target_logits], 1), table.repeats
        if (penalised := (repetition != 1) | (presence != 0) | (frequency != 0)).any():
            subtracted = frequency * repeats + presence * repeats.sign()
            early = subtracted * table.sglang_edits[:, None]
            x = x - table.late_bias - early
            x = (x / repetition).where(x > 0, x * repetition).where(table.seen, x)
            x += table.late_bias - (subtracted - early)
        logits, order = torch.cat([x[:, :-3], table.logits[:, -BINS:]], 1).sort(1, descending=True)
        top, counts = logits[:, :1], table.counts.gather(1, order)
        error = _TAIL_ERROR + penalised * table.seen_in_tail[:, None]
        return _Ranked(top - logits, counts, counts.cumsum(1), top - x[:, -3:], top - table.floor, error)
