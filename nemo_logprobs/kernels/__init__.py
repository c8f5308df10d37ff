"""The backends, and which of them serves a call. Each loads on first use."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import warnings

import torch

from .contract import Kernels

__all__: list[str] = []

BACKENDS = {
    "torch": ("torch", "TorchKernels"),
    "triton": ("triton", "TritonKernels"),
    "numba": ("numba", "NumbaKernels"),
}
FASTEST = {"cpu": "numba", "cuda": "triton"}


def for_logits(name: str | None, logits: torch.Tensor) -> type[Kernels]:
    return load(choose(name, logits.device.type, logits.dtype))


@functools.cache
def load(name: str) -> type[Kernels]:
    module, kernels = BACKENDS[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), kernels)


@functools.cache
def choose(name: str | None, device_type: str, dtype: torch.dtype) -> str:
    """The backend to use: `name` if it can serve, or for None the fastest one that is installed."""
    if name is None:
        fastest = FASTEST.get(device_type, "torch")
        if device_type == "cpu" and importlib.util.find_spec(fastest) is None:  # torch alone is a fair choice
            return "torch"
        try:
            return choose(fastest, device_type, dtype)
        except ValueError as error:
            warnings.warn(f"nemo_logprobs is using its slower torch backend. {error}", RuntimeWarning, 2)
            return "torch"
    try:
        kernels = load(name)
    except ImportError as error:
        raise ValueError(
            f"The {name} backend doesn't load ({error}). Install the '{name}' extra, or pass backend='torch'."
        ) from error
    kernels.require_device(device_type)
    return name if dtype in kernels.dtypes else "torch"
