"""The one table of engines: what each does when it samples, and which logprobs it returns."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Literal

from .files import observe
from .values import EDITS, PENALTIES, REFUSED, Setting, Settings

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
    edits: tuple[str, ...] = ()  # the logits processors that we reproduce for it; any other is refused
    edit_order: Literal["vllm", "sglang"] = "vllm"  # `Edits.order`
    ignores: tuple[str, ...] = ()  # what it accepts and doesn't apply
    completions_ignore: tuple[str, ...] = ()  # the same, on its server's /v1/completions alone
    min_p_last: bool = False
    top_p_first: bool = False
    keep_top_k_ties: bool = True
    keep_top_p_ties: bool = False
    reports_cut_ties: bool = False  # its logprobs come from a sort of their own, which cuts ties
    min_temperature: float = 0.0  # it raises any lower temperature, other than 0, to this
    greedy_below: float = 0.0  # a lower temperature is greedy
    greedy_if_unset: bool = False  # it is greedy unless given a temperature or a filter
    rounds: bool = False  # it holds its parameters in the logits' dtype
    fills: tuple[str, ...] = ()  # the settings that it takes from the checkpoint if a request omits them
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # for what is still unset


_RAW_FIRST = {"raw_logprobs": RAW, "processed_logprobs": PROCESSED}
_PROCESSED_FIRST = {"processed_logprobs": PROCESSED, "raw_logprobs": RAW}
_FILLS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")

_SGLANG = EngineSpec(
    kind="sglang",
    name="SGLang",
    # The second is what SGLANG_RETURN_ORIGINAL_LOGPROB=1 gives.
    modes={"processed_logprobs": ("edits", "temperature"), "raw_logprobs": ("edits",)},
    edits=(*PENALTIES, "logit_bias", "min_tokens"),
    edit_order="sglang",
    top_p_first=True,
    keep_top_p_ties=True,  # on FlashInfer, its default
    greedy_below=1e-6,
    fills=_FILLS,  # on the chat route alone
)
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
    _SGLANG,
    dataclasses.replace(
        _SGLANG,
        kind="slime",
        name="slime's SGLang",
        modes={**_SGLANG.modes, "processed_logprobs": PROCESSED},  # while top-p is on
        reports_cut_ties=True,
    ),
    EngineSpec(kind="megatron", name="Megatron", modes=_PROCESSED_FIRST),
    EngineSpec(kind="trtllm", name="TensorRT-LLM", modes=_RAW_FIRST, greedy_if_unset=True),
)
ENGINES = {spec.kind: spec for spec in _SPECS}
ENGINE_ALIASES = {"hf": "transformers", "dynamo": "v1"}
VLLM_KINDS = ("v0", "v1")
SGLANG_KINDS = ("sglang", "slime")

_V1_IS_DEFAULT = (0, 8)
_V1_HAS_MODES = (0, 10)
V0_IS_GONE = (0, 11)
SGLANG_1 = (1, 0)
"""From here a seed alone chooses its torch sampler, and every sampler measures top-p on the whole row."""
_RELEASES: list[tuple[tuple[str, ...], Version, Version, dict[str, Any]]] = [
    # Engines, the first version, the first version after, and what is different in between.
    (VLLM_KINDS, (0,), (0, 8), {"fills": ()}),
    (VLLM_KINDS, (0,), (0, 26), {"completions_ignore": ("bad_words",)}),
    (("v1",), (0,), _V1_HAS_MODES, {"modes": {"raw_logprobs": RAW}}),
    (("v1",), _V1_HAS_MODES, (0, 10, 2), {"modes": {"raw_logprobs": RAW, "processed_logprobs": ("edits",)}}),
    (("v1",), (0, 17), (10**6,), {"keep_top_k_ties": False}),
    (("v1",), (0, 31), (10**6,), {"fills": (*_FILLS, "presence_penalty", "frequency_penalty")}),
    (SGLANG_KINDS, (0, 5), (0, 5, 10), {"ignores": ("repetition_penalty",)}),
]
_V0_WITH_FLASHINFER: dict[str, Any] = {
    "modes": {"processed_logprobs": ("edits", "temperature", "min_p")},
    "remedy": "Unset VLLM_USE_FLASHINFER_SAMPLER.",
    "min_p_last": False,
    "keep_top_p_ties": True,
}
_SGLANG_KEEPS_TIES = {"flashinfer": True, "intel_xpu": True, "pytorch": False}  # by its sampling_backend
_ORIGINAL = "SGLANG_RETURN_ORIGINAL_LOGPROB"
_USE_V1 = "NRL_VLLM_USE_V1"  # NeMo RL's environment variable


def family(kind: str) -> str:
    """The name under which a trainer knows this engine: "vllm" for V0 and V1, and "sglang" for slime's."""
    kind = ENGINE_ALIASES.get(kind, kind)
    return "vllm" if kind in VLLM_KINDS else "sglang" if kind in SGLANG_KINDS else kind


def engine_spec(kind: str, release: Version | None = None) -> EngineSpec:
    """One of `ENGINES`, as it was in that release."""
    engine = ENGINES[kind]
    if release is None:
        return engine
    for kinds, first, after, changes in _RELEASES:
        if kind in kinds and first <= release < after:
            engine = dataclasses.replace(engine, **changes)
    return dataclasses.replace(engine, name=f"{engine.name} {'.'.join(map(str, release))}")


def default_vllm_kind(release: Version) -> str | None:
    """The engine that a release implies. None for the releases in which both were in common use."""
    return "v0" if release < _V1_IS_DEFAULT else "v1" if release >= V0_IS_GONE else None


def vllm_kind_reporting(release: Version, logprobs_mode: str | None) -> str | None:
    """Which of "v0" and "v1" a release must be running to report logprobs in this mode, if only one can."""
    if release >= V0_IS_GONE or logprobs_mode == "raw_logprobs":
        return "v1"
    return "v0" if release < _V1_HAS_MODES and logprobs_mode == "processed_logprobs" else None


def choose_engine(settings: Settings, assumed: str) -> tuple[EngineSpec, str]:
    """The engine as these settings run it, and how it was chosen."""
    version = settings.get("engine_version")
    kind, origin, _ = settings.get("engine_kind") or settings.get("backend") or Setting(assumed, "assumed")
    backend = settings["backend"].value if "backend" in settings else None
    kind = ENGINE_ALIASES.get(kind, kind)
    if kind == "vllm":
        kind, origin, _ = _vllm_kind(version)
    if kind == "sglang" and backend == "slime":
        kind = "slime"  # slime doesn't run without its patch
    if kind not in ENGINES:
        raise ValueError(f"{origin} is {kind!r}, an unknown engine. It must be vllm, {', '.join(ENGINES)}.")
    if version and kind == "v0" and version.value >= V0_IS_GONE:
        raise ValueError(
            f"{origin} asks for V0, but {version.origin} is {'.'.join(map(str, version.value))}, and vLLM "
            "has no V0 from 0.11. Correct one of the two."
        )
    engine = engine_spec(kind, version.value if version else None)
    if kind == "v0" and origin == _USE_V1 and observe(os.environ.get, "VLLM_USE_FLASHINFER_SAMPLER") == "1":
        engine = dataclasses.replace(engine, **_V0_WITH_FLASHINFER)
    if kind == "v1" and backend == "dynamo":  # NeMo RL starts its vLLM workers in this mode
        engine = dataclasses.replace(engine, modes={"processed_logprobs": PROCESSED})
    if kind == "trtllm" and _runs_cpp_sampler(settings):  # which tempers the logits in place
        engine = dataclasses.replace(engine, modes={"processed_logprobs": ("temperature",)})
    return _sglang_as_run(engine, settings) if kind in SGLANG_KINDS else engine, origin


def _runs_cpp_sampler(settings: Settings) -> bool:
    """TensorRT-LLM's own default is its torch sampler, but verl takes that only if a variable says so."""
    sampler = settings["sampler_type"].value if "sampler_type" in settings else None
    if sampler == "by_environment":
        return observe(os.environ.get, "TLLM_USE_TORCHSAMPLER") in (None, "0")
    return sampler == "trtllmsampler"


def _sglang_as_run(engine: EngineSpec, settings: Settings) -> EngineSpec:
    """Its ties and its order depend on the sampling backend, and its logprobs on which filters are on."""
    stated = {name: setting.value for name, setting in settings.items()}
    backend = stated.get("sampling_backend", "flashinfer")
    if backend not in _SGLANG_KEEPS_TIES and any(map(stated.get, ("top_k", "top_p", "min_p"))):
        raise ValueError(
            f"{settings['sampling_backend'].origin} is {backend!r}, whose sampler we don't know. "
            f"It must be one of {', '.join(_SGLANG_KEEPS_TIES)}."
        )
    is_old = stated.get("engine_version", SGLANG_1) < SGLANG_1
    seeded = stated.get("enable_deterministic_inference") or ("sampling_seed" in stated and not is_old)
    keeps_ties = _SGLANG_KEEPS_TIES.get(backend, True) and not seeded  # seeds go to the torch sampler
    if is_old and keeps_ties and stated.get("min_p"):  # it renormalises after top-k, and again after top-p
        engine = dataclasses.replace(engine, top_p_first=False, min_p_last=True)
    modes = engine.modes if stated.get("top_p") else _SGLANG.modes  # slime's patch acts only with top-p
    if "engine_kind" not in settings and str(observe(os.environ.get, _ORIGINAL)).lower() in ("1", "true"):
        modes = {"raw_logprobs": ("edits",), **modes}
        engine = dataclasses.replace(engine, remedy=f"Unset {_ORIGINAL}.")
    if stated.get("top_k") == 1:  # it takes the argmax, and returns before it applies the temperature
        modes, keeps_ties = dict.fromkeys(modes, ("edits",)), False
    return dataclasses.replace(engine, modes=modes, keep_top_k_ties=keeps_ties, keep_top_p_ties=keeps_ties)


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
