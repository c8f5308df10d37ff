"""The kernels for CPUs, compiled by Numba."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import state as s
from ..contract import Counted, FusedKernels
from ..keys import FORMATS
from ..pages import prefer_huge_pages
from ..state import Query, Round, Scores, Upstream
from . import dense, forward, sample
from .compiler import Kernel, converts_float16
from .floats import Span
from .forward import Search
from .passes import Grid, Source, grid_of, grid_of_array
from .row_ops import KeyFormat, Outputs, Request

__all__: list[str] = []

NO_ROUND, NO_TABLE = Round(False, 0, 0), np.empty((0, 0), np.int64)


class NumbaKernels(FusedKernels):
    dtypes = tuple(dtype for dtype in FORMATS if dtype != torch.float16 or converts_float16())

    @classmethod
    def require_device(cls, device_type: str) -> None:
        if device_type != "cpu":
            raise ValueError(
                f"The numba backend needs CPU tensors, not {device_type} ones. Pass backend=None."
            )

    @staticmethod
    def new_like(logits: Tensor, dtype: torch.dtype) -> Tensor:
        return prefer_huge_pages(FusedKernels.new_like(logits, dtype))

    def forward(self, query: Query) -> Scores:
        scores = self.new_scores(query.plan)
        self._run(forward.forward, self._request(query), _outputs(scores))
        return scores

    def row_stats(self, query: Query) -> Tensor:
        stats = self.new(self.format.wire, 4)
        self._run(forward.row_stats, self._request(query), stats)
        return stats

    def histogram(
        self, query: Query, stats: Tensor, search: Tensor, last: Counted | None, step: Round
    ) -> Tensor:
        like, so_far = self.new_histogram(step), _search(stats, search, last)._replace(begun=last is not None)
        out = torch.empty_like(like, dtype=torch.int64)  # so that counts and masses share one compilation
        self._run(forward.histogram, self._request(query), so_far, self._keys(self._reach), step, out)
        return out.to(like.dtype)

    def sums(self, query: Query, stats: Tensor, search: Tensor | None, last: Counted | None) -> Tensor:
        out = self.new_sums()
        self._run(forward.sums, self._request(query), _search(stats, search, last), self.shard.rank, out)
        return out

    def finish(self, query: Query, stats: Tensor, search: Tensor | None, sums: Tensor) -> Scores:
        scores = self.new_scores(query.plan)
        self._run(forward.finish, self._request(query), _search(stats, search, None), sums, _outputs(scores))
        return scores

    def candidates(self, query: Query) -> Tensor:
        out = self.new(self.format.wire, s.CANDIDATES + int(query.settings.top_k) - 1)
        plan = query.plan._replace(min_p=False, keep_top_k_ties=True)
        self._run(forward.candidates, self._request(query._replace(plan=plan)), out)
        return out

    def merge(
        self, query: Query, candidates: Tensor, row_mass: Tensor | None, search: Tensor
    ) -> tuple[Tensor, Scores]:
        stats, scores = self.new(self.format.wire, 4), self.new_scores(query.plan)
        masses = np.empty(0, np.int64) if row_mass is None else row_mass
        self._run(forward.merge, self._request(query), candidates, masses, stats, search, _outputs(scores))
        return stats, scores

    def gradient(self, state: Tensor, upstream: Upstream, out: Tensor) -> None:
        flat: list[Any] = [np.empty(0) if g is None else g.flatten().double().contiguous() for g in upstream]
        self._run(dense.backward, state, Upstream(*flat), grid_of(out))

    def locate(self, state: Tensor) -> Tensor:
        stop = self.new(torch.int64)
        self._run(dense.locate, state, stop)
        return stop

    def list_kept(self, state: Tensor, starts: Tensor, out: Tensor) -> None:
        self._run(dense.list_kept, state, starts.contiguous(), out)

    def log_softmax(self, state: Tensor) -> Tensor:
        out = self.new_like(self.logits, self.format.compute)
        self._run(dense.log_softmax, state, grid_of(out))
        return out

    def sum_kept(self, state: Tensor, upstream: Tensor) -> Tensor:
        out = self.new(torch.float64)
        self._run(dense.sum_kept, state, grid_of(upstream), out)
        return out

    def dense_gradient(self, state: Tensor, upstream: Tensor, total: Tensor, out: Tensor) -> None:
        self._run(dense.dense_gradient, state, grid_of(upstream), total, grid_of(out))

    def sample(
        self, exact: Tensor, noise: Tensor, below: float, least_norm: float, columns: Tensor, values: Tensor
    ) -> None:
        grid = self._source.logits
        arguments = exact, noise, below, least_norm, columns, values
        sample.sample(self.row_count, grid.width, grid._replace(fill=type(grid.fill)(0)), *arguments)

    @functools.cached_property
    def _reach(self) -> Tensor:
        """A search's own copy of the block maxima, from which it drops the blocks that leave its bracket."""
        return torch.empty_like(self.block_max)

    @functools.cached_property
    def _source(self) -> Source:
        logits = grid_of(self.logits)._replace(width=self.shard.columns)
        return Source(logits, self._keys(self.block_max), self.shard.start)

    def _keys(self, table: Tensor) -> Grid:
        array = table.numpy()
        return grid_of_array(array, array.dtype.type(self.format.missing))

    def _request(self, query: Query) -> Request:
        form, table, span = self.format, query.settings.table, Span(0, 1, 0, self._source.logits.fill)
        lowest = torch.finfo(form.compute).min
        key_format = KeyFormat(
            form.bits, form.mantissa, form.compression, form.infinity, form.missing, lowest, span
        )
        settings = np.array([query.settings[:4]], np.float64) if table is None else table
        return Request(query.targets, settings, query.plan, key_format)

    def _run(self, kernel: Kernel, *arguments: Any) -> None:
        kernel(self.row_count, self.logits.shape[-1], self._source, *arguments)


def _search(stats: Tensor, table: Tensor | None, last: Counted | None) -> Search:
    step, histogram = (NO_ROUND, NO_TABLE) if last is None else (last[0], last[1].long())
    return Search(stats, NO_TABLE if table is None else table, table is not None, step, histogram)


def _outputs(scores: Scores) -> Outputs:
    real, long = scores.results.logprobs.view(-1)[:0], scores.results.num_kept.view(-1)[:0]
    absent = [real] * 7 + [long]
    flat = (
        empty if each is None else each.view(-1) for each, empty in zip(scores.results, absent, strict=True)
    )
    return Outputs._make([*flat, scores.state])
