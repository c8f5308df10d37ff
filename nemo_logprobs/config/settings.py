"""The settings that a config has its trainer send, under our names, each checked and with its origin."""

from __future__ import annotations

import functools
import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..sampling import OFF
from .convert import is_null
from .engines import family
from .files import normal
from .layout import Key, Route, Trainer
from .recognise import (
    SECTIONS,
    TELLING,
    misspelt,
    note_nested,
    recognise,
    refuse_overrides,
    refuse_unread,
    resembles,
)
from .text import Caution, near_miss
from .trainers import GENERATION, PLAIN
from .tree import MISSING, Node
from .values import ALIASES, EDITS, HARMLESS, READ, REFUSED, Setting, Settings, is_on, parse

_KNOWN = {*READ, *ALIASES, *REFUSED} - HARMLESS
_INCIDENTAL = {"backend", "dtype", "model"}  # these alone don't make a sampling config, and may be "???"
_SAMPLING_KEYS = {name for name in _KNOWN - REFUSED.keys() if name[0] != "_"}
_SAMPLING_KEYS -= {*_INCIDENTAL, "eos_token_id", "sampling_backend", "sampling_seed"}
_SENDABLE = (*OFF, *EDITS, "suppress_tokens", "do_sample", "greedy", "sampling_seed")


class _Entry(NamedTuple):
    """A key that is read."""

    name: str  # ours
    node: Node
    key: Any
    meaning: Key | None = None


def read_settings(root: Node, notes: list[str], engine_kind: str | None = None) -> tuple[Trainer, Settings]:
    """The layout and the settings. `engine_kind`, if given, is the engine that the trainer sends them to."""
    trainer, section = recognise(root)
    refuse_overrides(root, trainer, section)
    entries = [*_entries(section, trainer, notes), *_entries_at(trainer.keys, root, section)]
    if section is not root:
        entries += _top_level_entries(root, section)
    settings = _read(entries, trainer)
    extras = _extras(section, trainer.extras)
    extra_entries = list(_entries(extras, PLAIN, notes)) if extras else []
    if not any(entry.name in TELLING for entry in (*entries, *extra_entries)):
        refuse_unread(root, trainer)
    elif trainer.unknown_keys != "refused":
        note_nested(section, trainer, notes)
    if not settings.keys() - _INCIDENTAL and section is root and _is_something_else(root, trainer):
        raise ValueError(
            f"{root.file or 'The config'} has no sampling settings. Expected {', '.join(OFF)} or the like, "
            f"at the top level or under one of {', '.join(SECTIONS)}. "
            "Pass the file or the section that has them."
        )

    for key in (key for name in trainer.for_assumed for key in section.spellings(name)):
        settings.setdefault("backend", Setting(trainer.assumes, section.where(key)))
    route = route_of(trainer, settings, engine_kind)
    for_engine: Settings = {}
    for entry in _entries_at(route.keys, root, section):
        for_engine |= _read([entry], trainer)
    for name, setting in for_engine.items():
        _add(settings, name, setting)
    if trainer.sends is not None:
        _drop_unsent(settings, (*trainer.sends, *route.sends), trainer, notes)
    for name, value in {**trainer.defaults, **route.defaults}.items():
        settings.setdefault(name, parse(name, value, f"the default of {trainer.name}"))
    for name, setting in _read(extra_entries, PLAIN).items():
        if trainer.extras_override or name not in settings:
            settings[name] = setting
        elif setting.value != settings[name].value:
            notes.append(Caution(f"{setting.origin} is not applied: {trainer.name} sends its own {name}."))
    notes += [route.note] if route.note else []
    return trainer, settings


def route_of(trainer: Trainer, settings: Settings, engine_kind: str | None) -> Route:
    named = settings.get("engine_kind") or settings.get("backend")
    kind = engine_kind or (named.value if named else trainer.defaults.get("backend", trainer.assumes))
    return trainer.route(family(kind))


def _drop_unsent(settings: Settings, sent: tuple[str, ...], trainer: Trainer, notes: list[str]) -> None:
    for name in (name for name in _SENDABLE if name in settings and name not in sent):
        if is_on(settings, name):
            notes.append(
                Caution(
                    f"{settings[name].origin} is not applied, since {trainer.name} does not send it to this "
                    "engine. If your version does, pass the settings as a plain mapping."
                )
            )
        del settings[name]


def _is_something_else(root: Node, trainer: Trainer) -> bool:
    """Whether a config that states no setting is probably the wrong one, and not a wish for the defaults."""
    if trainer not in (PLAIN, GENERATION) or root.names().intersection(trainer.for_assumed):
        return False
    return bool(root.file or root.names() - _KNOWN - HARMLESS - set(GENERATION.marks))


def _entries(section: Node, trainer: Trainer, notes: list[str]) -> Iterator[_Entry]:
    declared = {*trainer.keys, *(path for route in trainer.routes.values() for path in route.keys)}
    unknown = []
    for key in section.fields:
        name = normal(key).removeprefix(trainer.prefix)
        if normal(key) in declared or (trainer.prefix and name == normal(key) and name not in _SAMPLING_KEYS):
            continue  # read in another way, or one of the trainer's other arguments
        if name in _KNOWN:
            yield _Entry(ALIASES.get(name, name), section, key)
        elif name not in HARMLESS and name != trainer.extras:
            if (meant := _meant(name)) and (meant != "use_vllm" or meant in trainer.keys):
                raise misspelt(section, key, trainer.prefix + meant)
            unknown.append(key)
    if unknown and trainer.unknown_keys == "refused":
        if stated := [key for key in unknown if not is_null(section.value(key))]:
            raise ValueError(
                f"{section.where(stated[0])} is not a sampling parameter that we know, and it might change "
                "the distribution. If it doesn't, remove it."
            )
    elif unknown and trainer.unknown_keys == "noted":
        names = ", ".join(map(str, unknown[:8])) + (", ..." if len(unknown) > 8 else "")
        notes.append(f"These keys are not known, and are taken not to affect sampling: {names}.")


@functools.lru_cache(maxsize=4096)
def _meant(name: str) -> str | None:
    """The setting of which this unknown key is probably a misspelling."""
    if name in ("temp", "use_vllm"):
        return "temperature" if name == "temp" else None
    similar = [
        known for known in (*_SAMPLING_KEYS, "use_vllm", *HARMLESS) if abs(len(known) - len(name)) <= 2
    ]
    meant = near_miss(name, similar)
    return None if meant in HARMLESS else meant


def _entries_at(keys: Mapping[str, str | Key], root: Node, section: Node) -> Iterator[_Entry]:
    for path, meaning in keys.items():
        parent, _, last = path.lstrip("/").rpartition(".")
        if node := (root if path.startswith("/") else section).child(parent):
            for key in node.spellings(last):
                if isinstance(meaning, Key):
                    yield _Entry(meaning.name, node, key, meaning)
                else:
                    yield _Entry(meaning, node, key)
            for key in node.fields if last == "logprobs_mode" else ():
                if resembles(normal(key), last):
                    raise misspelt(node, key, last)


def _top_level_entries(root: Node, section: Node) -> Iterator[_Entry]:
    """Settings at the top level, beside a trainer's section. Only the engine's may add to it."""
    for name in ("engine_kind", "engine_version", "logprobs_mode"):
        yield from (_Entry(name, root, key) for key in root.spellings(name))
    for name in (*OFF, *EDITS):
        for key in root.spellings(name):
            if not section.spellings(name) and not is_null(root.value(key)):
                raise ValueError(f"{root.where(key)} is not read there. Move it to {section.path}{name}.")
            yield _Entry(name, root, key)


def _extras(section: Node, name: str) -> Node | None:
    for key in section.spellings(name) if name else ():
        if inner := section.child(name):
            return inner
        if not is_null(given := section.value(key)):
            try:  # on TRL's command line it is JSON
                return Node(dict(json.loads(given)), f"{section.where(key)}: ")
            except (TypeError, ValueError, RecursionError):
                raise ValueError(
                    f"{section.where(key)} is {reprlib.repr(given)}. It must be a mapping."
                ) from None
    return None


def _read(entries: Iterable[_Entry], trainer: Trainer) -> Settings:
    settings: Settings = {}
    for name, node, key, meaning in entries:
        given, where = node.value(key), node.where(key)
        if isinstance(given, str) and given == MISSING:
            if name in _INCIDENTAL:
                continue
            raise ValueError(f"{where} is {MISSING}, to be filled in later. Give it a value.")
        if meaning:
            try:
                given = meaning.translate(given)
            except (TypeError, ValueError):
                raise ValueError(
                    f"{where} is {reprlib.repr(given)}. It must be {meaning.expected}."
                ) from None
            if meaning.is_fallback and name in settings:
                continue
        off = is_null(given)
        if off and (trainer.null_is_unset or name not in ("top_k", "top_p", "min_p")):
            continue
        value = None if off else parse(name, given, where).value
        _add(settings, name, Setting(value, where, node.path if node.parent else ""))
    return settings


def _add(settings: Settings, name: str, setting: Setting) -> None:
    first = settings.setdefault(name, setting)
    if name != "model" and first.value != setting.value:
        raise ValueError(
            f"{first.origin} is {_shown(first)}, but {setting.origin} is {_shown(setting)}. "
            "They are the same setting: remove one, or make them agree."
        )


def _shown(setting: Setting) -> str:
    return "off" if setting.value is None else reprlib.repr(setting.value)
