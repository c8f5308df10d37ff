"""What the parity checker costs, as a multiple of the model's forward pass, and its memory on a longer file.

    python scripts/parity_cost.py time tests/data/v1_bfloat16.jsonl.gz
    python scripts/parity_cost.py memory tests/data/v1_raw_float32.jsonl

The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import dataclasses
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nemo_logprobs.parity import check_parity
from nemo_logprobs.parity.scoring.model import load
from nemo_logprobs.rollouts import Rollout, read_rollouts

TARGETS = {"clean": 1.3, "hotter": 3.0, "unexplained": 3.0}
FLAT = 1.1


def faulty(rollouts: list[Rollout], fault: str) -> Iterator[Rollout]:
    """Every setting has the fault, and nothing explains the last, so that the whole search runs."""
    for one in rollouts:
        if fault == "hotter":
            params = one.sampling_params | {"temperature": 1.15 * one.sampling_params.get("temperature", 1)}
            one = dataclasses.replace(one, sampling_params=params)
        elif fault == "unexplained":
            one = dataclasses.replace(one, logprobs=one.logprobs[::-1])
        yield one


def times(rollouts: list[Rollout], model: Any) -> bool:
    """Both times are of the same run: all of `check_parity`, and the part of it inside `model.forward`."""
    inside: list[float] = []
    model.register_forward_pre_hook(lambda *_: inside.append(-time.process_time()))
    model.register_forward_hook(lambda *_: inside.append(time.process_time()))
    check_parity(faulty(rollouts[:1], "hotter"), model=model)  # the kernels load
    met = True
    for fault, target in TARGETS.items():
        inside.clear()
        start = time.process_time()
        report = check_parity(faulty(rollouts, fault), model=model)
        total, cause = time.process_time() - start, report.diagnosis["sampler"]["cause"]
        ratio = total / sum(inside)
        print(
            f"{fault} ({cause}): {total:.1f} s, forward {sum(inside):.1f} s: {ratio:.2f} x, target {target}"
        )
        met &= ratio <= target
    return met


def memory(rollouts: list[Rollout], model: Any) -> bool:
    """The process's peak after the file, and after ten times the file."""
    peaks = []
    for copies in (1, 10):
        report = check_parity((one for _ in range(copies) for one in rollouts), model=model)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        print(f"{report.to_dict()['tokens']:,} tokens ({report.verdict}): peak {peaks[-1] / 1024:.0f} MiB")
    print(f"{peaks[1] / peaks[0]:.2f} x, target {FLAT}")
    return peaks[1] <= FLAT * peaks[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=("time", "memory"))
    parser.add_argument("file", type=Path, help="a sound recording")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rollouts = list(read_rollouts(args.file))
    model = load(str(rollouts[0].model), getattr(torch, rollouts[0].dtype or "float32"), torch.device("cpu"))
    return 0 if (times if args.measure == "time" else memory)(rollouts, model) else 1


if __name__ == "__main__":
    sys.exit(main())
