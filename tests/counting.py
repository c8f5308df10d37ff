"""Counts what a block of code would cost a GPU's host, from a run on the CPU.

    with counting() as counts:
        token_logprobs(logits, targets, backend="triton", check=False).logprobs.backward(upstream)
    assert len(counts.launches) <= 4, counts

Every tensor is taken to be on the device, unless it was made inside the block from host data with no device
or with `device="cpu"`, was made in pinned memory or by `.cpu()`, or was computed from such tensors alone. So
write `device=logits.device`, as for a GPU. Name any earlier host tensors in `on_host`.
"""

import contextlib
import dataclasses
import itertools
import sys
from pathlib import Path

import executor
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Operations that launch nothing, besides views.
FREE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"),
    *("_unsafe_view", "resize_", "set_", "is_pinned", "is_same_size", "record_stream", "scalar_tensor"),
}
# Operations whose result, or its size, the host must have before it goes on.
READING = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
FROM_HOST_DATA = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}


@dataclasses.dataclass(repr=False)
class Counts:
    """Each entry is a name and the line that caused it, such as "aten.add at ops.py:12"."""

    launches: list[str] = dataclasses.field(default_factory=list)  # Triton kernels and torch operations.
    kernels: list[str] = dataclasses.field(default_factory=list)  # The Triton kernels alone, by bare name.
    collectives: list[str] = dataclasses.field(default_factory=list)
    waits: list[str] = dataclasses.field(default_factory=list)

    def __repr__(self):
        return "\n".join(f"{len(names)} {kind}: {', '.join(names)}" for kind, names in vars(self).items())


@contextlib.contextmanager
def counting(on_host=()):
    """Yields `Counts`, which pickle. Warm the code up first, or its self-check is counted too."""
    counts, host = Counts(), Host(on_host)

    def launched(name, _):
        counts.kernels.append(name)
        counts.launches.append(_located(name))

    with contextlib.ExitStack() as stack:
        if executor.is_on():
            stack.enter_context(executor.listening(launched))
        operations = stack.enter_context(Operations(counts, host))
        stack.enter_context(Transfers(counts, host, operations))
        yield counts


def _located(name):
    frame = sys._getframe(1)
    while frame.f_back and _is_plumbing(Path(frame.f_code.co_filename)):
        frame = frame.f_back
    return f"{name} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _is_plumbing(path):
    installed = "site-packages" in path.parts and "nemo_logprobs" not in path.parts
    return installed or str(path) == __file__ or path.parent.name == "executor"


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Host:
    """The tensors that would be in the host's memory. They are kept alive, so that no address is reused."""

    def __init__(self, tensors):
        self.storages = {}
        self.add(tensors)

    def add(self, tree):
        for tensor in _tensors(tree):
            storage = tensor.untyped_storage()
            self.storages[storage._cdata] = storage

    def __contains__(self, tensor):
        return type(tensor) is torch.Tensor and tensor.untyped_storage()._cdata in self.storages


class Operations(TorchDispatchMode):
    """Sees each of torch's operations, in backward too."""

    def __init__(self, counts, host):
        super().__init__()
        self.counts, self.host, self.paused = counts, host, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # A DTensor, say, whose local operations come back here.
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.namespace == "nemo_logprobs":  # Count what our own operator does inside.
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        result, inputs = op(*args, **kwargs), _tensors((args, kwargs))
        if self.paused or op.namespace in ("profiler", "prim"):
            return result
        if "c10d" in op.namespace:
            if name not in ("wait_tensor", "_wrap_tensor_autograd"):
                self.counts.collectives.append(_located(name))
        elif inputs and all(tensor in self.host for tensor in inputs):
            self.host.add(result)
        elif not (op.is_view or torch.Tag.inplace_view in op.tags or name in FREE):
            if name != "_local_scalar_dense":
                self.counts.launches.append(_located(name))
            if self._waits(name, args, kwargs, inputs):
                self.counts.waits.append(_located(name))
        return result

    def _waits(self, name, args, kwargs, inputs):
        if name == "repeat_interleave":
            return kwargs.get("output_size") is None
        if name == "copy_":
            crosses = (args[0] in self.host) != (args[1] in self.host)
            return crosses and not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
        if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
            indices = _tensors(args[1])
            masks = [index for index in indices if index.dtype == torch.bool]
            fills = name != "index" and len(masks) == len(indices) == 1 and args[2].numel() == 1
            return (bool(masks) and not fills) or any(index in self.host for index in indices)
        return name in READING


class Transfers(TorchFunctionMode):
    """Sees the calls that cross between host and device, which on a CPU never reach an operation."""

    def __init__(self, counts, host, operations):
        super().__init__()
        self.counts, self.host, self.operations = counts, host, operations

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in ("backward", "grad"):
            return self._backward(function, args, kwargs)
        source = args[0] if args and isinstance(args[0], torch.Tensor) else None
        on_device = source is not None and source not in self.host
        destination = self._destination(function, name, args, kwargs)
        if name in ("tolist", "numpy", "__array__"):
            if on_device:
                self.counts.waits.append(_located(name))
            return function(*args, **kwargs)
        from_data = function in FROM_HOST_DATA and (source is None or name == "new_tensor")
        if from_data or (name in ("to", "cpu", "as_tensor") and destination):
            if (destination == "device") != (on_device and not from_data):
                self.counts.launches.append(_located(f"{name} (a copy to the {destination})"))
                if not kwargs.get("non_blocking"):
                    self.counts.waits.append(_located(f"{name} (a copy to the {destination})"))
            elif not from_data:
                return function(*args, **kwargs)
        elif destination != "host" or "device" not in kwargs:
            return function(*args, **kwargs)
        self.operations.paused = True
        try:
            result = function(*args, **kwargs)
            result = result.clone() if result is source else result
        finally:
            self.operations.paused = False
        if destination != "device":
            self.host.add(result)
        return result

    def _destination(self, function, name, args, kwargs):
        """Where the call asks for its result: "host", "device", or None if it doesn't say."""
        if name == "cpu" or kwargs.get("pin_memory"):
            return "host"
        named = [kwargs.get("device"), *(args[1:2] if name == "to" else args[:1] * (name == "new_tensor"))]
        for place in named:
            if isinstance(place, torch.Tensor):
                return "host" if place in self.host else "device"
            if isinstance(place, str | torch.device):
                return "host" if isinstance(place, str) else "device"
        return None

    def _backward(self, function, args, kwargs):
        """A mode is off while it handles a call, and backward functions would run inside this one."""
        engine = torch.autograd.Variable._execution_engine
        mode = self

        class Engine:
            def run_backward(self, *args, **kwargs):
                with mode:
                    return engine.run_backward(*args, **kwargs)

            def __getattr__(self, name):
                return getattr(engine, name)

        torch.autograd.Variable._execution_engine = Engine()
        try:
            return function(*args, **kwargs)
        finally:
            torch.autograd.Variable._execution_engine = engine


class Traffic(TorchDispatchMode):
    """Lists how many bytes this rank puts into each collective."""

    def __enter__(self):
        self.sent = []
        super().__enter__()
        return self.sent

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in op.namespace and "wait" not in op.name():
            named = zip(op._schema.arguments, args, strict=False)
            inputs = tree_leaves([x for argument, x in named if not argument.name.startswith("out")])
            self.sent.append(sum(x.nbytes for x in inputs if isinstance(x, torch.Tensor)))
        return op(*args, **(kwargs or {}))


def peak_allocated(call):
    """The most bytes of CPU tensors that the call holds at once."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        call()
    events = [each for each in run.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(
        itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    )
