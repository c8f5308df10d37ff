"""The two differentiable operations, on plain tensors and a shard.

Eager calls go through autograd Functions. Under torch.compile the same code runs inside registered
operators, which the compiler sees as opaque.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

from . import kernels
from .arguments import Call, is_plain
from .cutoff import Plan, search
from .guards import first_order
from .kernels.contract import Kernels, Scans
from .kernels.keys import FORMATS
from .kernels.state import Kept, Rows, Scores, Slopes, Softmax, Ties
from .shard import Shard

SAVED = 13  # the tensors in a `Saved`


class Results(NamedTuple):
    """The fields of `TokenLogprobs`, as [rows]. Those that were not asked for hold nothing of use."""

    logprobs: Tensor
    entropy: Tensor
    unfiltered_logprobs: Tensor
    unfiltered_entropy: Tensor
    in_support: Tensor
    num_kept: Tensor
    token_rank: Tensor

    def asked_for(self, plan: Plan) -> dict[str, Tensor]:
        wanted = (*_wanted(False, plan), True, True, plan.token_rank)
        return {name: value for name, value, on in zip(_FIELDS, self, wanted, strict=True) if on}


_FIELDS = Results._fields  # torch 2.7 can't trace the attribute


class Saved(NamedTuple):
    """What backward needs. Autograd holds it as a flat list."""

    blocks: Tensor
    rows: Rows
    ties: Ties
    filtered: Softmax
    unfiltered: Softmax


def backend_for(name: str | None, logits: Tensor) -> type[Kernels]:
    return kernels.load(kernels.choose(name or None, logits.device.type, logits.dtype))


def bind(name: str | None, shard: Shard, logits: Tensor, blocks: Tensor | None = None) -> Kernels:
    return backend_for(name, logits)(logits, shard, blocks)


def unpack(saved: Sequence[Tensor]) -> Saved:
    return Saved(
        saved[0], Rows(*saved[1:4]), Ties(*saved[4:7]), Softmax(*saved[7:10]), Softmax(*saved[10:13])
    )


def split(results: list[Tensor]) -> tuple[Results, list[Tensor]]:
    return Results(*results[:-SAVED]), results[-SAVED:]


def locate_kept(scans: Scans, scores: Scores) -> Kept:
    """The kept set as the filters leave it, without an outside target."""
    return scans.locate(scores.ties._replace(target=scores.ties.target.where(scores.outputs.in_support, -1)))


def normaliser_slopes(rows: Rows, log_mass: Tensor, total: Tensor) -> Slopes:
    """The part of a gradient that comes from normalising logprobs whose upstream gradients sum to `total`."""
    return Slopes(-total / (log_mass.exp() * rows.temperature), *[torch.zeros_like(total)] * 4)


def forward(scans: Scans, targets: Tensor, settings: Tensor, plan: Plan, dense: bool) -> list[Tensor]:
    """The per-row `Results`, or if `dense` the whole distribution, followed by what backward needs."""
    rows, scores, token_rank = search(scans, targets, settings, plan)
    outputs, ties, filtered, unfiltered = scores
    if not dense:
        return [*outputs, token_rank, scans.blocks, *rows, *ties, *filtered, *unfiltered]
    assert isinstance(scans, Kernels)
    kept = locate_kept(scans, scores)
    logprobs = scans.log_softmax(rows, kept, filtered.log_mass)
    return [logprobs, scans.blocks, *rows, *ties._replace(target=kept.target), *filtered, *unfiltered]


def backward(
    scans: Scans,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    dense: bool,
    inplace: bool = False,
) -> Tensor:
    """The logits' gradient. It takes no collective, or if `dense` one all-reduce of a number a row."""
    _, rows, ties, filtered, unfiltered = unpack(saved)
    kept = scans.locate(ties)
    out = scans.logits if inplace else scans.new_like_logits(scans.dtype)
    if dense:
        upstream = grads[0]
        assert upstream is not None and isinstance(scans, Kernels)
        total = scans.shard.sum(scans.sum_kept(rows, kept, upstream))
        scans.gradient(rows, kept, normaliser_slopes(rows, filtered.log_mass, total), False, upstream, out)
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
        ctx.bind = functools.partial(bind, call.backend, call.shard)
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
    scans = bind(backend, _shard(start, columns, group), logits)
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
    scans = bind(backend, _shard(start, columns, group), logits, saved[0])
    return backward(scans, saved, grads, dense)


@forward_op.register_fake
def _(logits: Tensor, _targets: Any, _settings: Any, _plan: Any, dense: bool, *place: Any) -> list[Tensor]:
    _, columns, _, backend = place
    real, long, double = FORMATS[logits.dtype].compute, torch.int64, torch.float64

    def per_row(*dtypes: torch.dtype) -> list[Tensor]:
        return [logits.new_empty((math.prod(logits.shape[:-1]),), dtype=dtype) for dtype in dtypes]

    outputs = (
        [logits.new_empty(logits.shape, dtype=real)]
        if dense
        else per_row(*[real] * 4, torch.bool, long, long)
    )
    index = backend_for(backend, logits).empty_index(logits, columns)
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


def score_targets(call: Call) -> Results:
    return Results(*_run(call, False))


def score_all(call: Call) -> Tensor:
    return _run(call, True)[0]
