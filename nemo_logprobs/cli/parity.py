"""`nemo-logprobs parity`: check a sampler's logprobs and a trainer's, and name the cause of a mismatch."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import print_escaped
from .record import add_sampling_arguments, require_writable, sample, sampling_flags

if TYPE_CHECKING:
    from ..rollouts import Rollout

_STATUS = {"match": 0, "mismatch": 1, "inconclusive": 3}
_SETTINGS = ["temperature", "top_k", "top_p", "min_p", "min_tokens"]  # the flags that can describe a file
_SETTINGS += ["repetition_penalty", "presence_penalty", "frequency_penalty"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 match, 1 mismatch, 2 bad input or nothing compared, 3 inconclusive."
    parser.add_argument(
        "files",
        metavar="FILE",
        nargs="*",
        default=[],
        help="rollouts, NeMo RL's or slime's dumps, or folders of them; by default some are sampled",
    )
    parser.add_argument("--tp", type=int, metavar="N", help="ranks to shard over (default: 1, or torchrun's)")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="default: a GPU, if there is one for each rank"
    )
    parser.add_argument("--no-model", action="store_true", help="only compare the trainer with the sampler")
    parser.add_argument(
        "--also-model",
        action="append",
        metavar="PATH",
        help="ask whether a side ran this checkpoint; may be repeated",
    )
    parser.add_argument("--json", type=Path, metavar="OUT", help="also write the report to this file")
    parser.add_argument("--html", type=Path, metavar="OUT", help="also write it as a page, with charts")
    origin = parser.add_argument_group("what produced the rollouts; each supplies or replaces a file's key")
    add_sampling_arguments(parser, origin)
    origin.add_argument("--engine-version", metavar="VERSION", help="the engine's version, such as 0.9.2")


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    import torch.distributed as dist

    from ..parity.check import check_parity, joins
    from ..parity.cleanup import write_all
    from ..rollouts.record import ORIGIN

    tp = int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() and args.tp is None else args.tp
    torchrun = joins(tp)
    is_rank_0 = not torchrun or int(os.environ["RANK"]) == 0
    for out in (args.json, args.html):  # or a run that fails would leave the last run's verdict
        if is_rank_0 and out and out.is_file() and not out.is_symlink():
            with contextlib.suppress(PermissionError):
                out.unlink()
    options: dict[str, Any] = {"config": args.config, "use_model": not args.no_model, "device": args.device}
    options |= {"also_model": args.also_model, "trust_remote_code": args.trust_remote_code}
    if args.files:
        options["sampling_params"] = {name: x for name in _SETTINGS if (x := vars(args)[name]) is not None}
    # Rollouts sampled here record their own origin, but a server's name for its model may not be loadable.
    options |= {name: vars(args)[name] for name in (ORIGIN if args.files else ["model"])}
    rollouts = args.files or (_sample_on_rank_0(args) if torchrun else sample(args))
    report = check_parity(rollouts, tp=tp, progress=True, **options)
    if not is_rank_0:
        return 0
    print_escaped(str(report))
    sys.stdout.flush()  # if that fails, so does the run, and no report may be left
    texts = {args.html: report.to_html()} if args.html else {}
    if args.json:  # last, since a script may be waiting for it
        texts[args.json] = json.dumps(report.to_dict(), indent=2, allow_nan=False) + "\n"
    write_all(texts)
    return _STATUS[report.verdict]


def _check_flags(args: argparse.Namespace) -> None:
    """Fail now, rather than after the model has run."""
    describing = ["--config", *(f"--{name.replace('_', '-')}" for name in _SETTINGS)]
    if args.files and (flags := [flag for flag in sampling_flags(args) if flag not in describing]):
        raise ValueError(
            f"{flags[0]} says how to sample, but {args.files[0]} is sampled already. Leave out one of them."
        )
    if not args.files and (args.no_model or not (args.model or args.config or args.url)):
        raise ValueError(
            "There is nothing to check. Give a rollout file, or --model, --config or --url to sample."
        )
    taken = {"the config": args.config, "the prompts": args.prompts}
    for flag, out in (("--json", args.json), ("--html", args.html)):
        if out:
            require_writable(flag, out, taken)
            for path in args.files:
                inside = out.name.lower().endswith((".jsonl", ".gz", ".pt")) and os.path.isdir(path)
                require_writable(flag, out, {"the rollouts": Path(path, out.name) if inside else path})
        taken[f"the {flag} report"] = out


def _sample_on_rank_0(args: argparse.Namespace) -> Iterator[Rollout]:
    """Sample, then broadcast. The group is made after sampling, since vLLM would take it for its own."""
    import torch.distributed as dist

    from ..distributed import launch
    from ..distributed.exchange import gather_or_raise
    from ..parity.check import choose_device

    failure = None
    found: list[Any] = [None]
    if os.environ["RANK"] == "0":
        try:
            found[0] = list(sample(args))
        except (ValueError, OSError, ImportError) as error:
            failure = ValueError(str(error))
    device = args.device or choose_device(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    launch.run(lambda _: gather_or_raise(failure, None), ranks=args.tp, device=device)
    dist.broadcast_object_list(found, src=0)
    yield from found[0]
