"""Raising on all ranks when one fails, so that none is left waiting in a collective.

Around work on tensors, use `raise_on_all_ranks`. Each rank sends one small `Record`, even if it has failed.
Only if the records show a failure or a difference does a second, slow exchange of `Report`s find the message.
Around work on Python objects, where speed doesn't matter, use `gather_or_raise`.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .shard import Shard

MustMatch = dict[str, Any]
"""What the ranks must agree on, by name: integer tensors, and other values, which are compared by `repr`."""

PART = 1 << 18  # A longer tensor is hashed in parts, which bounds the temporary memory.


Block = TypeVar("Block")


class Record(NamedTuple):
    failed: int = 0
    self_check_failed: int = 0
    width: int = 0  # of this rank's logits
    teacher_width: int = 0
    start: int = 0  # its vocab_start, if it was given
    host_digest: int = 0  # a hash of the options
    device_digest: int = 0  # a hash of the tensors, such as the targets


class Report(NamedTuple):
    """What a rank sends in the second exchange."""

    problem: str | None
    must_match: dict[str, int]  # the digest of each
    details: Any = None


def gather_or_raise(
    outcome: Any,
    group: dist.ProcessGroup | None,
    cause: BaseException | None = None,
    combine: Callable[[list[Exception]], Exception] = lambda errors: errors[0],
) -> list[Any]:
    """All-gathers each rank's `outcome`. If any is an exception, all ranks raise `combine` of those instead.

    `cause` is the error behind this rank's outcome. Ctrl-C, an exit or a lack of memory is raised as it was.
    """
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(outcomes, outcome, group)
    if isinstance(cause, KeyboardInterrupt | SystemExit | MemoryError | torch.OutOfMemoryError):
        raise cause
    if errors := [each for each in outcomes if isinstance(each, Exception)]:
        raise combine(errors) from cause
    return outcomes


@contextlib.contextmanager
def raise_on_all_ranks(
    group: dist.ProcessGroup | None, kind: str, logits: Any, must_match: MustMatch
) -> Iterator[None]:
    """Ends its block with an exchange, so that the ranks of `group` all raise if one of them did.

    They also raise if they disagree on `must_match`, which the block may add to. `kind` names the group in
    errors, and `logits` gives the device.
    """
    if group is None:
        yield
        return
    with report_failure(group, kind, logits):
        yield
        text, tensors = split(must_match)
        record = pack(Record(host_digest=text_digest(text)), tensors, device_for(group, logits))
    if not alike(unpack(gather(group, record).tolist())):
        compare(group, kind, Report(None, digests_of(must_match)))


class report_failure:
    """The first half of `raise_on_all_ranks`, for a block that is followed by an exchange of its caller's.

    If the block raises, this rank joins that exchange with a record of `size` int64s that says it failed.
    Bad input becomes the same ValueError on every rank. Any other error, such as running out of memory,
    stays as it is on this rank, and the others raise a ValueError that names it.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, kind: str, logits: Any, size: int = len(Record._fields)
    ) -> None:
        self.group, self.kind, self.logits, self.size = group, kind, logits, size

    def __enter__(self: Block) -> Block:
        return self

    def __exit__(self, _type: Any, error: BaseException | None, _traceback: Any) -> None:
        if self.group is None or not isinstance(error, Exception):
            return
        failed = torch.ones(self.size, dtype=torch.int64, device=device_for(self.group, self.logits))
        gather(self.group, failed)
        if isinstance(error, ValueError):
            compare(self.group, self.kind, Report(str(error), {}))
        else:
            gather_or_raise(Report(f"{type(error).__name__}: {error}", {}), self.group)


def pack(record: Record, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The record on the device, with the digest of `tensors`. It doesn't wait."""
    packed = torch.tensor(record, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
    if tensors:
        digest([each.to(device) for each in tensors], out=packed[-1])
    return packed


def gather(group: dist.ProcessGroup, record: Tensor) -> Tensor:
    return Shard(0, 0, group).gather(record[None]).view(-1)


def unpack(numbers: list[int]) -> list[Record]:
    size = len(Record._fields)
    return [Record._make(numbers[at : at + size]) for at in range(0, len(numbers), size)]


def alike(records: Sequence[Record]) -> bool:
    """Whether no rank has failed, and all have the same digests."""
    return not records[0].failed and len({(r.failed, r.host_digest, r.device_digest) for r in records}) == 1


def compare(group: dist.ProcessGroup, kind: str, report: Report) -> list[Any]:
    """The second exchange. It raises for a problem or a difference, or returns each rank's details."""
    reports = gather_or_raise(report, group)
    require_no_problem([each.problem for each in reports], kind)
    for name in dict.fromkeys(name for each in reports for name in each.must_match):
        if len({each.must_match.get(name) for each in reports}) > 1:
            raise ValueError(
                f"The ranks of the {kind} group disagree on {name}. They must make the same call on the "
                "same, whole sequences, each with its own part of the logits. Check that the group is the "
                f"{kind} one."
            )
    return [each.details for each in reports]


def require_no_problem(problems: Sequence[str | None], kind: str) -> None:
    for rank, problem in enumerate(problems):
        if problem is not None:
            raise ValueError(
                problem if len(set(problems)) == 1 else f"On rank {rank} of the {kind} group: {problem}"
            )


def split(must_match: MustMatch) -> tuple[str, list[Tensor]]:
    """The plain values and the tensors' shapes as one text, and the tensors."""
    known = [value.shape if isinstance(value, Tensor) else value for value in must_match.values()]
    return repr(known), [value for value in must_match.values() if isinstance(value, Tensor)]


def digests_of(must_match: MustMatch) -> dict[str, int]:
    """A digest for each value. It waits for the device."""
    return {
        name: text_digest(repr((value.shape, int(digest([value]))) if isinstance(value, Tensor) else value))
        for name, value in must_match.items()
    }


def text_digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "little")


def digest(tensors: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
    """A multilinear hash: the sum of the values times fixed, random, odd numbers. The arithmetic wraps.

    If values differ by less than 2^32, the chance that their hashes don't is at most 2^-32.
    """
    parts = [each.reshape(-1) for each in tensors]
    parts = [
        part if part.numel() <= PART else torch.stack([digest([piece]) for piece in part.split(PART)])
        for part in parts
    ]
    flat = parts[0] if len(parts) == 1 else torch.cat(parts)
    count = flat.numel()
    return torch.sum(flat * _multipliers((count - 1).bit_length(), flat.device)[:count], 0, out=out)


@functools.cache
def _multipliers(bits: int, device: torch.device) -> Tensor:
    # Hidden from dispatch modes: selective checkpointing expects the same operations when it recomputes.
    with _disable_current_modes():
        numbers = torch.empty(1 << bits, dtype=torch.int64, device="cpu")
        return numbers.random_(generator=torch.Generator().manual_seed(0)).bitwise_or_(1).to(device)


def device_for(group: dist.ProcessGroup, logits: Any) -> torch.device:
    """The logits' device if the group can communicate there, or else one where it can."""
    served = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if isinstance(logits, Tensor) and logits.device.type in served:
        return logits.device
    return torch.device("cpu" if "cpu" in served else served[0])
