"""What is measured: ways to get one number per row from a shard of logits."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import token_logprobs
from ..sampling import Sampling
from .baselines import all_gather_sort, all_to_all_sort
from .team import TIMEOUT, Absent

Score = Callable[[Tensor, Tensor, Sampling, Any], Tensor]
"""(shard, targets, sampling, group) -> a value per row."""


@dataclasses.dataclass(frozen=True)
class Contender:
    load: Callable[[torch.device], Score]
    filtered: bool = False  # Runs once per setting. The others ignore the setting and run once.
    differentiable: bool = True
    slow: bool = False  # Gets fewer repeats when a call takes long.
    compiled: bool = False  # Through torch.compile.
    overwrites_float32: bool = False  # Gets a copy made off the clock, as it would get a head's output.


def _ours(backend: str | None) -> Score:
    return lambda shard, targets, sampling, group: (
        token_logprobs(shard, targets, sampling, group=group, backend=backend).logprobs
    )


def _megatron(device: torch.device) -> Score:
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    if not parallel_state.model_parallel_is_initialized():
        minutes = int(TIMEOUT.total_seconds() // 60)
        parallel_state.initialize_model_parallel(dist.get_world_size(), distributed_timeout_minutes=minutes)
    return lambda shard, targets, sampling, group: vocab_parallel_cross_entropy(shard, targets)


def _megatron_fused(device: torch.device) -> Score:
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    return lambda shard, targets, sampling, group: fused_vocab_parallel_cross_entropy(shard, targets, group)


def _compiled(device: torch.device) -> Score:
    if dist.get_world_size() > 1:
        raise Absent("torch's cross-entropy takes whole rows. Pass --tp 1 to include it.")

    @torch.compile
    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")

    return lambda shard, targets, sampling, group: loss(shard, targets)


def _liger(device: torch.device) -> Score:
    if device.type != "cuda":
        raise Absent("Liger's kernels need a GPU. Pass --device cuda to include it.")
    from liger_kernel.transformers.vocab_parallel_cross_entropy import LigerVocabParallelCrossEntropy

    loss = LigerVocabParallelCrossEntropy()
    return lambda shard, targets, sampling, group: loss(shard.unsqueeze(1), targets[:, None], group).view(-1)


def _clone(device: torch.device) -> Score:
    return lambda shard, targets, sampling, group: shard.clone()


CONTENDERS = {
    "ours": Contender(lambda device: _ours(None), filtered=True),
    "ours-torch": Contender(lambda device: _ours("torch"), filtered=True, slow=True),
    "all-to-all": Contender(lambda device: all_to_all_sort, filtered=True, slow=True),
    "all-gather": Contender(lambda device: all_gather_sort, filtered=True, slow=True),
    "megatron": Contender(_megatron, overwrites_float32=True),
    "megatron-fused": Contender(_megatron_fused, compiled=True, overwrites_float32=True),
    "compiled": Contender(_compiled, compiled=True),
    "liger": Contender(_liger),
    "clone": Contender(_clone, differentiable=False),
}
