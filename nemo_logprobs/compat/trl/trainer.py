"""The subclass of `GRPOTrainer`. Each method that it overrides calls TRL's own."""

from __future__ import annotations

import inspect
import os
from typing import Any

import torch
import torch.distributed as dist
import trl
from torch import Tensor

from ...kept import KeptSets
from ...metrics import mismatch_metrics
from ...rollouts import dump_batch
from ..seams import Host
from .head import ScoredModel, Scores
from .sampler import Sampler

HOST = Host("TRL", "1.20.0")
HOST.check(
    {
        "trl:GRPOTrainer._generate_and_score_completions": "self, inputs",
        "trl:GRPOTrainer._compute_loss": "self, model, inputs",
        "trl:GRPOTrainer._get_per_token_logps_and_entropies": (
            "self, model, input_ids, attention_mask, logits_to_keep, ..."
        ),
        "trl.trainer.utils:_ChunkedLogProbFunction.forward": (
            "ctx, hidden, weight, bias, targets, temperature, chunk_size, final_logit_softcapping, "
            "logit_scale, outputs, support_ids, score_ids"
        ),
    }
)
_before, _, _after = inspect.getsource(trl.GRPOTrainer._compute_loss).partition("_logps_and_entropies(")
if "ref_per_token_logps" in _before or 'inputs["ref_per_token_logps"]' not in _after:
    raise HOST.error("GRPOTrainer._compute_loss does not read the reference's logprobs after it scores")

_WITHOUT_SAMPLER_LOGPROBS = ("outside_rate", "kept_mass")


class GRPOTrainer(trl.GRPOTrainer):
    """`trl.GRPOTrainer`, whose old and current logprobs are of the distribution that it samples from.

    The KL term and the entropy stay as TRL defines them. It takes the same arguments, and logs
    `mismatch_metrics` under "mismatch/".
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        plugin = self.args.deepspeed_plugin
        if plugin is not None and plugin.zero_stage == 3:
            raise ValueError(
                "DeepSpeed ZeRO-3 frees the LM head's weight before the backward pass needs it. Use ZeRO-2 "
                "or FSDP."
            )
        self._sampler = Sampler(self)
        self._scored: list[tuple[Tensor, Scores]] | None = None  # while generating: what TRL got, and ours
        self._loss_inputs: dict[str, Any] | None = None  # while computing the loss
        self._uncalled = {"_generate_and_score_completions", "_compute_loss"}  # the KL term needs both
        self._next_dump: str | os.PathLike[str] | None = None
        self._dumps: list[str | os.PathLike[str]] = []  # the path, once for each part still to be written

    def dump_next_batch(self, path: str | os.PathLike[str]) -> None:
        """Add the next training batch that is generated to a rollout file, for `nemo-logprobs parity`.

        Call it on every rank: before `train()`, or from a callback.
        """
        if not self.use_vllm and self.rollout_func is None:
            raise ValueError(
                "TRL keeps no logprobs from transformers' generate, so there is nothing to check. Sample "
                "with use_vllm=True, or with a rollout_func."
            )
        self._next_dump = path

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self.beta and self._uncalled:
            raise ValueError(
                f"{type(self).__name__} replaces {' and '.join(sorted(self._uncalled))} without calling "
                "super(), so its KL term compares filtered logprobs with unfiltered ones. Derive it from "
                "trl.GRPOTrainer, and train with `class Trainer(GRPOTrainer, Yours)`."
            )
        return loss

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *args: Any,
        **kw: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        scored = ScoredModel(model, self._sampler, logits_to_keep)
        logprobs, entropy, aux_loss = super()._get_per_token_logps_and_entropies(
            scored, input_ids, attention_mask, logits_to_keep, *args, **kw
        )
        scores = scored.scores()
        if self._scored is not None:
            self._scored.append((logprobs, scores))
        if (batch := self._loss_inputs) is not None:
            self._loss_inputs = None
            logprobs = _sampled_only(logprobs, scores, batch)
            if (reference := batch.get("ref_per_token_logps")) is not None:
                # TRL's KL term is a function of (reference - logprobs). This makes that difference what
                # it is without the filters, in value and in gradient. The loss may hold the tensor already.
                reference.copy_(logprobs + (reference - scores.for_kl))
            if "old_per_token_logps" not in batch:  # the weights are still those that sampled
                self._observe(batch, scores)
        return logprobs, entropy, aux_loss

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        self._uncalled.discard("_generate_and_score_completions")
        scored: list[tuple[Tensor, Scores]] = []
        self._scored = scored
        try:
            batch = super()._generate_and_score_completions(inputs)
        finally:
            self._scored = None
        if "tool_mask" in batch:
            self._sampler.refuse_turns()
        if self.model.training and self._next_dump is not None:
            parts = 1 if "old_per_token_logps" in batch else self.args.steps_per_generation
            self._dumps, self._next_dump = [self._next_dump] * parts, None

        # One method scores both policies, and under LoRA with one model. The batch says which was which.
        ours = {id(logprobs): scores for logprobs, scores in scored}
        if (reference := batch.get("ref_per_token_logps")) is not None:
            batch["ref_per_token_logps"] = ours[id(reference)].for_kl
        if (old := batch.get("old_per_token_logps")) is not None:
            batch["old_per_token_logps"] = _sampled_only(old, ours[id(old)], batch)
            self._observe(batch, ours[id(old)])
        return batch

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        self._uncalled.discard("_compute_loss")
        self._loss_inputs = batch = dict(inputs)  # a copy, since TRL uses the batch again
        if (reference := batch.get("ref_per_token_logps")) is not None:
            batch["ref_per_token_logps"] = reference.clone()
        try:
            return super()._compute_loss(model, batch)
        finally:
            self._loss_inputs = None

    def _observe(self, batch: dict[str, Any], scores: Scores) -> None:
        """Logs the mismatch on a batch, as scored by the weights that sampled it, and dumps it if asked."""
        mask = batch["completion_mask"] * batch.get("tool_mask", 1)
        sampled = batch.get("sampling_per_token_logps")
        comparable = sampled is not None and self._sampler.reports_drawn
        group = dist.group.WORLD if self.accelerator.num_processes > 1 else None
        theirs = batch["sampling_per_token_logps"] if comparable else scores.logprobs
        metrics = mismatch_metrics(scores.result(), theirs, mask, group=group)
        logged = self._metrics["train" if self.model.training else "eval"]
        for name in metrics if comparable else _WITHOUT_SAMPLER_LOGPROBS:
            logged[f"mismatch/{name}"].append(metrics[name])

        if self._dumps and self.model.training:
            mixed = torch.bfloat16 if self.args.bf16 else torch.float16 if self.args.fp16 else None
            sets = batch.get("sampling_mask")
            dump_batch(
                self._dumps.pop(),
                torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1),
                mask,
                batch["sampling_per_token_logps"],
                scores.logprobs if comparable else None,
                kept=None if sets is None else KeptSets.from_padded(sets),
                attention_mask=torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1),
                sampling=self._sampler.settings,
                model=self.model.config.name_or_path or None,
                dtype=mixed or self.model.dtype,
                **self._sampler.origin,
            )


def _sampled_only(logprobs: Tensor, scores: Scores, batch: dict[str, Any]) -> Tensor:
    """A tool's tokens may be ones that the sampler forbids, and TRL would multiply their -inf by 0."""
    return logprobs.where(batch["tool_mask"].bool(), scores.unfiltered) if "tool_mask" in batch else logprobs
