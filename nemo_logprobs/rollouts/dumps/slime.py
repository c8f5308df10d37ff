"""slime's dumps, from `--save-debug-rollout-data` and `--save-debug-train-data`.

Each is a `torch.save` of a dict. A sample's `tokens` are its prompt and its response, unpadded. Its other
lists have an entry for each of the last `response_length` tokens.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ..record import Rollout, bad, token_ids
from .file import RolloutFile, count, flags, holds, logprobs, require
from .torch_file import load, plain

_TRAIN_NAMES = {"response_lengths": "response_length", "loss_masks": "loss_mask"}
_IDS, _OFFSETS = "rollout_top_p_token_ids", "rollout_top_p_token_offsets"
_COLUMNS = ("tokens", *_TRAIN_NAMES, "rollout_log_probs", "log_probs", _IDS, _OFFSETS)
_REMEDY = "slime's own generate function records them. A custom one must pass them to append_response_tokens."
_REMOVED = "Samples left out for remove_sample"


def read(file: RolloutFile) -> Iterator[tuple[int, Rollout]]:
    file.trainer = "slime"
    for number, sample in enumerate(_samples(file.name, load(file.name)), 1):
        try:
            rollout = _rollout(file, sample)
        except ValueError as error:
            raise ValueError(f"{file.name}, sample {number}: {error}") from None
        yield number, rollout


def _samples(name: str, dump: Any) -> list[Any]:
    if isinstance(dump, Mapping) and isinstance(dump.get("samples"), list):
        return dump["samples"]
    # Earlier train dumps are a file for each rank, with a list for each key.
    if isinstance(dump, Mapping) and isinstance(data := dump.get("rollout_data"), Mapping):
        columns = {key: data[key] for key in _COLUMNS if isinstance(data.get(key), list)}
        return [dict(zip(columns, row, strict=True)) for row in itertools.zip_longest(*columns.values())]
    raise ValueError(
        f"{name} {holds(dump)}, and has no list of samples. Give a dump from slime's "
        "--save-debug-rollout-data or --save-debug-train-data, or save your tensors with dump_batch."
    )


def _rollout(file: RolloutFile, sample: Any) -> Rollout:
    if not isinstance(sample, Mapping):
        raise ValueError(f"It {holds(sample)}. Each sample must be a dict, as Sample.to_dict gives.")
    sample = {_TRAIN_NAMES.get(key, key): value for key, value in sample.items()}

    def get(name: str) -> Any:
        return plain(name, sample.get(name))

    require(sample, ("tokens", "response_length"), "slime writes them for every sample.")
    ids = token_ids("tokens", get("tokens"))
    length = count("response_length", get("response_length"), max(len(ids) - 1, 0))
    mask = [True] * length if get("loss_mask") is None else flags("loss_mask", get("loss_mask"), length)
    if get("remove_sample"):
        file.notes[_REMOVED] += 1
        mask = [False] * length
    if any(mask):  # a sample that was aborted before its first token has no logprobs
        require(sample, ["rollout_log_probs"], _REMEDY)
    sampler, trainer = (
        None if (values := get(name)) is None else logprobs(name, values, length)
        for name in ("rollout_log_probs", "log_probs")
    )
    return Rollout(
        prompt_token_ids=ids[: len(ids) - length],
        token_ids=ids[len(ids) - length :],
        loss_mask=mask,
        logprobs=sampler or [None] * length,
        trainer_logprobs=trainer,
        sampling_mask=_kept_sets(get(_IDS), get(_OFFSETS), length),
        engine_kind="slime",
    )


def _kept_sets(ids: Any, offsets: Any, length: int) -> list[list[int]] | None:
    """Token i's set is ids[offsets[i]:offsets[i + 1]]. It is empty for a token that was not sampled."""
    if ids is None and offsets is None:
        return None
    ids, offsets = token_ids(_IDS, ids), token_ids(_OFFSETS, offsets)
    if len(offsets) != length + 1 or (offsets[0], offsets[-1]) != (0, len(ids)) or offsets != sorted(offsets):
        raise bad(
            _OFFSETS, offsets, f"{length + 1} numbers that rise from 0 to {len(ids)}, the number of ids"
        )
    return [ids[start:stop] for start, stop in itertools.pairwise(offsets)]
