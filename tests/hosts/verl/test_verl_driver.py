"""Where verl's drivers compare the old logprobs with the reference's or the rollout's."""

import importlib
import importlib.machinery
import sys
import types
from unittest import mock

import pytest
import torch
from verl.trainer.ppo import ray_trainer, rollout_corr_helper
from verl.trainer.ppo.core_algos import FixedKLController
from verl.utils import tensordict_utils
from verl.utils.debug import metrics as debug_metrics
from verl.workers.utils.padding import left_right_2_no_padding
from verl_runs import ADAPTER, FILTERS, PROMPT, Run

from nemo_logprobs.compat.seams import original

KL_IN_REWARD = {"actor.use_kl_loss": False}
SGLANG, RAW = {"rollout.name": "sglang"}, {"rollout.logprobs_mode": "raw_logprobs"}


def rewards(run, batch):
    scored = run.scored(batch)
    scored.batch["token_level_scores"] = torch.zeros_like(scored.batch["drawn"])
    old = scored.batch["old_log_probs"].clone()
    scored, _ = ray_trainer.apply_kl_penalty(scored, FixedKLController(1.0))
    assert scored.batch["old_log_probs"].equal(old)
    return scored.batch["token_level_rewards"]


@pytest.mark.parametrize(
    "settings", [KL_IN_REWARD, {"model.lora_rank": 2}], ids=["alone", "lora and kl loss"]
)
def test_a_kl_in_the_reward_is_stocks(model, one_rank, settings):
    ours, stock = (Run(model, FILTERS | settings | adapter) for adapter in (ADAPTER, {}))
    assert rewards(ours, ours.sample(0)).abs().max() < 1e-6
    for run in (ours, stock):
        run.perturb()
    batch = ours.sample(1)
    torch.testing.assert_close(rewards(ours, batch), expected := rewards(stock, batch))
    assert expected.abs().max() > 1e-3 and ours.step(batch).ratio_error < 1e-4


@pytest.mark.parametrize("engine", [SGLANG, RAW], ids=["sglang", "raw"])
def test_an_engine_whose_logprobs_have_no_filter(model, one_rank, engine):
    ours = Run(model, FILTERS | ADAPTER | engine)
    batch = ours.sample(0)
    scored, mask = ours.scored(batch), batch.batch["response_mask"].bool()
    assert (scored.batch["old_log_probs"] - scored.batch["rollout_log_probs"])[mask].abs().max() > 0.05
    assert debug_metrics.calculate_debug_metrics(scored)["training/rollout_probs_diff_max"] < 1e-5
    corrected, _ = rollout_corr_helper.compute_rollout_correction_and_add_to_batch(
        scored, {"rollout_is": "token"}
    )
    torch.testing.assert_close(corrected.batch["rollout_is_weights"], mask.float())

    # On policy, a step from the rollout's logprobs is one from the recomputed ones.
    bypassed, recomputed = Run(model, FILTERS | ADAPTER | engine).step(batch, bypass=True), ours.step(batch)
    assert recomputed.ratio_error < 1e-4 and abs(bypassed.metrics["actor/ppo_kl"]) < 1e-5
    torch.testing.assert_close(bypassed.gradient, recomputed.gradient, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("settings", [KL_IN_REWARD, SGLANG], ids=["kl", "sglang"])
def test_a_driver_that_has_not_imported_the_adapter_is_told(model, one_rank, monkeypatch, settings):
    ours = Run(model, FILTERS | ADAPTER | settings)
    stock = original("verl.trainer.ppo.ray_trainer:RayPPOTrainer._compute_old_log_prob")
    monkeypatch.setattr(Run, "_compute_old_log_prob", stock)
    with pytest.raises(ValueError, match="VERL_USE_EXTERNAL_MODULES"):
        ours.scored(ours.sample(0))


@pytest.fixture
def queue():
    """The V1 trainer's TransferQueue needs a Ray cluster. This has its calls, over one TensorDict."""
    module = mock.MagicMock(__name__="transfer_queue", KVBatchMeta=type("KVBatchMeta", (), {}))
    module.__spec__ = importlib.machinery.ModuleSpec("transfer_queue", None)

    def kv_batch_get(keys, partition_id, select_fields=None):
        return module.data.select(*select_fields, strict=False)

    def kv_batch_put(keys, partition_id, fields):
        module.data.update(fields)
        return module.meta

    module.kv_batch_get, module.kv_batch_put = kv_batch_get, kv_batch_put
    module.meta = mock.MagicMock(keys=[f"{row}_0_0" for row in range(4)], extra_info={})
    module.meta.__len__.return_value = 4
    sys.modules["transfer_queue"] = module
    importlib.import_module("nemo_logprobs.compat.verl.workers").install()
    yield module
    del sys.modules["transfer_queue"]


def v1_advantages(run, batch, queue):
    """The V1 trainer's own steps, from the old logprobs to the advantages."""
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer

    data = left_right_2_no_padding(batch.batch.clone())
    present = data["attention_mask"].bool()
    data["rm_scores"] = torch.zeros_like(data["drawn"])
    for name in ("prompts", "responses", "response_mask", "rollout_log_probs", "rm_scores"):
        mask = present[:, :PROMPT] if name == "prompts" else present[:, PROMPT:]
        rows = [row[on] for row, on in zip(data[name], mask, strict=True)]
        data[name] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    tensordict_utils.assign_non_tensor_stack(data, "uid", list("aabb"))
    queue.data = data

    def through_the_queue(method):
        def call(meta):
            given = data.copy()
            tensordict_utils.assign_non_tensor(given, **meta.extra_info)
            return queue.kv_batch_put(meta.keys, None, method(given).exclude("metrics"))

        return call

    trainer = mock.Mock(config=run.config, ref_in_actor=False, kl_ctrl_in_reward=FixedKLController(1.0))
    trainer.actor_rollout_wg.compute_log_prob = through_the_queue(run.actor_rollout_wg.compute_log_prob)
    trainer.ref_policy_wg.compute_ref_log_prob = through_the_queue(run.ref_policy_wg.compute_ref_log_prob)
    run.config.algorithm.merge_with({"use_kl_in_reward": True, "adv_estimator": "grpo"})
    run.config.algorithm.rollout_correction.rollout_is = "token"
    metrics = {}
    for step in (
        PPOTrainer._compute_old_log_prob,
        PPOTrainer._compute_ref_log_prob,
        PPOTrainer._compute_advantage,
    ):
        step(trainer, queue.meta, metrics)
    names = ("old_log_probs", "token_level_rewards", "rollout_is_weights")
    return types.SimpleNamespace(**{name: data[name].values() for name in names}, metrics=metrics)


def test_the_v1_trainer(model, one_rank, queue):
    runs = [Run(model, FILTERS | KL_IN_REWARD | SGLANG | adapter) for adapter in (ADAPTER, {})]
    for run in runs:
        run.perturb()
    batch = runs[0].sample(0)
    ours, stock = (v1_advantages(run, batch, queue) for run in runs)
    torch.testing.assert_close(ours.old_log_probs, batch.batch["drawn"][batch.batch["response_mask"].bool()])
    torch.testing.assert_close(ours.token_level_rewards, stock.token_level_rewards)
    torch.testing.assert_close(ours.rollout_is_weights, torch.ones_like(ours.old_log_probs))
    assert stock.token_level_rewards.abs().max() > 1e-3
    assert ours.metrics["training/rollout_probs_diff_max"] < 1e-5
