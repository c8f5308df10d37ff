"""Tokens that the head lists one by one, so that a sparse product can take the place of a dense one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.contract import Kernels
from ...kernels.ragged import Listing
from ...kernels.state import Scores, fields


class Listed(NamedTuple):
    """Some of this rank's tokens, with a number for each. The tensors have one shape, and may be expanded."""

    row: Tensor  # int32
    column: Tensor  # int32, with -1 in an empty slot
    value: Tensor  # its logit, or its gradient
    teacher_value: Tensor | None = None

    @classmethod
    def of_tiles(cls, listing: Listing, *values: Tensor) -> Listed:
        return cls(listing.row.int()[:, None].expand_as(listing.columns), listing.columns, *values)

    @classmethod
    def cat(cls, parts: Sequence[Listed]) -> Listed | None:
        """Flat."""
        if len(parts) == 1 and parts[0].row.dim() == 1:
            return parts[0]
        joined: list[Any] = [
            None if each[0] is None else torch.cat([part.flatten() for part in each])
            for each in zip(*parts, strict=True)
        ]
        return cls(*joined) if parts else None

    def count(self) -> Tensor:  # type: ignore[override]
        return (self.column >= 0).sum()

    def compact(self, count: int) -> Listed:
        """Without the empty slots, given `count()`."""
        slots = torch.nonzero_static(self.column.flatten() >= 0, size=count)[:, 0]
        taken: list[Any] = [None if each is None else each.take(slots) for each in self]
        return Listed(*taken)


def list_kept(kernels: Kernels, scores: Scores, room: int) -> tuple[Tensor, Tensor] | None:
    """The rows and columns of the kept tokens, in `room` slots. It doesn't wait for the device.

    So tokens may have been left out: they were if `num_kept` adds up to more than `room`. Where the host can
    see that at once, the result is None.
    """
    sizes = scores.results.num_kept
    ends = sizes.cumsum(0)
    if kernels.host_readable(ends):
        if ends[-1] > room:
            return None
        room = int(ends[-1])
    columns = ends.new_full((room,), -1, dtype=torch.int32)
    kernels.list_kept(scores.state, ends - sizes, columns)
    return torch.searchsorted(ends[:-1], torch.arange(room, device=ends.device), right=True), columns


def with_targets(row: Tensor, column: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The same with each row's target once, since an outside target has a gradient too."""
    target = fields(state).target.int()
    every_row = torch.arange(len(target), device=row.device)
    return torch.cat([row, every_row]), torch.cat([column.masked_fill(column == target[row], -1), target])
