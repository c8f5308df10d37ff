"""The checks on the checkpoints that come before any scoring."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import torch

from ...rollouts.pretrained import model_config
from .plan import CheckPlan

_MEDIA_KEYS = [f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index")]


def model_names(also_model: Any) -> list[str]:
    several = isinstance(also_model, Iterable) and not isinstance(also_model, str | torch.nn.Module)
    names = list(also_model) if several else [also_model] * (also_model is not None)
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise ValueError(f"also_model has a {type(name).__name__}. Pass folders or hub names.")
    return list(dict.fromkeys(map(os.fspath, names)))


def check_models(plan: CheckPlan, loaded: Any) -> None:
    """Refuse a bad checkpoint now, rather than after the scoring. `loaded` is the user's model, or None."""
    if plan.trust_remote_code and plan.model is not None and plan.model_place is not None:
        raise ValueError(
            f"{plan.source} names the model {plan.model!r}, and a file may not choose what code runs. "
            "With --trust-remote-code, name the model yourself, with --model."
        )
    if not plan.also_models:
        return
    if plan.model is None:
        raise ValueError(
            "--also-model needs a first model to compare with. Pass --model, without --no-model."
        )
    first = model_config(plan.model, plan.trust_remote_code) if loaded is None else loaded.config
    expected = first.get_text_config().vocab_size
    for name in plan.also_models:
        try:
            size = model_config(name, plan.trust_remote_code).get_text_config().vocab_size
        except ValueError as error:
            raise ValueError(f"--also-model: {error}") from error
        if size != expected:
            raise ValueError(
                f"--also-model: {name!r} has a vocabulary of {size}, and {plan.model!r} one of {expected}. "
                "Give another checkpoint of the same model."
            )


def leave_out_media(plan: CheckPlan, config: Any) -> None:
    """A rollout file has no pixels, so a rollout whose context has an image's tokens cannot be scored."""
    media = {token for key in _MEDIA_KEYS if isinstance(token := getattr(config, key, None), int)}
    if not media:
        return
    for one in plan.comparisons():
        sampled = set(one.sampled)  # the engine, too, took a sampled one for text
        if any(token in media and at not in sampled for at, token in enumerate(one.ids)):
            plan.leave_out(one, "they have an image, a video or audio, and only text is scored")
    if not any(plan.labels.values()):
        raise ValueError(
            f"{plan.source}: nothing compared. Every rollout has an image, a video or audio, and only text "
            "is scored. Pass --no-model to compare the trainer's logprobs with the sampler's."
        )
