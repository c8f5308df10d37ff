"""Filtered logprobs the usual way: bring whole rows together, then sort them.

Both baselines are as lean as that approach allows. Logits and gradients travel in their own dtype, rows
are sorted in chunks, top-k alone needs no sort, and backward is written by hand. They take [rows, width]
shards of equal width, scalar temperature, top-k and top-p, and the default tie rules.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..sampling import Sampling

CHUNK_ROWS = 128


def all_to_all_sort(shard: Tensor, targets: Tensor, sampling: Sampling, group: dist.ProcessGroup) -> Tensor:
    """Each rank scores a share of the rows. Two collectives forward, one backward."""
    return _AllToAll.apply(shard, targets, sampling, group)


def all_gather_sort(shard: Tensor, targets: Tensor, sampling: Sampling, group: dist.ProcessGroup) -> Tensor:
    """Every rank scores every row. One collective forward, none backward."""
    return _AllGather.apply(shard, targets, sampling, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, targets: Tensor, sampling: Sampling, group: Any) -> Tensor:
        ranks, rank, width = group.size(), group.rank(), shard.shape[1]
        shares = [len(part) for part in targets.tensor_split(ranks)]
        mine = slice(sum(shares[:rank]), sum(shares[: rank + 1]))
        shards = shard.new_empty(ranks, shares[rank], width)
        dist.all_to_all_single(shards.flatten(0, 1), shard, [shares[rank]] * ranks, shares, group=group)

        logprobs = shard.new_zeros(len(shard), dtype=torch.float32)
        wanted = slice(None) if ctx.needs_input_grad[0] else None
        logprobs[mine], derivatives = _score(shards, targets[mine], sampling, wanted)
        dist.all_reduce(logprobs, group=group)
        ctx.save_for_backward(derivatives)
        ctx.layout = group, shares, mine
        return logprobs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        group, shares, mine = ctx.layout
        shards = _chain_rule(ctx.saved_tensors[0], upstream[mine])
        gradient = shards.new_empty(len(upstream), shards.shape[2])
        sent = [shards.shape[1]] * len(shards)
        dist.all_to_all_single(gradient, shards.flatten(0, 1), shares, sent, group=group)
        return gradient, None, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, targets: Tensor, sampling: Sampling, group: Any) -> Tensor:
        shards = shard.new_empty(group.size(), *shard.shape)
        dist.all_gather(list(shards), shard, group=group)
        wanted = slice(group.rank(), group.rank() + 1) if ctx.needs_input_grad[0] else None
        logprobs, derivatives = _score(shards, targets, sampling, wanted)
        ctx.save_for_backward(derivatives)
        return logprobs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return _chain_rule(ctx.saved_tensors[0], upstream)[0], None, None, None


def _chain_rule(derivatives: Tensor, upstream: Tensor) -> Tensor:
    return derivatives * upstream.to(derivatives.dtype)[:, None]


def _score(
    shards: Tensor, targets: Tensor, sampling: Sampling, wanted: slice | None
) -> tuple[Tensor, Tensor | None]:
    """Logprobs from [ranks, rows, width] logits, and their derivatives by the `wanted` ranks' columns."""
    ranks, rows, width = shards.shape
    logprobs = shards.new_empty(rows, dtype=torch.float32)
    derivatives = None if wanted is None else torch.empty_like(shards[wanted])
    for start in range(0, rows, CHUNK_ROWS):
        chunk = slice(start, start + CHUNK_ROWS)
        logits, target = shards[:, chunk].transpose(0, 1).flatten(1), targets[chunk, None]
        dropped = _dropped(logits, target, sampling)
        z = logits.to(torch.float32, copy=True).div_(sampling.temperature).masked_fill_(dropped, -math.inf)
        z = z.log_softmax(1)
        picked = z.gather(1, target)
        logprobs[chunk] = picked[:, 0]
        if derivatives is not None:
            whole = z.exp_().scatter_(1, target, picked.expm1()).div_(-sampling.temperature)
            derivatives[:, chunk] = whole.view(-1, ranks, width).transpose(0, 1)[wanted]
    return logprobs, derivatives


def _dropped(logits: Tensor, target: Tensor, sampling: Sampling) -> Tensor:
    """Which tokens the filters remove. The target stays, as with `outside="include"`."""
    top_k = min(int(sampling.top_k or logits.shape[1]), logits.shape[1])
    if sampling.top_p is None:
        return (logits < logits.topk(top_k).values[:, -1:]).scatter_(1, target, False)

    values, order = logits.sort(descending=True, stable=True)
    z = values.float() / sampling.temperature
    if sampling.top_k:
        z.masked_fill_(values < values[:, top_k - 1, None], -math.inf)
    mass = z.softmax(1).cumsum_(1)
    last = torch.searchsorted(mass, mass[:, -1:] * sampling.top_p)
    dropped = torch.empty_like(logits, dtype=torch.bool)
    dropped.scatter_(1, order, torch.arange(logits.shape[1], device=logits.device) > last)

    # A target that lost a tie at the cutoff takes the place of the last token kept.
    lost = dropped.gather(1, target) & (logits.gather(1, target) == values.gather(1, last))
    return dropped.scatter_(1, order.gather(1, last), lost).scatter_(1, target, False)
