"""Each setting that changes what TRL samples, against the logprobs that its sampler used."""

import math

import pytest
import torch
import transformers
import trl
from trl_runs import (
    FILTERS,
    SMALL_RUN,
    VLLM,
    assert_same_training,
    build,
    checkpoint,
    dumped,
    generate,
    logged,
    prompts,
    ratio_error,
    rollout,
    train,
    use_mock_vllm,
    varied_reward,
)

from nemo_logprobs.compat.trl import GRPOTrainer

KEEPS_PROCESSORS = {"use_transformers_continuous_batching": True}
KEEPS_PROCESSORS["transformers_continuous_batching_config"] = {"drop_unsupported_processors": False}


def error_beside_generate(model, folder, **settings):
    """With TRL's default sampler, whose logprobs are recorded as it draws."""
    trainer = build(GRPOTrainer, model, folder, rollout_func=None, max_steps=1, **FILTERS | settings)
    return dumped(trainer, folder / "batch.jsonl")[1]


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


@pytest.mark.oldest
def test_generate_takes_a_checkpoints_min_p_and_ignores_its_presence_penalty(tmp_path):
    stored = {"do_sample": True, "min_p": 0.3, "presence_penalty": 1.5, "frequency_penalty": 0.5}
    model = checkpoint(tmp_path / "model", generation=stored)
    assert error_beside_generate(model, tmp_path) < 1e-4


@pytest.mark.oldest
def test_a_repetition_penalty_counts_left_padding_if_generate_did(model, tmp_path):
    """transformers 5.10 penalises the pad token, and 5.27 doesn't."""
    settings = {"repetition_penalty": 3.0, "top_p": 1.0, "pad_to_multiple_of": 8}
    assert error_beside_generate(model, tmp_path, **settings) < 1e-4


def test_bad_words_of_one_token(model, tmp_path):
    banned = {"bad_words_ids": [[token] for token in range(2, 23)]}  # `generate` lets 2, the end, through
    assert error_beside_generate(model, tmp_path, generation_kwargs=banned, top_p=1.0) < 1e-4


def test_continuous_batching_drops_a_penalty_and_the_checkpoints_settings(tmp_path):
    model = checkpoint(tmp_path / "model", generation={"do_sample": True, "min_p": 0.3})
    settings = {"use_transformers_continuous_batching": True, "repetition_penalty": 1.5}
    settings["transformers_continuous_batching_config"] = {"num_blocks": 16, "max_batch_tokens": 32}
    settings["generation_kwargs"] = {"suppress_tokens": [5, 6, 7]}
    assert error_beside_generate(model, tmp_path, **settings) < 1e-4


def test_a_callback_may_change_the_temperature(model, tmp_path, monkeypatch):
    use_mock_vllm(monkeypatch)
    ours = build(GRPOTrainer, model, tmp_path, max_steps=2, **VLLM, **FILTERS)

    class Warmer(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ours.vllm_generation.temperature = 1.3

    ours.add_callback(Warmer())
    ours.train()
    assert ratio_error(ours) < 1e-4


@pytest.mark.parametrize(
    ("server", "settings", "applied"),
    [
        ({}, {}, 1.5),
        ({"generation_config": "vllm"}, {}, 0),
        ({"override_generation_config": {"presence_penalty": 0.5}}, {}, 0.5),
        ({}, {"generation_kwargs": {"presence_penalty": 0.25}}, 0.25),
        ({"replays": True}, {}, 0),  # The route that returns kept sets fills in nothing.
        ({}, {"vllm_mode": "colocate"}, 0),
    ],
    ids=["checkpoint", "server-ignores-it", "server-overrides-it", "stated", "kept-sets", "colocated"],
)
def test_a_checkpoints_presence_penalty_counts_where_vllm_applies_it(
    tmp_path, monkeypatch, server, settings, applied
):
    model = checkpoint(tmp_path / "model", generation={"presence_penalty": 1.5})
    use_mock_vllm(monkeypatch, fills=applied, **server)
    ours = build(GRPOTrainer, model, tmp_path, max_steps=1, **VLLM | FILTERS | settings)
    rollouts, _ = dumped(ours, tmp_path / "batch.jsonl")
    assert ours.vllm_generation.presence == applied and ratio_error(ours) < 1e-4
    assert rollouts[0].sampling_params["presence_penalty"] == applied


def two_turns(prompts, trainer):
    """Each turn is a request of its own, whose penalty and minimum length start anew."""
    out = {"prompt_ids": trainer.processing_class(prompts)["input_ids"]}
    settings = {"presence": 2.0, "min_new_tokens": 2, "max_new_tokens": 3, **FILTERS}
    firsts, first_logprobs, _ = generate(trainer, out["prompt_ids"], **settings)
    contexts = [[*ids, *first, 5] for ids, first in zip(out["prompt_ids"], firsts, strict=True)]
    seconds, second_logprobs, _ = generate(trainer, contexts, **settings)
    turns = list(zip(firsts, seconds, strict=True))
    out["completion_ids"] = [[*first, 5, *second] for first, second in turns]
    out["env_mask"] = [[1] * len(first) + [0] + [1] * len(second) for first, second in turns]
    return out | {"logprobs": [[*a, 0.0, *b] for a, b in zip(first_logprobs, second_logprobs, strict=True)]}


@pytest.mark.parametrize("parts", [1, pytest.param(2, marks=pytest.mark.oldest)], ids=["in-loss", "as-old"])
def test_a_penalty_starts_anew_at_each_turn(model, tmp_path, monkeypatch, parts):
    use_mock_vllm(monkeypatch)
    settings = {"generation_kwargs": {"presence_penalty": 2.0, "min_tokens": 2}, **VLLM, **FILTERS}
    ours = build(GRPOTrainer, model, tmp_path, steps_per_generation=parts, learning_rate=0, **settings)
    ours.rollout_func = two_turns
    ours.train()
    assert ratio_error(ours) < 1e-4 and max(logged(ours, "mismatch/max_abs_error")) < 1e-4
    assert set(logged(ours, "clip_ratio/region_mean")) == {0} == set(logged(ours, "kl"))


@pytest.mark.oldest
def test_a_plain_server_will_do_with_no_temperature_or_filter(model, tmp_path, monkeypatch):
    use_mock_vllm(monkeypatch, logprobs_mode="raw_logprobs")
    ours = train(GRPOTrainer, model, tmp_path, max_steps=1, use_vllm=True, vllm_mode="server")
    assert ratio_error(ours) < 1e-4 and logged(ours, "mismatch/max_abs_error")[0] < 1e-4


@pytest.mark.parametrize("iterations", [1, pytest.param(2, marks=pytest.mark.oldest)])
def test_a_plain_servers_raw_logprobs_train_as_processed_ones_do(model, tmp_path, monkeypatch, iterations):
    """Either way the engine's are 0.1 too low, which the correction and the off-policy mask must see."""
    settings = {"num_iterations": iterations, "off_policy_mask_threshold": 0.0, **VLLM, **FILTERS}
    settings["generation_kwargs"] = {"repetition_penalty": 1.5}
    use_mock_vllm(monkeypatch, error=-0.1)
    processed = train(GRPOTrainer, model, tmp_path, **settings)
    use_mock_vllm(monkeypatch, error=-0.1, logprobs_mode="raw_logprobs")
    with pytest.warns(UserWarning, match="--logprobs-mode processed_logprobs"):
        raw = build(GRPOTrainer, model, tmp_path, **settings)
    assert dumped(raw, tmp_path / "batch.jsonl")[1] == pytest.approx(0.1, abs=1e-4)
    assert ratio_error(raw) == pytest.approx(math.exp(0.1) - 1, abs=1e-4)
    assert_same_training(raw, processed)
    for name in ("mismatch/max_abs_error", "mismatch/kept_mass"):
        assert logged(raw, name) == pytest.approx(logged(processed, name), abs=1e-4)


def test_trls_ban_on_an_image_token_is_applied_and_needs_no_other_server(model, tmp_path, monkeypatch):
    ban = {"logit_bias": {7: -100}}
    use_mock_vllm(monkeypatch, narrower={"suppress_tokens": [7]}, adds=ban)
    assert ratio_error(train(GRPOTrainer, model, tmp_path, max_steps=1, **VLLM)) < 1e-4
    use_mock_vllm(monkeypatch, adds=ban, logprobs_mode="raw_logprobs")
    assert not build(GRPOTrainer, model, tmp_path, use_vllm=True, vllm_mode="server")._compares_raw
    with pytest.warns(UserWarning, match="processed_logprobs"):  # The user's own bias may matter.
        build(GRPOTrainer, model, tmp_path, use_vllm=True, vllm_mode="server", generation_kwargs=ban)


@pytest.mark.parametrize(
    ("server", "settings", "message"),
    [
        ({"logprobs_mode": "processed_logits"}, VLLM, "--logprobs-mode processed_logprobs"),
        ({"logits_processors": ["yours:Processor"]}, VLLM, "without --logits-processors"),
        ({}, {"generation_kwargs": {"typical_p": 0.5}}, "typical_p"),
        ({}, KEEPS_PROCESSORS | {"repetition_penalty": 1.2}, "Continuous batching runs repetition_penalty"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(model, tmp_path, monkeypatch, server, settings, message):
    use_mock_vllm(monkeypatch, **server)
    with pytest.raises(ValueError, match=message):
        build(GRPOTrainer, model, tmp_path, **settings, **FILTERS)
