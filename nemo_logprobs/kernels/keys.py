"""Keys: integers that order as the logits do, so that a search on them ends exactly.

A float's key is its magnitude bits, negated for a negative float. So both zeros have the key 0, and
neighbouring floats have neighbouring keys. Every NaN has a key above that of +inf.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Format(NamedTuple):
    """How one dtype of logits is laid out and handled."""

    bits: int
    mantissa: int
    integer: torch.dtype  # of the same size; holds any key
    wire: torch.dtype  # holds any key, and can be all-reduced
    compute: torch.dtype  # of the arithmetic, and of the outputs

    @property
    def infinity(self) -> int:
        """The key of +inf."""
        return (1 << (self.bits - 1)) - (1 << self.mantissa)

    @property
    def limbs(self) -> int:
        """How many int64 hold a sum. float64 needs a second one, for what rounding left of each term."""
        return 2 if self.bits == 64 else 1

    @property
    def compression(self) -> int:
        """`compress` divides by 2 to this power, which packs all the format's binades into eight."""
        return self.bits - self.mantissa - 4

    @property
    def missing(self) -> int:
        """Lower than any key."""
        return -(1 << (self.bits - 1))


FORMATS = {
    torch.bfloat16: Format(16, 7, torch.int16, torch.int32, torch.float32),
    torch.float16: Format(16, 10, torch.int16, torch.int32, torch.float32),
    torch.float32: Format(32, 23, torch.int32, torch.int32, torch.float32),
    torch.float64: Format(64, 52, torch.int64, torch.int64, torch.float64),
}


def key_of(values: Tensor) -> Tensor:
    form = FORMATS[values.dtype]
    bits = values.view(form.integer)
    magnitude = bits & ~form.missing
    return torch.where((bits < 0) & (magnitude <= form.infinity), -magnitude, magnitude)


def value_of(keys: Tensor, dtype: torch.dtype) -> Tensor:
    """The float64 values of keys."""
    magnitude = keys.abs().to(FORMATS[dtype].integer).view(dtype).double()
    return torch.where(keys < 0, -magnitude, magnitude)


def z_of(keys: Tensor, peak: Tensor, temperature: Tensor, dtype: torch.dtype) -> Tensor:
    """(value - peak) / temperature in float64, with -inf raised to a finite number."""
    return ((value_of(keys, dtype) - peak) / temperature).clamp(min=torch.finfo(torch.float64).min)


def key_below(peak: Tensor, gap: Tensor, dtype: torch.dtype) -> Tensor:
    """The highest key whose value x has x - peak < gap, for gap <= 0. It is at least the key of -inf."""
    nearest = key_of((peak + gap).to(dtype)).long()
    key = nearest - (value_of(nearest, dtype) - peak >= gap).long()
    return key.clamp(min=-FORMATS[dtype].infinity)


def compress(keys: Tensor, zero_band: Tensor, form: Format) -> Tensor:
    """Move the keys within `zero_band` of zero closer together, keeping their order.

    Nearly all keys lie close to zero, and few logits do. Even bins would be wasted there.
    """
    near = keys.clamp(-zero_band, zero_band)
    return keys - near + (near >> form.compression)


def expand(compressed: Tensor, zero_band: Tensor, form: Format) -> Tensor:
    """The lowest key that `compress` takes to this value."""
    near = compressed.clamp(-zero_band >> form.compression, zero_band >> form.compression)
    return compressed - near + (near << form.compression)
