"""What the operations return."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

Result = TypeVar("Result")


def shaped(flat: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshapes a tensor that nothing else refers to, with no copy. Autograd doesn't see the result as a view.

    FSDP puts hooks on a module's outputs, and a view would lose them if the user masked it in place.
    """
    return torch.ops.aten._unsafe_view(flat, list(shape))


def _pytree(cls: type[Result]) -> type[Result]:
    """Registers the class as a pytree, which is how FSDP finds the tensors in a module's output."""
    register_pytree_node(
        cls,
        lambda result: (list(vars(result).values()), list(vars(result))),
        lambda values, names: cls(**dict(zip(names, values, strict=True))),
        serialized_type_name=f"nemo_logprobs.{cls.__name__}",
    )
    return cls


@_pytree
@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenLogprobs:
    """Each tensor is shaped like the targets, and is the same on every rank of the vocabulary group.

    The float tensors are float32 (float64 for float64 logits) and differentiable.

    Attributes:
        logprobs: Of the targets, under the filtered distribution.
        in_support: Whether the target was in the kept set.
        num_kept: The size of the kept set, before an outside target is added to it.
        entropy: Of the filtered distribution. Needs `entropy=True`.
        unfiltered_logprobs: With the temperature alone, as a KL term wants. Needs `unfiltered=True`.
        unfiltered_entropy: With the temperature alone. Needs both.
        token_rank: 1 + the number of logits greater than the target's, whatever the filters keep. It is 0
            in an ignored or broken row. Needs `token_rank=True`.
        logsumexp: Of the logits over the temperature, with no filter, as a z-loss wants. Needs
            `logsumexp=True`.
    """

    logprobs: Tensor
    in_support: Tensor
    num_kept: Tensor
    entropy: Tensor | None = None
    unfiltered_logprobs: Tensor | None = None
    unfiltered_entropy: Tensor | None = None
    token_rank: Tensor | None = None
    logsumexp: Tensor | None = None


@_pytree
@dataclasses.dataclass(frozen=True, kw_only=True)
class TopLogprobs:
    """Both are [..., n], likeliest first, and the same on every rank of the vocabulary group."""

    ids: Tensor
    logprobs: Tensor
