"""Compiles the executor into build/executor, on first use. Processes that start together take turns."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import shutil
import subprocess
from pathlib import Path

from . import arithmetic

SOURCES = Path(__file__).parent
COMPILE = ["g++", "-O2", "-ftree-vectorize", "-march=native", "-ffp-contract=off", "-shared", "-fPIC"]

_opened = {}  # The libraries of arithmetic instructions, by path.


@functools.cache
def folder():
    """Named for the sources and for this processor."""
    if not shutil.which("g++"):
        raise RuntimeError("Without a GPU the Triton tests need g++, which is not on PATH. Install it.")
    digest = hashlib.sha256(subprocess.check_output([*COMPILE, "-Q", "--help=target"]))
    for source in sorted([*SOURCES.glob("*.h"), SOURCES / "libcuda.cpp", SOURCES / "arithmetic.py"]):
        digest.update(source.read_bytes())
    path = SOURCES.parents[1] / "build" / "executor" / digest.hexdigest()[:12]
    path.mkdir(parents=True, exist_ok=True)
    return path


@functools.cache
def libcuda():
    """Once it is loaded, Triton's extensions find it by its name."""
    path = folder() / "libcuda.so.1"
    with _lock():
        if not path.exists():
            _compile('#include "libcuda.cpp"', path, "-Wl,-soname,libcuda.so.1")
    return ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)


def handlers(opcodes):
    """The address of the function for each of these arithmetic instructions. New ones are compiled."""
    with _lock():
        if missing := sorted(opcode for opcode in opcodes if not _find(opcode)):
            for path in set(folder().glob("arithmetic-*.so")) - _opened.keys():  # Another process's.
                _opened[path] = ctypes.CDLL(str(path))
        if missing := [opcode for opcode in missing if not _find(opcode)]:
            source = arithmetic.source(missing)
            path = folder() / f"arithmetic-{hashlib.sha256(source.encode()).hexdigest()[:12]}.so"
            _compile(source, path)
            _opened[path] = ctypes.CDLL(str(path))
    return {opcode: _find(opcode) for opcode in opcodes}


def _find(opcode):
    for library in _opened.values():
        if function := getattr(library, arithmetic.symbol(opcode), None):
            return ctypes.cast(function, ctypes.c_void_p).value
    return None


def _compile(source, path, *flags):
    partial = path.with_suffix(".partial")  # So that an interrupted build leaves nothing to load.
    command = [*COMPILE, *flags, f"-I{SOURCES}", "-xc++", "-", "-o", partial]
    subprocess.run(command, input=source, text=True, check=True)
    partial.replace(path)


@contextlib.contextmanager
def _lock():
    with open(folder() / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
