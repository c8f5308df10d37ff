"""Reaches verl's workers, reads their config, and puts our scoring into their engines.

verl imports an `external_lib` from inside a worker's `init_model`, by which time Ray has copied the worker's
methods. So nothing here replaces one of those. It watches the attributes that `init_model` goes on to set.
"""

from __future__ import annotations

import dataclasses
import importlib
import inspect
from typing import Any

from ...config.load import load_sampling
from ...prepare.head import validate_sample_grad_below
from ..installed import vllm_version
from ..seams import original
from . import driver
from .loss import AroundBatches, probe_loss
from .scoring import HOST, Scorer, has_filter

_WORKER = "verl.workers.engine_workers:ActorRolloutRefWorker"
_PLACEHOLDERS = "verl.workers.rollout.utils:get_vision_placeholder_token_ids"
_ROLES = ("actor", "ref")

# The classes that turn logits into logprobs: our module for each, and the methods that it replaces or calls.
_ENGINES = {
    "FSDPEngineWithLMHead": ("fsdp", ["forward_step", "prepare_model_outputs", "_gather_and_unpad_packed"]),
    "AutomodelEngineWithLMHead": ("fsdp", ["forward_step", "prepare_model_outputs"]),
    "TorchTitanEngineWithLMHead": ("fsdp", ["forward_step", "prepare_model_outputs"]),
    "MegatronEngineWithLMHead": ("megatron", ["forward_step", "_lm_head_logits_processor"]),
}


def install() -> None:
    HOST.require(
        f"{_WORKER}.init_model",
        "verl.workers.engine:BaseEngine.forward_backward_batch",
        "verl.workers.engine:BaseEngine.disable_adapter",
        _PLACEHOLDERS,
    )
    worker = original(_WORKER)
    mentioned = inspect.unwrap(worker.init_model).__code__.co_names
    HOST.probe("init_model sets the worker's actor and ref", lambda: set(_ROLES) <= set(mentioned))
    probe_loss()
    HOST.replace(driver.replacements())
    for role in _ROLES:
        setattr(worker, role, _Watched(role))


class _Watched:
    """A worker's `actor` or `ref`, whose engine is adapted when it is set."""

    def __init__(self, role: str) -> None:
        self.role = role

    def __set__(self, worker: Any, training_worker: Any) -> None:
        if training_worker is not None:
            _adapt(training_worker.engine, self.role, worker.config)
        vars(worker)[self.role] = training_worker  # With no `__get__`, reads find it there.


def _adapt(engine: Any, role: str, config: Any) -> None:
    """The engine has not loaded its weights yet."""
    scorer = scorer_for(config, role, engine.model_config)
    if getattr(engine.engine_config, "batch_invariant", False) and not has_filter(scorer.drawn):
        return  # verl's own logprobs then have the very bits of vLLM's.
    base = next((cls for cls in type(engine).__mro__ if cls.__name__ in _ENGINES), None)
    if base is None:
        if scorer.filters:
            raise ValueError(
                f"actor_rollout_ref.{role}.strategy is {engine.engine_config.strategy}, whose engine "
                f"does not derive from one of verl's own ({', '.join(_ENGINES)}), so top_k and top_p can't "
                "be applied to it. Use one of those, or remove nemo_logprobs.compat.verl from external_lib."
            )
        return
    module, methods = _ENGINES[base.__name__]
    HOST.require(*(f"{base.__module__}:{base.__name__}.{method}" for method in methods))

    # Our scoring goes directly in front of the base's, since a subclass such as VeOmni's adds to its outputs.
    ours = importlib.import_module(f"{__package__}.{module}").Scoring
    scoring = type(base.__name__, (ours, base), {})
    subclass = () if type(engine) is base else (type(engine),)
    engine.__class__ = type(type(engine).__name__, (AroundBatches, *subclass, scoring), {})
    engine.scorer = scorer


def scorer_for(config: Any, role: str, model_config: Any) -> Scorer:
    """`config` is the `actor_rollout_ref` section."""
    rollout, is_vllm = config.rollout, config.rollout.name == "vllm"
    version = vllm_version() if is_vllm else None
    loaded = load_sampling({"actor_rollout_ref": {"rollout": rollout}}, engine_version=version)
    drawn, reported = loaded.drawn, loaded.reported

    reports = None
    if rollout.calculate_log_probs and drawn.temperature:
        if reported.temperature != drawn.temperature:
            reports = "raw"
        elif has_filter(drawn) and not has_filter(reported):
            reports = "tempered"

    # verl has vLLM mask the ids beyond the tokenizer's, and a vision model's placeholders.
    vocab_size, banned = None, ()
    if is_vllm and model_config.tokenizer is not None:
        vocab_size = len(model_config.tokenizer)
        banned = tuple(original(_PLACEHOLDERS)(model_config.processor))

    sample_grad_below = (config.model.get("fused_kernel_options") or {}).get("sample_grad_below")
    validate_sample_grad_below(sample_grad_below)
    is_fused = config.model.use_fused_kernels and config.actor.strategy.startswith(("fsdp", "megatron"))
    if sample_grad_below is not None and not is_fused:
        raise ValueError(
            "actor_rollout_ref.model.fused_kernel_options.sample_grad_below is for the fused head, on FSDP "
            "or Megatron. Set actor_rollout_ref.model.use_fused_kernels=True with one of those, or remove it."
        )

    altered_by = drawn.temperature / rollout.temperature if rollout.temperature else 1.0
    return Scorer(
        dataclasses.replace(drawn, temperature=altered_by),
        reports,
        vocab_size,
        banned,
        is_reference=role == "ref",
        kl_in_loss=config.actor.use_kl_loss,
        sample_grad_below=sample_grad_below,
    )
