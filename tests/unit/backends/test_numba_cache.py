"""A cache that Numba can't use costs a compilation and one warning, and no call fails."""

import errno
import warnings
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile

from nemo_logprobs.kernels import notice
from nemo_logprobs.kernels.numba.compiler import Kernel


def double(first, last, values):
    for row in range(first, last):
        values[row] *= 2


@pytest.fixture
def new_kernel(tmp_path, monkeypatch):
    """Each call gives the kernel as a new process would have it, with the same cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def new():
        double.__qualname__ = "double"
        return Kernel(double)

    return new


def warnings_of_two_compilations(kernel):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in np.int32, np.int64:
            values = np.arange(3, dtype=dtype)
            kernel(3, 1, values)
            assert values.tolist() == [0, 2, 4]
    return [str(warning.message) for warning in caught]


def empty_index(folder, monkeypatch):
    next(folder.glob("*.nbi")).write_bytes(b"")


def cut_off_code(folder, monkeypatch):
    for file in folder.glob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])


def lock_that_cannot_be_opened(folder, monkeypatch):
    """As another user's can't. Permissions would not stop root."""
    (folder / "compile.lock").unlink(missing_ok=True)
    (folder / "compile.lock").mkdir()


def no_room(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    next(folder.glob("*.nbi")).unlink()
    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", full)


@pytest.mark.parametrize("damage", [empty_index, cut_off_code, lock_that_cannot_be_opened, no_room])
def test_it_compiles_without_the_cache_and_warns_once(new_kernel, damage, monkeypatch):
    first = new_kernel()
    assert warnings_of_two_compilations(first) == []
    folder = Path(first.cached.stats.cache_path)
    damage(folder, monkeypatch)
    (message,) = warnings_of_two_compilations(new_kernel())
    assert str(folder) in message and "NUMBA_CACHE_DIR" in message


def test_a_sound_cache_is_used(new_kernel):
    for kernel in (new_kernel(), second := new_kernel()):
        assert warnings_of_two_compilations(kernel) == []
    assert sum(second.cached.stats.cache_hits.values()) == 2


@pytest.mark.parametrize(("patience", "notices"), [(0, 1), (600, 0)])
def test_a_slow_compilation_says_so_once(new_kernel, monkeypatch, caplog, patience, notices):
    monkeypatch.setattr(notice, "PATIENCE", patience)
    notice._say_once.cache_clear()
    warnings_of_two_compilations(new_kernel())
    assert caplog.text.count("is compiling its Numba kernels") == notices
