"""Where the rollouts come from, and how a message points at one."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Iterable
from typing import Any

MAX_LISTED = 6  # the lines that a sentence names


@dataclasses.dataclass(kw_only=True)
class Source:
    """One file, or the rollouts that were passed in memory."""

    name: str
    unit: str = "line"  # what it numbers: "sample" in a file that has no lines
    step: int | None = None  # the training step in its name
    newest_version: int = 0  # of the weights that sampled its tokens
    first: int = sys.maxsize  # once it is read, its first rollout's number. They run on from file to file


@dataclasses.dataclass(kw_only=True)
class Sources:
    source: str  # a name for them all
    files: list[Source] = dataclasses.field(default_factory=list)

    def file_of(self, rollout: int) -> int:
        """An index into `files`."""
        return max(bisect.bisect(self.files, rollout, key=lambda file: file.first) - 1, 0)

    def short_name(self, index: int) -> str:
        """Without the folder that all the files are in."""
        return os.path.normpath(self.files[index].name).removeprefix(self._folder)

    @functools.cached_property
    def _folder(self) -> str:
        try:
            return os.path.join(os.path.commonpath([os.path.dirname(file.name) for file in self.files]), "")
        except ValueError:  # some are absolute, and some not
            return ""

    def place(self, line: int, rollout: int) -> dict[str, Any]:
        """For the JSON. `where` is the same in words."""
        file, where = self.files[self.file_of(rollout)].name, self.where([(line, rollout)])
        return {"file": file, "line": line, "rollout": rollout, "where": where}

    def where(self, places: Iterable[tuple[int, int]]) -> str:
        """(line, rollout) pairs in words: "lines 2, 5 and 9", or "a.jsonl, line 2; b.pt, sample 3"."""
        ordered, parts = sorted(set(places), key=lambda place: place[1]), []
        for index, some in itertools.groupby(ordered[:MAX_LISTED], lambda place: self.file_of(place[1])):
            file = self.files[index]
            *most, last = (locate(line, rollout - file.first + 1) for line, rollout in some)
            listed = f"{file.unit}s {', '.join(most)} and {last}" if most else f"{file.unit} {last}"
            parts.append(f"{self.short_name(index)}, {listed}" if len(self.files) > 1 else listed)
        more = len(ordered) - MAX_LISTED
        return "; ".join(parts) + (f", and {more:,} more" if more > 0 else "")

    def error(self, line: int, problem: object, rollout: int = 0) -> ValueError:
        file = self.files[self.file_of(rollout)]
        return ValueError(f"{file.name}, {file.unit} {locate(line, rollout - file.first + 1)}: {problem}")


def locate(line: int, rollout: int) -> str:
    """The line, and where several rollouts share lines, which of the file's is meant."""
    return f"{line} (rollout {rollout})" if rollout > line else str(line)
