"""One kernel, one all-gather and rounds of all-reduces give the same bits, each with its own collectives."""

import dataclasses
import itertools

import pytest
import torch
from counting import counting

from nemo_logprobs import Sampling, token_logprobs
from nemo_logprobs.conformance import CASES, SHARDINGS
from nemo_logprobs.conformance.shards import Shards
from nemo_logprobs.sampling import FLAGS, OFF

SCALAR = {c.name: c for c in CASES if not any(torch.is_tensor(getattr(c.sampling, name)) for name in OFF)}
OPTIONS = [{}, {"entropy": True}, {"entropy": True, "unfiltered": True, "token_rank": True}]


def bits(whole, targets, sampling, engine, group=None, sharding="even", **options):
    """Every result, and the gradient, with NaN made comparable."""
    shards = Shards(whole.shape[-1], group, sharding)
    logits = shards.take(whole).to(engine["device"]).requires_grad_()
    options |= {"backend": engine["backend"], **shards.keywords(False)}
    out = token_logprobs(logits, targets.to(logits.device), sampling, **options)
    results = {name: value for name, value in vars(out).items() if value is not None}
    floats = [value for value in results.values() if value.is_floating_point()]
    (gradient,) = torch.autograd.grad(floats, logits, [torch.ones_like(value) for value in floats])
    results["gradient"] = shards.join(shards.exchange(gradient.cpu()))[..., : whole.shape[-1]]
    return {name: value.detach().cpu().double().nan_to_num(0.123) for name, value in results.items()}


def assert_same_on_every_path(group, whole, targets, sampling, engine, sharding, options):
    per_row = torch.tensor(sampling.temperature, dtype=torch.float64, device=engine["device"])
    alone = bits(whole, targets, sampling, engine, **options)
    for given in (
        sampling,
        dataclasses.replace(sampling, temperature=per_row),
    ):  # A table rules out the gather.
        shared = bits(whole, targets, given, engine, group, sharding, **options)
        torch.testing.assert_close(shared, alone, rtol=0, atol=0)


@pytest.mark.sizes(2, 3)
@pytest.mark.parametrize("name", SCALAR)
@pytest.mark.sample(6, 30)
def test_the_table_of_cases(pool, size, engine, name):
    turn = list(SCALAR).index(name) + size
    case = SCALAR[name].to(torch.float32 if turn % 5 == 0 else torch.bfloat16)
    options = OPTIONS[turn % len(OPTIONS)] | {"outside": case.outside}
    arguments = case.logits, case.targets, case.sampling, engine, SHARDINGS[turn % len(SHARDINGS)], options
    pool.run(size, assert_same_on_every_path, *arguments)


@pytest.mark.sizes(3)
@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=len(FLAGS))), ids=str)
@pytest.mark.parametrize("k", [1, 7, 128])
@pytest.mark.sample(2, 12)
def test_more_ties_than_a_rank_sends(pool, size, engine, flags, k):
    generator = torch.Generator().manual_seed(k)
    whole = (
        (torch.randn(6, 3000, generator=generator) * torch.logspace(-1, 0.5, 6)[:, None]).round().bfloat16()
    )
    whole[1, :1500] = -torch.inf
    sampling = Sampling(top_k=k, top_p=0.8, min_p=0.2, **dict(zip(FLAGS, flags, strict=True)))
    targets = whole.topk(k + 1).indices[:, -1]
    pool.run(size, assert_same_on_every_path, whole, targets, sampling, engine, "uneven", OPTIONS[1])


@pytest.mark.sizes(2)
@pytest.mark.parametrize(
    "others", [{}, {"min_p": 1e-3, "min_p_last": True}, {"top_k": 50, "top_p_first": True}], ids=str
)
def test_a_share_that_ends_at_the_very_edge_of_a_token(pool, size, engine, others):
    """A whole row starts from an estimate of its mass, which can't tell on which side these fall."""
    row = (3 * torch.randn(5000, generator=torch.Generator().manual_seed(0))).bfloat16()
    edges = row.double().softmax(0).sort(descending=True).values.cumsum(0)[[0, 3, 40]]
    nudges = torch.tensor([-1e-4, -1e-6, -1e-7, -1e-8, 0, 1e-8, 1e-7, 1e-6, 1e-4], dtype=torch.float64)
    top_p = (edges[:, None] * (1 + nudges)).flatten()
    whole, targets = row.expand(len(top_p), -1).clone(), row.argmax().expand(len(top_p))
    sampling = Sampling(top_p=top_p.to(engine["device"]), **others)
    assert len(set(bits(whole, targets, sampling, engine)["num_kept"].tolist())) == 6
    pool.run(size, assert_same_on_every_path, whole, targets, sampling, engine, "even", {})


@pytest.mark.sizes(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_cutoffs_among_the_keys_near_zero(pool, size, engine, dtype):
    """Top-p's first bins are widest there, and the rounds of a group must still close on one key."""
    generator, finfo = torch.Generator().manual_seed(0), torch.finfo(dtype)
    exponents = torch.rand(12, 700, generator=generator, dtype=torch.float64)
    whole = (finfo.tiny**exponents * torch.randn(12, 700, generator=generator).sign()).to(dtype)
    top_p = torch.linspace(0.1, 0.9, 12, dtype=torch.float64, device=engine["device"])
    whole[:, 0] = 2
    pool.run(
        size, assert_same_on_every_path, whole, whole.argmax(1), Sampling(top_p=top_p), engine, "even", {}
    )


def collectives(group, engine, sampling, options):
    whole = (3 * torch.randn(4, 2000, generator=torch.Generator().manual_seed(0))).bfloat16()
    shards = Shards(2000, group)
    logits, targets = (
        shards.take(whole).to(engine["device"]).requires_grad_(),
        whole.argmax(1).to(engine["device"]),
    )
    options = options | {"backend": engine["backend"], **shards.keywords(False)}
    with counting() as counts:
        token_logprobs(logits, targets, sampling, **options).logprobs.sum().backward()
    return len(counts.collectives)


@pytest.mark.sizes(2)
@pytest.mark.parametrize(
    ("sampling", "options", "most"),
    [
        (Sampling(), {"token_rank": True}, 2),
        (Sampling(top_p=0.95), {}, 5),
        (Sampling(top_k=50), {}, 1),
        (Sampling(temperature=0.6, top_k=128, top_p=0.95, min_p=0.01), {"entropy": True}, 1),
        (Sampling(top_k=20, top_p=0.95), {"unfiltered": True, "token_rank": True}, 2),
        (Sampling(top_k=129, top_p=0.95), {}, 8),
        (Sampling(top_k=20, top_p=0.95, top_p_first=True), {}, 2),
        (Sampling(top_k=129, top_p=0.95, top_p_first=True), {}, 8),
    ],
    ids=[
        "none",
        "top-p",
        "top-k",
        "every filter",
        "unfiltered too",
        "large k",
        "top-p first",
        "first, large k",
    ],
)
@pytest.mark.sample(8)
def test_collectives(pool, size, engine, sampling, options, most):
    if engine["backend"] == "torch":  # It has only the rounds.
        most = 2 + 3 * (sampling.top_k is not None) + 3 * (sampling.top_p is not None)
    assert all(0 < count <= most for count in pool.run(size, collectives, engine, sampling, options))
