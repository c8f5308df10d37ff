"""The table of cases, and NeMo RL's operation, over process groups."""

import itertools

import pytest
import torch

from nemo_logprobs import Sampling, _compute_distributed_log_softmax_with_sampling
from nemo_logprobs.conformance import CASES, DTYPES, SHARDINGS, Case, check_case
from nemo_logprobs.conformance.compare import compare_log_softmax
from nemo_logprobs.conformance.shards import Shards

BY_NAME = {case.name: case for case in CASES}


def check(group, name, options):
    check_case(BY_NAME[name], group=group, **options)


@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.sample(4, total=74)
def test_case(pool, size, engine, name):
    """Across the four sizes, a case meets four dtypes and four shardings."""
    turn = list(BY_NAME).index(name) + size
    options = dict(engine, dtype=DTYPES[turn % len(DTYPES)], sharding=SHARDINGS[turn % len(SHARDINGS)])
    options |= {"inplace_backward": turn % 3 == 0, "check": turn % 7 > 0}
    pool.run(size, check, name, options)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("name", ["vocabulary-does-not-divide", "no-factor-of-ranks"])
def test_worked_example_of_two_ranks(pool, size, engine, name):
    pool.run(size, check, name, dict(engine, dtype=torch.float32, sharding="even"))


@pytest.mark.sizes(3)
@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("name", ["all-equal-top-k", "all-equal-top-p", "broken-filtered"])
@pytest.mark.sample(1)
def test_cut_ties_and_broken_rows_in_every_sharding(pool, size, engine, name, sharding):
    pool.run(size, check, name, dict(engine, dtype=torch.bfloat16, sharding=sharding))


@pytest.mark.sizes(3)
@pytest.mark.parametrize(
    "option", [{"check": False}, {"inplace_backward": True}], ids=lambda o: next(iter(o))
)
@pytest.mark.parametrize("name", ["per-row", "ties-k-cut-p-cut", "layout-shifted", "broken-filtered"])
@pytest.mark.sample(1)
def test_options_that_change_no_result(pool, size, engine, name, option):
    for dtype, sharding in (torch.float32, "empty"), (torch.bfloat16, "padded"):
        pool.run(size, check, name, dict(engine, dtype=dtype, sharding=sharding, **option))


def check_nemo_rl_operation(group, device, dtype, sharding, top_k, top_p):
    generator = torch.Generator().manual_seed(1)
    whole = (3 * torch.randn(2, 3, 301, generator=generator)).to(dtype)
    upstream = torch.randn(whole.shape, generator=generator)
    shards = Shards(301, group, sharding)

    logits = shards.take(whole).to(device).requires_grad_()
    out = _compute_distributed_log_softmax_with_sampling(logits, group, top_k=top_k, top_p=top_p)
    out.backward(shards.take(upstream).to(device))

    output, gradient = (shards.join(shards.exchange(x.detach().cpu())) for x in (out, logits.grad))
    case = Case("dense", whole, torch.empty(0), Sampling(top_k=top_k, top_p=top_p))
    compare_log_softmax(case, output, gradient, upstream, with_targets=False)


@pytest.mark.parametrize(("top_k", "top_p"), list(itertools.product([None, 25], [None, 0.9])))
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.sample(4)
def test_nemo_rl_operation_with_a_dense_upstream_gradient(pool, size, device, top_k, top_p):
    """The signature has no `backend`, so this is the device's default."""
    for dtype, sharding in (torch.float32, "even"), (torch.bfloat16, "uneven"):
        pool.run(size, check_nemo_rl_operation, device, dtype, sharding, top_k, top_p)
