"""Which token each of a rank's rows predicts: the shift, packing and context parallelism.

Only ids and per-token results move. The rows stay where they are, and are never read here.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .arguments import require_sets
from .dtensor import is_dtensor, moved
from .edits import History
from .kept import KeptSets
from .result import TokenLogprobs, shaped
from .sampling import IGNORE_INDEX, is_integer
from .validation import abridged, describe


@dataclasses.dataclass(frozen=True)
class Alignment:
    """Where this rank's rows lie in the batch. A place is an index into the flattened `ids`."""

    ids: Tensor  # int64 [B, S], in sequence order
    mask: Tensor  # bool [B, S]: the tokens that were asked for
    places: Tensor  # shaped like the rows: each one's target, or B * S if the row isn't scored
    starts: Tensor  # shaped like the rows: the first token of each one's sequence
    group: dist.ProcessGroup | None  # the context-parallel ranks, if there are several
    facts: dict[str, Any]  # what all ranks must agree on

    @property
    def scored(self) -> Tensor:
        return self.places < self.ids.numel()

    @property
    def targets(self) -> Tensor:
        return self.take(self.ids, IGNORE_INDEX)

    def take(self, values: Tensor, fill: int) -> Tensor:
        """From a value for each token to one for each row: its target's, or `fill` if it has none."""
        return torch.cat([values.flatten(), values.new_full((1,), fill)])[self.places]

    @torch._disable_dynamo
    def sets(self, kept: Any, input_ids: Any, logits: Any) -> KeptSets:
        """From a set for each token of `input_ids`, or for each one in the mask, to one for each row."""
        require_sets(kept)
        kept, tokens = kept.to(self.ids.device), input_ids.numel()
        numbers = torch.arange(tokens, device=self.ids.device).view(input_ids.shape)
        split = tokens != self.ids.numel()  # a DTensor, whose other sequences' masks are not known here
        if len(kept) == tokens and split:
            whole = type(input_ids).from_local(numbers, input_ids.device_mesh)
            numbers = whole.redistribute(placements=_by_batch(input_ids, logits)).to_local()
        elif len(kept) != tokens:
            if len(kept) != (masked := tokens if split else int(self.mask.sum())):
                raise ValueError(
                    f"kept has {len(kept):,} sets. Give one for each of the {tokens:,} tokens in input_ids"
                    f"{'' if masked == tokens else f', or for each of the {masked:,} in token_mask'}, in "
                    "row-major order and with no shift: the set that the token was drawn from."
                )
            numbers = self.mask.flatten().cumsum(0) - 1
        empty = KeptSets.from_lists([[]]).to(kept.device)
        return KeptSets.cat([kept, empty])[self.take(numbers, len(kept)).flatten()]

    def history(self) -> History:
        """What precedes each row's target. Each run of the mask is the output of one request."""
        after = torch.arange(1, self.ids.numel() + 1, device=self.ids.device)
        runs = after.masked_fill(self.mask.flatten(), 0).cummax(0).values
        return History(self.ids.flatten(), self.starts, self.take(runs, 0).maximum(self.starts), self.places)

    def only(self, rows: tuple[Tensor, ...]) -> Alignment:
        return dataclasses.replace(self, places=self.places[rows], starts=self.starts[rows])

    def restore(self, result: TokenLogprobs) -> TokenLogprobs:
        """From results for the rows to [B, S], the same on every rank.

        Context parallelism takes one all-reduce. Backward takes this rank's slice, with no collective.
        """
        fields = {name: value for name, value in vars(result).items() if value is not None}
        fields["in_support"] = ~result.in_support  # so that an unscored token is 0 in every field
        fields = {name: self._place(value) for name, value in fields.items()}
        if self.group is not None:
            total = torch.stack([value.detach().to(result.logprobs.dtype) for value in fields.values()])
            dist.all_reduce(total, group=self.group)
            mine = self._place(self.scored)
            for name, everyones in zip(list(fields), total, strict=True):
                fields[name] = fields[name].where(mine, everyones.to(fields[name].dtype))
        return TokenLogprobs(**{**fields, "in_support": ~fields["in_support"]})

    def _place(self, values: Tensor) -> Tensor:
        flat = values.new_zeros(self.ids.numel() + 1).scatter(0, self.places.flatten(), values.flatten())
        return shaped(flat[:-1], self.ids.shape)


def context_group(cp_group: Any, logits: Any) -> dist.ProcessGroup | None:
    """The ranks that share the sequences, if there are several. A DTensor split along them brings its own."""
    if dims := _sequence_dims(logits):
        return logits.device_mesh.get_group(dims[0])
    if cp_group is not None and not isinstance(cp_group, dist.ProcessGroup):
        raise ValueError(
            f"cp_group is {cp_group!r}. It must be None or a ProcessGroup that this rank belongs to, such as "
            "mesh.get_group('cp')."
        )
    return cp_group if cp_group is not None and cp_group.size() > 1 else None


def align(
    logits: Any,
    input_ids: Any,
    *,
    token_mask: Any = None,
    cu_seqlens: Any = None,
    cp_group: Any = None,
    seq_index: Any = None,
    check: bool = True,
) -> Alignment:
    """Matches rows to tokens. The arguments are `compute_logprobs`'s; only the logits' layout matters."""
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
    batch, count = (logits.to_local() if is_dtensor(logits) else logits).shape[:2]  # type: ignore[attr-defined]
    ids = _integers("input_ids", ids, 2, device)
    mask = _mask(mask, ids, check)
    order = None if order is None else _permutation(order, device, check)
    if _sequence_dims(logits):
        _require_own_group(cp_group, logits)
        order = torch.arange(logits.shape[1], device=device) if order is None else order
    ids = _in_sequence_order("input_ids", ids, input_ids, order, ranks)
    mask = _in_sequence_order("token_mask", mask, token_mask, order, ranks)

    # The ranks share a stream of `total` rows, which `bounds` cuts into sequences.
    zigzag = order is None and ranks > 1
    total, multiple = count * ranks if order is None else len(order), 2 * ranks if zigzag else 1
    if cu_seqlens is None:
        _require_unpacked(ids, batch, count, total, multiple)
        bounds = torch.arange(2, device=device) * total
    else:
        bounds = _integers("cu_seqlens", cu_seqlens, 1, device)
        _require_packed(ids, mask if token_mask is not None else None, bounds, batch, total, multiple, check)
    positions = _zigzag(bounds, count, rank, ranks) if zigzag else _chunk(order, count, rank, ranks, device)

    sequence = torch.bucketize(positions, bounds[1:-1], right=True)
    steps = positions - bounds[sequence] + 1  # each target's index in its sequence
    exists = (steps < bounds.diff()[sequence]) & (steps < ids.shape[1])
    if cu_seqlens is None:
        starts = torch.arange(batch, device=device)[:, None].expand(batch, count) * ids.shape[1]
    else:
        starts = (sequence * ids.shape[1] if len(ids) == len(bounds) - 1 else bounds[sequence])[None]
    facts = {"input_ids": ids, "token_mask": mask, "cu_seqlens": bounds, "seq_index": order}
    every = Alignment(ids, mask, (starts + steps).where(exists, ids.numel()), starts, group, facts)
    return dataclasses.replace(every, places=every.places.where(every.take(mask, False), ids.numel()))


def like_ids(result: TokenLogprobs, input_ids: Any, logits: Any) -> TokenLogprobs:
    """Results for whole sequences, as DTensors placed like `input_ids`."""
    mesh, placements, shape = input_ids.device_mesh, _by_batch(input_ids, logits), input_ids.shape

    def placed(local: Tensor) -> Tensor:
        whole = type(input_ids).from_local(local, mesh, placements, shape=shape, stride=(shape[1], 1))
        return moved(whole, input_ids.placements)

    return TokenLogprobs(**{name: placed(value) for name, value in vars(result).items() if value is not None})


def _zigzag(bounds: Tensor, count: int, rank: int, ranks: int) -> Tensor:
    """Each sequence is cut in 2 x ranks pieces. A rank has the rank-th from the front and from the back."""
    row = torch.arange(count, device=bounds.device)
    sequence = torch.bucketize(row, bounds[1:-1] // ranks, right=True)
    start, end = bounds[sequence], bounds[sequence + 1]
    piece, offset = (end - start) // (2 * ranks), row - start // ranks
    return torch.where(offset < piece, start + rank * piece, end - (rank + 2) * piece) + offset


def _chunk(order: Tensor | None, count: int, rank: int, ranks: int, device: torch.device) -> Tensor:
    if order is None:
        return torch.arange(count, device=device)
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
    """A DTensor that is split along the sequence is in the order of the logits' rows."""
    if not _sequence_dims(given) or (order is None and ranks == 1):
        return whole
    if order is None or len(order) != whole.shape[1]:
        raise ValueError(
            f"{name} is a DTensor split along its {whole.shape[1]} positions, so it needs a seq_index of "
            "that length to give their order. Pass one, or whole sequences in a plain tensor."
        )
    return whole[:, order.argsort()]


def _integers(name: str, value: Any, dims: int, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor) or not is_integer(value.dtype) or value.dim() != dims:
        raise ValueError(f"{name} is {describe(value)}. It must be a {dims}-dimensional integer tensor.")
    return value.to(device, torch.int64).contiguous()


def _mask(mask: Any, ids: Tensor, check: bool) -> Tensor:
    if mask is None:
        return torch.ones_like(ids, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise ValueError(
            f"token_mask is {describe(mask)}. It must be shaped like input_ids, {tuple(ids.shape)}, with no "
            "shift: 1 at each token that was sampled."
        )
    if check and mask.dtype != torch.bool and not bool(((mask == 0) | (mask == 1)).all()):
        raise ValueError("token_mask holds values other than 0 and 1. Apply weights to the result instead.")
    return mask.to(ids.device, torch.bool)


def _permutation(order: Any, device: torch.device, check: bool) -> Tensor:
    order = _integers("seq_index", order, 1, device)
    if check and not torch.equal(order.sort().values, torch.arange(len(order), device=device)):
        raise ValueError(
            f"seq_index is {abridged(order)}. It must hold each position from 0 to {len(order) - 1} once: "
            "those of all ranks' rows, in rank order."
        )
    return order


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


def _require_packed(
    ids: Tensor, mask: Tensor | None, bounds: Tensor, batch: int, total: int, multiple: int, check: bool
) -> None:
    sequences, lengths = len(bounds) - 1, bounds.diff()
    if batch != 1:
        raise ValueError(f"The logits have a batch of {batch}. With cu_seqlens they must be packed into one.")
    if sequences < 1 or (check and (bounds[0] != 0 or bounds[-1] != total or bool((lengths < 0).any()))):
        raise ValueError(
            f"cu_seqlens is {abridged(bounds)}. It must rise from 0 to {total}, the number of packed rows "
            "over all context-parallel ranks. Pass the padded boundaries."
        )
    if check and bool((lengths % multiple).any()):
        raise ValueError(
            f"cu_seqlens is {abridged(bounds)}, but the zigzag layout cuts each sequence in {multiple} equal "
            f"pieces. Pad each to a multiple of {multiple}, and pass the padded boundaries."
        )
    if len(ids) != sequences and ids.shape != (1, total):
        raise ValueError(
            f"input_ids has the shape {tuple(ids.shape)}, but cu_seqlens has {sequences} sequences of "
            f"{total} tokens in all. Pass them packed, as (1, {total}), or a right-padded row for each."
        )
    if check and mask is not None and len(ids) == sequences:
        beyond = mask & (torch.arange(ids.shape[1], device=ids.device) >= lengths[:, None])
        for row, column in beyond.nonzero()[:1].tolist():
            raise ValueError(
                f"token_mask is on at [{row}, {column}], but cu_seqlens gives that sequence only "
                f"{int(lengths[row])} rows. Pass the boundaries that this batch was packed with."
            )
