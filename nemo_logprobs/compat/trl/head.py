"""Our fused head, in the place of the one that TRL adds to its models."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...api import linear_token_logprobs
from ...kept import KeptSets
from ...result import TokenLogprobs
from ...sampling import IGNORE_INDEX
from . import stock_head
from .sampler import Sampler
from .stock_head import HOST


class Scores(NamedTuple):
    """Of the completions' tokens, [B, T]."""

    logprobs: Tensor  # under the sampler's distribution
    for_kl: Tensor  # as TRL computes them: with the temperature, and with the kept sets if it has them
    unfiltered: Tensor
    as_reported: Tensor  # what the engine's logprobs are compared with: the first, or raw ones if asked for
    in_support: Tensor
    num_kept: Tensor

    def result(self) -> TokenLogprobs:
        """For `mismatch_metrics`, which takes the kept mass from the difference of its two logprobs."""
        return TokenLogprobs(
            logprobs=self.as_reported,
            unfiltered_logprobs=self.unfiltered + (self.as_reported - self.logprobs).nan_to_num(),
            in_support=self.in_support,
            num_kept=self.num_kept,
        )


class ScoredModel:
    """Stands for a model in one of TRL's scoring calls, which may run it on a few sequences at a time.

    TRL's forward still runs the backbone, gathers the head's weight and adds any router loss. Only its last
    step, the autograd Function from hidden states to logprobs, is replaced, and only while the model runs.

    Args:
        turns: [B, T], off at the tools' tokens, if the logits processors must start anew after each.
        raw: Whether to score with no temperature, filter or processor too, which takes another product.
        sample_grad_below: As for `linear_token_logprobs`.
    """

    def __init__(
        self, model: Any, sampler: Sampler, turns: Tensor | None, raw: bool, sample_grad_below: float | None
    ) -> None:
        self._model, self._sampler, self._turns, self._raw = model, sampler, turns, raw
        self._sample_grad_below = sample_grad_below
        self._parts: list[Scores] = []  # of whole sequences, [b, S]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)  # such as its config

    def __call__(self, **inputs: Any) -> Any:
        parts_before = len(self._parts)
        with stock_head.replaced_by(lambda named: self._head(inputs, named)):
            output = self._model(**inputs)
        if len(self._parts) != parts_before + 1:
            raise RuntimeError(
                f"The forward of {type(self._model).__name__} did not go through TRL's fused LM head, so the "
                "sampler's filters were not applied. Remove whatever replaces that forward."
            )
        return output

    def scores(self, completion_length: int) -> Scores:
        return Scores(
            *(torch.cat(column)[:, -completion_length:] for column in zip(*self._parts, strict=True))
        )

    def _head(self, inputs: dict[str, Any], named: dict[str, Any]) -> tuple[Tensor | None, ...]:
        """Returns what TRL's function would for the arguments `named`, but with the sampler's logprobs."""
        hidden, support_ids = named["hidden"], named.get("support_ids")
        head = _head_arguments(named)
        rows = _Rows(inputs["labels"].to(hidden.device), named["targets"])
        sampled = self._sampled(rows.scored)
        kept = None
        if support_ids is not None:
            kept = KeptSets.from_padded(support_ids[rows.used][sampled[rows.scored]])

        out = self._sampler.compute_logprobs(
            rows.to_batch(hidden, shift=-1),  # each state goes before the token that it predicts
            self._history(inputs).to(hidden.device),
            token_mask=sampled,
            distribution="drawn",
            kept=kept,
            entropy="entropy" in named["outputs"],
            unfiltered=True,
            sample_grad_below=self._sample_grad_below,
            **head,
        )
        assert out.unfiltered_logprobs is not None

        as_reported = out.logprobs.detach()
        if self._raw:
            with torch.no_grad():
                raw = linear_token_logprobs(hidden, targets=named["targets"], **head)
            as_reported = rows.to_batch(raw.logprobs)

        others: list[Tensor | None] = [None] * (stock_head.NUM_RESULTS - 1)  # the entropy is the first
        if self._needs_stock_pass(named):
            stock_logprobs, *others = stock_head.run(named)
            assert stock_logprobs is not None
            for_kl = rows.to_batch(stock_logprobs)
        else:
            for_kl = out.unfiltered_logprobs if kept is None else out.logprobs
            if out.unfiltered_entropy is not None:
                others[0] = rows.from_batch(out.unfiltered_entropy)

        self._parts.append(
            Scores(out.logprobs, for_kl, out.unfiltered_logprobs, as_reported, out.in_support, out.num_kept)
        )
        return rows.from_batch(out.logprobs), *others

    def _needs_stock_pass(self, named: dict[str, Any]) -> bool:
        """Whether TRL wants something that is neither our filtered results nor our unfiltered ones."""
        replays = named.get("support_ids") is not None
        return (
            named["temperature"] != self._sampler.drawn.temperature
            or (replays and bool(self._sampler.edits))
            or not set(named["outputs"]) <= {"log_probs", "entropy"}
            or named.get("score_ids") is not None
        )

    def _history(self, inputs: dict[str, Any]) -> Tensor:
        """The ids as the sampler's repetition penalty saw them."""
        if self._sampler.penalises_padding:
            return inputs["input_ids"]
        return inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, IGNORE_INDEX)

    def _sampled(self, scored: Tensor) -> Tensor:
        """[B, S]. The mixin takes each run of ones to be the output of one request."""
        if self._turns is None:
            return scored
        first = sum(len(part.logprobs) for part in self._parts)
        turns = self._turns[first : first + len(scored)].to(scored.device, torch.bool)
        nth_scored = (scored.cumsum(1) - 1).clamp(min=0)  # each token's place in its completion
        return scored & turns.gather(1, nth_scored)


def _head_arguments(named: dict[str, Any]) -> dict[str, Any]:
    """TRL's description of the LM head, as our functions take it."""
    hidden, bias = named["hidden"], named["bias"]
    softcap, scale = named["final_logit_softcapping"], named["logit_scale"]
    return {
        "weight": _for_backward(named["weight"], hidden),
        "bias": None if bias is None else _for_backward(bias, hidden),
        # TRL scales before the cap, and we do after it: c tanh(sx / c) = s (c/s) tanh(x / (c/s)).
        "softcap": softcap and softcap / scale,
        "logit_scale": None if scale == 1 else scale,
        "vocab_size": named.get("vocab_size"),
    }


def _for_backward(parameter: Tensor, hidden: Tensor) -> Tensor:
    """The head's weight or bias, in the dtype of the product, and sure to last until the backward pass."""
    if not torch.is_autocast_enabled(hidden.device.type) and parameter.dtype != hidden.dtype:
        return parameter.to(hidden.dtype)
    if hasattr(parameter, "ds_status") and torch.is_grad_enabled():
        return parameter.clone()  # DeepSpeed ZeRO-3 empties the parameter itself when the forward pass ends
    return parameter


class _Rows:
    """Between TRL's rows and [B, S]. On a GPU it has a row for each scored token, and elsewhere for all."""

    def __init__(self, labels: Tensor, targets: Tensor) -> None:
        self.scored = labels != IGNORE_INDEX
        self._sequence, self._position = self.scored.nonzero(as_tuple=True)
        if len(targets) == len(self._position):
            self.used = self.scored.new_ones(len(targets))
        else:  # No row predicts the first token, and prompt tuning puts rows of its own in front.
            rows_per_sequence = len(targets) // len(labels)
            self.used = pad(self.scored, (rows_per_sequence - labels.shape[1], 0)).flatten()
        if len(self.used) != len(targets) or not torch.equal(targets[self.used], labels[self.scored]):
            raise HOST.error("Expected that its fused head is given the labels in order")

    def to_batch(self, rows: Tensor, shift: int = 0) -> Tensor:
        batch = rows.new_zeros(*self.scored.shape, *rows.shape[1:])
        return batch.index_put_((self._sequence, self._position + shift), rows[self.used])

    def from_batch(self, values: Tensor) -> Tensor:
        scored_values = values[self._sequence, self._position]
        return values.new_zeros(len(self.used)).masked_scatter(self.used, scored_values)
