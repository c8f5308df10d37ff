"""Keys, values and masses, as in `keys.py` and `state.py`, for use inside kernels.

Logits are loaded and stored as integers. M, the number of mantissa bits, names their format.
"""

import math

import triton.language as tl

from .. import state
from .launch import INTERPRETED, inline

BFLOAT16, FLOAT16, FLOAT32 = tl.constexpr(7), tl.constexpr(10), tl.constexpr(23)
ONE, LN2, INF = tl.constexpr(state.ONE), tl.constexpr(math.log(2)), tl.constexpr(math.inf)


@inline
def missing(M: tl.constexpr) -> tl.tensor:
    return tl.full([], -(1 << 31) if M == FLOAT32 else -(1 << 15), tl.int32)


@inline
def infinity(M: tl.constexpr) -> tl.tensor:
    return ~missing(M) - ((1 << M) - 1)


@inline
def key_of(raw: tl.tensor, M: tl.constexpr) -> tl.tensor:
    # As signed integers, the negative floats from -0 to -inf are the lowest, and negative NaNs follow.
    raw = raw.to(tl.int32)
    return tl.where(raw <= missing(M) + infinity(M), missing(M) - raw, raw & ~missing(M))


@inline
def decode(raw: tl.tensor, M: tl.constexpr) -> tl.tensor:
    if M == BFLOAT16:
        x = (raw.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif M == FLOAT16:
        x = raw.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        x = raw.to(tl.float32, bitcast=True)
    return x


@inline
def encode(x: tl.tensor, M: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest of a format."""
    if M == FLOAT32:
        raw = x.to(tl.int32, bitcast=True)
    elif M == FLOAT16:
        raw = x.to(tl.float16).to(tl.int16, bitcast=True)
    elif INTERPRETED:  # the interpreter's own conversion truncates
        word = x.to(tl.int32, bitcast=True)
        raw = tl.where(x == x, (word + 0x7FFF + ((word >> 16) & 1)) >> 16, 0x7FC0).to(tl.int16)
    else:
        raw = x.to(tl.bfloat16).to(tl.int16, bitcast=True)
    return raw


@inline
def value_of(key: tl.tensor, M: tl.constexpr) -> tl.tensor:
    key = key.to(tl.int32)
    return decode(tl.where(key < 0, missing(M) - key, key), M)


@inline
def key_below(peak: tl.tensor, gap: tl.tensor, M: tl.constexpr) -> tl.tensor:
    nearest = key_of(encode((peak + gap).to(tl.float32), M), M).to(tl.int64)
    key = nearest - (value_of(nearest, M).to(tl.float64) - peak >= gap).to(tl.int64)
    return tl.maximum(key, -infinity(M))


@inline
def squash(key: tl.tensor, zone: tl.tensor) -> tl.tensor:
    return tl.where(key >= 0, tl.maximum(key - zone, 0), tl.minimum(key + zone, -1))


@inline
def power(x: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """z / ln 2 and exp(z). A z too low to matter is raised to a finite one whose exp is exactly 0."""
    t = (x - peak) * scale
    return tl.maximum(t, -200.0), tl.exp2(t)


@inline
def fixed(real: tl.tensor) -> tl.tensor:
    return (real * ONE + 0.5).to(tl.int64)
