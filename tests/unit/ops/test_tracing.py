"""With check=False nothing is read on the host, and the whole call can be traced."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

from nemo_logprobs import KeptSets, Sampling, gather_logprobs, kernels, log_softmax, token_logprobs
from nemo_logprobs.distributed.shard import Shard
from nemo_logprobs.kernels.state import Plan, Query, Settings, Upstream
from nemo_logprobs.ops import compiled
from nemo_logprobs.search import by_gathering, by_rounds, search

FILTERS = Sampling(temperature=0.8, top_k=20, top_p=0.9, min_p=0.01, min_p_last=True)
EVERYTHING = Plan(*[True] * len(Plan._fields))


def inputs(device, rows=(2, 3), width=200):
    generator = torch.Generator().manual_seed(math.prod(rows))
    logits = (3 * torch.randn(*rows, width, generator=generator)).to(device).requires_grad_()
    return logits, logits.detach().topk(2).indices[..., 1]


def loss(logits, targets, sampling, **options):
    out = token_logprobs(logits[:, :-1], targets[:, :-1], sampling, entropy=True, **options)
    return out.logprobs.sum() + 0.1 * out.entropy.sum(), out.num_kept


@pytest.fixture
def launches(monkeypatch):
    """Triton's kernels are listed instead of run, since tensors without data have no address."""
    backend, names = kernels.load("triton"), []
    from nemo_logprobs.kernels.triton.launch import Kernel

    monkeypatch.setattr(Kernel, "__call__", lambda self, *_: names.append(self.jitted.__name__))
    monkeypatch.setattr(backend, "require_device", lambda device_type: None)
    yield names
    kernels.choose.cache_clear()


PATHS = {
    "whole": search,
    "rounds": lambda bound, query: by_rounds(bound, query, bound.row_stats(query)),
    "gathered": lambda bound, query: by_gathering(bound, query, bound.candidates(query)),
}


@pytest.mark.parametrize(("backend", "path"), [("torch", "rounds"), *(("triton", path) for path in PATHS)])
def test_the_kernels_need_no_value_of_a_fake_tensor(backend, path, launches):
    with FakeTensorMode():
        logits = torch.empty(2, 3, 1001, dtype=torch.bfloat16, device="meta")
        bound = kernels.load(backend)(logits, Shard(0, 1000, None))
        query = Query(logits.new_empty(6, dtype=torch.int64), Settings(0.8, 20, 0.9, 0.01), EVERYTHING)
        results, state = PATHS[path](bound, query)
        bound.list_kept(state, query.targets, logits.new_empty(50, dtype=torch.int32))
        bound.gradient(state, Upstream.of(results), gradient := torch.empty_like(logits))
        with pytest.raises(RuntimeError, match="_local_scalar_dense"):
            gradient.sum().item()
    assert gradient.shape == logits.shape
    assert ("backward" in launches) == (backend == "triton")


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_an_unchecked_call_runs_on_tensors_without_data(backend, launches):
    logits = torch.empty(2, 4, 1000, device="meta", requires_grad=True)
    targets = torch.empty(2, 4, dtype=torch.int64, device="meta")
    sampling = Sampling(temperature=torch.empty(2, 1, device="meta"), top_k=20, top_p=0.9)
    loss(logits, targets, sampling, check=False, backend=backend)[0].backward()
    log_softmax(logits, sampling, targets=targets, check=False, backend=backend).sum().backward()
    assert logits.grad.shape == logits.shape
    assert ("backward" in launches) == (backend == "triton")
    with pytest.raises(NotImplementedError, match="meta tensor"):
        loss(logits, targets, sampling, backend="torch")


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_unchecked_replay_and_gather_need_no_value(backend, launches):
    logits = torch.empty(2, 1000, device="meta", requires_grad=True)
    ids = torch.empty(2, 3, dtype=torch.int64, device="meta")
    options, kept = {"check": False, "backend": backend}, KeptSets.from_lists([[1, 2], []])
    out = token_logprobs(logits, ids[:, 0], FILTERS, kept=kept, unfiltered=True, token_rank=True, **options)
    named = gather_logprobs(logits, ids, FILTERS, **options)
    (out.logprobs + out.unfiltered_logprobs + named.sum(1)).sum().backward()
    assert logits.grad.shape == logits.shape


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.sample(1)
def test_opcheck(engine, dense):
    logits, targets = inputs(engine["device"], (1, 2), 64)
    place = (dense, 0, 64, "", engine["backend"])
    arguments = (logits, targets.flatten(), None, [0.8, 20, 0.9, 0.01], list(EVERYTHING), *place)
    assert set(torch.library.opcheck(compiled.forward_op, arguments).values()) == {"SUCCESS"}

    results = [result.detach() for result in compiled.forward_op(*arguments)]
    grads = [torch.ones_like(result) for result in results[: 1 if dense else 4]]
    arguments = (logits.detach(), *results[-2:], grads, *place)
    assert set(torch.library.opcheck(compiled.backward_op, arguments).values()) == {"SUCCESS"}


def assert_compiles_to_the_same(function, compiled, logits, *arguments, **options):
    results = [call(logits, *arguments, **options) for call in (function, compiled)]
    gradients = [torch.autograd.grad(value, logits)[0] for value, _ in results]
    torch.testing.assert_close(results[1], results[0])
    torch.testing.assert_close(gradients[1], gradients[0], rtol=0, atol=0)
    assert gradients[0].any()


def test_one_graph_serves_any_rows_and_temperature(engine):
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for length, temperature in [(2, 0.8), (3, 0.7), (4, 0.6)]:
        sampling = Sampling(temperature=torch.tensor(temperature), top_k=20, top_p=0.9)
        with torch._dynamo.config.patch(error_on_recompile=length == 4):
            arguments = (*inputs(engine["device"], (1, length + 1)), sampling)
            assert_compiles_to_the_same(loss, compiled, *arguments, check=False, backend=engine["backend"])


def test_log_softmax_in_one_graph(engine):
    def distil(logits, weights):
        logprobs = log_softmax(logits, FILTERS, check=False, backend=engine["backend"])
        return (logprobs.exp() * weights).sum(), logprobs.detach()

    torch.compiler.reset()
    logits, _ = inputs(engine["device"], (2,))
    weights = torch.linspace(-1, 1, logits.shape[-1], device=logits.device)
    assert_compiles_to_the_same(
        distil, torch.compile(distil, fullgraph=True, backend="aot_eager"), logits, weights
    )


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.slow
def test_inductor(check):
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=not check)
    assert_compiles_to_the_same(loss, compiled, *inputs("cpu"), FILTERS, check=check)
