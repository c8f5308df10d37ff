"""A row of logits in about 2 kB, from which its logprobs under any other settings can be had.

A sketch lists the likeliest tokens, then the likeliest of the rest that a penalty would touch, and then bins
of all the others, the tail. Each of these is an atom: a logit, and the number of tokens that have it.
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
from ...sampling import OFF, Sampling, setting
from .score import LogitRows
from .table import Table

NEUTRAL = OFF | PENALTIES
"""The numbers that a hypothesis may change, each with the value that does nothing."""

LIKELIEST, SEEN, BINS = 112, 48, 40
_STEPS, _DEPTH = 64, 32  # the tail is counted in 64ths, down to 32 below the last token listed
_SIGNS = torch.tensor([-1, 0, 1])
_TAIL_ERROR = 0.005  # the share of the tail's mass by which its bins may be wrong
_BLOCK = 32  # rows, so that the passes over them stay in the cache


def sketch(rows: LogitRows, scored: Table) -> Table:
    """Run on every rank. It adds to what `score` gave for these rows."""
    claim, tokens = rows.claim, scored["token_near"].to(rows.logits.device)
    logits = rows.edit(dataclasses.replace(claim.edits, **PENALTIES))  # type: ignore[arg-type]
    top = top_logprobs(logits, min(LIKELIEST, rows.place["vocab_size"]), **rows.place)
    offset = rows.largest(logits)[:, None] - top.logprobs[:, :1]
    floor = top.logprobs[:, -1:].maximum(top.logprobs[:, :1] - 1e4)
    seen_ids = _seen_ids(rows)
    targets, others = gather_logprobs(logits, torch.cat([tokens, seen_ids], 1), **rows.place).tensor_split(
        [3], 1
    )
    others, order = others.where(others < floor, -math.inf).sort(1, descending=True)
    seen_ids, seen_logprobs = seen_ids.gather(1, order[:, :SEEN]), others[:, :SEEN]
    unlisted = (others[:, SEEN:] - floor).exp().sum(1)
    listed, ids = (
        torch.cat([top.logprobs, seen_logprobs], 1) + offset,
        torch.cat([top.ids, seen_ids, tokens], 1),
    )
    means, counts = _tail(rows, logits, listed, floor + offset)
    seen, repeats = _occurrences(rows.history, ids, rows.place["vocab_size"])
    tail = (counts * (means - floor - offset).exp()).sum(1)
    table = {
        "logits": torch.cat([listed, means], 1),
        "counts": torch.cat([listed.isfinite().float(), counts], 1),
        "floor": floor + offset,
        "seen_in_tail": (unlisted / tail).nan_to_num(0, 0),
        "target_logits": targets + offset,
        "seen": seen,
        "repeats": repeats,
    }
    known = {Sampling(temperature=claim.reported.temperature or 1.0): scored["unfiltered"]}
    known |= {claim.drawn: scored["recomputed"]} if claim.reports_drawn and not claim.edits else {}
    tempered = Sampling(temperature=claim.drawn.temperature or 1.0)
    for name, sampling in {"raw": Sampling(), "tempered": tempered, "unedited": claim.drawn}.items():
        table[name] = known[sampling] if sampling in known else rows.score(rows.logits, sampling).logprobs
    declared = {name: float(setting(claim.drawn, name)) for name in OFF}
    declared |= {name: getattr(claim.edits, name) for name in PENALTIES}
    declared["temperature"] = declared["temperature"] or 1.0
    flags = {name: getattr(claim.drawn, name) for name in ("min_p_last", "keep_top_k_ties")}
    flags["reports_drawn"] = claim.reports_drawn
    table |= {
        name: torch.full((len(logits),), value, dtype=torch.float64) for name, value in declared.items()
    }
    table |= {name: torch.full((len(logits),), value) for name, value in flags.items()}
    return scored | {name: column.cpu() for name, column in table.items()}


def _seen_ids(rows: LogitRows) -> Tensor:
    """The tokens that have occurred before each row, padded to SEEN or more."""
    history = rows.history
    occurring = history.ids[int(history.prompt.min()) : int(history.end.max())].unique()
    ids = torch.cat([occurring, occurring.new_full((SEEN,), NO_TOKEN)]).expand(len(rows.targets), -1)
    return ids.where(_occurrences(history, ids, rows.place["vocab_size"])[0], NO_TOKEN)


def _tail(rows: LogitRows, logits: Tensor, listed: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """The bins of the tokens that are not listed, which widen with depth: a logit for each, and its count."""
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
    return floor + (masses / counts).log().where(counts > 0, -depth[starts]).nan_to_num(0), counts.clamp(
        min=0
    )


def _occurrences(history: History, tokens: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Whether each token has occurred before its row, and how often in the output."""
    length = len(history.ids)
    ids = history.ids.where(history.ids >= 0, vocab_size)
    keys = (ids * length + torch.arange(length, device=ids.device)).sort().values
    prompt, output, end = (torch.searchsorted(keys, tokens * length + at[:, None]) for at in history[1:])
    return end > prompt, (end - output).float()


class Prediction(NamedTuple):
    """Each row's logprob under a hypothesis."""

    logprobs: (
        Tensor  # [rows, 3]: with the kept set as narrow as rounding could leave it, as it is, and as wide
    )
    slack: Tensor  # [rows]: how far the sketch itself may be off


class Sketches:
    """The sketches of some rows. `margin` is how far rounding may move each row's logits."""

    def __init__(self, table: Table, margin: Tensor) -> None:
        self.table, self.margin = table, margin[:, None].float()
        self._ordered: dict[tuple[float | None, ...], tuple[Tensor, ...]] = {}
        self._weighed: tuple[object, tuple[Tensor, ...]] = None, ()

    def predict(self, change: Mapping[str, float], target: int = 1) -> Prediction:
        """With the declared settings but for `change`, for one of each row's three tokens.

        Beside the names in NEUTRAL, `change` may switch on "twice" (the temperature), "swap" (min-p's place)
        and "recompute" (the kept sets that the file has).
        """
        value = {name: self._column(name, change) for name in NEUTRAL}
        temperature = value["temperature"] ** (2 if change.get("twice") else 1)
        penalties = tuple(change.get(name) for name in PENALTIES)
        if penalties not in self._ordered:  # the declared ones, which most hypotheses share, and the latest
            self._ordered = {key: x for key, x in self._ordered.items() if set(key) == {None}}
            self._ordered[penalties] = self._order(value)
        depths, counts, places, targets, floor, error = self._ordered[penalties]
        if self._weighed[0] != (key := (penalties, change.get("temperature"), change.get("twice"))):
            weights = (depths / -temperature).clamp_(min=-60).exp_()
            self._weighed = key, (weights, (weights * counts).cumsum(1))
        weights, masses = self._weighed[1]

        def atom(column: Tensor, reach: Tensor) -> Tensor:
            return torch.searchsorted(column, reach).clamp_(max=column.shape[1] - 1)

        def mass_of(size: Tensor) -> Tensor:
            at = atom(places, size)
            return masses.gather(1, at) - (places.gather(1, at) - size) * weights.gather(1, at)

        def down_to(depth: Tensor) -> Tensor:
            return places.gather(1, (torch.searchsorted(depths, depth, right=True) - 1).clamp_(min=0))

        everything, top_k, top_p, min_p = places[:, -1:], value["top_k"], value["top_p"], value["min_p"]
        listed = down_to(floor + 1e-5)
        tail = 1 - mass_of(listed) / masses[:, -1:]
        sway = _SIGNS * self.margin

        size = top_k.where(top_k > 0, everything).minimum(everything).expand(-1, 3).contiguous()
        ties = self.table["keep_top_k_ties"][:, None] & (size < listed) & (_SIGNS >= 0)
        size = down_to(depths.gather(1, atom(places, size)) + sway * (self.margin > 0.01)).where(ties, size)
        likely = down_to(sway - temperature * min_p.log())
        last = self.table["min_p_last"][:, None] ^ bool(change.get("swap"))
        size = size.where(last, size.minimum(likely))
        doubt = _SIGNS * error * tail * (size > listed)
        need = ((top_p.logit() + sway / temperature).sigmoid() + doubt) * mass_of(size)
        at = atom(masses, need)
        enough = places.gather(1, at) - ((masses.gather(1, at) - need) / weights.gather(1, at)).floor()
        size = size.minimum(enough.where(top_p < 1, size)).minimum(likely).clamp_(min=1)
        if not change.get("recompute"):
            replayed = self.table["kept_size"][:, None]
            size = size.where(replayed == 0, replayed.float().minimum(everything))

        depth, mass, edge = targets[:, target, None], mass_of(size), atom(places, size)
        z = depth / -temperature
        inside = (depth <= depths.gather(1, edge) + 1e-5) | (size == everything)
        in_bins = (mass - mass_of(size.minimum(listed)))[:, 1] / mass[:, 1]
        slack = error[:, 0] * in_bins + (in_bins > 0) * (weights.gather(1, edge) / mass)[:, 1]
        return Prediction(z - mass.where(inside, mass + z.exp()).log(), slack)

    def _column(self, name: str, change: Mapping[str, float]) -> Tensor:
        declared = self.table[name][:, None].float()
        return torch.full_like(declared, change[name]) if name in change else declared

    def _order(self, value: Table) -> tuple[Tensor, ...]:
        """After the penalties, as depths below the top: the atoms, with their counts and places; the targets;
        and the start of the tail, with the share of its mass that may be wrong."""
        table, (repetition, presence, frequency) = self.table, (value[name] for name in PENALTIES)
        x, repeats = torch.cat([table["logits"][:, :-BINS], table["target_logits"]], 1), table["repeats"]
        if (penalised := (repetition != 1) | (presence != 0) | (frequency != 0)).any():
            x = (x / repetition).where(x > 0, x * repetition).where(table["seen"], x)
            x -= frequency * repeats + presence * repeats.sign()
        logits, order = torch.cat([x[:, :-3], table["logits"][:, -BINS:]], 1).sort(1, descending=True)
        top, counts = logits[:, :1], table["counts"].gather(1, order)
        error = _TAIL_ERROR + penalised * table["seen_in_tail"][:, None]
        return top - logits, counts, counts.cumsum(1), top - x[:, -3:], top - table["floor"], error
