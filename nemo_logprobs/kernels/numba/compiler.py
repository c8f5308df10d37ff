"""Compiling the kernels once for a machine, and running them on several threads."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import gc
import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numba
import torch
from filelock import FileLock
from numba._dispatcher import compute_fingerprint
from numba.core.errors import NumbaError
from numba.core.registry import cpu_target
from torch import Tensor

from ..notice import while_compiling
from .lanes import host_has
from .pipeline import KernelCompiler

LOGITS_PER_TASK = 1 << 18  # less work than this isn't worth waking a thread for

_BAD_CACHES: set[str] = set()


def converts_float16() -> bool:
    """Without F16C, x86 code would call a library routine that Numba doesn't link."""
    triple = cpu_target.target_context.codegen().magic_tuple()[0]
    return not triple.startswith("x86") or host_has("f16c")


@functools.cache
def _source_digest() -> str:
    here = Path(__file__).parent
    shared = ("state", "contract", "keys", "edits", "divergence")
    files = [*sorted(here.glob("*.py")), *(here.parent / f"{name}.py" for name in shared)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


@functools.cache
def _pool(process: int, threads: int) -> concurrent.futures.ThreadPoolExecutor:
    """One for each process, since threads don't survive a fork."""
    return concurrent.futures.ThreadPoolExecutor(threads, "nemo_logprobs")


def as_arrays(values: Iterable[Any]) -> list[Any]:
    """With each tensor as an array that shares its memory. It doesn't look inside records."""
    return [each.numpy(force=each.requires_grad) if isinstance(each, Tensor) else each for each in values]


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """The compiler makes millions of objects. Searching them for cycles would add a fifth to its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Kernel:
    """A function of (first row, last row, ...), compiled on first use and cached on disk.

    It sees tensors as arrays, except inside a record, which must hold arrays already. It releases the GIL and
    runs on plain threads, since Numba's own thread pools clash with torch's, and with fork.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        # Numba's cache only notices changes to the function's own file, and is named after the function.
        body.__qualname__ += f"_{_source_digest()}"
        self.cached, self.uncached = (
            numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, pipeline_class=KernelCompiler)(
                body
            )
            for _ in range(2)
        )
        self.entry_points: dict[bytes, Callable[..., None]] = {}  # by the arguments' types
        with contextlib.suppress(RuntimeError):  # nowhere to write: then each process compiles for itself
            self.cached.enable_caching()

    def __call__(self, rows: int, width: int, *arguments: Any) -> None:
        arguments = tuple(as_arrays(arguments))
        types = compute_fingerprint(arguments)
        run = self.entry_points.get(types)
        if run is None:
            with while_compiling("Numba"), _without_collecting():
                run = self.entry_points[types] = self._compile(arguments)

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

    def _compile(self, arguments: tuple[Any, ...]) -> Callable[..., None]:
        signature, folder = (
            tuple(map(self.cached.typeof_pyval, (0, 0, *arguments))),
            self.cached.stats.cache_path,
        )
        if folder:
            try:
                os.makedirs(folder, exist_ok=True)
                # Two processes that add to a cache at once can file their code under each other's signatures.
                with FileLock(Path(folder, "compile.lock")):
                    return self.cached.compile(signature)
            except NumbaError:
                raise
            except Exception as error:  # unpickling a damaged file can raise anything
                _warn_once(folder, error)
        compiled = self.cached.overloads.get(signature)  # it is there if only saving it failed
        return compiled.entry_point if compiled else self.uncached.compile(signature)


def _warn_once(folder: str, error: Exception) -> None:
    if folder not in _BAD_CACHES:
        _BAD_CACHES.add(folder)
        warnings.warn(
            f"nemo_logprobs can't use Numba's cache in {folder} ({type(error).__name__}: {error}), so each "
            "process compiles its kernels anew. Delete that folder, or set NUMBA_CACHE_DIR to one of your "
            "own that has room.",
            RuntimeWarning,
            stacklevel=2,
        )
