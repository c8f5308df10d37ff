"""Stage a fault on a few rollouts, and test whether that reproduces a side's logprobs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from ..scoring.noise import BFLOAT16, FLOAT32_NOISE, Z_CLEAR
from ..scoring.traces import Trace
from .rescore import Rescorer
from .rounding import lead, measure, rerounded, uncertain_sizes
from .variants import Variant

PROBE = 24
"""The first tokens of a rollout, on which the variants of a fault in its prompt compete."""

PROMISING = 0.85
"""A fault is given up as soon as it leaves more than this share of the error."""

_LEFT_WRONG = 1 / 50  # in float32, the share of wrong tokens that may stay so, as flips at a filter's edge

Variants = Callable[[Trace], Sequence[Variant]]


class Trial(NamedTuple):
    """Some rollouts, before and after a fault was staged."""

    before: list[Trace]
    after: list[Trace]
    fell: bool  # the errors fell by more than chance gives
    confirmed: bool  # and what is left is rounding

    @property
    def share_removed(self) -> float:
        return 1 - distance(self.after) / max(distance(self.before), 1e-30)


def distance(traces: Sequence[Trace]) -> float:
    """The mean absolute error in log-odds, up to 1 a token: a flip at a filter's edge must not decide."""
    odds = BFLOAT16.stabilise
    errors = torch.cat([(odds(x.ours) - odds(x.theirs)) * x.unit.min() / x.unit for x in traces])
    return errors.abs().clamp(max=1).nanmean().nan_to_num().item()


class Stage:
    """Where one side's experiments run."""

    def __init__(self, rescorer: Rescorer, side: str) -> None:
        self.rescorer, self.side = rescorer, side

    def run(self, subjects: Iterable[Trace], variants: Variants) -> Trial | None:
        """Each rollout gets the variant that suits it best: its own amount of padding, for example."""
        before: list[Trace] = []
        after: list[Trace] = []
        for trace in subjects:
            options = [variant for variant in variants(trace) if self._can_run(trace, variant)]
            if not options:
                continue
            best = options[0]
            if len(options) > 1:
                best = min(options, key=lambda variant: self.error_left(trace.cut(PROBE), variant))
            again = self.rescorer.rescore(self.side, [trace], best)
            if again is None:
                return None
            before, after = [*before, trace], after + again
            if distance(after) > PROMISING * distance(before):
                return None
        return self._trial(before, after) if before else None

    def error_left(self, trace: Trace, variant: Variant) -> float:
        """Its `distance` under the variant, or infinity if it cannot be run."""
        again = self._can_run(trace, variant) and self.rescorer.rescore(self.side, [trace], variant)
        return distance(again) if again else math.inf

    def special_ids(self, *roles: str) -> list[int]:
        """The ids that the model's config and its tokenizer give to roles such as "bos_token_id"."""
        model = self.rescorer.model
        try:
            tokenizer = model.checkpoint and model.checkpoint.tokenizer()
        except ValueError:
            tokenizer = None
        values = (
            getattr(source, role, None) for role in roles for source in (tokenizer, self.rescorer.config)
        )
        ids = (value[0] if value and isinstance(value, list) else value for value in values)
        return list(dict.fromkeys(x for x in ids if isinstance(x, int) and 0 <= x < model.vocab_size))

    def _can_run(self, trace: Trace, variant: Variant) -> bool:
        length = len(variant.prefix) + variant.first_position + len(trace.one.ids) - 1
        has_context = variant.dropped < trace.one.compared[0]
        return has_context and length <= (self.rescorer.model.max_length or math.inf)

    def _trial(self, before: list[Trace], after: list[Trace]) -> Trial:
        noise = self.rescorer.noise
        if noise.is_float32:
            wrong, left = (int((uncertain_sizes(x) > FLOAT32_NOISE).sum()) for x in (before, after))
            return Trial(before, after, fell=True, confirmed=wrong > 0 and left <= wrong * _LEFT_WRONG)
        rounding = measure(rerounded(self.rescorer, self.side, before))
        # A fault that enlarges the logits enlarges the unit of noise too, which is no better fit.
        pairs = zip(before, after, strict=True)
        in_same_units = [dataclasses.replace(old, unit=old.unit.maximum(new.unit)) for old, new in pairs]
        # These rollouts were picked for their errors, so rounding anew would lower them a little.
        fell = bool(lead(in_same_units, after, rounding).max() > Z_CLEAR)
        return Trial(before, after, fell, fell and noise.accounts_for(uncertain_sizes(after), rounding))


def descend(cost: Callable[[int], float], start: int, step: int, allowed: range) -> int:
    """A pattern search for a whole number: move by `step` while that lowers the cost, and then halve it."""
    best = start
    while step:
        nearest = min((x for x in (best, best - step, best + step) if x in allowed), key=cost)
        if nearest == best:
            step //= 2
        best = nearest
    return best
