"""The forward pass of a row that one rank holds whole, in one kernel: the general one, or a small one."""

import triton.language as tl

from ..state import Bracket, Cutoff, Plan
from .floats import ONE, infinity
from .launch import inline, with_registers
from .names import MAX_BINS, MAX_CANDIDATES
from .passes import (
    collect_above,
    estimate_error,
    fill_histogram,
    find_block_max,
    local_stats,
    read_histogram,
    sum_row,
)
from .row_ops import (
    Outputs,
    Request,
    Task,
    finish_row,
    first_cutoff,
    key_with_mass,
    open_search,
    open_top_k,
    read_request,
    select_bin,
    set_top_p_target,
    start,
    ties_taken,
    top_p_share,
)
from .shortlist import Shortlist, search_shortlist, sum_shortlist
from .tiles import TILE, Logits, Source, open_logits, spare_of

NEED_GENERAL_KERNEL = ("top_k", "top_p", "min_p", "token_rank")  # fields of a Plan
_OTHER_OPTIONS = tl.constexpr(~sum(1 << Plan._fields.index(name) for name in NEED_GENERAL_KERNEL))


@inline
def close_bracket(
    row: Logits,
    task: Task,
    bracket: Bracket,
    cutoff: Cutoff,
    by_mass: tl.tensor,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> Cutoff:
    """One filter's rounds, on this rank's tokens alone, for as long as they take."""
    histogram, round = spare_of(row, MANTISSA), tl.zeros([], tl.int32)
    while (round == 0) | (bracket.remaining > 0):
        tl.debug_barrier()
        above = fill_histogram(
            row, task, bracket, cutoff, by_mass, round, MAX_BINS, histogram, MANTISSA, CONTIGUOUS
        )
        tl.debug_barrier()
        if by_mass & (round == 0):
            bracket, cutoff = set_top_p_target(task, bracket, cutoff, above, MANTISSA)
        weights = read_histogram(histogram, MAX_BINS, by_mass)
        bracket, cutoff = select_bin(task, bracket, cutoff, weights, MAX_BINS, by_mass, MANTISSA)
        round += 1
    return cutoff


@inline
def _try_shortlist(
    row: Logits, task: Task, estimate: tl.tensor, MANTISSA: tl.constexpr, CONTIGUOUS: tl.constexpr
) -> tl.tuple:
    """Copy out the likely tokens, and search those. Gives whether that is sure to be right, then its results.

    With top-k or an early min-p, the list holds every token that top-p may choose from. With neither, or if
    top-p comes first, it needs the row's mass. It takes the estimate's lower bound, and the set stands if it
    also covers p of the upper bound, or if another filter stopped it short.
    """
    top_k, error = open_top_k(task, first_cutoff(task)), estimate * estimate_error(row)
    has_top_k = top_k.remaining > 0
    floor = tl.where(has_top_k, top_k.low - 1, task.early_min_p)
    estimated = (task.early_min_p == -infinity(MANTISSA)) & (estimate > 0)
    if estimated & ~has_top_k:  # a guess: what top-p drops, spread over as many tokens as the list can hold
        light = (1 - task.asked.top_p) * estimate * (1 / ONE / MAX_CANDIDATES)
        floor = tl.maximum(key_with_mass(task, tl.minimum(light, 1.0), MANTISSA), task.late_min_p)

    keys, slot = spare_of(row, MANTISSA).to(row.block_max.dtype), tl.arange(0, MAX_CANDIDATES)
    size = collect_above(row, floor, keys, MAX_CANDIDATES, MANTISSA, CONTIGUOUS)
    tl.debug_barrier()
    listed = slot < tl.where(size <= MAX_CANDIDATES, size, 0)
    tokens = Shortlist(tl.where(listed, tl.load(keys + slot, listed), floor), listed.to(tl.int32), floor + 1)
    least = tl.where(estimated, estimate - error, 0.0).to(tl.int64)
    cutoff = search_shortlist(tokens, task, least, MANTISSA)
    sums = sum_shortlist(tokens, False, task, cutoff.key, MANTISSA)

    mass = sums.mass + sums.each_mass * ties_taken(cutoff, sums)
    enough = mass >= top_p_share(task, estimate + error)
    stopped = (cutoff.key == task.late_min_p) | (has_top_k & (mass < top_p_share(task, least)))
    return (size <= MAX_CANDIDATES) & (~estimated | enough | stopped), cutoff, sums


@with_registers(168)
def forward(
    source: Source, request: Request, out: Outputs, MANTISSA: tl.constexpr, CONTIGUOUS: tl.constexpr
) -> None:
    row, asked = open_logits(source, MANTISSA), read_request(request)
    plan = asked.plan
    has_top_p = plan.top_p & (asked.top_p < 1)
    if has_top_p & (plan.top_p_first | ~(plan.top_k & (asked.top_k > 0))):
        top, estimate = find_block_max(row, asked, True, MANTISSA, CONTIGUOUS)
    else:
        top, estimate = find_block_max(row, asked, False, MANTISSA, CONTIGUOUS)
    task = start(asked, local_stats(row, asked, top, source.first_id, MANTISSA), MANTISSA)

    searches, done = task.filtered & (plan.top_k | plan.top_p), tl.zeros([], tl.int1)
    cutoff = first_cutoff(task)
    if searches:
        sure, found, listed = _try_shortlist(row, task, estimate, MANTISSA, CONTIGUOUS)
        done = sure & ~plan.unfiltered & ~plan.token_rank
        if done:
            finish_row(task, found, listed, source.first_id, source.columns, out, MANTISSA)
        elif sure:
            cutoff = found
        else:
            by_mass = (~plan.top_k).to(tl.int32)  # 0 for top-k's search, then 1 for top-p's
            while by_mass <= plan.top_p.to(tl.int32):
                bracket = open_search(task, cutoff, by_mass > 0, MANTISSA)
                cutoff = close_bracket(row, task, bracket, cutoff, by_mass > 0, MANTISSA, CONTIGUOUS)
                by_mass += 1
    if ~done:
        sums = sum_row(row, task, cutoff.key, MANTISSA, CONTIGUOUS)
        finish_row(task, cutoff, sums, source.first_id, source.columns, out, MANTISSA)


@with_registers(80, threads=256)
def forward_no_filter(
    source: Source, request: Request, out: Outputs, MANTISSA: tl.constexpr, CONTIGUOUS: tl.constexpr
) -> None:
    """The same bits from two plain passes. With half the registers, twice as many loads are in flight."""
    row, asked = open_logits(source, MANTISSA), read_request(request, _OTHER_OPTIONS)
    top = find_block_max(row, asked, False, MANTISSA, CONTIGUOUS, 2 * TILE)[0]
    task = start(asked, local_stats(row, asked, top, source.first_id, MANTISSA), MANTISSA)
    cutoff = first_cutoff(task)
    sums = sum_row(row, task, cutoff.key, MANTISSA, CONTIGUOUS, 2 * TILE)
    finish_row(task, cutoff, sums, source.first_id, source.columns, out, MANTISSA)
