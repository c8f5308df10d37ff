"""A whole run, as each rank performs it."""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import cast

import torch

from ..distributed import environment
from . import calls, inputs, malloc, meters, suites
from .contenders import CONTENDERS, OURS, SORTS
from .records import Agreement, BenchPlan, Case, Result, Run, Timing
from .team import Failed, Team
from .trial import LogitsTrial, Trial

BUDGET_MS = 200
"""A slow contender stops once it has run for BUDGET_MS * repeats, so it may be timed only once."""

TOLERANCE, RARE = 1e-4, 0.01
"""Logprobs agree within TOLERANCE, but for a RARE share of rows. Where a prefix's mass is within rounding
of p, a sort in float32 can stop one token early or late."""


def measure(device: torch.device, plan: BenchPlan) -> Run:
    """The default allocator comes first, then the warm one, then memory: malloc cannot be reset."""
    team, unavailable = Team(), dict[str, str]()
    cases = list(calls.trials(team, device, plan, suites.for_plan(plan))) if plan.has_suite else []

    @contextlib.contextmanager
    def optional(name: str) -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            unavailable[name] = str(failure)

    def each_case(activity: str, wanted: Callable[[Trial], bool]) -> Iterator[list[Trial]]:
        for trials in cases:
            if chosen := [trial for trial in trials if wanted(trial)]:
                team.say(f"{activity}: {chosen[0].result.case}")
                yield chosen

    def triton_trials(activity: str) -> Iterator[LogitsTrial]:
        if not plan.has_suite and (device.type == "cuda" or plan.backend == "triton"):
            for trials in each_case(activity, lambda t: t.result.contender in OURS and not t.slow):
                yield from cast(list[LogitsTrial], trials)

    for kind in plan.settings:
        team.say(f"Preparing {kind} logits")
        with optional(f"{kind} logits"):
            cases += _trials(team, device, plan, kind)
    # Compiled contenders get kernels specialised to each shape, as they would in a training job.
    with torch._dynamo.config.patch(automatic_dynamic_shapes=False, recompile_limit=256):
        for trials in each_case("Checking", lambda t: True):
            for trial in trials:
                trial.prepare()
            compare(trials)
        for allocator in plan.allocators:
            with optional(f"{allocator} allocator"):
                if allocator == "warm":
                    team.each(malloc.keep_warm)
                for trials in each_case(f"Timing with the {allocator} allocator", lambda t: t.timed):
                    _time(trials, allocator, plan.repeats)
        for ours in triton_trials("Timing the host"):
            ours.host(plan.repeats)
        with optional("peak memory"):
            team.each(meters.check_peak_bytes, device)
            for trials in each_case("Measuring memory", lambda t: t.measures_memory):
                for trial in trials:
                    trial.memory()
        with optional("kernel times"):  # Last, since the profiler slows every later launch.
            for ours in triton_trials("Timing each kernel"):
                ours.kernels()

    results = [trial.result for trials in cases for trial in trials]
    return Run(plan=plan, environment=environment.describe(device), results=results, unavailable=unavailable)


def _trials(team: Team, device: torch.device, plan: BenchPlan, kind: str) -> Iterator[list[Trial]]:
    """For each dtype, number of rows and size of group, the trials that share one shard."""
    shard, targets, vocab_size = inputs.load(team, device, plan, kind)
    filtered = [name for name in plan.contenders[kind] if CONTENDERS[name].filtered]
    entries: list[tuple[str | None, str]] = [
        (setting, name)
        for setting, name in itertools.product(plan.settings[kind], filtered)
        if setting != "no-filter" or name not in SORTS
    ]
    entries += [(None, name) for name in plan.contenders[kind] if name not in filtered]
    for dtype, rows, ranks in itertools.product(plan.dtypes, plan.rows, plan.shard_of):
        shards = inputs.split(shard[:rows], ranks, getattr(torch, dtype))
        size = shards[0].nbytes
        case = Case(
            logits=kind, dtype=dtype, rows=rows, vocab_size=vocab_size, shard_bytes=size, shard_of=ranks
        )
        results = [
            Result(case=case, setting=setting, contender=name)
            for setting, name in entries
            if ranks == 1 or name in (*OURS, "clone")
        ]
        yield [LogitsTrial(team, result, targets[:rows], shards, plan.backend) for result in results]


def compare(trials: list[Trial]) -> None:
    """Compare each filtered contender's logprobs with the first one's under the same setting."""
    firsts: dict[str | None, tuple[str, torch.Tensor]] = {}
    for trial in trials:
        if trial.values is None:
            continue
        name, expected = firsts.setdefault(trial.result.setting, (trial.result.contender, trial.values))
        if name != trial.result.contender:
            error = (trial.values - expected).abs()
            worst, apart = float(error.max()), int((~(error <= TOLERANCE)).sum())
            trial.result.agreement = Agreement(
                against=name,
                max_abs_error=worst if math.isfinite(worst) else None,
                rows_apart=apart,
                agrees=math.isfinite(worst) and apart <= RARE * len(error),
            )


def _time(trials: list[Trial], allocator: str, repeats: int) -> None:
    """The contenders take turns, so that a drift in the machine's speed affects them equally."""
    # A slow contender that has had its repeats cut under one allocator is not timed under the next.
    trials = [t for t in trials if all(timing.repeats == repeats for timing in t.result.time.values())]
    samples: list[list[float]] = [[] for _ in trials]
    for _ in range(1 + repeats):
        for trial, times in zip(trials, samples, strict=True):
            spent = trial.slow and sum(times) > BUDGET_MS * repeats
            if not spent and (elapsed := trial.time()) is not None:
                times.append(elapsed)
    for trial, times in zip(trials, samples, strict=True):
        if trial.result.status == "ok":
            times = times[1:] or times  # The first turn warms up, unless it was the only one.
            median = statistics.median(times)
            trial.result.time[allocator] = Timing(
                median_ms=median,
                min_ms=min(times),
                max_ms=max(times),
                repeats=len(times),
                gb_per_s=2 * trial.result.case.shard_bytes / median / 1e6,
            )
