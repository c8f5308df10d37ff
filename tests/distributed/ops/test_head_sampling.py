"""`sample_grad_below` leaves the values as they are, and gives a gradient with no bias."""

import itertools
import math
import runpy

import pytest
import torch
from snippets import ROOT
from torch.utils.checkpoint import checkpoint

import nemo_logprobs as nl
from nemo_logprobs import Sampling, kernels
from nemo_logprobs.distributed.shard import Shard
from nemo_logprobs.policy import SamplingLogprobsMixin

ROWS, VOCAB, HIDDEN, BELOW = 4, 400, 8, 2**-4
TOKENS = ("logprobs", "entropy", "unfiltered_logprobs", "unfiltered_entropy", "logsumexp")
OUTPUTS = (*TOKENS, "gathered", "reverse_kl", "forward_kl", "jsd")


def make_head(group=None, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, bias = (
        torch.randn(shape, generator=generator).to(device)
        for shape in ((ROWS, HIDDEN), (VOCAB, HIDDEN), VOCAB)
    )
    if group is not None:
        weight, bias = (each.chunk(group.size())[group.rank()] for each in (weight, bias))
    return [each.requires_grad_() for each in (hidden / 2, weight, bias)]


def score(output, hidden, weight, bias, **options):
    """Top-p keeps too many tokens to list, so the filtered outputs' gradients are sampled too."""
    ids = torch.arange(ROWS, device=hidden.device).repeat(len(hidden) // ROWS) * 99
    options |= {"bias": bias, "softcap": 8.0, "sampling": Sampling(temperature=1.2, top_p=0.97)}
    if output in TOKENS:
        asked = {"entropy": "entropy" in output, "unfiltered": "unfiltered" in output}
        out = nl.linear_token_logprobs(
            hidden, weight, ids, logsumexp=output == "logsumexp", **asked, **options
        )
        return getattr(out, output)
    if output == "gathered":
        options["sampling"] = Sampling(temperature=1.2)
        return nl.linear_gather_logprobs(hidden, weight, torch.stack([ids, ids + 1], 1), **options).sum(1)
    return nl.linear_divergence(
        hidden, weight, hidden.detach().flip(1), weight.detach(), kind=output, **options
    )


def error_of_the_mean(output, head, draws, **options):
    """Each copy of a row is a draw of its own. The error is relative, and covers all three gradients."""
    upstream = torch.tensor([1.0, -2, 0.5, 3], device=head[0].device)
    exact = score(output, *head, **options)
    sampled = score(output, head[0].repeat(draws, 1), *head[1:], sample_grad_below=BELOW, **options)
    torch.testing.assert_close(sampled, exact.repeat(draws), rtol=0, atol=2e-6)
    wanted = torch.autograd.grad(exact, head, upstream)
    found = torch.autograd.grad(sampled, head, upstream.repeat(draws) / draws)
    return math.hypot(*((a - b).norm() / b.norm() for a, b in zip(found, wanted, strict=True)))


def converges(group, output):
    torch.manual_seed(0)
    head = make_head(group)
    few, many = (
        math.hypot(*(error_of_the_mean(output, head, draws, group=group) for _ in range(4)))
        for draws in (4, 400)
    )
    assert 5 < few / many < 20  # 1 / sqrt(n) gives 10, and a bias would give less


@pytest.mark.sizes(1, 2)
@pytest.mark.parametrize("output", OUTPUTS)
def test_the_mean_of_n_draws_converges_as_one_over_the_root_of_n(pool, size, output):
    pool.run(size, converges, output)


@pytest.mark.parametrize("output", ["entropy", "gathered", "jsd"])
def test_values_are_exact_and_a_seed_repeats_the_gradient_under_checkpointing_too(output):
    head = make_head()

    def run(seed, wrapper=lambda function: function()):
        torch.manual_seed(seed)
        out = wrapper(lambda: score(output, *head, sample_grad_below=BELOW))
        assert torch.equal(out, score(output, *head))
        torch.rand(3)
        return torch.autograd.grad(out.sum(), head)

    first = run(0)
    assert all(map(torch.equal, first, run(0)))
    assert all(map(torch.equal, first, run(0, lambda function: checkpoint(function, use_reentrant=False))))
    assert not any(map(torch.equal, first, run(1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_takes_each_token_as_often_as_it_should(engine, dtype):
    """The noise is a grid, so the mean over the rows is within one step of the dense row.

    The rows are unaligned, but all alike, so that their tokens are taken in one order.
    """
    rows, width, device = 16, 2300, engine["device"]
    row = (torch.randn(width, generator=torch.Generator().manual_seed(0)) ** 5 / 1000).to(dtype)
    grad, exact = (
        torch.empty(rows + 1, 2304, dtype=dtype, device=device)[:, 3:-1].copy_(row),
        torch.full((rows + 1,), 77, device=device),
    )
    grad[rows, 5] = math.nan
    columns = grad.new_full((rows + 1, 66), -1, dtype=torch.int32)
    values, noise = grad.new_zeros(columns.shape, dtype=torch.float32), torch.arange(rows + 1, device=device)
    backend = kernels.for_logits(engine["backend"], grad)
    backend(grad, Shard(0, width, None)).sample(exact, (noise + 0.5) / rows % 1, 2**-6, 1.0, columns, values)

    assert (columns[rows] == -1).all()
    dense = torch.zeros(rows, width + 1).scatter_(1, columns[:rows].long().cpu() + 1, values[:rows].cpu())[
        :, 1:
    ]
    step = row.float().abs().sum() / 64
    is_exact = (row.abs() > 1.01 * step) | (torch.arange(width) == 77)
    assert is_exact.sum() > 3 and (dense[:, is_exact] == row[is_exact]).all()
    assert (dense.mean(0) - row).abs().max() <= step / rows * 1.01


def test_sparse_products(engine):
    generator, device = torch.Generator().manual_seed(0), engine["device"]
    left, right = (torch.randn(n, 150, generator=generator).bfloat16().to(device) for n in (5, 40))
    backend, count = kernels.for_logits(engine["backend"], left), 700
    row, column = (torch.randint(n, (count,), generator=generator).int().to(device) for n in (5, 40))
    products = left.double() @ right.double().T
    torch.testing.assert_close(backend.gather_dot(left, right, row, column), products[row, column].float())

    weights = torch.randn(count, generator=generator).bfloat16().to(device)
    edges = [0, 0, 3, 4, 650, 650, 690]  # empty segments, a long one, and entries that are in none
    sums = backend.segment_sums(right, column, weights.float(), row.new_tensor(edges))
    terms = weights.double()[:, None] * right[column]
    wanted = torch.stack([terms[a:b].sum(0) for a, b in itertools.pairwise(edges)])
    torch.testing.assert_close(sums, wanted.bfloat16())


def test_the_mixin_samples_the_gradient_through_logits_processors():
    worker, (hidden, weight, _) = SamplingLogprobsMixin(), make_head()
    worker.cfg = {"generation": {"repetition_penalty": 1.5, "frequency_penalty": 0.5}}
    worker.sampling_overrides = {"engine_kind": "v0"}
    ids = torch.tensor([[7, 7, 300, 9]])

    def gradient(draws, **options):
        batch = hidden.expand(draws, -1, -1), ids.expand(draws, -1)
        out = worker.compute_logprobs(
            *batch, token_mask=batch[1] >= 0, weight=weight, unfiltered=True, **options
        )
        return torch.autograd.grad((out.logprobs + out.unfiltered_logprobs / 2).sum() / draws, weight)[0]

    torch.manual_seed(0)
    exact = gradient(1)
    few, many = ((gradient(draws, sample_grad_below=BELOW) - exact).norm() for draws in (4, 400))
    assert 5 < few / many < 20
    with pytest.raises(ValueError, match="sample_grad_below and the like describe the LM head"):
        worker.compute_logprobs(hidden[None] @ weight.T, ids, sample_grad_below=BELOW)


@pytest.mark.slow
def test_on_a_real_models_rows_the_logprobs_gradient_is_within_two_percent():
    script = runpy.run_path(str(ROOT / "scripts/sampled_error.py"))
    ((_, *errors),) = script["errors"](256, 2**-9, ["logprobs"])
    assert all(0 < error < 0.02 for error in errors)
