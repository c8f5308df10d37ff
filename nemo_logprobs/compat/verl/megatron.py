"""The adapter of verl's Megatron engine."""

from __future__ import annotations

import functools
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from ...api import token_logprobs
from ...sampling import Sampling
from .scoring import HOST, EngineScoring, has_filter


class Scoring(EngineScoring):
    """Scores each tensor-parallel rank's own columns of the logits."""

    @staticmethod
    def check(engine: Any, sampling: Sampling) -> None:
        HOST.check(
            {
                "verl.workers.engine.megatron:MegatronEngineWithLMHead._lm_head_logits_processor": (
                    "self, logits, label, temperature, calculate_sum_pi_squared, calculate_entropy, "
                    "distillation_use_topk, distillation_only, logits_processor_func, batch, data_format"
                )
            }
        )
        if engine.engine_config.use_fused_kernels and has_filter(sampling):
            raise ValueError(
                "verl's fused kernels for Megatron cannot apply top_k or top_p. Set "
                "actor_rollout_ref.model.use_fused_kernels=False."
            )

    def _lm_head_logits_processor(
        self, logits: Tensor, label: Tensor, temperature: Tensor, **options: Any
    ) -> dict[str, Tensor]:
        stock = super()._lm_head_logits_processor  # type: ignore[misc]
        if options["distillation_only"]:  # no logprobs are wanted
            return stock(logits, label, temperature, **options)
        results = {}
        if options["distillation_use_topk"]:  # its loss is of the whole distribution
            only = {"distillation_only": True, "calculate_entropy": False, "calculate_sum_pi_squared": False}
            # verl overwrites both tensors.
            results = stock(logits.clone(), label, temperature.clone(), **options | only)
        group = parallel_state.get_tensor_model_parallel_group()
        score = functools.partial(token_logprobs, logits, label, group=group, inplace_backward=True)
        width = logits.shape[-1] * group.size()
        return results | self.scorer.outputs(score, width, temperature, options["batch"])
