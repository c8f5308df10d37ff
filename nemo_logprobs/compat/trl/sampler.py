"""The distribution that one of TRL's trainers samples from, whether with transformers or with vLLM."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import transformers
from accelerate.utils import broadcast_object_list

from ...config.engines import ENGINES, engine_spec
from ...config.load import SamplingConfig, load_sampling
from ...config.values import ALIASES, version
from ...policy import SamplingLogprobsMixin
from ...sampling import OFF
from ..installed import vllm_version

_SENT_TO_VLLM = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_NOT_SENT_TO_VLLM = ("presence_penalty", "frequency_penalty")
_DROPPED_BY_CONTINUOUS_BATCHING = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "min_new_tokens": transformers.MinNewTokensLengthLogitsProcessor,
    "min_length": transformers.MinLengthLogitsProcessor,
}


class Sampler(SamplingLogprobsMixin):
    """Reads a trainer's settings, and scores tokens under them. Every rank must build it.

    Attributes:
        settings: As the engine applies them, with `generation_kwargs` and the checkpoint's defaults.
        origin: The engine and its logprobs mode, as `load_sampling` and `dump_batch` name them.
        reports_drawn: Whether the engine's logprobs can be compared with ours.
        penalises_padding: Whether its repetition penalty counts a prompt's left padding.
    """

    def __init__(self, trainer: Any) -> None:
        self.origin: dict[str, Any] = {"engine_kind": "transformers"}
        if trainer.use_vllm:
            self.origin = {"engine_kind": "v1", "engine_version": vllm_version()}
            self.origin["logprobs_mode"] = "processed_logprobs"  # as TRL starts a colocated engine
            if trainer.vllm_mode == "server":
                self.origin["logprobs_mode"] = _agree_with_server(trainer)
        self.read(trainer)

    def read(self, trainer: Any) -> None:
        """Call it before each generation: a callback may have changed a setting, such as the temperature."""
        returns_logits = self.origin.get("logprobs_mode", "").endswith("_logits")
        origin = self.origin | {"logprobs_mode": None} if returns_logits else self.origin
        if trainer.use_vllm:
            self.settings, loaded = _load_vllm(trainer, origin)
        else:
            self.settings = _transformers_settings(trainer)
            loaded = load_sampling(self.settings, **origin)
        self.drawn, self.edits = loaded.drawn, loaded.edits
        self.reports_drawn = not returns_logits and _reports_drawn(loaded, trainer)
        self.penalises_padding = (
            self.edits.repetition_penalty != 1
            and uses_generate(trainer)
            and _generate_penalises_padding(trainer.model)
        )
        self.cfg, self.sampling_overrides = {"generation": self.settings}, origin

    @property
    def counts_by_turn(self) -> bool:
        """Whether a logits processor looks at the output so far, which starts anew after a tool's reply."""
        edits = self.edits
        has_phrases = any(len(word) > 1 for word in edits.bad_words)
        return bool(edits.presence_penalty or edits.frequency_penalty or edits.min_tokens or has_phrases)


def has_rollout_func(trainer: Any) -> bool:
    return getattr(trainer, "rollout_func", None) is not None  # RLOO has no such attribute


def uses_generate(trainer: Any) -> bool:
    """Whether TRL itself calls transformers' `generate`."""
    batches_continuously = trainer.args.use_transformers_continuous_batching
    return not (trainer.use_vllm or batches_continuously or has_rollout_func(trainer))


def _reports_drawn(loaded: SamplingConfig, trainer: Any) -> bool:
    # The tie rules are not compared: without a filter they mean nothing.
    if any(getattr(loaded.reported, name) != getattr(loaded.drawn, name) for name in OFF):
        return False
    edits = loaded.edits
    if "logit_bias" not in (trainer.args.generation_kwargs or {}):
        # This bias is TRL's ban on a vision model's image token. It moves a logprob by that token's
        # probability, which is next to nothing.
        edits = dataclasses.replace(edits, logit_bias=())
    return loaded.reports_edits or not edits


# transformers


def _transformers_settings(trainer: Any) -> dict[str, Any]:
    config = trainer.generation_config
    stated = {name: getattr(config, name, None) for name in trainer.generation_kwargs} | config.to_diff_dict()
    if trainer.args.use_transformers_continuous_batching:
        settings = _for_continuous_batching(stated, trainer.continuous_batching_config)
    else:  # `generate` takes whatever TRL leaves as None from the model's own generation config.
        settings = trainer.model.generation_config.to_diff_dict()
        settings |= {name: value for name, value in stated.items() if value is not None}
        if version(transformers.__version__) < (5,):  # There TRL writes its own over it, None included.
            settings |= trainer.generation_kwargs | {"top_k": config.top_k or 0}

    # A generation config may also hold settings for other engines, such as presence_penalty. They do nothing.
    applied = (*ENGINES["transformers"].fills, "eos_token_id")
    settings = {
        name: value
        for name, value in settings.items()
        if ALIASES.get(name, name) in applied and value is not None
    }
    words = settings.get("bad_words_ids")
    if words and all(len(word) == 1 for word in words):  # The same as suppressing them, but for the ends.
        ends = torch.tensor(settings.get("eos_token_id", [])).flatten().tolist()
        banned = [token for (token,) in settings.pop("bad_words_ids") if token not in ends]
        settings["suppress_tokens"] = [*settings.get("suppress_tokens", ()), *banned]
    return settings


def _for_continuous_batching(stated: dict[str, Any], batching: Any) -> dict[str, Any]:
    """It takes nothing from the model's generation config, and drops the processors that it can't run."""
    settings = dict(stated)
    for name, processor in _DROPPED_BY_CONTINUOUS_BATCHING.items():
        if getattr(processor, "supports_continuous_batching", None) is not False:
            continue
        is_on = settings.pop(name, None) not in (None, 1 if name == "repetition_penalty" else 0)
        if is_on and not batching.drop_unsupported_processors:
            raise ValueError(
                f"Continuous batching runs {name} without each sequence's history, which cannot be "
                "reproduced. Sample without it, or turn off use_transformers_continuous_batching."
            )
    return settings


def _generate_penalises_padding(model: Any) -> bool:
    """Older versions of transformers do. This asks the one that is here, with token 0 as padding."""
    ids, mask = torch.tensor([[0, 1]], device="cpu"), torch.tensor([[0, 1]], device="cpu")
    processors = model._get_logits_processor(
        transformers.GenerationConfig(repetition_penalty=2.0),
        input_ids_seq_length=2,
        model_kwargs={"attention_mask": mask},
    )
    return bool(processors(ids, torch.ones(1, 2, device="cpu"))[0, 0] != 1)


# vLLM


def _replays(trainer: Any) -> bool:
    """Whether the engine returns its kept sets. TRL takes none from a `rollout_func`."""
    return getattr(trainer.vllm_generation, "return_sampling_mask", False) and not has_rollout_func(trainer)


def _posts_completions(trainer: Any) -> bool:
    """Whether TRL uses a server's OpenAI route. For kept sets or images it uses one that alters nothing."""
    columns = getattr(trainer.train_dataset, "column_names", None) or ()
    has_images = "image" in columns or "images" in columns
    return trainer.vllm_mode == "server" and not _replays(trainer) and not has_images


def _load_vllm(trainer: Any, origin: dict[str, Any]) -> tuple[dict[str, Any], SamplingConfig]:
    vllm = trainer.vllm_generation
    settings = {name: getattr(vllm, name) for name in _SENT_TO_VLLM}
    settings |= {"vllm_structured_outputs_regex": vllm.structured_outputs_regex, **vllm.generation_kwargs}
    if _replays(trainer):  # The sets hold only what the grammar allowed.
        settings |= {"vllm_structured_outputs_regex": None, "structured_outputs": None}
    # State everything, so that no reader of these settings fills one from the checkpoint.
    settings = dict.fromkeys(("min_p", *_NOT_SENT_TO_VLLM), 0.0) | {
        name: value for name, value in settings.items() if value is not None
    }
    request = settings | {"prompt": ""} if _posts_completions(trainer) else settings
    needs_tokenizer = settings.get("bad_words") or settings.get("min_tokens")
    loaded = load_sampling(request, **origin, model=trainer.model.name_or_path if needs_tokenizer else None)

    # What the engine makes of three of them: it spells the words, clamps the bias, and adds its own end ids.
    edits = loaded.edits
    if "bad_words" in settings:
        settings["bad_words"] = [list(word) for word in edits.bad_words]
    if "logit_bias" in settings:
        settings["logit_bias"] = dict(edits.logit_bias)
    if edits.min_tokens:
        settings["stop_token_ids"] = list(edits.stop_token_ids)
    return settings, loaded


def _agree_with_server(trainer: Any) -> str:
    """Returns the server's logprobs mode, and has each request state the penalties that the server would add.

    Stated, they are certain to be applied, even where the server's checkpoint can't be read from here.
    """
    answer: list[Any] = [None]
    if trainer.accelerator.is_main_process:  # no other has a client
        try:
            config = trainer.vllm_generation.vllm_client.get_server_info()["model_config"]
            answer = [(config["logprobs_mode"], _server_penalties(config, trainer))]
        except Exception as error:  # The other ranks are waiting.
            answer = [f"{type(error).__name__}: {error}"]
    broadcast_object_list(answer)
    if isinstance(answer[0], str):
        raise ValueError(f"The vLLM server's way of sampling cannot be reproduced. {answer[0]}")

    mode, penalties = answer[0]
    stated = trainer.vllm_generation.generation_kwargs
    stated.update({name: value for name, value in penalties.items() if stated.get(name) is None})
    return mode


def _server_penalties(config: dict[str, Any], trainer: Any) -> dict[str, float]:
    """What a server with this `model_config` applies to a request that states neither penalty."""
    if config.get("logits_processors"):
        raise ValueError(f"It runs {config['logits_processors']}. Restart it without --logits-processors.")
    defaults: dict[str, Any] = {}
    source = config["generation_config"]
    if source != "vllm":
        folder = config["model"] if source == "auto" else source
        try:
            stored = transformers.GenerationConfig.from_pretrained(folder, local_files_only=True)
        except OSError:  # It is on the server's machine alone. The trainer started from the same checkpoint.
            stored = trainer.model.generation_config
        defaults = stored.to_diff_dict()
    defaults |= config["override_generation_config"]

    penalties = dict.fromkeys(_NOT_SENT_TO_VLLM, 0.0)
    if _posts_completions(trainer):
        release = vllm_version()
        engine = engine_spec("v1", version(release) if release else None)
        penalties |= {
            name: defaults[name] for name in penalties if name in engine.fills and defaults.get(name)
        }
    return penalties
