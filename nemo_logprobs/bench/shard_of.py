"""One rank of a tensor-parallel group on a single device, with the other ranks' part played from a recording.

The rank's kernels get the very values that they would get in the group, so they do the same work. Each
collective becomes a copy on the device: the time to communicate and to wait for other ranks is left out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Collective(NamedTuple):
    sent_bytes: int
    received: Tensor


class _Unrecorded(BaseException):
    """Stops a rank at the first collective that has no result yet. No `except Exception` may catch it."""

    def __init__(self, sent: Tensor, combine: Callable[[Tensor], Tensor]) -> None:
        self.sent, self.combine = sent.detach().clone(), combine


class _Done:
    def wait(self, *_: Any) -> bool:
        return True


class RecordedGroup(dist.ProcessGroup):
    """Answers a call's collectives from `recording`, in order. Set `position` to 0 before each call."""

    recording: list[Collective]
    position = 0

    def allreduce(self, tensors: Any, options: Any = None) -> Any:  # type: ignore[override]
        tensors[0].copy_(self._next(tensors[0], functools.partial(_reduce, options)))
        return _Done()

    def allgather(self, outputs: Any, inputs: Any, options: Any = None) -> Any:
        for output, part in zip(outputs[0], self._next(inputs[0], torch.clone), strict=True):
            output.copy_(part)
        return _Done()

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        output.copy_(self._next(input, lambda stacked: stacked.view(output.shape)))
        return _Done()

    _allgather_base = all_gather_single  # Its name in older versions of torch.

    def _next(self, sent: Tensor, combine: Callable[[Tensor], Tensor]) -> Tensor:
        if self.position == len(self.recording):
            raise _Unrecorded(sent, combine)
        self.position += 1
        return self.recording[self.position - 1].received


def record(call: Callable[[RecordedGroup], object], ranks: int) -> RecordedGroup:
    """Rank 0's group for `call`, which must take the same collectives every time.

    The ranks take turns to run up to the first collective that is not yet recorded, then start over.
    """
    groups = [RecordedGroup(rank, ranks) for rank in range(ranks)]  # type: ignore[call-arg]
    # Not through `new_group`, which asks a group on a GPU for a C++ backend. This names the devices served.
    dist.distributed_c10d._world.pg_backend_config.update(dict.fromkeys(groups, "cpu:recorded,cuda:recorded"))
    recording: list[Collective] = []
    while True:
        sent = []
        for group in groups:
            group.recording, group.position = recording, 0
            try:
                call(group)
            except _Unrecorded as stop:
                sent.append(stop.sent)
                combine = stop.combine
        if not sent:
            return groups[0]
        recording.append(Collective(sent[0].nbytes, combine(torch.stack(sent))))


def _reduce(options: Any, stacked: Tensor) -> Tensor:
    if options is None or options.reduceOp == dist.ReduceOp.SUM:
        return stacked.sum(0, dtype=stacked.dtype)
    if options.reduceOp == dist.ReduceOp.MAX:
        return stacked.amax(0)
    raise NotImplementedError("Only sums and maxima can be recorded.")
