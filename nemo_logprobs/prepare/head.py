"""Validates the fused head's arguments, and takes this rank's part of any DTensors."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..distributed.dtensor import Layout, is_dtensor, moved
from ..distributed.fsdp import is_sharded_by_fsdp
from ..kernels.keys import FORMATS
from ..ops.call import Head
from .validation import describe, is_dense, require_choice, whole_number


def stand_in_logits(head: Head) -> Tensor:
    """One element, expanded to the logits' shape, dtype and placements, so that the usual checks apply.

    Only unusable placements raise here, as they do on every rank. Other faults wait for `validate_head`.
    """
    hidden, weight = head.hidden, head.weight
    valid = all(_is_float(tensor) for tensor in (hidden, weight))
    unrounded = torch.float32 if head.logits_dtype is torch.float32 else None
    if not is_dtensor(weight):
        if not valid:
            return torch.empty(0, device=weight.device if isinstance(weight, Tensor) else None)
        one = torch.empty((), dtype=unrounded or _dtype(hidden), device=hidden.device)
        return one.expand(*hidden.shape[:-1], len(weight))
    return _distributed_stand_in_logits(hidden if valid else None, weight, unrounded or _dtype(weight))


@torch._disable_dynamo
def _distributed_stand_in_logits(hidden: Any, weight: Any, dtype: torch.dtype) -> Tensor:
    from torch.distributed.tensor import DTensor

    mesh, placements = weight.device_mesh, _placements(hidden, weight)
    rows = () if hidden is None else hidden.shape[:-1]
    one = torch.empty((), dtype=dtype, device=weight.device)
    local, shape = [*rows, len(weight.to_local())], torch.Size([*rows, len(weight)])
    for dim, placement in enumerate(placements):
        if placement.is_shard() and placement.dim < len(rows):
            parts = torch.empty(local[placement.dim], device="meta").chunk(mesh.size(dim))
            local[placement.dim] = sum(map(len, parts[mesh.get_local_rank(dim) :][:1]))
    return DTensor.from_local(one.expand(local), mesh, placements, shape=shape, stride=(0,) * len(shape))


def validate_head(head: Head) -> None:
    hidden, weight, bias = head.hidden, head.weight, head.bias
    kinds = "of float32, bfloat16, float16 or float64"
    if not _is_float(hidden):
        raise ValueError(f"hidden is {describe(hidden)}. It must be a [..., hidden size] tensor {kinds}.")
    if not _is_float(weight) or weight.dim() != 2:
        flat = " FSDP and ZeRO leave it flat outside its module's forward: make the call there."
        hint = flat if _is_float(weight) and weight.dim() == 1 else ""
        raise ValueError(
            f"weight is {describe(weight)}. It must be [vocabulary, hidden size], {kinds}.{hint}"
        )
    if hidden.shape[-1] != weight.shape[1] or not weight.shape[1]:
        raise ValueError(
            f"The hidden size is {hidden.shape[-1]}, but weight has the shape {tuple(weight.shape)}. It "
            "must be [vocabulary, hidden size], as nn.Linear holds it. Pass hidden states, not logits."
        )
    if bias is not None and (not _is_float(bias) or bias.shape != weight.shape[:1]):
        raise ValueError(
            f"bias is {describe(bias)}. It must be None, or {len(weight)} floats, as weight has."
        )
    for name, tensor in (("hidden", hidden), ("bias", bias)):
        if tensor is None:
            continue
        if is_dtensor(tensor) and not (is_dtensor(weight) and tensor.device_mesh == weight.device_mesh):
            raise ValueError(
                f"{name} is a DTensor, but weight is not one on the same mesh. Pass this rank's part of "
                f"{name}, with to_local()."
            )
        if tensor.device != weight.device:
            raise ValueError(
                f"{name} is on {tensor.device}, and weight on {weight.device}. Give them one device."
            )
        _require_usable_dtype(name, tensor, weight, head.logits_dtype)
    if bias is not None and is_dtensor(weight) and not is_dtensor(bias):
        raise ValueError("weight is a DTensor, but bias is not. Distribute it as the weight is.")
    for name, value in (("softcap", head.softcap), ("logit_scale", head.logit_scale)):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if value is not None and not (is_number and 0 < float(value) < math.inf):
            raise ValueError(f"{name} is {value!r}. It must be a positive number, or None.")
    validate_sample_grad_below(head.sample_grad_below)
    whole_number("max_scratch_bytes", head.max_scratch_bytes, 1, bits=63)
    require_choice("reduce_hidden_grad", head.reduce_hidden_grad, (False, True))


def validate_sample_grad_below(below: Any) -> None:
    """The adapters call it too, so that a bad value is found before the first generation."""
    if below is not None and not (isinstance(below, numbers.Real) and 0 < float(below) < 1):
        raise ValueError(
            f"sample_grad_below is {below!r}. It must be a probability between 0 and 1, such as 2**-9, or "
            "None for the exact gradient."
        )


def _require_usable_dtype(name: str, tensor: Tensor, weight: Tensor, logits_dtype: Any) -> None:
    given = f"{name} is {tensor.dtype}, and weight {weight.dtype}"
    if logits_dtype is None:
        if _dtype(tensor) != _dtype(weight):
            remedy = "Give them one dtype or torch.autocast."
            if weight.dtype == torch.float32 and tensor.itemsize == 2:
                remedy = "For a float32 head, pass logits_dtype=torch.float32. Otherwise give them one dtype."
            raise ValueError(f"{given}. {remedy}")
    elif logits_dtype is not torch.float32:
        raise ValueError(
            f"logits_dtype is {logits_dtype!r}. It must be torch.float32, or None for the inputs' dtype."
        )
    elif tensor.dtype == torch.float64 or weight.dtype not in (tensor.dtype, torch.float32):
        raise ValueError(
            f"{given}. With logits_dtype=torch.float32, {name} must have 16 or 32 bits, and weight that "
            "dtype or float32."
        )


def gather_head(head: Head, layout: Layout | None) -> Head:
    """Redistributes `hidden` and `bias` to match the logits. Call it before anything that may raise."""
    hidden, weight, bias = head.hidden, head.weight, head.bias
    if layout is not None and is_dtensor(hidden) and hidden.device_mesh == layout.mesh:
        hidden = moved(hidden, layout.row_placements)
    if is_dtensor(weight) and is_dtensor(bias) and bias.device_mesh == weight.device_mesh and bias.dim():
        bias = moved(bias, weight.placements)
    return head._replace(hidden=hidden, bias=bias)


def local_head(head: Head, layout: Layout | None) -> Head:
    """After `gather_head`: plain tensors of one dtype, whose gradients flow back to the given ones."""
    validate_head(head)
    tensors: Sequence[Any] = head.tensors() if layout is None else _shards(head, layout)
    dtype = _dtype(head.weight) if head.logits_dtype is None else head.weight.dtype
    hidden, weight, bias = (
        each if each is None or each.dtype == dtype else each.to(dtype) for each in tensors
    )
    softcap = None if head.softcap is None else float(head.softcap)
    scale = None if head.logit_scale in (None, 1) else float(head.logit_scale)
    below = None if head.sample_grad_below is None else float(head.sample_grad_below)
    budget, reduces = head.max_scratch_bytes, head.reduce_hidden_grad  # torch 2.7 can't trace `_replace`
    return Head(hidden, weight, bias, softcap, budget, reduces, scale, head.logits_dtype, below)


def describe_head(head: Head) -> str:
    """What the ranks must agree on, since it decides their results or their collectives."""
    options = {name: getattr(head, name) for name in Head._fields[len(head.tensors()) :]}
    options["weight.dtype"] = head.weight.dtype
    for name, tensor in zip(Head._fields, head.tensors(), strict=False):
        options[f"{name}.requires_grad"] = (
            tensor is not None and tensor.requires_grad and torch.is_grad_enabled()
        )
    options |= {"hidden size": head.hidden.shape[-1], "bias": head.bias is not None}
    return f"({', '.join(f'{name}={value}' for name, value in options.items())})"


def _shards(head: Head, layout: Layout) -> list[Any]:
    from torch.distributed.tensor import Partial

    hidden, weight, bias, rows = head.hidden, head.weight, head.bias, layout.row_placements
    assert is_dtensor(weight)
    if is_dtensor(hidden):
        unsummed = [own.is_shard() and not head.reduce_hidden_grad for own in weight.placements]
        of_grad = [Partial() if partial else row for row, partial in zip(rows, unsummed, strict=True)]
        hidden = hidden.to_local(grad_placements=of_grad)
    # Ranks that hold different rows each have one term of the weight's gradient.
    of_grad = [Partial() if row.is_shard() else own for row, own in zip(rows, weight.placements, strict=True)]
    if is_dtensor(bias):
        bias = bias.to_local(grad_placements=of_grad)
    return [hidden, weight.to_local(grad_placements=of_grad), bias]


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in FORMATS and is_dense(value) and value.dim() > 0


def _dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that `linear` would compute in, given autocast."""
    device = tensor.device.type
    casts = device != "meta" and torch.is_autocast_enabled(device)  # 2.7 can't trace `is_autocast_available`
    return torch.get_autocast_dtype(device) if casts and tensor.dtype != torch.float64 else tensor.dtype


def _placements(hidden: Any, weight: Any) -> list[Any]:
    """The logits' placements: Shard(-1) where the weight is sharded, and elsewhere those of `hidden`."""
    from torch.distributed.tensor import Replicate, Shard

    if is_sharded_by_fsdp(weight):
        raise ValueError(
            "weight is still sharded by FSDP, whose ranks hold different rows, so it is no tensor-parallel "
            "weight. Make this call in the forward of the module that owns the weight, where it is gathered. "
            "For a transformers model, nemo_logprobs.compat.transformers.model_logprobs does that."
        )
    mesh, last = weight.device_mesh, 0 if hidden is None else hidden.dim() - 1
    split = [(dim, own) for dim, own in enumerate(weight.placements) if not own.is_replicate()]
    if sum(mesh.size(dim) > 1 for dim, _ in split) > 1 or not all(own.is_shard(0) for _, own in split):
        raise ValueError(
            f"weight is {weight.placements}. It must have Shard(0) on at most one mesh dimension, the "
            "tensor-parallel one, and Replicate() on the others. Redistribute it, or under FSDP make this "
            "call in the forward of the module that owns the weight, where it is gathered."
        )
    on_mesh = is_dtensor(hidden) and hidden.device_mesh == mesh
    given: Any = hidden.placements if on_mesh else [Replicate()] * mesh.ndim
    return [
        Shard(last) if own.is_shard() else rows if rows.is_shard() and rows.dim < last else Replicate()
        for own, rows in zip(weight.placements, given, strict=True)
    ]
