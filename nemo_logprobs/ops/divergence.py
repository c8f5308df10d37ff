"""A divergence between a student's logits and a teacher's, on the student's kept set.

With a filter, the usual search finds that set first. Then the ranks all-gather each side's normaliser, and
all-reduce the sums of the terms: two collectives, and none in backward.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..distributed.shard import Shard
from ..kernels import choose
from ..kernels.contract import Kernels
from ..kernels.divergence import FORWARD_KL, JSD, KINDS, REVERSE_KL, Pair, Row
from ..kernels.indexing import put, take
from ..kernels.keys import value_of
from ..kernels.ragged import Listing
from ..kernels.state import BLOCK, BROKEN, Scores, fields
from ..result import shaped
from ..sampling import IGNORE_INDEX, MAX_VOCAB, in_range
from ..search import search
from . import replay
from .autograd import readable
from .call import Call
from .operation import Operation, Outputs


class ListedPair(NamedTuple):
    """Rows whose kept tokens are listed, with both sides' logits for those."""

    rows: Tensor  # bool [rows]
    listing: Listing
    pair: Pair  # shaped like `listing.columns`

    def per_tile(self, table: Tensor) -> Tensor:
        """The table for the tiles. Every listed token counts, unless the student's logit is -inf."""
        tiles, listed = table[self.listing.row], self.rows[self.listing.row]
        row = columns_of(tiles)
        row.columns.copy_(((row.columns > 0) & listed) * BLOCK)
        row.edge.fill_(-math.inf)
        row.stop.zero_()
        return tiles

    def reduce(self, per_tile: Tensor, how: str) -> Tensor:
        """Over each row's tiles, in a fixed order."""
        offsets = torch.nn.functional.pad(self.listing.first, (0, 1), value=len(per_tile))
        return torch.segment_reduce(per_tile, how, offsets=offsets, unsafe=True)


def columns_of(table: Tensor) -> Row:
    """Views of them."""
    return Row._make(table.unbind(1))


def pair_of(call: Call, student: Tensor, teacher: Tensor) -> Pair:
    """With a backend that takes both dtypes. Only the torch backend computes in float64."""
    assert call.teacher is not None
    dtypes = student.dtype, teacher.dtype
    names = {choose(call.backend, student.device.type, dtype) for dtype in dtypes}
    backend = names.pop() if len(names) == 1 and torch.float64 not in dtypes else "torch"
    return Pair(backend, KINDS.index(call.teacher.kind), call.teacher.beta, student, teacher)


def open_rows(call: Call) -> Tensor:
    """A table in which every token of each scored row counts."""
    table = call.targets.new_zeros((len(call.targets), len(Row._fields)), dtype=torch.float64)
    row, temperature = columns_of(table), call.settings.per_row(call.targets)[:, 0]
    scored = call.targets != IGNORE_INDEX
    row.columns.masked_fill_(scored, call.shard.columns)
    row.edge.fill_(-math.inf)
    row.stop.fill_(MAX_VOCAB)
    torch.reciprocal(temperature.where(temperature != 0, 1), out=row.scale)
    row.rest.masked_fill_(scored & ~in_range("temperature", temperature), math.nan)
    return table


def is_filtered(call: Call) -> Tensor:
    """Which rows have a filter on. In the others even a token that the student masks counts."""
    temperature, top_k, top_p, min_p = call.settings.per_row(call.targets).unbind(1)
    on = ((top_k > 0) & (top_k < (call.vocab_size or MAX_VOCAB))) | (top_p < 1) | (min_p > 0)
    return on & (temperature != 0)


def apply_filters(call: Call, table: Tensor, kernels: Kernels, scores: Scores) -> None:
    """Narrow the table to the kept sets that a search found."""
    row, found = columns_of(table), fields(scores.state)
    row.edge.copy_(value_of(found.key, kernels.logits.dtype))
    torch.where(is_filtered(call), kernels.locate(scores.state).double(), row.stop, out=row.stop)
    row.rest.masked_fill_(found.status == BROKEN, math.nan)


def list_replayed(call: Call, table: Tensor) -> tuple[Tensor, Listing]:
    """Which rows have a set, and this rank's part of those. A set with an id that is no token gives NaN."""
    sets, row = replay.lay_out_sets(call), columns_of(table)
    replayed = sets.targets != IGNORE_INDEX
    row.stop.masked_fill_(replayed, 0)
    row.rest.masked_fill_(sets.beyond, math.nan)
    return replayed, sets.listing


def compare(
    call: Call, table: Tensor, masses: Tensor, dense: Pair | None, listed: ListedPair | None
) -> Tensor:
    """After `normalise`: each row's divergence, from `dense` unless it is listed. It completes the table."""
    pair, row = dense or (listed and listed.pair), columns_of(table)
    assert pair
    scored, empty = call.targets != IGNORE_INDEX, (masses == 0).any(1)
    broken = scored & (row.rest.isnan() | masses.isnan().any(1) | (empty & (row.stop == MAX_VOCAB)))
    row.columns.masked_fill_(empty | broken, 0)

    terms = table.new_zeros((len(table), 2)) if dense is None else dense.terms(_unlisted(table, listed))
    if listed is not None:
        terms += listed.reduce(listed.pair.terms(listed.per_tile(table)), "sum")
    of_student, of_teacher = call.shard.sum(terms).unbind(1)

    # If a side has nothing in the set, the two have no token in common, and the divergence is at its most.
    beta, most, values = pair.beta, math.inf, of_teacher if pair.kind == FORWARD_KL else of_student
    if pair.kind == JSD:
        most = -beta * math.log(beta) - (1 - beta) * math.log1p(-beta)
        values = beta * of_teacher + (1 - beta) * of_student
    if pair.kind == REVERSE_KL:
        row.columns.masked_fill_(values == math.inf, 0)  # which leaves no gradient
    row.baseline.copy_(of_student)
    torch.mul(row.scale, 1 - beta if pair.kind == JSD else 1, out=row.factor)
    row.rest.masked_fill_(broken, math.nan)
    return values.masked_fill(scored & empty, most).masked_fill_(broken, math.nan).to(pair.compute)


def _unlisted(table: Tensor, listed: ListedPair | None) -> Tensor:
    if listed is not None:
        table = table.clone()
        columns_of(table).columns.masked_fill_(listed.rows, 0)
    return table


def normalise(shard: Shard, table: Tensor, dense: Pair | None, listed: ListedPair | None) -> Tensor:
    """Put each side's peak and log mass in the table. Gives the masses, [rows, 2]."""
    scale = columns_of(table).scale[:, None]
    own = None if dense is None else dense.normalisers(_unlisted(table, listed))
    if listed is not None:
        owner = listed.listing.row
        tile_peaks, tile_masses = listed.pair.normalisers(listed.per_tile(table)).split(2, 1)
        peaks = listed.reduce(tile_peaks, "max")
        masses = listed.reduce(tile_masses * ((tile_peaks - peaks[owner]) * scale[owner]).exp(), "sum")
        of_lists = torch.cat([peaks, masses], 1)
        own = of_lists if own is None else of_lists.where(listed.rows[:, None], own)
    assert own is not None
    rank_peaks, rank_masses = shard.gather(own).split(2, 2)
    peaks = rank_peaks.amax(0)
    masses = (rank_masses * ((rank_peaks - peaks) * scale).exp()).sum(0)
    first = Row._fields.index("peak")
    table[:, first : first + 4] = torch.cat([peaks, masses.log()], 1)
    return masses


def weighted(table: Tensor, upstream: Tensor) -> Tensor:
    """The table for the gradient of a loss whose gradient for each row's divergence is `upstream`."""
    table = table.clone()
    columns_of(table).factor.mul_(upstream.flatten())
    return table


def gradient(table: Tensor, dense: Pair, listed: ListedPair | None, out: Tensor) -> None:
    """The student's, from a `weighted` table. `out` may be its logits."""
    dense.gradient(_unlisted(table, listed), out)
    if listed is not None:
        sparse = listed.pair.gradient(listed.per_tile(table), torch.empty_like(listed.pair.student))
        put(out, listed.listing.row, listed.listing.columns, sparse)


class Divergence(Operation):
    def forward(self, call: Call) -> tuple[Outputs, tuple[Tensor, Pair, ListedPair | None]]:
        assert call.teacher is not None
        logits, query, listed = readable(call.logits), call.query, None
        dense, table = pair_of(call, logits, call.teacher.logits), open_rows(call)
        if call.kept is not None:
            replayed, listing = list_replayed(call, table)
            values = (take(side, listing.row, listing.columns) for side in (logits, dense.teacher))
            listed = ListedPair(replayed, listing, pair_of(call, *values))
            query = query._replace(targets=query.targets.masked_fill(replayed, IGNORE_INDEX))
        if query.plan.filters:
            kernels = self.backend(logits, self.shard)
            apply_filters(call, table, kernels, search(kernels, query))
        masses = normalise(self.shard, table, dense, listed)
        out = compare(call, table, masses, dense, listed)
        return [shaped(out, logits.shape[:-1])], (table, dense, listed)

    def backward(
        self, logits: Tensor, saved: tuple[Tensor, Pair, ListedPair | None], upstream: Outputs, out: Tensor
    ) -> None:
        table, dense, listed = saved
        assert upstream[0] is not None
        gradient(weighted(table, upstream[0]), dense, listed, out)
