"""Checking the parts of another project that an adapter relies on, and replacing some of them.

A seam is a path such as "trl.trainer.grpo_trainer:GRPOTrainer._compute_loss": a module, a colon, and the
attributes that lead from it.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

_ORIGINAL = "_nemo_logprobs_replaces"


@dataclasses.dataclass(frozen=True)
class Host:
    """A project that an adapter runs inside: its name in messages, and the versions that were run."""

    name: str
    versions: str

    def require(self, *paths: str) -> None:
        """Raises one ImportError that lists every path that is not there."""
        self.check(dict.fromkeys(paths))

    def probe(self, claim: str, holds: Callable[[], bool]) -> None:
        """Raises ImportError unless `holds`, which runs some of the host's code on a tiny input, is true.

        `claim` completes "expected that ...". What a function does outlasts its signature and its source.
        """
        try:
            held = holds()
        except Exception as error:
            raise self.error(f"Expected that {claim}, but trying it raised {error!r}") from error
        if not held:
            raise self.error(f"Expected that {claim}")

    def check(self, seams: Mapping[str, str | None]) -> None:
        """Raises one ImportError that lists every seam that has moved.

        Each path maps to None if it need only exist, or else to its parameters' names. "a, b" allows those
        alone, in that order. "a, b, ..." allows more after them, and "..., a, b" allows them anywhere.
        """
        moved = [problem for path, names in seams.items() if (problem := _problem(path, names))]
        if moved:
            raise self.error(*moved)

    def replace(self, replacements: Mapping[str, Callable[[Any], Any]], alone: Collection[str] = ()) -> None:
        """Sets each path to `make(original)`: all of them, or none if a path is missing or a `make` raises.

        A module's function or class is also replaced in the loaded modules of its package that imported it by
        name, unless its path is in `alone`. A path that was replaced before is left as it is, so a second
        call changes nothing.
        """
        self.require(*replacements)
        changes = []
        for path, make in replacements.items():
            owner, name = _owner(path)
            original = getattr(owner, name)
            if _ORIGINAL in getattr(original, "__dict__", {}):
                continue
            replacement = make(original)
            setattr(replacement, _ORIGINAL, original)
            everywhere = inspect.ismodule(owner) and path not in alone
            places = _bindings(owner, original) if everywhere else [(owner, name)]
            changes += [(*place, replacement) for place in places]
        for owner, name, replacement in changes:
            setattr(owner, name, replacement)

    def error(self, *problems: str) -> ImportError:
        return ImportError(
            f"nemo_logprobs was run with {self.name} {self.versions}, and does not fit the {self.name} here. "
            "Nothing was changed.\n"
            + "".join(f"- {problem}\n" for problem in problems)
            + f"Use {self.name} {self.versions}, or a newer nemo_logprobs."
        )


def original(path: str) -> Any:
    """The host's own object at `path`, even after it or its class was replaced."""
    module, attributes = path.split(":")
    found = importlib.import_module(module)
    for name in attributes.split("."):
        found = getattr(found, name)
        found = getattr(found, "__dict__", {}).get(_ORIGINAL, found)
    return found


def arguments(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """A call to a host's function, with its defaults filled in.

    A wrapper takes `*args, **kwargs`, reads or sets the few that it needs by name in `.arguments`, and passes
    on `.args` and `.kwargs`. So the host may add parameters, or reorder them.
    """
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call


def _owner(path: str) -> tuple[Any, str]:
    module, attributes = path.split(":")
    *parents, name = attributes.split(".")
    return functools.reduce(getattr, parents, importlib.import_module(module)), name


def _problem(path: str, names: str | None) -> str | None:
    try:
        found = original(path)
    except (ImportError, AttributeError) as error:
        return f"{path} cannot be loaded: {error}"
    if names is None:
        return None
    actual, wanted = list(inspect.signature(found).parameters), names.replace(",", " ").split()
    if wanted[:1] == ["..."]:
        fits = set(wanted[1:]) <= set(actual)
    elif wanted[-1:] == ["..."]:
        fits = actual[: len(wanted) - 1] == wanted[:-1]
    else:
        fits = actual == wanted
    return None if fits else f"{path} takes ({', '.join(actual)}), and ({names}) was expected"


def _bindings(home: Any, value: Any) -> list[tuple[Any, str]]:
    """Every name for `value` in the loaded modules of the package that `home` belongs to."""
    package = home.__name__.partition(".")[0]
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    return [
        (module, name)
        for module in modules
        for name, bound in getattr(module, "__dict__", {}).items()
        if bound is value
    ]
