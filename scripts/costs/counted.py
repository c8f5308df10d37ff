"""Count a call's launches and memory accesses while Triton's interpreter runs it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

TORCH = "torch"  # Stands for all of torch's own kernels.


@dataclasses.dataclass
class Counts:
    """Of one kernel. Masked lanes don't count, and lanes of a load or store at one address count once."""

    launches: int = 0
    logit_bytes_loaded: int = 0
    other_bytes_loaded: int = 0
    bytes_stored: int = 0
    atomics: int = 0
    atomic_bytes: int = 0  # Their operands, which are not among the bytes above.

    @property
    def bytes(self) -> int:
        return self.logit_bytes_loaded + self.other_bytes_loaded + self.bytes_stored


@contextlib.contextmanager
def counting(logits: Tensor, passes: dict[str, int] | None = None) -> Iterator[dict[str, Counts]]:
    """Yields the counts by kernel. It needs a process in which Triton interprets.

    `passes` gains the bytes of logits that each of the kernels' functions loads.
    """
    import numpy
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    counts: dict[str, Counts] = collections.defaultdict(Counts)
    running, storage = Counts(), logits.untyped_storage()

    def size(pointers: Any) -> int:
        return max(pointers.get_element_ty().primitive_bitwidth // 8, 1)

    def addresses(pointers: Any, mask: Any) -> Any:
        return numpy.unique(pointers.data[numpy.broadcast_to(mask.data, pointers.data.shape).astype(bool)])

    def load(pointers: Any, mask: Any, *_: Any) -> None:
        used = addresses(pointers, mask)
        if len(used) and 0 <= int(used[0]) - storage.data_ptr() < storage.nbytes():
            running.logit_bytes_loaded += (loaded := len(used) * size(pointers))
            if passes is not None:
                name = _loading_function()
                passes[name] = passes.get(name, 0) + loaded
        else:
            running.other_bytes_loaded += len(used) * size(pointers)

    def store(pointers: Any, _value: Any, mask: Any, *_: Any) -> None:
        running.bytes_stored += len(addresses(pointers, mask)) * size(pointers)

    def atomic(_operation: Any, pointers: Any, _value: Any, mask: Any, *_: Any) -> None:
        lanes = int(numpy.count_nonzero(mask.data))
        running.atomics += lanes
        running.atomic_bytes += lanes * size(pointers)

    def watch(name: str, count: Any) -> Any:
        original = getattr(InterpreterBuilder, name)

        def watched(builder: Any, *arguments: Any, **keywords: Any) -> Any:
            count(*arguments)
            return original(builder, *arguments, **keywords)

        return mock.patch.object(InterpreterBuilder, name, watched)

    def launch(function: Any, *arguments: Any, run: Any = InterpretedFunction.run, **options: Any) -> None:
        nonlocal running
        running = counts[function.fn.__name__]
        running.launches += 1
        with _disable_current_modes():  # The interpreter copies its arguments with torch.
            run(function, *arguments, **options)

    with (
        watch("create_masked_load", load),
        watch("create_masked_store", store),
        watch("create_atomic_rmw", atomic),
        mock.patch.object(InterpretedFunction, "run", launch),
        _TorchOperations(counts[TORCH]),
    ):
        yield counts


def _loading_function() -> str:
    """The innermost running function of the kernels, other than the helpers that load a tile."""
    from nemo_logprobs.kernels.triton import tiles

    helpers = Path(tiles.__file__)
    codes = (
        (Path(frame.f_code.co_filename), frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return next(name for path, name in codes if path.parent == helpers.parent and path != helpers)


class _TorchOperations(TorchDispatchMode):
    """Takes each operation that writes memory as one launch, which reads its inputs and writes its result."""

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.name()
        if not func.is_view and not any(word in name for word in ("empty", "_unsafe_view")):
            overwrites = any(word in name for word in ("::fill_", "::copy_", "_like", "::new_"))
            self.counts.launches += 1
            self.counts.other_bytes_loaded += _bytes(args[1:] if overwrites else args)
            self.counts.bytes_stored += _bytes(result)
        return result


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
