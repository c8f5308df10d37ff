"""Values as people write them, turned into numbers, flags and ids. Each raises TypeError or ValueError."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any


def is_null(given: Any) -> bool:
    return given is None or (isinstance(given, str) and given.strip().lower() in ("", "null", "none", "~"))


def number(given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real | str):
        raise TypeError
    return within(math.isfinite, float)(given)


def flag(given: Any) -> bool:
    spellings = "false", "true", "0", "1", "no", "yes", "off", "on"  # any other raises ValueError
    return spellings.index(word(given)) % 2 == 1


def within(accepts: Callable[[Any], bool], convert: Callable[[Any], Any] = number) -> Callable[[Any], Any]:
    def checked(given: Any) -> Any:
        if not accepts(value := convert(given)):
            raise ValueError
        return value

    return checked


def integer(given: Any) -> int:
    return int(within(float.is_integer)(given))


natural = within(lambda value: value >= 0, integer)


def _items(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        raise TypeError
    return list(given) if isinstance(given, Collection) and not isinstance(given, str) else [given]


def ids(given: Any) -> tuple[int, ...]:
    return tuple(sorted({natural(item) for item in _items(given)}))


def biases(given: Any) -> tuple[tuple[int, float], ...]:
    pairs = given.items() if isinstance(given, Mapping) else given
    found = sorted((natural(token), number(bias)) for token, bias in pairs)
    return within(lambda pairs: len(dict(pairs)) == len(pairs), tuple)(found)


def words(given: Any) -> tuple[str | tuple[int, ...], ...]:
    found = (item if isinstance(item, str) else tuple(map(natural, item)) for item in _items(given))
    return within(all, tuple)(found)


def texts(given: Any) -> list[str]:
    found = [given] if isinstance(given, str) else given
    if not isinstance(found, list | tuple) or not all(text and isinstance(text, str) for text in found):
        raise ValueError
    return list(found)


def version(given: Any) -> tuple[int, ...]:
    if not isinstance(given, str) or not (match := re.match(r"[vV]?(\d+)\.(\d+)(?:\.(\d+))?", given.strip())):
        raise ValueError
    return tuple(int(part or 0) for part in match.groups())


def word(given: Any) -> str:
    if isinstance(given, Collection) and not isinstance(given, str):
        raise TypeError
    return str(getattr(given, "value", given)).strip().lower()  # vLLM 0.10 has enums
