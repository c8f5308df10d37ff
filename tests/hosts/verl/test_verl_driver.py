"""Where verl's V1 trainer compares the old logprobs with the reference's or the rollout's."""

import pytest
import torch
from verl_runs import ADAPTER, FILTERS, KL_IN_REWARD, RAW, SGLANG, PPOTrainer, Run


def up_to_the_advantages(run, batch):
    run.config.algorithm.merge_with({"use_kl_in_reward": True, "adv_estimator": "grpo"})
    run.config.algorithm.rollout_correction.rollout_is = "token"
    return run.step(batch, last=PPOTrainer._compute_advantage)


@pytest.mark.oldest
@pytest.mark.parametrize(
    "settings", [KL_IN_REWARD | SGLANG, RAW | {"model.lora_rank": 2}], ids=["sglang", "raw, lora and kl loss"]
)
def test_the_reward_is_stocks_and_the_rollouts_logprobs_match(model, one_rank, settings):
    runs = [Run(model, FILTERS | settings | adapter) for adapter in (ADAPTER, {})]
    for run in runs:
        run.perturb()
    batch = runs[0].sample(0)
    ours, stock = (up_to_the_advantages(run, batch) for run in runs)
    assert ours.ratio_error < 1e-4 and (ours.old_log_probs - ours.rollout_log_probs).abs().max() > 0.05
    torch.testing.assert_close(ours.token_level_rewards, stock.token_level_rewards)
    assert stock.token_level_rewards.abs().max() > 1e-3
    torch.testing.assert_close(ours.rollout_is_weights, torch.ones_like(ours.old_log_probs))
    assert ours.metrics["training/rollout_probs_diff_max"] < 1e-5


@pytest.mark.parametrize("engine", [SGLANG, RAW], ids=["sglang", "raw"])
def test_on_policy_a_step_from_the_rollouts_logprobs_is_one_from_recomputed_ones(model, one_rank, engine):
    runs = [Run(model, FILTERS | ADAPTER | engine) for _ in range(2)]
    batch = runs[0].sample(0)
    bypassed, recomputed = runs[0].step(batch, bypass=True), runs[1].step(batch)
    assert recomputed.ratio_error < 1e-4 and abs(bypassed.metrics["actor/ppo_kl"]) < 1e-5
    torch.testing.assert_close(bypassed.gradient, recomputed.gradient, atol=1e-5, rtol=1e-4)
