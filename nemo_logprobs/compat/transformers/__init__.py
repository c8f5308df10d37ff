"""A transformers model and ids in, logprobs out, through the fused head."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import reprlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map_only

from ...config.values import EDITS
from ...distributed.dtensor import is_dtensor
from ...distributed.exchange import raise_on_all_ranks
from ...kept import KeptSets
from ...policy import SamplingLogprobsMixin
from ...prepare.validation import describe
from ...result import TokenLogprobs, _pytree
from ...sampling import IGNORE_INDEX, OFF, Sampling, is_integer
from .forward import run_with_head
from .head import find_head
from .layout import Batch, lay_out

__all__ = ["model_logprobs"]

_NEED_THE_LOGITS = ("labels", "logits_to_keep", "num_logits_to_keep")
_KNOWN_FROM_THE_MODEL = ("weight", "bias", "group", "vocab_start", "reduce_hidden_grad")
_DESCRIBE_THE_HEAD = ("softcap", "logit_scale", "logits_dtype", "vocab_size")
_NEED_FUSION = ("softcap", "logit_scale", "sample_grad_below")
_NOT_CAUSAL = ("cpmant",)  # though AutoModelForCausalLM loads them
_PROCESSORS = (*EDITS, "stop_token_ids", "eos_token_id")
_OPTIONS = (*inspect.getfullargspec(SamplingLogprobsMixin.compute_logprobs).kwonlyargs, *_PROCESSORS)


@_pytree
@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelLogprobs(TokenLogprobs):
    """`aux_loss` is the model's own, such as a router's balancing loss, before its coefficient."""

    aux_loss: Tensor | None = None


def model_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    sampling: Sampling = Sampling(),
    *,
    token_mask: Tensor | None = None,
    model_inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> ModelLogprobs:
    """Each token's logprob under a transformers model, without ever holding the logits.

    The results are [B, S], as the mixin gives them: position s has the logprob of token s, and a sample's
    first token has 0. Padded or packed, each sample is scored as if it were alone. The first call on a model
    checks the fused head against the model's own logits, and scores those instead if they differ.

    Args:
        model: A causal or vision-language model, as you would call it: with any PEFT, DDP or FSDP wrapper.
        input_ids: [B, S], with no shift.
        sampling: Each number may be a tensor with a value for each sequence.
        token_mask: On at the tokens to score: [B, S], or [B, R] for the last R columns.
        model_inputs: The model's other inputs, such as `attention_mask` and `pixel_values`.
        options: For the fused head, such as `entropy`, `kept` and `sample_grad_below`; `cu_seqlens`, for
            packed samples; and vLLM's logits processors, such as `repetition_penalty`. `softcap`,
            `logit_scale` and `vocab_size` replace the model config's.

    Raises:
        ValueError: For a bad argument.
    """
    with contextlib.ExitStack() as stack:  # or the other ranks would wait in the model's collectives
        for group in _groups(model) if options.get("check", True) else ():
            stack.enter_context(raise_on_all_ranks(group, "model-parallel", input_ids, {}))
        _validate(input_ids, sampling, token_mask, options)
        _require_causal(model)
        inputs = _inputs(input_ids, {} if model_inputs is None else model_inputs)
        token_mask = _whole_mask(token_mask, input_ids, inputs.get("attention_mask"))
    need_fusion = [name for name in _NEED_FUSION if options.get(name) is not None]
    overrides = _take(options, _DESCRIBE_THE_HEAD)
    worker = SamplingLogprobsMixin()
    if processors := _take(options, _PROCESSORS):
        worker.cfg = {"generation": processors | {"engine_kind": "v1"}}
        if token_mask is None:
            token_mask = torch.ones_like(input_ids, dtype=torch.bool)

    batch = lay_out(model, input_ids, inputs, options.get("cu_seqlens"))
    arguments = options | {"input_ids": input_ids, "token_mask": token_mask, "sampling": sampling}
    arguments = _without_padding(arguments, batch)
    is_flattened = batch.bounds is not None and options.get("cu_seqlens") is None
    if is_flattened:
        arguments = _as_one_row(arguments) | {"cu_seqlens": batch.bounds}

    def score(rows: Tensor, **head: Any) -> TokenLogprobs:
        if rows.shape[:-1] != batch.shape:
            raise ValueError(
                f"{type(model).__name__} gave its head {tuple(rows.shape[:-1])} rows for input_ids of the "
                f"shape {batch.shape}. A model that adds or drops positions, as prompt tuning does, is not "
                "supported. Use token_logprobs on its logits."
            )
        rows = batch.restore(rows)
        if "weight" not in head:  # The model's own logits need no scratch memory.
            head["max_scratch_bytes"] = None
        if not is_flattened:
            return worker.compute_logprobs(rows, **arguments | head)
        scores = worker.compute_logprobs(rows.flatten(0, 1)[None], **arguments | head)
        return tree_map_only(Tensor, lambda each: each.view(input_ids.shape), scores)

    scores, output = run_with_head(model, batch.inputs, score, overrides, need_fusion)
    aux_loss = getattr(output, "aux_loss", None)
    return ModelLogprobs(**vars(scores), aux_loss=aux_loss if isinstance(aux_loss, Tensor) else None)


def _take(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Removes these options, and returns those of them that are set."""
    values = {name: options.pop(name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _without_padding(arguments: dict[str, Any], batch: Batch) -> dict[str, Any]:
    """The mixin's arguments, so that no token is predicted from padding, and no penalty counts padding."""
    if batch.real is None or batch.has_context is None:
        return arguments
    ids, given, kept = arguments["input_ids"], arguments["token_mask"], arguments.get("kept")
    given = torch.ones_like(batch.real) if given is None else given.to(ids.device)
    mask = given.masked_fill(~batch.has_context, 0)
    if isinstance(kept, KeptSets) and len(kept) != ids.numel() and len(kept) == given.count_nonzero():
        kept = kept[batch.has_context[given != 0]]
    # Padding that the caller asks for stays: it may be an end of text that shares the pad's id.
    ids = ids.long().where(batch.real | (mask != 0), IGNORE_INDEX)
    return arguments | {"input_ids": ids, "token_mask": mask, "kept": kept}


def _as_one_row(arguments: dict[str, Any]) -> dict[str, Any]:
    """The mixin takes packed samples in a batch of one."""
    shape, sampling = arguments["input_ids"].shape, arguments["sampling"]
    settings: dict[str, Any] = {}
    for name in OFF:
        value = getattr(sampling, name)
        if isinstance(value, Tensor) and value.shape in (shape, (shape[0],), (shape[0], 1)):
            settings[name] = value.reshape(shape[0], -1).expand(shape).reshape(1, -1)
    rows = {name: arguments[name].reshape(1, -1) for name in ("input_ids", "token_mask")}
    return arguments | rows | {"sampling": dataclasses.replace(sampling, **settings)}


def _groups(model: Any) -> list[ProcessGroup]:
    """Those over which the parameters are sharded now, in the same order on every rank."""
    parameters: Any = model.parameters() if isinstance(model, nn.Module) else ()
    meshes = dict.fromkeys(each.device_mesh for each in parameters if is_dtensor(each))
    groups = dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups())
    return [group for group in groups if group.size() > 1]


def _validate(input_ids: Any, sampling: Any, token_mask: Any, options: dict[str, Any]) -> None:
    if not isinstance(input_ids, Tensor) or input_ids.dim() != 2 or not is_integer(input_ids.dtype):
        raise ValueError(f"input_ids is {describe(input_ids)}. It must be a [batch, sequence] tensor of ids.")
    if not isinstance(sampling, Sampling):
        raise ValueError(f"sampling is {describe(sampling)}. Pass a Sampling, such as Sampling(top_p=0.9).")
    for name in options:
        if name in _KNOWN_FROM_THE_MODEL:
            raise ValueError(f"{name} comes from the model's head. Leave it out.")
        if name in OFF:
            raise ValueError(f"{name} is not an option. Pass sampling=Sampling({name}=...).")
        if name in _PROCESSORS and name != "repetition_penalty" and options[name] and token_mask is None:
            raise ValueError(
                f"{name} depends on where each output starts. Pass token_mask, with 1 at the sampled tokens."
            )
        if name not in _OPTIONS:
            raise ValueError(f"{name} is not an option. If it is for the model, put it in model_inputs.")


def _require_causal(model: nn.Module) -> None:
    inner, _ = find_head(model)
    if inner.config.model_type in _NOT_CAUSAL:
        raise ValueError(
            f"{type(inner).__name__} ({inner.config.model_type}) lets each token see the later ones, so one "
            "forward pass doesn't give the logprobs that it samples with. Score it a token at a time."
        )


def _whole_mask(mask: Any, input_ids: Tensor, attention_mask: Any) -> Tensor | None:
    """[B, S], from a mask that may cover only the last columns, as one over the completions does."""
    if mask is None or (isinstance(mask, Tensor) and mask.shape == input_ids.shape):
        return mask
    rows, columns = input_ids.shape
    if not isinstance(mask, Tensor) or mask.dim() != 2 or len(mask) != rows or mask.shape[1] > columns:
        raise ValueError(
            f"token_mask is {describe(mask)}. It must be shaped like input_ids, {(rows, columns)}, or cover "
            "their last columns."
        )
    whole = nn.functional.pad(mask, (columns - mask.shape[1], 0))
    has_padding = getattr(attention_mask, "shape", None) == input_ids.shape
    if has_padding and (whole.to(attention_mask.device).bool() & ~attention_mask.bool()).any():
        raise ValueError(
            f"token_mask has {mask.shape[1]} columns, which are taken for the last of input_ids, but there "
            "it marks padding. Pass a mask that is shaped like input_ids."
        )
    return whole


def _inputs(input_ids: Tensor, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"model_inputs is {describe(given)}. It must be a mapping of the model's keywords.")
    for name in _NEED_THE_LOGITS:
        if given.get(name) is not None:
            raise ValueError(
                f"model_inputs has {name}, but the model's own logits and loss are not computed. Leave it "
                "out, and choose the tokens to score with token_mask."
            )
    for name in (*OFF, *_PROCESSORS, "cu_seqlens"):
        if given.get(name) is not None:
            remedy = f"sampling=Sampling({name}=...)" if name in OFF else f"{name}= to model_logprobs itself"
            raise ValueError(f"model_inputs has {name}, which the model would ignore. Pass {remedy}.")
    positions = given.get("position_ids")
    if positions is not None and not _fits(positions, input_ids):
        raise ValueError(
            f"position_ids is {describe(positions)}. It must have a position for each of input_ids, "
            f"{tuple(input_ids.shape)}."
        )
    if given.get("cu_seq_lens_q") is not None:
        _validate_boundaries(given["cu_seq_lens_q"], input_ids)
    if given.get("input_ids", input_ids) is not input_ids:
        raise ValueError("model_inputs has other input_ids than the ones to score. Leave them out of it.")
    ids = None if given.get("inputs_embeds") is not None else input_ids
    inputs = {"use_cache": False, **given, "input_ids": ids}
    if "return_dict" in inputs:  # A tuple would not say which of its items is aux_loss.
        inputs["return_dict"] = True
    return inputs


def _validate_boundaries(cu_seq_lens_q: Any, input_ids: Tensor) -> None:
    """The mixin checks `cu_seqlens`, but never sees these. Tokens after the last one are padding."""
    bounds = torch.as_tensor(cu_seq_lens_q).flatten().tolist()
    row_starts = range(0, input_ids.numel(), max(input_ids.shape[1], 1))
    rises = all(isinstance(each, int) for each in bounds) and bounds == sorted(bounds)
    if not (rises and bounds[:1] == [0] and bounds[-1] <= input_ids.numel() and {*row_starts} <= {*bounds}):
        raise ValueError(
            f"cu_seq_lens_q is {reprlib.repr(bounds)}, for input_ids of the shape {tuple(input_ids.shape)}. "
            "It must rise from 0, count any padding, and hold the start of each row. For a padded batch, "
            "pass attention_mask alone."
        )


def _fits(positions: Any, input_ids: Tensor) -> bool:
    rows, columns = input_ids.shape
    return isinstance(positions, Tensor) and positions.shape[-2:] in (
        (rows, columns),
        (1, columns),
        (columns,),
    )
