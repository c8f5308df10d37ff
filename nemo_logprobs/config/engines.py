"""What each engine does when it samples, and which logprobs it returns."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from .settings import Settings
from .values import EDITS, REFUSED, Setting
from .watch import observe

Version = tuple[int, ...]

RAW: tuple[str, ...] = ()
PROCESSED = ("edits", "temperature", "top_k", "top_p", "min_p")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """How one engine samples."""

    kind: str  # its `engine_kind`
    name: str
    modes: Mapping[str, tuple[str, ...]]  # the steps that each logprobs_mode includes, the default mode first
    remedy: str = ""  # how to make the logprobs include every step
    edits: tuple[str, ...] = ()  # the logits processors that it applies as vLLM does; any other is refused
    min_p_last: bool = False
    keep_top_k_ties: bool = True
    keep_top_p_ties: bool = False
    min_temperature: float = 0.0  # it raises any lower temperature, other than 0, to this
    rounds: bool = False  # it holds its parameters in the logits' dtype
    fills: tuple[str, ...] = ()  # the settings that it takes from the checkpoint if a request omits them
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # for what is still unset
    top_p_first: bool = False
    joint: bool = False  # it measures top-p on the whole distribution, and not on what top-k leaves


_RAW_FIRST = {"raw_logprobs": RAW, "processed_logprobs": PROCESSED}
_PROCESSED_FIRST = {"processed_logprobs": PROCESSED, "raw_logprobs": RAW}
_FILLS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")

_SPECS = (
    EngineSpec(
        kind="v0",
        name="vLLM V0",
        modes={"processed_logprobs": PROCESSED},
        edits=EDITS,
        min_p_last=True,
        min_temperature=0.01,
        rounds=True,
        fills=_FILLS,
    ),
    EngineSpec(
        kind="v1",
        name="vLLM V1",
        modes=_RAW_FIRST,
        remedy="Set logprobs_mode to processed_logprobs, on vLLM 0.10.2 or later.",
        edits=EDITS,
        min_temperature=0.01,
        fills=_FILLS,
    ),
    EngineSpec(
        kind="transformers",
        name="transformers",
        modes=_PROCESSED_FIRST,
        edits=("repetition_penalty", "min_tokens", "suppress_tokens"),
        min_p_last=True,
        fills=(*_FILLS, "do_sample", "min_tokens", "suppress_tokens", *REFUSED),
        defaults={"top_k": 50, "do_sample": False},
    ),
    EngineSpec(
        kind="sglang",
        name="SGLang",
        modes={"processed_logprobs": ("temperature",), "raw_logprobs": RAW},
        min_p_last=True,
        keep_top_p_ties=True,
        joint=True,
    ),
    EngineSpec(kind="megatron", name="Megatron", modes=_PROCESSED_FIRST),
    EngineSpec(kind="trtllm", name="TensorRT-LLM", modes=_RAW_FIRST),
)
ENGINES = {spec.kind: spec for spec in _SPECS}

_V1_IS_DEFAULT = (0, 8)
_V1_HAS_MODES = (0, 10)
V0_IS_GONE = (0, 11)
_RELEASES: list[tuple[tuple[str, ...], Version, Version, dict[str, Any]]] = [
    # Engines, the first version, the first version after, and what is different in between.
    (("v0", "v1"), (0,), (0, 8), {"fills": ()}),
    (("v1",), (0,), _V1_HAS_MODES, {"modes": {"raw_logprobs": RAW}}),
    (("v1",), _V1_HAS_MODES, (0, 10, 2), {"modes": {"raw_logprobs": RAW, "processed_logprobs": ("edits",)}}),
    (("v1",), (0, 17), (10**6,), {"keep_top_k_ties": False}),
    (("v1",), (0, 35), (10**6,), {"fills": (*_FILLS, "presence_penalty", "frequency_penalty")}),
]
_V0_WITH_FLASHINFER: dict[str, Any] = {
    "modes": {"processed_logprobs": ("edits", "temperature", "min_p")},
    "remedy": "Unset VLLM_USE_FLASHINFER_SAMPLER.",
    "min_p_last": False,
    "keep_top_p_ties": True,
}
_USE_V1 = "NRL_VLLM_USE_V1"  # NeMo RL's environment variable
ENGINE_ALIASES = {"hf": "transformers", "dynamo": "v1"}


def default_vllm_kind(release: Version) -> str | None:
    """The engine that a release implies. None for the releases in which both were in common use."""
    return "v0" if release < _V1_IS_DEFAULT else "v1" if release >= V0_IS_GONE else None


def vllm_kind_reporting(release: Version, logprobs_mode: str | None) -> str | None:
    """Which of "v0" and "v1" a release must be running to report logprobs in this mode, if only one can."""
    if release >= V0_IS_GONE or logprobs_mode == "raw_logprobs":
        return "v1"
    return "v0" if release < _V1_HAS_MODES and logprobs_mode == "processed_logprobs" else None


def choose_engine(settings: Settings) -> tuple[EngineSpec, str]:
    """The engine, and how it was chosen."""
    version = settings.get("engine_version")
    kind, origin, _ = settings.get("engine_kind") or settings.get("backend") or Setting("vllm", "")
    kind = ENGINE_ALIASES.get(kind, kind)
    if kind == "vllm":
        kind, origin, _ = _vllm_kind(version)
    if kind not in ENGINES:
        raise ValueError(f"{origin} is {kind!r}, an unknown engine. It must be vllm, {', '.join(ENGINES)}.")
    engine = ENGINES[kind]
    if version:
        release = ".".join(map(str, version.value))
        if kind == "v0" and version.value >= V0_IS_GONE:
            raise ValueError(
                f"{origin} asks for V0, but {version.origin} is {release}, and vLLM has no V0 from 0.11. "
                "Correct one of the two."
            )
        engine = dataclasses.replace(engine, name=f"{engine.name} {release}")
        for kinds, first, after, changes in _RELEASES:
            if kind in kinds and first <= version.value < after:
                engine = dataclasses.replace(engine, **changes)
    if kind == "v0" and origin == _USE_V1 and observe(os.environ.get, "VLLM_USE_FLASHINFER_SAMPLER") == "1":
        engine = dataclasses.replace(engine, **_V0_WITH_FLASHINFER)
    return engine, origin


def _vllm_kind(version: Setting | None) -> Setting:
    implied = version and default_vllm_kind(version.value)
    if version and implied == "v1":
        return Setting(implied, version.origin)
    use_v1 = observe(os.environ.get, _USE_V1)
    if use_v1 not in (None, "0", "1"):
        raise ValueError(f"{_USE_V1} is {use_v1!r}. It must be 0 for V0 or 1 for V1.")
    if use_v1:
        return Setting(f"v{use_v1}", _USE_V1)
    return Setting(implied, version.origin) if version and implied else Setting("v1", "the default")
