"""The head's forward pass: score each chunk, and leave for backward what the schedule says.

Besides the schedule's wait for the device, it waits once if it listed or sampled tokens, to trim those lists.
If a list overflowed and its chunk has to be scored again, it may wait once more.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...kept import gather
from ...kernels.keys import FORMATS
from ..call import Call
from .gradients import times_weight
from .listed import Listed
from .projection import Logits, Projection, Scratch
from .schedule import Chunk, Schedule, Strategy
from .scorer import PerOutput, PerRow, Rows, Scored, Scorer

GAIN = 64
"""A term is formed at this many times its size at temperature 1, so that float16 doesn't lose its tail."""


class Saved(NamedTuple):
    """What backward needs. Unless it says otherwise, a row is a place among the scored rows."""

    row_indices: Tensor  # of the scored rows, among the call's
    state: PerRow
    broken: Tensor  # a mask of the call's rows
    logits: Tensor | None  # if the strategy keeps them, or the one term in their place
    unit: Tensor | None  # if it forms terms: the coefficient that they are formed with
    products: dict[int, Tensor]  # [rows, H] for each term that was multiplied by the weight
    listed: Listed | None = None  # the listed chunks' kept tokens
    samples: Listed | None = None  # of the terms. Their `row` is term * scored rows + row


class _Lists(NamedTuple):
    """One chunk's, which may still have empty slots."""

    listed: Listed | None
    overflowed: Tensor | None
    samples: list[Listed]


def new_saved(call: Call, scorer: Scorer, schedule: Schedule, row_indices: Tensor) -> Saved:
    head, rows, logits = call.heads[0], len(row_indices), None
    if schedule.strategy.keeps:
        logits = Scratch(head.dtype, head.weight.device).take(rows, call.shard.columns)
    state = [] if schedule.strategy is Strategy.NO_GRADIENT else scorer.new_state(call, rows)
    return Saved(row_indices, state, row_indices[:0], logits, unit_of(call, schedule, row_indices), {})


def unit_of(call: Call, schedule: Schedule, row_indices: Tensor) -> Tensor | None:
    if not schedule.strategy.forms_terms:
        return None
    temperature = call.settings.per_row(call.targets)[row_indices, 0]
    return (temperature.where(temperature > 0, 1) * GAIN).to(FORMATS[call.logits.dtype].compute)


class Forward:
    def __init__(
        self, call: Call, scorer: Scorer, schedule: Schedule, saved: Saved, noise: Tensor | None
    ) -> None:
        """`noise` is a uniform number for each of the call's rows, if the strategy is to sample."""
        self.call, self.scorer, self.schedule, self.saved, self.noise = call, scorer, schedule, saved, noise
        self.projections = [Projection(head, call.shard.columns, scorer.backend) for head in call.heads]
        self.outputs = scorer.new_outputs(call)

    def run(self) -> tuple[PerOutput, Saved, Schedule, bool]:
        """The outputs; what backward needs; the schedule, with its listed chunks marked; and whether a
        row of a sparse product may be broken.
        """
        schedule, scorer, strategy = self.schedule, self.scorer, self.schedule.strategy
        # Under no_grad, a list is of use only if the outputs come from it.
        room = schedule.room if strategy is not Strategy.NO_GRADIENT or scorer.scores_lists else 0
        lists = [_Lists(None, None, [])] * len(schedule.chunks)
        pending, may_be_broken = list(range(len(lists))), False
        while pending:
            for number in pending:
                chunk = schedule.chunks[number]
                part, logits = self._open(chunk)
                scored = scorer.score(part, logits, room * chunk.rows, chunk.projects)
                lists[number] = self._keep(
                    chunk.span, scored, Rows(logits[0].row_indices, logits, scored.state, part.kept)
                )
            overflowed, may_be_broken = self._trim(lists)
            # If results came from a list that overflowed, its chunk is scored again without one.
            pending, room = overflowed if scorer.scores_lists or strategy.forms_terms else [], 0
        for projection in self.projections:
            projection.release()

        pairs = zip(schedule.chunks, lists, strict=True)
        chunks = [chunk._replace(is_listed=own.listed is not None) for chunk, own in pairs]
        is_dense = any(scorer.terms(chunk.is_listed) for chunk in chunks)
        saved = self.saved._replace(
            broken=self._broken(),
            logits=self.saved.logits if is_dense else None,
            listed=Listed.cat([own.listed for own in lists if own.listed is not None]),
            samples=Listed.cat([sample for own in lists for sample in own.samples]),
        )
        return self.outputs, saved, schedule._replace(chunks=chunks), may_be_broken

    def _open(self, chunk: Chunk) -> tuple[Call, list[Logits]]:
        """The call on a chunk's rows, and each head's logits for those."""
        saved, call, span = self.saved, self.call, chunk.span
        indices, kept = saved.row_indices[span], None
        if call.kept is not None and chunk.replayed:
            kept = gather(call.kept, indices, chunk.replayed)
        part = call.select(indices, kept)
        if kept is not None:
            part = part.with_plan(part.plan.without_filters())
        logits = [Logits(projection, indices) for projection in self.projections]
        if saved.logits is not None:
            logits[0].out = saved.logits[span]
        return part, logits

    def _keep(self, span: slice, scored: Scored, rows: Rows) -> _Lists:
        """Stores a chunk's outputs, and what the strategy leaves for backward."""
        saved, indices = self.saved, rows.indices
        for whole, values in zip(self.outputs, scored.outputs, strict=True):
            if whole is not None and values is not None:
                whole[indices] = values
        if self.schedule.strategy is Strategy.NO_GRADIENT:
            return _Lists(None, scored.overflowed, [])
        for table, values in zip(saved.state, scored.state, strict=True):
            table[span] = values

        listed, samples = scored.listed, []
        if listed is not None:
            listed = self._placed(listed, span.start)
        if self.schedule.strategy.forms_terms:
            terms = self.scorer.terms(listed is not None)
            for term in terms:
                samples += self._form_term(rows, span, term, spare_logits=term != terms[-1])
        return _Lists(listed, scored.overflowed, samples)

    def _form_term(self, rows: Rows, span: slice, term: int, spare_logits: bool) -> list[Listed]:
        """Computes a term of a chunk's gradient, and keeps, multiplies or samples it."""
        saved, projection, logits = self.saved, self.projections[0], rows.logits[0].dense
        assert saved.unit is not None
        grad = projection.place_for_gradient(logits, spare_logits)
        self.scorer.term_gradient(rows, term, saved.unit[span], grad)
        projection.backward(grad, logits, spare_logits)

        if self.schedule.strategy is Strategy.SAMPLE:
            return [
                self._placed(self._sample(grad, rows.indices), term * len(saved.row_indices) + span.start)
            ]
        if self.schedule.strategy is Strategy.MULTIPLY:
            if term not in saved.products:
                saved.products[term] = projection.weight.new_zeros(
                    (len(saved.unit), projection.weight.shape[1])
                )
            saved.products[term][span] = times_weight(projection, grad)
        elif grad is not logits:
            logits.copy_(grad)
        return []

    def _sample(self, grad: Tensor, row_indices: Tensor) -> Listed:
        call, projection = self.call, self.projections[0]
        below = call.heads[0].sample_grad_below
        assert below is not None and self.noise is not None
        shape = len(grad), self.schedule.samples
        columns = grad.new_full(shape, -1, dtype=torch.int32)
        values = grad.new_zeros(shape, dtype=projection.compute)
        target = call.shard.columns_of(call.targets[row_indices])
        least_norm = self.scorer.least_norm * GAIN * (projection.scale or 1)
        kernels = self.scorer.backend(grad, call.shard)
        kernels.sample(target, self.noise[row_indices], below, least_norm, columns, values)
        row = torch.arange(len(grad), dtype=torch.int32, device=grad.device)
        return Listed(row[:, None].expand(shape), columns, values)

    def _placed(self, listed: Listed, first_row: int) -> Listed:
        """With its rows counted from `first_row`. It is trimmed at once, if that takes no wait."""
        if self.scorer.backend.host_readable(listed.row) and self.schedule.may_wait:
            listed = listed.compact(int(listed.count()))
        row = listed.row if listed.row.dim() == 1 else listed.row[:, :1]  # so that it stays expanded
        return listed._replace(row=(row + first_row).expand_as(listed.column))

    def _trim(self, lists: list[_Lists]) -> tuple[list[int], bool]:
        """With one wait, drops the lists that overflowed, and the empty slots of the rest.

        It gives the numbers of the chunks that overflowed, and whether any row may be broken.
        """
        flags = [own.overflowed for own in lists if own.overflowed is not None]
        counts = [each.count() for own in lists for each in (own.listed, *own.samples) if each is not None]
        if not (flags or counts) or not self.schedule.may_wait:
            return [], bool(counts)
        is_broken, *numbers = torch.stack([self._broken().any(), *flags, *counts]).tolist()
        flag, count = iter(numbers[: len(flags)]), iter(numbers[len(flags) :])
        overflowed: list[int] = []
        for number, own in enumerate(lists):
            listed = None if own.listed is None else own.listed.compact(next(count))
            samples = [each.compact(next(count)) for each in own.samples]
            if own.overflowed is not None and next(flag):
                listed, overflowed = None, [*overflowed, number]
            lists[number] = _Lists(listed, None, samples)
        return overflowed, bool(is_broken)

    def _broken(self) -> Tensor:
        first = self.outputs[0]
        assert first is not None
        return first.isnan() if first.dim() == 1 else first.isnan().any(1)
