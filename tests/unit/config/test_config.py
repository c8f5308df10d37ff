"""`load_sampling` on each trainer's spelling, each engine's behaviour, and bad input."""

import argparse
import dataclasses
import json
import pickle
import re

import pytest
import torch
from omegaconf import OmegaConf

from nemo_logprobs import Sampling, token_logprobs
from nemo_logprobs.edits import Edits
from nemo_logprobs.policy import load_sampling

BASIC = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
PROCESSED = {"logprobs_mode": "processed_logprobs"}
RAW = (1.0, None, None, None)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.delenv("NRL_VLLM_USE_V1", raising=False)
    monkeypatch.delenv("VLLM_USE_FLASHINFER_SAMPLER", raising=False)


@pytest.fixture
def checkpoint(tmp_path):
    """Its tokenizer spells "a" and "b" differently after a space, and "c" with one more token."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    words = ["a", " a", "b", " b", "c", " ", "<end>"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(" ?[ab]|c| "), "isolated")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    (tmp_path / "generation_config.json").write_text(
        '{"top_k": 2, "temperature": 0.6, "eos_token_id": [8, 9]}'
    )
    return tmp_path


def numbers(sampling):
    return sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p


def prefixed(prefix, settings):
    return {prefix + name: value for name, value in settings.items()}


class Params:
    """Like vLLM's SamplingParams, it has slots and no __dict__."""

    __slots__ = ("_all_stop_token_ids", "bad_words", "structured_outputs", "temperature", "top_k", "top_p")

    def __init__(self, **given):
        for name in self.__slots__:
            setattr(self, name, given.get(name))


FULL, TEMPERED = (0.7, 20, 0.9, None), (0.7, None, None, None)
NEMO = {"backend": "vllm", **BASIC, "val_temperature": 0.0, "val_top_p": 1.0, "max_new_tokens": 5}
VERL = {"name": "vllm", **BASIC, "do_sample": True, "val_kwargs": {"temperature": 0}}


@pytest.mark.parametrize(
    ("source", "name", "reported"),
    [
        (BASIC, "vLLM V1", RAW),
        (Params(**BASIC), "vLLM V1", RAW),
        ({"policy": {"generation": NEMO}}, "vLLM V1", RAW),
        ({"generation": {**NEMO, "vllm_cfg": PROCESSED}}, "vLLM V1", FULL),
        ({"generation": NEMO, **PROCESSED}, "vLLM V1", FULL),
        ({"generation": NEMO, "engine_kind": "v0", "bad_words": None}, "vLLM V0", FULL),
        ({"messages": [], "tool_choice": "auto", **BASIC}, "vLLM V1", RAW),
        (OmegaConf.create({**NEMO, "x": "???", "vllm_kwargs": PROCESSED}), "vLLM V1", FULL),
        ({**NEMO, "backend": "dynamo"}, "vLLM V1", FULL),
        ({**NEMO, "backend": "megatron", "vllm_cfg": {"logprobs_mode": "raw_logprobs"}}, "Megatron", FULL),
        ({**NEMO, "backend": "sglang"}, "SGLang", TEMPERED),
        ({"actor_rollout_ref": {"rollout": VERL}}, "vLLM V1", FULL),
        (OmegaConf.create({**VERL, "name": "???", "logprobs_mode": "raw_logprobs"}), "vLLM V1", RAW),
        (
            argparse.Namespace(**prefixed("rollout_", BASIC), rl_default_top_k=-1, min_lr=0),
            "slime's SGLang",
            FULL,
        ),
        (argparse.Namespace(**prefixed("rl_default_", BASIC)), "Megatron", RAW),
        ({**BASIC, "use_vllm": True}, "vLLM V1", FULL),
        ({**BASIC, "top_k": 3, "generation_kwargs": {"top_k": 20}}, "transformers", FULL),
        ({**BASIC, "top_k": 3, "generation_kwargs": '{"top_k": 20}'}, "transformers", FULL),
        ({"messages": [], "temperature": 0.7, "top_p": 0.9, "extra_body": {"top_k": 20}}, "vLLM V1", RAW),
        ({"gconfig": {**BASIC, "greedy": False}}, "vLLM V1", RAW),
        ({"sampling_params": BASIC, "engine_kind": "v0", "logprobs": [-1.0]}, "vLLM V0", FULL),
        ({" Temperature": "0.7", "TOP_K": " 20.0 ", "Top_P": "9e-1", "Engine_Kind": "V0"}, "vLLM V0", FULL),
    ],
)
def test_each_trainers_spelling(source, name, reported):
    config = load_sampling(source)
    assert (config.engine, numbers(config.drawn), numbers(config.reported)) == (name, FULL, reported)
    assert any("leave out" in note for note in config.notes) == (reported != FULL)
    assert pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize(
    "source",
    [
        {},
        {"seed": 1},
        *({"top_k": off, "top_p": 1, "min_p": 0} for off in (None, "None", 0, -1, 100000000)),
        {"rl_default_top_k": -1, "rl_default_top_p": 0},
        {"num_generations": 8},
        {
            "logit_bias": {},
            "bad_words": [],
            "use_beam_search": False,
            "logits_processors": [],
            "typical_p": 1,
        },
    ],
)
def test_each_spelling_of_off(source):
    config = load_sampling(source)
    assert (numbers(config.drawn), config.edits) == (RAW, Edits())
    assert [note for note in config.notes if "is assumed" not in note] == []


@pytest.mark.parametrize(
    "given",
    [
        {"temperature": 3.0},
        {"temperature": 0.8, "top_k": 0, "top_p": 0.8, "min_p": 0.05},
        {"temperature": 0.005, "top_k": 4, "top_p": 0.99},
        {"temperature": 0.5, "top_k": 3, "do_sample": False},
    ],
)
def test_a_generation_config_gives_the_distribution_that_transformers_draws_from(given):
    from transformers import GenerationConfig, GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 80, "initializer_range": 0.5}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).eval()
    outputs = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    generation = GenerationConfig(**{"do_sample": True, **given}, **outputs, max_new_tokens=1)
    out = model.generate(torch.arange(80)[:, None], generation)
    tokens, scores = out.sequences[:, 1], out.scores[0]

    ours = token_logprobs(out.logits[0], tokens, load_sampling(generation).reported, backend="torch")
    assert torch.equal(ours.num_kept.long(), scores.isfinite().sum(1))
    torch.testing.assert_close(ours.logprobs, scores.log_softmax(1)[range(80), tokens], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "version", "mode", "reported", "reports_edits", "flags"),
    [
        ("v0", None, None, FULL, True, (True, True)),
        ("v0", "0.9.2", "raw_logprobs", FULL, True, (True, True)),
        (None, "0.7.3", None, FULL, True, (True, True)),
        (None, "0.8.0", None, RAW, False, (True, False)),
        ("v1", "0.9.2", "processed_logprobs", RAW, False, (True, False)),
        ("v1", "0.10.1.1", "processed_logprobs", RAW, True, (True, False)),
        ("v1", "0.10.2rc1", "processed_logprobs", FULL, True, (True, False)),
        (None, "0.16.0", "processed_logprobs", FULL, True, (True, False)),
        (None, "v0.17", "processed_logprobs", FULL, True, (False, False)),
    ],
)
def test_each_engines_behaviour(kind, version, mode, reported, reports_edits, flags):
    config = load_sampling(BASIC, engine_kind=kind, engine_version=version, logprobs_mode=mode)
    assert (numbers(config.reported), config.reports_edits) == (reported, reports_edits)
    assert (config.drawn.keep_top_k_ties, config.drawn.min_p_last) == flags


def test_a_tie_rule_in_the_config_overrides_the_engines():
    assert load_sampling({**BASIC, "keep_top_k_ties": True}, engine_version="0.35.0").drawn == Sampling(
        **BASIC
    )


def test_the_kind_is_the_argument_then_the_environment(monkeypatch):
    monkeypatch.setenv("NRL_VLLM_USE_V1", "0")
    config = load_sampling(NEMO)
    assert (config.engine, config.origins["engine"]) == ("vLLM V0", "NRL_VLLM_USE_V1")
    assert load_sampling(NEMO, engine_kind="v1").engine == "vLLM V1"
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "1")
    assert numbers(load_sampling(NEMO).reported) == TEMPERED
    monkeypatch.setenv("NRL_VLLM_USE_V1", "true")
    with pytest.raises(ValueError, match="NRL_VLLM_USE_V1 is 'true'"):
        load_sampling(NEMO)


def test_only_v0_rounds_its_parameters():
    source = {"top_p": 0.9, "repetition_penalty": 1.1, "vllm_cfg": {"precision": "bfloat16"}}
    config = load_sampling(source, engine_kind="v0")
    assert (config.drawn.top_p, config.edits.repetition_penalty) == (0.8984375, 1.1015625)
    assert any("0.8984375" in note for note in config.notes)
    assert load_sampling(source, engine_kind="v0", dtype=torch.float16).drawn.top_p == 0.89990234375
    assert load_sampling(source, engine_kind="v1").drawn.top_p == 0.9
    assert "Give the dtype" in load_sampling(BASIC, engine_kind="v0").notes[0]


def test_a_tiny_temperature_is_raised_with_a_note():
    config = load_sampling({"temperature": 0.001}, engine_kind="v1", **PROCESSED)
    assert config.reported.temperature == 0.01
    assert config.notes == ("temperature is 0.001, which becomes 0.01: vLLM V1 goes no lower.",)


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"do_sample": False}, {"greedy": True}])
def test_greedy_clears_the_filters(greedy):
    assert numbers(load_sampling(BASIC | greedy).drawn) == (0, None, None, None)


def test_the_checkpoint_fills_what_a_request_omits(checkpoint):
    request = {"prompt": "a", "temperature": 0.7, "top_k": None, "model": str(checkpoint)}
    for config in (load_sampling(request), load_sampling({"temperature": 0.7}, model=checkpoint)):
        assert numbers(config.drawn) == (0.7, 2, None, None)
        assert config.origins["top_k"] == f"top_k in {checkpoint / 'generation_config.json'}"
    assert load_sampling(request, engine_version="0.7.3").drawn.top_k is None
    for offline in (Params(temperature=0.7), {"sampling_params": {}}, {"generation": {"temperature": 0.7}}):
        assert load_sampling(offline, model=checkpoint).drawn.top_k is None


def test_edits(checkpoint):
    source = {
        "repetition_penalty": 1.2,
        "presence_penalty": "0.3",
        "frequency_penalty": -0.2,
        "logit_bias": {"7": 150, "3": -1},
        "allowed_token_ids": [5, 3, 7],
        "bad_words": [" a", "ab", "c", [4, 4]],
        "min_tokens": 2,
        "stop_token_ids": [5],
    }
    expected = Edits(
        repetition_penalty=1.2,
        presence_penalty=0.3,
        frequency_penalty=-0.2,
        logit_bias=((3, -1.0), (7, 150.0)),
        allowed_token_ids=(3, 5, 7),
        bad_words=((0,), (1,), (0, 2), (1, 2), (4,), (4, 4)),
        min_tokens=2,
        stop_token_ids=(5, 6, 8, 9),
    )
    assert load_sampling(source, model=checkpoint).edits == expected
    served = load_sampling(source | {"prompt": "a"}, model=checkpoint)
    assert served.edits == dataclasses.replace(expected, logit_bias=((3, -1.0), (7, 100.0)))
    assert any("clamps" in note for note in served.notes)


def test_a_checkpoint_by_name():
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    edits = load_sampling({"model_name": name, "bad_words": ["the cat"], "min_tokens": 1}).edits
    assert [tokenizer.decode(word) for word in edits.bad_words] == ["the cat", " the cat"]
    assert edits.stop_token_ids == (tokenizer.eos_token_id,)


def test_edits_under_other_names_need_no_checkpoint():
    source = {"do_sample": True, "suppress_tokens": [4, 3], "min_new_tokens": 2, "eos_token_id": 1}
    assert load_sampling(source).edits == Edits(bad_words=((3,), (4,)), min_tokens=2, stop_token_ids=(1,))
    assert load_sampling({"bad_words": ["a"], "_bad_words_token_ids": [[0], [1]]}).edits.bad_words == (
        (0,),
        (1,),
    )


def test_an_unknown_key_is_noted():
    assert "mirostat" in load_sampling(BASIC | {"mirostat": 2}).notes[0]


BAD = [
    ({"temprature": 0.7}, "temprature", "meant temperature"),
    ({"temp": 0.7}, "temp", "meant temperature"),
    ({"generation": {**NEMO, "topk": 5}}, "generation.topk", "meant top_k"),
    ({"top-p": 0.5}, "top-p", "meant top_p"),
    ({"num_generations": 8, "use_vlm": True}, "use_vlm", "meant use_vllm"),
    ({"rollout_top_k": 5, "rollout_topp": 0.5}, "rollout_topp", "meant rollout_top_p"),
    ({"vllm_cfg": {"logprob_mode": "raw_logprobs"}}, "vllm_cfg.logprob_mode", "meant logprobs_mode"),
    ({"sampling_params": {"mirostat": 2}}, "sampling_params.mirostat", "might change"),
    *(({"temperature": bad}, "temperature", "must be") for bad in (-1, "nan", "0,7", True, [0.7])),
    *(({"top_p": bad}, "top_p", "(0, 1]") for bad in (0, 90, "90%")),
    *(({"top_k": bad}, "top_k", "positive integer") for bad in (-2, 2.5, 10**400)),
    ({"top_k": "???"}, "top_k", "Give it a value"),
    ({"min_p": 1.5}, "min_p", "[0, 1]"),
    ({"repetition_penalty": 0}, "repetition_penalty", "positive"),
    ({"presence_penalty": 3}, "presence_penalty", "[-2, 2]"),
    ({"logit_bias": {"cat": 1}}, "logit_bias", "token ids"),
    ({"allowed_token_ids": []}, "allowed_token_ids", "at least one"),
    ({"bad_words": ["a"]}, "bad_words", "tokenizer"),
    ({"min_tokens": 3}, "min_tokens", "eos_token_id"),
    ({"temperature": 0.7, "rollout_temperature": 0.8}, "rollout_temperature", "same setting"),
    ({"min_tokens": 1, "min_new_tokens": 2}, "min_new_tokens", "same setting"),
    ({"top_p": 0.5, "generation": NEMO}, "generation.top_p", "same setting"),
    ({"min_p": 0.5, "generation": NEMO}, "min_p", "Move it to generation.min_p"),
    ({"min_tokens": 2, "generation": NEMO}, "min_tokens", "Move it to generation.min_tokens"),
    ({"messages": [], "tool_choice": "required"}, "tool_choice", "cannot be reproduced"),
    ({"generation": NEMO, "gconfig": BASIC}, "gconfig", "Pass the section"),
    ({"generation": {"backend": "tgi"}}, "generation.backend", "unknown engine"),
    ({"engine_kind": "v0", "engine_version": "0.11.0"}, "engine_version", "no V0"),
    ({"engine_version": 0.1}, "engine_version", "as text"),
    ({"logprobs_mode": "raw_logits"}, "logprobs_mode", "not logprobs"),
    ({"engine_kind": "v0", "top_p": 0.5, "dtype": "int8"}, "dtype", "bfloat16"),
    ({"structured_outputs": {"regex": "a+"}}, "structured_outputs", "cannot be reproduced"),
    ({"logits_processors": ["mine"]}, "logits_processors", "cannot be reproduced"),
    ({"use_beam_search": True}, "use_beam_search", "cannot be reproduced"),
    ({"do_sample": True, "num_beams": 4}, "num_beams", "cannot be reproduced"),
    ({"thinking_token_budget": 0}, "thinking_token_budget", "cannot be reproduced"),
    ({"generation_kwargs": {"typical_p": 0.5}}, "generation_kwargs.typical_p", "cannot be reproduced"),
    ({"backend": "sglang", "bad_words": [[1]]}, "bad_words", "reproduced for SGLang"),
    ({"backend": "sglang", "sampling_backend": "ascend", "top_k": 5}, "sampling_backend", "flashinfer"),
    ({"lr": 0.1}, "top_k", "no sampling settings"),
    ({"model_name": "m", "lr": 0.1, "generation": None}, "top_k", "no sampling settings"),
]


@pytest.mark.parametrize(("source", "key", "reason"), BAD, ids=[key for _, key, _ in BAD])
def test_bad_settings_are_refused_by_key_and_file(source, key, reason, tmp_path):
    file = tmp_path / "run.json"
    file.write_text(json.dumps(source))
    for given in (source, file):
        with pytest.raises(ValueError, match=re.escape(reason)) as raised:
            load_sampling(given)
        assert key in str(raised.value).replace(str(file), "")
    assert str(file) in str(raised.value)


@pytest.mark.parametrize("keyword", ["engine_kind", "engine_version", "logprobs_mode", "dtype", "model"])
def test_bad_arguments_are_refused_by_name(keyword):
    with pytest.raises(ValueError, match=f"the {keyword} argument"):
        load_sampling(BASIC, **{keyword: "/no/such/thing"})


def test_a_checkpoints_own_unsupported_default_is_refused(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"no_repeat_ngram_size": 3}')
    with pytest.raises(ValueError, match=r"no_repeat_ngram_size in .*generation_config\.json"):
        load_sampling({"do_sample": True}, model=tmp_path)
    assert not load_sampling({"do_sample": True, "no_repeat_ngram_size": 0}, model=tmp_path).edits
    assert not load_sampling(BASIC, model=tmp_path).edits  # vLLM doesn't read that key
