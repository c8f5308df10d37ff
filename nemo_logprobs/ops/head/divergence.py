"""The head's scorer for `linear_divergence`.

If a chunk's kept tokens are few, only their logits are computed for the teacher, and backward is sparse.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.divergence import Pair, Row
from ...kernels.indexing import take
from ...kernels.ragged import Listing, list_columns
from ...kernels.state import BLOCK
from ...kernels.torch.divergence import token_gradient
from ...search import search
from .. import divergence, replay
from ..call import Call
from ..divergence import ListedPair, columns_of, weighted
from .listed import Listed, list_kept
from .projection import CPU_PIECE, Logits
from .scorer import PerOutput, PerRow, Rows, Scored, Scorer


class DivergenceScorer(Scorer):
    """Its state is the table of a `Row`."""

    scores_lists = True
    keeps_gradient = True  # From the student's logits alone, backward would have to project the teacher's.
    least_norm = 0.0  # The gradient shrinks with the divergence, so the step must too.

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        assert call.teacher is not None
        self.pair = divergence.pair_of(call, call.logits, call.teacher.logits)  # of stand-ins, with no data

    def new_outputs(self, call: Call) -> PerOutput:
        return [torch.zeros_like(call.targets, dtype=self.pair.compute)]

    def new_state(self, call: Call, rows: int) -> PerRow:
        return [call.targets.new_empty((rows, len(Row._fields)), dtype=torch.float64)]

    def score(self, call: Call, logits: Sequence[Logits], room: int, projects: bool) -> Scored:
        table, listing, overflowed = divergence.open_rows(call), None, None
        if call.kept is not None:
            listing = divergence.list_replayed(call, table)[1]
        elif call.plan.filters:
            kernels = self.backend(logits[0].dense, self.shard)
            scores = search(kernels, call.query)
            divergence.apply_filters(call, table, kernels, scores)
            # In a row with no filter, even a token that the student masks counts. No list has that one.
            overflowed = (scores.results.num_kept.sum() > room) | ~divergence.is_filtered(call).all()
            if room and not (kernels.host_readable(overflowed) and overflowed):
                kept = list_kept(kernels, scores, room)
                assert kept is not None
                listing = list_columns(*kept, torch.full_like(call.targets, -1))
        if listing is None:
            dense = self._pair(*(side.dense for side in logits))
            masses = divergence.normalise(self.shard, table, dense, None)
            return Scored([divergence.compare(call, table, masses, dense, None)], [table])

        # Both sides are computed alike, so that equal heads give equal logits.
        is_sparse = call.kept is None or not projects
        if is_sparse:
            values = [side.sparse(listing.row, listing.columns) for side in logits]
        else:
            values = [take(side.dense, listing.row, listing.columns) for side in logits]
        listed = self._listed(listing, values)
        out = divergence.compare(
            call, table, divergence.normalise(self.shard, table, None, listed), None, listed
        )
        return Scored([out], [table], Listed.of_tiles(listing, *values) if is_sparse else None, overflowed)

    def terms(self, is_listed: bool) -> list[int]:
        return [] if is_listed else [0]

    def is_constant(self, state: PerRow, term: int) -> Tensor | None:
        return columns_of(state[0]).columns == 0

    def gradient(self, rows: Rows, upstream: PerOutput, out: Tensor) -> None:
        assert upstream[0] is not None
        sides, listed = [side.dense for side in rows.logits], None
        if rows.kept is not None:
            every = torch.ones_like(rows.indices, dtype=torch.bool)
            listing = replay.list_sets(rows.kept, torch.full_like(rows.indices, -1), every, self.shard)[0]
            listed = self._listed(listing, [take(side, listing.row, listing.columns) for side in sides])
        divergence.gradient(weighted(rows.state[0], upstream[0]), self._pair(*sides), listed, out)

    def slab_gradient(
        self, logits: Sequence[Tensor], first: int, state: PerRow, upstream: PerOutput, out: Tensor
    ) -> None:
        assert upstream[0] is not None
        table = weighted(state[0], upstream[0])
        columns_of(table).columns.clamp_(max=out.shape[1])
        self._pair(*logits).gradient(table, out)

    def listed_gradient(
        self, state: PerRow, listed: Listed | None, upstream: PerOutput, with_terms: bool
    ) -> tuple[Listed, Tensor] | None:
        if listed is None or upstream[0] is None:
            return None
        assert listed.teacher_value is not None
        table, grads = weighted(state[0], upstream[0]), []
        # Each token gets a copy of its row of the table, so they go a piece at a time.
        size = CPU_PIECE // (BLOCK if table.is_cpu else 1)
        for row, x, y in zip(*(each.split(size) for each in (listed.row, *listed[2:])), strict=True):  # type: ignore[union-attr]
            own, x, y = columns_of(table[row]), x.to(self.pair.compute), y.to(self.pair.compute)
            grad = token_gradient(self.pair.kind, self.pair.beta, own, x, y)
            grads.append(grad.where((own.columns > 0) & (x > -math.inf), 0))
        return listed, torch.cat(grads)

    def _pair(self, student: Tensor, teacher: Tensor) -> Pair:
        return self.pair._replace(student=student, teacher=teacher)

    def _listed(self, listing: Listing, values: list[Tensor]) -> ListedPair:
        return ListedPair(torch.ones_like(listing.first, dtype=torch.bool), listing, self._pair(*values))
