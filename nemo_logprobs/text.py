"""Text from a file, a server or a user: showing it safely, and recognising a misspelt key."""

import difflib
from collections.abc import Iterable


def near_miss(key: str, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    """The known name most like `key`, such as "top_p" for "topp". `cutoff` is the least similarity, of 1."""
    return next(iter(difflib.get_close_matches(key, known, n=1, cutoff=cutoff)), None)


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that it cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
