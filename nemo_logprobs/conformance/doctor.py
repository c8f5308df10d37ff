"""`nemo-logprobs doctor`'s checks: each dtype's self-check, and the conformance cases."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import kernels
from ..distributed import environment
from ..prepare import selfcheck
from ..text import printable
from . import DTYPES, SHARDINGS, Case, Mismatch, check_case

_MISMATCHES_SHOWN = 3  # for each dtype
_LONGEST_DETAIL = 400


def examine(device: torch.device, cases: Sequence[Case], backend: str | None) -> bool:
    """Run on every rank. Rank 0 prints as it goes, so that a crash leaves a report up to that point."""
    for label, text in _describe(device).items():
        _print_by_rank(label, text)
    passed = all([_examine_dtype(device, dtype, cases, backend) for dtype in DTYPES])
    _print("verdict", "all passed" if passed else "FAILED. Please put this output in a bug report.")
    return passed


def _describe(device: torch.device) -> dict[str, str]:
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
    failure = selfcheck.failure(backend, device, dtype, sharded=dist.get_world_size() > 1)
    verdict = "self-check passed" if kernels.load(backend).checks_itself else "no self-check needed"
    if failure:
        verdict = f"self-check FAILED: {_one_line(failure)}"
    _print_by_rank(str(dtype).removeprefix("torch."), f"{backend} backend, {verdict}")
    trusted = not any(_gather(failure))
    if not trusted:
        backend = "torch"
        _print("", "every rank falls back to the torch backend")

    mismatches = {}
    for turn, case in enumerate(cases, DTYPES.index(dtype)):
        options: dict[str, Any] = {"backend": backend, "device": device, "dtype": dtype}
        options |= {"sharding": SHARDINGS[turn % len(SHARDINGS)], "inplace_backward": turn % 2 == 1}
        try:
            check_case(case, group=dist.group.WORLD, **options)
        except Mismatch as mismatch:
            mismatches[case.name] = str(mismatch)
    _print("", f"{len(cases) - len(mismatches)} of {len(cases)} cases passed")
    for mismatch_text in list(mismatches.values())[:_MISMATCHES_SHOWN]:
        _print("", _one_line(mismatch_text))
    if others := list(mismatches)[_MISMATCHES_SHOWN:]:
        _print("", _one_line(f"Also wrong: {', '.join(others)}."))
    return trusted and not mismatches


def _one_line(text: str) -> str:
    """Without the home folder's name. The middle is cut: a compiler's error has its cause at the end."""
    if len(home := os.path.expanduser("~")) > 1:
        text = text.replace(home, "~")
    text, half = " ".join(text.split()), _LONGEST_DETAIL // 2
    return text if len(text) <= _LONGEST_DETAIL else f"{text[:half]} ... {text[-half:]}"


def _gather(mine: str | None) -> list[str | None]:
    everyone = [mine] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return everyone


def _print_by_rank(label: str, mine: str) -> None:
    """One line if the ranks agree, and otherwise one for each answer."""
    ranks: dict[str | None, list[str]] = {}
    for rank, text in enumerate(_gather(mine)):
        ranks.setdefault(text, []).append(str(rank))
    for text, holders in ranks.items():
        _print(label, mine if len(ranks) == 1 else f"rank {','.join(holders)}: {text}")


def _print(label: str, text: str) -> None:
    if dist.get_rank() == 0:
        print(f"{label:<10}{printable(text)}", flush=True)
