"""The one table of trainers: where each keeps its sampling settings, and what it sends to its engine.

Paths are dotted. Those of `keys` start at the sampling section or, after "/", at the root.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from .values import flag, is_null, word


class Key(NamedTuple):
    """A key that states one of our settings in the trainer's own terms."""

    name: str
    translate: Callable[[Any], Any]  # its value, even null, to ours. It may raise ValueError
    expected: str = "true or false"
    is_fallback: bool = False  # it counts only if no earlier key states the setting


@dataclass(frozen=True, kw_only=True)
class Route:
    """What a trainer does with one engine alone."""

    keys: Mapping[str, str | Key] = field(default_factory=dict)  # a later one overrides an earlier
    defaults: Mapping[str, Any] = field(default_factory=dict)
    sends: tuple[str, ...] = ()  # beyond the trainer's `sends`
    served: bool = False  # it posts to vLLM's OpenAI routes, which fill what it omits from the checkpoint
    note: str = ""


@dataclass(frozen=True, eq=False)
class Trainer:
    """One layout of a config.

    Each of `signs` and `marks` is a test for keys: "a b.c !d" holds if there are a and b.c, and no d.
    """

    name: str
    sections: tuple[str, ...] = ()  # where a whole config holds its sampling section. The first found is read
    signs: tuple[str, ...] = ()  # what identifies a whole config, if the section's path doesn't
    marks: tuple[str, ...] = ()  # what identifies a config that has its settings at the top level
    prefix: str = ""  # of each setting's name, as in rollout_top_p
    keys: Mapping[str, str | Key] = field(default_factory=dict)  # further settings: a path, and our name
    defaults: Mapping[str, Any] = field(default_factory=dict)
    sends: tuple[str, ...] | None = None  # all that it passes to every engine; None for whatever it is given
    routes: Mapping[str, Route] = field(default_factory=dict)  # by engine: "vllm", "sglang", "transformers"
    extras: str = ""  # a subsection that goes to the engine as it is
    extras_override: bool = True  # or else they only add to what the trainer sends
    assumes: str = ""  # the engine if no key names it, where the trainer might be using another
    for_assumed: tuple[str, ...] = ()  # subsections that are for that engine alone, and so name it
    unrelated: str = ""  # a pattern for the paths of sampling keys that are not the policy's rollouts'
    overrides: str = ""  # the same, for those that change some rollouts' settings. They are refused
    null_is_unset: bool = False  # null means the default, and does not turn a filter off
    unknown_keys: Literal["its own", "noted", "refused"] = "its own"
    fills: bool = False  # the checkpoint's generation_config.json fills what it omits
    endpoint: Literal["chat", "completions", "either"] | None = None  # for a request to an OpenAI route

    def route(self, engine: str) -> Route:
        """On transformers a trainer samples, with its own default for top-k, unless `routes` says more."""
        if engine == "transformers" and engine not in self.routes and self.sends is not None:
            defaults = {"do_sample": True, "top_k": self.defaults.get("top_k", 0)}
            return Route(sends=("do_sample",), defaults=defaults)
        return self.routes.get(engine, Route())

    @property
    def mode_key(self) -> str | None:
        """The path at which to set vLLM's logprobs_mode, if the trainer has one of its own."""
        keys = self.routes.get("vllm", Route()).keys
        return min((path for path in keys if path.endswith("logprobs_mode")), key=len, default=None)


# The table.

_BASIC = ("temperature", "top_k", "top_p")
_PROCESSED = {"logprobs_mode": "processed_logprobs"}
_SGLANG_ARGUMENTS = ("sampling_backend", "enable_deterministic_inference")


def _under(path: str, *names: str) -> dict[str, str | Key]:
    """Keys that have our names, after this prefix."""
    return {path + name: name for name in names}


def _vllm_arguments(path: str) -> dict[str, str | Key]:
    return _under(path, "logprobs_mode", "logits_processors")


def _switch(name: str, on: str, off: str | None) -> Key:
    """A flag that chooses between two values of a setting."""
    return Key(name, lambda given: None if is_null(given) else on if flag(given) else off)


def _one_of(name: str, choices: dict[str, str | None], why: str = "") -> Key:
    def translate(given: Any) -> str | None:
        if not is_null(given) and word(given) not in choices:
            raise ValueError
        return choices.get(word(given))

    return Key(name, translate, f"one of {', '.join(choices)}{why}")


def _allocated_engine(given: Any) -> str | None:
    """AReaL's sglang:d4p1t1. An allocation_mode may name no engine, as in d4p1t1."""
    match = re.search("sglang|vllm", word(given))
    return match[0] if match else None


def _rollout_engine(given: Any) -> str | None:
    return None if is_null(given) else _allocated_engine(given) or word(given)


_ALLOCATION = "an engine and its layout, such as sglang:d4p1t1"
_USE_VLLM = _switch("backend", "v1", "transformers")._replace(is_fallback=True)
_TRL_ROUTES = {"transformers": Route(defaults={"do_sample": True})}
_NEMO_MARKS = (
    *("colocated", "sglang_cfg", "trtllm_cfg", "mcore_generation_config", "vllm_cfg.async_engine"),
    *("vllm_cfg.tensor_parallel_size", "vllm_cfg.gpu_memory_utilization"),
)

NEMO_RL = Trainer(
    "NeMo RL",
    sections=("policy.generation", "generation"),
    signs=("policy.generation", *(f"generation.{mark}" for mark in _NEMO_MARKS)),
    marks=_NEMO_MARKS,
    keys={"model_name": "model", "/policy.model_name": "model"},
    sends=_BASIC,
    routes={
        "vllm": Route(
            keys={
                **_vllm_arguments("vllm_kwargs."),
                "vllm_cfg.logprobs_mode": "logprobs_mode",
                "vllm_cfg.precision": "dtype",
            },
            sends=("bad_words",),
        ),
    },
    assumes="vllm",
    for_assumed=("vllm_cfg", "vllm_kwargs"),
)
VERL = Trainer(
    "verl",
    sections=("actor_rollout_ref.rollout",),
    marks=(
        *("val_kwargs", "engine_kwargs.vllm", "engine_kwargs.sglang", "calculate_log_probs"),
        *("name engine_kwargs", "name response_length", "name tensor_model_parallel_size"),
        "response_length do_sample",
    ),
    keys={"name": "backend", "/actor_rollout_ref.model.path": "model"},
    defaults={"temperature": 1.0, "top_k": -1},
    sends=_BASIC,
    routes={
        "vllm": Route(
            keys={
                # Null is not passed on, which leaves vLLM's own default.
                "logprobs_mode": Key("logprobs_mode", lambda mode: "raw_logprobs" if is_null(mode) else mode),
                **_vllm_arguments("engine_kwargs.vllm."),
            },
            defaults=_PROCESSED,
            note="verl has vLLM mask the ids beyond the tokenizer's length, and a vision model's "
            "placeholders. Score with vocab_size=len(tokenizer) to mask the first kind.",
        ),
        "sglang": Route(keys=_under("engine_kwargs.sglang.", *_SGLANG_ARGUMENTS)),
        "trtllm": Route(
            keys=_under("engine_kwargs.trtllm.", "sampler_type"),
            defaults={"sampler_type": "by_environment"},
        ),
    },
    assumes="vllm",
    unrelated=r".*\b(val_kwargs|reward|reward_model)\.",
)
AREAL = Trainer(
    "AReaL",
    sections=("gconfig",),
    marks=("n_samples greedy", "n_samples lora_name"),
    keys={
        "/rollout.backend": Key("backend", _rollout_engine, _ALLOCATION, is_fallback=True),
        "/allocation_mode": Key("backend", _allocated_engine, _ALLOCATION, is_fallback=True),
        "/actor.path": "model",
    },
    defaults={"temperature": 1.0, "top_k": -1, "top_p": 1.0},
    sends=(*_BASIC, "greedy"),
    routes={
        "vllm": Route(served=True),
        "sglang": Route(keys=_under("/sglang.", "sampling_backend"), sends=("frequency_penalty",)),
    },
    assumes="vllm",
    unrelated=r"(eval_gconfig|actor|ref|critic)\.",
)


def _roll(worker: str, *fallbacks: str) -> Trainer:
    options = f"/{worker}.strategy_args.strategy_config."
    return Trainer(
        "ROLL",
        sections=(f"{worker}.generating_args", *fallbacks),
        keys={
            f"/{worker}.strategy_args.strategy_name": _one_of(
                "backend", {"vllm": "vllm", "sglang": "sglang", "hf_infer": "transformers"}
            ),
            f"/{worker}.model_args.dtype": "dtype",
            "/pretrain": "model",
        },
        defaults={"temperature": 0.95, "top_k": 50, "top_p": 0.7},
        sends=(*_BASIC, "repetition_penalty"),
        routes={
            "vllm": Route(
                keys={
                    **_vllm_arguments(options),
                    f"{options}vllm_use_v1": _switch("engine_kind", "v1", "v0"),
                }
            ),
            "sglang": Route(keys=_under(options, *_SGLANG_ARGUMENTS)),
        },
        assumes="vllm",
        unrelated=r"(validation|val_env_manager|rewards?)\.",
    )


ROLL = _roll("actor_infer", "train_env_manager.generating_args")
ROLL_DISTILLATION = _roll("student_infer")  # on-policy distillation has it in place of actor_infer
PRIME_RL = Trainer(
    "prime-rl",
    sections=("orchestrator.train.sampling", "train.sampling"),
    signs=(
        *("orchestrator.train", "orchestrator.group_size", "orchestrator.batch_size"),
        *("train.source train.sampling", "train.source group_size", "train.source renderer"),
    ),
    keys={"/model.name": "model", "/orchestrator.model.name": "model"},
    defaults={"backend": "v1"},
    sends=("temperature",),
    routes={"vllm": Route(keys=_vllm_arguments("/inference.vllm."), defaults=_PROCESSED)},
    extras="extra_body",
    unrelated=r"(orchestrator\.)?eval\.",
    overrides=r"(orchestrator\.)?train\.source\[\d+\]\.sampling\.",
)
SKYRL = Trainer(
    "SkyRL",
    sections=("generator.sampling_params",),
    signs=(
        *("generator.inference_engine", "generator.n_samples_per_prompt", "generator trainer.policy"),
        *("generator.sampling_params.max_generate_length", "generator.sampling_params.additional_kwargs"),
    ),
    marks=("max_generate_length additional_kwargs",),
    keys={"/generator.inference_engine.backend": "backend", "/trainer.policy.model.path": "model"},
    defaults={"backend": "v1", "temperature": 1.0, "top_k": -1, "top_p": 1.0, "min_p": 0.0, "min_tokens": 1},
    sends=(*_BASIC, "min_p"),
    routes={"vllm": Route(keys=_vllm_arguments("/generator.inference_engine.engine_init_kwargs."))},
    extras="additional_kwargs",
    extras_override=False,
    unrelated=r"generator\.eval_sampling_params\.|trainer\.algorithm\.",
)
OPENRLHF = Trainer(
    "OpenRLHF",
    sections=("rollout",),
    signs=("rollout.n_samples_per_prompt", "rollout vllm.num_engines", "rollout algo.advantage"),
    keys={
        "/actor.model_name_or_path": "model",
        "/algo.advantage.is_correction_enable": _switch("logprobs_mode", "processed_logprobs", None),
        "/algo.advantage.is_correction_level": Key(
            "logprobs_mode",  # YAML reads a bare off as false
            lambda level: None if is_null(level) or word(level) in ("off", "false") else "processed_logprobs",
            "off, token or seq",
        ),
    },
    defaults={"backend": "v1", "min_tokens": 1},
    sends=("temperature", "top_p"),
    unrelated=r"eval\.",
)
SLIME = Trainer(
    "slime",
    marks=(*(f"rollout_{name}" for name in _BASIC), "rollout_max_response_len", "num_rollout hf_checkpoint"),
    prefix="rollout_",
    keys={"hf_checkpoint": "model", **_under("sglang_", *_SGLANG_ARGUMENTS)},
    defaults={"backend": "slime"},
    sends=_BASIC,
    unrelated="eval_",
)
MEGATRON_RL = Trainer(
    "Megatron RL",
    marks=tuple(f"rl_default_{name}" for name in _BASIC),
    prefix="rl_default_",
    keys={"rl_default_top_p": Key("top_p", lambda p: 1 if word(p) in ("0", "0.0") else p, "a number")},
    defaults={"backend": "megatron", "logprobs_mode": "raw_logprobs"},
    sends=_BASIC,
)
MS_SWIFT = Trainer(
    "ms-swift",
    marks=("rlhf_type",),
    keys={
        "rlhf_type": _one_of("backend", {"grpo": None, "gkd": None}, ", whose rollouts we can reproduce"),
        "use_vllm": _USE_VLLM,
    },
    defaults={"temperature": 0.9, "top_k": -1, **_PROCESSED},
    sends=(*_BASIC, "min_p", "repetition_penalty"),
    routes=_TRL_ROUTES,
    assumes="transformers",  # `swift rlhf` does, but `megatron rlhf` uses vLLM
    overrides=r"(train|rollout)\.",
)
TRL_ASYNC = Trainer(
    "TRL's async trainer",
    marks=(
        *("max_staleness !use_vllm num_generations", "weight_sync_steps !use_vllm"),
        *("rollout_worker_timeout !use_vllm", "vllm_server_base_url !use_vllm !vllm_mode"),
    ),
    keys={"model_name_or_path": "model"},
    defaults={"backend": "v1", **_PROCESSED},
    sends=(*_BASIC, "min_p"),
)
TRL = Trainer(
    "TRL",
    marks=("use_vllm", "num_generations", "generation_kwargs"),
    keys={"model_name_or_path": "model", "use_vllm": _USE_VLLM},
    defaults={"top_k": 0, **_PROCESSED},
    sends=(*_BASIC, "min_p", "repetition_penalty"),
    routes=_TRL_ROUTES,
    extras="generation_kwargs",
    assumes="transformers",
)

# What is sent to an engine, and not a trainer's config.
TRANSFORMERS = Trainer(
    "transformers",
    marks=("do_sample", "transformers_version", "_from_model_config"),
    defaults={"backend": "transformers"},
    null_is_unset=True,
    fills=True,
)
SGLANG_REQUEST = Trainer(
    "a request to SGLang",
    sections=("sampling_params",),
    signs=(
        *("input_ids return_logprob", "return_logprob sampling_params"),
        "input_ids sampling_params !sampling_params.max_tokens",  # that name is vLLM's alone
        "text sampling_params !sampling_params.max_tokens !prompt_token_ids !token_ids",
    ),
    marks=("stop_strs stop_regex_strs",),  # its SamplingParams
    keys={
        **_under("/", "custom_logit_processor", "dtype", "model", "eos_token_id"),
        "custom_params.return_top_p_token_ids": _switch("backend", "slime", None),
    },
    defaults={"backend": "sglang"},
    unknown_keys="refused",
)
SAMPLING_PARAMS = Trainer(
    "a sampling_params section",
    sections=("sampling_params",),
    keys=_under("/", "dtype", "model", "eos_token_id"),
    assumes="vllm",
    unknown_keys="refused",
)
VLLM_PARAMS = Trainer(
    "vLLM's SamplingParams",
    marks=("_all_stop_token_ids",),
    defaults={"backend": "vllm"},
    unknown_keys="refused",
)
PLAIN = Trainer("a mapping with vLLM's names", assumes="vllm", unknown_keys="noted", fills=True)
REQUEST = replace(
    PLAIN,
    name="a request",
    marks=("extra_body",),
    extras="extra_body",
    null_is_unset=True,
    endpoint="either",
    unrelated=r"(messages|tools|functions|metadata)\b",
)
CHAT = replace(REQUEST, marks=("messages",), endpoint="chat")
COMPLETIONS = replace(REQUEST, marks=("prompt",), endpoint="completions")
GENERATION_SECTION = replace(
    NEMO_RL,
    name="a generation section",  # the mixin's: NeMo RL's form, with no sign that NeMo RL will send it
    sections=("generation",),
    signs=(),
    marks=("vllm_cfg",),
    sends=None,
)
# These keys are common in other layouts too, so they are tried last.
GENERATION = replace(GENERATION_SECTION, sections=(), marks=("vllm_kwargs", "backend", "model_name"))

TRAINERS = (
    *(NEMO_RL, GENERATION_SECTION, VERL, AREAL, ROLL, ROLL_DISTILLATION, PRIME_RL, SKYRL, OPENRLHF),
    *(SLIME, MEGATRON_RL, MS_SWIFT, TRL_ASYNC, TRL),
    *(TRANSFORMERS, SGLANG_REQUEST, SAMPLING_PARAMS, VLLM_PARAMS, CHAT, COMPLETIONS, REQUEST, GENERATION),
)
"""In the order in which they are tried: slime's arguments include Megatron RL's, and ms-swift's TRL's."""
