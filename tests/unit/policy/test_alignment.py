"""From tokens to rows and back, in each layout, with values that are only checked later."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from workers import EDITS, FILTERS, VOCAB, v0

from nemo_logprobs import Sampling, token_logprobs

LENGTHS = (4, 0, 1, 6, 0)
BOUNDS = torch.tensor([0, *LENGTHS]).cumsum(0).int()
INSIDE = torch.arange(6) < torch.tensor(LENGTHS)[:, None]
EDITED = pytest.mark.parametrize("edits", ["none", "all"])


def batch():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(*INSIDE.shape, VOCAB, generator=generator).requires_grad_()
    ids = torch.tensor([0, 4, 7, 11])[torch.randint(4, INSIDE.shape, generator=generator)]
    return logits, ids, INSIDE & (torch.arange(6) != 2)


def packed(values):
    return values[INSIDE][None]


@EDITED
@pytest.mark.parametrize(
    ("check", "weight"), [(True, None), (False, torch.eye(VOCAB))], ids=["logits", "head"]
)
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("layout", [packed, torch.clone], ids=["packed", "right-padded"])
def test_packing_changes_nothing_and_unscored_tokens_have_no_gradient(layout, shuffled, check, weight, edits):
    (logits, ids, mask), worker = batch(), v0(**FILTERS, **EDITS[edits])
    options = {"entropy": True, "token_rank": True, "check": check, "weight": weight}
    expected = worker.compute_logprobs(logits, ids, token_mask=mask, **options)
    order = torch.randperm(sum(LENGTHS), generator=torch.Generator().manual_seed(0))
    rows, options["seq_index"] = (packed(logits)[:, order], order) if shuffled else (packed(logits), None)
    out = worker.compute_logprobs(rows, layout(ids), token_mask=layout(mask), cu_seqlens=BOUNDS, **options)
    for name, value in vars(expected).items():
        if value is not None:
            assert torch.equal(getattr(out, name), layout(value)) and getattr(out, name)._base is None

    scored = mask & (torch.arange(6) > 0)
    (ours,) = torch.autograd.grad(out.logprobs, logits, layout(torch.where(scored, 1, math.nan)))
    (theirs,) = torch.autograd.grad(expected.logprobs, logits, scored.float())
    assert theirs.any() and torch.equal(ours, theirs)


@EDITED
@pytest.mark.parametrize("layout", [packed, torch.clone], ids=["packed", "right-padded"])
@pytest.mark.parametrize("wild", [-(2**63), -1, 12, 2**40, 2**63 - 1])
def test_no_value_takes_an_index_out_of_range(layout, wild, edits):
    """The CPU raises for such an index. A GPU would lose its context, before the check could say why."""
    (logits, ids, mask), worker = batch(), v0(**EDITS[edits])
    good = {"cu_seqlens": BOUNDS.long(), "seq_index": torch.arange(sum(LENGTHS))}
    for name, values in good.items():
        for at in (0, 3, len(values) - 1):
            options = good | {name: values.index_fill(0, torch.tensor(at), wild), "token_mask": layout(mask)}
            with pytest.raises(ValueError, match=f"^{name} is"):
                worker.compute_logprobs(packed(logits), layout(ids), **options)


@EDITED
@pytest.mark.parametrize("shape", [(2, 3), (2, 0), (1, 0)], ids=str)
def test_packed_sequences_with_no_rows(shape, edits):
    logits, ids = torch.ones(1, 0, VOCAB, requires_grad=True), torch.zeros(shape, dtype=torch.int64)
    worker, bounds = v0(**FILTERS, **EDITS[edits]), torch.zeros(3, dtype=torch.int64)
    out = worker.compute_logprobs(logits, ids, token_mask=ids, cu_seqlens=bounds)
    assert out.logprobs.shape == shape and not out.logprobs.any() and out.in_support.all()
    out.logprobs.sum().backward()


def test_shifting_the_targets_costs_one_gradient_where_slicing_the_logits_costs_two():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 16, 32_000, generator=generator).requires_grad_()
    ids, sampling = torch.randint(32_000, (2, 16), generator=generator), Sampling(top_k=20, top_p=0.95)

    def peak(rows, targets):
        with profile(profile_memory=True) as run:
            torch.autograd.grad(
                token_logprobs(rows, targets, sampling, backend="numba").logprobs.sum(), logits
            )
        events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        sizes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
        return sizes.cumsum(0).max().item() / logits.nbytes

    assert peak(logits[:, :-1], ids[:, 1:]) > 1.9
    assert 1 <= peak(logits, F.pad(ids[:, 1:], (0, 1), value=-100)) <= 1.02
