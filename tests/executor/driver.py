"""Triton's CUDA driver, over the mock libcuda, for one sm_90 device whose memory is the host's."""

import ctypes
import os
from pathlib import Path

from triton import knobs
from triton.backends.nvidia import driver as nvidia

from . import MODE, build, cache, is_on, ptx


class Driver(nvidia.CudaDriver):
    def __init__(self):
        build.libcuda()
        knobs.nvidia.libcuda_path = str(build.folder())
        knobs.cache.manager_class = cache.CompileOnce
        super().__init__()
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0
        self.get_device_capability = lambda device: (9, 0)
        if os.environ[MODE] != "stub":  # A process that times the host has Triton's launcher as it is.
            self.launcher_cls = BoundedLauncher
        knobs.runtime.kernel_load_start_hook.add(_load)

    @staticmethod
    def is_active():
        return is_on()

    def get_active_torch_device(self):
        import torch

        return torch.device("cpu")


def _load(module, function, name, files, hash):
    """Triton is about to load a kernel's machine code. The mock takes its PTX instead."""
    (path,) = (path for file, path in files.items() if file.endswith(".ptx"))
    ptx.load(name, Path(path).read_text())


class BoundedLauncher(nvidia.CudaLauncher):
    """Tells the checker what a launch may touch: the storage of its tensors."""

    def __call__(self, *arguments):
        bounds = []
        for tensor in _tensors(arguments):
            storage = tensor.untyped_storage()
            bounds += [storage.data_ptr(), storage.data_ptr() + storage.nbytes()]
        build.libcuda().executor_set_bounds((ctypes.c_uint64 * len(bounds))(*bounds), len(bounds) // 2)
        super().__call__(*arguments)


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif hasattr(argument, "untyped_storage"):
            yield argument
