"""A YAML, JSON or TOML file with its parents, as plain data whose keys know where they were written."""

from __future__ import annotations

import collections
import contextvars
import functools
import importlib.util
import json
import os
import re
import reprlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

# How large a config may be. Aliases, `${...}` and `defaults:` can each make gigabytes of a few lines.

MAX_DEPTH = 64

LIMITS = {
    "bytes": 4_000_000,
    "values": 300_000,  # room for a list of every token id
    "characters": 4_000_000,
    "files": 256,
    "characters of ${...}": 4_000,
}
"""For one config in all, with its parents, and with each alias counted as what it stands for."""


class PastLimit(ValueError):
    """A config is larger than one of `LIMITS`."""


class Budget:
    """What has been spent on reading one config."""

    def __init__(self) -> None:
        self._spent: collections.Counter[str] = collections.Counter()

    def spend(self, amount: int, unit: str, where: object) -> None:
        self._spent[unit] += amount
        if self._spent[unit] > LIMITS[unit]:
            raise PastLimit(
                f"{where} takes the config past the limit of {LIMITS[unit]:,} {unit}, counting what it "
                "inherits and expands to. Pass a config that has the sampling settings alone."
            )


def too_deep(where: object) -> ValueError:
    return ValueError(f"{where} is nested more than {MAX_DEPTH} levels deep. Flatten it.")


# What was read is remembered until the config, or a file or variable that it draws on, changes.

T = TypeVar("T")
Reading = tuple[Callable[..., Any], tuple[Any, ...], Any]  # a function, its arguments, and what it gave

_readings: contextvars.ContextVar[list[Reading] | None] = contextvars.ContextVar("readings", default=None)


def observe(read: Callable[..., T], *arguments: Any) -> T:
    """`read(*arguments)`. Every file or variable that a config draws on is read through this."""
    value = read(*arguments)
    if (readings := _readings.get()) is not None:
        readings.append((read, arguments, value))
    return value


def remembered(key: Any, function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, or its last result under this key if all that it observed is unchanged."""
    slot = {} if key is None else _slot(function, key)
    if "last" in slot:
        result, readings = slot["last"]
        try:
            if all(read(*given) == value for read, given, value in readings):
                return result
        except OSError:  # a file is gone, which `function` will report
            pass
    token = _readings.set(readings := [])
    try:
        result = function(*arguments)
    finally:
        _readings.reset(token)
    slot["last"] = result, readings
    return result


@functools.lru_cache(maxsize=32)
def _slot(function: Callable[..., Any], key: Any) -> dict[str, Any]:
    return {}


# One file.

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


def _read_text(path: Path, budget: Budget) -> str:
    data = observe(_read_bytes, path)
    budget.spend(len(data), "bytes", path)
    return decode(data)


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(LIMITS["bytes"] + 1)


def decode(data: bytes) -> str:
    """A byte that is not text becomes U+FFFD: harmless in a comment, and refused in a setting."""
    return data.decode(json.detect_encoding(data), errors="replace")


def _parse(text: str, path: Path, budget: Budget) -> Section:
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


# A file and those that its `defaults:` names, in NeMo RL's form or in Hydra's.

_PACKAGE_HEADER = re.compile(r"\A(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)")


def compose(path: Path, budget: Budget) -> Section:
    try:
        return _Composer(budget).load(path, package="", children=())
    except RecursionError:
        raise too_deep(path) from None


class _Composer:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.choices: dict[str, Any] = {}  # for each of Hydra's config groups, the file chosen
        self.roots: list[Path] = []

    def load(self, path: Path, package: str, children: tuple[Path, ...]) -> Section:
        """The file and its parents, placed under the dotted key `package`."""
        text = _read_text(path, self.budget)
        own = _parse(text, path, self.budget)
        if header := _PACKAGE_HEADER.match(text):
            package = header[1]
        if package.count(".") > MAX_DEPTH:
            raise too_deep(path)
        if not children:
            self.roots = [path.parent, *_search_path(own, self.budget)]
        defaults = next((key for key in own if normal(key) == "defaults"), None)
        where = f"{defaults} in {own.places.get(defaults)}"
        entries = own.pop(defaults, None) or []
        entries = entries if isinstance(entries, list) else [entries]
        self.budget.spend(len(entries), "files", where)

        parents = []
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            if isinstance(entry, Section) and len(entry) == 1:
                [(key, name)] = entry.items()
            elif isinstance(entry, str):
                key, name = "", entry
            else:
                raise ValueError(
                    f"{where} has the entry {reprlib.repr(entry)}. Expected a file's name, or `group: name`."
                )
            *keywords, target = str(key).split() or [""]
            if target:
                name = self.choices.setdefault(target, name)  # a child file's choice overrides its parents'
            if "override" not in keywords and name is not None:
                parents.append((target, str(name), "optional" in keywords))

        merged = Section()
        for target, name, optional in parents:
            if name == "_self_":
                merged = self._merge(merged, _nest(own, package, str(path)), top=True)
                continue
            group, _, inner = target.partition("@")
            if not target and "@" in name and not self._find(path.parent, name):  # as in ../envs@_here_
                name, _, inner = name.rpartition("@")
            name = re.sub(r"\$\{([\w/@.]+)\}", lambda match: str(self.choices.get(match[1], match[0])), name)
            parent = self._find(path.parent, f"{group}/{name}" if group else name)
            if parent is None and optional:
                continue
            if parent is None:
                raise ValueError(
                    f"{where} names {name!r}, and there is no such file in {path.parent / group}. "
                    "Correct the name, which is relative to the file that gives it. For one in "
                    "hydra.searchpath, run from the trainer's folder or install its package."
                )
            chain = (*children, path)
            if any(parent.samefile(child) for child in chain):
                cycle = " -> ".join(map(str, (*chain, parent)))
                raise ValueError(f"{where} makes an inheritance cycle: {cycle}. Remove one link.")
            inner = inner or group.strip("./").replace("/", ".")
            merged = self._merge(merged, self.load(parent, f"{package}.{inner}", chain), top=True)
        return merged

    def _merge(self, base: Section, over: Section, top: bool = False) -> Section:
        self.budget.spend(len(base), "values", next(iter(over.places.values()), "Inheritance"))
        merged = Section((key, value, base.places[key]) for key, value in base.items())
        for key, value in over.items():
            if isinstance(value, Section):
                replaces = top and value.pop("_override_", False)  # NeMo RL honours this at the top alone
                if isinstance(base.get(key), Section) and not replaces:
                    value = self._merge(base[key], value)
            elif value == "???" and key in base:
                continue
            merged[key], merged.places[key] = value, over.places[key]
        return merged

    def _find(self, folder: Path, name: str) -> Path | None:
        paths = [folder / name, *(root / name.lstrip("/") for root in self.roots)]
        candidates = (Path(f"{path}{suffix}") for path in paths for suffix in ("", ".yaml"))
        found = next((path for path in candidates if observe(os.path.isfile, path)), None)
        if found and (short := Path(os.path.normpath(found))).resolve() == found.resolve():
            return short  # without "..", unless a symlink makes that another file
        return found


def _search_path(tree: Section, budget: Budget) -> list[Path]:
    """The folders in `hydra.searchpath`. A package is located, and not imported."""
    hydra = tree.get("hydra")
    folders = []
    urls = hydra.get("searchpath") if isinstance(hydra, Section) else None
    for url in urls if isinstance(urls, list) else ():
        budget.spend(1, "files", f"hydra.searchpath in {tree.places['hydra']}")
        scheme, _, location = str(url).rpartition("://")
        if scheme != "pkg":
            folders.append(Path(location))
            continue
        package, *inner = re.split(r"[./]", location)
        if package and (spec := importlib.util.find_spec(package)):
            folders += [Path(folder, *inner) for folder in spec.submodule_search_locations or ()]
    return folders


def _nest(tree: Section, package: str, place: str) -> Section:
    for key in reversed(package.rpartition("_global_")[2].split(".")):
        if key not in ("", "_here_"):
            tree = Section([(key, tree, place)])
    return tree
