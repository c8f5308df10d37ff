"""From hidden states to logits: dense for some rows and columns, or sparse for listed tokens."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...kernels.contract import Kernels
from ...kernels.indexing import unravel
from ...kernels.keys import FORMATS
from ...kernels.pages import prefer_huge_pages, row_stride
from ..call import Head

CPU_PIECE, DEVICE_PIECE = 1 << 20, 1 << 24  # the most elements that are copied to float32 at a time

MIXED_MM = torch.version.cuda is not None and torch.__version__ >= "2.8"
"""Whether CUDA's mm gives a 16-bit product in float32."""

HAS_FP32_PRECISION = hasattr(torch.backends, "fp32_precision")  # from torch 2.9 on


class Scratch:
    """Memory for one table of logits at a time."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.memory = torch.empty(0, dtype=dtype, device=device)

    def take(self, rows: int, columns: int) -> Tensor:
        stride = row_stride(columns)
        if rows * stride > len(self.memory):
            self.release()  # so that the old and the new don't coexist
            self.memory = prefer_huge_pages(self.memory.new_empty(rows * stride))
        return self.memory[: rows * stride].view(rows, stride)[:, :columns]

    def release(self) -> None:
        self.memory = self.memory.new_empty(0)


class Projection:
    """One head. Its logits are rounded as `linear`, `tanh(x / cap) * cap` and `* scale` would round them."""

    def __init__(self, head: Head, columns: int, backend: type[Kernels]) -> None:
        """Rows of the weight from `columns` on are padding, and are never read."""
        self.hidden, self.weight = torch.atleast_2d(head.hidden.detach()), head.weight.detach()[:columns]
        self.bias = None if head.bias is None else head.bias.detach()[:columns]
        self.softcap, self.scale, self.backend = head.softcap, head.logit_scale, backend
        self.dtype, self.compute = head.dtype, FORMATS[head.dtype].compute
        self.product_dtype = product_dtype(self.weight.dtype, self.weight.device.type)
        self.logits_scratch = Scratch(self.dtype, self.weight.device)
        self.grad_scratch = Scratch(self.dtype, self.weight.device)

    def release(self) -> None:
        self.logits_scratch.release()
        self.grad_scratch.release()

    def hidden_rows(self, row_indices: Tensor) -> Tensor:
        if self.hidden.is_contiguous():
            return self.hidden.flatten(0, -2).index_select(0, row_indices)
        return self.hidden[unravel(row_indices, self.hidden)]

    def dense(self, hidden: Tensor, columns: slice = slice(None), out: Tensor | None = None) -> Tensor:
        """[rows, columns]. Without `out`, they are in scratch memory that the next call overwrites."""
        weight = self.weight[columns]
        bias = None if self.bias is None else self.bias[columns]
        if out is None:
            out = self.logits_scratch.take(len(hidden), len(weight))

        with _full_precision():
            if weight.dtype == out.dtype == self.product_dtype and not self._copies_its_result(out):
                _linear(hidden, weight, bias, out)
            elif out.is_cuda and MIXED_MM:
                torch.mm(hidden, weight.T, out_dtype=out.dtype, out=out)
                if bias is not None:
                    out += bias
            else:
                dtype = torch.promote_types(self.product_dtype, out.dtype)
                hidden = hidden.to(dtype)
                for piece in self.pieces(len(hidden), len(weight), copies_weight=dtype != weight.dtype):
                    some_bias = None if bias is None else bias[piece].to(dtype)
                    if dtype == out.dtype:
                        _linear(hidden, weight[piece].to(dtype), some_bias, out[:, piece])
                    else:
                        out[:, piece] = _linear(hidden, weight[piece].to(dtype), some_bias)
        return self._cap_and_scale(out)

    def sparse(self, hidden: Tensor, row: Tensor, columns: Tensor) -> Tensor:
        """[n, m]: in each of the n rows, the logits at m columns, with -inf for the column -1."""
        rows = row.int().repeat_interleave(columns.shape[1], output_size=columns.numel())
        dots = self.backend.gather_dot(hidden, self.weight, rows, columns.flatten()).view(columns.shape)
        if self.bias is not None and len(self.bias):
            dots += self.bias[columns.clamp(min=0)]
        return self._cap_and_scale(dots.to(self.dtype)).masked_fill_(columns < 0, -math.inf)

    def place_for_gradient(self, logits: Tensor, spare_logits: bool = False) -> Tensor:
        """Where the gradient of `logits` goes: over them, unless they are still needed."""
        if spare_logits or self.softcap is not None:
            return self.grad_scratch.take(*logits.shape)
        return logits

    def backward(self, grad: Tensor, logits: Tensor, spare_logits: bool = False) -> Tensor:
        """In place, from the logits' gradient to that of the product, before any soft cap and scale."""
        if self.scale is not None:
            grad.mul_(self.scale)
        if self.softcap is not None:
            limit = self.softcap * (self.scale or 1)
            tanh = logits / limit if spare_logits else logits.div_(limit)
            torch.ops.aten.tanh_backward.grad_input(grad, tanh.to(grad.dtype), grad_input=grad)
        return grad

    def pieces(self, rows: int, columns: int, copies_weight: bool = True) -> Iterator[slice]:
        """Ranges of columns that are narrow enough to copy, of the logits and perhaps of the weight."""
        most = CPU_PIECE if self.weight.is_cpu else DEVICE_PIECE
        size = most // max(rows, self.weight.shape[1] if copies_weight else 1)
        size = max(size - size % 128, 128)  # A product is faster if its tiles are whole.
        return (slice(start, min(start + size, columns)) for start in range(0, columns, size))

    def _copies_its_result(self, out: Tensor) -> bool:
        """A CPU's 16-bit product makes a float32 copy of its result."""
        return out.is_cpu and out.dtype != self.compute

    def _cap_and_scale(self, logits: Tensor) -> Tensor:
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale is None else logits.mul_(self.scale)


class Logits:
    """One head's logits for some rows, computed when they are first asked for."""

    def __init__(self, projection: Projection, row_indices: Tensor, out: Tensor | None = None) -> None:
        self.projection, self.row_indices, self.out = projection, row_indices, out

    @functools.cached_property
    def hidden(self) -> Tensor:
        return self.projection.hidden_rows(self.row_indices)

    @functools.cached_property
    def dense(self) -> Tensor:
        return self.projection.dense(self.hidden, out=self.out)

    def sparse(self, row: Tensor, columns: Tensor) -> Tensor:
        return self.projection.sparse(self.hidden, row, columns)


@functools.cache
def product_dtype(dtype: torch.dtype, device_type: str) -> torch.dtype:
    """The dtype to multiply in. Without 16-bit instructions, a CPU is several times as fast in float32."""
    if device_type != "cpu" or dtype.itemsize > 2:
        return dtype
    if dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported():
        return dtype
    return torch.float32


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    if bias is None:
        return torch.mm(hidden, weight.T, out=out)
    return torch.addmm(bias, hidden, weight.T, out=out)


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """Turns TF32 off, and its like on a CPU. A sparse product never uses it, and the two must agree."""
    if not HAS_FP32_PRECISION:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)
        return
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    reduced = [(each, each.fp32_precision) for each in (cuda, cpu) if each.fp32_precision in ("tf32", "bf16")]
    for each, _ in reduced:
        each.fp32_precision = "ieee"
    try:
        yield
    finally:
        for each, precision in reduced:
            each.fp32_precision = "none"  # If it followed the global setting, it must go on doing so.
            if each.fp32_precision != precision:
                each.fp32_precision = precision
