"""Operations on several tokens of a row: its kept set, its likeliest tokens, and any that the caller names.

The ranks exchange only those tokens' ids and logits.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from ..kept import NO_TOKEN, KeptSets, assemble
from ..kernels.contract import Kernels
from ..kernels.gather import Gathered
from ..kernels.ragged import find_kept
from ..kernels.state import Settings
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


def gather(kernels: Kernels, state: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Gathered]:
    """After a search: the logprobs of [rows, n] ids, and their logits' keys. It takes one collective."""
    found, columns = kernels.look_up(state, ids)
    logprobs, exact = kernels.score_found(state, ids, kernels.shard.max(found))
    return logprobs, found[0], Gathered(state, columns, exact)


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
        self.backend(logits, self.shard, block_max).gather_gradient(gathered, upstream[0], out)
