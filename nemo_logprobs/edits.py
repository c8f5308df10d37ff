"""What vLLM does to a row of logits before the temperature and the filters."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from . import ops, replay
from .arguments import Call
from .guards import first_order
from .head.chunks import score_head
from .kernels.state import Results, Upstream
from .sampling import IGNORE_INDEX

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
        return masks or _shifts(self)


class History(NamedTuple):
    """What precedes each row: its prompt is ids[prompt:output], and its output so far ids[output:end]."""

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
    editor = _Editor(edits, logits, vocab_start, 1.0)
    out = logits.new_empty((len(history.end), logits.shape[-1]), dtype=editor.dtype)
    editor.fill(out, logits.detach(), rows, history)
    return out


def score_edited(call: Call) -> Results:
    """Scores every row after `call.edits`. The unfiltered results are those of the unedited logits."""
    assert call.edits is not None
    edits, history, divided_by = call.edits
    if call.vocab_size is None:
        raise ValueError(
            "With check=False, edits to plain shards need vocab_size to check their ids. Pass it."
        )
    validate(edits, call.vocab_size)
    if call.plan.unfiltered:
        plan = call.plan._replace(unfiltered=False)
        edited = dataclasses.replace(call, plan=plan, inplace_backward=False)
        raw = dataclasses.replace(edited, plan=plan.without_filters()._replace(token_rank=False), kept=None)
        # This comes first so that its backward runs last, when the edited rows are gone.
        unedited = ops.score_targets(raw) if call.head is None else score_head(raw)
        return score_edited(edited)._replace(
            unfiltered_logprobs=unedited.logprobs, unfiltered_entropy=unedited.entropy
        )

    shape, inplace = call.logits.shape[:-1], call.inplace_backward
    history = History(history.ids.clone(), *(bound.reshape(shape) for bound in history[1:]))
    rows = (call.targets != IGNORE_INDEX).view(shape).nonzero(as_tuple=True)
    scored = call.logits if call.head is None else call.logits[..., : call.shard.columns]
    editor = _Editor(edits, scored, call.shard.start, divided_by)
    if call.head is None:
        scored_rows = _ScoreEdited.apply(call.logits, call, rows, history.select(rows), editor, inplace)
        return Results._make(
            each if each is None else each.new_full(shape, each.dtype == torch.bool).index_put(rows, each)
            for each in scored_rows
        )

    history = History(history.ids, *(bound.flatten() for bound in history[1:]))

    def edit(logits: Tensor, numbers: Tensor) -> tuple[Tensor, Callable[[Tensor], None]]:
        out, every = logits.new_empty(logits.shape, dtype=editor.dtype), torch.arange(len(logits))
        slopes = editor.fill(out, logits, (every,), history.select(numbers))
        return out, functools.partial(editor.chain, slopes=slopes)

    return score_head(call, edit)


class _Slopes(NamedTuple):
    """Where the repetition penalty scaled some logits. Every other edit has a slope of 1, or masks."""

    rows: slice
    columns: Tensor
    signs: Tensor  # int8 [rows, columns]: 1 where it divided, -1 where it multiplied, otherwise 0


class _Editor:
    """The edits that fall on one shard, by its own column numbers.

    Masks keep the logits' dtype. A bias or a penalty needs float32 or better, as in vLLM V1.
    """

    def __init__(self, edits: Edits, logits: Tensor, start: int, divided_by: float) -> None:
        self.edits, self.start, self.divided_by = edits, start, divided_by
        self.dtype = torch.promote_types(logits.dtype, torch.float32) if _shifts(edits) else logits.dtype
        mine = range(start, start + logits.shape[-1])

        def columns(ids: Iterable[int]) -> Tensor:
            return logits.new_tensor([i - start for i in ids if int(i) in mine], dtype=torch.int64)

        bias = {i: value / divided_by for i, value in edits.logit_bias if int(i) in mine}
        self.biased, self.bias = columns(bias), logits.new_tensor(list(bias.values()), dtype=self.dtype)
        self.stops = columns(edits.stop_token_ids if edits.min_tokens else ())
        self.forbidden = None
        if edits.allowed_token_ids is not None:
            self.forbidden = logits.new_ones(len(mine), dtype=torch.bool)
            self.forbidden[columns(edits.allowed_token_ids)] = False
        words = [word for word in edits.bad_words if int(word[-1]) in mine]
        self.words_by_length = [
            logits.new_tensor([word for word in words if len(word) == length], dtype=torch.int64)
            for length in set(map(len, words))
        ]

    def fill(self, out: Tensor, logits: Tensor, rows: Index, history: History) -> list[_Slopes]:
        """Writes the edited `logits[rows]` to `out`."""
        for span, run in _runs(rows):
            out[span] = logits[run]
        out.index_add_(1, self.biased, self.bias.expand(len(out), -1))
        slopes = []
        for span in _spans(len(out), max(len(out) // 16, 16)):  # a few rows, so that the tables stay small
            if _penalises(self.edits):
                slopes.append(_Slopes(span, *self._penalise(out[span], history.select(span))))
            self._mask(out[span], history.select(span))
        return slopes

    def chain(self, grad: Tensor, slopes: list[_Slopes]) -> None:
        """Turns the gradient of the edited rows into that of the given ones, in place."""
        if self.edits.repetition_penalty != 1:
            for rows, columns, signs in slopes:
                grad[rows, columns] = self._repeat(grad[rows, columns], signs)

    def _mask(self, out: Tensor, history: History) -> None:
        if self.forbidden is not None:
            out.masked_fill_(self.forbidden, -math.inf)
        produced = history.end - history.output
        if len(self.stops):
            out[(produced < self.edits.min_tokens).nonzero(), self.stops] = -math.inf
        for words in self.words_by_length:
            back = torch.arange(1 - words.shape[1], 0, device=out.device)
            recent = history.ids[(history.end[:, None] + back).clamp(min=0)]
            begun = (recent[:, None] == words[:, :-1]).all(2) & (produced >= len(back))[:, None]
            row, word = begun.nonzero(as_tuple=True)
            out[row, words[word, -1] - self.start] = -math.inf

    def _penalise(self, out: Tensor, history: History) -> tuple[Tensor, Tensor]:
        """Touches only the columns of tokens that occur, and returns them with their `_Slopes.signs`."""
        bounds, (prompt, output, end) = torch.stack(history[1:]).unique(return_inverse=True)
        first = int(bounds[0])
        window = history.ids[first : int(bounds[-1])] - self.start
        places = ((window >= 0) & (window < out.shape[1])).nonzero()[:, 0]
        columns, tokens = window[places].unique(return_inverse=True)

        # With each token's occurrences before each bound, a count between two bounds is a difference.
        before = out.new_zeros((len(bounds), len(columns)))
        after = torch.bucketize(first + places, bounds, right=True)
        before.index_put_((after, tokens), before.new_ones(()), accumulate=True).cumsum_(0)
        so_far, values, edits = before[end], out[:, columns], self.edits
        counts = so_far - before[output]

        signs = ((values > 0).to(torch.int8) * 2 - 1) * (so_far > before[prompt])
        lowered = counts * edits.frequency_penalty + counts.sign() * edits.presence_penalty
        out[:, columns] = self._repeat(values, signs) - lowered / self.divided_by
        return columns, signs

    def _repeat(self, values: Tensor, signs: Tensor) -> Tensor:
        penalty = self.edits.repetition_penalty
        return (values / penalty).where(signs > 0, values * penalty).where(signs != 0, values)


class _ScoreEdited(torch.autograd.Function):
    """Runs the search on a few chunks of edited rows. Backward edits them again, so no copy is saved."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, call: Call, rows: Index, history: History, editor: _Editor, inplace: bool
    ) -> tuple[Tensor | None, ...]:
        bind = functools.partial(ops.bind, call.backend, call.shard)
        numbers = torch.arange(len(call.targets), device=logits.device).view(logits.shape[:-1])[rows]
        results, chunks = [], []
        for span, edited, _ in _chunks(logits, rows, history, editor):
            bound = bind(edited)
            scores, sets = replay.forward(bound, call.select(numbers[span]))
            results.append(scores.results)
            chunks.append((bound.block_max, scores.state, sets))
        saved, ctx.structure = tree_flatten(chunks)
        ctx.save_for_backward(logits, *saved)
        ctx.set_materialize_grads(False)
        ctx.arguments = bind, rows, history, editor, inplace
        return tuple(None if parts[0] is None else torch.cat(parts) for parts in zip(*results, strict=True))

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: tuple[Tensor, ...], *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (logits, *saved), (bind, rows, history, editor, inplace) = tensors, ctx.arguments
        grad = logits.detach() if inplace else bind(logits).new_like_logits(logits.dtype)
        chunks = zip(
            _chunks(logits, rows, history, editor), tree_unflatten(saved, ctx.structure), strict=True
        )
        for (span, edited, slopes), (block_max, state, sets) in chunks:
            upstream = Upstream(*(g if g is None else g[span].clone() for g in grads[:4]))
            replay.backward(bind(edited, block_max), state, sets, upstream, inplace=True)
            editor.chain(edited, slopes)
            for part, run in _runs(tuple(index[span] for index in rows)):
                grad[run] = edited[part]
        unscored = logits.new_ones(logits.shape[:-1], dtype=torch.bool)
        unscored[rows] = False
        for _, run in _runs(unscored.nonzero(as_tuple=True)):
            grad[run] = 0
        return grad, *[None] * 5


def _chunks(
    logits: Tensor, rows: Index, history: History, editor: _Editor
) -> Iterator[tuple[slice, Tensor, list[_Slopes]]]:
    """The edited rows, in one buffer of half the shard's bytes. All ranks cut them alike."""
    count = len(history.end)
    size = math.ceil(math.prod(logits.shape[:-1]) * logits.dtype.itemsize / editor.dtype.itemsize / 2)
    buffer = logits.new_empty((min(size, count), logits.shape[-1]), dtype=editor.dtype)
    for span in _spans(count, max(size, 1)) or [slice(0, 0)]:
        edited, index = buffer[: span.stop - span.start], tuple(index[span] for index in rows)
        yield span, edited, editor.fill(edited, logits, index, history.select(span))


def _spans(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _runs(rows: Index) -> Iterator[tuple[slice, tuple[int | slice, ...]]]:
    """Each run of adjacent rows: its span of `rows`, and its slice of the logits, which needs no gather."""
    table = torch.stack(rows, 1).cpu()
    steps = table.diff(dim=0, prepend=table[:1])
    starts = (steps[:, :-1].ne(0).any(1) | (steps[:, -1] != 1)).nonzero()[:, 0].tolist()
    for start, stop in itertools.pairwise([*starts, len(table)]):
        *leading, first = table[start].tolist()
        yield slice(start, stop), (*leading, slice(first, first + stop - start))


def _penalises(edits: Edits) -> bool:
    return (edits.repetition_penalty, edits.presence_penalty, edits.frequency_penalty) != (1, 0, 0)


def _shifts(edits: Edits) -> bool:
    return _penalises(edits) or any(bias for _, bias in edits.logit_bias)


def _frozen(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_frozen, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value
