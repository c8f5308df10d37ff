"""NeMo RL's distillation functions and its fused head, against dense torch."""

import math
import re

import pytest
import torch
import torch.distributed as dist
from meshes import grid, zigzag
from torch.distributed.tensor import DTensor, Shard

from nemo_logprobs import Sampling, reference
from nemo_logprobs.compat import nemo_rl

VOCAB = 24


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def gradients(outputs, *leaves):
    loss = sum((out * randn(*out.shape, seed=9)).where(out.isfinite(), 0).sum() for out in outputs)
    return torch.autograd.grad(loss, leaves, retain_graph=True)


def compare(ours, dense, leaves, group, copies=1):
    """Each rank has its own part of the leaves' gradients, `copies` times over."""
    torch.testing.assert_close(ours, dense, rtol=1e-5, atol=1e-5)
    for own, expected in zip(gradients(ours, *leaves), gradients(dense, *leaves), strict=True):
        own = own.contiguous()
        for each in group:
            dist.all_reduce(own, group=each)
        torch.testing.assert_close(own / copies, expected, rtol=1e-5, atol=1e-5)


def uneven(group):
    """This rank's ids. Of three ranks, the middle one has none."""
    edges = {1: [0, VOCAB], 2: [0, 12, VOCAB], 3: [0, 3, 3, VOCAB]}[group.size()]
    return edges[group.rank()], edges[group.rank() + 1]


def distil(_, layout, zero_outside):
    (mesh, cp, tp), whole = grid(2), randn(2, 8, VOCAB).requires_grad_()
    teacher = randn(2, 7, VOCAB, seed=1).topk(5)  # The student's eighth row is padding.
    logits, groups = zigzag(whole.chunk(2, 2)[tp.rank()], cp), (tp.rank(), tp, cp)
    if layout != "megatron":
        logits = whole if layout == "whole" else DTensor.from_local(logits, mesh, [Shard(1), Shard(2)])
        groups = ()
    student, theirs, entropy = nemo_rl.get_distillation_topk_logprobs_from_logits(
        logits, *teacher, zero_outside, zero_outside, *groups
    )

    torch.testing.assert_close(theirs, teacher.values[:, :6].log_softmax(2))
    logprobs = whole[:, :6].log_softmax(2)
    top = logprobs.gather(2, teacher.indices[:, :6])
    dense = [top, (logprobs.exp() * logprobs).sum(2)] if zero_outside else [top.log_softmax(2)]
    ours = [each for each in (student, entropy) if each is not None]
    compare(ours, dense, [whole], (tp, cp), copies=4 if layout == "whole" else 2)


@pytest.mark.sizes(4)
@pytest.mark.parametrize("layout", ["whole", "megatron", "dtensor"])
@pytest.mark.parametrize("zero_outside", [False, True])
def test_distillation_inputs(pool, size, layout, zero_outside):
    pool.run(pool.size, distil, layout, zero_outside)


def on_uneven_shards(group):
    whole, (start, end) = randn(2, 3, VOCAB), uneven(group)
    whole[0, :, 0] = -math.inf
    mine = whole.requires_grad_()[..., start:end]
    bounds, ids = (
        {"vocab_start_index": start, "vocab_end_index": end},
        torch.tensor([1, 5, 5, 23]).repeat(2, 3, 1),
    )
    logprobs = whole.log_softmax(2)
    ours = [
        nemo_rl.gather_logits_at_global_indices(mine, ids, group, **bounds),
        nemo_rl.ChunkedDistributedGatherLogprob.apply(mine, ids, start, end, 2, group),
        nemo_rl.ChunkedDistributedEntropy.apply(mine, 2, group),
    ]
    dense = [whole.gather(2, ids), logprobs.gather(2, ids), (logprobs.exp() * logprobs.clamp(min=-99)).sum(2)]
    compare(ours, dense, [whole], [group])
    assert not nemo_rl.ChunkedDistributedEntropy.apply(mine, 2, group, True).requires_grad
    tempered = nemo_rl.vocab_parallel_log_softmax(mine, 2.0, tp_group=group)
    torch.testing.assert_close(tempered, (whole / 2).log_softmax(2)[..., start:end])

    tied = whole.detach().round()
    for k in (5, 99):
        values, top = nemo_rl.distributed_vocab_topk(tied[..., start:end], k, group, **bounds)
        expected, order = (each[..., :k] for each in tied.sort(descending=True, stable=True))
        assert values.equal(expected) and top.equal(order.where(expected.isfinite(), -1))


@pytest.mark.sizes(1, 3)
def test_functions_on_uneven_shards(pool, size):
    pool.run(size, on_uneven_shards)


def cross_entropy(group):
    whole, teacher, mine = (
        randn(2, 3, VOCAB).requires_grad_(),
        randn(2, 3, VOCAB, seed=1),
        slice(*uneven(group)),
    )
    teacher[0, :, :2] = -math.inf
    dense = -(teacher.softmax(2) * whole.log_softmax(2)).sum(2)
    shards = whole[..., mine], teacher.requires_grad_()[..., mine]
    ours = nemo_rl.DistributedCrossEntropy.apply(*shards, group)
    compare([ours], [dense], [whole], [group])
    assert torch.autograd.grad(ours.sum(), teacher, allow_unused=True) == (None,)
    assert not nemo_rl.DistributedCrossEntropy.apply(*shards, group, True).requires_grad


@pytest.mark.sizes(1, 3)
def test_cross_entropy(pool, size):
    pool.run(size, cross_entropy)


def test_the_top_k_of_a_broken_row_is_nan():
    logits = torch.tensor([[[0.0, math.nan, 1.0], [0.0, 2.0, 1.0]]])
    values, _ = nemo_rl.distributed_vocab_topk(logits, 1, None, vocab_start_index=0, vocab_end_index=3)
    torch.testing.assert_close(values.flatten(), torch.tensor([math.nan, 2.0]), equal_nan=True)


def gather_with_faults(_):
    _, cp, tp = grid(2)
    good = torch.zeros(1, 4, 2, dtype=torch.int64)
    bounds = {"vocab_start_index": 12 * tp.rank(), "vocab_end_index": 12 * tp.rank() + 12}
    one_rank = dist.get_rank() % 4 == 3
    for message, ids in {
        "The id 24 is in 0 ranks' shards": good.index_fill(
            1, torch.tensor(1), 24
        ),  # One CP rank has that row.
        "disagree on the ids": good + one_rank,
        "must be a [B, S, K] integer tensor": good.float() if one_rank else good,
        "topk must be positive": good[..., :0],
    }.items():
        with pytest.raises(ValueError, match=re.escape(message)):
            nemo_rl.gather_logits_at_global_indices(torch.zeros(1, 2, 12), ids, tp, cp, **bounds)


@pytest.mark.sizes(4)
def test_bad_ids_raise_on_every_rank(pool, size):
    pool.run(pool.size, gather_with_faults)


def fused_head(group, sequence_parallel):
    hidden, weight = randn(6, 2, 4).requires_grad_(), randn(VOCAB, 4, seed=1).requires_grad_()
    logits, (start, end) = (hidden @ weight.T).transpose(0, 1), uneven(group)
    ids = logits.topk(4).indices[..., 3].roll(1, 1)
    sampling = Sampling(temperature=0.7, top_p=0.8)
    dense = reference.token_logprobs(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), sampling, "-inf")
    assert dense.in_support.any() and not dense.in_support.all()

    def call(own, **options):
        params = nemo_rl.TrainingSamplingParams(top_p=0.8, temperature=0.7)
        return nemo_rl.from_parallel_hidden_states_to_logprobs(
            own, weight[start:end], False, ids, start, end, group, sampling_params=params, **options
        )

    # Without sequence parallelism each rank gets the whole gradient of the hidden states.
    share = hidden.detach() + (hidden - hidden.detach()) / group.size()
    own = hidden.chunk(group.size())[group.rank()] if sequence_parallel else share
    compare([call(own)], [dense.logprobs.view(2, 5).float()], [hidden, weight], [group])
    assert not call(own, inference_only=True).requires_grad
    with pytest.raises(ValueError, match="under sequence parallelism"):
        call(own if group.rank() else own[1:])
    with pytest.raises(ValueError, match="Context parallelism is not supported"):
        call(own, cp_group=group)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_fused_head(pool, size, sequence_parallel):
    pool.run(size, fused_head, sequence_parallel)
