"""`importance_weights` equals the weights in stock TRL's loss, on the same tensors."""

import pytest
import torch
import trl
from trl_runs import PROMPTS, build, checkpoint, use_mock_vllm

from nemo_logprobs.metrics import importance_weights


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("mode", ["truncate", "mask"])
def test_importance_weights(tmp_path, monkeypatch, level, mode):
    use_mock_vllm(monkeypatch, replays=False, narrower={"temperature": 0.9})  # so that ratios vary
    bounds = {"lower": 0.8, "upper": 1.1}
    trainer = build(
        trl.GRPOTrainer,
        checkpoint(tmp_path / "model"),
        tmp_path,
        use_vllm=True,
        vllm_mode="server",
        beta=0.0,
        num_iterations=2,  # so that the batch holds the old logprobs
        loss_type="dr_grpo",
        vllm_importance_sampling_mode=f"{level}_{mode}",
        vllm_importance_sampling_clip_min=bounds["lower"],
        vllm_importance_sampling_clip_max=bounds["upper"],
    )
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    torch.manual_seed(0)
    batch = trainer._generate_and_score_completions([{"prompt": prompt} for prompt in PROMPTS])
    mask = batch["completion_mask"]

    def slopes():
        """The loss is linear in each token's advantage, and the correction scales that slope."""
        advantages = torch.ones(mask.shape, requires_grad=True)
        loss = trainer.compute_loss(trainer.model, batch | {"advantages": advantages})
        return torch.autograd.grad(loss, advantages)[0]

    corrected = slopes()
    trainer.vllm_importance_sampling_correction = False
    theirs = (corrected / slopes()).where(mask == 1, 0)

    tensors = batch["old_per_token_logps"], batch["sampling_per_token_logps"], mask
    unbounded = importance_weights(*tensors, level=level)
    assert (theirs > 0).any() and not torch.allclose(theirs, unbounded)
    torch.testing.assert_close(importance_weights(*tensors, level=level, mode=mode, **bounds), theirs)
