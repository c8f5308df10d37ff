"""The adapter of verl's FSDP engine."""

from __future__ import annotations

import contextlib
import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from verl.utils.tensordict_utils import assign_non_tensor

from ...api import linear_token_logprobs, token_logprobs
from ...sampling import IGNORE_INDEX, Sampling
from ..transformers.head import adapters, after_the_head, find_head
from .scoring import HOST, EngineScoring, flag, has_filter

_ENGINE = "verl.workers.engine.fsdp:FSDPEngineWithLMHead"
_FUSED_HEADS = {
    "verl.utils.experimental.torch_functional:FusedLinearForPPO.forward": (
        "self, hidden_states, vocab_weights, input_ids, temperature"
    ),
    "verl.utils.kernel.linear_cross_entropy:linear_cross_entropy": None,
}


class Scoring(EngineScoring):
    """Scores the model's logits, or with `use_fused_kernels` its hidden states."""

    _batch: Any  # the micro-batch in hand
    _fused_outputs: dict[str, Tensor]

    @staticmethod
    def check(engine: Any, sampling: Sampling) -> None:
        HOST.check(
            {
                f"{_ENGINE}.forward_step": "self, micro_batch, loss_function, forward_only",
                f"{_ENGINE}.prepare_model_outputs": (
                    "self, output, output_args, micro_batch, logits_processor_func"
                ),
                f"{_ENGINE}._gather_and_unpad_packed": "self, tensor, pad_size",
                **(_FUSED_HEADS if engine.engine_config.use_fused_kernels else {}),
            }
        )

    def forward_step(self, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        self._batch, self._fused_outputs = micro_batch, {}
        if flag(micro_batch, "use_fused_kernels") and has_filter(self.scorer.sampling):
            _require_bare_head(self.module)  # type: ignore[attr-defined]
        with contextlib.ExitStack() as stack:
            # verl's patched forwards look up their fused head each time that they run.
            for path in _FUSED_HEADS if flag(micro_batch, "use_fused_kernels") else ():
                stack.enter_context(mock.patch(path.replace(":", "."), self._fused_head))
            return super().forward_step(micro_batch, loss_function, forward_only)  # type: ignore[misc]

    def _fused_head(
        self, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float, *_: Any
    ) -> tuple[Tensor, Tensor | None]:
        score = functools.partial(linear_token_logprobs, hidden_states, vocab_weights, input_ids)
        self._fused_outputs = self.scorer.outputs(score, len(vocab_weights), temperature, self._batch)
        return self._fused_outputs["log_probs"], self._fused_outputs.get("entropy")

    def prepare_model_outputs(
        self, output: Any, output_args: dict[str, Any], micro_batch: Any, logits_processor_func: Any
    ) -> dict[str, Tensor]:
        stock = functools.partial(super().prepare_model_outputs, output, output_args)  # type: ignore[misc]
        if flag(micro_batch, "distillation_only"):  # no logprobs are wanted
            return stock(micro_batch, logits_processor_func)
        results = {}
        if distils := flag(micro_batch, "distillation_use_topk"):  # its loss is of the whole distribution
            only = micro_batch.copy()
            assign_non_tensor(only, distillation_only=True, calculate_entropy=False)
            assign_non_tensor(only, calculate_sum_pi_squared=False)
            results = stock(only, logits_processor_func)

        offsets, targets = micro_batch["input_ids"].offsets(), output_args["input_ids_rmpad_rolled"]
        if packed := flag(micro_batch, "use_remove_padding", True):  # [1, this rank's part of the pack]
            targets, temperature = targets[None], output_args["temperature_rmpad"][None]
        else:  # [B, S], padded on the right
            lengths = offsets.diff()
            real = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
            targets = targets.new_full(real.shape, IGNORE_INDEX).masked_scatter(real, targets)
            temperature = output_args["temperature"][:, None]

        if not flag(micro_batch, "use_fused_kernels"):
            score = functools.partial(token_logprobs, output.logits, targets, inplace_backward=not distils)
            scores = self.scorer.outputs(score, output.logits.shape[-1], temperature, micro_batch)
        elif scores := self._fused_outputs:
            self._fused_outputs = {}
        else:
            raise RuntimeError(
                "The model's forward did not go through one of verl's fused heads, so the sampler's filters "
                "were not applied. Set actor_rollout_ref.model.use_fused_kernels=False."
            )

        unpack = self._gather_and_unpad_packed  # type: ignore[attr-defined]
        for name, value in scores.items():
            flat = unpack(value[0], output_args["pad_size"]) if packed else value[real]
            results[name] = torch.nested.nested_tensor_from_jagged(flat, offsets)
        return results


def _require_bare_head(module: Any) -> None:
    """verl hands its fused heads `lm_head.weight` and nothing else."""
    model, head = find_head(module)
    stated = after_the_head(model)
    parts = {
        "soft cap": "softcap" in stated,
        "scale": stated.get("logit_scale", 1) != 1,
        "bias": getattr(head, "bias", None) is not None,
        "adapter": bool(adapters(head)),
    }
    if left_out := [name for name, present in parts.items() if present]:
        raise ValueError(
            f"verl's fused kernels leave out the {' and '.join(left_out)} of {type(model).__name__}'s head, "
            "so its logits would not be the sampler's. Set actor_rollout_ref.model.use_fused_kernels=False."
        )
