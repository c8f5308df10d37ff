"""Support for the autograd Functions: saving records, in-place backward, and refusing second derivatives."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


def is_plain(tensor: Tensor) -> bool:
    """Whether it is ordinary memory, and no subclass or stand-in. While torch.compile traces, none is."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()


def readable(tensor: Tensor) -> Tensor:
    """As raw memory, for the kernels. The result of an asynchronous collective has none of its own."""
    if not is_plain(tensor):
        from torch.distributed._functional_collectives import AsyncCollectiveTensor

        tensor = tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor
    return tensor.resolve_neg()


@torch._disable_dynamo  # Unlike torch.compiler.disable, this doesn't import the compiler with the package.
def eagerly(function: Callable[..., Result], *arguments: Any) -> Result:
    """Under torch.compile, runs the function in a graph break."""
    return function(*arguments)


class _Slot(int):
    """Stands for the saved tensor of this number."""


def save(ctx: Any, record: Sequence[Any]) -> None:
    """`save_for_backward` for nested tuples, lists and dicts, so that autograd tracks their tensors."""
    tensors: list[Tensor] = []

    def slot_for(tensor: Tensor) -> _Slot:
        tensors.append(tensor)
        return _Slot(len(tensors) - 1)

    ctx.record = _replace(record, Tensor, slot_for)
    ctx.save_for_backward(*tensors)


def restore(ctx: Any, tensors: Sequence[Tensor]) -> Any:
    """The record that was saved, given `ctx.saved_tensors`."""
    return _replace(ctx.record, _Slot, tensors.__getitem__)


def _replace(record: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """torch's `tree_map_only` does this too, but would take a tenth of a small call's time."""
    if isinstance(record, dict):
        return dict(zip(record, _replace(record.values(), kind, function), strict=True))
    parts = []
    for part in record:
        if isinstance(part, kind):
            part = function(part)
        elif isinstance(part, (tuple, list, dict)):
            part = _replace(part, kind, function)
        parts.append(part)
    return record._make(parts) if hasattr(record, "_make") else parts


def may_overwrite(given: Tensor, local: Tensor) -> bool:
    """Whether backward may write over `local`, the memory of `given`, with autograd able to detect it."""
    if not (local.requires_grad and torch.is_grad_enabled()):
        return False
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("Saved-tensor hooks are active."):
            pass
    except RuntimeError:
        warnings.warn(
            "inplace_backward has no effect under checkpointing or other saved-tensor hooks, where "
            "autograd can't tell that a tensor was overwritten. The gradient gets its own memory.",
            stacklevel=2,
        )
        return False
    if given is not local:  # A DTensor has its own version counter, which must be bumped too.
        held = [given]
        local.register_hook(lambda _: torch.autograd.graph.increment_version(held.pop()) if held else None)
    return True


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            "nemo_logprobs has no second derivatives. For those, use torch.log_softmax on the kept logits."
        )


def first_order(backward: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Decorates `backward(ctx, saved_tensors, *grads)`, so that a second derivative raises.

    `once_differentiable` raises only if the upstream gradient requires grad. Otherwise it drops the term.
    """

    @functools.wraps(backward)
    def wrapper(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        saved, upstream = ctx.saved_tensors, [grad if grad is None else _plain(grad) for grad in grads]
        if not torch.is_grad_enabled():
            return backward(ctx, saved, *upstream)
        with torch.no_grad():
            gradients = backward(ctx, saved, *upstream)
        return tuple(g if g is None else _Undifferentiable.apply(g, *saved, *grads) for g in gradients)

    untraced = torch._disable_dynamo(wrapper)  # Its first call imports the compiler, which takes a second.
    return lambda ctx, *grads: (untraced if "torch._dynamo" in sys.modules else wrapper)(ctx, *grads)


def _plain(tensor: Tensor) -> Tensor:
    """Materialises a lazy tensor, such as a pending collective's result, since kernels read raw memory."""
    is_lazy = type(tensor) is not Tensor or tensor._is_zerotensor() or tensor.is_neg()
    return tensor.clone() if is_lazy else tensor
