"""Run on every rank: the logprobs of some rows under each distribution that the file itself names."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import KeptSets, token_logprobs
from ...edits import Edits, History
from ...ops.processors import edited_rows
from ...result import TokenLogprobs
from ...sampling import IGNORE_INDEX, Sampling, setting
from ..inputs.plan import Claim
from .noise import MASS_MARGIN, MIN_P_MARGIN, Noise
from .table import SIDES, Table

RIVALS = {"colder": 0.7, "hotter": 1.3}
"""The tokens are tested against draws at these multiples of the temperature."""


@dataclasses.dataclass(frozen=True)
class LogitRows:
    """This rank's columns of the logits of some rows, which share a setting."""

    logits: Tensor
    place: dict[str, Any]  # `group`, `vocab_start` and `vocab_size`
    claim: Claim
    history: History
    targets: Tensor

    def select(self, rows: Tensor) -> LogitRows:
        rows = rows.to(self.logits.device)
        return LogitRows(
            self.logits[rows], self.place, self.claim, self.history.select(rows), self.targets[rows]
        )

    def edit(self, edits: Edits) -> Tensor:
        if not edits:
            return self.logits
        every_row = torch.arange(len(self.logits), device=self.logits.device)
        return edited_rows(self.logits, (every_row,), edits, self.history, self.place["vocab_start"])

    def score(self, logits: Tensor, sampling: Sampling, **options: Any) -> TokenLogprobs:
        return token_logprobs(logits, self.targets, sampling, **self.place, **options)

    def reduce(self, local: Tensor, op: Any) -> Tensor:
        if self.place["group"] is not None:
            dist.all_reduce(local, op, self.place["group"])
        return local

    def largest(self, logits: Tensor) -> Tensor:
        empty = logits.new_full((len(logits),), -math.inf)
        return self.reduce((logits.amax(1) if logits.shape[1] else empty).float(), dist.ReduceOp.MAX)


def score(rows: LogitRows, table: Table, kept: list[list[int]], noise: Noise) -> Table:
    """`table` with our columns added. The ranks get the same bits, so they take the same branches."""
    claim, edited = rows.claim, rows.edit(rows.claim.edits)
    temperature = float(claim.drawn.temperature)
    plain = claim.reports_drawn and not claim.edits
    recomputed = drawn = rows.score(edited, claim.drawn, unfiltered=plain)
    if any(kept):
        drawn = rows.score(edited, claim.drawn, kept=KeptSets.from_lists(kept).to(edited.device))
    reported_logits = edited if claim.reports_edits else rows.logits
    reported = drawn if claim.reports_drawn else rows.score(reported_logits, claim.reported)

    unfiltered = recomputed.unfiltered_logprobs
    if unfiltered is None:
        unfiltered = rows.score(rows.logits, Sampling(temperature=claim.reported.temperature)).logprobs

    ours = {
        "largest": rows.largest(rows.logits),
        "drawn": drawn.logprobs,
        "reported": reported.logprobs,
        "recomputed": (recomputed if claim.reports_drawn else reported).logprobs,
        "unfiltered": unfiltered,
        "outside": ~reported.in_support,
        "recomputed_size": recomputed.num_kept,
        "recomputed_outside": ~recomputed.in_support,
    }
    for name, factor in RIVALS.items():
        warmed = dataclasses.replace(claim.drawn, temperature=temperature * factor)
        rival = rows.score(edited, warmed) if temperature else recomputed
        ratio = (rival.logprobs - recomputed.logprobs).where(rival.in_support, -math.inf)
        ours[name] = ratio.where(recomputed.in_support, 0)
    unlikely = ~recomputed.in_support
    if not temperature:
        unlikely = torch.ones_like(unlikely)  # greedy is scored as if it kept everything
    ours["impossible"] = _far_outside(rows, edited, unlikely, noise.of_logits(ours["largest"]))

    table = table | {name: column.cpu() for name, column in ours.items()}
    table["kept_size"] = torch.tensor([len(set(ids)) for ids in kept])
    table["scale"] = torch.full((len(kept),), float(claim.reported.temperature) or 1.0)
    return table | _errors(rows, reported_logits, table, noise.exact)


def _far_outside(rows: LogitRows, edited: Tensor, outside: Tensor, unit: Tensor) -> Tensor:
    """Which of the `outside` targets stay so when their logits gain more than rounding could give."""
    if not outside.any():
        return outside
    logits, targets, drawn = edited[outside].float(), rows.targets[outside], rows.claim.drawn
    column = targets - rows.place["vocab_start"]
    mine = (column >= 0) & (column < logits.shape[1])
    logits[mine, column[mine]] += 4 * unit[outside][mine]
    out = token_logprobs(logits, targets, drawn if drawn.temperature else Sampling(top_k=1), **rows.place)
    return outside.masked_scatter(outside, ~out.in_support)


def _errors(rows: LogitRows, logits: Tensor, table: Table, try_neighbours: bool) -> Table:
    """Ours less each side's. Where a side agrees with a neighbouring kept set, its error is from that one."""
    tolerance, sampling = Noise("float32").of_logits(table["largest"]), rows.claim.reported
    errors = {side: table["reported"] - table[side] for side in SIDES}
    off = {side: errors[side].abs() > tolerance for side in SIDES}
    retry = functools.reduce(torch.logical_or, off.values())
    targets = rows.targets.where(retry.to(logits.device), IGNORE_INDEX)

    others = [table["recomputed"]] if try_neighbours else []
    top_p, min_p = (float(setting(sampling, name)) for name in ("top_p", "min_p"))
    for sign in (1, -1) if try_neighbours and retry.any() else ():
        moves: list[dict[str, Any]] = [{"top_p": min(max(top_p + sign * MASS_MARGIN, 1e-30), 1)}] * (
            top_p < 1
        )
        moves += [{"min_p": min(min_p * (1 + sign * MIN_P_MARGIN), 1)}] * (min_p > 0)
        for move in moves:
            out = token_logprobs(logits, targets, dataclasses.replace(sampling, **move), **rows.place)
            others.append(out.logprobs.where(out.in_support, math.nan).cpu())
    foreign = table["kept_size"] > 0  # replayed sets that no rounding of the stated filters gives
    for other in others:
        foreign &= ~((other - table["reported"]).abs() <= tolerance)
    columns = {}
    for side in SIDES:
        for other in others:
            agrees = off[side] & ((other - table[side]).abs() <= tolerance)
            errors[side] = (other - table[side]).where(agrees, errors[side])
        columns[f"{side}_error"] = errors[side]
        columns[f"{side}_recomputes"] = foreign & off[side] & (errors[side].abs() <= tolerance)
    neighbouring = off["sampler"] & (errors["sampler"].abs() <= tolerance)
    return columns | {"neighbouring": neighbouring, "outside": table["outside"] & ~neighbouring}
