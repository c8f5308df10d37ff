"""Whether a token's error goes when a router takes its runner-up in place of its marginal expert."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..scoring.noise import FLOAT32_NOISE, Rounding
from ..scoring.traces import Trace
from .rescore import Rescorer
from .variants import Variant

MAX_TOKENS, MAX_SWAPS = 6, 6
"""The tokens that are tried, and for each of them the routers' closest decisions."""

_FAR_IN_FLOAT32 = 10 * FLOAT32_NOISE  # a smaller error may be the after-effect of an earlier swap
_MENDED_SHARE = 1 / 3  # in float32. Slightly different weights flip a router too, but move the rest as well
_LEAST_MENDED = 3  # in 16 bits, fewer tokens could be mended by luck


class Swaps(NamedTuple):
    tried: int
    mended: list[Trace]  # each ends at a token whose logprob a swap reproduces
    confirmed: bool


def swap_experts(rescorer: Rescorer, side: str, traces: Sequence[Trace], rounding: Rounding) -> Swaps:
    """In float32 the first wrong token of a rollout is tried, since only one swap can have reached it, and
    the match must be exact. In 16 bits rounding hides which is first, so the worst are tried."""
    noise, targets = rescorer.noise, []
    far = _FAR_IN_FLOAT32 if noise.is_float32 else noise.far(rounding)
    for trace in traces:
        off = ((trace.sizes > far) & ((trace.ours - trace.theirs).abs() > far * trace.unit)).nonzero()[:, 0]
        off = off[:1] if noise.is_float32 else off[trace.sizes[off].argsort(descending=True)[:2]]
        targets += [trace.cut(int(token) + 1) for token in off]
    targets = sorted(targets, key=lambda trace: -trace.sizes[-1].item())[:MAX_TOKENS]
    mended = [trace for trace in targets if _mends(rescorer, side, trace, rounding)]
    needed = (
        max(1, _MENDED_SHARE * len(targets)) if noise.is_float32 else max(_LEAST_MENDED, len(targets) / 2)
    )
    return Swaps(len(targets), mended, len(mended) >= needed)


def _mends(rescorer: Rescorer, side: str, trace: Trace, rounding: Rounding) -> bool:
    if (margins := rescorer.margins(trace)) is None:
        return False
    if rescorer.noise.is_float32:
        # The token is predicted at the last position. An earlier swap would show at an uncertain token since.
        witnesses = trace.coordinates["position"][:-1][trace.uncertain[:-1]]
        start = int(witnesses[-1]) if len(witnesses) else 0
        near = 1.0  # the tolerance
    else:
        start = margins.shape[1] - 1
        near = min(rounding.caps[0].item(), trace.sizes[-1].item() / 4)
    width = margins.shape[1] - start
    for flat in margins[:, start:].flatten().argsort()[:MAX_SWAPS].tolist():
        again = rescorer.rescore(side, [trace], Variant(swaps=((flat // width, start + flat % width),)))
        if again and again[0].sizes[-1] < near:
            return True
    return False
