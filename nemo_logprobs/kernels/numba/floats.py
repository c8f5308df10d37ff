"""Loading, storing and exponentiating vectors of logits.

Numba has no 16-bit floats, so logits travel as integers, whose type names the format: int16 for bfloat16,
uint16 for float16, int32 for float32 and int64 for float64.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..keys import FORMATS
from ..state import BLOCK, ONE
from .lanes import I32, I64, Lanes, Lowered, call, constant, like

DTYPES = {
    types.int16: torch.bfloat16,
    types.uint16: torch.float16,
    types.int32: torch.float32,
    types.int64: torch.float64,
}

LN2 = math.log(2)

# 2^f on [-1/2, 1/2], highest power first: a minimax fit that is exactly 1 at 0, and within 1e-7 of the rest.
EXP2 = (0.00132647272, 0.00967151281, 0.0555073374, 0.240222421, 0.693146978, 1.0)

# Adding this to a double in [-1, 1] rounds it to a multiple of 1 / ONE, and leaves that in the low bits.
ROUNDER = 1.5 * 2**52 / ONE

LINE = 64  # bytes in a line of the cache
HALF = math.isqrt(int(ONE))
LIGHT = 2**21 / ONE  # a mass up to this fits a float32's digits


class Span(NamedTuple):
    """One row of a tensor, or of a buffer."""

    address: int
    stride: int  # in elements
    width: int
    fill: Any  # what a load gives past the width. Its type is the elements'


def _write(builder: ir.IRBuilder, vector: ir.Value, pointer: ir.Value, streams: ir.Value | None) -> None:
    """If it `streams`, whole cache lines go straight to memory, which spares reading them first."""
    if streams is None:
        builder.store(vector, pointer, align=1)
        return
    is_aligned = cgutils.is_null(builder, builder.and_(builder.ptrtoint(pointer, I64), I64(LINE - 1)))
    with builder.if_else(builder.and_(streams, is_aligned)) as (to_memory, to_cache):
        with to_memory:
            hint = builder.module.add_metadata([I32(1)])
            builder.store(vector, pointer, align=LINE).set_metadata("nontemporal", hint)
        with to_cache:
            builder.store(vector, pointer, align=1)


def _access(
    builder: ir.IRBuilder,
    row: ir.Value,
    start: ir.Value,
    vector: ir.Value,
    writes: bool,
    streams: ir.Value | None = None,
) -> ir.Value:
    """One vector access where the lanes are adjacent and all in the row, else one access for each."""
    address, stride, width = (builder.extract_value(row, field) for field in range(3))
    element, count = vector.type.element, I64(vector.type.count)
    first = builder.gep(builder.inttoptr(address, element.as_pointer()), [builder.mul(start, stride)])
    left = builder.sub(width, start)
    fits = adjacent = builder.icmp_signed(">=", left, count)
    if vector.type.count > 1:
        adjacent = builder.and_(fits, builder.icmp_signed("==", stride, I64(1)))
    result = cgutils.alloca_once_value(builder, vector)
    with builder.if_else(adjacent, likely=True) as (together, apart):
        with together:
            pointer = builder.bitcast(first, vector.type.as_pointer())
            if writes:
                _write(builder, vector, pointer, streams)
            else:
                builder.store(builder.load(pointer, align=1), result)
        with apart:
            if vector.type.count > 1:
                buffer = cgutils.alloca_once_value(builder, vector)
                lanes = builder.bitcast(buffer, first.type)
                with cgutils.for_range(builder, builder.select(fits, count, left)) as loop:
                    near = builder.gep(lanes, [loop.index])
                    far = builder.gep(first, [builder.mul(loop.index, stride)])
                    source, destination = (near, far) if writes else (far, near)
                    builder.store(builder.load(source), destination)
                builder.store(builder.load(buffer), result)
    return builder.load(result)


@intrinsic(prefer_literal=True)
def load(typing: Any, row: Any, start: Any, count: Any) -> Lowered:
    lanes = Lanes(row[3], count.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        empty = ir.Constant(context.get_value_type(lanes), ir.Undefined)
        fill = builder.insert_element(empty, builder.extract_value(args[0], 3), I32(0))
        fill = builder.shuffle_vector(fill, empty, constant(like(empty, I32), 0))
        return _access(builder, args[0], args[1], fill, writes=False)

    return lanes(row, types.int64, count), generate


def _generate_store(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
    element, lanes = signature.args[0][3], signature.args[2]
    vector = args[2] if lanes.dtype == element else _encode(builder, args[2], DTYPES[element])
    _access(builder, args[0], args[1], vector, True, *args[3:])


@intrinsic
def store(typing: Any, row: Any, start: Any, lanes: Lanes) -> Lowered:
    """Write raw lanes, or float lanes rounded to the row's format. Those past its width are left out."""
    return types.none(row, types.int64, lanes), _generate_store


@intrinsic
def emit(typing: Any, row: Any, start: Any, block: Lanes, streams: Any) -> Lowered:
    """`store` for a block of a result. If it `streams`, it bypasses the caches, and `flush` must follow."""
    return types.none(row, types.int64, block, types.boolean), _generate_store


@intrinsic
def next_line(typing: Any, row: Any, start: Any) -> Lowered:
    """The first of some adjacent columns, from `start` on, with which a line of the cache begins."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        size = I64(row[3].bitwidth // 8)
        address = builder.add(builder.extract_value(args[0], 0), builder.mul(args[1], size))
        return builder.add(args[1], builder.udiv(builder.and_(builder.neg(address), I64(LINE - 1)), size))

    return types.int64(row, types.int64), generate


@intrinsic
def flush(typing: Any) -> Lowered:
    """Lets other threads see what was streamed."""

    def generate(context: Any, builder: ir.IRBuilder, *_: Any) -> None:
        builder.fence("seq_cst")

    return types.none(), generate


@intrinsic
def clear(typing: Any, row: Any, start: Any, stop: Any) -> Lowered:
    """Zeros in adjacent columns. The C library's routine can write memory without first reading it."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        size = I64(row[3].bitwidth // 8)
        first = builder.add(builder.extract_value(args[0], 0), builder.mul(args[1], size))
        count = builder.mul(builder.sub(args[2], args[1]), size)
        cgutils.memset(builder, builder.inttoptr(first, cgutils.voidptr_t), count, 0)

    return types.none(row, types.int64, types.int64), generate


def _encode(builder: ir.IRBuilder, x: ir.Value, dtype: torch.dtype) -> ir.Value:
    raw = like(x, ir.IntType(FORMATS[dtype].bits))
    if dtype == torch.float16:
        return builder.bitcast(builder.fptrunc(x, like(x, ir.HalfType())), raw)
    if dtype != torch.bfloat16:
        return builder.bitcast(x, raw)
    word = builder.bitcast(x, like(x, I32))
    odd = builder.and_(builder.lshr(word, constant(word.type, 16)), constant(word.type, 1))
    nearest = builder.lshr(
        builder.add(builder.add(word, constant(word.type, 0x7FFF)), odd), constant(word.type, 16)
    )
    return builder.trunc(
        builder.select(builder.fcmp_ordered("ord", x, x), nearest, constant(word.type, 0x7FC0)), raw
    )


@intrinsic
def values(typing: Any, raw: Lanes) -> Lowered:
    """Raw lanes as float32, or float64."""
    dtype = DTYPES[raw.dtype]
    lanes = Lanes(types.float64 if dtype == torch.float64 else types.float32, raw.count)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        x, result = args[0], context.get_value_type(lanes)
        if dtype == torch.float16:
            return builder.fpext(builder.bitcast(x, like(x, ir.HalfType())), result)
        if dtype == torch.bfloat16:
            x = builder.shl(builder.zext(x, like(x, I32)), constant(like(x, I32), 16))
        return builder.bitcast(x, result)

    return lanes(raw), generate


@intrinsic
def keys(typing: Any, raw: Lanes) -> Lowered:
    lanes = Lanes(types.Integer.from_bitwidth(raw.dtype.bitwidth), raw.count)
    return lanes(raw), lambda _, builder, __, args: _keys(builder, args[0], DTYPES[raw.dtype])


def _keys(builder: ir.IRBuilder, x: ir.Value, dtype: torch.dtype) -> ir.Value:
    form = FORMATS[dtype]
    magnitude = builder.and_(x, constant(x.type, ~form.missing))
    # As signed integers, the negative floats from -0 to -inf are the lowest, and negative NaNs follow.
    negative = builder.icmp_signed("<=", x, constant(x.type, form.missing + form.infinity))
    return builder.select(negative, builder.neg(magnitude), magnitude)


@intrinsic
def nearest_key(typing: Any, row: Any, value: Any) -> Lowered:
    """The key of a double, once that is rounded to a row's format."""
    dtype = DTYPES[row[3]]

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        x = builder.bitcast(args[1], ir.VectorType(ir.DoubleType(), 1))
        x = x if dtype == torch.float64 else builder.fptrunc(x, like(x, ir.FloatType()))
        return builder.sext(
            builder.extract_element(_keys(builder, _encode(builder, x, dtype), dtype), I32(0)), I64
        )

    return types.int64(row, types.float64), generate


@intrinsic
def raw_of(typing: Any, row: Any, key: Any) -> Lowered:
    """The element of a row that has this key."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        k = context.cast(builder, args[1], types.int64, row[3])
        sign = k.type(FORMATS[DTYPES[row[3]]].missing)
        return builder.select(builder.icmp_signed("<", k, k.type(0)), builder.or_(builder.neg(k), sign), k)

    return row[3](row, types.int64), generate


@intrinsic
def widen(typing: Any, lanes: Lanes) -> Lowered:
    """16-bit integers as int32. Wider ones stay as they are."""
    wide = lanes if lanes.dtype.bitwidth >= 32 else Lanes(types.int32, lanes.count)
    return wide(lanes), lambda context, builder, _, args: builder.sext(args[0], context.get_value_type(wide))


@intrinsic
def doubles(typing: Any, lanes: Lanes) -> Lowered:
    wide = Lanes(types.float64, lanes.count)
    return wide(lanes), lambda context, builder, _, args: builder.fpext(args[0], context.get_value_type(wide))


@intrinsic
def round_like(typing: Any, lanes: Lanes, model: Lanes) -> Lowered:
    """Doubles in the float type of `model`. A value below its range becomes its lowest finite one."""
    lowest = torch.finfo(torch.float64 if model.dtype == types.float64 else torch.float32).min

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        rounded, floor = builder.fptrunc(args[0], args[1].type), constant(args[1].type, lowest)
        return builder.select(builder.fcmp_ordered(">", rounded, floor), rounded, floor)

    return model(lanes, model), generate


@intrinsic
def power(typing: Any, lanes: Lanes) -> Lowered:
    """t and 2^t for t <= 0. A t too low to matter is raised to a finite one whose power is exactly 0."""
    single = lanes.dtype == types.float32

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        real, floor = args[0].type, constant(args[0].type, -127.0 if single else -1100.0)
        t = builder.select(builder.fcmp_ordered(">", args[0], floor), args[0], floor)
        if not single:
            return context.make_tuple(builder, signature.return_type, [t, call(builder, "exp2", real, t)])
        rounder = constant(real, 1.5 * 2**23 + 127)  # leaves round(t), biased as an exponent, in the low bits
        shifted = builder.fadd(t, rounder)
        fraction = builder.fsub(t, builder.fsub(shifted, rounder))
        series = constant(real, EXP2[0])
        for coefficient in EXP2[1:]:
            series = call(builder, "fmuladd", real, series, fraction, constant(real, coefficient))
        whole = builder.shl(builder.bitcast(shifted, like(t, I32)), constant(like(t, I32), 23))
        return context.make_tuple(
            builder, signature.return_type, [t, builder.fmul(series, builder.bitcast(whole, real))]
        )

    return types.UniTuple(lanes, 2)(lanes), generate


@intrinsic
def logarithm(typing: Any, lanes: Lanes) -> Lowered:
    """Of normal, positive float32. For 2^e f, it is e ln 2 + 2 atanh((f - 1) / (f + 1)), by its series."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        real, words = args[0].type, like(args[0], I32)
        word, one, places = builder.bitcast(args[0], words), constant(real, 1.0), constant(words, 23)
        exponent = builder.ashr(builder.sub(word, constant(words, 0x3F3504F3)), places)  # of sqrt(1/2)
        fraction = builder.bitcast(builder.sub(word, builder.shl(exponent, places)), real)
        ratio = builder.fdiv(builder.fsub(fraction, one), builder.fadd(fraction, one))
        square, series = builder.fmul(ratio, ratio), constant(real, 2 / 9)
        for odd in (7, 5, 3, 1):
            series = call(builder, "fmuladd", real, series, square, constant(real, 2 / odd))
        whole = builder.fmul(builder.sitofp(exponent, real), constant(real, LN2))
        return call(builder, "fmuladd", real, series, ratio, whole)

    return lanes(lanes), generate


def _fixed(builder: ir.IRBuilder, real: ir.Value) -> ir.Value:
    """round(x * ONE) as int64, for x in [-1, 1]. AVX2 has no such conversion, but it can add doubles."""
    x = builder.fpext(real, like(real, ir.DoubleType()))
    rounder, integers = constant(x.type, ROUNDER), like(x, I64)
    return builder.sub(
        builder.bitcast(builder.fadd(x, rounder), integers), builder.bitcast(rounder, integers)
    )


def _digits(builder: ir.IRBuilder, x: ir.Value, scale: float) -> tuple[ir.Value, ir.Value]:
    """round(x * scale) as int32, for float32 lanes where that is under 2^22, and what rounding leaves."""
    factor, rounder = constant(x.type, scale), constant(x.type, 1.5 * 2**23)
    shifted = call(builder, "fmuladd", x.type, x, factor, rounder)
    digits = builder.sub(builder.bitcast(shifted, like(x, I32)), builder.bitcast(rounder, like(x, I32)))
    return digits, call(builder, "fmuladd", x.type, x, factor, builder.fsub(rounder, shifted))


@intrinsic
def fixed(typing: Any, lanes: Lanes) -> Lowered:
    return Lanes(types.int64, lanes.count)(lanes), lambda _, builder, __, args: _fixed(builder, args[0])


def _parts(builder: ir.IRBuilder, x: ir.Value, second_limb: ir.Value) -> list[ir.Value]:
    if x.type.element == ir.FloatType():  # two halves of 20 bits, which saves widening every lane
        upper, left = _digits(builder, x, float(HALF))
        return [upper, _digits(builder, left, float(HALF))[0]]
    rounder = constant(x.type, ROUNDER)
    left = builder.fmul(
        builder.fsub(x, builder.fsub(builder.fadd(x, rounder), rounder)), constant(x.type, ONE)
    )
    return [constant(like(x, I64), 0), _fixed(builder, builder.select(second_limb, left, x))]


@intrinsic
def fixed_parts(typing: Any, lanes: Lanes, second_limb: Any) -> Lowered:
    """`fixed` as upper * HALF + lower, or for doubles on request, what that rounding leaves."""
    parts = types.UniTuple(
        Lanes(types.int64 if lanes.dtype == types.float64 else types.int32, lanes.count), 2
    )
    return parts(lanes, types.boolean), lambda context, builder, _, args: context.make_tuple(
        builder, parts, _parts(builder, *args)
    )


@intrinsic
def fixed_sum(typing: Any, lanes: Lanes, second_limb: Any) -> Lowered:
    """The sum of those over the lanes."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        upper, lower = (
            builder.sext(call(builder, "vector.reduce.add", part.type.element, part), I64)
            for part in _parts(builder, *args)
        )
        return builder.add(builder.mul(upper, I64(HALF)), lower)

    return types.int64(lanes, types.boolean), generate


@intrinsic
def light_fixed(typing: Any, lanes: Lanes) -> Lowered:
    """`fixed` for masses up to LIGHT, in integers that are only as wide as the floats."""
    if lanes.dtype == types.float64:
        return Lanes(types.int64, lanes.count)(lanes), lambda _, b, __, args: _fixed(b, args[0])
    return Lanes(types.int32, lanes.count)(lanes), lambda _, b, __, args: _digits(b, args[0], ONE)[0]


@intrinsic
def prefetch(typing: Any, row: Any, start: Any) -> Lowered:
    """Start fetching the block at `start` into the cache."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        size, pointer = row[3].bitwidth // 8, ir.IntType(8).as_pointer()
        signature = ir.FunctionType(ir.VoidType(), [pointer, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        first = builder.add(builder.extract_value(args[0], 0), builder.mul(args[1], I64(size)))
        for line in range(0, BLOCK * size, LINE):
            builder.call(
                function, [builder.inttoptr(builder.add(first, I64(line)), pointer), I32(0), I32(2), I32(1)]
            )

    return types.none(row, types.int64), generate
