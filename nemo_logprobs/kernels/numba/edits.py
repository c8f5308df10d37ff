"""The kernels of `kernels/edits.py`, each over a range of rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..edits import END, FIRST, LAST, OUTPUT, SPANS, USED, Editor
from ..state import BLOCK
from . import _floats
from .compiler import Kernel, inline
from .floats import Span, load, store, values
from .lanes import lane, repeat, where
from .passes import Grid, row_of
from .steps import Array


class Tables(NamedTuple):
    """An `Editor`'s."""

    rows: Array
    bias: Grid
    masked: Array
    repetition: Array
    lowered: Array
    tokens: Array
    occurrences: Array


def edit(editor: Editor, logits: Tensor, start: int, out: Tensor) -> None:
    edit_rows(*out.shape, _tables(editor), _floats(logits), start, _floats(out))


def chain(editor: Editor, grad: Tensor, logits: Tensor, start: int, out: Tensor) -> None:
    chain_rows(*grad.shape, _tables(editor), _floats(logits), start, _floats(grad), _floats(out))


def _tables(editor: Editor) -> Tables:
    return Tables(editor.rows, _floats(editor.bias), *editor[4:])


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


@Kernel
def edit_rows(first: int, last: int, tables: Tables, logits: Grid, start: int, out: Grid) -> None:
    bias, penalty = row_of(tables.bias, 0), tables.repetition[0]
    for r in range(first, last):
        row, given, edited = tables.rows[r], row_of(logits, start + r), row_of(out, r)
        if not row[USED]:
            continue
        for block in range(0, given.width, BLOCK):
            shift, x = values(load(bias, block, BLOCK)), values(load(given, block, BLOCK))
            store(edited, block, where(shift > -math.inf, x + shift, shift))

        output, end = row[OUTPUT], row[END]
        for i in range(row[FIRST], row[LAST]):
            column, low, high, count = tables.tokens[i, 0], tables.tokens[i, 1], tables.tokens[i, 2], 0
            if output < end:
                count = _before(tables.occurrences, low, high, end) - _before(
                    tables.occurrences, low, high, output
                )
            logit = _get(edited, column)
            store(edited, column, repeat(_repeat(logit, logit, penalty) - tables.lowered[count], 1))
        for span in range(SPANS, len(row), 2):
            for i in range(row[span], row[span + 1]):
                store(edited, tables.masked[i], repeat(edited.fill, 1))


@Kernel
def chain_rows(
    first: int, last: int, tables: Tables, logits: Grid, start: int, grad: Grid, out: Grid
) -> None:
    bias, penalty = row_of(tables.bias, 0), tables.repetition[0]
    for r in range(first, last):
        row, given, edited = tables.rows[r], row_of(logits, start + r), row_of(grad, r)
        for i in range(row[FIRST], row[LAST] if penalty != 1 else 0):
            column = tables.tokens[i, 0]
            x = _get(edited, column)
            if x != 0:  # most tokens are dropped, so their logits needn't be fetched
                store(
                    edited, column, repeat(_repeat(x, _get(given, column) + _get(bias, column), penalty), 1)
                )
        result = row_of(out, start + r)
        for block in range(0, result.width, BLOCK):
            store(result, block, values(load(edited, block, BLOCK)))
