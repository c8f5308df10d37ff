"""Tokens that are listed one by one, and a backend's kernels run on those alone.

A row's list is cut into tiles of one block, and each tile goes to the backend as a row of its own. Sums are
integers, so adding up the tiles gives the bits that the whole row would. Memory follows the lists' total
length, however uneven they are.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..distributed.shard import Shard
from ..sampling import IGNORE_INDEX
from . import state as s
from .contract import BasicKernels, Counted, Kernels
from .state import BLOCK, Query, Scores, Upstream

ELSEWHERE = BLOCK
"""As a target of `RaggedKernels`: this rank doesn't hold it. The rank that does has 0, a row's first slot."""


class Listing(NamedTuple):
    """Some of this rank's columns in each row, none of them twice. A row's first slot is for its target."""

    first: Tensor  # [rows]: each row's first tile. A row has at least one
    row: Tensor  # [tiles], ascending
    columns: Tensor  # int32 [tiles, BLOCK], with -1 in an empty slot

    @property
    def targets(self) -> Tensor:
        """Each row's, as `RaggedKernels` knows them."""
        return torch.where(self.columns[self.first, 0] >= 0, 0, ELSEWHERE)


def list_columns(row: Tensor, column: Tensor, target: Tensor) -> Listing:
    """From entries in ascending rows, and each row's target. Any column may be -1. No tensor is read."""
    rows, tiles = torch.arange(len(target), device=row.device), len(target) + len(row) // BLOCK
    before = torch.searchsorted(row, rows)
    first = rows + before // BLOCK  # which leaves a row with n entries at least 1 + n // BLOCK tiles
    columns = row.new_full((tiles, BLOCK), -1, dtype=torch.int32)
    slots = (first * BLOCK + 1 - before)[row] + torch.arange(len(row), device=row.device)
    columns.view(-1)[slots] = column.masked_fill(column == target[row], -1).int()
    columns[first, 0] = target.int()
    owner = torch.searchsorted(first, torch.arange(tiles, device=row.device), right=True) - 1
    return Listing(first, owner, columns)


def find_kept(kernels: Kernels, scores: Scores) -> tuple[Tensor, Tensor]:
    """The row and the column of each of this rank's kept tokens, in order. It waits for the device twice."""
    room = scores.results.num_kept.flatten().clamp(max=kernels.shard.columns)
    ends = room.cumsum(0)
    columns = room.new_full((int(room.sum()),), -1, dtype=torch.int32)
    kernels.list_kept(scores.state, ends - room, columns)
    places = (columns >= 0).nonzero()[:, 0]
    return torch.searchsorted(ends, places, right=True), columns[places].long()


class RaggedKernels(BasicKernels):
    """The kernels for rows in which only the listed tokens exist, and all of those are kept.

    Its `logits` are the listed values, shaped like `listing.columns`, and its gradient is too.
    """

    def __init__(self, backend: type[Kernels], listing: Listing, values: Tensor, shard: Shard) -> None:
        self.listing, self.tiles = listing, backend(values, Shard(0, BLOCK, shard.group))
        self.logits, self.shard, self.format = self.tiles.logits, self.tiles.shard, self.tiles.format

    def row_stats(self, query: Query) -> Tensor:
        first, row, _ = self.listing
        targets = torch.where(query.targets[row] == IGNORE_INDEX, IGNORE_INDEX, ELSEWHERE)
        targets[first] = query.targets
        stats = self.tiles.row_stats(Query(targets, query.settings.select(row), query.plan))
        # A list of nothing but -inf is an empty kept set, and no broken row.
        stats[:, s.TOP].clamp_(min=1 - self.format.infinity)
        return stats[first].scatter_reduce_(0, row[:, None].expand_as(stats), stats, "amax")

    def sums(self, query: Query, stats: Tensor, search: Tensor | None, last: Counted | None) -> Tensor:
        first, row, _ = self.listing
        each = Query(query.targets[row], query.settings.select(row), query.plan)
        sums = self.tiles.sums(each, stats[row], None, None)
        return sums.new_zeros((len(sums), len(first), sums.shape[2])).index_add_(1, row, sums)

    def finish(self, query: Query, stats: Tensor, search: Tensor | None, sums: Tensor) -> Scores:
        rows = type(self.tiles)(self.logits[: len(stats)], self.shard)  # only its number of rows matters
        return rows.finish(query, stats, None, sums)

    def gradient_of(self, state: Tensor, upstream: Upstream) -> Tensor:
        """`state` may come from whole rows, if the lists hold their kept sets."""
        first, row, _ = self.listing
        spread = s.without_cutoff(state[row], self.format.infinity)
        s.fields(spread).target.fill_(-1).index_copy_(0, first, s.fields(state).target.clamp(max=0))
        self.tiles.visit_every_block()
        out = self.new_like(self.logits, self.logits.dtype)
        self.tiles.gradient(spread, upstream.map(lambda grad: grad.flatten()[row]), out)
        return out
