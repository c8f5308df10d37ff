"""Compile the Triton kernels for a GPU that need not be here, specialised as real calls specialise them."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest import mock

from nemo_logprobs import kernels

T = TypeVar("T")

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}


def in_new_process(function: Callable[..., T], *arguments: Any, interpret: bool) -> T:
    """Triton chooses between compiling and interpreting when it is imported."""
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(interpret)), TRITON_DISABLE_LINE_INFO="0"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *arguments).result()


@contextlib.contextmanager
def compiling_for(target: str) -> Iterator[list[Any]]:
    """Calls on CPU tensors with backend="triton" and check=False compile their kernels, and run none.

    Yields a list that gains a compiled kernel for each launch. This replaces Triton's driver for good, so
    use it under `in_new_process`, with one target in a process.
    """
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel
    from triton.runtime import driver

    launches: list[Any] = []

    def compile_only(compiled: Any, _grid: Any) -> Callable[..., None]:
        return lambda *_, **__: launches.append(compiled)

    fake_driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
    )
    driver.set_active(fake_driver)
    with (
        mock.patch.object(CompiledKernel, "__getitem__", compile_only),
        mock.patch.object(kernels.load("triton"), "require_device"),
    ):
        yield launches
