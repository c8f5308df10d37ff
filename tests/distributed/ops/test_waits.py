"""How often the fused head, and a call with penalties, would wait for a GPU."""

import math
from unittest import mock

import pytest
import torch
from counting import counting

from nemo_logprobs import KeptSets, Sampling, linear_divergence, linear_token_logprobs
from nemo_logprobs.ops.head import schedule
from nemo_logprobs.policy import SamplingLogprobsMixin

VOCAB, HIDDEN = 256, 8
TOP_P = Sampling(top_p=0.9)

# The sampling, the sizes that the rows' sets take in turn, and the waits: one to find the scored rows, one to
# trim any lists, and one in a dense backward to find the rows that have a gradient.
REGIMES = {
    "top-p": (TOP_P, None, 3),
    "top-k": (Sampling(top_k=5), None, 2),
    "no-filter": (Sampling(), None, 2),
    "replayed": (TOP_P, [5], 2),
    "replayed-large-sets": (TOP_P, [200], 2),
    "replayed-or-not": (TOP_P, [0, 5], 3),
}

pytestmark = [pytest.mark.executor, pytest.mark.sizes(1, 2)]


def inputs(group, rows):
    """The first rows are flat, so that top-p has both dense and sparse chunks."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (3 * torch.randn(size, HIDDEN, generator=generator) for size in (rows, VOCAB))
    hidden[:8] /= 100
    leaves = hidden, weight.chunk(group.size())[group.rank()]
    start = group.rank() * VOCAB // group.size()
    place = {"group": group, "vocab_start": start, "vocab_size": VOCAB, "check": False, "backend": "triton"}
    return [x.bfloat16().requires_grad_() for x in leaves], torch.arange(rows) % 7, place


def head_waits(group, regime, rows):
    (leaves, targets, place), (sampling, sizes, _) = inputs(group, rows), REGIMES[regime]
    kept = sizes and KeptSets.from_lists(range(sizes[row % len(sizes)]) for row in range(rows))
    options = {
        "kept": kept,
        "bias": leaves[1][:, 0] / 100,
        "max_scratch_bytes": 8 * 2 * len(leaves[1]),
        **place,
    }
    with counting() as counts:
        torch.autograd.grad(
            linear_token_logprobs(*leaves, targets, sampling, **options).logprobs.sum(), leaves
        )
    return counts.waits


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.sample(4)
def test_the_head_waits_a_few_times_for_any_number_of_chunks(pool, size, regime):
    for rows in (16, 48):
        for waits in pool.run(size, head_waits, regime, rows):
            assert len(waits) == REGIMES[regime][2], waits


def divergence_waits(group, regime, rows):
    (hidden, weight), _, place = inputs(group, rows)
    teacher, budget = (hidden.detach().flip(1), weight.detach()), 8 * 4 * len(weight)
    with counting() as counts:
        out = linear_divergence(
            hidden, weight, *teacher, REGIMES[regime][0], max_scratch_bytes=budget, **place
        )
        torch.autograd.grad(out.sum(), (hidden, weight))
    return len(counts.waits)


@pytest.mark.parametrize(("regime", "waits"), [("top-p", 4), ("top-k", 2), ("no-filter", 2)])
@pytest.mark.sample(1, 3)
def test_so_does_a_divergence(pool, size, regime, waits):
    """Under top-p a flat chunk overflows its list, and is scored again."""
    assert [pool.run(size, divergence_waits, regime, rows) for rows in (16, 48)] == [[waits] * size] * 2


def captured_waits(group, regime, below):
    (leaves, targets, place), sampling = inputs(group, 24), REGIMES[regime][0]
    leaves[0].data[3], targets[3] = math.nan, -100

    def run():
        torch.manual_seed(0)
        options = {"sample_grad_below": below, "max_scratch_bytes": 8 * 2 * len(leaves[1]), **place}
        out = linear_token_logprobs(*leaves, targets, sampling, **options).logprobs
        return out, *torch.autograd.grad(out.sum(), leaves)

    wanted = run()
    with mock.patch.object(schedule, "is_capturing", lambda _: True), counting() as counts:
        found = run()
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).abs().max() <= 2**-6 * theirs.abs().max()
    return counts.waits


@pytest.mark.parametrize(("regime", "below"), [("top-p", None), ("no-filter", None), ("no-filter", 2**-5)])
@pytest.mark.sample(2, 3)
def test_the_head_makes_no_wait_while_a_cuda_graph_is_captured(pool, size, regime, below):
    assert pool.run(size, captured_waits, regime, below) == [[]] * size


def penalty_waits(group, fused):
    (hidden, weight), ids, place = inputs(group, 40)
    policy, generation = (
        SamplingLogprobsMixin(),
        {"top_p": 0.9, "repetition_penalty": 1.2, "presence_penalty": 0.3},
    )
    policy.cfg, policy.sampling_overrides = {"generation": generation}, {"engine_kind": "v0"}
    given = hidden if fused else hidden @ weight.T
    place |= {"weight": weight, "max_scratch_bytes": 64 * len(weight)} if fused else {}
    with counting() as counts:
        out = policy.compute_logprobs(given[None], ids[None], token_mask=ids[None] >= 0, **place)
        torch.autograd.grad(out.logprobs.sum(), given)
    return counts.waits


@pytest.mark.parametrize("fused", [False, True], ids=["logits", "head"])
@pytest.mark.sample(2)
def test_penalties_add_no_wait(pool, size, fused):
    for waits in pool.run(size, penalty_waits, fused):
        assert len(waits) == 2 * fused, waits
