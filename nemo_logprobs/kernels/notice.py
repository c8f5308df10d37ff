"""Telling the user, once, why a first call is taking so long."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator

PATIENCE = 2.0  # seconds; loading a kernel from the cache on disk takes less


@contextlib.contextmanager
def while_compiling(compiler: str) -> Iterator[None]:
    timer = threading.Timer(PATIENCE, _say_once, [compiler])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@functools.cache
def _say_once(compiler: str) -> None:
    logging.getLogger("nemo_logprobs").warning(
        "nemo_logprobs is compiling its %s kernels, which can take a minute. Later runs load them from disk.",
        compiler,
    )
