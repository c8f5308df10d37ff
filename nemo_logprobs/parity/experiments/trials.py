"""The faults that can be staged, and the test of whether staging one reproduces a side's logprobs."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from ..inputs.plan import Comparison
from ..scoring.noise import FLOAT32_NOISE, Noise
from ..scoring.traces import Trace
from .lab import Lab
from .rounding import at_rounding, lead, measure, rerounded, uncertain_sizes
from .variants import Variant, adapters, after_the_head

MAX_PACKED, MAX_PADDING = 4, 256
"""The most rollouts that are tried as context, and the most padding that is searched for."""

_PACKS = {
    "packed": "after the rollouts before them in the file, as one sequence",
    "leak": "after the rollouts before them in the file, with positions restarted",
    "positions": "with positions that run on from the rollouts before them",
}
_SCANNED = 64  # with learned positions, each amount of padding up to this is tried
_PROBE = 24  # the tokens on which the variants of one fault compete
_PROMISING = 0.85  # a fault is given up unless it leaves less than this share of the first rollout's error


@dataclasses.dataclass(frozen=True)
class Trial:
    """A fault that was staged on some rollouts."""

    cause: str
    remark: str  # which of that cause's faults: a key of advice._FAULTS
    action: str  # what was done, as in "with a BOS token added"
    before: list[Trace]
    after: list[Trace]
    confirmed: bool = False

    @property
    def share_left(self) -> float:
        return distance(self.after) / max(distance(self.before), 1e-30)


def distance(traces: Sequence[Trace]) -> float:
    """The mean absolute error in log-odds, up to 1 a token: a flip at a filter's edge must not decide."""
    odds = Noise("bfloat16").stabilise
    errors = torch.cat([(odds(x.ours) - odds(x.theirs)) * x.unit.min() / x.unit for x in traces])
    return errors.abs().clamp(max=1).nanmean().nan_to_num().item()


class Trials:
    """Experiments for one side, on `subjects`. `earliest` are the first faulty rollouts in the input."""

    def __init__(self, lab: Lab, side: str, subjects: list[Trace], earliest: list[Trace]) -> None:
        self.lab, self.side, self.subjects, self.earliest = lab, side, subjects, earliest
        self._widths = [lab.plan.longest_prompt]  # to which prompts may have been padded
        self._rotary = bool(getattr(lab.config, "rope_parameters", None))

    def best(self) -> Trial | None:
        """The first fault that is confirmed, or else the one that removes the most error, if over half."""
        tried = []
        for trial in filter(None, self._all()):
            if trial.confirmed:
                return trial
            tried.append(trial)
        return min((x for x in tried if x.share_left < 0.5), key=lambda x: x.share_left, default=None)

    def unscaled(self) -> Trial | None:
        if not (steps := after_the_head(self.lab.config)):
            return None
        action = "without the model's " + " and ".join(f"{name} of {x:g}" for name, x in steps.items())
        return self._stage("logit_scale", "unscaled", action, lambda _: [Variant(unscaled=True)])

    def _all(self) -> Iterator[Trial | None]:
        yield self.unscaled()
        if adapters(self.lab.model.model):
            off = [Variant(adapters_off=True)]
            yield self._stage("weights", "adapters", "with the adapters off", lambda _: off)
        for token in self._special("bos_token_id"):
            added = [Variant(prefix=(token,))]
            yield self._stage(
                "prompt", "bos_added", f"with a BOS token ({token}) added", lambda _, v=added: v
            )
        yield self._stage(
            "prompt",
            "bos_dropped",
            "without the prompt's first token",
            lambda trace: [Variant(dropped=1)] * (trace.one.compared[0] > 1),
        )
        yield from self._packing()
        for token in self._special("pad_token_id", "eos_token_id"):
            action = f"with left padding ({token}) attended to"
            yield self._stage("prompt", "padding", action, lambda trace, t=token: self._paddings(trace, t))
        for name in self.lab.plan.also_models:
            if after := self.lab.rescore(self.side, self.subjects, Variant(), name):
                yield self._judged(Trial("weights", "checkpoint", f"by {name}", self.subjects, after))

    def _stage(
        self,
        cause: str,
        remark: str,
        action: str,
        variants: Callable[..., Sequence[Variant]],
        subjects: list[Trace] | None = None,
    ) -> Trial | None:
        """Each rollout gets the variant that suits it best: its own amount of padding, for example."""
        before: list[Trace] = []
        after: list[Trace] = []
        for trace in self.subjects if subjects is None else subjects:
            if not (options := [x for x in variants(trace) if self._fits(trace, x)]):
                continue
            variant = options[0] if len(options) == 1 else min(options, key=lambda x: self._left(trace, x))
            if (again := self.lab.rescore(self.side, [trace], variant)) is None:
                return None
            before, after = [*before, trace], after + again
            if distance(after) > _PROMISING * distance(before):
                return None
        return self._judged(Trial(cause, remark, action, before, after)) if before else None

    def _judged(self, trial: Trial) -> Trial:
        if self.lab.noise.exact:
            wrong, left = (uncertain_sizes(x) > FLOAT32_NOISE for x in (trial.before, trial.after))
            return dataclasses.replace(trial, confirmed=bool(wrong.any() and left.sum() <= wrong.sum() // 50))
        rounding = measure(rerounded(self.lab, self.side, trial.before))
        # These rollouts were picked for their errors, so rounding anew would lower them a little.
        fell = lead(trial.before, trial.after, rounding).max() > 3
        return dataclasses.replace(
            trial, confirmed=bool(fell) and at_rounding(uncertain_sizes(trial.after), rounding)
        )

    def _left(self, trace: Trace, variant: Variant) -> float:
        again = (
            self.lab.rescore(self.side, [trace.cut(_PROBE)], variant) if self._fits(trace, variant) else None
        )
        return distance(again) if again else math.inf

    def _fits(self, trace: Trace, variant: Variant) -> bool:
        start = len(variant.prefix) + variant.first_position
        return start + len(trace.one.ids) - 1 <= (self.lab.model.max_length or math.inf)

    def _special(self, *names: str) -> list[int]:
        """The ids that the model's config and its tokenizer give these roles."""
        try:
            tokenizer = self.lab.model.checkpoint and self.lab.model.checkpoint.tokenizer()
        except ValueError:
            tokenizer = None
        values = (getattr(source, name, None) for name in names for source in (tokenizer, self.lab.config))
        ids = (value[0] if value and isinstance(value, list) else value for value in values)
        return list(
            dict.fromkeys(x for x in ids if isinstance(x, int) and 0 <= x < self.lab.model.vocab_size)
        )

    def _packing(self) -> Iterator[Trial | None]:
        """The earliest faulty rollouts are near the start of their packs, however long the packs are."""
        plan, wanted = self.lab.plan, {trace.one.rollout for trace in self.earliest}
        recent: collections.deque[Comparison] = collections.deque(maxlen=MAX_PACKED)
        before: dict[int, list[list[int]]] = {}
        for one in itertools.takewhile(lambda one: one.rollout <= max(wanted), plan.comparisons()):
            if one.rollout in wanted:
                file = plan.file_of(one.rollout)
                before[one.rollout] = [x.ids for x in recent if plan.file_of(x.rollout) == file]
            recent.append(one)

        def variants(way: str, trace: Trace) -> list[Variant]:
            others = before[trace.one.rollout]
            return [_in_a_pack(others[-count:], way) for count in range(1, len(others) + 1)]

        # RoPE depends only on distances, so an offset merely rounds anew, which may undo a flip by luck.
        for way, action in _PACKS.items():
            if way == "positions" and self._rotary and (self.lab.has_experts or not self.lab.noise.exact):
                continue
            yield self._stage("context", way, action, functools.partial(variants, way), self.earliest)

    def _paddings(self, trace: Trace, token: int) -> list[Variant]:
        """The batch is not known, so the amount is searched for: among the likely widths and on a geometric
        grid, then by a pattern search. With learned positions a near amount is as far off as any other, and
        as none. So if that is what the grid shows, each amount is tried."""

        def left(count: int) -> float:
            return self._left(trace, Variant(prefix=(token,) * count))

        own = trace.one.prompt_length
        likely = [width - own for width in self._widths if 0 < width - own <= MAX_PADDING]
        best = min((*likely, *(4**power for power in range(4))), key=left)
        unpadded = distance([trace.cut(_PROBE)])
        if not self._rotary and unpadded / 4 < left(best) < 2 * unpadded:
            best = min((best, *range(1, _SCANNED + 1)), key=left)
        if left(best) < _PROMISING * unpadded:
            step = best
            while step:
                near = (count for count in (best, best - step, best + step) if 0 < count <= MAX_PADDING)
                best, step = (nearest := min(near, key=left)), step if nearest != best else step // 2
            self._widths.append(own + best)
        return [Variant(prefix=(token,) * best)]


def _in_a_pack(others: list[list[int]], way: str) -> Variant:
    ends = tuple(itertools.accumulate(map(len, others)))
    if way == "positions":
        return Variant(first_position=ends[-1])
    return Variant(prefix=tuple(itertools.chain(*others)), restarts=ends if way == "leak" else ())
