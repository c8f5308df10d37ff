"""One YAML, JSON or TOML file as plain data, in which every key remembers where it was written."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .limits import LIMITS, MAX_DEPTH, Budget, too_deep
from .watch import observe

_LONGEST_NUMBER = 100  # YAML's base-60 numbers take quadratic time
_DEEP_TOML_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{MAX_DEPTH}}}""")


class Section(dict):
    """A mapping from a file. `places` holds each key's "file" or "file:line"."""

    def __init__(self, entries: Iterable[tuple[Any, Any, str]] = ()) -> None:
        super().__init__()
        self.places: dict[Any, str] = {}
        for key, value, place in entries:
            self[key], self.places[key] = value, place


def normal(key: Any) -> str:
    return str(key).strip().lower()


def read_text(path: Path, budget: Budget) -> str:
    data = observe(_read_bytes, path)
    budget.spend(len(data), "bytes", path)
    return decode(data)


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(LIMITS["bytes"] + 1)


def decode(data: bytes) -> str:
    """A byte that is not text becomes U+FFFD: harmless in a comment, and refused in a setting."""
    return data.decode(json.detect_encoding(data), errors="replace")


def parse(text: str, path: Path, budget: Budget) -> Section:
    read = {".json": _parse_json, ".toml": _parse_toml}.get(path.suffix.lower(), _parse_yaml)
    try:
        tree = read(text, path, budget)
    except RecursionError:
        raise too_deep(path) from None
    if tree is None:
        return Section()
    if not isinstance(tree, Section):
        raise ValueError(
            f"{path} holds a {type(tree).__name__}. Expected keys with values, at its top level."
        )
    return tree


def _unique(entries: list[tuple[Any, Any, str]]) -> Section:
    section = Section(entries)
    for key, value, place in entries:
        if value is not section[key] and value != section[key]:
            raise ValueError(f"{key} in {place} is given again with another value. Remove one of the two.")
    return section


def _parse_json(text: str, path: Path, budget: Budget) -> Any:
    def section(pairs: list[tuple[str, Any]]) -> Section:
        return _unique([(*pair, place) for pair in pairs])

    budget.spend(sum(map(text.count, ",:[{")), "values", path)
    place = str(path)
    try:
        return json.loads(text, object_pairs_hook=section, parse_int=_number_or_text(int))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}:{error.lineno} is not valid JSON: {error.msg}. Correct it.") from None


def _number_or_text(read: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: read(text) if len(text) <= _LONGEST_NUMBER else text


def _parse_toml(text: str, path: Path, budget: Budget) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    def convert(value: Any) -> Any:
        if isinstance(value, dict):
            return Section((key, convert(item), place) for key, item in value.items())
        return [convert(item) for item in value] if isinstance(value, list) else value

    # Both come first, since the parser can't be stopped, and takes quadratic time over a dotted key.
    budget.spend(sum(map(text.count, ",=.[")), "values", path)
    if _DEEP_TOML_KEY.search(text):
        raise too_deep(path)
    place = str(path)
    try:
        return convert(tomllib.loads(text))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML: {error}. Correct it.") from None


def _measure_yaml(events: Iterable[Any], path: Path, budget: Budget) -> None:
    """Spend what the text expands to, before anything is built."""
    import yaml

    sizes: dict[str | None, tuple[int, int]] = {}  # by anchor: values, and characters
    opened: list[tuple[str | None, int, int]] = []  # each open list's or mapping's anchor, and where it began
    values = characters = 0
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            sizes[anchor] = values - values_before, characters - characters_before
            continue
        if isinstance(event, yaml.ScalarEvent):
            size = sizes[event.anchor] = 1, len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, *_ in opened):
                line = event.start_mark.line + 1
                raise ValueError(f"{path}:{line} has an alias inside its own anchor. Write the value out.")
            size = sizes.get(event.anchor, (1, 0))  # the loader refuses one that is unknown
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            size = 1, 0
        else:
            continue
        values, characters = values + size[0], characters + size[1]
        if len(opened) > MAX_DEPTH:
            raise too_deep(f"{path}:{event.start_mark.line + 1}")
        if values > LIMITS["values"] or characters > LIMITS["characters"]:
            break
    budget.spend(values, "values", path)
    budget.spend(characters, "characters", path)


def _has_tab(text: str, line: int, column: int) -> bool:
    """Whether the line has one up to that column. libyaml's message seldom says so."""
    lines = text.splitlines()
    return line < len(lines) and "\t" in lines[line][: column + 1]


def _parse_yaml(text: str, path: Path, budget: Budget) -> Any:
    import yaml

    safe: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # either builds only plain data

    class Loader(safe):
        pass

    def scalar(loader: Loader, node: yaml.ScalarNode) -> Any:
        try:
            return _number_or_text(lambda _: safe.yaml_constructors[node.tag](loader, node))(node.value)
        except (ValueError, LookupError):  # such as 0x_. It is refused if it is a setting's
            return node.value

    def entries(loader: Loader, pairs: list) -> list[tuple[Any, Any, str]]:
        return [
            (key.value, loader.construct_object(value, deep=True), f"{path}:{key.start_mark.line + 1}")
            for key, value in pairs
            if isinstance(key, yaml.ScalarNode)
        ]

    def section(loader: Loader, node: yaml.MappingNode) -> Section:
        _unique(entries(loader, [pair for pair in node.value if pair[0].value != "<<"]))
        loader.flatten_mapping(node)  # what `<<` merges in may be overridden
        return Section(entries(loader, node.value))

    Loader.add_constructor("tag:yaml.org,2002:map", section)
    Loader.add_constructor("tag:yaml.org,2002:timestamp", Loader.construct_yaml_str)
    for kind in ("int", "float", "bool"):
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", scalar)
    try:
        _measure_yaml(yaml.parse(text, Loader), path, budget)
        documents = [document for document in yaml.load_all(text, Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "Correct it."
        if error.problem_mark and _has_tab(text, error.problem_mark.line, error.problem_mark.column):
            remedy = "That line has a tab, where YAML allows only spaces. Replace it."
        raise ValueError(f"{path}{line} is not plain YAML: {error.problem}. {remedy}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {str(error).splitlines()[0]}. Correct it.") from None
    if len(documents) > 1:
        raise ValueError(f"{path} holds {len(documents)} YAML documents. Expected one; remove the others.")
    return documents[0] if documents else None
