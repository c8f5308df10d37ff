"""A config file merged with the files that its `defaults:` names, in NeMo RL's form or in Hydra's."""

from __future__ import annotations

import importlib.util
import os
import re
import reprlib
from pathlib import Path
from typing import Any

from .files import Section, normal, parse, read_text
from .limits import MAX_DEPTH, Budget, too_deep
from .watch import observe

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
        text = read_text(path, self.budget)
        own = parse(text, path, self.budget)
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
