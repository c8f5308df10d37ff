"""The fused head's forward and backward passes, a chunk of rows at a time.

Forward computes a chunk's logits and searches them, or computes only those of replayed sets. It lists the
kept tokens. If they are few, backward is sparse: it uses only their rows of the weight. Otherwise backward
recomputes the chunk's logits. Ranks may choose differently, since backward's one collective comes at the end.

Forward waits for the device at most three times: to cut the rows into chunks, to count the replayed tokens,
and to learn which lists of kept tokens overflowed. Backward never waits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ...distributed.shard import Shard
from ...kept import KeptSets, from_parts, gather
from ...kernels.contract import Kernels
from ...kernels.edits import Editor
from ...kernels.ragged import Listing, RaggedKernels, list_columns, take
from ...kernels.state import BLOCK, Results, Scores, Upstream, fields
from .. import replay, scoring
from ..autograd import first_order, restore, save
from ..call import Call, Head
from .products import Entries, Projection, occupied, sum_gradients
from .schedule import Rows, cut, row_bytes, select


class _Sparse(NamedTuple):
    """A chunk's kept tokens, which are the only ones with a gradient unless `unfiltered` is used."""

    state: Tensor
    listing: Listing
    values: Tensor  # their logits
    tokens: int = 0  # how many of the listing's slots hold one. Known after `_settle`
    needed: Tensor | None = None  # the true number of kept tokens, if the list's length was a guess


class _Chunk(NamedTuple):
    """What backward needs of some rows. It has `sparse` or `state`, or both."""

    rows: Rows
    sparse: _Sparse | None
    state: Tensor | None = None  # of the pass over the logits
    sets: tuple[Tensor, Tensor] | None = None  # if that pass replayed sets: their state, and the targets
    sizes: list[int] | None = None  # of the forward pass's chunks, if it joins several


class _Saved(NamedTuple):
    head: Head
    chunks: list[_Chunk]
    broken: Tensor | None  # a mask of the rows, if any is broken
    kept: tuple[Tensor, Tensor] | None  # the sets' ids and offsets, if backward may have to list them again


def score_head(call: Call, editor: Editor | None = None) -> Results:
    head = call.head
    assert head is not None
    trains = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in head.tensors)
    with torch.autocast(head.weight.device.type, enabled=False):
        return Results._make(_FusedHead.apply(*head.tensors, call, editor, trains))


class _FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, call: Call, editor: Editor | None, trains: bool
    ) -> tuple[Tensor | None, ...]:
        assert call.head is not None
        results, chunks = _ignored(call), []
        for out, chunk in _score(call, call.head, editor, trains):
            for whole, values in zip(results, out, strict=True):
                if whole is not None and values is not None:
                    whole.view(-1)[chunk.rows.numbers] = values
            chunks += [chunk] if trains else []
        if trains:
            broken = _settle(chunks, results.logprobs.isnan())
            kept = _savable(call.kept) if call.kept is not None and any(c.sets for c in chunks) else None
            save(ctx, _Saved(call.head, chunks, broken, kept))
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.shard, ctx.editor = kernels.for_logits(call.backend, call.logits), call.shard, editor
        return tuple(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        head, chunks, broken, kept = restore(ctx, tensors)
        upstream = Upstream.of(grads).map(torch.flatten)
        if upstream.unfiltered:  # then every token has a gradient
            chunks = [chunk._replace(sparse=None) for chunk in chunks]
        projection, needed = Projection(head, ctx.shard.columns), ctx.needs_input_grad
        backward = _Backward(ctx.backend, ctx.shard, projection, ctx.editor, upstream)
        most = _dense_rows(head, ctx.shard.columns, ctx.editor is not None, needed[1])
        sparse = (backward.sparse(chunk.rows, chunk.sparse) for chunk in chunks if chunk.sparse)
        dense = (
            partial(backward.dense, each, kept) for each in _joined([c for c in chunks if not c.sparse], most)
        )
        return *sum_gradients(head, [projection], needed, sparse, dense, broken, ctx.shard), None, None, None


def _ignored(call: Call) -> Results:
    """The results if no row is scored."""
    results = scoring.bind(call.backend, Shard(0, 0, None), call.logits).new_scores(call.plan).results
    for each in results:
        if each is not None:
            each.fill_(each is results.in_support)
    return results


def _savable(kept: KeptSets) -> tuple[Tensor, Tensor]:
    """Clones tensors that were made in inference mode, which autograd refuses to save."""
    ids, offsets = (each.clone() if each.is_inference() else each for each in (kept.ids, kept.offsets))
    return ids, offsets


def _score(call: Call, head: Head, editor: Editor | None, trains: bool) -> Iterator[tuple[Results, _Chunk]]:
    projection, chunks = Projection(head, call.shard.columns), cut(call, head, editor is not None)
    listed = [rows for rows in chunks if not rows.projected]
    layouts = [replay.lay_out_sets(select(call, rows, with_sets=True)) for rows in listed]
    counts = torch.stack([_count(sets.listing) for sets in layouts]).tolist() if layouts else []
    for rows, sets, count in zip(listed, layouts, counts, strict=True):
        values = projection.sparse(projection.rows(rows.numbers), sets.listing, count)
        out, state = replay.score_sets(select(call, rows, with_sets=False), sets, values)
        yield out, _Chunk(rows, _Sparse(state, sets.listing, values))
    for rows in chunks:
        if rows.projected:
            yield _score_logits(select(call, rows, rows.replayed > 0), projection, rows, editor, trains)


def _score_logits(
    call: Call, projection: Projection, rows: Rows, editor: Editor | None, trains: bool
) -> tuple[Results, _Chunk]:
    """Scores one chunk from all its logits. `call` has only that chunk's rows."""
    logits = projection.dense(projection.rows(rows.numbers))
    if editor is not None:
        logits = editor.select(rows.numbers).edit(logits)
    bound = scoring.bind(call.backend, call.shard, logits)
    scores, sets = replay.forward(bound, call)
    limit = rows.sparse_limit
    if sets is not None:
        sparse = _Sparse(sets.state, sets.listing, sets.values) if rows.replayed <= limit else None
        return scores.results, _Chunk(rows, sparse, scores.state, (sets.state, call.targets))
    filtered = call.plan.filters
    sparse = _list_kept(bound, scores, limit) if trains and filtered and limit else None
    return scores.results, _Chunk(rows, sparse, scores.state)


def _list_kept(bound: Kernels, scores: Scores, length: int) -> _Sparse | None:
    """Lists this rank's kept tokens in `length` slots, with no wait. `_settle` finds out if they fitted."""
    sizes, state = scores.results.num_kept, scores.state
    ends = sizes.cumsum(0)
    if bound.free_to_read:
        if ends[-1] > length:
            return None
        length = int(ends[-1])
    columns = ends.new_full((length + 1,), -1, dtype=torch.int32)  # the last stays empty
    bound.list_kept(state, ends - sizes, columns[:-1])
    places = torch.nonzero_static(columns >= 0, size=length, fill_value=length)[:, 0]
    row = torch.searchsorted(ends[:-1], places, right=True)
    listing = list_columns(row, columns[places].long(), fields(state).target)
    return _Sparse(state, listing, take(bound.logits, listing.row, listing.columns), needed=ends[-1])


def _count(listing: Listing) -> Tensor:
    return (listing.columns >= 0).sum()


def _settle(chunks: list[_Chunk], broken: Tensor) -> Tensor | None:
    """With one wait, drops the lists that overflowed and trims the rest. Returns `broken` if any row is."""
    lists = {i: chunk.sparse for i, chunk in enumerate(chunks) if chunk.sparse}
    facts = [torch.stack([broken.sum()] * 2)]
    for sparse in lists.values():
        count = _count(sparse.listing)
        needed = torch.zeros_like(count) if sparse.needed is None else sparse.needed
        facts.append(torch.stack([count, needed]))
    (broken_rows, _), *sizes = torch.stack(facts).tolist()

    for i, (count, needed) in zip(list(lists), sizes, strict=True):
        state, (first, row, columns), values, _, speculative = lists.pop(i)
        if speculative is not None:
            tiles = len(first) + count // BLOCK
            row, columns, values = (each[:tiles].clone() for each in (row, columns, values))
        sparse = _Sparse(state, Listing(first, row, columns), values, count)
        chunks[i] = chunks[i]._replace(sparse=sparse if needed <= chunks[i].rows.sparse_limit else None)
    return broken if broken_rows else None


def _dense_rows(head: Head, columns: int, edited: bool, of_weight: bool) -> int:
    """How many rows backward may project at once, if that is more than a chunk.

    Each matmul rewrites the weight's float32 gradient, so fewer are faster. Its 16-bit copy is allocated only
    at the end, so until then the logits can take that much memory without raising the peak.
    """
    if head.max_scratch_bytes is not None or head.weight.itemsize > 2 or not of_weight:
        return 0
    block_max_bytes, hidden_bytes = columns // BLOCK * 4, 2 * head.weight.shape[1] * head.weight.itemsize
    return head.weight.nbytes // (row_bytes(head, columns, edited) + block_max_bytes + hidden_bytes)


def _joined(chunks: list[_Chunk], most: int) -> Iterator[_Chunk]:
    """Recomputed chunks, joined up to `most` rows, and then the replayed ones, whose lists can be large."""
    recomputed = [(chunk.rows, chunk.state) for chunk in chunks if chunk.state is not None and not chunk.sets]
    step = max(most // len(recomputed[0][0].numbers), 1) if recomputed else 1  # the first is the longest
    for start in range(0, len(recomputed), step):
        rows, states = zip(*recomputed[start : start + step], strict=True)
        numbers = torch.cat([each.numbers for each in rows])
        yield _Chunk(rows[0]._replace(numbers=numbers), None, torch.cat(states), None, list(map(len, states)))
    yield from (chunk for chunk in chunks if chunk.sets)


class _Backward(NamedTuple):
    """Computes the gradient of a chunk's product: its logits before any soft cap and scale."""

    backend: type[Kernels]
    shard: Shard
    projection: Projection
    editor: Editor | None
    upstream: Upstream  # of all the rows, flat

    def sparse(self, rows: Rows, sparse: _Sparse) -> Entries:
        listed = RaggedKernels(self.backend, sparse.listing, sparse.values, self.shard)
        slots, row, column = occupied(sparse.listing, sparse.tokens)
        grad = listed.gradient_of(sparse.state, self._upstream(rows)).take(slots)
        grad = self.projection.backward(grad, sparse.values.take(slots))
        return Entries(rows.numbers, row.int(), column, grad, listed.tiles.free_to_read)

    def dense(self, chunk: _Chunk, kept: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor, Tensor]:
        """The chunk's row numbers and hidden states, and the gradient of all its logits."""
        assert chunk.state is not None
        numbers, capped = chunk.rows.numbers, self.projection.softcap is not None
        hidden = self.projection.rows(numbers)
        logits = self.projection.dense(hidden, chunk.sizes)
        editor = None if self.editor is None else self.editor.select(numbers)
        bound, sets = self.backend(logits if editor is None else editor.edit(logits), self.shard), None
        bound.find_block_max()  # recomputed, to save memory
        if chunk.sets is not None and kept is not None:  # as are the lists of large sets
            state, targets = chunk.sets
            every = torch.ones_like(numbers, dtype=torch.bool)
            own = gather(from_parts(kept), numbers, chunk.rows.replayed)
            listing = replay.list_sets(own, targets, every, self.shard)[0]
            sets = replay.SavedSets(state, listing, take(bound.logits, listing.row, listing.columns), every)
        inplace = editor is not None or not capped  # The softcap's gradient needs the logits.
        grad = replay.backward(bound, chunk.state, sets, self._upstream(chunk.rows), inplace)
        if editor is not None:
            grad = editor.chain(grad, logits, torch.empty_like(logits) if capped else logits)
        return numbers, hidden, self.projection.backward(grad, logits)

    def _upstream(self, rows: Rows) -> Upstream:
        return self.upstream.map(lambda grad: grad[rows.numbers])
