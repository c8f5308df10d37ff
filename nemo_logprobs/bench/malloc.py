"""glibc's allocator, set up for timing or for counting. The settings last as long as the process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
from collections.abc import Iterator

from .team import Absent

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX, PERTURB = -1, -3, -4, -6  # From malloc.h.
SMALL = 16 << 10


@functools.cache
def _libc() -> ctypes.CDLL:
    if platform.libc_ver()[0] != "glibc":
        raise Absent(f"This needs Linux with glibc, and the platform is {platform.platform()}.")
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.malloc.argtypes = libc.malloc_trim.argtypes = libc.sbrk.argtypes = [ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    return libc


def keep_warm() -> None:
    """Reuse freed memory, as a GPU's caching allocator does, instead of faulting large tensors in afresh."""
    _libc().mallopt(MMAP_MAX, 0)
    _libc().mallopt(TRIM_THRESHOLD, -1)


@contextlib.contextmanager
def resident_while_allocated() -> Iterator[None]:
    """Make the resident set follow the live allocations, whichever library makes them.

    Every block but the smallest gets a mapping of its own, which leaves the set when it is freed, and is
    filled when it is allocated, so that it counts even if nobody writes to it.
    """
    libc = _libc()
    libc.mallopt(MMAP_MAX, 1 << 16)
    libc.mallopt(MMAP_THRESHOLD, SMALL)
    libc.malloc_trim(0)

    # A block placed in a hole of the heap would stay resident once freed, so plug the holes.
    plugs, heap_end = [], libc.sbrk(0)
    for size in (SMALL << 12, SMALL << 6, SMALL):
        while (block := libc.malloc(size)) and block < heap_end:
            plugs.append(block)
        libc.free(block)

    libc.mallopt(PERTURB, 1)
    try:
        yield
    finally:
        libc.mallopt(PERTURB, 0)
        for block in plugs:
            libc.free(block)
