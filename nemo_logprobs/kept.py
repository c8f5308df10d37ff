"""The ids that a sampler's filters kept in each row, and the formats in which trainers hold them."""

from __future__ import annotations

import array
import base64
import itertools
import math
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import torch
import torch.distributed as dist
from torch import Tensor

from .sampling import IGNORE_INDEX, MAX_VOCAB, is_integer

FORMAT_VERSION = 1  # of a pickle

NO_TOKEN = -1
"""Fills the unused places of a table of ids."""


class KeptSets:
    """A set of token ids for each row, in row-major order. An empty set means "recompute this row's".

    Make one with a `from_` method. Each copies its input, and keeps the ids' order and repeats.

    Malformed input raises a ValueError at once in a single process. With several ranks the error is stored,
    through indexing, `cat`, `to` and pickling, until the sets are read. A call then raises it on all ranks.
    """

    _parts: tuple[Tensor, Tensor] | str  # the ids and the offsets, or what was wrong with them

    def __init__(self) -> None:
        """No rows."""
        self._parts = torch.zeros(0, dtype=torch.int32), torch.zeros(1, dtype=torch.int64)

    @classmethod
    def from_lists(cls, lists: Iterable[Sequence[int] | Tensor | None]) -> KeptSets:
        """From a list of ids for each row, as vLLM and SGLang return. None is an empty set."""
        return _checked(_from_lists, lists)

    @classmethod
    def from_padded(cls, ids: Tensor | Sequence[Any]) -> KeptSets:
        """From [..., K] ids, padded with -1, as TRL has."""
        return _checked(_from_padded, ids)

    @classmethod
    def from_offsets(
        cls, ids: Tensor | Sequence[int] | str, offsets: Tensor | Sequence[int] | str
    ) -> KeptSets:
        """Row i has ids[offsets[i]:offsets[i + 1]]. Each may be base64 of int32, as slime's are."""
        return _checked(_from_offsets, ids, offsets)

    @classmethod
    def from_counts(cls, ids: Tensor | Sequence[int] | str, counts: Tensor | Sequence[Any] | str) -> KeptSets:
        """Each row has the next counts[i] ids, as in prime-rl. `counts` may be shaped like the rows."""
        return _checked(_from_counts, ids, counts)

    @classmethod
    def cat(cls, parts: Iterable[KeptSets]) -> KeptSets:
        """The rows of each part in turn."""
        parts = list(parts) or [KeptSets()]
        for part in parts:
            if isinstance(part, KeptSets) and isinstance(part._parts, str):
                return part
        if not all(isinstance(part, KeptSets) for part in parts) or len({p.device for p in parts}) > 1:
            raise ValueError(f"The parts are {reprlib.repr(parts)}. They must be KeptSets on one device.")
        return assemble(torch.cat([p.ids for p in parts]), torch.cat([p.counts for p in parts]))

    @property
    def ids(self) -> Tensor:
        """int32: all the sets, end to end."""
        return self._tensors()[0]

    @property
    def offsets(self) -> Tensor:
        """int64 [rows + 1]: where each set starts in `ids`, and where the last one ends."""
        return self._tensors()[1]

    @property
    def counts(self) -> Tensor:
        """int64 [rows]: how many ids each set lists."""
        return self.offsets.diff()

    @property
    def device(self) -> torch.device:
        return self.ids.device

    def to_lists(self) -> list[list[int]]:
        ids = self.ids.tolist()
        return [ids[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> KeptSets:
        if isinstance(self._parts, str):
            return self
        if not isinstance(device, torch.device | str | int):
            raise ValueError(f"device is {device!r}. It must be a device, such as 'cuda'.")
        ids, offsets = (part.to(device, non_blocking=non_blocking) for part in self._parts)
        return from_parts((ids, offsets))

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    @overload
    def __getitem__(self, rows: int) -> Tensor: ...
    @overload
    def __getitem__(self, rows: slice | Tensor | Sequence[int]) -> KeptSets: ...
    def __getitem__(self, rows: Any) -> Any:
        """One row's ids, or the sets of a slice, of row numbers, or of a bool mask shaped like the rows."""
        if isinstance(self._parts, str) and not isinstance(rows, int):
            return self
        if isinstance(rows, tuple):
            raise IndexError("KeptSets has one dimension. For [B, S] rows, index it with a [B, S] bool mask.")
        rows = range(len(self))[rows] if isinstance(rows, slice) else rows
        rows = torch.as_tensor(rows, device=self.device)
        if rows.dtype != torch.bool and rows.dim() > 1:
            raise IndexError(
                f"The index is {rows.dtype} of shape {tuple(rows.shape)}. Flatten it if it holds row "
                "numbers, or pass index.bool() if it is a mask."
            )
        rows = rows.flatten() if rows.dtype == torch.bool else rows if rows.numel() else rows.long()
        if not rows.dim():
            return self.ids[self.offsets[:-1][rows] : self.offsets[1:][rows]]
        return gather(self, rows)

    def __eq__(self, other: object) -> bool:
        """The same ids in the same order, on any device."""
        if not isinstance(other, KeptSets):
            return NotImplemented
        return all(map(torch.equal, self._tensors(), other.to(self.device)._tensors()))

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._parts, str):  # so that a broadcast ends, and the call raises on every rank
            return {"format_version": FORMAT_VERSION, "problem": self._parts}
        return {"format_version": FORMAT_VERSION, "ids": self.ids, "offsets": self.offsets}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"These KeptSets have format version {version}. Upgrade nemo-logprobs to read them."
            )
        self._parts = state.get("problem") or (state["ids"], state["offsets"])

    def __repr__(self) -> str:
        if isinstance(self._parts, str):
            return f"<malformed KeptSets: {self._parts}>"
        return f"<KeptSets: {len(self):,} rows, {len(self.ids):,} ids, on {self.device}>"

    def _tensors(self) -> tuple[Tensor, Tensor]:
        if isinstance(self._parts, str):
            raise ValueError(self._parts)
        return self._parts


def gather(kept: KeptSets, rows: Tensor | slice, size: int | None = None) -> KeptSets:
    """The sets of some rows. Given `size`, their total number of ids, it doesn't wait for the device."""
    starts = kept.offsets[:-1][rows]
    counts = kept.offsets[1:][rows] - starts
    skipped = (starts - (counts.cumsum(0) - counts)).repeat_interleave(counts, output_size=size)
    return assemble(kept.ids[skipped + torch.arange(len(skipped), device=skipped.device)], counts)


def assemble(ids: Tensor, counts: Tensor) -> KeptSets:
    """From each row's count of ids, with no validation."""
    return from_parts((ids.int(), torch.nn.functional.pad(counts.cumsum(0), (1, 0))))


def rows_of(kept: KeptSets) -> Tensor:
    """The row of each of `kept.ids`."""
    return torch.repeat_interleave(kept.counts, output_size=len(kept.ids))


def lacks_set(kept: KeptSets, targets: Tensor) -> Tensor:
    """Which rows are scored but have an empty set, and so need a search."""
    return (kept.counts == 0) & (targets != IGNORE_INDEX)


def abridged(values: Tensor) -> str:
    """A flat tensor's values, without the middle if there are many."""
    items = values.tolist() if len(values) <= 12 else [*values[:6].tolist(), "...", *values[-5:].tolist()]
    return f"[{', '.join(map(str, items))}]"


def from_parts(parts: tuple[Tensor, Tensor] | str) -> KeptSets:
    """From the ids and the offsets, or from an error's message."""
    kept = object.__new__(KeptSets)
    kept._parts = parts
    return kept


def _checked(convert: Callable[..., tuple[Tensor, Tensor]], *given: Any) -> KeptSets:
    try:
        ids, counts = convert(*given)
        for extreme in torch.stack(ids.aminmax()).tolist() if len(ids) else ():
            if not 0 <= extreme < MAX_VOCAB:
                raise ValueError(
                    f"The kept sets hold the id {extreme}, which is outside any vocabulary: ids run from 0 "
                    f"to at most {MAX_VOCAB - 1:,}. Only from_padded takes padding, which is {NO_TOKEN}."
                )
    except ValueError as error:
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            return from_parts(str(error))
        raise
    return assemble(ids, counts.to(ids.device))


def _from_lists(lists: Any) -> tuple[Tensor, Tensor]:
    try:
        sets: list[Any] = [
            [] if ids is None else ids.tolist() if hasattr(ids, "tolist") else ids for ids in lists
        ]
        counts = torch.tensor([len(ids) for ids in sets], dtype=torch.int64, device="cpu")
        if any(isinstance(first, bool) for ids in sets for first in itertools.islice(ids, 1)):
            raise TypeError("they are a mask")
        if any(isinstance(ids, bytes | bytearray) for ids in sets):
            raise TypeError("they are bytes")
        ids = array.array("q", itertools.chain.from_iterable(sets))
    except (TypeError, OverflowError) as error:
        raise ValueError(
            f"The kept sets are {reprlib.repr(lists)} ({error}). They must be one list of integer ids for "
            "each row. Join the lists of several sequences end to end."
        ) from None
    return torch.frombuffer(ids, dtype=torch.int64) if ids else counts[:0], counts


def _from_padded(ids: Any) -> tuple[Tensor, Tensor]:
    table = _integers("ids", ids)
    if table.dim() < 2:
        raise ValueError(f"The kept sets' padded ids have the shape {tuple(table.shape)}. Pass [rows..., K].")
    used = table != NO_TOKEN
    return table[used], used.reshape(math.prod(table.shape[:-1]), table.shape[-1]).sum(1)


def _from_offsets(ids: Any, offsets: Any) -> tuple[Tensor, Tensor]:
    ids, offsets = _flat("ids", ids), _flat("offsets", offsets)
    remedy = f"They must rise from 0 to {len(ids)}, the number of ids, with one more than there are rows."
    for row in (offsets.diff() < 0).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"The kept sets' offsets fall from {int(offsets[row])} to {int(offsets[row + 1])} at row {row}. "
            + remedy
        )
    if not len(offsets) or offsets[0] != 0 or offsets[-1] != len(ids):
        raise ValueError(f"The kept sets' offsets are {abridged(offsets)}. {remedy}")
    return ids, offsets.diff()


def _from_counts(ids: Any, counts: Any) -> tuple[Tensor, Tensor]:
    ids, counts = _flat("ids", ids), _integers("counts", counts).flatten()
    if bool(((counts < 0) | (counts > len(ids))).any()) or counts.sum() != len(ids):
        raise ValueError(
            f"The kept sets' counts are {abridged(counts)}, with the sum {int(counts.sum())}. None may be "
            f"negative, and they must add up to {len(ids)}, the number of ids."
        )
    return ids, counts


def _flat(name: str, value: Any) -> Tensor:
    if (tensor := _integers(name, value)).dim() != 1:
        raise ValueError(f"The kept sets' {name} have the shape {tuple(tensor.shape)}. Pass one flat list.")
    return tensor


def _integers(name: str, value: Any) -> Tensor:
    """As int64, from a tensor, an array, nested lists, or base64 of little-endian int32."""
    try:
        if isinstance(value, str | bytes):
            text = value.encode() if isinstance(value, str) else value
            data = bytearray(base64.b64decode(b"".join(text.split()), validate=True))
            value = torch.frombuffer(data, dtype=torch.int32) if data else []
        tensor = value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")
        if tensor.numel() and not is_integer(tensor.dtype):
            raise TypeError(f"they are {tensor.dtype}")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"The kept sets' {name} can't be read ({error}). Pass integers, as a tensor, an array, a list, "
            "or base64 of int32."
        ) from None
    return tensor.long()
