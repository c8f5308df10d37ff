"""`dump_batch`: from a training loop's tensors to a rollout file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..kept import KeptSets
from ..sampling import FLAGS, OFF, Sampling, setting
from .record import ORIGIN, bad, from_json, require_token_versions
from .writer import write_rollouts


def dump_batch(
    path: str | os.PathLike[str],
    input_ids: Tensor,
    mask: Tensor,
    logprobs: Tensor,
    trainer_logprobs: Tensor | None = None,
    *,
    kept: KeptSets | Tensor | None = None,
    attention_mask: Tensor | None = None,
    sampling: Sampling | Mapping[str, Any] | None = None,
    token_versions: Tensor | None = None,
    trainer_version: int | None = None,
    **origin: Any,
) -> int:
    """Add a line to the file for each row that has sampled tokens, and return how many there were.

    Any number of ranks may add to one file at once. It is not a collective.

    Args:
        input_ids: [B, S]: prompts and responses.
        mask: 1 for each sampled token. [B, S], or [B, R] for the last R columns, as in a response mask.
        logprobs: The sampler's, shaped like `mask`, each at the position of the token that it scores.
        trainer_logprobs: The trainer's, likewise.
        kept: A set for each entry of `mask`, or for each 1 in it; or ids [..., K], padded with -1.
        attention_mask: [B, S], 0 for padding. It is needed if there is padding before the last sampled token.
        sampling: A `Sampling`, whose tensors have a value for each row, or a dict with vLLM's names.
        token_versions: Shaped like `mask`: the version of the sampler's weights at each token.
        trainer_version: That of the trainer's weights, if it is not the newest of those.
        origin: model, dtype, engine_kind, engine_version, logprobs_mode and eos_token_id.
    """
    for name, value in origin.items():
        if name not in (*ORIGIN, "eos_token_id"):
            raise ValueError(f"{name} is not an argument. The others are {', '.join(ORIGIN)}, eos_token_id.")
        origin[name] = str(value) if isinstance(value, os.PathLike | torch.dtype) else value
    ids, mask = _matrix("input_ids", input_ids, floating=False), _mask("mask", mask)
    if len(mask) != len(ids) or (offset := ids.shape[1] - mask.shape[1]) < 0:
        raise bad("The shape of mask", list(mask.shape), f"that of input_ids, {list(ids.shape)}, or narrower")
    attention_mask = torch.ones_like(ids) if attention_mask is None else attention_mask
    present = _mask("attention_mask", attention_mask, ids)
    if (mask & ~present[:, offset:]).any():
        raise ValueError("mask marks a token that attention_mask calls padding. Check that they are aligned.")
    tables = {"logprobs": _matrix("logprobs", logprobs, mask, floating=True)}
    if trainer_logprobs is not None:
        tables["trainer_logprobs"] = _matrix("trainer_logprobs", trainer_logprobs, mask, floating=True)
    require_token_versions(trainer_version, token_versions)
    if token_versions is not None:
        token_versions = _matrix("token_versions", token_versions, mask, floating=False)
    sets, params, rollouts = _kept_lists(kept, mask), _sampling_params(sampling, len(ids)), []

    for row in mask.any(1).nonzero().flatten().tolist():
        first, last = mask[row].nonzero()[[0, -1], 0].tolist()
        at = first + present[row, offset + first : offset + last + 1].nonzero().flatten()
        sampled = mask[row, at].tolist()
        line: dict[str, Any] = {
            "prompt_token_ids": ids[row, : offset + first][present[row, : offset + first]],
            "token_ids": ids[row, offset + at],
            "loss_mask": sampled,
            "sampling_mask": None if sets is None else [next(sets) if on else [] for on in sampled],
            "sampling_params": params[row],
        }
        if token_versions is not None:
            versions = zip(token_versions[row, at].tolist(), sampled, strict=True)
            line["token_versions"] = [version if on else None for version, on in versions]
            line["trainer_version"] = trainer_version
        line |= {name: table[row, at].where(mask[row, at], torch.nan) for name, table in tables.items()}
        try:
            rollouts.append(from_json(origin | line))
        except ValueError as error:
            raise ValueError(f"Row {row} of the batch cannot be written: {error}") from None
    return write_rollouts(path, rollouts, mode="a")


def _matrix(name: str, value: Any, like: Tensor | None = None, floating: bool | None = None) -> Tensor:
    if not isinstance(value, Tensor) or hasattr(value, "placements"):
        raise bad(f"The type of {name}", type(value).__name__, "Tensor. Convert it, or gather it, first")
    if value.dim() != 2:
        raise bad(f"The shape of {name}", list(value.shape), "[batch, length]")
    if floating not in (None, value.is_floating_point()):
        expected = "floating point" if floating else "an integer type"
        raise bad(f"The dtype of {name}", value.dtype, f"{expected}. Check the arguments' order")
    if like is not None and value.shape != like.shape:
        other = "input_ids" if name == "attention_mask" else "mask"
        raise bad(f"The shape of {name}", list(value.shape), f"that of {other}, {list(like.shape)}")
    return value.detach().cpu()


def _mask(name: str, value: Any, like: Tensor | None = None) -> Tensor:
    if ((table := _matrix(name, value, like)) != table.bool()).any():
        raise ValueError(f"{name} has values other than 0 and 1. Pass a mask, and unpack packed sequences.")
    return table.bool()


def _kept_lists(kept: KeptSets | Tensor | None, mask: Tensor) -> Iterator[list[int]] | None:
    """The sampled tokens' sets, row by row."""
    if kept is None:
        return None
    if isinstance(kept, Tensor) and kept.dim() > 2 and kept.shape[:-1] != mask.shape:
        raise bad("The shape of kept", list(kept.shape), f"that of mask, {list(mask.shape)}, and then K")
    kept = kept if isinstance(kept, KeptSets) else KeptSets.from_padded(kept)
    if len(kept) not in (mask.numel(), sampled := int(mask.sum())):
        raise bad("The number of kept sets", len(kept), f"{mask.numel()} like mask, or {sampled} like its 1s")
    return iter((kept if len(kept) == sampled else kept[mask.flatten()]).to_lists())


def _sampling_params(sampling: Any, rows: int) -> list[Any]:
    if not isinstance(sampling, Sampling):
        if not isinstance(sampling, Mapping | None):
            raise bad("sampling", sampling, "a Sampling, such as load_sampling(config).drawn, or a dict")
        return [sampling] * rows
    flags = {name: flag for name in FLAGS if (flag := getattr(sampling, name)) != getattr(Sampling, name)}
    columns = []
    for name in OFF:
        values = value.flatten().tolist() if isinstance(value := setting(sampling, name), Tensor) else [value]
        if len(values) not in (1, rows):
            raise bad(f"The number of values of {name}", len(values), f"1, or {rows}: one for each sequence")
        columns.append(values * rows if len(values) == 1 else values)
    return [dict(zip(OFF, row, strict=True)) | flags for row in zip(*columns, strict=True)]
