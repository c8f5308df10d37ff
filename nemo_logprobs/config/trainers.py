"""Where each trainer keeps its sampling settings, and how it spells them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Trainer:
    """One layout of a config.

    Attributes:
        sections: The paths at which a whole config holds the settings.
        marks: Keys that give the trainer away when that section is passed alone.
        prefix: Stands before the settings' names.
        elsewhere: Settings under other names: their paths from the section, or with "/" from the root.
        for_vllm: The same, for those that count only when the backend is vLLM.
        extras: Inner sections of keywords that go to the engine as they are, and win.
        implied: Values that the trainer uses for keys that are left out.
        implied_by: The same, when a key has a certain value. These come first.
        forwards: The only settings that the trainer hands to its engine. None is all of them.
        null_is_unset: A null asks for the default, and does not turn a filter off.
    """

    name: str
    sections: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    prefix: str = ""
    elsewhere: Mapping[str, str] = dataclasses.field(default_factory=dict)
    for_vllm: Mapping[str, str] = dataclasses.field(default_factory=dict)
    extras: tuple[str, ...] = ()
    implied: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    implied_by: Mapping[tuple[str, Any], Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    forwards: tuple[str, ...] | None = None
    null_is_unset: bool = False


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
    implied={"backend": "sglang"},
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
