"""What NeMo RL's functions share: its sampling parameters, its shards and its gradients' scale."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...prepare.arguments import vocabulary_group
from ...sampling import Sampling
from .engine import Engine


@dataclasses.dataclass
class TrainingSamplingParams:
    """The filters. `temperature` is for the worker, which divides by it. NeMo RL's own class works too."""

    top_k: int | None = None
    top_p: float = 1.0
    temperature: float = 1.0


@dataclasses.dataclass
class EngineParams(TrainingSamplingParams):
    """What `install` passes on in place of NeMo RL's parameters."""

    engine: Engine = dataclasses.field(default_factory=Engine)


def engine_in(params: Any) -> Engine:
    """Called directly, the functions keep NeMo RL's own conventions."""
    return params.engine if isinstance(params, EngineParams) else Engine(outside="-inf")


def with_engine(params: Any, engine: Engine) -> EngineParams:
    """NeMo RL passes None for the KL term. Like the reference policy, that has the processors."""
    if params is None:
        return EngineParams(engine=engine)
    return EngineParams(params.top_k, params.top_p, getattr(params, "temperature", 1.0), engine)


@dataclasses.dataclass(frozen=True)
class VocabShard:
    logits: Tensor
    start: int
    end: int
    group: ProcessGroup | None
    inference_only: bool

    @property
    def ranks(self) -> ProcessGroup | None:
        return vocabulary_group(self.group, None)

    def length(self, cp: ProcessGroup | None) -> int:
        """The sequence's length over all context-parallel ranks, or 0 for logits that `align` will refuse."""
        rows = self.logits.shape[1] if isinstance(self.logits, Tensor) and self.logits.dim() == 3 else 0
        return rows * (1 if cp is None else cp.size())

    def validate(self) -> None:
        shape = tuple(getattr(self.logits, "shape", ()))
        if shape[-1:] != (self.end - self.start,):
            raise ValueError(
                f"The logits have the shape {shape}, for the ids from {self.start} to {self.end}. "
                "There must be a column for each. Pass its own shard, or correct vocab_end_index."
            )

    @property
    def scored(self) -> Tensor:
        detach = self.inference_only and isinstance(self.logits, Tensor)
        return self.logits.detach() if detach else self.logits


def as_sampling(params: Any, top_k: Any, top_p: Any) -> Sampling:
    if params is not None:
        if top_k is not None or top_p is not None:
            raise ValueError(
                f"Both sampling_params ({params}) and top_k={top_k}, top_p={top_p} were given. Pass only one."
            )
        if not (hasattr(params, "top_k") and hasattr(params, "top_p")):
            raise ValueError(
                f"sampling_params is {params!r}. Pass a TrainingSamplingParams, or top_k= and top_p=."
            )
        top_k, top_p = params.top_k, params.top_p
    if isinstance(top_k, int) and top_k < 0:
        top_k = None
    return dataclasses.replace(engine_in(params).rules, top_k=top_k, top_p=top_p)


class SumGradient(torch.autograd.Function):
    """NeMo RL's Megatron loss divides by the context-parallel size, and counts on this sum to undo it."""

    @staticmethod
    def forward(ctx: Any, logprobs: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.group = group
        return logprobs.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if ctx.group is not None:
            grad = grad.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(grad, group=ctx.group)
        return grad, None
