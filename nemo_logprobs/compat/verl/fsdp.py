"""The adapter of the engines that make their outputs from a model's logits: FSDP's, and those like it."""

from __future__ import annotations

import contextlib
import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from verl.utils.tensordict_utils import assign_non_tensor

from ...sampling import IGNORE_INDEX
from ..seams import arguments
from ..transformers.head import after_the_head, find_head
from .scoring import HOST, Scorer, flag

_FUSED_HEADS = (
    "verl.utils.experimental.torch_functional:FusedLinearForPPO.forward",
    "verl.utils.kernel.linear_cross_entropy:linear_cross_entropy",
)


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
        if self.engine_config.strategy == "veomni" and (self.scorer.filters or self.scorer.banned):
            assign_non_tensor(batch, use_fused_kernels=False)  # Its models have a fused head of their own.
        with contextlib.ExitStack() as stack:
            if flag(batch, "use_fused_kernels"):
                HOST.require(*_FUSED_HEADS)
                ours = functools.partial(self._fused_head, batch)
                for path in _FUSED_HEADS:  # verl's patched forwards look up their head each time they run
                    stack.enter_context(mock.patch(path.replace(":", "."), ours))
            return stock(*args, **kwargs)

    def _fused_head(
        self,
        batch: Any,
        hidden_states: Tensor,
        vocab_weights: Tensor,
        input_ids: Tensor,
        temperature: float,
        *_: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """verl passes the weight alone, and under FSDP2 still sharded. So this calls the head itself."""
        model, head = find_head(self.module)
        stated = after_the_head(model)
        softcap, scale = stated.get("softcap"), stated.get("logit_scale")

        def fused(hidden: Tensor) -> dict[str, Tensor]:
            options = {"bias": head.bias, "softcap": softcap, "logit_scale": scale}
            return self.scorer.of_head(hidden, head.weight, input_ids, temperature, batch, **options)

        # Ids are banned by a bias of -inf, which a soft cap would undo.
        if type(head).forward is nn.Linear.forward and not (softcap and self.scorer.banned):
            with mock.patch.object(head, "forward", fused):
                outputs = model.get_output_embeddings()(hidden_states)
        else:
            logits = model.get_output_embeddings()(hidden_states)
            if softcap:
                logits = (logits / softcap).tanh() * softcap
            if scale:
                logits = logits * scale
            outputs = self.scorer.of_logits(logits, input_ids, temperature, batch)
        self._fused_outputs = outputs
        return outputs["log_probs"], outputs.get("entropy")

    def prepare_model_outputs(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        stock = super().prepare_model_outputs  # type: ignore[misc]
        call = arguments(stock, *args, **kwargs)
        output = next(iter(call.arguments.values()))  # torchtitan's is the logits themselves
        output_args, batch = call.arguments["output_args"], call.arguments["micro_batch"]
        scores, self._fused_outputs = self._fused_outputs, None
        if flag(batch, "distillation_only"):  # no logprobs are wanted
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
            flat = value[0] if packed else value[real]
            if packed and "pad_size" in output_args:  # the engines that have Ulysses
                flat = self._gather_and_unpad_packed(flat, output_args["pad_size"])  # type: ignore[attr-defined]
            results[name] = torch.nested.nested_tensor_from_jagged(flat, offsets)
        return results
