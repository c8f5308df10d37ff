"""Whether a token's error goes when a router takes its runner-up in place of its marginal expert."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..scoring.noise import FLOAT32_NOISE
from ..scoring.traces import Trace
from .lab import Lab
from .rounding import Rounding
from .variants import Variant

MAX_TOKENS, MAX_SWAPS = 6, 6
"""The tokens that are tried, and for each of them the routers' closest decisions."""


class Swaps(NamedTuple):
    tried: int
    mended: list[Trace]  # each ends at a token whose logprob a swap reproduces
    confirmed: bool


def swap_experts(lab: Lab, side: str, traces: Sequence[Trace], rounding: Rounding) -> Swaps:
    """In float32 the first wrong token of a rollout is tried, since only one swap can have reached it, and
    the match must be exact. In 16 bits rounding hides which is first, so the worst are tried."""
    exact, targets = lab.noise.exact, []
    far = 10 * FLOAT32_NOISE if exact else 8 * rounding.level
    for trace in traces:
        off = ((trace.sizes > far) & ((trace.ours - trace.theirs).abs() > far * trace.unit)).nonzero()[:, 0]
        off = off[:1] if exact else off[trace.sizes[off].argsort(descending=True)[:2]]
        targets += [trace.cut(int(token) + 1) for token in off]
    targets = sorted(targets, key=lambda trace: -trace.sizes[-1].item())[:MAX_TOKENS]
    mended = [trace for trace in targets if _mends(lab, side, trace, rounding)]
    return Swaps(len(targets), mended, len(mended) >= (1 if exact else max(3, len(targets) / 2)))


def _mends(lab: Lab, side: str, trace: Trace, rounding: Rounding) -> bool:
    if (margins := lab.margins(trace)) is None:
        return False
    # The token is predicted at the last position. An earlier swap would show at an uncertain token since.
    witnesses = trace.coordinates["position"][:-1][trace.uncertain[:-1]]
    start = int(witnesses[-1]) if len(witnesses) else 0
    start = start if lab.noise.exact else margins.shape[1] - 1
    width = margins.shape[1] - start
    near = FLOAT32_NOISE / 2 if lab.noise.exact else min(4 * rounding.level, trace.sizes[-1].item() / 4)
    for flat in margins[:, start:].flatten().argsort()[:MAX_SWAPS].tolist():
        again = lab.rescore(side, [trace], Variant(swaps=((flat // width, start + flat % width),)))
        if again and again[0].sizes[-1] < near:
            return True
    return False
