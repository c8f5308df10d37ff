"""The head's scorer for `linear_token_logprobs`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...distributed.shard import Shard
from ...kernels.edits import Processors
from ...kernels.indexing import take
from ...kernels.keys import FORMATS
from ...kernels.state import IGNORED, STATE_COLUMNS, Upstream, fields, result_dtypes, without_cutoff
from ...kernels.torch.row_ops import listed_gradient
from ...search import search
from .. import replay
from ..call import Call
from .listed import Listed, list_kept, with_targets
from .projection import Logits
from .scorer import PerOutput, PerRow, Rows, Scored, Scorer

FILTERED_TERMS = 2  # logprobs and entropy come first. Their unfiltered counterparts follow, in that order


class TokenScorer(Scorer):
    """Its outputs are the fields of `Results`.

    Its state is that of the search; then with kept sets that of the replay; then with logits processors and
    unfiltered outputs that of the raw logits.
    """

    def __init__(self, call: Call, processors: Processors | None = None) -> None:
        super().__init__(call)
        self.processors, self.is_edited = processors, processors is not None
        self.replays = call.kept is not None
        self.scores_raw = self.is_edited and call.plan.unfiltered
        self.asked = call.returned
        # With nothing between the logits and the scores, an unfiltered output has its counterpart's gradient.
        self.shares_terms = self.keeps_every_token and not self.is_edited

    def new_outputs(self, call: Call) -> PerOutput:
        dtypes, count = result_dtypes(FORMATS[call.logits.dtype].compute), call.targets.shape
        return [
            call.targets.new_full(count, dtype == torch.bool, dtype=dtype) if asked else None
            for dtype, asked in zip(dtypes, self.asked, strict=True)
        ]

    def new_state(self, call: Call, rows: int) -> PerRow:
        return [
            call.targets.new_empty((rows, STATE_COLUMNS)) for _ in range(1 + self.replays + self.scores_raw)
        ]

    def score(self, call: Call, logits: Sequence[Logits], room: int, projects: bool) -> Scored:
        (head,) = logits
        if not projects:
            laid_out = replay.lay_out_sets(call)
            values = head.sparse(laid_out.listing.row, laid_out.listing.columns)
            results, state = replay.score_sets(call, laid_out, values)
            return Scored(results, [state, state], Listed.of_tiles(laid_out.listing, values))

        dense, of_filtered = head.dense, call
        if self.processors is not None:
            dense = self.processors.select(head.row_indices).edit(head.dense)
            of_filtered = call.with_plan(call.plan._replace(unfiltered=False))
        kernels, sets = self.backend(dense, self.shard), None
        if call.kept is None:
            scores = search(kernels, of_filtered.query)
        else:
            scores, sets = replay.search_with_sets(kernels, of_filtered)
        results, states = scores.results, [scores.state]
        if self.replays:
            states.append(scores.state if sets is None else sets.state)
        if self.scores_raw:
            plan = call.plan.without_filters()._replace(token_rank=False)
            raw = search(self.backend(head.dense, self.shard), call.query._replace(plan=plan))
            results, states = results.with_unfiltered(raw.results), [*states, raw.state]

        if sets is not None and call.kept is not None:
            is_small = len(call.kept.ids) <= room
            return Scored(results, states, Listed.of_tiles(sets.listing, sets.values) if is_small else None)
        kept = list_kept(kernels, scores, room) if call.plan.filters and room else None
        if kept is None:
            return Scored(results, states)
        row, column = with_targets(*kept, scores.state)
        listed = Listed(row.int(), column, take(dense, row, column[:, None])[:, 0])
        return Scored(results, states, listed, results.num_kept.sum() > room)

    def terms(self, is_listed: bool) -> list[int]:
        terms = [term for term in range(len(Upstream._fields)) if self.asked[term]]
        if self.shares_terms:
            return [term for term in terms if not FILTERED_TERMS <= term < 2 * FILTERED_TERMS]
        return [term for term in terms if term >= FILTERED_TERMS or not is_listed]

    def coefficient(self, state: PerRow, upstream: PerOutput, term: int) -> Tensor | None:
        own = upstream[term]
        other = upstream[term + FILTERED_TERMS] if self.shares_terms and term < FILTERED_TERMS else None
        if own is None or other is None:
            return other if own is None else own
        return own + other

    def is_constant(self, state: PerRow, term: int) -> Tensor | None:
        row = fields(state[self.replays])
        is_constant = row.status == IGNORED
        if term == 0:
            is_constant |= row.logprob == -math.inf
        elif term == FILTERED_TERMS:
            is_constant |= fields(state[-1 if self.scores_raw else 0]).all_logprob == -math.inf
        return is_constant

    def gradient(self, rows: Rows, upstream: PerOutput, out: Tensor) -> None:
        logits, grads = rows.logits[0].dense, Upstream.of(upstream)
        if self.processors is None:
            self._gradient(logits, rows, grads, out)
            return
        processors = self.processors.select(rows.indices)
        edited, of_raw = processors.edit(logits), None
        self._gradient(edited, rows, grads.only_filtered(), edited)
        if grads.unfiltered:  # before `out` overwrites the logits
            of_raw = torch.empty_like(logits)
            self._gradient_without_cutoff(logits, 0, rows.state[-1], grads.only_unfiltered(), of_raw)
        processors.backward(edited, logits, out)
        if of_raw is not None:
            out += of_raw

    def _gradient(self, logits: Tensor, rows: Rows, grads: Upstream, out: Tensor) -> None:
        state = rows.state[0]
        if rows.kept is None and not (self.plan.filters and grads.filtered):
            self._gradient_without_cutoff(logits, 0, state, grads, out)
            return
        kernels = self.backend(logits, self.shard)
        kernels.find_block_max()  # Keeping it would take a 64th of the logits' memory, and the lists more.
        if rows.kept is None:
            kernels.gradient(state, grads, out)
            return
        every = torch.ones_like(rows.indices, dtype=torch.bool)
        targets = fields(rows.state[1]).target + self.shard.start  # -1 becomes another rank's id, or none
        listing = replay.list_sets(rows.kept, targets, every, self.shard)[0]
        sets = replay.SavedSets(rows.state[1], listing, take(logits, listing.row, listing.columns), every)
        replay.gradient(kernels, state, sets, grads, out)

    def slab_gradient(
        self, logits: Sequence[Tensor], first: int, state: PerRow, upstream: PerOutput, out: Tensor
    ) -> None:
        grads = Upstream.of(upstream)
        if not self.shares_terms:  # then the kept tokens are listed
            grads = grads.only_unfiltered()
        self._gradient_without_cutoff(logits[0], first, state[0], grads, out)

    def _gradient_without_cutoff(
        self, logits: Tensor, first: int, state: Tensor, grads: Upstream, out: Tensor
    ) -> None:
        kernels = self.backend(logits, Shard(first, logits.shape[1], None))
        state = without_cutoff(state, kernels.format.infinity)  # Processed logits may have a wider dtype.
        target = fields(state).target
        target.copy_(kernels.shard.columns_of(target))
        kernels.visit_every_block()
        kernels.gradient(state, grads, out)

    def listed_gradient(
        self, state: PerRow, listed: Listed | None, upstream: PerOutput, with_terms: bool
    ) -> tuple[Listed, Tensor] | None:
        if listed is None:
            return None
        grads, tokens = Upstream.of(upstream), (listed.row, listed.column, listed.value)
        grad = listed_gradient(fields(state[self.replays]), grads.only_filtered(), *tokens)
        if with_terms and grads.unfiltered:  # The two may cancel, so they are added before rounding.
            grad += listed_gradient(fields(state[0]), grads.only_unfiltered(), *tokens)
        return listed, grad
