"""Group the comparisons into forward passes of a bounded size."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...edits import History
from ...policy.sequence import align
from ..inputs.plan import NO_VERSION, Comparison, Distributions
from .table import SIDES, Table, cat

BATCH_TOKENS = 1024
"""The most tokens in a forward pass, padding included, unless a single rollout is longer."""

WINDOW_TOKENS = 16 * BATCH_TOKENS
"""About this many ids, those of kept sets included, are read ahead and sorted by length."""


@dataclasses.dataclass(frozen=True)
class Batch:
    """A row is a compared token. Rows that share a setting are adjacent."""

    comparisons: list[Comparison]
    ids: Tensor  # [rollouts, length], padded right with -1
    wanted: Tensor  # [rollouts, length - 1]: where the model predicts a row
    rows: Table
    history: History

    def runs(self, start: int, stop: int) -> Iterator[tuple[Distributions, slice]]:
        """The rows from `start` to `stop`, cut where the setting changes."""
        end = 0
        for stated, alike in itertools.groupby(self.comparisons, lambda one: one.stated):
            begin, end = end, end + sum(len(one.compared) for one in alike)
            if max(begin, start) < min(end, stop):
                yield stated, slice(max(begin, start), min(end, stop))

    def kept(self, rows: slice) -> list[list[int]]:
        sets = (one.kept or [[]] * len(one.compared) for one in self.comparisons)
        return list(itertools.islice(itertools.chain.from_iterable(sets), rows.start, rows.stop))


def batches(comparisons: Iterable[Comparison], device: torch.device) -> Iterator[Batch]:
    for window in _windows(comparisons):
        window.sort(key=lambda one: -len(one.ids))
        while window:
            size = max(BATCH_TOKENS // len(window[0].ids), 1)
            yield collate(sorted(window[:size], key=lambda one: one.stated.label), device)
            del window[:size]


def _windows(comparisons: Iterable[Comparison]) -> Iterator[list[Comparison]]:
    window, size = [], 0
    for one in comparisons:
        window.append(one)
        size += len(one.ids) + sum(map(len, one.kept or ())) // 16
        if size >= WINDOW_TOKENS:
            yield window
            window, size = [], 0
    yield window


def collate(comparisons: list[Comparison], device: torch.device) -> Batch:
    ids = pad_sequence([torch.tensor(one.ids) for one in comparisons], batch_first=True, padding_value=-1)
    compared, sampled = torch.zeros((2, *ids.shape), dtype=torch.bool)
    for row, one in enumerate(comparisons):
        compared[row, one.compared] = sampled[row, one.sampled] = True
    wanted = compared[:, 1:].to(device)
    alignment = align(torch.empty((*ids.shape, 0), device=device), ids, sampled, check=False)
    history = alignment.history().select(wanted.nonzero(as_tuple=True))
    return Batch(comparisons, ids.to(device), wanted, cat([_rows(one) for one in comparisons]), history)


def _rows(one: Comparison) -> Table:
    """What the file says of each token."""
    positions, stated = torch.tensor(one.compared), one.stated
    near = positions[:, None] + torch.arange(-1, 2)

    def constant(value: float) -> Tensor:
        return torch.full(positions.shape, value, dtype=torch.float64 if isinstance(value, float) else None)

    logprobs = {side: torch.full((len(one.ids) + 1,), math.nan, dtype=torch.float64) for side in SIDES}
    for side, values in logprobs.items():
        values[positions] = values.new_tensor([math.nan if x is None else x for x in getattr(one, side)])
    versions = torch.tensor(one.versions) if one.versions else constant(NO_VERSION)
    return Table(
        line=constant(one.line),
        rollout=constant(one.rollout),
        label=constant(stated.label),
        repeated=constant(one.repeated),
        copied=constant(one.copied),
        index=positions - one.prompt_length,
        version=versions,
        after_update=(versions != versions[0]).cumsum(0) > 0,
        excused=torch.tensor(one.excused) if one.excused else constant(False),
        tokens_near=torch.tensor([*one.ids, 0])[near],
        sampler=logprobs["sampler"][positions],
        trainer=logprobs["trainer"][positions],
        logprobs_near={side: values[near] for side, values in logprobs.items()},
        stated={name: constant(value) for name, value in stated.settings().items()},
        sglang_edits=constant(stated.edits.order == "sglang"),
        reports_drawn=constant(stated.reports_drawn),
        reported_temperature=constant(float(stated.reported.temperature or 1)),
    )
