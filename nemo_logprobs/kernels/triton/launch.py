"""Launching kernels: on the tensors' device, with one fixed configuration, and compiled once for any size."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(f"it needs Triton 3.6, which comes with torch 2.11, and this is {triton.__version__}")

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
THREADS = 128  # of a program: the smallest tile has one 128-bit vector for each


def inline(function: Callable[..., Any]) -> Any:
    """`triton.jit` for a function that kernels call. The interpreter needn't set itself up again for each."""
    jitted = triton.jit(function)
    return jitted.rewrite() if INTERPRETED else jitted


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, without specialising on the value of an integer or the address of a caller's tensor."""
    parameters = inspect.signature(function).parameters
    plain = [name for name, parameter in parameters.items() if parameter.annotation in (tl.int32, tl.int64)]
    tensors = [name for name in parameters if name.startswith(("targets", "grad"))]
    return triton.jit(function, do_not_specialize=plain, do_not_specialize_on_alignment=tensors)


def serves(device_type: str) -> bool:
    """Whether kernels can be launched on tensors of this device: the one that Triton's driver names."""
    if INTERPRETED:
        return device_type in ("cpu", "cuda")
    try:
        return triton.runtime.driver.active.get_active_torch_device().type == device_type
    except RuntimeError:  # no GPU, so no driver
        return False


def launch(function: Any, device: torch.device, programs: int, *arguments: Any) -> None:
    if programs:
        with _on(device):
            function[(programs,)](*arguments, num_warps=_warps(device), enable_fp_fusion=True)


@functools.cache
def _warps(device: torch.device) -> int:
    """For the current device, which is `device`. A warp has 32 threads, or on most AMD GPUs 64."""
    return 1 if INTERPRETED else THREADS // triton.runtime.driver.active.get_current_target().warp_size


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if INTERPRETED:  # NumPy warns of the overflows and NaNs that a GPU takes in silence
        import numpy

        return numpy.errstate(all="ignore")
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
