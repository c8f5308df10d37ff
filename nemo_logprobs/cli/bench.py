"""`nemo-logprobs bench`: time, peak memory and traffic, beside other implementations."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..bench.records import BenchPlan, Run

# The library's own tables need torch. A test checks these names against them.
BACKENDS = ("torch", "triton", "numba")
LOGITS = ("real", "synthetic", "randn")
SETTINGS = ("top-p", "top-k", "both", "no-filter")
CONTENDERS = (
    *("ours", "ours-unchecked", "ours-graph", "ours-mixin", "ours-penalties", "ours-torch"),
    *("all-to-all", "all-gather", "megatron", "megatron-fused", "compiled", "liger", "clone"),
)
ROWS, DTYPES = [1024], ["bfloat16"]  # the defaults
ALLOCATORS = ("default", "warm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    _count(parser, "--tp", "ranks (default: torchrun's, else 2 on cpu and 1 on cuda)")
    _count(
        parser,
        "--shard-of",
        "on one device, measure rank 0 of N, with its collectives played from a recording. "
        "1 is the whole vocabulary",
        nargs="+",
    )
    add("--backend", choices=BACKENDS, help="of ours (default: the one that a call would use)")
    _count(parser, "--threads", "for each rank (default: 1)", default=1)
    add_logits_arguments(parser)
    _names(
        parser,
        "--contenders",
        CONTENDERS,
        "%(choices)s (default: all, but the sorts on the first --logits only)",
    )
    _names(
        parser,
        "--allocators",
        ALLOCATORS,
        "%(choices)s: warm reuses memory, as a GPU does (default: both on cpu)",
    )
    _count(parser, "--repeats", "slow contenders get fewer (default: 15)", default=15)
    add("--cost-model", nargs="?", const=True, help=argparse.SUPPRESS)
    _count(
        parser,
        "--head",
        "measure the fused LM head instead, on one rank: its time at --rows beside other heads', and "
        "its memory at N rows (default: 16384)",
        nargs="?",
        const=16_384,
    )
    _count(
        parser,
        "--divergence",
        "the same for divergence and linear_divergence, beside plain torch and Liger",
        nargs="?",
        const=16_384,
    )
    add(
        "--all",
        action="store_true",
        help="time every public call beside plain torch",
    )
    add("--model", metavar="NAME", help="for those three: a transformers model whose head to use")
    _count(
        parser,
        "--hidden-size",
        "for those three: use a synthetic head, of --vocab-size tokens (default: 151936)",
    )
    parser.epilog = (
        "Exits with 1 if filtered contenders disagree or one of ours fails, and with 2 on bad input or when "
        "nothing was measured."
    )


def add_logits_arguments(parser: argparse.ArgumentParser) -> None:
    """Which logits to score, and where the results go. scripts/cost_model.py takes these too."""
    add = parser.add_argument
    _count(
        parser, "--rows", "tokens in a call (default: 1024, and 8 256 with --all)", nargs="+", default=ROWS
    )
    _count(parser, "--vocab-size", "of synthetic and randn logits (default: 151936, 49152)")
    _names(
        parser,
        "--dtypes",
        ("bfloat16", "float16", "float32"),
        "%(choices)s (default: bfloat16, and float32 too with --all)",
        DTYPES,
    )
    _names(parser, "--logits", LOGITS, "%(choices)s (default: all)", LOGITS)
    _names(
        parser,
        "--settings",
        SETTINGS,
        "top-p is p=0.95, top-k is k=50, both is T=0.6 k=20 p=0.95, and no-filter is T=1 "
        "(default: all on real logits, and top-p on the others)",
    )
    add("--logits-cache", metavar="FILE", help="keep the real logits here, so that later runs skip the model")
    add("--json", metavar="OUT", help="also write the results to this file")


def run(args: argparse.Namespace) -> int:
    _check_flags(args)

    from ..bench import report, runner
    from ..distributed import launch

    check_files(args)
    plan = _plan(args)
    found = launch.run(runner.measure, plan, ranks=plan.ranks, device=plan.device, threads=plan.threads)
    if found is None:  # Under torchrun, rank 0 reports.
        return 0
    print(report.as_text(found))
    if args.json:
        Path(args.json).write_text(report.as_json(found))
    return exit_status(found)


def _check_flags(args: argparse.Namespace) -> None:
    if args.cost_model:
        raise ValueError("The cost model is a script in the repository: run `python scripts/cost_model.py`.")
    suites = [flag for flag in ("--head", "--divergence", "--all") if getattr(args, flag[2:])]
    own = suites[0] if suites else None
    if len(suites) > 1:
        raise ValueError(f"{' and '.join(suites)} are separate runs. Give one of them.")
    if (args.model and args.hidden_size) or (not own and (args.model or args.hidden_size)):
        raise ValueError(
            "--model and --hidden-size choose a head. Give one, with --head, --divergence or --all."
        )
    if own and (args.shard_of or args.backend):
        raise ValueError(f"--shard-of and --backend don't apply to {own}. Leave them out.")
    sharded = args.tp not in (None, 1)
    resized = args.vocab_size and not args.hidden_size
    others = (args.contenders, args.settings, resized, args.logits_cache)
    if own and (any(others) or sharded or args.logits != LOGITS):
        raise ValueError(
            f"{own} has its own contenders and settings, on one rank. Leave out --contenders, --settings, "
            "--logits, --logits-cache and --tp. --vocab-size needs --hidden-size."
        )


def check_files(args: argparse.Namespace) -> None:
    from ..bench import recorded

    for flag, name in (("--json", args.json), ("--logits-cache", args.logits_cache)):
        if name is not None and (Path(name).is_dir() or not Path(name).parent.is_dir()):
            raise ValueError(f"{flag} is {name!r}. It must name a file in a folder that exists.")
    recorded.read_cache(args.logits_cache)  # Refuses a file of another kind, before any work.


def settings_by_logits(args: argparse.Namespace) -> dict[str, list[str]]:
    return {
        kind: [*dict.fromkeys(args.settings or (SETTINGS if kind == "real" else ["top-p"]))]
        for kind in args.logits
    }


def exit_status(found: Run) -> int:
    from ..bench.contenders import OURS

    for result in found.results:
        is_ours = result.contender in OURS or (bool(result.against) and result.contender != "liger")
        ours_failed = result.status == "failed" and is_ours
        if ours_failed or (result.agreement and not result.agreement.agrees):
            return 1
    return 0 if any(result.time for result in found.results) else 2


def _plan(args: argparse.Namespace) -> BenchPlan:
    from ..bench.contenders import SORTS
    from ..bench.records import BenchPlan

    on_cpu = args.device == "cpu"
    allocators = args.allocators or (ALLOCATORS if on_cpu else ["default"])
    if "warm" in allocators and not on_cpu:
        raise ValueError("--allocators warm is for --device cpu. A GPU's default allocator is warm already.")
    ranks = args.tp or int(os.environ.get("WORLD_SIZE", 2 if on_cpu and not args.shard_of else 1))
    if args.shard_of and ranks > 1:
        raise ValueError(
            f"--shard-of measures one rank alone, and there are {ranks}. Leave out --tp and torchrun."
        )

    def contenders(kind: str) -> list[str]:
        if args.contenders:
            return [name for name in CONTENDERS if name in args.contenders]
        return [name for name in CONTENDERS if kind == args.logits[0] or name not in SORTS]

    alone = args.head or args.divergence or args.all
    settings = {} if alone else settings_by_logits(args)
    return BenchPlan(
        device=args.device,
        ranks=1 if alone else ranks,
        threads=args.threads,
        rows=sorted(set([8, 256] if args.all and args.rows is ROWS else args.rows)),
        vocab_size=args.vocab_size,
        dtypes=[
            *dict.fromkeys(["bfloat16", "float32"] if args.all and args.dtypes is DTYPES else args.dtypes)
        ],
        settings=settings,
        contenders={kind: contenders(kind) for kind in settings},
        allocators=[name for name in ALLOCATORS if name in allocators],
        repeats=args.repeats,
        logits_cache=args.logits_cache,
        shard_of=tuple(sorted(set(args.shard_of or [1]))),
        backend=args.backend,
        head=args.head,
        divergence=args.divergence,
        all=args.all,
        model=args.model,
        hidden_size=args.hidden_size,
    )


def _names(
    parser: argparse.ArgumentParser, flag: str, choices: Iterable[str], text: str, default: object = None
) -> None:
    parser.add_argument(flag, nargs="+", choices=choices, default=default, metavar="NAME", help=text)


def _count(parser: argparse.ArgumentParser, flag: str, text: str, **options: Any) -> None:
    parser.add_argument(flag, type=positive, metavar="N", help=text, **options)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}, and it must be a whole number from 1 up")
    return int(text)
