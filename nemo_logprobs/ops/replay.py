"""Scoring against kept sets that the caller gives, in place of a search for them.

A row with a set is "replayed": its result is a softmax over the listed tokens' logits alone. Rows with an
empty set, and results that need a whole row (`unfiltered`, `token_rank`), take the usual search.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..distributed.shard import Shard
from ..kept import KeptSets, rows_of
from ..kernels import for_logits
from ..kernels.contract import Kernels, ListedSets, ReplayKernels
from ..kernels.indexing import put, take
from ..kernels.ragged import ELSEWHERE, Listing, RaggedKernels, list_columns
from ..kernels.state import BROKEN, Query, Scores, Upstream, fields
from ..sampling import IGNORE_INDEX
from ..search import search
from .call import Call


class Replay(NamedTuple):
    """Kept sets, laid out for one rank."""

    listing: Listing  # with nothing in the rows that aren't replayed
    targets: Tensor  # 0 if this rank holds the row's target, ELSEWHERE if not, and -100 if not replayed
    member: Tensor  # whether each row's set has its target
    beyond: Tensor  # whether it has an id beyond the vocabulary


class SavedSets(NamedTuple):
    """What the backward pass needs of replayed rows, besides the state of the pass over the logits."""

    state: Tensor
    listing: Listing
    values: Tensor  # the listed tokens' logits
    replayed: Tensor  # bool [rows]


def from_sets_alone(kernels: Kernels, call: Call) -> tuple[Scores, ListedSets] | None:
    """The backend's shortcut, if it has one and this rank can get every result from the listed tokens."""
    assert call.kept is not None
    needs_more = call.group is not None or call.plan.unfiltered or call.plan.token_rank
    if needs_more or not isinstance(kernels, ReplayKernels):
        return None
    return kernels.replay(Query(call.targets, call.settings, call.plan.without_filters()), call.kept)


def list_sets(
    kept: KeptSets, targets: Tensor, replayed: Tensor, shard: Shard
) -> tuple[Listing, Tensor, Tensor]:
    """This rank's part of the `replayed` rows' sets, without repeats; then each listed token's row and id."""
    row = rows_of(kept)
    ids = ((row << 32) + kept.ids).sort().values
    repeated = ids.diff(prepend=ids[:1] - 1) == 0
    ids &= 0xFFFFFFFF
    columns = shard.columns_of(ids).where(replayed[row] & ~repeated, -1)
    return list_columns(row, columns, shard.columns_of(targets).where(replayed, -1)), row, ids


def lay_out_sets(call: Call) -> Replay:
    """It doesn't wait for the device. A row whose set has an id beyond the vocabulary will give NaN."""
    kept, targets, shard = call.kept, call.targets, call.shard
    assert kept is not None
    replayed = (kept.counts > 0) & (targets != IGNORE_INDEX)
    listing, row, ids = list_sets(kept, targets, replayed, shard)

    def in_row(mask: Tensor) -> Tensor:
        return torch.zeros_like(targets).index_add_(0, row, mask.long()) > 0

    own_end = shard.start + shard.columns if shard.columns else 0
    end = call.vocab_size or shard.max(targets.new_full((1,), own_end))
    beyond = in_row(ids >= end) & replayed
    known = listing.targets.masked_fill(beyond, ELSEWHERE).where(replayed, IGNORE_INDEX)
    return Replay(listing, known, in_row(ids == targets[row]), beyond)


def score_sets(call: Call, replay: Replay, values: Tensor) -> Scores:
    """The replayed rows' filtered results, as [rows]. `values` are the listed tokens' logits."""
    listing, targets, member, _ = replay
    if not call.plan.include_outside:
        values = values.clone()
        values[listing.first, 0] = values[listing.first, 0].where(member, -math.inf)
    plan = call.plan.without_filters()._replace(unfiltered=False, token_rank=False)
    listed = RaggedKernels(for_logits(call.backend, values), listing, values, call.shard)
    out, state = search(listed, Query(targets, call.settings, plan))
    added = out.in_support & ~member & (targets != IGNORE_INDEX)
    out = out._replace(in_support=out.in_support & ~added, num_kept=out.num_kept - added.long())
    target = fields(state).target  # so far a place in the row's list
    target.copy_(listing.columns[listing.first, 0].where(target >= 0, -1))
    return Scores(out, state)


def search_with_sets(kernels: Kernels, call: Call) -> tuple[Scores, SavedSets]:
    """`search` on the kernels' logits, with the rows that have a set replayed."""
    replay, query = lay_out_sets(call), call.query
    listing, replayed = replay.listing, replay.targets != IGNORE_INDEX
    values = take(kernels.logits, listing.row, listing.columns)
    listed = score_sets(call, replay, values)
    if not (query.plan.unfiltered or query.plan.token_rank):
        query = query._replace(targets=query.targets.masked_fill(replayed, IGNORE_INDEX))
    out, state = search(kernels, query)

    status = fields(state).status
    broken = (status == BROKEN) | (fields(listed.state).status == BROKEN)
    status.masked_fill_(broken, BROKEN)
    for whole, of_set in zip(out, listed.results, strict=True):
        if whole is not None:
            flat = whole.view(-1)
            if of_set is not None:
                torch.where(replayed, of_set, flat, out=flat)
            flat.masked_fill_(broken, math.nan if flat.is_floating_point() else 0)
    return Scores(out, state), SavedSets(listed.state, listing, values, replayed)


def gradient(kernels: Kernels, state: Tensor, sets: SavedSets, upstream: Upstream, out: Tensor) -> None:
    """The logits', from what `search_with_sets` gave. `out` may be the logits. It takes no collective."""
    listing, filtered = sets.listing, upstream.only_filtered()
    # A listed token's filtered and unfiltered gradients may cancel, so they are added before rounding.
    values = sets.values.to(kernels.format.compute) if upstream.unfiltered else sets.values
    listed = RaggedKernels(type(kernels), listing, values, kernels.shard)
    sparse = listed.gradient_of(sets.state, filtered)
    if upstream.unfiltered:
        sparse += listed.gradient_of(state, upstream.only_unfiltered())
    sparse.masked_fill_(fields(state).status[listing.row, None] == BROKEN, math.nan)

    logprobs, entropy = (g if g is None else g.flatten().masked_fill(sets.replayed, 0) for g in filtered[:2])
    kernels.gradient(state, upstream._replace(logprobs=logprobs, entropy=entropy), out)
    put(out, listing.row, listing.columns, sparse)
