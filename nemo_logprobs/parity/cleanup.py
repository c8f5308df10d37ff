"""Leave no temporary file and no partial report, when a run fails or is stopped."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def on_stop(clean: Callable[[], None]) -> Iterator[None]:
    """Call `clean` before SIGTERM or SIGHUP ends the process. A program's own handlers are left alone."""

    def stop(number: int, _: object) -> None:
        try:
            clean()
        finally:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
            os._exit(128 + number)  # a container's first process is spared the signal

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
                if signal.getsignal(number) == signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    folders: list[str] = []

    def remove() -> None:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    with on_stop(remove):
        try:
            folders.append(tempfile.mkdtemp(prefix="nemo-logprobs-"))
            yield Path(folders[0])
        finally:
            remove()


def write_all(texts: dict[Path, str]) -> None:
    """Write every file, or leave none. They are written in place, since one may be a link or a pipe."""
    begun: list[tuple[Path, Path | None]] = []  # each path, and what to remove

    def remove() -> None:
        for path, made in begun:
            if path.is_file():
                with contextlib.suppress(OSError):
                    os.truncate(path, 0)  # all that can be done behind a link, or in a read-only folder
                    if made:
                        made.unlink()

    with on_stop(remove):
        try:
            for path, text in texts.items():
                begun.append((path, None if path.is_symlink() and path.exists() else path.resolve()))
                path.write_text(text, encoding="utf-8")
        except BaseException as error:
            remove()
            if isinstance(error, OSError):
                problem = f"Cannot write {path}: {error.strerror}. No report is kept."
                raise OSError(f"{problem} Make room, or choose another path.") from error
            raise
