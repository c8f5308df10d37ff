"""Runs Triton's compiled sm_90 kernels on CPU tensors, and checks them for races and bad addresses.

It is a Triton plugin whose driver names the CPU as its device, over a mock libcuda that executes PTX warp by
warp. Triton's compiler and launcher are the real ones. Caches, timing and ptxas's code are not modelled.

| File | Job |
|---|---|
| `driver.py`, `compiler.py`, `plugin/` | The Triton plugin |
| `cache.py` | Lets ranks share a compilation |
| `ptx.py` | Parses a kernel |
| `arithmetic.py`, `arithmetic.h` | C for each instruction that works on one thread's registers |
| `warp.h` | Runs a warp: branches, memory and the instructions that cross lanes |
| `checker.h` | Finds races and bad addresses |
| `libcuda.cpp` | The CUDA driver's functions |
| `build.py` | Compiles the C and C++ on first use |

An instruction that it doesn't know raises: add it. Settings are environment variables, so that the processes
that this one starts have them too.
"""

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from unittest import mock

from . import build

MODES = ("check", "run", "stub")
MODE, ORDER, BARRIERS = "EXECUTOR_MODE", "EXECUTOR_ORDER", "EXECUTOR_BARRIERS"
PATHS = [str(Path(__file__).with_name("plugin")), str(Path(__file__).parents[1])]


def enable(mode="check", reverse=False):
    """Makes it Triton's driver, here and in the processes that this one starts. See `settings`."""
    if "triton" in sys.modules and not is_on():
        raise RuntimeError("Triton finds its drivers when it is imported. Enable the executor before that.")
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*inherited, *PATHS]))
    sys.path += [path for path in PATHS if path not in sys.path]
    os.environ.update(_variables(mode, reverse))


def is_on():
    return MODE in os.environ and os.environ.get("TRITON_INTERPRET") != "1"


def settings(mode="check", reverse=False):
    """A context in which launches run in another way.

    Args:
        mode: "run" executes a kernel. "check" also raises RuntimeError at its first race, bad address, read
            of unwritten shared memory or divergent barrier. "stub" returns at once, to time the host alone.
        reverse: Run the last program and the last warp first.
    """
    return mock.patch.dict(os.environ, _variables(mode, reverse))


def without_barriers():
    """A context in which kernels skip their barriers, to show that the checks can fail."""
    return mock.patch.dict(os.environ, {BARRIERS: "skip"})


def current_settings():
    """The variables that give this process's settings to one that is running already."""
    return {name: os.environ[name] for name in (MODE, ORDER, BARRIERS) if name in os.environ}


def _variables(mode, reverse):
    if mode not in MODES:
        raise ValueError(f"The mode is {mode!r}. It must be one of {MODES}.")
    return {MODE: mode, ORDER: "reverse" if reverse else "forward", BARRIERS: "keep"}


class Counts(ctypes.Structure):
    """What one launch did, in global memory and with no cache. See `Counts` in warp.h."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            "programs",
            "warp_instructions",
            "barriers",
            "vector_bytes_loaded",
            "other_bytes_loaded",
            "bytes_stored",
            "atomics",
        )
    )


_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(Counts))
_listeners = []


@_Listener
def _after_launch(name, counts):
    for listener in _listeners:
        listener(name.decode(), Counts.from_buffer_copy(counts.contents))


@contextlib.contextmanager
def listening(listener):
    """Calls `listener(kernel_name, counts)` after each launch, however it was made."""
    _listeners.append(listener)
    build.libcuda().executor_listen(_after_launch)
    try:
        yield
    finally:
        _listeners.pop()
        if not _listeners:
            build.libcuda().executor_listen(None)
