"""The kernel that writes a number for every logit: a gradient, or the whole distribution."""

import torch
import triton.language as tl

from ..state import Kept, Rows, Slopes
from .floats import FLOAT32, INF, LN2, decode, encode, infinity, missing, power
from .launch import inline, kernel
from .names import BROKEN, SCORED
from .scans import Source, is_kept, lowest_live, open_kept, open_source, scaling
from .tiles import (
    BLOCK,
    TILE,
    Grid,
    Row,
    at,
    is_aligned,
    list_blocks,
    load,
    open_row,
    rim_of,
    row_pointer,
    tile_of,
)

NAN_BITS, LOWEST = tl.constexpr(0x7FC00000), tl.constexpr(torch.finfo(torch.float32).min)


@inline
def _values(
    x: tl.tensor,
    offset: tl.tensor,
    upstream: tl.tensor,
    cut: tl.tuple,
    terms: tl.tuple,
    UNFILTERED: tl.constexpr,
) -> tl.tensor:
    """`cut` holds the last arguments of `is_kept`. Logprobs take three `terms`, and a gradient six."""
    if len(terms) == 3:
        peak, scale, log_mass = terms
        logprob = (x * 0.5 - peak * 0.5) * (scale * (2 * LN2)) - log_mass  # halves can't overflow
        result = tl.where(is_kept(x, offset, cut[0], cut[1], cut[2]), tl.maximum(logprob, LOWEST), -INF)
    else:
        peak, scale, kept, kept_t, every, every_t = terms
        t, mass = power(x, peak, scale)
        if upstream is None:  # the target is written apart
            result = tl.where(is_kept(x, offset, cut[0], cut[1], None), mass * (kept + kept_t * t), 0.0)
        else:
            result = mass * kept + decode(upstream, FLOAT32) * (scale * LN2)
            result = tl.where(is_kept(x, offset, cut[0], cut[1], cut[2]), result, 0.0)
        if UNFILTERED:
            result += mass * (every + every_t * t)
    return result


@inline
def _write_dead(
    row: Row,
    entries: tl.tensor,
    low: tl.tensor,
    count: tl.tensor,
    raw: tl.tensor,
    out: tl.tuple,
    ALIGNED: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = 2 * TILE if ALIGNED else TILE // 2  # single stores take registers for addresses
    first = 0
    while (first < row.blocks) & (count < row.blocks):
        block = first + tl.arange(0, BLOCKS)[:, None]
        dead = (block < row.blocks) & (tl.load(entries + block, mask=block < row.blocks, other=0) < low)
        within = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        tl.store(at(out[0], out[1], row.head, within, ALIGNED), raw, mask=dead)
        first += BLOCKS


@inline
def _write_live(
    row: Row,
    live: tl.tensor,
    count: tl.tensor,
    cut: tl.tuple,
    terms: tl.tuple,
    dense: tl.tuple,
    out: tl.tuple,
    UNFILTERED: tl.constexpr,
    M: tl.constexpr,
    OUT: tl.constexpr,
    UNIT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = TILE if ALIGNED else TILE // 2
    first = 0
    while first < count:
        offset, used = tile_of(row, live, count, first, M, BLOCKS)
        upstream = None
        if dense is not None:
            upstream = tl.load(at(dense[0], dense[1], row.head, offset, ALIGNED), mask=used, other=0)
        result = _values(load(row, offset, used, M, UNIT), offset, upstream, cut, terms, UNFILTERED)
        tl.store(at(out[0], out[1], row.head, offset, ALIGNED), encode(result, OUT), mask=used)
        first += BLOCKS


@inline
def _fill(out: tl.tuple, start: tl.tensor, stop: tl.tensor, raw: tl.tensor, OUT: tl.constexpr) -> None:
    """Whole blocks by vectors, if the columns are adjacent, and then the columns around them."""
    part = open_row((at(out[0], out[1], 0, start, False), out[1]), stop - start, OUT)
    blocks, first = tl.where(part.stride == 1, part.blocks, 0), 0
    while first < blocks:
        block = first + tl.arange(0, TILE)[:, None]
        within = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        tl.store(at(part.first, part.stride, part.head, within, True), raw, mask=block < blocks)
        first += TILE
    first = 0
    while first < part.columns - blocks * BLOCK:
        column = first + tl.arange(0, 4 * BLOCK)
        column += tl.where(column < part.head, 0, blocks * BLOCK)
        tl.store(at(part.first, part.stride, 0, column, False), raw, mask=column < part.columns)
        first += 4 * BLOCK


@kernel
def write(
    source: Source,
    columns: tl.int32,
    rows: Rows,
    kept: Kept,
    slopes: Slopes,
    log_mass: tl.tensor,
    upstream: Grid,
    output: Grid,
    width: tl.int32,
    UNFILTERED: tl.constexpr,
    M: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    """The gradient, given `slopes`, or else the logprobs. Each logit is read before its place is written."""
    OUT: tl.constexpr = FLOAT32 if slopes is None else M
    r, row, entries, live = open_source(source, columns, M)
    state, out = tl.load(rows.state + r), row_pointer(output, r)
    rest = tl.where(state == BROKEN, NAN_BITS, 0).to(tl.float32, bitcast=True)
    if slopes is None:
        rest = tl.where(state == SCORED, -INF, rest)
    raw_rest = encode(rest, OUT)
    _fill(out, tl.where(state == SCORED, columns, 0), width, raw_rest, OUT)

    if state == SCORED:
        key, edge, stop, target = open_kept(kept, r, row, M)
        peak, scale = scaling(rows, r)
        if slopes is None:
            terms = (peak, scale, tl.load(log_mass + r).to(tl.float32))
        else:
            terms = (
                peak,
                scale,
                tl.load(slopes.kept + r).to(tl.float32),
                (tl.load(slopes.kept_z + r) * LN2).to(tl.float32),
                tl.load(slopes.all + r).to(tl.float32),
                (tl.load(slopes.all_z + r) * LN2).to(tl.float32),
            )
        cut = (edge, stop, target)
        low = missing(M) if UNFILTERED else lowest_live(row, entries, key, M)
        count = list_blocks(row, entries, low, infinity(M), None, 0, live)

        rim, used = rim_of(row)
        aligned, dense, ends = is_aligned(out[0], out[1], row.head), None, None
        if upstream is not None:
            dense = row_pointer(upstream, r)
            aligned &= is_aligned(dense[0], dense[1], row.head)
            ends = tl.load(at(dense[0], dense[1], row.head, rim, False), mask=used, other=0)
        result = _values(load(row, rim, used, M, False), rim, ends, cut, terms, UNFILTERED)
        tl.store(at(out[0], out[1], row.head, rim, False), encode(result, OUT), mask=used)
        if aligned:
            _write_dead(row, entries, low, count, raw_rest, out, True)
            _write_live(row, live, count, cut, terms, dense, out, UNFILTERED, M, OUT, UNIT, True)
        else:
            _write_dead(row, entries, low, count, raw_rest, out, False)
            _write_live(row, live, count, cut, terms, dense, out, UNFILTERED, M, OUT, UNIT, False)

        if slopes is not None and upstream is None:
            tl.debug_barrier()
            at_target = encode(tl.load(slopes.target + r).to(tl.float32), OUT)
            tl.store(at(out[0], out[1], row.head, target, False), at_target, mask=target >= -row.head)
