"""Keeping what was read from a config until the config, or a file or variable that it draws on, changes."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar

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
