"""The one autograd Function for operations on logits, and what it needs to know of each."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import for_logits
from ..kernels.contract import Kernels
from ..kernels.state import Scores
from ..sampling import MAX_VOCAB
from ..search import first_kernel
from .autograd import first_order, is_plain, readable, restore, save
from .call import Call, EarlyLaunch

Outputs = Sequence[Tensor | None]


class Operation(abc.ABC):
    """One call's operation. It holds none of the call's tensors, since it lives until backward."""

    def __init__(self, call: Call) -> None:
        self.backend, self.shard = for_logits(call.backend, call.logits), call.shard
        self.inplace_backward = call.inplace_backward

    @abc.abstractmethod
    def forward(self, call: Call) -> tuple[Outputs, Any]:
        """The outputs, and a record of what backward needs besides the logits."""

    @abc.abstractmethod
    def backward(self, logits: Tensor, saved: Any, upstream: Outputs, out: Tensor) -> None:
        """Writes the logits' gradient to `out`, which may be the logits. An upstream None is zeros."""


class ScoreLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: Call, operation: Operation) -> tuple[Tensor | None, ...]:
        outputs, saved = operation.forward(call)
        ctx.operation = operation
        ctx.set_materialize_grads(False)
        save(ctx, (logits, saved))
        return tuple(outputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in upstream):
            return None, None, None
        (logits, saved), operation = restore(ctx, tensors), ctx.operation
        if operation.inplace_backward:
            out = logits.detach()
            torch.autograd.graph.increment_version(out)  # so that autograd refuses to use the logits again
        else:
            out = operation.backend.new_like(readable(logits), logits.dtype)
        operation.backward(logits, saved, upstream, out)
        return out, None, None


def launch_early(call: Call) -> None:
    """Gives a GPU its first pass while the host waits for the exchange. Bad ids or settings do no harm."""
    if (
        call.backend != "triton"
        or not is_plain(call.logits)
        or call.shard.start + call.shard.columns > MAX_VOCAB
    ):
        return
    kernels, query = for_logits(call.backend, call.logits)(call.logits, call.shard), call.query
    with torch.no_grad():
        call.early = EarlyLaunch(kernels, query, first_kernel(kernels, query)(query))


def kernels_for(call: Call) -> tuple[Kernels, Scores | Tensor | None]:
    """The kernels for the call's logits, and their first pass if it was launched early and still holds."""
    backend, shard = for_logits(call.backend, call.logits), call.shard
    if call.early is not None:
        kernels, query, first = call.early
        is_same_query = query.plan == call.plan and query.settings is call.settings
        if is_same_query and type(kernels) is backend and kernels.shard == shard:
            return kernels, first
    return backend(call.logits, shard), None
