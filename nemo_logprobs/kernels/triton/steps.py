"""The steps between the scans, each as one launch of a kernel in `fused.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..state import Bracket, Cutoff, Outputs, Rows, Scores, Slopes, Softmax, Ties
from ..steps import Steps
from . import fused
from .launch import launch

LONG, DOUBLE, SINGLE = torch.int64, torch.float64, torch.float32


def _new(model: Tensor, *dtypes: torch.dtype) -> list[Tensor]:
    return [model.new_empty(len(model), dtype=dtype) for dtype in dtypes]


def _run(kernel: Any, model: Tensor, *arguments: Any) -> None:
    """`model` has one entry for each row."""
    rows = (fused.NARROWED if kernel is fused.narrow else fused.ROWS).value
    launch(kernel, model.device, -(-len(model) // rows), len(model), *arguments)


class TritonSteps(Steps):
    def start(self, peaks: Tensor, targets: Tensor, settings: Tensor, min_p: bool) -> tuple[Rows, Cutoff]:
        rows, cutoff = Rows(*_new(peaks, LONG, DOUBLE, DOUBLE)), Cutoff(*_new(peaks, *[LONG] * 3))
        _run(fused.start, peaks, peaks, targets, settings, rows, cutoff, min_p, self.format.mantissa)
        return rows, cutoff

    def open_top_k(self, peaks: Tensor, settings: Tensor, rows: Rows, cutoff: Cutoff, bins: int) -> Bracket:
        bracket = Bracket(*_new(peaks, *[LONG] * 5))
        _run(fused.open_top_k, peaks, peaks, settings, rows, cutoff, bins, bracket)
        return bracket

    def open_top_p(
        self, peaks: Tensor, settings: Tensor, rows: Rows, cutoff: Cutoff, min_p: bool, bins: int
    ) -> tuple[Bracket, Cutoff]:
        out = Bracket(*_new(peaks, *[LONG] * 5)), Cutoff(*_new(peaks, *[LONG] * 3))
        _run(fused.open_top_p, peaks, peaks, settings, rows, cutoff, bins, *out, min_p, self.format.mantissa)
        return out

    def aim(self, settings: Tensor, rows: Rows, before: Cutoff, bracket: Bracket, tally: Tensor) -> Bracket:
        goal = torch.empty_like(bracket.goal)
        _run(
            fused.aim,
            goal,
            settings,
            rows,
            before,
            bracket.goal,
            tally,
            tally.stride(0),
            goal,
            self.format.mantissa,
        )
        return bracket._replace(goal=goal)

    def narrow(
        self, bracket: Bracket, cutoff: Cutoff, tally: Tensor, by_mass: bool, keep_ties: bool, bins: int
    ) -> tuple[Bracket, Cutoff]:
        out = Bracket(*_new(tally, *[LONG] * 5)), Cutoff(*_new(tally, *[LONG] * 3))
        _run(
            fused.narrow,
            tally,
            bracket,
            cutoff,
            tally,
            tally.stride(0),
            tally.shape[1],
            bins,
            *out,
            by_mass,
            keep_ties,
        )
        return out

    def finish(
        self, peaks: Tensor, targets: Tensor, rows: Rows, cutoff: Cutoff, sums: Tensor, include_outside: bool
    ) -> Scores:
        scores = Scores(
            Outputs(*_new(peaks, *[SINGLE] * 4, torch.bool, LONG)),
            Ties(cutoff.key, *_new(peaks, LONG, LONG)),
            Softmax(*_new(peaks, *[DOUBLE] * 3)),
            Softmax(*_new(peaks, *[DOUBLE] * 3)),
        )
        place = (self.shard.ranks, self.shard.start, self.shard.columns)
        _run(
            fused.finish,
            peaks,
            peaks,
            targets,
            rows,
            cutoff,
            sums,
            *place,
            *scores,
            include_outside,
            self.format.mantissa,
        )
        return scores

    def slopes(
        self, rows: Rows, filtered: Softmax, unfiltered: Softmax, grads: Sequence[Tensor | None]
    ) -> Slopes:
        slopes = Slopes(*_new(rows.state, *[DOUBLE] * 5))
        upstream = [part for grad in grads for part in (grad, 0 if grad is None else grad.stride(0))]
        _run(fused.slopes, rows.state, rows.temperature, filtered, unfiltered, *upstream, slopes)
        return slopes
