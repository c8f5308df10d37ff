"""`token_logprobs` and `log_softmax` as registered operators, which torch.compile sees as opaque.

They also serve a tensor subclass, which gets to unwrap itself. Inside, they run the same `Operation`s.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

from ..kernels import for_logits
from ..kernels.contract import NO_PLAN
from ..kernels.keys import FORMATS
from ..kernels.state import STATE_COLUMNS, Plan, Settings, Upstream
from .call import Call
from .operation import LogSoftmax, Searched, TargetLogprobs


def token_logprobs(call: Call) -> list[Tensor | None]:
    return _with_gaps(call.plan, _apply(call, dense=False))


def log_softmax(call: Call) -> Tensor:
    return _apply(call, dense=True)[0]


def _apply(call: Call, dense: bool) -> list[Tensor]:
    *numbers, table = call.settings
    group = "" if call.group is None else call.group.group_name
    place = call.shard.start, call.shard.columns, group, call.backend or ""
    return forward_op(call.logits, call.targets, table, numbers, list(call.plan), dense, *place)


def _call(
    logits: Tensor, targets: Tensor, settings: Settings, plan: Plan, place: tuple[int, int, Any, str]
) -> Call:
    """The reverse of `_apply`. An operator's arguments name the group and the backend by strings."""
    start, columns, group, backend = place
    ranks = distributed_c10d._resolve_process_group(group) if group else None
    return Call(logits, targets, settings, plan, ranks, start, start + columns, backend or None)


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
    call = _call(
        logits, targets, Settings._make([*settings, table]), Plan(*plan), (start, columns, group, backend)
    )
    outputs, searched = (LogSoftmax if dense else TargetLogprobs)(call).forward(call)
    return [*(each for each in outputs if each is not None), searched.block_max, searched.state]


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
    call = _call(logits, state[:, 0], Settings(), NO_PLAN, (start, columns, group, backend))
    operation = LogSoftmax(call) if dense else TargetLogprobs(call)
    out = operation.backend.new_like(logits, logits.dtype)
    operation.backward(logits, Searched(block_max, state), grads, out)
    return out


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
        for_logits(backend or None, logits).new_block_max(logits, columns),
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
