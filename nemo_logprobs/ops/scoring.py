"""`token_logprobs` and `log_softmax` with their gradients, on this rank's plain tensors.

Eager calls go through autograd Functions. Under torch.compile the same code runs inside registered
operators, which the compiler sees as opaque.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

from .. import kernels
from ..distributed.shard import Shard
from ..kernels.contract import Kernels
from ..kernels.keys import FORMATS
from ..kernels.state import STATE_COLUMNS, Plan, Query, Results, Scores, Settings, Upstream
from ..search import first_pass, search
from .autograd import first_order, is_plain
from .call import Begun, Call


def bind(backend: str | None, shard: Shard, logits: Tensor, block_max: Tensor | None = None) -> Kernels:
    return kernels.for_logits(backend, logits)(logits, shard, block_max)


def begin(call: Call) -> Begun:
    """Give the device work while the host waits for the opening exchange. Bad ids or settings do no harm."""
    bound = bind(call.backend, call.shard, call.logits)
    with torch.no_grad():
        return Begun(bound, call.query, first_pass(bound, call.query))


def forward(call: Call) -> tuple[Kernels, Scores]:
    """Search `call.logits`. It carries on from `call.begun`, unless the exchange has changed the call."""
    backend, shard, query = kernels.for_logits(call.backend, call.logits), call.shard, call.query
    if call.begun is not None:
        bound, early, first = call.begun
        unchanged = early.plan == query.plan and early.settings is query.settings
        if unchanged and type(bound) is backend and bound.shard == shard:
            return bound, search(bound, query, first)
    bound = backend(call.logits, shard)
    return bound, search(bound, query)


def place_for_gradient(bound: Kernels, inplace: bool) -> Tensor:
    if not inplace:
        return bound.new_like_logits(bound.logits.dtype)
    torch.autograd.graph.increment_version(bound.logits)  # so that autograd refuses to use them again
    return bound.logits.detach()


def gradient(bound: Kernels, state: Tensor, upstream: Upstream, inplace: bool = False) -> Tensor:
    """The logits' gradient. It takes no collective."""
    out = place_for_gradient(bound, inplace)
    bound.gradient(state, upstream, out)
    return out


def _dense_gradient(bound: Kernels, state: Tensor, dense: Tensor) -> Tensor:
    """The logits' gradient from that of `log_softmax`. It all-reduces one number for each row."""
    out = bound.new_like_logits(bound.logits.dtype)
    bound.dense_gradient(state, dense, bound.shard.sum(bound.sum_kept(state, dense)), out)
    return out


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: Call) -> tuple[Tensor | None, ...]:
        bound, (results, state) = forward(call)
        ctx.save_for_backward(logits, bound.block_max, state)
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.shard, ctx.inplace = type(bound), bound.shard, call.inplace_backward
        return tuple(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Tensor], *grads: Tensor | None) -> tuple[Tensor, None]:
        logits, block_max, state = saved
        bound = ctx.backend(logits, ctx.shard, block_max)
        return gradient(bound, state, Upstream.of(grads), ctx.inplace), None


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: Call) -> Tensor:
        bound, (_, state) = forward(call)
        ctx.save_for_backward(logits, bound.block_max, state)
        ctx.backend, ctx.shard = type(bound), bound.shard
        return bound.log_softmax(state)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Tensor], dense: Tensor) -> tuple[Tensor, None]:
        logits, block_max, state = saved
        return _dense_gradient(ctx.backend(logits, ctx.shard, block_max), state, dense), None


def _asked_for(plan: Plan) -> list[bool]:
    """Which fields of `Results` are not None. A custom op can't return None, so it returns only these."""
    unfiltered_entropy = plan.entropy and plan.unfiltered
    return [
        True,
        plan.entropy,
        plan.unfiltered,
        unfiltered_entropy,
        plan.unfiltered,
        True,
        True,
        plan.token_rank,
    ]


def _with_gaps(plan: Plan, tensors: Sequence[Tensor | None]) -> list[Any]:
    given = iter(tensors)
    return [next(given) if asked else None for asked in _asked_for(plan)]


def _bind(
    logits: Tensor, block_max: Tensor | None, start: int, columns: int, group: Any, name: str
) -> Kernels:
    """`bind` from a custom op's arguments, which name the group and the backend by strings."""
    shard = Shard(start, columns, distributed_c10d._resolve_process_group(group) if group else None)
    return bind(name or None, shard, logits, block_max)


@torch.library.custom_op("nemo_logprobs::forward", mutates_args=())
def forward_op(
    logits: Tensor,
    targets: Tensor,
    table: Tensor | None,
    settings: Sequence[float],
    plan: Sequence[bool],
    dense: bool,
    start: int,
    columns: int,
    group: str,
    backend: str,
) -> list[Tensor]:
    """The results that were asked for, or if `dense` the whole distribution; then the two saved tensors."""
    bound = _bind(logits, None, start, columns, group, backend)
    results, state = search(bound, Query(targets, Settings._make([*settings, table]), Plan(*plan)))
    outputs = [bound.log_softmax(state)] if dense else [each for each in results if each is not None]
    return [*outputs, bound.block_max, state]


@torch.library.custom_op("nemo_logprobs::backward", mutates_args=())
def backward_op(
    logits: Tensor,
    block_max: Tensor,
    state: Tensor,
    grads: Sequence[Tensor | None],
    dense: bool,
    start: int,
    columns: int,
    group: str,
    backend: str,
) -> Tensor:
    bound = _bind(logits, block_max, start, columns, group, backend)
    if not dense:
        return gradient(bound, state, Upstream(*grads))
    assert grads[0] is not None
    return _dense_gradient(bound, state, grads[0])


@forward_op.register_fake
def _(logits: Tensor, targets: Tensor, _table: Any, _settings: Any, plan: Any, *rest: Any) -> list[Tensor]:
    dense, _, columns, _, backend = rest
    real, long = FORMATS[logits.dtype].compute, torch.int64
    dtypes = zip(
        [real] * len(Upstream._fields) + [torch.bool, long, long], _asked_for(Plan(*plan)), strict=True
    )
    results = [logits.new_empty(logits.shape[:-1], dtype=dtype) for dtype, asked in dtypes if asked]
    return [
        *([logits.new_empty(logits.shape, dtype=real)] if dense else results),
        kernels.for_logits(backend or None, logits).new_block_max(logits, columns),
        targets.new_empty((targets.shape[0], STATE_COLUMNS)),
    ]


@backward_op.register_fake
def _(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    logits, _, _, _, plan, ctx.dense, *ctx.place = inputs
    ctx.plan = Plan(*plan)
    ctx.save_for_backward(logits, *output[-2:])


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    upstream = grads[:1] if ctx.dense else list(Upstream.of(_with_gaps(ctx.plan, grads)))
    return backward_op(*ctx.saved_tensors, upstream, ctx.dense, *ctx.place), *[None] * 9


forward_op.register_autograd(_differentiate, setup_context=_save)


def _traced(call: Call, dense: bool) -> list[Tensor]:
    *numbers, table = call.settings
    group = "" if call.group is None else call.group.group_name
    place = call.shard.start, call.shard.columns, group, call.backend or ""
    return forward_op(call.logits, call.targets, table, numbers, list(call.plan), dense, *place)


def score_targets(call: Call) -> Results:
    if not torch.compiler.is_compiling() and is_plain(call.logits):
        return Results._make(_TokenLogprobs.apply(call.logits, call))
    return Results(*_with_gaps(call.plan, _traced(call, False)))


def score_all(call: Call) -> Tensor:
    if not torch.compiler.is_compiling() and is_plain(call.logits):
        return _LogSoftmax.apply(call.logits, call)
    return _traced(call, True)[0]
