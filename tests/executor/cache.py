"""Triton's cache, made so that of the ranks that need a kernel at once, one compiles it and the rest wait."""

import contextlib
import fcntl
import os
import time

from triton.runtime.cache import FileCacheManager

PATIENCE = 300  # Seconds. A compilation that failed holds its lock for as long as its traceback lives.


class CompileOnce(FileCacheManager):
    """Triton makes one of these for each compilation. It gets the kernel's files, or else puts them."""

    turn = None

    def get_group(self, filename):
        if group := super().get_group(filename):
            return group
        self.turn = open(os.path.join(self.cache_dir, "turn"), "w")  # noqa: SIM115
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self.turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.1)
        if group := super().get_group(filename):
            self.turn.close()
        return group

    def put_group(self, filename, group):
        path = super().put_group(filename, group)
        if self.turn:
            self.turn.close()
        return path
