"""The kernels for CUDA and ROCm, in Triton. With TRITON_INTERPRET=1 they run on CPU tensors, slowly."""

from __future__ import annotations

import functools
import math
import struct
from typing import Any

import torch
from torch import Tensor

from .. import state as s
from ..contract import Counted, FusedKernels
from ..keys import FORMATS
from ..state import Plan, Query, Round, Scores, Upstream
from . import dense, sample, sharded, sparse, whole
from .dense import PerRow
from .launch import Kernel, serves
from .row_ops import Outputs, Request
from .sharded import Histogram, Search
from .tiles import Source, grid_of

__all__: list[str] = []

NO_HISTOGRAM, NO_UPSTREAM = Histogram(None, 0, 0, 0), PerRow(None, -1)


class TritonKernels(FusedKernels):
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    checks_itself = True
    _source: Source | None = None

    @classmethod
    def require_device(cls, device_type: str) -> None:
        if not serves(device_type):
            raise ValueError(
                f"The triton backend needs CUDA or ROCm tensors, not {device_type} ones. Pass backend=None, "
                "or to debug on a CPU, set TRITON_INTERPRET=1 before Triton is imported."
            )

    @classmethod
    def new_block_max(cls, logits: Tensor, columns: int) -> Tensor:
        shape = (math.prod(logits.shape[:-1]), (columns // s.BLOCK // 16 + 1) * 16)  # see tiles.table_size
        return logits.new_empty(shape, dtype=FORMATS[logits.dtype].integer)

    @staticmethod
    def host_readable(tensor: Tensor) -> bool:
        return False  # so that a CPU runs what a GPU runs

    def forward(self, query: Query) -> Scores:
        scores = self.new_scores(query.plan)
        arguments = _request(query), Outputs(*scores.results, scores.state)
        if any(getattr(query.plan, name) for name in whole.NEED_GENERAL_KERNEL):
            shortlist = s.MAX_CANDIDATES * self.format.bits // 8  # which a histogram may take over
            self._run(whole.forward, *arguments, spare_bytes=shortlist)
        else:
            self._run(whole.forward_no_filter, *arguments)
        return scores

    def row_stats(self, query: Query) -> Tensor:
        stats = self.new(torch.int32, 4)
        self._run(sharded.row_stats, _request(query), stats)
        return stats

    def histogram(
        self, query: Query, stats: Tensor, search: Tensor, last: Counted | None, step: Round
    ) -> Tensor:
        out, so_far = self.new_histogram(step), Search(stats, search, last is not None, _histogram(last))
        self._run(sharded.histogram, _request(query), so_far, _histogram((step, out)))
        return out

    def sums(self, query: Query, stats: Tensor, search: Tensor | None, last: Counted | None) -> Tensor:
        out, so_far = self.new_sums(), Search(stats, search, search is not None, _histogram(last))
        self._run(sharded.sums, _request(query), so_far, out, self.shard.rank, self.shard.ranks)
        return out

    def finish(self, query: Query, stats: Tensor, search: Tensor | None, sums: Tensor) -> Scores:
        scores, so_far = self.new_scores(query.plan), Search(stats, search, search is not None, NO_HISTOGRAM)
        place = self.shard.ranks, self.shard.start, self.shard.columns
        self._run_row_ops(
            sharded.finish, _request(query), so_far, sums, *place, Outputs(*scores.results, scores.state)
        )
        return scores

    def candidates(self, query: Query) -> Tensor:
        k = int(query.settings.top_k)
        out, plan = (
            self.new(torch.int32, s.CANDIDATES + k - 1),
            query.plan._replace(min_p=False, keep_top_k_ties=True),
        )
        self._run(sharded.candidates, _request(query._replace(plan=plan)), k, out, spare_bytes=8 * s.MAX_BINS)
        return out

    def merge(
        self, query: Query, candidates: Tensor, row_mass: Tensor | None, search: Tensor
    ) -> tuple[Tensor, Scores]:
        stats, scores = self.new(torch.int32, 4), self.new_scores(query.plan)
        k, place = int(query.settings.top_k), (len(candidates), self.shard.start, self.shard.columns)
        given = candidates, row_mass, k, *place
        self._run_row_ops(
            sharded.merge, _request(query), *given, stats, search, Outputs(*scores.results, scores.state)
        )
        return stats, scores

    def gradient(self, state: Tensor, upstream: Upstream, out: Tensor) -> None:
        self._run(dense.backward, state, *map(_per_row, upstream), grid_of(out), out.shape[-1])

    def locate(self, state: Tensor) -> Tensor:
        stop = self.new(torch.int64)
        self._run(dense.locate, state, stop)
        return stop

    def list_kept(self, state: Tensor, starts: Tensor, out: Tensor) -> None:
        self._run(dense.list_kept, state, starts.contiguous(), out, len(out))

    def log_softmax(self, state: Tensor) -> Tensor:
        out = self.new_like(self.logits, torch.float32)
        self._run(dense.log_softmax, state, grid_of(out), out.shape[-1])
        return out

    def sum_kept(self, state: Tensor, upstream: Tensor) -> Tensor:
        out = self.new(torch.float64)
        self._run(dense.sum_kept, state, grid_of(upstream), out)
        return out

    def dense_gradient(self, state: Tensor, upstream: Tensor, total: Tensor | None, out: Tensor) -> None:
        total = self.sum_kept(state, upstream) if total is None else total
        self._run(dense.dense_gradient, state, grid_of(upstream), total, grid_of(out), out.shape[-1])

    def sample(
        self, exact: Tensor, noise: Tensor, below: float, least_norm: float, columns: Tensor, values: Tensor
    ) -> None:
        bits = struct.unpack("2i", struct.pack("2f", below, least_norm))
        self._run(sample.sample, exact, noise, *bits, sample.Slots(columns, values, columns.shape[1]))

    gather_dot = staticmethod(sparse.gather_dot)
    segment_sums = staticmethod(sparse.segment_sums)

    def _run(self, kernel: Kernel, *arguments: Any, spare_bytes: int = 0) -> None:
        """Launch a kernel that reads the logits. The scratch lasts from one launch to the next."""
        source, mantissa = self._source, self.format.mantissa
        if source is None or spare_bytes:
            size = (self.block_max.shape[1] * (self.format.bits // 16) + spare_bytes // 2) // 16
            scratch = self.new(torch.int16, 16 * size)
            source = Source(
                grid_of(self.logits), self.shard.columns, self.shard.start, self.block_max, scratch, size
            )
            self._source = source
        contiguous = source.logits.stride == 1
        variant = mantissa, contiguous, len(source.logits.sizes)
        kernel(self.logits.device, variant, self.row_count, source, *arguments, mantissa, contiguous)

    def _run_row_ops(self, kernel: Kernel, *arguments: Any) -> None:
        kernel(self.logits.device, self.format.mantissa, self.row_count, *arguments, self.format.mantissa)


def _per_row(grad: Tensor | None) -> PerRow:
    """A gradient from `.sum()` has no strides, and so needs no copy either."""
    if grad is None:
        return NO_UPSTREAM
    if grad.dim() != 1 or grad.dtype != torch.float32:
        grad = grad.reshape(-1).float()
    return PerRow(grad, grad.stride(0))


def _histogram(counted: Counted | None) -> Histogram:
    return NO_HISTOGRAM if counted is None else Histogram(counted[1], *counted[0])


def _request(query: Query) -> Request:
    table = query.settings.table
    return Request(query.targets, table, *_scalars(query.plan, table is not None, query.settings[:4]))


@functools.lru_cache(maxsize=256)
def _scalars(plan: Plan, per_row: bool, settings: tuple[float, ...]) -> tuple[int, ...]:
    options = sum(on << place for place, on in enumerate((*plan, per_row)))
    return options, *struct.unpack("4q", struct.pack("4d", *settings))
