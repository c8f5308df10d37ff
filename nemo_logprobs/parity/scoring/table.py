"""Columns with an entry for each token."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

Table = dict[str, Tensor]

SIDES = ("sampler", "trainer")
"""Whose logprobs are checked. Each is a column, with NaN where there is none."""


def take(table: Table, rows: Tensor | slice) -> Table:
    return {name: column[rows] for name, column in table.items()}


def cat(tables: Sequence[Table]) -> Table:
    return {name: torch.cat([table[name] for table in tables]) for name in tables[0]}


def count_by(keys: Tensor, values: Tensor) -> Tensor:
    """For each entry, the sum of `values` over the entries that share its key."""
    _, group = keys.unique(return_inverse=True)
    return group.bincount(values.double())[group]
