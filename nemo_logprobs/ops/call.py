"""A call that has been checked, as the operations take it."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed.shard import Shard
from ..kept import KeptSets
from ..kernels.contract import Kernels
from ..kernels.state import Plan, Query, Results, Scores, Settings

SMALL_BYTES = 128 << 20  # In a smaller chunk of logits, a GPU's kernels take less time than their launches.


class Head(NamedTuple):
    """The fused head's arguments: as the user gave them, or in a `Call` as this rank's plain tensors."""

    hidden: Tensor  # [..., H]
    weight: Tensor  # [width, H]
    bias: Tensor | None = None  # [width]
    softcap: float | None = None
    max_scratch_bytes: int | None = None
    reduce_hidden_grad: bool = True
    logit_scale: float | None = None
    logits_dtype: torch.dtype | None = None
    sample_grad_below: float | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The logits', once the head is in a `Call`. Then `hidden` and `bias` have the weight's dtype."""
        return self.logits_dtype or self.weight.dtype

    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:  # torch 2.7 couldn't trace a property
        return self.hidden, self.weight, self.bias


class Teacher(NamedTuple):
    """A divergence's own arguments. With a head, `logits` only stands for its shape and dtype."""

    logits: Tensor
    head: Head | None
    kind: str
    beta: float


class EarlyLaunch(NamedTuple):
    """The first pass over the logits, launched early to overlap with the opening exchange."""

    kernels: Kernels
    query: Query
    first: Scores | Tensor


@dataclasses.dataclass
class Call:
    """A user's arguments, on plain, local tensors. With a head, `logits` only stands for its shape."""

    logits: Tensor  # [..., width]
    targets: Tensor  # int64 [rows]
    settings: Settings
    plan: Plan
    group: dist.ProcessGroup | None
    vocab_start: int | None
    vocab_size: int | None
    backend: str | None
    inplace_backward: bool = False
    kept: KeptSets | None = None
    ids: Tensor | None = None  # int64 [rows, n]
    head: Head | None = None
    teacher: Teacher | None = None
    early: EarlyLaunch | None = None
    returns_unfiltered: bool = False  # `plan.unfiltered` computes what this
    returns_logsumexp: bool = False  # and this ask for, since the same sums give both

    @property
    def returned(self) -> list[bool]:
        """For each field of `Results`, whether the caller asked for it."""
        optional = {
            "entropy": self.plan.entropy,
            "unfiltered_logprobs": self.returns_unfiltered,
            "unfiltered_entropy": self.returns_unfiltered and self.plan.entropy,
            "logsumexp": self.returns_logsumexp,
            "token_rank": self.plan.token_rank,
        }
        return [optional.get(name, True) for name in Results._fields]

    @property
    def heads(self) -> list[Head]:
        """The head, then any teacher's."""
        heads = self.head, None if self.teacher is None else self.teacher.head
        return [head for head in heads if head is not None]

    @property
    def query(self) -> Query:
        return Query(self.targets, self.settings, self.plan)

    @property
    def shard(self) -> Shard:
        assert self.vocab_start is not None
        width = self.logits.shape[-1]
        columns = width if self.vocab_size is None else min(max(self.vocab_size - self.vocab_start, 0), width)
        return Shard(self.vocab_start, columns, self.group)

    @property
    def even_width(self) -> int:
        """The widest shard's columns, for when the ranks can't be asked but must choose the same chunks."""
        if self.group is None:
            return self.shard.columns
        if self.vocab_size is None:
            raise ValueError("In a CUDA graph the fused head sizes its chunks by vocab_size. Pass it.")
        return -(-self.vocab_size // self.group.size())

    def with_plan(self, plan: Plan) -> Call:
        return dataclasses.replace(self, plan=plan)

    def select(self, rows: Tensor | slice, kept: KeptSets | None) -> Call:
        """With the targets and settings of some rows, and `kept` as their sets. `logits` stays as it is."""
        return dataclasses.replace(
            self,
            targets=self.targets[rows],
            settings=self.settings.select(rows),
            ids=None if self.ids is None else self.ids[rows],
            kept=kept,
            early=None,
        )
