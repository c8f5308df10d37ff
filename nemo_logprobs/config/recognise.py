"""Which layout a config has, and which sampling keys stand where that layout doesn't look."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

from ..sampling import OFF
from .convert import is_null
from .files import normal
from .layout import Trainer
from .text import Caution, near_miss
from .trainers import PLAIN, TRAINERS, TRANSFORMERS
from .tree import Node
from .values import PENALTIES

TELLING = (*OFF, *PENALTIES)
"""The keys that show a section to be about sampling."""

SECTIONS = tuple(path for one in TRAINERS for path in one.sections[:1] if path in (one.signs or one.sections))
"""The paths that identify a layout by themselves."""

# It matches gen_top_p and topP, but not moe_router_topk, nor a checkpointer's keep_top_k.
_TELLING_END = re.compile(rf"(?:^|(?<!keep)(?<!save)[_.-])(?:{'|'.join(TELLING)})$|^(?:top|min)-?[kp]$")
_VALIDATION = re.compile(r"(?<![a-z])(?:e?val|validation|evaluation)(?![a-z])")
_LISTED = 6


def recognise(root: Node) -> tuple[Trainer, Node]:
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


def refuse_unread(root: Node, trainer: Trainer) -> None:
    """No sampling key was read. Raise if there is one that might be the policy's."""
    if unread := [where for _, where in _rollout_keys(root, trainer)]:
        place = "a layout that we know" if trainer is PLAIN else trainer.name
        raise ValueError(
            f"No sampling setting is where {place} has them, but the config has {_listed(unread)}. "
            "Pass the section that the rollouts use, with engine_kind, or a mapping with vLLM's names."
        )


def note_nested(section: Node, trainer: Trainer, notes: list[str]) -> None:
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


def refuse_overrides(root: Node, trainer: Trainer, section: Node) -> None:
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
        inner = node.child(f"{normal(key)}.{rest}") if resembles(normal(key), name) else None
        if inner and inner.names() & OFF.keys():
            raise misspelt(node, key, name)
    if rest and (inner := node.child(name)):
        _refuse_misspelt_section(inner, rest)


@functools.lru_cache(maxsize=4096)  # difflib is slow, and the checker reads settings for each rollout
def resembles(given: str, name: str) -> bool:
    return given != name and abs(len(given) - len(name)) <= 2 and near_miss(name, [given]) is not None


def misspelt(section: Node, key: Any, meant: str) -> ValueError:
    return ValueError(f"{section.where(key)} is not a key that is read. If you meant {meant}, rename it.")
