"""Tokens that are listed one by one, and a backend's kernels run on those alone.

A row's list is cut into pieces of one block, and each piece goes to the backend as a row of its own. Sums are
integers, so adding up the pieces gives the bits that the whole row would. Memory follows the lists' total
length, however uneven they are.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..sampling import IGNORE_INDEX
from ..shard import Shard
from . import state as s
from .contract import Kernels, Scans
from .keys import value_of
from .state import BLOCK, Kept, Rows, Slopes, Ties

ELSEWHERE = BLOCK
"""As a target of `Listed`: this rank doesn't hold it. The rank that does has 0, a row's first slot."""

CPU_BLOCKS, DEVICE_BLOCKS = 1 << 12, 1 << 17  # read at a time by `find_kept`

PerRow = TypeVar("PerRow", Rows, Slopes)


class Listing(NamedTuple):
    """Some of this rank's columns in each row, none of them twice. A row's first slot is for its target."""

    first: Tensor  # [rows]: each row's first piece. A row has at least one
    row: Tensor  # [pieces], ascending
    columns: Tensor  # int32 [pieces, BLOCK], with -1 in an empty slot

    @property
    def targets(self) -> Tensor:
        """Each row's, as `Listed` knows them."""
        return torch.where(self.columns[self.first, 0] >= 0, 0, ELSEWHERE)


def list_columns(row: Tensor, column: Tensor, target: Tensor) -> Listing:
    """From entries in ascending rows, and each row's target. Any column may be -1. No tensor is read."""
    rows, pieces = torch.arange(len(target), device=row.device), len(target) + len(row) // BLOCK
    before = torch.searchsorted(row, rows)
    first = rows + before // BLOCK  # which leaves a row with n entries at least 1 + n // BLOCK pieces
    columns = row.new_full((pieces, BLOCK), -1, dtype=torch.int32)
    slots = (first * BLOCK + 1 - before)[row] + torch.arange(len(row), device=row.device)
    columns.view(-1)[slots] = column.masked_fill(column == target[row], -1).int()
    columns[first, 0] = target.int()
    owner = torch.searchsorted(first, torch.arange(pieces, device=row.device), right=True) - 1
    return Listing(first, owner, columns)


def find_kept(scans: Kernels, rows: Rows, kept: Kept) -> tuple[Tensor, Tensor]:
    """The row and the column of each of this rank's kept tokens, in order. It waits for the device."""
    width = min(BLOCK, scans.shard.columns)
    live, origin = scans.live_blocks(kept.key)
    blocks = (live & (rows.state == s.SCORED)[:, None]).nonzero()
    if not width or not len(blocks):
        return kept.key[:0], kept.key[:0]
    windows = scans.logits[..., : scans.shard.columns].unfold(-1, width, 1)
    edge, found = value_of(kept.key, scans.dtype).to(scans.dtype), []
    for part in blocks.split(CPU_BLOCKS if scans.free_to_read else DEVICE_BLOCKS):
        row, start = part[:, 0], origin[part[:, 0]] + part[:, 1] * BLOCK
        window = start.clamp(0, windows.shape[-2] - 1)  # at either end it overlaps the next block
        values = windows[(*unravel(row, scans.logits), window)]
        block, offset = (values >= edge[row, None]).nonzero(as_tuple=True)
        row, start, column = row[block], start[block], window[block] + offset
        keep = (values[block, offset] > edge[row]) | (column < kept.stop[row]) | (column == kept.target[row])
        keep &= (column >= start) & (column < start + BLOCK)
        found.append(torch.stack([row, column])[:, keep])
    row, column = torch.cat(found, 1)
    return row, column


def unravel(row: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
    """Row numbers as an index for each leading dimension. A strided tensor can't be flattened for free."""
    index = []
    for size in reversed(logits.shape[:-1]):
        index.append(row % max(size, 1))
        row = row // max(size, 1)
    return tuple(reversed(index))


def take(logits: Tensor, row: Tensor, columns: Tensor) -> Tensor:
    """[n, m]: in each of the n rows, the logits at m columns, with -inf for the column -1."""
    if not logits.numel():
        return logits.new_full(columns.shape, -math.inf)
    values = logits[(*unravel(row[:, None], logits), columns.clamp(min=0))]
    return values.masked_fill_(columns < 0, -math.inf)


def put(out: Tensor, row: Tensor, columns: Tensor, values: Tensor) -> None:
    """The reverse of `take`. Where a column is repeated, so must its value be."""
    if not out.numel():
        return
    # Leaving the empty slots out would wait for the device. So they go to column 0, which is then put right.
    values, leading = values.to(out.dtype), torch.nn.functional.pad(out[..., 0].reshape(-1), (0, 1))
    leading[row[:, None].where(columns == 0, -1)] = values
    out[(*unravel(row[:, None], out), columns.clamp(min=0))] = values
    out[..., 0] = leading[:-1].view(out.shape[:-1])


class Listed(Scans):
    """The scans of rows in which only the listed tokens exist, and all of those are kept.

    Its `logits` are the listed values, shaped like `listing.columns`, and its gradient is too.
    """

    def __init__(self, backend: type[Kernels], listing: Listing, values: Tensor, shard: Shard) -> None:
        self.listing, self.pieces = listing, backend(values, Shard(0, BLOCK, shard.group))
        self.logits, self.shard, self.steps = self.pieces.logits, self.pieces.shard, self.pieces.steps
        self.blocks, self.dtype, self.format = self.pieces.blocks, self.pieces.dtype, self.pieces.format

    def index(self, targets: Tensor, settings: Tensor, top_k: bool) -> Tensor:
        first, row, _ = self.listing
        each = torch.where(targets[row] == IGNORE_INDEX, IGNORE_INDEX, ELSEWHERE)
        each[first] = targets
        peaks = self.pieces.index(each, settings[row], top_k=False)
        # A list of nothing but -inf is an empty kept set, and no broken row.
        peaks[:, s.TOP].clamp_(min=1 - self.format.infinity)
        return peaks[first].scatter_reduce_(0, row[:, None].expand_as(peaks), peaks, "amax")

    def sums(self, rows: Rows, key: Tensor, entropy: bool, unfiltered: bool) -> Tensor:
        first, row, _ = self.listing
        sums = self.pieces.sums(self._spread(rows), key[row], entropy, unfiltered)
        return sums.new_zeros((len(sums), len(first), sums.shape[2])).index_add_(1, row, sums)

    def locate(self, ties: Ties) -> Kept:
        key = torch.full_like(ties.key, -self.format.infinity)
        return Kept(key, torch.zeros_like(key), torch.where(ties.target >= 0, 0, -1))

    def gradient(
        self, rows: Rows, kept: Kept, slopes: Slopes, unfiltered: bool, upstream: Tensor | None, out: Tensor
    ) -> None:
        first, row, _ = self.listing
        self.pieces.reindex()
        target = torch.full_like(row, -1).index_copy_(0, first, kept.target)
        kept = Kept(kept.key[row], kept.stop[row], target)
        self.pieces.gradient(self._spread(rows), kept, self._spread(slopes), unfiltered, upstream, out)

    def _spread(self, per_row: PerRow) -> PerRow:
        return type(per_row)(*(field[self.listing.row] for field in per_row))
