"""What NeMo RL's `TrainingSamplingParams` leave out about the engine: its ties, order and bad words."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
import pathlib
import re
from collections.abc import Mapping
from typing import Any, Literal

from ...config.load import load_sampling
from ...sampling import Sampling


@dataclasses.dataclass(frozen=True)
class Engine:
    """How to score tempered logits. The driver works it out once, and sends it to each policy worker."""

    # Its filters are not used: each call brings its own, and the reference policy's are off. Its temperature
    # is what remains after NeMo RL's division, which is 1 unless the engine altered the config's.
    rules: Sampling = Sampling()
    bad_words: tuple[tuple[int, ...], ...] = ()
    # NeMo RL turns -inf into a logprob of 0, which would make the rarest tokens look certain.
    outside: Literal["include", "-inf"] = "include"


def engine_of(policy: Mapping[str, Any]) -> Engine:
    """From the `policy` section of NeMo RL's config."""
    generation = policy.get("generation")
    if generation is None:  # as in SFT and DPO
        return Engine()
    package = "vllm" if generation.get("backend") == "dynamo" else generation.get("backend", "vllm")
    version = _version(package) if package in ("vllm", "sglang") else None
    config = {"policy": {"generation": generation, "model_name": policy.get("model_name")}}
    loaded = load_sampling(config, engine_version=version)

    remaining = 1.0
    if loaded.drawn.temperature:
        remaining = float(loaded.drawn.temperature) / float(generation.get("temperature", 1.0))
    return Engine(dataclasses.replace(loaded.drawn, temperature=remaining), loaded.edits.bad_words)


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
