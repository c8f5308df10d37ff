"""Where one side's errors exceed rounding's: in the whole file, in some rollouts, or in a region of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ..experiments.lab import Lab
from ..experiments.rounding import NOMINAL, lead, measure, rerounded, spread_sample, uncertain_sizes
from ..scoring.noise import MAX_ERROR
from ..scoring.stats import RunningStats
from ..scoring.table import SIDES
from ..scoring.traces import Trace, Traces
from .shapes import like_flips
from .survey import Region, survey, worst_in

Z_EVERYWHERE, Z_SITE = 3.9, 2.0
"""Standard errors by which errors must exceed rounding's. The first is a chance of 1 in 10^4, for two caps.
The second is for a site that has raised an alarm in the survey already."""

_HINT = 1.4  # errors this many times the pilot's rounding are worth a closer look


class Extent:
    """It starts from a pilot, which is all that a sound file pays for. `look_closer` measures in full."""

    def __init__(self, lab: Lab, stats: RunningStats, traces: Traces, side: str) -> None:
        self.lab, self.stats, self.traces, self.side = lab, stats, traces, side
        self.everywhere = False  # the errors exceed rounding's throughout the file,
        self.heavy_tailed = False  # or their few large ones do
        self.bulk_agrees = True
        self.gross = bool(stats.all.sums[f"{side}_suspect"])  # by more than rounding ever gives
        pilot = spread_sample(traces, side, pilot=True) if lab.measures_rounding else []
        rounded = rerounded(lab, side, pilot)
        self.rounding = measure(rounded)
        self.survey = survey(lab.plan, traces, side, self.rounding)
        large = self._size(side) > MAX_ERROR * (1 if self.rounding.measured else 0.75)
        leads = lead(pilot, rounded, self.rounding, _HINT) if rounded else torch.zeros(2)
        hint = leads[0] > 0 or (lab.has_experts and leads[1] > 0)
        self.doubtful = bool(large or hint or self.gross or self.survey.alarmed)

    def look_closer(self) -> None:
        """Compare the errors with rounding's on a sample of the whole file, and survey it again by that."""
        if self.traces.noise.exact:
            self.everywhere, self.bulk_agrees = self.survey.share_wrong > 0.5, self.survey.share_wrong < 0.9
            return
        sample = spread_sample(self.traces, self.side, pilot=False)
        rounded = rerounded(self.lab, self.side, sample)
        self.rounding, median = measure(rounded), uncertain_sizes(sample).median()
        if rounded and self.rounding.measured:
            leads = lead(sample, rounded, self.rounding)
            self.everywhere, self.heavy_tailed = (leads > Z_EVERYWHERE).tolist()
            self.bulk_agrees = bool(median < _HINT * uncertain_sizes(rounded).median())
            self.survey = survey(self.lab.plan, self.traces, self.side, self.rounding)
            return
        # Nothing can be measured, but the other side shows how near to the model it is possible to be.
        (other,) = (self._size(side) for side in SIDES if side != self.side)
        enough = self.lab.plan.dtype and all(self.stats.all.errors[side].count >= 200 for side in SIDES)
        outdone = other < MAX_ERROR and self._size(self.side) > max(MAX_ERROR, 2 * other)
        self.everywhere = bool(enough and outdone)
        self.bulk_agrees = bool(median < NOMINAL.level)

    @functools.cached_property
    def after_onset(self) -> list[Trace]:
        return self._worst_in(self.survey.onset)

    @functools.cached_property
    def at_edge(self) -> list[Trace]:
        return self._worst_in(self.survey.edge)

    @functools.cached_property
    def in_rollouts(self) -> bool:
        return bool(self.survey.suspects) and (self.everywhere or self._beyond_rounding(self.survey.worst))

    @functools.cached_property
    def routers_flip(self) -> bool:
        """Whether rounding could give the gross errors, by flipping routers: they have that shape, or
        rounding the same rollouts anew gives as large ones. That alone would repeat a flip only by luck."""
        widely = self.everywhere or self.heavy_tailed
        if not (self.gross and self.lab.has_experts) or widely or self.after_onset or self.at_edge:
            return False
        if like_flips(worst := self.survey.worst):
            return True
        if self.in_rollouts or not (rounded := rerounded(self.lab, self.side, worst)):
            return False
        own, anew = (max(trace.sizes.max().item() for trace in traces) for traces in (worst, rounded))
        return anew > own / 2

    @property
    def anywhere(self) -> bool:
        widely = self.everywhere or self.heavy_tailed or self.gross
        return bool(widely or self.in_rollouts or self.after_onset or self.at_edge)

    def _size(self, side: str) -> float:
        """The mean absolute error, in units of noise."""
        totals = self.stats.all
        return totals.errors[side].absolute / max(totals.sums[f"{side}_unit"], 1e-30)

    def _worst_in(self, region: Region | None) -> list[Trace]:
        """The worst rollouts in a region, if its errors are beyond rounding."""
        subjects = worst_in(region, self.traces.of(self.side), self.rounding) if region else []
        return subjects if self._beyond_rounding(subjects, region) else []

    def _beyond_rounding(self, subjects: Sequence[Trace], region: Region | None = None) -> bool:
        """Some rollouts and positions are noisier than others. Rounding them anew shows by how much."""
        if (rounded := rerounded(self.lab, self.side, subjects)) is None:
            return bool(subjects)
        masks = [region.mask(x) if region else torch.ones_like(x.uncertain) for x in subjects]
        return bool(lead(subjects, rounded, self.rounding, masks=masks).max() > Z_SITE)
