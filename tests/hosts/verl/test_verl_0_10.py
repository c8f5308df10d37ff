"""What verl 0.10 added."""

import types

import pytest
import torch
from verl.workers.engine import FSDPEngineWithLMHead
from verl_checks import assert_same_step, check_distillation
from verl_on_cpu import megatron_without_bridge, on_two_ranks
from verl_runs import (
    ADAPTER,
    FILTERS,
    PROMPT,
    QUEUE,
    RESPONSE,
    TOKENS,
    PPOTrainer,
    Run,
    checkpoint,
    configure,
)

FUSED = {"model.use_fused_kernels": True}


@pytest.mark.parametrize(
    "settings", [{}, {"model.lora_rank": 2, "model.target_modules": ["lm_head"]}], ids=["head", "lora"]
)
def test_top_k_distillation_through_the_fused_head(model, one_rank, settings):
    check_distillation(model, settings, "dp", "forward_kl_topk", fused=True)


def test_the_fused_head_on_two_ranks(model, tmp_path):
    untied = checkpoint(tmp_path / "model")

    def check():
        runs = [Run(untied, FILTERS | ADAPTER | each) for each in (FUSED, {})]  # FSDP2 shards the head
        batch = runs[0].sample(0)
        assert_same_step(*(run.step(batch) for run in runs), metrics=["loss"])

        split = {f"{role}.megatron.tensor_model_parallel_size": 2 for role in ("actor", "ref")}
        with megatron_without_bridge():
            check_distillation(model, split, "megatron", "forward_kl_topk", fused=True)

    on_two_ranks(check, tmp_path)


def test_score_centering_is_stocks(model, one_rank):
    """It renormalises over the engine's kept sets by itself."""
    correction = {"bypass_mode": True, "loss_type": "reinforce", "score_centering": True}
    settings = {
        "actor.policy_loss.loss_mode": "bypass_mode",
        "actor.policy_loss.rollout_correction": correction,
    }
    runs = [Run(model, FILTERS | settings | adapter) for adapter in (ADAPTER, {})]
    batch = runs[0].sample(0)
    present = batch.batch["attention_mask"].bool()
    heads = torch.randn(4, PROMPT + RESPONSE, TOKENS, generator=torch.Generator().manual_seed(0)).topk(5)
    fields = {"rollout_topk_ids": heads.indices, "rollout_topk_log_probs": heads.values.log_softmax(2)}
    fields["rollout_support_complete"] = present

    def update(trainer, meta, metrics):
        for name, padded in fields.items():
            rows = [row[on] for row, on in zip(padded, present, strict=True)]
            QUEUE.data[name] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        PPOTrainer._update_actor(trainer, meta, metrics)

    ours, stock = (run.step(batch, bypass=True, last=update) for run in runs)
    assert stock.metrics["actor/sc_support_aligned"] == 1 and stock.gradient.norm() > 1e-3
    torch.testing.assert_close(ours.gradient, stock.gradient)


@pytest.mark.parametrize("settings", [{}, FILTERS], ids=["no filter", "filter"])
def test_batch_invariant_logprobs_stay_verls_unless_there_is_a_filter(model, settings):
    from nemo_logprobs.compat.verl.workers import _adapt

    engine = object.__new__(FSDPEngineWithLMHead)
    engine.model_config = types.SimpleNamespace(tokenizer=None)
    engine.engine_config = types.SimpleNamespace(batch_invariant=True)
    _adapt(engine, "actor", configure(model, settings).actor_rollout_ref)
    assert (type(engine) is FSDPEngineWithLMHead) == (not settings)
