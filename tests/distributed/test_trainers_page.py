"""The lines that the trainers' pages tell a user to write, given what each trainer has in scope there."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from snippets import run_snippets
from torch.nn.functional import pad
from toy_nemo_rl import toy_nemo_rl

from nemo_logprobs import Sampling, reference
from nemo_logprobs.policy import SamplingLogprobsMixin

PAGE = "docs/trainers.md"
LOGITS = torch.randn(2, 4, 30, generator=torch.Generator().manual_seed(0))
IDS = LOGITS.argmax(-1).roll(1, 1)
ROWS, TARGETS = LOGITS[:, :-1].flatten(0, 1), IDS[:, 1:].flatten()


def exact(temperature):
    return reference.token_logprobs(ROWS, TARGETS, Sampling(temperature=temperature, top_p=0.9)).logprobs


def expect(found, temperature):
    torch.testing.assert_close(found.flatten(), exact(temperature).float())


@pytest.fixture
def scope():
    """The first step of a run: the policy equals the reference, and the advantages are 0."""
    worker = SamplingLogprobsMixin()
    worker.cfg = {"generation": {"top_p": 0.9, "vllm_cfg": {"logprobs_mode": "processed_logprobs"}}}
    return {
        "logits": LOGITS.clone().requires_grad_(),
        "reference_logits": LOGITS,
        "targets": pad(IDS[:, 1:], (0, 1), value=-100),
        "old_logprobs": pad(exact(0.7).float().view(2, 3), (0, 1)),
        "advantages": 0.0,
        "beta": 1.0,
        "self": worker,
        "input_ids": IDS,
        "seq_index": None,
        "data": {"input_ids": IDS, "token_mask": torch.ones_like(IDS)},
    }


def test_at_the_first_step_the_ratio_is_1_and_the_kl_term_has_no_gradient(scope):
    names = run_snippets(PAGE, **scope)
    names["loss"].backward()
    torch.testing.assert_close(names["ratio"], torch.ones(2, 4))
    torch.testing.assert_close(names["kl"], torch.zeros(2, 4))
    torch.testing.assert_close(scope["logits"].grad, torch.zeros_like(LOGITS))


def test_the_kl_term_pulls_towards_another_reference(scope):
    run_snippets(PAGE, **scope | {"reference_logits": LOGITS / 2})["loss"].backward()
    assert (scope["logits"].grad[:, :-1].flatten(0, 1).gather(1, TARGETS[:, None]) > 0).all()


def test_nemo_rl(scope, tmp_path):
    with toy_nemo_rl(tmp_path):
        names = run_snippets("docs/nemo-rl.md", **scope)
        params = SimpleNamespace(top_k=None, top_p=0.9)
        expect(import_module("nemo_rl.algorithms.loss.utils").prepare(LOGITS, IDS, params), 1)
    expect(names["logprobs"][:, 1:], 1)
    expect(names["next_token_logprobs"], 1)
