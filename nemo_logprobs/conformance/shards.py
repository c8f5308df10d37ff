"""Ways to split a vocabulary over ranks, and to lay a shard out in memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed.exchange import gather_or_raise

SHARDINGS = ("even", "uneven", "empty", "reversed", "padded")


def _within(x: Tensor, dim: int, part: slice, size: int) -> Tensor:
    """A copy of `x` that is this part of a larger tensor of NaN."""
    shape = list(x.shape)
    shape[dim] = size
    return x.new_full(shape, math.nan).movedim(dim, 0)[part].movedim(0, dim).copy_(x)


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda x: x,
    "shifted": lambda x: _within(x, -2, slice(-1), x.shape[-2] + 1),  # logits[:, :-1]
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "sequence-first": lambda x: x.transpose(0, -2).contiguous().transpose(0, -2),
    "strided": lambda x: _within(x, -1, slice(None, None, 2), 2 * x.shape[-1]),
    "unaligned": lambda x: _within(x, -1, slice(1, -2), x.shape[-1] + 3),
}


def split(width: int, ranks: int, sharding: str = "even") -> list[slice]:
    """Each rank's columns."""
    if sharding not in SHARDINGS:
        raise ValueError(f"sharding is {sharding!r}. It must be one of {SHARDINGS}.")
    if sharding in ("even", "padded"):
        edges = [min(width, rank * math.ceil(width / ranks)) for rank in range(ranks)]
    elif sharding == "empty":  # Every other rank holds nothing, and the last always holds something.
        edges = [width * ((rank + ranks % 2) // 2) // math.ceil(ranks / 2) for rank in range(ranks)]
    else:
        edges = [width * rank**2 // ranks**2 for rank in range(ranks)]
    columns = [slice(start, stop) for start, stop in itertools.pairwise([*edges, width])]
    return columns[::-1] if sharding == "reversed" else columns


class Shards:
    """One vocabulary split over a group, as seen from this rank."""

    def __init__(
        self, vocab_size: int, group: dist.ProcessGroup | None, sharding: str = "even", padding: int = 0
    ) -> None:
        self.vocab_size, self.group = vocab_size, group
        # Enough that one shard of four is all padding.
        self.padding = padding + (vocab_size // 2 + 1 if sharding == "padded" else 0)
        self.columns = split(vocab_size + self.padding, 1 if group is None else group.size(), sharding)
        self.mine = self.columns[0 if group is None else group.rank()]

    def keywords(self, check: bool = True) -> dict[str, Any]:
        """The fewest arguments that describe this rank's shard."""
        in_order = all(a.stop == b.start for a, b in itertools.pairwise(self.columns))
        look_gathered = sum(part.stop - part.start >= self.vocab_size for part in self.columns) > 1
        inferred = self.group is None or (check and in_order and not look_gathered)
        return {
            "group": self.group,
            "vocab_start": None if inferred else self.mine.start,
            "vocab_size": self.vocab_size if self.padding else None,
            "check": check,
        }

    def take(self, whole: Tensor) -> Tensor:
        """A copy of this rank's columns, where padding holds values that would spoil any result."""
        junk = whole.new_tensor([6e4, math.nan, math.inf])[torch.arange(self.padding) % 3]
        padded = torch.cat([whole, junk.expand(*whole.shape[:-1], -1)], -1)
        return padded[..., self.mine].clone(memory_format=torch.contiguous_format)

    def exchange(self, mine: Any) -> list[Any]:
        """What each rank holds, in rank order."""
        return [mine] if len(self.columns) == 1 else gather_or_raise(mine, self.group)

    def join(self, shards: list[Tensor]) -> Tensor:
        """The whole tensor, padding included, from shards in rank order."""
        ranks = sorted(range(len(shards)), key=lambda rank: self.columns[rank].start)
        return torch.cat([shards[rank] for rank in ranks], -1)
