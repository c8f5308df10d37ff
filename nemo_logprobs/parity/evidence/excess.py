"""Where one side's errors exceed rounding's: in the whole file, in some rollouts, or in a region of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ..experiments.rescore import Rescorer
from ..experiments.rounding import lead, measure, pilot_sample, rerounded, spread_sample, uncertain_sizes
from ..scoring.noise import MAX_ERROR, MIN_TOKENS, NOMINAL
from ..scoring.stats import RunningStats
from ..scoring.table import SIDES
from ..scoring.traces import Trace, Traces
from .shapes import like_flips
from .survey import Region, survey, worst_in

Z_EVERYWHERE, Z_SITE = 3.9, 2.0
"""Standard errors by which errors must exceed rounding's. The first is a chance of 1 in 10^4, for two caps.
The second is for a site that has raised an alarm in the survey already."""

_HINT = 1.4  # errors this many times the pilot's rounding are worth a closer look
_HINT_UNMEASURED = 0.75 * MAX_ERROR  # and where there is no pilot, errors of this mean size
_MOST_WRONG, _BULK_WRONG = 0.5, 0.9  # in float32: a fault is everywhere, and leaves no bulk that agrees


class Excess:
    """It starts from a pilot, which is all that a sound file pays for. `look_closer` measures in full."""

    def __init__(self, rescorer: Rescorer, stats: RunningStats, traces: Traces, side: str) -> None:
        self.rescorer, self.stats, self.traces, self.side = rescorer, stats, traces, side
        self.everywhere = False  # the errors exceed rounding's throughout the file,
        self.heavy_tailed = False  # or their few large ones do
        self.bulk_agrees = True
        self.gross = bool(stats.all.sums[f"{side}_suspect"])  # by more than rounding ever gives
        pilot = pilot_sample(traces, side) if rescorer.measures_rounding else []
        rounded = rerounded(rescorer, side, pilot)
        self.rounding = measure(rounded)
        self.survey = survey(rescorer.plan, traces, side, self.rounding)
        large = stats.mean_size(side) > (MAX_ERROR if self.rounding.measured else _HINT_UNMEASURED)
        leads = lead(pilot, rounded, self.rounding, _HINT) if rounded else torch.zeros(2)
        hint = leads[0] > 0 or (rescorer.has_experts and leads[1] > 0)
        self.doubtful = bool(large or hint or self.gross or self.survey.alarmed)

    def look_closer(self) -> None:
        """Compare the errors with rounding's on a sample of the whole file, and survey it again by that."""
        if self.traces.noise.is_float32:
            self.everywhere = self.survey.share_wrong > _MOST_WRONG
            self.bulk_agrees = self.survey.share_wrong < _BULK_WRONG
            return
        sample = spread_sample(self.traces, self.side)
        rounded = rerounded(self.rescorer, self.side, sample)
        self.rounding, median = measure(rounded), uncertain_sizes(sample).median()
        if rounded and self.rounding.measured:
            leads = lead(sample, rounded, self.rounding)
            self.everywhere, self.heavy_tailed = (leads > Z_EVERYWHERE).tolist()
            self.bulk_agrees = bool(median < _HINT * uncertain_sizes(rounded).median())
            self.survey = survey(self.rescorer.plan, self.traces, self.side, self.rounding)
            return
        # Nothing can be measured, but the other side shows how near to the model it is possible to be.
        (other,) = (self.stats.mean_size(side) for side in SIDES if side != self.side)
        enough = all(self.stats.all.errors[side].count >= MIN_TOKENS for side in SIDES)
        outdone = other < MAX_ERROR and self.stats.mean_size(self.side) > max(MAX_ERROR, 2 * other)
        self.everywhere = bool(self.rescorer.plan.dtype and enough and outdone)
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
        if not (self.gross and self.rescorer.has_experts) or widely or self.after_onset or self.at_edge:
            return False
        if like_flips(self.survey.worst):
            return True
        pairs = [] if self.in_rollouts else self._largest_errors()
        return bool(pairs) and max(anew for _, anew in pairs) > max(own for own, _ in pairs) / 2

    @property
    def flips_repeat(self) -> bool:
        """Whether it does so in every suspect rollout, which shows that the errors are rounding's."""
        pairs = self._largest_errors() if self.survey.suspects == len(self.survey.worst) else []
        return bool(pairs) and all(anew > own / 2 for own, anew in pairs)

    def _largest_errors(self) -> list[tuple[float, float]]:
        """For each of the worst rollouts, the side's largest size, and that from rounding it anew."""
        worst = self.survey.worst
        pairs = zip(worst, rerounded(self.rescorer, self.side, worst) or (), strict=False)
        return [(own.sizes.max().item(), anew.sizes.max().item()) for own, anew in pairs]

    @property
    def anywhere(self) -> bool:
        widely = self.everywhere or self.heavy_tailed or self.gross
        return bool(widely or self.in_rollouts or self.after_onset or self.at_edge)

    def _worst_in(self, region: Region | None) -> list[Trace]:
        """The worst rollouts in a region, if its errors are beyond rounding."""
        subjects = worst_in(region, self.traces.of(self.side), self.rounding) if region else []
        return subjects if self._beyond_rounding(subjects, region) else []

    def _beyond_rounding(self, subjects: Sequence[Trace], region: Region | None = None) -> bool:
        """Some rollouts and positions are noisier than others. Rounding them anew shows by how much."""
        rounded = rerounded(self.rescorer, self.side, subjects)
        if rounded is None:
            return bool(subjects)
        masks = [region.mask(x) if region else torch.ones_like(x.uncertain) for x in subjects]
        return bool(lead(subjects, rounded, self.rounding, masks=masks).max() > Z_SITE)
