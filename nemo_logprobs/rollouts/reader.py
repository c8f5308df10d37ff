"""Read a rollout file: JSON Lines or a JSON array, gzipped or not, in any encoding that JSON allows."""

from __future__ import annotations

import contextlib
import gc
import io
import json
import math
import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TextIO, TypeVar

from .record import MAX_DEPTH, Rollout, from_stored_json, unique_dict, unread_version
from .torn import GZIP_START, LINE_START, Gunzipped, begins_like_ours, split_joined

MAX_CHARACTERS = 2**28
"""The most that is parsed at once: one line, or one item of an array."""

MAX_LISTS = 2**23
"""The most lists and objects in it, each of which takes 20 times its text's memory, or more."""

MAX_EXPANSION, ALWAYS_ALLOWED = 32, 2**23
"""It may be this many times the size of its whole file, which gzip makes possible, or else this long."""

MAX_BLANKS = 10**5
"""The most torn lines, blank lines or empty arrays in a row."""

_CHUNK = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")
_LAST_WORD = re.compile(r"[\w.+\\-]{0,15}")  # part of a number, a constant or an escape
_GZIP_ERRORS = (EOFError, zlib.error)

T = TypeVar("T")


def read_rollouts(path: str | os.PathLike[str]) -> Iterator[Rollout]:
    """A file's rollouts, read one at a time. A ValueError names the file, the line and the cause.

    A rollout that its writer did not live to finish is left out, with a warning. Those that are added once
    the first has been read are not seen.
    """
    return (rollout for _, rollout in numbered(path))


def numbered(path: str | os.PathLike[str]) -> Iterator[tuple[int, Rollout]]:
    """Each rollout, with the line on which it starts."""

    def warn(line: int) -> None:
        message = f"{path}, line {line}: this rollout was cut off while it was written, and is left out."
        warnings.warn(message, stacklevel=1)

    said = set()
    for line, rollout in read_values(path, from_stored_json, on_torn=warn):
        if (problem := unread_version(rollout)) and problem not in said:
            said.add(problem)
            warnings.warn(f"{path}, line {line}: {problem}", stacklevel=1)
        yield line, rollout


def read_values(
    path: str | os.PathLike[str],
    convert: Callable[[Any], T],
    *,
    text: bool = False,
    errors: str = "replace",
    on_torn: Callable[[int], None] | None = None,
) -> Iterator[tuple[int, T]]:
    """(line number, convert(value)) for each JSON value in a file, or with `text` for each line.

    `errors` is as for `open`. Invalid JSON gives a ValueError whose `__cause__` is the JSONDecodeError.
    With `on_torn`, a line that our writer left unfinished is no error: that is called with its number.
    """
    with open(path, "rb", buffering=0) as raw:
        parser = None
        size = os.fstat(raw.fileno()).st_size if os.path.isfile(raw.fileno()) else 0
        try:
            source: io.BufferedReader = io.BufferedReader(_FirstBytes(raw, size) if size else raw)
            data = decompressed(source, allow_torn=on_torn is not None)
            with io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), errors) as file:
                parser = _Parser(file, size, on_torn)
                for value in parser.lines() if text else parser.values():
                    yield parser.line, convert(value)
        except (ValueError, RecursionError, *_GZIP_ERRORS) as error:
            line = 1 if parser is None else parser.line
            raise ValueError(f"{path}, line {line}: {_problem(error)}") from error


class _FirstBytes(io.RawIOBase):
    """A file up to the size that it had when opened. One that is fed its own rollouts has no other end."""

    def __init__(self, file: io.FileIO, size: int) -> None:
        self._file, self._left = file, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(memoryview(buffer)[: self._left])
        self._left -= count
        return count


def decompressed(raw: io.BufferedReader, allow_torn: bool) -> io.BufferedReader:
    if raw.peek(1).startswith(GZIP_START):
        return io.BufferedReader(Gunzipped(raw, allow_torn))
    return raw


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return f"Not valid JSON: {cause}. Write one whole JSON object on each line."
    if isinstance(error, _GZIP_ERRORS):
        return f"The gzip data is damaged or cut off ({error}). Write or copy the file again."
    if isinstance(error, RecursionError):
        return f"The JSON is nested too deeply. Lists and objects may be {MAX_DEPTH} levels deep."
    return str(error)


class _Parser:
    """The JSON values in a file. `line` is where the current value, or the error in it, lies."""

    def __init__(self, file: TextIO, size: int, on_torn: Callable[[int], None] | None) -> None:
        """`size` is that of the file on disk, or 0 for a pipe."""
        self.file, self.line, self.on_torn = file, 1, on_torn
        self.decoder = json.JSONDecoder(object_pairs_hook=unique_dict)
        self.longest = min(max(ALWAYS_ALLOWED, MAX_EXPANSION * size) if size else math.inf, MAX_CHARACTERS)
        self.blanks = 0

    def lines(self) -> Iterator[object]:
        while text := self._whole_line(self.file.readline(_CHUNK)):
            if not self._is_blank(text.strip("\ufeff \t\n")):
                yield text.strip("\ufeff\n")
            self.line += 1

    def values(self) -> Iterator[object]:
        ahead = ""
        while text := ahead or self.file.readline(_CHUNK):
            text = text.removeprefix("\ufeff")  # on any line, since files get concatenated
            ahead = ""
            spans_lines = text.lstrip().startswith("[")
            if text.strip() == "{":  # an indented object, or a line that was torn after one character
                ahead = self.file.readline(_CHUNK)
                spans_lines = ahead != "" and not ahead.startswith("{")
            if spans_lines:
                yield from self._document(text + ahead)
                return
            yield from self._values_of_line(self._whole_line(text).rstrip())
            self.line += 1

    def _values_of_line(self, text: str) -> Iterator[object]:
        if not text:
            self._is_blank(text)
            return
        try:
            value = self._decode(text)
        except json.JSONDecodeError:
            if self.on_torn is None or not (begins_like_ours(text) or LINE_START in text):
                raise
        else:
            yield value
            return
        for piece in split_joined(text):
            try:
                value = self._decode(piece)
            except json.JSONDecodeError as error:
                if not (begins_like_ours(piece) and _may_be_cut_off(error)):
                    raise
                self._is_blank("")  # so that a file of nothing else is refused early
                self.on_torn(self.line)
            else:
                yield value

    def _decode(self, text: str) -> object:
        with _without_gc():
            value = self.decoder.decode(text)
        self.blanks = 0
        return value

    def _whole_line(self, start: str) -> str:
        """The line that begins so. One past the limits is refused before it is all read."""
        parts, length, lists = [start], len(start), _count_lists(start)
        while not parts[-1].endswith("\n") and (more := self.file.readline(_CHUNK)):
            parts.append(more)
            self._check_size(length := length + len(more), lists := lists + _count_lists(more))
        self._check_size(length, lists)
        return "".join(parts)

    def _check_size(self, length: int, lists: int) -> None:
        if length > MAX_CHARACTERS:
            raise ValueError(
                f"Over {MAX_CHARACTERS:,} characters in one value. Write one object on each line."
            )
        if length > self.longest:
            raise ValueError(
                f"One value expands to over {self.longest:,} characters, at least {MAX_EXPANSION} times the "
                "size of the whole file. If that is as it should be, decompress the file first."
            )
        if lists > MAX_LISTS:
            raise ValueError(f"Over {MAX_LISTS:,} lists and objects in one value. List fewer tokens.")

    def _is_blank(self, text: str) -> bool:
        self.blanks = 0 if text else self.blanks + 1
        if self.blanks > MAX_BLANKS:
            raise ValueError(
                f"Over {MAX_BLANKS:,} torn lines, blank lines or empty arrays in a row. Write the file again."
            )
        return not text

    def _document(self, text: str) -> Iterator[object]:
        """Values that may span lines, read a chunk at a time. An array yields its items."""
        position, in_array = 0, False

        def read_more() -> bool:
            nonlocal text, position
            text, position = text[position:], 0
            self._check_size(len(text), 0)
            # Doubling keeps the attempts to parse linear in all. The last stops just past the limit.
            text += (more := self.file.read(max(_CHUNK, min(len(text), int(self.longest) + 1 - len(text)))))
            self._check_size(0, _count_lists(text))
            return bool(more)

        def advance(to: int) -> str:
            """Move to the next character from `to` on that is not a space, and return it."""
            nonlocal position
            while True:
                to = _SPACE.match(text, to).end()  # type: ignore[union-attr]
                self.line += text.count("\n", position, to)
                position, to = to, 0
                if position < len(text) or not read_more():
                    return text[position : position + 1]

        while char := advance(position):
            if char == ("]" if in_array else "["):
                in_array = not in_array
                self._is_blank("")
                advance(position + 1)
                continue
            try:
                with _without_gc():
                    value, end = self.decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                lines = text.count("\n", position, error.pos)
                if _may_be_cut_off(error) and read_more():
                    continue
                self.line += lines
                raise
            self.blanks = 0
            yield value
            if advance(end) == ",":
                advance(position + 1)
        if in_array:
            raise ValueError("The array has no closing bracket, so the file may be cut off. Write it again.")


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """JSON has no cycles, and looking for them would take most of the time that a million lists do."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _may_be_cut_off(error: json.JSONDecodeError) -> bool:
    """Whether more text could mend it: it lies in an unclosed string, or a last word such as `-Infin`."""
    if error.msg.startswith("Unterminated string"):
        return True
    return error.msg != "Extra data" and _LAST_WORD.fullmatch(error.doc, error.pos) is not None


def _count_lists(text: str) -> int:
    """Brackets inside strings count too."""
    return text.count("[") + text.count("{")
