"""How large a config may be. Aliases, `${...}` and `defaults:` can each make gigabytes of a few lines."""

from __future__ import annotations

import collections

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
