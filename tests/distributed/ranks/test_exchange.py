"""What the one exchange of a checked call settles, and what it does with an error that isn't bad input."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from meshes import grid
from workers import FILTERS, V0Worker

from nemo_logprobs import Sampling, token_logprobs
from nemo_logprobs.compat import nemo_rl
from nemo_logprobs.conformance.shards import Shards
from nemo_logprobs.distributed import exchange
from nemo_logprobs.ops import operation
from nemo_logprobs.policy import mixin
from nemo_logprobs.prepare import selfcheck
from nemo_logprobs.rollouts.engines.collective import CollectiveEngine

IDS = torch.ones(2, 8, dtype=torch.int64)
STAGES = {
    "aligning": [(mixin, "align")],
    "checking": [(selfcheck, "failure")],
    "scoring": [(operation.TargetLogprobs, "forward")],
}


def no_memory(*_, **__):
    raise torch.OutOfMemoryError("Tried to allocate 2 GiB")


def one_rank_out_of_memory(_, cp_size, stage, compat):
    _, cp, tp = grid(cp_size)

    def call(logits):
        if compat:
            start = 6 * tp.rank()
            return nemo_rl.from_parallel_logits_to_logprobs(logits, IDS, start, start + 6, tp, cp_group=cp)
        return V0Worker(FILTERS).compute_logprobs(logits, IDS, group=tp, cp_group=cp)

    call(torch.zeros(2, 8 // cp_size, 6))  # A compiler leaves garbage that refers to its callers.
    logits, outcome = torch.zeros(2, 8 // cp_size, 6), None
    held = weakref.ref(logits)
    with contextlib.ExitStack() as stack:
        for module, name in STAGES[stage] if dist.get_rank() % 4 == 3 else ():
            stack.enter_context(mock.patch.object(module, name, no_memory))
        stack.callback(gc.enable)
        gc.disable()
        try:
            call(logits)
        except Exception as error:
            outcome = type(error), str(error)
        del logits
        freed = held() is None
    call(torch.zeros(2, 8 // cp_size, 6))  # The groups are still in step.
    assert freed  # A trainer that catches the error has its memory back at once.
    return outcome


@pytest.mark.sizes(4)
@pytest.mark.parametrize("compat", [False, True], ids=["mixin", "compat"])
@pytest.mark.parametrize(("cp_size", "stage"), [(4, "scoring"), (2, "aligning"), (2, "checking")])
def test_a_rank_that_runs_out_of_memory_keeps_its_error(pool, size, cp_size, stage, compat):
    *others, culprit = pool.run(pool.size, one_rank_out_of_memory, cp_size, stage, compat)[:4]
    assert culprit == (torch.OutOfMemoryError, "Tried to allocate 2 GiB")
    for kind, message in others:
        assert kind is ValueError and "OutOfMemoryError: Tried to allocate 2 GiB" in message


def engine_out_of_memory(group):
    with pytest.raises(RuntimeError, match="Tried to allocate") as caught:
        CollectiveEngine(no_memory, group=group).generate(["a"])
    return caught.type


@pytest.mark.sizes(2)
def test_so_does_the_rank_that_holds_an_engine(pool, size):
    assert pool.run(size, engine_out_of_memory) == [torch.OutOfMemoryError, RuntimeError]


def in_different_forms(group, engine):
    whole = torch.randn(3, 40, generator=torch.Generator().manual_seed(0)).to(
        engine["device"], torch.bfloat16
    )
    options = {"targets": whole.argmax(1), "backend": engine["backend"]}
    expected = token_logprobs(whole, sampling=Sampling(top_k=5), **options)
    sampling = Sampling(top_k=torch.tensor(5) if group.rank() else 5)
    out = token_logprobs(Shards(40, group).take(whole), sampling=sampling, group=group, **options)
    return torch.equal(out.logprobs, expected.logprobs)


@pytest.mark.sizes(2)
def test_one_rank_may_give_a_setting_as_a_tensor(pool, size, engine):
    """A number alone would choose the all-gather, and a tensor the rounds."""
    assert pool.run(size, in_different_forms, engine) == [True] * size


MASK = torch.tensor([[0, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
VALUES = {
    "values other than 0 and 1": {"token_mask": MASK / 2},
    "token_mask is on at [0, 3]": {"token_mask": MASK >= 0},
    "cu_seqlens is [0, 99, 8]": {"cu_seqlens": torch.tensor([0, 99, 8]), "token_mask": MASK * 0},
    "cu_seqlens is [0, 3, 9]": {"cu_seqlens": torch.tensor([0, 3, 9])},
    "seq_index is [0, 1, 2, 3, 4, 5, 6, 99]": {"seq_index": torch.tensor([0, 1, 2, 3, 4, 5, 6, 99])},
}


def with_values(group, message, culprits):
    good = {"logits": torch.zeros(1, 8, 6), "input_ids": IDS[:, :5], "group": group}
    good |= {"token_mask": MASK, "cu_seqlens": torch.tensor([0, 3, 8])}
    with pytest.raises(ValueError) as caught:
        V0Worker(FILTERS).compute_logprobs(**good | (VALUES[message] if group.rank() in culprits else {}))
    good["token_mask"] = MASK.to([torch.bool, torch.float32, torch.uint8][group.rank()])
    V0Worker(FILTERS).compute_logprobs(**good)  # The groups are still in step, and a mask's dtype is free.
    return str(caught.value)


@pytest.mark.sizes(3)
@pytest.mark.parametrize("culprits", [(0,), (2,), (1, 2), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("message", VALUES)
def test_a_bad_value_in_the_batch_raises_on_every_rank(pool, size, message, culprits):
    (error,) = set(pool.run(size, with_values, message, culprits))
    assert message in error


def test_a_digest_sees_each_value_and_the_order():
    values = torch.arange(exchange.PART + 5)
    changed = [values.index_fill(0, torch.tensor(at), 7) for at in (0, exchange.PART - 1, exchange.PART + 4)]
    digests = [int(exchange.digest([each])) for each in (values, values.flip(0), *changed)]
    assert len(set(digests)) == len(digests)
    assert exchange.digest([values.int()]) == digests[0]
