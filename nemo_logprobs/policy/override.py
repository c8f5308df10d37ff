"""The mixin's `sampling=`: settings that come with the call, and may differ between its sequences."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..distributed.dtensor import is_dtensor
from ..distributed.exchange import MustMatch
from ..prepare.validation import describe
from ..sampling import FLAGS, OFF, Sampling, setting
from .sequence import Alignment


def for_tokens(sampling: Any, rows: Alignment, reference: bool, tempered: bool) -> Sampling:
    """Validates the settings, and gives each tensor among them the shape of the ids."""
    if not isinstance(sampling, Sampling):
        raise ValueError(f"sampling is {describe(sampling)}. Pass a Sampling, such as Sampling(top_p=0.9).")
    if tempered:
        raise ValueError(
            "tempered=True refers to the config's temperature, which sampling replaces. Pass undivided "
            "logits, or give sampling a temperature of 1 and leave tempered out."
        )
    if reference:
        sampling = Sampling(temperature=sampling.temperature)
    values: dict[str, Any] = {name: _spread(name, setting(sampling, name), rows) for name in OFF}
    return dataclasses.replace(sampling, **values)


def for_rows(sampling: Sampling, rows: Alignment) -> Sampling:
    """After `for_tokens`: each of this rank's rows gets the settings of the token that it predicts."""
    tensors = {name: value for name in OFF if isinstance(value := getattr(sampling, name), Tensor)}
    values: dict[str, Any] = {name: rows.take(value, OFF[name]) for name, value in tensors.items()}
    return dataclasses.replace(sampling, **values)


def sampling_to_match(sampling: Sampling) -> MustMatch:
    """After `for_tokens`: what the ranks must agree on. Only integer tensors can be hashed."""
    values = {f"sampling.{name}": getattr(sampling, name) for name in (*OFF, *FLAGS)}
    return {
        name: value.double().flatten().contiguous().view(torch.int32) if isinstance(value, Tensor) else value
        for name, value in values.items()
    }


def _spread(name: str, value: float | Tensor, rows: Alignment) -> float | Tensor:
    if not isinstance(value, Tensor):
        return value
    ids, bounds = rows.ids, rows.bounds
    sequences = len(ids) if bounds is None else len(bounds) - 1
    if is_dtensor(value) or value.shape not in ((), (1,), (sequences,), (sequences, 1), ids.shape):
        raise ValueError(
            f"{name} is {describe(value)}. It must be a number, or a plain tensor with a value for each of "
            f"this rank's {sequences} sequences, or one shaped like their input_ids, {tuple(ids.shape)}."
        )
    value = value.to(ids.device, torch.float64 if value.is_floating_point() else torch.int64)
    if value.shape == ids.shape:
        return value
    if bounds is None or len(ids) == sequences or value.numel() == 1:
        return value.reshape(-1, 1).expand(ids.shape)
    places = torch.arange(ids.shape[1], device=ids.device)  # the ids are packed too
    return value.flatten()[torch.bucketize(places, bounds[1:-1].long(), right=True)][None]
