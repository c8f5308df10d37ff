"""Our fused head, in the place of the one that TRL adds to its models."""

from __future__ import annotations

from typing import Any, NamedTuple
from unittest import mock

import torch
import trl.trainer.utils
from torch import Tensor
from torch.nn.functional import pad

from ...kept import KeptSets
from ...result import TokenLogprobs
from ...sampling import IGNORE_INDEX
from .sampler import Sampler


class Scores(NamedTuple):
    """Of the completions' tokens, [B, T]."""

    logprobs: Tensor  # under the sampler's distribution
    for_kl: Tensor  # as TRL computes them: with the temperature, and with the kept sets if it has them
    unfiltered: Tensor
    in_support: Tensor
    num_kept: Tensor

    def result(self) -> TokenLogprobs:
        return TokenLogprobs(
            logprobs=self.logprobs,
            unfiltered_logprobs=self.unfiltered,
            in_support=self.in_support,
            num_kept=self.num_kept,
        )


class ScoredModel:
    """Stands for a model in one of TRL's scoring calls, which may run it several times.

    TRL's forward still runs the backbone, gathers the head's weight and adds any router loss. Only its last
    step, the autograd Function from hidden states to logprobs, is replaced, and only while the model runs.
    """

    def __init__(self, model: Any, sampler: Sampler, completion_length: int) -> None:
        self._model, self._sampler, self._length = model, sampler, completion_length
        self._stock = trl.trainer.utils._ChunkedLogProbFunction
        self._parts: list[Scores] = []

    def __call__(self, **inputs: Any) -> Any:
        self._inputs, before = inputs, len(self._parts)
        with mock.patch.object(trl.trainer.utils, "_ChunkedLogProbFunction", self):
            output = self._model(**inputs)
        if len(self._parts) != before + 1:
            raise RuntimeError(
                f"The forward of {type(self._model).__name__} did not go through TRL's fused LM head, so the "
                "sampler's filters were not applied. Remove whatever replaces that forward."
            )
        return output

    def scores(self) -> Scores:
        return Scores(*(torch.cat(column) for column in zip(*self._parts, strict=True)))

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        softcap: float | None,
        scale: float,
        outputs: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: None,
    ) -> tuple[Tensor | None, ...]:
        """Takes and returns what TRL's `ChunkedLogProbFunction` does."""
        ids, present, labels = (
            self._inputs[name].to(hidden.device) for name in ("input_ids", "attention_mask", "labels")
        )
        rows = _Rows(labels != IGNORE_INDEX, len(hidden))
        if not torch.is_autocast_enabled(hidden.device.type):
            weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        out = self._sampler.compute_logprobs(
            rows.to_batch(hidden).roll(-1, 1),  # each state goes before the token that it predicts
            ids.masked_fill(present == 0, IGNORE_INDEX),
            token_mask=rows.scored,
            distribution="drawn",
            weight=weight,
            bias=bias,
            # TRL scales before the cap, and we do after it: c tanh(sx / c) = s (c/s) tanh(x / (c/s)).
            softcap=softcap and softcap / scale,
            logit_scale=None if scale == 1 else scale,
            kept=None if support_ids is None else KeptSets.from_padded(support_ids[rows.used]),
            entropy="entropy" in outputs,
            unfiltered=True,
        )
        assert out.unfiltered_logprobs is not None

        for_kl = out.unfiltered_logprobs if support_ids is None else out.logprobs
        entropy = None if out.unfiltered_entropy is None else rows.from_batch(out.unfiltered_entropy)
        if temperature != self._sampler.drawn.temperature or (
            support_ids is not None and self._sampler.edits
        ):
            # TRL's distribution is neither of the two above, so it takes a pass of its own.
            settings = temperature, chunk_size, softcap, scale, outputs, support_ids, score_ids
            stock, entropy, *_ = self._stock.apply(hidden, weight, bias, targets, *settings)
            for_kl = rows.to_batch(stock)

        columns = out.logprobs, for_kl, out.unfiltered_logprobs, out.in_support, out.num_kept
        self._parts.append(Scores(*(column[:, -self._length :] for column in columns)))
        return rows.from_batch(out.logprobs), entropy, None, None, None, None


class _Rows:
    """Between TRL's rows and [B, S]. On a GPU it has a row for each scored token, and elsewhere for all."""

    def __init__(self, scored: Tensor, count: int) -> None:
        self.scored = scored
        if count == int(scored.sum()):
            self.used = scored.new_ones(count)
        else:  # No row predicts the first token, and prompt tuning puts rows of its own in front.
            self.used = pad(scored, (count // len(scored) - scored.shape[1], 0)).flatten()

    def to_batch(self, rows: Tensor) -> Tensor:
        return rows.new_zeros(*self.scored.shape, *rows.shape[1:]).index_put((self.scored,), rows[self.used])

    def from_batch(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.used)).masked_scatter(self.used, values[self.scored])
