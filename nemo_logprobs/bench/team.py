"""Keeps the ranks in step, whichever of them fails."""

from __future__ import annotations

import datetime
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..distributed.exchange import gather_or_raise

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
        outcome: T | Exception
        try:
            outcome = step(*args)
        except (Absent, ModuleNotFoundError) as error:
            outcome = Absent(str(error))
        except Exception as error:
            outcome = RuntimeError(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
        return gather_or_raise(outcome, self.control, combine=self._failure)

    def _failure(self, errors: list[Exception]) -> Failed:
        if not all(isinstance(error, Absent) for error in errors):
            self.group = dist.new_group(timeout=self.timeout)  # The old one may be in mid-call.
        status = "absent" if isinstance(errors[0], Absent) else "failed"
        return Failed(status, " | ".join(dict.fromkeys(map(str, errors))))

    def meet(self) -> None:
        """A barrier that leaves the GPU alone."""
        dist.all_reduce(torch.zeros(1), group=self.control)

    def say(self, progress: str) -> None:
        if self.rank == 0:
            print(progress, file=sys.stderr, flush=True)
