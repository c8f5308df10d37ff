"""Where each trainer keeps its sampling settings, and how it spells them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Trainer:
    """One layout of a config. Paths are dotted, from the sampling section or, after "/", from the root."""

    name: str
    sections: tuple[str, ...] = ()  # where a whole config holds its sampling section
    marks: tuple[str, ...] = ()  # keys that identify the trainer when that section is passed alone
    prefix: str = ""  # of each setting's name, as in rollout_top_p
    elsewhere: Mapping[str, str] = field(default_factory=dict)  # further settings: a path, and our name
    for_vllm: Mapping[str, str] = field(default_factory=dict)  # the same, read only if the backend is vLLM
    extras: tuple[str, ...] = ()  # subsections that go to the engine as they are, and override the rest
    implied: Mapping[str, Any] = field(default_factory=dict)  # the trainer's defaults
    # Defaults that hold when a key has a certain value. They take precedence over `implied`.
    implied_by: Mapping[tuple[str, Any], Mapping[str, Any]] = field(default_factory=dict)
    forwards: tuple[str, ...] | None = None  # the only settings that it passes to its engine; None for all
    null_is_unset: bool = False  # null means the default, and does not turn a filter off


_BASIC = ("temperature", "top_k", "top_p")

NEMO_RL = Trainer(
    "NeMo RL",
    sections=("policy.generation", "generation"),
    marks=("vllm_cfg", "sglang_cfg", "mcore_generation_config", "colocated", "model_name", "backend"),
    elsewhere={"model_name": "model", "/policy.model_name": "model"},
    for_vllm={
        "vllm_cfg.logprobs_mode": "logprobs_mode",
        "vllm_kwargs.logprobs_mode": "logprobs_mode",
        "vllm_kwargs.logits_processors": "logits_processors",
        "vllm_cfg.precision": "dtype",
    },
    implied_by={("backend", "dynamo"): {"logprobs_mode": "processed_logprobs"}},
    forwards=(*_BASIC, "bad_words"),
)
VERL = Trainer(
    "verl",
    sections=("actor_rollout_ref.rollout",),
    marks=("val_kwargs", "response_length", "engine_kwargs"),
    elsewhere={"name": "backend", "/actor_rollout_ref.model.path": "model"},
    for_vllm={
        "engine_kwargs.vllm.logprobs_mode": "logprobs_mode",
        "engine_kwargs.vllm.logits_processors": "logits_processors",
    },
    implied={"logprobs_mode": "processed_logprobs"},
    forwards=_BASIC,
)
AREAL = Trainer("AReaL", sections=("gconfig",), marks=("n_samples",))
SLIME = Trainer(
    "slime",
    marks=tuple(f"rollout_{name}" for name in _BASIC),
    prefix="rollout_",
    implied={"backend": "slime"},
)
MEGATRON_RL = Trainer(
    "Megatron RL",
    marks=tuple(f"rl_default_{name}" for name in _BASIC),
    prefix="rl_default_",
    implied={"backend": "megatron", "logprobs_mode": "raw_logprobs"},
)
TRL = Trainer(
    "TRL",
    marks=("use_vllm", "num_generations", "generation_kwargs"),
    elsewhere={"model_name_or_path": "model"},
    extras=("generation_kwargs",),
    implied={"backend": "transformers", "logprobs_mode": "processed_logprobs", "do_sample": True, "top_k": 0},
    implied_by={("use_vllm", True): {"backend": "v1"}},
)
TRANSFORMERS = Trainer(
    "transformers",
    marks=("do_sample", "transformers_version", "_from_model_config"),
    implied={"backend": "transformers"},
    null_is_unset=True,
)
SAMPLING_PARAMS = Trainer(
    "vLLM's SamplingParams",
    sections=("sampling_params",),
    marks=("_all_stop_token_ids",),
    elsewhere={f"/{name}": name for name in ("dtype", "model", "eos_token_id")},
)
REQUEST = Trainer(
    "a request to vLLM's server",
    marks=("prompt", "messages", "extra_body"),
    extras=("extra_body",),
    null_is_unset=True,
)
PLAIN = Trainer("a mapping with vLLM's names")

TRAINERS = (NEMO_RL, VERL, AREAL, SLIME, MEGATRON_RL, TRL, TRANSFORMERS, SAMPLING_PARAMS, REQUEST)
"""In the order in which they are tried: slime's arguments include Megatron RL's, which it doesn't use."""
