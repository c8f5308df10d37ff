"""The one table of cases: worked examples with their answers, then a few rows from each regime."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from ..sampling import IGNORE_INDEX, Sampling

INF, NAN = math.inf, math.nan

Outside = Literal["include", "-inf"]


@dataclasses.dataclass(frozen=True)
class Case:
    """Whole logits on the CPU, and how to score them.

    Attributes:
        padding: How many columns of junk follow the vocabulary.
        layout: How each shard lies in memory: a key of `shards.LAYOUTS`.
        answers: Values worked out without the reference, by the output's name. "gradient" is that of the
            logprobs' sum. They apply in each dtype that holds the logits exactly.
    """

    name: str
    logits: Tensor
    targets: Tensor
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    outside: Outside = "include"
    padding: int = 0
    layout: str = "contiguous"
    answers: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def to(self, dtype: torch.dtype) -> Case:
        """The same case in another dtype, in which finite logits stay finite."""
        exact, limit = self.logits.double(), torch.finfo(dtype).max
        logits = exact.clamp(-limit, limit).where(exact.isfinite(), exact).to(dtype)
        unchanged = torch.equal(logits.double(), exact)
        return dataclasses.replace(self, logits=logits, answers=self.answers if unchanged else {})


def _worked_examples() -> Iterator[Case]:
    """Most are faults that have been reported against a trainer."""

    def case(
        name: str,
        row: list[float],
        target: int,
        sampling: Sampling,
        outside: Outside = "include",
        **answers: Any,
    ) -> Case:
        logits = torch.tensor(row, dtype=torch.float32)
        return Case(name, logits, torch.tensor(target), sampling, outside, answers=answers)

    p, z, s = [math.log(prob) for prob in (0.5, 0.3, 0.15, 0.05)], [2.0, 1.0, 0.0], Sampling
    yield case("renormalised", p, 1, s(top_p=0.75), logprobs=-0.980829, unfiltered_logprobs=-1.203973)
    yield case("outside-included", p, 2, s(top_p=0.75), logprobs=-1.845827, in_support=False, num_kept=2)
    yield case("outside-inf", p, 2, s(top_p=0.75), "-inf", logprobs=-INF, in_support=False, gradient=[0] * 4)
    yield case("top-k-alone", p, 1, s(top_k=2), logprobs=-0.980829, in_support=True)
    yield case("top-k-ties-kept", [3, 2, 2, 0], 0, s(top_k=2), logprobs=-0.551445, num_kept=3)
    yield case("top-k-ties-cut", [3, 2, 2, 0], 0, s(top_k=2, keep_top_k_ties=False), logprobs=-0.313262)
    yield case("target-wins-its-tie", [3, 2, 2, 0], 2, s(top_k=2, keep_top_k_ties=False), logprobs=-1.313262)
    yield case("top-p-ties-kept", [0, 0, 0, 0], 3, s(top_p=0.3, keep_top_p_ties=True), logprobs=-1.386294)
    yield case("top-p-ties-cut", [0, 0, 0, 0], 3, s(top_p=0.3), gradient=[-0.5, 0, 0, 0.5], num_kept=2)
    yield case("min-p-first", p, 0, s(top_p=0.6, min_p=0.5), logprobs=0, num_kept=1)
    yield case("min-p-last", p, 0, s(top_p=0.6, min_p=0.5, min_p_last=True), logprobs=-0.470004, num_kept=2)
    q, first = [math.log(prob) for prob in (0.4, 0.3, 0.2, 0.1)], functools.partial(s, top_p_first=True)
    yield case("top-p-after-top-k", q, 0, s(top_k=3, top_p=0.75), logprobs=-0.559616, num_kept=2)
    yield case("top-p-first", q, 0, first(top_k=3, top_p=0.75), logprobs=-0.810930, num_kept=3)
    yield case("top-p-first-then-top-k", q, 0, first(top_k=2, top_p=0.5), logprobs=-0.559616, num_kept=2)
    yield case("top-p-first-then-min-p", q, 0, first(top_p=0.5, min_p=0.6), logprobs=-0.559616, num_kept=2)
    yield case("top-p-first-cuts-top-k-ties", [0] * 10, 9, first(top_k=2, top_p=0.45), num_kept=5)
    gradient = [-1.733627, 1.765379, -0.031752]
    yield case("temperature", z, 1, s(temperature=0.5), logprobs=-2.142932, gradient=gradient)
    yield case("entropy-after-temperature", z, 0, s(temperature=0.5), entropy=0.441057)
    yield case("greedy", z, 1, s(temperature=0, top_k=1, top_p=0.1), logprobs=-1.407606, num_kept=3)
    yield case("temperature-not-in-bfloat16", [20.125, 20], 1, s(temperature=0.6), logprobs=-0.802729)
    yield case("maximum-subtracted-first", [30.0614, 29.96], 1, s(temperature=0.01))
    yield case("a-bound-per-filter", [0, -0.1, -2.2, -9], 0, s(top_k=3, top_p=0.51), logprobs=-0.644397)
    yield case("vocabulary-does-not-divide", [0, 1, 2, 3, 4], 3, s(), logprobs=-1.451914)
    yield case("no-factor-of-ranks", [0, 0, 0, 0], 0, s(), gradient=[0.75, -0.25, -0.25, -0.25])
    yield case("masked-target", [0, -INF, 0], 1, s(), logprobs=-INF, in_support=False, gradient=[0] * 3)
    yield case("saturated", [3e38, -3e38], 1, s(temperature=0.5), in_support=True, gradient=[-2, 2])
    yield case("one-token", [-7], 0, s(top_p=0.5), logprobs=0, entropy=0, num_kept=1)


def _regimes() -> Iterator[Case]:
    generator, s = torch.Generator().manual_seed(0), Sampling

    def flat(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def peaked(*shape: int) -> Tensor:
        """Like a language model's: a few tokens hold most of the mass, and most blocks hold none."""
        return flat(*shape) + flat(*shape).square()

    def tied(*shape: int) -> Tensor:
        return flat(*shape).round()

    def case(name: str, logits: Tensor, sampling: Sampling, **fields: Any) -> Case:
        """The rows' targets are in turn a likely token, any token at all, and the likeliest."""
        rows = logits.flatten(0, -2)
        order = rows.nan_to_num(0, INF, -INF).argsort(dim=1, descending=True, stable=True)
        places = torch.randint(rows.shape[1], (len(rows), 1), generator=generator)
        places[0::3] %= 4
        places[2::3] = 0
        return Case(name, logits, order.gather(1, places).view(logits.shape[:-1]), sampling, **fields)

    both = s(temperature=0.6, top_k=20, top_p=0.95)
    yield case("peaked-unfiltered", peaked(3, 1000), s(temperature=0.7))
    yield case("peaked-top-p", peaked(3, 5003), s(top_p=0.95))
    yield case("peaked-top-k", peaked(3, 5003), s(top_k=50))
    yield case("peaked-both", peaked(3, 2048), both)
    yield case("peaked-min-p", peaked(3, 777), s(temperature=1.3, min_p=0.02))
    yield case("flat-top-p", flat(3, 3001), s(top_p=0.95))
    yield case("flat-k-above-the-block-count", flat(2, 1500), s(top_k=900, top_p=0.8))
    yield case("flat-min-p-first", flat(2, 600), s(top_k=200, top_p=0.8, min_p=0.15))
    yield case("flat-min-p-last", flat(2, 600), s(top_k=200, top_p=0.8, min_p=0.15, min_p_last=True))
    yield case("outside-rows", flat(4, 300), s(top_k=3), outside="-inf")
    yield case("sorted", flat(2, 700).sort().values, s(top_k=70, top_p=0.9))
    yield case("all-negative", flat(2, 300) - 200, both)
    yield case("last-bits-decide", 1 + flat(2, 400) * 1e-6, s(top_k=99, top_p=0.5, keep_top_k_ties=False))

    for k_ties, p_ties in ((False, False), (False, True), (True, False), (True, True)):
        name = f"ties-k-{'kept' if k_ties else 'cut'}-p-{'kept' if p_ties else 'cut'}"
        sampling = s(top_k=40, top_p=0.9, keep_top_k_ties=k_ties, keep_top_p_ties=p_ties)
        yield case(name, tied(3, 333), sampling)
    # The cut falls in a different shard in each row, with the target on either side of it.
    cuts = s(top_k=torch.tensor([1, 64, 129, 255]), keep_top_k_ties=False)
    yield Case("all-equal-top-k", torch.full((4, 256), 1.5), torch.tensor([255, 64, 0, 254]), cuts)
    cuts = s(top_p=torch.tensor([0.1, 0.5, 0.77]))
    yield Case("all-equal-top-p", torch.full((3, 256), -3.0), torch.tensor([200, 128, 7]), cuts)
    yield case("signed-zeros", flat(3, 150) * 0, s(top_k=70, top_p=0.6, keep_top_k_ties=False))

    per_row = s(
        temperature=torch.tensor([0.7, 0.0, 1.0, 2.0, 0.3]),
        top_k=torch.tensor([5, 2, -1, 500, 0]),
        top_p=torch.tensor([1.0, 0.5, 0.9, 0.3, 1.0]),
        min_p=torch.tensor([0.0, 0.5, 0.001, 0.0, 0.1]),
    )
    yield case("per-row", peaked(5, 500), per_row)
    per_sequence = s(temperature=torch.tensor([[0.5], [0.0]]), top_p=torch.tensor([0.5, 0.9]), top_k=30)
    yield case("broadcast-settings", peaked(2, 2, 200), per_sequence)

    yield case("k-is-1", tied(3, 130), s(top_k=1, keep_top_k_ties=False))
    yield case("k-near-the-vocabulary", flat(3, 130), s(top_k=torch.tensor([129, 130, 131])))
    yield case("p-near-0", tied(3, 130), s(top_p=1e-9))
    yield case("p-near-1", peaked(3, 900), s(top_p=1 - 1e-5))
    yield case("min-p-is-1", tied(3, 130), s(min_p=1.0))
    yield case("huge", flat(3, 130) * 1e37, s(top_k=9))
    yield case("tiny", flat(3, 130) * 1e-39, s(top_k=9, top_p=0.7))
    yield case("cold", peaked(3, 130), s(temperature=0.01, top_k=5))
    yield case("hot", peaked(3, 130), s(temperature=100.0, top_p=0.5))

    masked = peaked(3, 400)
    masked[0, :300], masked[1, 3:], masked[2, ::2] = -INF, -INF, -INF
    yield case("masked-unfiltered", masked, s())
    yield case("masked-filtered", masked, both)

    hostile = peaked(5, 200)
    hostile[0, 199], hostile[1, 70], hostile[2], hostile[4, 0] = NAN, INF, -INF, -NAN
    yield case("broken-unfiltered", hostile, s())
    yield case("broken-filtered", hostile, both)
    ignored = torch.tensor([IGNORE_INDEX] * 3 + [5, IGNORE_INDEX])
    yield Case("ignored-rows-are-not-read", hostile, ignored, both)
    yield Case("all-ignored", flat(2, 70), torch.full((2,), IGNORE_INDEX), both)
    yield case("no-rows", flat(0, 70), both)
    yield case("no-positions", flat(2, 0, 70), both)

    yield case("padding", peaked(3, 250), both, padding=6)
    yield case("padding-does-not-mend-a-row", hostile[2:4], s(), padding=120)
    for width in (7, 63, 64, 65, 127, 129):
        yield case(f"width-{width}", flat(2, width), s(top_k=width - 1, top_p=0.9))
    for layout in ("shifted", "transposed", "sequence-first", "strided", "unaligned"):
        yield case(f"layout-{layout}", peaked(2, 2, 203), both, layout=layout)

    first = functools.partial(s, top_p_first=True)
    yield case("top-p-first-peaked", peaked(6, 2048), first(temperature=0.9, top_k=20, top_p=0.8))
    yield case("top-p-first-per-row", peaked(5, 500), dataclasses.replace(per_row, top_p_first=True))
    cut_k = first(top_k=40, top_p=torch.tensor([0.2, 0.35, 0.45, 0.9]), min_p=0.01, keep_top_k_ties=False)
    yield case("top-p-first-ties", tied(4, 333), cut_k)
    yield case(
        "top-p-first-ties-kept", tied(3, 333), dataclasses.replace(cut_k, top_p=0.4, keep_top_p_ties=True)
    )


def large_cases() -> Iterator[Case]:
    """Faults between a GPU's warps, or between its programs, show only at sizes too slow to interpret."""
    generator = torch.Generator().manual_seed(0)
    for name, shape in (("wide", (3, 151_937)), ("tall", (300, 1_001))):
        noise = torch.randn((2, *shape), generator=generator, dtype=torch.float64)
        logits = ((noise[0] + noise[1].square()) * 2).round() / 2
        targets = logits.topk(3).indices[:, 2]
        yield Case(f"{name}-top-p", logits, targets, Sampling(temperature=1.5, top_p=0.9))
        yield Case(f"{name}-top-k", logits, targets, Sampling(top_k=500, keep_top_k_ties=False))


CASES = (*_worked_examples(), *_regimes())
