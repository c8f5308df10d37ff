"""`ParityReport`."""

from __future__ import annotations

import copy
from typing import Any

from ..judge import Verdict
from . import page, terminal


class ParityReport:
    """What `check_parity` found. `str` gives the terminal's summary."""

    def __init__(self, data: dict[str, Any], pictures: dict[str, Any]) -> None:
        self._data, self._pictures = data, pictures

    @property
    def verdict(self) -> Verdict:
        return self._data["verdict"]

    @property
    def diagnosis(self) -> dict[str, Any]:
        """For "sampler" and "trainer": the `cause`, what was `fitted`, a `summary` and a `remedy`."""
        return copy.deepcopy(self._data["diagnosis"])

    def to_dict(self) -> dict[str, Any]:
        """The versioned report, ready for strict JSON."""
        return copy.deepcopy(self._data)

    def to_html(self) -> str:
        """One page that needs no other file, and runs no script."""
        return page.render(self._data, self._pictures)

    def __str__(self) -> str:
        return "\n".join(terminal.render(self._data))

    def __repr__(self) -> str:
        return f"<ParityReport {self.verdict}: {self._data['reason']!r}>"
