"""Which trainer a config is for, and the settings that it sends: under our names, each with its origin."""

from __future__ import annotations

import functools
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..sampling import OFF
from ..text import near_miss
from .engines import family
from .files import normal
from .trainers import GENERATION, PLAIN, TRAINERS, TRANSFORMERS, Key, Route, Trainer
from .tree import MISSING, Node
from .values import (
    ALIASES,
    EDITS,
    HARMLESS,
    PENALTIES,
    READ,
    REFUSED,
    Caution,
    Setting,
    Settings,
    is_null,
    is_on,
    parse,
)

TELLING = (*OFF, *PENALTIES)
"""The keys that show a section to be about sampling."""

SECTIONS = tuple(path for one in TRAINERS for path in one.sections[:1] if path in (one.signs or one.sections))
"""The paths that identify a layout by themselves."""

# It matches gen_top_p and topP, but not moe_router_topk, nor a checkpointer's keep_top_k.
_TELLING_END = re.compile(rf"(?:^|(?<!keep)(?<!save)[_.-])(?:{'|'.join(TELLING)})$|^(?:top|min)-?[kp]$")
_VALIDATION = re.compile(r"(?<![a-z])(?:e?val|validation|evaluation)(?![a-z])")
_LISTED = 6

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
    trainer, section = _recognise(root)
    _refuse_overrides(root, trainer, section)
    entries = [*_entries(section, trainer, notes), *_entries_at(trainer.keys, root, section)]
    if section is not root:
        entries += _top_level_entries(root, section)
    settings = _read(entries, trainer)
    extras = _extras(section, trainer.extras)
    extra_entries = list(_entries(extras, PLAIN, notes)) if extras else []
    if not any(entry.name in TELLING for entry in (*entries, *extra_entries)):
        _refuse_unread(root, trainer)
    elif trainer.unknown_keys != "refused":
        _note_nested(section, trainer, notes)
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
                raise _misspelt(section, key, trainer.prefix + meant)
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
                if _resembles(normal(key), last):
                    raise _misspelt(node, key, last)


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


# Which layout a config has, and which sampling keys stand where that layout doesn't look.


def _recognise(root: Node) -> tuple[Trainer, Node]:
    """The layout, and its sampling section. That is empty if a trainer's config leaves it out."""
    for path in SECTIONS:
        _refuse_misspelt_section(root, path)
    claimed: dict[str, tuple[Trainer, Node]] = {}
    for trainer in TRAINERS:
        if _passes(root, trainer.signs or trainer.sections):
            nodes = (node for path in trainer.sections if (node := root.child(path)))
            if section := next(nodes, None) or _left_out(root, trainer):
                claimed.setdefault(section.path, (trainer, section))
    found = [pair for pair in claimed.values() if pair[1].names() & OFF.keys()] or [*claimed.values()][:1]
    if len(found) > 1:
        paths = " and ".join(node.path.rstrip(".") for _, node in found)
        raise ValueError(f"{root.file or 'The config'} has settings under {paths}. Pass the section to use.")
    if found:
        return found[0]
    if root.file and root.file.name.lower() == "generation_config.json":
        return TRANSFORMERS, root
    return next((trainer for trainer in TRAINERS if _passes(root, trainer.marks)), PLAIN), root


def _left_out(root: Node, trainer: Trainer) -> Node | None:
    """An empty section, for a config that other keys identify and that has its settings nowhere else."""
    path = trainer.sections[0]
    if path in (trainer.signs or trainer.sections) or root.names().intersection(TELLING):
        return None
    outer, _, name = path.rpartition(".")
    if (node := root.child(outer)) and not all(is_null(node.value(key)) for key in node.spellings(name)):
        return None
    return Node({}, f"{path}.", root.file, root)


def _passes(root: Node, tests: tuple[str, ...]) -> bool:
    def has(path: str) -> bool:
        parent, _, last = path.rpartition(".")
        node = root.child(parent)
        return node is not None and bool(node.spellings(last))

    return any(all(has(key.lstrip("!")) != key.startswith("!") for key in test.split()) for test in tests)


def _refuse_unread(root: Node, trainer: Trainer) -> None:
    """No sampling key was read. Raise if there is one that might be the policy's."""
    if unread := [where for _, where in _rollout_keys(root, trainer)]:
        place = "a layout that we know" if trainer is PLAIN else trainer.name
        raise ValueError(
            f"No sampling setting is where {place} has them, but the config has {_listed(unread)}. "
            "Pass the section that the rollouts use, with engine_kind, or a mapping with vLLM's names."
        )


def _note_nested(section: Node, trainer: Trainer, notes: list[str]) -> None:
    """Some sampling keys were read. Note any that stand deeper in the same section."""
    nested = []
    for path, where in _rollout_keys(section, trainer):
        outer, dot, _ = path.removeprefix(normal(section.path)).rpartition(".")
        if dot and outer != trainer.extras and not _VALIDATION.search(outer):
            nested.append(where)
    if nested:
        remedy = "If the rollouts use one, move it beside the other settings."
        notes.append(Caution(f"These keys are not read where they stand: {_listed(nested)}. {remedy}"))


def _rollout_keys(node: Node, trainer: Trainer) -> Iterator[tuple[str, str]]:
    return (key for key in _sampling_keys(node) if not re.match(trainer.unrelated or "(?!)", key[0]))


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:_LISTED]) + (", ..." if len(keys) > _LISTED else "")


def _refuse_overrides(root: Node, trainer: Trainer, section: Node) -> None:
    for path, where in _sampling_keys(root) if trainer.overrides else ():
        if re.match(trainer.overrides, path):
            place = f"under {section.path.rstrip('.')}" if section.path else "at the top level"
            raise ValueError(
                f"{where} overrides the settings {place}, so the config may have several distributions. "
                f"Pass one that has the settings to use {place} alone."
            )


def _sampling_keys(root: Node) -> Iterator[tuple[str, str]]:
    """The path and the origin of each key at any depth that is set, and has the name of a setting."""
    for node, key, value in root.walk():
        if _TELLING_END.search(normal(key)) and not is_null(value):
            yield normal(f"{node.path}{key}"), node.where(key)


def refuse_misplaced_generation(config: Any) -> None:
    """A worker's config has no `generation`. Raise if it is only misspelt, or under another key."""
    root = Node.of(config)
    _refuse_misspelt_section(root, "generation")
    for path in SECTIONS:
        if (section := root.child(path)) and section.names() & OFF.keys():
            raise ValueError(
                f"The worker's cfg has sampling settings under {section.path.rstrip('.')}, but only "
                "cfg['generation'] is read. Put that section there."
            )


def _refuse_misspelt_section(node: Node, path: str) -> None:
    name, _, rest = path.partition(".")
    for key in node.fields:
        inner = node.child(f"{normal(key)}.{rest}") if _resembles(normal(key), name) else None
        if inner and inner.names() & OFF.keys():
            raise _misspelt(node, key, name)
    if rest and (inner := node.child(name)):
        _refuse_misspelt_section(inner, rest)


@functools.lru_cache(maxsize=4096)  # difflib is slow, and the checker reads settings for each rollout
def _resembles(given: str, name: str) -> bool:
    return given != name and abs(len(given) - len(name)) <= 2 and near_miss(name, [given]) is not None


def _misspelt(section: Node, key: Any, meant: str) -> ValueError:
    return ValueError(f"{section.where(key)} is not a key that is read. If you meant {meant}, rename it.")
