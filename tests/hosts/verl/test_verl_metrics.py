"""Our importance weights and metrics equal verl's own, on the same tensors."""

import pytest
import torch
from verl.trainer.ppo import rollout_corr_helper

from nemo_logprobs.metrics import importance_weights, mismatch_metrics


def batch():
    """The error grows from row to row, so that ratios fall on both sides of each bound."""
    generator = torch.Generator().manual_seed(0)
    sampler = -3 * torch.rand(16, 12, generator=generator)
    trainer = sampler + torch.linspace(0.01, 1, 16)[:, None] * torch.randn(16, 12, generator=generator)
    return trainer, sampler, (torch.arange(12) < torch.randint(1, 13, (16, 1), generator=generator)).long()


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(
    ("threshold", "options"), [(2.0, {"upper": 2}), ("0.5_2.0", {"lower": 0.5, "upper": 2, "mode": "mask"})]
)
def test_importance_weights(level, threshold, options):
    trainer, sampler, mask = batch()
    compute = rollout_corr_helper.compute_rollout_correction_weights
    theirs, _ = compute(trainer - sampler, mask, level, threshold)
    assert not torch.allclose(theirs, importance_weights(trainer, sampler, mask, level=level))
    assert torch.equal(importance_weights(trainer, sampler, mask, level=level, **options), theirs)


def test_metrics_that_have_verls_names():
    ours, theirs = mismatch_metrics(*batch()), rollout_corr_helper.compute_offpolicy_metrics(*batch())
    for name in ("k3_kl", "log_ppl_diff_max", "log_ppl_diff_min"):
        assert ours[name] == pytest.approx(theirs[name], abs=1e-6)
