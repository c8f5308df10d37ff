"""The adapter of verl's Megatron engine."""

from __future__ import annotations

from typing import Any
from unittest import mock

import torch
from megatron.core import parallel_state
from torch import Tensor
from verl.utils.tensordict_utils import assign_non_tensor

from ..seams import arguments
from .scoring import HOST, Scorer, is_left_to_verl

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
        if is_left_to_verl(given["batch"]):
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
        batch = next(batch_iter)
        if is_left_to_verl(batch):
            return stock(iter([batch]), *args, **kwargs)
        HOST.require(_FUSED_HEAD)
        names: list[str] = []

        def fused_head(
            hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, *_: Any, **options: Any
        ) -> tuple[Tensor, Tensor]:
            # verl leaves the sum over ranks to Liger's head, and in 0.9 to any head unless it gathered.
            if "impl_backend" in options:
                reduce_hidden_grad = options["impl_backend"] == "liger"
            else:
                reduce_hidden_grad = not self.tf_config.sequence_parallel
            logprobs, outputs = self.scorer.of_head(
                hidden.reshape(*labels.shape[:2], -1),  # one pack, as [T, 1, H] or [1, T, H]
                weight,
                labels,
                temperature,
                batch,
                group=parallel_state.get_tensor_model_parallel_group(),
                # Megatron-Bridge has the cap in the output layer, which verl's fused forward never calls.
                softcap=getattr(self.tf_config, "final_logit_softcapping", None) or None,
                reduce_hidden_grad=reduce_hidden_grad,
            )
            names.extend(outputs)
            return logprobs, torch.stack(list(outputs.values()), -1)

        # verl unpacks only two outputs, but keeps their last dimension. So all of ours travel as the entropy.
        with_entropy = batch.copy()
        assign_non_tensor(with_entropy, calculate_entropy=True)
        with mock.patch(_FUSED_HEAD.replace(":", "."), fused_head):
            output, postprocess = stock(iter([with_entropy]), *args, **kwargs)
        if names:  # the pipeline's last stage
            stacked = output.pop("entropy")
            for name, column in zip(names, stacked.values().unbind(1), strict=True):
                output[name] = torch.nested.nested_tensor_from_jagged(column.contiguous(), stacked.offsets())
        return output, postprocess
