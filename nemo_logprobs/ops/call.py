"""A call that has been checked, as the operations take it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ..distributed.shard import Shard
from ..edits import Editing
from ..kept import KeptSets
from ..kernels.contract import Kernels
from ..kernels.state import Plan, Query, Scores, Settings


@dataclasses.dataclass(frozen=True)
class Head:
    """The fused head's arguments: as the user gave them, or in a `Call` as this rank's plain tensors."""

    hidden: Any  # [..., H]
    weight: Any  # [width, H]
    bias: Any  # None or [width]
    softcap: Any
    max_scratch_bytes: Any
    reduce_hidden_grad: Any


class Begun(NamedTuple):
    """A first pass that was launched before the ranks had agreed on the call."""

    kernels: Kernels
    query: Query
    first: Scores | Tensor


@dataclasses.dataclass
class Call:
    """A user's arguments, on plain, local tensors. Only the opening exchange changes one in place."""

    logits: Tensor  # [..., width]
    targets: Tensor  # int64 [rows]
    settings: Settings
    plan: Plan
    group: dist.ProcessGroup | None
    vocab_start: int | None
    vocab_size: int | None
    backend: str | None
    inplace_backward: bool
    kept: KeptSets | None
    ids: Tensor | None  # int64 [rows, n]
    n: int | None
    head: Head | None
    edits: Editing | None = None
    begun: Begun | None = None

    @property
    def query(self) -> Query:
        return Query(self.targets, self.settings, self.plan)

    @property
    def shard(self) -> Shard:
        assert self.vocab_start is not None
        width = self.logits.shape[-1]
        columns = width if self.vocab_size is None else min(max(self.vocab_size - self.vocab_start, 0), width)
        return Shard(self.vocab_start, columns, self.group)

    def select(self, rows: Tensor) -> Call:
        """With the targets, settings and sets of some rows, by their numbers. `logits` stays as it is."""
        kept = None if self.kept is None else self.kept[rows]
        return dataclasses.replace(
            self, targets=self.targets[rows], settings=self.settings.select(rows), kept=kept, begun=None
        )
