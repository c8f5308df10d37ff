"""The kernels for CUDA and ROCm, in Triton. With TRITON_INTERPRET=1 they run on CPU tensors, slowly."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .. import state as s
from ..contract import Kernels
from ..keys import FORMATS
from ..state import Bracket, Kept, Rows, Slopes, Ties
from . import dense, scans
from .launch import launch, serves
from .steps import TritonSteps
from .tiles import MARK, Grid

__all__: list[str] = []


class TritonKernels(Kernels):
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    steps_type = TritonSteps
    checks_itself = True

    @classmethod
    def require_device(cls, device_type: str) -> None:
        if not serves(device_type):
            raise ValueError(
                f"The triton backend needs CUDA or ROCm tensors, not {device_type} ones. Pass backend=None, "
                "or to debug on a CPU, set TRITON_INTERPRET=1 before Triton is imported."
            )

    @classmethod
    def empty_index(cls, logits: Tensor, columns: int) -> Tensor:
        shape = (math.prod(logits.shape[:-1]), (columns // s.BLOCK // 16 + 1) * 16)  # see tiles.index_size
        return logits.new_empty(shape, dtype=FORMATS[logits.dtype].integer)

    @property
    def free_to_read(self) -> bool:
        return False  # so that the interpreter runs what a GPU runs

    def index(self, targets: Tensor, settings: Tensor, top_k: bool) -> Tensor:
        peaks = self.new(self.format.wire, 4)
        self._run(scans.index, targets, settings, self.shard.start, peaks, top_k)
        return peaks

    def live_blocks(self, key: Tensor) -> tuple[Tensor, Tensor]:
        # Only a row's whole blocks are indexed. Its head and its tail each become a block that is live.
        head, count = self.blocks[:, -1].long(), self.shard.columns // s.BLOCK
        live = super().live_blocks(key)[0][:, :count]
        live[:, -1:] |= (head > self.shard.columns % s.BLOCK)[:, None]
        return torch.nn.functional.pad(live, (1, 1), value=True), head - s.BLOCK

    def begin_search(self) -> None:
        # Only float32 takes enough rounds to repay remembering which blocks have left the bracket.
        self._stamps = torch.zeros_like(self.blocks, dtype=torch.int8) if self.format.bits == 32 else None
        self._round = 0

    def tally(self, rows: Rows, bracket: Bracket, bins: int, by_mass: bool, floor: Tensor | None) -> Tensor:
        out = self.new(torch.int64 if by_mass else torch.int32, bins + (floor is not None))
        self._run(scans.tally, rows, bracket, floor, self._stamps, self._round, out, out.shape[1], by_mass)
        self._round += 1
        return out

    def sums(self, rows: Rows, key: Tensor, entropy: bool, unfiltered: bool) -> Tensor:
        out, shard = self.new_sums(), self.shard
        self._run(scans.sums, rows, key, shard.start, out, shard.rank, shard.ranks, entropy, unfiltered)
        return out

    def locate(self, ties: Ties) -> Kept:
        stop = self.new(torch.int64)
        self._run(scans.locate, ties, stop)
        return Kept(ties.key, stop, ties.target)

    def gradient(
        self, rows: Rows, kept: Kept, slopes: Slopes, unfiltered: bool, upstream: Tensor | None, out: Tensor
    ) -> None:
        grid = None if upstream is None else _grid(upstream)
        self._run(dense.write, rows, kept, slopes, None, grid, _grid(out), out.shape[-1], unfiltered)

    def log_softmax(self, rows: Rows, kept: Kept, log_mass: Tensor) -> Tensor:
        out = self.new_like_logits(torch.float32)
        self._run(dense.write, rows, kept, None, log_mass, None, _grid(out), out.shape[-1], False)
        return out

    def sum_kept(self, rows: Rows, kept: Kept, upstream: Tensor) -> Tensor:
        out = self.new(torch.float64)
        self._run(scans.sum_kept, rows, kept, _grid(upstream), out)
        return out

    @functools.cached_property
    def _source(self) -> scans.Source:
        live = torch.empty_like(self.blocks, dtype=torch.uint16)  # a row has at most MAX_VOCAB / BLOCK blocks
        return scans.Source(_grid(self.logits), self.blocks, live)

    def _run(self, kernel: Any, *arguments: Any) -> None:
        constants = (self.format.mantissa, self.logits.stride(-1) == 1)
        launch(
            kernel,
            self.logits.device,
            self.row_count,
            self._source,
            self.shard.columns,
            *arguments,
            *constants,
        )


def _grid(tensor: Tensor) -> Grid:
    def marked(numbers: Any, filler: int) -> tuple[int, ...]:  # [N, V] and [B, S, V] share their kernels
        return tuple(MARK.value + 16 * n for n in [*numbers[-2::-1], *[filler] * (3 - len(numbers))])

    data = tensor.detach().view(FORMATS[tensor.dtype].integer)
    return Grid(
        data, marked(tensor.shape, 1), marked(tensor.stride(), 0), MARK.value + 16 * tensor.stride(-1)
    )
