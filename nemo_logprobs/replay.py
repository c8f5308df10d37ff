"""Scoring against kept sets that the caller gives, in place of a search for them.

A replayed row is the ordinary, unfiltered computation on its listed tokens alone, relative to their own
maximum. The other rows, and any result that needs a whole row, take the usual pass over the logits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import ops
from .arguments import Call
from .guards import first_order
from .kept import KeptSets, rows_of
from .kernels.contract import Kernels
from .kernels.listed import ELSEWHERE, Listed, Listing, list_columns, put, take
from .kernels.state import BROKEN
from .ops import SAVED, Results
from .sampling import IGNORE_INDEX
from .shard import Shard


class Replay(NamedTuple):
    """Kept sets, laid out for one rank."""

    listing: Listing  # with nothing in the rows that aren't replayed
    targets: Tensor  # as `Listed` knows them, and ignored in those rows
    member: Tensor  # whether each row's set has its target


def list_sets(
    kept: KeptSets, targets: Tensor, replayed: Tensor, shard: Shard
) -> tuple[Listing, Tensor, Tensor]:
    """This rank's part of the `replayed` rows' sets, and every set's rows and ids. It takes no collective."""
    row = rows_of(kept)
    ids = ((row << 32) + kept.ids).sort().values
    repeated = ids.diff(prepend=ids[:1] - 1) == 0
    ids &= 0xFFFFFFFF
    columns = shard.columns_of(ids).where(replayed[row] & ~repeated, -1)
    return list_columns(row, columns, shard.columns_of(targets).where(replayed, -1)), row, ids


def lay_out_sets(call: Call) -> Replay:
    """Needs no value on the host. A row whose set has an id beyond the vocabulary comes out as broken."""
    kept, targets, shard = call.kept, call.targets, call.shard
    assert kept is not None
    replayed = (kept.counts > 0) & (targets != IGNORE_INDEX)
    listing, row, ids = list_sets(kept, targets, replayed, shard)

    def in_row(mask: Tensor) -> Tensor:
        return torch.zeros_like(targets).index_add_(0, row, mask.long()) > 0

    own_end = shard.start + shard.columns if shard.columns else 0
    end = call.vocab_size or shard.max(targets.new_full((1,), own_end))
    known = listing.targets.masked_fill(in_row(ids >= end), ELSEWHERE).where(replayed, IGNORE_INDEX)
    return Replay(listing, known, in_row(ids == targets[row]))


def score_sets(call: Call, replay: Replay, values: Tensor) -> tuple[Results, list[Tensor]]:
    """The replayed rows' results, and what `ops.backward` needs. `values` are the listed tokens' logits."""
    listing, targets, member = replay
    if not call.plan.include_outside:
        values = values.clone()
        values[listing.first, 0] = values[listing.first, 0].where(member, -math.inf)
    plan = call.plan.without_filters()._replace(unfiltered=False, token_rank=False)
    scans = Listed(ops.backend_for(call.backend, values), listing, values, call.shard)
    out, saved = ops.split(ops.forward(scans, targets, call.settings, plan, dense=False))
    added = out.in_support & ~member & (targets != IGNORE_INDEX)
    return out._replace(in_support=out.in_support & ~added, num_kept=out.num_kept - added.long()), saved


def forward(scans: Kernels, call: Call) -> tuple[Results, list[Tensor]]:
    """`ops.forward` on the logits of `scans`, with the rows that have a set replayed."""
    targets, settings, plan = call.targets, call.settings, call.plan
    if call.kept is None:
        return ops.split(ops.forward(scans, targets, settings, plan, dense=False))
    replay = lay_out_sets(call)
    listing, replayed = replay.listing, replay.targets != IGNORE_INDEX
    values = take(scans.logits, listing.row, listing.columns)
    listed, listed_saved = score_sets(call, replay, values)
    if not (plan.unfiltered or plan.token_rank):
        targets = targets.masked_fill(replayed, IGNORE_INDEX)
    whole, saved = ops.split(ops.forward(scans, targets, settings, plan, dense=False))

    state = ops.unpack(saved).rows.state
    broken = (state == BROKEN) | (ops.unpack(listed_saved).rows.state == BROKEN)
    state.masked_fill_(broken, BROKEN)
    filtered = ("logprobs", "entropy", "in_support", "num_kept")
    out = whole._replace(**{n: getattr(listed, n).where(replayed, getattr(whole, n)) for n in filtered})
    out = Results(*(each.masked_fill(broken, math.nan if each.is_floating_point() else 0) for each in out))
    return out, [*saved, *listed_saved, *listing, values, replayed]


def backward(
    scans: Kernels, saved: Sequence[Tensor], grads: Sequence[Tensor | None], inplace: bool = False
) -> Tensor:
    """The logits' gradient, from what `forward` saved. It takes no collective."""
    if len(saved) == SAVED:
        return ops.backward(scans, saved, grads, False, inplace)
    whole, listed, (*parts, values, replayed) = saved[:SAVED], saved[SAVED : 2 * SAVED], saved[2 * SAVED :]
    listing, unfiltered = Listing(*parts), grads[2] is not None or grads[3] is not None
    # A listed token has a term from each pass. They may cancel, so they are rounded only once added.
    values = values.to(scans.format.compute) if unfiltered else values
    sets = Listed(type(scans), listing, values, scans.shard)
    sparse = ops.backward(sets, listed, [*grads[:2], None, None], False)
    if unfiltered:
        sparse += ops.backward(sets, whole, [None, None, *grads[2:]], False)
    sparse.masked_fill_(ops.unpack(whole).rows.state[listing.row, None] == BROKEN, math.nan)

    recomputed = [None if grad is None else grad.masked_fill(replayed, 0) for grad in grads[:2]]
    out = ops.backward(scans, whole, [*recomputed, *grads[2:]], False, inplace)
    put(out, listing.row, listing.columns, sparse)
    return out


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: Call) -> tuple[Tensor, ...]:
        ctx.bind = functools.partial(ops.bind, call.backend, call.shard)
        out, saved = forward(ctx.bind(logits), call)
        ctx.save_for_backward(logits, *saved)
        ctx.set_materialize_grads(False)
        ctx.inplace = call.inplace_backward
        return tuple(out)

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, *saved = tensors
        return backward(ctx.bind(logits, blocks=saved[0]), saved, grads[:4], ctx.inplace), None


def score_replayed(call: Call) -> Results:
    return Results(*_Replayed.apply(call.logits, call))
