"""The fused head's run and its targets, as text for a person and as JSON for a program."""

from __future__ import annotations

import dataclasses
import itertools
import json

from .head import DENSE, MEMORY_ROWS, Result, Run
from .records import FORMAT_VERSION
from .report import hardware, number, table, verdict_table
from .targets import Verdict, outcome

LEGEND = """\
dense           linear and unfiltered cross_entropy; dense-float32 casts first, as transformers does
unfused-top-p   linear and token_logprobs. The rest are linear_token_logprobs
top-p is p=0.95, both is T=0.6 k=20 p=0.95, replayed has the sets of k=20, and flat is p=0.95 on noise
ms              median of forward plus backward; speed-up is over the faster of the two dense heads
peak            memory beyond the two gradients, in units of the logits' size"""

SPEED_UPS = {"both": 2.5, "top-p": 2, "replayed": 15}
SLOW_DOWNS = {"flat": 1.4, "no-filter": 1.4}


def speed_up(result: Result, run: Run, allocator: str) -> float | None:
    if allocator not in result.median_ms:
        return None
    dense = [
        r for r in run.results if r.contender in DENSE and (r.dtype, r.rows) == (result.dtype, result.rows)
    ]
    return min(r.median_ms[allocator] for r in dense) / result.median_ms[allocator]


def evaluate(run: Run) -> list[Verdict]:
    verdicts = []
    for result in run.results:
        name, faster, found = result.contender, speed_up(result, run, "default"), []
        if faster and name in SPEED_UPS:
            found.append(("dense / fused, time", faster, ">=", SPEED_UPS[name]))
        if faster and name in SLOW_DOWNS:
            found.append(("fused / dense, time", 1 / faster, "<=", SLOW_DOWNS[name]))
        if result.peak is not None and result.rows >= MEMORY_ROWS:
            found.append(("peak memory / logits", result.peak, "<=", 0.1))
        verdicts += [
            Verdict(
                target=target,
                logits="flat" if name == "flat" else "real",
                dtype=result.dtype,
                rows=result.rows,
                setting=name,
                value=value,
                relation=relation,
                bound=bound,
                outcome=outcome(value, relation, bound),
            )
            for target, value, relation, bound in found
        ]
    return verdicts


def as_json(run: Run) -> str:
    targets = [dataclasses.asdict(verdict) for verdict in evaluate(run)]
    document = {"format_version": FORMAT_VERSION, "head": dataclasses.asdict(run), "targets": targets}
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def as_text(run: Run) -> str:
    sections = [hardware(run.environment, 1, run.threads)]
    allocators = [*dict.fromkeys(name for result in run.results for name in result.median_ms)]
    header = ["contender", "mean kept"]
    for allocator in allocators:
        header += ["ms" if allocator == "default" else f"{allocator} ms", "speed-up"]
    for (dtype, rows), results in itertools.groupby(run.results, lambda result: (result.dtype, result.rows)):
        lines = [[*header, "peak"]]
        for r in results:
            times = [
                value for name in allocators for value in (r.median_ms.get(name), speed_up(r, run, name))
            ]
            lines.append([r.contender, *map(number, (r.mean_kept, *times)), number(r.peak, ".3f")])
        shape = " x ".join(f"{size:,}" for size in run.weight_shape)
        sections.append(f"{dtype}, {rows:,} rows, a weight of {shape}\n{table(lines, left=1)}")
    sections += [LEGEND, verdict_table(evaluate(run))]
    return "\n\n".join([*sections, *(f"No {name}: {reason}" for name, reason in run.unavailable.items())])
