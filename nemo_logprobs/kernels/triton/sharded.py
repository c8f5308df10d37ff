"""The forward pass of a shard. Each kernel takes up where a collective left off, and runs up to the next."""

from typing import NamedTuple

import triton.language as tl

from ..state import Bracket, Cutoff, Stats, Sums
from .floats import infinity, missing
from .launch import Int32, Int32s, Int64s, Kernel, inline, with_registers
from .names import (
    ABOVE_TARGET,
    ALL_MASS,
    ALL_MOMENT,
    BOUND,
    BOUND_TIES,
    CANDIDATES,
    COUNT,
    END,
    FIRST_ID,
    MASS,
    MAX_CANDIDATES,
    MOMENT,
    SEARCH_COLUMNS,
    TARGET,
    TIED_MASS,
    TIED_MOMENT,
    TIES,
    TOP,
)
from .passes import collect_above, fill_histogram, find_block_max, local_stats, read_histogram, sum_row
from .row_ops import (
    Outputs,
    Request,
    Task,
    bracket_if,
    closed,
    finish_row,
    first_cutoff,
    nearest_quotient,
    open_search,
    read_request,
    select_bin,
    set_top_p_target,
    start,
    store_all,
)
from .shortlist import Shortlist, search_shortlist, sum_shortlist
from .tiles import Source, open_logits, row_number
from .whole import close_bracket


class Histogram(NamedTuple):
    """A Round, and its table. With no bins, there is none."""

    table: Int32s  # int64 if by mass
    by_mass: Int32
    number: Int32  # of the round in its search
    bins: Int32


class Search(NamedTuple):
    """The reduced statistics, the search's table if it has `begun`, and the round it has yet to apply."""

    stats: Int32s
    table: Int64s
    begun: Int32
    last: Histogram


@inline
def _row_of(histogram: Histogram) -> tl.tensor:
    words = tl.where(histogram.by_mass != 0, 2 * (histogram.bins + (histogram.number == 0)), histogram.bins)
    return histogram.table + row_number() * words


@inline
def _resume(request: Request, search: Search, MANTISSA: tl.constexpr) -> tl.tuple:
    """The Task, and the Bracket and Cutoff as the last round leaves them."""
    own = search.stats + row_number() * 4
    stats = Stats(tl.load(own + TOP), tl.load(own + TARGET), tl.load(own + BOUND), tl.load(own + END))
    task = start(read_request(request), stats, MANTISSA)
    bracket, cutoff = closed(), first_cutoff(task)
    if search.begun != 0:
        saved = search.table + row_number() * SEARCH_COLUMNS
        low, high = tl.load(saved).to(tl.int32), tl.load(saved + 1).to(tl.int32)
        bracket = Bracket(low, high, tl.load(saved + 2).to(tl.int32), tl.load(saved + 3))
        cutoff = Cutoff(tl.load(saved + 4).to(tl.int32), tl.load(saved + 5), tl.load(saved + 6))
    return task, bracket, cutoff


@inline
def _apply(task: Task, bracket: Bracket, cutoff: Cutoff, last: Histogram, MANTISSA: tl.constexpr) -> tl.tuple:
    if last.bins > 0:
        histogram, by_mass = _row_of(last), last.by_mass != 0
        if by_mass & (last.number == 0):
            above = tl.load(histogram.to(tl.pointer_type(tl.int64)) + last.bins)
            bracket, cutoff = set_top_p_target(task, bracket, cutoff, above, MANTISSA)
        if bracket.remaining > 0:
            weights = read_histogram(histogram, last.bins, by_mass)
            bracket, cutoff = select_bin(task, bracket, cutoff, weights, last.bins, by_mass, MANTISSA)
    return bracket, cutoff


@inline
def _save(table: tl.tensor, bracket: Bracket, cutoff: Cutoff) -> None:
    tl.debug_barrier()  # until every warp has read what was there
    store_all(table + row_number() * SEARCH_COLUMNS, bracket)
    store_all(table + row_number() * SEARCH_COLUMNS + len(bracket), cutoff)


@with_registers(64)
def row_stats(
    source: Source, request: Request, out: Int32s, MANTISSA: tl.constexpr, CONTIGUOUS: tl.constexpr
) -> None:
    row, asked = open_logits(source, MANTISSA), read_request(request)
    top, _ = find_block_max(row, asked, False, MANTISSA, CONTIGUOUS)
    store_all(out + row_number() * 4, local_stats(row, asked, top, source.first_id, MANTISSA))


@with_registers(96)
def histogram(
    source: Source,
    request: Request,
    search: Search,
    out: Histogram,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> None:
    task, bracket, cutoff = _resume(request, search, MANTISSA)
    bracket, cutoff = _apply(task, bracket, cutoff, search.last, MANTISSA)
    row, bins, by_mass = open_logits(source, MANTISSA), _row_of(out), out.by_mass != 0
    if out.number == 0:
        bracket = open_search(task, cutoff, by_mass, MANTISSA)
    _save(search.table, bracket, cutoff)
    above = fill_histogram(
        row, task, bracket, cutoff, by_mass, out.number, out.bins, bins, MANTISSA, CONTIGUOUS
    )
    if by_mass & (out.number == 0):
        tl.store(bins.to(tl.pointer_type(tl.int64)) + out.bins, above)


@with_registers(80)
def sums(
    source: Source,
    request: Request,
    search: Search,
    out: Int64s,
    rank: Int32,
    ranks: Int32,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> None:
    task, bracket, cutoff = _resume(request, search, MANTISSA)
    bracket, cutoff = _apply(task, bracket, cutoff, search.last, MANTISSA)
    if search.begun != 0:
        _save(search.table, bracket, cutoff)
    own = sum_row(open_logits(source, MANTISSA), task, cutoff.key, MANTISSA, CONTIGUOUS)
    out += row_number() * (TIES + ranks)
    tied_mass, tied_moment = own.tied * own.each_mass, own.tied * own.each_moment
    store_all(
        out,
        (
            own.above,
            own.mass,
            own.moment,
            tied_mass,
            tied_moment,
            own.all_mass,
            own.all_moment,
            own.above_target,
        ),
    )
    other = 0
    while other < ranks:
        tl.store(
            out + TIES + other, tl.where(other == rank, (source.first_id.to(tl.int64) << 32) + own.tied, 0)
        )
        other += 1


@Kernel
def finish(
    request: Request,
    search: Search,
    reduced: Int64s,
    ranks: Int32,
    first_id: Int32,
    columns: Int32,
    out: Outputs,
    MANTISSA: tl.constexpr,
) -> None:
    task, _, cutoff = _resume(request, search, MANTISSA)
    reduced += row_number() * (TIES + ranks)
    tied, ahead, rank = tl.zeros([], tl.int64), tl.zeros([], tl.int64), 0
    while rank < ranks:
        packed = tl.load(reduced + TIES + rank)
        tied += packed & 0xFFFFFFFF
        ahead += tl.where(packed >> 32 < first_id, packed & 0xFFFFFFFF, 0)
        rank += 1
    total = Sums(
        tl.load(reduced + COUNT),
        tl.load(reduced + MASS),
        tl.load(reduced + MOMENT),
        nearest_quotient(tl.load(reduced + TIED_MASS), tied),
        nearest_quotient(tl.load(reduced + TIED_MOMENT), tied),
        tl.load(reduced + ALL_MASS),
        tl.load(reduced + ALL_MOMENT),
        tl.load(reduced + ABOVE_TARGET),
        tied,
        ahead,
    )
    finish_row(task, cutoff, total, first_id, columns, out, MANTISSA)


@with_registers(96)
def candidates(
    source: Source, request: Request, k: Int32, out: Int32s, MANTISSA: tl.constexpr, CONTIGUOUS: tl.constexpr
) -> None:
    """`request` must keep top-k's ties, so that the search counts them."""
    row, asked = open_logits(source, MANTISSA), read_request(request)
    top, _ = find_block_max(row, asked, False, MANTISSA, CONTIGUOUS)
    stats = local_stats(row, asked, top, source.first_id, MANTISSA)
    # The target may be on another rank, so any key stands in for its own.
    task = start(asked, Stats(top, top, stats.bound, stats.end), MANTISSA)
    cutoff, size = first_cutoff(task), 0
    out += row_number() * (CANDIDATES + k - 1)
    if task.filtered:
        bracket = bracket_if(task.filtered, tl.maximum(stats.bound, 1 - infinity(MANTISSA)), top, 0, k)
        cutoff = close_bracket(row, task, bracket, cutoff, tl.zeros([], tl.int1), MANTISSA, CONTIGUOUS)
        size = collect_above(row, cutoff.key, out + CANDIDATES, k - 1, MANTISSA, CONTIGUOUS)
    store_all(out, (top, stats.target_key, cutoff.key, stats.end, source.first_id, cutoff.limit))
    while size < k - 1:
        slot = size + tl.arange(0, 128)
        tl.store(out + CANDIDATES + slot, missing(MANTISSA), mask=slot < k - 1)
        size += 128


@with_registers(168)
def merge(
    request: Request,
    gathered: Int32s,
    row_masses: Int64s,
    k: Int32,
    ranks: Int32,
    first_id: Int32,
    columns: Int32,
    stats_out: Int32s,
    search_out: Int64s,
    out: Outputs,
    MANTISSA: tl.constexpr,
) -> None:
    """Each rank has k entries of the list: its k-th key, which stands for all its ties, and those above."""
    slot, nothing = tl.arange(0, MAX_CANDIDATES), missing(MANTISSA)
    rank, place = slot // k, slot % k
    used, is_bound = rank < ranks, place == 0
    theirs = gathered + (rank.to(tl.int64) * tl.num_programs(0) + row_number()) * (CANDIDATES + k - 1)
    keys = tl.load(theirs + tl.where(is_bound, BOUND, CANDIDATES + place - 1), used, nothing)
    counts = tl.where(keys == nothing, 0, tl.load(theirs + BOUND_TIES, used & is_bound, 1))
    stats = Stats(
        tl.max(tl.load(theirs + TOP, used & is_bound, nothing)),
        tl.max(tl.load(theirs + TARGET, used & is_bound, nothing)),
        tl.max(tl.where(is_bound & (counts > 0), keys, nothing)),
        tl.max(tl.load(theirs + END, used & is_bound, nothing)),
    )
    task = start(read_request(request), stats, MANTISSA)
    floor = -infinity(MANTISSA)
    tokens = Shortlist(tl.where(task.filtered & (counts > 0), keys, floor), counts, floor + 1)
    row_mass = tl.load(row_masses + row_number(), task.asked.plan.top_p & task.asked.plan.top_p_first, 0)
    cutoff = search_shortlist(tokens, task, row_mass, MANTISSA)
    total = sum_shortlist(tokens, tl.load(theirs + FIRST_ID, used, 0) < first_id, task, cutoff.key, MANTISSA)
    store_all(stats_out + row_number() * 4, stats)
    _save(search_out, closed(), cutoff)
    finish_row(task, cutoff, total, first_id, columns, out, MANTISSA)
