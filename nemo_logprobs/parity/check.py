"""`check_parity` and `assert_parity`."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ..config.checkpoint import Checkpoint
from ..distributed import launch
from ..rollouts.pretrained import evaluating
from ..rollouts.record import Rollout, from_json, origin_value
from .cleanup import temporary_folder
from .examine import examine, examine_without_model
from .inputs.engine import TrainerConfig
from .inputs.files import open_inputs
from .inputs.models import check_models, leave_out_media, model_names
from .inputs.plan import CheckPlan
from .inputs.read import plan_files
from .report.result import ParityReport
from .report.summary import Decode, summarise

Name = str | os.PathLike[str]
Rollouts = Name | Iterable[Name] | Iterable[Rollout | Mapping[str, Any]]


def check_parity(
    rollouts: Rollouts,
    *,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    dtype: str | torch.dtype | None = None,
    engine_kind: str | None = None,
    engine_version: str | None = None,
    logprobs_mode: str | None = None,
    config: Any = None,
    use_model: bool = True,
    tp: int | None = None,
    device: str | None = None,
    progress: bool = False,
    sampling_params: Mapping[str, Any] | None = None,
    also_model: Name | Iterable[Name] = (),
    trust_remote_code: bool = False,
) -> ParityReport:
    """Check a sampler's logprobs, and a trainer's if there are any, and name the cause of a mismatch.

    Args:
        rollouts: A rollout file, a dump of NeMo RL's or slime's, a folder of them, or a list of such paths.
            Or `Rollout`s or mappings with a file's keys, which count as its lines.
        model: A folder, a hub name, or a whole transformers model, which is used where it is and left as it
            was. This and the next four supply or replace the rollouts' keys of the same names.
        config: A trainer's config, as for `load_sampling`. It stands in for absent `sampling_params`, model
            and dtype, and remedies name its keys.
        use_model: False compares the trainer's logprobs with the sampler's, and loads nothing.
        tp: The ranks to shard over. Under torchrun they are its ranks: all must call, and all get the
            report. By default the check runs in this process alone.
        device: "cpu" or "cuda". By default a GPU, if there is one for each rank.
        progress: Show it on stderr.
        sampling_params: For rollouts that state none, as in a trainer's dump. They win over `config`.
        also_model: Other checkpoints, by folder or hub name. If a side's errors look like other weights,
            each is loaded in turn, to see whether that side ran it.
        trust_remote_code: Run the code that comes with these checkpoints. `model` or `config` must name the
            model: a rollout file never chooses what code runs.

    Raises:
        ValueError: For bad input, with its line and cause, and if nothing could be compared.
    """
    loaded: Any = model if isinstance(model, torch.nn.Module) else None
    _check_arguments(loaded, model is not None and not use_model, tp, device)
    also_models, params = model_names(also_model), _sampling_params(sampling_params)
    name = model if loaded is None else loaded.name_or_path or type(loaded).__name__
    name = os.fspath(name) if isinstance(name, os.PathLike) else name
    engine = {"engine_kind": engine_kind, "engine_version": engine_version, "logprobs_mode": logprobs_mode}
    stated = {"model": name, "dtype": str(dtype) if isinstance(dtype, torch.dtype) else dtype} | engine
    overrides = {key: origin_value(key, value) for key, value in stated.items() if value is not None}
    trainer = None if config is None else TrainerConfig(config, params)
    source, files, notes = open_inputs(rollouts)
    with temporary_folder() as folder:
        plan = plan_files(source, files, folder / "plan", overrides, trainer, use_model, params)
        for note in notes:
            plan.note(note)
        plan.also_models, plan.trust_remote_code = also_models, trust_remote_code
        check_models(plan, loaded)
        if plan.model is None:
            return summarise(plan, examine_without_model(plan), 1, "cpu", None)
        if loaded is not None:
            with evaluating(loaded):
                return _check(loaded.device, plan, progress, loaded)
        joining = joins(tp)
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if joining else tp or 1
        kind = device or choose_device(ranks_here)
        if device is None and kind == "cpu" and torch.cuda.is_available():
            plan.note(f"There are fewer GPUs than the {ranks_here} ranks, so the CPU is used.")
        if tp is None or (tp == 1 and not joining):
            return _check(torch.device(kind), plan, progress)
        report: list[Any] = [launch.run(_check_on_ranks, plan, progress, joining, ranks=tp, device=kind)]
        if joining:
            dist.broadcast_object_list(report, src=0)
        return report[0]


def assert_parity(rollouts: Rollouts, *, allow_inconclusive: bool = False, **options: Any) -> ParityReport:
    """`check_parity`, with its options, that raises an AssertionError with the summary unless they match."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    report = check_parity(rollouts, **options)
    if report.verdict == "mismatch" or (report.verdict == "inconclusive" and not allow_inconclusive):
        raise AssertionError(str(report))
    return report


def _check_arguments(loaded: Any, unwanted: bool, tp: object, device: object) -> None:
    if unwanted:
        raise ValueError("A model is given, but is not to be used. Leave out one or the other.")
    if tp is not None and (not isinstance(tp, int) or tp < 1):
        raise ValueError(f"The number of ranks is {tp!r}. It must be at least 1.")
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"The device is {device!r}. It must be 'cpu' or 'cuda'.")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("The device is 'cuda', but torch finds no GPU. Use 'cpu'.")
    if loaded is not None and not hasattr(loaded, "get_output_embeddings"):
        raise ValueError(f"model is a {type(loaded).__name__}. Pass a transformers model, without a wrapper.")
    if loaded is not None and (tp is not None or device is not None):
        raise ValueError("A loaded model runs where it is. Leave out tp and device, or pass its folder.")


def _sampling_params(given: Any) -> dict[str, Any]:
    """Validated, as a file's would be."""
    empty = {"prompt_token_ids": [0], "token_ids": [], "logprobs": []}
    return from_json(empty | {"sampling_params": given}).sampling_params


def joins(tp: int | None) -> bool:
    """Whether to join a launcher's ranks. With tp=1 only torchrun counts: a stray RANK is ignored."""
    return tp is not None and (dist.is_torchelastic_launched() or (tp > 1 and launch.is_rank()))


def choose_device(ranks_here: int) -> str:
    return "cuda" if torch.cuda.device_count() >= ranks_here else "cpu"


def _check_on_ranks(device: torch.device, plan: CheckPlan, progress: bool, joined: bool) -> Any:
    group = dist.group.WORLD if dist.get_world_size() > 1 else None
    shard_body = joined or device.type != "cpu"  # local CPU ranks already share the mmapped checkpoint
    return _check(device, plan, progress and dist.get_rank() == 0, None, group, shard_body)


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """Without the autocast or the TF32 of a training loop that calls the check."""
    with contextlib.ExitStack() as stack:
        for device_type in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        with contextlib.suppress(RuntimeError):  # raised if the backends have different precisions
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        yield


@torch.no_grad()
@_full_precision()
def _check(
    device: torch.device,
    plan: CheckPlan,
    progress: bool,
    loaded: Any = None,
    group: dist.ProcessGroup | None = None,
    shard_body: bool = False,
) -> Any:
    """The report on rank 0, and None on the others."""
    from .scoring.model import ShardedModel, load  # only now is transformers imported

    assert plan.model is not None
    if loaded is None:
        if progress:
            print(f"Loading {plan.model!a}", file=sys.stderr)
        try:
            loaded = load(plan.model, getattr(torch, plan.dtype or "float32"), device, plan.trust_remote_code)
        except ValueError as error:
            if plan.model_place is None:
                raise
            line, rollout = plan.model_place
            raise plan.error(line, error, rollout) from error
    elif (dtype := str(loaded.dtype).removeprefix("torch.")) != (plan.dtype or "float32"):
        plan.note(f"The model that was passed runs in {dtype}, not in {plan.dtype or 'float32'}.")
    leave_out_media(plan, loaded.config)
    model = ShardedModel(loaded, device, group, shard_body, plan.trust_remote_code)
    if (outcome := examine(plan, model, progress)) is None:
        return None
    return summarise(plan, outcome, group.size() if group else 1, device.type, _decoder(model.checkpoint))


def _decoder(checkpoint: Checkpoint | None) -> Decode | None:
    """The checkpoint's tokenizer, if it has one."""
    with contextlib.suppress(ValueError):
        if checkpoint and (tokenizer := checkpoint.tokenizer()):
            return lambda ids: tokenizer.decode(ids, skip_special_tokens=False)
    return None
