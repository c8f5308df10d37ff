"""The project's performance targets, each judged on figures from one run."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from .records import Result

CONDITIONS = (
    "Host time has its targets on any device. The rest are set for a CPU: 2 ranks of one thread, 1,024 rows."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict:
    target: str
    logits: str
    dtype: str
    rows: int
    setting: str | None
    value: float | None  # None if the run lacks a figure that it needs.
    relation: str
    bound: float
    outcome: str  # "met", "missed" or "not measured".
    shard_of: int = 1


def evaluate(results: list[Result]) -> list[Verdict]:
    verdicts = []
    for result in results:
        for target, value, relation, bound in _targets(result, results):
            verdicts.append(
                Verdict(
                    target=target,
                    logits=result.case.logits,
                    dtype=result.case.dtype,
                    rows=result.case.rows,
                    setting=result.setting,
                    value=value,
                    relation=relation,
                    bound=bound,
                    outcome=outcome(value, relation, bound),
                    shard_of=result.case.shard_of,
                )
            )
    return verdicts


def outcome(value: float | None, relation: str, bound: float) -> str:
    if value is None:
        return "not measured"
    return "met" if (value <= bound if relation == "<=" else value >= bound) else "missed"


def rival(result: Result, contender: str, results: list[Result]) -> Result | None:
    """Another contender's result on the same logits, under the same setting if it takes one."""
    same = (r for r in results if r.case == result.case and r.setting in (result.setting, None))
    return next((r for r in same if r.contender == contender), None)


def time_ratio(a: Result | None, b: Result | None, allocator: str = "default") -> float | None:
    if a and b and allocator in a.time and allocator in b.time:
        return a.time[allocator].median_ms / b.time[allocator].median_ms
    return None


def ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a is not None and b else None


def _targets(result: Result, results: list[Result]) -> Iterator[tuple[str, float | None, str, float]]:
    """The targets that apply to a result: the name, the value found, and the bound."""
    case, top_p = result.case, result.setting == "top-p"
    if top_p and result.host and result.forward and result.contender in ("ours-unchecked", "ours-mixin"):
        alone = result.contender == "ours-unchecked" and not result.forward.count
        yield f"{result.contender}, host time / a launch's", result.host.launches, "<=", 30 if alone else 60
    if case.shard_of > 1:
        return
    if result.contender == "ours-penalties" and case.logits == "real" and result.setting != "no-filter":
        unedited = rival(result, "ours-mixin", results)
        yield "ours-penalties / ours-mixin, warm time", time_ratio(result, unedited, "warm"), "<=", 3
    if result.contender == "ours-torch" and case.logits == "real" and top_p:
        yield (
            "all-to-all / ours-torch, time",
            time_ratio(rival(result, "all-to-all", results), result),
            ">=",
            5,
        )
    if result.contender != "ours":
        return

    clone, fused = rival(result, "clone", results), rival(result, "megatron-fused", results)
    if case.logits == "real" and result.setting != "no-filter":
        yield "ours / clone, time", time_ratio(result, clone), "<=", 2
        yield "megatron-fused / ours, time", time_ratio(fused, result), ">=", 2.5
        yield "megatron-fused / ours, warm time", time_ratio(fused, result, "warm"), ">=", 2 if top_p else 3
    if case.logits == "randn" and top_p:
        yield "ours / clone, time", time_ratio(result, clone), "<=", 4
    yield "peak memory / shard", ratio(result.peak_bytes, case.shard_bytes), "<=", 1.15
    yield "peak memory / shard, no_grad", ratio(result.no_grad_peak_bytes, case.shard_bytes), "<=", 0.15
    yield "bytes per token", _payload(result), "<=", 4096 if case.dtype == "float32" else 2048
    yield "collectives in backward", result.backward.count if result.backward else None, "<=", 0

    # How ours scales. These need a second size in the run.
    alike = ("ours", result.setting, case.dtype, 1)
    peers = [r for r in results if (r.contender, r.setting, r.case.dtype, r.case.shard_of) == alike]
    if narrower := [r for r in peers if r.case.rows == case.rows and r.case.vocab_size < case.vocab_size]:
        most = max(_payload(r) or 0 for r in narrower)
        yield "bytes per token / a smaller vocabulary's", ratio(_payload(result), most), "<=", 1
    shortest = min((r for r in peers if r.case.logits == case.logits), key=lambda r: r.case.rows)
    if shortest is not result:
        scale = case.rows / shortest.case.rows
        yield "time per row / the fewest rows'", ratio(time_ratio(result, shortest), scale), "<=", 1.2
        growth = ratio(result.peak_bytes, shortest.peak_bytes)
        yield "memory per row / the fewest rows'", ratio(growth, scale), "<=", 1.2


def _payload(result: Result) -> float | None:
    if result.forward and result.backward:
        return result.forward.bytes_per_token + result.backward.bytes_per_token
    return None
