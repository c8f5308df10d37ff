"""Keys, values and masses, as in `keys.py` and `state.py`, for use inside kernels.

Logits are loaded and stored as integers. MANTISSA, the number of mantissa bits, names their format.
"""

import math

import triton.language as tl

from .. import state
from .launch import INTERPRETED, inline

BFLOAT16, FLOAT16, FLOAT32 = tl.constexpr(7), tl.constexpr(10), tl.constexpr(23)
ONE, LN2, INF = tl.constexpr(state.ONE), tl.constexpr(math.log(2)), tl.constexpr(math.inf)


@inline
def missing(MANTISSA: tl.constexpr) -> tl.tensor:
    return tl.full([], -(1 << 31) if MANTISSA == FLOAT32 else -(1 << 15), tl.int32)


@inline
def infinity(MANTISSA: tl.constexpr) -> tl.tensor:
    return ~missing(MANTISSA) - ((1 << MANTISSA) - 1)


@inline
def key_of(raw: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    # As signed integers, the negative floats from -0 to -inf are the lowest, and negative NaNs follow.
    raw = raw.to(tl.int32)
    return tl.where(
        raw <= missing(MANTISSA) + infinity(MANTISSA), missing(MANTISSA) - raw, raw & ~missing(MANTISSA)
    )


@inline
def _greater_bfloat16s(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("max.NaN.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)


@inline
def _greater_float16s(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("max.NaN.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)


@inline
def greatest_keys(pairs: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """Of each row of a tile whose words hold two 16-bit floats. For a NaN it may give another NaN's key.

    Ampere and later compare two pairs in one instruction, where forming their keys would take ten.
    """
    if MANTISSA == BFLOAT16:
        pair = tl.reduce(pairs, 1, _greater_bfloat16s)
        greatest = _greater_bfloat16s(pair, pair << 16)
    else:
        pair = tl.reduce(pairs, 1, _greater_float16s)
        greatest = _greater_float16s(pair, pair << 16)
    return key_of(greatest >> 16, MANTISSA)


@inline
def decode(raw: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    if MANTISSA == BFLOAT16:
        x = (raw.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif MANTISSA == FLOAT16:
        x = raw.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        x = raw.to(tl.float32, bitcast=True)
    return x


@inline
def encode(x: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest of a format."""
    if MANTISSA == FLOAT32:
        raw = x.to(tl.int32, bitcast=True)
    elif MANTISSA == FLOAT16:
        raw = x.to(tl.float16).to(tl.int16, bitcast=True)
    elif INTERPRETED:  # the interpreter's own conversion truncates
        word = x.to(tl.int32, bitcast=True)
        raw = tl.where(x == x, (word + 0x7FFF + ((word >> 16) & 1)) >> 16, 0x7FC0).to(tl.int16)
    else:
        raw = x.to(tl.bfloat16).to(tl.int16, bitcast=True)
    return raw


@inline
def value_of(key: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    key = key.to(tl.int32)
    return decode(tl.where(key < 0, missing(MANTISSA) - key, key), MANTISSA)


@inline
def key_below(peak: tl.tensor, gap: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    nearest = key_of(encode((peak + gap).to(tl.float32), MANTISSA), MANTISSA)
    key = nearest - (value_of(nearest, MANTISSA).to(tl.float64) - peak >= gap).to(tl.int32)
    return tl.maximum(key, -infinity(MANTISSA))


@inline
def compress(key: tl.tensor, zero_band: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    near = tl.minimum(tl.maximum(key, -zero_band), zero_band)
    return key - near + (near >> (2 if MANTISSA == FLOAT16 else 5))


@inline
def expand(compressed: tl.tensor, zero_band: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    COMPRESSION: tl.constexpr = 2 if MANTISSA == FLOAT16 else 5
    near = tl.minimum(tl.maximum(compressed, -(zero_band >> COMPRESSION)), zero_band >> COMPRESSION)
    return compressed - near + (near << COMPRESSION)


@inline
def double(value: tl.constexpr) -> tl.tensor:
    return tl.full([], value, tl.float64)  # a bare literal would pass through float32


@inline
def scale_of(temperature: tl.tensor) -> tl.tensor:
    """The last argument of `power`."""
    return (1.0 / (temperature * double(LN2))).to(tl.float32)


@inline
def power(x: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """z / ln 2 and exp(z). A z too low to matter is raised to a finite one whose exp is exactly 0."""
    t = (x - peak) * scale
    return tl.maximum(t, -200.0), tl.exp2(t)


@inline
def fixed(real: tl.tensor) -> tl.tensor:
    return tl.fma(real, ONE, 0.5).to(tl.int64)


@inline
def mass_of(x: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return fixed(power(x, peak, scale)[1])


@inline
def moment_of(x: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    t, mass = power(x, peak, scale)
    return fixed(mass * (t * -LN2))
