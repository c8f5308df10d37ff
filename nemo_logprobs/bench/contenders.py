"""What is measured: ways to get one number per row from a shard of logits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import token_logprobs
from ..policy import SamplingLogprobsMixin
from ..sampling import Sampling
from .baselines import all_gather_sort, all_to_all_sort
from .team import TIMEOUT, Absent

PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.1}

Score = Callable[[Tensor, Any], Tensor]
"""(shard, group) -> a value per row."""


class Job(NamedTuple):
    targets: Tensor
    sampling: Sampling
    backend: str | None


@dataclasses.dataclass(frozen=True)
class Contender:
    load: Callable[[Job], Score]  # Not timed.
    filtered: bool = False  # Runs once per setting. The others ignore the setting and run once.
    differentiable: bool = True
    slow: bool = False  # Gets fewer repeats when a call takes long.
    compiled: bool = False  # Through torch.compile.
    graphed: bool = False  # Captured in a CUDA graph, whose replay is timed.
    sequences: bool = False  # Takes [B, S, V] logits and shifts them itself, as the mixin does.
    overwrites_float32: bool = False  # So each call gets a copy of the logits, which is not timed.


def _ours(job: Job, check: bool = True) -> Score:
    def score(shard: Tensor, group: Any) -> Tensor:
        start = None if check else group.rank() * shard.shape[-1]
        return token_logprobs(
            shard, job.targets, job.sampling, group=group, vocab_start=start, check=check, backend=job.backend
        ).logprobs

    return score


def _graphed(job: Job) -> Score:
    if not job.targets.is_cuda:
        raise Absent("CUDA graphs need a GPU. Pass --device cuda to include it.")
    return _ours(job, check=False)


def _mixin(job: Job, penalised: bool = False) -> Score:
    """Each sequence is one completion, so a row's history is the targets of the rows before it."""
    worker, ids = SamplingLogprobsMixin(), job.targets.roll(1, 1)
    settings = {name: getattr(job.sampling, name) for name in ("temperature", "top_k", "top_p")}
    settings |= PENALTIES if penalised else {}
    worker.cfg = {"generation": {**settings, "vllm_cfg": {"logprobs_mode": "processed_logprobs"}}}
    mask = torch.ones_like(ids, dtype=torch.bool)
    mask[:, 0] = False

    return lambda shard, group: (
        worker.compute_logprobs(
            shard,
            ids,
            token_mask=mask,
            group=group,
            vocab_start=group.rank() * shard.shape[-1],
            vocab_size=group.size() * shard.shape[-1],
            check=False,
            backend=job.backend,
        ).logprobs
    )


def _sort(baseline: Callable[..., Tensor], job: Job) -> Score:
    return lambda shard, group: baseline(shard, job.targets, job.sampling, group)


def _megatron(job: Job) -> Score:
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    if not parallel_state.model_parallel_is_initialized():
        minutes = int(TIMEOUT.total_seconds() // 60)
        parallel_state.initialize_model_parallel(dist.get_world_size(), distributed_timeout_minutes=minutes)
    return lambda shard, group: vocab_parallel_cross_entropy(shard, job.targets)


def _megatron_fused(job: Job) -> Score:
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    return lambda shard, group: fused_vocab_parallel_cross_entropy(shard, job.targets, group)


def _compiled(job: Job) -> Score:
    if dist.get_world_size() > 1:
        raise Absent("torch's cross-entropy takes whole rows. Pass --tp 1 to include it.")

    @torch.compile
    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")

    return lambda shard, group: loss(shard, job.targets)


def _liger(job: Job) -> Score:
    if not job.targets.is_cuda:
        raise Absent("Liger's kernels need a GPU. Pass --device cuda to include it.")
    from liger_kernel.transformers.vocab_parallel_cross_entropy import LigerVocabParallelCrossEntropy

    loss = LigerVocabParallelCrossEntropy()
    return lambda shard, group: loss(shard.unsqueeze(1), job.targets[:, None], group).view(-1)


def _clone(job: Job) -> Score:
    return lambda shard, group: shard.clone()


CONTENDERS = {
    "ours": Contender(_ours, filtered=True),
    "ours-unchecked": Contender(functools.partial(_ours, check=False), filtered=True),
    "ours-graph": Contender(_graphed, filtered=True, graphed=True),
    "ours-mixin": Contender(_mixin, filtered=True, sequences=True),
    "ours-penalties": Contender(functools.partial(_mixin, penalised=True), filtered=True, sequences=True),
    "ours-torch": Contender(lambda job: _ours(job._replace(backend="torch")), filtered=True, slow=True),
    "all-to-all": Contender(functools.partial(_sort, all_to_all_sort), filtered=True, slow=True),
    "all-gather": Contender(functools.partial(_sort, all_gather_sort), filtered=True, slow=True),
    "megatron": Contender(_megatron, overwrites_float32=True),
    "megatron-fused": Contender(_megatron_fused, compiled=True, overwrites_float32=True),
    "compiled": Contender(_compiled, compiled=True),
    "liger": Contender(_liger),
    "clone": Contender(_clone, differentiable=False),
}
SORTS = ("all-to-all", "all-gather")
OURS = tuple(name for name in CONTENDERS if name.startswith("ours"))
