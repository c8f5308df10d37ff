"""What a call costs a GPU's host, forward and backward: launches, waits and compilations."""

import contextlib
from unittest import mock

import pytest
import torch
from counting import counting
from pool import Pool
from workers import V0Worker

from nemo_logprobs import Sampling, kernels, token_logprobs
from nemo_logprobs.api import tokens
from nemo_logprobs.compat import nemo_rl
from nemo_logprobs.distributed import exchange
from nemo_logprobs.ops import processors
from nemo_logprobs.prepare import agreement

pytestmark = pytest.mark.executor

WIDTH = 200
SETTINGS = {
    "none": {},
    "top-p": {"top_p": 0.95},
    "top-k": {"top_k": 50},
    "both": {"top_k": 50, "top_p": 0.95},
}


def shard(group, *rows):
    generator = torch.Generator().manual_seed(group.rank())
    return (3 * torch.randn(*rows, WIDTH, generator=generator)).bfloat16().requires_grad_()


def counted(call, logits):
    upstream = torch.ones_like(call().logprobs)  # and the self-check has run
    with counting() as counts:
        torch.autograd.grad(call().logprobs, logits, upstream)
    return counts


def count_call(group, settings, check, few_ids=agreement.FEW_IDS):
    logits, targets = shard(group, 2, 2), torch.tensor([[0, 1], [2, -100]])
    options = {"group": group, "vocab_start": WIDTH * group.rank(), "check": check, "backend": "triton"}
    with mock.patch.object(agreement, "FEW_IDS", few_ids):
        return counted(lambda: token_logprobs(logits, targets, Sampling(**settings), **options), logits)


@pytest.mark.sizes(1, 2)
@pytest.mark.parametrize("name", SETTINGS)
def test_launches_and_waits(pool, size, name):
    unchecked, checked = (pool.run(size, count_call, SETTINGS[name], check, 0) for check in (False, True))
    for plain, counts in zip(unchecked, checked, strict=True):
        assert 2 <= len(plain.launches) <= (4 if size == 1 else 10) and not plain.waits, plain
        assert counts.kernels == plain.kernels  # so the pass that was launched early was used
        assert len(counts.launches) - len(plain.launches) <= (4 if size == 1 else 7), counts
        assert (len(counts.waits), len(counts.collectives) - len(plain.collectives)) == (1, size > 1), counts


@pytest.mark.sizes(1)
def test_a_few_ids_are_checked_with_no_launch(pool, size):
    (plain,), (checked,) = (pool.run(size, count_call, {}, check) for check in (False, True))
    assert (len(checked.launches), len(checked.waits)) == (len(plain.launches), 1), checked


def count_mixin(group, packed_ids, dtype, check):
    logits, bounds = shard(group, 1, 7), torch.tensor([0, 3, 7], dtype=torch.int32)
    mask = torch.tensor([[0, 1, 1, 0, 0, 1, 1]] if packed_ids else [[0, 1, 1, 0], [0, 0, 1, 1]], dtype=dtype)
    ids, worker = torch.ones_like(mask, dtype=torch.int64), V0Worker({"top_p": 0.95})
    options = {"token_mask": mask, "cu_seqlens": bounds, "group": group, "check": check, "backend": "triton"}
    options["vocab_start"] = None if check else WIDTH * group.rank()
    with mock.patch.object(agreement, "FEW_IDS", 0):
        return counted(lambda: worker.compute_logprobs(logits, ids, **options), logits)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("packed_ids", [True, False], ids=["packed", "right-padded"])
def test_the_mixin_waits_once(pool, size, packed_ids, dtype):
    unchecked, checked = (pool.run(size, count_mixin, packed_ids, dtype, check) for check in (False, True))
    for plain, counts in zip(unchecked, checked, strict=True):
        assert not plain.waits, plain
        assert (len(counts.waits), len(counts.collectives) - len(plain.collectives)) == (1, 1), counts
        assert len(counts.launches) + 1 <= 30, counts  # A GPU adds the copy that the host waits for.


def count_penalties(group, small_bytes):
    """Uneven shards, which must still agree on the chunks."""
    logits = shard(group, 1, 8)[..., : WIDTH - 150 * group.rank()].detach().requires_grad_()
    ids, worker = torch.arange(8)[None] % 3 * 110, V0Worker({"top_p": 0.95, "repetition_penalty": 1.5})

    def call():
        return worker.compute_logprobs(logits, ids, token_mask=ids >= 0, group=group, backend="triton")

    with mock.patch.object(processors, "SMALL_BYTES", small_bytes):
        logprobs = call().logprobs
        (gradient,) = torch.autograd.grad(logprobs.sum(), logits)
        return len(counted(call, logits).collectives), logprobs.tolist(), gradient.tolist()


@pytest.mark.sizes(2)
def test_penalties_on_small_logits_take_one_search(pool, size):
    search, copy_bytes = 8, 8 * 125 * 4  # float32 keys take six rounds
    whole, chunked = (pool.run(size, count_penalties, limit) for limit in (copy_bytes, copy_bytes - 1))
    for (few, *ours), (many, *theirs) in zip(whole, chunked, strict=True):
        assert (few, many) == (1 + search, 1 + 4 * search)
        assert ours == theirs


def count_nemo_rl(group):
    logits, ids, start = shard(group, 1, 7), torch.ones(1, 7, dtype=torch.int64), WIDTH * group.rank()
    arguments = logits, ids, torch.tensor([0, 3, 6]), 4, start, start + WIDTH, group
    with mock.patch.object(kernels, "choose", lambda *_: "triton"):  # as on a GPU: it takes no `backend`
        nemo_rl.from_parallel_logits_to_logprobs_packed_sequences(*arguments)
        with counting() as counts:
            nemo_rl.from_parallel_logits_to_logprobs_packed_sequences(*arguments)
    with pytest.raises(ValueError, match=r"cu_seqlens is \[0, 3, 9, 7\]. It must rise from 0 to 7"):
        nemo_rl.from_parallel_logits_to_logprobs_packed_sequences(
            logits, ids, torch.tensor([0, 3, 9]), *arguments[3:]
        )
    return counts


@pytest.mark.sizes(2)
def test_nemo_rls_packed_call_waits_once(pool, size):
    for counts in pool.run(size, count_nemo_rl):
        assert len(counts.waits) == 1, counts


def kernels_before_the_wait(group):
    logits, targets, seen = shard(group, 2), torch.tensor([0, 1]), []

    def call():
        return token_logprobs(logits, targets, Sampling(top_p=0.95), group=group, backend="triton")

    def unpack(numbers, unpack=exchange.unpack):
        seen.extend(counts.kernels)
        return unpack(numbers)

    def begin(call, begin=tokens.launch_early):
        assert not counts.waits
        return begin(call)

    call()
    with (
        counting() as counts,
        mock.patch.object(exchange, "unpack", unpack),
        mock.patch.object(tokens, "launch_early", begin),
    ):
        call()
    return seen, counts.kernels


@pytest.mark.sizes(2)
def test_the_first_pass_is_launched_before_the_wait(pool, size):
    for before, every in pool.run(size, kernels_before_the_wait):
        assert before == every[:1] and every.count(every[0]) == 1


def compiled_by_first_call(group, settings):
    import triton

    compiled, logits = [], shard(group, 2)
    triton.knobs.compilation.listener = lambda src, **_: compiled.append(src.name)  # told of cache hits too
    out = token_logprobs(logits, torch.tensor([0, 1]), Sampling(**settings), group=group, backend="triton")
    out.logprobs.sum().backward()
    return compiled


@pytest.mark.own_processes
@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["top-p", "both"])
def test_kernels_compiled_by_the_first_checked_call(ranks, name):
    with contextlib.closing(Pool(ranks)) as fresh:
        for compiled in fresh.run(ranks, compiled_by_first_call, SETTINGS[name]):
            assert 2 <= len(compiled) <= 8, compiled
