"""The kernels in plain torch operations, for any device. They work on a bounded chunk of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..sampling import IGNORE_INDEX
from . import state as s
from .contract import Kernels
from .keys import key_of, squash, value_of
from .state import BLOCK, Bracket, Kept, Rows, Slopes, Ties

CPU_CHUNK, DEVICE_CHUNK = 1 << 18, 1 << 23  # logits in a chunk; a row is never split
LOWEST_Z = -1000.0  # its exp is 0, and unlike -inf it can be multiplied by that


class Blocks(NamedTuple):
    """Some blocks of one chunk."""

    chunk: slice  # of the rows
    row: Tensor  # [n]
    block: Tensor  # [n]
    values: Tensor  # [n, BLOCK] in float32 or float64, with -inf after the last token

    @property
    def columns(self) -> Tensor:
        return self.block[:, None] * BLOCK + torch.arange(BLOCK, device=self.block.device)

    @property
    def place(self) -> tuple[Tensor, Tensor]:
        """The index of these blocks in their chunk."""
        return self.row - self.chunk.start, self.block

    def of(self, per_row: Tensor) -> Tensor:
        return per_row.index_select(0, self.row)[:, None]


class TorchKernels(Kernels):
    def index(self, targets: Tensor, settings: Tensor, top_k: bool) -> Tensor:
        form, columns, count = self.format, self.shard.columns, self.blocks.shape[1]
        peaks = self.new(form.wire, 4).fill_(form.missing)
        if not columns:
            return peaks
        column = targets - self.shard.start
        held = (targets >= self.shard.start) & (column < columns)
        ignored = targets == IGNORE_INDEX
        for chunk, logits in self._chunks(self.logits):
            if self.free_to_read and ignored[chunk].all():
                continue
            values = self._in_blocks(logits)
            self.blocks[chunk] = key_of(values.to(form.compute).amax(2).to(self.dtype))
            peaks[chunk, s.TARGET] = key_of(
                values.flatten(1).gather(1, column[chunk, None].clamp(0, columns - 1))
            )[:, 0]
        self.blocks.masked_fill_(ignored[:, None], form.missing)
        peaks[:, s.TARGET].masked_fill_(~held, form.missing)
        peaks[:, s.TOP] = self.blocks.amax(1)
        peaks[:, s.END] = self.shard.start + columns
        if top_k:  # bisect for the 16 leading bits of the k-th greatest entry
            bound = peaks[:, s.BOUND].long()
            for bit in range(form.bits - 1, form.bits - 17, -1):
                higher = bound + (1 << bit) if bit < form.bits - 1 else torch.zeros_like(bound)
                reach = (self.blocks >= higher.to(form.integer)[:, None]).sum(1, dtype=torch.int32)
                bound = torch.where(reach >= settings[:, s.TOP_K].clamp(1, count + 1), higher, bound)
            peaks[:, s.BOUND] = bound
        return peaks

    def tally(self, rows: Rows, bracket: Bracket, bins: int, by_mass: bool, floor: Tensor | None) -> Tensor:
        width = bins + (floor is not None)
        tally = self.new(torch.int64 if by_mass else torch.int32, width).zero_()
        live = bracket.low <= bracket.high
        low, high = self._value(bracket.low), self._value(bracket.high)
        top_bin = squash(bracket.high, bracket.zone) >> bracket.shift
        for blocks in self._blocks(live, bracket.low):
            near = blocks.values >= blocks.of(low)
            if floor is None:  # otherwise the bracket reaches the top
                near &= blocks.values <= blocks.of(high)
            block, column = self._select(near)
            row, values = blocks.row.take(block), blocks.values.take(block * BLOCK + column)
            inside = (values >= low.take(row)) & (values <= high.take(row)) & live.take(row)
            key = squash(key_of(values.to(self.dtype)).long(), bracket.zone.take(row))
            slot = top_bin.take(row) - (key >> bracket.shift.take(row))
            weight = inside.to(tally.dtype)
            if by_mass:
                weight *= self._z(rows, row, values).exp_().mul_(s.ONE).round_().long()
            tally.view(-1).index_add_(0, row * width + slot * inside, weight)
        if floor is not None:
            above = self._value(floor)
            for blocks in self._blocks(live, torch.maximum(floor, self.steps.massless(rows)) + 1):
                mass = self._z(rows, blocks.row[:, None], blocks.values).clamp_(min=s.MASSLESS * 2).exp_()
                mass *= _ones_where(torch.gt, blocks.values, blocks.of(above))
                _add(tally[:, bins], blocks, mass.mul_(s.ONE).round_())
        return tally

    def sums(self, rows: Rows, key: Tensor, entropy: bool, unfiltered: bool) -> Tensor:
        sums, own = self.new_sums().zero_(), s.TIES + self.shard.rank
        edge = self._value(key)
        for blocks in self._blocks(rows.state == s.SCORED, None if unfiltered else key):
            above, tied = (_ones_where(test, blocks.values, blocks.of(edge)) for test in (torch.gt, torch.eq))
            z = self._z(rows, blocks.row[:, None], blocks.values).clamp_(min=LOWEST_Z)
            mass = z.exp()
            _add(sums[0, :, s.COUNT], blocks, above)
            _add(sums[0, :, own], blocks, tied)
            for offset, real in enumerate([mass, -z * mass] if entropy else [mass]):
                for limb in sums:
                    whole = (real * s.ONE).round_()
                    _add(limb[:, s.MASS + offset], blocks, whole * above)
                    _add(limb[:, s.TIED_MASS + offset], blocks, whole * tied)
                    if unfiltered:
                        _add(limb[:, s.ALL_MASS + offset], blocks, whole)
                    if len(sums) > 1:
                        real = real * s.ONE - whole
        sums.masked_fill_((rows.state != s.SCORED)[:, None], 0)
        sums[0, :, own].masked_fill_(edge == -math.inf, 0)  # -inf is no token
        sums[0, :, own] += self.shard.start << 32
        return sums

    def locate(self, ties: Ties) -> Kept:
        cut, edge = (ties.quota > 0) & (ties.quota != s.ALL), self._value(ties.key)
        stop = torch.where(ties.quota == s.ALL, self.shard.columns, 0)
        for blocks in self._blocks(cut, ties.key):
            columns = blocks.columns
            tied = (blocks.values == blocks.of(edge)) & (columns != blocks.of(ties.target)) & blocks.of(cut)
            # The blocks come in order, so a running count over the chunk gives one within each row.
            in_block = tied.sum(1)
            in_row = torch.zeros_like(stop).index_add_(0, blocks.row, in_block)
            ahead = in_block.cumsum(0) - in_block - (in_row.cumsum(0) - in_row)[blocks.row]
            taken = tied & (ahead[:, None] + tied.cumsum(1) <= blocks.of(ties.quota))
            stop.scatter_reduce_(0, blocks.row, ((columns + 1) * taken).amax(1), "amax")
        return Kept(ties.key, stop, ties.target)

    def gradient(
        self, rows: Rows, kept: Kept, slopes: Slopes, unfiltered: bool, upstream: Tensor | None, out: Tensor
    ) -> None:
        slopes = Slopes(*(slope.to(self.format.compute) for slope in slopes))
        edge, dense = self._value(kept.key), None if upstream is None else self._chunks(upstream)
        everything = self._by_chunk(rows.state == s.SCORED, None if unfiltered else kept.key)
        for blocks, (_, part) in zip(everything, self._chunks(out), strict=True):
            z = self._z(rows, blocks.row[:, None], blocks.values).clamp_(min=LOWEST_Z)
            mass = z.exp()
            grad = mass * blocks.of(slopes.kept) + mass * z * blocks.of(slopes.kept_z)
            if dense is not None:
                grad += self._in_blocks(next(dense)[1])[blocks.place] / blocks.of(rows.temperature).to(
                    z.dtype
                )
            grad = grad.where(_is_kept(blocks, kept, edge), 0)
            if unfiltered:
                grad += mass * blocks.of(slopes.all) + mass * z * blocks.of(slopes.all_z)
            self._write(part, blocks, grad, 0, rows)
            if upstream is None and self.shard.columns:
                column = kept.target[blocks.chunk].view(*part.shape[:-1], 1)
                value = slopes.target[blocks.chunk].view_as(column).to(out.dtype)
                part.scatter_(-1, column.clamp(min=0), value.where(column >= 0, part[..., :1]))

    def log_softmax(self, rows: Rows, kept: Kept, log_mass: Tensor) -> Tensor:
        out, edge = self.new_like_logits(self.format.compute), self._value(kept.key)
        everything = self._by_chunk(rows.state == s.SCORED, kept.key)
        for blocks, (_, part) in zip(everything, self._chunks(out), strict=True):
            z = (blocks.values.double() - blocks.of(rows.peak)) / blocks.of(rows.temperature)
            logprobs = (z - blocks.of(log_mass)).clamp_(min=torch.finfo(out.dtype).min)
            self._write(
                part, blocks, logprobs.where(_is_kept(blocks, kept, edge), -math.inf), -math.inf, rows
            )
        return out

    def sum_kept(self, rows: Rows, kept: Kept, upstream: Tensor) -> Tensor:
        total, edge = self.new(torch.float64).zero_(), self._value(kept.key)
        everything = self._by_chunk(rows.state == s.SCORED, kept.key)
        for blocks, (_, part) in zip(everything, self._chunks(upstream), strict=True):
            terms = self._in_blocks(part)[blocks.place].where(_is_kept(blocks, kept, edge), 0)
            by_block = total.new_zeros(self.blocks[blocks.chunk].shape)
            by_block[blocks.place] = terms.sum(1, dtype=torch.float64)
            total[blocks.chunk] = by_block.sum(1)
        return total

    def _value(self, keys: Tensor) -> Tensor:
        return value_of(keys, self.dtype).to(self.format.compute)

    def _z(self, rows: Rows, row: Tensor, values: Tensor) -> Tensor:
        compute = self.format.compute
        return (values - rows.peak.to(compute).take(row)).div_(rows.temperature.to(compute).take(row))

    def _chunks(self, tensor: Tensor, first: int = 0) -> Iterator[tuple[slice, Tensor]]:
        """Views of a tensor shaped like the logits, each with the rows that it holds."""
        most = max((CPU_CHUNK if self.free_to_read else DEVICE_CHUNK) // max(tensor.shape[-1], 1), 1)
        tensor = tensor if tensor.dim() > 1 else tensor[None]
        inner = math.prod(tensor.shape[1:-1])
        if inner > most:
            for i, part in enumerate(tensor):
                yield from self._chunks(part, first + i * inner)
        elif inner:
            for i in range(0, len(tensor), most // inner):
                part = tensor[i : i + most // inner]
                yield slice(first + i * inner, first + (i + len(part)) * inner), part

    def _in_blocks(self, part: Tensor) -> Tensor:
        """A chunk's tokens as [rows, blocks, BLOCK]."""
        part, count = part[..., : self.shard.columns], self.blocks.shape[1]
        if self.shard.columns % BLOCK:
            part = torch.nn.functional.pad(part, (0, -self.shard.columns % BLOCK), value=-math.inf)
        return part.reshape(math.prod(part.shape[:-1]), count, BLOCK)

    def _select(self, mask: Tensor) -> tuple[Tensor, ...]:
        """Indices into a 2-D mask that cover its true entries: all of them, if choosing means waiting."""
        if self.free_to_read:
            return mask.nonzero(as_tuple=True)
        flat = torch.arange(mask.numel(), device=mask.device)
        return flat // max(mask.shape[1], 1), flat % max(mask.shape[1], 1)

    def _by_chunk(self, wanted: Tensor, low: Tensor | None) -> Iterator[Blocks]:
        """For each chunk, at least those blocks of the wanted rows that reach the key `low`."""
        low = torch.full_like(wanted, self.format.missing, dtype=torch.int64) if low is None else low
        low = low.to(self.format.integer)[:, None]
        for chunk, logits in self._chunks(self.logits):
            row, block = self._select((self.blocks[chunk] >= low[chunk]) & wanted[chunk, None])
            values = self._in_blocks(logits).flatten(0, 1).index_select(0, row * self.blocks.shape[1] + block)
            yield Blocks(chunk, row + chunk.start, block, values.to(self.format.compute))

    def _blocks(self, wanted: Tensor, low: Tensor | None) -> Iterator[Blocks]:
        """The same, with chunks that have few such blocks joined. A sparse pass is mostly overhead."""
        parts: list[Blocks] = []
        size = 0
        for blocks in self._by_chunk(wanted, low):
            parts.append(blocks)
            size += blocks.values.numel()
            if size >= CPU_CHUNK // 2 or blocks.chunk.stop == self.row_count:
                chunks, *tensors = zip(*parts, strict=True)
                joined = (
                    Blocks(slice(chunks[0].start, chunks[-1].stop), *map(torch.cat, tensors))
                    if parts[1:]
                    else blocks
                )
                parts, size = [], 0
                yield joined

    def _write(self, part: Tensor, blocks: Blocks, values: Tensor, rest: float, rows: Rows) -> None:
        """Store the values of some blocks in a chunk of an output, and fill in the rest of it."""
        state, columns = rows.state[blocks.chunk, None], self.shard.columns
        fill = torch.where(state == s.SCORED, rest, torch.where(state == s.IGNORED, 0, math.nan)).to(
            part.dtype
        )
        shape = (len(fill), self.blocks.shape[1], BLOCK)
        direct = part.is_contiguous() and part.numel() == math.prod(shape) and part.shape[-1] == columns
        whole = part.view(shape) if direct else part.new_empty(shape)
        whole.flatten(1).copy_(fill)
        whole[blocks.place] = values.to(part.dtype).where(
            blocks.of(rows.state) == s.SCORED, fill[blocks.place[0]]
        )
        if not direct:
            part[..., :columns] = whole.flatten(1)[:, :columns].view(*part.shape[:-1], columns)
            part[..., columns:] = fill.view(*part.shape[:-1], 1)


def _ones_where(test: Callable[..., Tensor], values: Tensor, edge: Tensor) -> Tensor:
    """A comparison as 0.0 and 1.0. On a CPU that is several times faster to make, and to use, than bools."""
    return test(values, edge, out=torch.empty_like(values))


def _add(per_row: Tensor, blocks: Blocks, whole_numbers: Tensor) -> None:
    """Add each block to its row's int64. A block's sum is below 2^53, so float64 takes it exactly."""
    per_row.index_add_(0, blocks.row, whole_numbers.sum(1, dtype=torch.float64).long())


def _is_kept(blocks: Blocks, kept: Kept, edge: Tensor) -> Tensor:
    columns = blocks.columns
    survives = (columns < blocks.of(kept.stop)) | (columns == blocks.of(kept.target))
    return (blocks.values > blocks.of(edge)) | ((blocks.values == blocks.of(edge)) & survives)
