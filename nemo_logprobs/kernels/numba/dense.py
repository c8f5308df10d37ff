"""The kernels that follow a forward pass: the gradients, the whole distribution, and the kept set."""

from __future__ import annotations

import math

import numpy as np

from .. import state as s
from ..state import BLOCK, RowState
from .compiler import Kernel, function, inline
from .floats import LN2, Span, doubles, load, round_like, store, values
from .lanes import bits, lowest_one, ramp, repeat, save, where
from .passes import Grid, Source, Vector, list_blocks, locate_stop, mass_of, row_of, value_at, visit
from .row_ops import Array, grad_coeffs, load_state


@inline
def _is_kept(x: Vector, start: int, edge: Vector, stop: int, target: int) -> Vector:
    if start <= target < start + BLOCK or start < stop < start + BLOCK:
        column = ramp(BLOCK) + start
        return (x > edge) | ((x == edge) & ((column < stop) | (column == target)))
    return x >= edge if start < stop else x > edge


@inline
def _fill(row: Span, start: int, stop: int, value: float) -> None:
    lanes, part = values(repeat(row.fill, BLOCK)), Span(row.address, row.stride, stop, row.fill)
    for column in range(start, stop, BLOCK):
        store(part, column, where(lanes > lanes, lanes, value))


@function
def _open(source: Source, states: Array, r: int, starts: Array) -> tuple[Span, RowState, int, int]:
    """The row, its state, how many blocks may hold a kept token, and where its ties stop."""
    row, state = row_of(source.logits, r), load_state(states, r)
    live = list_blocks(row, row_of(source.block_max, r), state.key, starts) if state.status == s.SCORED else 0
    return row, state, live, locate_stop(row, state, starts, live)


@inline
def _rest(state: RowState, dropped: float) -> float:
    """What a column gets if it has no value of its own."""
    return dropped if state.status == s.SCORED else math.nan if state.status == s.BROKEN else 0.0


@inline
def _upstream(given: Array, r: int, state: RowState) -> float:
    return given[r] / state.temperature if len(given) else 0.0


@Kernel
def backward(
    first: int, last: int, source: Source, states: Array, upstream: tuple[Array, ...], output: Grid
) -> None:
    """The upstream gradients are flat, and empty where there is none."""
    starts = np.empty(source.block_max.width, np.int64)
    unfiltered = len(upstream[2]) + len(upstream[3]) + len(upstream[4]) > 0
    for r in range(first, last):
        (row, state, live, stop), out, done = _open(source, states, r, starts), row_of(output, r), 0
        g, h = _upstream(upstream[0], r, state), _upstream(upstream[1], r, state)
        a, b, at_target = grad_coeffs(state.logprob, state.log_mass, state.entropy, g, h)
        c, d = 0.0, 0.0
        if unfiltered and state.status == s.SCORED:
            g, h = _upstream(upstream[2], r, state), _upstream(upstream[3], r, state)
            c, d, more = grad_coeffs(state.all_logprob, state.all_log_mass, state.all_entropy, g, h)
            of_logsumexp = _upstream(upstream[4], r, state)
            c += of_logsumexp * np.exp(-state.all_log_mass)
            at_target += more + of_logsumexp * np.exp(state.all_logprob)
            live = list_blocks(row, row_of(source.block_max, r), source.block_max.fill + 1, starts)
        edge, scale = value_at(row, state.key), 1 / (LN2 * state.temperature)
        for i in range(live):
            start, x = starts[i], values(visit(row, starts, i, live))
            t, mass = mass_of(where(x < state.peak, x, state.peak), state.peak, scale)
            grad = where(_is_kept(x, start, edge, stop, -1), mass * (t * (b * LN2) + a), 0.0)
            if unfiltered:
                grad = grad + mass * (t * (d * LN2) + c)
            _fill(out, done, start, 0.0)
            store(out, start, grad)
            done = start + BLOCK
        _fill(out, min(done, row.width), out.width, _rest(state, 0.0))
        if state.status == s.SCORED and state.target >= 0:
            _fill(out, state.target, state.target + 1, at_target)


@Kernel
def dense_gradient(
    first: int, last: int, source: Source, states: Array, dense: Grid, totals: Array, output: Grid
) -> None:
    starts = np.empty(source.block_max.width, np.int64)
    for r in range(first, last):
        (row, state, live, stop), out = _open(source, states, r, starts), row_of(output, r)
        edge, scale = value_at(row, state.key), 1 / (LN2 * state.temperature)
        per_mass = -totals[r] / (np.exp(state.log_mass) * state.temperature)
        _fill(out, 0, out.width, _rest(state, 0.0))
        for i in range(live):
            x, given = values(visit(row, starts, i, live)), values(load(row_of(dense, r), starts[i], BLOCK))
            grad = mass_of(x, state.peak, scale)[1] * per_mass + given * (scale * LN2)
            store(out, starts[i], where(_is_kept(x, starts[i], edge, stop, state.tied_target), grad, 0.0))


@Kernel
def log_softmax(first: int, last: int, source: Source, states: Array, output: Grid) -> None:
    starts = np.empty(source.block_max.width, np.int64)
    for r in range(first, last):
        (row, state, live, stop), out = _open(source, states, r, starts), row_of(output, r)
        edge, scale = value_at(row, state.key), 1 / state.temperature
        _fill(out, 0, out.width, _rest(state, -math.inf))
        for i in range(live):
            x = values(visit(row, starts, i, live))
            logprobs = round_like((doubles(x) - state.peak) * scale - state.log_mass, x)
            store(
                out,
                starts[i],
                where(_is_kept(x, starts[i], edge, stop, state.tied_target), logprobs, -math.inf),
            )


@Kernel
def sum_kept(first: int, last: int, source: Source, states: Array, dense: Grid, out: Array) -> None:
    starts, parts = np.empty(source.block_max.width, np.int64), np.empty(BLOCK, np.float64)
    for r in range(first, last):
        (row, state, live, stop), lanes = _open(source, states, r, starts), repeat(0.0, BLOCK)
        for i in range(live):
            x, terms = values(visit(row, starts, i, live)), values(load(row_of(dense, r), starts[i], BLOCK))
            kept = _is_kept(x, starts[i], value_at(row, state.key), stop, state.tied_target)
            lanes = lanes + doubles(where(kept, terms, 0.0))
        save(parts, lanes)
        out[r] = parts.sum()


@Kernel
def locate(first: int, last: int, source: Source, states: Array, out: Array) -> None:
    starts = np.empty(source.block_max.width, np.int64)
    for r in range(first, last):
        out[r] = _open(source, states, r, starts)[3]


@Kernel
def list_kept(first: int, last: int, source: Source, states: Array, places: Array, out: Array) -> None:
    starts = np.empty(source.block_max.width, np.int64)
    for r in range(first, last):
        (row, state, live, stop), place = _open(source, states, r, starts), places[r]
        for i in range(live):
            x = values(visit(row, starts, i, live))
            kept = bits(_is_kept(x, starts[i], value_at(row, state.key), stop, state.tied_target))
            while kept and place < len(out):
                out[place] = starts[i] + lowest_one(kept)
                place, kept = place + 1, kept & (kept - 1)
