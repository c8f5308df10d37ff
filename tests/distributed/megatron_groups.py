"""Megatron's process groups, for the length of a `with` block."""

import contextlib

import torch.distributed as dist


@contextlib.contextmanager
def megatron_groups(tp_size):
    """Gives the tensor-parallel one. Megatron 0.16 frees no group, and each has a thread that polls."""
    from megatron.core import parallel_state

    groups = dist.distributed_c10d._world.pg_map
    before = set(groups)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=tp_size, create_gloo_process_groups=False
    )
    made = [group for group in groups if group not in before]
    try:
        yield parallel_state.get_tensor_model_parallel_group()
    finally:
        parallel_state.destroy_model_parallel()
        for group in made:
            if group in groups:  # 0.21 frees its own
                dist.destroy_process_group(group)
