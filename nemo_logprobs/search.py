"""The distributed radix select that finds each row's cutoff.

Every filter keeps a prefix of the vocabulary in descending order, so a kept set is one cutoff. The ranks
agree on it by all-reducing histograms of counts and masses. Nobody sorts a logit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .kernels.contract import BasicKernels, Counted, FusedKernels, Kernels
from .kernels.state import MAX_CANDIDATES, SEARCH_COLUMNS, Bracket, Query, Round, Scores, Stats

MAX_GATHERED_K = 128


@functools.cache
def schedule(key_bits: int, by_mass: bool) -> tuple[Round, ...]:
    """The rounds of one filter's search. They narrow any bracket to one key."""
    left = key_bits - (5 if by_mass else 6)  # top-p's first 64 bins are uneven, so are sure of only 5 bits
    bins = [64] * (1 + left % 5) + [32] * (left // 5 - left % 5)
    return tuple(Round(by_mass, number, count) for number, count in enumerate(bins))


def gathers(kernels: BasicKernels, query: Query) -> bool:
    """Whether each rank sends its k greatest logits, among which the whole kept set must lie."""
    settings, k = query.settings, query.settings.top_k
    few = settings.table is None and k <= MAX_GATHERED_K and k * kernels.shard.ranks <= MAX_CANDIDATES
    return query.plan.top_k and few and isinstance(kernels, FusedKernels)


def first_kernel(kernels: BasicKernels, query: Query) -> Callable[[Query], Scores | Tensor]:
    """The one before the first collective. With no group that is all the work, if the backend is fused."""
    if not isinstance(kernels, FusedKernels):
        return kernels.row_stats
    if kernels.shard.group is None:
        return kernels.forward
    return kernels.candidates if gathers(kernels, query) else kernels.row_stats


def search(kernels: BasicKernels, query: Query, first: Scores | Tensor | None = None) -> Scores:
    """Find the kept sets, and score the targets. `first` is the result of `first_kernel`, if that has run."""
    if first is None:
        first = first_kernel(kernels, query)(query)
    if isinstance(first, Scores):
        return first
    if gathers(kernels, query):
        return by_gathering(kernels, query, first)
    return by_rounds(kernels, query, first)


def by_gathering(kernels: BasicKernels, query: Query, candidates: Tensor) -> Scores:
    """One all-gather. Whatever depends on dropped tokens takes an all-reduce too."""
    assert isinstance(kernels, FusedKernels)
    shard, plan, state = kernels.shard, query.plan, kernels.new(torch.int64, SEARCH_COLUMNS)
    gathered, row_mass = shard.gather(candidates), None
    if plan.top_p and plan.top_p_first:  # top-p's first round gives the row's mass, in its last column
        stats, step = gathered[..., : len(Stats._fields)].amax(0), schedule(kernels.format.bits, True)[0]
        row_mass = shard.sum(kernels.histogram(query, stats, state, None, step)[:, -1].contiguous())
    stats, scores = kernels.merge(query, gathered, row_mass, state)
    if not (plan.unfiltered or plan.token_rank):
        return scores
    return kernels.finish(query, stats, state, shard.sum(kernels.sums(query, stats, state, None)))


def by_rounds(kernels: BasicKernels, query: Query, stats: Tensor) -> Scores:
    """One all-reduce for the statistics, one for each round, and one for the sums."""
    shard, plan = kernels.shard, query.plan
    stats, state = shard.max(stats), None
    last: Counted | None = None
    for by_mass in (False,) * plan.top_k + (True,) * plan.top_p:
        assert isinstance(kernels, Kernels)
        state = kernels.new(torch.int64, SEARCH_COLUMNS) if state is None else state
        for step in schedule(kernels.format.bits, by_mass):
            last = step, kernels.histogram(query, stats, state, last, step)
            if kernels.host_readable(state) and not state[:, Bracket._fields.index("remaining")].any():
                break  # no bracket is open, on any rank, since they all hold the same ones
            shard.sum(last[1])
    return kernels.finish(query, stats, state, shard.sum(kernels.sums(query, stats, state, last)))
