"""`compat.trl.RLOOTrainer` inside the real TRL."""

import pytest
import torch
import trl
from tiny_models import dense_logprobs
from trl_runs import FILTERS, assert_same_training, build, dumped, logged, perturb, train, use_mock_vllm

from nemo_logprobs import Sampling
from nemo_logprobs.compat.trl import RLOOTrainer


def test_with_no_filter_it_trains_as_stock_does(model, tmp_path):
    settings = {"temperature": 0.7, "num_iterations": 2, "learning_rate": 1e-3}  # or all is clipped
    assert_same_training(*(train(cls, model, tmp_path, **settings) for cls in (RLOOTrainer, trl.RLOOTrainer)))


@pytest.mark.oldest
def test_the_reward_is_stocks_and_the_gradient_is_the_samplers(model, tmp_path):
    def first_batch(cls):
        trainer = build(cls, model, tmp_path, beta=1.0, **FILTERS)
        perturb(trainer.model)
        torch.manual_seed(0)
        return trainer, trainer._generate_and_score_completions([{"prompt": "w1 w2"}] * 4)

    (ours, batch), (_, stock_batch) = first_batch(RLOOTrainer), first_batch(trl.RLOOTrainer)
    torch.testing.assert_close(batch["advantages"], stock_batch["advantages"], atol=1e-4, rtol=0)

    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
    logprobs = dense_logprobs(ours.model, ids, Sampling(**FILTERS))[:, 2:]
    sums = logprobs.where(batch["completion_mask"].bool(), 0).sum(1)
    torch.testing.assert_close(batch["old_logps"], sums.detach(), atol=1e-4, rtol=0)
    assert (stock_batch["old_logps"] - sums).abs().max() > 0.05

    weight = ours.model.lm_head.weight
    wanted = torch.autograd.grad(-(batch["advantages"] * sums).mean(), weight)
    got = torch.autograd.grad(ours.compute_loss(ours.model, batch), weight)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings", [{}, {"use_vllm": True, "vllm_mode": "server"}], ids=["generate", "vllm"]
)
def test_a_dumped_batch_has_both_sides_logprobs(model, tmp_path, monkeypatch, settings):
    use_mock_vllm(monkeypatch)
    ours = build(RLOOTrainer, model, tmp_path, max_steps=2, **settings, **FILTERS)
    rollouts, error = dumped(ours, tmp_path / "batch.jsonl")
    assert len(rollouts) == 4 and error < 1e-4
    assert logged(ours, "kl")[0] == 0 and all(0.9 <= mass < 1 for mass in logged(ours, "mismatch/kept_mass"))


def test_a_subclass_that_goes_round_the_adapter_is_refused(model, tmp_path):
    stock = {"_generate_and_score_completions": trl.RLOOTrainer._generate_and_score_completions}
    with pytest.raises(ValueError, match="Yours replaces _generate_and_score_completions"):
        train(type("Yours", (RLOOTrainer,), stock), model, tmp_path, **FILTERS)
