"""Which token each of a rank's rows predicts: the shift, packing and context parallelism.

Only ids and per-token results move. The logits stay where they are, and are never read here.

There are three layouts. The tokens are [B, S], like `input_ids`. The "stream" is all the context-parallel
ranks' rows of logits in sequence order, [batch, total]. This rank's rows are some of the stream's. Targets go
from tokens to stream to rows, and results go back. Nothing waits for the device: a bad value in `cu_seqlens`
or `seq_index` can't take an index out of range, and is reported later, by the opening exchange.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..distributed.dtensor import is_dtensor, moved
from ..distributed.shard import checked_group
from ..edits import History
from ..kept import KeptSets, abridged, assemble
from ..kernels.state import Results
from ..prepare.validation import describe, require_sets
from ..result import shaped
from ..sampling import IGNORE_INDEX, is_integer


@dataclasses.dataclass
class Alignment:
    """Where this rank's rows lie in the batch."""

    ids: Tensor  # int64 [B, S], in sequence order
    mask: Tensor | None  # the token_mask, likewise
    bounds: Tensor | None  # cu_seqlens
    order: Tensor | None  # seq_index
    group: dist.ProcessGroup | None  # the context-parallel ranks, if there are several
    total: int  # the stream's length
    multiple: int  # each sequence's length must be a multiple of this
    wanted: Tensor | None = None  # bool [B, S]: the mask, without any tokens that have no row
    sources: Tensor | None = None  # [B, S]: each token's row in the stream, if only the stream is packed
    positions: Tensor | None = None  # of this rank's rows in the stream, unless they are the stream
    given_bounds: Tensor | None = None  # for errors, if `bounds` are not quite what the user passed
    invalid_masks: list[Tensor] = dataclasses.field(default_factory=list)  # for `verify`

    def targets(self) -> Tensor:
        return self.take(self.ids, IGNORE_INDEX)

    def take(self, values: Tensor, fill: float) -> Tensor:
        """From a [B, S] value for each token to one for each row: its target's, or `fill` if it has none."""
        if self.sources is not None:
            stream = values.new_full((1, self.total), fill)
            if self.total:
                stream[0].index_put_((self.sources[:, 1:],), values[:, 1:])
                stream[0, -1].fill_(fill)
        else:
            values = values if self.wanted is None else values.where(self.wanted, fill)
            if self.bounds is not None and self.total:  # no row predicts a sequence's first token
                values = values.index_fill(1, self.bounds.long() % self.total, fill)
            values = values[:, 1:]
            stream = F.pad(values, (0, self.total - values.shape[1]), value=fill)
        return stream if self.positions is None else stream.index_select(1, self.positions)

    def restore(self, results: Results) -> Results:
        """From results for the rows to [B, S], the same on every rank.

        Context parallelism takes one all-reduce. Backward only slices out this rank's rows.
        """
        if self.positions is not None:
            results = self._whole_stream(results, self.positions)
        return results.map(self._to_tokens)

    def _whole_stream(self, results: Results, positions: Tensor) -> Results:
        own = torch.stack([each.detach().to(results.logprobs.dtype) for each in results if each is not None])
        whole = own.new_zeros((*own.shape[:2], self.total)).index_copy_(2, positions, own)
        if self.group is not None:
            dist.all_reduce(whole, group=self.group)
        fields = iter(whole)

        def filled_in(local: Tensor) -> Tensor:
            everyones = next(fields).to(local.dtype)
            return everyones.index_copy(1, positions, local) if local.requires_grad else everyones

        return results.map(filled_in)

    def _to_tokens(self, stream: Tensor) -> Tensor:
        """Shifts right. A first token gets the results of a last row, which is always an ignored one."""
        if self.sources is None:
            return (stream if self.total == self.ids.shape[1] else stream[:, : self.ids.shape[1]]).roll(1, 1)
        stream = stream if self.total else F.pad(stream, (0, 1), value=stream.dtype == torch.bool)
        return shaped(stream.view(-1).index_select(0, self.sources.view(-1)), self.ids.shape)

    @torch._disable_dynamo
    def sets(self, kept: Any, input_ids: Any, logits: Any) -> KeptSets:
        """From a set for each token of `input_ids`, or for each one in the mask, to one for each row."""
        require_sets(kept)
        kept, tokens = kept.to(self.ids.device), input_ids.numel()
        numbers = torch.arange(tokens, device=self.ids.device).view(input_ids.shape)
        mask = self._switched_on()
        split = tokens != self.ids.numel()  # a DTensor, whose other sequences' masks are not known here
        if len(kept) == tokens and split:
            whole = type(input_ids).from_local(numbers, input_ids.device_mesh)
            numbers = whole.redistribute(placements=_by_batch(input_ids, logits)).to_local()
        elif len(kept) != tokens:
            if len(kept) != (masked := tokens if split else int(mask.sum())):
                raise ValueError(
                    f"kept has {len(kept):,} sets. Give one for each of the {tokens:,} tokens in input_ids"
                    f"{'' if masked == tokens else f', or for each of the {masked:,} in token_mask'}, in "
                    "row-major order and with no shift: the set that the token was drawn from."
                )
            numbers = mask.flatten().cumsum(0) - 1
        empty = assemble(kept.ids[:0], kept.offsets.new_zeros(1))
        return KeptSets.cat([kept, empty])[self.take(numbers.view(mask.shape), len(kept)).flatten()]

    def history(self) -> History:
        """What precedes each row's target. Each run of the mask is the output of one request."""
        shape = self.ids.shape
        places = torch.arange(shape.numel(), device=self.ids.device).view(shape)
        starts = places[:, :1].expand(shape)
        if self.bounds is not None and self.sources is None:
            bounds = self.bounds.long().clamp(0, self.total)
            starts = bounds[torch.bucketize(places, bounds[1:-1], right=True)].minimum(places)
        runs = (places + 1).masked_fill(self._switched_on(), 0).cummax(1).values.maximum(starts)
        return History(self.ids.flatten(), *(self.take(each, 0) for each in (starts, runs, places)))

    def _switched_on(self) -> Tensor:
        return torch.ones_like(self.ids, dtype=torch.bool) if self.mask is None else self.mask.bool()

    def must_match(self) -> dict[str, Tensor | None]:
        """What all ranks must agree on."""
        mask = self._switched_on() if self.wanted is None else self.wanted
        return {"input_ids": self.ids, "token_mask": mask, "cu_seqlens": self.bounds, "seq_index": self.order}

    def verify(self) -> None:
        """Raises for a bad value in token_mask, seq_index or cu_seqlens. It waits for the device."""
        mask, order, bounds = self.mask, self.order, self.bounds
        if mask is not None and bool((mask != mask.bool()).any()):
            raise ValueError(
                "token_mask holds values other than 0 and 1. Apply weights to the result instead."
            )
        if order is not None and bool(_misplaced(order).any()):
            raise ValueError(
                f"seq_index is {abridged(order)}. It must hold each position from 0 to {len(order) - 1} "
                "once: those of all ranks' rows, in rank order."
            )
        if bounds is None:
            return
        self.verify_bounds(bounds.tolist())
        if mask is not None and self.wanted is not None:
            for row, column in mask.ne(self.wanted).nonzero()[:1].tolist():
                raise ValueError(
                    f"token_mask is on at [{row}, {column}], but cu_seqlens gives that sequence only "
                    f"{int(bounds.diff()[row])} rows. Pass the boundaries that this batch was packed with."
                )

    def verify_bounds(self, bounds: list[int]) -> None:
        """From the host's copy of cu_seqlens."""
        given = self.bounds if self.given_bounds is None else self.given_bounds
        assert given is not None
        lengths = [end - start for start, end in itertools.pairwise(bounds)]
        if not lengths or bounds[0] != 0 or bounds[-1] != self.total or min(lengths) < 0:
            raise ValueError(
                f"cu_seqlens is {abridged(given)}. It must rise from 0 to {self.total}, the number of "
                "packed rows over all context-parallel ranks. Pass the padded boundaries."
            )
        if any(length % self.multiple for length in lengths):
            raise ValueError(
                f"cu_seqlens is {abridged(given)}, but the zigzag layout cuts each sequence in "
                f"{self.multiple} equal pieces. Pad each to a multiple of {self.multiple}, and pass the "
                "padded boundaries."
            )


def context_group(cp_group: Any, logits: Any) -> dist.ProcessGroup | None:
    """The ranks that share the sequences, if there are several. A DTensor split along them brings its own."""
    if dims := _sequence_dims(logits):
        return logits.device_mesh.get_group(dims[0])
    return checked_group("cp_group", cp_group, "cp")


def align(
    logits: Any,
    input_ids: Any,
    token_mask: Any = None,
    cu_seqlens: Any = None,
    cp_group: Any = None,
    seq_index: Any = None,
    check: bool = True,
) -> Alignment:
    """Matches rows to tokens. The arguments are `compute_logprobs`'s; only the logits' layout matters.

    With `check`, pass the result to the call as `Arguments.rows`, which checks the tensors' values.
    """
    # First, since gathering a DTensor is a collective that no rank may miss.
    ids, mask = _whole_sequences(input_ids, logits), _whole_sequences(token_mask, logits)
    order = seq_index.full_tensor() if is_dtensor(seq_index) else seq_index

    if not isinstance(logits, Tensor) or logits.dim() != 3 or logits.is_nested:
        raise ValueError(
            f"logits is {describe(logits)}. It must be [batch, sequence, vocabulary], with a batch of 1 if "
            "the sequences are packed."
        )
    group, device = context_group(cp_group, logits), logits.device
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    batch, count = (logits.to_local() if is_dtensor(logits) else logits).shape[:2]
    ids = _integers("input_ids", ids, 2, device)
    mask = None if mask is None else _mask(mask, ids)
    order = None if order is None else _integers("seq_index", order, 1, device)
    bounds = None if cu_seqlens is None else _integers("cu_seqlens", cu_seqlens, 1, device, keep=torch.int32)
    invalid_masks = [_misplaced(order)] if check and order is not None else []
    if _sequence_dims(logits):
        _require_own_group(cp_group, logits)
        order = torch.arange(logits.shape[1], device=device) if order is None else order
    ids = _in_sequence_order("input_ids", ids, input_ids, order, ranks)
    mask = None if mask is None else _in_sequence_order("token_mask", mask, token_mask, order, ranks)

    zigzag = order is None and ranks > 1
    total, multiple = count * ranks if order is None else len(order), 2 * ranks if zigzag else 1
    rows = Alignment(ids, mask, bounds, order, group, total, multiple, invalid_masks=invalid_masks)
    if bounds is None:
        _require_unpacked(ids, batch, count, total, multiple)
    else:
        _require_packed(rows, bounds, batch)

    if bounds is not None and ids.shape != (1, total):
        rows.wanted, rows.sources = _pack(ids, mask, bounds, total, check)
    elif mask is not None:
        rows.wanted = mask.bool()
    if check and mask is not None and rows.wanted is not None and rows.wanted is not mask:
        invalid_masks.append(mask != rows.wanted)
    if zigzag:
        bounds = torch.arange(2, device=device) * total if bounds is None else bounds.long()
        rows.positions = _zigzag(bounds, count, rank, ranks).clamp(0, total - 1)
    elif order is not None:
        rows.positions = _chunk(order, count, rank, ranks).clamp(0, total - 1)
    return rows


def like_ids(results: Results, input_ids: Any, logits: Any) -> Results:
    """Results for whole sequences, as DTensors placed like `input_ids`."""
    mesh, placements, shape = input_ids.device_mesh, _by_batch(input_ids, logits), input_ids.shape

    def placed(local: Tensor) -> Tensor:
        whole = type(input_ids).from_local(local, mesh, placements, shape=shape, stride=(shape[1], 1))
        return moved(whole, input_ids.placements)

    return results.map(placed)


def _pack(ids: Tensor, mask: Tensor | None, bounds: Tensor, total: int, check: bool) -> tuple[Tensor, Tensor]:
    """For right-padded ids: which tokens are wanted, and the row of the stream that predicts each.

    Other tokens point at rows that are never scored: a sequence's first token at the previous sequence's
    last row, and an unwanted token at the stream's last row.
    """
    length = ids.shape[1]
    if check and not torch.compiler.is_compiling():  # A CUDA graph's capture must not fill the cache.
        steps = _steps(length.bit_length(), ids.device)[: length + 1]
    else:
        steps = torch.arange(-1, length, device=ids.device)
    places = bounds[:-1, None] + steps
    wanted = places[:, 1:] < bounds[1:, None]
    wanted = wanted if mask is None else wanted.logical_and_(mask)
    return wanted, places[:, :-1].where(wanted, steps[0]).remainder_(max(total, 1))


@functools.cache
def _steps(bits: int, device: torch.device) -> Tensor:
    # Hidden from dispatch modes: selective checkpointing expects the same operations when it recomputes.
    with _disable_current_modes():
        return torch.arange(-1, 1 << bits, device=device)


def _misplaced(order: Tensor) -> Tensor:
    return order.sort().values != torch.arange(len(order), device=order.device)


def _zigzag(bounds: Tensor, count: int, rank: int, ranks: int) -> Tensor:
    """Each sequence is cut in 2 x ranks pieces. A rank has the rank-th from the front and from the back."""
    row = torch.arange(count, device=bounds.device)
    sequence = torch.bucketize(row, bounds[1:-1] // ranks, right=True)
    start, end = bounds[sequence], bounds[sequence + 1]
    piece, offset = (end - start) // (2 * ranks), row - start // ranks
    return torch.where(offset < piece, start + rank * piece, end - (rank + 2) * piece) + offset


def _chunk(order: Tensor, count: int, rank: int, ranks: int) -> Tensor:
    size = -(-len(order) // ranks)
    mine = order[rank * size : (rank + 1) * size]
    if len(mine) != count:
        raise ValueError(
            f"seq_index has {len(order)} positions, which gives {len(mine)} to this rank of {ranks}, but its "
            f"logits have {count} rows. Pass all ranks' positions, in rank order, and their group."
        )
    return mine


def _sequence_dims(value: Any) -> list[int]:
    """The mesh dimensions over which a DTensor is split along its second dimension."""
    if not is_dtensor(value) or value.dim() < 2:
        return []
    split = [getattr(placement, "dim", None) in (1, 1 - value.dim()) for placement in value.placements]
    return [dim for dim in range(len(split)) if split[dim] and value.device_mesh.size(dim) > 1]


def _by_batch(value: Any, logits: Any) -> list[Any]:
    """Placements for a [B, S] DTensor that give each rank the whole of its own sequences."""
    from torch.distributed.tensor import Replicate

    model = logits if is_dtensor(logits) and logits.device_mesh == value.device_mesh else value
    return [placement if placement.is_shard(0) else Replicate() for placement in model.placements]


def _whole_sequences(value: Any, logits: Any) -> Any:
    return value.redistribute(placements=_by_batch(value, logits)).to_local() if is_dtensor(value) else value


def _in_sequence_order(name: str, whole: Tensor, given: Any, order: Tensor | None, ranks: int) -> Tensor:
    """Undoes `seq_index` for a DTensor that is split along the sequence, and so ordered like the logits."""
    if not _sequence_dims(given) or (order is None and ranks == 1):
        return whole
    if order is None or len(order) != whole.shape[1]:
        raise ValueError(
            f"{name} is a DTensor split along its {whole.shape[1]} positions, so it needs a seq_index of "
            "that length to give their order. Pass one, or whole sequences in a plain tensor."
        )
    return whole[:, order.argsort()]


def _integers(name: str, value: Any, dims: int, device: torch.device, keep: Any = None) -> Tensor:
    if not isinstance(value, Tensor) or not is_integer(value.dtype) or value.dim() != dims:
        raise ValueError(f"{name} is {describe(value)}. It must be a {dims}-dimensional integer tensor.")
    return value.to(device, keep if value.dtype == keep else torch.int64).contiguous()


def _mask(mask: Any, ids: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise ValueError(
            f"token_mask is {describe(mask)}. It must be shaped like input_ids, {tuple(ids.shape)}, with no "
            "shift: 1 at each token that was sampled."
        )
    unsigned = is_integer(mask.dtype) and not mask.dtype.is_signed  # torch can't compare most to bools
    return mask.to(ids.device, torch.int64 if unsigned else mask.dtype)


def _require_own_group(cp_group: Any, logits: Any) -> None:
    from torch.distributed.tensor import Shard

    dims = _sequence_dims(logits)
    if len(dims) > 1 or type(logits.placements[dims[0]]) is not Shard:
        raise ValueError(
            f"The logits are {logits.placements}, which splits the sequence over more than one mesh "
            "dimension. Redistribute them so that a single one has Shard(1)."
        )
    if cp_group is not None:
        raise ValueError(
            "cp_group was given, but the logits are a DTensor split along the sequence, which brings its "
            "own. Pass none, and pass seq_index if the rows are not in sequence order."
        )


def _require_unpacked(ids: Tensor, batch: int, count: int, total: int, multiple: int) -> None:
    if (batch, total) != (len(ids), -(-ids.shape[1] // multiple) * multiple):
        shared = "" if total == count else f", of {total} over the context-parallel ranks"
        padded = "" if multiple == 1 else f", padded to a multiple of {multiple}"
        raise ValueError(
            f"input_ids has the shape {tuple(ids.shape)}, but this rank's logits have {batch} x {count} "
            f"rows{shared}. There must be a row for each token{padded}. Pass whole sequences with no shift, "
            "cu_seqlens if they are packed, and cp_group if they are split over ranks."
        )


def _require_packed(rows: Alignment, bounds: Tensor, batch: int) -> None:
    ids, total, sequences = rows.ids, rows.total, bounds.shape[0] - 1
    if batch != 1:
        raise ValueError(f"The logits have a batch of {batch}. With cu_seqlens they must be packed into one.")
    if sequences < 1 or (ids.shape[0] != sequences and ids.shape != (1, total)):
        rows.verify()  # A bad cu_seqlens is the likelier cause.
        raise ValueError(
            f"input_ids has the shape {tuple(ids.shape)}, but cu_seqlens has {sequences} sequences of "
            f"{total} tokens in all. Pass them packed, as (1, {total}), or a right-padded row for each."
        )
