"""From the `rollouts` argument to the files to read, in the order of their steps."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...rollouts.dumps import open_file
from ...rollouts.dumps.file import RolloutFile
from ...rollouts.record import Rollout, from_stored_json, to_json

MAX_FILES = 10_000
_SUFFIXES = (".jsonl", ".jsonl.gz", ".pt")
_EVALUATIONS = re.compile(
    r"val_data_step\d|eval_\d+\.pt"
)  # NeMo RL's have no logprobs, slime's other settings
_NOTHING: Any = object()


def open_inputs(rollouts: Any) -> tuple[str, list[RolloutFile], list[str]]:
    """A name for the whole input, its files, and notes. `rollouts` is paths, a path, or rollouts."""
    if isinstance(rollouts, str | os.PathLike):
        return _open_paths([rollouts])
    if isinstance(rollouts, Mapping) or not isinstance(rollouts, Iterable):
        kind = type(rollouts).__name__
        raise ValueError(f"rollouts is a {kind}. Pass a path, or a list of paths or of rollouts.")
    rest = iter(rollouts)
    first = next(rest, _NOTHING)
    items = itertools.chain([] if first is _NOTHING else [first], rest)
    if isinstance(first, str | os.PathLike):
        return _open_paths(list(items))
    return "rollouts", [RolloutFile(name="rollouts", rollouts=_validated(items))], []


def _validated(items: Iterable[Any]) -> Iterator[tuple[int, Rollout]]:
    for line, item in enumerate(items, 1):
        try:
            yield line, from_stored_json(to_json(item) if isinstance(item, Rollout) else item)
        except ValueError as error:
            raise ValueError(f"rollouts, line {line}: {error}") from None


def _open_paths(given: list[Any]) -> tuple[str, list[RolloutFile], list[str]]:
    paths: list[str] = []
    notes: list[str] = []
    for path in given:
        if not isinstance(path, str | os.PathLike):
            raise ValueError(
                f"rollouts has both paths and a {type(path).__name__}. Pass one kind or the other."
            )
        paths += _listed(os.fspath(path), notes) if os.path.isdir(path) else [os.fspath(path)]
    if len(paths) > MAX_FILES:
        raise ValueError(f"There are {len(paths):,} files. Check at most {MAX_FILES:,} at once.")
    if all(step_of(path) is not None for path in paths):  # a shell's * puts step 10 before step 2
        paths.sort(key=lambda path: step_of(path) or 0)
    seen = set()
    for path in paths:
        if (real := os.path.realpath(path)) in seen:
            raise ValueError(f"{path} is given twice. Give each file once.")
        seen.add(real)
    name = os.fspath(given[0]) if len(given) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"
    return name, [open_file(path) for path in paths], notes


def _listed(folder: str, notes: list[str]) -> list[str]:
    """A folder's files of rollouts. Its subfolders are not entered."""
    entries = sorted(
        (one for one in os.scandir(folder) if one.name[0] != "."), key=lambda one: _natural(one.name)
    )
    named = [one.name for one in entries if not one.is_dir() and one.name.lower().endswith(_SUFFIXES)]
    chosen = [name for name in named if name.startswith("train_data_step")]  # NeMo RL logs much else there
    chosen = chosen or [name for name in named if not _EVALUATIONS.match(name)]
    if not chosen:
        listed = ", ".join(
            [one.name + "/" * one.is_dir() for one in entries[:8]] + ["..."] * (len(entries) > 8)
        )
        raise ValueError(
            f"{folder} has no training step's {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]} file. "
            f"It holds {listed or 'nothing'}. Give the files, or the folder that they are in."
        )
    if others := sorted(set(named) - set(chosen), key=_natural):
        notes.append(
            f"Files that are no training step's, and are not read: {len(others):,}, such as {others[0]}."
        )
    return [os.path.join(folder, name) for name in chosen]


def _natural(name: str) -> list[Any]:
    """A sort key under which 2 comes before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def step_of(path: str) -> int | None:
    """The step in train_data_step12.jsonl, 12.pt, rollout_12_0.pt (0 is a rank) or global_step_12/x.jsonl."""
    folder, name = os.path.split(path)
    found = (
        re.search(r"step[-_]?(\d+)", name, re.IGNORECASE)
        or re.match(r"\D*(\d+)(?:_\d+)?\.\D+$", name)
        or re.search(r"step[-_]?(\d+)", os.path.basename(folder), re.IGNORECASE)
    )
    return int(found[1]) if found else None
