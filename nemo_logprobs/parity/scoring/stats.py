"""Streaming statistics of the rows, and a bounded sample of them. Memory does not grow with the file."""

from __future__ import annotations

import collections
import dataclasses
import math

import torch
from torch import Tensor

from ...rollouts.record import NO_LOGPROB
from ..inputs.plan import NO_VERSION, CheckPlan
from .noise import ALARM, FLOAT32, GROSS, NEAR_GREEDY, NEVER, OUTLIER_RATE, UNCERTAIN, Noise, chernoff
from .places import Places
from .table import SIDES, Table, cat

SAMPLE_ROWS = 8192
"""About how many rows the diagnosis sees, shared equally among the settings."""

MAX_VERSIONS = 256  # further ones are pooled with the tokens that state none
_STEPS = 64  # the draws are also summed by their index in the completion, modulo this
_MILD = (
    1.0  # nats: the selection bias is half the variance only for errors below this, so larger ones are cut
)
_ZERO = -1e-6  # a logprob above this is 0, but for float32's rounding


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
    def mean_absolute(self) -> float:
        return self.absolute / self.count if self.count else 0.0

    @property
    def variance(self) -> float:
        return max(self.square / self.count - self.mean**2, 0)

    @property
    def standard_error(self) -> float:
        """Of the mean: the larger of the plain and the cluster-robust estimate."""
        by_rollout = self.clustered @ self.clustered.new_tensor([1, -2 * self.mean, self.mean**2])
        return math.sqrt(max(self.variance * self.count, by_rollout.item())) / self.count

    def bias(self, side: str) -> float:
        """The mean without its selection bias: a token whose logit is rounded up is drawn more often.
        A trainer has as much of that bias as it has of the sampler's rounding: anything from none to all."""
        if side == "trainer" and self.mean > -self.variance / 2:
            return max(self.mean, 0)
        return self.mean + self.variance / 2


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


def _once(rows: Table, chosen: Tensor) -> Tensor:
    """For each chosen row, its share of a count of 1 for each token at each index. Rollouts that share a seed
    draw alike until they part, and one rounding error then strikes them all."""
    if not chosen.any():
        return chosen
    draws = torch.stack([rows.index, rows.tokens_near[:, 1]], 1)[chosen]
    _, draw, counts = draws.unique(dim=0, return_inverse=True, return_counts=True)
    return 1 / counts[draw].double()


def _certainties(rows: Table) -> dict[str, Tensor]:
    """Top-p and min-p give a near-certain token a logprob of exactly 0. Almost 0 suggests no filter."""
    reach = ((1 - rows.stated["top_p"]) / 20).maximum(rows.stated["min_p"] / 2) * rows.reports_drawn
    almost = rows.sampler > -reach
    sums = {"certain": almost & (rows.sampler > _ZERO), "almost": almost & (rows.sampler <= _ZERO)}
    return sums | {"positive": rows.sampler > -UNCERTAIN, "negative": rows.sampler < 0}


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
        self.places = Places(plan)
        self.versions: dict[tuple[int, bool], Totals] = {}  # by the columns `version` and `after_update`
        self._has_versions = plan.has_versions
        self._sample: list[Table] = []
        self._random = torch.Generator().manual_seed(0)

    def add(self, rows: Table) -> Table:
        """Count rows that share a setting. Returns them with their `group`."""
        label, errors = int(rows.label[0]), rows.error
        suspects = {side: self._suspects(rows, error) for side, error in errors.items()}
        tight = FLOAT32.unit(rows)
        sums = {f"{side}_suspect": suspect for side, suspect in suspects.items()}
        sums |= {f"{side}_inexact": error.abs() > tight for side, error in errors.items()}
        units = self.noise.unit(rows) * ~rows.copied
        sums |= {f"{side}_unit": units * ~error.isnan() for side, error in errors.items()}
        curves = errors | {"direct": rows.trainer - rows.sampler}
        mild = self.noise.unit(rows) <= NEAR_GREEDY
        curves |= {
            f"{side}_mild": error.clamp(-_MILD, _MILD).where(mild, math.nan) for side, error in errors.items()
        }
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
        self.places.add(rows, self.noise.unit(rows))
        if self._has_versions:
            self._add_versions(rows, curves)
        return dataclasses.replace(rows, group=self._choose(rows, label, suspects))

    def mean_size(self, series: str) -> float:
        """The mean absolute error, in units of noise."""
        return self.all.errors[series].absolute / max(self.all.sums[f"{series}_unit"], NEVER)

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
        suspect = _group_sums(rollouts, size > self.noise.impossible) > 0
        if not self.noise.is_float32:
            counts = _group_sums(rollouts, size > GROSS), _group_sums(rollouts, ~size.isnan())
            gross = chernoff(*counts, OUTLIER_RATE)
            suspect |= gross > ALARM + math.log(sum(self.sizes))
        return suspect & ~errors.isnan() & ~rows.copied

    def _model_sums(self, rows: Table) -> dict[str, Tensor]:
        fresh, replayed = ~rows.repeated, rows.kept_size > 0
        sums = {name: rows[name] for name in ("outside", "neighbouring", "kept_size")}
        sums |= {f"{side}_recomputes": rows.recomputes[side] for side in SIDES}
        sums |= {"replayed": replayed, "draws": fresh, "impossible": _once(rows, rows.impossible & fresh)}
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
            plain = picked & ~suspect & ~rows.error[side].isnan() & (not self.noise.is_float32)
            groups[side] = (2 * label + suspect).where(early | plain, -1)
        return groups

    def _add_versions(self, rows: Table, curves: dict[str, Tensor]) -> None:
        for version, updated in torch.stack([rows.version, rows.after_update], 1).unique(dim=0).tolist():
            chosen = (rows.version == version) & (rows.after_update == updated)
            key = version, bool(updated)
            if key not in self.versions and len(self.versions) >= MAX_VERSIONS:
                key = NO_VERSION, False
            totals = self.versions.setdefault(key, Totals())
            totals.sums["excused"] += int(rows.excused[chosen].sum())
            for name in ("sampler", "direct"):
                totals.errors[name].add(curves[name][chosen], rows.rollout[chosen], rows.copied[chosen])
