"""`RayPPOTrainer`, which verl 0.10 no longer has."""

import pytest
import torch
from verl import DataProto
from verl.trainer.ppo import ray_trainer, rollout_corr_helper
from verl.trainer.ppo.core_algos import FixedKLController
from verl.utils.debug import metrics as debug_metrics
from verl_runs import ADAPTER, FILTERS, KL_IN_REWARD, SGLANG, Run

from nemo_logprobs.compat.seams import original

pytestmark = pytest.mark.oldest


class OldRun(Run, ray_trainer.RayPPOTrainer):
    def scored(self, batch):
        batch = DataProto(batch.batch.clone(), meta_info=dict(batch.meta_info))
        batch = batch.union(self._compute_old_log_prob(batch)[0])
        batch = batch.union(self._compute_ref_log_prob(batch))
        batch.batch["token_level_scores"] = torch.zeros_like(batch.batch["drawn"])
        return ray_trainer.apply_kl_penalty(batch, FixedKLController(1.0))[0]


def test_it_compares_like_with_like(model, one_rank):
    runs = [OldRun(model, FILTERS | SGLANG | adapter) for adapter in (ADAPTER, {})]
    for run in runs:
        run.perturb()
    batch = runs[0].sample(0)
    ours, stock = (run.scored(batch) for run in runs)
    mask = batch.batch["response_mask"].bool()
    torch.testing.assert_close(ours.batch["old_log_probs"][mask], batch.batch["drawn"][mask])
    torch.testing.assert_close(ours.batch["token_level_rewards"], stock.batch["token_level_rewards"])
    assert stock.batch["token_level_rewards"].abs().max() > 1e-3
    assert debug_metrics.calculate_debug_metrics(ours)["training/rollout_probs_diff_max"] < 1e-5
    ours, _ = rollout_corr_helper.compute_rollout_correction_and_add_to_batch(ours, {"rollout_is": "token"})
    torch.testing.assert_close(ours.batch["rollout_is_weights"], mask.float())

    found, wanted = (
        run._update_actor(b).meta_info["metrics"] for run, b in zip(runs, (ours, stock), strict=True)
    )
    assert found["actor/kl_loss"] == pytest.approx(wanted["actor/kl_loss"], abs=1e-6)
    assert found["actor/ppo_kl"] == pytest.approx([0], abs=1e-6)


@pytest.mark.parametrize("settings", [KL_IN_REWARD, SGLANG], ids=["kl", "sglang"])
def test_a_driver_that_has_not_imported_the_adapter_is_told(model, one_rank, monkeypatch, settings):
    ours = OldRun(model, FILTERS | ADAPTER | settings)
    stock = original("verl.trainer.ppo.ray_trainer:RayPPOTrainer._compute_old_log_prob")
    monkeypatch.setattr(OldRun, "_compute_old_log_prob", stock)
    with pytest.raises(ValueError, match="VERL_USE_EXTERNAL_MODULES"):
        ours.scored(ours.sample(0))
