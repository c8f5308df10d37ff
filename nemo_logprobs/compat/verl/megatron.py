"""The adapter of verl's Megatron engine."""

from __future__ import annotations

from typing import Any
from unittest import mock

import torch
from megatron.core import parallel_state
from torch import Tensor

from ..seams import arguments
from .scoring import HOST, Scorer

_FUSED_HEAD = "verl.models.mcore.model_forward_fused:linear_cross_entropy"


class Scoring:
    """Scores each tensor-parallel rank's own columns of the logits, or its own rows of the head."""

    scorer: Scorer
    engine_config: Any
    tf_config: Any

    def _lm_head_logits_processor(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        stock = super()._lm_head_logits_processor  # type: ignore[misc]
        call = arguments(stock, *args, **kwargs)
        given = call.arguments
        logits, temperature = given["logits"], given["temperature"]
        if given["distillation_only"]:  # no logprobs are wanted
            return stock(*args, **kwargs)
        results = {}
        if given["distillation_use_topk"]:  # its loss is of the whole distribution
            given.update(distillation_only=True, calculate_entropy=False, calculate_sum_pi_squared=False)
            given.update(logits=logits.clone(), temperature=temperature.clone())  # verl overwrites both
            results = stock(*call.args, **call.kwargs)
        group = parallel_state.get_tensor_model_parallel_group()
        return results | self.scorer.of_logits(logits, given["label"], temperature, given["batch"], group)

    def forward_step(self, batch_iter: Any, *args: Any, **kwargs: Any) -> Any:
        stock = super().forward_step  # type: ignore[misc]
        if not self.engine_config.use_fused_kernels:
            return stock(batch_iter, *args, **kwargs)
        HOST.require(_FUSED_HEAD)
        batch = next(batch_iter)
        names: list[str] = []

        def fused_head(hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, *_: Any) -> Any:
            outputs = self.scorer.of_head(
                hidden.transpose(0, 1),  # [1, T, H]
                weight,
                labels,
                temperature,
                batch,
                group=parallel_state.get_tensor_model_parallel_group(),
                # Megatron-Bridge has the cap in the output layer, which verl's fused forward never calls.
                softcap=getattr(self.tf_config, "final_logit_softcapping", None) or None,
                reduce_hidden_grad=not self.tf_config.sequence_parallel,  # or else verl's gather does
            )
            # verl unpacks only two outputs, but keeps their last dimension. So all of ours travel as one.
            names.extend(outputs)
            stacked = torch.stack(list(outputs.values()), -1)
            return stacked, stacked.detach()

        with mock.patch(_FUSED_HEAD.replace(":", "."), fused_head):
            output, postprocess = stock(iter([batch]), *args, **kwargs)
        if names:  # the pipeline's last stage
            values, offsets = output["log_probs"].values(), output["log_probs"].offsets()
            for name, column in zip(names, values.unbind(1), strict=True):
                output[name] = torch.nested.nested_tensor_from_jagged(column.contiguous(), offsets)
        return output, postprocess
