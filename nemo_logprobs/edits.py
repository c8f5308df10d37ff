"""What vLLM does to a row of logits before the temperature and the filters."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import kernels, ops, replay
from .arguments import Call
from .edit_tables import Place, Prepared
from .guards import first_order
from .head.chunks import score_head
from .kept import KeptSets, gather, lists_of
from .kernels.edits import Editor
from .kernels.pages import prefer_huge_pages
from .kernels.state import Results, Upstream
from .result import shaped
from .sampling import IGNORE_INDEX
from .saved import restore, save

Index = tuple[Tensor, ...]
"""Some rows of the logits: an index for each leading dimension, as from `nonzero(as_tuple=True)`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Edits:
    """A request's edits to the logits, under vLLM's names. It is falsy when it changes nothing.

    Attributes:
        repetition_penalty: For each token in the prompt or the output so far, divides a positive logit and
            multiplies a negative one. It follows the bias, and precedes the other two penalties.
        presence_penalty: Subtracted once for each token in the output so far.
        frequency_penalty: Subtracted for each of a token's occurrences in the output so far.
        logit_bias: (id, bias) pairs.
        allowed_token_ids: Every other token is masked. None allows them all.
        bad_words: Tuples of ids. A word's last token is masked when the output ends with the others.
        min_tokens: `stop_token_ids` are masked until the output has this many tokens.
        stop_token_ids: Every id that ends a request, the tokenizer's end-of-sequence id included.
    """

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        """Lists, and a mapping for the bias, become tuples."""
        bias = self.logit_bias.items() if isinstance(self.logit_bias, Mapping) else self.logit_bias
        object.__setattr__(self, "logit_bias", _frozen(bias))
        for name in ("allowed_token_ids", "bad_words", "stop_token_ids"):
            object.__setattr__(self, name, _frozen(getattr(self, name)))

    def __bool__(self) -> bool:
        masks = self.allowed_token_ids is not None or bool(self.bad_words or self.min_tokens)
        penalties = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        return masks or penalties != (1, 0, 0) or any(bias for _, bias in self.logit_bias)


class History(NamedTuple):
    """What precedes each row: its prompt is ids[prompt:output], and its output so far ids[output:end].

    Sequences don't overlap: no row's `prompt` lies inside another's history, except at its start.
    """

    ids: Tensor  # [tokens]. A negative id is padding.
    prompt: Tensor  # [rows], as are the others
    output: Tensor
    end: Tensor

    def select(self, rows: slice | Tensor | Index) -> History:
        return History(self.ids, self.prompt[rows], self.output[rows], self.end[rows])


class Editing(NamedTuple):
    """The edits of one call."""

    edits: Edits
    history: History  # of every row. An unscored row's may be anything
    divided_by: float  # the temperature that the logits were already divided by


def validate(edits: Edits, vocab_size: int) -> None:
    """Like `Sampling`, edits are validated by the call, so that a bad one raises on every rank together."""

    def require(name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise ValueError(f"{name} is {getattr(edits, name)!r:.200}. It must be {expected}.")

    def is_number(value: Any) -> bool:
        return isinstance(value, numbers.Real) and math.isfinite(value)

    def are_ids(ids: Any) -> bool:
        return isinstance(ids, tuple) and all(
            isinstance(i, numbers.Integral) and 0 <= int(i) < vocab_size for i in ids
        )

    ids = f"token ids from 0 to {vocab_size - 1}"
    penalty, allowed, bias = edits.repetition_penalty, edits.allowed_token_ids, edits.logit_bias
    pairs = all(isinstance(p, tuple) and len(p) == 2 and are_ids(p[:1]) and is_number(p[1]) for p in bias)
    require("repetition_penalty", is_number(penalty) and penalty > 0, "a positive number, or 1 for none")
    for name in ("presence_penalty", "frequency_penalty"):
        require(name, is_number(getattr(edits, name)), "a finite number")
    require("logit_bias", pairs and len(dict(bias)) == len(bias), f"distinct {ids}, each with a finite bias")
    require("allowed_token_ids", allowed is None or (are_ids(allowed) and bool(allowed)), f"None, or {ids}")
    require("bad_words", all(word and are_ids(word) for word in edits.bad_words), f"tuples of {ids}")
    require("min_tokens", isinstance(edits.min_tokens, int) and edits.min_tokens >= 0, "a whole number")
    require(
        "stop_token_ids",
        not edits.min_tokens or (are_ids(edits.stop_token_ids) and bool(edits.stop_token_ids)),
        f"the {ids} that min_tokens holds back. Include the tokenizer's end-of-sequence id",
    )


def edited_rows(logits: Tensor, rows: Index, edits: Edits, history: History, vocab_start: int = 0) -> Tensor:
    """An edited copy of `logits[rows]`, with no gradient. `history` is that of those rows."""
    given = logits.detach()[rows]
    prepared = _prepared(
        _Same(edits), Place(vocab_start, given.shape[1], given.dtype, given.device, 1.0), None
    )
    backend = kernels.choose(None, given.device.type, given.dtype)
    return prepared.editor(backend, history, torch.ones_like(history.end, dtype=torch.bool)).edit(given)


def score_edited(call: Call) -> Results:
    """Scores every row after `call.edits`. The unfiltered results are those of the unedited logits."""
    assert call.edits is not None
    edits, history, divided_by = call.edits
    if call.vocab_size is None:
        raise ValueError(
            "With check=False, edits to plain shards need vocab_size to check their ids. Pass it."
        )
    logits, shard = call.logits, call.shard
    width = logits.shape[-1] if call.head is None else shard.columns
    place = Place(shard.start, width, logits.dtype, logits.device, divided_by)
    prepared = _prepared(_Same(edits), place, call.vocab_size)
    backend = kernels.choose(call.backend, logits.device.type, logits.dtype)
    editor = prepared.editor(backend, history, call.targets != IGNORE_INDEX)
    if not call.plan.unfiltered:
        return _score(call, editor)

    call = dataclasses.replace(call, plan=call.plan._replace(unfiltered=False), inplace_backward=False)
    raw = dataclasses.replace(call, plan=call.plan.without_filters()._replace(token_rank=False), kept=None)
    # This comes first so that its backward runs last, when the edited rows are gone.
    unedited = ops.score_targets(raw) if call.head is None else score_head(raw)
    edited = _score(call, editor)
    return edited._replace(unfiltered_logprobs=unedited.logprobs, unfiltered_entropy=unedited.entropy)


@dataclasses.dataclass(frozen=True, eq=False)
class _Same:
    """Edits as a cache's key, by identity. Comparing their values would read every id on every call."""

    edits: Edits

    def __hash__(self) -> int:
        return id(self.edits)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.edits is self.edits


@functools.lru_cache(maxsize=16)
def _prepared(same: _Same, place: Place, vocab_size: int | None) -> Prepared:
    """Given `vocab_size`, it validates the edits first."""
    if vocab_size is not None:
        validate(same.edits, vocab_size)
    return Prepared(same.edits, place)


def _score(call: Call, editor: Editor) -> Results:
    if call.head is not None:
        return score_head(call, editor)
    return Results._make(_ScoreEdited.apply(call.logits, call, editor))


class _ScoreEdited(torch.autograd.Function):
    """Runs the search on a few chunks of edited rows. Backward edits them again, so no copy is saved."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: Call, editor: Editor) -> tuple[Tensor | None, ...]:
        backend, shard = kernels.load(editor.backend), call.shard
        # The chunks share a buffer of half the logits' bytes. All ranks cut them alike.
        count = len(call.targets)
        size = max(math.ceil(count * logits.dtype.itemsize / editor.dtype.itemsize / 2), 1)
        spans = [slice(start, min(start + size, count)) for start in range(0, max(count, 1), size)]
        buffer, results, chunks = editor.new_rows(spans[0].stop), [], []
        for span, part in zip(spans, _parts(call, spans), strict=True):
            bound = backend(editor.select(span).edit(logits, span.start, buffer), shard)
            scores, sets = replay.forward(bound, part)
            results.append(scores.results)
            chunks.append((bound.block_max, scores.state, sets))
        save(ctx, (logits, chunks))
        ctx.set_materialize_grads(False)
        ctx.editor, ctx.spans, ctx.shard, ctx.inplace = editor, spans, shard, call.inplace_backward
        return tuple(
            None if parts[0] is None else shaped(torch.cat(parts), logits.shape[:-1])
            for parts in zip(*results, strict=True)
        )

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (logits, chunks), backend = restore(ctx, tensors), kernels.load(ctx.editor.backend)
        out = logits.detach() if ctx.inplace else prefer_huge_pages(logits.new_empty(logits.shape))
        buffer = ctx.editor.new_rows(ctx.spans[0].stop)
        flat = [grad if grad is None else grad.flatten() for grad in grads[:4]]
        for span, (block_max, state, sets) in zip(ctx.spans, chunks, strict=True):
            editor, upstream = (
                ctx.editor.select(span),
                Upstream._make(g if g is None else g[span] for g in flat),
            )
            bound = backend(editor.edit(logits, span.start, buffer), ctx.shard, block_max)
            editor.chain(replay.backward(bound, state, sets, upstream, inplace=True), logits, out, span.start)
        if ctx.inplace:  # so that autograd refuses to use these logits again
            torch.autograd.graph.increment_version(out)
        return out, None, None


def _parts(call: Call, spans: list[slice]) -> Iterator[Call]:
    """The call on each span of rows. With kept sets it waits for the device once."""
    sets: Iterable[KeptSets | None] = [None] * len(spans)
    if call.kept is not None:
        lists = lists_of(call.kept)
        sizes = torch.stack([lists.offsets[span.stop] - lists.offsets[span.start] for span in spans]).tolist()
        sets = (gather(lists, span, size) for span, size in zip(spans, sizes, strict=True))
    for span, kept in zip(spans, sets, strict=True):
        yield dataclasses.replace(
            call, targets=call.targets[span], settings=call.settings.select(span), kept=kept
        )


def _frozen(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_frozen, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value
