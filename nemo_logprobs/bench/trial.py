"""One contender on one input, and each thing that is measured of it."""

from __future__ import annotations

import abc
import dataclasses
import functools
import statistics
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import meters, shard_of
from .contenders import CONTENDERS, Job
from .records import SETTINGS, Collectives, Host, Result
from .team import Failed, Team

T = TypeVar("T")

SEQUENCE_LENGTH = 1024
"""For the mixin. Rows that are no multiple of it make one sequence."""


@dataclasses.dataclass
class Trial(abc.ABC):
    """Every rank calls the same methods in the same order. After a failure they do nothing."""

    team: Team
    result: Result
    targets: Tensor
    _: dataclasses.KW_ONLY
    timed: bool = True
    measures_memory: bool = True
    slow: bool = False  # Gets fewer repeats when a call takes long.
    values: Tensor | None = None  # Logprobs, to compare with the other contenders'.

    def prepare(self) -> None:
        self._each(self._load)

    def time(self) -> float | None:
        """Milliseconds for one forward and backward on the slowest rank."""
        return max(self._each(self._measure, meters.milliseconds, True), default=None)

    @abc.abstractmethod
    def memory(self) -> None: ...

    @abc.abstractmethod
    def _load(self) -> None:
        """The work that is done once, and not measured."""

    @abc.abstractmethod
    def _call(self, gradient: bool) -> Callable[[], object]:
        """A function that runs forward once, and backward if `gradient` is set."""

    def _each(self, step: Callable[..., T], *args: Any) -> list[T]:
        if self.result.status == "ok":
            try:
                return self.team.each(step, *args)
            except Failed as failure:
                self.result.status, self.result.reason = failure.status, str(failure)
        return []

    def _measure(self, meter: Callable[[Callable[[], object], torch.device], T], gradient: bool) -> T:
        try:
            call = self._call(gradient)
        finally:  # A rank that runs out of memory here must still reach the barrier.
            self.team.meet()
        return meter(call, self.targets.device)


@dataclasses.dataclass
class LogitsTrial(Trial):
    """From a shard of logits to logprobs, and back to the shard's gradient."""

    shards: Sequence[Tensor]  # This rank's, then with --shard-of the other ranks'.
    backend: str | None = None
    recorded: shard_of.RecordedGroup | None = None
    graph: torch.cuda.CUDAGraph | None = None

    def __post_init__(self) -> None:
        self.contender, self.device = CONTENDERS[self.result.contender], self.targets.device
        self.slow = self.contender.slow
        self.measures_memory = not self.contender.graphed  # A graph's replay allocates nothing.
        if self.contender.sequences:
            rows = len(self.targets)
            self.targets = self.targets.view(-1, rows if rows % SEQUENCE_LENGTH else SEQUENCE_LENGTH)
            self.shards = [shard.view(*self.targets.shape, -1) for shard in self.shards]
        upstream = torch.linspace(0.5, 1.5, self.targets.numel(), device=self.device)
        self.upstream = upstream.view_as(self.targets)

    def prepare(self) -> None:
        """Count the collectives and keep the values. This is also where kernels get compiled."""
        super().prepare()
        counts = self._each(self._count)
        if counts:
            self.result.forward, self.result.backward = (
                Collectives(count=count, bytes_per_token=size / self.targets.numel())
                for count, size in torch.tensor(counts).amax(0).tolist()
            )
        if self.contender.graphed:
            self._each(self._capture)
        if self.contender.compiled:
            self.time()

    def host(self, repeats: int) -> None:
        """The host's time for a call. Each repeat also times a trivial launch, as the unit."""
        turns = [max(times) for _ in range(repeats) if (times := self._each(self._host_turn))]
        if turns:
            ms, launch_ms = map(statistics.median, zip(*turns, strict=True))
            launches = statistics.median(call / launch for call, launch in turns)
            self.result.host = Host(ms=ms, launch_ms=launch_ms, launches=launches)

    def kernels(self) -> None:
        """Raises `Failed` if the profiler doesn't work, which is not the contender's fault."""
        if self.result.status == "ok":
            self.result.kernels = self.team.each(self._measure, meters.kernel_times, True)[0]
            self.result.device_ms = sum(kernel.ms for kernel in self.result.kernels.values())

    def memory(self) -> None:
        if self.contender.compiled:  # Without gradients it compiles again, which must not be counted.
            self._each(self._measure, meters.milliseconds, False)
        peaks = [max(self._each(self._measure, meters.peak_bytes, on), default=None) for on in (True, False)]
        self.result.peak_bytes, self.result.no_grad_peak_bytes = peaks

    def _load(self) -> None:
        job = Job(self.targets, SETTINGS[self.result.setting or "no-filter"], self.backend)
        with warnings.catch_warnings():  # Megatron warns at import about packages that its losses don't use.
            warnings.filterwarnings("ignore", module="megatron")
            self.score = self.contender.load(job)
        if len(self.shards) > 1:
            self.recorded = shard_of.record(
                lambda group: self.score(self.shards[group.rank()], group), len(self.shards)
            )

    def _count(self) -> list[tuple[int, int]]:
        logits = self._logits(True)
        with torch.compiler.set_stance("force_eager"):  # Compiled code would hide from the counter.
            with meters.Traffic() as forward:
                values = self._forward(logits)
            with meters.Traffic() as backward:
                self._backward(logits, values)
        if self.contender.filtered and not self.contender.sequences:
            self.values = values.detach()
        if self.recorded is not None:
            forward.collectives = len(self.recorded.recording)
            forward.bytes = sum(collective.sent_bytes for collective in self.recorded.recording)
        return [(traffic.collectives, traffic.bytes) for traffic in (forward, backward)]

    def _capture(self) -> None:
        """The values that are compared with the other contenders' are then a replay's."""
        graph, logits = torch.cuda.CUDAGraph(), self._logits(True)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog polls meanwhile.
            values = self._step(logits)
        graph.replay()
        self.graph, self.values = graph, values.detach().clone()

    def _host_turn(self) -> tuple[float, float]:
        from . import trivial

        call = self._measure(meters.host_milliseconds, True)
        launches = functools.partial(trivial.launch_many, self.targets.new_empty(1))
        return call, meters.host_milliseconds(launches, self.device) / trivial.LAUNCHES

    def _call(self, gradient: bool) -> Callable[[], object]:
        logits = self._logits(gradient)
        return self.graph.replay if self.graph else lambda: self._step(logits)

    def _logits(self, gradient: bool) -> Tensor:
        shard = self.shards[0]
        overwritten = self.contender.overwrites_float32 and shard.dtype == torch.float32
        logits = shard.clone() if overwritten else shard.detach()
        return logits.requires_grad_(gradient and self.contender.differentiable)

    def _step(self, logits: Tensor) -> Tensor:
        values = self._forward(logits)
        self._backward(logits, values)
        return values

    def _forward(self, logits: Tensor) -> Tensor:
        if self.recorded is not None:
            self.recorded.position = 0
        with torch.set_grad_enabled(logits.requires_grad):
            return self.score(logits, self.team.group if self.recorded is None else self.recorded)

    def _backward(self, logits: Tensor, values: Tensor) -> None:
        if logits.requires_grad:
            torch.autograd.grad(values, logits, self.upstream)
