"""What the parity checker costs, as a multiple of the model's forward pass, and its memory on a longer file.

    PYTHONPATH=tests python -m parity_suites.cost time tests/data/v1_bfloat16.jsonl.gz
    PYTHONPATH=tests python -m parity_suites.cost memory tests/data/v1_raw_float32.jsonl

The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import dataclasses
import resource
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from nemo_logprobs.parity import check_parity, examine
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


def timed(rollouts: Iterable[Rollout], model: Any) -> tuple[dict[str, Any], float, float, int]:
    """The report, the CPU time of the check, the part of it that the file's own forward passes take, and the
    number of further passes: those that measure rounding, and the experiments."""
    marks: list[float] = []  # of each pass, the negated start and the end
    own, findings = [], examine._gather

    def after_scoring(*args: Any) -> Any:
        own.extend(marks)
        return findings(*args)

    with (
        model.register_forward_pre_hook(lambda *_: marks.append(-time.process_time())),
        model.register_forward_hook(lambda *_: marks.append(time.process_time())),
        mock.patch.object(examine, "_gather", after_scoring),
    ):
        start = time.process_time()
        report = check_parity(rollouts, model=model).to_dict()
        return report, time.process_time() - start, sum(own), (len(marks) - len(own)) // 2


def times(rollouts: list[Rollout], model: Any, faults: list[str]) -> bool:
    check_parity(faulty(rollouts[:1], "hotter"), model=model)  # the kernels load
    met = True
    for fault in faults:
        report, total, forward, further = timed(faulty(rollouts, fault), model)
        print(
            f"{fault} ({report['diagnosis']['sampler']['cause']}): {total:.1f} s, forward {forward:.1f} s: "
            f"{total / forward:.2f} x, target {TARGETS[fault]}. {further} further passes"
        )
        met &= total / forward <= TARGETS[fault]
    return met


def memory(rollouts: list[Rollout], model: Any, faults: list[str]) -> bool:
    """The process's peak after the file, and after ten times the file. It has the last of the faults."""
    peaks = []
    for copies in (1, 10):
        report, _, _, further = timed(faulty(rollouts * copies, faults[-1]), model)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        print(
            f"{report['tokens']:,} tokens ({report['verdict']}): peak {peaks[-1] / 1024:.0f} MiB, "
            f"{further} further passes"
        )
    print(f"{peaks[1] / peaks[0]:.2f} x, target {FLAT}")
    return peaks[1] <= FLAT * peaks[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=("time", "memory"))
    parser.add_argument("file", type=Path, help="a sound recording")
    parser.add_argument("--faults", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    args = parser.parse_args()
    torch.set_num_threads(1)
    rollouts = list(read_rollouts(args.file))
    model = load(str(rollouts[0].model), getattr(torch, rollouts[0].dtype or "float32"), torch.device("cpu"))
    return 0 if (times if args.measure == "time" else memory)(rollouts, model, args.faults) else 1


if __name__ == "__main__":
    sys.exit(main())
