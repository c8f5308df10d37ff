"""What a `GRPOTrainer` asks of its sampler, whether that is transformers or vLLM."""

from __future__ import annotations

from typing import Any

from accelerate.utils import broadcast_object_list

from ...config.checkpoint import Checkpoint
from ...config.load import load_sampling
from ...config.processors import tokenize_words
from ...config.values import ALIASES, READ, REFUSED, Setting, parse
from ...policy import SamplingLogprobsMixin
from ..installed import vllm_version

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Sampler(SamplingLogprobsMixin):
    """Reads a trainer's settings once it is built, and scores tokens under them.

    Attributes:
        settings: As the engine receives them, with `generation_kwargs` applied.
        origin: The engine and its logprobs mode, as `load_sampling` and `dump_batch` name them.
    """

    def __init__(self, trainer: Any) -> None:
        self.settings, self.origin = _vllm(trainer) if trainer.use_vllm else _transformers(trainer)
        self.cfg, self.sampling_overrides = {"generation": self.settings}, self.origin
        loaded = load_sampling(self.settings, **self.origin)
        self.drawn, self.edits = loaded.drawn, loaded.edits
        self.reports_drawn = loaded.reported == loaded.drawn and (loaded.reports_edits or not loaded.edits)
        self._refuse_what_cannot_match(trainer, loaded.logprobs_mode)

    def refuse_turns(self) -> None:
        """TRL scores a completion of several turns as one, but the sampler began counting anew in each."""
        edits = self.edits
        counting = [n for n in ("presence_penalty", "frequency_penalty", "min_tokens") if getattr(edits, n)]
        counting += ["bad_words"] if any(len(word) > 1 for word in edits.bad_words) else []
        if counting:
            raise ValueError(
                f"generation_kwargs has {' and '.join(counting)}, which cannot be reproduced for completions "
                "with tool calls or an env_mask. Sample without it."
            )

    def _refuse_what_cannot_match(self, trainer: Any, logprobs_mode: str) -> None:
        corrects = trainer.use_vllm and trainer.args.vllm_importance_sampling_correction
        if not self.reports_drawn and (corrects or trainer.args.off_policy_mask_threshold is not None):
            raise ValueError(
                f"The vLLM server returns {logprobs_mode}, which are not of the distribution that it samples "
                "from, so the loss would compare two different distributions. Restart it with "
                "--logprobs-mode processed_logprobs, or turn off vllm_importance_sampling_correction and "
                "off_policy_mask_threshold."
            )
        if self.edits and not trainer.use_vllm and trainer.args.use_transformers_continuous_batching:
            raise ValueError(
                "use_transformers_continuous_batching drops some logits processors, such as "
                "repetition_penalty, so its distribution is not known. Turn off one or the other."
            )


def _transformers(trainer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """`generate` takes whatever TRL leaves as None from the model's own generation config."""
    stated = {name: value for name, value in trainer.generation_kwargs.items() if value is not None}
    settings = trainer.model.generation_config.to_diff_dict() | stated
    shaping = {name: value for name, value in settings.items() if name in (*READ, *REFUSED, *ALIASES)}
    return shaping, {"engine_kind": "transformers"}


def _vllm(trainer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    vllm = trainer.vllm_generation
    settings = {name: getattr(vllm, name) for name in _SETTINGS}
    settings |= {"vllm_structured_outputs_regex": vllm.structured_outputs_regex, **vllm.generation_kwargs}
    # Replayed sets hold only what the grammar allowed. TRL takes none from a rollout_func.
    if vllm.return_sampling_mask and trainer.rollout_func is None:
        settings |= {"vllm_structured_outputs_regex": None, "structured_outputs": None}
    if words := settings.get("bad_words"):  # vLLM takes them only as text
        checkpoint = Checkpoint(Setting(trainer.model.name_or_path, "The model"))
        spelled = tokenize_words(parse("bad_words", words, "generation_kwargs.bad_words"), checkpoint)
        settings["bad_words"] = [list(word) for word in spelled]

    mode = ["processed_logprobs"]  # as TRL starts a colocated engine
    if trainer.vllm_mode == "server":
        if trainer.accelerator.is_main_process:  # no other has a client
            mode = [vllm.vllm_client.get_server_info()["model_config"]["logprobs_mode"]]
        broadcast_object_list(mode)
    origin = {"engine_kind": "v1", "logprobs_mode": mode[0], "engine_version": vllm_version()}
    return {name: value for name, value in settings.items() if value is not None}, origin
