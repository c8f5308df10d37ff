"""The adapter of the engines that make their outputs from a model's logits: FSDP's, and those like it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from verl.utils.tensordict_utils import assign_non_tensor

from ...api import gather_logprobs
from ...sampling import IGNORE_INDEX, Sampling
from ..seams import arguments
from ..transformers.head import after_the_head, find_head
from .scoring import HOST, Scorer, flag, is_left_to_verl

# verl's patched forwards look up their head each time that they run. From 0.10 they all call one function.
_FUSED_MODULE = "verl.models.transformers.fused_lm_head"
_FUSED_HEADS_IN_0_9 = (
    "verl.utils.experimental.torch_functional:FusedLinearForPPO.forward",
    "verl.utils.kernel.linear_cross_entropy:linear_cross_entropy",
)


def _fused_heads(ours: Callable[[Tensor, Tensor, float], Any]) -> dict[str, Callable[..., Any]]:
    """By the path of each of verl's fused heads, `ours` with that one's parameters."""

    def of_module(lm_head: Any, hidden_states: Any, labels: Any, temperature: Any, *_: Any, **__: Any) -> Any:
        return ours(hidden_states, labels, temperature)

    def of_weight(hidden_states: Any, vocab_weights: Any, input_ids: Any, temperature: Any, *_: Any) -> Any:
        return ours(hidden_states, input_ids, temperature)

    if importlib.util.find_spec(_FUSED_MODULE):
        return {f"{_FUSED_MODULE}:fused_lm_head_forward": of_module}
    return dict.fromkeys(_FUSED_HEADS_IN_0_9, staticmethod(of_weight))


class Scoring:
    """Scores the model's logits, or with `use_fused_kernels` its hidden states."""

    scorer: Scorer
    module: Any
    engine_config: Any
    _fused_outputs: dict[str, Tensor] | None = None

    def forward_step(self, *args: Any, **kwargs: Any) -> Any:
        stock = super().forward_step  # type: ignore[misc]
        batch = arguments(stock, *args, **kwargs).arguments["micro_batch"]
        self._fused_outputs = None
        if is_left_to_verl(batch):
            return stock(*args, **kwargs)
        if self.engine_config.strategy == "veomni" and (self.scorer.filters or self.scorer.banned):
            assign_non_tensor(batch, use_fused_kernels=False)  # Its models have a fused head of their own.
        with contextlib.ExitStack() as stack:
            if flag(batch, "use_fused_kernels"):
                for path, ours in _fused_heads(functools.partial(self._fused_head, batch)).items():
                    HOST.require(path)
                    stack.enter_context(mock.patch(path.replace(":", "."), ours))
            return stock(*args, **kwargs)

    def _fused_head(
        self, batch: Any, hidden: Tensor, labels: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor | None]:
        """It calls the model's head, so that FSDP gathers the weight."""
        model, head = find_head(self.module)
        stated = after_the_head(model)
        softcap, scale = stated.get("softcap"), stated.get("logit_scale")

        def fused(hidden: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            options = {"bias": head.bias, "softcap": softcap, "logit_scale": scale}
            return self.scorer.of_head(hidden, head.weight, labels, temperature, batch, **options)

        # Ids are banned by a bias of -inf, which a soft cap would undo.
        if type(head).forward is nn.Linear.forward and not (softcap and self.scorer.banned):
            with mock.patch.object(head, "forward", fused):
                logprobs, outputs = model.get_output_embeddings()(hidden)
        else:
            logits = model.get_output_embeddings()(hidden)
            if softcap:
                logits = (logits / softcap).tanh() * softcap
            if scale:
                logits = logits * scale
            if labels.dim() == logits.dim():  # as in `of_head`
                top_k = gather_logprobs(logits, labels[..., 1:].long(), Sampling(temperature=temperature))
                outputs = self.scorer.of_logits(logits.clone(), labels[..., 0], temperature, batch)
                logprobs = torch.cat([outputs["log_probs"][..., None], top_k], -1)
            else:
                outputs = self.scorer.of_logits(logits, labels, temperature, batch)
                logprobs = outputs["log_probs"]
        self._fused_outputs = outputs
        return logprobs, outputs.get("entropy")

    def prepare_model_outputs(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        stock = super().prepare_model_outputs  # type: ignore[misc]
        call = arguments(stock, *args, **kwargs)
        output = next(iter(call.arguments.values()))  # torchtitan's is the logits themselves
        output_args, batch = call.arguments["output_args"], call.arguments["micro_batch"]
        scores, self._fused_outputs = self._fused_outputs, None
        if is_left_to_verl(batch):
            return stock(*args, **kwargs)
        if flag(batch, "use_fused_kernels") and scores is None:
            if not self.scorer.filters:
                return stock(*args, **kwargs)
            raise RuntimeError(
                "The model's forward did not go through one of verl's fused heads, so the sampler's filters "
                "were not applied. Set actor_rollout_ref.model.use_fused_kernels=False."
            )

        results = {}
        if flag(batch, "distillation_use_topk"):  # its loss is of the whole distribution
            only = call.arguments["micro_batch"] = batch.copy()
            assign_non_tensor(only, distillation_only=True, calculate_entropy=False)
            assign_non_tensor(only, calculate_sum_pi_squared=False)
            results = stock(*call.args, **call.kwargs)

        offsets, packed = batch["input_ids"].offsets(), flag(batch, "use_remove_padding", True)
        if "labels" in output_args:  # torchtitan
            targets, temperature = output_args["labels"].flatten(), batch["temperature"]
        elif packed:
            targets, temperature = (
                output_args["input_ids_rmpad_rolled"],
                output_args["temperature_rmpad"][None],
            )
        else:
            targets, temperature = output_args["input_ids_rmpad_rolled"], output_args["temperature"][:, None]
        if packed:  # [1, this rank's part of the pack]
            targets = targets[None]
        else:  # [B, S], padded on the right
            lengths = offsets.diff()
            real = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
            targets = targets.new_full(real.shape, IGNORE_INDEX).masked_scatter(real, targets)

        if scores is None:
            logits = getattr(output, "logits", output)
            if results:  # verl's distillation may have saved them for backward
                logits = logits.clone()
            scores = self.scorer.of_logits(logits, targets, temperature, batch)
        for name, value in scores.items():
            flat = self._whole_pack(value[0], output_args) if packed else value[real]
            results[name] = torch.nested.nested_tensor_from_jagged(flat, offsets)
        return results

    def _whole_pack(self: Any, part: Tensor, output_args: dict[str, Any]) -> Tensor:
        """From this rank's part of a padded pack to all of its tokens."""
        if "padded_seq_len" in output_args:  # torchtitan, from verl 0.10
            if self.parallel_dims.cp_enabled:
                part = self._gather_context_parallel(part, output_args["padded_seq_len"])
            return part[: len(part) - output_args["pad_size"]]
        if "pad_size" in output_args:  # the engines that have Ulysses
            return self._gather_and_unpad_packed(part, output_args["pad_size"])
        return part
