"""The two differentiable operations, on plain tensors and a shard.

Eager calls go through autograd Functions. Under torch.compile the same code runs inside registered
operators, which the compiler sees as opaque.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

from . import kernels
from .arguments import Call, is_plain
from .cutoff import Plan, search
from .guards import first_order
from .kernels.contract import Kernels
from .kernels.keys import FORMATS
from .kernels.state import Outputs, Rows, Slopes, Softmax, Ties
from .shard import Shard

SAVED = 13  # the index, then Rows, Ties and two of Softmax


def _backend(name: str | None, logits: Tensor) -> type[Kernels]:
    return kernels.load(kernels.choose(name or None, logits.device.type, logits.dtype))


def _unpack(saved: Sequence[Tensor]) -> tuple[Rows, Ties, Softmax, Softmax]:
    return Rows(*saved[1:4]), Ties(*saved[4:7]), Softmax(*saved[7:10]), Softmax(*saved[10:13])


def forward(scans: Kernels, targets: Tensor, settings: Tensor, plan: Plan, dense: bool) -> list[Tensor]:
    """The per-row `Outputs`, or if `dense` the whole distribution, followed by what backward needs."""
    rows, (outputs, ties, filtered, unfiltered) = search(scans, targets, settings, plan)
    if not dense:
        return [*outputs, scans.blocks, *rows, *ties, *filtered, *unfiltered]
    ties = ties._replace(target=ties.target.where(outputs.in_support, -1))
    logprobs = scans.log_softmax(rows, scans.locate(ties), filtered.log_mass)
    return [logprobs, scans.blocks, *rows, *ties, *filtered, *unfiltered]


def backward(
    scans: Kernels,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    dense: bool,
    inplace: bool = False,
) -> Tensor:
    """The logits' gradient. It takes no collective, or if `dense` one all-reduce of a number a row."""
    rows, ties, filtered, unfiltered = _unpack(saved)
    kept = scans.locate(ties)
    out = scans.logits if inplace else scans.new_like_logits(scans.dtype)
    if dense:
        upstream = grads[0]
        assert upstream is not None
        total = scans.shard.sum(scans.sum_kept(rows, kept, upstream))
        slope, zero = -total / (filtered.log_mass.exp() * rows.temperature), torch.zeros_like(total)
        scans.gradient(rows, kept, Slopes(slope, zero, zero, zero, zero), False, upstream, out)
    else:
        slopes = scans.steps.slopes(rows, filtered, unfiltered, grads)
        scans.gradient(rows, kept, slopes, grads[2] is not None or grads[3] is not None, None, out)
    if inplace:  # so that autograd refuses to use these logits again
        torch.autograd.graph.increment_version(out)
    return out


def _wanted(dense: bool, plan: Plan) -> list[bool]:
    """Which of the leading outputs are differentiable."""
    return [True] if dense else [True, plan.entropy, plan.unfiltered, plan.entropy and plan.unfiltered]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: Call, dense: bool) -> tuple[Tensor, ...]:
        ctx.bind = functools.partial(_backend(call.backend, logits), shard=call.shard)
        results = forward(ctx.bind(logits), call.targets, call.settings, call.plan, dense)
        ctx.save_for_backward(logits, *results[-SAVED:])
        ctx.set_materialize_grads(dense)  # no rank may skip the dense backward's all-reduce
        ctx.dense, ctx.inplace = dense, call.inplace_backward
        return tuple(results[:-SAVED])

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, *saved = tensors
        return (
            backward(ctx.bind(logits, blocks=saved[0]), saved, grads[:4], ctx.dense, ctx.inplace),
            None,
            None,
        )


def _shard(start: int, columns: int, group: Any) -> Shard:
    """An operator can't take a group, only its name."""
    return Shard(start, columns, distributed_c10d._resolve_process_group(group) if group else None)


@torch.library.custom_op("nemo_logprobs::forward", mutates_args=())
def forward_op(
    logits: Tensor,
    targets: Tensor,
    settings: Tensor,
    plan: Sequence[bool],
    dense: bool,
    start: int,
    columns: int,
    group: str,
    backend: str,
) -> list[Tensor]:
    scans = _backend(backend, logits)(logits, _shard(start, columns, group))
    return forward(scans, targets, settings, Plan(*plan), dense)


@torch.library.custom_op("nemo_logprobs::backward", mutates_args=())
def backward_op(
    logits: Tensor,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    dense: bool,
    start: int,
    columns: int,
    group: str,
    backend: str,
) -> Tensor:
    scans = _backend(backend, logits)(logits, _shard(start, columns, group), saved[0])
    return backward(scans, saved, grads, dense)


@forward_op.register_fake
def _(logits: Tensor, _targets: Any, _settings: Any, _plan: Any, dense: bool, *place: Any) -> list[Tensor]:
    _, columns, _, backend = place
    real, long, double = FORMATS[logits.dtype].compute, torch.int64, torch.float64

    def per_row(*dtypes: torch.dtype) -> list[Tensor]:
        return [logits.new_empty((math.prod(logits.shape[:-1]),), dtype=dtype) for dtype in dtypes]

    outputs = (
        [logits.new_empty(logits.shape, dtype=real)] if dense else per_row(*[real] * 4, torch.bool, long)
    )
    index = _backend(backend, logits).empty_index(logits, columns)
    return [*outputs, index, *per_row(long, double, double, *[long] * 3, *[double] * 6)]


@backward_op.register_fake
def _(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output[-SAVED:])
    ctx.wanted, ctx.arguments = _wanted(inputs[4], Plan(*inputs[3])), inputs[4:]


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    logits, *saved = ctx.saved_tensors
    used = [grad if wanted else None for grad, wanted in zip(grads, ctx.wanted, strict=False)]
    return backward_op(logits, saved, used, *ctx.arguments), *[None] * 8


forward_op.register_autograd(_differentiate, setup_context=_save)


def _run(call: Call, dense: bool) -> Sequence[Tensor]:
    if not torch.compiler.is_compiling() and is_plain(call.logits):
        return _Eager.apply(call.logits, call, dense)
    shard = call.shard
    place = (
        shard.start,
        shard.columns,
        "" if shard.group is None else shard.group.group_name,
        call.backend or "",
    )
    return forward_op(call.logits, call.targets, call.settings, list(call.plan), dense, *place)[:-SAVED]


def score_targets(call: Call) -> Outputs:
    return Outputs(*_run(call, False))


def score_all(call: Call) -> Tensor:
    return _run(call, True)[0]
