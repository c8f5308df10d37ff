"""A transformers model and ids in, logprobs out, through the fused head."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...distributed.dtensor import is_dtensor
from ...distributed.exchange import raise_on_all_ranks
from ...policy import SamplingLogprobsMixin
from ...prepare.validation import describe
from ...result import TokenLogprobs
from ...sampling import Sampling
from .forward import run_with_head
from .head import LinearHead

__all__ = ["model_logprobs"]

_NEED_THE_LOGITS = ("labels", "logits_to_keep", "num_logits_to_keep")
_KNOWN_FROM_THE_MODEL = ("weight", "bias", "group", "vocab_start", "reduce_hidden_grad")
_OPTIONS = inspect.getfullargspec(SamplingLogprobsMixin.compute_logprobs).kwonlyargs


def model_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    sampling: Sampling = Sampling(),
    *,
    token_mask: Tensor | None = None,
    model_inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> TokenLogprobs:
    """Each token's logprob under a transformers model, without ever holding the logits.

    The results are [B, S], as the mixin gives them: position s has the logprob of token s, and a sequence's
    first token has 0. The first call on a model checks the fused head against the model's own logits.

    Args:
        model: A causal or vision-language model, as you would call it: with any PEFT, DDP or FSDP wrapper.
        input_ids: [B, S], with no shift.
        sampling: Each number may be a tensor with a value for each sequence.
        token_mask: [B, S], on at the tokens to score. Only their logits are computed.
        model_inputs: The model's other inputs, such as `attention_mask` and `pixel_values`.
        options: For the fused head, such as `entropy`, `kept` and `logits_dtype`. `kept` and `cu_seqlens`
            are as the mixin takes them. `softcap`, `logit_scale` and `vocab_size` replace the model config's.

    Raises:
        ValueError: For a bad argument, or for a head that the fused one can't reproduce.
    """
    with contextlib.ExitStack() as stack:  # or the other ranks would wait in the model's collectives
        for group in _groups(model) if options.get("check", True) else ():
            stack.enter_context(raise_on_all_ranks(group, "model-parallel", input_ids, {}))
        _validate(input_ids, sampling, options)
        inputs = _inputs(input_ids, {} if model_inputs is None else model_inputs)
    names = options.keys() & {"softcap", "logit_scale", "logits_dtype", "vocab_size"}
    overrides = {name: options.pop(name) for name in names}

    def score(head: LinearHead) -> TokenLogprobs:
        if head.hidden.shape[:-1] != input_ids.shape:
            raise ValueError(
                f"{type(model).__name__} gave its head {tuple(head.hidden.shape[:-1])} rows for input_ids of "
                f"the shape {tuple(input_ids.shape)}. A model that adds or drops positions, as prompt tuning "
                "does, is not supported. Use token_logprobs on its logits."
            )
        return SamplingLogprobsMixin().compute_logprobs(
            head.hidden, input_ids, token_mask=token_mask, sampling=sampling, **head.keywords(), **options
        )

    return run_with_head(model, inputs, score, **overrides)


def _groups(model: Any) -> list[ProcessGroup]:
    """Those over which the parameters are sharded now, in the same order on every rank."""
    parameters: Any = model.parameters() if isinstance(model, nn.Module) else ()
    meshes = dict.fromkeys(each.device_mesh for each in parameters if is_dtensor(each))
    groups = dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups())
    return [group for group in groups if group.size() > 1]


def _validate(input_ids: Any, sampling: Any, options: dict[str, Any]) -> None:
    if not isinstance(input_ids, Tensor) or input_ids.dim() != 2:
        raise ValueError(f"input_ids is {describe(input_ids)}. It must be a [batch, sequence] tensor of ids.")
    if not isinstance(sampling, Sampling):
        raise ValueError(f"sampling is {describe(sampling)}. Pass a Sampling, such as Sampling(top_p=0.9).")
    for name in options:
        if name in _KNOWN_FROM_THE_MODEL:
            raise ValueError(f"{name} comes from the model's head. Leave it out.")
        if name not in _OPTIONS:
            raise ValueError(f"{name} is not an option. If it is for the model, put it in model_inputs.")


def _inputs(input_ids: Tensor, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"model_inputs is {describe(given)}. It must be a mapping of the model's keywords.")
    for name in _NEED_THE_LOGITS:
        if given.get(name) is not None:
            raise ValueError(
                f"model_inputs has {name}, but the model's own logits and loss are not computed. Leave it "
                "out, and choose the tokens to score with token_mask."
            )
    if given.get("input_ids", input_ids) is not input_ids:
        raise ValueError("model_inputs has other input_ids than the ones to score. Leave them out of it.")
    ids = None if given.get("inputs_embeds") is not None else input_ids
    return {"use_cache": False, **given, "input_ids": ids}
