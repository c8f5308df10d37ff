"""Sample with vLLM in this process, V0 or V1."""

from __future__ import annotations

import dataclasses
import gc
import importlib.metadata
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ..formats import from_vllm, unranked
from ..record import Rollout, origin_value
from ..request import Limits, LogprobRequest
from .base import Engine, Job
from .transformers import TransformersEngine, end_ids

_MISSING = "vLLM is not installed. Install it with `pip install vllm`, or use a server or transformers."


def installed() -> bool:
    return next(iter(importlib.metadata.distributions(name="vllm")), None) is not None


class VLLMEngine(Engine):
    """vLLM's `LLM`. One that is given by name is loaded by the first call, and kept.

    Args:
        model: A folder, a hub name, or an `LLM`, which is used as it was set up.
        fallback: If vLLM is missing or fails to load, warn and use transformers. Each rollout then has the
            reason in `extra["fallback"]`.
        options: For `LLM`. Where the version has them, `logprobs_mode` defaults to "processed_logprobs", and
            `return_sampling_mask` to whether the first call samples with a top_k, which vLLM needs for it.
    """

    def __init__(self, model: Any, *, fallback: bool = False, **options: Any) -> None:
        self._name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._options, self._fallback = options, fallback
        self._llm: Any = None
        self._substitute: Engine | None = None
        self._owns_group = False
        if self._name is None:
            if options:
                raise ValueError(f"{next(iter(options))} is for a model given by name. Pass it to your LLM.")
            self._adopt(model)
        elif not installed() and not fallback:
            raise ImportError(_MISSING, name="vllm")

    def close(self) -> None:
        super().close()
        self._unload()
        if self._substitute:
            self._substitute.close()

    def _unload(self) -> None:
        llm, self._llm = self._llm, None
        if llm is not None and self._name is not None:
            if core := getattr(llm.llm_engine, "engine_core", None):
                core.shutdown()
            del llm, core
            if self._owns_group and torch.distributed.is_initialized():
                from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

                destroy_model_parallel()
                destroy_distributed_environment()
            gc.collect()
            torch.cuda.empty_cache()

    def _ready(self, params: Mapping[str, Any] | None) -> Engine:
        super()._ready(params)
        bounded = params is not None and params["temperature"] > 0 and params["top_k"] > 0
        if self._llm is None and self._substitute is None:
            try:
                self._load(kept_sets=bounded)
            except Exception as error:
                self._unload()
                reason = f"{type(error).__name__}: {error}".strip()
                if not self._fallback:
                    raise ValueError(f"vLLM cannot load {self._name!r}. {reason}") from error
                self._fall_back(reason)
        if self._substitute:
            return self._substitute
        if params is not None and self._kept_sets and not bounded:
            raise ValueError(
                "This vLLM returns kept sets, so it needs a top_k and a temperature above 0. "
                "Set both, or load it with return_sampling_mask=False."
            )
        return self

    def _load(self, kept_sets: bool) -> None:
        if not installed():
            raise ImportError(_MISSING, name="vllm")
        import vllm

        known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
        options = dict(self._options)
        mode = options.pop("logprobs_mode", None)
        if "logprobs_mode" in known:
            options["logprobs_mode"] = mode or "processed_logprobs"
        if "return_sampling_mask" in known:
            options.setdefault("return_sampling_mask", kept_sets and mode in (None, "processed_logprobs"))
        self._owns_group = not torch.distributed.is_initialized()
        self._adopt(vllm.LLM(self._name, **options))
        if mode not in (None, self._origin["logprobs_mode"]):
            raise ValueError(f"{self._limits.name} has only {self._origin['logprobs_mode']}. Ask for those.")

    def _fall_back(self, reason: str) -> None:
        message = f"vLLM cannot be used, so these rollouts come from transformers. {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)
        shared = {name: self._options.get(name) for name in ("dtype", "logprobs_mode")}
        self._substitute = TransformersEngine(
            self._name, **{k: v for k, v in shared.items() if v not in (None, "auto")}
        )
        self._substitute._origin["extra"] = {"fallback": reason}

    def _adopt(self, llm: Any) -> None:
        import vllm

        config, v1 = llm.llm_engine.model_config, ".v1." in type(llm.llm_engine).__module__
        self._llm, self._kept_sets = llm, getattr(config, "return_sampling_mask", False)
        self._tokenizer = None if config.skip_tokenizer_init else llm.get_tokenizer()
        chosen = () if "logprob_token_ids" in vllm.SamplingParams.__struct_fields__ else ("token_ids",)
        self._limits = Limits(
            name=f"vLLM {vllm.__version__} ({'V1' if v1 else 'V0'})",
            context=config.max_model_len,
            vocab_size=config.get_vocab_size(),
            max_top=config.get_vocab_size() if config.max_logprobs == -1 else config.max_logprobs,
            lacks=("token_ids for a prompt", *chosen),
        )
        mode = getattr(config, "logprobs_mode", "raw_logprobs") if v1 else "processed_logprobs"
        self._origin = {
            "model": self._name or config.model,
            "dtype": origin_value("dtype", str(config.dtype)),
            "engine_kind": "v1" if v1 else "v0",
            "engine_version": vllm.__version__,
            "logprobs_mode": getattr(mode, "value", mode),  # 0.10 has an enum
            "eos_token_id": end_ids(config.try_get_generation_config().get("eos_token_id"), self._tokenizer),
        }
        if self._origin["logprobs_mode"].endswith("_logits"):
            raise ValueError("This vLLM returns logits. Load it with logprobs_mode='processed_logprobs'.")

    def _sample(self, jobs: list[Job], request: LogprobRequest) -> list[Rollout]:
        import vllm

        prompts = [{"prompt_token_ids": list(job.prompt)} for job in jobs]
        try:
            outputs = self._llm.generate(prompts, [_params(j.params, request) for j in jobs], use_tqdm=False)
        except getattr(getattr(vllm, "exceptions", None), "VLLMClientError", ValueError) as error:
            raise ValueError(f"{self._limits.name} refuses the request: {error}") from error
        rollouts = [rollout for output in outputs for rollout in from_vllm(output)]
        return list(map(unranked, rollouts)) if request.token_ids else rollouts

    def _score(self, jobs: list[Job], request: LogprobRequest) -> list[Rollout]:
        # Only V1 has kept sets, and its prompt logprobs take no notice of the top_k that they need.
        extra = {"top_k": 1} if self._kept_sets else {}
        return self._sample([Job(job.prompt, job.params | extra) for job in jobs], request)


def _params(params: Mapping[str, Any], request: LogprobRequest) -> Any:
    from vllm import sampling_params

    fields = dict(params, logprobs=request.top or len(request.token_ids))
    if request.prompt:
        fields["prompt_logprobs"] = request.top
    if request.token_ids:
        fields["logprob_token_ids"] = list(request.token_ids)
    if (schema := fields.pop("json_schema", None)) is not None:
        if hasattr(sampling_params, "StructuredOutputsParams"):
            fields["structured_outputs"] = sampling_params.StructuredOutputsParams(json=schema)
        else:
            fields["guided_decoding"] = sampling_params.GuidedDecodingParams(json=schema)
    return sampling_params.SamplingParams(**fields)
