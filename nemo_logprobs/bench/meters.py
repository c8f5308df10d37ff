"""The time, the memory and the collectives of one call, on this rank."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import malloc
from .records import Kernel
from .team import Absent

CALLS = 15
"""In a row, for the host's time and for the kernels' times. The first few find the CPU's caches cold."""


def milliseconds(call: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        begin.record()
        call()
        end.record()
        end.synchronize()
        return begin.elapsed_time(end)
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def host_milliseconds(call: Callable[[], object], device: torch.device) -> float:
    """The median time for the call to return. The device is idle at its start, and may be busy at its end."""
    times = []
    for _ in range(CALLS):
        _synchronize(device)
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def kernel_times(call: Callable[[], object], device: torch.device) -> dict[str, Kernel]:
    """A GPU's kernels and copies in one call, the slowest first. On a CPU, torch's operations."""
    kind = device.type.upper()
    _synchronize(device)
    with profile(activities=[getattr(ProfilerActivity, kind)]) as profiler:
        for _ in range(CALLS):
            call()
        _synchronize(device)
    kernels = {
        event.key: Kernel(
            launches=event.count / CALLS,
            ms=(event.self_device_time_total if kind == "CUDA" else event.self_cpu_time_total) / CALLS / 1e3,
        )
        for event in profiler.key_averages()
        if event.device_type == getattr(DeviceType, kind) and not event.is_user_annotation
    }
    if not kernels:
        raise Absent("torch's profiler saw no kernel. It needs CUPTI, and no other profiler attached.")
    return dict(sorted(kernels.items(), key=lambda item: -item[1].ms))


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most memory that the call holds at once, beyond what was held before it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with malloc.resident_while_allocated():
        Path("/proc/self/clear_refs").write_text("5")  # Resets the resident set's high-water mark.
        before = _status_bytes("VmRSS")
        call()
        return max(_status_bytes("VmHWM") - before, 0)


def check_peak_bytes(device: torch.device) -> None:
    """Raise unless a known allocation reads true. It may not under another malloc, or in a sandbox."""
    size = 64 << 20
    seen = peak_bytes(lambda: torch.empty(size, dtype=torch.uint8, device=device), device)
    if abs(seen - size) > size / 20:
        raise Absent(f"A tensor of {size:,} bytes read as {seen:,}. Measuring needs glibc's own malloc.")


def _status_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


class Traffic(TorchDispatchMode):
    """Counts collectives, and their payload: the bytes of the tensors that this rank puts in."""

    def __init__(self) -> None:
        super().__init__()
        self.collectives = self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in ("c10d", "_c10d_functional") and not any(
            local in func.name() for local in ("wait_tensor", "wrap_tensor")
        ):
            named = zip(func._schema.arguments, args, strict=False)
            sent = [value for argument, value in named if argument.name.startswith(("input", "tensor"))]
            self.collectives += 1
            self.bytes += sum(leaf.nbytes for leaf in tree_leaves(sent) if isinstance(leaf, torch.Tensor))
        return func(*args, **(kwargs or {}))
