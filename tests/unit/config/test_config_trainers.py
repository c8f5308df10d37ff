"""What each trainer's config has its engine draw from and report. The numbers are worked out by hand."""

import argparse
import math
import re
import types
import warnings

import pytest
import torch
from omegaconf import OmegaConf

from nemo_logprobs import Sampling, token_logprobs
from nemo_logprobs.edits import Edits
from nemo_logprobs.policy import SamplingLogprobsMixin, load_sampling

Q = [0.4, 0.3, 0.2, 0.1]
BASIC = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
FULL, TEMPERED, RAW = (0.7, 20, 0.9, None), (0.7, None, None, None), (1.0, None, None, None)
V1, SGLANG = "vLLM V1", "SGLang"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in ("NRL_VLLM_USE_V1", "SGLANG_RETURN_ORIGINAL_LOGPROB", "TLLM_USE_TORCHSAMPLER"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def checkpoint(tmp_path):
    defaults = '{"repetition_penalty": 1.05, "presence_penalty": 1.5, "top_k": 2, "eos_token_id": 3}'
    (tmp_path / "generation_config.json").write_text(defaults)
    return tmp_path


def numbers(sampling):
    return sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p


def first_logprob(probabilities, sampling):
    logits = torch.tensor([probabilities]).log()
    return token_logprobs(logits, torch.tensor([0]), sampling, backend="torch").logprobs.item()


def noted(config, words):
    return any(words in note for note in config.notes)


def verl(**rollout):
    return {"actor_rollout_ref": {"rollout": {**BASIC, "logprobs_mode": "processed_logprobs", **rollout}}}


def areal(backend, **gconfig):
    return {"rollout": {"backend": backend}, "gconfig": {"n_samples": 4, "temperature": 0.7, **gconfig}}


def roll(strategy, config=None, **arguments):
    strategy_args = {"strategy_name": strategy, "strategy_config": config}
    return {
        "response_length": 64,
        "actor_infer": {"generating_args": arguments, "strategy_args": strategy_args},
        "validation": {"generating_args": {"temperature": 0.1}},
        "val_env_manager": {"generating_args": {"temperature": 0.1}},
    }


def skyrl(engine=None, **params):
    return {"generator": {"inference_engine": {"engine_init_kwargs": engine}, "sampling_params": params}}


def prime(**sampling):
    return {"orchestrator": {"train": {"sampling": sampling}, "eval": {"sampling": {"temperature": 0.1}}}}


def openrlhf(level):
    """As its parser gives them, before it nests them."""
    flags = {"rollout.temperature": 0.7, "rollout.top_p": 0.9, "rollout.n_samples_per_prompt": 8}
    return argparse.Namespace(**flags, **{"algo.advantage.is_correction_level": level, "eval.temperature": 0})


NUCLEUS, ROLLS, SWIFTS = (0.7, None, 0.9, None), (0.95, 50, 0.7, None), (0.9, None, None, None)
PROCESSED = {"logprobs_mode": "processed_logprobs"}
SENT = {
    "verl on TensorRT-LLM": (verl(name="trtllm"), "TensorRT-LLM", FULL, TEMPERED),
    "verl on its torch sampler": (
        verl(name="trtllm", engine_kwargs={"trtllm": {"sampler_type": "TorchSampler"}}),
        *("TensorRT-LLM", FULL, RAW),
    ),
    "verl with a null mode": (verl(name="vllm", logprobs_mode=None), V1, FULL, RAW),
    "verl's engine_kwargs": (
        verl(name="vllm", engine_kwargs={"vllm": {"logprobs_mode": "raw_logprobs"}}),
        *(V1, FULL, RAW),
    ),
    "verl's mode on SGLang": (verl(name="sglang", logprobs_mode="raw_logprobs"), SGLANG, FULL, TEMPERED),
    "verl's do_sample": (verl(name="vllm", do_sample=False, repetition_penalty=1.2), V1, FULL, FULL),
    "verl's section": ({"name": "sglang", "tensor_model_parallel_size": 2, **BASIC}, SGLANG, FULL, TEMPERED),
    "AReaL's stock config": (areal("sglang:d4p1t1"), SGLANG, TEMPERED, TEMPERED),
    "AReaL on vLLM": (areal("vllm:d4", frequency_penalty=1, min_new_tokens=4), V1, TEMPERED, RAW),
    "AReaL's allocation_mode": (
        {"allocation_mode": "sglang.d4p1t1+d4p1t1", "gconfig": {**BASIC, "min_new_tokens": 4}},
        *(SGLANG, FULL, TEMPERED),
    ),
    "AReaL's rollout.backend wins": (areal("vllm:d4") | {"allocation_mode": "sglang:d4"}, V1, TEMPERED, RAW),
    "ROLL's distillation": (
        {"student_infer": roll("sglang", **BASIC)["actor_infer"]},
        SGLANG,
        FULL,
        TEMPERED,
    ),
    "ROLL": (roll("vllm", **BASIC, do_sample=False), V1, FULL, RAW),
    "ROLL's defaults": (roll("vllm", PROCESSED), V1, ROLLS, ROLLS),
    "ROLL on V0": (roll("vllm", {"VLLM_USE_V1": 0}, **BASIC), "vLLM V0", FULL, FULL),
    "ROLL on SGLang": (roll("sglang", **BASIC), SGLANG, FULL, TEMPERED),
    "ROLL on transformers": (roll("hf_infer", **BASIC), "transformers", FULL, FULL),
    "prime-rl's defaults": (prime(max_completion_tokens=8), V1, RAW, RAW),
    "prime-rl": (prime(temperature=0.7, top_k=5), V1, TEMPERED, TEMPERED),
    "prime-rl's extra_body": (prime(temperature=0.7, extra_body={"top_k": 20, "top_p": 0.9}), V1, FULL, FULL),
    "SkyRL": (skyrl(**BASIC, repetition_penalty=1.2), V1, FULL, RAW),
    "SkyRL, processed": (skyrl(PROCESSED, **BASIC, additional_kwargs={"top_k": 3}), V1, FULL, FULL),
    "OpenRLHF": (openrlhf("off"), V1, NUCLEUS, RAW),
    "OpenRLHF's correction": (openrlhf("token"), V1, NUCLEUS, NUCLEUS),
    "OpenRLHF, nested": (
        types.SimpleNamespace(rollout=types.SimpleNamespace(**BASIC, n_samples_per_prompt=8)),
        *(V1, NUCLEUS, RAW),
    ),
    "slime without top-p": (
        {"rollout_temperature": 0.7, "rollout_top_k": 20},
        *("slime's SGLang", (0.7, 20, None, None), TEMPERED),
    ),
    "ms-swift": ({"rlhf_type": "grpo", "use_vllm": True, "num_generations": 8}, V1, SWIFTS, SWIFTS),
    "ms-swift's MoE": ({"rlhf_type": "grpo", "use_vllm": 1, "moe_router_topk": 8}, V1, SWIFTS, SWIFTS),
    "ms-swift without vLLM": ({"rlhf_type": "gkd", "use_vllm": False}, "transformers", SWIFTS, SWIFTS),
    "TRL": ({"use_vllm": False, "do_sample": False, **BASIC}, "transformers", FULL, FULL),
    "TRL with a backend": ({"use_vllm": True, "backend": "vllm", **BASIC}, V1, FULL, FULL),
    "a generation section's do_sample": ({"vllm_cfg": {}, "do_sample": True, **BASIC}, V1, FULL, RAW),
    "an unknown sampler with no filter": (
        {"backend": "sglang", "sampling_backend": "ascend", "temperature": 0.7},
        *(SGLANG, TEMPERED, TEMPERED),
    ),
    "NeMo RL": ({"colocated": {}, "backend": "vllm", **BASIC, "min_p": 0.1}, V1, FULL, RAW),
    "NeMo RL's checkpoints": (
        {"policy": {"generation": {"backend": "vllm"}}, "checkpointing": {"keep_top_k": 3}},
        *(V1, RAW, RAW),
    ),
    "a body for /generate": ({"input_ids": [1], "sampling_params": BASIC}, SGLANG, FULL, TEMPERED),
    "a body with no sampling_params": ({"input_ids": [1], "return_logprob": True}, SGLANG, RAW, RAW),
    "slime's body": (
        {"text": "a", "sampling_params": {**BASIC, "custom_params": {"return_top_p_token_ids": True}}},
        *("slime's SGLang", FULL, FULL),
    ),
}


@pytest.mark.parametrize(("source", "name", "drawn", "reported"), SENT.values(), ids=SENT)
def test_what_each_trainer_sends(source, name, drawn, reported):
    config = load_sampling(source)
    assert (config.engine, numbers(config.drawn), numbers(config.reported)) == (name, drawn, reported)
    assert not config.edits
    assert not noted(config, "is assumed")


def test_sglang_measures_top_p_on_the_whole_row():
    drawn = load_sampling({"backend": "sglang", "top_k": 3, "top_p": 0.75}).drawn
    assert first_logprob(Q, drawn) == pytest.approx(-0.811, abs=1e-3)


def test_slime_reports_over_the_kept_set_with_ties_cut():
    config = load_sampling(argparse.Namespace(rollout_top_p=0.6))
    assert first_logprob(Q, config.reported) == pytest.approx(-0.560, abs=1e-3)
    assert (config.drawn.keep_top_p_ties, config.reported.keep_top_p_ties) == (True, False)
    assert load_sampling({"rollout_top_p": 0.6}, engine_kind="sglang").reported == config.reported


def test_trls_async_trainer_uses_vllm():
    config = load_sampling({"num_generations": 8, "max_staleness": 4, "top_p": 0.8, "min_p": 0.15})
    row = [0.5, 0.25, 0.1, 0.05, 0.05, 0.05]
    assert first_logprob(row, config.reported) == pytest.approx(-0.405, abs=1e-3)


def test_sglangs_edits_run_in_its_own_order():
    worker = SamplingLogprobsMixin()
    edits = {"repetition_penalty": 2, "frequency_penalty": 0.5, "logit_bias": {1: 1}}
    worker.cfg = {"generation": {"backend": "sglang", **edits}}
    ids, mask = torch.tensor([[0, 1, 1]]), torch.tensor([[0, 1, 1]])
    out = worker.compute_logprobs(torch.full((1, 3, 3), 2.0), ids, token_mask=mask, backend="torch")
    assert out.logprobs[0, 2].item() == pytest.approx(1.75 - math.log(2 * math.e**2 + math.e**1.75))


@pytest.mark.parametrize(
    ("source", "kept"),
    [
        ({"backend": "sglang", **BASIC}, True),
        ({"backend": "sglang", "sampling_seed": 0, **BASIC}, False),
        (verl(name="sglang", engine_kwargs={"sglang": {"sampling_backend": "pytorch"}}), False),
        ({"rollout_top_k": 20, "sglang_enable_deterministic_inference": True}, False),
    ],
)
def test_sglangs_ties_follow_its_sampling_backend(source, kept):
    drawn = load_sampling(source).drawn
    assert (drawn.keep_top_k_ties, drawn.keep_top_p_ties, drawn.top_p_first) == (kept, kept, True)


def test_sglang_before_version_1():
    source = {"backend": "sglang", "top_k": 3, "top_p": 0.75, "min_p": 0.1}

    def drawn(version, **changes):
        return load_sampling(source | changes, engine_version=version).drawn

    top_k_first, whole_row = (pytest.approx(math.log(0.4 / mass), abs=1e-5) for mass in (0.7, 0.9))
    assert first_logprob(Q, drawn("0.5.23")) == top_k_first
    for other in drawn("1.0.1"), drawn("0.5.23", min_p=0), drawn("0.5.23", sampling_backend="pytorch"):
        assert first_logprob(Q, other) == whole_row
    assert [drawn(v, sampling_seed=0).keep_top_k_ties for v in ("0.5.23", "1.0.1")] == [True, False]
    assert noted(load_sampling(source), "taken to be version 1.0")
    assert not noted(load_sampling(source, engine_version="1.0.1"), "taken to be version 1.0")
    assert not noted(load_sampling(source | {"min_p": 0}), "taken to be version 1.0")


def test_sglangs_temperature(monkeypatch):
    def reported(**settings):
        return load_sampling({"backend": "sglang", **settings}).reported

    assert reported(temperature=0.001) == Sampling(temperature=0.001)
    assert reported(temperature=1e-7) == Sampling(temperature=0)
    assert reported(temperature=0.7, top_k=1) == Sampling()
    monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", "1")
    config = load_sampling({"backend": "sglang", "temperature": 0.7})
    assert (config.reported, config.reports_edits) == (Sampling(), True)


def test_tensorrt_llm_is_greedy_unless_told_otherwise():
    assert load_sampling({}, engine_kind="trtllm").drawn.temperature == 0
    assert load_sampling({"top_k": 5}, engine_kind="trtllm").drawn.temperature == 1


def test_a_server_never_sees_a_penalty_in_a_config_that_was_made_from_the_models(tmp_path):
    defaults = '{"_from_model_config": true, "presence_penalty": 1.5, "repetition_penalty": 1.1}'
    (tmp_path / "generation_config.json").write_text(defaults)
    edits = load_sampling({"prompt": "a"}, engine_version="0.35.0", model=tmp_path).edits
    assert (edits.presence_penalty, edits.repetition_penalty) == (0, 1.1)


def test_version_boundaries(checkpoint):
    def edits(source, version):
        return load_sampling(source, engine_version=version, model=checkpoint).edits

    assert [edits({"prompt": "a"}, v).presence_penalty for v in ("0.30.2", "0.31.0")] == [0, 1.5]
    words = {"bad_words": [[1]]}
    assert [edits({"prompt": "a", **words}, v).bad_words for v in ("0.25.1", "0.26.0")] == [(), ((1,),)]
    assert edits({"messages": [], **words}, "0.25.1").bad_words == ((1,),)
    penalty = {"backend": "sglang", "repetition_penalty": 1.2}
    assert [edits(penalty, v).repetition_penalty for v in ("0.5.9", "1.0.1")] == [1, 1.2]


def test_only_sglangs_chat_route_fills_from_the_checkpoint(checkpoint):
    bodies = {"messages": []}, {"prompt": "a"}, {"input_ids": [1], "sampling_params": {}}
    configs = (load_sampling(body, engine_kind="sglang", model=checkpoint) for body in bodies)
    assert [config.drawn.top_k for config in configs] == [2, None, None]


def test_areal_leaves_the_repetition_penalty_to_vllms_server(checkpoint):
    on_vllm = areal("vllm:d4", frequency_penalty=0.5)
    assert noted(load_sampling(on_vllm), "gconfig.frequency_penalty is not applied")
    assert noted(load_sampling(on_vllm | {"actor": {"path": "on/the-hub"}}), "fill min_p, repetition_penalty")
    assert load_sampling(on_vllm | {"actor": {"path": str(checkpoint)}}).edits == Edits(
        repetition_penalty=1.05
    )
    on_sglang = load_sampling(areal("sglang:d4", frequency_penalty=0.5), model=checkpoint)
    assert on_sglang.edits == Edits(frequency_penalty=0.5, order="sglang")


@pytest.mark.parametrize("source", [skyrl(), openrlhf("off")], ids=["SkyRL", "OpenRLHF"])
def test_trainers_that_always_ask_for_one_token(source, checkpoint):
    assert noted(load_sampling(source), "masks the end of text")
    assert load_sampling(source, model=checkpoint).edits == Edits(min_tokens=1, stop_token_ids=(3,))


def test_skyrls_additional_kwargs_add_and_do_not_override():
    config = load_sampling(skyrl(additional_kwargs={"top_p": 0.5, "repetition_penalty": 1.2}))
    assert (config.drawn.top_p, config.edits.repetition_penalty) == (None, 1.2)
    assert noted(config, "additional_kwargs.top_p is not applied")


def test_the_engine_given_decides_what_the_trainer_sends(monkeypatch):
    monkeypatch.setenv("TLLM_USE_TORCHSAMPLER", "1")
    config = load_sampling(verl(name="???"), engine_kind="trtllm")
    assert numbers(config.reported) == RAW
    assert not noted(config, "tokenizer's length")
    assert noted(load_sampling(verl(name="vllm")), "tokenizer's length")


@pytest.mark.parametrize(
    ("source", "drawn"),
    [
        ({"policy": {"generation": {**BASIC, "do_sample": True, "min_p": 0.1}}}, FULL),
        ({"policy": {"generation": {**BASIC, "do_sample": False}}}, (0, None, None, None)),
        ({"rollout_temperature": 0.7}, TEMPERED),
        ({"rl_default_temperature": 0.7}, TEMPERED),
        (roll("vllm"), ROLLS),
    ],
)
def test_transformers_in_place_of_the_trainers_engine_gets_the_trainers_settings(source, drawn):
    assert numbers(load_sampling(source, engine_kind="transformers").drawn) == drawn


@pytest.mark.parametrize(
    "source",
    [
        {"train": {"source": "data.jsonl"}, **BASIC},
        {"orchestrator": {"batch_size": 8}, **BASIC},
        {"use_vlm": True, **BASIC},
        {"input_ids": [1], "sampling_params": {"max_tokens": 8, **BASIC}},
        {"allocation_mode": "d4p1t1", "gconfig": BASIC},
    ],
)
def test_a_stray_key_does_not_identify_a_trainer_or_an_engine(source):
    config = load_sampling(source)
    assert (config.engine, numbers(config.drawn)) == (V1, FULL)
    assert noted(config, "is assumed")


def test_a_setting_deeper_in_the_section_is_noted_unless_it_is_for_validation():
    config = load_sampling({"generation": {"top_k": 5, "sampling": {"top_p": 0.9}, "val": {"top_p": 0.1}}})
    assert config.drawn.top_p is None
    assert noted(config, "not read where they stand: generation.sampling.top_p. ")


@pytest.mark.parametrize("settings", [{}, BASIC])
def test_a_tools_parameter_is_not_a_setting(settings):
    tool = {"function": {"parameters": {"properties": {"temperature": {"type": "number"}}}}}
    assert not noted(load_sampling({"messages": [], "tools": [tool], **settings}), "properties")


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ({"response_length": 8, "sampler": {"args": BASIC}}, "sampler.args.temperature, sampler.args.top_k"),
        ({"n_samples": 4, "gen_top_p": 0.9}, "gen_top_p"),
        ({"backend": "vllm", "stages": [{"topK": 5}]}, "stages[0].topK"),
        ({"rollout": BASIC}, "rollout.temperature"),
        ({"generation": {"backend": "vllm", "sampling": BASIC}}, "generation.sampling.temperature"),
        ({"num_generations": 8, "grpo": argparse.Namespace(top_p=0.9)}, "grpo.top_p"),
        (OmegaConf.create({"a": {"b": "${nothing}", "top_p": 0.9}}), "a.top_p"),
        ({"orchestrator": {"batch_size": 8, "sampling": BASIC}}, "orchestrator.sampling.temperature"),
        (
            {"train": {"sampling": {"temperature": 1}, "source": [{}, {"sampling": {"temperature": 0.5}}]}},
            "train.source[1].sampling.temperature overrides",
        ),
        ({"policy": {"generation": None}}, "has no sampling settings"),
        ({"generator": {"n_samples_per_prompt": 8, "sampling_params": "greedy"}}, "has no sampling settings"),
        (areal("sglagn:d4"), "rollout.backend is 'sglagn:d4'"),
        ({"rlhf_type": "dpo"}, "rlhf_type is 'dpo'"),
        (roll("megatron_infer"), "strategy_name is 'megatron_infer'"),
        ({"text": "a", "sampling_params": {}, "custom_logit_processor": "f"}, "custom_logit_processor"),
    ],
)
def test_what_would_be_a_guess_is_an_error_that_names_the_keys(source, keys):
    with pytest.raises(ValueError, match=re.escape(keys)):
        load_sampling(source)


@pytest.mark.parametrize(
    "source",
    [BASIC, {"sampling_params": BASIC}, verl(name="???"), {"gconfig": BASIC}, {"num_generations": 8}],
)
def test_an_assumed_engine_is_noted(source):
    assert noted(load_sampling(source), "is assumed")
    assert not noted(load_sampling(source, engine_kind="v1"), "is assumed")


def test_the_mixin_warns_once_of_what_is_assumed_or_not_applied():
    worker = SamplingLogprobsMixin()
    worker.cfg = {"generation": {"colocated": {}, "min_p": 0.1}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for distribution in ("drawn", "reported", "drawn"):
            logits, ids = torch.zeros(1, 2, 4), torch.tensor([[0, 1]])
            worker.compute_logprobs(logits, ids, distribution=distribution, backend="torch")
    assert [str(one.message).split(",")[0] for one in caught] == [
        "min_p is not applied",
        "No engine is named",
    ]
