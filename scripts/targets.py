"""Judge a benchmark's JSON against the project's performance targets. Each is a ratio within the run.

    nemo-logprobs bench --json run.json && python scripts/targets.py run.json

A missed target does not change the exit status, since times are noisy.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_logprobs.bench.calls import MEMORY_ROWS
from nemo_logprobs.bench.ratios import ratio, rival, speed_up, time_ratio
from nemo_logprobs.bench.records import FORMAT_VERSION, Case, Collectives, Host, Result, Timing
from nemo_logprobs.bench.report import number, table

CONDITIONS = (
    "Host time has its targets on any device. The rest are set for a CPU and one thread a rank, and those\n"
    "on sharded logits for 2 ranks and 1,024 rows."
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
    shard_of: int = 1


def of_json(run: dict[str, Any]) -> list[Verdict]:
    if "targets" in run:  # Format 1, and the cost model's files, hold their verdicts.
        return [Verdict(**verdict) for verdict in run["targets"]]
    if run["format_version"] != FORMAT_VERSION:
        raise ValueError(f"its format_version is {run['format_version']!r}")
    return list(evaluate([_result(each) for each in run["results"]]))


def _result(fields: dict[str, Any]) -> Result:
    """With the figures that some target needs."""
    records = {"case": Case, "forward": Collectives, "backward": Collectives, "host": Host}
    parts = {name: record(**fields[name]) for name, record in records.items() if fields[name]}
    time = {allocator: Timing(**timing) for allocator, timing in fields["time"].items()}
    plain = ("setting", "contender", "against", "peak_bytes", "no_grad_peak_bytes")
    return Result(time=time, **parts, **{name: fields[name] for name in plain})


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


def verdict_table(verdicts: Iterable[Verdict]) -> str:
    rows = []
    for v in sorted(verdicts, key=lambda verdict: verdict.target):
        shard = f"1/{v.shard_of}" if v.shard_of > 1 else ""
        where = [v.logits, v.dtype, v.setting or "", f"{v.rows:,}", shard]
        rows.append([v.target, *where, number(v.value), f"{v.relation} {v.bound:,g}", v.outcome])
    header = ["target", "logits", "dtype", "setting", "rows", "shard", "found", "bound", "outcome"]
    return table([header, *rows], left=4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="RUN.json")
    for path in parser.parse_args().files:
        try:
            verdicts = of_json(json.loads(path.read_bytes()))
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} must be a file that `nemo-logprobs bench --json` wrote: {error}")
        print(f"{path}\n{verdict_table(verdicts) if verdicts else 'No target applies.'}\n")
    print(CONDITIONS)


if __name__ == "__main__":
    main()
