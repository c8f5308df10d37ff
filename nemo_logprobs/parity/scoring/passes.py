"""One forward pass over a batch, scored a chunk of logits at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import Tensor

from .batches import Batch
from .noise import Noise
from .score import LogitRows, score
from .sketch import sketch
from .table import Table

if TYPE_CHECKING:
    from .model import ShardedModel

CHUNK_LOGITS = 2**26
"""The most logits held at once, summed over the ranks."""

_SKETCH_ROWS = 128


def scored(
    batch: Batch, model: ShardedModel, noise: Noise, inputs: tuple[Tensor, Tensor] | None = None
) -> Iterator[tuple[LogitRows, Table]]:
    """The batch's rows, in runs that share a setting. `inputs` replaces its `ids` and `wanted`."""
    ids, wanted = inputs or (batch.ids[:, :-1], batch.wanted)
    start = 0
    for logits in model.logits(ids, wanted, max(CHUNK_LOGITS // model.vocab_size, 1)):
        for claim, span in batch.runs(start, start + len(logits)):
            table, own = batch.rows.take(span), logits[span.start - start : span.stop - start]
            targets = table.tokens_near[:, 1].to(own.device)
            rows = LogitRows(own, model.place, claim, batch.history.select(span), targets)
            yield rows, score(rows, table, batch.kept(span), noise)
        start += len(logits)


def sketches(rows: LogitRows, table: Table, chosen: Tensor) -> Iterator[Table]:
    """The sketches of the rows that the mask `chosen` has on."""
    for some in chosen.nonzero()[:, 0].split(_SKETCH_ROWS) if chosen.any() else ():
        yield sketch(rows.select(some), table.take(some))
