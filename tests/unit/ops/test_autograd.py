"""The operations among the rest of torch: grad modes, autocast, checkpointing, compilation."""

import contextlib
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from nemo_logprobs import Sampling, log_softmax, token_logprobs
from nemo_logprobs.conformance import CASES, Case, check_case
from nemo_logprobs.conformance.compare import compare_token_logprobs

SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.9)
TARGETS = torch.tensor([5, -100, 149])


def make_logits(engine, dtype=torch.float32):
    logits = 2 * torch.randn(3, 150, generator=torch.Generator().manual_seed(0))
    logits[0, 5] = 4
    return logits.to(engine["device"], dtype).requires_grad_()


def score(logits, engine, **options):
    return token_logprobs(logits, TARGETS.to(logits.device), SAMPLING, backend=engine["backend"], **options)


@pytest.fixture(params=["token_logprobs", "log_softmax"])
def operation(request, engine):
    """A function from logits to a finite tensor."""
    if request.param == "log_softmax":
        return lambda logits: log_softmax(logits, SAMPLING, backend=engine["backend"]).clamp(min=-50)
    return lambda logits: score(logits, engine).logprobs


def value_and_gradient(function, logits):
    out = function(logits)
    out.backward(torch.linspace(-1, 2, out.numel(), device=out.device).view(out.shape))
    assert logits.grad.count_nonzero() > 0
    return out.detach(), logits.grad


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("entropy", {"entropy": True}),
        ("unfiltered_logprobs", {"unfiltered": True}),
        ("unfiltered_entropy", {"entropy": True, "unfiltered": True}),
        ("logprobs", {"entropy": True, "unfiltered": True}),
    ],
)
def test_backward_through_one_output_alone(engine, name, options):
    logits, upstream = make_logits(engine), torch.tensor([0.5, 3.0, -2.0])
    out = score(logits, engine, **options)
    getattr(out, name).backward(upstream.to(logits.device))
    outputs = {name: x.detach().cpu() for name, x in vars(out).items() if x is not None}
    case = Case(name, logits.detach().cpu(), TARGETS, SAMPLING)
    compare_token_logprobs(case, outputs, logits.grad.cpu(), {name: upstream})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad(engine, operation, mode):
    logits = make_logits(engine)
    with mode():
        results = operation(logits), operation(logits.clone())
    assert not any(out.requires_grad for out in results)
    assert_same(results, [operation(logits).detach()] * 2)


def test_a_call_in_inference_mode_leaves_nothing_that_spoils_training(engine, operation):
    expected = value_and_gradient(operation, make_logits(engine))
    with torch.inference_mode():
        operation(make_logits(engine))
    assert_same(value_and_gradient(operation, make_logits(engine)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(engine, operation, dtype):
    with torch.autocast(engine["device"], torch.bfloat16):
        actual = value_and_gradient(operation, make_logits(engine, dtype))
    assert_same(actual, value_and_gradient(operation, make_logits(engine, dtype)))


def test_the_default_dtype_changes_nothing(engine, operation):
    first, second = make_logits(engine), make_logits(engine)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.bfloat16)
        out = operation(first)
        out.sum().backward()
    expected = operation(second)
    expected.sum().backward()
    assert_same((out, first.grad), (expected, second.grad))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(engine, operation, reentrant):
    actual = value_and_gradient(
        lambda x: checkpoint(operation, x, use_reentrant=reentrant), make_logits(engine)
    )
    assert_same(actual, value_and_gradient(operation, make_logits(engine)))


@pytest.mark.sample(1)
def test_inside_a_compiled_loss(engine, operation):
    def loss(logits):
        return operation(logits * 2) * 4

    torch.compiler.reset()
    actual = value_and_gradient(torch.compile(loss, backend="aot_eager"), make_logits(engine))
    assert_same(actual, value_and_gradient(loss, make_logits(engine)))


def test_retain_graph(engine, operation):
    logits = make_logits(engine)
    loss = operation(logits).square().sum()
    first = torch.autograd.grad(loss, logits, retain_graph=True)[0].clone()
    assert first.count_nonzero() > 0
    assert_same(torch.autograd.grad(loss, logits)[0], first)


@pytest.mark.parametrize("dense", [False, True], ids=["token_logprobs", "log_softmax"])
def test_upstream_gradients_with_any_strides(engine, dense):
    logits = make_logits(engine)
    out = (
        log_softmax(logits, SAMPLING, backend=engine["backend"]) if dense else score(logits, engine).logprobs
    )
    varied = torch.linspace(-1, 1, 2 * out.numel(), device=out.device).view(*out.shape, 2)
    for upstream in varied.new_tensor(0.5).expand(out.shape), varied[..., 1]:
        strided, packed = (
            torch.autograd.grad(out, logits, x, retain_graph=True)[0]
            for x in (upstream, upstream.contiguous())
        )
        assert packed.count_nonzero() > 0
        torch.testing.assert_close(strided, packed, rtol=1e-6, atol=1e-6)


def test_log_softmax_ignores_upstream_gradient_on_dropped_columns(engine):
    logits = make_logits(engine)
    out = log_softmax(logits, SAMPLING, backend=engine["backend"])
    clean, dirty = (
        torch.autograd.grad(out, logits, torch.where(out.isinf(), junk, 1.0), retain_graph=True)[0]
        for junk in (0.0, math.nan)
    )
    assert_same(dirty, clean)


def test_an_ignored_row_takes_no_gradient_even_from_a_nan(engine):
    logits = make_logits(engine)
    score(logits, engine).logprobs.backward(logits.new_tensor([1, math.nan, 1]))
    assert logits.grad[1].count_nonzero() == 0
    assert logits.grad.isfinite().all()


def test_outputs_can_be_edited_in_place(engine):
    def masked(logits):
        return score(logits, engine).logprobs.mul_(2)

    expected = value_and_gradient(lambda logits: score(logits, engine).logprobs * 2, make_logits(engine))
    assert_same(value_and_gradient(masked, make_logits(engine)), expected)


def test_autograd_notices_logits_edited_before_backward(engine):
    logits = make_logits(engine).clone()
    out = score(logits, engine)
    logits.div_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.logprobs.sum().backward()


def test_inputs_are_untouched_so_calls_commute(engine):
    logits, targets = make_logits(engine), TARGETS.to(engine["device"], copy=True)
    temperature = torch.tensor([0.5, 1.0, 0.0], dtype=torch.float64, device=logits.device)
    before = [x.detach().clone() for x in (logits, targets, temperature)]

    def call(sampling):
        out = token_logprobs(logits, targets, sampling, entropy=True, backend=engine["backend"])
        dense = log_softmax(logits, sampling, targets=targets, backend=engine["backend"])
        return out.logprobs, dense, torch.autograd.grad(out.logprobs.sum() + dense.exp().std(), logits)[0]

    samplings = Sampling(temperature=temperature, top_p=0.5), Sampling()
    assert_same([call(s) for s in samplings], [call(s) for s in samplings[::-1]][::-1])
    assert_same([logits.detach(), targets, temperature], before)


INPLACE_CASES = ("per-row", "outside-rows", "ties-", "broken-", "ignored-", "padding", "layout-", "no-rows")


@pytest.mark.parametrize("case", [c for c in CASES if c.name.startswith(INPLACE_CASES)], ids=lambda c: c.name)
def test_inplace_backward_matches_the_reference(engine, case):
    check_case(case, dtype=torch.bfloat16, inplace_backward=True, **engine)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_inplace_backward_leaves_the_same_gradient_in_the_logits(engine, dtype):
    leaf = make_logits(engine, dtype)
    (expected,) = torch.autograd.grad(score(leaf, engine).logprobs.sum(), leaf)
    logits = leaf.clone()
    out = score(logits, engine, inplace_backward=True)
    assert_same(logits, leaf)
    (gradient,) = torch.autograd.grad(out.logprobs.sum(), logits)
    assert gradient.data_ptr() == logits.data_ptr()
    assert_same(gradient, expected)


@pytest.mark.parametrize("need", ["a second backward", "another loss", "the operation that made them"])
def test_autograd_notices_when_overwritten_logits_are_needed(engine, need):
    leaf = make_logits(engine)
    logits = leaf.tanh() if need == "the operation that made them" else leaf.clone()
    other = logits.square().sum()
    loss = score(logits, engine, inplace_backward=True).logprobs.sum()
    if need != "the operation that made them":
        loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (other if need == "another loss" else loss).backward()


def test_inplace_backward_never_writes_rows_over_each_other(engine):
    """Expanded rows share their memory: either refusing them or a fresh gradient is right."""
    row = make_logits(engine)[0].detach().requires_grad_()
    (expected,) = torch.autograd.grad(score(row.expand(3, -1), engine).logprobs.sum(), row)
    try:
        out = score(row.clone().expand(3, -1), engine, inplace_backward=True)
    except ValueError as error:
        assert "inplace_backward" in str(error)
    else:
        assert_same(torch.autograd.grad(out.logprobs.sum(), row)[0], expected)
