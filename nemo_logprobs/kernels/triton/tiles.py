"""Reading and writing one row of logits, 128 bits at a time, whatever its address and width.

A row is a head, which ends at the first 16-byte boundary, then whole blocks, then a tail. Blocks need no
mask for each element, and only they have a maximum. The head and tail, its ends, are always read.
A pass first lists the live blocks, then visits them a tile at a time, so a dead one costs no instruction.
A tile is [vectors, elements of a vector]: a sum over its second axis stays within a thread.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from .. import state
from .floats import FLOAT32, decode, infinity, missing
from .launch import AlignedBits, Bits, Int32, Int64, inline

BLOCK = tl.constexpr(state.BLOCK)
TILE = tl.constexpr(32)  # blocks
ENTRIES = tl.constexpr(1024)  # block maxima that are read at a time


class Grid(NamedTuple):
    """A [..., width] tensor."""

    data: Bits
    sizes: tuple[Int32, ...]  # of the rows' dimensions, innermost first
    strides: tuple[Int64, ...]
    stride: Int64  # of the columns


def grid_of(tensor: Tensor) -> Grid:
    """[V], [N, V] and [B, S, V] share their kernels."""
    sizes, strides = tuple(tensor.shape), tensor.stride()
    missing = 3 - len(sizes)
    return Grid(tensor, sizes[-2::-1] + (1,) * missing, strides[-2::-1] + (0,) * missing, strides[-1])


class Source(NamedTuple):
    """A shard of logits, and the tables that go with it."""

    logits: Grid
    columns: Int32
    first_id: Int32
    block_max: AlignedBits  # [rows, `table_size`]. A row's last entry is the size of its head
    scratch: AlignedBits  # int16 [rows, 16 * scratch_size]. A row starts with its list of live blocks
    scratch_size: Int32


class Logits(NamedTuple):
    """One row of a Source."""

    first: tl.tensor  # a pointer to column 0
    stride: tl.tensor
    columns: tl.tensor
    head: tl.tensor  # columns before the first block
    blocks: tl.tensor
    block_max: tl.tensor
    live: tl.tensor


@inline
def row_number() -> tl.tensor:
    """One program takes one row. Offsets are 64 bits wide."""
    return tl.program_id(0).to(tl.int64)


@inline
def table_size(columns: tl.tensor) -> tl.tensor:
    """An entry for each block and one more, rounded up so that the maxima too are read by vectors."""
    return (columns // BLOCK // 16 + 1) * 16


@inline
def row_pointer(grid: Grid, start: tl.tensor = 0) -> tl.tuple:
    """The first element of this program's row, counted from `start`, and the stride of its columns."""
    pointer, rest = grid.data, start + tl.program_id(0)
    for dim in tl.static_range(len(grid.sizes)):
        pointer += (rest % grid.sizes[dim]).to(tl.int64) * grid.strides[dim]
        rest //= grid.sizes[dim]
    return pointer, grid.stride


@inline
def split_row(first: tl.tensor, columns: tl.tensor, MANTISSA: tl.constexpr) -> tl.tuple:
    """The size of its head, and its number of blocks."""
    head = tl.minimum(((-first.to(tl.int64) & 15) >> (2 if MANTISSA == FLOAT32 else 1)).to(tl.int32), columns)
    return head, (columns - head) // BLOCK


@inline
def open_logits(source: Source, MANTISSA: tl.constexpr) -> Logits:
    first, stride = row_pointer(source.logits)
    head, blocks = split_row(first, source.columns, MANTISSA)
    block_max = source.block_max + row_number() * table_size(source.columns)
    live = source.scratch.to(tl.pointer_type(tl.uint16)) + row_number() * (source.scratch_size * 16)
    return Logits(first, stride, source.columns, head, blocks, block_max, live)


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
def flat(tile: tl.tensor) -> tl.tensor:
    return tl.reshape(tile, [tile.shape[0] * tile.shape[1]])


@inline
def append(
    values: tl.tensor, wanted: tl.tensor, out: tl.tensor, size: tl.tensor, room: tl.tensor
) -> tl.tensor:
    """Append a tile's wanted values to the `size` that `out` has, while there is room. Gives its new size."""
    ones = wanted.to(tl.int32)
    in_vector = tl.sum(ones, 1)
    place = size + (tl.cumsum(in_vector, 0) - in_vector)[:, None] + tl.cumsum(ones, 1) - 1
    # Scattered stores are dealt out to the threads in turn. Transposed, each thread gets its own vector's.
    place = flat(tl.trans(tl.where(wanted, place, room)))
    tl.store(out + place, flat(tl.trans(values)), mask=place < room)
    return size + tl.sum(in_vector)


@inline
def list_blocks(row: Logits, low: tl.tensor, high: tl.tensor, stamp: tl.tensor = None) -> tl.tensor:
    """Write the blocks whose maximum is in [low, high] to `row.live`, in order, and count them.

    Given a `stamp` above 0, a block must also have it in `stamps_of(row)`.
    """
    tl.debug_barrier()  # until every warp has written its maxima, and is done with the last list
    count, first = 0, 0
    while first < row.blocks:
        block = first + tl.arange(0, ENTRIES // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
        in_table = block < table_size(row.columns)
        entry = tl.load(row.block_max + block, mask=in_table).to(tl.int32)
        wanted = (block < row.blocks) & (entry >= low) & (entry <= high)
        if stamp is not None:
            wanted &= (stamp == 0) | (tl.load(stamps_of(row) + block, mask=in_table & (stamp > 0)) == stamp)
        count = append(block, wanted, row.live, count, row.blocks)
        first += ENTRIES
    tl.debug_barrier()
    return count


@inline
def stamps_of(row: Logits) -> tl.tensor:
    """In float32 the scratch goes on with a stamp for each block: 1 + the last round that binned from it."""
    return row.live + table_size(row.columns)


@inline
def spare_of(row: Logits, MANTISSA: tl.constexpr) -> tl.tensor:
    """What follows in the scratch, for the kernels that ask for more."""
    return row.live + table_size(row.columns) * (2 if MANTISSA == FLOAT32 else 1)


@inline
def tile_of(
    row: Logits, count: tl.tensor, first: tl.tensor, MANTISSA: tl.constexpr, BLOCKS: tl.constexpr = TILE
) -> tl.tuple:
    """The offsets from the head of the listed blocks from `first` on, and which vectors are in use."""
    WIDE: tl.constexpr = 4 if MANTISSA == FLOAT32 else 8
    vector = tl.arange(0, BLOCKS * BLOCK // WIDE)[:, None]
    slot = first + vector // (BLOCK // WIDE)
    listed = tl.where(count < row.blocks, count, 0)  # a list of every block needn't be read
    block = tl.load(row.live + slot, mask=slot < listed, other=slot.to(tl.uint16)).to(tl.int32)
    return block * BLOCK + vector % (BLOCK // WIDE) * WIDE + tl.arange(0, WIDE)[None, :], slot < count


@inline
def per_vector(DTYPE: tl.constexpr, MANTISSA: tl.constexpr, BLOCKS: tl.constexpr = TILE) -> tl.tensor:
    """A zero for each vector of a tile."""
    return tl.zeros([BLOCKS * BLOCK // (4 if MANTISSA == FLOAT32 else 8)], DTYPE)


@inline
def ends_of(row: Logits, read: tl.tensor = True) -> tl.tuple:
    """The same for the head, which has negative offsets, and the tail. None is in use unless `read`."""
    place = tl.arange(0, 2 * BLOCK)[:, None]
    offset = tl.where(place < BLOCK, place - BLOCK, place - BLOCK + row.blocks * BLOCK)
    return offset, (offset >= -row.head) & (offset < tl.where(read, row.columns, 0) - row.head)


@inline
def load_raw(
    row: Logits, offset: tl.tensor, used: tl.tensor, MANTISSA: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """With -inf where nothing is read."""
    pointers = at(row.first, row.stride, row.head, offset, ALIGNED)
    # The filler must not be a constant. Triton packs a negative 16-bit constant into words with its sign
    # extended, which on NVIDIA makes every second element a NaN.
    filler = tl.where(row.columns < 0, 0, missing(MANTISSA) + infinity(MANTISSA))
    return tl.load(pointers, mask=used, other=filler.to(row.first.dtype.element_ty))


@inline
def load_pairs(row: Logits, block: tl.tensor, used: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """[blocks, BLOCK / 2]: adjacent 16-bit logits, two to a word, with -inf where nothing is read."""
    words = (row.first + row.head).to(tl.pointer_type(tl.int32))
    within = block[:, None] * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    filler = ((missing(MANTISSA) + infinity(MANTISSA)) & 0xFFFF) * 0x10001
    return tl.load(at(words, 1, 0, within, True), mask=used[:, None], other=filler)


@inline
def load(
    row: Logits, offset: tl.tensor, used: tl.tensor, MANTISSA: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    return decode(load_raw(row, offset, used, MANTISSA, ALIGNED), MANTISSA)
