"""Lets NeMo RL's workers run with no GPU, and no loggers. Ray calls `prepare` in each process."""

import importlib.machinery
import sys
import typing
from typing import Any
from unittest import mock

import ray
import torch
import torch.distributed as dist
import typing_extensions


class Mocks:
    """The last finder of `sys.meta_path`. It mocks what NeMo RL, and no other package, imports in vain."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        frame: Any = sys._getframe(1)
        while "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        # Without the second, the v1 worker loads its model with transformers.
        is_mocked = not name.startswith(("nemo_rl", "nemo_automodel._transformers"))
        if frame.f_globals["__name__"].startswith("nemo_rl.") and is_mocked:
            return importlib.machinery.ModuleSpec(name, typing.cast(Any, Mocks), is_package=True)
        return None

    @staticmethod
    def create_module(spec: Any) -> Any:
        return mock.MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    @staticmethod
    def exec_module(module: Any) -> None:
        pass


def _on_cpu(value: Any) -> Any:
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_cuda else value


class CudaIsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        kwargs = {name: _on_cpu(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return function(*map(_on_cpu, args), **kwargs)


def prepare() -> None:
    sys.meta_path.append(Mocks)
    sys.modules["torch.utils.tensorboard"] = mock.MagicMock()
    init_group, init_mesh = dist.init_process_group, dist.device_mesh.init_device_mesh

    def start_worker(**_: Any) -> None:
        CudaIsCpu().__enter__()  # It lasts for this thread, in which Ray goes on to call the worker.
        init_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    replacements = {
        "typing.TypedDict": typing_extensions.TypedDict,  # pydantic needs that one before Python 3.12
        "torch.distributed.init_process_group": start_worker,
        "torch.distributed.device_mesh.init_device_mesh": lambda _, *a, **k: init_mesh("cpu", *a, **k),
        "torch.cuda.current_device": lambda: "cpu",
        "torch.cuda.get_device_name": lambda: "CPU",
        "torch.cuda.synchronize": lambda: None,
        "torch.cuda.nvtx.range_push": lambda name: None,
        "torch.cuda.nvtx.range_pop": lambda: None,
    }
    for path, replacement in replacements.items():
        mock.patch(path, replacement).start()
    mock.patch.object(ray, "get_gpu_ids", lambda: [0]).start()
