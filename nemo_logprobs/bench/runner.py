"""A whole run, as each rank performs it."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterator

import torch

from . import environment, inputs, malloc, meters
from .contenders import CONTENDERS, OURS, SORTS
from .records import Agreement, BenchPlan, Case, Result, Run, Timing
from .team import Failed, Team
from .trial import Trial

BUDGET_MS = 200
"""Per repeat asked for. A slow contender that takes longer gets fewer repeats, down to one."""

TOLERANCE, RARE = 1e-4, 0.01
"""Logprobs agree within TOLERANCE, but for a RARE share of rows. Where a prefix's mass is within rounding
of p, a sort in float32 can stop one token early or late."""


def measure(device: torch.device, plan: BenchPlan) -> Run:
    """Time under the default allocator, then under the warm one, then memory: malloc cannot be set back."""
    team, unavailable = Team(), dict[str, str]()
    cases = []
    for kind in plan.settings:
        team.say(f"Preparing {kind} logits")
        try:
            cases += _trials(team, device, plan, kind)
        except Failed as failure:
            unavailable[f"{kind} logits"] = str(failure)

    def possible(name: str, step: Callable[..., None], *args: object) -> bool:
        try:
            team.each(step, *args)
        except Failed as failure:
            unavailable[name] = str(failure)
        return name not in unavailable

    def each_case(activity: str) -> Iterator[list[Trial]]:
        for trials in cases:
            case = trials[0].result.case
            part = f", rank 0 of {case.shard_of}" if case.shard_of > 1 else ""
            team.say(f"{activity}: {case.logits}, {case.dtype}, {case.rows:,} rows{part}")
            yield trials

    def triton_trials(activity: str) -> Iterator[Trial]:
        if device.type == "cuda" or plan.backend == "triton":
            for trials in each_case(activity):
                yield from (t for t in trials if t.result.contender in OURS and not t.contender.slow)

    # Compiled contenders get kernels specialised to each shape, as they would in a training job.
    with torch._dynamo.config.patch(automatic_dynamic_shapes=False, recompile_limit=256):
        for trials in each_case("Checking"):
            for trial in trials:
                trial.first_call()
            compare(trials)
        for allocator in plan.allocators:
            if allocator == "default" or possible("warm allocator", malloc.keep_warm):
                for trials in each_case(f"Timing with the {allocator} allocator"):
                    _time(trials, allocator, plan.repeats)
        for trial in triton_trials("Timing the host"):
            trial.host(plan.repeats)
        if possible("peak memory", meters.check_peak_bytes, device):
            for trials in each_case("Measuring memory"):
                for trial in trials:
                    trial.memory()
        try:  # Last, since the profiler slows every later launch.
            for trial in triton_trials("Timing each kernel"):
                trial.kernels()
        except Failed as failure:
            unavailable["kernel times"] = str(failure)

    results = [trial.result for trials in cases for trial in trials]
    return Run(plan=plan, environment=environment.describe(device), results=results, unavailable=unavailable)


def _trials(team: Team, device: torch.device, plan: BenchPlan, kind: str) -> list[list[Trial]]:
    """For each dtype, number of rows and size of group, the trials that share one shard."""
    shard, targets, vocab_size = inputs.load(team, device, plan, kind)
    filtered = [name for name in plan.contenders[kind] if CONTENDERS[name].filtered]
    entries: list[tuple[str | None, str]] = [
        (setting, name)
        for setting, name in itertools.product(plan.settings[kind], filtered)
        if setting != "no-filter" or name not in SORTS
    ]
    entries += [(None, name) for name in plan.contenders[kind] if name not in filtered]
    cases = []
    for dtype, rows, ranks in itertools.product(plan.dtypes, plan.rows, plan.shard_of):
        shards = inputs.split(shard[:rows], ranks, getattr(torch, dtype))
        size = shards[0].nbytes
        case = Case(
            logits=kind, dtype=dtype, rows=rows, vocab_size=vocab_size, shard_bytes=size, shard_of=ranks
        )
        cases.append(
            [
                Trial(
                    team,
                    shards,
                    targets[:rows],
                    Result(case=case, setting=setting, contender=name),
                    plan.backend,
                )
                for setting, name in entries
                if ranks == 1 or name in (*OURS, "clone")
            ]
        )
    return [trials for trials in cases if trials]


def compare(trials: list[Trial]) -> None:
    """Hold each filtered contender's logprobs against the first one's under the same setting."""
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
    """The contenders take turns, so that a drift in the machine's speed touches all of them alike."""
    # A slow contender that has had its repeats cut under one allocator is not timed under the next.
    trials = [t for t in trials if all(timing.repeats == repeats for timing in t.result.time.values())]
    samples: list[list[float]] = [[] for _ in trials]
    for _ in range(1 + repeats):
        for trial, times in zip(trials, samples, strict=True):
            spent = trial.contender.slow and sum(times) > BUDGET_MS * repeats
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
