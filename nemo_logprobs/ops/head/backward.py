"""The head's backward pass, from what forward left.

If it takes dense products, it first waits for the device to learn which rows have a gradient, and leaves the
others out. Ranks may take different ways, since its one collective comes at the end.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kept import KeptSets, gather
from ...kernels.indexing import put
from ..call import Head
from .forward import Saved
from .gradients import Gradients
from .listed import Listed
from .projection import Logits, Projection
from .schedule import Chunk, Schedule, Strategy, joined_rows, tiling
from .scorer import PerOutput, Rows, Scorer

MOVED_AT_A_TIME = 128  # rows, which take a temporary copy


class _Live(NamedTuple):
    """A chunk, and those of its rows that have a gradient."""

    chunk: Chunk
    places: Tensor  # among the scored rows


class Backward:
    def __init__(
        self,
        heads: Sequence[Head],
        kept: KeptSets | None,
        scorer: Scorer,
        schedule: Schedule,
        saved: Saved,
        upstream: PerOutput,
        needed: tuple[bool, ...],
    ) -> None:
        """`upstream` is for all the call's rows, flat. It overwrites `saved.logits`."""
        self.head, self.kept, self.scorer, self.schedule, self.saved = heads[0], kept, scorer, schedule, saved
        self.upstream = [None if grad is None else grad[saved.row_indices] for grad in upstream]
        self.projections = [Projection(head, scorer.shard.columns, scorer.backend) for head in heads]
        self.needed, self.totals = needed, Gradients(self.head, self.projections[0], needed)

    def run(self, may_be_broken: bool) -> list[Tensor | None]:
        """The gradients of the hidden states, the weight and the bias."""
        if self.schedule.strategy in (Strategy.SAMPLE, Strategy.MULTIPLY):
            self._from_terms()
        else:
            self._from_logits()
        for projection in self.projections:  # before the weight's gradient is rounded, which takes memory
            projection.release()
        grads = self.totals.finish(self.saved.broken if may_be_broken else None)
        if grads[0] is not None and self.head.reduce_hidden_grad:
            self.scorer.shard.sum(grads[0])
        return grads

    def _from_terms(self) -> None:
        """Scales what forward formed. There is no dense product."""
        saved, of_hidden = self.saved, None
        listed = self._listed_gradient()
        sparse = [] if listed is None else [listed]
        if saved.samples is not None:
            assert saved.unit is not None
            terms = range(max(self.scorer.terms(is_listed=False)) + 1)
            factors = [self._factor(term) for term in terms]
            factor = torch.cat([torch.zeros_like(saved.unit) if each is None else each for each in factors])
            row, column, value, _ = saved.samples
            sparse.append(Listed(row % max(len(saved.unit), 1), column, value * factor[row]))
        for term, product in saved.products.items():
            factor_of_term = self._factor(term)
            if factor_of_term is not None:
                scaled = product * factor_of_term[:, None]
                of_hidden = scaled if of_hidden is None else of_hidden.add_(scaled)

        entries = Listed.cat(sparse)
        if entries is not None:
            self.totals.add_sparse(saved.row_indices, entries, of_hidden)
        elif of_hidden is not None:
            self.totals.set_hidden(saved.row_indices, of_hidden)

    def _from_logits(self) -> None:
        scorer, chunks = self.scorer, self.schedule.chunks
        has_terms = {
            is_listed: any(self._coefficient(term) is not None for term in scorer.terms(is_listed))
            for is_listed in (False, True)
        }
        dense = [chunk for chunk in chunks if has_terms[chunk.is_listed]]
        is_only = len(dense) == len(chunks)
        listed = None if is_only else self._listed_gradient()
        if listed is not None:
            self.totals.add_sparse(self.saved.row_indices, listed)
        live = self._live_rows(dense)
        if not live:
            return

        self.totals.widen()
        # A product's last bit can depend on its shape, and could move a token across a cutoff. So rows whose
        # gradient depends on one are recomputed in the chunks that forward used.
        has_no_cutoff = scorer.keeps_every_token or all(chunk.is_listed for chunk in dense)
        if self.saved.logits is None and is_only and has_no_cutoff and not scorer.is_edited:
            self._by_tiles(torch.cat([each.places for each in live]))
        else:
            self._by_chunks(live, is_only)

    def _by_tiles(self, places: Tensor) -> None:
        """Recomputes the logits of the rows at `places`, by slabs of the vocabulary or by groups of rows."""
        saved, projection, columns = self.saved, self.projections[0], self.scorer.shard.columns
        tile = tiling(self.head, self.schedule, self.needed, len(places), columns)
        listed = self.scorer.listed_gradient(saved.state, saved.listed, self.upstream, with_terms=True)

        def slabs(group: Tensor, hidden: list[Tensor]) -> Iterator[tuple[int, Tensor]]:
            state, upstream = [table[group] for table in saved.state], self._upstream(group)
            tokens = (
                None
                if listed is None
                else self._in_group(listed[0]._replace(value=listed[1], teacher_value=None), group)
            )
            for first in range(0, columns, tile.columns):
                slab = slice(first, first + tile.columns)
                logits = [side.dense(own, slab) for side, own in zip(self.projections, hidden, strict=True)]
                grad = projection.place_for_gradient(logits[0])
                self.scorer.slab_gradient(logits, first, state, upstream, grad)
                if tokens is not None:
                    column = tokens.column - first
                    column.masked_fill_((column < 0) | (column >= grad.shape[1]), -1)
                    put(grad, tokens.row, column[:, None], tokens.value[:, None])
                yield first, projection.backward(grad, logits[0])

        for group in places.tensor_split(-(-len(places) // tile.rows)):
            indices = saved.row_indices[group]
            hidden = [side.hidden_rows(indices) for side in self.projections]
            self.totals.add_dense(indices, hidden[0], slabs(group, hidden), is_only=len(group) == len(places))

    def _in_group(self, tokens: Listed, group: Tensor) -> Listed:
        """With each token's row counted within the group. The others are dropped, or on a GPU left empty."""
        places = torch.full_like(self.saved.row_indices, -1, dtype=torch.int32)
        places[group] = torch.arange(len(group), dtype=torch.int32, device=group.device)
        row = places.index_select(0, tokens.row)
        tokens = tokens._replace(column=tokens.column.masked_fill(row < 0, -1), row=row.clamp_(min=0))
        return tokens.compact(int(tokens.count())) if self.scorer.backend.host_readable(row) else tokens

    def _by_chunks(self, live: list[_Live], is_only: bool) -> None:
        """Gathers the gradients of several chunks' live rows, and multiplies them together."""
        projection, columns, groups = self.projections[0], self.scorer.shard.columns, [live]
        if self.saved.logits is None:
            most = joined_rows(self.head, self.schedule, self.needed, columns)
            step = max(most // max(each.chunk.rows for each in live), 1)
            groups = [live[start : start + step] for start in range(0, len(live), step)]
        for group in groups:
            if self.saved.logits is None:
                table = projection.logits_scratch.take(sum(each.chunk.rows for each in group), columns)
            else:
                table = self.saved.logits.data  # Autograd must not see this overwritten.
            filled = 0
            for each in group:
                self._write_gradient(each, table, filled)
                filled += len(each.places)
            projection.grad_scratch.release()
            indices = self.saved.row_indices[torch.cat([each.places for each in group])]
            slabs = [(0, table[:filled])]
            self.totals.add_dense(
                indices, projection.hidden_rows(indices), slabs, is_only and len(groups) == 1
            )

    def _write_gradient(self, live: _Live, table: Tensor, start: int) -> None:
        """Of a chunk's live rows, to `table` from the row `start` on. Kept logits are in that table too."""
        saved, projection, (chunk, places) = self.saved, self.projections[0], live
        is_kept, rows = saved.logits is not None, chunk.span
        has_cutoff = self.scorer.plan.filters or chunk.replayed
        selected: slice | Tensor = rows if is_kept or has_cutoff else places
        indices = saved.row_indices[selected]
        logits = table[rows] if is_kept else table[start : start + len(indices)]

        if is_kept and self.schedule.strategy is Strategy.KEEP_GRADIENT:
            factor = self._factor(0)
            assert factor is not None
            grad = logits
            for piece in projection.pieces(len(grad), grad.shape[1], copies_weight=False):  # CPUs copy it.
                grad[:, piece].mul_(factor[rows, None])
        else:
            sides = [Logits(each, indices) for each in self.projections]
            if is_kept:
                sides[0].dense = logits
            else:
                sides[0].out = logits
            kept = gather(self.kept, indices, chunk.replayed) if self.kept and chunk.replayed else None
            scored = Rows(indices, sides, [each[selected] for each in saved.state], kept)
            grad = projection.place_for_gradient(logits)
            self.scorer.gradient(scored, self._upstream(selected), grad)
            projection.backward(grad, logits)

        out = table[start : start + len(places)]
        if len(places) < len(grad) or (grad is logits and is_kept and start < rows.start):
            # Rows only move towards the table's start, so none is overwritten before it has moved.
            for some, part in zip(places.split(MOVED_AT_A_TIME), out.split(MOVED_AT_A_TIME), strict=True):
                part.copy_(grad.index_select(0, some - rows.start))
        elif grad is not logits:
            out.copy_(grad)

    def _live_rows(self, chunks: list[Chunk]) -> list[_Live]:
        """Those of the chunks in which any row has a gradient. A broken row's is NaN, whatever comes in."""
        row_indices = self.saved.row_indices
        if not chunks or not self.schedule.may_wait:
            every = torch.arange(len(row_indices), device=row_indices.device)
            return [_Live(chunk, every[chunk.span]) for chunk in chunks]
        is_live = self.saved.broken[row_indices]
        for grad in self.upstream:
            if grad is not None:
                is_live |= grad != 0 if grad.dim() == 1 else (grad != 0).any(1)
        every_chunk = self.schedule.chunks
        so_far = is_live.cumsum(0)
        ends = torch.stack([so_far[chunk.span.stop - 1] for chunk in every_chunk]).tolist()
        places = torch.nonzero_static(is_live, size=ends[-1])[:, 0]
        spans = zip(every_chunk, itertools.pairwise([0, *ends]), strict=True)
        wanted = {chunk.span.start for chunk in chunks}
        return [_Live(chunk, places[a:b]) for chunk, (a, b) in spans if a < b and chunk.span.start in wanted]

    def _listed_gradient(self) -> Listed | None:
        """What the terms leave out, for a sparse product."""
        found = self.scorer.listed_gradient(
            self.saved.state, self.saved.listed, self.upstream, with_terms=False
        )
        if found is None:
            return None
        tokens, grad = found
        return Listed(tokens.row, tokens.column, self.projections[0].backward(grad, tokens.value, True))

    def _coefficient(self, term: int) -> Tensor | None:
        return self.scorer.coefficient(self.saved.state, self.upstream, term)

    def _factor(self, term: int) -> Tensor | None:
        """What to multiply a term by, as forward formed it."""
        coefficient = self._coefficient(term)
        if coefficient is None or self.saved.unit is None:
            return None
        factor, is_constant = coefficient / self.saved.unit, self.scorer.is_constant(self.saved.state, term)
        return factor if is_constant is None else factor.masked_fill_(is_constant, 0)

    def _upstream(self, rows: Tensor | slice) -> PerOutput:
        return [None if grad is None else grad[rows] for grad in self.upstream]
