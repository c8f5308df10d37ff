"""Checks of single arguments, and the words that describe a bad one."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from ..distributed.dtensor import Layout, is_dtensor
from ..kept import KeptSets
from ..kernels.keys import FORMATS
from ..ops.autograd import is_plain, may_overwrite
from ..ops.call import Call
from ..sampling import MAX_VOCAB, is_integer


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


def checked_ids(name: str, ids: object, logits: Tensor, several: bool) -> Tensor:
    """Validated, contiguous int64 ids: one for each row, or `several`."""
    rows = logits.shape[:-1]
    if not isinstance(ids, Tensor) or not is_integer(ids.dtype) or not is_dense(ids):
        raise ValueError(f"{name} is {describe(ids)}. It must be a tensor of integer token ids.")
    require_local(name, ids)
    if ids.dim() != len(rows) + several or (ids.shape[:-1] if several else ids.shape) != rows:
        needed = f"({', '.join([*map(str, rows), 'n'])}): n ids" if several else f"{tuple(rows)}: one id"
        raise ValueError(
            f"{name} has the shape {tuple(ids.shape)}, but this rank's logits {tuple(logits.shape)} "
            f"need {needed} for each row. To shift them, use F.pad(ids[:, 1:], (0, 1), value=-100)."
        )
    if ids.device != logits.device:
        raise ValueError(f"{name} is on {ids.device} and logits on {logits.device}. Move the {name}.")
    if type(ids) is not Tensor or ids.dtype != torch.int64:
        ids = ids.to(torch.int64, copy=True)
    return ids.contiguous()


def require_sets(kept: object) -> None:
    if not isinstance(kept, KeptSets):
        raise ValueError(f"kept is {describe(kept)}. Pass a KeptSets, such as KeptSets.from_lists(lists).")


def checked_kept(kept: KeptSets | None, logits: Tensor, layout: Layout | None) -> KeptSets | None:
    """The sets of this rank's rows, on its device."""
    if kept is None:
        return None
    require_sets(kept)
    if kept.device != logits.device:
        kept = kept.to(logits.device, non_blocking=not logits.is_cpu)
    rows = logits.shape[:-1]
    if len(kept) == rows.numel():
        return kept
    if layout is not None and len(kept) == layout.logits.shape[:-1].numel():
        return kept[layout.row_numbers()]
    raise ValueError(
        f"kept has {len(kept):,} sets, but there are {rows.numel():,} rows, of the shape {tuple(rows)}. Give "
        "one set for each target, in row-major order, and an empty one wherever there is none to replay."
    )


def checked_mask(mask: Tensor, logits: Tensor) -> Tensor:
    rows = tuple(logits.shape[:-1])
    usable = isinstance(mask, Tensor) and mask.dtype == torch.bool and is_dense(mask) and not is_dtensor(mask)
    if not usable or mask.shape != rows or mask.device != logits.device:
        raise ValueError(
            f"mask is {describe(mask)}. It must be a bool tensor on {logits.device}, shaped like this rank's "
            f"rows, {rows}, and a DTensor only if the logits are. For a mask of 0 and 1, pass mask.bool()."
        )
    return mask


def checked_top_count(n: object) -> int:
    if isinstance(n, bool) or not isinstance(n, numbers.Integral) or not 0 < int(n) <= MAX_VOCAB:
        raise ValueError(f"n is {n!r}. It must be an integer from 1 to the vocabulary's size.")
    return int(n)


def require_enough_tokens(n: int, vocab_size: int | None) -> None:
    if vocab_size is not None and n > vocab_size:
        raise ValueError(f"n is {n}, but the vocabulary has {vocab_size} tokens. Ask for at most that many.")


def checked_inplace(inplace_backward: bool, given: Tensor, call: Call) -> bool:
    """Whether backward will write over `call.logits`, which are this rank's part of the `given` ones."""
    require_choice("inplace_backward", inplace_backward, (False, True))
    if not inplace_backward or call.head is not None:
        return False
    logits = call.logits
    if not is_plain(logits) or logits.is_neg() or _may_overlap(logits):
        raise ValueError(
            f"The logits ({type(logits).__name__}, strides {logits.stride()}) don't own memory for each "
            "element, so they can't hold their gradient. Pass inplace_backward=False, or clone them."
        )
    return may_overwrite(given, logits)


def _may_overlap(tensor: Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return tensor.numel() > 0
        span += (size - 1) * stride
    return False
