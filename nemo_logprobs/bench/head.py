"""The fused head's time and memory on one rank, beside a dense head's."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from .. import KeptSets, Sampling, kept_sets, linear_token_logprobs, token_logprobs
from . import environment, malloc, meters, recorded
from .records import SETTINGS, BenchPlan
from .team import Absent

REPLAYED = Sampling(top_k=20)
MEMORY_ROWS = 16_384
DENSE = ("dense", "dense-float32")
UNFUSED = (*DENSE, "unfused-top-p")  # These hold the logits, so their memory is not measured.


@dataclasses.dataclass(kw_only=True)
class Result:
    """Forward plus backward, for the hidden states and the weight."""

    contender: str
    dtype: str
    rows: int
    mean_kept: float | None = None
    median_ms: dict[str, float] = dataclasses.field(default_factory=dict)  # By allocator.
    peak: float | None = None  # Beyond the two gradients, in units of the logits' size.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    environment: dict[str, Any]
    threads: int
    repeats: int
    weight_shape: tuple[int, ...]
    results: list[Result]
    unavailable: dict[str, str]


class Case:
    """The contenders on one number of rows, in one dtype."""

    def __init__(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> None:
        self.hidden, self.weight, self.targets = hidden.requires_grad_(), weight.requires_grad_(), targets
        # Noise that gives logits a standard deviation of about 1, so that top-p keeps most of each row.
        noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden)
        self.flat = (noise / weight.detach().float().var(0).sum().sqrt()).requires_grad_()
        parts = zip(hidden.detach().split(512), targets.split(512), strict=True)
        kept = KeptSets.cat(kept_sets(linear(h, weight.detach()), REPLAYED, targets=t) for h, t in parts)

        def fused(sampling: Sampling, **options: Any) -> Callable[[Tensor], Any]:
            return lambda h: linear_token_logprobs(h, weight, targets, sampling, **options)

        self.contenders: dict[str, Callable[[Tensor], Any]] = {
            "dense": lambda h: cross_entropy(linear(h, weight), targets, reduction="none"),
            "dense-float32": lambda h: cross_entropy(linear(h, weight).float(), targets, reduction="none"),
            "unfused-top-p": lambda h: token_logprobs(linear(h, weight), targets, SETTINGS["top-p"]),
            "both": fused(SETTINGS["both"]),
            "top-p": fused(SETTINGS["top-p"]),
            "replayed": fused(REPLAYED, kept=kept),
            "flat": fused(SETTINGS["top-p"]),
            "no-filter": fused(Sampling()),
        }

    def call(self, result: Result) -> None:
        hidden = self.flat if result.contender == "flat" else self.hidden
        out = self.contenders[result.contender](hidden)
        torch.autograd.grad((out if isinstance(out, Tensor) else out.logprobs).sum(), (hidden, self.weight))
        if result.mean_kept is None and not isinstance(out, Tensor):
            result.mean_kept = float(out.num_kept.double().mean())

    def peak(self, result: Result) -> float:
        held = meters.peak_bytes(lambda: self.call(result), self.weight.device)
        logits = len(self.hidden) * len(self.weight) * self.weight.itemsize
        return (held - self.hidden.nbytes - self.weight.nbytes) / logits


def measure(device: torch.device, plan: BenchPlan, memory_rows: int) -> Run:
    """Times at the plan's rows, then the fused head's memory at `memory_rows`. malloc can't be set back."""
    hidden, weight, targets = recorded.head_and_targets(max(*plan.rows, memory_rows))
    results: dict[tuple[str, int, str], Result] = {}
    unavailable = {}

    def prepare(dtype: str, rows: int, activity: str) -> tuple[Case, list[Result]]:
        print(f"{activity}: {dtype}, {rows:,} rows", file=sys.stderr, flush=True)
        picks, kind = torch.arange(rows) % len(hidden), getattr(torch, dtype)  # Start over if it is short.
        case = Case(
            hidden[picks].to(device, kind), weight.to(device, kind, copy=True), targets[picks].to(device)
        )
        for name in case.contenders:
            results.setdefault((dtype, rows, name), Result(contender=name, dtype=dtype, rows=rows))
        return case, [results[dtype, rows, name] for name in case.contenders]

    for allocator in plan.allocators:
        try:
            if allocator == "warm":
                malloc.keep_warm()
        except Absent as reason:
            unavailable["warm allocator"] = str(reason)
            continue
        for dtype in plan.dtypes:
            for rows in plan.rows:
                _time(
                    *prepare(dtype, rows, f"Timing with the {allocator} allocator"), allocator, plan.repeats
                )
    try:
        meters.check_peak_bytes(device)
        for dtype in plan.dtypes:
            case, entries = prepare(dtype, memory_rows, "Measuring memory")
            for result in entries:
                if result.contender not in UNFUSED:
                    result.peak = case.peak(result)
    except Absent as reason:
        unavailable["peak memory"] = str(reason)
    return Run(
        environment=environment.describe(device),
        threads=plan.threads,
        repeats=plan.repeats,
        weight_shape=tuple(weight.shape),
        results=[result for result in results.values() if result.median_ms or result.peak is not None],
        unavailable=unavailable,
    )


def _time(case: Case, results: list[Result], allocator: str, repeats: int) -> None:
    """The contenders take turns, so that a drift in speed touches them alike. The first turn warms up."""
    turns = [
        [meters.milliseconds(functools.partial(case.call, result), case.weight.device) for result in results]
        for _ in range(1 + repeats)
    ]
    for result, times in zip(results, zip(*turns[1:], strict=True), strict=True):
        result.median_ms[allocator] = statistics.median(times)
