"""Two ranks, under each way that TRL has to spread a model over them. All must train as DDP does."""

import os
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from trl_runs import FILTERS, build, logged

from nemo_logprobs.compat.trl import GRPOTrainer
from nemo_logprobs.distributed import launch
from nemo_logprobs.rollouts import read_rollouts

FSDP = {"transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"], "cpu_ram_efficient_loading": False}
ZERO_3 = {"stage": 3, "stage3_param_persistence_threshold": 0}  # or it would keep so small a head whole
DEEPSPEED = {"zero_optimization": ZERO_3, "zero_allow_untested_optimizer": True}
DEEPSPEED |= {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
WAYS = {
    "ddp": {},
    "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2, **FSDP}},
    "fsdp1": {"fsdp": True, "fsdp_config": {"version": 1, "sync_module_states": False, **FSDP}},
    "zero3": {"deepspeed": DEEPSPEED},
}


def _shard_on_a_cpu_too(state, *args, stock=AcceleratorState.__init__, **kwargs):
    """FSDP and DeepSpeed run on a CPU, but accelerate chooses them only on an accelerator."""
    stock(state, *args, **kwargs)
    if kwargs.get("fsdp_plugin") is not None:
        state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, kwargs["fsdp_plugin"]
    elif kwargs.get("deepspeed_plugin") is not None:
        state.distributed_type, state.deepspeed_plugins = (
            DistributedType.DEEPSPEED,
            kwargs["deepspeed_plugin"],
        )
        kwargs["deepspeed_plugin"].select(_from_accelerator_state=True)
    PartialState._shared_state["distributed_type"] = state.distributed_type
    state.device = PartialState._shared_state["device"] = torch.device("cpu")  # FSDP1 refuses "cpu:0"


def _train_on_a_rank(_device, model, folder, ways):
    rank = str(torch.distributed.get_rank())  # accelerate reads these, as torchrun would set them
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    results, head_sizes = {}, {}
    for way in ways:
        with mock.patch.object(AcceleratorState, "__init__", _shard_on_a_cpu_too):
            ours = build(
                GRPOTrainer, model, folder, rollout_func=None, ddp_backend="gloo", **WAYS[way], **FILTERS
            )
            ours.dump_next_batch(folder / f"{way}.jsonl")
            ours.train()
        head = ours.model.lm_head.weight
        results[way] = {name: logged(ours, name) for name in ("kl", "loss", "mismatch/kept_mass")}
        head_sizes[way] = (head.to_local() if way == "fsdp2" else head).numel()
    return results, head_sizes


@pytest.mark.parametrize("ways", ["fsdp2 fsdp1", pytest.param("zero3", marks=pytest.mark.deepspeed)])
def test_a_sharded_model_trains_as_a_replicated_one_does(model, tmp_path, ways):
    results, head_sizes = launch.run(_train_on_a_rank, model, tmp_path, ["ddp", *ways.split()], ranks=2)
    replicated = results["ddp"]
    assert replicated["kl"][0] == 0 < min(replicated["kl"][1:])
    for way in ways.split():
        assert head_sizes[way] < head_sizes["ddp"]
        torch.testing.assert_close(results[way], replicated, atol=1e-5, rtol=1e-4)
    for name in results:
        rollouts = list(read_rollouts(tmp_path / f"{name}.jsonl"))
        assert len(rollouts) == 8  # more than one rank has
        for one in rollouts:
            assert one.trainer_logprobs == pytest.approx(one.logprobs, abs=1e-4)
