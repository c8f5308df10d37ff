"""One way to look into a mapping, a config object or a file. Only the values asked for are resolved."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import io
import numbers
import operator
import os
import pickle
import re
import reprlib
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch

from .files import MAX_DEPTH, Budget, PastLimit, Section, compose, normal, observe, too_deep

MISSING = "???"
"""OmegaConf's mark for a value that the command line has to supply."""

_SECTION_TYPES = (Mapping, types.SimpleNamespace, argparse.Namespace)
_LONGEST_KEY = 100  # of those in a path that `walk` gives
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A section of a config. Its keys are matched without regard to case or surrounding spaces."""

    fields: Mapping[Any, Any]
    path: str = ""  # the keys that lead here, each followed by a dot
    file: Path | None = None
    parent: Node | None = None
    budget: Budget | None = None  # a file's, as is the next
    resolved: dict[tuple[str, Any], Any] | None = None  # by path and key

    @staticmethod
    def of(source: Any) -> Node:
        if isinstance(source, str | os.PathLike):
            file = Path(source).expanduser()
            return Node(compose(file, budget := Budget()), file=file, budget=budget, resolved={})
        if (fields := _fields(source)) is None:
            raise ValueError(
                f"The sampling config is {reprlib.repr(source)}. "
                "Expected a mapping, a config object or a file's path."
            )
        return Node(
            _undotted(fields)
            if isinstance(fields, dict) and any("." in str(key) for key in fields)
            else fields
        )

    def names(self) -> set[str]:
        return {normal(key) for key in self.fields}

    def spellings(self, name: str) -> list[Any]:
        return [key for key in self.fields if normal(key) == name]

    def where(self, key: Any) -> str:
        place = f" in {self.fields.places[key]}" if isinstance(self.fields, Section) else ""
        return f"{self.path}{key}{place}"

    def child(self, path: str) -> Node | None:
        """The section at a dotted path, or None."""
        name, _, rest = path.partition(".")
        if not name:
            return self
        keys = self.spellings(name)
        if len(keys) > 1:
            raise ValueError(f"{' and '.join(map(self.where, keys))} are the same section. Spell them alike.")
        node = self._enter(keys[0]) if keys else None
        return node and node.child(rest)

    def walk(self) -> Iterator[tuple[Node, Any, Any]]:
        """Every key at any depth, with its section and its value as written."""
        seen: dict[int, Any] = {}  # it holds each container, so that no id is used again

        def visit(value: Any, path: str, depth: int) -> Iterator[tuple[Node, Any, Any]]:
            if type(value).__module__.startswith("omegaconf."):
                from omegaconf import OmegaConf

                value = OmegaConf.to_container(value, resolve=False)
            is_section = isinstance(value, _SECTION_TYPES) or dataclasses.is_dataclass(value)
            if id(value) in seen or not (is_section or isinstance(value, list | tuple)):
                return
            if depth > MAX_DEPTH:
                raise too_deep(self.file or "The config")
            seen[id(value)] = value
            if not is_section:
                for index, item in enumerate(value):
                    yield from visit(item, f"{path[:-1]}[{index}].", depth + 1)
                return
            node = Node(_fields(value) or {}, path)
            for key, item in node.fields.items():
                yield node, key, item
                yield from visit(item, f"{path}{key!s:.{_LONGEST_KEY}}.", depth + 1)

        return visit(self.fields, self.path, 0)

    def value(self, key: Any, pending: tuple[str, ...] = ()) -> Any:
        where = self.where(key)
        if where in pending:
            raise ValueError("it refers to itself")
        try:
            value = self.fields[key]
            if self.resolved is None or not isinstance(value, list | str):
                return value
            if (self.path, key) not in self.resolved:
                self.resolved[self.path, key] = self._resolve(value, (*pending, where))
            return self.resolved[self.path, key]
        except ImportError:
            raise
        except Exception as error:  # OmegaConf's own errors, from a user's DictConfig too
            if type(error).__name__ == "MissingMandatoryValue":
                return MISSING
            if pending:
                raise
            if isinstance(error, PastLimit):
                raise
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"{where} cannot be resolved: {reason}. Correct it, or write its value."
            ) from None

    def _enter(self, key: Any, pending: tuple[str, ...] = ()) -> Node | None:
        fields = _fields(self.value(key, pending))
        if fields is None:
            return None
        return Node(fields, f"{self.path}{key}.", self.file, self, self.budget, self.resolved)

    def _resolve(self, value: Any, pending: tuple[str, ...]) -> Any:
        """Evaluate `${...}` by OmegaConf's grammar, but never by its registry, which may hold an `eval`."""
        if isinstance(value, list):
            return [self._resolve(item, pending) for item in value]
        if not isinstance(value, str) or "${" not in value or (budget := self.budget) is None:
            return value
        budget.spend(len(value), "characters of ${...}", pending[0])
        from omegaconf.grammar_parser import parse
        from omegaconf.grammar_visitor import GrammarVisitor

        def counted(found: Any) -> Any:
            budget.spend(len(str(found)), "characters", pending[0])
            return found

        def call(name: str, args: tuple, args_str: tuple) -> Any:
            if name in _ARITHMETIC:
                return _ARITHMETIC[name](*map(float, args))
            if name == "oc.decode":  # numbers in strings are read as numbers anyway
                return args[0]
            if name not in ("oc.select", "oc.env"):
                known = ", ".join(["oc.select", "oc.env", "oc.decode", *_ARITHMETIC])
                raise ValueError(f"the resolver {name!r} is not among {known}")
            try:
                if name == "oc.env":
                    observe(os.environ.get, args[0])
                    return counted(os.environ[args[0]])
                return counted(self._select(args[0], pending))
            except KeyError:
                if len(args) > 1:
                    return args[1]
                if name == "oc.env":
                    raise ValueError(f"the environment variable {args[0]} is not set") from None
                return None

        def select(key: Any, memo: Any) -> Any:
            path = getattr(key, "raw", key)  # a plain string before OmegaConf 2.4
            try:
                return counted(self._select(path, pending))
            except KeyError:
                raise ValueError(f"there is no key {path!r}") from None

        return GrammarVisitor(select, call, None).visit(parse(value))

    def _select(self, path: str, pending: tuple[str, ...]) -> Any:
        node, dots = self, len(path) - len(path.lstrip("."))
        while node.parent and dots != 1:  # no dot starts at the root, one here, and two at the parent
            node, dots = node.parent, dots - 1
        *sections, last = re.findall(r"[^.\[\]]+", path)
        for index, key in enumerate(sections):
            if key in node.fields and (inner := node._enter(key, pending)):
                node = inner
            elif index == len(sections) - 1 and isinstance(node.fields.get(key), list):
                return node.value(key, pending)[int(last)]
            else:
                raise KeyError(path)
        if last not in node.fields:
            raise KeyError(path)
        return node.value(last, pending)


def snapshot(value: Any) -> bytes | None:
    """Bytes that change if the value does, even from 1 to True. None if it may be more than plain data."""
    try:
        _Snapshot(out := io.BytesIO()).dump(value)
    except (TypeError, AttributeError, RecursionError, pickle.PicklingError):
        return None
    return out.getvalue()


class _Snapshot(pickle.Pickler):
    """Writes an object as the fields that a `Node` would see. Nothing ever loads what it writes."""

    def reducer_override(self, value: Any) -> Any:
        """It is called for all but the built-in types."""
        if isinstance(value, type | str | numbers.Number | enum.Enum | torch.dtype | PurePath):
            return NotImplemented
        if isinstance(value, dict | list | tuple):
            return type(value), (list(value.items() if isinstance(value, dict) else value),)
        # Any other container may compute its values when asked, as OmegaConf's does.
        if isinstance(value, Iterable | os.PathLike) or callable(value) or (fields := _fields(value)) is None:
            raise TypeError
        return type(value), (fields,)


def _fields(source: Any) -> Mapping[Any, Any] | None:
    if isinstance(source, Mapping):
        return source
    if slots := getattr(source, "__struct_fields__", None) or getattr(source, "__slots__", None):
        return {name: getattr(source, name) for name in slots if hasattr(source, name)} | _attributes(source)
    if isinstance(source, type) or not hasattr(source, "__dict__"):
        return None
    fields = _attributes(source)
    if "transformers_version" in fields and not hasattr(source, "_get_default_generation_params"):
        fields["top_k"] = fields.get("top_k") or 0  # before transformers 5, None is off and not unset
    return fields


def _undotted(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    """Arguments such as {"rollout.top_p": 0.9}, nested. One whose section is also a key stays as it is."""
    nested: dict[Any, Any] = {}
    for key in fields:
        *sections, last = key.split(".") if isinstance(key, str) else [key]
        if any(".".join(sections[: n + 1]) in fields for n in range(len(sections))):
            sections, last = [], key
        inner = nested
        for name in sections:
            inner = inner.setdefault(name, {})
        inner[last] = fields[key]
    return nested


def _attributes(source: Any) -> dict[str, Any]:
    return {**getattr(source, "__dict__", {}), **(getattr(source, "model_extra", None) or {})}
