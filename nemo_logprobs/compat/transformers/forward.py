"""Runs a model with the fused head in place of its own, inside the model's own forward call.

FSDP gathers the head's weight only during that call, and both FSDP and DDP start their backward pass from
hooks on its outputs. So the head's `forward` is replaced for one call. It scores the real hidden states, and
returns its own logits for a few made-up rows, the "probe", which the model then scales or caps as usual.
That serves twice. The model's output can be checked against the fused head's arguments. And autograd is told
that the scores depend on that output, and it on them, so the wrappers' hooks run before the head's backward.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...kernels.keys import FORMATS
from ...result import TokenLogprobs
from . import check
from .head import LinearHead, Unsupported, adapters, after_the_head, base_layer, find_head, linear_head

Score = Callable[[LinearHead], TokenLogprobs]

_CHECKED: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
"""For each head, the set-ups in which it has passed the check."""

_UNUSED: weakref.WeakKeyDictionary[nn.Module, dict[str, float]] = weakref.WeakKeyDictionary()
"""For a head that passed only without them, the values that its model's config states."""


def run_with_head(
    model: nn.Module, inputs: Mapping[str, Any], score: Score, **overrides: Any
) -> TokenLogprobs:
    """Calls `model(**inputs)`, with `score` in place of its head. `overrides` are fields of `LinearHead`.

    Returns what `score` did. The first call on a model may run it, and `score`, twice.
    """
    inner, head = find_head(model)
    overrides = {name: value for name, value in overrides.items() if value is not None}
    try:
        base_layer(head)  # so that most refusals come before the model runs
        stated = after_the_head(inner)
        if not stated or _UNUSED.get(head) == stated:
            return _Replacement(head, overrides, score).run(model, inputs)
        try:
            return _Replacement(head, stated | overrides, score).run(model, inputs)
        except _Mismatch as mismatch:
            reason = str(mismatch)
        # Some models apply their config's scale before the head, as MiniCPM3 does, or not at all.
        with contextlib.suppress(_Mismatch):
            outcome = _Replacement(head, overrides, score).run(model, inputs)
            _UNUSED[head] = stated
            return outcome
        raise Unsupported(reason)
    except Unsupported as error:
        raise ValueError(
            f"The fused head can't reproduce {type(inner).__name__}: {error}. token_logprobs on the "
            "model's logits works with any head."
        ) from error.__cause__


class _Mismatch(Unsupported):
    """The model's own logits are not the expected ones."""


class _Replacement:
    """The head's `forward` for one call of the model."""

    def __init__(self, head: nn.Module, options: dict[str, Any], score: Score) -> None:
        self.head, self.own_forward, self.options, self.score = head, head.forward, options, score
        self.scores: list[TokenLogprobs] = []
        self.error: ValueError | None = None
        self.unchecked: tuple[str, check.Expected] | None = None

    def run(self, model: nn.Module, inputs: Mapping[str, Any]) -> TokenLogprobs:
        try:
            with _replaced_forward(self.head, self):
                output = model(**inputs)
        except (RuntimeError, IndexError) as error:
            if not self.scores or isinstance(error, torch.OutOfMemoryError):
                raise
            raise Unsupported(f"what follows its head needs the whole batch's logits ({error})") from error
        return self._finish(output["logits"] if isinstance(output, Mapping) else output[0])

    @torch._disable_dynamo
    def __call__(self, hidden: Tensor, *others: Any, **keywords: Any) -> Tensor:
        if others or keywords:
            raise Unsupported("its head takes other inputs than the hidden states, such as adapter_names")
        weight = base_layer(self.head).weight
        if weight.dtype not in FORMATS or weight.is_meta:
            raise Unsupported(
                f"its head's weight is quantized or offloaded ({weight.dtype} on {weight.device})"
            )
        probe = check.probe_rows(hidden, weight)
        with check.without_dropout(self.head):
            logits = self.own_forward(probe).detach()
        try:
            self._score(hidden, probe, logits.dtype)
        except ValueError as error:  # Raised later, as FSDP can't resume a forward that was cut short.
            self.error = error
        return _StandIn.apply(logits, *(each for each in tree_leaves(self.scores) if _has_gradient(each)))

    def _score(self, hidden: Tensor, probe: Tensor, dtype: torch.dtype) -> None:
        options = {"logits_dtype": dtype if dtype == torch.float32 else None} | self.options
        self.scores.append(self.score(linear_head(self.head, hidden, options)))
        setup = repr((options, dtype, adapters(self.head), len(self.head._forward_hooks)))
        if setup not in _CHECKED.get(self.head, ()):
            with check.without_dropout(self.head):
                self.unchecked = setup, check.expected(linear_head(self.head, probe, options), dtype)

    def _finish(self, logits: Tensor) -> TokenLogprobs:
        """`logits` are the model's."""
        if self.error is not None:
            raise self.error
        if len(self.scores) != 1:
            raise Unsupported(f"its forward calls its head {len(self.scores)} times, and not once")
        if self.unchecked is not None:
            setup, expected = self.unchecked
            try:
                expected.require(logits)
            except ValueError as error:  # from whichever rank found it
                raise _Mismatch(str(error)) from None
            _CHECKED.setdefault(self.head, set()).add(setup)
        return tree_map_only(
            Tensor, lambda x: _Tied.apply(x, logits) if x.requires_grad else x, self.scores[0]
        )


@contextlib.contextmanager
def _replaced_forward(module: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    earlier = vars(module).get("forward")  # transformers' tensor parallelism puts one there
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if earlier is not None:
            vars(module)["forward"] = earlier


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _StandIn(torch.autograd.Function):
    """The probe's logits. The scores' backward waits for theirs, and gets no gradient from it."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, *scores: Tensor) -> Tensor:
        return logits.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Tied(torch.autograd.Function):
    """A score, whose backward also sends zeros through the model's output, and so through its hooks."""

    @staticmethod
    def forward(ctx: Any, score: Tensor, logits: Tensor) -> Tensor:
        ctx.logits = logits.detach()
        return score.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, torch.zeros_like(ctx.logits)
