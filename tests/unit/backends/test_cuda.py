"""What only a GPU can show: graph capture, synchronisation, the choice of device, and memory."""

import functools
import warnings

import pytest
import torch

from nemo_logprobs import Sampling, linear_token_logprobs, token_logprobs
from nemo_logprobs.bench import shard_of
from nemo_logprobs.conformance import CASES, check_case
from nemo_logprobs.policy import SamplingLogprobsMixin

pytestmark = pytest.mark.filterwarnings("error:nemo_logprobs")  # No falling back.

WIDTH, RANKS = 5004, 4


def batch(seed, rows=16, width=WIDTH, device="cuda"):
    """[1, rows, width] logits, and each row's runner-up."""
    generator = torch.Generator(device).manual_seed(seed)
    logits = 3 * torch.randn(1, rows, width, generator=generator, device=device, dtype=torch.bfloat16)
    return logits, logits.topk(2).indices[..., 1].contiguous()


def plain(logits, targets, settings, **options):
    return token_logprobs(logits, targets, Sampling(**settings), **options)


def mixin(logits, targets, settings, **options):
    worker, ids = SamplingLogprobsMixin(), targets.roll(1, 1)
    worker.cfg = {"generation": {**settings, "vllm_cfg": {"logprobs_mode": "processed_logprobs"}}}
    mask = torch.arange(ids.shape[1], device=ids.device)[None] >= 3
    return worker.compute_logprobs(logits, ids, token_mask=mask, **options)


def packed(logits, targets, settings, **options):
    bounds = torch.arange(0, targets.shape[1] + 1, 8, device=targets.device)
    return mixin(logits, targets, settings, cu_seqlens=bounds, **options)


def head(logits, targets, settings, **options):
    """The identity as a head."""
    weight = torch.eye(logits.shape[-1], dtype=logits.dtype, device=logits.device, requires_grad=True)
    return linear_token_logprobs(logits, weight, targets, Sampling(**settings), **options)


TOP_P, PENALTIES = {"top_p": 0.95}, {"repetition_penalty": 1.1, "frequency_penalty": 0.2}
CAPTURABLE = {
    "top-p": (plain, TOP_P),
    "top-k": (plain, {"top_k": 50}),
    "both": (plain, {"temperature": 0.6, "top_k": 20, "top_p": 0.95}),
    "no-filter": (plain, {}),
    "mixin": (mixin, TOP_P),
    "packed": (packed, TOP_P),
}
PATHS = CAPTURABLE | {
    "penalties": (mixin, TOP_P | PENALTIES),
    "sparse-head": (head, {"top_k": 20}),
    "dense-head": (head, {}),
}
SHARDABLE = [*CAPTURABLE, "penalties"]


def step(path, logits, targets, **options):
    """Forward and backward. No tensor comes from the host."""
    (call, settings), logits = PATHS[path], logits.detach().requires_grad_()
    logprobs = call(logits, targets, settings, backend="triton", **options).logprobs
    return logprobs.detach(), torch.autograd.grad(logprobs.sum(), logits)[0]


def prepared(path, logits, targets, ranks, **options):
    """A step that has run once. Under TP it is rank 0's, with the group's collectives recorded."""
    shards = [shard.contiguous() for shard in logits.chunk(ranks, -1)]

    def on_rank(group):
        group.position, rank = 0, group.rank()
        place = {"group": group, "vocab_start": rank * WIDTH // ranks, "vocab_size": WIDTH}
        return step(path, shards[rank], targets, **place, **options)

    if ranks > 1:
        return functools.partial(on_rank, shard_of.record(on_rank, ranks))
    step(path, logits, targets, **options)
    return functools.partial(step, path, logits, targets, **options)


@pytest.mark.executor
@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
def test_the_steps_of_this_file_on_a_cpu(path):
    """So that no time on a GPU goes on a fault in the tests."""
    logits, targets = batch(0, device="cpu")
    logprobs, gradient = step(path, logits, targets)
    assert logprobs.isfinite().all() and logprobs.any() and gradient.any()
    for check in (False, True) if path in SHARDABLE else ():
        found = prepared(path, logits, targets, RANKS, check=check)()
        torch.testing.assert_close(found, (logprobs, gradient[..., : WIDTH // RANKS]), rtol=0, atol=0)


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


@pytest.mark.gpu
@pytest.mark.parametrize("path", CAPTURABLE)
def test_an_unchecked_step_replays_from_a_cuda_graph(path):
    logits, targets = batch(0)
    graph, results = captured(prepared(path, logits, targets, 1, check=False))
    for seed in (1, 2):
        for static, fresh in zip((logits, targets), batch(seed), strict=True):
            static.copy_(fresh)
        graph.replay()
        torch.testing.assert_close(results, step(path, logits, targets), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["sparse-head", "dense-head"])
def test_so_does_the_fused_head(path):
    """In a graph its backward is always dense, so the gradient may round otherwise."""
    logits, targets = batch(0)
    graph, results = captured(prepared(path, logits, targets, 1, check=False))
    for static, fresh in zip((logits, targets), batch(1), strict=True):
        static.copy_(fresh)
    graph.replay()
    torch.testing.assert_close(results, step(path, logits, targets))


@pytest.mark.gpu
@pytest.mark.parametrize("path", CAPTURABLE)
def test_so_does_one_rank_of_a_group(path):
    logits, targets = batch(0)
    function = prepared(path, logits, targets, RANKS, check=False)  # It holds the graph's inputs.
    graph, results = captured(function)
    logprobs, gradient = step(path, logits, targets)
    for _ in range(2):
        for result in results:
            result.fill_(torch.nan)
        graph.replay()
        torch.testing.assert_close(results, (logprobs, gradient[..., : WIDTH // RANKS]), rtol=0, atol=0)


def count_waits(function):
    """Reads of a tensor, blocking copies, and waits for a stream or the device, but not for an event."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, RANKS])
@pytest.mark.parametrize(("check", "allowed"), [(False, 0), (True, 1)])
@pytest.mark.parametrize("path", CAPTURABLE)
def test_a_step_waits_for_the_device_only_to_check(path, check, allowed, ranks):
    logits, targets = batch(0)
    assert count_waits(targets[0, 0].item) == 1
    assert count_waits(prepared(path, logits, targets, ranks, check=check)) <= allowed


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 4096])
@pytest.mark.parametrize(
    ("path", "ranks", "allowed"),
    [("penalties", 1, 2), ("penalties", RANKS, 2), ("sparse-head", 1, 4), ("dense-head", 1, 4)],
)
def test_waits_do_not_grow_with_the_rows(path, ranks, allowed, rows):
    assert count_waits(prepared(path, *batch(0, rows), ranks, check=False)) <= allowed


@pytest.mark.gpu
def test_the_last_device_while_the_first_is_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    case = next(case for case in CASES if case.name == "peaked-both")
    with torch.cuda.device(0):
        check_case(case, backend="triton", device=f"cuda:{torch.cuda.device_count() - 1}")
        assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("inplace_backward", "least", "most"), [(False, 1, 1.15), (True, 0, 0.15)])
def test_peak_extra_memory_in_shards(inplace_backward, least, most):
    logits, targets = batch(0, rows=512, width=2**16)
    step("both", logits, targets)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step("both", logits, targets, inplace_backward=inplace_backward)
    assert least <= (torch.cuda.max_memory_allocated() - before) / logits.nbytes <= most
