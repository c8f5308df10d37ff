"""The fused head's forward and backward passes, a chunk of rows at a time.

Forward projects a chunk and runs the usual search on it, or projects only the tokens of replayed sets. It
keeps a list of the kept tokens if that is short, and then backward is sparse. Otherwise backward projects the
chunk again. The chunks, and forward's choice, follow from what all ranks share. Backward's choice is each
rank's own, since its one collective comes at the end.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from .. import kernels, ops, replay
from ..arguments import Call
from ..guards import first_order
from ..kernels.keys import FORMATS
from ..kernels.listed import Listed, Listing, find_kept, list_columns, take
from ..kernels.state import BLOCK, Results, Upstream, fields
from ..sampling import IGNORE_INDEX
from .inputs import Head
from .products import Gradients, Projection, occupied

CHUNKS, FEWEST_ROWS = 32, 512  # by default, a chunk is a 32nd of the scored rows, or 512 of them
SPARSE_SHARE, SPARSE_FLOOR = 128, 64  # a chunk is sparse if its rows average a 128th of a shard, or 64 tokens
JOINED, LISTED_BYTES = 8, 64  # the most chunks that go as one; the scratch for a listed token

Edit = Callable[[Tensor, Tensor], tuple[Tensor, Callable[[Tensor], None]]]
"""From a chunk's logits and row numbers to an edited copy, and what chains its gradient in place."""


class _Sparse(NamedTuple):
    """The only tokens of a chunk that have a filtered gradient."""

    state: Tensor
    listing: Listing
    values: Tensor  # their logits


class _Chunk(NamedTuple):
    """What backward needs of some rows. It has `sparse` or `state`, or both."""

    numbers: Tensor
    targets: Tensor
    sparse: _Sparse | None
    state: Tensor | None = None  # of the pass over the logits
    sets_state: Tensor | None = None  # of the replayed sets, if there was such a pass too


def score_head(call: Call, edit: Edit | None = None) -> Results:
    head = call.head
    assert head is not None
    tensors = (head.hidden, head.weight, head.bias)
    trains = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    with torch.autocast(head.weight.device.type, enabled=False):
        return Results(*_FusedHead.apply(*tensors, call, edit, trains))


class _FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, call: Call, edit: Edit | None, trains: bool
    ) -> tuple[Tensor | None, ...]:
        assert call.head is not None
        projection, chunks = Projection(call.head, call.shard.columns), []
        widest = int(call.shard.max(call.targets.new_full((1,), call.shard.columns)))
        results = _ignored(call)
        for numbers, replayed in _cut(call, widest, edit is not None):
            part = call.select(numbers) if replayed else dataclasses.replace(call, kept=None).select(numbers)
            out, chunk = _score(part, projection, numbers, edit, _most_tokens(numbers, widest), trains)
            for whole, values in zip(results, out, strict=True):
                if whole is not None and values is not None:
                    whole.view(-1)[numbers] = values
            chunks += [chunk] if trains else []

        saved, ctx.structure = tree_flatten(chunks)
        ctx.save_for_backward(hidden, weight, bias, results.logprobs.isnan(), *saved)
        ctx.set_materialize_grads(False)
        ctx.options = dataclasses.replace(call.head, hidden=None, weight=None, bias=None)
        ctx.backend, ctx.shard, ctx.edit, ctx.kept = call.backend, call.shard, edit, call.kept
        return tuple(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, broken, *saved = tensors
        head = dataclasses.replace(ctx.options, hidden=hidden, weight=weight, bias=bias)
        chunks: list[_Chunk] = tree_unflatten(saved, ctx.structure)
        if grads[2] is not None or grads[3] is not None:  # unfiltered, so every token has a gradient
            chunks = [chunk._replace(sparse=None) for chunk in chunks]
        projection = Projection(head, ctx.shard.columns)
        totals = Gradients(head, projection, ctx.needs_input_grad[:3], _touched(chunks, weight))

        with torch.autocast(weight.device.type, enabled=False):
            for chunk in chunks:
                upstream = Upstream(*(g if g is None else g.flatten()[chunk.numbers] for g in grads[:4]))
                (_add_sparse if chunk.sparse else _add_dense)(ctx, totals, projection, chunk, upstream)
        del projection  # and its buffer, before the weight's gradient takes its memory
        of_hidden, *others = totals.finish(broken)
        if of_hidden is not None and head.reduce_hidden_grad:
            ctx.shard.sum(of_hidden)
        return of_hidden, *others, None, None, None


def _ignored(call: Call) -> Results:
    """The results if no row is scored."""
    results = (
        ops.bind(call.backend, call.shard._replace(columns=0), call.logits).new_scores(call.plan).results
    )
    for each in results:
        if each is not None:
            each.fill_(each is results.in_support)
    return results


def _most_tokens(numbers: Tensor, widest: int) -> int:
    """That a sparse chunk may keep."""
    return len(numbers) * max(widest // SPARSE_SHARE, SPARSE_FLOOR)


def _chunk_rows(call: Call, head: Head, widest: int, edited: bool) -> int:
    budget = head.max_scratch_bytes
    if budget is None:
        return max(int((call.targets != IGNORE_INDEX).sum()) // CHUNKS, FEWEST_ROWS)
    # A cap's gradient can't overwrite the logits, and edits work on a copy.
    each, compute = call.logits.dtype.itemsize, FORMATS[call.logits.dtype].compute.itemsize
    row_bytes = max(widest, 1) * (each * (1 if head.softcap is None else 2) + edited * (each + compute))
    if budget < widest * each:
        raise ValueError(
            f"max_scratch_bytes is {budget:,}, but one row of logits takes {widest * each:,} bytes. Allow "
            f"some hundreds of rows, such as {row_bytes * FEWEST_ROWS:,} bytes, or pass None."
        )
    return max(budget // row_bytes, 1)


def _cut(call: Call, widest: int, edited: bool) -> Iterator[tuple[Tensor, bool]]:
    """Each chunk's row numbers, and whether its rows are replayed. No chunk has both kinds."""
    assert call.head is not None
    size, scored = _chunk_rows(call, call.head, widest, edited), call.targets != IGNORE_INDEX
    counts = torch.zeros_like(call.targets) if call.kept is None else call.kept.counts * scored

    def evenly(numbers: Tensor, most: int) -> Sequence[Tensor]:
        return numbers.tensor_split(-(-len(numbers) // most)) if len(numbers) else ()

    # Rows that need no logits take far less memory, so several chunks of them may go as one.
    needs_logits = edited or call.plan.unfiltered or call.plan.token_rank
    row_bytes = 6 * call.head.hidden.shape[-1] + BLOCK * LISTED_BYTES
    for group in evenly(counts.nonzero()[:, 0], size * JOINED):
        tokens = int(counts[group].sum())
        fits = len(group) * row_bytes + tokens * LISTED_BYTES <= size * widest * call.logits.dtype.itemsize
        joined = fits and not needs_logits and tokens <= _most_tokens(group, widest)
        yield from ((numbers, True) for numbers in ([group] if joined else evenly(group, size)))
    yield from ((numbers, False) for numbers in evenly((scored & (counts == 0)).nonzero()[:, 0], size))


def _score(
    call: Call, projection: Projection, numbers: Tensor, edit: Edit | None, most: int, trains: bool
) -> tuple[Results, _Chunk]:
    """One chunk, whose rows `call` has. It is sparse if it keeps at `most` so many tokens."""
    hidden, light = projection.rows(numbers), edit is None
    if call.kept is not None:
        light = light and len(call.kept.ids) <= most
        call = dataclasses.replace(call, plan=call.plan.without_filters())
        if light and not (call.plan.unfiltered or call.plan.token_rank):
            sets = replay.lay_out_sets(call)
            values = projection.sparse(hidden, sets.listing)
            out, state = replay.score_sets(call, sets, values)
            return out, _Chunk(numbers, call.targets, _Sparse(state, sets.listing, values))

    logits = projection.dense(hidden)
    bound = ops.bind(call.backend, call.shard, logits if edit is None else edit(logits, numbers)[0])
    scores, saved = replay.forward(bound, call)
    (out, state), sparse = scores, None
    if saved is not None:
        sparse = _Sparse(saved.state, saved.listing, saved.values) if light else None
        return out, _Chunk(numbers, call.targets, sparse, state, saved.state)
    if light and trains and int(out.num_kept.sum()) <= most:
        listing = list_columns(*find_kept(bound, scores), fields(state).target)
        sparse = _Sparse(state, listing, take(bound.logits, listing.row, listing.columns))
    return out, _Chunk(numbers, call.targets, sparse, state)


def _touched(chunks: list[_Chunk], weight: Tensor) -> Tensor | None:
    if not all(chunk.sparse for chunk in chunks):
        return None
    mask = weight.new_zeros(len(weight) + 1, dtype=torch.bool)  # the last is for the empty slots' -1
    for chunk in chunks:
        assert chunk.sparse is not None
        mask[chunk.sparse.listing.columns.flatten()] = True
    return mask[:-1]


def _add_sparse(
    ctx: Any, totals: Gradients, projection: Projection, chunk: _Chunk, upstream: Upstream
) -> None:
    assert chunk.sparse is not None
    state, listing, values = chunk.sparse
    listed = Listed(kernels.for_logits(ctx.backend, values), listing, values, ctx.shard)
    slots, row, column = occupied(listing)
    grad = projection.uncap(listed.gradient_of(state, upstream).take(slots), values.take(slots))
    totals.add_sparse(chunk.numbers, projection.rows(chunk.numbers), row, column, grad)


def _add_dense(
    ctx: Any, totals: Gradients, projection: Projection, chunk: _Chunk, upstream: Upstream
) -> None:
    hidden = projection.rows(chunk.numbers)
    logits = projection.dense(hidden)
    edited, chain = (logits, None) if ctx.edit is None else ctx.edit(logits, chunk.numbers)
    bound, sets = ops.bind(ctx.backend, ctx.shard, edited), None
    bound.find_block_max()
    if chunk.sets_state is not None:  # large sets, listed, can take more memory than their logits
        replayed = torch.ones_like(chunk.numbers, dtype=torch.bool)
        listing = replay.list_sets(ctx.kept[chunk.numbers], chunk.targets, replayed, ctx.shard)[0]
        sets = replay.SavedSets(
            chunk.sets_state, listing, take(edited, listing.row, listing.columns), replayed
        )
    assert chunk.state is not None
    grad = replay.backward(bound, chunk.state, sets, upstream, chain is not None or not projection.softcap)
    if chain is not None:
        chain(grad)
    totals.add_dense(chunk.numbers, hidden, projection.uncap(grad.to(logits.dtype), logits))
