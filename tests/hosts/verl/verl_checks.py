"""Comparisons of our steps with stock verl's."""

import pytest
import torch
from verl_runs import ADAPTER, FILTERS, PROMPT, RESPONSE, TOKENS, Run


def assert_same_step(ours, stock, metrics=("loss", "kl_loss", "entropy_loss")):
    for name in metrics:
        assert ours.metrics[f"actor/{name}"] == pytest.approx(stock.metrics[f"actor/{name}"], abs=1e-5)
    assert stock.gradient.norm() > 1e-3
    torch.testing.assert_close(ours.gradient, stock.gradient, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(ours.entropy, stock.entropy)
    torch.testing.assert_close(ours.ref_log_prob, stock.ref_log_prob)


def without_advantage(batch):
    batch.batch["advantages"].zero_()
    return batch


def check_distillation(model, settings, engine, loss_mode, fused=False):
    """With no advantage, a distillation loss that is backpropagated directly is all stock's."""
    top = 3 if loss_mode == "forward_kl_topk" else 1
    distillation = {"loss_mode": loss_mode, "topk": top, "use_policy_gradient": False}
    adapter = ADAPTER | {"model.use_fused_kernels": fused}
    runs = [Run(model, FILTERS | settings | each, engine, distillation) for each in (adapter, {})]
    batch = without_advantage(runs[0].sample(0))
    teacher = torch.randn(4, PROMPT + RESPONSE, TOKENS, generator=torch.Generator().manual_seed(0))
    batch.batch["teacher_logprobs"], batch.batch["teacher_ids"] = teacher.log_softmax(-1).topk(top)
    ours, stock = (run.step(batch) for run in runs)
    assert_same_step(ours, stock, metrics=["loss", "distillation/loss"])
    assert ours.ratio_error < 1e-4
