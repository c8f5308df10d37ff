"""NeMo RL's functions from logits to next-token logprobs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ...api import token_logprobs
from ...distributed.dtensor import Layout, is_dtensor
from ...distributed.exchange import raise_on_all_ranks, report_failure
from ...policy.sequence import align, context_group
from ...sampling import Sampling
from .common import SumGradient, TrainingSamplingParams, VocabShard, as_sampling, engine_in
from .scoring import score


class DistributedLogprob:
    """Used as NeMo RL's autograd Function is: through `apply`."""

    @staticmethod
    def apply(
        vocab_parallel_logits: Tensor,
        target: Tensor,
        vocab_start_index: int,
        vocab_end_index: int,
        group: ProcessGroup | None,
        inference_only: bool = False,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> Tensor:
        """The logprobs of targets that are aligned with the rows, with no shift."""
        shard = VocabShard(vocab_parallel_logits, vocab_start_index, vocab_end_index, group, inference_only)
        with report_failure(shard.ranks, "vocabulary", shard.logits):
            shard.validate()
        sampling = as_sampling(None, top_k, top_p)
        return token_logprobs(
            shard.scored, target, sampling, group=group, vocab_start=vocab_start_index, outside="-inf"
        ).logprobs.float()


def from_parallel_logits_to_logprobs(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
    tp_group: ProcessGroup | None,
    inference_only: bool = False,
    cp_group: ProcessGroup | None = None,
    chunk_size: int | None = None,
    sampling_params: TrainingSamplingParams | None = None,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Tensor:
    """For [B, S / CP, V / TP] logits in zigzag order, which may be padded beyond the [B, S] targets."""
    shard = VocabShard(vocab_parallel_logits, vocab_start_index, vocab_end_index, tp_group, inference_only)
    cp = context_group(cp_group, None)
    with _checking(shard, cp):
        sampling, ids = as_sampling(sampling_params, top_k, top_p), target
        if isinstance(ids, Tensor) and ids.dim() == 2 and ids.shape[1] < shard.length(cp):
            ids = F.pad(ids, (0, shard.length(cp) - ids.shape[1]))
    logprobs = _logprobs(shard, ids, sampling, sampling_params, cp_group=cp)
    return SumGradient.apply(logprobs, cp)[:, 1 : target.shape[1]]


def from_parallel_logits_to_logprobs_packed_sequences(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    cu_seqlens_padded: Tensor,
    unpacked_seqlen: int,
    vocab_start_index: int,
    vocab_end_index: int,
    group: ProcessGroup | None,
    inference_only: bool = False,
    cp_group: ProcessGroup | None = None,
    chunk_size: int | None = None,
    sampling_params: TrainingSamplingParams | None = None,
    target_is_pre_rolled: bool = False,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Tensor:
    """For [1, T / CP, V / TP] logits and [1, T] targets, or [1, T / CP] pre-rolled ones.

    The result is unpacked, to [sequences, unpacked_seqlen - 1].
    """
    shard = VocabShard(vocab_parallel_logits, vocab_start_index, vocab_end_index, group, inference_only)
    cp = context_group(cp_group, None)
    with _checking(shard, cp):
        sampling = as_sampling(sampling_params, top_k, top_p)
        if not isinstance(unpacked_seqlen, int) or unpacked_seqlen < 1:
            raise ValueError(f"unpacked_seqlen is {unpacked_seqlen!r}. It must be a positive integer.")
        total, bounds = shard.length(cp), cu_seqlens_padded
        shape = (1, shard.length(None) if target_is_pre_rolled else total)
        if total and isinstance(target, Tensor) and target.dim() == 2 and target.shape != shape:
            raise ValueError(f"target has the shape {tuple(target.shape)}. Pack it, as {shape}.")
        if isinstance(bounds, Tensor) and bounds.dim() == 1:
            bounds = F.pad(bounds, (0, 1), value=total)  # Any rows after the last sequence are padding.
    ids = _unrolled(shard, target, bounds, cp) if target_is_pre_rolled else target
    packed = _logprobs(shard, ids, sampling, sampling_params, cu_seqlens=bounds, cp_group=cp)

    packed = SumGradient.apply(packed, cp)[0]
    bounds = cu_seqlens_padded.to(packed.device)[:, None]
    places = bounds[:-1] + torch.arange(1, unpacked_seqlen, device=packed.device)
    return F.pad(packed, (0, 1))[places.where(places < bounds[1:], -1)]


def dtensor_from_parallel_logits_to_logprobs(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
    tp_group: ProcessGroup | None,
    inference_only: bool = False,
    seq_index: Tensor | None = None,
    chunk_size: int | None = None,
    sampling_params: TrainingSamplingParams | None = None,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Tensor:
    """For a DTensor's local logits. Under context parallelism `target` is a DTensor on a mesh with "cp"."""
    shard = VocabShard(vocab_parallel_logits, vocab_start_index, vocab_end_index, tp_group, inference_only)
    mesh = getattr(target, "device_mesh", None)
    cp = context_group(mesh.get_group("cp"), None) if mesh and "cp" in (mesh.mesh_dim_names or ()) else None
    with _checking(shard, cp):
        sampling = as_sampling(sampling_params, top_k, top_p)
    return _logprobs(shard, target, sampling, sampling_params, cp_group=cp, seq_index=seq_index)[:, 1:]


def get_logprobs_from_vocab_parallel_logits(
    vocab_parallel_logits: Tensor,
    input_ids: Tensor,
    seq_index: Tensor | None = None,
    chunk_size: int | None = None,
    sampling_params: TrainingSamplingParams | None = None,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Tensor:
    """For DTensor logits, whose shards may be uneven."""
    logits: Any = vocab_parallel_logits
    if not is_dtensor(logits):
        raise ValueError(
            f"vocab_parallel_logits is a {type(logits).__name__}, not a DTensor. For plain tensors use "
            "get_next_token_logprobs_from_logits."
        )
    layout, local = Layout(logits), logits.to_local()
    return dtensor_from_parallel_logits_to_logprobs(
        local,
        input_ids,
        layout.start,
        layout.start + local.shape[-1],
        layout.group,
        seq_index=seq_index,
        sampling_params=sampling_params,
        top_k=top_k,
        top_p=top_p,
    )


def get_next_token_logprobs_from_logits(
    input_ids: Tensor,
    next_token_logits: Tensor,
    seq_index: Tensor | None = None,
    vocab_parallel_rank: int | None = None,
    vocab_parallel_group: ProcessGroup | None = None,
    context_parallel_group: ProcessGroup | None = None,
    sampling_params: TrainingSamplingParams | None = None,
    chunk_size: int | None = None,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Tensor:
    """For Megatron's shards, a DTensor or whole logits."""
    logits, group = next_token_logits, vocab_parallel_group
    filters: dict[str, Any] = {"sampling_params": sampling_params, "top_k": top_k, "top_p": top_p}
    if is_dtensor(logits):
        return get_logprobs_from_vocab_parallel_logits(logits, input_ids, seq_index, **filters)
    rank = (0 if group is None else group.rank()) if vocab_parallel_rank is None else vocab_parallel_rank
    start, end = rank * logits.shape[-1], (rank + 1) * logits.shape[-1]
    if group is None and context_parallel_group is None and seq_index is not None:
        return dtensor_from_parallel_logits_to_logprobs(
            logits, input_ids, start, end, None, seq_index=seq_index, **filters
        )
    return from_parallel_logits_to_logprobs(
        logits, input_ids, start, end, group, cp_group=context_parallel_group, **filters
    )


@contextlib.contextmanager
def _checking(shard: VocabShard, cp: ProcessGroup | None) -> Iterator[None]:
    """A rank that fails here joins the exchanges that the others start next, so they all raise."""
    with (
        report_failure(cp, "context-parallel", shard.logits),
        report_failure(shard.ranks, "vocabulary", shard.logits),
    ):
        yield
        if isinstance(shard.logits, Tensor):
            shard.validate()


def _logprobs(shard: VocabShard, ids: Tensor, sampling: Sampling, params: Any, **layout: Any) -> Tensor:
    """[B, S], with 0 at each sequence's first token."""
    place: dict[str, Any] = {"group": shard.group, "vocab_start": shard.start}
    return score(shard.scored, ids, sampling, engine_in(params), **place, **layout)[0]


def _unrolled(shard: VocabShard, targets: Tensor, bounds: Tensor, cp: ProcessGroup | None) -> Tensor:
    """From this rank's rows' targets to the [1, T] ids. NeMo RL rolled each padded sequence by itself."""
    if cp is not None:
        with (
            raise_on_all_ranks(cp, "context-parallel", shard.logits, {}),
            raise_on_all_ranks(shard.ranks, "vocabulary", shard.logits, {}),
        ):
            whole = targets.new_zeros((1, shard.length(cp)))
            positions = align(shard.logits, whole, cu_seqlens=bounds, cp_group=cp).positions
            assert positions is not None
            targets = whole.index_copy(1, positions, targets)
        dist.all_reduce(targets, group=cp)
    fits = all(isinstance(t, Tensor) and t.numel() for t in (targets, bounds))
    if not fits or targets.dim() != 2 or bounds.dim() != 1:
        return targets  # `align` says what is wrong.
    # A sequence's first token is in its last place. No row predicts it, but a repetition penalty counts it.
    places, bounds = torch.arange(targets.shape[1], device=targets.device), bounds.to(targets.device)
    following = torch.bucketize(places, bounds, right=True).clamp(max=len(bounds) - 1)
    starts, ends = bounds[following - 1], bounds[following]
    return targets[:, torch.where(places == starts, ends, places).clamp(0, len(places)) - 1]
