"""From DTensors to this rank's plain tensors, and back."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    if type(value) is Tensor or not isinstance(value, Tensor):
        return False
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if a DTensor exists
    return module is not None and isinstance(value, module.DTensor)


def moved(value: Any, placements: Any) -> Any:
    """`redistribute`, unless it is a no-op, whose backward fails on a 2-D mesh in torch 2.7."""
    return value if value.placements == tuple(placements) else value.redistribute(placements=placements)


class Layout:
    """Where the rows and the vocabulary of DTensor logits lie on their mesh."""

    def __init__(self, logits: DTensor) -> None:
        from torch.distributed.tensor import Replicate, Shard

        self.logits, self.mesh = logits, logits.device_mesh
        self.group: dist.ProcessGroup | None = None
        self.start = 0
        self.row_placements = list(logits.placements)
        for dim, placement in enumerate(logits.placements):
            if placement.is_partial():
                raise ValueError(
                    f"The logits are {logits.placements}, and a Partial tensor holds terms of a sum, not "
                    "logits. Redistribute them to Shard(-1) or Replicate() first."
                )
            if getattr(placement, "dim", None) not in (-1, logits.ndim - 1):
                continue
            self.row_placements[dim] = Replicate()
            if self.mesh.size(dim) == 1:
                continue
            if self.group is not None or type(placement) is not Shard:
                raise ValueError(
                    f"The logits are {logits.placements}, which splits the vocabulary over more than one "
                    "mesh dimension. Redistribute them so that a single one has Shard(-1)."
                )
            self.group = self.mesh.get_group(dim)
            chunk = -(-logits.shape[-1] // self.mesh.size(dim))
            self.start = min(chunk * self.group.rank(), logits.shape[-1])

    def local_rows(self, name: str, value: Any) -> Any:
        """This rank's rows of a per-row DTensor. Any other value is taken to be local already."""
        if not is_dtensor(value):
            return value
        rows = self.logits.shape[:-1] + (value.shape[-1:] if name == "ids" else ())
        if value.device_mesh != self.mesh:
            raise ValueError(
                f"{name} is on the mesh {value.device_mesh}, and the logits on {self.mesh}. Put it on "
                "theirs, or pass this rank's rows as a plain tensor."
            )
        if not (value.shape == rows if name in ("targets", "ids", "mask") else broadcasts(value.shape, rows)):
            raise ValueError(
                f"{name} has the shape {tuple(value.shape)}, but the logits' rows need {tuple(rows)}. "
                "Give one for each row."
            )
        expanded: Any = value.expand(rows)
        return expanded.redistribute(self.mesh, self.row_placements).to_local()

    def row_numbers(self) -> Tensor:
        """The global, row-major numbers of this rank's rows. It takes no collective."""
        from torch.distributed.tensor import Replicate

        rows = self.logits.shape[:-1]
        every = torch.arange(rows.numel(), device=self.logits.device).view(rows)
        return self.local_rows("rows", self._whole(every, [Replicate()] * self.mesh.ndim, rows)).flatten()

    def like_targets(self, local: Tensor, targets: DTensor) -> Tensor:
        return moved(self._whole(local, self.row_placements, targets.shape), targets.placements)

    def like_logits(self, local: Tensor) -> Tensor:
        return self._whole(local, self.logits.placements, self.logits.shape)

    def _whole(self, local: Tensor, placements: Any, shape: torch.Size) -> DTensor:
        from torch.distributed.tensor import DTensor

        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, self.mesh, placements, shape=shape, stride=stride)


def broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    return len(shape) <= len(to) and all(shape[i] == 1 or shape[i] == to[i] for i in range(-len(shape), 0))
