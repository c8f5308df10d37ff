"""What vLLM does to a row of logits before the temperature and the filters."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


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

    def select(self, rows: slice | Tensor) -> History:
        return History(self.ids, self.prompt[rows], self.output[rows], self.end[rows])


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


def edited_rows(
    logits: Tensor,
    rows: tuple[Tensor, ...],
    edits: Edits,
    history: History,
    vocab_start: int = 0,
    divided_by: float = 1.0,
) -> Tensor:
    """A differentiable, edited copy of `logits[rows]`. It takes no collective.

    Masks keep the logits' dtype. A bias or a penalty needs float32 or better, as in vLLM V1.

    Args:
        logits: [..., width], the columns from `vocab_start` on.
        rows: An index for each leading dimension, as from `nonzero(as_tuple=True)`.
        history: Of those rows.
        divided_by: The temperature that the logits were already divided by.
    """
    return _EditedRows.apply(logits, rows, history, _Editor(edits, logits, vocab_start, divided_by))


class _Editor:
    """The edits that fall on one shard, by its own column numbers."""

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

    def __call__(self, logits: Tensor, history: History) -> Tensor:
        out = logits.to(self.dtype, copy=True).index_add_(1, self.biased, self.bias.expand(len(logits), -1))
        if _penalises(self.edits):
            self._penalise(out, history)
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
        return out

    def _penalise(self, out: Tensor, history: History) -> None:
        """Only the columns of tokens that occur are touched."""
        first, span = int(history.prompt.min()), len(history.ids)
        window = history.ids[first : int(history.end.max())] - self.start
        places = ((window >= 0) & (window < out.shape[1])).nonzero()[:, 0]
        columns = window[places].unique()

        # With occurrences sorted by token and then by place, a count over any range is a difference.
        keys = (window[places] * span + first + places).sort().values
        prompt, output, end = (torch.searchsorted(keys, columns * span + at[:, None]) for at in history[1:])
        counts, values, edits = (end - output).to(out.dtype), out[:, columns], self.edits

        repeated = torch.where(
            values > 0, values / edits.repetition_penalty, values * edits.repetition_penalty
        )
        lowered = counts * edits.frequency_penalty + counts.sign() * edits.presence_penalty
        out[:, columns] = repeated.where(end > prompt, values) - lowered / self.divided_by


class _EditedRows(torch.autograd.Function):
    """Works a few rows at a time, and redoes them in backward, so that only the result is large."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: tuple[Tensor, ...], history: History, editor: _Editor
    ) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.arguments = rows, history, editor
        out = logits.new_empty((len(history.end), logits.shape[-1]), dtype=editor.dtype)
        for chunk, index in _chunks(rows):
            out[chunk] = editor(logits[index], history.select(chunk))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (logits,), (rows, history, editor) = ctx.saved_tensors, ctx.arguments
        grad = logits.new_zeros(logits.shape)
        for chunk, index in _chunks(rows):
            given = logits[index].requires_grad_()
            with torch.enable_grad():
                edited = editor(given, history.select(chunk))
            grad[index] = torch.autograd.grad(edited, given, upstream[chunk])[0]
        return grad, None, None, None


def _chunks(rows: tuple[Tensor, ...]) -> Iterator[tuple[slice, tuple[Tensor, ...]]]:
    size = max(len(rows[0]) // 64, 8)
    for start in range(0, len(rows[0]), size):
        chunk = slice(start, start + size)
        yield chunk, tuple(index[chunk] for index in rows)


def _penalises(edits: Edits) -> bool:
    return (edits.repetition_penalty, edits.presence_penalty, edits.frequency_penalty) != (1, 0, 0)


def _shifts(edits: Edits) -> bool:
    return _penalises(edits) or any(bias for _, bias in edits.logit_bias)


def _frozen(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_frozen, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value
