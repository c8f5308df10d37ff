"""The kernels of the forward pass, each over a range of rows. Tensors arrive as NumPy arrays."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .. import state as s
from ..state import Bracket, Cutoff, Round, Stats
from .compiler import Kernel
from .floats import Span, keys, load
from .lanes import lane
from .passes import (
    Grid,
    Scratch,
    Source,
    collect,
    copy_maxima,
    fill_histogram,
    local_stats,
    new_scratch,
    row_of,
    set_ties,
    span_of,
    sum_row,
)
from .pipeline import allocates, function, inline
from .row_ops import (
    Array,
    Outputs,
    Request,
    Task,
    bin_shift,
    closed,
    compress,
    finish_row,
    first_cutoff,
    measured,
    open_search,
    select_bin,
    set_top_p_target,
    start,
    terms_of,
)
from .scalars import empty, larger


class Search(NamedTuple):
    """The reduced statistics, the search's table if it has `begun`, and the round it has yet to apply."""

    stats: Array
    table: Array
    begun: bool
    last: Round  # with no bins if there is none
    histogram: Array  # int64


@function
def _close_bracket(
    row: Span, block_max: Span, task: Task, bracket: Bracket, cutoff: Cutoff, by_mass: bool, scratch: Scratch
) -> tuple[Cutoff, int]:
    """One filter's rounds, on this rank's tokens alone. Also gives the mass that top-p measured."""
    reach, weights, with_total = span_of(scratch.reach, block_max.fill), scratch.histogram, by_mass
    copy_maxima(block_max, reach)
    total = 0
    while with_total or bracket.remaining > 0:
        above = fill_histogram(row, reach, task, bracket, cutoff, by_mass, with_total, scratch, weights)
        if with_total:
            total = above
            bracket, cutoff = set_top_p_target(task, bracket, cutoff, above)
        bracket, cutoff = select_bin(task, bracket, cutoff, weights, by_mass)
        with_total = False
    return cutoff, total


@allocates
def new_sums(request: Request, ranks: int) -> Array:
    return empty((2 if request.format.bits == 64 else 1, s.TIES + ranks), np.int64)


@inline
def _score_row(
    source: Source,
    task: Task,
    cutoff: Cutoff,
    known_mass: int,
    r: int,
    scratch: Scratch,
    sums: Array,
    out: Outputs,
) -> None:
    row = row_of(source.logits, r)
    tied = sum_row(row, row_of(source.block_max, r), task, cutoff.key, known_mass, scratch, sums)
    sums[0, s.TIES] = (source.first_id << 32) + tied
    finish_row(task, cutoff, sums, source.first_id, row.width, r, out)


@Kernel
def forward(first: int, last: int, source: Source, request: Request, out: Outputs) -> None:
    """A row stays in the cache from its first pass to its last."""
    scratch, sums, plan = new_scratch(source), new_sums(request, 1), request.plan
    for r in range(first, last):
        row, block_max = row_of(source.logits, r), row_of(source.block_max, r)
        task = start(request, r, local_stats(row, block_max, request, r, source.first_id))
        cutoff, row_mass = first_cutoff(task), 0
        for by_mass in (False, True):
            if plan.top_p if by_mass else plan.top_k:
                bracket = open_search(task, cutoff, by_mass)
                measures_all = measured(task, cutoff).key == -task.format.infinity
                cutoff, total = _close_bracket(row, block_max, task, bracket, cutoff, by_mass, scratch)
                row_mass = total * measures_all
        _score_row(source, task, cutoff, row_mass, r, scratch, sums, out)


@Kernel
def forward_no_search(first: int, last: int, source: Source, request: Request, out: Outputs) -> None:
    """The same without top-k and top-p, which are most of the code to compile."""
    scratch, sums = new_scratch(source), new_sums(request, 1)
    for r in range(first, last):
        row, block_max = row_of(source.logits, r), row_of(source.block_max, r)
        task = start(request, r, local_stats(row, block_max, request, r, source.first_id))
        _score_row(source, task, first_cutoff(task), 0, r, scratch, sums, out)


@inline
def _store(out: Array, numbers: tuple[int, ...]) -> None:
    for i, number in enumerate(numbers):
        out[i] = number


@inline
def _save(out: Array, bracket: Bracket, cutoff: Cutoff) -> None:
    _store(out, bracket)
    _store(out[len(bracket) :], cutoff)


@function
def _resume(request: Request, search: Search, r: int) -> tuple[Task, Bracket, Cutoff]:
    """The row's search, as the last round leaves it."""
    own = search.stats[r]
    task = start(request, r, Stats(np.int64(own[0]), np.int64(own[1]), np.int64(own[2]), np.int64(own[3])))
    if not search.begun:
        return task, closed(), first_cutoff(task)
    saved, (by_mass, number, bins) = search.table[r], search.last
    bracket, cutoff = Bracket(saved[0], saved[1], saved[2], saved[3]), Cutoff(saved[4], saved[5], saved[6])
    if bins:
        if by_mass and number == 0:
            bracket, cutoff = set_top_p_target(task, bracket, cutoff, search.histogram[r, bins])
        bracket, cutoff = select_bin(task, bracket, cutoff, search.histogram[r, :bins], by_mass)
    return task, bracket, cutoff


@Kernel
def row_stats(first: int, last: int, source: Source, request: Request, out: Array) -> None:
    for r in range(first, last):
        _store(
            out[r],
            local_stats(row_of(source.logits, r), row_of(source.block_max, r), request, r, source.first_id),
        )


@Kernel
def histogram(
    first: int,
    last: int,
    source: Source,
    request: Request,
    search: Search,
    reaches: Grid,
    step: Round,
    out: Array,
) -> None:
    scratch, (by_mass, number, bins) = new_scratch(source), step
    for r in range(first, last):
        (task, bracket, cutoff), row, reach = (
            _resume(request, search, r),
            row_of(source.logits, r),
            row_of(reaches, r),
        )
        if number == 0:
            bracket = open_search(task, cutoff, by_mass)
            copy_maxima(row_of(source.block_max, r), reach)
        _save(search.table[r], bracket, cutoff)
        with_total = by_mass and number == 0
        above = fill_histogram(row, reach, task, bracket, cutoff, by_mass, with_total, scratch, out[r, :bins])
        if with_total:
            out[r, bins] = above


@Kernel
def sums(
    first: int, last: int, source: Source, request: Request, search: Search, rank: int, out: Array
) -> None:
    scratch, own = new_scratch(source), new_sums(request, out.shape[2] - s.TIES)
    for r in range(first, last):
        task, bracket, cutoff = _resume(request, search, r)
        if search.begun:
            _save(search.table[r], bracket, cutoff)
        tied = sum_row(
            row_of(source.logits, r), row_of(source.block_max, r), task, cutoff.key, 0, scratch, own
        )
        own[0, s.TIES + rank] = (source.first_id << 32) + tied
        for limb, column in np.ndindex(own.shape):
            out[limb, r, column] = own[limb, column]


@Kernel
def finish(
    first: int, last: int, source: Source, request: Request, search: Search, reduced: Array, out: Outputs
) -> None:
    for r in range(first, last):
        task, _, cutoff = _resume(request, search, r)
        finish_row(task, cutoff, reduced[:, r], source.first_id, source.logits.width, r, out)


@Kernel
def candidates(first: int, last: int, source: Source, request: Request, out: Array) -> None:
    """`request` must keep top-k's ties, so that the search counts them."""
    scratch, form, k = new_scratch(source), request.format, out.shape[1] - s.CANDIDATES + 1
    for r in range(first, last):
        row, block_max = row_of(source.logits, r), row_of(source.block_max, r)
        top, target_key, bound, end = local_stats(row, block_max, request, r, source.first_id)
        task = start(request, r, Stats(top, top, bound, end))  # the target may be on another rank
        cutoff, out[r, :] = first_cutoff(task), form.missing
        if task.filtered:
            bracket = Bracket(larger(bound, 1 - form.infinity), top, 0, k)
            cutoff = _close_bracket(row, block_max, task, bracket, cutoff, False, scratch)[0]
            for i in range(collect(row, block_max, cutoff.key + 1, top, scratch)):  # each live block stays
                out[r, s.CANDIDATES + i] = lane(keys(load(span_of(scratch.tokens, row.fill), i, 1)), 0)
        _store(out[r], (top, target_key, cutoff.key, end, source.first_id, cutoff.limit))


@function
def _search_list(
    task: Task, listed: Array, counts: Array, row_mass: int, weights: Array, histogram: Array
) -> Cutoff:
    """The rounds, on the keys of a list that has every token that top-k may keep.

    Top-p keeps its share of `row_mass`, or if that is 0, of the mass that top-k leaves.
    """
    cutoff, form = first_cutoff(task), task.format
    for by_mass in (False, True):
        if not (task.plan.top_p if by_mass else task.plan.top_k):
            continue
        bracket, above = open_search(task, cutoff, by_mass), 0
        for i, key in enumerate(listed):
            weights[i] = counts[i] * (terms_of(task, key, False)[0] if by_mass and key > cutoff.key else 1)
            above += weights[i] if key > cutoff.key else 0
        if by_mass:
            bracket, cutoff = set_top_p_target(task, bracket, cutoff, row_mass if row_mass else above)
        while bracket.remaining > 0:
            histogram[:], shift = 0, bin_shift(bracket, len(histogram), form)
            top_bin = compress(bracket.high, bracket.zero_band, form) >> shift
            for i, key in enumerate(listed):
                if bracket.low <= key <= bracket.high:
                    histogram[top_bin - (compress(key, bracket.zero_band, form) >> shift)] += weights[i]
            bracket, cutoff = select_bin(task, bracket, cutoff, histogram, by_mass)
    return cutoff


@Kernel
def merge(
    first: int,
    last: int,
    source: Source,
    request: Request,
    gathered: Array,
    row_masses: Array,
    stats: Array,
    search: Array,
    out: Outputs,
) -> None:
    """Each rank's k-th key stands for all its ties. The keys above that are single tokens."""
    form, ranks, k = request.format, len(gathered), gathered.shape[2] - s.CANDIDATES + 1
    table, histogram, sums = (
        empty((4, ranks * k), np.int64),
        empty(s.MAX_BINS, np.int64),
        new_sums(request, ranks),
    )
    listed, counts, owners, weights = table[0], table[1], table[2], table[3]
    for r in range(first, last):
        top, target_key, bound, end, n = form.missing, form.missing, form.missing, form.missing, 0
        for theirs in gathered[:, r]:
            top, target_key = larger(top, theirs[s.TOP]), larger(target_key, theirs[s.TARGET])
            bound, end = larger(bound, theirs[s.BOUND]), larger(end, theirs[s.END])
        task = start(request, r, Stats(top, target_key, bound, end))
        for rank, place in np.ndindex(ranks if task.filtered else 0, k):
            theirs = gathered[rank, r]
            listed[n], owners[n] = theirs[s.CANDIDATES + place - 1 if place else s.BOUND], rank
            counts[n] = 1 if place else theirs[s.BOUND_TIES]
            n += listed[n] >= larger(bound, 1 - form.infinity)
        row_mass = row_masses[r] if len(row_masses) else 0
        cutoff, tied = _search_list(task, listed[:n], counts, row_mass, weights, histogram), 0

        sums[:] = 0
        for rank in range(ranks):
            sums[0, s.TIES + rank] = gathered[rank, r, s.FIRST_ID] << 32
        for i in range(n):
            if listed[i] == cutoff.key:
                sums[0, s.TIES + owners[i]] += counts[i]
                tied += counts[i]
            elif listed[i] > cutoff.key:
                sums[0, s.COUNT] += counts[i]
                for limb in range(len(sums)):
                    mass, moment = terms_of(task, listed[i], limb > 0)
                    sums[limb, s.MASS] += counts[i] * mass
                    sums[limb, s.MOMENT] += counts[i] * moment if task.plan.entropy else 0
        set_ties(task, cutoff.key, tied, sums)
        _store(stats[r], task.stats)
        _save(search[r], closed(), cutoff)
        finish_row(task, cutoff, sums, source.first_id, source.logits.width, r, out)
