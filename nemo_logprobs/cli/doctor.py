"""`nemo-logprobs doctor`: what is installed, and whether it gives the right answers on this hardware."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import kernels
from ..bench import environment
from ..conformance import CASES, DTYPES, SHARDINGS, Case, Mismatch, check_case, large_cases
from ..distributed import launch
from ..prepare import selfcheck
from . import printable

_MISMATCHES_SHOWN = 3  # for each dtype
_LONGEST_DETAIL = 400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    parser.add_argument("--backend", choices=kernels.BACKENDS, help="default: the one that a call would use")
    parser.epilog = (
        "To shard the cases over N ranks: torchrun --nproc-per-node N -m nemo_logprobs doctor. "
        "Exit status: 0 all passed, 1 a self-check or a case failed, 2 an error stopped the run."
    )


def run(args: argparse.Namespace) -> int:
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    cases = (*CASES, *large_cases()) if device == "cuda" else CASES
    passed = launch.run(examine, cases, args.backend, ranks=None, device=device, threads=1)
    return 1 if passed is False else 0  # under torchrun, rank 0 speaks for all


def examine(device: torch.device, cases: Sequence[Case], backend: str | None) -> bool:
    """Run on every rank. Rank 0 prints as it goes, so that a crash leaves a report up to that point."""
    for label, text in _setup(device).items():
        _say_for_all(label, text)
    passed = all([_examine_dtype(device, dtype, cases, backend) for dtype in DTYPES])
    _say("verdict", "all passed" if passed else "FAILED. Please put this output in a bug report.")
    return passed


def _setup(device: torch.device) -> dict[str, str]:
    """Nothing here names a host, a user or a path."""
    found = environment.describe(device)
    versions = [f"{name} {version}" for name, version in found["versions"].items() if version]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        architecture = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        hardware = f"{gpu.name}, {architecture}, {gpu.total_memory / 2**30:.0f} GiB, {runtime}"
    else:
        hardware = found["cpu"]
    interpreted = "; TRITON_INTERPRET=1" if os.environ.get("TRITON_INTERPRET") == "1" else ""
    return {
        "versions": ", ".join(versions),
        "platform": found["platform"] + interpreted,
        "device": f"{device.type}: {hardware}; {torch.cuda.device_count()} GPU(s) visible",
        "ranks": f"{dist.get_world_size()}, over {found['process_group']}",
    }


def _examine_dtype(
    device: torch.device, dtype: torch.dtype, cases: Sequence[Case], asked: str | None
) -> bool:
    backend = kernels.choose(asked, device.type, dtype)
    failure = selfcheck.failure(backend, device, dtype)
    verdict = "self-check passed" if kernels.load(backend).checks_itself else "no self-check needed"
    if failure:
        verdict = f"self-check FAILED: {_brief(failure)}"
    _say_for_all(str(dtype).removeprefix("torch."), f"{backend} backend, {verdict}")
    trusted = not any(_gather(failure))
    if not trusted:
        backend = "torch"
        _say("", "every rank falls back to the torch backend")

    mismatches = {}
    for turn, case in enumerate(cases, DTYPES.index(dtype)):
        options: dict[str, Any] = {"backend": backend, "device": device, "dtype": dtype}
        options |= {"sharding": SHARDINGS[turn % len(SHARDINGS)], "inplace_backward": turn % 2 == 1}
        try:
            check_case(case, group=dist.group.WORLD, **options)
        except Mismatch as mismatch:
            mismatches[case.name] = str(mismatch)
    _say("", f"{len(cases) - len(mismatches)} of {len(cases)} cases passed")
    for mismatch_text in list(mismatches.values())[:_MISMATCHES_SHOWN]:
        _say("", _brief(mismatch_text))
    if others := list(mismatches)[_MISMATCHES_SHOWN:]:
        _say("", _brief(f"Also wrong: {', '.join(others)}."))
    return trusted and not mismatches


def _brief(text: str) -> str:
    """One line, without the home folder's name. A compiler's error has its point at the end."""
    if len(home := os.path.expanduser("~")) > 1:
        text = text.replace(home, "~")
    text, half = " ".join(text.split()), _LONGEST_DETAIL // 2
    return text if len(text) <= _LONGEST_DETAIL else f"{text[:half]} ... {text[-half:]}"


def _gather(mine: str | None) -> list[str | None]:
    everyone = [mine] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return everyone


def _say_for_all(label: str, mine: str) -> None:
    """One line if the ranks agree, and otherwise one for each answer."""
    ranks: dict[str | None, list[str]] = {}
    for rank, text in enumerate(_gather(mine)):
        ranks.setdefault(text, []).append(str(rank))
    for text, holders in ranks.items():
        _say(label, mine if len(ranks) == 1 else f"rank {','.join(holders)}: {text}")


def _say(label: str, text: str) -> None:
    if dist.get_rank() == 0:
        print(f"{label:<10}{printable(text)}", flush=True)
