"""The kernels of `kernels/edits.py`, each over a range of rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..edits import END, FIRST, LAST, OUTPUT, SPANS, USED, Processors
from ..state import BLOCK
from .compiler import Kernel, as_arrays
from .dense import fill
from .floats import Span, emit, flush, load, store, values
from .lanes import lane, repeat, where
from .passes import Grid, fetch_next_row, grid_of, row_of, span_of, visit
from .pipeline import inline
from .row_ops import Array
from .scalars import empty


class Tables(NamedTuple):
    """Those of a `Processors`."""

    rows: Array
    bias: Grid
    masked: Array
    repetition: Array
    lowered: Array
    tokens: Array
    occurrences: Array
    live: Array
    bias_last: bool


def edit(processors: Processors, logits: Tensor, start: int, out: Tensor) -> None:
    edit_rows(*out.shape, _tables(processors), grid_of(logits), start, grid_of(out))


def backward(processors: Processors, grad: Tensor, logits: Tensor, start: int, out: Tensor) -> None:
    backward_rows(*grad.shape, _tables(processors), grid_of(logits), start, grid_of(grad), grid_of(out))


def _tables(processors: Processors) -> Tables:
    return Tables(*as_arrays((processors.rows, grid_of(processors.bias), *processors[4:])))


@inline
def _get(row: Span, column: int) -> Any:
    return lane(values(load(row, column, 1)), 0)


@inline
def _repeat(x: Any, logit: Any, penalty: Any) -> Any:
    return x / penalty if logit > 0 else x * penalty


@inline
def _before(occurrences: Array, start: int, stop: int, position: int) -> int:
    """Where a token's occurrences before `position` end."""
    low, size, key = start, stop - start, (start << 32) + position
    while size > 1:
        low += size // 2 * (occurrences[low + size // 2] < key)
        size -= size // 2
    return low + (occurrences[low] < key)


@inline
def _count(tables: Tables, r: int, i: int) -> int:
    """How often token number i occurs in the row's output so far."""
    low, high, output, end = (
        tables.tokens[i, 1],
        tables.tokens[i, 2],
        tables.rows[r, OUTPUT],
        tables.rows[r, END],
    )
    if output == end:
        return 0
    return _before(tables.occurrences, low, high, end) - _before(tables.occurrences, low, high, output)


@inline
def _is_live(live: Array, r: int, column: int) -> bool:
    return not len(live) or live[r, column // BLOCK]


@inline
def _list_live(live: Array, r: int, width: int, starts: Array) -> int:
    """The first column of each live block."""
    count = 0
    for column in range(0, width, BLOCK):
        starts[count] = column
        count += _is_live(live, r, column)
    return count


@Kernel
def edit_rows(first: int, last: int, tables: Tables, logits: Grid, start: int, out: Grid) -> None:
    rows, biases, masked, repetition, lowered, tokens, _, live, bias_last = tables
    bias, penalty, starts = row_of(biases, 0), repetition[0], empty(out.width // BLOCK + 1, np.int64)
    # A row that is to be streamed can't be read back cheaply, so it is made in a buffer first.
    streams, buffer = out.streams and not len(live), empty(out.width, out.fill)
    for r in range(first, last):
        row, given, result = rows[r], row_of(logits, start + r), row_of(out, r)
        if not row[USED]:
            continue
        edited = span_of(buffer, out.fill) if streams else result
        blocks = _list_live(live, r, out.width, starts)
        for i in range(blocks):
            shift, x = values(load(bias, starts[i], BLOCK)), values(visit(given, starts, i, blocks))
            store(edited, starts[i], where(shift > -math.inf, x + shift, shift))

        for i in range(row[FIRST], row[LAST]):
            column = tokens[i, 0]
            if _is_live(live, r, column):
                logit, count = _get(edited, column), _count(tables, r, i)
                if not bias_last:
                    logit = _repeat(logit, logit, penalty) - lowered[count]
                elif count and logit > -math.inf:
                    logit = _get(given, column) - lowered[count]
                    logit = _repeat(logit, logit, penalty) + _get(bias, column)
                store(edited, column, repeat(logit, 1))
        for span in range(SPANS, len(row), 2):
            for i in range(row[span], row[span + 1]):
                store(edited, masked[i], repeat(edited.fill, 1))
        for block in range(0, out.width if streams else 0, BLOCK):
            fetch_next_row(given, block)
            emit(result, block, load(edited, block, BLOCK), True)
    flush()


@Kernel
def backward_rows(
    first: int, last: int, tables: Tables, logits: Grid, start: int, grad: Grid, out: Grid
) -> None:
    bias, penalty, live = row_of(tables.bias, 0), tables.repetition[0], tables.live
    starts = empty(out.width // BLOCK + 1, np.int64)
    for r in range(first, last):
        row, given, edited = tables.rows[r], row_of(logits, start + r), row_of(grad, r)
        for i in range(row[FIRST], row[LAST] if penalty != 1 else 0):
            column = tables.tokens[i, 0]
            if _is_live(live, r, column) and _get(edited, column) != 0:
                count = _count(tables, r, i) if tables.bias_last else 0
                logit = _get(given, column) + (-tables.lowered[count] if count else _get(bias, column))
                if count or not tables.bias_last:
                    store(edited, column, repeat(_repeat(_get(edited, column), logit, penalty), 1))
        result, done = row_of(out, start + r), 0
        for block in starts[: _list_live(live, r, result.width, starts)]:
            fill(result, done, block, 0.0, out.streams)
            emit(result, block, values(load(edited, block, BLOCK)), out.streams)
            done = block + BLOCK
        fill(result, done, result.width, 0.0, out.streams)
    flush()
