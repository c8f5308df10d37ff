"""The project's performance targets, each judged on figures from one run."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from .calls import MEMORY_ROWS
from .records import Case, Result

CONDITIONS = (
    "Host time has its targets on any device. The rest are set for a CPU: 2 ranks of one thread, 1,024 rows."
)

MANY_ROWS = 256

Target = tuple[str, float | None, str, float]
"""The name, the value found, "<=" or ">=", and the bound."""


@dataclasses.dataclass(frozen=True)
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
    shard_of: int


def evaluate(results: list[Result]) -> Iterator[Verdict]:
    for result in results:
        if not result.case.hidden_size:
            yield from judge(result.case, result.setting, _targets(result, results))
        elif result.setting is None:
            case = (
                dataclasses.replace(result.case, logits="flat") if "flat" in result.contender else result.case
            )
            yield from judge(case, result.contender, _head_targets(result, results))
        elif result.contender == "ours":
            yield from judge(result.case, result.setting, _call_targets(result, results))
        else:
            yield from judge(result.case, result.setting, _divergence_targets(result, results))


def judge(case: Case, setting: str | None, targets: Iterable[Target]) -> Iterator[Verdict]:
    for name, value, relation, bound in targets:
        outcome = "not measured"
        if value is not None:
            outcome = "met" if (value <= bound if relation == "<=" else value >= bound) else "missed"
        yield Verdict(
            name, case.logits, case.dtype, case.rows, setting, value, relation, bound, outcome, case.shard_of
        )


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


def speed_up(result: Result, results: list[Result], allocator: str | None = None) -> float | None:
    """Over the fastest contender that it is `against`. By default, with the last allocator that timed it."""
    allocator = allocator or next(reversed(result.time), "default")
    ratios = [time_ratio(rival(result, name, results), result, allocator) for name in result.against]
    return min(filter(None, ratios)) if ratios and all(ratios) else None


def _head_targets(result: Result, results: list[Result]) -> Iterator[Target]:
    case, name, found = result.case, result.contender, speed_up(result, results)
    least = {"both": 2.5, "top-p": 2, "replayed": 15, "frozen": 1, "sampled": 2.3, "top-p-kl-sampled": 2.2}
    assert case.hidden_size is not None
    least["no-filter"] = 1 if case.rows <= 2 * case.hidden_size else 0.7
    if found and name in least:
        yield "dense / fused, time", found, ">=", least[name]
    if found and name == "flat-sampled":
        allocator = next(reversed(result.time))
        yield "exact / sampled, time", time_ratio(rival(result, "flat", results), result, allocator), ">=", 1
    if result.peak_bytes is not None and case.rows >= MEMORY_ROWS and name != "liger":
        yield "peak memory / logits", result.peak_bytes / case.shard_bytes, "<=", 0.1


def _call_targets(result: Result, results: list[Result]) -> Iterator[Target]:
    is_head = any(word in str(result.setting) for word in ("linear", "head", "KL term"))
    if result.case.rows < MANY_ROWS or not is_head:
        yield (
            "plain / ours, time",
            speed_up(result, results),
            ">=",
            0.8 if result.case.rows < MANY_ROWS else 1,
        )


def _divergence_targets(result: Result, results: list[Result]) -> Iterator[Target]:
    name, peak = result.contender, ratio(result.peak_bytes, result.case.shard_bytes)
    if name == "divergence":
        for other, least in (("eager", 3), ("compiled", 1)):
            yield (
                f"{other} / divergence, time",
                time_ratio(rival(result, other, results), result),
                ">=",
                least,
            )
        yield "divergence, peak memory / logits", peak, "<=", 1.15
    if name.startswith("fused"):
        if found := speed_up(result, results):
            rivals = "two heads" if result.setting == "reverse_kl" else "liger"
            yield f"{rivals} / {name}, time", found, ">=", 2.5 if name == "fused-both" else 1
        if peak is not None and result.case.rows >= MEMORY_ROWS:
            yield f"{name}, peak memory / logits", peak, "<=", 0.1


def _targets(result: Result, results: list[Result]) -> Iterator[Target]:
    case, top_p = result.case, result.setting == "top-p"
    if top_p and result.host and result.forward and result.contender in ("ours-unchecked", "ours-mixin"):
        alone = result.contender == "ours-unchecked" and not result.forward.count
        yield f"{result.contender}, host time / a launch's", result.host.launches, "<=", 30 if alone else 60
    if case.shard_of > 1:
        return
    if result.contender == "ours-penalties" and case.logits == "real" and result.setting != "no-filter":
        unedited = rival(result, "ours-mixin", results)
        yield "ours-penalties / ours-mixin, warm time", time_ratio(result, unedited, "warm"), "<=", 2
    if result.contender == "ours-torch" and case.logits == "real" and top_p:
        sort = rival(result, "all-to-all", results)
        yield "all-to-all / ours-torch, time", time_ratio(sort, result), ">=", 5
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
