"""Streaming statistics of the rows, and a bounded sample of them. Memory does not grow with the file."""

from __future__ import annotations

import collections
import dataclasses
import heapq
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...metrics import mismatch_metrics
from ...rollouts.record import NO_LOGPROB
from ..inputs.plan import CheckPlan, Comparison
from .noise import ABSURD, ALARM, FLOAT32_NOISE, GROSS, NEAR_GREEDY, Noise, chernoff
from .places import Places
from .table import SIDES, Table, cat

SAMPLE_ROWS = 8192
"""About how many rows the diagnosis sees, shared equally among the settings."""

WORST, POINTS = 8, 1500  # the worst tokens that are listed, and about how many the scatter plot has
_CHARTED = ("sampler", "unfiltered", "direct")  # "direct" is the trainer's logprob minus the sampler's
RATIO_RANGE, RATIO_BINS = 0.41, 41
"""The histograms are of the log ratio. Their end bins take whatever lies beyond."""

POSITION_EDGES = torch.tensor([round(2 ** (step / 2)) for step in range(4, 48)])
_STEPS = 64  # the draws are also summed by their index in the completion, modulo this
_CONTEXT = 12  # the tokens shown before each of the worst


@dataclasses.dataclass
class Errors:
    """Running moments of some errors. `clustered` is for a standard error that is clustered by rollout."""

    count: int = 0
    copies: int = 0  # errors in exact copies of earlier rollouts, which are left out of the moments
    total: float = 0.0
    absolute: float = 0.0
    square: float = 0.0
    largest: float = 0.0
    clustered: Tensor = dataclasses.field(default_factory=lambda: torch.zeros(3, dtype=torch.float64))

    def add(self, errors: Tensor, rollouts: Tensor, copied: Tensor) -> None:
        self.copies += int((copied & ~errors.isnan()).sum())
        # A masked token's error is -inf, which JSON lacks. It becomes -9999, as on vLLM's server.
        known = ~errors.isnan() & ~copied
        errors, rollouts = errors[known].double().clamp(min=NO_LOGPROB), rollouts[known]
        if len(errors):
            group = rollouts.unique(return_inverse=True)[1]
            sums, sizes = group.bincount(errors), group.bincount().double()
            self.count += len(errors)
            self.total += errors.sum().item()
            self.absolute += errors.abs().sum().item()
            self.square += errors.square().sum().item()
            self.largest = max(self.largest, errors.abs().max().item())
            self.clustered += torch.stack([sums @ sums, sums @ sizes, sizes @ sizes])

    @property
    def tokens(self) -> int:
        return self.count + self.copies

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def variance(self) -> float:
        return max(self.square / self.count - self.mean**2, 0)

    @property
    def standard_error(self) -> float:
        """Of the mean: the larger of the plain and the cluster-robust estimate."""
        by_rollout = self.clustered @ self.clustered.new_tensor([1, -2 * self.mean, self.mean**2])
        return math.sqrt(max(self.variance * self.count, by_rollout.item())) / self.count


@dataclasses.dataclass
class Totals:
    """For one setting, or for all."""

    errors: dict[str, Errors] = dataclasses.field(default_factory=lambda: collections.defaultdict(Errors))
    sums: collections.Counter = dataclasses.field(default_factory=collections.Counter)  # see `add`
    by_step: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # "draws", and each rival's evidence


def _group_sums(keys: Tensor, values: Tensor) -> Tensor:
    """For each entry, the sum of `values` over the entries that share its key."""
    _, group = keys.unique(return_inverse=True)
    return group.bincount(values.double())[group]


def _certainties(rows: Table) -> dict[str, Tensor]:
    """Top-p and min-p give a near-certain token a logprob of exactly 0. Almost 0 suggests no filter."""
    reach = ((1 - rows.stated["top_p"]) / 20).maximum(rows.stated["min_p"] / 2) * rows.reports_drawn
    almost = rows.sampler > -reach
    sums = {"certain": almost & (rows.sampler > -1e-6), "almost": almost & (rows.sampler <= -1e-6)}
    return sums | {"positive": rows.sampler > 1e-3, "negative": rows.sampler < 0}


def _draws(rows: Table, used: Tensor) -> dict[str, Tensor]:
    """Each rival is mixed equally with the stated distribution, so that no token has a ratio of 0."""
    values = {name: (0.5 + 0.5 * x.double().nan_to_num(0).exp()).log() for name, x in rows.log_ratio.items()}
    steps = rows.index[used] % _STEPS
    return {
        name: steps.bincount(x[used], _STEPS).double()
        for name, x in (values | {"draws": used.double()}).items()
    }


class RunningStats:
    def __init__(self, plan: CheckPlan, noise: Noise) -> None:
        self.noise, self.sizes = noise, list(plan.labels.values())
        self._distinct = [size - plan.copies[label] for label, size in enumerate(self.sizes)]
        self.all, self.settings = Totals(), [Totals() for _ in self.sizes]
        self.positions: dict[int, Totals] = collections.defaultdict(Totals)
        self.places = Places(plan)
        self.histograms: dict[str, Tensor] = {}
        self.points: list[list[float]] = []
        self.worst: dict[str, list[tuple[float, int, int, dict[str, Any]]]] = {side: [] for side in SIDES}
        self.metrics: collections.Counter = collections.Counter()
        self._sample: list[Table] = []
        self._random = torch.Generator().manual_seed(0)

    def add(self, rows: Table, comparisons: Iterable[Comparison]) -> Table:
        """Count rows that share a setting. Returns them with their `group`."""
        label, errors = int(rows.label[0]), rows.error
        suspects = {side: self._suspects(rows, error) for side, error in errors.items()}
        tight = Noise("float32").of_logits(rows.max_logit)
        sums = {f"{side}_suspect": suspect for side, suspect in suspects.items()}
        sums |= {f"{side}_inexact": error.abs() > tight for side, error in errors.items()}
        units = self.noise.unit(rows) * ~rows.copied
        sums |= {f"{side}_unit": units * ~error.isnan() for side, error in errors.items()}
        curves = errors | {"direct": rows.trainer - rows.sampler}
        mild = self.noise.unit(rows) <= NEAR_GREEDY
        curves |= {f"{side}_mild": error.where(mild, math.nan) for side, error in errors.items()}
        by_step = {}
        if rows.drawn is not None:
            sums |= self._model_sums(rows)
            by_step = _draws(rows, mild & ~rows.repeated)
            curves["unfiltered"] = rows.unfiltered - rows.sampler
            for name, column in (("replayed", "reported"), ("recomputed", "recomputed")):
                curves[name] = (rows[column] - rows.sampler).where(rows.kept_size > 0, math.nan)
        else:
            sums |= _certainties(rows) | {"neighbouring": rows.neighbouring}

        for totals in (self.all, self.settings[label]):
            totals.sums.update({name: column.sum().item() for name, column in sums.items()})
            totals.by_step |= {name: totals.by_step.get(name, 0) + x for name, x in by_step.items()}
            for name, curve in curves.items():
                totals.errors[name].add(curve, rows.rollout, rows.copied)
        self._add_pictures(rows, curves)
        self.places.add(rows, self.noise.unit(rows))
        self._add_metrics(rows)
        by_number = {one.rollout: one for one in comparisons}
        for side, error in errors.items():
            self._add_worst(rows, side, error, by_number)
        return dataclasses.replace(rows, group=self._choose(rows, label, suspects))

    def keep(self, rows: Table) -> None:
        self._sample.append(rows)

    def sample(self, side: str) -> Table | None:
        """The rows kept for a side's diagnosis."""
        if len(self._sample) > 1:
            self._sample = [cat(self._sample)]
        if not self._sample or not (chosen := self._sample[0].group[side] >= 0).any():
            return None
        return self._sample[0].take(chosen)

    def _suspects(self, rows: Table, errors: Tensor) -> Tensor:
        """The rows of each rollout whose errors, taken alone, are too large for rounding."""
        size, rollouts = errors.abs() / self.noise.unit(rows), rows.rollout
        suspect = _group_sums(rollouts, size > (FLOAT32_NOISE if self.noise.exact else ABSURD)) > 0
        if not self.noise.exact:
            gross = chernoff(_group_sums(rollouts, size > GROSS), _group_sums(rollouts, ~size.isnan()), 0.01)
            suspect |= gross > ALARM + math.log(sum(self.sizes))
        return suspect & ~errors.isnan() & ~rows.copied

    def _model_sums(self, rows: Table) -> dict[str, Tensor]:
        fresh, replayed = ~rows.repeated, rows.kept_size > 0
        sums = {name: rows[name] for name in ("outside", "neighbouring", "kept_size")}
        sums |= {f"{side}_recomputes": rows.recomputes[side] for side in SIDES}
        sums |= {"draws": fresh, "impossible": rows.impossible & fresh}
        sums |= {name: rows[name] * replayed for name in ("recomputed_size", "recomputed_outside")}
        return sums | {"other_size": replayed & (rows.kept_size != rows.recomputed_size)}

    def _choose(self, rows: Table, label: int, suspects: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sample the first suspect rollouts and, in 16 bits, a uniform share of the other rows."""
        quota, sums = SAMPLE_ROWS // len(self.sizes), self.settings[label].sums
        picked = torch.rand(len(rows), generator=self._random) * self._distinct[label] < quota
        picked &= ~rows.copied
        groups = {}
        for side, suspect in suspects.items():
            before = sums[f"{side}_suspect"] - suspect.sum()
            early = suspect & (before + suspect.cumsum(0) <= min(quota, SAMPLE_ROWS // 4))
            plain = picked & ~suspect & ~rows.error[side].isnan() & (not self.noise.exact)
            groups[side] = (2 * label + suspect).where(early | plain, -1)
        return groups

    def _add_pictures(self, rows: Table, curves: dict[str, Tensor]) -> None:
        place = torch.bucketize(rows.index, POSITION_EDGES, right=True)
        for name, curve in ((name, curves[name]) for name in _CHARTED if name in curves):
            known = curve[~curve.isnan()].clamp(-RATIO_RANGE, RATIO_RANGE)
            counts = known.histc(RATIO_BINS, -RATIO_RANGE, RATIO_RANGE)
            self.histograms[name] = self.histograms.get(name, 0) + counts
            for at in place.unique().tolist():
                parts = (column[place == at] for column in (curve, rows.rollout, rows.copied))
                self.positions[at].errors[name].add(*parts)
        picked = torch.rand(len(place), generator=self._random) * sum(self.sizes) < POINTS
        columns = [rows.sampler, rows.trainer, rows.sampler + rows.error["sampler"]]
        self.points += torch.stack(columns, 1)[picked].tolist()

    def _add_metrics(self, rows: Table) -> None:
        if (known := ~rows.trainer.isnan() & ~rows.copied).any():
            found = mismatch_metrics(rows.trainer[known], rows.sampler[known])
            count, ratio = found.pop("tokens"), found["sampling_importance_ratio"]
            share = found.pop("rollout_is_eff_sample_size")
            found["square"] = (
                ratio * ratio / share if share else math.inf
            )  # the mean square adds up; ESS doesn't
            del found["max_abs_error"], found["non_finite_rate"]
            self.metrics.update({name: count * mean for name, mean in found.items()})

    def _add_worst(self, rows: Table, side: str, errors: Tensor, by_number: dict[int, Comparison]) -> None:
        errors = errors.clamp(min=NO_LOGPROB)
        sizes, places = errors.abs().nan_to_num(-1).topk(min(WORST, len(errors)))
        found = []
        for size, row in zip(sizes[sizes >= 0].tolist(), places.tolist(), strict=False):
            one, index = by_number[int(rows.rollout[row])], int(rows.index[row])
            ids, at, recorded = one.ids, one.prompt_length + index, rows[side][row].item()
            entry: dict[str, Any] = {"line": one.line, "rollout": one.rollout, "index": index}
            entry |= {"token_id": ids[at], "recorded": recorded}
            entry |= {"computed": recorded + errors[row].item(), "context": ids[max(at - _CONTEXT, 0) : at]}
            found.append((size, -one.rollout, -index, entry))
        self.worst[side] = heapq.nlargest(WORST, self.worst[side] + found, key=lambda item: item[:3])
