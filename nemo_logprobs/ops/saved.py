"""Saving nested records for a backward pass.

Their tensors go through `save_for_backward`, so autograd checks their versions, frees them and offloads them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten


def save(ctx: Any, record: Any) -> None:
    """`record` is a nest of lists and tuples."""
    leaves, ctx.structure = tree_flatten(record)
    ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))
    ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def restore(ctx: Any, tensors: Sequence[Tensor | None]) -> Any:
    """The record, given `ctx.saved_tensors`."""
    pairs = zip(tensors, ctx.others, strict=True)
    return tree_unflatten([other if tensor is None else tensor for tensor, other in pairs], ctx.structure)
