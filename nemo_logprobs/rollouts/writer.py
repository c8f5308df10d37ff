"""Write a rollout file. Each line is written whole or not at all, even with several writers."""

from __future__ import annotations

import contextlib
import gzip
import itertools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, Literal

from .record import Rollout, bad, to_json


def write_rollouts(
    path: str | os.PathLike[str], rollouts: Iterable[Rollout], *, mode: Literal["x", "w", "a"] = "x"
) -> int:
    """Write each rollout as soon as it arrives, and return how many there were.

    Nothing is touched until the first has arrived. A name that ends in .gz gives gzip.

    Args:
        mode: "x" refuses a file that exists, "w" replaces it, and "a" adds to it. Many processes may add
            to one file at once.
    """
    path = Path(path)
    if mode not in ("x", "w", "a"):
        raise bad("mode", mode, "'x', 'w' or 'a'")
    if mode == "x" and path.exists():
        raise FileExistsError(f"{path} exists. Choose another path, or pass mode='w' or mode='a'.")
    lines = (_line(index, rollout) for index, rollout in enumerate(rollouts))
    first, count = list(itertools.islice(lines, 1)), 0
    if mode == "w" and path.is_file():
        path.resolve().unlink()  # not truncated, since `rollouts` may still be reading it
    with open(path, "xb+" if mode == "x" else "ab+", buffering=0) as file:
        for line in itertools.chain(first, lines):
            _append(file, line, zipped=path.suffix.lower() == ".gz")
            count += 1
    return count


def _line(index: int, rollout: Rollout) -> bytes:
    try:
        text = json.dumps(to_json(rollout), separators=(",", ":"), allow_nan=False, default=_array_as_list)
        return f"{text}\n".encode()
    except (TypeError, ValueError) as error:
        raise ValueError(f"Rollout {index} cannot be written: {error}") from None


def _array_as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ValueError(f"JSON has no {type(value).__name__}. Use numbers, strings, lists and dicts.")
    return value.tolist()


def _append(file: BinaryIO, data: bytes, zipped: bool) -> None:
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX)
    end = file.seek(0, os.SEEK_END)
    try:
        if zipped:
            data = gzip.compress(data)
        elif end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            data = b"\n" + data
        while data:
            data = data[file.write(data) :]
    except BaseException:  # a full disk, or Ctrl-C
        with contextlib.suppress(OSError):
            file.truncate(end)
        raise
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)
