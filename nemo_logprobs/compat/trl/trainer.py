"""What our subclasses of TRL's trainers share. Each method that they override calls TRL's own."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...kept import KeptSets
from ...metrics import mismatch_metrics
from ...prepare.head import validate_sample_grad_below
from ...rollouts import dump_batch
from .head import ScoredModel, Scores
from .recording import Recording
from .sampler import Sampler

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

OVERRIDDEN = ("_generate_and_score_completions", "_get_per_token_logps_and_entropies")
_RECORDED = "recorded_per_token_logps"  # our key in a batch. TRL's own would change its off-policy mask
_WITHOUT_SAMPLER_LOGPROBS = ("outside_rate", "kept_mass")


class SamplerTrainer(_Base):
    """Goes in front of one of TRL's trainers, and scores with the distribution that it samples from."""

    def __init__(self, *args: Any, sample_grad_below: float | None = None, **kwargs: Any) -> None:
        validate_sample_grad_below(sample_grad_below)
        super().__init__(*args, **kwargs)
        self.sample_grad_below = sample_grad_below
        self._sampler = Sampler(self)
        self._next_dump: str | os.PathLike[str] | None = None
        self._dump: str | os.PathLike[str] | None = None  # for the training batch that was generated last
        self._dump_rows_left = 0

    def dump_next_batch(self, path: str | os.PathLike[str]) -> None:
        """Add the next training batch that is generated to a rollout file, for `nemo-logprobs parity`.

        Call it on every rank: before `train()`, or from a callback.
        """
        self._next_dump = path

    @property
    def _compares_raw(self) -> bool:
        """Whether the loss needs the engine's logprobs, and they are raw ones of another distribution."""
        return False

    @property
    def _is_comparable(self) -> bool:
        """Whether `Scores.as_reported` is of the same distribution as the engine's logprobs."""
        return self._sampler.reports_drawn or self._compares_raw

    def _score(
        self, model: Any, turns: Tensor | None, raw: bool, /, *args: Any, **kwargs: Any
    ) -> tuple[tuple[Any, ...], Scores]:
        """Runs TRL's scoring method with our head. Returns its results, the logprobs first, and ours."""
        scored = ScoredModel(model, self._sampler, turns, raw, self.sample_grad_below)
        results = super()._get_per_token_logps_and_entropies(scored, *args, **kwargs)
        return results, scored.scores(completion_length=results[0].shape[1])

    def _generate_batch(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Runs TRL's generation, and makes sure that a batch to be dumped has the sampler's logprobs."""
        self._sampler.read(self)
        dumps = self.model.training and self._next_dump is not None
        recording = Recording()
        with recording.of(self) if dumps else contextlib.nullcontext():
            batch = super()._generate_and_score_completions(*args, **kwargs)
        if dumps:
            self._dump, self._next_dump = self._next_dump, None
            self._dump_rows_left = len(batch["completion_ids"])
            if "sampling_per_token_logps" not in batch:
                batch[_RECORDED] = recording.logprobs(batch, _sampled_mask(batch))
        return batch

    def _observe(self, batch: dict[str, Any], scores: Scores) -> None:
        """Logs the mismatch on a batch, as scored by the weights that sampled it, and dumps it if asked."""
        mask = _sampled_mask(batch)
        comparable = "sampling_per_token_logps" in batch and self._is_comparable
        group = dist.group.WORLD if self.accelerator.num_processes > 1 else None
        theirs = batch["sampling_per_token_logps"] if comparable else scores.logprobs
        metrics = mismatch_metrics(scores.result(), theirs, mask, group=group)
        logged = self._metrics["train" if self.model.training else "eval"]
        for name in metrics if comparable else _WITHOUT_SAMPLER_LOGPROBS:
            logged[f"mismatch/{name}"].append(metrics[name])

        if self._dump is not None and self.model.training:
            self._write(self._dump, batch, scores)
            self._dump_rows_left -= len(mask)  # TRL may train on a batch in several parts
            if self._dump_rows_left <= 0:
                self._dump = None

    def _write(self, path: str | os.PathLike[str], batch: dict[str, Any], scores: Scores) -> None:
        parallelism = self.accelerator.parallelism_config
        if parallelism is not None and self.accelerator.process_index % parallelism.tp_size:
            return  # Tensor-parallel ranks hold the same batch.
        mask = _sampled_mask(batch)
        if _RECORDED in batch:
            sampled = batch[_RECORDED][:, : mask.shape[1]]  # TRL has trimmed the padding of its own keys
        else:
            sampled = batch["sampling_per_token_logps"]
        sets = batch.get("sampling_mask")
        mixed_precision = torch.bfloat16 if self.args.bf16 else torch.float16 if self.args.fp16 else None
        dump_batch(
            path,
            torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1),
            mask,
            sampled,
            scores.as_reported if self._is_comparable else None,
            kept=None if sets is None else KeptSets.from_padded(sets),
            attention_mask=torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1),
            sampling=self._sampler.settings,
            model=self.model.config.name_or_path or None,
            dtype=mixed_precision or self.model.dtype,
            **self._sampler.origin,
        )


def _sampled_mask(batch: dict[str, Any]) -> Tensor:
    return batch["completion_mask"] * batch.get("tool_mask", 1)
