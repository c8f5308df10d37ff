"""Stand-ins for the parts of Python and NumPy that Numba compiles as functions of their own.

Each of those takes it about as long as one of our kernels' helpers. These are a few instructions in place.
"""

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .lanes import I64, Lowered


def _chooser(beats: Any) -> Any:
    """Like Python's `max` and `min`, it gives the first unless the second `beats` it. A NaN beats nothing."""

    @intrinsic
    def choose(typing: Any, first: Any, second: Any) -> Lowered:
        kind = typing.unify_pairs(types.unliteral(first), types.unliteral(second))

        def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
            compare = context.get_function(beats, types.boolean(kind, kind))
            return builder.select(compare(builder, args[::-1]), args[1], args[0])

        return kind(kind, kind), generate

    return choose


larger, smaller = _chooser(operator.gt), _chooser(operator.lt)


@intrinsic
def as_double(typing: Any, word: Any) -> Lowered:
    """The float64 that has an int64's bits."""
    return types.float64(types.int64), lambda _, builder, __, args: builder.bitcast(args[0], ir.DoubleType())


@intrinsic
def as_word(typing: Any, double: Any) -> Lowered:
    """The reverse."""
    return types.int64(types.float64), lambda _, builder, __, args: builder.bitcast(args[0], I64)


@intrinsic
def empty(typing: Any, shape: Any, like: Any) -> Lowered:
    """`np.empty`. `like` is a NumPy type, or a number of that type."""
    is_flat = not isinstance(shape, types.BaseTuple)
    kind = types.Array(getattr(like, "instance_type", like), 1 if is_flat else len(shape), "C")

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        sizes = [args[0]] if is_flat else cgutils.unpack_tuple(builder, args[0])
        spans = [I64(kind.dtype.bitwidth // 8)]  # the bytes of the whole array, of a row, and so on
        for size in reversed(sizes):
            spans.insert(0, builder.mul(spans[0], size))
        array, memory = (
            context.make_array(kind)(context, builder),
            context.nrt.meminfo_alloc(builder, spans[0]),
        )
        data = builder.bitcast(context.nrt.meminfo_data(builder, memory), array.data.type)
        context.populate_array(
            array, data=data, shape=sizes, strides=spans[1:], itemsize=spans[-1], meminfo=memory
        )
        return array._getvalue()

    return kind(types.int64 if is_flat else types.UniTuple(types.int64, kind.ndim), like), generate
