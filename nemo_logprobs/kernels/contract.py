"""The kernels that a backend implements. `search.py` puts the collectives between them.

They take and return per-row tables (see `state.py`), and need no value on the host. They skip the rows that
are not scored, and the blocks whose maximum shows that they hold nothing of interest.
"""

from __future__ import annotations

import abc
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..distributed.shard import Shard
from ..kept import KeptSets
from . import gather, sparse
from .gather import Gathered
from .keys import FORMATS, Format
from .state import BLOCK, STATE_COLUMNS, TIES, Plan, Query, Results, Round, Scores, Settings, Upstream

Counted = tuple[Round, Tensor]
"""A round of a search, and its histogram, summed over the ranks."""

NO_PLAN = Plan(*[False] * len(Plan._fields))


class BasicKernels(abc.ABC):
    """The kernels that it takes to score rows with no filter."""

    logits: Tensor
    shard: Shard
    format: Format

    @staticmethod
    def new_like(logits: Tensor, dtype: torch.dtype) -> Tensor:
        return logits.new_empty(logits.shape, dtype=dtype)

    @abc.abstractmethod
    def row_stats(self, query: Query) -> Tensor:
        """Find each block's greatest key, and return this rank's row statistics.

        One that the shard lacks, such as another rank's target, is `Format.missing`. With top-k, BOUND is at
        most the k-th greatest block maximum: k blocks, so k tokens, reach it.
        """

    @abc.abstractmethod
    def sums(self, query: Query, stats: Tensor, search: Tensor | None, last: Counted | None) -> Tensor:
        """This rank's sums. First it applies the `last` round to `search`, which is None if none ran."""

    @abc.abstractmethod
    def finish(self, query: Query, stats: Tensor, search: Tensor | None, sums: Tensor) -> Scores:
        """Cut the ties, share them out between the ranks, and score the targets. It reads no logit."""


class Kernels(BasicKernels):
    """All the kernels of one backend, bound to one shard of logits: [..., width], with any strides."""

    dtypes: tuple[torch.dtype, ...] = tuple(FORMATS)  # logits of any other go to the torch backend
    checks_itself = False  # whether to compare with the torch backend on first use

    def __init__(self, logits: Tensor, shard: Shard, block_max: Tensor | None = None) -> None:
        """`block_max` is given if a forward pass has already filled it for these logits."""
        self.logits, self.shard = logits.resolve_neg() if logits.is_neg() else logits, shard
        self.format, self.row_shape = FORMATS[logits.dtype], logits.shape[:-1]
        self.row_count = self.row_shape.numel()
        self.block_max = self.new_block_max(logits, shard.columns) if block_max is None else block_max

    @classmethod
    def require_device(cls, device_type: str) -> None:
        """Raise ValueError if these kernels can't run on such a device."""

    @classmethod
    def new_block_max(cls, logits: Tensor, columns: int) -> Tensor:
        shape = (math.prod(logits.shape[:-1]), (columns + BLOCK - 1) // BLOCK)
        return logits.new_empty(shape, dtype=FORMATS[logits.dtype].integer)

    @staticmethod
    def host_readable(tensor: Tensor) -> bool:
        """Whether the host can look at a tensor without waiting for a device."""
        return tensor.is_cpu

    def new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """An uninitialised [rows, *shape] tensor."""
        return self.logits.new_empty((self.row_count, *shape), dtype=dtype)

    def new_sums(self) -> Tensor:
        shape = (self.format.limbs, self.row_count, TIES + self.shard.ranks)
        return self.logits.new_empty(shape, dtype=torch.int64)

    def new_histogram(self, step: Round) -> Tensor:
        """Counts or masses. Top-p's first round has one more column, for the row's total mass."""
        if step.by_mass:
            return self.new(torch.int64, step.bins + step.first)
        return self.new(torch.int32, step.bins)

    def new_scores(self, plan: Plan) -> Scores:
        new, shape, real = self.logits.new_empty, self.row_shape, self.format.compute
        results = Results(
            new(shape, dtype=real),
            new(shape, dtype=real) if plan.entropy else None,
            new(shape, dtype=real) if plan.unfiltered else None,
            new(shape, dtype=real) if plan.unfiltered and plan.entropy else None,
            new(shape, dtype=real) if plan.unfiltered else None,
            new(shape, dtype=torch.bool),
            new(shape, dtype=torch.int64),
            new(shape, dtype=torch.int64) if plan.token_rank else None,
        )
        return Scores(results, self.new(torch.int64, STATE_COLUMNS))

    def find_block_max(self) -> None:
        """Fill `block_max` for a backward pass that wasn't given it."""
        self.row_stats(Query(self.new(torch.int64).zero_(), Settings(), NO_PLAN))

    def visit_every_block(self) -> None:
        """In place of `find_block_max`, for rows with no cutoff, where no block could be skipped."""
        self.block_max.fill_(self.format.infinity)

    def look_up(self, state: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """For [rows, n] ids: their keys stacked on whether each is kept, and `Gathered.columns`.

        The ranks reduce the first by its maximum. A token that this rank lacks has `Format.missing`.
        """
        return gather.look_up(self, state, ids)

    def score_found(self, state: Tensor, ids: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
        """After that reduction: the logprobs as results, and in float64 as `Gathered.logprobs`.

        It sets the state's `logprob` to 0. There is no target, but `gradient` needs that to be finite.
        """
        return gather.score_found(self, state, ids, found)

    def gather_gradient(self, gathered: Gathered, upstream: Tensor, out: Tensor) -> None:
        """Every kept token has the normaliser's term. A gathered one has its own gradient too."""
        gather.gather_gradient(self, gathered, upstream, out)

    @staticmethod
    def gather_dot(left: Tensor, right: Tensor, row: Tensor, column: Tensor) -> Tensor:
        """left[row[i]] . right[column[i]] in float32 or better. Indices are int32, and -1 is no column."""
        return sparse.gather_dot(left, right, row, column)

    @staticmethod
    def segment_sums(table: Tensor, index: Tensor, weights: Tensor, bounds: Tensor) -> Tensor:
        """Row s is the sum of weights[i] * table[index[i]] for i from bounds[s] to bounds[s + 1].

        The integers are int32, and bounds[0] is 0. It sums in float32 or better, in a fixed order.
        """
        return sparse.segment_sums(table, index, weights, bounds)

    @abc.abstractmethod
    def histogram(
        self, query: Query, stats: Tensor, search: Tensor, last: Counted | None, step: Round
    ) -> Tensor:
        """Apply the `last` round to `search`, or if there was none fill that in. Then bin the bracket."""

    @abc.abstractmethod
    def gradient(self, state: Tensor, upstream: Upstream, out: Tensor) -> None:
        """Write the gradient to `out`, which may be the logits: 0 in ignored rows, NaN in broken ones.

        A recomputed logit may be a rounding above the row's peak, and then counts as the peak.
        """

    @abc.abstractmethod
    def locate(self, state: Tensor) -> Tensor:
        """[rows]: the column after the last tied token that the quota covers."""

    @abc.abstractmethod
    def list_kept(self, state: Tensor, starts: Tensor, out: Tensor) -> None:
        """Write this rank's kept columns to a flat int32 `out`, ascending from each row's start.

        An outside target is not among them. What would fall past the end of `out` is left out.
        """

    @abc.abstractmethod
    def log_softmax(self, state: Tensor) -> Tensor:
        """z - log_mass for kept tokens and -inf for the rest; 0 in ignored rows, NaN in broken ones."""

    @abc.abstractmethod
    def sum_kept(self, state: Tensor, upstream: Tensor) -> Tensor:
        """The float64 sum of a tensor that is shaped like the logits, over each row's kept tokens."""

    @abc.abstractmethod
    def dense_gradient(self, state: Tensor, upstream: Tensor, total: Tensor | None, out: Tensor) -> None:
        """The gradient through `log_softmax` of `upstream`, whose `sum_kept` over all ranks is `total`.

        With no other rank that is None, so that a backend may sum each row while it is in the cache. `out`
        has memory of its own.
        """

    @abc.abstractmethod
    def sample(
        self, exact: Tensor, noise: Tensor, below: float, least_norm: float, columns: Tensor, values: Tensor
    ) -> None:
        """List a sparse row whose expectation is the dense one. Here the "logits" are a gradient, g.

        A row's step is `below` times the sum of |g|, or times `least_norm` if that is more. A token is taken
        with the probability min(|g| / step, 1), and its value is g over that. It is a systematic sample: the
        probabilities are added up, starting from the row's `noise` in [0, 1), and a token is taken when the
        total passes a whole number. The row's `exact` column, unless that is -1, is always taken, and is not
        in the sum of |g|. So at most 1 / below + 2 are.

        They go to the first slots of int32 `columns` and of `values`, both [rows, slots]. A row with a NaN or
        an infinity lists nothing.
        """


class FusedKernels(Kernels):
    """A backend that also has two shortcuts. Both give the same bits as the rounds do."""

    @abc.abstractmethod
    def forward(self, query: Query) -> Scores:
        """For whole rows: everything from `row_stats` to `finish`, in one kernel."""

    @abc.abstractmethod
    def candidates(self, query: Query) -> Tensor:
        """`row_stats`, followed by this rank's k greatest keys. All rows have the same settings."""

    @abc.abstractmethod
    def merge(
        self, query: Query, candidates: Tensor, row_mass: Tensor | None, search: Tensor
    ) -> tuple[Tensor, Scores]:
        """Search [ranks, rows, ...] candidates. Gives the reduced statistics, and the scores.

        `row_mass` is each whole row's, and is given if top-p comes first.
        The unfiltered results and the token's rank hold nothing of use, since they depend on dropped tokens.
        """


class ListedSets(NamedTuple):
    """Each row's target, and then the rest of its kept set without repeats."""

    columns: Tensor  # int32, flat
    logits: Tensor  # of those columns, as `Format.integer`
    bounds: Tensor  # [rows, 2]: where each row's start and stop


class ReplayKernels(Kernels):
    """A backend with a shortcut for kept sets in whole rows. It gives the same bits as `ragged.py` does."""

    @abc.abstractmethod
    def replay(self, query: Query, kept: KeptSets) -> tuple[Scores, ListedSets] | None:
        """None if a scored row has no set. The plan has no filter, unfiltered result or token rank."""

    @abc.abstractmethod
    def replay_gradient(self, state: Tensor, sets: ListedSets, upstream: Upstream, out: Tensor) -> None:
        """As `gradient`, from what `replay` gave."""
