"""The kernels of `kernels/edits.py` in plain torch operations, a bounded chunk of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..edits import END, FIRST, LAST, OUTPUT, SPANS, Processors
from ..indexing import unravel
from . import CPU_CHUNK, DEVICE_CHUNK


def edit(processors: Processors, logits: Tensor, start: int, out: Tensor) -> None:
    forbidden = processors.bias == -math.inf
    for rows, index, part in _chunks(processors, logits, start, out):
        part.copy_(logits[index]).add_(processors.bias)
        tokens, any_token = _slices(processors.tokens, rows[:, FIRST], rows[:, LAST], part)
        if tokens.numel():
            column, x, penalty, after = _penalised(processors, rows, tokens, logits, index)
            edited = _repeat(x, x, penalty) + after
            part.scatter_(1, column, edited.where(any_token, part.gather(1, column)))
        part.masked_fill_(forbidden, -math.inf)
        for first in range(SPANS, rows.shape[1], 2):
            column, any_token = _slices(processors.masked, rows[:, first], rows[:, first + 1], part)
            part.scatter_(1, column, part.gather(1, column).masked_fill_(any_token, -math.inf))


def backward(processors: Processors, grad: Tensor, logits: Tensor, start: int, out: Tensor) -> None:
    for rows, index, part in _chunks(processors, logits, start, grad):
        tokens, any_token = _slices(processors.tokens, rows[:, FIRST], rows[:, LAST], part)
        if tokens.numel():
            column, x, penalty, _ = _penalised(processors, rows, tokens, logits, index)
            given = part.gather(1, column)
            part.scatter_(1, column, _repeat(given, x, penalty).where(any_token, given))
        out[index] = part.to(out.dtype)


def _penalised(
    processors: Processors, rows: Tensor, tokens: Tensor, logits: Tensor, index: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For [rows, n] tokens: the column, x + before, the repetition penalty, and `after`."""
    column, run = tokens[..., 0], tokens[..., 1] << 32
    output, end = (torch.searchsorted(processors.occurrences, run + rows[:, i, None]) for i in (OUTPUT, END))
    x, bias = logits[(*(each[:, None] for each in index), column)], processors.bias[column]
    lowered = processors.lowered[end - output]
    if processors.bias_last:
        return column, x - lowered, processors.repetition.where(end > output, 1), bias
    return column, x + bias, processors.repetition, -lowered


def _repeat(values: Tensor, logits: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(logits > 0, values / penalty, values * penalty)


def _chunks(
    processors: Processors, logits: Tensor, start: int, edited: Tensor
) -> Iterator[tuple[Tensor, tuple[Tensor, ...], Tensor]]:
    """Each one's part of `processors.rows`, its index in the logits, and its part of `edited`."""
    most = max((CPU_CHUNK if logits.is_cpu else DEVICE_CHUNK) // logits.shape[-1], 1)
    numbers = torch.arange(start, start + len(edited), device=logits.device)
    for rows, some, part in zip(
        *(each.split(most) for each in (processors.rows, numbers, edited)), strict=True
    ):
        yield rows, unravel(some, logits), part


def _slices(table: Tensor, start: Tensor, stop: Tensor, part: Tensor) -> tuple[Tensor, Tensor]:
    """table[start:stop] for each row, filled up with its last entry, and whether it has one."""
    # A row names no column twice. On a device that bound must do, since a better one would mean waiting.
    longest = int((stop - start).max()) if table.is_cpu else min(len(table), part.shape[1])
    places = (start[:, None] + torch.arange(longest, device=table.device)).minimum(stop[:, None] - 1)
    return table[places], (stop > start)[:, None]
