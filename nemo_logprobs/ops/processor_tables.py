"""Builds the tables that the logits processors' kernels read (a `Processors`), with no wait for the device.

Tables that depend only on the config are made once. Those that depend on the batch take one sort of its ids.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..edits import Edits, History
from ..kernels.edits import Processors
from ..kernels.keys import FORMATS
from ..sampling import MAX_VOCAB

STRIDE = 2 * MAX_VOCAB  # packs a pair into one sort key: number * STRIDE + id


class Place(NamedTuple):
    """The shard of logits that the tables are for."""

    start: int  # the first column's id
    width: int
    dtype: torch.dtype
    device: torch.device
    divided_by: float  # the temperature that they were already divided by


class Prepared:
    """The logits processors for one shard, with ids turned into its column numbers.

    Masks keep the logits' dtype. A bias or a penalty needs float32 or better, as in vLLM V1.

    The bad words are a trie, which is walked back from a row's last token. Node i + 1 is reached by the edge
    `edges[i]`, which is its parent * STRIDE + a token. It masks the slice `spans[i + 1]` of `masked`.
    """

    def __init__(self, edits: Edits, place: Place) -> None:
        self.edits, self.place, real = edits, place, FORMATS[place.dtype].compute
        self.bias_last = edits.order == "sglang"
        self.counts = (edits.presence_penalty, edits.frequency_penalty) != (0, 0)
        self.penalises = self.counts or edits.repetition_penalty != 1
        self.counts |= self.bias_last
        self.dtype = real if self.penalises or any(bias for _, bias in edits.logit_bias) else place.dtype
        self.repetition = torch.full((1,), float(edits.repetition_penalty), dtype=real, device=place.device)

        bias = [0.0 if edits.allowed_token_ids is None else -math.inf] * place.width
        for column in self._columns(edits.allowed_token_ids or ()):
            bias[column] = 0.0
        for token, value in edits.logit_bias:
            for column in self._columns([token]):
                bias[column] += value / place.divided_by
        for column in self._columns(word[0] for word in edits.bad_words if len(word) == 1):
            bias[column] = -math.inf
        self.bias = self._send(bias, real)

        masked = self._columns(edits.stop_token_ids if edits.min_tokens else ())
        self.stops, self.depth = len(masked), 0
        edges, spans = [], [(0, 0)]
        level = [(0, word) for word in edits.bad_words if len(word) > 1 and self._columns(word[-1:])]
        while level:
            self.depth += 1
            children: dict[int, list[tuple[int, ...]]] = {}
            for node, word in level:
                children.setdefault(node * STRIDE + int(word[-1 - self.depth]), []).append(word)
            level = []
            for edge, words in sorted(children.items()):
                ended = self._columns(word[-1] for word in words if len(word) == self.depth + 1)
                edges.append(edge)
                spans.append((len(masked), len(masked) + len(ended)))
                masked += ended
                level += [(len(edges), word) for word in words if len(word) > self.depth + 1]
        self.masked, self.edges, self.spans = (self._send(x, torch.int64) for x in (masked, edges, spans))

    def for_rows(self, backend: str, history: History, used: Tensor) -> Processors:
        """The tables for the rows in `used`, a flat mask. They don't alias `history`, so it may change."""
        ids, edits = history.ids, self.edits
        prompt, output, end = torch.stack(history[1:]).view(3, -1) * used
        if self.penalises:
            tokens, occurrences, before = self._index(ids, prompt)
            first, last = before[prompt], before[end]
            counts = torch.arange(len(ids) + 1, dtype=self.dtype, device=ids.device)
            lowered = counts * edits.frequency_penalty + counts.sign() * edits.presence_penalty
            lowered /= self.place.divided_by
        else:
            tokens, occurrences, lowered = ids.new_empty((0, 3)), ids.new_empty(0), self.bias[:0]
            first = last = end
        rows = [used.long(), output if self.counts else end, end, first, last]
        if self.stops:
            rows += [torch.zeros_like(end), (end - output < edits.min_tokens) * self.stops]
        table = torch.stack([*rows, *self._bad_words(ids, output, end)], 1)
        tables = table, self.bias, self.masked, self.repetition, lowered, tokens, occurrences
        return Processors(backend, self.dtype, *tables, live=used.new_empty((0, 0)), bias_last=self.bias_last)

    def _send(self, values: list[Any], dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype, device="cpu").to(self.place.device, non_blocking=True)

    def _columns(self, ids: Iterable[int]) -> list[int]:
        """The columns of those ids that this shard holds, without repeats."""
        columns = dict.fromkeys(int(token) - self.place.start for token in ids)
        return [column for column in columns if 0 <= column < self.place.width]

    def _index(self, ids: Tensor, prompt: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`Processors.tokens` and `.occurrences`, and how many of those tokens come before each position.

        The tokens are each sequence's distinct ones, in the order of their first occurrence.
        """
        column = ids - self.place.start
        mine = (column >= 0) & (column < self.place.width)
        sequence = ids.new_zeros(len(ids) + 1).index_fill_(0, prompt, STRIDE).cumsum(0)[:-1]
        keys = (sequence + column).where(mine, -1)
        in_order, positions = keys.sort(stable=True)
        start, stop = (torch.searchsorted(in_order, keys, right=right) for right in (False, True))
        new = mine & (positions[start] == torch.arange(len(ids), device=ids.device))
        firsts = torch.nonzero_static(new, size=len(ids), fill_value=0)[:, 0]
        tokens = torch.stack([column * mine, start, stop], 1)[firsts]
        return tokens, (start[positions] << 32) + positions, pad(new.cumsum(0), (1, 0))

    def _bad_words(self, ids: Tensor, output: Tensor, end: Tensor) -> list[Tensor]:
        """Walks the trie. For each depth, the start and stop of the slice of `masked` for each row."""
        columns: list[Tensor] = []
        node: Tensor | int = 0
        for back in range(1, min(self.depth, len(ids)) + 1):
            edge = node * STRIDE + ids[(end - back).clamp(min=0)].clamp(-1, MAX_VOCAB)
            slot = torch.searchsorted(self.edges[:-1], edge)
            found = (self.edges[slot] == edge) & (end - back >= output)
            columns += self.spans[(slot + 1) * found].unbind(1)
            node = (slot + 1).where(found, -1)  # which has no edges
        return columns
