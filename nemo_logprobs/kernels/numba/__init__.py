"""The kernels for CPUs, compiled by Numba."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...distributed.shard import Shard
from ...kept import KeptSets
from .. import state as s
from ..contract import Counted, FusedKernels, ListedSets, ReplayKernels
from ..gather import Gathered
from ..keys import FORMATS
from ..pages import prefer_huge_pages
from ..state import Query, Round, Scores, Settings, Upstream
from . import dense, forward, replay, sample
from .compiler import Kernel, as_arrays, converts_float16
from .floats import Span
from .forward import Search
from .passes import FILLS, Source, grid_of
from .row_ops import KeyFormat, Outputs, Request

__all__: list[str] = []

NO_ROUND, NO_TABLE, NO_DOUBLES = Round(False, 0, 0), np.empty((0, 0), np.int64), np.empty(0)


class NumbaKernels(FusedKernels, ReplayKernels):
    dtypes = tuple(dtype for dtype in FORMATS if dtype != torch.float16 or converts_float16())

    def __init__(self, logits: Tensor, shard: Shard, block_max: Tensor | None = None) -> None:
        super().__init__(logits, shard, block_max)
        self._source = Source(grid_of(self.logits, shard.columns), grid_of(self.block_max), shard.start)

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
        kernel = forward.forward if query.plan.top_k or query.plan.top_p else forward.forward_no_search
        self._run(kernel, self._request(query), _outputs(scores))
        return scores

    def row_stats(self, query: Query) -> Tensor:
        stats = self.new(self.format.wire, 4)
        self._run(forward.row_stats, self._request(query), stats)
        return stats

    def histogram(
        self, query: Query, stats: Tensor, search: Tensor, last: Counted | None, step: Round
    ) -> Tensor:
        like, so_far = self.new_histogram(step), _search(stats, search, last)._replace(begun=last is not None)
        # Counts are made in int64 too, so that they share the masses' compilation.
        out = like if step.by_mass else torch.empty_like(like, dtype=torch.int64)
        self._run(forward.histogram, self._request(query), so_far, grid_of(self._reach), step, out)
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
        self._run(dense.backward, state, _flat_upstream(upstream), grid_of(out))

    def replay(self, query: Query, kept: KeptSets) -> tuple[Scores, ListedSets] | None:
        scores, ids, lacks_set = self.new_scores(query.plan), kept.ids, np.zeros(1, np.bool_)
        slots = ids.numel() + self.row_count
        sets = ListedSets(
            ids.new_empty(slots), ids.new_empty(slots, dtype=self.format.integer), self.new(torch.int64, 2)
        )
        arguments = (
            self._source,
            self._request(query),
            ids,
            kept.offsets,
            _listed(sets),
            _outputs(scores),
            lacks_set,
        )
        replay.forward(self.row_count, slots // max(self.row_count, 1), *arguments)
        return None if lacks_set[0] else (scores, sets)

    def replay_gradient(self, state: Tensor, sets: ListedSets, upstream: Upstream, out: Tensor) -> None:
        flat, grid = _flat_upstream(upstream), grid_of(out)
        replay.backward(self.row_count, grid.width, state, _listed(sets), flat.logprobs, flat.entropy, grid)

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

    def dense_gradient(self, state: Tensor, upstream: Tensor, total: Tensor | None, out: Tensor) -> None:
        totals = NO_DOUBLES if total is None else total
        self._run(dense.dense_gradient, state, grid_of(upstream), totals, grid_of(out))

    def look_up(self, state: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        found, columns = ids.new_empty((2, *ids.shape), dtype=self.format.wire), torch.empty_like(ids)
        self._run(dense.look_up, state, ids, found, columns)
        return found, columns

    def score_found(self, state: Tensor, ids: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
        out, exact = (torch.empty_like(ids, dtype=dtype) for dtype in (self.format.compute, torch.float64))
        dense.score_found(*ids.shape, _key_format(self.logits.dtype), state, ids, found, out, exact)
        return out, exact

    def gather_gradient(self, gathered: Gathered, upstream: Tensor, out: Tensor) -> None:
        self._run(dense.gather_gradient, tuple(as_arrays(gathered)), _doubles(upstream), grid_of(out))

    def sample(
        self, exact: Tensor, noise: Tensor, below: float, least_norm: float, columns: Tensor, values: Tensor
    ) -> None:
        grid = grid_of(self.logits, self.shard.columns)
        arguments = exact, noise, below, least_norm, columns, values
        sample.sample(self.row_count, grid.width, grid._replace(fill=type(grid.fill)(0)), *arguments)

    @functools.cached_property
    def _reach(self) -> Tensor:
        """A search's own copy of the block maxima, from which it drops the blocks that leave its bracket."""
        return torch.empty_like(self.block_max)

    def _request(self, query: Query) -> Request:
        table = query.settings.table
        settings = _table_of(query.settings) if table is None else table.numpy()
        return Request(query.targets.numpy(), settings, query.plan, _key_format(self.logits.dtype))

    def _run(self, kernel: Kernel, *arguments: Any) -> None:
        kernel(self.row_count, self.shard.columns, self._source, *arguments)


@functools.cache
def _key_format(dtype: torch.dtype) -> KeyFormat:
    form, span = FORMATS[dtype], Span(0, 1, 0, FILLS[dtype])
    lowest = torch.finfo(form.compute).min
    return KeyFormat(form.bits, form.mantissa, form.compression, form.infinity, form.missing, lowest, span)


@functools.lru_cache(maxsize=256)
def _table_of(settings: Settings) -> np.ndarray:
    return np.array([settings[:4]], np.float64)


def _doubles(tensor: Tensor) -> np.ndarray:
    return np.array(tensor.numpy(force=True), np.float64, order="C")


def _flat_upstream(upstream: Upstream) -> Upstream:
    flat: list[Any] = [NO_DOUBLES if grad is None else _doubles(grad).ravel() for grad in upstream]
    return Upstream(*flat)


def _search(stats: Tensor, table: Tensor | None, last: Counted | None) -> Search:
    step, histogram = (NO_ROUND, NO_TABLE) if last is None else (last[0], last[1].long())
    return Search(
        *as_arrays((stats, NO_TABLE if table is None else table, table is not None, step, histogram))
    )


def _listed(sets: ListedSets) -> ListedSets:
    return ListedSets(*as_arrays(sets))


def _outputs(scores: Scores) -> Outputs:
    absent = _absent_results(scores.results.logprobs.dtype)
    flat = [
        stand_in if result is None else result.numpy().ravel()
        for result, stand_in in zip(scores.results, absent, strict=True)
    ]
    return Outputs._make([*flat, scores.state.numpy()])


@functools.cache
def _absent_results(real: torch.dtype) -> list[np.ndarray]:
    """For each field of `Results`, an empty array of its dtype."""
    return [np.empty(0, str(dtype).removeprefix("torch.")) for dtype in s.result_dtypes(real)]
