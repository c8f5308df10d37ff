"""The subclass of `GRPOTrainer`, whose KL term is in the loss."""

from __future__ import annotations

from typing import Any

import torch
import trl
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .head import Scores
from .stock_head import HOST
from .trainer import OVERRIDDEN, SamplerTrainer

HOST.require(*(f"trl:GRPOTrainer.{name}" for name in (*OVERRIDDEN, "_compute_loss")))


class GRPOTrainer(SamplerTrainer, trl.GRPOTrainer):
    """`trl.GRPOTrainer`, whose old and current logprobs are of the distribution that it samples from.

    The KL and the entropy stay as TRL defines them. It takes the same arguments, and logs `mismatch_metrics`
    under "mismatch/".
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._refuse_what_cannot_match()
        self._scored: list[tuple[Tensor, Scores]] | None = None  # while generating: what TRL got, and ours
        self._turns: Tensor | None = None  # while generating: the tool mask, if the sampler needs it
        self._loss_inputs: dict[str, Any] | None = None  # while computing the loss
        self._uncalled = {"_generate_and_score_completions", "_compute_loss"}  # the KL term needs both
        self._reference_was_read = False

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self.beta and self._uncalled:
            raise ValueError(
                f"{type(self).__name__} replaces {' and '.join(sorted(self._uncalled))} without calling "
                "super(), so its KL term compares filtered logprobs with unfiltered ones. Derive it from "
                "trl.GRPOTrainer, and train with `class Trainer(GRPOTrainer, Yours)`."
            )
        loss_is_trls = super()._compute_loss.__func__ is trl.GRPOTrainer._compute_loss
        if self.beta and loss_is_trls and not self._reference_was_read:
            raise HOST.error("Expected that its loss reads the reference's logprobs after it scores")
        return loss

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        batch, self._loss_inputs = self._loss_inputs, None  # The loss's first call scores the policy.
        turns = self._turns
        if batch is not None and self._sampler.counts_by_turn:
            turns = batch.get("tool_mask")
        (logprobs, *others), scores = self._score(model, turns, *args, **kwargs)
        if self._scored is not None:
            self._scored.append((logprobs, scores))
        if batch is not None:
            logprobs = _sampled_only(logprobs, scores, batch)
            if batch.get("ref_per_token_logps") is not None:
                self._move_reference(batch["ref_per_token_logps"], logprobs, scores)
            if "old_per_token_logps" not in batch:  # the weights are still those that sampled
                self._observe(batch, scores)
        return logprobs, *others

    def _move_reference(self, reference: Tensor, logprobs: Tensor, scores: Scores) -> None:
        """TRL's KL is a function of (reference - logprobs). Make that what it is without the filters.

        It holds in value and in gradient. The change is in place, as the loss may hold the tensor already.
        """
        reference.copy_(logprobs + (reference - scores.for_kl))
        if reference.requires_grad and not self._reference_was_read:
            reference.register_hook(lambda _: setattr(self, "_reference_was_read", True))

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        """TRL scores the old policy before it returns a batch, so this is the place to learn the turns."""
        result = super()._generate(*args, **kwargs)
        if self._scored is not None and self._sampler.counts_by_turn and result[2] is not None:
            self._turns = pad_sequence([torch.tensor(mask) for mask in result[2]], batch_first=True)
        return result

    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._uncalled.discard("_generate_and_score_completions")
        scored: list[tuple[Tensor, Scores]] = []
        self._scored = scored
        try:
            batch = self._generate_batch(*args, **kwargs)
            self._refuse_what_cannot_match()
            if "tool_mask" in batch:
                self._check_turns(batch)
        finally:
            self._scored = self._turns = None

        # One method scores both policies, and under LoRA with one model. The batch says which was which.
        ours = {id(logprobs): scores for logprobs, scores in scored}
        reference, old = batch.get("ref_per_token_logps"), batch.get("old_per_token_logps")
        if any(logprobs is not None and id(logprobs) not in ours for logprobs in (reference, old)):
            raise HOST.error("Expected that its batch holds the logprobs just as they were scored")
        if reference is not None:
            batch["ref_per_token_logps"] = ours[id(reference)].for_kl
        if old is not None:
            batch["old_per_token_logps"] = _sampled_only(old, ours[id(old)], batch)
            self._observe(batch, ours[id(old)])
        return batch

    def _compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        self._uncalled.discard("_compute_loss")
        self._loss_inputs = batch = dict(inputs)  # a copy, since TRL uses the batch again
        if batch.get("ref_per_token_logps") is not None:
            batch["ref_per_token_logps"] = batch["ref_per_token_logps"].clone()
        try:
            return super()._compute_loss(model, batch, *args, **kwargs)
        finally:
            self._loss_inputs = None

    def _refuse_what_cannot_match(self) -> None:
        uses_engines_logprobs = self.use_vllm and (
            self.args.vllm_importance_sampling_correction or self.args.off_policy_mask_threshold is not None
        )
        if uses_engines_logprobs and not self._sampler.reports_drawn:
            raise ValueError(
                f"The vLLM server returns {self._sampler.origin['logprobs_mode']}, which are not of the "
                "distribution that it samples from, so the loss would compare two different distributions. "
                "Restart it with --logprobs-mode processed_logprobs, or turn off "
                "vllm_importance_sampling_correction and off_policy_mask_threshold."
            )
        if self.tools and self._sampler.penalises_padding:
            raise ValueError(
                "This version of transformers applies repetition_penalty to left padding, which differs at "
                "each turn of a completion with tool calls. Upgrade transformers, or sample without it."
            )

    def _check_turns(self, batch: dict[str, Any]) -> None:
        if not self._sampler.counts_by_turn:
            return
        present = batch["completion_mask"].bool()
        turns = self._turns
        if turns is not None:
            width = turns.shape[1]
            differs = turns.to(present.device) != batch["tool_mask"][:, :width]
            if not (differs & present[:, :width]).any():
                return
        raise HOST.error("Expected that the third result of its _generate is the batch's tool mask")


def _sampled_only(logprobs: Tensor, scores: Scores, batch: dict[str, Any]) -> Tensor:
    """A tool's tokens may be ones that the sampler forbids, and TRL would multiply their -inf by 0."""
    if "tool_mask" not in batch:
        return logprobs
    return logprobs.where(batch["tool_mask"].bool(), scores.unfiltered)
