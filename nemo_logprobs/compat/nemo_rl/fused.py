"""NeMo RL's fused loss, `use_fused_linear_logprobs`, with the temperature and the filters.

Its `GPTModel.forward` returns logprobs in place of logits, and is not told the sampling parameters. So the
step around it puts them in a context variable, where the head finds them.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...distributed.exchange import raise_on_all_ranks
from ...policy.sequence import context_group
from ...prepare.arguments import vocabulary_group
from ...prepare.validation import describe
from ...sampling import Sampling
from ..seams import arguments
from .common import TrainingSamplingParams, as_sampling, engine_in
from .logprobs import get_next_token_logprobs_from_logits
from .scoring import score

UNFILTERED = "nemo_logprobs_unfiltered"  # the attribute of a step's output that holds the KL term's logprobs


@dataclasses.dataclass
class Step:
    """One microbatch's forward pass."""

    sampling_params: Any = None
    sample_grad_below: float | None = None
    has_kl_term: bool = False
    softcap: float | None = None
    gives_logits: bool = True  # not if the head is fused, nor on a pipeline's earlier stages
    unfiltered: Tensor | None = None


_step: contextvars.ContextVar[Step] = contextvars.ContextVar("step")


def from_parallel_hidden_states_to_logprobs(
    tensor_parallel_hidden_states: Tensor,
    output_weight_layer: Tensor,
    runtime_gather_output: bool | None,
    target: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
    tp_group: ProcessGroup | None,
    inference_only: bool = False,
    cp_group: ProcessGroup | None = None,
    chunk_size: int | None = None,
    *,
    sampling_params: TrainingSamplingParams | None = None,
) -> Tensor:
    """For [S / TP, B, H] hidden states, or [S, B, H] without sequence parallelism, and a [V / TP, H] weight.

    There are no logits for the caller to temper, so this function does apply `sampling_params.temperature`.
    As in NeMo RL, `runtime_gather_output` is not used.
    """
    hidden, weight, step = tensor_parallel_hidden_states, output_weight_layer, _step.get(Step())
    params = step.sampling_params if sampling_params is None else sampling_params
    group = vocabulary_group(tp_group, None)
    must_match = {"the hidden states": describe(hidden), "target": describe(target)}
    with raise_on_all_ranks(group, "vocabulary", hidden, must_match):
        _validate(hidden, weight, target, vocab_end_index - vocab_start_index, group, cp_group)
        filters = as_sampling(params, None, None)
    sampling = dataclasses.replace(
        filters, temperature=filters.temperature * getattr(params, "temperature", 1.0)
    )

    with torch.set_grad_enabled(torch.is_grad_enabled() and not inference_only):
        if len(hidden) != target.shape[1]:
            hidden = _GatherSequence.apply(hidden, group)
        logprobs, unfiltered = score(
            hidden.transpose(0, 1),
            target,
            sampling,
            engine_in(params),
            unfiltered=step.has_kl_term and _filters(filters),
            weight=weight,
            softcap=step.softcap,
            sample_grad_below=step.sample_grad_below,
            group=tp_group,
            vocab_start=vocab_start_index,
        )
    step.gives_logits = False
    if unfiltered is not None:
        step.unfiltered = unfiltered[:, 1:]
    return logprobs[:, 1:].contiguous()


def in_a_step(forward: Callable[..., Any], new_step: Callable[[Any], Step]) -> Callable[..., Any]:
    """Wraps the Megatron worker's `forward_with_post_processing_fn`."""

    @functools.wraps(forward)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        given = arguments(forward, *args, **kwargs).arguments
        loss_fn = getattr(given["post_processing_fn"], "loss_fn", None)
        model = given["model"]
        while hasattr(model, "module"):  # Megatron's DDP and Float16Module
            model = model.module
        step = new_step(given["sampling_params"])
        step.has_kl_term = getattr(loss_fn, "reference_policy_kl_penalty", 0) != 0
        step.gives_logits = getattr(model, "post_process", True)
        # Megatron-Bridge has the cap in the output layer, which NeMo RL's fused forward never calls.
        step.softcap = getattr(getattr(model, "config", None), "final_logit_softcapping", None) or None
        token = _step.set(step)
        try:
            results = forward(*args, **kwargs)
        finally:
            _step.reset(token)
        if step.unfiltered is not None:
            setattr(results[0], UNFILTERED, step.unfiltered)
        return results

    return wrapped


def only_for_logits(temper: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps `apply_temperature_scaling`, which the step calls on whatever the model returned."""

    @functools.wraps(temper)
    def wrapped(*args: Any, **kwargs: Any) -> Tensor:
        call = arguments(temper, *args, **kwargs)
        if not _step.get(Step()).gives_logits:
            call.arguments["sampling_params"] = None
        return temper(*call.args, **call.kwargs)

    return wrapped


@functools.wraps(get_next_token_logprobs_from_logits)
def next_token_logprobs(input_ids: Tensor, next_token_logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # The loss also calls it on a fused output, for the KL term.
    unfiltered = getattr(next_token_logits, UNFILTERED, None)
    if unfiltered is not None:
        return unfiltered[:, : input_ids.shape[1] - 1]
    return get_next_token_logprobs_from_logits(input_ids, next_token_logits, *args, **kwargs)


def _filters(sampling: Sampling) -> bool:
    return sampling.top_k not in (None, 0) or sampling.top_p not in (None, 1)


def _validate(hidden: Any, weight: Any, target: Any, width: int, group: Any, cp_group: Any) -> None:
    if context_group(cp_group, None) is not None:
        raise ValueError(
            "Context parallelism is not supported for the fused loss. Turn use_fused_linear_logprobs off."
        )
    if not isinstance(weight, Tensor) or weight.shape[:1] != (width,):
        raise ValueError(
            f"output_weight_layer is {describe(weight)}, for a shard of {width} ids. There must be a row for "
            "each. Pass its own shard, or correct vocab_end_index."
        )
    ranks = 1 if group is None else group.size()
    fits = isinstance(hidden, Tensor) and hidden.dim() == 3 and isinstance(target, Tensor)
    if not fits or target.shape not in [(hidden.shape[1], len(hidden) * parts) for parts in (1, ranks)]:
        raise ValueError(
            f"The hidden states are {describe(hidden)}, and target is {describe(target)}. For [B, S] "
            f"targets they must be [S, B, H], or [S / {ranks}, B, H] under sequence parallelism."
        )


class _GatherSequence(torch.autograd.Function):
    """The head sums the hidden states' gradient over the group, so backward only takes this rank's part."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        whole = hidden.new_empty(group.size(), *hidden.shape)
        dist.all_gather(list(whole), hidden.contiguous(), group=group)
        return whole.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.chunk(ctx.group.size())[ctx.group.rank()], None
