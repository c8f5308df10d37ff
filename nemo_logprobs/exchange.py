"""What ranks send each other so that they raise together: digests, and the words of an error."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .kept import KeptSets


@contextlib.contextmanager
def together(
    group: dist.ProcessGroup | None, kind: str, logits: Any, facts: dict[str, Any]
) -> Iterator[None]:
    """Ends its block with one small exchange, so that the ranks of `group` all raise if one of them did.

    They also raise if they disagree on `facts`, which the block may add to. With one of these for the
    vocabulary group inside one for the context-parallel group, an error reaches every rank of both.
    """
    if group is None:
        yield
        return
    problem = None
    try:
        yield
    except Exception as error:
        problem = problem_of(error)
    device = device_for(group, logits)
    digests = {name: _digest(value, device) for name, value in facts.items()}
    record = _digest(torch.stack([_digest(problem, device), *digests.values()]), device)[None]
    records = [torch.empty_like(record) for _ in range(group.size())]
    dist.all_gather(records, record, group)
    if bool((torch.stack(records) == record).all()) and problem is None:
        return

    reports: list[Any] = [None] * group.size()
    dist.all_gather_object(reports, (problem, {name: int(value) for name, value in digests.items()}), group)
    if any(theirs is not None for theirs, _ in reports):
        raise ValueError(first_problem([theirs for theirs, _ in reports], kind))
    name = next(name for name in facts if len({theirs[name] for _, theirs in reports}) > 1)
    raise ValueError(
        f"The ranks of the {kind} group disagree on {name}. They must make the same call on the same, whole "
        f"sequences, each with its own part of the logits. Check that the group is the {kind} one."
    )


def _digest(value: Any, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full((), text_digest(repr(value)), device=device)  # a copy would wait for a GPU
    return column_digests(value.reshape(-1, 1).long())[0].to(device) + text_digest(str(value.shape))


def problem_of(error: Exception) -> str:
    """Whatever went wrong, the other ranks are waiting to hear of it."""
    return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"


def first_problem(problems: Sequence[str | None], kind: str) -> str:
    rank, problem = next((rank, problem) for rank, problem in enumerate(problems) if problem is not None)
    return problem if len(set(problems)) == 1 else f"On rank {rank} of the {kind} group: {problem}"


@functools.lru_cache(maxsize=1024)
def text_digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "little")


def column_digests(table: Tensor) -> Tensor:
    """A hash of each column that depends on the order of its rows. The arithmetic wraps."""
    mixed = table + torch.arange(len(table), device=table.device)[:, None] * 0x2545F4914F6CDD1D
    for multiplier in (0x5851F42D4C957F2D, 0x14057B7EF767814F):
        mixed = (mixed ^ (mixed >> 31)) * multiplier
    return (mixed ^ (mixed >> 31)).sum(0)


def sets_digest(kept: KeptSets) -> Tensor:
    """Taken in parts, since the ids can be many and a digest needs several copies of its input."""
    parts = [kept.offsets + 1, *kept.ids.split(1 << 18)]
    return column_digests(torch.stack([column_digests(part.long()[:, None]) for part in parts]))[0]


def device_for(group: dist.ProcessGroup, logits: Any) -> torch.device:
    """The logits' device, unless they are so wrong that the group can't communicate there."""
    served = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if isinstance(logits, Tensor) and logits.device.type in served:
        return logits.device
    return torch.device("cpu" if "cpu" in served else served[0])
