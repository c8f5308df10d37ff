"""The mixin's `sampling=` replaces the config's temperature and filters, for each sequence or token."""

import pytest
import torch
from workers import FILTERS, VOCAB, Worker, v0

from nemo_logprobs import Sampling
from nemo_logprobs.policy import SamplingLogprobsMixin

LENGTHS = (3, 6, 4)
EACH = {"temperature": [0.5, 0.0, 1.5], "top_k": [3, 2, 0], "top_p": [1.0, 0.5, 0.75]}


def batch():
    torch.manual_seed(0)
    mask = torch.arange(6) < torch.tensor(LENGTHS)[:, None]
    return torch.randn(3, 6, VOCAB), torch.randint(VOCAB, (3, 6)), mask & (torch.arange(6) > 0), mask


@pytest.mark.parametrize("layout", ["padded", "column", "tokens", "packed logits", "packed"])
@pytest.mark.parametrize("reference", [False, True])
def test_each_sequence_is_scored_as_under_a_config_of_its_own(layout, reference):
    logits, ids, mask, real = batch()
    expected = []
    for i in range(3):
        worker = v0(**{name: values[i] for name, values in EACH.items()}, repetition_penalty=1.5)
        out = worker.compute_logprobs(logits, ids, token_mask=mask, reference=reference)
        expected.append(out.logprobs[i])
    expected, options = torch.stack(expected), {"reference": reference}

    values = {name: torch.tensor(each) for name, each in EACH.items()}
    if layout in ("column", "tokens"):
        values = {
            name: each[:, None].expand(3, 1 if layout == "column" else 6) for name, each in values.items()
        }
    if layout.startswith("packed"):
        logits, options["cu_seqlens"] = logits[real][None], torch.tensor([0, 3, 9, 13])
    if layout == "packed":
        ids, mask, expected = (each[real][None] for each in (ids, mask, expected))
    worker = v0(**FILTERS, repetition_penalty=1.5)
    out = worker.compute_logprobs(logits, ids, token_mask=mask, sampling=Sampling(**values), **options)
    torch.testing.assert_close(out.logprobs, expected)


@pytest.mark.filterwarnings("error")
def test_it_needs_no_config_and_applies_even_if_the_engines_logprobs_are_raw():
    logits, ids, _, _ = batch()
    expected = v0(top_k=2).compute_logprobs(logits, ids).logprobs
    for worker in (SamplingLogprobsMixin(), Worker(FILTERS, engine_kind="v1")):
        assert torch.equal(
            worker.compute_logprobs(logits, ids, sampling=Sampling(top_k=2)).logprobs, expected
        )


def test_a_float32_head_on_16_bit_hidden_states():
    logits, ids, _, _ = batch()
    hidden, weight, worker = logits.bfloat16(), torch.randn(VOCAB, VOCAB), v0(repetition_penalty=1.5)
    options = {"token_mask": torch.ones_like(ids)}
    out = worker.compute_logprobs(hidden, ids, weight=weight, logits_dtype=torch.float32, **options)
    expected = worker.compute_logprobs(hidden.float() @ weight.T, ids, **options)
    torch.testing.assert_close(out.logprobs, expected.logprobs)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("Pass a Sampling", {"sampling": {"top_p": 0.9}}),
        ("top_p is 2", {"sampling": Sampling(top_p=2)}),
        ("top_p is 2", {"sampling": Sampling(top_p=torch.tensor([0.5, 2, 0.5]))}),
        ("top_k is a torch.float32 tensor", {"sampling": Sampling(top_k=torch.ones(3))}),
        ("each of this rank's 3 sequences", {"sampling": Sampling(temperature=torch.ones(6))}),
        ("which sampling replaces", {"sampling": Sampling(), "tempered": True}),
        ("need its weight", {"logit_scale": 0.5}),
        ("need its weight", {"logits_dtype": torch.float32}),
    ],
)
def test_bad_input(message, options):
    with pytest.raises(ValueError, match=message):
        v0().compute_logprobs(*batch()[:2], **options)
