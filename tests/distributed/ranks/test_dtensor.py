"""DTensor logits give what the whole tensor gives."""

import re

import pytest
import torch
from meshes import GRIDS, SAMPLING, make_case, make_mesh, of_rows, spread
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from nemo_logprobs import (
    Sampling,
    _compute_distributed_log_softmax_with_sampling,
    log_softmax,
    token_logprobs,
)
from nemo_logprobs.conformance import Case
from nemo_logprobs.conformance.compare import compare_log_softmax, compare_token_logprobs

FLOATS = ("logprobs", "entropy", "unfiltered_logprobs", "unfiltered_entropy")

# Logits are [3, 2, vocabulary], so that two ranks split the batch unevenly.


def gather(x):
    """Over CPU tensors, since gloo cannot gather on a GPU."""
    index = spread(torch.arange(x.numel()).view(x.shape), x.device_mesh, x.placements).to_local()
    mine = index.cpu(), x.to_local().detach().cpu()
    parts = [mine]
    for group in x.device_mesh.get_all_groups():
        everyone = [None] * group.size()
        torch.distributed.all_gather_object(everyone, parts, group)
        parts = [part for rank in everyone for part in rank]
    whole = torch.zeros(x.numel(), dtype=x.dtype)
    for places, values in [*parts, mine]:  # Of replicas, each rank checks its own.
        whole[places] = values
    return whole.view(x.shape)


def check_token_logprobs(group, engine, placements, vocab_size, plain, options):
    mesh, (case, generator) = make_mesh(group, engine["device"], len(placements)), make_case(vocab_size)
    upstream = {name: torch.randn(3, 2, generator=generator) for name in FLOATS}
    sampling = Sampling(temperature=torch.rand(3, 2, generator=generator) + 0.5, top_k=4, top_p=0.9)

    def rows(whole):
        x = spread(whole, mesh, of_rows(placements))
        return x.to_local() if plain else x

    logits = spread(case.logits, mesh, placements).requires_grad_()
    mine = Sampling(temperature=rows(sampling.temperature), top_k=4, top_p=0.9)
    options = {"entropy": True, "unfiltered": True, "backend": engine["backend"], **options}
    out = token_logprobs(logits, rows(case.targets), mine, **options)
    floats = [getattr(out, name) for name in FLOATS]
    (gradient,) = torch.autograd.grad(floats, logits, [rows(x) for x in upstream.values()])

    outputs = {}
    for name in (*FLOATS, "in_support", "num_kept"):
        x = getattr(out, name)
        assert isinstance(x, DTensor) != plain, name
        if plain:
            x = DTensor.from_local(x.detach(), mesh, of_rows(placements), shape=(3, 2), stride=(2, 1))
        assert (x.shape, x.placements) == ((3, 2), of_rows(placements)), name
        outputs[name] = gather(x)
    assert gradient.placements == logits.placements
    compare_token_logprobs(Case("", case.logits, case.targets, sampling), outputs, gather(gradient), upstream)


def check_log_softmax(group, engine, placements, vocab_size):
    mesh, (case, generator) = make_mesh(group, engine["device"], len(placements)), make_case(vocab_size)
    upstream = torch.randn(case.logits.shape, generator=generator)
    logits = spread(case.logits, mesh, placements).requires_grad_()
    targets = spread(case.targets, mesh, of_rows(placements))
    out = log_softmax(logits, SAMPLING, targets=targets, backend=engine["backend"])
    (gradient,) = torch.autograd.grad(out, logits, spread(upstream, mesh, placements))
    assert out.placements == gradient.placements == logits.placements
    compare_log_softmax(case, gather(out), gather(gradient), upstream)


@pytest.mark.parametrize("plain", [True, False], ids=["plain-targets", "dtensor-targets"])
@pytest.mark.parametrize("vocab_size", [5, 131])  # Four ranks hold 2, 2, 1 and 0 of five columns.
@pytest.mark.sample(1)
def test_vocabulary_on_a_line(pool, size, engine, vocab_size, plain):
    pool.run(size, check_token_logprobs, engine, (Shard(2),), vocab_size, plain, {})


@pytest.mark.sizes(2, 4)  # Four ranks leave one with no rows.
@pytest.mark.parametrize("placement", [Shard(-1), Shard(0), Replicate()], ids=str)
@pytest.mark.sample(1)
def test_other_placements_on_a_line(pool, size, engine, placement):
    pool.run(size, check_token_logprobs, engine, (placement,), 131, False, {})


@pytest.mark.sizes(3)
@pytest.mark.parametrize(
    "option", [{"check": False}, {"inplace_backward": True}], ids=lambda o: next(iter(o))
)
@pytest.mark.sample(1)
def test_options_that_change_no_result(pool, size, engine, option):
    pool.run(size, check_token_logprobs, engine, (Shard(2),), 131, False, option)


@pytest.mark.parametrize("plain", [True, False], ids=["plain-targets", "dtensor-targets"])
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.sample(1)
def test_grid(pool, engine, grid, plain):
    pool.run(pool.size, check_token_logprobs, engine, GRIDS[grid], 131, plain, {})


@pytest.mark.sample(1)
def test_log_softmax_on_a_line(pool, size, engine):
    pool.run(size, check_log_softmax, engine, (Shard(2),), 5)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.sample(1)
def test_log_softmax_on_a_grid(pool, engine, grid):
    pool.run(pool.size, check_log_softmax, engine, GRIDS[grid], 131)


def check_nemo_rl_operation(group):
    mesh, (case, generator) = make_mesh(group, "cpu", 1), make_case(131)
    upstream = torch.randn(case.logits.shape, generator=generator)
    logits = spread(case.logits, mesh, [Shard(2)]).requires_grad_()
    out = _compute_distributed_log_softmax_with_sampling(logits, group, top_k=9, top_p=0.8)
    (gradient,) = torch.autograd.grad(out, logits, spread(upstream, mesh, [Shard(2)]))
    case = Case("", case.logits, case.targets, Sampling(top_k=9, top_p=0.8))
    compare_log_softmax(case, gather(out), gather(gradient), upstream, with_targets=False)


def test_nemo_rl_operation(pool, size):
    pool.run(size, check_nemo_rl_operation)


def refuse_then_recover(group, fault):
    mesh, (case, _) = make_mesh(group, "cpu", 2), make_case(24)
    logits = spread(case.logits, mesh, (Replicate(), Shard(2)))
    good = {"logits": logits, "targets": case.targets, "backend": "torch"}
    start = logits.to_local().shape[-1] * mesh.get_local_rank(1)
    changes = {
        "Partial": {"logits": DTensor.from_local(case.logits, mesh, (Replicate(), Partial()))},
        "mesh dimension": {"logits": spread(case.logits, mesh, (Shard(2), Shard(2)))},
        "group": {"group": mesh.get_group(0)},
        "vocab_start": {"vocab_start": start + mesh.get_local_rank(1)},  # Right only on the first rank.
    }
    message = "nothing was raised"
    try:
        token_logprobs(**good | changes[fault])
    except ValueError as error:
        message = str(error)
    afterwards = token_logprobs(**good, group=mesh.get_group(1), vocab_start=start).logprobs
    whole = token_logprobs(case.logits, case.targets, backend="torch").logprobs
    return message, torch.equal(afterwards, whole), mesh.get_local_rank(0)


@pytest.mark.parametrize("fault", ["Partial", "mesh dimension", "group", "vocab_start"])
def test_what_a_dtensor_cannot_be(pool, fault):
    first = {}
    for message, recovered, replica in pool.run(pool.size, refuse_then_recover, fault):
        assert re.search(fault, message), message
        assert message == first.setdefault(replica, message)
        assert recovered
