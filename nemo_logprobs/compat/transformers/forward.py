"""Runs a model with the fused head in place of its own, inside the model's own forward call.

FSDP gathers the head's weight only during that call, and both FSDP and DDP start their backward pass from
hooks on its outputs. So the head's `forward` is replaced for one call. It scores the real hidden states, and
returns its own logits for a few made-up rows, the "probe", which the model then scales or caps as usual.
That serves twice. The model's output can be checked against the fused head's arguments. And autograd is told
that the scores depend on that output, and it on them, so the wrappers' hooks run before the head's backward.

A head that the fused one can't stand in for runs as it is, and the model's own logits are scored.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...distributed.dtensor import is_dtensor
from ...kernels.keys import FORMATS
from ...result import TokenLogprobs
from . import check
from .head import LinearHead, Unsupported, adapters, after_the_head, base_layer, find_head, linear_head
from .notices import warn_once

Score = Callable[..., TokenLogprobs]
"""Takes hidden states and the fused head's keywords, or logits and `vocab_size`."""

_VERDICTS: weakref.WeakKeyDictionary[nn.Module, dict[str, str | None]] = weakref.WeakKeyDictionary()
"""For each head, and each set-up that has been checked: why it can't be fused, or None if it can."""


class Outcome(NamedTuple):
    scores: TokenLogprobs
    output: Any  # the model's own


def run_with_head(
    model: nn.Module,
    inputs: Mapping[str, Any],
    score: Score,
    overrides: Mapping[str, Any],
    need_fusion: list[str],
) -> Outcome:
    """Calls `model(**inputs)`, with `score` in place of its head. A first call may run it three times.

    Args:
        overrides: Fields of `LinearHead`, which replace what the model's config states.
        need_fusion: The caller's options that only the fused head has.
    """
    inner, head = find_head(model)
    stated = after_the_head(inner)
    # Some models apply their config's scale before the head, as MiniCPM3 does, or not at all.
    candidates = [stated | dict(overrides), dict(overrides)]
    while True:  # Each turn that fails rules out a candidate.
        replacement = _Replacement(head, candidates, score)
        output = replacement.run(model, inputs)
        if replacement.unfused is not None:
            break
        if replacement.passes_check(output):
            return Outcome(replacement.tied_scores(_logits_of(output)), output)

    logits, vocab_size = _logits_of(output), candidates[0].get("vocab_size")
    problem = f"The fused head can't reproduce {type(inner).__name__}: {replacement.unfused}."
    if overrides.get("logits_dtype", logits.dtype) != logits.dtype:
        need_fusion = [*need_fusion, "logits_dtype"]
    if need_fusion:
        raise ValueError(f"{problem} Leave out {' and '.join(need_fusion)} to score the model's own logits.")
    whole = vocab_size or inner.config.get_text_config().vocab_size
    if replacement.is_sharded and not is_dtensor(logits) and logits.shape[-1] < whole:
        raise ValueError(
            f"{problem} Its own logits are plain shards. Have it return a DTensor, or gather them."
        )
    warn_once(
        head,
        f"{problem} Its own logits are scored instead. The results are right, but the logits and their "
        "gradient are held whole, which takes more memory.",
        stacklevel=3,
    )
    return Outcome(score(logits, vocab_size=vocab_size), output)


def _logits_of(output: Any) -> Tensor:
    return output["logits"] if isinstance(output, Mapping) else output[0]


class _Replacement:
    """The head's `forward` for one call of the model."""

    def __init__(self, head: nn.Module, candidates: list[dict[str, Any]], score: Score) -> None:
        self.head, self.own_forward, self.candidates, self.score = head, head.forward, candidates, score
        self.verdicts = _VERDICTS.setdefault(head, {})
        self.unfused: str | None = "its forward doesn't call its head"  # why the output has the real logits
        self.is_sharded = False
        self.setup = ""  # of the candidate that was scored
        self.scores: list[TokenLogprobs] = []
        self.error: ValueError | None = None
        self.failure: str | None = None  # why that candidate is wrong, where running the model showed it
        self.expected: check.Expected | None = None  # unless that candidate has passed before

    def run(self, model: nn.Module, inputs: Mapping[str, Any]) -> Any:
        try:
            with _replaced_forward(self.head, self):
                output = model(**inputs)
        except (RuntimeError, IndexError) as error:
            if self.expected is None or isinstance(error, torch.OutOfMemoryError):
                raise
            self.failure = f"what follows its head needs the whole batch's logits ({error})"
            return None
        if self.error is not None:
            raise self.error
        return output

    @torch._disable_dynamo
    def __call__(self, hidden: Tensor, *others: Any, **keywords: Any) -> Tensor:
        self.is_sharded = any(is_dtensor(each) for each in self.head.parameters())
        try:
            if others or keywords:
                raise Unsupported("its head takes other inputs than the hidden states, such as adapter_names")
            return self._fuse(hidden)
        except Unsupported as reason:
            self.unfused = str(reason)
        return self.own_forward(hidden, *others, **keywords)

    def _fuse(self, hidden: Tensor) -> Tensor:
        weight = base_layer(self.head).weight
        is_plain = type(weight.data) is Tensor or is_dtensor(weight)  # torchao's subclasses pose as floats
        if weight.dtype not in FORMATS or weight.is_meta or not is_plain:
            raise Unsupported(
                f"its head's weight is quantized or offloaded ({weight.dtype} on {weight.device})"
            )
        probe = check.probe_rows(hidden, weight)
        with check.without_dropout(self.head):
            logits = self.own_forward(probe).detach()
        options = self._choose(logits.dtype)
        fused = linear_head(self.head, hidden, options)
        self.unfused = None
        try:
            self._score(fused, probe, options, logits.dtype)
        except ValueError as error:  # Raised later, as FSDP can't resume a forward that was cut short.
            self.error = error
        return _StandIn.apply(logits, *(each for each in tree_leaves(self.scores) if _has_gradient(each)))

    def _choose(self, dtype: torch.dtype) -> dict[str, Any]:
        """The first candidate that has not failed the check. `dtype` is that of the head's own logits."""
        reasons = []
        for candidate in self.candidates:
            options = {"logits_dtype": dtype if dtype == torch.float32 else None} | candidate
            self.setup = repr((options, dtype, adapters(self.head), len(self.head._forward_hooks)))
            if self.verdicts.get(self.setup) is None:
                return options
            reasons.append(self.verdicts[self.setup])
        raise Unsupported(reasons[0])

    def _score(self, fused: LinearHead, probe: Tensor, options: dict[str, Any], dtype: torch.dtype) -> None:
        self.scores.append(self.score(fused.hidden, **fused.keywords()))
        if self.setup not in self.verdicts:
            with check.without_dropout(self.head):
                self.expected = check.expected(linear_head(self.head, probe, options), dtype)

    def passes_check(self, output: Any) -> bool:
        """Whether the model made of the probe what the fused head would. The verdict is remembered."""
        if self.failure is None and len(self.scores) != 1:
            self.failure = f"its forward calls its head {len(self.scores)} times, and not once"
        if self.failure is None and self.expected is not None:
            try:
                self.expected.require(_logits_of(output))
            except ValueError as error:  # from whichever rank found it
                self.failure = str(error)
        self.verdicts[self.setup] = self.failure
        return self.failure is None

    def tied_scores(self, logits: Tensor) -> TokenLogprobs:
        """`logits` are the model's."""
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
