"""Inputs at the extremes of size and stride, and the ways to spell one thing."""

import math

import pytest
import torch
from torch.profiler import profile

from nemo_logprobs import KeptSets, Sampling, gather_logprobs, token_logprobs
from nemo_logprobs.conformance import Case, check_case
from nemo_logprobs.prepare import agreement

SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.9)


def peaked(*shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return x + x.square()


def run(logits, targets, engine, sampling=SAMPLING, **options):
    logits = logits.detach().to(engine["device"]).requires_grad_()
    out = token_logprobs(logits, targets.to(logits.device), sampling, backend=engine["backend"], **options)
    return out.logprobs.detach(), out.num_kept, torch.autograd.grad(out.logprobs.sum(), logits)[0]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "off",
    [
        {"top_k": 0},
        {"top_k": -1},
        {"top_k": 70},
        {"top_k": 2**40},
        {"top_p": 1},
        {"min_p": 0},
        {"temperature": 0},
    ],
    ids=str,
)
def test_every_spelling_of_off(engine, off):
    logits, targets = peaked(2, 70), torch.tensor([1, 69])
    expected = run(logits, targets, engine, Sampling())
    assert_same(run(logits, targets, engine, Sampling(**off)), expected)
    as_tensors = {name: torch.tensor(value, device=engine["device"]) for name, value in off.items()}
    assert_same(run(logits, targets, engine, Sampling(**as_tensors)), expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16], ids=str)
def test_targets_of_any_integer_type_and_stride(engine, dtype):
    logits, ids = peaked(2, 2, 70), torch.tensor([[0, 69, -100], [7, 3, 12]])
    assert_same(run(logits, ids.to(dtype)[:, 1:], engine), run(logits, ids[:, 1:].contiguous(), engine))


def test_rows_that_share_their_memory(engine):
    logits, targets = peaked(130).to(engine["device"]).expand(3, -1), torch.tensor([0, 64, 129])
    assert_same(run(logits, targets, engine), run(logits.contiguous(), targets, engine))


def test_four_leading_dimensions_in_any_order(engine):
    logits = peaked(2, 3, 1, 2, 70).to(engine["device"], torch.bfloat16).permute(3, 1, 2, 0, 4)[:, ::2]
    targets = torch.arange(8).view(2, 2, 1, 2)
    assert_same(run(logits, targets, engine), run(logits.contiguous(), targets, engine))


@pytest.mark.slow
def test_shifted_logits_are_not_copied(engine):
    """Few rows are scored, and the others are never written or read, so this is large only in name."""
    logits = torch.empty(2, 33, 2**19, device=engine["device"])[:, :-1]
    targets = torch.full((2, 32), -100, device=logits.device)
    logits[:, -1], targets[:, -1] = peaked(2, 2**19), 7
    logits.requires_grad_()

    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with hooks, profile(profile_memory=True) as profiler:
        token_logprobs(logits, targets, SAMPLING, backend=engine["backend"])
    sizes = [max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profiler.events()]
    assert 0 < max(sizes) < logits.nbytes / 4
    assert logits.data_ptr() in [x.data_ptr() for x in saved]


@pytest.mark.parametrize("inplace_backward", [False, True])
def test_a_row_past_element_2_to_the_31(engine, inplace_backward):
    """The stride fits in 32 bits and the last row's offset does not. Only the rows' pages are touched."""
    rows, targets, stride = peaked(3, 200).bfloat16(), torch.tensor([0, 100, 199]), 2**30 + 64
    storage = torch.empty(2 * stride + 200, dtype=torch.bfloat16, device=engine["device"])
    logits = storage.as_strided((3, 200), (stride, 1)).copy_(rows)
    assert_same(run(logits, targets, engine, inplace_backward=inplace_backward), run(rows, targets, engine))


@pytest.mark.gpu
def test_a_gradient_past_element_2_to_the_31():
    engine, row = {"backend": None, "device": "cuda"}, peaked(1, 2**17).bfloat16().cuda()
    targets = row.argmax(1)
    batch = run(row.repeat(2**14 + 1, 1), targets.repeat(2**14 + 1), engine)
    assert_same([x[-1:] for x in batch], run(row, targets, engine))


@pytest.mark.parametrize(
    ("scale", "sampling", "dtype"),
    [
        (0.2, Sampling(top_p=0.95), torch.float32),
        (1.0, Sampling(), torch.float64),
        (1.0, Sampling(temperature=0.6, top_k=20, top_p=0.95), torch.bfloat16),
    ],
    ids=["flat", "unfiltered", "peaked"],
)
@pytest.mark.sample(1)
def test_a_real_vocabulary(engine, scale, sampling, dtype):
    logits = scale * peaked(2, 151_936)
    case = Case("qwen", logits, torch.tensor([logits[0].argmax(), 151_935]), sampling)
    check_case(case, dtype=dtype, **engine)


@pytest.mark.slow
def test_the_largest_vocabulary_with_the_largest_mass(engine):
    """Every token has the greatest mass that one can have, so a sum that can overflow does so here."""
    logits, targets = torch.zeros(1, 2**22, device=engine["device"]), torch.tensor([2**22 - 1])
    options = {"entropy": True, "unfiltered": True, "backend": engine["backend"]}
    out = token_logprobs(logits, targets.to(logits.device), Sampling(top_p=0.75), **options)
    kept = out.num_kept.item()
    assert kept / 2**22 == pytest.approx(0.75, abs=1e-6 + 2**-19)
    actual = [-out.logprobs, out.entropy, -out.unfiltered_logprobs, out.unfiltered_entropy]
    assert torch.cat(actual).tolist() == pytest.approx([math.log(kept)] * 2 + [math.log(2**22)] * 2, abs=1e-5)


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.slow
def test_many_rows_have_the_same_bits_on_any_number_of_threads(backend):
    engine, logits = {"backend": backend, "device": "cpu"}, peaked(301, 8_001).bfloat16()
    targets = logits.argmax(1).where(torch.arange(301) % 7 > 0, -100)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3, 8):
            torch.set_num_threads(count)
            results.append(run(logits, targets, engine))
            assert torch.get_num_threads() == count
        check_case(Case("many-rows", logits[:, :2_000], targets % 2_000, SAMPLING), backend=backend)
    finally:
        torch.set_num_threads(threads)
    assert_same(results[1:], results[:1] * 2)
    assert_same([x[-2:] for x in results[0]], run(logits[-2:], targets[-2:], engine))


@pytest.mark.parametrize("count", [2, agreement.FEW_IDS, agreement.FEW_IDS + 1])
@pytest.mark.parametrize(
    ("name", "bad"), [("targets", 5), ("targets", -1), ("ids", 5), ("ids", -2), ("kept", 5)]
)
def test_a_bad_id_is_found_among_few_or_many(count, name, bad):
    logits, good = torch.zeros(count, 5), torch.full((count,), 4)
    calls = {
        "targets": lambda ids: token_logprobs(logits, ids),
        "ids": lambda ids: gather_logprobs(logits, ids[:, None]),
        "kept": lambda ids: token_logprobs(logits, good, kept=KeptSets.from_padded(ids[:, None])),
    }
    ids = good.clone()
    ids[0] = 0 if name == "kept" else -100  # A placeholder is no error, and hides none.
    calls[name](ids)
    ids[-1] = bad
    with pytest.raises(ValueError, match=f"{name} holds the id {bad}, but the vocabulary has the ids 0 to 4"):
        calls[name](ids)
