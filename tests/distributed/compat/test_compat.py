"""The adapters keep their projects' conventions."""

import re

import pytest
import torch
import torch.distributed as dist
from meshes import grid, zigzag
from torch.distributed.tensor import DTensor, Shard

from nemo_logprobs import Sampling, reference
from nemo_logprobs.compat import nemo_rl
from nemo_logprobs.compat.nemo_rl.common import with_engine
from nemo_logprobs.compat.nemo_rl.engine import Engine
from nemo_logprobs.edits import Edits

VOCAB, PARAMS = 24, nemo_rl.TrainingSamplingParams(top_k=12, top_p=0.95, temperature=0.5)


def make_batch():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 8, VOCAB, generator=generator).requires_grad_()
    return logits, torch.randint(VOCAB, (2, 8), generator=generator)


def by_definition(logits, ids):
    """With no temperature, and -inf outside."""
    rows, targets = logits[:, : ids.shape[1] - 1].flatten(0, 1), ids[:, 1:].flatten()
    out = reference.token_logprobs(rows, targets, Sampling(top_k=12, top_p=0.95), outside="-inf")
    return out.logprobs.view(len(ids), -1).float()


def gradient(values, logits):
    upstream = torch.randn(values.shape, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad(values, logits, upstream * values.isfinite())[0]


def compare_wrapper(_, wrapper, filters):
    (mesh, cp, tp), (whole, ids) = grid(2), make_batch()
    mine, expected = whole.chunk(2, 2)[tp.rank()], by_definition(whole, ids)
    shard = tp.rank() * VOCAB // 2, (tp.rank() + 1) * VOCAB // 2, tp
    order = torch.tensor([0, 1, 6, 7, 2, 3, 4, 5])
    split_ids = DTensor.from_local(zigzag(ids, cp), mesh["cp"], [Shard(1)])
    scale = 2  # The sum, over the context-parallel ranks, of their gradients.

    if wrapper == "whole":
        out, scale = nemo_rl.get_next_token_logprobs_from_logits(ids, whole, **filters), 4
    elif wrapper == "function":
        out = nemo_rl.DistributedLogprob.apply(mine[:, :-1], ids[:, 1:], *shard, False, 12, 0.95)
    elif wrapper == "megatron":
        out = nemo_rl.from_parallel_logits_to_logprobs(mine, ids, *shard, **filters)
    elif wrapper == "megatron-cp-padded":
        out = nemo_rl.get_next_token_logprobs_from_logits(
            ids[:, :6], zigzag(mine, cp), None, tp.rank(), tp, cp, **filters
        )
        expected = expected[:, :5]
    elif wrapper in ("packed-cp", "packed-cp-pre-rolled"):
        rolled = wrapper.endswith("rolled")
        logits, target = zigzag(mine, cp).view(1, 8, -1), zigzag(ids.roll(-1, 1), cp) if rolled else ids
        out = nemo_rl.from_parallel_logits_to_logprobs_packed_sequences(
            logits,
            target.view(1, -1),
            torch.tensor([0, 8, 16]),
            10,
            *shard,
            False,
            cp,
            target_is_pre_rolled=rolled,
            **filters,
        )
        expected = torch.nn.functional.pad(expected, (0, 2))
    elif wrapper == "seq_index":
        out = nemo_rl.dtensor_from_parallel_logits_to_logprobs(
            zigzag(mine, cp), split_ids, *shard, False, order, 4, **filters
        )
        scale = 1
    elif wrapper == "dtensor-seq_index":
        logits = DTensor.from_local(zigzag(mine, cp), mesh, [Shard(1), Shard(2)])
        out, scale = nemo_rl.get_next_token_logprobs_from_logits(split_ids, logits, order, **filters), 1

    assert expected.isneginf().any() and expected.isfinite().any()
    torch.testing.assert_close(out, expected, rtol=1e-6, atol=1e-5)
    ours = gradient(out, whole).contiguous()
    for group in (tp, cp):
        dist.all_reduce(ours, group=group)
    torch.testing.assert_close(ours / scale, gradient(expected, whole), rtol=0, atol=1e-5)


WRAPPERS = ["whole", "function", "megatron", "megatron-cp-padded", "packed-cp", "packed-cp-pre-rolled"]
WRAPPERS += ["seq_index", "dtensor-seq_index"]


@pytest.mark.sizes(4)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "filters", [{"sampling_params": PARAMS}, {"top_k": 12, "top_p": 0.95}], ids=["params", "v0"]
)
@pytest.mark.sample(4)
def test_nemo_rl_wrappers(pool, size, wrapper, filters):
    pool.run(pool.size, compare_wrapper, wrapper, filters)


def compare_bad_words(_):
    """Under context parallelism a word's tokens may lie on different ranks."""
    (mesh, cp, tp), (whole, ids) = grid(2), make_batch()
    ids[:, 1:3] = torch.tensor([3, 4])
    params = with_engine(
        PARAMS, Engine(edits=Edits(bad_words=((3, 4, 7), (int(ids[0, 5]),)), repetition_penalty=1.5))
    )
    expected = nemo_rl.get_next_token_logprobs_from_logits(ids, whole, sampling_params=params)
    assert expected.isfinite().all() and expected[0, 4] == 0

    mine, shard = zigzag(whole.chunk(2, 2)[tp.rank()], cp), (12 * tp.rank(), 12 * tp.rank() + 12, tp)
    split_ids = DTensor.from_local(zigzag(ids, cp), mesh["cp"], [Shard(1)])
    order, rolled = torch.tensor([0, 1, 6, 7, 2, 3, 4, 5]), zigzag(ids.roll(-1, 1), cp).view(1, -1)
    packing = mine.view(1, 8, -1), rolled, torch.tensor([0, 8, 16]), 8
    for out in (
        nemo_rl.dtensor_from_parallel_logits_to_logprobs(mine, split_ids, *shard, False, order, 4, params),
        nemo_rl.from_parallel_logits_to_logprobs_packed_sequences(
            *packing, *shard, False, cp, 4, params, True
        ),
    ):
        torch.testing.assert_close(out, expected)


@pytest.mark.sizes(4)
def test_nemo_rl_bad_words_over_ranks(pool, size):
    pool.run(pool.size, compare_bad_words)


def test_nemo_rl_inference_only_and_off_values():
    logits, ids = make_batch()
    out = nemo_rl.from_parallel_logits_to_logprobs(logits, ids, 0, VOCAB, None, True, top_k=-2, top_p=1.0)
    assert not out.requires_grad
    torch.testing.assert_close(out, logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0])


def test_nemo_rl_whole_logits_may_be_padded():
    logits, ids = make_batch()
    out = nemo_rl.get_next_token_logprobs_from_logits(ids[:, :5], logits, sampling_params=PARAMS)
    torch.testing.assert_close(out, by_definition(logits, ids[:, :5]))


def test_nemo_rl_packed_targets_must_be_packed():
    logits, ids = make_batch()
    with pytest.raises(ValueError, match=re.escape("Pack it, as (1, 16)")):
        nemo_rl.from_parallel_logits_to_logprobs_packed_sequences(
            logits.view(1, 16, VOCAB), ids, torch.tensor([0, 8, 16]), 8, 0, VOCAB, None
        )


FAULTS = {
    "Pass only one": {"sampling_params": PARAMS, "top_k": 3},
    "Pass a TrainingSamplingParams": {"sampling_params": {"top_k": 3}},
    "correct vocab_end_index": {"vocab_end_index": 99},
    "top_p": {"top_p": 0.5},
    "input_ids has the shape (2, 9)": {"target": torch.zeros(2, 9, dtype=torch.int64)},
    "input_ids is a torch.float32": {"target": torch.zeros(2, 8)},
    "input_ids is of type list": {"target": [1, 2]},
    "logits is a torch.float32 tensor of shape (12,)": {"vocab_parallel_logits": torch.zeros(12)},
}


def call_with_fault(_, message):
    _, cp, tp = grid(2)
    arguments = {"vocab_parallel_logits": torch.zeros(2, 4, 12), "target": make_batch()[1]}
    arguments |= {"vocab_start_index": 12 * tp.rank(), "vocab_end_index": 12 * tp.rank() + 12}
    arguments |= FAULTS[message] if dist.get_rank() % 4 == 3 else {}
    with pytest.raises(ValueError, match=re.escape(message)):
        nemo_rl.from_parallel_logits_to_logprobs(**arguments, tp_group=tp, cp_group=cp)


@pytest.mark.sizes(4)
@pytest.mark.parametrize("message", FAULTS)
def test_nemo_rl_bad_input_raises_on_every_rank(pool, size, message):
    pool.run(pool.size, call_with_fault, message)
