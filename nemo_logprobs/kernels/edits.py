"""Logits processors as tables, and the two kernels that apply them. Each backend has its own `edits.py`.

A row's penalties visit each distinct token of its history once, and find its count by bisection. Its logit
x becomes repeat(x + before) + after. In vLLM's order `before` is the bias, and `after` is what the frequency
and presence penalties add. In SGLang's they change places.
"""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .pages import prefer_huge_pages, row_stride
from .state import BLOCK, BROKEN, SCORED, fields

# Columns of `Processors.rows`. The row's output so far has the positions from OUTPUT to END, and its history
# has `tokens[FIRST:LAST]`. From SPANS on, each two columns are a slice of `masked`.
USED, OUTPUT, END, FIRST, LAST, SPANS = range(6)


class Processors(NamedTuple):
    """The edits that fall on one shard, for some rows. Floats are float32 or float64, and integers int64."""

    backend: str
    dtype: torch.dtype  # of the edited logits
    rows: Tensor  # [rows, SPANS + 2 n]
    bias: Tensor  # [width], with -inf for a token that is masked in every row
    masked: Tensor  # columns
    repetition: Tensor  # [1]: the penalty
    lowered: Tensor  # what the frequency and presence penalties subtract, for each count
    tokens: Tensor  # [n, 3]: a column, and the start and stop of its occurrences in one sequence
    occurrences: Tensor  # (that start << 32) + a position, ascending
    live: Tensor  # bool [rows, blocks]: the only blocks that matter; or [0, 0] if all do
    bias_last: bool  # SGLang's order, in which the repetition penalty also spares the prompt's tokens

    def select(self, rows: Tensor | slice) -> Processors:
        return self._replace(rows=self.rows[rows], live=self.live[rows] if self.live.numel() else self.live)

    def for_gradient(self, block_max: Tensor, state: Tensor, columns: int) -> Processors:
        """With only those blocks live in which a filtered gradient may be other than 0.

        Edited rows are aligned, so on every backend their first whole block starts at column 0.
        """
        row, whole = fields(state), columns // BLOCK
        reached = block_max[:, :whole] >= row.key.to(block_max.dtype)[:, None]
        live = reached.new_ones((len(state), len(self.bias) // BLOCK + 1))
        live[:, :whole] = reached.where(row.status[:, None] == SCORED, row.status[:, None] == BROKEN)
        return self._replace(live=live.scatter_(1, row.target.clamp(min=0)[:, None] // BLOCK, True))

    def new_rows(self, count: int) -> Tensor:
        """Memory for `edit`."""
        width = len(self.bias)
        padded = self.bias.new_empty((count, row_stride(width)), dtype=self.dtype)
        return prefer_huge_pages(padded)[:, :width]

    def edit(self, logits: Tensor, start: int = 0, out: Tensor | None = None) -> Tensor:
        """An edited copy of the logits' rows from number `start` on. A row that isn't USED has anything."""
        out = self.new_rows(len(self.rows)) if out is None else out[: len(self.rows)]
        if out.numel():
            self._kernels().edit(self, logits.detach().resolve_neg(), start, out)
        return out

    def backward(self, grad: Tensor, logits: Tensor, out: Tensor, start: int = 0) -> Tensor:
        """From the gradient of `edit`'s rows, which it overwrites, to that of the logits' rows.

        `out` may be the logits. Only the repetition penalty has a slope other than 1.
        """
        if grad.numel():
            self._kernels().backward(self, grad, logits.detach().resolve_neg(), start, out)
        return out

    def _kernels(self) -> Any:
        return importlib.import_module(f"{__package__}.{self.backend}.edits")
