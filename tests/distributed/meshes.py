"""Device meshes, and tensors spread over them."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from nemo_logprobs import Sampling
from nemo_logprobs.conformance import Case

SAMPLING = Sampling(temperature=0.8, top_k=4, top_p=0.9)


GRIDS = {
    "batch-vocab": (Shard(0), Shard(2)),
    "vocab-sequence": (Shard(2), Shard(1)),
    "replicas-vocab": (Replicate(), Shard(2)),
    "batch-sequence": (Shard(0), Shard(1)),
}


@functools.cache
def make_mesh(group, device, ndim):
    """A grid needs `group` to be the whole world."""
    if ndim == 1:
        return DeviceMesh.from_group(group, device)
    inner = group.size() if group.size() % 2 else 2
    return init_device_mesh(device, (group.size() // inner, inner))


def make_case(vocab_size):
    generator = torch.Generator().manual_seed(vocab_size)
    logits = (2 * torch.randn(3, 2, vocab_size, generator=generator)).round()
    targets = logits.topk(3).indices[..., 2].clone()
    targets[1, 0] = -100
    return Case("dtensor", logits, targets, SAMPLING), generator


def spread(whole, mesh, placements):
    """Each rank keeps its own part, with no collective."""
    return distribute_tensor(whole.to(mesh.device_type), mesh, placements, src_data_rank=None)


def of_rows(placements):
    return tuple(Replicate() if p in (Shard(2), Shard(-1)) else p for p in placements)


@functools.cache
def grid(cp_size):
    """Four ranks as a mesh. A larger world makes several."""
    shape = dist.get_world_size() // 4, cp_size, 4 // cp_size
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "cp", "tp"))["cp", "tp"]
    return mesh, mesh.get_group("cp"), mesh.get_group("tp")


def zigzag(x, group):
    """This rank's part of each sequence, after padding."""
    padding = x.new_zeros(len(x), -x.shape[1] % (2 * group.size()), *x.shape[2:])
    pieces = torch.cat([x, padding], 1).chunk(2 * group.size(), 1)
    return torch.cat([pieces[group.rank()], pieces[-1 - group.rank()]], 1)
