"""The passes over one row of logits, from which the kernels are made."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...sampling import IGNORE_INDEX
from .. import state as s
from ..keys import FORMATS
from ..state import BLOCK, Bracket, Cutoff, RowState, Stats
from .floats import (
    HALF,
    LIGHT,
    LN2,
    Span,
    fixed,
    fixed_parts,
    fixed_sum,
    keys,
    light_fixed,
    load,
    power,
    prefetch,
    raw_of,
    store,
    values,
    widen,
)
from .lanes import (
    bits,
    count_ones,
    greatest,
    lane,
    lane_sum,
    lowest_one,
    pack,
    ramp,
    repeat,
    save,
    truncate,
    where,
)
from .pipeline import allocates, function, inline
from .row_ops import Array, Request, Task, bin_shift, compress, key_below, measured, settings_of, terms_of
from .scalars import empty, larger, smaller

Vector = Any  # Lanes, a block wide unless it says otherwise
AHEAD = 24  # live blocks that are on their way to the cache
FAR_AHEAD = 32  # the same for a pass over every block. The CPU looks only as far as the end of a page
STREAMED_BYTES = 16 << 20  # A result this large, with its input, overflows a typical last-level cache.
LIGHT_RUN = 512 * BLOCK  # columns whose light masses, or `fixed_parts`, add up within a block of int32


class Grid(NamedTuple):
    """A [..., width] tensor of any strides."""

    address: int
    offsets: Array  # of each row, in bytes
    stride: int
    width: int
    fill: Any  # as in Span
    streams: bool  # whether it is too large for the caches, so that writing to it should bypass them


def _raw_minus_infinity(dtype: torch.dtype) -> Any:
    form = FORMATS[dtype]
    raw = np.dtype(f"int{form.bits}").type(form.missing + form.infinity)
    return raw.view(np.uint16) if dtype == torch.float16 else raw


FILLS = {dtype: _raw_minus_infinity(dtype) for dtype in FORMATS}
"""Logits read as -inf past their width, and keys as `Format.missing`."""
FILLS |= {form.integer: np.dtype(f"int{form.bits}").type(form.missing) for form in FORMATS.values()}


def grid_of(tensor: Tensor, width: int | None = None) -> Grid:
    """Of logits or keys, or of their first `width` columns. The caller must keep the tensor alive."""
    fill, shape, strides = FILLS[tensor.dtype], tensor.shape, tensor.stride()
    if type(tensor) is Tensor:
        first = tensor.data_ptr()
    else:  # A subclass may have no memory of its own, and then NumPy gets that of what it wraps.
        first = tensor.detach().view(FORMATS[tensor.dtype].integer).numpy().ctypes.data
    offsets, streams = _row_offsets(shape, strides, fill.itemsize), tensor.nbytes >= STREAMED_BYTES
    return Grid(first, offsets, strides[-1], shape[-1] if width is None else width, fill, streams)


@functools.lru_cache(maxsize=16)
def _row_offsets(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Array:
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(shape[:-1], strides[:-1], strict=True):
        offsets = np.add.outer(offsets, np.arange(size) * (stride * itemsize)).ravel()
    return offsets


class Source(NamedTuple):
    """A shard of logits, without its padding."""

    logits: Grid
    block_max: Grid
    first_id: int


class Scratch(NamedTuple):
    """A thread's working memory, for one row at a time."""

    starts: Array  # the first column of each live block
    reach: Array  # the maxima of the blocks that may have a token in the bracket
    tokens: Array  # packed: those in the bracket, or those above the cutoff
    slots: Array  # the bins of a block of those,
    weights: Array  # and their weights
    bins: Array  # four sums for each, so that neighbours don't wait for each other
    histogram: Array


@allocates
def new_scratch(source: Source) -> Scratch:
    tokens = empty(source.logits.width + 2 * BLOCK, source.logits.fill)  # `pack` writes past its last token
    starts, bins = empty(source.block_max.width, np.int64), empty(4 * s.MAX_BINS, np.int64)
    reach, histogram = empty(len(starts), source.block_max.fill), empty(s.MAX_BINS, np.int64)
    return Scratch(starts, reach, tokens, empty(BLOCK, np.int32), empty(BLOCK, np.int64), bins, histogram)


@inline
def row_of(grid: Grid, r: int) -> Span:
    return Span(grid.address + grid.offsets[r], grid.stride, grid.width, grid.fill)


@inline
def span_of(array: Array, fill: Any) -> Span:
    address: Any = np.int64(array.ctypes.data)
    return Span(address, 1, len(array), fill)


@inline
def value_at(row: Span, key: int) -> Vector:
    return values(repeat(raw_of(row, key), BLOCK))


@inline
def mass_of(x: Vector, peak: float, scale: float) -> tuple[Vector, Vector]:
    """z / ln 2, and exp(z)."""
    return power((x - peak) * scale)


@function
def list_blocks(row: Span, block_max: Span, key: int, starts: Array) -> int:
    """List the first columns of the blocks that reach a key, and count them."""
    n = 0
    for first in range(0, block_max.width, BLOCK):
        live = bits(load(block_max, first, BLOCK) >= key)
        while live:
            starts[n] = (first + lowest_one(live)) * BLOCK
            if n < AHEAD:
                prefetch(row, starts[n])
            n, live = n + 1, live & (live - 1)
    return n


@inline
def count_blocks(block_max: Span, key: int) -> int:
    """How many reach a key."""
    count = 0
    for first in range(0, block_max.width, BLOCK):
        count += count_ones(bits(load(block_max, first, BLOCK) >= key))
    return count


@inline
def visit(row: Span, starts: Array, i: int, live: int) -> Vector:
    """Load a listed block. Waiting for memory one block at a time would cost more than the arithmetic."""
    if 2 * live * BLOCK < row.width:  # or else the CPU sees a stream, and fetches ahead by itself
        prefetch(row, starts[np.uint64(smaller(i + AHEAD, live - 1))])
    return load(row, starts[np.uint64(i)], BLOCK)


@inline
def fetch_next_row(row: Span, start: int) -> None:
    """For a pass over a row that is in the cache, and so leaves memory idle. A wrong guess does no harm."""
    prefetch(row, row.width + start)


@function
def local_stats(row: Span, block_max: Span, request: Request, r: int, first_id: int) -> Stats:
    """Fill `block_max` too."""
    form, target, top = request.format, request.targets[r], block_max.fill
    for block in range(block_max.width):
        if target != IGNORE_INDEX:
            prefetch(row, (block + FAR_AHEAD) * BLOCK)
        entry = block_max.fill if target == IGNORE_INDEX else greatest(keys(load(row, block * BLOCK, BLOCK)))
        store(block_max, block, repeat(entry, 1))
        top = larger(top, entry)
    held = first_id <= target < first_id + row.width
    target_key = lane(keys(load(row, target - first_id, 1)), 0) if held else form.missing

    k, bound = settings_of(request, r)[1], form.missing
    if request.plan.top_k and 0 < k <= block_max.width:  # bisect for 16 bits of the k-th greatest maximum
        for bit in range(form.bits - 1, form.bits - 17, -1):
            higher = 0 if bit == form.bits - 1 else bound + (1 << bit)
            bound = higher if count_blocks(block_max, higher) >= k else bound
    return Stats(np.int64(top), target_key, bound, first_id + row.width if row.width else form.missing)


@function
def _mass_between(
    row: Span, block_max: Span, starts: Array, floor: int, low: int, peak: float, scale: float
) -> int:
    """The mass of the tokens above the key `floor` and below the key `low`."""
    above, under, total = value_at(row, floor), value_at(row, low), 0
    light = lane(under, 0) <= peak and lane(mass_of(under, peak, scale)[1], 0) <= LIGHT
    floor_is_massless = lane(mass_of(above, peak, scale)[1], 0) * s.ONE < 0.5
    # Top-p alone spends most of its time here. If most blocks are live, reading all beats following a list.
    if floor_is_massless and row.stride == 1 and 3 * count_blocks(block_max, floor + 1) > 2 * block_max.width:
        for first in range(0, row.width, LIGHT_RUN):
            upper, lower = fixed_parts(value_at(row, 0), False)  # zeros
            for start in range(first, smaller(first + LIGHT_RUN, row.width), BLOCK):
                fetch_next_row(row, start)
                x = values(load(Span(row.address, 1, row.width, row.fill), start, BLOCK))
                mass = where(x < under, mass_of(x, peak, scale)[1], 0)
                if light:
                    lower = lower + light_fixed(mass)
                else:
                    parts = fixed_parts(mass, False)
                    upper, lower = upper + parts[0], lower + parts[1]
            total += lane_sum(upper) * HALF + lane_sum(lower)
    else:
        live = list_blocks(row, block_max, floor + 1, starts)
        for i in range(live):
            x = values(visit(row, starts, i, live))
            total += fixed_sum(where((x > above) & (x < under), mass_of(x, peak, scale)[1], 0), False)
    return total


@function
def collect(row: Span, reach: Span, low: int, high: int, scratch: Scratch) -> int:
    """Copy the tokens in [low, high] to `scratch.tokens`, and count them.

    `reach` starts as a copy of the block maxima. The blocks with no such token leave it.
    """
    starts, n = scratch.starts, 0
    live = list_blocks(row, reach, low, starts)
    for i in range(live):
        raw = visit(row, starts, i, live)
        inside = bits((keys(raw) >= low) & (keys(raw) <= high))
        pack(scratch.tokens, n, raw, inside)
        n += count_ones(inside)
        if inside == 0:
            store(reach, starts[i] // BLOCK, repeat(reach.fill, 1))
    return n


@inline
def copy_maxima(block_max: Span, reach: Span) -> None:
    for first in range(0, reach.width, BLOCK):
        store(reach, first, load(block_max, first, BLOCK))


@function
def fill_histogram(
    row: Span,
    reach: Span,
    task: Task,
    bracket: Bracket,
    cutoff: Cutoff,
    by_mass: bool,
    with_total: bool,
    scratch: Scratch,
    out: Array,
) -> int:
    """`with_total`, it gives the mass of all the tokens above the `measured` cutoff."""
    out[:] = 0
    low, high, band, remaining = bracket
    if remaining == 0:
        return 0
    form, total, slots, weights, sums = task.format, 0, scratch.slots, scratch.weights, scratch.bins
    floor = larger(measured(task, cutoff).key, key_below(form, task.peak, task.temperature * s.MASSLESS))
    if with_total and floor < low - 1:
        total = _mass_between(row, reach, scratch.starts, floor, low, task.peak, task.scale)
    n, found = collect(row, reach, low, high, scratch), span_of(scratch.tokens, row.fill)

    sums[:], weights[:] = 0, 1
    shift = bin_shift(bracket, len(out), form)
    top_bin = compress(high, band, form) >> shift
    for start in range(0, n, BLOCK):
        raw = load(found, start, BLOCK)
        key = widen(keys(raw))
        near = where(key > -band, where(key < band, key, band), -band)
        key = key - near + (near >> form.compression)
        save(slots, truncate((key >> shift) - top_bin) * -4 + (ramp(BLOCK) & 3))
        if by_mass:
            save(weights, fixed(mass_of(values(raw), task.peak, task.scale)[1]))
        for i in range(smaller(BLOCK, n - start)):
            sums[np.uint32(slots[i])] += weights[i]
    for i in range(len(out)):
        out[i] = sums[4 * i] + sums[4 * i + 1] + sums[4 * i + 2] + sums[4 * i + 3]
        total += out[i]
    return total


@inline
def set_ties(task: Task, key: int, tied: int, out: Array) -> None:
    for limb in range(len(out)):
        mass, moment = terms_of(task, key, limb > 0)
        out[limb, s.TIED_MASS], out[limb, s.TIED_MOMENT] = (
            tied * mass,
            tied * moment if task.plan.entropy else 0,
        )


@function
def _sum_every_token(row: Span, task: Task, second_limb: bool) -> tuple[int, int, int]:
    """How many logits are finite, their mass, and if the plan has entropy their moment."""
    count, mass, moment = 0, 0, 0
    for first in range(0, row.width, LIGHT_RUN):
        upper, lower = fixed_parts(value_at(row, 0), False)  # zeros
        upper_moment, lower_moment = upper, lower
        for start in range(first, smaller(first + LIGHT_RUN, row.width), BLOCK):
            fetch_next_row(row, start)
            x = values(load(row, start, BLOCK))
            count += count_ones(bits(x > -np.inf))
            t, weight = mass_of(x, task.peak, task.scale)
            parts = fixed_parts(weight, second_limb)
            upper, lower = upper + parts[0], lower + parts[1]
            if task.plan.entropy:
                parts = fixed_parts(weight * t * -LN2, second_limb)
                upper_moment, lower_moment = upper_moment + parts[0], lower_moment + parts[1]
        mass += lane_sum(upper) * HALF + lane_sum(lower)
        moment += lane_sum(upper_moment) * HALF + lane_sum(lower_moment)
    return count, mass, moment


@function
def sum_row(
    row: Span, block_max: Span, task: Task, key: int, known_mass: int, scratch: Scratch, out: Array
) -> int:
    """Fill the row's [limbs, columns] sums for a cutoff at `key`, and give its number of ties.

    `known_mass` is the whole row's if top-p has already summed it, and otherwise 0.
    """
    out[:] = 0
    if task.status != s.SCORED:
        return 0
    has_cutoff, starts, above, tied = key > -task.format.infinity, scratch.starts, row, 0
    if has_cutoff:  # A live block seldom has many kept tokens, so those are packed before they are summed.
        live, n = list_blocks(row, block_max, key, starts), 0
        for i in range(live):
            raw = visit(row, starts, i, live)
            is_above = bits(keys(raw) > key)
            pack(scratch.tokens, n, raw, is_above)
            n += count_ones(is_above)
            tied += count_ones(bits(keys(raw) == key))
        above = span_of(scratch.tokens[:n], row.fill)
    for limb in range(len(out)):
        fine = limb > 0
        count, mass, moment = _sum_every_token(above, task, fine)
        out[limb, s.COUNT], out[limb, s.MASS], out[limb, s.MOMENT] = 0 if fine else count, mass, moment
        if known_mass and has_cutoff and not (fine or task.plan.entropy):
            out[limb, s.ALL_MASS] = known_mass
        elif task.plan.unfiltered:
            if has_cutoff:
                _, mass, moment = _sum_every_token(row, task, fine)
            out[limb, s.ALL_MASS], out[limb, s.ALL_MOMENT] = mass, moment
    set_ties(task, key, tied, out)
    if task.plan.token_rank:
        live = list_blocks(row, block_max, task.stats.target_key + 1, starts)
        for i in range(live):
            out[0, s.ABOVE_TARGET] += count_ones(
                bits(keys(visit(row, starts, i, live)) > task.stats.target_key)
            )
    return tied


@function
def locate_stop(row: Span, state: RowState, starts: Array, live: int) -> int:
    """The column after the last tie that the quota covers. The `live` blocks are listed in `starts`."""
    quota = state.quota
    for i in range(live if 0 < quota < s.ALL else 0):
        start = starts[i]
        tied = bits(keys(visit(row, starts, i, live)) == state.key)
        if start <= state.tied_target < start + BLOCK:
            tied &= ~(1 << (state.tied_target - start))
        if count_ones(tied) >= quota:
            for _ in range(quota - 1):
                tied &= tied - 1
            return start + lowest_one(tied) + 1
        quota -= count_ones(tied)
    return row.width if quota else 0
