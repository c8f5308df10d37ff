"""The kernels that follow a forward pass: the gradients, the whole distribution, and the kept set."""

from __future__ import annotations

import math

import numpy as np

from ...kept import NO_TOKEN
from ...sampling import IGNORE_INDEX
from .. import state as s
from ..state import BLOCK, RowState
from .compiler import Kernel
from .floats import LN2, Span, clear, doubles, emit, flush, keys, load, next_line, round_like, store, values
from .lanes import bits, fma, lane, lowest_one, ramp, repeat, save, where
from .passes import (
    Grid,
    Source,
    Vector,
    fetch_next_row,
    list_blocks,
    locate_stop,
    mass_of,
    row_of,
    value_at,
    visit,
)
from .pipeline import function, inline
from .row_ops import LOWEST_DOUBLE, Array, KeyFormat, grad_coeffs, load_state, total_of, value_of
from .scalars import empty, larger, smaller

LOGPROB = RowState._fields.index("logprob")


@inline
def _is_kept(x: Vector, start: int, edge: Vector, stop: int, target: int) -> Vector:
    if start <= target < start + BLOCK or start < stop < start + BLOCK:
        column = ramp(BLOCK) + start
        return (x > edge) | ((x == edge) & ((column < stop) | (column == target)))
    return x >= edge if start < stop else x > edge


@inline
def _keeps_every_token(row: Span, state: RowState) -> bool:
    """Every finite one, that is. A loop with no list of blocks and no ties to cut is twice as fast."""
    return state.status == s.SCORED and state.key == lane(keys(repeat(row.fill, 1)), 0)


@inline
def fill(row: Span, start: int, stop: int, value: float, streams: bool) -> None:
    if value == 0 and row.stride == 1 and start < stop:
        # Only whole blocks that start on a line of the cache can be streamed. The C library clears the rest.
        low = smaller(next_line(row, start), stop) if streams else stop
        high = stop - (stop - low) % BLOCK
        if start < low:
            clear(row, start, low)
        if high < stop:
            clear(row, high, stop)
        start, stop = low, high
    lanes, part = values(repeat(row.fill, BLOCK)), Span(row.address, row.stride, stop, row.fill)
    block = where(lanes > lanes, lanes, value)
    for column in range(start, stop, BLOCK):
        emit(part, column, block, streams)


@inline
def put(row: Span, column: int, value: float) -> None:
    lanes = values(repeat(row.fill, 1))
    store(row, column, where(lanes > lanes, lanes, value))


@function
def _open(source: Source, states: Array, r: int, starts: Array) -> tuple[Span, RowState, int, int]:
    """The row, its state, how many blocks are listed in `starts`, and where its ties stop.

    Those are the blocks that may hold a kept token. A row that keeps every token needs no list.
    """
    row, state, live = row_of(source.logits, r), load_state(states, r), 0
    if state.status == s.SCORED and not _keeps_every_token(row, state):
        live = list_blocks(row, row_of(source.block_max, r), state.key, starts)
    return row, state, live, locate_stop(row, state, starts, live)


@inline
def _rest(state: RowState, dropped: float) -> float:
    """What a column gets if it has no value of its own."""
    return dropped if state.status == s.SCORED else math.nan if state.status == s.BROKEN else 0.0


@inline
def write_gradient(
    row: Span,
    state: RowState,
    starts: Array,
    live: int,
    stop: int,
    coeffs: tuple[float, ...],
    out: Span,
    streams: bool,
) -> None:
    """Each token gets exp(z) (c + d z), and a kept one exp(z) (a + b z) too. `out` may be the row."""
    a, b, c, d = coeffs
    if _keeps_every_token(row, state):
        c, d = a + c, b + d
    edge, scale, done = value_at(row, state.key), 1 / (LN2 * state.temperature), 0
    for i in range(live + 1):
        start = starts[i] if i < live else row.width
        if state.status == s.SCORED and (c != 0 or d != 0):  # the blocks since the last live one
            for dropped in range(done, start, BLOCK):
                x = values(load(row, dropped, BLOCK))
                t, mass = mass_of(where(x < state.peak, x, state.peak), state.peak, scale)
                emit(out, dropped, mass * fma(t, d * LN2, c), streams)
        else:
            fill(out, done, start, _rest(state, 0.0), streams)
        if i < live:
            x = values(visit(row, starts, i, live))
            t, mass = mass_of(where(x < state.peak, x, state.peak), state.peak, scale)
            of_kept = where(_is_kept(x, start, edge, stop, -1), fma(t, b * LN2, a), 0.0)
            emit(out, start, mass * (of_kept + fma(t, d * LN2, c)), streams)
            done = start + BLOCK
    fill(out, row.width, out.width, _rest(state, 0.0), streams)


@inline
def upstream_of(given: Array, r: int, state: RowState) -> float:
    return given[r] / state.temperature if len(given) else 0.0


@Kernel
def backward(
    first: int, last: int, source: Source, states: Array, upstream: tuple[Array, ...], output: Grid
) -> None:
    """The upstream gradients are flat, and empty where there is none."""
    starts = empty(source.block_max.width, np.int64)
    unfiltered = len(upstream[2]) + len(upstream[3]) + len(upstream[4]) > 0
    for r in range(first, last):
        (row, state, live, stop), out = _open(source, states, r, starts), row_of(output, r)
        g, h = upstream_of(upstream[0], r, state), upstream_of(upstream[1], r, state)
        a, b, at_target = grad_coeffs(state.logprob, state.log_mass, state.entropy, g, h)
        c, d = 0.0, 0.0
        if unfiltered and state.status == s.SCORED:
            g, h = upstream_of(upstream[2], r, state), upstream_of(upstream[3], r, state)
            c, d, more = grad_coeffs(state.all_logprob, state.all_log_mass, state.all_entropy, g, h)
            of_logsumexp = upstream_of(upstream[4], r, state)
            c += of_logsumexp * np.exp(-state.all_log_mass)
            at_target += more + of_logsumexp * np.exp(state.all_logprob)
        write_gradient(row, state, starts, live, stop, (a, b, c, d), out, output.streams)
        if state.status == s.SCORED and state.target >= 0:
            put(out, state.target, at_target)
    flush()


@Kernel
def gather_gradient(
    first: int, last: int, source: Source, gathered: tuple[Array, ...], upstream: Array, output: Grid
) -> None:
    states, columns, logprobs = gathered
    starts, sums = empty(source.block_max.width, np.int64), empty(source.logits.width, np.float64)
    for r in range(first, last):
        (row, state, live, stop), out, total = _open(source, states, r, starts), row_of(output, r), 0.0
        for i, column in enumerate(columns[r]):
            total += upstream[r, i] if logprobs[r, i] > -math.inf else 0.0
            if column >= 0:
                sums[column] = 0.0
        a = -total / state.temperature * np.exp(-state.log_mass)
        write_gradient(row, state, starts, live, stop, (a, 0.0, 0.0, 0.0), out, output.streams)
        for i, column in enumerate(columns[r]):  # A repeated token's last write has the sum of its gradients.
            if column >= 0:
                sums[column] += upstream[r, i]
                put(out, column, (sums[column] - total * np.exp(logprobs[r, i])) / state.temperature)
    flush()


@inline
def _sum_kept(
    row: Span, state: RowState, starts: Array, live: int, stop: int, dense: Span, parts: Array
) -> float:
    edge, lanes = value_at(row, state.key), repeat(0.0, BLOCK)
    if _keeps_every_token(row, state):
        for start in range(0, row.width, BLOCK):
            x, terms = values(load(row, start, BLOCK)), values(load(dense, start, BLOCK))
            lanes = lanes + doubles(where(x > -math.inf, terms, 0.0))
    else:
        for i in range(live):
            x, terms = values(visit(row, starts, i, live)), values(visit(dense, starts, i, live))
            lanes = lanes + doubles(where(_is_kept(x, starts[i], edge, stop, state.tied_target), terms, 0.0))
    save(parts, lanes)
    return total_of(parts)


@Kernel
def sum_kept(first: int, last: int, source: Source, states: Array, dense: Grid, out: Array) -> None:
    starts, parts = empty(source.block_max.width, np.int64), empty(BLOCK, np.float64)
    for r in range(first, last):
        row, state, live, stop = _open(source, states, r, starts)
        out[r] = _sum_kept(row, state, starts, live, stop, row_of(dense, r), parts)


@inline
def _aligned_blocks(out: Span, columns: int) -> range:
    """Starts of blocks that can be streamed, whatever the row's address. The first one is below 0.

    Begun at 0 instead, it overlaps the second. So `out` must not be an input too.
    """
    return range(next_line(out, 0) - BLOCK, columns, BLOCK)


@inline
def _dense_gradient_of(x: Vector, upstream: Vector, peak: float, scale: float, per_mass: float) -> Vector:
    return fma(mass_of(x, peak, scale)[1], per_mass, values(upstream) * (scale * LN2))


@Kernel
def dense_gradient(
    first: int, last: int, source: Source, states: Array, dense: Grid, totals: Array, output: Grid
) -> None:
    """`totals` is empty if there is no other rank."""
    starts, parts = empty(source.block_max.width, np.int64), empty(BLOCK, np.float64)
    for r in range(first, last):
        row, state, live, stop = _open(source, states, r, starts)
        out, upstream = row_of(output, r), row_of(dense, r)
        total = totals[r] if len(totals) else _sum_kept(row, state, starts, live, stop, upstream, parts)
        edge, scale, done = value_at(row, state.key), 1 / (LN2 * state.temperature), 0
        per_mass = -total / (np.exp(state.log_mass) * state.temperature)
        if _keeps_every_token(row, state):
            for aligned in _aligned_blocks(out, row.width):
                start = larger(aligned, 0)
                fetch_next_row(row, start)
                fetch_next_row(upstream, start)
                x = values(load(row, start, BLOCK))
                grad = _dense_gradient_of(x, load(upstream, start, BLOCK), state.peak, scale, per_mass)
                emit(out, start, where(x > -math.inf, grad, 0.0), output.streams)
            done = row.width
        else:
            for i in range(live):
                start, x = starts[i], values(visit(row, starts, i, live))
                grad = _dense_gradient_of(x, load(upstream, start, BLOCK), state.peak, scale, per_mass)
                fill(out, done, start, 0.0, output.streams)
                emit(
                    out,
                    start,
                    where(_is_kept(x, start, edge, stop, state.tied_target), grad, 0.0),
                    output.streams,
                )
                done = start + BLOCK
        fill(out, done, out.width, _rest(state, 0.0), output.streams)
    flush()


@inline
def _logprobs_of(x: Vector, state: RowState) -> Vector:
    return round_like(fma(doubles(x) - state.peak, 1 / state.temperature, -state.log_mass), x)


@Kernel
def log_softmax(first: int, last: int, source: Source, states: Array, output: Grid) -> None:
    starts = empty(source.block_max.width, np.int64)
    for r in range(first, last):
        (row, state, live, stop), out = _open(source, states, r, starts), row_of(output, r)
        edge, done = value_at(row, state.key), 0
        if _keeps_every_token(row, state):
            for aligned in _aligned_blocks(out, row.width):
                start = larger(aligned, 0)
                x = values(load(row, start, BLOCK))
                emit(out, start, where(x > -math.inf, _logprobs_of(x, state), -math.inf), output.streams)
            done = row.width
        else:
            for i in range(live):
                start, x = starts[i], values(visit(row, starts, i, live))
                is_kept = _is_kept(x, start, edge, stop, state.tied_target)
                fill(out, done, start, -math.inf, output.streams)
                emit(out, start, where(is_kept, _logprobs_of(x, state), -math.inf), output.streams)
                done = start + BLOCK
        fill(out, done, out.width, _rest(state, -math.inf), output.streams)
    flush()


@Kernel
def look_up(
    first: int, last: int, source: Source, states: Array, ids: Array, found: Array, columns: Array
) -> None:
    starts = empty(source.block_max.width, np.int64)
    for r in range(first, last):
        row, state, _, stop = _open(source, states, r, starts)
        for i, token in enumerate(ids[r]):
            column, key = token - source.first_id, np.int64(source.block_max.fill)
            if source.first_id <= token < source.first_id + row.width:
                key = np.int64(lane(keys(load(row, column, 1)), 0))
            is_kept = state.status == s.SCORED and (key > state.key or (key == state.key and column < stop))
            found[0, r, i], found[1, r, i], columns[r, i] = key, is_kept, column if is_kept else -1


@Kernel
def score_found(
    first: int, last: int, form: KeyFormat, states: Array, ids: Array, found: Array, out: Array, exact: Array
) -> None:
    for r in range(first, last):
        state = load_state(states, r)
        for i, token in enumerate(ids[r]):
            key, result = np.int64(found[0, r, i]), -math.inf
            exact[r, i] = result
            if found[1, r, i]:
                z = larger((value_of(form, key) - state.peak) / state.temperature, LOWEST_DOUBLE)
                exact[r, i] = z - state.log_mass
                result = larger(exact[r, i], form.lowest)
            if state.status == s.BROKEN or (key == form.missing and token != NO_TOKEN):
                result = math.nan
            out[r, i] = 0.0 if token == IGNORE_INDEX else result
        states[r, LOGPROB] = 0  # the bits of 0.0


@Kernel
def locate(first: int, last: int, source: Source, states: Array, out: Array) -> None:
    starts = empty(source.block_max.width, np.int64)
    for r in range(first, last):
        out[r] = _open(source, states, r, starts)[3]


@Kernel
def list_kept(first: int, last: int, source: Source, states: Array, places: Array, out: Array) -> None:
    starts = empty(source.block_max.width, np.int64)
    for r in range(first, last):
        (row, state, live, stop), place = _open(source, states, r, starts), places[r]
        if _keeps_every_token(row, state):
            live = list_blocks(row, row_of(source.block_max, r), state.key, starts)
        for i in range(live):
            x = values(visit(row, starts, i, live))
            kept = bits(_is_kept(x, starts[i], value_at(row, state.key), stop, state.tied_target))
            while kept and place < len(out):
                out[place] = starts[i] + lowest_one(kept)
                place, kept = place + 1, kept & (kept - 1)
