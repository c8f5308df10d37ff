"""Stage faults in how a side runs the model, and count how often the parity checker names them.

    PYTHONPATH=tests python -m parity_suites.causes --seeds 1 2 --only llama mixtral

The seed draws the tiny models' weights, each file's size and settings, and each fault's size and side.
Each case is a line of JSON on stderr. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from .scenes import REAL, TINY, scene
from .staged import FAULTS, Stage

TARGETS = {"float32": 0.95, "bfloat16": 0.95}


@torch.no_grad()
def run(name: str, dtype: str, seed: int, faults: Sequence[str] = tuple(FAULTS)) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        rng = random.Random(f"{seed} {name} {dtype}")
        # A real model gets the smallest file, for its cost.
        layout = {"lengths": [rng.randint(24, 32) for _ in range(5)] if dtype == "float32" else [48] * 10}
        stage = Stage(scene(name, dtype, seed), rng, Path(folder), **layout if name in REAL else {})
        plain = stage.each(stage.scene.model)
        for fault in faults:
            rng.seed(f"{seed} {name} {dtype} {fault}")
            staged = FAULTS[fault](stage)
            if staged is None or not stage.counts(staged, plain):
                continue
            side = staged.side or ("sampler" if staged.rows else rng.choice(["sampler", "trainer"]))
            report = stage.check(staged, side)
            found = report["diagnosis"]
            expected = {one: staged.cause if side in (one, "both") else "none" for one in found}
            main = found["sampler" if side == "both" else side]
            entries = [(one, x) for one, entry in found.items() for x in (entry, *entry["others"])]
            yield {
                "case": f"{name} {dtype} {seed} {side}",
                "dtype": dtype,
                "fault": fault,
                "verdict": report["verdict"],
                "right": all(found[one]["cause"] == cause for one, cause in expected.items()),
                "confirmed": main["confirmed"] and main["cause"] == staged.cause,
                "wrongly_confirmed": any(
                    x["confirmed"] and x["cause"] != expected[one] for one, x in entries
                ),
                "found": {
                    one: [entry["cause"], entry["summary"], entry["basis"]] for one, entry in found.items()
                },
            }


def tabulate(results: list[dict[str, Any]]) -> bool:
    """Print the table, and return whether the targets are met."""
    met = True
    print(
        "| Fault | "
        + " | ".join(f"{dtype}: named | confirmed" for dtype in TARGETS)
        + " |\n"
        + "|---" * 5
        + "|"
    )
    for fault in (*FAULTS, None):
        cells = [fault[0].upper() + fault[1:] if fault else "**All faults**"]
        for dtype, target in TARGETS.items():
            cases = [x for x in results if x["dtype"] == dtype and fault in (None, x["fault"])]
            right = sum(x["right"] for x in cases)
            cells += [f"{right} of {len(cases)}", str(sum(x["confirmed"] for x in cases))]
            met &= bool(fault) or right >= target * len(cases)
        print(f"| {' | '.join(cells)} |")
    wrong = sum(x["wrongly_confirmed"] for x in results)
    print(f"Cases in which another cause was confirmed: {wrong}")
    return met and not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="a real model gets only the first")
    parser.add_argument("--only", nargs="+", choices=[*TINY, *REAL], default=[*TINY, *REAL], help="models")
    parser.add_argument("--dtypes", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--faults", nargs="+", default=[""], help="those whose names contain these")
    args, results = parser.parse_args(), []
    transformers.logging.disable_progress_bar()
    faults = [fault for fault in FAULTS if any(text in fault for text in args.faults)]
    for seed, name, dtype in itertools.product(args.seeds, args.only, args.dtypes):
        for result in run(name, dtype, seed, faults) if name in TINY or seed == args.seeds[0] else ():
            results.append(result)
            print(json.dumps(result), file=sys.stderr)
    return 0 if tabulate(results) else 1


if __name__ == "__main__":
    sys.exit(main())
