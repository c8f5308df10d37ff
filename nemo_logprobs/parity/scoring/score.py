"""Our logprobs under the stated settings, and each side's errors. Every rank runs this."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import KeptSets, token_logprobs
from ...edits import Edits, History
from ...ops.processors import edited_rows
from ...result import TokenLogprobs
from ...sampling import IGNORE_INDEX, Sampling, setting
from ..inputs.plan import Distributions
from .noise import FLOAT32, MASS_MARGIN, MIN_P_MARGIN, Noise
from .table import SIDES, Table, map_columns

RIVALS = {"colder": 0.7, "hotter": 1.3}
"""Multiples of the stated temperature. A likelihood ratio tests whether the tokens were drawn at one."""

_REACH = 4  # units of noise: the most that rounding lifts a logit over a filter's edge


@dataclass(frozen=True)
class LogitRows:
    """This rank's vocabulary shard of the logits, for rows that share a setting."""

    logits: Tensor
    place: dict[str, Any]  # `group`, `vocab_start` and `vocab_size`
    stated: Distributions
    history: History
    targets: Tensor

    def select(self, rows: Tensor) -> LogitRows:
        rows = rows.to(self.logits.device)
        history = self.history.select(rows)
        return LogitRows(self.logits[rows], self.place, self.stated, history, self.targets[rows])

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

    def max_logit(self, logits: Tensor) -> Tensor:
        empty = logits.new_full((len(logits),), -math.inf)
        return self.reduce((logits.amax(1) if logits.shape[1] else empty).float(), dist.ReduceOp.MAX)


def score(rows: LogitRows, table: Table, kept: list[list[int]], noise: Noise) -> Table:
    """`table` with our columns added. The ranks get the same bits, so they take the same branches."""
    stated, edited = rows.stated, rows.edit(rows.stated.edits)
    temperature = float(stated.drawn.temperature)
    plain = stated.reports_drawn and not stated.edits
    recomputed = drawn = rows.score(edited, stated.drawn, unfiltered=plain)
    replay = {}
    if any(kept):
        replay["kept"] = KeptSets.from_lists(kept).to(edited.device)
        drawn = rows.score(edited, stated.drawn, **replay)
    reported_logits = edited if stated.reports_edits else rows.logits
    reported = drawn if stated.reports_drawn else rows.score(reported_logits, stated.reported)

    unfiltered = recomputed.unfiltered_logprobs
    if unfiltered is None:
        unfiltered = rows.score(rows.logits, Sampling(temperature=stated.reported.temperature)).logprobs

    # The draws are judged within the file's kept sets, if it has them: a grammar may have shaped those.
    log_ratio = {}
    for name, factor in RIVALS.items():
        sampling = replace(stated.drawn, temperature=temperature * factor)
        rival = rows.score(edited, sampling, **replay) if temperature else drawn
        ratio = (rival.logprobs - drawn.logprobs).where(rival.in_support, -math.inf)
        log_ratio[name] = ratio.where(drawn.in_support, 0)
    max_logit = rows.max_logit(rows.logits)
    doubtful = ~drawn.in_support | (temperature == 0)  # greedy is scored as if it kept every token
    table = replace(
        table,
        reported_temperature=table.reported_temperature.float(),
        max_logit=max_logit,
        drawn=drawn.logprobs,
        reported=reported.logprobs,
        recomputed=(recomputed if stated.reports_drawn else reported).logprobs,
        unfiltered=unfiltered,
        outside=~reported.in_support,
        impossible=_far_outside(rows, edited, doubtful, noise.of_logits(max_logit)),
        kept_size=torch.tensor([len(set(ids)) for ids in kept]),
        recomputed_size=recomputed.num_kept,
        recomputed_outside=~recomputed.in_support,
        log_ratio=log_ratio,
    )
    return _with_errors(rows, reported_logits, map_columns(Tensor.cpu, table), noise.is_float32)


def _far_outside(rows: LogitRows, edited: Tensor, outside: Tensor, unit: Tensor) -> Tensor:
    """Which of the `outside` targets stay so when their logits gain more than rounding could give."""
    if not outside.any():
        return outside
    logits, targets, drawn = edited[outside].float(), rows.targets[outside], rows.stated.drawn
    column = targets - rows.place["vocab_start"]
    mine = (column >= 0) & (column < logits.shape[1])
    logits[mine, column[mine]] += _REACH * unit[outside][mine]
    out = token_logprobs(logits, targets, drawn if drawn.temperature else Sampling(top_k=1), **rows.place)
    return outside.masked_scatter(outside, ~out.in_support)


def _with_errors(rows: LogitRows, logits: Tensor, table: Table, try_neighbours: bool) -> Table:
    """Rounding can move a token across a filter's edge. A side that agrees with such a neighbouring kept set
    has its error measured from that set."""
    tolerance = FLOAT32.unit(table)
    errors = {side: table.reported - table[side] for side in SIDES}
    off = {side: errors[side].abs() > tolerance for side in SIDES}
    retry = off["sampler"] | off["trainer"]
    targets = rows.targets.where(retry.to(logits.device), IGNORE_INDEX)

    alternatives = [table.recomputed] if try_neighbours else []
    for sampling in _neighbours(rows.stated.reported) if try_neighbours and retry.any() else ():
        out = token_logprobs(logits, targets, sampling, **rows.place)
        alternatives.append(out.logprobs.where(out.in_support, math.nan).cpu())
    foreign = table.kept_size > 0  # the file's kept sets that no rounding of the stated filters gives
    for other in alternatives:
        foreign &= ~((other - table.reported).abs() <= tolerance)
        for side in SIDES:
            agrees = off[side] & ((other - table[side]).abs() <= tolerance)
            errors[side] = (other - table[side]).where(agrees, errors[side])
    mended = {side: off[side] & (errors[side].abs() <= tolerance) for side in SIDES}
    table = replace(table, error=errors, recomputes={s: foreign & mended[s] for s in SIDES})
    return replace(table, neighbouring=mended["sampler"], outside=table.outside & ~mended["sampler"])


def _neighbours(sampling: Sampling) -> Iterator[Sampling]:
    top_p, min_p = (float(setting(sampling, name)) for name in ("top_p", "min_p"))
    magnified = 1 / min(float(sampling.temperature) or 1, 1)
    for sign in (magnified, -magnified):
        if top_p < 1:
            yield replace(sampling, top_p=min(max(top_p + sign * MASS_MARGIN, 1e-30), 1))
        if min_p > 0:
            yield replace(sampling, min_p=min(min_p * max(1 + sign * MIN_P_MARGIN, 0), 1))
