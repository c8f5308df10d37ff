"""What the readers of dumps share."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from ..record import PER_TOKEN, Rollout, bad, list_of, token_ids

_MAX_KEYS = 40


@dataclasses.dataclass(kw_only=True)
class RolloutFile:
    """Numbered rollouts, to be read once. The last two fields fill in as they are read."""

    name: str
    rollouts: Iterable[tuple[int, Rollout]] = ()
    unit: str = "line"  # what the numbers count, from 1
    trainer: str | None = None  # whose dump it is. A dump has no sampling settings
    notes: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )  # samples, by note


def holds(value: object) -> str:
    """For an error: "holds content, rewards and idx", or "is a list"."""
    if not isinstance(value, Mapping):
        return f"is a {type(value).__name__}"
    keys = [key if isinstance(key, str) else type(key).__name__ for key, x in value.items() if x is not None]
    names = [textwrap.shorten(key[:200], 60, placeholder="...") for key in keys[:_MAX_KEYS]]
    names += [f"{len(keys) - _MAX_KEYS:,} more keys"] * (len(keys) > _MAX_KEYS)
    return "holds " + (" and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]])) or "nothing")


def require(sample: Mapping[str, Any], names: Iterable[str], remedy: str) -> None:
    if absent := [name for name in names if sample.get(name) is None]:
        raise ValueError(f"There is no {' or '.join(absent)}. The sample {holds(sample)}. {remedy}")


def flags(name: str, value: object, length: int) -> list[bool]:
    return _sized(name, list_of(name, value, PER_TOKEN["loss_mask"]), length)


def logprobs(name: str, value: object, length: int) -> list[float | None]:
    return _sized(name, list_of(name, value, PER_TOKEN["logprobs"]), length)


def count(name: str, value: object, most: int) -> int:
    """A number of tokens."""
    with contextlib.suppress(ValueError):
        if (number := token_ids(name, [value])[0]) <= most:
            return number
    raise bad(name, value, f"a whole number from 0 to {most}, to fit the sample's tokens")


def _sized(name: str, items: list[Any], length: int) -> list[Any]:
    if len(items) != length:
        raise ValueError(
            f"{name} has {len(items)} entries for {length} tokens. Dump the whole list: not a shifted one, "
            "or one rank's share under context parallelism."
        )
    return items
