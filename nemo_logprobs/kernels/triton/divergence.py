"""The kernels of `kernels/divergence.py`. One program takes one row, and computes in float32."""

import struct
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from .. import divergence
from ..divergence import Pair, Row
from ..keys import FORMATS
from .floats import INF, LN2, decode, encode
from .launch import Float64s, Int32, Kernel, inline, with_registers
from .row_ops import LOWEST, store_all
from .tiles import Grid, at, grid_of, is_aligned, row_number, row_pointer

REVERSE_KL, FORWARD_KL, JSD, NEAR, FIELDS = map(
    tl.constexpr,
    (divergence.REVERSE_KL, divergence.FORWARD_KL, divergence.JSD, divergence.NEAR, len(Row._fields)),
)
VECTORS, WIDE = tl.constexpr(256), tl.constexpr(8)  # the shape of a tile
NORMALISERS, TERMS, GRADIENT = map(tl.constexpr, range(3))


class Sides(NamedTuple):
    """A Pair, and its table."""

    kind: Int32
    beta: Int32  # the bits of a float32,
    alpha: Int32  # and those of 1 - beta
    student: Grid
    teacher: Grid
    table: Float64s
    width: Int32


def normalisers(pair: Pair, table: Tensor, out: Tensor) -> None:
    _launch(normalise_rows, pair, table, out)


def terms(pair: Pair, table: Tensor, out: Tensor) -> None:
    _launch(sum_terms, pair, table, out)


def gradient(pair: Pair, table: Tensor, out: Tensor) -> None:
    _launch(write_gradient, pair, table, grid_of(out))


def _launch(kernel: Kernel, pair: Pair, table: Tensor, out: Any) -> None:
    beta, alpha = struct.unpack("2i", struct.pack("2f", pair.beta, 1 - pair.beta))
    sides = Sides(
        pair.kind, beta, alpha, grid_of(pair.student), grid_of(pair.teacher), table, pair.student.shape[-1]
    )
    formats = FORMATS[pair.student.dtype].mantissa, FORMATS[pair.teacher.dtype].mantissa
    kernel(table.device, (formats, len(sides.student.sizes)), len(table), sides, out, *formats)


@inline
def _load_row(table: tl.tensor) -> Row:
    """`teacher_log_mass` is given less `log_mass`, which float32 couldn't subtract well."""
    t = table + row_number() * FIELDS
    return Row(
        tl.load(t).to(tl.int32),
        tl.load(t + 1).to(tl.float32),
        tl.load(t + 2).to(tl.int32),
        tl.load(t + 3).to(tl.float32),
        tl.load(t + 4).to(tl.float32),
        tl.load(t + 5).to(tl.float32),
        tl.load(t + 6).to(tl.float32),
        (tl.load(t + 7) - tl.load(t + 6)).to(tl.float32),
        tl.load(t + 8).to(tl.float32),
        tl.load(t + 9).to(tl.float32),
        tl.load(t + 10).to(tl.float32),
    )


@inline
def _exp(z: tl.tensor) -> tl.tensor:
    return tl.exp2(z * (1 / LN2))


@inline
def _probabilities(row: Row, x: tl.tensor, y: tl.tensor) -> tl.tuple:
    """q and p; ln(q / p), which is finite even where one of them is 0; and the less over the greater."""
    a = tl.maximum((x - row.peak) * row.scale, LOWEST)
    b = tl.maximum((y - row.teacher_peak) * row.scale, LOWEST)
    d = a - b + row.teacher_log_mass
    greater, less = _exp(tl.maximum(a, b - row.teacher_log_mass) - row.log_mass), _exp(-tl.abs(d))
    return tl.where(d > 0, greater, greater * less), tl.where(d > 0, greater * less, greater), d, less


@inline
def _weights(sides: Sides) -> tl.tuple:
    return sides.alpha.to(tl.float32, bitcast=True), sides.beta.to(tl.float32, bitcast=True)


@inline
def _log_mixture(sides: Sides, d: tl.tensor, less: tl.tensor) -> tl.tensor:
    """ln(m / max(q, p))."""
    alpha, beta = _weights(sides)
    return tl.where(d == 0, 0.0, tl.log(tl.where(d > 0, less * beta + alpha, less * alpha + beta)))


@inline
def _term(u: tl.tensor, m: tl.tensor, r: tl.tensor) -> tl.tensor:
    """u r - u + m, where r is ln(u / m)."""
    series = tl.fma(tl.fma(tl.fma(tl.fma(r, 1 / 720, -1 / 120), r, 1 / 24), r, -1 / 6), r, 1 / 2)
    return tl.where(tl.abs(r) < NEAR, u * r * r * series, tl.fma(u, r, m - u))


@inline
def _add_mass(logits: tl.tensor, scale: tl.tensor, peak: tl.tensor, mass: tl.tensor) -> tl.tuple:
    """An online softmax's step, for each vector."""
    higher = tl.maximum(peak, tl.max(logits, 1))
    more = tl.sum(tl.exp2((logits - higher[:, None]) * (scale * (1 / LN2))), 1)
    return higher, mass * _exp((peak - higher) * scale).to(tl.float64) + more.to(tl.float64)


@inline
def _add_terms(
    sides: Sides, row: Row, x: tl.tensor, y: tl.tensor, own: tl.tensor, theirs: tl.tensor
) -> tl.tuple:
    q, p, d, less = _probabilities(row, x, y)
    if sides.kind == JSD:
        alpha, beta = _weights(sides)
        m, shift = q * alpha + p * beta, _log_mixture(sides, d, less)
        own += tl.sum(_term(q, m, tl.minimum(d, 0.0) - shift), 1).to(tl.float64)
        theirs += tl.sum(_term(p, m, tl.minimum(-d, 0.0) - shift), 1).to(tl.float64)
    elif sides.kind == REVERSE_KL:
        own += tl.sum(tl.where((y == -INF) & (x > y), INF, _term(q, p, d)), 1).to(tl.float64)
    else:
        theirs += tl.sum(tl.where((x == -INF) & (y > x), INF, _term(p, q, -d)), 1).to(tl.float64)
    return own, theirs


@inline
def _slope(sides: Sides, row: Row, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    q, p, ratio, less = _probabilities(row, x, y)
    if sides.kind == JSD:
        ratio = tl.minimum(ratio, 0.0) - _log_mixture(sides, ratio, less)
    return tl.where(sides.kind == FORWARD_KL, q - p, q * ratio - q * row.baseline)


@inline
def _sweep(
    sides: Sides,
    row: Row,
    rows: tl.tuple,
    span: tl.tuple,
    sums: tl.tuple,
    STEP: tl.constexpr,
    FORMATS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Take a STEP over some columns of the student's row, the teacher's and the gradient's."""
    peak, teacher_peak, own, theirs = sums
    student, teacher, out = rows
    first, last = span
    while first < last:
        vector = first + tl.arange(0, VECTORS)[:, None] * WIDE
        column = vector + tl.arange(0, WIDE)[None, :]
        lead = vector if ALIGNED else column  # a vector is loaded whole or not at all
        read = lead < tl.minimum(last, row.columns)
        x = decode(tl.load(at(student[0], student[1], 0, column, ALIGNED), read, 0), FORMATS[0])
        y = decode(tl.load(at(teacher[0], teacher[1], 0, column, ALIGNED), read, 0), FORMATS[1])
        dropped = (column >= tl.minimum(last, row.columns)) | (x < row.edge)
        dropped |= (x == row.edge) & (column >= row.stop)
        x, y = tl.where(dropped, -INF, x), tl.where(dropped, -INF, y)
        if STEP == NORMALISERS:
            peak, own = _add_mass(x, row.scale, peak, own)
            teacher_peak, theirs = _add_mass(y, row.scale, teacher_peak, theirs)
        elif STEP == TERMS:
            own, theirs = _add_terms(sides, row, x, y, own, theirs)
        else:
            grad = tl.where(dropped, row.rest, _slope(sides, row, x, y) * row.factor)
            tl.store(at(out[0], out[1], 0, column, ALIGNED), encode(grad, FORMATS[0]), lead < last)
        first += VECTORS * WIDE
    return peak, teacher_peak, own, theirs


@inline
def _whole_row(sides: Sides, row: Row, out: tl.tuple, STEP: tl.constexpr, FORMATS: tl.constexpr) -> tl.tuple:
    """By vectors as far as the rows are aligned, and then by single columns."""
    rows = (row_pointer(sides.student), row_pointer(sides.teacher), out)
    aligned = is_aligned(rows[0][0], rows[0][1], 0) & is_aligned(rows[1][0], rows[1][1], 0)
    last = sides.width if STEP == GRADIENT else row.columns
    middle = tl.where(aligned & is_aligned(out[0], out[1], 0), last // WIDE * WIDE, 0)
    lowest, zeros = tl.full([VECTORS], LOWEST, tl.float32), tl.zeros([VECTORS], tl.float64)
    sums = _sweep(sides, row, rows, (middle * 0, middle), (lowest, lowest, zeros, zeros), STEP, FORMATS, True)
    return _sweep(sides, row, rows, (middle, last), sums, STEP, FORMATS, False)


@inline
def _merged(peaks: tl.tensor, masses: tl.tensor, scale: tl.tensor) -> tl.tuple:
    peak = tl.max(peaks)
    return peak, tl.sum(masses * _exp((peaks - peak) * scale).to(tl.float64))


@with_registers(168)
def normalise_rows(sides: Sides, out: Float64s, MANTISSA: tl.constexpr, TEACHER: tl.constexpr) -> None:
    row = _load_row(sides.table)
    sums = _whole_row(sides, row, row_pointer(sides.student), NORMALISERS, (MANTISSA, TEACHER))
    own, theirs = _merged(sums[0], sums[2], row.scale), _merged(sums[1], sums[3], row.scale)
    store_all(out + row_number() * 4, (own[0], theirs[0], own[1], theirs[1]))


@with_registers(168)
def sum_terms(sides: Sides, out: Float64s, MANTISSA: tl.constexpr, TEACHER: tl.constexpr) -> None:
    sums = _whole_row(sides, _load_row(sides.table), row_pointer(sides.student), TERMS, (MANTISSA, TEACHER))
    store_all(out + row_number() * 2, (tl.sum(sums[2]), tl.sum(sums[3])))


@with_registers(168)
def write_gradient(sides: Sides, out: Grid, MANTISSA: tl.constexpr, TEACHER: tl.constexpr) -> None:
    _whole_row(sides, _load_row(sides.table), row_pointer(out), GRADIENT, (MANTISSA, TEACHER))
