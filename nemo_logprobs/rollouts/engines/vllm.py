"""Sample with vLLM in this process, V0 or V1."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib.metadata
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..formats.vllm import from_vllm
from ..record import Rollout, origin_value
from ..request import PROMPT_TOKEN_IDS, Limits, LogprobRequest, vllm_fields
from .base import Engine, Job
from .transformers import TransformersEngine, eos_token_ids

_MISSING = "vLLM is not installed. Install it with `pip install vllm`, or use a server or transformers."


def installed() -> bool:
    return any(importlib.metadata.distributions(name="vllm"))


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
        samples_top_k = params is not None and params["temperature"] > 0 and params["top_k"] > 0
        if self._llm is None and self._substitute is None:
            try:
                self._load(kept_sets=samples_top_k)
            except Exception as error:
                self._unload()
                reason = f"{type(error).__name__}: {error}".strip()
                if not self._fallback:
                    raise ValueError(f"vLLM cannot load {self._name!r}. {reason}") from error
                self._fall_back(reason)
        if self._substitute:
            return self._substitute
        if params is not None and self._kept_sets and not samples_top_k:
            raise ValueError(
                "This vLLM returns kept sets, so it needs a top_k and a temperature above 0. "
                "Set both, or load it with return_sampling_mask=False."
            )
        return self

    def _load(self, kept_sets: bool) -> None:
        if not installed():
            raise ImportError(_MISSING, name="vllm")
        import vllm.envs

        known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
        options = dict(self._options)
        mode = options.pop("logprobs_mode", None)
        if "logprobs_mode" in known:
            options["logprobs_mode"] = mode or "processed_logprobs"
        if "return_sampling_mask" in known:
            options.setdefault("return_sampling_mask", kept_sets and mode in (None, "processed_logprobs"))
        self._owns_group = not torch.distributed.is_initialized()
        with _own_process_group(options, has_v0=hasattr(vllm.envs, "VLLM_USE_V1")):
            self._adopt(vllm.LLM(self._name, **options))
        if mode not in (None, self._origin["logprobs_mode"]):
            raise ValueError(f"{self._limits.name} has only {self._origin['logprobs_mode']}. Ask for those.")

    def _fall_back(self, reason: str) -> None:
        message = f"vLLM cannot be used, so these rollouts come from transformers. {reason}"
        names = ("dtype", "logprobs_mode", "trust_remote_code")
        shared = {k: v for k in names if (v := self._options.get(k)) and v != "auto"}
        if unused := sorted(self._options.keys() - set(names)):
            message += f" These options of vLLM's are not applied: {', '.join(unused)}."
        warnings.warn(message, RuntimeWarning, stacklevel=5)
        self._substitute = TransformersEngine(self._name, **shared)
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
            unsupported=(PROMPT_TOKEN_IDS, *chosen),
        )
        mode = getattr(config, "logprobs_mode", "raw_logprobs") if v1 else "processed_logprobs"
        generation_config = config.try_get_generation_config()
        self._origin = {
            "model": self._name or config.model,
            "dtype": origin_value("dtype", str(config.dtype)),
            "engine_kind": "v1" if v1 else "v0",
            "engine_version": vllm.__version__,
            "logprobs_mode": getattr(mode, "value", mode),  # 0.10 has an enum
            "eos_token_id": eos_token_ids(generation_config.get("eos_token_id"), self._tokenizer),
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
        return list(map(_unranked, rollouts)) if request.token_ids else rollouts

    def _score(self, jobs: list[Job], request: LogprobRequest) -> list[Rollout]:
        # With kept sets on, vLLM refuses a request without a top_k. V1's prompt logprobs ignore it.
        extra = {"top_k": 1} if self._kept_sets else {}
        return self._sample([Job(job.prompt, job.params | extra) for job in jobs], request)


@contextlib.contextmanager
def _own_process_group(options: Mapping[str, Any], has_v0: bool) -> Iterator[None]:
    """Keep vLLM from adopting the trainer's process group as it loads, and waiting for the other ranks."""
    wanted = {}
    if options.get("distributed_executor_backend") != "external_launcher":
        wanted["TORCHELASTIC_USE_AGENT_STORE"] = "False"  # or it waits for torchrun to host its store
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            wanted |= dict.fromkeys(["VLLM_ENABLE_V1_MULTIPROCESSING", *["VLLM_USE_V1"] * has_v0], "1")
            if "0" in map(os.environ.get, wanted):
                raise ValueError(
                    "V0, and V1 without multiprocessing, would wait for this group's other ranks. "
                    "Use V1 with it, or a server, or sample before init_process_group."
                )
            wanted["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # a fork would inherit the group
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update(before)


def _unranked(rollout: Rollout) -> Rollout:
    """Drop the ranks: with logprob_token_ids, vLLM's are only positions in that list."""
    lists = [[entry._replace(rank=None) for entry in listed] for listed in rollout.top_logprobs or []]
    return dataclasses.replace(rollout, ranks=None, top_logprobs=lists or None)


def _params(params: Mapping[str, Any], request: LogprobRequest) -> Any:
    from vllm import sampling_params

    fields = {**params, **vllm_fields(request)}
    if (schema := fields.pop("json_schema", None)) is not None:
        if hasattr(sampling_params, "StructuredOutputsParams"):
            fields["structured_outputs"] = sampling_params.StructuredOutputsParams(json=schema)
        else:
            fields["guided_decoding"] = sampling_params.GuidedDecodingParams(json=schema)
    return sampling_params.SamplingParams(**fields)
