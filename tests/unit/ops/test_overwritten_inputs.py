"""An input that is overwritten before backward gives the right gradient, or autograd's version error."""

import pytest
import torch

from nemo_logprobs import KeptSets, Sampling, linear_token_logprobs, token_logprobs
from nemo_logprobs.policy import SamplingLogprobsMixin

VOCAB = 200
EDITS = {"repetition_penalty": 1.5, "frequency_penalty": 0.3, "bad_words": [[1, 9]], "min_tokens": 3}


def inputs(set_size):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(5, (2, 12), generator=generator)
    sets = torch.rand(24, VOCAB, generator=generator).argsort(1)[:, :set_size]
    return {
        "hidden": torch.randn(2, 12, 8, generator=generator),
        "weight": torch.randn(VOCAB, 8, generator=generator),
        "ids": ids,
        "mask": torch.arange(12).repeat(2, 1) > 3,
        "temperature": torch.linspace(0.5, 1.5, 24, dtype=torch.float64).view(2, 12),
        "kept": KeptSets.from_padded(sets) if set_size else None,
    }


def score(given, caller, fused):
    hidden, weight, ids, kept = (given[name] for name in ("hidden", "weight", "ids", "kept"))
    if caller == "function":
        sampling = Sampling(temperature=given["temperature"], top_p=0.9)
        if fused:
            return linear_token_logprobs(hidden, weight, ids, sampling, kept=kept)
        return token_logprobs(hidden @ weight.T, ids, sampling, kept=kept)
    policy, edits = SamplingLogprobsMixin(), EDITS | {"stop_token_ids": [7]} if caller == "edits" else {}
    policy.cfg, policy.sampling_overrides = {"generation": {"top_p": 0.9, **edits}}, {"engine_kind": "v0"}
    first = hidden if fused else hidden @ weight.T
    return policy.compute_logprobs(
        first, ids, token_mask=given["mask"], kept=kept, weight=weight if fused else None
    )


def overwrite(tensor):
    with torch.no_grad():
        tensor.copy_(tensor.flatten().roll(5).view_as(tensor))


@pytest.mark.parametrize("set_size", [0, 10, 150], ids=["recomputed", "small-sets", "large-sets"])
@pytest.mark.parametrize("fused", [False, True], ids=["logits", "head"])
@pytest.mark.parametrize("caller", ["function", "mixin", "edits"])
def test_the_gradient_is_right_or_refused(caller, fused, set_size):
    def gradients(name=None):
        given = inputs(set_size)
        leaves = given["hidden"].requires_grad_(), given["weight"].requires_grad_()
        loss = score(given, caller, fused).logprobs.sum()
        if name is not None:
            overwrite(given[name] if name in given else getattr(given["kept"], name.removeprefix("kept.")))
        return torch.autograd.grad(loss, leaves)

    expected = gradients()
    assert all(each.isfinite().all() and each.any() for each in expected)
    for name in ["hidden", "weight", "ids", "mask", "temperature", *["kept.ids", "kept.offsets"][:set_size]]:
        try:
            assert all(map(torch.equal, gradients(name), expected)), name
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error), name


def test_large_sets_from_inference_mode_train_the_head():
    given = inputs(150)
    weight = given["weight"].requires_grad_()
    (expected,) = torch.autograd.grad(score(given, "function", True).logprobs.sum(), weight)
    with torch.inference_mode():
        given["kept"] = inputs(150)["kept"]
    loss = score(given, "function", True).logprobs.sum()
    with torch.inference_mode():
        overwrite(given["kept"].ids)
    assert torch.equal(torch.autograd.grad(loss, weight)[0], expected)
