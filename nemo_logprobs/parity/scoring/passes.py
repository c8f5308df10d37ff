"""One forward pass over a batch, scored a chunk of logits at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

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


def logit_chunks(
    model: ShardedModel, ids: Tensor, wanted: Tensor, cache: dict[str, Any] | None = None
) -> Iterator[Tensor]:
    """As `ShardedModel.logits`, in chunks of a bounded size."""
    return model.logits(ids, wanted, max(CHUNK_LOGITS // model.vocab_size, 1), cache)


def scored(
    batch: Batch, model: ShardedModel, noise: Noise, chunks: Iterable[Tensor] | None = None
) -> Iterator[tuple[LogitRows, Table]]:
    """The batch's rows, in runs that share a setting. `chunks` are their logits, if not the usual ones."""
    start = 0
    for logits in chunks or logit_chunks(model, batch.ids[:, :-1], batch.wanted):
        for stated, span in batch.runs(start, start + len(logits)):
            table, own = batch.rows.take(span), logits[span.start - start : span.stop - start]
            targets = table.tokens_near[:, 1].to(own.device)
            rows = LogitRows(own, model.place, stated, batch.history.select(span), targets)
            yield rows, score(rows, table, batch.kept(span), noise)
        start += len(logits)


def sketches(rows: LogitRows, table: Table, chosen: Tensor) -> Iterator[Table]:
    """The sketches of the rows that the mask `chosen` has on."""
    for some in chosen.nonzero()[:, 0].split(_SKETCH_ROWS) if chosen.any() else ():
        yield sketch(rows.select(some), table.take(some))
