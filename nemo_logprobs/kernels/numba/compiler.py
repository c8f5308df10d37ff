"""Compiling the kernels once for a machine, and running them on several threads."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from filelock import FileLock
from numba.core.registry import cpu_target

LOGITS_PER_TASK = 1 << 18  # less work than this isn't worth waking a thread for

inline = numba.njit(forceinline=True, error_model="numpy")


def converts_float16() -> bool:
    """Without F16C, x86 code would call a library routine that Numba doesn't link."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return not triple.startswith("x86") or "+f16c" in features


@functools.cache
def _source_digest() -> str:
    here = Path(__file__).parent
    files = [*sorted(here.glob("*.py")), here.parent / "state.py", here.parent / "keys.py"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


@functools.cache
def _pool(process: int, threads: int) -> concurrent.futures.ThreadPoolExecutor:
    """One for each process, since threads don't survive a fork."""
    return concurrent.futures.ThreadPoolExecutor(threads, "nemo_logprobs")


class Kernel:
    """A function of (first row, last row, ...), compiled on first use and cached on disk.

    It releases the GIL and runs on plain threads. Numba's own thread pools clash with torch's, and with fork.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        # Numba's cache only notices changes to the function's own file, and is named after the function.
        function.__qualname__ += f"_{_source_digest()}"
        self.compiled = numba.njit(nogil=True, error_model="numpy")(function)
        with contextlib.suppress(RuntimeError):  # nowhere to write: then each process compiles for itself
            self.compiled.enable_caching()

    def __call__(self, rows: int, width: int, *arguments: Any) -> None:
        signature = tuple(self.compiled.typeof_pyval(argument) for argument in (0, 0, *arguments))
        if signature not in self.compiled.overloads:
            # Two processes that add to a cache at once can file their code under each other's signatures.
            folder = self.compiled.stats.cache_path
            if folder:
                os.makedirs(folder, exist_ok=True)
            with FileLock(Path(folder, "compile.lock")) if folder else contextlib.nullcontext():
                self.compiled.compile(signature)
        run = self.compiled.overloads[signature].entry_point

        threads = torch.get_num_threads()
        tasks = min(rows, rows * width // LOGITS_PER_TASK, 4 * threads)
        if threads == 1 or tasks <= 1:
            return run(0, rows, *arguments)
        pool = _pool(os.getpid(), threads)
        parts = [
            pool.submit(run, rows * i // tasks, rows * (i + 1) // tasks, *arguments) for i in range(tasks)
        ]
        try:
            for part in parts:
                part.result()
        finally:  # even on Ctrl-C: the threads hold bare addresses, whose tensors the caller keeps alive
            concurrent.futures.wait(parts)
