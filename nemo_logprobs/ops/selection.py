"""Operations on several tokens of a row: its kept set, its likeliest tokens, and any that the caller names.

The ranks exchange only those tokens' ids and logits.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kept import NO_TOKEN, KeptSets, assemble
from ..kernels import state as s
from ..kernels.contract import Kernels
from ..kernels.keys import key_of, z_of
from ..kernels.ragged import find_kept, put, take
from ..kernels.state import Settings, Upstream
from ..sampling import IGNORE_INDEX
from . import scoring
from .autograd import first_order
from .call import Call


@torch.no_grad()
def find_sets(call: Call) -> KeptSets:
    """Every row's kept set, in ascending ids, on every rank."""
    shard, count = call.shard, len(call.targets)
    row, column = find_kept(*scoring.forward(call))
    own = torch.bincount(row, minlength=count)
    if shard.group is None:
        return assemble(column, own)

    table = own.new_zeros((shard.ranks, count + 1))  # each rank's counts, then its first id
    table[shard.rank, :-1], table[shard.rank, -1] = own, shard.start
    counts, starts = shard.sum(table).split([count, 1], 1)
    total = counts.sum(0)
    shift = (total.cumsum(0) - total) + (counts * (starts < shard.start)).sum(0) - (own.cumsum(0) - own)
    ids = own.new_zeros(int(total.sum()), dtype=torch.int32)
    ids[shift[row] + torch.arange(len(row), device=row.device)] = (column + shard.start).int()
    return assemble(shard.sum(ids), total)


def score_top(call: Call, n: int) -> tuple[Tensor, Tensor]:
    """[rows, n]: the ids of the greatest logits, in descending order, and their logprobs."""
    settings = Settings(top_k=float(n))
    plan = call.plan.without_filters()._replace(top_k=True, keep_top_k_ties=False)
    greatest = find_sets(dataclasses.replace(call, settings=settings, plan=plan))
    ids = call.targets.new_full((len(greatest), n), NO_TOKEN)
    ids[torch.arange(n, device=ids.device) < greatest.counts[:, None]] = greatest.ids.long()
    logprobs, keys = _Gather.apply(call.logits, call, ids)
    order = keys.argsort(dim=1, descending=True, stable=True)
    return ids.gather(1, order), logprobs.gather(1, order)


def score_ids(call: Call) -> Tensor:
    """[rows, n]: the logprobs of `call.ids`."""
    return _Gather.apply(call.logits, call, call.ids)[0]


class Gathered(NamedTuple):
    """What backward needs of `gather`."""

    state: Tensor
    columns: Tensor  # [rows, n], with -1 unless this rank holds the token and it is kept
    logprobs: Tensor  # in float64


def gather(call: Call, ids: Tensor) -> tuple[Kernels, Tensor, Tensor, Gathered]:
    """The kernels that searched the logits, the logprobs of [rows, n] ids, and their logits' keys."""
    bound, (_, state) = scoring.forward(call)
    form, row = bound.format, s.fields(state)
    columns = call.shard.columns_of(ids)
    stop = bound.locate(state)  # tokens tied at the cutoff are kept below this column

    keys = key_of(take(bound.logits, torch.arange(len(ids), device=ids.device), columns)).to(form.wire)
    keys.masked_fill_(columns < 0, form.missing)
    held = (keys > row.key[:, None]) | ((keys == row.key[:, None]) & (columns < stop[:, None]))
    held &= (row.status == s.SCORED)[:, None]
    keys, is_kept = call.shard.max(torch.stack([keys, held.to(form.wire)]))

    z = z_of(keys.long().T, row.peak, row.temperature, bound.logits.dtype).T
    exact = (z - row.log_mass[:, None]).where(is_kept > 0, -math.inf)
    out = exact.clamp(min=torch.finfo(form.compute).min).where(is_kept > 0, exact).to(form.compute)
    unknown = (keys == form.missing) & (ids != NO_TOKEN)
    out.masked_fill_(unknown | (row.status == s.BROKEN)[:, None], math.nan)

    row.logprob.zero_()  # There is no target, and backward gives no gradient unless this is finite.
    return (
        bound,
        out.masked_fill_(ids == IGNORE_INDEX, 0),
        keys,
        Gathered(state, columns.where(held, -1), exact),
    )


def total_gradient(gathered: Gathered, grad: Tensor) -> Tensor:
    """[rows]: the upstream gradient of each row's normaliser, in float64."""
    return grad.double().where(gathered.logprobs > -math.inf, 0).sum(1)


def own_gradient(gathered: Gathered, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[rows, n]: the gathered columns in order, their logprobs, and their gradient, summed over repeats."""
    grad = grad.double().where(gathered.logprobs > -math.inf, 0)
    columns, order = gathered.columns.sort(dim=1, stable=True)
    run = (columns.diff(dim=1, prepend=columns[:, :1]) != 0).cumsum(1)
    summed = torch.zeros_like(grad).scatter_add_(1, run, grad.gather(1, order)).gather(1, run)
    logprobs, temperature = gathered.logprobs.gather(1, order), s.fields(gathered.state).temperature
    return columns, logprobs, (summed - grad.sum(1, keepdim=True) * logprobs.exp()) / temperature[:, None]


def gather_gradient(bound: Kernels, gathered: Gathered, grad: Tensor, out: Tensor) -> Tensor:
    """Every kept token has the normaliser's term. A gathered one has its own gradient too."""
    bound.gradient(gathered.state, Upstream(total_gradient(gathered, grad).to(bound.format.compute)), out)
    columns, _, values = own_gradient(gathered, grad)
    put(out, torch.arange(len(columns), device=columns.device), columns, values)
    return out


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: Call, ids: Tensor) -> tuple[Tensor, Tensor]:
        bound, out, keys, gathered = gather(call, ids)
        ctx.save_for_backward(logits, bound.block_max, *gathered)
        ctx.backend, ctx.shard = type(bound), bound.shard
        return out, keys

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        logits, block_max, *gathered = tensors
        bound = ctx.backend(logits, ctx.shard, block_max)
        return (
            gather_gradient(bound, Gathered(*gathered), grad, bound.new_like_logits(logits.dtype)),
            None,
            None,
        )
