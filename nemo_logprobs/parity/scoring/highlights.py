"""What only the report needs of the rows: the worst tokens and rollouts, the metrics and the charts' data."""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...metrics import mismatch_metrics
from ...rollouts.record import NO_LOGPROB
from ..inputs.plan import CheckPlan, Comparison
from .stats import Totals
from .table import SIDES, Table

WORST, POINTS = 8, 1500  # the worst tokens or rollouts that are listed, and about the scatter plot's points
RATIO_RANGE, RATIO_BINS = 0.41, 41
"""The histograms are of the log ratio. Their end bins take whatever lies beyond."""

POSITION_EDGES = torch.tensor([round(2 ** (step / 2)) for step in range(4, 48)])
_CONTEXT = 12  # the tokens shown before each of the worst

Ranked = list[tuple[tuple[float, ...], dict[str, Any]]]  # entries, each after its key, the largest first


class Highlights:
    """Its memory does not grow with the file."""

    def __init__(self, plan: CheckPlan) -> None:
        self.positions: dict[int, Totals] = collections.defaultdict(Totals)
        self.histograms: dict[str, Tensor] = {}
        self.points: list[list[float]] = []
        self.metrics: collections.Counter = collections.Counter()
        self.worst_tokens: dict[str, Ranked] = {side: [] for side in SIDES}
        self.worst_rollouts: dict[str, Ranked] = {side: [] for side in SIDES}
        self._tokens = sum(plan.labels.values())
        self._random = torch.Generator().manual_seed(0)

    def add(self, comparisons: Sequence[Comparison], tables: Sequence[Table]) -> None:
        """One batch, whose rows are in `tables`."""
        for rows in tables:
            self._add_pictures(rows)
            self._add_metrics(rows)
        lengths = [len(one.compared) for one in comparisons]
        owners = torch.repeat_interleave(torch.tensor(lengths))  # for each row, an index into `comparisons`
        for side in tables[0].error:
            errors = torch.cat([rows.error[side] for rows in tables]).clamp(min=NO_LOGPROB)
            # Errors that the versions explain are listed only where there are too few others.
            counted = torch.cat([~rows.excused | (side == "trainer") for rows in tables])
            self._add_worst_tokens(side, comparisons, tables, owners, errors, counted)
            self._add_worst_rollouts(side, comparisons, owners, errors, counted)

    def _add_pictures(self, rows: Table) -> None:
        curves = {"sampler": rows.error["sampler"], "direct": rows.trainer - rows.sampler}
        if rows.unfiltered is not None:
            curves["unfiltered"] = rows.unfiltered - rows.sampler
        place = torch.bucketize(rows.index, POSITION_EDGES, right=True)
        for name, curve in curves.items():
            known = curve[~curve.isnan()].clamp(-RATIO_RANGE, RATIO_RANGE)
            counts = known.histc(RATIO_BINS, -RATIO_RANGE, RATIO_RANGE)
            self.histograms[name] = self.histograms.get(name, 0) + counts
            for at in place.unique().tolist():
                parts = (column[place == at] for column in (curve, rows.rollout, rows.copied))
                self.positions[at].errors[name].add(*parts)
        picked = torch.rand(len(place), generator=self._random) * self._tokens < POINTS
        columns = [rows.sampler, rows.trainer, rows.sampler + rows.error["sampler"]]
        self.points += torch.stack(columns, 1)[picked].tolist()

    def _add_metrics(self, rows: Table) -> None:
        known = ~rows.trainer.isnan() & ~rows.copied
        if not known.any():
            return
        found = mismatch_metrics(rows.trainer[known], rows.sampler[known])
        count, ratio = found.pop("tokens"), found["sampling_importance_ratio"]
        # The ratio's mean square adds up over batches, and the effective sample size doesn't.
        share = found.pop("rollout_is_eff_sample_size")
        found["square"] = ratio * ratio / share if share else math.inf
        del found["max_abs_error"], found["non_finite_rate"]
        self.metrics.update({name: count * mean for name, mean in found.items()})

    def _add_worst_tokens(
        self,
        side: str,
        comparisons: Sequence[Comparison],
        tables: Sequence[Table],
        owners: Tensor,
        errors: Tensor,
        counted: Tensor,
    ) -> None:
        indices, recorded = (torch.cat([rows[name] for rows in tables]) for name in ("index", side))
        sizes = errors.abs()
        for row in _largest(sizes, counted):
            one, index, logprob = comparisons[int(owners[row])], int(indices[row]), recorded[row].item()
            at = one.prompt_length + index
            entry = {
                "line": one.line,
                "rollout": one.rollout,
                "index": index,
                "token_id": one.ids[at],
                "recorded": logprob,
                "computed": logprob + errors[row].item(),
                "context": one.ids[max(at - _CONTEXT, 0) : at],
            }
            _rank(
                self.worst_tokens[side], (bool(counted[row]), sizes[row].item(), -one.rollout, -index), entry
            )

    def _add_worst_rollouts(
        self, side: str, comparisons: Sequence[Comparison], owners: Tensor, errors: Tensor, counted: Tensor
    ) -> None:
        any_counted = owners.bincount(counted.double()) > 0
        used = ~errors.isnan() & (counted | ~any_counted[owners])
        errors = errors.double().where(used, 0)
        tokens, total, absolute = (owners.bincount(x) for x in (used.double(), errors, errors.abs()))
        largest = torch.zeros_like(total).scatter_reduce_(0, owners, errors.abs(), "amax")
        means = absolute / tokens
        for number in _largest(means, any_counted):
            one = comparisons[number]
            entry = {
                "line": one.line,
                "rollout": one.rollout,
                "tokens": int(tokens[number]),
                "log_ratio": total[number].item(),
                "mean_abs_error": means[number].item(),
                "max_abs_error": largest[number].item(),
            }
            key = bool(any_counted[number]), means[number].item(), -one.rollout
            _rank(self.worst_rollouts[side], key, entry)


def _largest(sizes: Tensor, preferred: Tensor) -> list[int]:
    """The indices of the WORST largest sizes that are not NaN, the preferred ones before any other."""
    keys = (sizes.double() - 2 * NO_LOGPROB * preferred).nan_to_num(-1)
    keys, indices = keys.topk(min(WORST, len(keys)))
    return indices[keys >= 0].tolist()


def _rank(ranked: Ranked, key: tuple[float, ...], entry: dict[str, Any]) -> None:
    ranked[:] = heapq.nlargest(WORST, [*ranked, (key, entry)], key=lambda item: item[0])
