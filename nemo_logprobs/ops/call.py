"""A call that has been checked, as the operations take it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed.shard import Shard
from ..edits import Editing
from ..kept import KeptSets
from ..kernels.contract import Kernels
from ..kernels.state import Plan, Query, Scores, Settings


class Head(NamedTuple):
    """The fused head's arguments: as the user gave them, or in a `Call` as this rank's plain tensors."""

    hidden: Any  # [..., H]
    weight: Any  # [width, H]
    bias: Any  # None or [width]
    softcap: Any
    max_scratch_bytes: Any
    reduce_hidden_grad: Any
    logit_scale: Any = None
    logits_dtype: Any = None

    @property
    def dtype(self) -> torch.dtype:
        """The logits', once the head is in a `Call`. Then `hidden` and `bias` have the weight's dtype."""
        return self.logits_dtype or self.weight.dtype

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.hidden, self.weight, self.bias


class Teacher(NamedTuple):
    """A divergence's own arguments. With a head, `logits` only stands for its shape and dtype."""

    logits: Any
    head: Head | None
    kind: Any
    beta: Any


class Begun(NamedTuple):
    """The first pass over the logits, launched early to overlap with the opening exchange."""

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
    teacher: Teacher | None = None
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

    def select(self, rows: Tensor | slice, kept: KeptSets | None) -> Call:
        """With the targets and settings of some rows, and `kept` as their sets. `logits` stays as it is."""
        settings = self.settings.select(rows)
        return dataclasses.replace(self, targets=self.targets[rows], settings=settings, kept=kept, begun=None)
