"""Logits processors: the penalties, bias and masks that vLLM applies before the temperature and filters."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor

Index = tuple[Tensor, ...]
"""Some rows of the logits: an index for each leading dimension, as from `nonzero(as_tuple=True)`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Edits:
    """A request's logits processors, under vLLM's names. It is falsy when it changes nothing.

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
        order: Whose rules apply. The above are vLLM's. "sglang" subtracts the presence and frequency
            penalties first, then applies the repetition penalty to the output's tokens alone, and adds the
            bias last.
    """

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    order: Literal["vllm", "sglang"] = "vllm"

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

    Rows of one sequence have the same `prompt`, and different sequences don't overlap in `ids`.
    """

    ids: Tensor  # [tokens]. A negative id is padding.
    prompt: Tensor  # [rows], as are the others
    output: Tensor
    end: Tensor

    def select(self, rows: slice | Tensor | Index) -> History:
        return History(self.ids, self.prompt[rows], self.output[rows], self.end[rows])


class ProcessorInputs(NamedTuple):
    """The logits processors of one call, and what they need to know."""

    edits: Edits
    history: History  # of every row. An unscored row's may be anything
    divided_by: float  # the temperature that the logits were already divided by


def validate(edits: Edits, vocab_size: int) -> None:
    """The call runs this, not the constructor, so that a bad value raises on every rank."""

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
    require("order", edits.order in ("vllm", "sglang"), "'vllm' or 'sglang'")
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


def _frozen(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_frozen, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value
