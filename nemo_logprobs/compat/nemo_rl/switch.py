"""`install`: which of NeMo RL's names are replaced, and how that reaches its Ray workers."""

from __future__ import annotations

import functools
import importlib.machinery
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...distributed.dtensor import is_dtensor
from ..seams import Host
from . import distillation, fused, logprobs

HOST = Host("NeMo RL", "0.6.0 (commit 7ea279a)")

UTILS = "nemo_rl.distributed.model_utils"
AUTOMODEL = "nemo_rl.models.automodel.train"
MEGATRON = "nemo_rl.models.megatron.train"
V1_WORKER = "nemo_rl.models.policy.workers.dtensor_policy_worker"
WORKER_GROUPS = "nemo_rl.distributed.worker_groups"
POLICY = "nemo_rl.models.policy.lm_policy"
GRPO = "nemo_rl.algorithms.grpo"

COUNTERPARTS: list[Any] = [
    logprobs.DistributedLogprob,
    logprobs.dtensor_from_parallel_logits_to_logprobs,
    logprobs.from_parallel_logits_to_logprobs,
    logprobs.from_parallel_logits_to_logprobs_packed_sequences,
    logprobs.get_logprobs_from_vocab_parallel_logits,
    logprobs.get_next_token_logprobs_from_logits,
    fused.from_parallel_hidden_states_to_logprobs,
    distillation.ChunkedDistributedEntropy,
    distillation.ChunkedDistributedGatherLogprob,
    distillation.DistributedCrossEntropy,
    distillation.distributed_vocab_topk,
    distillation.gather_logits_at_global_indices,
    distillation.get_distillation_topk_logprobs_from_logits,
    distillation.vocab_parallel_log_softmax,
]


def install() -> None:
    """Switches NeMo RL's scoring and losses to this package. Call it in the driver, before `setup`.

    Policy workers that are started afterwards make the same call, so their environments need this package
    too. A module of NeMo RL that is not loaded yet is checked and switched when it is imported. A second
    call changes nothing.

    Raises:
        ImportError: If NeMo RL is absent, or something that this relies on has moved. Nothing is changed.
    """
    HOST.check({f"{UTILS}:__name__": None})  # If NeMo RL is absent, say so once.
    _switch({UTILS} | (_seams().keys() & sys.modules.keys()))
    if _SwitchOnImport not in sys.meta_path:
        sys.meta_path.insert(0, _SwitchOnImport)


class _Seam(NamedTuple):
    name: str
    parameters: str | None  # as `Host.check` takes them
    make: Callable[[Any], Any] | None = None  # from NeMo RL's object to ours, unless it is only relied on


@functools.cache
def _seams() -> dict[str, list[_Seam]]:
    """By module. Each backend's environment can import only some of them."""
    forward = "..., post_processing_fn, sampling_params, use_fused_linear_logprobs"
    return {
        UTILS: [
            *(seam for ours in COUNTERPARTS for seam in _counterpart(ours)),
            _Seam("_gpt_forward_with_linear_ce_fusion", "..., labels, return_logprobs_for_linear_ce_fusion"),
        ],
        AUTOMODEL: [
            _Seam("LogprobsPostProcessor.__init__", "..., sampling_params"),
            _Seam("LogprobsPostProcessor._compute_local_logprobs", "self, logits, input_ids", _score_whole),
        ],
        MEGATRON: [_Seam("forward_with_post_processing_fn", forward, fused.with_sampling)],
        V1_WORKER: [
            _Seam("get_logprobs_from_vocab_parallel_logits", None),
            _Seam("DTensorPolicyWorkerImpl._apply_temperature_scaling", "self, logits, ...", _as_dtensor),
        ],
        WORKER_GROUPS: [
            _Seam("RayWorkerBuilder.__init__", "self, ray_actor_class_fqn, args, kwargs", _pass_on)
        ],
        POLICY: [_Seam("Policy.__init__", "..., init_reference_model"), _Seam("RayWorkerBuilder", None)],
        GRPO: [_Seam("need_top_k_or_top_p_filtering", "sampling_params", _allow_fused_filters)],
    }


def _switch(modules: Collection[str]) -> None:
    seams = {f"{module}:{seam.name}": seam for module in sorted(modules) for seam in _seams()[module]}
    HOST.check({path: seam.parameters for path, seam in seams.items()})
    HOST.replace(
        {path: seam.make for path, seam in seams.items() if seam.make},
        alone=[f"{GRPO}:need_top_k_or_top_p_filtering"],
    )
    if V1_WORKER in modules:  # Ray gives an actor's class its own copy of each inherited method.
        for actor in _subclasses(sys.modules[V1_WORKER].DTensorPolicyWorkerImpl):
            method = vars(actor).get("_apply_temperature_scaling")
            if method is not None and not hasattr(method, "returns_dtensor"):
                actor._apply_temperature_scaling = _as_dtensor(method)


def _counterpart(ours: Any) -> Iterator[_Seam]:
    """NeMo RL's function must take what ours does, less the parameters that only ours has."""
    extra = ["top_k", "top_p"]
    if ours is fused.from_parallel_hidden_states_to_logprobs:
        extra.append("sampling_params")
    names = ", ".join(p for p in inspect.signature(getattr(ours, "apply", ours)).parameters if p not in extra)
    if inspect.isclass(ours):
        yield _Seam(f"{ours.__name__}.forward", f"ctx, {names}")
        yield _Seam(ours.__name__, None, lambda _: ours)
    elif ours is logprobs.get_next_token_logprobs_from_logits:
        yield _Seam(ours.__name__, names, lambda _: fused.next_token_logprobs)
    else:
        yield _Seam(ours.__name__, names, lambda _: ours)


def _score_whole(_theirs: Any) -> Callable[..., Tensor]:
    """The v2 worker's scoring at TP=1."""

    def _compute_local_logprobs(self: Any, logits: Tensor, input_ids: Tensor) -> Tensor:
        return logprobs.get_next_token_logprobs_from_logits(
            input_ids, logits, sampling_params=self.sampling_params
        )

    return _compute_local_logprobs


def _as_dtensor(temper: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The v1 worker scores plain logits inline. As a DTensor over one rank, they take its path for TP."""

    @functools.wraps(temper)
    def wrapped(self: Any, logits: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        logits = temper(self, logits)
        scoring = self.sampling_params is not None and not torch.is_grad_enabled()
        if scoring and not is_dtensor(logits) and self.tp_mesh.size() == 1:
            return DTensor.from_local(logits, self.tp_mesh, [Shard(-1)])
        return logits

    wrapped.returns_dtensor = True  # type: ignore[attr-defined]
    return wrapped


def _allow_fused_filters(theirs: Any) -> Callable[[Any], bool]:
    """GRPO's module asks whether there is a filter only in order to forbid one with the fused loss."""
    if inspect.getsource(sys.modules[GRPO]).count(f"{theirs.__name__}(") != 1:
        raise HOST.error(f"{GRPO} was expected to call {theirs.__name__} once, to guard the fused loss")
    return lambda sampling_params: False


def _pass_on(init: Callable[..., None]) -> Callable[..., None]:
    """Adds an argument for policy workers, which ignore keywords that they don't know."""

    @functools.wraps(init)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> None:
        if "init_reference_model" in kwargs:  # No other kind of worker has one.
            kwargs["nemo_logprobs"] = _InstallOnArrival()
        init(self, *args, **kwargs)

    return wrapped


class _InstallOnArrival:
    """Calls `install` in each process that unpickles it: Ray's initializer, and from there the worker."""

    def __reduce__(self) -> tuple[Callable[[], _InstallOnArrival], tuple[()]]:
        return _arrive, ()


def _arrive() -> _InstallOnArrival:
    install()
    return _InstallOnArrival()


class _SwitchOnImport:
    """A finder for `sys.meta_path`, which switches a module of `_seams` as soon as its code has run."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in _seams() else None
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_switch(module: Any) -> None:
                run(module)
                _switch([name])

            spec.loader.exec_module = run_and_switch
        return spec


def _subclasses(cls: Any) -> list[Any]:
    return [each for child in cls.__subclasses__() for each in (child, *_subclasses(child))]
