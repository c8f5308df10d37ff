"""Check seeded files that have no fault, with and without the model, and count the false alarms.

    python scripts/parity_clean.py --files 200 --seed 1

Each file is a line of JSON on stderr. The exit status is 1 if any is a mismatch.
"""

from __future__ import annotations

import argparse
import collections
import copy
import json
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from parity_scenes import TINY, scene, score, written

from nemo_logprobs.parity import check_parity

VERDICTS = ("match", "inconclusive", "mismatch")
DTYPES = ("float32", "bfloat16", "bfloat16", "float16")
TEMPERATURES = (0.01, 0.02, 0.05, 0.1, 0.3, 0.6, 0.7, 1.0, 1.0, 1.2, 1.5)
FILTERS = ({}, {"top_p": 0.9}, {"top_p": 0.95, "top_k": 20}, {"top_k": 50}, {"min_p": 0.05}, {"top_p": 0.7})
# The odds of each (rollouts, length).
SHAPES = {(256, 8): 4, (32, 30): 8, (16, 80): 8, (4, 40): 3, (6, 300): 2, (2, 2000): 1}
SMALLER = {(256, 8): 3, (48, 8): 8, (12, 30): 18, (8, 80): 8, (4, 40): 10, (4, 300): 2, (1, 2000): 0.7}


@torch.no_grad()
def run(seed: int, numbers: Iterable[int], smaller: bool = False) -> Iterator[dict[str, Any]]:
    shapes = SMALLER if smaller else SHAPES
    for number in numbers:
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
        rows = sound.draw(
            rng,
            lengths=[rng.randint(max(length // 2, 8), length) for _ in range(count - 1)] + [length],
            **layout,
        )
        # The trainer has the checker's kernels, or the engine's, or keeps its activations in float32.
        trainer = rng.choice([sound.model, sound.engine, copy.deepcopy(sound.model).float()])
        rows = written(rows, "trainer", [score(trainer, row) for row in rows])
        reports = {"with": check_parity(rows, model=sound.model), "without": check_parity(rows)}
        yield {
            "file": f"{number}: {name} {dtype} {count}x{length} {layout}",
            "verdicts": {key: report.verdict for key, report in reports.items()},
            "alarms": [repr(report) for report in reports.values() if report.verdict == "mismatch"],
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--smaller", action="store_true", help="fewer large files, for half the time")
    args = parser.parse_args()
    counts: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for result in run(args.seed, range(args.files), args.smaller):
        print(json.dumps(result), file=sys.stderr)
        for key, verdict in result["verdicts"].items():
            counts[key][verdict] += 1
    print("| | `match` | `inconclusive` | `mismatch` |\n|---|---|---|---|")
    for key, count in counts.items():
        print(f"| {key.capitalize()} the model | {' | '.join(str(count[name]) for name in VERDICTS)} |")
    return int(any(count["mismatch"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
