"""The settings that a config states, under our names, each checked and with its origin."""

from __future__ import annotations

import functools
import json
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..sampling import OFF
from . import values
from .convert import is_null
from .files import normal
from .text import near_miss
from .trainers import MEGATRON_RL, PLAIN, REQUEST, SAMPLING_PARAMS, TRAINERS, TRANSFORMERS, Trainer
from .tree import MISSING, Node
from .values import ALIASES, EDITS, HARMLESS, READ, REFUSED, Setting

Settings = dict[str, Setting]
Entry = tuple[str, Node, Any]  # our name for a setting, its section, and its key there

_KNOWN = {*READ, *ALIASES, *REFUSED} - HARMLESS
_INCIDENTAL = {"backend", "dtype", "model"}  # these alone don't make a sampling config, and may be "???"
_WEAK_MARKS = {"backend", "model_name"}  # common words, so they identify a trainer only as a last resort
_SAMPLING_KEYS = {name for name in _KNOWN - REFUSED.keys() if name[0] != "_"}
_SAMPLING_KEYS -= {*_INCIDENTAL, "eos_token_id", "use_vllm"}
_SECTIONS = [path for trainer in TRAINERS for path in trainer.sections]


def read_settings(root: Node, notes: list[str]) -> tuple[Trainer, Settings]:
    trainer, section = _recognise(root)
    entries = [*_entries(section, trainer, notes), *_entries_at(trainer.elsewhere, root, section)]
    if section is not root:
        entries += _top_level_entries(root, section)
    settings = _read(entries, trainer)
    if settings.get("backend", ("vllm",))[0] in ("vllm", "dynamo"):
        settings = _read([*entries, *_entries_at(trainer.for_vllm, root, section)], trainer)
    for path in trainer.extras:
        if extras := _extras(section, path):
            settings |= _read(list(_entries(extras, PLAIN, notes)), PLAIN)
    if not settings.keys() - _INCIDENTAL and section is root and _is_something_else(root, trainer):
        raise ValueError(
            f"{root.file or 'The config'} has no sampling settings. Expected {', '.join(OFF)} or the like, "
            f"at the top level or under one of {', '.join(_SECTIONS)}. "
            "Pass the file or the section that has them."
        )
    for (key, value), implied in trainer.implied_by.items():
        for name in implied if key in settings and settings[key].value == value else ():
            settings.setdefault(name, settings[key]._replace(value=implied[name]))
    for name, value in trainer.implied.items():
        settings.setdefault(name, values.parse(name, value, f"the default of {trainer.name}"))
    return trainer, settings


def refuse_misplaced_generation(config: Any) -> None:
    """A worker's config has no `generation`. Raise if it is only misspelt, or under another key."""
    root = Node.of(config)
    _refuse_misspelt_section(root, "generation")
    for path in _SECTIONS:
        if (section := root.child(path)) and section.names() & OFF.keys():
            raise ValueError(
                f"The worker's cfg has sampling settings under {section.path.rstrip('.')}, but only "
                "cfg['generation'] is read. Put that section there."
            )


def _is_something_else(root: Node, trainer: Trainer) -> bool:
    """Whether a config that states no setting is probably the wrong one, and not a wish for the defaults."""
    if trainer is TRANSFORMERS or (root.names() - _WEAK_MARKS).intersection(trainer.marks):
        return False
    return bool(root.file or root.names() - _KNOWN - HARMLESS - _WEAK_MARKS)


def _recognise(root: Node) -> tuple[Trainer, Node]:
    for path in _SECTIONS:
        _refuse_misspelt_section(root, path)
    found = [(t, node) for t in TRAINERS for path in t.sections if (node := root.child(path))]
    found = [pair for pair in found if pair[1].names() & OFF.keys()] or found[:1]
    if len(found) > 1:
        paths = " and ".join(node.path.rstrip(".") for _, node in found)
        raise ValueError(f"{root.file or 'The config'} has settings under {paths}. Pass the section to use.")
    if found:
        return found[0]
    if root.file and root.file.name.lower() == "generation_config.json":
        return TRANSFORMERS, root
    names = root.names()
    for marks in (names - _WEAK_MARKS, names):
        if trainer := next((trainer for trainer in TRAINERS if marks.intersection(trainer.marks)), None):
            return trainer, root
    return PLAIN, root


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


def _entries(section: Node, trainer: Trainer, notes: list[str]) -> Iterator[Entry]:
    unknown = []
    for key in section.fields:
        name = normal(key).removeprefix(trainer.prefix)
        if trainer.prefix and name == normal(key) and name not in _SAMPLING_KEYS:
            continue  # one of the trainer's other arguments
        if name in _KNOWN:
            yield ALIASES.get(name, name), section, key
        elif name not in HARMLESS and name not in trainer.extras:
            if meant := _meant(name):
                raise _misspelt(section, key, trainer.prefix + meant)
            unknown.append(key)
    if unknown and trainer is SAMPLING_PARAMS:
        if stated := [key for key in unknown if not is_null(section.value(key))]:
            raise ValueError(
                f"{section.where(stated[0])} is not a sampling parameter that we know, and it might change "
                "the distribution. If it doesn't, remove it."
            )
    elif unknown and trainer in (PLAIN, REQUEST):
        names = ", ".join(map(str, unknown[:8])) + (", ..." if len(unknown) > 8 else "")
        notes.append(f"These keys are not known, and are taken not to affect sampling: {names}.")


@functools.lru_cache(maxsize=4096)
def _meant(name: str) -> str | None:
    """The setting of which this unknown key is probably a misspelling."""
    name = "temperature" if name == "temp" else name
    similar = [known for known in (*_SAMPLING_KEYS, *HARMLESS) if abs(len(known) - len(name)) <= 2]
    meant = near_miss(name, similar)
    return meant if meant in _SAMPLING_KEYS else None


def _misspelt(section: Node, key: Any, meant: str) -> ValueError:
    return ValueError(f"{section.where(key)} is not a key that is read. If you meant {meant}, rename it.")


def _entries_at(paths: Mapping[str, str], root: Node, section: Node) -> Iterator[Entry]:
    for path, name in paths.items():
        parent, _, last = path.lstrip("/").rpartition(".")
        if node := (root if path.startswith("/") else section).child(parent):
            yield from ((name, node, key) for key in node.spellings(last))
            for key in node.fields if name == "logprobs_mode" else ():
                if _resembles(normal(key), name):
                    raise _misspelt(node, key, name)


def _top_level_entries(root: Node, section: Node) -> Iterator[Entry]:
    """Settings at the top level, beside a trainer's section. Only the engine's may add to it."""
    for name in ("engine_kind", "engine_version", "logprobs_mode"):
        yield from ((name, root, key) for key in root.spellings(name))
    for name in (*OFF, *EDITS):
        for key in root.spellings(name):
            if not section.spellings(name) and not is_null(root.value(key)):
                raise ValueError(f"{root.where(key)} is not read there. Move it to {section.path}{name}.")
            yield name, root, key


def _extras(section: Node, name: str) -> Node | None:
    for key in section.spellings(name):
        given = section.value(key)
        if not is_null(given) and not section.child(name):
            try:  # on TRL's command line it is JSON
                return Node(dict(json.loads(given)), f"{section.where(key)}: ")
            except (TypeError, ValueError):
                raise ValueError(f"{section.where(key)} is {given!r}. It must be a mapping.") from None
    return section.child(name)


def _read(entries: list[Entry], trainer: Trainer) -> Settings:
    settings: Settings = {}
    for name, node, key in entries:
        given, where = node.value(key), node.where(key)
        if isinstance(given, str) and given == MISSING:
            if name in _INCIDENTAL:
                continue
            raise ValueError(f"{where} is {MISSING}, to be filled in later. Give it a value.")
        off = is_null(given)
        if off and (trainer.null_is_unset or name not in ("top_k", "top_p", "min_p")):
            continue
        off |= trainer is MEGATRON_RL and name == "top_p" and str(given).strip() in ("0", "0.0")
        value = None if off else values.parse(name, given, where).value
        setting = Setting(value, where, node.path if node.parent else "")
        first = settings.setdefault(name, setting)
        if first.value != setting.value and name != "model":
            raise ValueError(
                f"{first.origin} is {_shown(first)}, but {where} is {_shown(setting)}. "
                "They are the same setting: remove one, or make them agree."
            )
    return settings


def _shown(setting: Setting) -> str:
    return "off" if setting.value is None else reprlib.repr(setting.value)
