"""Reading and writing listed tokens of logits that have any strides, with no wait for the device."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def unravel(row: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
    """Row numbers as an index for each leading dimension. A strided tensor can't be flattened for free."""
    index = []
    for size in reversed(logits.shape[:-1]):
        index.append(row % max(size, 1))
        row = row // max(size, 1)
    return tuple(reversed(index))


def take(logits: Tensor, row: Tensor, columns: Tensor) -> Tensor:
    """[n, m]: in each of the n rows, the logits at m columns, with -inf for the column -1."""
    if not logits.numel():
        return logits.new_full(columns.shape, -math.inf)
    values = logits[(*unravel(row[:, None], logits), columns.clamp(min=0))]
    return values.masked_fill_(columns < 0, -math.inf)


def put(out: Tensor, row: Tensor, columns: Tensor, values: Tensor) -> None:
    """The reverse of `take`. Where a column is repeated, so must its value be."""
    if not out.numel():
        return
    # Leaving the empty slots out would wait for the device. So they go to column 0, which is then put right.
    values, leading = values.to(out.dtype), torch.nn.functional.pad(out[..., 0].reshape(-1), (0, 1))
    leading[row[:, None].where(columns == 0, -1)] = values
    out[(*unravel(row[:, None], out), columns.clamp(min=0))] = values
    out[..., 0] = leading[:-1].view(out.shape[:-1])
