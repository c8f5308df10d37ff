"""Write a rollout file, so that no failure costs a rollout that was whole. See also torn.py."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import itertools
import json
import os
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, Literal

from .reader import decompressed
from .record import Rollout, bad, to_json
from .torn import GZIP_START


def write_rollouts(
    path: str | os.PathLike[str], rollouts: Iterable[Rollout], *, mode: Literal["x", "w", "a"] = "x"
) -> int:
    """Write each rollout as soon as it arrives, and return how many there were.

    Nothing is touched until the first has arrived. A new file whose name ends in .gz is gzipped.

    Args:
        mode: "x" refuses a file that exists. "w" replaces it, once the new one is whole. "a" adds to it,
            gzipped if it is. Many processes may add to one file at once.
    """
    path = Path(path)
    if mode not in ("x", "w", "a"):
        raise bad("mode", mode, "'x', 'w' or 'a'")
    if mode == "x" and path.exists():
        raise FileExistsError(f"{path} exists. Choose another path, or pass mode='w' or mode='a'.")
    rest = (_line(index, rollout) for index, rollout in enumerate(rollouts))
    lines = itertools.chain(list(itertools.islice(rest, 1)), rest)
    named_gz = path.suffix.lower() == ".gz"
    if mode == "w" and path.is_file():
        return _replace(path.resolve(), lines, named_gz)
    if mode == "a" and path.is_file():
        _require_appendable(path)
    with open(path, "xb+" if mode == "x" else "ab+", buffering=0) as file:
        return _append_all(file, lines, named_gz)


def _replace(path: Path, lines: Iterable[bytes], named_gz: bool) -> int:
    """Write beside the old file, which `lines` may still be reading, and then rename."""
    descriptor, partial = tempfile.mkstemp(prefix=f"{path.name[:50]}.", suffix=".partial", dir=path.parent)
    try:
        with open(descriptor, "rb+", buffering=0) as file:
            count = _append_all(file, lines, named_gz)
            os.fsync(descriptor)  # or a crash after the rename could leave an empty file
        shutil.copymode(path, partial)
        os.replace(partial, path)
    except BaseException:
        if os.path.getsize(partial):  # they may have taken hours to sample
            warnings.warn(f"{path} is unchanged. The new rollouts so far are in {partial}.", stacklevel=3)
        else:
            os.unlink(partial)
        raise
    return count


def _require_appendable(path: Path) -> None:
    """Our lines would corrupt anything but JSON in UTF-8, such as UTF-16 or a trainer's .pt dump."""
    with open(path, "rb") as raw:
        try:
            start = decompressed(raw, allow_torn=True).peek(4)
        except (EOFError, zlib.error) as error:
            raise ValueError(f"{path} is damaged gzip data ({error}). Choose another path.") from None
    first_character = start.removeprefix(codecs.BOM_UTF8).lstrip()[:1]
    if first_character not in (b"", b"{", b"[") or not json.detect_encoding(start).startswith("utf-8"):
        raise ValueError(
            f"{path} is not JSON in UTF-8, so adding to it would corrupt it. Choose another path, or save "
            "it as UTF-8."
        )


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


def _append_all(file: BinaryIO, lines: Iterable[bytes], named_gz: bool) -> int:
    count = 0
    for line in lines:
        _append(file, line, named_gz)
        count += 1
    return count


def _append(file: BinaryIO, data: bytes, named_gz: bool) -> None:
    """Add one line, whole or not at all, unless the process is killed."""
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX)
    end = file.seek(0, os.SEEK_END)
    try:
        zipped = os.pread(file.fileno(), 1, 0) == GZIP_START if end else named_gz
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
