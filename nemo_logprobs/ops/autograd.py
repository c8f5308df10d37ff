"""Support for the autograd Functions: saving records, in-place backward, and refusing second derivatives."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter)


def save(ctx: Any, record: Any) -> None:
    """`save_for_backward` for nested lists and tuples, so that autograd tracks the tensors inside them."""
    leaves, ctx.structure = tree_flatten(record)
    ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))
    ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def restore(ctx: Any, tensors: Sequence[Tensor | None]) -> Any:
    """The record that was saved, given `ctx.saved_tensors`."""
    pairs = zip(tensors, ctx.others, strict=True)
    return tree_unflatten([other if tensor is None else tensor for tensor, other in pairs], ctx.structure)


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
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return backward(ctx, saved, *map(_plain, grads))
        with torch.no_grad():
            gradients = backward(ctx, saved, *map(_plain, grads))
        return tuple(g if g is None else _Undifferentiable.apply(g, *saved, *grads) for g in gradients)

    return torch._disable_dynamo(wrapper)


def _plain(tensor: Tensor | None) -> Tensor | None:
    """Materialises a lazy tensor, such as a pending collective's result, since kernels read raw memory."""
    lazy = tensor is not None and (type(tensor) is not Tensor or tensor._is_zerotensor() or tensor.is_neg())
    return tensor.clone() if tensor is not None and lazy else tensor
