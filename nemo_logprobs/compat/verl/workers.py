"""Reaches verl's workers and its driver, reads their config, and refuses what cannot be made right.

verl imports an `external_lib` from inside a worker's `init_model`, by which time Ray has copied the worker's
methods. So nothing here replaces a method. It watches the attributes that `init_model` goes on to set.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ...config.load import load_sampling
from ...sampling import Sampling
from ..installed import vllm_version
from .scoring import HOST, Scorer, has_filter, kl_in_reward_error

_ENGINES = {"fsdp": "fsdp", "fsdp2": "fsdp", "megatron": "megatron"}  # by strategy: our module for it
_DRIVERS = {"verl.trainer.ppo.ray_trainer": "RayPPOTrainer", "verl.trainer.ppo.v1.trainer_base": "PPOTrainer"}


def install() -> None:
    HOST.check(
        {
            "verl.workers.engine_workers:ActorRolloutRefWorker.init_model": None,
            "verl.workers.engine:BaseEngine.forward_backward_batch": "self, data, loss_function, ...",
            "verl.workers.engine:BaseEngine.disable_adapter": "self",
            "verl.workers.utils.losses:ppo_loss": "config, model_output, data, ...",
            "verl.workers.utils.padding:no_padding_2_padding": "tensor, data",
        }
    )
    worker = sys.modules["verl.workers.engine_workers"].ActorRolloutRefWorker
    loss = sys.modules["verl.workers.utils.losses"].ppo_loss
    watched = [(worker, _Watched(role, _adapt)) for role in ("actor", "ref")]
    uses = [(worker.init_model, "self.actor = "), (worker.init_model, "self.ref = ")]
    uses += [(loss, 'data["ref_log_prob"]'), (loss, 'model_output["log_probs"]')]
    for module, name in _DRIVERS.items():
        if driver := getattr(sys.modules.get(module), name, None):  # only the driver's process has one
            watched.append((driver, _Watched("kl_ctrl_in_reward", _refuse_kl_in_reward, on_read=True)))
            uses.append((driver.__init__, "self.kl_ctrl_in_reward = "))
    if gone := [(code, text) for code, text in uses if text not in inspect.getsource(code)]:
        raise HOST.error(*(f"{code.__qualname__} no longer has {text.strip()}" for code, text in gone))
    for cls, attribute in watched:
        setattr(cls, attribute.name, attribute)


class _Watched:
    """An instance attribute that calls `notify(instance, name, value)` before it is set to anything."""

    def __init__(self, name: str, notify: Callable[[Any, str, Any], None], on_read: bool = False) -> None:
        self.name, self.notify, self.on_read = name, notify, on_read

    def __set__(self, instance: Any, value: Any) -> None:
        if value:
            self.notify(instance, self.name, value)
        vars(instance)[self.name] = value

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if self.name not in vars(instance):
            raise AttributeError(self.name)
        if (value := vars(instance)[self.name]) and self.on_read:  # it may have been set before the import
            self.notify(instance, self.name, value)
        return value


def _adapt(worker: Any, role: str, training_worker: Any) -> None:
    """Puts our methods in front of an engine's. It has not loaded its weights yet."""
    engine, config = training_worker.engine, worker.config
    if (strategy := engine.engine_config.strategy) not in _ENGINES:
        raise ValueError(
            f"actor_rollout_ref.{role}.strategy is {strategy}, for which nemo_logprobs.compat.verl has no "
            f"adapter. Use one of {', '.join(_ENGINES)}, or remove it from external_lib."
        )
    sampling = _drawn(config.rollout)
    ours = importlib.import_module(f"{__package__}.{_ENGINES[strategy]}").Scoring
    ours.check(engine, sampling)
    engine.__class__ = type(type(engine).__name__, (ours, type(engine)), {})

    tokenizer = engine.model_config.tokenizer
    masks_padding = has_filter(sampling) and config.rollout.name == "vllm" and tokenizer is not None
    engine.scorer = Scorer(
        sampling,
        vocab_size=len(tokenizer) if masks_padding else None,
        is_reference=role == "ref",
        kl_in_loss=config.actor.use_kl_loss,
    )


def _drawn(rollout: Any) -> Sampling:
    version = vllm_version() if rollout.name == "vllm" else None
    loaded = load_sampling({"actor_rollout_ref": {"rollout": rollout}}, engine_version=version)
    if rollout.calculate_log_probs and has_filter(loaded.drawn) and not has_filter(loaded.reported):
        raise ValueError(
            f"The logprobs of {loaded.engine} ({loaded.logprobs_mode}) leave out top_k and top_p, so verl's "
            "rollout correction would compare two different distributions. Set "
            "actor_rollout_ref.rollout.calculate_log_probs=False, or use vLLM with "
            "actor_rollout_ref.rollout.logprobs_mode=processed_logprobs."
        )
    return loaded.drawn


def _refuse_kl_in_reward(driver: Any, _name: str, _controller: Any) -> None:
    if has_filter(_drawn(driver.config.actor_rollout_ref.rollout)):
        raise kl_in_reward_error()
