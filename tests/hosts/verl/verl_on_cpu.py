"""Lets verl's workers run on a CPU, on gloo ranks that are forked so as not to import verl again."""

import contextlib
import datetime
import faulthandler
import functools
import gc
import os
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class NoDevice(types.SimpleNamespace):
    """In the place of `torch.cuda`: it has no memory, and does nothing."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: 0


class PlatformCPU(PlatformCUDA):
    device_name = "cpu"
    device_module = NoDevice(mem_get_info=lambda: (0, 0), get_device_name=lambda: "CPU")

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"


set_platform(PlatformCPU())
os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # verl registers its engines under that name


@contextlib.contextmanager
def process_group(folder, rank=0, size=1):
    place = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    place |= {"GLOO_SOCKET_IFNAME": "lo"}
    unpinned = lambda pin_memory: torch.distributed.fsdp.OffloadPolicy()  # noqa: E731
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()}),
        mock.patch("verl.workers.engine.fsdp.transformer_impl.CPUOffloadPolicy", unpinned),
        mock.patch("torch.distributed.fsdp.CPUOffload", lambda offload_params: None),
        mock.patch("torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states"),
        mock.patch("verl.workers.engine_workers.aggressive_empty_cache"),
    ):
        timeout = datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
        try:
            yield
        finally:
            dist.destroy_process_group()


def on_two_ranks(function, folder):
    gc.freeze()  # a rank that collected an earlier test's process group would wait for its threads forever
    try:
        torch.multiprocessing.start_processes(_rank, (function, folder), nprocs=2, start_method="fork")
    finally:
        gc.unfreeze()


def _rank(rank, function, folder):
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)  # never a hang
    with process_group(folder, rank, 2):
        function()


@contextlib.contextmanager
def megatron_without_bridge():
    """verl builds its model with Megatron-Bridge, which needs a GPU. This builds a GPTModel instead."""
    from megatron.core import tensor_parallel
    from verl.workers.engine.megatron import MegatronEngine

    with (
        mock.patch("torch.cuda.current_device", lambda: "cpu"),
        mock.patch("torch.zeros", _on_cpu(torch.zeros)),
        mock.patch("torch.tensor", _on_cpu(torch.tensor)),
        mock.patch.object(tensor_parallel.get_cuda_rng_tracker(), "fork", contextlib.nullcontext),
        mock.patch.multiple(
            MegatronEngine,
            initialize=_build_gpt,
            to=lambda *args, **kwargs: None,
            optimizer_zero_grad=lambda self: self.optimizer.zero_grad(),
            optimizer_step=lambda self: self.optimizer.step() or 0.0,
            lr_scheduler_step=lambda self: 0.0,
        ),
    ):
        yield


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, device=None, **kwargs):
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return make


def _build_gpt(engine):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    engine.tf_config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        tensor_model_parallel_size=engine.engine_config.tensor_model_parallel_size,
        use_cpu_initialization=True,
        init_method_std=0.3,
        hidden_dropout=0,
        attention_dropout=0,
    )
    torch.manual_seed(0)
    model = GPTModel(
        engine.tf_config, get_gpt_layer_local_spec(), engine.model_config.hf_config.vocab_size, 64
    )
    model.register_forward_pre_hook(_with_dense_mask, with_kwargs=True)
    engine.module, engine.optimizer = [model], torch.optim.SGD(model.parameters(), lr=0.05)
    engine.is_value_model = False
    engine._maybe_enable_fused_kernels()


def _with_dense_mask(_model, args, given):
    """verl's mask and packing are in Transformer Engine's form."""
    places = torch.arange(given["input_ids"].shape[1])
    starts = torch.zeros_like(places)
    if packing := given.pop("packed_seq_params", None):
        bounds = packing.cu_seqlens_q_padded
        starts = bounds[torch.bucketize(places, bounds, right=True) - 1]
        given["position_ids"] = (places - starts)[None]
    hidden = (places > places[:, None]) | (places < starts[:, None])
    return args, given | {"attention_mask": hidden[None, None]}
