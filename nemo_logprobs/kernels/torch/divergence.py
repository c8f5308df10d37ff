"""The kernels of `kernels/divergence.py` in plain torch operations, a bounded chunk of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..divergence import FORWARD_KL, JSD, NEAR, REVERSE_KL, Pair, Row
from ..indexing import unravel
from . import CPU_CHUNK, DEVICE_CHUNK


class Chunk(NamedTuple):
    span: slice  # of the rows
    place: tuple[Tensor, ...]  # the same, in the logits
    row: Row  # each field is [rows, 1]
    dropped: Tensor
    x: Tensor  # the student's logits and the teacher's, with -inf where they are dropped
    y: Tensor


def normalisers(pair: Pair, table: Tensor, out: Tensor) -> None:
    for chunk in _chunks(pair, table):
        for side, logits in enumerate((chunk.x, chunk.y)):
            peak = torch.nn.functional.pad(logits, (0, 1), value=torch.finfo(logits.dtype).min).amax(1)
            masses = ((logits - peak[:, None]) * chunk.row.scale.to(logits.dtype)).exp_()
            out[chunk.span, side], out[chunk.span, 2 + side] = peak, masses.sum(1, dtype=torch.float64)


def terms(pair: Pair, table: Tensor, out: Tensor) -> None:
    out.zero_()
    for chunk in _chunks(pair, table):
        q, p, d = _probabilities(chunk.row, chunk.x, chunk.y)
        if pair.kind == JSD:
            m, shift = q * (1 - pair.beta) + p * pair.beta, _log_mixture(d, pair.beta)
            sides = {0: _term(q, m, d.clamp(max=0) - shift), 1: _term(p, m, -d.clamp(min=0) - shift)}
        elif pair.kind == REVERSE_KL:
            sides = {0: _term(q, p, d).masked_fill_((chunk.y == -math.inf) & (chunk.x > chunk.y), math.inf)}
        else:
            sides = {1: _term(p, q, -d).masked_fill_((chunk.x == -math.inf) & (chunk.y > chunk.x), math.inf)}
        for side, each in sides.items():
            out[chunk.span, side] = each.masked_fill_(chunk.dropped, 0).sum(1, dtype=torch.float64)


def gradient(pair: Pair, table: Tensor, out: Tensor) -> None:
    for chunk in _chunks(pair, table):
        grad = token_gradient(pair.kind, pair.beta, chunk.row, chunk.x, chunk.y)
        grad = torch.where(chunk.dropped, chunk.row.rest.to(grad.dtype), grad)
        torch.atleast_2d(out)[chunk.place] = grad.to(out.dtype)


def token_gradient(kind: int, beta: float, row: Row, x: Tensor, y: Tensor) -> Tensor:
    """Of tokens that count, from both sides' logits. The fields of `row` broadcast against those."""
    q, p, d = _probabilities(row, x, y)
    ratio = d.clamp(max=0) - _log_mixture(d, beta) if kind == JSD else d
    slope = q - p if kind == FORWARD_KL else q * ratio - q * row.baseline.to(q.dtype)
    return slope * row.factor.to(q.dtype)


def _chunks(pair: Pair, table: Tensor) -> Iterator[Chunk]:
    student, teacher = (torch.atleast_2d(each.detach()) for each in (pair.student, pair.teacher))
    column, numbers = (torch.arange(n, device=table.device) for n in (student.shape[-1], len(table)))
    most = max((CPU_CHUNK if table.is_cpu else DEVICE_CHUNK) // max(len(column), 1), 1)
    for start in range(0, len(table), most):
        span = slice(start, start + most)
        index, row = unravel(numbers[span], student), Row._make(table[span, :, None].unbind(1))
        x, y, edge = (each.to(pair.compute) for each in (student[index], teacher[index], row.edge))
        if y.shape != x.shape:  # in their padding alone
            y = torch.nn.functional.pad(y, (0, x.shape[1] - y.shape[1]))
        dropped = (column >= row.columns.long()) | (x < edge) | ((x == edge) & (column >= row.stop.long()))
        yield Chunk(span, index, row, dropped, *(each.masked_fill_(dropped, -math.inf) for each in (x, y)))


def _probabilities(exact: Row, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q, p and ln(q / p), which is finite even where one of them is 0."""
    row = Row._make(each.to(x.dtype) for each in exact)
    a, b = (
        ((logits - peak) * row.scale).clamp_(torch.finfo(logits.dtype).min, 0)
        for logits, peak in ((x, row.peak), (y, row.teacher_peak))
    )
    gap = (exact.log_mass - exact.teacher_log_mass).to(a.dtype)
    return (a - row.log_mass).exp_(), (b - row.teacher_log_mass).exp_(), a - b - gap


def _log_mixture(d: Tensor, beta: float) -> Tensor:
    """ln(m / max(q, p))."""
    less = (-d.abs()).exp_()
    return (
        torch.where(d > 0, less * beta + (1 - beta), less * (1 - beta) + beta).log_().masked_fill_(d == 0, 0)
    )


def _term(u: Tensor, m: Tensor, r: Tensor) -> Tensor:
    """u r - u + m, where r is ln(u / m)."""
    near = r.abs() < (NEAR if r.dtype == torch.float32 else NEAR / 100)
    series = 1 / 2 + r * (-1 / 6 + r * (1 / 24 + r * (-1 / 120 + r / 720)))
    return torch.where(near, u * r * r * series, u * r - u + m)
