"""The sampler's settings, and the values that each of them may take."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import torch
from torch import Tensor

IGNORE_INDEX = -100
"""A target that marks its row as not scored."""

MAX_VOCAB = 1 << 22
"""A row's fixed-point masses, each at most 2^40, must sum within an int64."""

MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-30, 1e30
"""Within these, 1 / temperature is an ordinary float32."""

OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
"""The numeric settings, in the order of a settings table, each with the value that turns it off."""

FLAGS = ("keep_top_k_ties", "keep_top_p_ties", "min_p_last", "top_p_first")

EXPECTED = {
    "temperature": f"0 (greedy) or a number from {MIN_TEMPERATURE} to {MAX_TEMPERATURE}",
    "top_k": "a positive integer, or None, 0 or -1 to turn it off",
    "top_p": "a number in (0, 1], or None to turn it off",
    "min_p": "a number in [0, 1], or None to turn it off",
}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Sampling:
    """How tokens were drawn. Each number may be a tensor that broadcasts to the rows.

    The defaults of the flags are those of vLLM V1's sorting sampler. Values are validated by the
    call that uses them, so that a bad one raises on every rank together.

    Attributes:
        temperature: 0 is greedy, which is scored unfiltered at temperature 1, as vLLM reports it.
        top_k: Off when None, 0, -1 or at least the vocabulary's size.
        top_p: Off when None or 1.
        min_p: Off when None or 0.
        keep_top_k_ties: Keep every token tied with the k-th, rather than exactly k tokens.
        keep_top_p_ties: Keep every token tied with the last one that top-p needs.
        min_p_last: Apply min-p after top-k and top-p, as vLLM V0 and transformers do.
        top_p_first: Top-p measures the mass of the whole row, before top-k and min-p, as SGLang does.
            The kept set is then what all three would keep alone, and `min_p_last` makes no difference.
    """

    temperature: float | Tensor = 1.0
    top_k: int | Tensor | None = None
    top_p: float | Tensor | None = None
    min_p: float | Tensor | None = None
    keep_top_k_ties: bool = True
    keep_top_p_ties: bool = False
    min_p_last: bool = False
    top_p_first: bool = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sampling):
            return NotImplemented
        return all(_same(getattr(self, name), getattr(other, name)) for name in (*OFF, *FLAGS))

    def __hash__(self) -> int:
        values = (getattr(self, name) for name in (*OFF, *FLAGS))
        return hash(tuple(value.shape if isinstance(value, Tensor) else value for value in values))


def _same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool((a == b.to(a.device)).all())
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b


def in_range(name: str, value: Any) -> Any:
    """Whether a setting may take this value: a bool for a number, a mask for a tensor. NaN is invalid."""
    if name == "temperature":
        return (value == 0) | ((value >= MIN_TEMPERATURE) & (value <= MAX_TEMPERATURE))
    if name == "top_k":
        return value >= -1
    return ((value > 0) if name == "top_p" else (value >= 0)) & (value <= 1)


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def setting(sampling: Sampling, name: str) -> float | Tensor:
    """One numeric setting, validated. None, and a top_k of -1, become its `OFF` value. No tensor is read."""
    return checked_setting(name, getattr(sampling, name))


def checked_setting(name: str, value: Any) -> float | Tensor:
    if value is None and name != "temperature":
        return OFF[name]
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise ValueError(f"{name} requires grad, but only the logits get a gradient. Detach it.")
        if not is_integer(value.dtype) and (name == "top_k" or not value.dtype.is_floating_point):
            raise ValueError(f"{name} is a {value.dtype} tensor. In each row it must be {EXPECTED[name]}.")
        return value
    kind = numbers.Integral if name == "top_k" else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind) or not in_range(name, value):
        raise ValueError(f"{name} is {value!r}. It must be {EXPECTED[name]}.")
    number: Any = value
    return max(int(number), 0) if name == "top_k" else float(number)
