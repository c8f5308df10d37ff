"""Laying out a large output: aligned rows, and cheaper page faults."""

from __future__ import annotations

import ctypes
import mmap
import sys

from torch import Tensor

ALIGNMENT = 8  # of a row, in elements: our kernels read whole vectors, and so do cuBLAS's fast ones
HUGE_PAGE = 2 << 20
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def row_stride(columns: int) -> int:
    """The least that keeps rows of so many columns aligned."""
    return (columns + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def prefer_huge_pages(tensor: Tensor) -> Tensor:
    """Ask Linux to back a new tensor with huge pages, as NumPy does for its arrays. It may decline.

    glibc maps a large tensor afresh, and faulting it in 4 KB at a time takes longer than all our scans.
    """
    if tensor.nbytes < HUGE_PAGE:
        return tensor
    first = -(-tensor.data_ptr() // HUGE_PAGE) * HUGE_PAGE
    size = (tensor.data_ptr() + tensor.nbytes - first) // HUGE_PAGE * HUGE_PAGE
    if _LIBC is not None and tensor.is_cpu and size > 0:
        _LIBC.madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor
