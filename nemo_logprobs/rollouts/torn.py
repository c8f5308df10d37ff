"""What a killed writer leaves in a rollout file, and how to read past it.

The writer adds one line at a time, and in a gzip file one member for each line. So a kill leaves the start of
a line, or of a member, and a restarted job adds whole ones after it. Only our own writer's leftovers are
passed over. Any other damage is an error, since there is no telling how much it hides.
"""

from __future__ import annotations

import contextlib
import io
import re
import zlib
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

LINE_START = '{"format_version":1,"prompt_token_ids":['
"""How every line that we write begins. It can't occur inside a JSON string, where quotes are escaped."""

GZIP_START = b"\x1f"
"""The first byte of a gzip file. No text that we read begins with it."""

# The header that gzip.compress writes: any time, level 9, and Unix or "unknown". Compressed data matches
# those bytes by chance once in 2^47. It is a lookahead, as a torn header overlaps the whole one after it.
_HEADER = re.compile(rb"(?=\x1f\x8b\x08\x00....\x02[\x03\xff])", re.DOTALL)
_TORN_HEADERS = re.compile(rb"(\x1f(\x8b(\x08(\x00.{0,4}\x02?)?)?)?)*\Z", re.DOTALL)
_TAIL = 32  # bytes: room for a few of those
_CHUNK = 2**16


def begins_like_ours(text: str) -> bool:
    return LINE_START.startswith(text[: len(LINE_START)])


def split_joined(line: str) -> list[str]:
    """The pieces of a line that holds several of ours, as when a torn file is concatenated with another."""
    first, *others = line.split(LINE_START)
    pieces = [first] + [LINE_START + other for other in others]
    return [piece for piece in pieces if piece]


class Gunzipped(io.RawIOBase):
    """A gzip file's text. With `allow_torn`, a member of ours that was cut off reads as a line that was.

    `gzip.GzipFile` would take the next member for the rest of the torn one, and fail.
    """

    def __init__(self, file: BinaryIO, allow_torn: bool) -> None:
        self._chunks = _decompress(file, allow_torn)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count


def _decompress(file: BinaryIO, allow_torn: bool) -> Iterator[bytes]:
    member = None
    for data, is_last in _between_headers(file):
        # A writer that was killed in its header may follow one that was killed in its data. The bytes that
        # look like a header are not fed to a member that they don't finish, as they would decode as garbage.
        end = len(data)
        if is_last and (stub := _TORN_HEADERS.search(data, max(end - _TAIL, 0))):
            end = stub.start()
        member = yield from _read_members(data[:end], member)
        if end < len(data):
            if member is None:
                member = _Member()
            elif member.is_finished_by(data[end:]):
                member = yield from _read_members(data[end:], member)
        if is_last and member is not None:
            yield member.end_early(allow_torn)
            member = None


def _read_members(data: bytes, member: _Member | None) -> Generator[bytes, None, _Member | None]:
    """Yields the text, and returns the member that is still open, if one is."""
    while data:
        if member is None:
            data = data.lstrip(b"\0")  # gzip allows zeros after a member
            if not data:
                break
            member = _Member()
        yield from member.read(data)
        data = member.zlib.unused_data
        if member.zlib.eof:
            member = None
    return member


def _between_headers(file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
    """The file's bytes, in pieces. A member must end with a flagged one: before our header, or at the end."""
    data = b""
    while more := file.read(_CHUNK):
        data += more
        done = 0
        for header in _HEADER.finditer(data):
            yield data[done : header.start()], True
            done = header.start()
        undecided = max(done, len(data) - 2 * _TAIL)  # a header may begin in the last bytes
        yield data[done:undecided], False
        data = data[undecided:]
    yield data, True


class _Member:
    """One gzip member, and enough of its text to tell whether it is ours."""

    def __init__(self) -> None:
        self.zlib = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
        self.start = b""
        self.newlines = 0
        self.ends_in_newline = False

    def read(self, data: bytes) -> Iterator[bytes]:
        while not self.zlib.eof:
            text = self.zlib.decompress(data, _CHUNK)
            data = self.zlib.unconsumed_tail
            if not text:
                return
            self.start += text[: len(LINE_START) - len(self.start)]
            self.newlines += text.count(b"\n")
            self.ends_in_newline = text.endswith(b"\n")
            yield text

    def is_finished_by(self, data: bytes) -> bool:
        trial = self.zlib.copy()
        with contextlib.suppress(zlib.error):
            trial.decompress(data)
        return trial.eof

    def end_early(self, allow_torn: bool) -> bytes:
        """The text that closes its line."""
        is_one_line = self.newlines == (1 if self.ends_in_newline else 0)
        if not (allow_torn and is_one_line and begins_like_ours(self.start.decode("latin-1"))):
            raise EOFError("it ends before its end-of-stream marker")
        if self.ends_in_newline:  # only the checksum is missing
            return b""
        if not self.start:  # cut before its first character, and still to be reported
            return b"{\n"
        return b"\n"
