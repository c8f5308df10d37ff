"""The kernels in plain torch operations, for any device. They work on a bounded chunk of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...sampling import IGNORE_INDEX
from .. import state as s
from ..contract import Counted, Kernels
from ..keys import compress, key_of, value_of
from ..state import BLOCK, Bracket, Cutoff, Query, Round, RowState, Scores, Upstream
from .row_ops import GradCoeffs, RowOps, grad_coeffs

__all__: list[str] = []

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
    def row_stats(self, query: Query) -> Tensor:
        targets = query.targets
        form, columns, count = self.format, self.shard.columns, self.block_max.shape[1]
        stats = self.new(form.wire, 4).fill_(form.missing)
        if not columns:
            return stats
        column = targets - self.shard.start
        held = (targets >= self.shard.start) & (column < columns)
        ignored = targets == IGNORE_INDEX
        for chunk, logits in self._chunks(self.logits.detach()):
            if self.logits.is_cpu and ignored[chunk].all():
                continue
            values = self._in_blocks(logits)
            self.block_max[chunk] = key_of(values.to(form.compute).amax(2).to(self.logits.dtype))
            stats[chunk, s.TARGET] = key_of(
                values.flatten(1).gather(1, column[chunk, None].clamp(0, columns - 1))
            )[:, 0]
        self.block_max.masked_fill_(ignored[:, None], form.missing)
        stats[:, s.TARGET].masked_fill_(~held, form.missing)
        stats[:, s.TOP] = self.block_max.amax(1)
        stats[:, s.END] = self.shard.start + columns
        if query.plan.top_k:  # bisect for the 16 leading bits of the k-th greatest block maximum
            bound, k = stats[:, s.BOUND].long(), query.settings.per_row(targets)[:, 1].clamp(1, count + 1)
            for bit in range(form.bits - 1, form.bits - 17, -1):
                higher = bound + (1 << bit) if bit < form.bits - 1 else torch.zeros_like(bound)
                reach = (self.block_max >= higher.to(form.integer)[:, None]).sum(1, dtype=torch.int32)
                bound = torch.where(reach >= k, higher, bound)
            stats[:, s.BOUND] = bound
        return stats

    def histogram(
        self, query: Query, stats: Tensor, search: Tensor, last: Counted | None, step: Round
    ) -> Tensor:
        row_ops = RowOps(self.logits.dtype, self.shard, query, stats)
        bracket, cutoff = _advance(row_ops, None if last is None else search, last)
        if step.first:
            bracket = row_ops.open_top_p(cutoff) if step.by_mass else row_ops.open_top_k(cutoff)
        torch.stack([*bracket, *cutoff], 1, out=search)

        histogram, rows, with_total = (
            self.new_histogram(step).zero_(),
            row_ops,
            step.by_mass and step.first,
        )
        live, shift = bracket.low <= bracket.high, row_ops.bin_shift(bracket, step.bins)
        low, high = self._value(bracket.low), self._value(bracket.high)
        top_bin = compress(bracket.high, bracket.zero_band, self.format) >> shift
        for blocks in self._blocks(live, bracket.low):
            near = blocks.values >= blocks.of(low)
            if not step.first:  # otherwise the bracket reaches the top
                near &= blocks.values <= blocks.of(high)
            block, column = self._select(near)
            row, values = blocks.row.take(block), blocks.values.take(block * BLOCK + column)
            inside = (values >= low.take(row)) & (values <= high.take(row)) & live.take(row)
            key = compress(
                key_of(values.to(self.logits.dtype)).long(), bracket.zero_band.take(row), self.format
            )
            slot = top_bin.take(row) - (key >> shift.take(row))
            weight = inside.to(histogram.dtype)
            if step.by_mass:
                weight *= self._z(rows, row, values).exp_().mul_(s.ONE).round_().long()
            histogram.view(-1).index_add_(0, row * histogram.shape[1] + slot * inside, weight)
        if with_total:
            floor = row_ops.measured(cutoff).key
            above = self._value(floor)
            for blocks in self._blocks(bracket.remaining > 0, torch.maximum(floor, row_ops.massless()) + 1):
                mass = self._z(rows, blocks.row[:, None], blocks.values).clamp_(min=s.MASSLESS * 2).exp_()
                mass *= _ones_where(torch.gt, blocks.values, blocks.of(above))
                _add(histogram[:, -1], blocks, mass.mul_(s.ONE).round_())
        return histogram

    def sums(self, query: Query, stats: Tensor, search: Tensor | None, last: Counted | None) -> Tensor:
        row_ops = RowOps(self.logits.dtype, self.shard, query, stats)
        bracket, cutoff = _advance(row_ops, search, last)
        if search is not None:
            torch.stack([*bracket, *cutoff], 1, out=search)
        rows, key, entropy, unfiltered = row_ops, cutoff.key, query.plan.entropy, query.plan.unfiltered
        sums, own = self.new_sums().zero_(), s.TIES + self.shard.rank
        edge = self._value(key)
        for blocks in self._blocks(rows.status == s.SCORED, None if unfiltered else key):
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
        if query.plan.token_rank:
            target = self._value(row_ops.target_key)
            for blocks in self._blocks(rows.status == s.SCORED, row_ops.target_key):
                _add(
                    sums[0, :, s.ABOVE_TARGET],
                    blocks,
                    _ones_where(torch.gt, blocks.values, blocks.of(target)),
                )
        sums.masked_fill_((rows.status != s.SCORED)[:, None], 0)
        sums[0, :, own].masked_fill_(edge == -math.inf, 0)  # -inf is no token
        sums[0, :, own] += self.shard.start << 32
        return sums

    def finish(self, query: Query, stats: Tensor, search: Tensor | None, sums: Tensor) -> Scores:
        row_ops, scores = RowOps(self.logits.dtype, self.shard, query, stats), self.new_scores(query.plan)
        results, state = row_ops.finish(_advance(row_ops, search, None)[1], sums)
        for out, value in zip((*scores.results, *s.fields(scores.state)), (*results, *state), strict=True):
            if out is not None and value is not None:
                out.copy_(value.view(out.shape))
        return scores

    def locate(self, state: Tensor) -> Tensor:
        ties = s.fields(state)
        cut, edge = (ties.quota > 0) & (ties.quota != s.ALL), self._value(ties.key)
        stop = torch.where(ties.quota == s.ALL, self.shard.columns, 0)
        for blocks in self._blocks(cut, ties.key):
            columns = blocks.columns
            tied = (
                (blocks.values == blocks.of(edge)) & (columns != blocks.of(ties.tied_target)) & blocks.of(cut)
            )
            taken = tied & (_places(blocks, tied, len(stop)) <= blocks.of(ties.quota))
            stop.scatter_reduce_(0, blocks.row, ((columns + 1) * taken).amax(1), "amax")
        return stop

    def list_kept(self, state: Tensor, starts: Tensor, out: Tensor) -> None:
        rows, is_kept = s.fields(state), self._is_kept(state)
        spare = torch.nn.functional.pad(out, (0, 1))  # its last place takes whatever isn't wanted
        for blocks in self._blocks(rows.status == s.SCORED, rows.key):
            kept = is_kept(blocks) & (blocks.of(rows.status) == s.SCORED)
            place = blocks.of(starts) + _places(blocks, kept, len(starts)) - 1
            spare[place.where(kept, len(out)).clamp_(max=len(out))] = blocks.columns.int()
        out.copy_(spare[:-1])

    def gradient(self, state: Tensor, upstream: Upstream, out: Tensor) -> None:
        self._gradient(state, grad_coeffs(s.fields(state), upstream), upstream.unfiltered, None, out)

    def dense_gradient(self, state: Tensor, upstream: Tensor, total: Tensor | None, out: Tensor) -> None:
        total = self.sum_kept(state, upstream) if total is None else total
        rows, zero = s.fields(state), torch.zeros_like(total)
        coeffs = GradCoeffs(-total / (rows.log_mass.exp() * rows.temperature), zero, zero, zero, zero)
        self._gradient(state, coeffs, False, upstream, out)

    def _gradient(
        self, state: Tensor, coeffs: GradCoeffs, unfiltered: bool, upstream: Tensor | None, out: Tensor
    ) -> None:
        """Given a dense `upstream`, each kept token gets its entry too, and the target is like any other."""
        coeffs = GradCoeffs(*(each.to(self.format.compute) for each in coeffs))
        rows, is_kept = s.fields(state), self._is_kept(state)
        dense = None if upstream is None else self._chunks(upstream)
        everything = self._by_chunk(rows.status == s.SCORED, None if unfiltered else rows.key)
        for blocks, (_, part) in zip(everything, self._chunks(out), strict=True):
            z = self._z(rows, blocks.row[:, None], blocks.values).clamp_(LOWEST_Z, 0)
            mass = z.exp()
            grad = mass * blocks.of(coeffs.kept) + mass * z * blocks.of(coeffs.kept_z)
            if dense is not None:
                grad += self._in_blocks(next(dense)[1])[blocks.place] / blocks.of(rows.temperature).to(
                    z.dtype
                )
            grad = grad.where(is_kept(blocks), 0)
            if unfiltered:
                grad += mass * blocks.of(coeffs.all) + mass * z * blocks.of(coeffs.all_z)
            self._write(part, blocks, grad, 0, rows)
            if upstream is None and self.shard.columns:
                column = rows.target[blocks.chunk].reshape(*part.shape[:-1], 1)
                value = coeffs.target[blocks.chunk].view_as(column).to(out.dtype)
                part.scatter_(-1, column.clamp(min=0), value.where(column >= 0, part[..., :1]))

    def log_softmax(self, state: Tensor) -> Tensor:
        out, rows, is_kept = (
            self.new_like(self.logits, self.format.compute),
            s.fields(state),
            self._is_kept(state),
        )
        everything = self._by_chunk(rows.status == s.SCORED, rows.key)
        for blocks, (_, part) in zip(everything, self._chunks(out), strict=True):
            z = (blocks.values.double() - blocks.of(rows.peak)) / blocks.of(rows.temperature)
            logprobs = (z - blocks.of(rows.log_mass)).clamp_(min=torch.finfo(out.dtype).min)
            self._write(part, blocks, logprobs.where(is_kept(blocks), -math.inf), -math.inf, rows)
        return out

    def sum_kept(self, state: Tensor, upstream: Tensor) -> Tensor:
        total, rows, is_kept = self.new(torch.float64).zero_(), s.fields(state), self._is_kept(state)
        everything = self._by_chunk(rows.status == s.SCORED, rows.key)
        for blocks, (_, part) in zip(everything, self._chunks(upstream), strict=True):
            terms = self._in_blocks(part)[blocks.place].where(is_kept(blocks), 0)
            by_block = total.new_zeros(self.block_max[blocks.chunk].shape)
            by_block[blocks.place] = terms.sum(1, dtype=torch.float64)
            total[blocks.chunk] = by_block.sum(1)
        return total

    def sample(
        self, exact: Tensor, noise: Tensor, below: float, least_norm: float, columns: Tensor, values: Tensor
    ) -> None:
        every = torch.arange(self.shard.columns, device=exact.device)
        slots = torch.arange(1, columns.shape[1] + 1, device=exact.device) * int(s.ONE)
        for rows, part in self._chunks(self.logits) if self.shard.columns else ():
            grad, is_exact = part[:, : self.shard.columns].to(values.dtype), every == exact[rows, None]
            size = grad.abs().masked_fill_(is_exact, 0)
            norm = size.sum(1, keepdim=True)
            step = (norm.clamp(min=least_norm) * below).clamp_(min=s.LEAST_STEP)
            chance = size.div_(step).clamp_(max=1).masked_fill_(is_exact, 1).where(norm < math.inf, 0)
            running = (chance * s.ONE).round_().long().cumsum_(1).add_((noise[rows, None] * s.ONE).long())
            column = torch.searchsorted(running, slots.expand(len(grad), -1).contiguous())
            taken, column = column < self.shard.columns, column.clamp(max=self.shard.columns - 1)
            entry = grad.gather(1, column)
            values[rows] = entry.where(chance.gather(1, column) == 1, step.copysign(entry)).where(taken, 0)
            columns[rows] = column.where(taken, -1)

    def _is_kept(self, state: Tensor) -> Callable[[Blocks], Tensor]:
        rows, stop = s.fields(state), self.locate(state)
        edge = self._value(rows.key)

        def is_kept(blocks: Blocks) -> Tensor:
            columns = blocks.columns
            survives = (columns < blocks.of(stop)) | (columns == blocks.of(rows.tied_target))
            return (blocks.values > blocks.of(edge)) | ((blocks.values == blocks.of(edge)) & survives)

        return is_kept

    def _value(self, keys: Tensor) -> Tensor:
        return value_of(keys, self.logits.dtype).to(self.format.compute)

    def _z(self, rows: RowOps | RowState, row: Tensor, values: Tensor) -> Tensor:
        compute = self.format.compute
        return (values - rows.peak.to(compute).take(row)).div_(rows.temperature.to(compute).take(row))

    def _chunks(self, tensor: Tensor, first: int = 0) -> Iterator[tuple[slice, Tensor]]:
        """Views of a tensor shaped like the logits, each with the rows that it holds."""
        most = max((CPU_CHUNK if self.logits.is_cpu else DEVICE_CHUNK) // max(tensor.shape[-1], 1), 1)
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
        part, count = part[..., : self.shard.columns], self.block_max.shape[1]
        if self.shard.columns % BLOCK:
            part = torch.nn.functional.pad(part, (0, -self.shard.columns % BLOCK), value=-math.inf)
        return part.reshape(math.prod(part.shape[:-1]), count, BLOCK)

    def _select(self, mask: Tensor) -> tuple[Tensor, ...]:
        """Indices into a 2-D mask that cover its true entries: all of them, if choosing means waiting."""
        if self.logits.is_cpu:
            return mask.nonzero(as_tuple=True)
        flat = torch.arange(mask.numel(), device=mask.device)
        return flat // max(mask.shape[1], 1), flat % max(mask.shape[1], 1)

    def _by_chunk(self, wanted: Tensor, low: Tensor | None) -> Iterator[Blocks]:
        """For each chunk, at least those blocks of the wanted rows that reach the key `low`."""
        low = torch.full_like(wanted, self.format.missing, dtype=torch.int64) if low is None else low
        low = low.to(self.format.integer)[:, None]
        for chunk, logits in self._chunks(self.logits.detach()):
            row, block = self._select((self.block_max[chunk] >= low[chunk]) & wanted[chunk, None])
            values = (
                self._in_blocks(logits).flatten(0, 1).index_select(0, row * self.block_max.shape[1] + block)
            )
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

    def _write(self, part: Tensor, blocks: Blocks, values: Tensor, rest: float, rows: RowState) -> None:
        """Store the values of some blocks in a chunk of an output, and fill in the rest of it."""
        state, columns = rows.status[blocks.chunk, None], self.shard.columns
        fill = torch.where(state == s.SCORED, rest, torch.where(state == s.IGNORED, 0, math.nan)).to(
            part.dtype
        )
        shape = (len(fill), self.block_max.shape[1], BLOCK)
        direct = part.is_contiguous() and part.numel() == math.prod(shape) and part.shape[-1] == columns
        whole = part.view(shape) if direct else part.new_empty(shape)
        whole.flatten(1).copy_(fill)
        whole[blocks.place] = values.to(part.dtype).where(
            blocks.of(rows.status) == s.SCORED, fill[blocks.place[0]]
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


def _places(blocks: Blocks, mask: Tensor, row_count: int) -> Tensor:
    """How many of its row's tokens are in `mask`, up to and including each one."""
    # The blocks come in order, so a running count over the chunk gives one within each row.
    in_block = mask.sum(1)
    in_row = in_block.new_zeros(row_count).index_add_(0, blocks.row, in_block)
    ahead = in_block.cumsum(0) - in_block - (in_row.cumsum(0) - in_row)[blocks.row]
    return ahead[:, None] + mask.cumsum(1)


def _advance(row_ops: RowOps, search: Tensor | None, last: Counted | None) -> tuple[Bracket, Cutoff]:
    """The search as it stands after the `last` round."""
    if search is None:
        cutoff = row_ops.first_cutoff()
        return Bracket(cutoff.limit + 1, cutoff.limit, cutoff.limit, cutoff.limit), cutoff
    columns = search.T.clone(memory_format=torch.contiguous_format).unbind()
    bracket, cutoff = Bracket(*columns[:4]), Cutoff(*columns[4:])
    if last is None:
        return bracket, cutoff
    step, histogram = last
    if step.by_mass and step.first:
        bracket, cutoff = row_ops.set_top_p_target(bracket, cutoff, histogram[:, -1])
    return row_ops.select_bin(bracket, cutoff, histogram[:, : step.bins], step.by_mass)
