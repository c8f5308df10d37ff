"""The kernel that makes a dense gradient sparse, without bias. See `Kernels.sample`."""

from __future__ import annotations

import numpy as np

from ..state import BLOCK, LEAST_STEP, ONE
from .compiler import Kernel
from .floats import doubles, fixed, fixed_sum, load, values
from .lanes import ramp, repeat, save, where
from .passes import Grid, Vector, row_of
from .pipeline import inline
from .row_ops import Array, total_of
from .scalars import empty, larger, smaller

UNIT = int(ONE)  # a probability of 1


@inline
def _magnitude(x: Vector) -> Vector:
    return where(x > 0, x, x * -1)


@Kernel
def sample(
    first: int,
    last: int,
    gradient: Grid,
    exact: Array,
    noise: Array,
    below: float,
    least_norm: float,
    columns: Array,
    out: Array,
) -> None:
    """`gradient` must read as 0 past its width."""
    chances, entries = empty(BLOCK, np.int64), empty(BLOCK, np.float64)
    for r in range(first, last):
        row, sizes = row_of(gradient, r), repeat(0.0, BLOCK)
        for run in range(0, row.width, 16 * BLOCK):  # a run is summed in the gradient's own precision
            some = values(repeat(row.fill, BLOCK))
            for start in range(run, smaller(run + 16 * BLOCK, row.width), BLOCK):
                size = _magnitude(values(load(row, start, BLOCK)))
                if start <= exact[r] < start + BLOCK:
                    size = where(ramp(BLOCK) + start == exact[r], size * 0, size)
                some = some + size
            sizes = sizes + doubles(some)
        save(entries, sizes)
        norm = total_of(entries)
        if not norm < np.inf:  # a broken row
            continue

        step = larger(below * larger(norm, least_norm), LEAST_STEP)
        running, slot, one = np.int64(noise[r] * ONE), 0, values(repeat(row.fill, BLOCK)) + 1
        for start in range(0, row.width, BLOCK):
            x = values(load(row, start, BLOCK))
            chance = _magnitude(x) * (1 / step)
            chance = where(chance < 1, chance, one)
            if start <= exact[r] < start + BLOCK:
                chance = where(ramp(BLOCK) + start == exact[r], one, chance)
            in_block = fixed_sum(chance, False)
            if running + in_block < UNIT:
                running += in_block
                continue
            save(chances, fixed(chance))
            save(entries, doubles(x))
            for i in range(BLOCK):
                running += chances[i]
                if running >= UNIT and slot < columns.shape[1]:
                    columns[r, slot] = start + i
                    out[r, slot] = entries[i] if chances[i] == UNIT else np.copysign(step, entries[i])
                    running, slot = running - UNIT, slot + 1
