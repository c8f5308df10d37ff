"""The driver compares the old logprobs with the reference's and the rollout's, which may have no filter.

So the actor returns its logprobs of those kinds too. This carries them into the driver's batch, and shows
them to the functions that compare in place of `old_log_probs`.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any
from unittest import mock

from ..seams import arguments
from .scoring import REPORTED, UNFILTERED, Scorer, bypasses, flag, has_filter

_KEYS = (UNFILTERED, REPORTED)
_ADAPTED = "nemo_logprobs_driver"  # in the batch's meta_info, which reaches the workers
_OLD_TRAINER = "verl.trainer.ppo.ray_trainer"  # gone in 0.10, which has the V1 trainer alone
_CORRECTION = "verl.trainer.ppo.rollout_corr_helper:compute_rollout_correction_and_add_to_batch"


def replacements() -> dict[str, Callable[[Any], Any]]:
    has_old_trainer = importlib.util.find_spec(_OLD_TRAINER) is not None
    rewards = _OLD_TRAINER if has_old_trainer else "verl.trainer.ppo.trainer_utils"
    found: dict[str, Callable[[Any], Any]] = {
        f"{rewards}:apply_kl_penalty": functools.partial(_comparing, UNFILTERED),
        _CORRECTION: functools.partial(_comparing, REPORTED),
        "verl.utils.debug.metrics:calculate_debug_metrics": functools.partial(_comparing, REPORTED),
    }
    if has_old_trainer:
        found[f"{_OLD_TRAINER}:RayPPOTrainer._compute_old_log_prob"] = _keeping_ours
    if importlib.util.find_spec("transfer_queue"):  # Only the V1 trainer needs it.
        found["transfer_queue:kv_batch_get"] = _fetching_ours
    return found


def _comparing(key: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        data = next(iter(arguments(function, *args, **kwargs).arguments.values()))  # a DataProto
        if key not in data.batch:
            return function(*args, **kwargs)
        old = data.batch["old_log_probs"]
        data.batch["old_log_probs"] = data.batch[key]
        try:
            return function(*args, **kwargs)
        finally:
            data.batch["old_log_probs"] = old

    return wrapped


def _keeping_ours(compute_old_log_prob: Callable[..., Any]) -> Callable[..., Any]:
    """`RayPPOTrainer` takes the keys that it knows from the workers' output, and drops the rest."""

    @functools.wraps(compute_old_log_prob)
    def wrapped(self: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        from verl.workers.utils.padding import no_padding_2_padding

        compute, ours = self.actor_rollout_wg.compute_log_prob, {}

        def compute_and_keep(data: Any) -> Any:
            output = compute(data)
            ours.update(
                {key: no_padding_2_padding(output[key], data).float() for key in _KEYS if key in output}
            )
            return output

        batch.meta_info[_ADAPTED] = True
        with mock.patch.object(self.actor_rollout_wg, "compute_log_prob", compute_and_keep):
            results = compute_old_log_prob(self, batch, *args, **kwargs)
        results[0].batch.update(ours)
        return results

    return wrapped


def _fetching_ours(kv_batch_get: Callable[..., Any]) -> Callable[..., Any]:
    """The V1 trainer leaves the workers' output in a TransferQueue, and fetches the fields that it names."""

    @functools.wraps(kv_batch_get)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        from verl.workers.utils.padding import response_from_nested

        call = arguments(kv_batch_get, *args, **kwargs)
        fields = call.arguments["select_fields"] or ()
        if "response_mask" not in fields or not ("rollout_log_probs" in fields or "ref_log_prob" in fields):
            return kv_batch_get(*args, **kwargs)
        call.arguments["select_fields"] = [*fields, *_KEYS]  # It leaves out any that aren't there.
        data = kv_batch_get(*call.args, **call.kwargs)
        for key in _KEYS:
            if key in data:
                data[key] = response_from_nested(data[key], data["response_mask"])
        return data

    return wrapped


def require_adapted_driver(scorer: Scorer, data: Any) -> None:
    """In a worker. verl's two main drivers import `external_lib`, and 0.9's experimental ones don't."""
    if not has_filter(scorer.drawn) or flag(data, _ADAPTED):
        return
    if data["response_mask"].is_nested or bypasses(data):  # the V1 trainer's batch, or nothing to compare
        return
    if scorer.is_reference and not scorer.kl_in_loss:
        compared = "the reference's, for algorithm.use_kl_in_reward"
    elif scorer.reports and not scorer.is_reference:
        compared = "the rollout's"
    else:
        return
    raise ValueError(
        f"This driver has not imported nemo_logprobs.compat.verl, so it would compare filtered logprobs with "
        f"{compared}, which have no filter. Set VERL_USE_EXTERNAL_MODULES=nemo_logprobs.compat.verl in the "
        "environment of Ray's processes."
    )
