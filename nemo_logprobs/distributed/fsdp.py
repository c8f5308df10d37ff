"""Tells a weight that FSDP2 has sharded from a tensor-parallel one. Both are DTensors with Shard(0)."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any


def is_sharded_by_fsdp(weight: Any) -> bool:
    """Whether this DTensor shares its memory with a parameter that `fully_shard` split over several ranks."""
    storage = weight._local_tensor.untyped_storage()
    return any(
        parameter.sharded_param._local_tensor.untyped_storage() is storage
        and getattr(parameter.mesh_info, "shard_mesh_size", 1) > 1
        for parameter in _managed_parameters()
    )


def _managed_parameters() -> Iterator[Any]:
    """FSDP2 leaves no mark on a parameter, so this reads torch's table of the modules that it manages."""
    registry = sys.modules.get("torch.distributed._composable_state")
    for module in list(getattr(registry, "_module_state_mapping", ())):
        state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
        # Older versions of torch have one group for each module.
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group in filter(None, groups):
            yield from group.fsdp_params
