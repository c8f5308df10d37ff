"""Compiling each kernel once for the types that it declares, and launching it directly.

`triton.jit` inspects every argument of every launch, and compiles again for new values: an integer that
becomes 1, or a pointer that is no longer aligned. Here the annotations alone decide what is compiled.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime import driver

from ..notice import while_compiling

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(f"it needs Triton 3.6, which comes with torch 2.11, and this is {triton.__version__}")

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
THREADS = 128  # of most programs: the smallest tile has one 128-bit vector for each
MAX_REGISTERS = 255  # of a thread

_FUNCTIONS: list[Any] = []  # in the order of their definitions


def declare(triton_type: str, aligned: bool = False) -> Any:
    """An annotation for a kernel's argument. Any pointer may be None if the kernel won't follow it."""
    # The compiler looks up the names in annotations too, and allows only those of its own language.
    return type("Declared", (), {"triton_type": triton_type, "aligned": aligned, "__module__": tl.__name__})


Int32: Any = declare("i32")
Int64: Any = declare("i64")
Bytes: Any = declare("*i8")
Int32s: Any = declare("*i32")
Int64s: Any = declare("*i64")
Float32s: Any = declare("*fp32")
Float64s: Any = declare("*fp64")
Bits: Any = declare("*")  # integers as wide as the tensor's own elements
AlignedBits: Any = declare(
    "*", aligned=True
)  # the same, in a tensor of ours, which starts at a multiple of 16 bytes


def serves(device_type: str) -> bool:
    """Whether kernels can be launched on tensors of this device: a GPU, or what Triton's driver names."""
    if device_type == "cuda":  # starting the driver can fail, and then the self-check says why
        return True
    if INTERPRETED:
        return device_type == "cpu"
    try:
        return driver.active.get_active_torch_device().type == device_type
    except Exception:  # no driver, or one that doesn't load
        return False


def inline(function: Callable[..., Any]) -> Any:
    """`triton.jit` for a function that kernels call. The interpreter needn't set itself up again for each."""
    _FUNCTIONS.append(jitted := triton.jit(function))
    return jitted.rewrite() if INTERPRETED else jitted


class Kernel:
    """A kernel whose parameters are declared types, named tuples of those, or `tl.constexpr`."""

    def __init__(self, function: Callable[..., None], registers: int = 128, threads: int = THREADS) -> None:
        self.registers, self.threads = registers, threads
        self.jitted, self.parameters = triton.jit(function), inspect.signature(function).parameters
        self.compiled: dict[Any, Any] = {}
        _FUNCTIONS.append(self.jitted)

    def __call__(self, device: torch.device, variant: Any, programs: int, *arguments: Any) -> None:
        """`variant` must change with the constants, the widths of `Bits` and the lengths of plain tuples."""
        if not programs:
            return
        if INTERPRETED:
            self._interpret(programs, arguments)
        elif device.index is not None and device.index != driver.active.get_current_device():
            with torch.cuda.device(device):
                self(device, variant, programs, *arguments)
        else:
            compiled = self.compiled.get((device, variant))
            if compiled is None:
                with while_compiling("Triton"):
                    compiled = self.compiled[device, variant] = self._compile(arguments)
            compiled[programs, 1, 1](*arguments)

    def _compile(self, arguments: tuple[Any, ...]) -> Any:
        # A function's cache key depends on which of its callees already have one. So fix their order.
        for function in _FUNCTIONS:
            _ = function.cache_key
        constants, attributes = {}, {}

        def type_of(annotation: Any, value: Any, path: tuple[int, ...]) -> Any:
            if annotation is tl.constexpr:
                constants[path] = value
                return "constexpr"
            if isinstance(value, tuple):
                return _rebuild(
                    value, [type_of(*part, (*path, i)) for i, part in enumerate(_parts(annotation, value))]
                )
            if annotation.aligned:
                attributes[path] = [["tt.divisibility", 16]]
            return (
                f"*i{8 * value.element_size()}" if annotation.triton_type == "*" else annotation.triton_type
            )

        declared = zip(self.parameters.values(), arguments, strict=True)
        signature = {
            each.name: type_of(each.annotation, value, (i,)) for i, (each, value) in enumerate(declared)
        }
        target = driver.active.get_current_target()
        # Without contraction, a function that several kernels inline rounds alike in all of them.
        options = {"num_warps": self.threads // target.warp_size, "enable_fp_fusion": False}
        if target.backend == "cuda":  # single loads take registers for their addresses
            contiguous = dict(zip(self.parameters, arguments, strict=True)).get("CONTIGUOUS", True)
            options["maxnreg"] = self.registers if contiguous else MAX_REGISTERS
        return triton.compile(ASTSource(self.jitted, signature, constants, attributes), target, options)

    def _interpret(self, programs: int, arguments: tuple[Any, ...]) -> None:
        import numpy

        def as_declared(annotation: Any, value: Any) -> Any:
            if isinstance(value, tuple):
                return _rebuild(value, [as_declared(*part) for part in _parts(annotation, value)])
            if not isinstance(value, torch.Tensor):
                return value if annotation is tl.constexpr or value is None else int(value)
            element = annotation.triton_type.replace("*", "") or f"i{8 * value.element_size()}"
            return value.detach().view(getattr(torch, element.replace("i", "int").replace("fp", "float")))

        annotations = (each.annotation for each in self.parameters.values())
        with numpy.errstate(
            all="ignore"
        ):  # NumPy warns of the overflows and NaNs that a GPU takes in silence
            self.jitted[(programs,)](*map(as_declared, annotations, arguments))


def with_registers(registers: int, threads: int = THREADS) -> Callable[[Callable[..., None]], Kernel]:
    """A Kernel that may use so many registers in each thread, on NVIDIA.

    Fewer let more rows run at once. Given no limit, ptxas either takes more than it needs, or spills a few.
    """
    return functools.partial(Kernel, registers=registers, threads=threads)


def _parts(annotation: Any, value: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    """Each element of a named tuple, or of a `tuple[T, ...]`, with its annotation."""
    if hasattr(value, "_fields"):
        return list(zip(annotation.__annotations__.values(), value, strict=True))
    return [(typing.get_args(annotation)[0], each) for each in value]


def _rebuild(model: Any, items: list[Any]) -> tuple[Any, ...]:
    return model._make(items) if hasattr(model, "_fields") else tuple(items)
