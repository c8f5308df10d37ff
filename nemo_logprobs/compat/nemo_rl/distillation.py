"""NeMo RL's functions for distillation: a teacher's top k, the student's values there, and cross-entropy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ...api import divergence, gather_logprobs, log_softmax, token_logprobs, top_logprobs
from ...distributed.dtensor import Layout, is_dtensor
from ...distributed.exchange import raise_on_all_ranks, report_failure
from ...kept import NO_TOKEN
from ...policy.sequence import align, context_group
from ...prepare.validation import describe
from ...sampling import Sampling, is_integer
from .common import SumGradient, VocabShard


class ChunkedDistributedGatherLogprob:
    @staticmethod
    def apply(
        vocab_parallel_logits: Tensor,
        global_indices: Tensor,
        vocab_start_index: int,
        vocab_end_index: int,
        chunk_size: int | None,
        tp_group: ProcessGroup | None,
        inference_only: bool = False,
    ) -> Tensor:
        """The unfiltered logprobs of [B, S, K] ids, with no shift."""
        shard = VocabShard(
            vocab_parallel_logits, vocab_start_index, vocab_end_index, tp_group, inference_only
        )
        return _logprobs_at(shard, global_indices)


class ChunkedDistributedEntropy:
    @staticmethod
    def apply(
        vocab_parallel_logits: Tensor,
        chunk_size: int | None,
        tp_group: ProcessGroup | None,
        inference_only: bool = False,
    ) -> Tensor:
        """Each row's sum of p log p. Despite the name, that is minus the entropy."""
        logits = vocab_parallel_logits.detach() if inference_only else vocab_parallel_logits
        return -_entropy(logits, tp_group)


class DistributedCrossEntropy:
    @staticmethod
    def apply(
        student_logits: Tensor,
        target_logits: Tensor,
        group: ProcessGroup | None,
        inference_only: bool = False,
    ) -> Tensor:
        """KL(target || student) plus the target's entropy, for each row. The target gets no gradient."""
        student = student_logits.detach() if inference_only else student_logits
        kl = divergence(student, target_logits, kind="forward_kl", group=group)
        return kl.float() + _entropy(target_logits.detach(), group)


def vocab_parallel_log_softmax(
    logits: Tensor, temperature: float, *, tp_group: ProcessGroup | None = None
) -> Tensor:
    """This rank's columns of `log_softmax(logits / temperature)`. The loss is the sum of the ranks' terms."""
    local = logits.to_local() if is_dtensor(logits) else logits
    return log_softmax(local, Sampling(temperature=temperature), group=tp_group).float()


@torch.no_grad()
def distributed_vocab_topk(
    vocab_parallel_logits: Tensor,
    k: int,
    tp_group: ProcessGroup | None,
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's k greatest logits and their ids, in descending order, or all of them if there are fewer.

    Among equals the lowest id is first. A row with too few finite logits is filled up with -inf at the id -1.
    """
    shard = VocabShard(vocab_parallel_logits, vocab_start_index, vocab_end_index, tp_group, True)
    with raise_on_all_ranks(shard.ranks, "vocabulary", shard.logits, {"k": k}):
        shard.validate()
    vocab_size = int(_sum(torch.tensor(shard.end - shard.start, device=shard.logits.device), shard.ranks))
    k = min(k, vocab_size) if isinstance(k, int) else k
    top = top_logprobs(shard.logits, k, group=tp_group, vocab_start=shard.start)
    return _logits_at(shard, top.ids).masked_fill_(top.logprobs.isnan(), math.nan), top.ids


def gather_logits_at_global_indices(
    vocab_parallel_logits: Tensor,
    global_indices: Tensor,
    tp_group: ProcessGroup | None = None,
    cp_group: ProcessGroup | None = None,
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    chunk_size: int | None = None,
) -> Tensor:
    """The float32 logits of [B, S, K] ids, from [B, S / CP, V / TP] logits in zigzag order. No shift."""
    shard = VocabShard(vocab_parallel_logits, vocab_start_index, vocab_end_index, tp_group, False)
    return _over_sequences(shard, global_indices, cp_group, lambda ids: [_logits_at(shard, ids)])[0]


def get_distillation_topk_logprobs_from_logits(
    student_logits: Tensor,
    teacher_topk_logits: Tensor,
    teacher_topk_indices: Tensor,
    zero_outside_topk: bool,
    calculate_entropy: bool,
    vocab_parallel_rank: int | None = None,
    vocab_parallel_group: ProcessGroup | None = None,
    context_parallel_group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The student's and the teacher's [B, S - 1, K] logprobs, and minus the student's entropy if asked for.

    The teacher's are normalised over its top k. So are the student's, unless `zero_outside_topk`.
    """
    logits: Any = student_logits
    group, cp = vocab_parallel_group, context_parallel_group
    if is_dtensor(logits):
        layout, mesh = Layout(logits), logits.device_mesh
        logits, start, group = logits.to_local(), layout.start, layout.group
        cp = mesh.get_group("cp") if "cp" in (mesh.mesh_dim_names or ()) else None
    else:
        rank = (0 if group is None else group.rank()) if vocab_parallel_rank is None else vocab_parallel_rank
        start = rank * logits.shape[-1]
    shard = VocabShard(logits, start, start + logits.shape[-1], group, False)

    def score(ids: Tensor) -> list[Tensor]:
        if not zero_outside_topk:
            return [_logits_at(shard, ids).log_softmax(-1)]
        return [_logprobs_at(shard, ids), *([-_entropy(logits, group)] if calculate_entropy else [])]

    if calculate_entropy and not zero_outside_topk:
        raise ValueError("calculate_entropy needs zero_outside_topk. Turn that on, or the entropy off.")
    student, *entropy = (each[:, :-1] for each in _over_sequences(shard, teacher_topk_indices, cp, score))
    teacher = teacher_topk_logits.to(student).log_softmax(-1)[:, :-1]
    return student, teacher, entropy[0] if entropy else None


def _over_sequences(
    shard: VocabShard, ids: Tensor, cp_group: Any, score: Callable[[Tensor], Sequence[Tensor]]
) -> list[Tensor]:
    """Calls `score` with the ids of this rank's rows, and puts each result together as [B, S, ...]."""
    cp = context_group(cp_group, None)
    total = shard.length(cp)
    must_match: dict[str, Any] = {}
    with raise_on_all_ranks(cp, "context-parallel", shard.logits, must_match):
        with report_failure(shard.ranks, "vocabulary", shard.logits):
            if not isinstance(ids, Tensor) or ids.dim() != 3 or not is_integer(ids.dtype):
                raise ValueError(f"The ids are {describe(ids)}. They must be a [B, S, K] integer tensor.")
            if not ids.shape[2]:
                raise ValueError("topk must be positive, got 0. Give each position at least one id.")
            padded = F.pad(ids.to(shard.logits.device).long(), (0, 0, 0, max(total - ids.shape[1], 0)))
            positions = align(shard.logits, padded[..., 0], cp_group=cp).positions
            must_match |= {"the ids": padded, "S": ids.shape[1]}
        results = score(padded if positions is None else padded.index_select(1, positions))
    if positions is not None:
        spread = [x.new_zeros(len(x), total, *x.shape[2:]).index_copy(1, positions, x) for x in results]
        results = [SumGradient.apply(_sum(x, cp), cp) for x in spread]
    return [x[:, : ids.shape[1]] for x in results]


def _logprobs_at(shard: VocabShard, ids: Tensor) -> Tensor:
    with report_failure(shard.ranks, "vocabulary", shard.logits):
        shard.validate()
    return gather_logprobs(shard.scored, ids, group=shard.group, vocab_start=shard.start).float()


def _logits_at(shard: VocabShard, ids: Tensor) -> Tensor:
    """Reads only those logits. The id -1 gives -inf, as in `gather_logprobs`."""
    with raise_on_all_ranks(shard.ranks, "vocabulary", shard.logits, {"the ids": ids}):
        shard.validate()
    mine = (ids >= shard.start) & (ids < shard.end)
    logits = shard.logits if shard.end > shard.start else F.pad(shard.logits, (0, 1))
    own = logits.gather(-1, (ids - shard.start).where(mine, 0)).float().where(mine, 0)
    values, owners = _sum(torch.stack([own, mine.float()]), shard.ranks)
    if bool((bad := (owners != 1) & (ids != NO_TOKEN)).any()):
        raise ValueError(
            f"The id {int(ids[bad][0])} is in {int(owners.detach()[bad][0])} ranks' shards, and must be in "
            "one. Check that the teacher has the student's vocabulary, and each rank's vocab_start_index."
        )
    return values.masked_fill(ids == NO_TOKEN, -math.inf)


def _entropy(logits: Tensor, group: ProcessGroup | None) -> Tensor:
    any_token = logits.new_zeros(logits.shape[:-1], dtype=torch.int64)
    entropy = token_logprobs(logits, any_token, group=group, entropy=True).entropy
    assert entropy is not None
    return entropy.float()


def _sum(local: Tensor, group: ProcessGroup | None) -> Tensor:
    return local if group is None else _Sum.apply(local, group)


class _Sum(torch.autograd.Function):
    """An all-reduce whose result feeds the same loss on every rank, so the gradient passes straight back."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, group: ProcessGroup) -> Tensor:
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
