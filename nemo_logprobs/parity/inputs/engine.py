"""Which distribution a rollout's logprobs describe, given its engine and settings."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

from ...config.engines import ENGINE_ALIASES, SGLANG_KINDS, VLLM_KINDS, default_vllm_kind
from ...config.load import Resolved, SamplingConfig, resolve
from ...config.settings import read_settings
from ...config.trainers import PLAIN
from ...config.tree import Node
from ...config.values import PARAMETERS, REFUSED, parse
from ...rollouts.dumps.file import RolloutFile
from ...rollouts.record import ORIGIN, Rollout, configured_origin
from ...sampling import OFF, setting

_NO_DEFAULTS = {"do_sample": True, "top_k": 0}  # overrides transformers' defaults: greedy, top_k=50
_GRAMMARS = {key for key in REFUSED if re.search("guided|structur|grammar|schema|regex|bnf|format|tool", key)}


class TrainerConfig:
    """The user's config. It supplies what a rollout doesn't state, and the keys that remedies name."""

    def __init__(self, source: Any, params: Mapping[str, Any] | None = None) -> None:
        """`params` are sampling settings that win over the config's."""
        self.params = dict(params or {})
        if unknown := sorted(self.params.keys() - PARAMETERS.keys()):
            raise ValueError(
                f"sampling_params has {unknown[0]}, which is no setting. Correct it, or leave it out."
            )
        self.source = os.fspath(source) if isinstance(source, os.PathLike) else source
        trainer, self.settings = read_settings(Node.of(self.source), [])
        stated = {name: one for name, one in self.settings.items() if one.section is not None}
        self.keys = {name: one.origin for name, one in stated.items()}
        # A remedy may name a key that the config lacks. It belongs beside the sampling settings that it has.
        beside = next((stated[name] for name in ("temperature", "top_p", "top_k") if name in stated), None)
        section = (beside and beside.section) or ""
        self.prefix = section + trainer.prefix
        if path := trainer.mode_key:  # such as NeMo RL's, which is in vllm_cfg
            self.keys.setdefault("logprobs_mode", path[1:] if path.startswith("/") else section + path)
        backend = self.settings["backend"].value if "backend" in self.settings else None
        backend = backend or (trainer.assumes if trainer is not PLAIN else None)
        self.other_engine = None if ENGINE_ALIASES.get(backend or "", backend) == "transformers" else backend
        self._loaded: dict[tuple[str | None, ...], Resolved] = {}

    def key(self, name: str) -> str:
        return self.keys.get(name, self.prefix + name)

    def fill(self, rollout: Rollout) -> Rollout:
        """The rollout, with the config's model and dtype if it has none."""
        names = [n for n in ("model", "dtype") if getattr(rollout, n) is None and n in self.settings]
        return dataclasses.replace(rollout, **configured_origin(self.settings, names))

    def load(self, rollout: Rollout) -> Resolved:
        if (key := tuple(getattr(rollout, name) for name in ORIGIN)) not in self._loaded:
            keywords: dict[str, Any] = dict(zip(ORIGIN, key, strict=True))
            if rollout.engine_kind == "transformers" and self.other_engine:
                keywords |= {name: value for name, value in _NO_DEFAULTS.items() if name not in self.settings}
            self._loaded = {key: resolve(self.source, keywords | self.params)}
        return self._loaded[key]

    def overruled(self, rollout: Rollout, stated: SamplingConfig) -> list[str]:
        """A note, if the rollout's own settings are not the config's."""
        try:
            drawn = self.load(rollout).config.drawn
        except ValueError as error:
            return [f"The config's settings are not compared with the rollouts': {error}"]
        keys = [self.key(name) for name in OFF if setting(drawn, name) != setting(stated.drawn, name)]
        note = f"The rollouts' sampling_params are used, and differ from the config's {', '.join(keys)}."
        return [note] if keys else []


def with_settings(
    rollout: Rollout, file: RolloutFile, config: TrainerConfig | None, params: Mapping[str, Any]
) -> Rollout:
    """The rollout, with what the user supplies for it. A dump's settings are never guessed."""
    if rollout.sampling_params and params:
        raise ValueError(
            f"--{next(iter(params)).replace('_', '-')} says how to sample, but {file.name} states its own "
            "sampling_params. Leave out one of the two."
        )
    if file.trainer and config and "temperature" not in config.settings.keys() | params.keys():
        raise ValueError(
            f"Neither {file.name} nor the config states a temperature. Add it, or pass --temperature."
        )
    if not rollout.sampling_params and config is None:
        if file.trainer and "temperature" not in params:
            raise ValueError(
                f"{file.name} is a dump of {file.trainer}'s, which does not hold the sampling settings. "
                "Pass the run's --config, or its --temperature and any --top-p or --top-k. "
                "In Python, pass config= or sampling_params=."
            )
        if file.trainer and rollout.sampling_mask and params.get("top_p", 1) == 1:
            raise ValueError(
                f"{file.name} has kept sets, which {file.trainer} records only with top-p. Pass its --top-p."
            )
        rollout = dataclasses.replace(rollout, sampling_params=dict(params))
    return config.fill(rollout) if config else rollout


def without_grammar(rollout: Rollout, compared: list[int]) -> Rollout:
    """The rollout without its grammar, if every compared token has its kept set: those hold only what the
    grammar allowed. Otherwise the same object."""
    params, sets = rollout.sampling_params, rollout.sampling_mask
    grammars = [key for key in params if key in _GRAMMARS and _constrains(key, params[key])]
    if not (grammars and sets and all(sets[i] for i in compared)):
        return rollout
    return dataclasses.replace(rollout, sampling_params=params | dict.fromkeys(grammars, ()))


def _constrains(key: str, value: Any) -> bool:
    try:
        parse(key, value, key)
    except ValueError:
        return True
    return False


def mode_remedies(engine_kind: str, mode_key: str) -> dict[str, str]:
    """What to do if this engine's logprobs are raw, unfiltered, or more processed than was stated."""
    if engine_kind not in SGLANG_KINDS:
        process = f"Set {mode_key} to processed_logprobs"
        process += ", on vLLM 0.10.2 or later." if engine_kind in VLLM_KINDS else "."
        restate = f"State {mode_key} as processed_logprobs, or pass --logprobs-mode."
        return {"raw_logprobs": process, "unfiltered": process, "processed": restate}
    filters = (
        "SGLang's logprobs never have the filters: have it return its kept sets, with "
        "return_sampling_mask, and renormalise both sides over them, or sample without filters."
    )
    return {
        "raw_logprobs": f"For the temperature, unset SGLANG_RETURN_ORIGINAL_LOGPROB. {filters}",
        "unfiltered": filters,
        "processed": (
            "Pass --engine-kind slime if they are renormalised over SGLang's kept sets, and do not state "
            "that they are raw."
        ),
    }


def read_engine(rollout: Rollout, trainer: TrainerConfig | None = None) -> tuple[Resolved, list[str]]:
    """The rollout's settings, and notes for the user. A ValueError says why it cannot be compared."""
    if rollout.logprobs_mode in ("raw_logits", "processed_logits"):
        raise ValueError(f"{rollout.logprobs_mode} are not logprobs")
    notes = []
    if trainer and rollout.engine_kind == "transformers" and trainer.other_engine:
        notes.append(f"transformers drew these rollouts, so {trainer.other_engine} is not checked.")
    if trainer and not rollout.sampling_params:
        resolved = trainer.load(rollout)
    else:
        resolved, assumed = _own_settings(rollout)
        notes += trainer.overruled(rollout, resolved.config) if trainer else []
        notes += [assumed] if assumed else []
    notes += [note for note in resolved.config.notes if note != resolved.gap_note]  # the verdict gives that
    return resolved, notes


def _own_settings(rollout: Rollout) -> tuple[Resolved, str | None]:
    """From its `sampling_params`, with a note if something about the engine had to be assumed."""
    kind, version, mode = rollout.engine_kind, rollout.engine_version, rollout.logprobs_mode
    # In a rollout a missing setting is off, whatever the engine's own default is.
    params = (_NO_DEFAULTS if kind == "transformers" else {}) | rollout.sampling_params

    def load(kind: str, version: str | None, mode: str | None) -> Resolved:  # NRL_VLLM_USE_V1 has no say
        source = {"sampling_params": params, "eos_token_id": rollout.eos_token_id}
        engine = {"engine_kind": kind, "engine_version": version, "logprobs_mode": mode}
        return resolve(source, engine | {"dtype": rollout.dtype, "model": rollout.model})

    assumed = None
    if version is not None:
        implied = default_vllm_kind(parse("engine_version", version, "engine_version").value)
        kind = kind or implied
        if (kind, implied) == ("v0", "v1"):  # as with --engine-kind v0 on a V1 recording
            assumed = f"vLLM {version} has no V0, but the rollouts are compared as V0's, as asked."
            version = None
    if kind is not None:
        resolved = load(kind, version, mode)
        if kind == "v1" and mode is None and _mode_matters(resolved.config):
            default = resolved.config.logprobs_mode
            assumed = f"No logprobs_mode is stated, so V1's default is assumed: {default}."
    else:
        resolved = load("v1", version if mode else None, mode or "processed_logprobs")
        if mode and resolved.config.logprobs_mode != mode:  # V1 did not have that mode yet
            resolved = load("v0", version, mode)
        elif _mode_matters(resolved.config) and (mode is None or resolved.config.reported.min_p):
            assumed = (
                "The engine is not stated, so logprobs are taken to be processed, with min-p first. "
                "If they are not, pass --engine-kind or --logprobs-mode."
            )
    return resolved, assumed


def _mode_matters(config: SamplingConfig) -> bool:
    """Whether raw and processed logprobs differ."""
    drawn = config.drawn
    return bool(config.edits or drawn.temperature not in (0, 1) or drawn.top_k or drawn.top_p or drawn.min_p)
