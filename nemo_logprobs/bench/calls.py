"""The trials of `--head`, `--divergence` and `--all`: calls on one rank, beside the same in plain torch."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from .. import KeptSets, Sampling, kept_sets
from . import inputs, meters, recorded
from .records import BenchPlan, Case, Result
from .team import Team
from .trial import Trial

MEMORY_ROWS = 16_384
TOP = 20  # ids in a row, where a call takes or gives several
TEACHER_NOISE = (
    0.2  # The teacher is the student, with noise of this share of their size on its hidden states.
)
TURN_MS, MOST_CALLS = 20, 31  # A quicker call is repeated within its turn, since the first finds cold caches.


class Tensors:
    """One case's. Each is made when a contender first asks for it, which is before any is timed."""

    def __init__(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> None:
        self.hidden, self.weight, self.targets = hidden.requires_grad_(), weight.requires_grad_(), targets
        self.frozen = weight.detach()

    @functools.cached_property
    def logits(self) -> Tensor:
        return linear(self.hidden.detach(), self.frozen).requires_grad_()

    @functools.cached_property
    def flat(self) -> Tensor:
        """Hidden states whose logits have a standard deviation of about 1, so that top-p keeps most."""
        return (
            (self._noise() / self.frozen.float().var(0).sum().sqrt()).to(self.hidden.dtype).requires_grad_()
        )

    @functools.cached_property
    def teacher(self) -> Tensor:
        hidden = self.hidden.detach()
        return (hidden + self._noise() * TEACHER_NOISE * hidden.abs().median()).to(hidden.dtype)

    @functools.cached_property
    def teacher_logits(self) -> Tensor:
        return linear(self.teacher, self.frozen)

    @functools.cached_property
    def top_ids(self) -> Tensor:
        """The target, and then the likeliest other tokens."""
        others = self.logits.detach().scatter(1, self.targets[:, None], -torch.inf).topk(TOP - 1).indices
        return torch.cat([self.targets[:, None], others], 1)

    @functools.cached_property
    def kept(self) -> KeptSets:
        parts = zip(self.hidden.detach().split(512), self.targets.split(512), strict=True)
        return KeptSets.cat(
            kept_sets(linear(h, self.frozen), Sampling(top_k=TOP), targets=t) for h, t in parts
        )

    def _noise(self) -> Tensor:
        return torch.randn(self.hidden.shape, generator=torch.Generator().manual_seed(0)).to(
            self.hidden.device
        )


class Entry(NamedTuple):
    """A contender of a suite."""

    name: str
    score: Callable[[Tensors], Tensor | tuple[Tensor, Tensor]]  # its values, and perhaps `num_kept`
    leaves: tuple[str, ...]  # the names of the `Tensors` that get a gradient
    against: tuple[str, ...] = ()  # the contenders of its setting that a user would write instead
    setting: str | None = None
    memory: bool = False  # whether to measure it
    half_zero: bool = False  # whether every other group of 8 rows has an advantage of 0
    compared: bool = False  # whether its values must agree with the setting's other such contenders


@dataclasses.dataclass
class CallTrial(Trial):
    """Forward, and back to the gradients of the entry's leaves."""

    entry: Entry
    tensors: Tensors
    upstream: Tensor | None = None

    def time(self) -> float | None:
        return max(self._each(self._measure, _median_milliseconds, True), default=None)

    def memory(self) -> None:
        """For a head, what it holds beyond its gradients."""
        if peaks := self._each(self._measure, meters.peak_bytes, True):
            of_head = [getattr(self.tensors, name) for name in self.entry.leaves if name != "logits"]
            self.result.peak_bytes = peaks[0] - sum(each.nbytes for each in of_head)

    def _load(self) -> None:
        values = self.entry.score(self.tensors)
        if isinstance(values, tuple):
            values, self.result.mean_kept = values[0], float(values[1].double().mean())
        if self.entry.compared:
            self.values = values.detach()
        if self.entry.leaves:
            upstream = torch.linspace(0.5, 1.5, values.numel(), device=values.device).to(values.dtype)
            if self.entry.half_zero:
                upstream *= torch.arange(len(upstream), device=values.device) // 8 % 2
            self.upstream = upstream.view_as(values)

    def _call(self, gradient: bool) -> Callable[[], object]:
        leaves = [getattr(self.tensors, name) for name in self.entry.leaves]

        def step() -> None:
            values = self.entry.score(self.tensors)
            if leaves:
                torch.autograd.grad(values[0] if isinstance(values, tuple) else values, leaves, self.upstream)

        return step


def _median_milliseconds(call: Callable[[], object], device: torch.device) -> float:
    times = [meters.milliseconds(call, device)]
    while sum(times) < TURN_MS and len(times) < MOST_CALLS:
        times.append(meters.milliseconds(call, device))
    return statistics.median(times)


def trials(team: Team, device: torch.device, plan: BenchPlan, suite: list[Entry]) -> Iterator[list[Trial]]:
    """All are timed at the plan's rows. A head's memory is measured at rows of its own."""
    memory_rows = plan.head or plan.divergence
    every_count = list(dict.fromkeys([*plan.rows, *([memory_rows] if memory_rows else [])]))
    if plan.hidden_size:
        all_hidden, weight, all_targets = inputs.synthetic_head(max(every_count), plan, device)
    else:
        all_hidden, weight, all_targets = recorded.head_and_targets(max(every_count), plan.model)
    weights = {name: weight.to(device, getattr(torch, name), copy=True) for name in plan.dtypes}

    for dtype, rows in itertools.product(plan.dtypes, every_count):
        weight, picks = weights[dtype], torch.arange(rows) % len(all_hidden)  # A short recording repeats.
        tensors = Tensors(all_hidden[picks].to(weight), weight, all_targets[picks].to(device))
        case = Case(
            logits="synthetic" if plan.hidden_size else "real",
            dtype=dtype,
            rows=rows,
            vocab_size=len(weight),
            shard_bytes=rows * len(weight) * weight.itemsize,
            hidden_size=weight.shape[1],
        )
        found: list[Trial] = []
        for entry in suite:
            is_timed, is_on_logits = rows in plan.rows, entry.leaves == ("logits",)
            measures_memory = entry.memory and (is_timed if is_on_logits else rows == memory_rows)
            if is_timed or measures_memory:
                result = Result(case=case, setting=entry.setting, contender=entry.name, against=entry.against)
                found.append(
                    CallTrial(
                        team,
                        result,
                        tensors.targets,
                        entry,
                        tensors,
                        timed=is_timed,
                        measures_memory=measures_memory,
                    )
                )
        yield found
