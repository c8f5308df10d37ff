"""The subclass of `RLOOTrainer`, whose KL term is in the reward."""

from __future__ import annotations

from typing import Any

import torch
import trl

from .head import Scores
from .stock_head import HOST
from .trainer import OVERRIDDEN, SamplerTrainer

HOST.require(*(f"trl:RLOOTrainer.{name}" for name in OVERRIDDEN))


class RLOOTrainer(SamplerTrainer, trl.RLOOTrainer):
    """`trl.RLOOTrainer`, whose old and current logprobs are of the distribution that it samples from.

    The KL penalty and the entropy stay as TRL defines them. It takes the same arguments, and the fused
    head's `sample_grad_below`.
    """

    _scored: list[Scores] | None = None  # while generating
    _has_generated = False

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        if self.beta and not self._has_generated:
            raise ValueError(
                f"{type(self).__name__} replaces _generate_and_score_completions without calling super(), so "
                "its KL penalty compares filtered logprobs. Derive it from trl.RLOOTrainer, and train with "
                "`class Trainer(RLOOTrainer, Yours)`."
            )
        return loss

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        (logprobs, *others), scores = self._score(model, None, False, *args, **kwargs)
        if self._scored is not None:  # These go into the reward, so TRL gets what it would have computed.
            self._scored.append(scores)
            logprobs = scores.for_kl
        return logprobs, *others

    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._has_generated = True
        scored: list[Scores] = []
        self._scored = scored
        try:
            batch = self._generate_batch(*args, **kwargs)
        finally:
            self._scored = None

        # The policy's logprobs also went into the ratio's denominator, summed over each sequence.
        mask = batch["completion_mask"]
        for scores in scored:
            if torch.allclose((scores.for_kl * mask).sum(1), batch["old_logps"], equal_nan=True):
                batch["old_logps"] = (scores.logprobs * mask).sum(1)
                self._observe(batch, scores)
                return batch
        raise HOST.error("Expected that its batch's old_logps are the sums of the logprobs that it scored")
