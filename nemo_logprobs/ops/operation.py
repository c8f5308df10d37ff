"""The one autograd Function on logits, and its `Operation`s for `token_logprobs` and `log_softmax`."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import for_logits
from ..kernels.contract import Kernels, ListedSets, ReplayKernels
from ..kernels.state import Results, Scores, Upstream
from ..sampling import MAX_VOCAB
from ..search import first_kernel, search
from . import replay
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


class Searched(NamedTuple):
    """What a search leaves for backward."""

    block_max: Tensor
    state: Tensor
    sets: replay.SavedSets | ListedSets | None = None


class TargetLogprobs(Operation):
    """Its backward takes no collective."""

    def forward(self, call: Call) -> tuple[Results, Searched]:
        kernels, first = kernels_for(call)
        sets: replay.SavedSets | ListedSets | None
        if call.kept is None:
            scores, sets = search(kernels, call.query, first), None
        else:
            scores, sets = replay.from_sets_alone(kernels, call) or replay.search_with_sets(kernels, call)
        return scores.results, Searched(kernels.block_max, scores.state, sets)

    def backward(self, logits: Tensor, saved: Searched, upstream: Outputs, out: Tensor) -> None:
        kernels = self.backend(logits, self.shard, saved.block_max)
        if saved.sets is None:
            kernels.gradient(saved.state, Upstream.of(upstream), out)
        elif isinstance(saved.sets, ListedSets):
            assert isinstance(kernels, ReplayKernels)
            kernels.replay_gradient(saved.state, saved.sets, Upstream.of(upstream), out)
        else:
            replay.gradient(kernels, saved.state, saved.sets, Upstream.of(upstream), out)


class LogSoftmax(Operation):
    """Its backward all-reduces one number for each row."""

    def forward(self, call: Call) -> tuple[Outputs, Searched]:
        kernels, first = kernels_for(call)
        state = search(kernels, call.query, first).state
        return [kernels.log_softmax(state)], Searched(kernels.block_max, state)

    def backward(self, logits: Tensor, saved: Searched, upstream: Outputs, out: Tensor) -> None:
        kernels, dense = self.backend(logits, self.shard, saved.block_max), upstream[0]
        assert dense is not None
        total = None if self.shard.group is None else self.shard.sum(kernels.sum_kept(saved.state, dense))
        kernels.dense_gradient(saved.state, dense, total, out)
