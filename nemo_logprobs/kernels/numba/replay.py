"""The kernels that replay kept sets in whole rows. A copy of the listed logits stands in for the row."""

from __future__ import annotations

import numpy as np

from ...sampling import IGNORE_INDEX
from .. import state as s
from ..contract import ListedSets
from ..state import Stats
from .compiler import Kernel
from .dense import fill, put, upstream_of, write_gradient
from .floats import flush, keys, load, store
from .forward import new_sums
from .lanes import lane, repeat
from .passes import Grid, Source, new_scratch, row_of, span_of, sum_row
from .pipeline import inline
from .row_ops import Array, Outputs, Request, finish_row, first_cutoff, grad_coeffs, load_state, start
from .scalars import empty, larger


@inline
def _list_columns(ids: Array, target: int, is_listed: Array, columns: Array) -> tuple[int, bool]:
    """Write the target and then the other ids, once each. Gives how many, and whether the set has the target.

    It lists none if an id is outside the row. `is_listed` is False for each column, before and after.
    """
    width, count, has_target = len(is_listed), 1, False
    if not 0 <= target < width:
        return 0, False
    columns[0], is_listed[target], is_valid = target, True, True
    for token in ids:
        has_target |= token == target
        if not 0 <= token < width:
            is_valid = False
        elif not is_listed[token]:
            columns[count], is_listed[token] = token, True
            count += 1
    for column in columns[:count]:
        is_listed[column] = False
    return count if is_valid else 0, has_target


@Kernel
def forward(
    first: int,
    last: int,
    source: Source,
    request: Request,
    ids: Array,
    offsets: Array,
    sets: ListedSets,
    out: Outputs,
    lacks_set: Array,
) -> None:
    """It gives up at a scored row that has no set, and says so in the one element of `lacks_set`."""
    form, width = request.format, source.logits.width
    is_listed, sums, scratch = empty(width, np.int8), new_sums(request, 1), new_scratch(source)
    is_listed[:] = False
    for r in range(first, last):
        target, own_ids = request.targets[r], ids[offsets[r] : offsets[r + 1]]
        if not len(own_ids) and target != IGNORE_INDEX:
            lacks_set[0] = True
            return
        begin = offsets[r] + r  # each earlier row has one more slot, for its target
        count, has_target = _list_columns(own_ids, target, is_listed, sets.columns[begin:])
        sets.bounds[r, 0], sets.bounds[r, 1] = begin, begin + count

        row = row_of(source.logits, r)
        listed = span_of(sets.logits[begin : begin + count], row.fill)
        top = 1 - form.infinity  # A set of nothing but -inf is empty, and its row is not broken.
        for i in range(count):
            is_dropped = i == 0 and not (has_target or request.plan.include_outside)
            logit = repeat(row.fill, 1) if is_dropped else load(row, sets.columns[begin + i], 1)
            store(listed, i, logit)
            top = larger(top, lane(keys(logit), 0))

        target_key = np.int64(lane(keys(load(listed, 0, 1)), 0)) if count else form.missing
        task = start(request, r, Stats(top, target_key, form.missing, width))
        cutoff = first_cutoff(task)
        # With no filter, `block_max` is not read, and so it was never filled.
        sum_row(listed, row_of(source.block_max, r), task, cutoff.key, 0, scratch, sums)
        finish_row(task, cutoff, sums, 0, width, r, out)  # A whole row starts at id 0.
        if out.in_support[r] and not has_target and target != IGNORE_INDEX:  # it was added to the set
            out.in_support[r] = False
            out.num_kept[r] -= 1


@Kernel
def backward(
    first: int,
    last: int,
    states: Array,
    sets: ListedSets,
    of_logprobs: Array,
    of_entropy: Array,
    output: Grid,
) -> None:
    """The upstream gradients are flat, and empty where there is none."""
    buffer, no_blocks = empty(output.width, output.fill), empty(0, np.int64)
    for r in range(first, last):
        state, out = load_state(states, r), row_of(output, r)
        fill(out, 0, out.width, np.nan if state.status == s.BROKEN else 0.0, output.streams)
        if state.status == s.SCORED:
            begin, end = sets.bounds[r]
            listed, grad = span_of(sets.logits[begin:end], out.fill), span_of(buffer[: end - begin], out.fill)
            g, h = upstream_of(of_logprobs, r, state), upstream_of(of_entropy, r, state)
            a, b, at_target = grad_coeffs(state.logprob, state.log_mass, state.entropy, g, h)
            write_gradient(listed, state, no_blocks, 0, 0, (a, b, 0.0, 0.0), grad, False)
            put(grad, 0, at_target)
            for i, column in enumerate(sets.columns[begin:end]):
                store(out, column, load(grad, i, 1))
    flush()
