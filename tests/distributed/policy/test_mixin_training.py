"""Real models trained through the mixin get the parameter gradients of a single process.

Run under torchrun, this file is the program of the two-node test.
"""

import contextlib
import copy
import os
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron_groups import megatron_groups
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from nemo_logprobs import Sampling, reference
from nemo_logprobs.policy import SamplingLogprobsMixin

VOCAB, FILTERS = 50, {"temperature": 0.7, "top_k": 20, "top_p": 0.9}


class Worker(SamplingLogprobsMixin):
    def __init__(self):
        self.cfg = {"generation": {**FILTERS, "vllm_cfg": {"logprobs_mode": "processed_logprobs"}}}


def make_batch():
    """Ids, a mask, and an upstream gradient."""
    generator = torch.Generator().manual_seed(0)
    ids, upstream = torch.randint(VOCAB, (4, 8), generator=generator), torch.randn(4, 8, generator=generator)
    return ids, torch.arange(8) >= torch.tensor([[1], [3], [2], [5]]), upstream


def backward_by_definition(logits, ids, mask, upstream):
    rows = logits[:, :-1, :VOCAB][mask[:, 1:]]
    reference.token_logprobs(rows, ids[mask], Sampling(**FILTERS)).logprobs.backward(upstream[mask].double())


def assert_same(ours, theirs):
    assert theirs.any()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5 * theirs.abs().max().item())


@contextlib.contextmanager
def gpt_model(tp_size):
    """With the same weights at any size. Megatron asks for a GPU in two places that don't need one."""
    from megatron.core import tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        tensor_model_parallel_size=tp_size,
        use_cpu_initialization=True,
        init_method_std=0.3,
        hidden_dropout=0,
        attention_dropout=0,
    )
    with (
        megatron_groups(tp_size) as group,
        mock.patch("torch.cuda.current_device", lambda: "cpu"),
        mock.patch.object(tensor_parallel.get_cuda_rng_tracker(), "fork", contextlib.nullcontext),
    ):
        torch.manual_seed(0)
        yield (
            GPTModel(config, get_gpt_layer_local_spec(), 64, 8, share_embeddings_and_output_weights=True),
            group,
        )


def train_gpt(_, fused):
    ids, mask, upstream = make_batch()
    inputs = ids, torch.arange(8).expand(4, 8), torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    with gpt_model(1) as (whole, _):
        backward_by_definition(whole(*inputs), ids, mask, upstream)
    with gpt_model(2) as (model, group):
        options = {"token_mask": mask, "group": group, "vocab_size": VOCAB}
        if fused:
            options["weight"], model.post_process = model.shared_embedding_or_output_weight(), False
        given = model(*inputs).transpose(0, 1) if fused else model(*inputs)
        assert given.shape == (4, 8, 16 if fused else 32)
        out = Worker().compute_logprobs(given, ids, **options)
        out.logprobs.backward(upstream)
        for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
            split = [dim for dim in range(ours.dim()) if ours.shape[dim] != theirs.shape[dim]]
            assert_same(ours.grad, theirs.grad.chunk(2, *split)[group.rank()] if split else theirs.grad)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.sample(1)
def test_megatron_gpt_with_a_padded_vocabulary(pool, size, fused):
    pool.run(pool.size, train_gpt, fused)


def train_dtensor_model(_=None, fused=False):
    """Tensor parallelism over pairs of ranks, with a tied head, and FSDP2 across the pairs."""
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    whole = nn.Sequential(
        nn.Embedding(VOCAB, 8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.Linear(8, VOCAB, bias=False)
    )
    whole[4].weight = whole[0].weight
    model, (ids, mask, upstream) = copy.deepcopy(whole), make_batch()
    backward_by_definition(whole(ids), ids, mask, upstream)

    plan = {"0": RowwiseParallel(input_layouts=Replicate()), "1": ColwiseParallel(), "3": RowwiseParallel()}
    plan["4"] = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    parallelize_module(model, mesh["tp"], plan)
    model[4].weight = model[0].weight
    ids, mask, upstream = (x.chunk(mesh["dp"].size())[mesh["dp"].get_local_rank()] for x in make_batch())

    def forward(ids):  # Only here is the weight gathered.
        hidden = nn.Sequential(*list(model)[:4])(ids)
        given, head = (hidden, {"weight": model[4].weight}) if fused else (model[4](hidden), {})
        return Worker().compute_logprobs(given, ids, token_mask=mask, **head).logprobs

    model.forward = forward
    fully_shard(model, mesh=mesh["dp"])(ids).backward(upstream)
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        assert_same(ours.grad.full_tensor(), theirs.grad / mesh["dp"].size())  # FSDP2 takes the mean.


@pytest.mark.sizes(4)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.sample(1)
def test_tensor_parallel_model_under_fsdp2(pool, size, fused):
    pool.run(pool.size, train_dtensor_model, fused)


@pytest.mark.own_processes
@pytest.mark.slow
def test_a_vocabulary_split_over_two_torchrun_nodes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # For the helpers that this file imports.
    with contextlib.ExitStack() as stack:
        nodes = []
        for node in range(2):
            arguments = [*command, f"--node-rank={node}", __file__]
            nodes.append(
                stack.enter_context(subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE))
            )
            stack.callback(nodes[-1].terminate)
        outputs = [node.communicate(timeout=300)[0].decode().strip() for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0]
    assert outputs == ["node 0 agrees", "node 1 agrees"]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train_dtensor_model()
    print(f"node {os.environ['GROUP_RANK']} agrees", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    # A device mesh keeps gloo's threads alive, and one that frees a tensor as Python shuts down aborts it.
    os._exit(0)
