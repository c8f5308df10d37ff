"""What each of the head's schedules costs, and that every one gives the dense head's gradient."""

from unittest import mock

import pytest
import torch
from counting import peak_allocated
from torch.nn.functional import linear
from torch.utils.flop_counter import FlopCounterMode

import nemo_logprobs as nl
from nemo_logprobs import Sampling
from nemo_logprobs.ops.head import projection, schedule
from nemo_logprobs.policy import SamplingLogprobsMixin

VOCAB, HIDDEN = 8192, 64
TOP_P = Sampling(top_p=0.8)


@pytest.fixture(autouse=True)
def small_chunks():
    """So that a chunk is to the hidden size as in a real model."""
    with mock.patch.object(schedule, "FEWEST_ROWS", HIDDEN // 4):
        yield


def make_head(rows, dtype=torch.bfloat16, frozen=False, device="cpu"):
    """Its rows are peaked. Every sum in the product is exact in float32, so no cutoff can move."""
    generator = torch.Generator().manual_seed(rows)
    hidden = torch.randint(-3, 4, (rows, HIDDEN), generator=generator).to(device, dtype)
    weight = (torch.randint(-64, 65, (VOCAB, HIDDEN), generator=generator) / 64).to(device, dtype)
    targets = linear(hidden.float(), weight.float()).topk(2).indices[:, 1].clone()
    return hidden.requires_grad_(), weight.requires_grad_(not frozen), targets


def loss_of(operation, hidden, weight, targets, fused=True, **options):
    """For each row."""
    head = (hidden, weight) if fused else (linear(hidden, weight),)
    if operation == "gather":
        ids = torch.stack([targets, targets.roll(1), targets], 1)
        return (nl.linear_gather_logprobs if fused else nl.gather_logprobs)(*head, ids, **options).sum(1)
    if operation == "divergence":
        teacher = hidden.detach().roll(1, 1) / 4, weight.detach()
        if fused:
            return nl.linear_divergence(*head, *teacher, kind="forward_kl", **options)
        return nl.divergence(*head, linear(*teacher), kind="forward_kl", **options)
    score = nl.linear_token_logprobs if fused else nl.token_logprobs
    if operation == "top-p and KL":
        out = score(*head, targets, TOP_P, unfiltered=True, **options)
        return out.logprobs + out.unfiltered_logprobs / 8
    return score(*head, targets, **options).logprobs


def count_products(operation, rows, advantages=None, frozen=False, **options):
    """It also compares the gradients with the dense head's, unless they are sampled."""
    head = make_head(rows, frozen=frozen)
    leaves = [each for each in head if each.requires_grad]
    advantages = torch.linspace(-1, 2, rows) if advantages is None else advantages
    with FlopCounterMode(display=False) as counter:
        found = torch.autograd.grad(loss_of(operation, *head, **options), leaves, advantages)
    if "sample_grad_below" not in options:
        wanted = torch.autograd.grad(loss_of(operation, *head, fused=False), leaves, advantages)
        for ours, theirs in zip(found, wanted, strict=True):
            assert (ours.float() - theirs).norm() < 2**-7 * theirs.float().norm()
    return counter.get_total_flops() / (2 * rows * HIDDEN * VOCAB)


@pytest.mark.parametrize("operation", ["logprobs", "top-p and KL", "gather", "divergence"])
def test_dense_products(operation):
    few, many, teacher = 2 * HIDDEN, 5 * HIDDEN, operation == "divergence"
    assert count_products(operation, few) == 3 + teacher
    assert count_products(operation, many) == 4 + 2 * teacher
    assert count_products(operation, many, frozen=True) == 2 + teacher
    assert count_products(operation, many, sample_grad_below=2**-9) == 1 + teacher
    half = (torch.arange(many) // 8 % 2).float()
    assert count_products(operation, many, half) == 2.5 + 1.5 * teacher
    assert count_products(operation, few, half[:few]) == 2 + teacher
    assert count_products(operation, many, half * 0, sample_grad_below=0.5) == 1 + teacher


@pytest.mark.parametrize(("rows", "most"), [(2 * HIDDEN, 3.5), (8 * HIDDEN, 2.25)])
def test_peak_memory_in_units_of_the_weight(rows, most):
    hidden, weight, targets = make_head(rows)
    # A CPU with no 16-bit products would copy pieces to float32, which are large beside so small a weight.
    with mock.patch.multiple(projection, CPU_PIECE=VOCAB, product_dtype=lambda dtype, _: dtype):
        peak = peak_allocated(lambda: loss_of("logprobs", hidden, weight, targets).sum().backward())
    assert weight.nbytes < peak < most * weight.nbytes


def test_a_second_backward_pass_recomputes_the_logits_that_the_first_overwrote():
    hidden, weight, targets = make_head(8, torch.float32)
    loss = loss_of("logprobs", hidden, weight, targets).sum()
    first, second = (torch.autograd.grad(loss, (hidden, weight), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)


def test_kept_sets_that_are_all_empty_leave_the_gradient_as_it_is():
    rows = 3 * HIDDEN
    hidden, weight, targets = make_head(rows, torch.float32)
    plain, replayed = (
        torch.autograd.grad(loss_of("logprobs", hidden, weight, targets, kept=kept).sum(), (hidden, weight))
        for kept in (None, nl.KeptSets.from_lists([[]] * rows))
    )
    torch.testing.assert_close(replayed, plain)


def test_a_penalty_on_16_bit_logits_with_no_filter():
    """The processed logits are float32, and the negative ones have a gradient too."""
    worker, (hidden, weight, targets) = SamplingLogprobsMixin(), make_head(6)
    worker.cfg = {
        "generation": {"repetition_penalty": 1.5, "vllm_cfg": {"logprobs_mode": "processed_logprobs"}}
    }
    hidden, ids, mask = hidden[None] / 16, targets[None], torch.arange(6)[None] > 1
    fused = worker.compute_logprobs(hidden, ids, token_mask=mask, weight=weight)
    dense = worker.compute_logprobs(linear(hidden, weight), ids, token_mask=mask)
    found, wanted = (torch.autograd.grad(out.logprobs.sum(), weight)[0].float() for out in (fused, dense))
    assert ((found - wanted).norm(dim=1) <= 2**-7 * wanted.norm(dim=1)).all()


@pytest.mark.parametrize("options", [{}, {"sample_grad_below": 2**-6}], ids=["multiplied", "sampled"])
@pytest.mark.parametrize("operation", ["logprobs", "divergence"])
def test_an_infinite_output_has_no_gradient_even_if_its_upstream_is_nan(operation, options):
    hidden, weight, targets = make_head(HIDDEN, torch.float32, frozen=True)
    masked = torch.zeros(VOCAB).index_fill(0, targets[:1], -torch.inf)
    if operation == "logprobs":
        out = nl.linear_token_logprobs(hidden, weight, targets, bias=masked, **options).logprobs
    else:
        out = nl.linear_divergence(hidden, weight, hidden, weight, teacher_bias=masked, **options)
    (grad,) = torch.autograd.grad(out, hidden, out * 0)
    assert out[0].isinf() and not grad.any()


def test_float32_logits_ignore_the_global_matmul_precision(engine):
    """Otherwise a replayed set, which takes a sparse product, would give other values than a search."""
    generator, device = torch.Generator().manual_seed(0), engine["device"]
    hidden, weight = (torch.randn(n, 256, generator=generator).to(device) for n in (32, 512))
    targets, before = linear(hidden, weight).argmax(1), torch.get_float32_matmul_precision()
    options = {"sampling": Sampling(temperature=16.0, top_k=4), "backend": engine["backend"]}
    wanted = nl.linear_token_logprobs(hidden, weight, targets, **options).logprobs
    seen, mm = [], torch.mm
    torch.set_float32_matmul_precision("medium")
    try:
        with mock.patch.object(
            torch, "mm", lambda *a, **k: seen.append(torch.backends.cuda.matmul.fp32_precision) or mm(*a, **k)
        ):
            found = nl.linear_token_logprobs(hidden, weight, targets, **options).logprobs
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision(before)
    assert set(seen) == {"ieee"}
    assert torch.equal(found, wanted)


def test_tf32_can_still_be_turned_off_globally_after_a_call():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "none"
    try:
        torch.backends.fp32_precision = "tf32"
        loss_of("logprobs", *make_head(2, torch.float32))
        torch.backends.fp32_precision = "ieee"
        assert matmul.fp32_precision == "ieee"
    finally:
        torch.backends.fp32_precision, matmul.fp32_precision = "none", before


COMPILED = {
    "kept logits": ("logprobs", 12, False, {}),
    "slabs": ("top-p and KL", 3 * HIDDEN, False, {}),
    "frozen": ("gather", 3 * HIDDEN, True, {}),
    "sampled": ("top-p and KL", 40, False, {"sample_grad_below": 2**-6}),
    "listed": ("divergence", 40, False, {"sampling": TOP_P}),
    "kept gradient": ("divergence", 8, False, {}),
}


@pytest.mark.parametrize("case", COMPILED)
def test_one_compiled_graph(case):
    operation, rows, frozen, options = COMPILED[case]
    hidden, weight, targets = make_head(rows, frozen=frozen)
    leaves, upstream = [hidden] if frozen else [hidden, weight], torch.linspace(-1, 2, rows)
    targets[1] = -100

    def run(function):
        torch.manual_seed(0)
        out = function(operation, hidden, weight, targets, check=False, **options)
        return out, *torch.autograd.grad(out, leaves, upstream)

    torch.compiler.reset()
    compiled = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, run(compiled), run(loss_of)))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_any_large_batch_with_a_padded_vocabulary():
    torch.compiler.reset()
    compiled = torch.compile(loss_of, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (545, 580):  # Their chunks differ in size.
        hidden, weight, targets = make_head(rows)
        found, wanted = (
            function("logprobs", hidden, weight, targets % 8000, vocab_size=8000, check=False)
            for function in (compiled, loss_of)
        )
        assert torch.equal(found, wanted)
        assert torch.equal(*(torch.autograd.grad(each.sum(), weight)[0] for each in (found, wanted)))
