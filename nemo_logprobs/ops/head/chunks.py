"""The fused head's forward and backward passes, a chunk of rows at a time.

Forward projects a chunk and runs the usual search on it, or projects only the tokens of replayed sets. It
lists the kept tokens, and if they turn out to be few, backward is sparse. Otherwise backward projects the
chunk again. Backward's choice is each rank's own, since its one collective comes at the end.

Forward waits for the device at most three times: to cut the rows, to size the replayed sets' products, and
to learn which lists were long enough. Backward never waits.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ...distributed.shard import Shard
from ...kept import KeptSets, Lists, gather, lists_of
from ...kernels.contract import Kernels
from ...kernels.edits import Editor
from ...kernels.listed import Listed, Listing, list_columns, take
from ...kernels.state import BLOCK, Results, Scores, Upstream, fields
from .. import replay, scoring
from ..autograd import first_order, restore, save
from ..call import Call, Head
from .products import Entries, Gradients, Projection, occupied
from .schedule import Rows, cut, row_bytes


class _Sparse(NamedTuple):
    """The only tokens of a chunk that have a filtered gradient."""

    state: Tensor
    listing: Listing
    values: Tensor  # their logits
    tokens: int = 0  # how many of the listing's slots hold one. Known after `_settle`
    needed: Tensor | None = None  # until then, for a list of fixed length: the length that it should have had


class _Chunk(NamedTuple):
    """What backward needs of some rows. It has `sparse` or `state`, or both."""

    rows: Rows
    sparse: _Sparse | None
    state: Tensor | None = None  # of the pass over the logits
    sets: tuple[Tensor, Tensor] | None = None  # if that pass replayed sets: their state, and the targets


class _Saved(NamedTuple):
    inputs: tuple[Tensor, Tensor, Tensor | None]  # hidden, weight and bias
    chunks: list[_Chunk]
    broken: Tensor | None  # a mask of the rows, if any is broken
    kept: Lists | None  # if backward may have to list them again


def score_head(call: Call, editor: Editor | None = None) -> Results:
    head = call.head
    assert head is not None
    tensors = (head.hidden, head.weight, head.bias)
    trains = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    with torch.autocast(head.weight.device.type, enabled=False):
        return Results._make(_FusedHead.apply(*tensors, call, editor, trains))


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
            save(ctx, _Saved((hidden, weight, bias), chunks, broken, kept))
        ctx.set_materialize_grads(False)
        ctx.options = dataclasses.replace(call.head, hidden=None, weight=None, bias=None)
        ctx.backend, ctx.shard, ctx.editor = kernels.for_logits(call.backend, call.logits), call.shard, editor
        return tuple(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias), chunks, broken, kept = restore(ctx, tensors)
        head = dataclasses.replace(ctx.options, hidden=hidden, weight=weight, bias=bias)
        upstream = Upstream(*(grad if grad is None else grad.flatten() for grad in grads[:4]))
        if upstream.unfiltered:  # then every token has a gradient
            chunks = [chunk._replace(sparse=None) for chunk in chunks]
        backward = _Backward(
            ctx.backend, ctx.shard, Projection(head, ctx.shard.columns), ctx.editor, upstream
        )
        with torch.autocast(weight.device.type, enabled=False):
            entries = [backward.sparse(chunk.rows, chunk.sparse) for chunk in chunks if chunk.sparse]
            totals = Gradients(head, backward.projection, ctx.needs_input_grad[:3], entries)
            del entries
            most = _dense_rows(head, ctx.shard.columns, ctx.editor is not None, ctx.needs_input_grad[1])
            for chunk in _joined([chunk for chunk in chunks if not chunk.sparse], most):
                totals.widen()
                totals.add_dense(chunk.rows.numbers, *backward.dense(chunk, kept))
        del backward  # and the projection's buffer, before the weight's gradient takes its memory
        of_hidden, *others = totals.finish(broken)
        if of_hidden is not None and head.reduce_hidden_grad:
            ctx.shard.sum(of_hidden)
        return of_hidden, *others, None, None, None


def _ignored(call: Call) -> Results:
    """The results if no row is scored."""
    results = scoring.bind(call.backend, Shard(0, 0, None), call.logits).new_scores(call.plan).results
    for each in results:
        if each is not None:
            each.fill_(each is results.in_support)
    return results


def _savable(kept: KeptSets) -> Lists:
    """Autograd can't tell when a tensor from inference mode is overwritten, so it refuses to save one."""
    return Lists._make(each.clone() if each.is_inference() else each for each in lists_of(kept))


def _score(call: Call, head: Head, editor: Editor | None, trains: bool) -> Iterator[tuple[Results, _Chunk]]:
    projection, chunks = Projection(head, call.shard.columns), cut(call, head, editor is not None)
    listed = [rows for rows in chunks if not rows.projected]
    layouts = [replay.lay_out_sets(_select(call, rows, with_sets=True)) for rows in listed]
    counts = torch.stack([_count(sets.listing) for sets in layouts]).tolist() if layouts else []
    for rows, sets, count in zip(listed, layouts, counts, strict=True):
        values = projection.sparse(projection.rows(rows.numbers), sets.listing, count)
        out, state = replay.score_sets(_select(call, rows, with_sets=False), sets, values)
        yield out, _Chunk(rows, _Sparse(state, sets.listing, values))
    for rows in chunks:
        if rows.projected:
            yield _score_logits(_select(call, rows, rows.replayed > 0), projection, rows, editor, trains)


def _select(call: Call, rows: Rows, with_sets: bool) -> Call:
    kept = (
        gather(lists_of(call.kept), rows.numbers, rows.replayed)
        if call.kept is not None and with_sets
        else None
    )
    plan = call.plan.without_filters() if rows.replayed else call.plan
    return dataclasses.replace(
        dataclasses.replace(call, kept=None).select(rows.numbers), kept=kept, plan=plan
    )


def _score_logits(
    call: Call, projection: Projection, rows: Rows, editor: Editor | None, trains: bool
) -> tuple[Results, _Chunk]:
    """One chunk, whose rows `call` has, from all its logits."""
    logits = projection.dense(projection.rows(rows.numbers))
    if editor is not None:
        logits = editor.select(rows.numbers).edit(logits)
    bound = scoring.bind(call.backend, call.shard, logits)
    scores, sets = replay.forward(bound, call)
    if sets is not None:
        sparse = _Sparse(sets.state, sets.listing, sets.values) if rows.replayed <= rows.most else None
        return scores.results, _Chunk(rows, sparse, scores.state, (sets.state, call.targets))
    filtered = call.plan != call.plan.without_filters()
    sparse = _list_kept(bound, scores, rows.most) if trains and filtered and rows.most else None
    return scores.results, _Chunk(rows, sparse, scores.state)


def _list_kept(bound: Kernels, scores: Scores, length: int) -> _Sparse | None:
    """This rank's kept tokens, if `length` is enough for all the ranks'. It doesn't wait to find out."""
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
    """With one wait, drops the lists that were too short and trims the rest. Returns `broken`, if any is."""
    lists = {i: chunk.sparse for i, chunk in enumerate(chunks) if chunk.sparse}
    facts = [torch.stack([broken.sum()] * 2)]
    for sparse in lists.values():
        count = _count(sparse.listing)
        facts.append(
            torch.stack([count, torch.zeros_like(count) if sparse.needed is None else sparse.needed])
        )
    (broken_rows, _), *sizes = torch.stack(facts).tolist()

    for i, (count, needed) in zip(list(lists), sizes, strict=True):
        state, (first, row, columns), values, _, speculative = lists.pop(i)
        if speculative is not None:
            tiles = len(first) + count // BLOCK
            row, columns, values = (each[:tiles].clone() for each in (row, columns, values))
        sparse = _Sparse(state, Listing(first, row, columns), values, count)
        chunks[i] = chunks[i]._replace(sparse=sparse if needed <= chunks[i].rows.most else None)
    return broken if broken_rows else None


def _dense_rows(head: Head, columns: int, edited: bool, of_weight: bool) -> int:
    """How many rows backward may project at once, if that is more than a chunk.

    Each product rewrites the weight's float32 sum, so fewer are faster. That sum is rounded into a new tensor
    only at the end, and until then the logits can have this tensor's memory.
    """
    if head.max_scratch_bytes is not None or head.weight.itemsize > 2 or not of_weight:
        return 0
    besides = (
        columns // BLOCK * 4 + 2 * head.weight.shape[1] * head.weight.itemsize
    )  # block maxima, hidden rows
    return head.weight.nbytes // (row_bytes(head, columns, edited) + besides)


def _joined(chunks: list[_Chunk], most: int) -> Iterator[_Chunk]:
    """Recomputed chunks, joined up to `most` rows, and then the replayed ones, whose lists can be large."""
    recomputed = [(chunk.rows, chunk.state) for chunk in chunks if chunk.state is not None and not chunk.sets]
    step = max(most // len(recomputed[0][0].numbers), 1) if recomputed else 1  # the first is the longest
    for start in range(0, len(recomputed), step):
        rows, states = zip(*recomputed[start : start + step], strict=True)
        yield _Chunk(
            rows[0]._replace(numbers=torch.cat([each.numbers for each in rows])), None, torch.cat(states)
        )
    yield from (chunk for chunk in chunks if chunk.sets)


class _Backward(NamedTuple):
    """From a chunk to the gradient of its product with the weight."""

    backend: type[Kernels]
    shard: Shard
    projection: Projection
    editor: Editor | None
    upstream: Upstream  # of all the rows, flat

    def sparse(self, rows: Rows, sparse: _Sparse) -> Entries:
        listed = Listed(self.backend, sparse.listing, sparse.values, self.shard)
        slots, row, column = occupied(sparse.listing, sparse.tokens)
        grad = listed.gradient_of(sparse.state, self._upstream(rows)).take(slots)
        grad = self.projection.uncap(grad, sparse.values.take(slots))
        return Entries(rows.numbers, row.int(), column, grad, listed.tiles.free_to_read)

    def dense(self, chunk: _Chunk, kept: Lists | None) -> tuple[Tensor, Tensor]:
        """The chunk's hidden states too."""
        assert chunk.state is not None
        numbers, capped = chunk.rows.numbers, self.projection.softcap is not None
        hidden = self.projection.rows(numbers)
        logits = self.projection.dense(hidden)
        editor = None if self.editor is None else self.editor.select(numbers)
        bound, sets = self.backend(logits if editor is None else editor.edit(logits), self.shard), None
        bound.find_block_max()  # which is cheaper to make again than to hold
        if chunk.sets is not None and kept is not None:  # so are large sets' lists
            (state, targets), every = chunk.sets, torch.ones_like(numbers, dtype=torch.bool)
            listing = replay.list_sets(
                gather(kept, numbers, chunk.rows.replayed), targets, every, self.shard
            )[0]
            sets = replay.SavedSets(state, listing, take(bound.logits, listing.row, listing.columns), every)
        grad = replay.backward(
            bound, chunk.state, sets, self._upstream(chunk.rows), editor is not None or not capped
        )
        if editor is not None:
            grad = editor.chain(grad, logits, torch.empty_like(logits) if capped else logits)
        return hidden, self.projection.uncap(grad, logits)

    def _upstream(self, rows: Rows) -> Upstream:
        return Upstream._make(grad if grad is None else grad[rows.numbers] for grad in self.upstream)
