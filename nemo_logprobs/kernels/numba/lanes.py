"""Explicit SIMD vectors for Numba.

Numba widens every integer to 64 bits and leaves vectorising to LLVM, which gives up on most loops that
mix bit tricks, floats and int64 sums. `Lanes` is an LLVM vector as a Numba value, so the kernels are
vectorised by construction, for whichever instruction set the host has. A scalar beside a vector is cast to
its type and broadcast. There is no fast-math: a token's mass has the same bits in every lane and kernel.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

I32, I64 = ir.IntType(32), ir.IntType(64)
Lowered = tuple[Any, Callable[..., Any]]  # what an intrinsic returns: a signature and its code generator


class Lanes(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


@functools.cache  # since writing out each lane's number is slow, and a constant keeps its text
def constant(vector: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(vector, [value] * vector.count)


def like(vector: ir.Value, element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, vector.type.count)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic that is overloaded on the vector type of its first argument."""
    vector = arguments[0].type
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), arguments)


def _broadcast(context: Any, builder: ir.IRBuilder, value: ir.Value, given: Any, lanes: Lanes) -> ir.Value:
    if isinstance(given, Lanes):
        return value
    empty = ir.Constant(context.get_value_type(lanes), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, lanes.dtype), I32(0))
    return builder.shuffle_vector(first, empty, constant(like(empty, I32), 0))


def _define(function: Callable[..., Any], on_integers: str, on_floats: str = "") -> None:
    """Make `lanes OP lanes` and `lanes OP scalar` the builder's method, or the comparison, of that name."""
    compares = not on_integers.rstrip("_").isalpha()

    @type_callable(function)
    def _(context: Any) -> Callable[..., Any]:
        def typer(a: Any, b: Any) -> Lanes | None:
            if isinstance(a, Lanes) and (a == b or isinstance(b, types.Number | types.Boolean)):
                return Lanes(types.boolean, a.count) if compares else a
            return None

        return typer

    @lower_builtin(function, Lanes, types.Any)
    def _(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        lanes, other = signature.args
        a, b = values[0], _broadcast(context, builder, values[1], other, lanes)
        real = isinstance(lanes.dtype, types.Float)
        if compares:
            return (builder.fcmp_ordered if real else builder.icmp_signed)(on_integers, a, b)
        return getattr(builder, on_floats if real else on_integers)(a, b)


_define(operator.add, "add", "fadd")
_define(operator.sub, "sub", "fsub")
_define(operator.mul, "mul", "fmul")
_define(operator.and_, "and_")
_define(operator.or_, "or_")
_define(operator.rshift, "ashr")
_define(operator.lt, "<")
_define(operator.le, "<=")
_define(operator.eq, "==")
_define(operator.ge, ">=")
_define(operator.gt, ">")


@intrinsic(prefer_literal=True)
def repeat(typing: Any, value: Any, count: Any) -> Lowered:
    lanes = Lanes(types.unliteral(value), count.literal_value)
    return lanes(value, count), lambda context, builder, _, args: _broadcast(
        context, builder, args[0], value, lanes
    )


@intrinsic(prefer_literal=True)
def ramp(typing: Any, count: Any) -> Lowered:
    """0, 1, 2 and so on, as int32."""
    n = count.literal_value
    return Lanes(types.int32, n)(count), lambda *_: ir.Constant(ir.VectorType(I32, n), list(range(n)))


@intrinsic
def where(typing: Any, mask: Lanes, lanes: Lanes, other: Any) -> Lowered:
    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        return builder.select(args[0], args[1], _broadcast(context, builder, args[2], other, lanes))

    return lanes(mask, lanes, other), generate


@intrinsic
def fma(typing: Any, lanes: Lanes, factor: Any, term: Any) -> Lowered:
    """lanes * factor + term, in one instruction if the host has it."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        others = (
            _broadcast(context, builder, *each, lanes) for each in zip(args[1:], (factor, term), strict=True)
        )
        return call(builder, "fmuladd", args[0].type, args[0], *others)

    return lanes(lanes, factor, term), generate


@intrinsic
def lane(typing: Any, lanes: Lanes, index: Any) -> Lowered:
    return lanes.dtype(lanes, index), lambda _, builder, __, args: builder.extract_element(*args)


@intrinsic
def truncate(typing: Any, lanes: Lanes) -> Lowered:
    """Integers of 32 bits or more as int32."""
    return Lanes(types.int32, lanes.count)(lanes), lambda _, b, __, args: b.trunc(args[0], like(args[0], I32))


@intrinsic
def greatest(typing: Any, lanes: Lanes) -> Lowered:
    """The maximum of integer lanes."""
    return lanes.dtype(lanes), lambda _, b, __, args: call(
        b, "vector.reduce.smax", args[0].type.element, args[0]
    )


@intrinsic
def lane_sum(typing: Any, lanes: Lanes) -> Lowered:
    """The sum of integer lanes, as an int64."""
    wide = ir.VectorType(I64, lanes.count)
    return types.int64(lanes), lambda _, b, __, args: call(b, "vector.reduce.add", I64, b.sext(args[0], wide))


@intrinsic
def bits(typing: Any, mask: Lanes) -> Lowered:
    """A mask of 64 lanes as an int64, with the first lane in the lowest bit."""
    return types.int64(mask), lambda _, builder, __, args: builder.bitcast(args[0], I64)


@intrinsic
def count_ones(typing: Any, word: Any) -> Lowered:
    return types.int64(word), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def lowest_one(typing: Any, word: Any) -> Lowered:
    """Its place, or 64 if there is none."""
    return types.int64(word), lambda _, builder, __, args: builder.cttz(args[0], cgutils.false_bit)


def host_has(feature: str) -> bool:
    """Whether the x86 processor that Numba compiles for has an extension, by LLVM's name for it."""
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


@intrinsic
def pack(typing: Any, array: Any, start: Any, lanes: Lanes, mask: Any) -> Lowered:
    """Write the integer lanes whose `bits` are in the mask side by side, from `array[start]` on.

    It may write anything to the rest of a vector's width.
    """

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        first = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        (_pack_registers if host_has("avx512vbmi2") else _pack_one_by_one)(builder, first, *args[2:])

    return types.none(array, types.int64, lanes, types.int64), generate


def _pack_registers(builder: ir.IRBuilder, place: ir.Value, lanes: ir.Value, mask: ir.Value) -> None:
    """AVX-512 has an instruction for it."""
    count = 512 // lanes.type.element.width
    for first in range(0, lanes.type.count, count):
        places = ir.Constant(ir.VectorType(I32, count), list(range(first, first + count)))
        part = builder.shuffle_vector(lanes, lanes, places)
        own = builder.trunc(builder.lshr(mask, I64(first)), ir.IntType(count))
        chosen = builder.bitcast(own, like(part, ir.IntType(1)))
        packed = call(builder, "x86.avx512.mask.compress", part.type, part, part, chosen)
        builder.store(packed, builder.bitcast(place, part.type.as_pointer()), align=1)
        place = builder.gep(place, [builder.zext(builder.ctpop(own), I64)])


def _pack_one_by_one(builder: ir.IRBuilder, place: ir.Value, lanes: ir.Value, mask: ir.Value) -> None:
    source = builder.bitcast(cgutils.alloca_once_value(builder, lanes), place.type)
    left, last = cgutils.alloca_once_value(builder, mask), I64(lanes.type.count - 1)
    builder.store(lanes, builder.bitcast(place, lanes.type.as_pointer()), align=1)
    count = builder.select(builder.icmp_signed("==", mask, I64(-1)), I64(0), builder.ctpop(mask))
    with cgutils.for_range_slice(builder, I64(0), count, I64(4)) as (index, _):
        for offset in range(4):  # a few too many cost less than guessing wrong where the loop ends
            word = builder.load(left)
            lowest = builder.and_(builder.cttz(word, cgutils.false_bit), last)
            value = builder.load(builder.gep(source, [lowest]))
            builder.store(value, builder.gep(place, [builder.add(index, I64(offset))]))
            builder.store(builder.and_(word, builder.sub(word, I64(1))), left)


@intrinsic
def save(typing: Any, array: Any, lanes: Lanes) -> Lowered:
    """Store the lanes at the start of an array."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        builder.store(args[1], builder.bitcast(data, args[1].type.as_pointer()), align=1)

    return types.none(array, lanes), generate
