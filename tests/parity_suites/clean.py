"""Check seeded files that have no fault, with and without the model, and count the false alarms.

    PYTHONPATH=tests python -m parity_suites.clean --files 200 --seed 1

Each file is a line of JSON on stderr. The exit status is 1 if any is a mismatch.
"""

from __future__ import annotations

import argparse
import collections
import copy
import json
import random
import sys
from typing import Any

import torch

from nemo_logprobs.parity import check_parity

from .scenes import TINY, Row, scene, score, written

VERDICTS = ("match", "inconclusive", "mismatch")
LARGE = 2000
DTYPES = ("float32", "bfloat16", "bfloat16", "float16")
TEMPERATURES = (0.01, 0.02, 0.05, 0.1, 0.3, 0.6, 0.7, 1.0, 1.0, 1.2, 1.5)
FILTERS = ({}, {"top_p": 0.9}, {"top_p": 0.95, "top_k": 20}, {"top_k": 50}, {"min_p": 0.05}, {"top_p": 0.7})
# The odds of each (rollouts, length).
SHAPES = {(256, 8): 4, (32, 30): 8, (16, 80): 8, (4, 40): 3, (6, 300): 2, (2, 2000): 1}
LARGER = {(256, 12): 4, (64, 60): 4, (16, 240): 2, (4, 900): 1}
SMALLER = {(256, 8): 3, (48, 8): 8, (12, 30): 18, (8, 80): 8, (4, 40): 10, (4, 300): 2, (1, 2000): 0.7}


@torch.no_grad()
def draw(seed: int, number: int, shapes: dict[tuple[int, int], float]) -> tuple[str, Any, list[Row]]:
    """A file's description, its model and its rollouts."""
    rng = random.Random(f"{seed} {number}")
    name, dtype = rng.choice(list(TINY)), rng.choice(DTYPES)
    ((count, length),) = rng.choices(list(shapes), list(shapes.values()))
    layout = {
        "params": {"temperature": rng.choice(TEMPERATURES)} | rng.choice(FILTERS),
        "group": rng.choice([1, 1, 4, 8]),
        "turn": rng.choice([0, 0, 5, 20]),
        "one_seed": rng.random() < 0.3,
    }
    sound = scene(name, dtype, rng.getrandbits(16))
    lengths = [rng.randint(max(length // 2, 8), length) for _ in range(count - 1)] + [length]
    rows = sound.draw(rng, lengths=lengths, **layout)
    # The trainer has the checker's kernels, or the engine's, or keeps its activations in float32.
    trainer = rng.choice([sound.model, sound.engine, copy.deepcopy(sound.model).float()])
    rows = written(rows, "trainer", [score(trainer, row) for row in rows])
    return f"{number}: {name} {dtype} {count}x{length} {layout}", sound.model, rows


def check(name: str, model: Any, rows: list[Row]) -> dict[str, Any]:
    reports = {"with": check_parity(rows, model=model), "without": check_parity(rows)}
    return {
        "file": name,
        "tokens": reports["with"].to_dict()["tokens"],
        "verdicts": {key: report.verdict for key, report in reports.items()},
        "reasons": {key: report.to_dict()["reason"] for key, report in reports.items()},
    }


def tabulate(results: list[dict[str, Any]]) -> bool:
    """Print the table, and return whether there is no false alarm."""
    print("| Files | | `match` | `inconclusive` | `mismatch` |\n|---|---|---|---|---|")
    for files, least in (("All", 0), (f"Of {LARGE:,} tokens or more", LARGE)):
        for key in ("with", "without"):
            count = collections.Counter(x["verdicts"][key] for x in results if x["tokens"] >= least)
            print(f"| {files} | {key} the model | {' | '.join(str(count[name]) for name in VERDICTS)} |")
    return not any("mismatch" in result["verdicts"].values() for result in results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the number of the first file")
    sizes = {"usual": SHAPES, "smaller": SMALLER, "larger": LARGER}
    parser.add_argument("--sizes", choices=list(sizes), default="usual")
    args, results = parser.parse_args(), []
    for number in range(args.first, args.first + args.files):
        results.append(check(*draw(args.seed, number, sizes[args.sizes])))
        print(json.dumps(results[-1]), file=sys.stderr)
    return 0 if tabulate(results) else 1


if __name__ == "__main__":
    sys.exit(main())
