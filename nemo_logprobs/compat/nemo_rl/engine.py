"""What NeMo RL's `TrainingSamplingParams` leave out about the engine: its ties, order and processors."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
import pathlib
import re
from collections.abc import Mapping
from typing import Any, Literal

from ...config.engines import engine_spec
from ...config.load import SamplingConfig, load_sampling
from ...config.values import version
from ...edits import Edits
from ...sampling import Sampling
from ..seams import original

# For these architectures, NeMo RL's vLLM worker overrides skip_tokenizer_init.
_ALWAYS_TOKENIZED = re.compile(r"(Gemma3|Gemma4|Mistral3|Qwen3_5|Qwen3_5Moe)ForConditionalGeneration")
_OUTPUT_PENALTIES = ("presence_penalty", "frequency_penalty")


@dataclasses.dataclass(frozen=True)
class Engine:
    """How to score tempered logits. The driver works it out once, and sends it to each policy worker."""

    # Its top-k and top-p are not used: each call brings its own, and the reference policy's are off. Its
    # temperature is what remains after NeMo RL's division, which is 1 unless the engine altered the config's.
    rules: Sampling = Sampling()
    edits: Edits = dataclasses.field(default_factory=Edits)  # bad words and a repetition penalty
    # NeMo RL turns -inf into a logprob of 0, which would make the rarest tokens look certain.
    outside: Literal["include", "-inf"] = "include"


def engine_of(policy: Mapping[str, Any]) -> Engine:
    """From the `policy` section of NeMo RL's config."""
    if policy.get("generation") is None:  # as in SFT and DPO
        return Engine()
    generation, model = dict(policy["generation"]), policy.get("model_name")
    backend, vllm_cfg = generation.get("backend", "vllm"), generation.get("vllm_cfg") or {}
    package = "vllm" if backend == "dynamo" else backend
    release = _version(package) if package in ("vllm", "sglang") else None
    if generation.get("bad_words") and not (backend == "vllm" and _vllm_bans_words(vllm_cfg, model)):
        del generation["bad_words"]
    config = {"policy": {"generation": generation, "model_name": model}}
    loaded = load_sampling(config, engine_version=release)
    rules, edits = loaded.drawn, loaded.edits

    if backend == "vllm" and vllm_cfg.get("expose_http_server"):
        served = _server_defaults(policy, release)
        rules = dataclasses.replace(rules, min_p=served.drawn.min_p)
        edits = dataclasses.replace(edits, repetition_penalty=served.edits.repetition_penalty)

    remaining = 1.0
    if rules.temperature:
        remaining = float(rules.temperature) / float(generation.get("temperature", 1.0))
    return Engine(dataclasses.replace(rules, temperature=remaining), edits)


def _vllm_bans_words(vllm_cfg: Mapping[str, Any], model: Any) -> bool:
    """0.7.0 doesn't send them, though two of its recipes have some. With no tokenizer, vLLM ignores them."""
    if "bad_words" not in original("nemo_rl.models.generation.interfaces:GenerationConfig").__annotations__:
        return False
    if not vllm_cfg.get("skip_tokenizer_init"):
        return True
    from transformers import PretrainedConfig

    architectures = PretrainedConfig.get_config_dict(model)[0].get("architectures") or ()
    return any(map(_ALWAYS_TOKENIZED.fullmatch, architectures))


def _server_defaults(policy: Mapping[str, Any], release: str | None) -> SamplingConfig:
    """NeMo Gym's requests state the temperature, top-k and top-p. vLLM takes the rest from the checkpoint."""
    arguments = policy["generation"].get("vllm_kwargs") or {}
    source = arguments.get("generation_config", "auto")
    checkpoint = {"auto": policy.get("model_name"), "vllm": None}.get(source, source)
    overrides = arguments.get("override_generation_config") or {}
    # An override counts only for a setting that this release of the server takes from its defaults.
    fills = engine_spec("v1", version(release) if release else None).fills
    names = [name for name in ("min_p", "repetition_penalty", *_OUTPUT_PENALTIES) if name in fills]
    request = {name: overrides[name] for name in names if name in overrides}
    request |= {"messages": [], "temperature": 1.0, "top_k": -1, "top_p": 1.0}
    served = load_sampling(request, engine_kind="v1", engine_version=release, model=checkpoint)

    for name in _OUTPUT_PENALTIES:
        if getattr(served.edits, name):
            raise ValueError(
                f"vLLM's server applies {served.origins[name]}. It counts only a request's output, and "
                "NeMo RL scores without saying which tokens those are. Set "
                f"policy.generation.vllm_kwargs.override_generation_config.{name}=0 to turn it off."
            )
    return served


def _version(package: str) -> str | None:
    """The driver seldom has the engine: NeMo RL installs it for its workers, as its checkout pins it."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        pass
    source = next(iter(importlib.import_module("nemo_rl").__path__))
    project = pathlib.Path(source).parent / "pyproject.toml"
    if not project.is_file():
        return None
    pin = re.search(rf'"{package}==(\d+(\.\d+)*)', project.read_text(encoding="utf-8"))
    return pin[1] if pin else None
