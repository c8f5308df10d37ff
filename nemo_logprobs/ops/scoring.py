"""`token_logprobs` and `log_softmax` with their gradients, on this rank's plain tensors."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..kernels.contract import ListedSets, ReplayKernels
from ..kernels.state import Results, Upstream
from ..search import search
from . import replay
from .call import Call
from .operation import Operation, Outputs, kernels_for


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
