"""From settings to `Edits`: the logits processors that the engine applies."""

from __future__ import annotations

from ..edits import Edits
from .checkpoint import Checkpoint
from .engines import EngineSpec
from .values import EDITS, Setting, Settings, is_on


def read_edits(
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


def tokenize_words(words: Setting, checkpoint: Checkpoint | None) -> tuple[tuple[int, ...], ...]:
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
