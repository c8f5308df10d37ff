"""One YAML or JSON file as plain data, in which every key remembers where it was written."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .watch import observe


class Section(dict):
    """A mapping from a file. `places` holds each key's "file" or "file:line"."""

    def __init__(self, entries: Iterable[tuple[Any, Any, str]] = ()) -> None:
        super().__init__()
        self.places: dict[Any, str] = {}
        for key, value, place in entries:
            self[key], self.places[key] = value, place


def normal(key: Any) -> str:
    return str(key).strip().lower()


def read_text(path: Path) -> str:
    return decode(observe(Path.read_bytes, path), path)


def decode(data: bytes, path: Path) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        try:
            return data.decode("cp1252")
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not text. Expected YAML or JSON; save it as UTF-8.") from None


def parse(text: str, path: Path) -> Section:
    tree = _parse_json(text, path) if path.suffix.lower() == ".json" else _parse_yaml(text, path)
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


def _parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: _unique([(*p, str(path)) for p in pairs]))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}:{error.lineno} is not valid JSON: {error.msg}. Correct it.") from None


def _parse_yaml(text: str, path: Path) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):  # builds only plain data
        pass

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
    try:
        documents = [document for document in yaml.load_all(text, Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{path}{line} is not plain YAML: {error.problem}. Correct it.") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {str(error).splitlines()[0]}. Correct it.") from None
    if len(documents) > 1:
        raise ValueError(f"{path} holds {len(documents)} YAML documents. Expected one; remove the others.")
    return documents[0] if documents else None
