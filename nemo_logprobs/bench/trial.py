"""One contender on one shard under one setting, and each thing that is measured of it."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..sampling import Sampling
from . import meters
from .contenders import CONTENDERS, Score
from .records import SETTINGS, Collectives, Result
from .team import Failed, Team

T = TypeVar("T")


@functools.cache
def _load(contender: str, device: torch.device) -> Score:
    with warnings.catch_warnings():  # Megatron warns at import about packages that its losses don't use.
        warnings.filterwarnings("ignore", module="megatron")
        return CONTENDERS[contender].load(device)


@dataclasses.dataclass
class Trial:
    """Every rank calls the same methods in the same order. After a failure they do nothing."""

    team: Team
    shard: Tensor
    targets: Tensor
    result: Result
    values: Tensor | None = None  # A filtered contender's logprobs.

    def __post_init__(self) -> None:
        self.contender = CONTENDERS[self.result.contender]
        self.sampling = SETTINGS[self.result.setting] if self.result.setting else Sampling()
        self.upstream = torch.linspace(0.5, 1.5, len(self.targets), device=self.shard.device)

    def first_call(self) -> None:
        """Count the collectives and keep the values. This is also where kernels get compiled."""
        self._each(self._load)
        counts = self._each(self._count)
        if counts:
            self.result.forward, self.result.backward = (
                Collectives(count=count, bytes_per_token=size / len(self.targets))
                for count, size in torch.tensor(counts).amax(0).tolist()
            )
        if self.contender.compiled:
            self.time()

    def time(self) -> float | None:
        """Milliseconds for one forward and backward on the slowest rank."""
        return max(self._each(self._measure, meters.milliseconds, True), default=None)

    def memory(self) -> None:
        if self.contender.compiled:  # Without gradients it compiles again, which must not be counted.
            self._each(self._measure, meters.milliseconds, False)
        peaks = [max(self._each(self._measure, meters.peak_bytes, on), default=None) for on in (True, False)]
        self.result.peak_bytes, self.result.no_grad_peak_bytes = peaks

    def _each(self, step: Callable[..., T], *args: Any) -> list[T]:
        if self.result.status == "ok":
            try:
                return self.team.each(step, *args)
            except Failed as failure:
                self.result.status, self.result.reason = failure.status, str(failure)
        return []

    def _load(self) -> None:
        self.score = _load(self.result.contender, self.shard.device)

    def _count(self) -> list[tuple[int, int]]:
        logits = self._logits(True)
        with torch.compiler.set_stance("force_eager"):  # Compiled code would hide from the counter.
            with meters.Traffic() as forward:
                values = self._forward(logits)
            with meters.Traffic() as backward:
                self._backward(logits, values)
        if self.contender.filtered:
            self.values = values.detach()
        return [(traffic.collectives, traffic.bytes) for traffic in (forward, backward)]

    def _measure(self, meter: Callable[[Callable[[], object], torch.device], T], gradient: bool) -> T:
        try:
            logits = self._logits(gradient)
        finally:  # A rank that cannot afford the copy must still let the others through.
            self.team.meet()
        return meter(lambda: self._backward(logits, self._forward(logits)), logits.device)

    def _logits(self, gradient: bool) -> Tensor:
        spoiled = self.contender.overwrites_float32 and self.shard.dtype == torch.float32
        logits = self.shard.clone() if spoiled else self.shard.detach()
        return logits.requires_grad_(gradient and self.contender.differentiable)

    def _forward(self, logits: Tensor) -> Tensor:
        with torch.set_grad_enabled(logits.requires_grad):
            return self.score(logits, self.targets, self.sampling, self.team.group)

    def _backward(self, logits: Tensor, values: Tensor) -> None:
        if logits.requires_grad:
            torch.autograd.grad(values, logits, self.upstream)
