"""The kernels for CPUs, compiled by Numba."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import state as s
from ..contract import Kernels
from ..keys import FORMATS
from ..pages import prefer_huge_pages
from ..state import Bracket, Kept, Rows, Slopes, Ties
from . import scans
from .compiler import Kernel, converts_float16
from .steps import NumbaSteps

__all__: list[str] = []

NO_FLOORS = torch.empty(0, dtype=torch.int64, device="cpu")


class NumbaKernels(Kernels):
    dtypes = tuple(dtype for dtype in FORMATS if dtype != torch.float16 or converts_float16())
    steps_type = NumbaSteps

    @classmethod
    def require_device(cls, device_type: str) -> None:
        if device_type != "cpu":
            raise ValueError(
                f"The numba backend needs CPU tensors, not {device_type} ones. Pass backend=None."
            )

    def new_like_logits(self, dtype: torch.dtype) -> Tensor:
        return prefer_huge_pages(super().new_like_logits(dtype))

    def index(self, targets: Tensor, settings: Tensor, top_k: bool) -> Tensor:
        peaks = self.new(self.format.wire, 4)
        self._run(
            scans.index, self.blocks, targets, settings, top_k, self.shard.start, self.format.bits, peaks
        )
        return peaks

    def begin_search(self) -> None:
        self._reach = self.blocks.clone()

    def tally(self, rows: Rows, bracket: Bracket, bins: int, by_mass: bool, floor: Tensor | None) -> Tensor:
        out = self.new(torch.int64 if by_mass else torch.int32, bins + (floor is not None))
        floors = NO_FLOORS if floor is None else torch.maximum(floor, self.steps.massless(rows))
        self._run(scans.tally, self._reach, rows, bracket, bins, by_mass, floors, out)
        return out

    def sums(self, rows: Rows, key: Tensor, entropy: bool, unfiltered: bool) -> Tensor:
        out, own = self.new_sums(), s.TIES + self.shard.rank
        self._run(scans.sums, self.blocks, rows, key, entropy, unfiltered, own, self.shard.start, out)
        return out

    def locate(self, ties: Ties) -> Kept:
        stop = self.new(torch.int64)
        self._run(scans.locate, self.blocks, ties, stop)
        return Kept(ties.key, stop, ties.target)

    def gradient(
        self, rows: Rows, kept: Kept, slopes: Slopes, unfiltered: bool, upstream: Tensor | None, out: Tensor
    ) -> None:
        dense = None if upstream is None else _floats(upstream)
        self._run(scans.gradient, self.blocks, rows, kept, slopes, unfiltered, dense, _floats(out))

    def log_softmax(self, rows: Rows, kept: Kept, log_mass: Tensor) -> Tensor:
        out = self.new_like_logits(self.format.compute)
        self._run(scans.log_softmax, self.blocks, rows, kept, log_mass, _floats(out))
        return out

    def sum_kept(self, rows: Rows, kept: Kept, upstream: Tensor) -> Tensor:
        out = self.new(torch.float64)
        self._run(scans.sum_kept, self.blocks, rows, kept, _floats(upstream), out)
        return out

    def _run(self, kernel: Kernel, blocks: Tensor, *arguments: Any) -> None:
        logits, entries = _floats(self.logits)._replace(width=self.shard.columns), blocks.numpy()
        index = _grid(entries, entries.dtype.type(self.format.missing))
        kernel(self.row_count, self.logits.shape[-1], logits, index, *arguments)


def _floats(tensor: Tensor) -> scans.Grid:
    form = FORMATS[tensor.dtype]
    array = tensor.detach().view(form.integer).numpy()
    minus_infinity = array.dtype.type(form.missing + form.infinity)
    return _grid(array, minus_infinity.view(np.uint16) if tensor.dtype == torch.float16 else minus_infinity)


def _grid(array: np.ndarray, fill: Any) -> scans.Grid:
    addresses = np.array([array.ctypes.data], np.int64)
    for size, stride in zip(array.shape[:-1], array.strides[:-1], strict=True):
        addresses = (addresses[:, None] + np.arange(size) * stride).ravel()
    return scans.Grid(addresses, array.strides[-1] // array.itemsize, array.shape[-1], fill)
