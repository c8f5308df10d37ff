"""Checks of single arguments, and the words that describe a bad one."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from ..distributed.dtensor import is_dtensor
from ..kernels.keys import FORMATS


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"of type {type(value).__name__}"
    if not is_dense(value):
        return "not a dense tensor"
    return f"a {value.dtype} tensor of shape {tuple(value.shape)}"


def require_logits(name: str, logits: Any) -> None:
    if (
        not isinstance(logits, Tensor)
        or logits.dtype not in FORMATS
        or logits.dim() == 0
        or not is_dense(logits)
    ):
        raise ValueError(
            f"{name} is {describe(logits)}. It must be a [..., vocabulary] tensor of float32, bfloat16, "
            "float16 or float64."
        )


def require_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not (value is None or isinstance(value, (str, int))) or value not in choices:
        raise ValueError(f"{name} is {value!r} ({type(value).__name__}). It must be one of {choices}.")


def whole_number(name: str, value: Any, least: int, bits: int = 31) -> int | None:
    if value is None:
        return None
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not least <= int(value) < 1 << bits
    ):
        raise ValueError(f"{name} is {value!r}. It must be None, or an integer from {least} to 2^{bits} - 1.")
    return int(value)


def require_local(name: str, tensor: Tensor) -> None:
    if is_dtensor(tensor):
        raise ValueError(
            f"{name} is a DTensor, but the logits are not. Pass this rank's rows, with to_local()."
        )
