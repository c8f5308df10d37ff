"""`nemo-logprobs parity`: compare a sampler's recorded logprobs with ours."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from .. import launch
from ..parity.plan import make_plan
from ..parity.report import render, summarise
from ..parity.score import score
from ..rollouts.record import ORIGIN, origin_value
from . import printable

_STATUS = {"match": 0, "mismatch": 1, "inconclusive": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 match, 1 mismatch, 2 bad input or nothing compared, 3 inconclusive."
    parser.add_argument("file", metavar="FILE", help="rollouts, as JSON Lines")
    parser.add_argument(
        "--tp", type=int, metavar="N", help="ranks to shard the vocabulary over (default: 1, or torchrun's)"
    )
    parser.add_argument("--json", type=Path, metavar="OUT", help="also write the report to this file")
    origin = parser.add_argument_group("what produced the file; each supplies or replaces its key")
    origin.add_argument("--model", metavar="M", help="a folder or a hub name")
    origin.add_argument("--dtype", help="float32, bfloat16 or float16")
    origin.add_argument("--engine-kind", metavar="KIND", help="vLLM's engine: v0 or v1")
    origin.add_argument("--engine-version", metavar="VERSION", help="vLLM's version, such as 0.9.2")
    origin.add_argument("--logprobs-mode", metavar="MODE", help="processed_logprobs or raw_logprobs")


def run(args: argparse.Namespace) -> int:
    overrides = {
        name: origin_value(name, value) for name in ORIGIN if (value := vars(args)[name]) is not None
    }
    plan = make_plan(args.file, overrides)
    if args.json:
        _check_output(args.json, args.file)
    result = launch.run(score, plan, ranks=args.tp)
    if result is None:  # under torchrun, rank 0 speaks for all
        return 0
    report = summarise(plan, *result)
    print("\n".join(map(printable, render(report))))
    if args.json:
        args.json.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n")
    return _STATUS[report["verdict"]]


def _check_output(out: Path, source: str) -> None:
    """Fail now, rather than after the model has run."""
    if out.exists() and out.samefile(source):
        raise ValueError(f"--json {out} would overwrite the rollouts. Choose another path.")
    if out.is_dir() or not out.parent.is_dir() or not os.access(out if out.exists() else out.parent, os.W_OK):
        raise ValueError(f"--json {out} cannot be written. Give a file's path, in a folder that exists.")
