"""The subclass of `GRPOTrainer`, whose KL term is in the loss."""

from __future__ import annotations

import warnings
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

    The KL and the entropy stay as TRL defines them. It takes the same arguments, and the fused head's
    `sample_grad_below`. It logs `mismatch_metrics` under "mismatch/".
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._refuse_what_cannot_match()
        if self._compares_raw and self.accelerator.is_main_process:
            warnings.warn(
                "The vLLM server returns raw logprobs, so the importance-sampling correction and the "
                "off-policy mask compare them with the trainer's raw ones, at the cost of another pass of "
                "the LM head. For the ratio of the draws themselves, restart it with "
                "--logprobs-mode processed_logprobs.",
                stacklevel=2,
            )
        self._scored: list[tuple[Tensor, Scores]] | None = None  # while generating: what TRL got, and ours
        self._turns: Tensor | None = None  # while generating: the tool mask, if the sampler needs it
        self._loss_inputs: dict[str, Any] | None = None  # while computing the loss
        self._uncalled = {"_generate_and_score_completions", "_compute_loss"}
        self._reference_was_read = False

    @property
    def _needs_engines_logprobs(self) -> bool:
        masks = self.args.off_policy_mask_threshold is not None
        return self.use_vllm and (self.args.vllm_importance_sampling_correction or masks)

    @property
    def _compares_raw(self) -> bool:
        return self._needs_engines_logprobs and not self._sampler.reports_drawn

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self._uncalled and (self.beta or self._compares_raw):
            raise ValueError(
                f"{type(self).__name__} replaces {' and '.join(sorted(self._uncalled))} without calling "
                "super(), so its loss compares the logprobs of different distributions. Derive it from "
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
        is_generating = self._scored is not None
        is_on_policy = batch is not None and "old_per_token_logps" not in batch  # these weights sampled it
        raw = self._compares_raw and (is_on_policy or is_generating) and model is not self.ref_model
        (logprobs, *others), scores = self._score(model, turns, raw, *args, **kwargs)
        if self._scored is not None:  # An older TRL takes its ratio to the engine's logprobs from these.
            logprobs = scores.as_reported
            self._scored.append((logprobs, scores))
        if batch is not None:
            logprobs = _sampled_only(logprobs, scores, batch)
            if batch.get("ref_per_token_logps") is not None:
                self._move_reference(batch["ref_per_token_logps"], logprobs, scores)
            if is_on_policy:
                self._observe(batch, scores)
                self._move_engines_logprobs(batch, scores)
        return logprobs, *others

    def _move_engines_logprobs(self, batch: dict[str, Any], scores: Scores) -> None:
        """Makes raw logprobs as far from our old ones as they were from our raw ones, in place."""
        if self._compares_raw and "sampling_per_token_logps" in batch:
            old = _sampled_only(scores.logprobs, scores, batch).detach()
            batch["sampling_per_token_logps"] += old - scores.as_reported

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
            scores = ours[id(old)]
            batch["old_per_token_logps"] = _sampled_only(scores.logprobs, scores, batch)
            self._observe(batch, scores)
            self._move_engines_logprobs(batch, scores)
        return batch

    def _compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        self._uncalled.discard("_compute_loss")
        self._loss_inputs = batch = dict(inputs)  # a copy, since TRL uses the batch again
        for moved in ("ref_per_token_logps", "sampling_per_token_logps"):
            if batch.get(moved) is not None:
                batch[moved] = batch[moved].clone()
        try:
            return super()._compute_loss(model, batch, *args, **kwargs)
        finally:
            self._loss_inputs = None

    def _refuse_what_cannot_match(self) -> None:
        if self._compares_raw and self._sampler.origin["logprobs_mode"] != "raw_logprobs":
            raise ValueError(
                f"The vLLM server returns {self._sampler.origin['logprobs_mode']}, from which the loss "
                "cannot tell how likely a token was. "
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
    # Detached, since even a gradient of 0 for the unfiltered ones would rule out the sparse backward pass.
    return logprobs.where(batch["tool_mask"].bool(), scores.unfiltered.detach())
