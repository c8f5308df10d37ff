"""Reading and writing one row of logits, 128 bits at a time, whatever its address and width.

A row is a head, which ends at the first 16-byte boundary, then whole blocks, then a tail. Blocks need no
mask for each element, and only they are indexed. The head and tail make up the rim, which is always read.
A kernel first lists the live blocks, then visits them a tile at a time, so a dead one costs no instruction.
A tile is [vectors, elements of a vector]: a sum over its second axis stays within a thread.
"""

from typing import NamedTuple

import triton.language as tl

from .. import state
from .floats import FLOAT32, decode, infinity, missing
from .launch import inline

BLOCK = tl.constexpr(state.BLOCK)
TILE = tl.constexpr(32)  # blocks
ENTRIES = tl.constexpr(1024)  # of the index, read at a time
MARK = tl.constexpr(1 << 62)


class Grid(NamedTuple):
    """A [..., width] tensor.

    Triton compiles again when an integer in a tuple becomes 1, a multiple of 16 or wider than 32 bits.
    So each one is sent as MARK + 16 n, and the shape of the rows never causes that.
    """

    data: tl.tensor
    sizes: tl.tuple  # of the rows' dimensions, innermost first
    strides: tl.tuple
    stride: tl.tensor  # of the columns


class Row(NamedTuple):
    first: tl.tensor  # a pointer to column 0
    stride: tl.tensor
    columns: tl.tensor
    head: tl.tensor  # columns before the first block
    blocks: tl.tensor


@inline
def _unmark(n: tl.tensor) -> tl.tensor:
    return (n - MARK) >> 4


@inline
def index_size(columns: tl.tensor) -> tl.tensor:
    """An entry for each block and one more, rounded up so that the index too is read by vectors."""
    return (columns // BLOCK // 16 + 1) * 16


@inline
def row_pointer(grid: Grid, r: tl.tensor) -> tl.tuple:
    """Row r's first element, and the stride of its columns. Offsets are 64 bits wide."""
    pointer, rest = grid.data, r.to(tl.int32)
    for dim in tl.static_range(len(grid.sizes)):
        size = _unmark(grid.sizes[dim]).to(tl.int32)
        pointer += (rest % size).to(tl.int64) * _unmark(grid.strides[dim])
        rest //= size
    return pointer, _unmark(grid.stride)


@inline
def open_row(pointer: tl.tuple, columns: tl.tensor, M: tl.constexpr) -> Row:
    first, stride = pointer
    head = tl.minimum(((-first.to(tl.int64) & 15) >> (2 if M == FLOAT32 else 1)).to(tl.int32), columns)
    return Row(first, stride, columns, head, (columns - head) // BLOCK)


@inline
def is_aligned(first: tl.tensor, stride: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Whether another tensor's row can be accessed by vectors in step with a row of logits."""
    return (stride == 1) & (((first + head).to(tl.int64) & 15) == 0)


@inline
def at(
    first: tl.tensor, stride: tl.tensor, head: tl.tensor, offset: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Pointers to the columns head + offset."""
    if ALIGNED:  # the hint goes on a value of its own, which no optimisation folds into another
        pointers = tl.multiple_of(((first + head).to(tl.int64) & -16).to(first.dtype), 16) + offset
    else:
        pointers = first + (head + offset).to(tl.int64) * stride
    return pointers


@inline
def list_blocks(
    row: Row,
    index: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    stamps: tl.tensor,
    stamp: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """Write the blocks whose entry is in [low, high] to `live`, in order, and count them.

    Given `stamps`, a block must also have this `stamp`.
    """
    count, first = 0, 0
    while first < row.blocks:
        block = first + tl.arange(0, ENTRIES)
        entry = tl.load(index + block, mask=block < index_size(row.columns)).to(tl.int32)
        wanted = (block < row.blocks) & (entry >= low) & (entry <= high)
        if stamps is not None:
            wanted &= tl.load(stamps + block, mask=block < index_size(row.columns)) == stamp
        place = count + tl.cumsum(wanted.to(tl.int32), 0) - 1
        tl.store(live + place, block, mask=wanted)
        count += tl.sum(wanted.to(tl.int32))
        first += ENTRIES
    tl.debug_barrier()
    return count


@inline
def tile_of(
    row: Row,
    live: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    M: tl.constexpr,
    BLOCKS: tl.constexpr = TILE,
) -> tl.tuple:
    """The offsets from the head of the listed blocks from `first` on, and which vectors are in use."""
    WIDE: tl.constexpr = 4 if M == FLOAT32 else 8
    vector = tl.arange(0, BLOCKS * BLOCK // WIDE)[:, None]
    slot = first + vector // (BLOCK // WIDE)
    listed = tl.where(count < row.blocks, count, 0)  # a list of every block needn't be read
    block = tl.load(live + slot, mask=slot < listed, other=slot.to(tl.uint16)).to(tl.int32)
    return block * BLOCK + vector % (BLOCK // WIDE) * WIDE + tl.arange(0, WIDE)[None, :], slot < count


@inline
def per_vector(DTYPE: tl.constexpr, M: tl.constexpr, BLOCKS: tl.constexpr = TILE) -> tl.tensor:
    """A zero for each vector of a tile."""
    return tl.zeros([BLOCKS * BLOCK // (4 if M == FLOAT32 else 8)], DTYPE)


@inline
def rim_of(row: Row, read: tl.tensor = True) -> tl.tuple:
    """The same for the head, which has negative offsets, and the tail. None is in use unless `read`."""
    place = tl.arange(0, 2 * BLOCK)[:, None]
    offset = tl.where(place < BLOCK, place - BLOCK, place - BLOCK + row.blocks * BLOCK)
    return offset, (offset >= -row.head) & (offset < tl.where(read, row.columns, 0) - row.head)


@inline
def load_raw(
    row: Row, offset: tl.tensor, used: tl.tensor, M: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """With -inf where nothing is read."""
    pointers = at(row.first, row.stride, row.head, offset, ALIGNED)
    # The filler must not be a constant. Triton packs a negative 16-bit constant into words with its sign
    # extended, which on NVIDIA makes every second element a NaN.
    filler = tl.where(row.columns < 0, 0, missing(M) + infinity(M))
    return tl.load(pointers, mask=used, other=filler.to(row.first.dtype.element_ty))


@inline
def load(row: Row, offset: tl.tensor, used: tl.tensor, M: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    return decode(load_raw(row, offset, used, M, ALIGNED), M)
