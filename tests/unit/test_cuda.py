"""What only a GPU can show: graph capture, synchronisation, the choice of device, and memory."""

import warnings

import pytest
import torch

from nemo_logprobs import Sampling, token_logprobs
from nemo_logprobs.conformance import CASES, check_case

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:nemo_logprobs")]  # No falling back.

SAMPLING = Sampling(temperature=0.6, top_k=20, top_p=0.95)


def batch(seed, rows=16, width=5003):
    generator = torch.Generator("cuda").manual_seed(seed)
    logits = 3 * torch.randn(rows, width, generator=generator, device="cuda", dtype=torch.bfloat16)
    return logits, logits.topk(2).indices[:, 1].contiguous()


def step(logits, targets, **options):
    logits = logits.detach().requires_grad_()
    logprobs = token_logprobs(logits, targets, SAMPLING, backend="triton", **options).logprobs
    return logprobs.detach(), torch.autograd.grad(logprobs.sum(), logits)[0]


def test_an_unchecked_step_replays_from_a_cuda_graph():
    logits, targets = batch(0)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(logits, targets, check=False)  # Compiles the kernels.
    with torch.cuda.graph(graph, stream=stream):
        captured = step(logits, targets, check=False)
    for seed in (1, 2):
        for static, fresh in zip((logits, targets), batch(seed), strict=True):
            static.copy_(fresh)
        graph.replay()
        torch.testing.assert_close(captured, step(logits, targets), rtol=0, atol=0)


def count_synchronisations(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("check", "allowed"), [(False, 0), (True, 1)])
def test_a_step_waits_for_the_device_only_to_check(check, allowed):
    logits, targets = batch(0)
    step(logits, targets)  # The first call runs the self-check.
    assert count_synchronisations(targets[0].item) == 1
    assert count_synchronisations(lambda: step(logits, targets, check=check)) <= allowed


def test_the_last_device_while_the_first_is_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    case = next(case for case in CASES if case.name == "peaked-both")
    with torch.cuda.device(0):
        check_case(case, backend="triton", device=f"cuda:{torch.cuda.device_count() - 1}")
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(("inplace_backward", "least", "most"), [(False, 1, 1.15), (True, 0, 0.15)])
def test_peak_extra_memory_in_shards(inplace_backward, least, most):
    logits, targets = batch(0, rows=512, width=2**16)
    step(logits, targets)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(logits, targets, inplace_backward=inplace_backward)
    assert least <= (torch.cuda.max_memory_allocated() - before) / logits.nbytes <= most
