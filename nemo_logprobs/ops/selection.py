"""Operations on several tokens of a row: its kept set, its likeliest tokens, and any that the caller names.

The ranks exchange only those tokens' ids and logits.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..kept import NO_TOKEN, KeptSets, assemble
from ..kernels import state as s
from ..kernels.contract import Kernels
from ..kernels.keys import key_of, z_of
from ..kernels.ragged import find_kept, put, take
from ..kernels.state import Settings, Upstream
from ..sampling import IGNORE_INDEX
from ..search import search
from .call import Call
from .operation import Operation, Outputs, kernels_for


@torch.no_grad()
def find_sets(call: Call) -> KeptSets:
    """Every row's kept set, in ascending ids, on every rank."""
    shard, count = call.shard, len(call.targets)
    kernels, first = kernels_for(call)
    row, column = find_kept(kernels, search(kernels, call.query, first))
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


def find_greatest(call: Call, n: int) -> Tensor:
    """[rows, n]: the ids of the greatest logits, ascending, and then -1 if fewer than n are finite."""
    settings = Settings(top_k=float(n))
    plan = call.plan.without_filters()._replace(top_k=True, keep_top_k_ties=False)
    greatest = find_sets(dataclasses.replace(call, settings=settings, plan=plan))
    ids = call.targets.new_full((len(greatest), n), NO_TOKEN)
    ids[torch.arange(n, device=ids.device) < greatest.counts[:, None]] = greatest.ids.long()
    return ids


class Gathered(NamedTuple):
    """What backward needs of `gather`."""

    state: Tensor
    columns: Tensor  # [rows, n], with -1 unless this rank holds the token and it is kept
    logprobs: Tensor  # in float64


def gather(kernels: Kernels, state: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Gathered]:
    """After a search: the logprobs of [rows, n] ids, and their logits' keys."""
    form, row = kernels.format, s.fields(state)
    columns = kernels.shard.columns_of(ids)
    stop = kernels.locate(state)  # tokens tied at the cutoff are kept below this column

    keys = key_of(take(kernels.logits, torch.arange(len(ids), device=ids.device), columns)).to(form.wire)
    keys.masked_fill_(columns < 0, form.missing)
    held = (keys > row.key[:, None]) | ((keys == row.key[:, None]) & (columns < stop[:, None]))
    held &= (row.status == s.SCORED)[:, None]
    keys, is_kept = kernels.shard.max(torch.stack([keys, held.to(form.wire)]))

    z = z_of(keys.long().T, row.peak, row.temperature, kernels.logits.dtype).T
    exact = (z - row.log_mass[:, None]).where(is_kept > 0, -math.inf)
    out = exact.clamp(min=torch.finfo(form.compute).min).where(is_kept > 0, exact).to(form.compute)
    unknown = (keys == form.missing) & (ids != NO_TOKEN)
    out.masked_fill_(unknown | (row.status == s.BROKEN)[:, None], math.nan)

    row.logprob.zero_()  # There is no target, and backward gives no gradient unless this is finite.
    return out.masked_fill_(ids == IGNORE_INDEX, 0), keys, Gathered(state, columns.where(held, -1), exact)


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


def gather_gradient(kernels: Kernels, gathered: Gathered, grad: Tensor, out: Tensor) -> None:
    """Every kept token has the normaliser's term. A gathered one has its own gradient too."""
    kernels.gradient(gathered.state, Upstream(total_gradient(gathered, grad).to(kernels.format.compute)), out)
    columns, _, values = own_gradient(gathered, grad)
    put(out, torch.arange(len(columns), device=columns.device), columns, values)


class GatherLogprobs(Operation):
    """Its outputs are the logprobs of `call.ids`, and their logits' keys. Backward takes no collective."""

    def forward(self, call: Call) -> tuple[Outputs, tuple[Tensor, Gathered]]:
        assert call.ids is not None
        kernels, first = kernels_for(call)
        logprobs, keys, gathered = gather(kernels, search(kernels, call.query, first).state, call.ids)
        return (logprobs, keys), (kernels.block_max, gathered)

    def backward(
        self, logits: Tensor, saved: tuple[Tensor, Gathered], upstream: Outputs, out: Tensor
    ) -> None:
        block_max, gathered = saved
        assert upstream[0] is not None
        gather_gradient(self.backend(logits, self.shard, block_max), gathered, upstream[0], out)
