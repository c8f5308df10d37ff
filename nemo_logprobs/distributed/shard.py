"""Which columns of the vocabulary a rank holds, and the collectives between the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..sampling import MAX_VOCAB


class Shard(NamedTuple):
    """This rank's part of the vocabulary."""

    start: int  # the id of the first column
    columns: int  # how many columns are tokens; any after them are padding
    group: dist.ProcessGroup | None  # None when there is no other rank

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()

    def columns_of(self, ids: Tensor) -> Tensor:
        """Each id's column, or -1 if this rank doesn't hold it."""
        return (ids - self.start).where((ids >= self.start) & (ids < self.start + self.columns), -1)

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduce in place."""
        if self.group is not None:
            dist.all_reduce(tensor, dist.ReduceOp.SUM, self.group)
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        """All-reduce in place. For integers only: gloo's maximum can drop a NaN."""
        if self.group is not None:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """[ranks, rows, columns], from each rank's [rows, columns]."""
        if self.group is None:
            return tensor[None]
        (rows, columns), ranks = tensor.shape, self.group.size()
        with torch.inference_mode(False):  # gloo fills it from a thread that is outside that mode
            out = tensor.new_empty((ranks * rows, columns))
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its older name
        all_gather(out, tensor, self.group)
        return out.view(ranks, rows, columns)


def checked_group(name: str, group: Any, mesh_dim: str) -> dist.ProcessGroup | None:
    """A user's group, or None if it has only this rank."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"{name} is {group!r}. It must be None or a ProcessGroup that this rank belongs to, such as "
            f"mesh.get_group({mesh_dim!r})."
        )
    return group if group is not None and group.size() > 1 else None


def lay_out(
    widths: Sequence[int], starts: Sequence[int] | None, vocab_size: int | None
) -> tuple[list[int], int]:
    """Each rank's first id and the vocabulary's size. Raises unless the shards tile the vocabulary."""
    if starts is None:
        if vocab_size is not None and sum(width >= vocab_size for width in widths) > 1:
            raise ValueError(
                f"The ranks hold {list(widths)} columns and vocab_size is {vocab_size}, so these look like "
                "gathered logits passed as shards. Pass group=None, or each rank's own columns. If they "
                "really are shards, pass vocab_start."
            )
        starts = [sum(widths[:rank]) for rank in range(len(widths))]
    end = 0
    for start, width, rank in sorted(zip(starts, widths, range(len(widths)), strict=True)):
        if width and start != end:
            raise ValueError(
                f"The shards {'overlap' if start < end else 'leave a gap'}: rank {rank}'s starts at id "
                f"{start}, where id {end} was expected (starts {list(starts)}, widths {list(widths)}). "
                "Pass each rank's own columns, its first id as vocab_start, and the group that holds the "
                "rest. Whole or gathered logits take neither."
            )
        end += width
    if vocab_size is not None and vocab_size > end:
        raise ValueError(
            f"vocab_size is {vocab_size}, but the logits have only {end} columns in all. Pass the group "
            "that holds the other shards, or correct vocab_size."
        )
    size = end if vocab_size is None else vocab_size
    require_supported_size(size)
    return list(starts), size


def require_supported_size(vocab_size: int) -> None:
    if not 0 < vocab_size <= MAX_VOCAB:
        raise ValueError(
            f"The vocabulary has {vocab_size:,} tokens, and the limit is 1 to {MAX_VOCAB:,}. Check that it "
            "is the logits' last dimension, and pass vocab_size if some columns are padding."
        )
