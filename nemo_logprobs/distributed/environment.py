"""The hardware and software of this rank, for the benchmark's and the doctor's reports."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

PACKAGES = ("nemo-logprobs", "numba", "triton", "megatron-core", "liger-kernel", "transformers")


def describe(device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    return {
        "cpu": _cpu_name(),
        "cpu_count": os.cpu_count(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "platform": platform.platform(),
        "process_group": str(dist.get_backend()),
        "versions": versions | {name: _version(name) for name in PACKAGES},
        "allocator_variables": {
            name: value
            for name, value in os.environ.items()
            if re.fullmatch(r"MALLOC_\w+|GLIBC_TUNABLES|LD_PRELOAD|PYTORCH_\w*ALLOC_CONF", name)
        },
    }


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
