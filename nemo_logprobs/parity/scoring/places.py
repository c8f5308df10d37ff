"""Where the errors lie: by file, and on a grid of rollouts by positions. Its size is bounded."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..inputs.plan import CheckPlan
from .table import Table

MAP_ROWS, MAP_COLUMNS = 64, 96
_LARGEST = 9999.0  # the error of a masked token, which is infinite


class Sums(NamedTuple):
    """Of one file's errors."""

    tokens: float
    total: float
    absolute: float
    square: float
    unit: float  # the size of rounding

    def spread(self, total: float) -> float:
        """The standard error of a sum of the errors, or of their sizes."""
        return math.sqrt(max(self.square - total**2 / self.tokens, 0))


class Places:
    """By series: "sampler" and "trainer" are ours less that side's, and "direct" is trainer less sampler."""

    def __init__(self, plan: CheckPlan) -> None:
        self.firsts = torch.tensor([file.first for file in plan.files])
        self.rollouts, self.longest = plan.rollouts, plan.longest
        self.shape = min(self.rollouts, MAP_ROWS), min(self.longest, MAP_COLUMNS)
        self.sums: dict[str, Tensor] = {}  # [files, Sums]
        self.largest: dict[str, Tensor] = {}  # [files]
        self.cells: dict[str, Tensor] = {}  # [rows * columns, 2]: the tokens, and their squared errors

    def by_file(self, series: str) -> list[Sums]:
        return [Sums(*row) for row in self.sums[series].tolist()]

    def add(self, rows: Table, unit: Tensor) -> None:
        file = torch.bucketize(rows.rollout, self.firsts, right=True) - 1
        height, width = self.shape
        cell = (rows.rollout - 1) * height // self.rollouts * width + rows.index * width // self.longest
        for name, errors in (rows.error | {"direct": rows.trainer - rows.sampler}).items():
            if not (known := ~errors.isnan()).any():
                continue
            if name not in self.sums:
                self.sums[name] = torch.zeros(len(self.firsts), len(Sums._fields), dtype=torch.float64)
                self.largest[name] = torch.zeros(len(self.firsts), dtype=torch.float64)
                self.cells[name] = torch.zeros(height * width, 2, dtype=torch.float64)
            error = errors[known].double().clamp(-_LARGEST, _LARGEST)
            columns = torch.stack(
                [torch.ones_like(error), error, error.abs(), error.square(), unit[known].double()], 1
            )
            self.sums[name].index_add_(0, file[known], columns)
            self.largest[name].scatter_reduce_(0, file[known], error.abs(), "amax")
            self.cells[name].index_add_(0, cell[known], columns[:, [0, 3]])
