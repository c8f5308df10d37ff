"""A small hard case that a backend must get right, once for each device and dtype, before it is trusted."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from . import kernels, ops
from .cutoff import Plan
from .kernels.contract import Kernels
from .kernels.state import Outputs
from .shard import Shard

PLAN = Plan(
    top_k=True,
    top_p=True,
    min_p=False,
    keep_top_k_ties=True,
    keep_top_p_ties=False,
    min_p_last=False,
    include_outside=True,
    entropy=True,
    unfiltered=True,
)
PLANS = (PLAN, PLAN._replace(entropy=False, unfiltered=False))  # only the second skips dead blocks
GPU_WIDTH, CPU_WIDTH = 140_003, 2_501  # the first spans every warp of a program; the interpreter has none


@functools.cache
def failure(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the backend can't be trusted here, if it can't. This is local: no collective is involved."""
    if not kernels.load(backend).checks_itself:
        return None
    for plan in PLANS:
        # Activation checkpointing, for one, would see operations that its second pass doesn't repeat.
        with _disable_current_modes(), torch.no_grad():
            expected = _results(kernels.load("torch"), device, dtype, plan)
            try:
                found = _results(kernels.load(backend), device, dtype, plan)
            except torch.OutOfMemoryError:  # no verdict on the kernels, so none may be cached
                raise
            except Exception as error:
                return f"its kernels don't compile or run ({type(error).__name__}: {error})"
        for name, value in found.items():
            rtol = 1e-6 + (torch.finfo(dtype).eps if name == "gradient" else 0)
            if not torch.allclose(value, expected[name], rtol=rtol, atol=1e-5, equal_nan=True):
                return f"its {name} on a test case is {value}, where the torch backend has {expected[name]}"
    return None


def _results(
    backend: type[Kernels], device: torch.device, dtype: torch.dtype, plan: Plan
) -> dict[str, Tensor]:
    """Rows that start off a vector's boundary, with padding, -inf, cut ties and an outside target.

    The likely tokens are scattered among dead blocks. Each weighs so much that rounding can't move a cutoff.
    """
    generator, width = torch.Generator().manual_seed(0), CPU_WIDTH if device.type == "cpu" else GPU_WIDTH
    logits = (torch.randn((3, width), generator=generator, dtype=torch.float32, device="cpu") * 4).round() / 4
    logits -= 20
    logits[:, ::197] += 20
    logits[0, 1::3], logits[:, -2:], logits[2, 77] = -math.inf, math.nan, math.nan
    targets = torch.tensor([int(logits[0, :-2].argmax()), int(logits[1, :-2].argmin()), 0], device=device)
    settings = [[0.7, 12, 0.83, 0], [1.5, 0, 0.91, 0], [1, 0, 1, 0]]
    logits, shard = logits.to(device, dtype), Shard(0, width - 2, None)

    table = torch.tensor(settings, dtype=torch.float64, device=device)
    results = ops.forward(backend(logits, shard), targets, table, plan, dense=False)
    saved = results[-ops.SAVED :]
    upstream = [
        torch.full((3,), value, dtype=torch.float32, device=device) if plan.entropy or value == 1 else None
        for value in (1, -0.5, 0.25, 0.7)
    ]
    gradient = ops.backward(
        backend(logits, shard, saved[0]), saved, upstream, dense=False, inplace=not plan.entropy
    )
    named = {**dict(zip(Outputs._fields, results, strict=False)), "gradient": gradient}
    return {
        name: value.cpu().double() for name, value in named.items() if plan.entropy or "entropy" not in name
    }
