"""`load_sampling`: from a trainer's config to the distributions that its engine draws from and reports."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..edits import Edits
from ..sampling import FLAGS, OFF, Sampling
from .checkpoint import Checkpoint
from .engines import SGLANG_KINDS, VLLM_KINDS, EngineSpec, choose_engine
from .settings import read_settings, route_of
from .trainers import Trainer
from .tree import Node
from .values import DTYPES, EDITS, PENALTIES, REFUSED, Caution, Setting, Settings, is_on, parse

_DTYPES = {
    **{spelling: None if name == "float32" else getattr(torch, name) for spelling, name in DTYPES.items()},
    **{"fp8": torch.bfloat16, "float64": None, "auto": None},  # an fp8 model's logits are bfloat16
}
_FILTERS = ("top_k", "top_p", "min_p")
_MAX_SERVED_BIAS = 100.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """What an engine does with a config.

    Attributes:
        drawn: The distribution that tokens come from, after `edits`.
        reported: The distribution that the engine's logprobs describe.
        edits: The logits processors that precede the temperature: penalties, biases and masks.
        reports_edits: Whether the engine's logprobs include `edits`.
        engine: Its name, and its version if one was given.
        logprobs_mode: The one in force, stated or by default.
        origins: Where each value came from, by the name of its field.
        notes: What was assumed or altered, and how `reported` differs from `drawn`.
    """

    drawn: Sampling
    reported: Sampling
    edits: Edits
    reports_edits: bool
    engine: str
    logprobs_mode: str
    origins: dict[str, str]
    notes: tuple[str, ...]


class Resolved(NamedTuple):
    """A `SamplingConfig`, with the facts that it gives only in words."""

    config: SamplingConfig
    stated: Settings  # what the trainer sends, before the keywords and the engine's defaults and rounding
    engine_kind: str
    gap_note: str | None  # the one of `config.notes` that says what `reported` leaves out of `drawn`
    cautions: tuple[str, ...]  # those that say what was assumed, or is not applied


def load_sampling(
    source: Any,
    *,
    engine_kind: str | None = None,
    engine_version: str | None = None,
    logprobs_mode: str | None = None,
    dtype: torch.dtype | str | None = None,
    model: str | os.PathLike[str] | None = None,
) -> SamplingConfig:
    """Read a trainer's or an engine's sampling settings. Each keyword overrides what `source` says.

    Args:
        source: A mapping, an OmegaConf or argparse object, a vLLM `SamplingParams`, a transformers
            `GenerationConfig`, or the path of a YAML, JSON or TOML file. A whole config, or its sampling
            section.
        engine_kind: "v0" or "v1" for vLLM; "transformers", "sglang", "slime" (its patched SGLang),
            "megatron" or "trtllm". By default the engine that `source` names.
            For vLLM, `NRL_VLLM_USE_V1` then decides, and otherwise V1.
        engine_version: vLLM's or SGLang's, such as "0.10.2".
        logprobs_mode: "raw_logprobs" or "processed_logprobs".
        dtype: Of the engine's logits. V0 rounds its parameters to it.
        model: The checkpoint's folder or name. It is opened for bad words given as text, for `min_tokens`,
            and for the defaults that fill a request, a plain mapping or a `GenerationConfig`.

    Raises:
        ValueError: For a misspelt, out-of-range or contradictory setting, and for one that cannot be
            reproduced. The message names the key and its file.
    """
    engine = {"engine_kind": engine_kind, "engine_version": engine_version, "logprobs_mode": logprobs_mode}
    return resolve(source, engine | {"dtype": dtype, "model": model}).config


def resolve(source: Any, keywords: Mapping[str, Any], spell_words: bool = True) -> Resolved:
    """`load_sampling`. With `spell_words` off, bad words stay as text, and no tokenizer is loaded."""
    notes: list[str] = []
    given = {k: parse(k, v, f"the {k} argument") for k, v in keywords.items() if v is not None}
    trainer, stated = read_settings(Node.of(source), notes, _value(given, "engine_kind"))
    settings = stated | given
    if keywords.get("dtype") is not None:
        _dtype(settings["dtype"])  # a wrong argument is an error even where nothing is rounded

    engine, engine_origin = choose_engine(settings, trainer.assumes)
    if not settings.keys() & {"engine_kind", "backend"}:
        remedy = "Give engine_kind, in the config or as an argument."
        notes.append(Caution(f"No engine is named, so {engine.name} is assumed. {remedy}"))
    checkpoint = Checkpoint(settings["model"]) if "model" in settings else None
    _consult_checkpoint(settings, engine, trainer, checkpoint, notes)
    for name, value in engine.defaults.items():
        settings.setdefault(name, Setting(value, f"the default of {engine.name}"))
    _alter(settings, engine, trainer, notes)

    for name in FLAGS:
        settings.setdefault(name, Setting(getattr(engine, name), engine.name))
    drawn = Sampling(**{name: settings[name].value for name in (*OFF, *FLAGS) if name in settings})
    edits = _read_edits(settings, engine, checkpoint, notes)
    if edits.bad_words and spell_words:
        edits = dataclasses.replace(edits, bad_words=_tokenize_words(settings["bad_words"], checkpoint))
    steps = _reported_steps(settings, engine, notes)
    reported = _only(drawn, steps)
    if engine.reports_cut_ties and reported.top_p:
        reported = dataclasses.replace(reported, keep_top_k_ties=False, keep_top_p_ties=False)
    if gap_note := _gap_note(drawn, reported, bool(edits) and "edits" not in steps, engine):
        notes.append(gap_note)

    named = (*OFF, *FLAGS, *EDITS, "stop_token_ids", "logprobs_mode")
    origins = dict.fromkeys(OFF, "not set") | {n: settings[n].origin for n in named if n in settings}
    origins |= {"order": engine.name} if edits.order != Edits.order else {}
    config = SamplingConfig(
        drawn=drawn,
        reported=reported,
        edits=edits,
        reports_edits="edits" in steps,
        engine=engine.name,
        logprobs_mode=settings["logprobs_mode"].value,
        origins={"engine": engine_origin, **origins},
        notes=tuple(map(str, notes)),
    )
    return Resolved(
        config, stated, engine.kind, gap_note, tuple(str(n) for n in notes if isinstance(n, Caution))
    )


def _value(settings: Settings, name: str, default: Any = None) -> Any:
    return settings[name].value if name in settings else default


def _consult_checkpoint(
    settings: Settings, engine: EngineSpec, trainer: Trainer, checkpoint: Checkpoint | None, notes: list[str]
) -> None:
    """Take what is left out from its generation_config.json, or note what it would have told us."""
    at_hand = checkpoint is not None and checkpoint.is_at_hand()
    if "min_tokens" in trainer.defaults and not at_hand and "eos_token_id" not in settings:
        notes.append(
            Caution(
                f"{trainer.name} masks the end of text at each output's first token. That is not applied, "
                "since its id is not known. Give the model."
            )
        )
        del settings["min_tokens"]
    served = route_of(trainer, settings, engine.kind).served
    if not (trainer.fills or served) or (engine.kind in SGLANG_KINDS and trainer.endpoint != "chat"):
        return
    omitted = [name for name in engine.fills if name not in settings]
    if checkpoint is None or (served and not at_hand):
        if omitted and (served or trainer.endpoint):
            names = ", ".join(omitted)
            notes.append(Caution(f"The checkpoint's defaults fill {names}. Give the model to see them."))
        return
    for name in omitted:
        if (setting := checkpoint.setting(name)) and name not in REFUSED:
            settings[name] = setting
            notes.append(f"{name} is left out, so the checkpoint's default applies: {setting.value}.")


def _alter(settings: Settings, engine: EngineSpec, trainer: Trainer, notes: list[str]) -> None:
    """Change the values that the engine does not use as they are given."""

    def change(name: str, value: Any, why: str) -> None:
        given, origin, _ = settings[name]
        if value != given:
            settings[name] = Setting(value, origin)
            notes.append(f"{name} is {given}, which becomes {'off' if value is None else value}: {why}.")

    for name, greedy in (("do_sample", False), ("greedy", True)):
        if _value(settings, name) is greedy:
            settings["temperature"] = Setting(0.0, settings[name].origin)
            notes.append(f"Decoding is greedy, since {name} is {greedy} ({settings[name].origin}).")
    for name in (*engine.ignores, *(engine.completions_ignore if trainer.endpoint == "completions" else ())):
        if is_on(settings, name):
            notes.append(Caution(f"{settings.pop(name).origin} is not applied: {engine.name} ignores it."))
    if engine.greedy_if_unset and trainer.fills and not settings.keys() & {"temperature", "top_k", "top_p"}:
        settings["temperature"] = Setting(0.0, f"the default of {engine.name}")
        notes.append(f"Decoding is greedy, since {engine.name} is given no temperature, top_k or top_p.")
    if engine.kind in SGLANG_KINDS and _value(settings, "top_k") == 1 and is_on(settings, "temperature"):
        notes.append(
            f"With top_k=1, {engine.name}'s logprobs have no temperature, unless the batch also holds "
            "requests that sample. It is taken not to."
        )
    unversioned = engine.kind in SGLANG_KINDS and "engine_version" not in settings
    if unversioned and engine.keep_top_p_ties and all(is_on(settings, name) for name in _FILTERS):
        remedy = "Earlier ones apply top-k before top-p while min-p is on. Give engine_version."
        notes.append(Caution(f"{engine.name} is taken to be version 1.0 or later. {remedy}"))
    if _value(settings, "temperature", 1.0) < engine.greedy_below:
        change("temperature", 0.0, f"{engine.name} is greedy below {engine.greedy_below}")
    temperature = _value(settings, "temperature", 1.0)
    if temperature == 0:
        for name in _FILTERS:
            if name in settings:
                change(name, None, "greedy decoding has no filters")
    elif temperature < engine.min_temperature:
        change("temperature", engine.min_temperature, f"{engine.name} goes no lower")
    if trainer.endpoint and engine.kind in VLLM_KINDS and "logit_bias" in settings:
        limit, biases = _MAX_SERVED_BIAS, settings["logit_bias"].value
        clamped = tuple((token, min(max(bias, -limit), limit)) for token, bias in biases)
        change("logit_bias", clamped, "the server clamps it")

    rounded = [name for name in ("temperature", "top_p", "min_p", *PENALTIES) if _value(settings, name)]
    if not engine.rounds or not rounded:
        return
    if _value(settings, "dtype", "auto") == "auto":
        remedy = "Give the dtype to do the same."
        notes.append(f"{engine.name} rounds its parameters to the logits' dtype. {remedy}")
    elif dtype := _dtype(settings["dtype"]):
        for name in rounded:
            given, origin, _ = settings[name]
            if not 0 < abs(value := torch.tensor(given, dtype=dtype).item()) < float("inf"):
                raise ValueError(f"{origin} is out of the range of {dtype}. Use another value.")
            change(name, value, f"{engine.name} rounds it to {settings['dtype'].value}")


def _dtype(setting: Setting) -> torch.dtype | None:
    """The dtype to round to, or None where that is too fine to matter."""
    if setting.value not in _DTYPES:
        raise ValueError(f"{setting.origin} is {setting.value!r}. It must be bfloat16, float16 or float32.")
    return _DTYPES[setting.value]


def _reported_steps(settings: Settings, engine: EngineSpec, notes: list[str]) -> tuple[str, ...]:
    default = Setting(next(iter(engine.modes)), f"the default of {engine.name}")
    mode = settings.setdefault("logprobs_mode", default)
    if mode.value not in engine.modes:
        notes.append(f"{mode.origin} has no effect: {engine.name} always returns {default.value}.")
        settings["logprobs_mode"] = mode = default
    return engine.modes[mode.value]


def _only(drawn: Sampling, steps: tuple[str, ...]) -> Sampling:
    """`drawn` with only these steps. With no filter among them, the tie flags are reset too."""
    if not set(_FILTERS).intersection(steps):
        return Sampling(temperature=drawn.temperature if "temperature" in steps else 1.0)
    left_out: dict[str, Any] = {name: None for name in OFF if name not in steps}
    return dataclasses.replace(drawn, **left_out)


def _gap_note(drawn: Sampling, reported: Sampling, omits_edits: bool, engine: EngineSpec) -> str | None:
    gaps = [name for name in OFF if getattr(drawn, name) != getattr(reported, name)]
    gaps = gaps if drawn.temperature else []  # greedy is scored raw either way
    gaps += ["the edits"] if omits_edits else []
    if not gaps:
        return None
    return (
        f"{engine.name}'s logprobs leave out {', '.join(gaps)}, so they are not of the distribution "
        f"that the tokens were drawn from. {engine.remedy}".rstrip()
    )


# From settings to `Edits`: the logits processors that the engine applies.


def _read_edits(
    settings: Settings, engine: EngineSpec, checkpoint: Checkpoint | None, notes: list[str]
) -> Edits:
    for name in (*EDITS, "suppress_tokens"):
        if is_on(settings, name) and name not in engine.edits:
            raise ValueError(
                f"{settings[name].origin} is set, which cannot be reproduced for {engine.name}. "
                "Sample without it, or give the engine that is really used."
            )
    if is_on(settings, "suppress_tokens"):
        tokens, origin, _ = settings["suppress_tokens"]
        settings["bad_words"] = Setting(tuple((token,) for token in tokens), origin)
    elif is_on(settings, "_bad_words_token_ids"):  # vLLM has tokenized them already
        settings["bad_words"] = settings["_bad_words_token_ids"]
    fields = {name: settings[name].value for name in EDITS if is_on(settings, name)}
    stated = settings.pop("stop_token_ids", None)
    if "min_tokens" in fields:
        settings["stop_token_ids"] = _stop_ids(stated, settings, checkpoint, notes)
        fields["stop_token_ids"] = settings["stop_token_ids"].value
    return Edits(**fields, order=engine.edit_order) if fields else Edits()


def _tokenize_words(words: Setting, checkpoint: Checkpoint | None) -> tuple[tuple[int, ...], ...]:
    spelled = []
    for word in words.value:
        if not isinstance(word, str):
            spelled.append(word)
        elif checkpoint is None:
            raise ValueError(
                f"{words.origin} has the text {word!r}, which takes the model's tokenizer. "
                "Give the model, or give each word as a list of token ids."
            )
        else:
            spelled += checkpoint.spell(word)
    return tuple(dict.fromkeys(spelled))


def _stop_ids(
    stated: Setting | None, settings: Settings, checkpoint: Checkpoint | None, notes: list[str]
) -> Setting:
    """The tokens that `min_tokens` masks: the stop ids, and the model's own EOS."""
    ends = [settings["eos_token_id"]] if "eos_token_id" in settings else []
    ends = ends or (checkpoint.end_ids() if checkpoint else [])
    sources = [s for s in (stated, settings.get("_all_stop_token_ids"), *ends) if s and s.value]
    if not sources:
        raise ValueError(
            f"{settings['min_tokens'].origin} holds back the end-of-text token, whose id is not known. "
            "Give the model, or put eos_token_id beside it."
        )
    if not ends:
        notes.append("The stop ids are taken to include the end of text. Give the model to be sure.")
    ids = sorted({token for source in sources for token in source.value})
    return Setting(tuple(ids), " and ".join(source.origin for source in sources))
