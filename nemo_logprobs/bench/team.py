"""Keeps the ranks in step, whichever of them fails."""

from __future__ import annotations

import datetime
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

TIMEOUT = datetime.timedelta(minutes=2)
"""How long a contender's collective waits for a rank that has failed."""


class Absent(Exception):
    """Something does not apply to this device or this number of ranks."""


class Failed(Exception):
    """Raised on every rank when a step raised on any. `status` is "absent" or "failed"."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Team:
    """Contenders communicate on `group`. The benchmark uses `control`, so the two never cross."""

    def __init__(self, timeout: datetime.timedelta = TIMEOUT) -> None:
        self.rank, self.size, self.timeout = dist.get_rank(), dist.get_world_size(), timeout
        self.control = dist.new_group(backend="gloo")
        self.group = dist.new_group(timeout=timeout)

    def each(self, step: Callable[..., T], *args: Any) -> list[T]:
        """Run a step on every rank, and return all of their results."""
        value, failure = None, None
        try:
            value = step(*args)
        except (Absent, ModuleNotFoundError) as error:
            failure = "absent", str(error)
        except Exception as error:
            failure = "failed", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, (value, failure), group=self.control)
        failures = [failure for _, failure in outcomes if failure]
        if failures:
            if any(status == "failed" for status, _ in failures):
                self.group = dist.new_group(timeout=self.timeout)  # The old one may be in mid-call.
            raise Failed(failures[0][0], " | ".join(dict.fromkeys(reason for _, reason in failures)))
        return [value for value, _ in outcomes]

    def meet(self) -> None:
        """A barrier that leaves the GPU alone."""
        dist.all_reduce(torch.zeros(1), group=self.control)

    def say(self, progress: str) -> None:
        if self.rank == 0:
            print(progress, file=sys.stderr, flush=True)
