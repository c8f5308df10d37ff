"""The kernels of `kernels/divergence.py`, each over a range of rows. They compute in float32."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..divergence import FORWARD_KL, JSD, NEAR, REVERSE_KL, Pair, Row
from ..state import BLOCK
from .compiler import Kernel
from .floats import LN2, Span, doubles, emit, flush, load, logarithm, power, values
from .lanes import bits, fma, ramp, repeat, save, where
from .passes import Grid, Vector, grid_of, row_of
from .pipeline import inline
from .row_ops import Array, total_of
from .scalars import empty, larger, smaller

LOWEST = float(np.finfo(np.float32).min)
RUN = 16 * BLOCK  # columns that are summed in float32, before that is added to a float64


class Sides(NamedTuple):
    """A Pair, and its table."""

    kind: int
    beta: float
    student: Grid
    teacher: Grid
    table: Array


def normalisers(pair: Pair, table: Tensor, out: Tensor) -> None:
    normalise_rows(len(table), pair.student.shape[-1], _sides(pair, table), out)


def terms(pair: Pair, table: Tensor, out: Tensor) -> None:
    sum_terms(len(table), pair.student.shape[-1], _sides(pair, table), out)


def gradient(pair: Pair, table: Tensor, out: Tensor) -> None:
    write_gradient(len(table), pair.student.shape[-1], _sides(pair, table), grid_of(out))


def _sides(pair: Pair, table: Tensor) -> Sides:
    return Sides(pair.kind, pair.beta, grid_of(pair.student), grid_of(pair.teacher), table.numpy())


@inline
def _open(sides: Sides, r: int) -> tuple[Row, Span, Span]:
    t, x, y = sides.table[r], row_of(sides.student, r), row_of(sides.teacher, r)
    row = Row(np.int64(t[0]), t[1], np.int64(t[2]), t[3], t[4], t[5], t[6], t[7], t[8], t[9], t[10])
    return (
        row,
        Span(x.address, x.stride, row.columns, x.fill),
        Span(y.address, y.stride, row.columns, y.fill),
    )


@inline
def _all(value: float) -> Vector:
    return repeat(np.float32(value), BLOCK)


@inline
def _max(a: Vector, b: Vector) -> Vector:
    return where(a > b, a, b)


@inline
def _read(row: Row, student: Span, teacher: Span, start: int) -> tuple[bool, Vector, Vector]:
    """Whether any token of a block counts, and both sides' logits, with -inf for those that don't."""
    x, nothing = values(load(student, start, BLOCK)), _all(-math.inf)
    if row.edge == -math.inf and row.stop >= row.columns:
        return True, x, values(load(teacher, start, BLOCK))
    dropped = (x < row.edge) | ((x == row.edge) & (ramp(BLOCK) + start >= row.stop))
    if bits(dropped) == -1:
        return False, nothing, nothing
    return True, where(dropped, nothing, x), where(dropped, nothing, values(load(teacher, start, BLOCK)))


@inline
def _exp(z: Vector, less: float) -> Vector:
    """exp(z - less)."""
    return power(fma(z, 1 / LN2, -less / LN2))[1]


@inline
def _probabilities(row: Row, x: Vector, y: Vector) -> tuple[Vector, Vector, Vector]:
    """q, p and ln(q / p), which is finite even where one of them is 0. Those that go unused cost nothing."""
    a, b = _max((x - row.peak) * row.scale, LOWEST), _max((y - row.teacher_peak) * row.scale, LOWEST)
    return _exp(a, row.log_mass), _exp(b, row.teacher_log_mass), a - b - (row.log_mass - row.teacher_log_mass)


@inline
def _log_mixture(d: Vector, beta: float) -> Vector:
    """ln(m / max(q, p))."""
    less = _exp(_max(d, d * -1) * -1, 0.0)
    mixed = where(d > 0, fma(less, beta, 1 - beta), fma(less, 1 - beta, beta))
    return where(d == 0, d, logarithm(mixed))


@inline
def _term(u: Vector, m: Vector, r: Vector) -> Vector:
    """u r - u + m, where r is ln(u / m)."""
    series, square = fma(fma(fma(fma(r, 1 / 720, -1 / 120), r, 1 / 24), r, -1 / 6), r, 1 / 2), r * r
    return where(square < NEAR * NEAR, u * square * series, fma(u, r, m - u))


@inline
def _total(lanes: Vector, scratch: Array) -> float:
    save(scratch, lanes)
    return total_of(scratch)


@inline
def _greatest(lanes: Vector, scratch: Array) -> float:
    save(scratch, doubles(lanes))
    greatest = scratch[0]
    for number in scratch:
        greatest = larger(greatest, number)
    return greatest


@Kernel
def normalise_rows(first: int, last: int, sides: Sides, out: Array) -> None:
    """A row stays in the cache from its first pass to its second."""
    scratch = empty(BLOCK, np.float64)
    for r in range(first, last):
        row, student, teacher = _open(sides, r)
        top, teacher_top, sound = _all(LOWEST), _all(LOWEST), -1
        for start in range(0, row.columns, BLOCK):
            _, x, y = _read(row, student, teacher, start)
            top, teacher_top = _max(x, top), _max(y, teacher_top)
            sound &= bits((x < math.inf) & (y < math.inf))
        peak, teacher_peak, scale = _greatest(top, scratch), _greatest(teacher_top, scratch), row.scale / LN2

        mass = teacher_mass = repeat(0.0 if sound == -1 else math.nan, BLOCK)
        for run in range(0, row.columns, RUN):
            some, teacher_some = _all(0), _all(0)
            for start in range(run, smaller(run + RUN, row.columns), BLOCK):
                live, x, y = _read(row, student, teacher, start)
                if live:
                    some = some + power((x - peak) * scale)[1]
                    teacher_some = teacher_some + power((y - teacher_peak) * scale)[1]
            mass, teacher_mass = mass + doubles(some), teacher_mass + doubles(teacher_some)
        out[r, 0], out[r, 1] = peak, teacher_peak
        out[r, 2], out[r, 3] = _total(mass, scratch), _total(teacher_mass, scratch)


@Kernel
def sum_terms(first: int, last: int, sides: Sides, out: Array) -> None:
    scratch, beta, infinite = empty(BLOCK, np.float64), sides.beta, _all(math.inf)
    for r in range(first, last):
        row, student, teacher = _open(sides, r)
        total = teacher_total = repeat(0.0, BLOCK)
        for run in range(0, row.columns, RUN):
            some, teacher_some = _all(0), _all(0)
            for start in range(run, smaller(run + RUN, row.columns), BLOCK):
                live, x, y = _read(row, student, teacher, start)
                if not live:
                    continue
                q, p, d = _probabilities(row, x, y)
                if sides.kind == JSD:
                    m, shift = fma(q, 1 - beta, p * beta), _log_mixture(d, beta)
                    some = some + _term(q, m, where(d < 0, d, 0) - shift)
                    teacher_some = teacher_some + _term(p, m, where(d > 0, d * -1, 0) - shift)
                elif sides.kind == REVERSE_KL:
                    some = some + where((y == -math.inf) & (x > y), infinite, _term(q, p, d))
                else:
                    teacher_some = teacher_some + where(
                        (x == -math.inf) & (y > x), infinite, _term(p, q, d * -1)
                    )
            total, teacher_total = total + doubles(some), teacher_total + doubles(teacher_some)
        out[r, 0], out[r, 1] = _total(total, scratch), _total(teacher_total, scratch)


@Kernel
def write_gradient(first: int, last: int, sides: Sides, output: Grid) -> None:
    for r in range(first, last):
        (row, student, teacher), out = _open(sides, r), row_of(output, r)
        for start in range(0, out.width, BLOCK):
            grad = _all(row.rest)
            if start < row.columns:
                live, x, y = _read(row, student, teacher, start)
                if live:  # a dropped token has q = p = 0
                    q, p, d = _probabilities(row, x, y)
                    if sides.kind == FORWARD_KL:
                        grad = (q - p) * row.factor
                    else:
                        ratio = where(d < 0, d, 0) - _log_mixture(d, sides.beta) if sides.kind == JSD else d
                        grad = fma(q, ratio, q * -row.baseline) * row.factor
            emit(out, start, grad, output.streams)
    flush()
