"""`compat.trl.GRPOTrainer` inside the real TRL, against TRL's own and against what the sampler reported."""

import importlib
import os
import sys

import peft
import pytest
import torch
import trl
from snippets import run_snippets
from trl_runs import (
    FILTERS,
    SMALL_RUN,
    build,
    checkpoint,
    equal_reward,
    logged,
    prompts,
    rollout,
    train,
    use_mock_vllm,
    varied_reward,
)

from nemo_logprobs.compat.trl import GRPOTrainer
from nemo_logprobs.distributed import launch
from nemo_logprobs.parity import check_parity
from nemo_logprobs.rollouts import read_rollouts

RATIO = "sampling/raw_importance_sampling_ratio"
VLLM = {"use_vllm": True, "vllm_mode": "server", "vllm_importance_sampling_mode": "token_truncate"}
VLLM["top_k"] = 512  # TRL asks for one beside top_p. It is more than this vocabulary.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("model"))


def lora():
    return peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")


def ratio_error(trainer):
    """By TRL's own metric of its trainer against its sampler."""
    return max(abs(ratio - 1) for end in ("min", "max") for ratio in logged(trainer, f"{RATIO}/{end}"))


def assert_same_training(ours, stock):
    for name in ("loss", "kl", "entropy"):
        assert logged(ours, name) == pytest.approx(logged(stock, name), abs=1e-5)
    assert all(gradient.norm() > 1e-3 for gradient in stock.gradients)
    torch.testing.assert_close(ours.gradients, stock.gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("adapter", [None, lora], ids=["full", "lora"])
def test_the_on_policy_ratio_is_1_where_stock_is_off(model, tmp_path, monkeypatch, adapter):
    use_mock_vllm(monkeypatch, replays=False)
    ours, stock = (
        train(cls, model, tmp_path, peft_config=adapter and adapter(), **VLLM, **FILTERS)
        for cls in (GRPOTrainer, trl.GRPOTrainer)
    )
    assert ratio_error(ours) < 1e-4 and ratio_error(stock) > 0.05
    assert logged(ours, "kl")[0] == 0 < logged(ours, "kl")[-1]
    assert logged(ours, "entropy")[0] == pytest.approx(logged(stock, "entropy")[0], abs=1e-5)
    assert max(logged(ours, "mismatch/max_abs_error")) < 1e-4
    assert all(0.9 <= mass < 1 for mass in logged(ours, "mismatch/kept_mass"))


@pytest.mark.parametrize("iterations", [1, 2])
@pytest.mark.parametrize("adapter", [None, lora], ids=["full", "lora"])
def test_with_no_advantage_the_kl_and_the_gradient_are_0(model, tmp_path, adapter, iterations):
    settings = {"peft_config": adapter and adapter(), "num_iterations": iterations, "max_steps": 2}
    ours = train(GRPOTrainer, model, tmp_path, equal_reward, None, **settings, **FILTERS)
    assert logged(ours, "kl") == [0, 0]
    assert [gradient.abs().max() for gradient in ours.gradients] == [0, 0]
    assert set(logged(ours, "mismatch/outside_rate")) == {0}


@pytest.mark.parametrize("reference", ["model", "adapter"])
def test_under_filters_the_kl_and_entropy_terms_are_stocks(model, tmp_path, reference):
    """With no advantage they are the whole loss. The bias correction would bring in the ratio."""

    def run(cls):
        policy = model
        if reference == "adapter":  # TRL copies a given adapter to one named "ref"
            torch.manual_seed(0)
            policy = peft.get_peft_model(trl.trainer.utils.create_model_from_path(model), lora())
        settings = {"entropy_coef": 0.1, "use_bias_correction_kl": False, "beta": 1.0, "num_iterations": 2}
        trainer = build(cls, policy, tmp_path, equal_reward, top_entropy_quantile=0.5, **settings, **FILTERS)
        noise = torch.Generator().manual_seed(1)
        for parameter in filter(lambda p: p.requires_grad, trainer.model.parameters()):
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=noise)
        trainer.train()
        return trainer

    ours = run(GRPOTrainer)
    assert min(logged(ours, "kl")) > 1e-4
    assert_same_training(ours, run(trl.GRPOTrainer))


@pytest.mark.parametrize(
    ("kind", "options", "settings"),
    [
        ("llama", {}, {"num_iterations": 2, "gradient_accumulation_steps": 3, "steps_per_generation": 2}),
        ("llama", {}, {"peft_config": lora, "gradient_checkpointing": True, "pad_to_multiple_of": 8}),
        ("llama", {}, {"peft_config": lambda: peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2)}),
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 3.0}, {"cast_lm_head_to_fp32": True}),
        ("granite", {"logits_scaling": 2.0}, {"loss_type": "cispo", "entropy_coef": 0.1}),
        ("phi", {}, {"importance_sampling_level": "sequence", "loss_type": "grpo"}),
        ("mixtral", {"num_local_experts": 3}, {"router_aux_loss_coef": 0.1}),
    ],
    ids=["off-policy", "lora", "prompt-tuning", "soft-cap", "scale", "bias", "router-loss"],
)
def test_with_no_filter_it_trains_as_stock_does(tmp_path, kind, options, settings):
    model = checkpoint(tmp_path / "model", kind, **options)

    def run(cls):
        made = {name: value() if callable(value) else value for name, value in settings.items()}
        return train(cls, model, tmp_path, rollout_func=None, temperature=0.7, **made)

    assert_same_training(run(GRPOTrainer), run(trl.GRPOTrainer))


def test_the_policy_gradient_is_that_of_the_samplers_distribution(model, tmp_path, monkeypatch):
    """Stock TRL gets it from the sampler's own sets, and ours without them."""
    settings = {"beta": 0, **VLLM, **FILTERS}
    use_mock_vllm(monkeypatch, replays=True)
    stock = train(trl.GRPOTrainer, model, tmp_path, **settings)
    use_mock_vllm(monkeypatch, replays=False)
    ours = train(GRPOTrainer, model, tmp_path, **settings)
    torch.testing.assert_close(ours.gradients, stock.gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("only_scored_rows", [False, True])
def test_kept_sets_are_replayed(model, tmp_path, monkeypatch, only_scored_rows):
    """The sampler keeps fewer tokens than the settings say, so only its sets can give its logprobs."""
    use_mock_vllm(monkeypatch, replays=True, narrower={"top_k": 3})
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda _: only_scored_rows)  # as on a GPU
    ours, stock = (train(cls, model, tmp_path, **VLLM, **FILTERS) for cls in (GRPOTrainer, trl.GRPOTrainer))
    assert ratio_error(ours) < 1e-4
    assert_same_training(ours, stock)


@pytest.mark.parametrize("replays", [False, True])
def test_a_penalty_is_in_the_ratio_and_not_in_the_kl(model, tmp_path, monkeypatch, replays):
    use_mock_vllm(monkeypatch, replays)
    ours = train(
        GRPOTrainer, model, tmp_path, generation_kwargs={"repetition_penalty": 1.5}, **VLLM, **FILTERS
    )
    assert ratio_error(ours) < 1e-4 and logged(ours, "kl")[0] == 0


def test_vllms_bad_words_are_tokenized(model, tmp_path, monkeypatch):
    use_mock_vllm(monkeypatch, replays=False, narrower={"suppress_tokens": list(range(3, 23))})
    banned = {"bad_words": [f"w{i}" for i in range(20)]}
    ours = train(GRPOTrainer, model, tmp_path, generation_kwargs=banned, max_steps=1, **VLLM, **FILTERS)
    assert ratio_error(ours) < 1e-4


def test_settings_come_from_generation_kwargs_and_the_checkpoint_too(tmp_path):
    model = checkpoint(tmp_path / "model", generation={"do_sample": True, "min_p": 0.2})
    extras = {"temperature": 1.4, "top_k": 9, "suppress_tokens": [5, 6], "min_new_tokens": 2}
    ours, stock = (
        train(cls, model, tmp_path, generation_kwargs=extras, max_steps=1, **FILTERS)
        for cls in (GRPOTrainer, trl.GRPOTrainer)
    )
    assert logged(ours, "mismatch/max_abs_error")[0] < 1e-4 and logged(ours, "kl") == [0]
    assert logged(ours, "entropy") == pytest.approx(logged(stock, "entropy"), abs=1e-5)


def test_a_subclass_with_a_loss_of_its_own_keeps_the_kl_term(model, tmp_path):
    class Yours(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            reference = inputs["ref_per_token_logps"]  # before it scores
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
            present = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
            logprobs = self._get_per_token_logps_and_entropies(model, ids, present, reference.shape[1])[0]
            return (reference - logprobs).square().sum()

    ours = train(type("Trainer", (GRPOTrainer, Yours), {}), model, tmp_path, max_steps=1, **FILTERS)
    assert logged(ours, "loss") == [0] and ours.gradients[0].abs().max() == 0


@pytest.mark.parametrize("method", ["_compute_loss", "_generate_and_score_completions"])
def test_a_subclass_that_goes_round_the_adapter_is_refused(model, tmp_path, method):
    stock = {method: getattr(trl.GRPOTrainer, method)}
    with pytest.raises(ValueError, match=f"Yours replaces {method} without calling super"):
        train(type("Yours", (GRPOTrainer,), stock), model, tmp_path, **FILTERS)


def with_tool_token(prompts, trainer):
    out = rollout(prompts, trainer)
    out["env_mask"] = [[1] * len(ids) + [0] for ids in out["completion_ids"]]
    out["completion_ids"] = [[*ids, 5] for ids in out["completion_ids"]]
    return out | {"logprobs": [[*row, 0.0] for row in out["logprobs"]]}


def test_a_tool_may_return_a_token_that_the_sampler_forbids(model, tmp_path):
    settings = {"generation_kwargs": {"suppress_tokens": [5]}, "num_iterations": 2, **FILTERS}
    ours = train(GRPOTrainer, model, tmp_path, rollout_func=with_tool_token, **settings)
    assert max(logged(ours, "mismatch/max_abs_error")) < 1e-4
    assert all(0 < gradient.norm() < torch.inf for gradient in ours.gradients)


def test_a_batch_with_every_completion_masked_gives_no_gradient(model, tmp_path):
    settings = {"mask_truncated_completions": True, "generation_kwargs": {"suppress_tokens": [0, 2]}}
    ours = train(GRPOTrainer, model, tmp_path, max_steps=1, **settings, **FILTERS)
    assert ours.gradients[0].abs().max() == 0


def test_it_evaluates_and_trains_in_bfloat16(model, tmp_path):
    ours = train(GRPOTrainer, model, tmp_path, bf16=True, max_steps=2, **FILTERS)
    assert logged(ours, "kl")[0] == 0 and ours.gradients[0].norm() > 0
    assert ours.evaluate(ours.train_dataset)["eval_mismatch/sampling_logp_difference"] < 0.05


@pytest.mark.parametrize("steps_per_generation", [2, 4], ids=["no-old-logprobs", "old-logprobs"])
def test_the_checker_reads_a_dumped_batch(model, tmp_path, steps_per_generation):
    settings = {"gradient_accumulation_steps": 2, "steps_per_generation": steps_per_generation}
    ours = build(GRPOTrainer, model, tmp_path, repetition_penalty=1.2, **settings, **FILTERS)
    ours.dump_next_batch(path := tmp_path / "batch.jsonl")
    ours.train()
    rollouts = list(read_rollouts(path))
    assert len(rollouts) == 4 * steps_per_generation and all(one.trainer_logprobs for one in rollouts)
    assert check_parity(path, tp=1).verdict == "match"


def _train_on_a_rank(_device, model, folder):
    rank = str(torch.distributed.get_rank())  # accelerate reads these, as torchrun would set them
    os.environ.update(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )
    ours = train(GRPOTrainer, model, folder, max_steps=2, ddp_backend="gloo", **FILTERS)
    assert isinstance(ours.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return {name: logged(ours, name) for name in ("kl", "mismatch/max_abs_error", "mismatch/tokens")}


def test_on_two_ranks(model, tmp_path):
    logs = launch.run(_train_on_a_rank, model, tmp_path, ranks=2)
    assert max(logs["mismatch/max_abs_error"]) < 1e-4 and logs["kl"][0] == 0 < logs["kl"][1]
    assert min(logs["mismatch/tokens"]) > 4 * 6  # more than one rank has


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (VLLM, "--logprobs-mode processed_logprobs"),
        ({"generation_kwargs": {"typical_p": 0.5}}, "typical_p"),
        ({"use_transformers_continuous_batching": True, "repetition_penalty": 1.2}, "continuous_batching"),
        ({"generation_kwargs": {"min_new_tokens": 2}, "rollout_func": with_tool_token}, "min_tokens"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(model, tmp_path, monkeypatch, settings, message):
    use_mock_vllm(monkeypatch, replays=False, logprobs_mode="raw_logprobs")
    with pytest.raises(ValueError, match=message):
        train(GRPOTrainer, model, tmp_path, **settings, **FILTERS)


def test_a_grammar_needs_kept_sets_which_a_rollout_func_does_not_give(model, tmp_path, monkeypatch):
    use_mock_vllm(monkeypatch, replays=True)
    config = trl.GRPOConfig(str(tmp_path), vllm_structured_outputs_regex="w.*", **SMALL_RUN, **VLLM)
    GRPOTrainer(model, varied_reward, config, prompts())
    with pytest.raises(ValueError, match="structured_outputs"):
        GRPOTrainer(model, varied_reward, config, prompts(), rollout_func=rollout)


def test_raw_logprobs_that_the_loss_ignores_are_not_compared(model, tmp_path, monkeypatch):
    use_mock_vllm(monkeypatch, replays=False, logprobs_mode="raw_logprobs")
    settings = {"vllm_importance_sampling_correction": False, "max_steps": 1}
    ours = train(GRPOTrainer, model, tmp_path, **settings, **VLLM, **FILTERS)
    names = {name for name in ours.state.log_history[0] if name.startswith("mismatch/")}
    assert names == {"mismatch/outside_rate", "mismatch/kept_mass"}


def test_a_dump_needs_the_samplers_logprobs(model, tmp_path):
    with pytest.raises(ValueError, match="use_vllm=True"):
        build(GRPOTrainer, model, tmp_path, rollout_func=None).dump_next_batch(tmp_path / "batch.jsonl")


def test_the_docs_example_trains_and_leaves_trl_as_it_was(model, tmp_path):
    given = {"model": model, "reward_funcs": varied_reward, "train_dataset": prompts()}
    names = run_snippets("docs/trl.md", your_settings=SMALL_RUN | {"output_dir": str(tmp_path)}, **given)
    assert len(logged(names["trainer"], "mismatch/kept_mass")) == 3
    assert trl.trainer.utils._ChunkedLogProbFunction is trl.kernels.ChunkedLogProbFunction


@pytest.mark.parametrize("moved", [lambda self, model, batch: None, lambda self, model, inputs: None])
def test_a_moved_seam_stops_the_import(monkeypatch, moved):
    monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", moved)
    monkeypatch.delitem(sys.modules, "nemo_logprobs.compat.trl.trainer")
    with pytest.raises(ImportError, match=r"(?s)TRL 1\.20\.0.*_compute_loss"):
        importlib.import_module("nemo_logprobs.compat.trl.trainer")
