"""The kernels that follow a forward pass: the gradients, the whole distribution, and the kept set."""

from typing import NamedTuple

import triton.language as tl

from ..state import RowState
from .floats import FLOAT32, INF, LN2, decode, double, encode, power, scale_of
from .launch import Float32s, Float64s, Int32, Int32s, Int64, Int64s, Kernel, inline, with_registers
from .names import BROKEN, SCORED
from .passes import Edge, collect, is_kept, locate_edge
from .row_ops import LOWEST, grad_coeffs, load_state
from .tiles import (
    BLOCK,
    TILE,
    Grid,
    Logits,
    Source,
    at,
    ends_of,
    is_aligned,
    load,
    open_logits,
    per_vector,
    row_number,
    row_pointer,
    split_row,
    tile_of,
)

NAN_BITS = tl.constexpr(0x7FC00000)
GRADIENT, DENSE_GRADIENT, LOGPROBS = map(tl.constexpr, range(3))  # what a kernel writes for each logit


class PerRow(NamedTuple):
    """One float32 for each row. A stride of -1 means that there is none."""

    data: Float32s
    stride: Int64


@inline
def _values(
    x: tl.tensor, offset: tl.tensor, dense: tl.tensor, edge: Edge, terms: tl.tuple, KIND: tl.constexpr
) -> tl.tensor:
    """`terms` are the peak and the scale, then the log of the mass, or the coefficients of the gradient."""
    peak, scale = terms[0], terms[1]
    t, mass = power(tl.minimum(x, peak), peak, scale)
    if KIND == LOGPROBS:
        logprob = tl.fma(x * 0.5 - peak * 0.5, scale * (2 * LN2), -terms[2])  # halves can't overflow
        result = tl.where(is_kept(x, offset, edge), tl.maximum(logprob, LOWEST), -INF)
    elif KIND == DENSE_GRADIENT:
        result = tl.fma(mass, terms[2], decode(dense, FLOAT32) * (scale * LN2))
        result = tl.where(is_kept(x, offset, edge), result, 0.0)
    else:  # the target is written apart
        kept = (x > edge.value) | ((x == edge.value) & (offset < edge.stop))
        result = mass * (tl.where(kept, tl.fma(terms[3], t, terms[2]), 0.0) + tl.fma(terms[5], t, terms[4]))
    return result


@inline
def _write_blocks(
    row: Logits,
    located: tl.tuple,
    terms: tl.tuple,
    dense: tl.tuple,
    rest: tl.tensor,
    out: tl.tuple,
    KIND: tl.constexpr,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """The dead blocks get `rest`, and the listed ones their `_values`."""
    LIVE: tl.constexpr = TILE if ALIGNED else TILE // 2  # single stores take registers for addresses
    DEAD: tl.constexpr = 2 * TILE if ALIGNED else TILE // 2
    WIDE: tl.constexpr = 128 // rest.dtype.primitive_bitwidth
    low, count, edge = located
    first = 0
    while (first < row.blocks) & (count < row.blocks):
        vector = first * BLOCK + tl.arange(0, DEAD * BLOCK // WIDE) * WIDE  # its first offset
        exists = vector < row.blocks * BLOCK
        dead = exists & (tl.load(row.block_max + vector // BLOCK, mask=exists) < low)
        within = vector[:, None] + tl.arange(0, WIDE)[None, :]
        tl.store(at(out[0], out[1], row.head, within, ALIGNED), rest, mask=dead[:, None])
        first += DEAD
    first = 0
    while first < count:
        offset, used = tile_of(row, count, first, MANTISSA, LIVE)
        upstream = None
        if KIND == DENSE_GRADIENT:
            upstream = tl.load(at(dense[0], dense[1], row.head, offset, ALIGNED), mask=used, other=0)
        result = _values(load(row, offset, used, MANTISSA, CONTIGUOUS), offset, upstream, edge, terms, KIND)
        raw = encode(result, FLOAT32 if KIND == LOGPROBS else MANTISSA)
        tl.store(at(out[0], out[1], row.head, offset, ALIGNED), raw, mask=used)
        first += LIVE


@inline
def _fill(out: tl.tuple, start: tl.tensor, stop: tl.tensor, raw: tl.tensor, MANTISSA: tl.constexpr) -> None:
    """Whole blocks by vectors, if the columns are adjacent, and then the columns around them."""
    part, stride, columns = at(out[0], out[1], 0, start, False), out[1], stop - start
    head, blocks = split_row(part, columns, MANTISSA)
    blocks, first = tl.where(stride == 1, blocks, 0), 0
    while first < blocks:
        block = first + tl.arange(0, TILE)[:, None]
        within = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        tl.store(at(part, stride, head, within, True), raw, mask=block < blocks)
        first += TILE
    first = 0
    while first < columns - blocks * BLOCK:
        column = first + tl.arange(0, 4 * BLOCK)
        column += tl.where(column < head, 0, blocks * BLOCK)
        tl.store(at(part, stride, 0, column, False), raw, mask=column < columns)
        first += 4 * BLOCK


@inline
def _write_row(
    row: Logits,
    state: RowState,
    terms: tl.tuple,
    everywhere: tl.tensor,
    dense: tl.tuple,
    out: tl.tuple,
    width: tl.tensor,
    KIND: tl.constexpr,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> None:
    """A number for every column, padding included. Each logit is read before its place is written."""
    OUT: tl.constexpr = FLOAT32 if KIND == LOGPROBS else MANTISSA
    rest = tl.where(state.status == BROKEN, NAN_BITS, 0).to(tl.float32, bitcast=True)
    if KIND == LOGPROBS:
        rest = tl.where(state.status == SCORED, -INF, rest)
    raw_rest = encode(rest, OUT)
    _fill(out, tl.where(state.status == SCORED, row.columns, 0), width, raw_rest, OUT)

    if state.status == SCORED:
        low, count, edge = locate_edge(row, state, MANTISSA, CONTIGUOUS)
        located = (low, tl.where(everywhere, row.blocks, count), edge)
        tl.debug_barrier()
        ends, used = ends_of(row)
        aligned, upstream = is_aligned(out[0], out[1], row.head), None
        if KIND == DENSE_GRADIENT:
            aligned &= is_aligned(dense[0], dense[1], row.head)
            upstream = tl.load(at(dense[0], dense[1], row.head, ends, False), mask=used, other=0)
        result = _values(load(row, ends, used, MANTISSA, False), ends, upstream, edge, terms, KIND)
        tl.store(at(out[0], out[1], row.head, ends, False), encode(result, OUT), mask=used)
        if aligned:
            _write_blocks(row, located, terms, dense, raw_rest, out, KIND, MANTISSA, CONTIGUOUS, True)
        else:
            _write_blocks(row, located, terms, dense, raw_rest, out, KIND, MANTISSA, CONTIGUOUS, False)


@inline
def _upstream(given: PerRow, temperature: tl.tensor) -> tl.tensor:
    value = double(0)
    if given.stride >= 0:
        value = tl.load(given.data + row_number() * given.stride).to(tl.float64) / temperature
    return value


@with_registers(96)
def backward(
    source: Source,
    states: Int64s,
    of_logprob: PerRow,
    of_entropy: PerRow,
    of_all_logprob: PerRow,
    of_all_entropy: PerRow,
    of_logsumexp: PerRow,
    output: Grid,
    width: Int32,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> None:
    row, state, out = open_logits(source, MANTISSA), load_state(states), row_pointer(output)
    g, h = _upstream(of_logprob, state.temperature), _upstream(of_entropy, state.temperature)
    kept, kept_z, at_target = grad_coeffs(state.logprob, state.log_mass, state.entropy, g, h)
    every, every_z = double(0), double(0)
    unfiltered = (of_all_logprob.stride >= 0) | (of_all_entropy.stride >= 0) | (of_logsumexp.stride >= 0)
    if unfiltered:
        g, h = _upstream(of_all_logprob, state.temperature), _upstream(of_all_entropy, state.temperature)
        every, every_z, more = grad_coeffs(state.all_logprob, state.all_log_mass, state.all_entropy, g, h)
        g = _upstream(of_logsumexp, state.temperature)
        every += g * tl.exp(-state.all_log_mass)
        at_target += more + g * tl.exp(state.all_logprob)
    terms = (
        state.peak.to(tl.float32),
        scale_of(state.temperature),
        kept.to(tl.float32),
        (kept_z * double(LN2)).to(tl.float32),
        every.to(tl.float32),
        (every_z * double(LN2)).to(tl.float32),
    )
    _write_row(row, state, terms, unfiltered, None, out, width, GRADIENT, MANTISSA, CONTIGUOUS)
    tl.debug_barrier()
    if (state.status == SCORED) & (state.target >= 0):
        tl.store(at(out[0], out[1], 0, state.target, False), encode(at_target.to(tl.float32), MANTISSA))


@Kernel
def log_softmax(
    source: Source,
    states: Int64s,
    output: Grid,
    width: Int32,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> None:
    row, state = open_logits(source, MANTISSA), load_state(states)
    terms = (state.peak.to(tl.float32), scale_of(state.temperature), state.log_mass.to(tl.float32))
    _write_row(row, state, terms, False, None, row_pointer(output), width, LOGPROBS, MANTISSA, CONTIGUOUS)


@Kernel
def dense_gradient(
    source: Source,
    states: Int64s,
    dense: Grid,
    totals: Float64s,
    output: Grid,
    width: Int32,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> None:
    row, state, out = open_logits(source, MANTISSA), load_state(states), row_pointer(output)
    per_mass = -tl.load(totals + row_number()) / (tl.exp(state.log_mass) * state.temperature)
    terms = (state.peak.to(tl.float32), scale_of(state.temperature), per_mass.to(tl.float32))
    _write_row(row, state, terms, False, row_pointer(dense), out, width, DENSE_GRADIENT, MANTISSA, CONTIGUOUS)


@Kernel
def sum_kept(
    source: Source,
    states: Int64s,
    dense: Grid,
    out: Float64s,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> None:
    row, state, total = open_logits(source, MANTISSA), load_state(states), double(0)
    if state.status == SCORED:
        _, count, edge = locate_edge(row, state, MANTISSA, CONTIGUOUS)
        given, stride = row_pointer(dense)
        totals, first = per_vector(tl.float64, MANTISSA, TILE // 2), 0  # single loads take registers too
        while first < count:
            offset, used = tile_of(row, count, first, MANTISSA, TILE // 2)
            wanted = used & is_kept(load(row, offset, used, MANTISSA, CONTIGUOUS), offset, edge)
            terms = tl.load(at(given, stride, row.head, offset, False), mask=wanted, other=0)
            totals += tl.sum(decode(terms, FLOAT32), 1).to(tl.float64)
            first += TILE // 2
        ends, kept = ends_of(row)
        kept &= is_kept(load(row, ends, kept, MANTISSA, False), ends, edge)
        last = decode(tl.load(at(given, stride, row.head, ends, False), mask=kept, other=0), FLOAT32)
        total = tl.sum(totals) + tl.sum(last.to(tl.float64))
    tl.store(out + row_number(), total)


@Kernel
def locate(
    source: Source, states: Int64s, out: Int64s, MANTISSA: tl.constexpr, CONTIGUOUS: tl.constexpr
) -> None:
    row, state, stop = open_logits(source, MANTISSA), load_state(states), 0
    if state.status == SCORED:
        stop = locate_edge(row, state, MANTISSA, CONTIGUOUS)[2].stop + row.head
    tl.store(out + row_number(), stop)


@Kernel
def list_kept(
    source: Source,
    states: Int64s,
    starts: Int64s,
    out: Int32s,
    size: Int64,
    MANTISSA: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> None:
    row, state, start = open_logits(source, MANTISSA), load_state(states), tl.load(starts + row_number())
    if (state.status == SCORED) & (start < size):
        _, count, edge = locate_edge(row, state, MANTISSA, CONTIGUOUS)
        room = tl.minimum(size - start, row.columns).to(tl.int32)
        collect(row, count, edge, out + start, room, True, MANTISSA, CONTIGUOUS)
