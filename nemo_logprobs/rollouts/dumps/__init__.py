"""Rollouts from the files that trainers already write, or from our own. A file is known by what it holds."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from ..reader import read_values
from ..record import Rollout, from_stored_json, split_keys
from . import nemo_rl, slime, verl
from .file import RolloutFile, holds

_ZIP, _PICKLE, _PARQUET = b"PK\x03\x04", b"\x80", b"PAR1"
_OURS = ("prompt_token_ids", "token_ids", "logprobs")
_TORN = "Rollouts that were cut off while they were written, and are left out"


def open_file(path: str) -> RolloutFile:
    """Only the first bytes are read now. No file can run code."""
    start = b""
    if os.path.isfile(path) or not os.path.exists(path):  # a pipe can be read once, and is taken for JSON
        with open(path, "rb") as raw:
            start = raw.read(4)
    if start.startswith(_PICKLE):
        raise ValueError(verl.refusal(path))
    if start == _PARQUET:
        raise ValueError(
            f"{path} is a parquet table, which is not read. TRL's tables of completions hold text, and no "
            "token ids or logprobs. Save a batch from the training loop with dump_batch."
        )
    file = RolloutFile(name=path, unit="sample" if start == _ZIP else "line")
    file.rollouts = slime.read(file) if start == _ZIP else _read_json(file)
    return file


def _read_json(file: RolloutFile) -> Iterator[tuple[int, Rollout]]:
    from_nemo_rl = nemo_rl.Reader(file)

    def convert(value: object) -> Rollout:
        ours = split_keys("A rollout", value, _OURS)[0]
        assert isinstance(value, Mapping)
        if "prompt_token_ids" not in ours and nemo_rl.wrote(value):
            return from_nemo_rl(value)
        try:
            return from_stored_json(value)
        except ValueError as error:
            if len(ours) == len(_OURS):
                raise
            raise ValueError(f"{error} This one {holds(value)}.") from None

    def count_torn(line: int) -> None:
        file.notes[_TORN] += 1

    return read_values(file.name, convert, on_torn=count_torn)
