"""`install`: which of NeMo RL's names are replaced, and how that reaches its Ray workers."""

from __future__ import annotations

import dataclasses
import functools
import importlib.machinery
import inspect
import sys
import warnings
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...distributed.dtensor import is_dtensor
from ...prepare.head import validate_sample_grad_below
from ..seams import Host, original
from . import distillation, fused, logprobs, scoring
from .common import EngineParams, TrainingSamplingParams, with_engine
from .engine import Engine, engine_of

HOST = Host("NeMo RL", "0.7.0 or commit 7ea279a")

UTILS = "nemo_rl.distributed.model_utils"
AUTOMODEL = "nemo_rl.models.automodel.train"
MEGATRON = "nemo_rl.models.megatron.train"
V1_WORKER = "nemo_rl.models.policy.workers.dtensor_policy_worker"
WORKER_GROUPS = "nemo_rl.distributed.worker_groups"
GRPO = "nemo_rl.algorithms.grpo"

# Scoring and the loss must be switched together, so NeMo RL has to have each of these.
SCORING: list[Any] = [
    logprobs.from_parallel_logits_to_logprobs,
    logprobs.from_parallel_logits_to_logprobs_packed_sequences,
    logprobs.get_logprobs_from_vocab_parallel_logits,
    fused.next_token_logprobs,
]
# These are switched in the releases that have them.
OTHERS: list[Any] = [
    logprobs.DistributedLogprob,
    logprobs.dtensor_from_parallel_logits_to_logprobs,
    fused.from_parallel_hidden_states_to_logprobs,
    distillation.ChunkedDistributedEntropy,
    distillation.ChunkedDistributedGatherLogprob,
    distillation.DistributedCrossEntropy,
    distillation.distributed_vocab_topk,
    distillation.gather_logits_at_global_indices,
    distillation.get_distillation_topk_logprobs_from_logits,
    distillation.vocab_parallel_log_softmax,
]
_UNUSED = {"output_weight"}  # 0.6.0 passes it to the fused head, which doesn't read it

Replacements = dict[str, Callable[[Any], Any]]  # by path: from NeMo RL's object to ours

_engine = Engine()  # this process's. Ray gives each worker a process of its own
_sample_grad_below: float | None = None


def install(*, sample_grad_below: float | None = None) -> None:
    """Switches NeMo RL's scoring and losses to this package. Call it in the driver, before `setup`.

    Policy workers that are started afterwards make the same call, so their environments need this package
    too. A module of NeMo RL that is not loaded yet is checked and switched when it is imported. A second
    call changes only the setting below.

    Args:
        sample_grad_below: As in `linear_token_logprobs`, for the fused loss.

    Raises:
        ImportError: If NeMo RL is absent, or something that this relies on has moved. Nothing is changed.
        ValueError: For a bad `sample_grad_below`.
    """
    global _sample_grad_below
    validate_sample_grad_below(sample_grad_below)
    HOST.require(f"{UTILS}:__name__")  # If NeMo RL is absent, say so once.
    _switch({UTILS} | (_MODULES.keys() & sys.modules.keys()))
    if _SwitchOnImport not in sys.meta_path:
        sys.meta_path.insert(0, _SwitchOnImport)
    _sample_grad_below = sample_grad_below


def _switch(modules: Collection[str]) -> None:
    replacements: Replacements = {}
    for module in sorted(modules):
        replacements |= _MODULES[module]()
    alone = [
        f"{GRPO}:need_top_k_or_top_p_filtering",
        f"{MEGATRON}:apply_temperature_scaling",
        f"{V1_WORKER}:pack_sequences",
    ]
    HOST.replace(replacements, alone)
    if V1_WORKER in modules:  # Ray gives an actor's class its own copy of each inherited method.
        for actor in _subclasses(sys.modules[V1_WORKER].DTensorPolicyWorkerImpl):
            method = vars(actor).get("_apply_temperature_scaling")
            if method is not None and not hasattr(method, "returns_dtensor"):
                actor._apply_temperature_scaling = _as_dtensor(method)


def _in_utils() -> Replacements:
    present = [ours for ours in OTHERS if hasattr(sys.modules[UTILS], ours.__name__)]
    return {f"{UTILS}:{ours.__name__}": functools.partial(_counterpart, ours) for ours in SCORING + present}


def _in_automodel() -> Replacements:
    _probe_temperature(AUTOMODEL)
    path = f"{AUTOMODEL}:LogprobsPostProcessor._compute_local_logprobs"
    HOST.require(path)

    def scores_next_tokens() -> bool:
        processor = SimpleNamespace(sampling_params=None, logprob_chunk_size=None)
        logits = torch.tensor([[[0.25, 0.75], [0.5, 0.5]]]).log()
        found = original(path)(processor, logits=logits, input_ids=torch.tensor([[0, 1]]))
        return found.shape == (1, 1) and abs(found.exp().item() - 0.75) < 1e-4

    HOST.probe(f"{path} gives each next token's logprob", scores_next_tokens)
    return {path: _score_whole, f"{AUTOMODEL}:LogprobsPostProcessor.__call__": scoring.with_pack_boundaries}


def _in_megatron() -> Replacements:
    _probe_temperature(MEGATRON)
    return {
        f"{MEGATRON}:forward_with_post_processing_fn": lambda theirs: fused.in_a_step(theirs, _new_step),
        f"{MEGATRON}:apply_temperature_scaling": fused.only_for_logits,
    }


def _in_v1_worker() -> Replacements:
    return {
        f"{V1_WORKER}:DTensorPolicyWorkerImpl._apply_temperature_scaling": _as_dtensor,
        f"{V1_WORKER}:pack_sequences": scoring.marking_boundaries,
    }


def _in_worker_groups() -> Replacements:
    path = f"{WORKER_GROUPS}:RayWorkerBuilder"
    HOST.probe(f"{path} keeps a worker's keywords", lambda: original(path)("a.B", key=1).kwargs == {"key": 1})
    return {f"{path}.__init__": _pass_on}


def _in_grpo() -> Replacements:
    """After 0.7.0 it asks whether there is a filter in one place, in order to forbid the fused loss."""
    name = "need_top_k_or_top_p_filtering"
    if inspect.getsource(sys.modules[GRPO]).count(f"{name}(") != 1:
        return {}
    return {f"{GRPO}:{name}": lambda _theirs: lambda sampling_params: False}


# Each backend's environment can import only some of these.
_MODULES: dict[str, Callable[[], Replacements]] = {
    UTILS: _in_utils,
    AUTOMODEL: _in_automodel,
    MEGATRON: _in_megatron,
    V1_WORKER: _in_v1_worker,
    WORKER_GROUPS: _in_worker_groups,
    GRPO: _in_grpo,
}


def _probe_temperature(module: str) -> None:
    path = f"{module}:apply_temperature_scaling"

    def divides() -> bool:
        logits = torch.ones(1, 1, 1)
        original(path)(logits, sampling_params=TrainingSamplingParams(temperature=0.5))
        return logits.item() == 2

    HOST.probe(f"{path} divides the logits by the temperature", divides)


def _described(sampling_params: Any) -> EngineParams:
    return with_engine(sampling_params, _engine)


def _new_step(sampling_params: Any) -> fused.Step:
    return fused.Step(_described(sampling_params), _sample_grad_below)


def _counterpart(ours: Any, theirs: Any) -> Any:
    """Takes NeMo RL's arguments, in whatever order, and gives them to ours by name."""
    if hasattr(ours, "apply"):  # an autograd Function
        signature = inspect.signature(functools.partial(theirs.forward, None))  # without ctx
        apply = _by_name(ours.apply, theirs.apply, signature)
        return type(ours.__name__, (), {"apply": staticmethod(apply)})
    return functools.wraps(theirs)(_by_name(ours, theirs, inspect.signature(theirs)))


def _by_name(ours: Any, theirs: Any, signature: inspect.Signature) -> Callable[..., Any]:
    known = inspect.signature(ours).parameters

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = {name: value for name, value in bound.arguments.items() if name in known}
        for name in bound.arguments.keys() - known.keys() - _UNUSED:
            if bound.arguments[name] is not signature.parameters[name].default:
                # Only NeMo RL knows what it means, and to drop it might change the result.
                warnings.warn(
                    f"nemo_logprobs does not know the argument {name} of {ours.__qualname__}, so NeMo RL "
                    f"runs those calls itself. Use NeMo RL {HOST.versions}, or a newer nemo_logprobs.",
                    stacklevel=2,
                )
                return theirs(*args, **kwargs)
        if "sampling_params" in given:
            given["sampling_params"] = _described(given["sampling_params"])
        return ours(**given)

    return call


def _score_whole(theirs: Any) -> Callable[..., Tensor]:
    """The v2 worker's scoring at TP=1."""

    def score(self: Any, logits: Tensor, input_ids: Tensor) -> Tensor:
        params = _described(self.sampling_params)
        return logprobs.get_next_token_logprobs_from_logits(input_ids, logits, sampling_params=params)

    return _counterpart(score, theirs)


def _as_dtensor(temper: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The v1 worker scores plain logits inline. As a DTensor over one rank, they take its path for TP."""

    @functools.wraps(temper)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        logits = temper(self, *args, **kwargs)
        is_scoring = self.sampling_params is not None and not torch.is_grad_enabled()
        if is_scoring and not is_dtensor(logits) and self.tp_mesh.size() == 1:
            return DTensor.from_local(logits, self.tp_mesh, [Shard(-1)])
        return logits

    wrapped.returns_dtensor = True  # type: ignore[attr-defined]
    return wrapped


def _pass_on(init: Callable[..., None]) -> Callable[..., None]:
    """Adds an argument for policy workers, which ignore keywords that they don't know."""

    @functools.wraps(init)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if "init_reference_model" in self.kwargs:  # No other kind of worker has one.
            policy = self.args[0] if self.args else self.kwargs["config"]
            if _sample_grad_below is not None and self.kwargs.get("init_optimizer", True):
                _require_fused_loss(policy)
            self.kwargs["nemo_logprobs"] = _InstallOnArrival(engine_of(policy), _sample_grad_below)

    return wrapped


def _require_fused_loss(policy: Any) -> None:
    megatron = policy.get("megatron_cfg") or {}
    is_fused = megatron.get("use_fused_linear_logprobs") or megatron.get("use_linear_ce_fusion_loss")
    if not (megatron.get("enabled") and is_fused):
        raise ValueError(
            "install() was given sample_grad_below, which is for the fused loss. Remove it, or use Megatron "
            "with policy.megatron_cfg.use_fused_linear_logprobs (use_linear_ce_fusion_loss in 0.7.0)."
        )


@dataclasses.dataclass
class _InstallOnArrival:
    """Calls `install` in each process that unpickles it: Ray's initializer, and from there the worker."""

    engine: Engine
    sample_grad_below: float | None

    def __reduce__(self) -> tuple[Callable[..., _InstallOnArrival], tuple[Any, ...]]:
        return _arrive, (self.engine, self.sample_grad_below)


def _arrive(engine: Engine, sample_grad_below: float | None) -> _InstallOnArrival:
    global _engine
    install(sample_grad_below=sample_grad_below)
    _engine = engine
    return _InstallOnArrival(engine, sample_grad_below)


class _SwitchOnImport:
    """A finder for `sys.meta_path`, which switches a module of `_MODULES` as soon as its code has run."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in _MODULES else None
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_switch(module: Any) -> None:
                run(module)
                _switch([name])

            spec.loader.exec_module = run_and_switch
        return spec


def _subclasses(cls: Any) -> list[Any]:
    return [each for child in cls.__subclasses__() for each in (child, *_subclasses(child))]
