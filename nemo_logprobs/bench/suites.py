"""What `--head`, `--divergence` and `--all` measure: our calls, and what a user would write instead."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

import nemo_logprobs as nl

from ..api import Kind
from ..policy import SamplingLogprobsMixin
from .calls import TOP, Entry, Tensors
from .records import SETTINGS, BenchPlan

LOGITS, HIDDEN, HEAD, FLAT_HEAD = ("logits",), ("hidden",), ("hidden", "weight"), ("flat", "weight")
TOP_P, BOTH, TOP_K = SETTINGS["top-p"], SETTINGS["both"], nl.Sampling(top_k=TOP)
SAMPLED: dict[str, Any] = {"sample_grad_below": 2**-9}
KL_WEIGHT = 0.04

Score = Callable[[Tensors], Any]


def for_plan(plan: BenchPlan) -> list[Entry]:
    return head() if plan.head else divergences() if plan.divergence else every_call() if plan.all else []


def plain_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    """Their negatives."""
    return cross_entropy(logits, targets, reduction="none")


def plain_divergence(kind: str, logits: Tensor, teacher_logits: Tensor) -> Tensor:
    log_q, log_p = logits.float().log_softmax(-1), teacher_logits.float().log_softmax(-1)
    q = log_q.exp()
    if kind == "reverse_kl":
        return (q * (log_q - log_p)).sum(-1)
    log_m = log_q.logaddexp(log_p) - math.log(2)
    return (q * (log_q - log_m) + log_p.exp() * (log_p - log_m)).sum(-1) / 2


def _loss(out: nl.TokenLogprobs) -> tuple[Tensor, Tensor]:
    """Every float result that was asked for enters it."""
    loss = out.logprobs
    for other in (out.unfiltered_logprobs, out.entropy):
        if other is not None:
            loss = loss + KL_WEIGHT * other
    return loss, out.num_kept


def _on_logits(sampling: nl.Sampling = nl.Sampling(), **options: Any) -> Score:
    return lambda t: _loss(nl.token_logprobs(t.logits, t.targets, sampling, **options))


def _fused(
    sampling: nl.Sampling = nl.Sampling(), hidden: str = "hidden", weight: str = "weight", **options: Any
) -> Score:
    return lambda t: _loss(
        nl.linear_token_logprobs(getattr(t, hidden), getattr(t, weight), t.targets, sampling, **options)
    )


def _dense(t: Tensors) -> Tensor:
    return plain_logprobs(linear(t.hidden, t.weight), t.targets)


def _dense_frozen(t: Tensors) -> Tensor:
    return plain_logprobs(linear(t.hidden, t.frozen), t.targets)


def _liger_head(t: Tensors) -> Tensor:
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction

    return LigerFusedLinearScaledCrossEntropyFunction.apply(t.hidden, t.weight, t.targets)


def head() -> list[Entry]:
    ours = functools.partial(Entry, leaves=HEAD, against=("dense", "dense-float32"), memory=True)

    def replayed(t: Tensors) -> tuple[Tensor, Tensor]:
        return _loss(nl.linear_token_logprobs(t.hidden, t.weight, t.targets, TOP_K, kept=t.kept))

    return [
        Entry("dense", _dense, HEAD),
        Entry("dense-float32", lambda t: plain_logprobs(linear(t.hidden, t.weight).float(), t.targets), HEAD),
        Entry("dense-frozen", _dense_frozen, HIDDEN),
        ours("liger", _liger_head),
        ours(
            "unfused-top-p",
            lambda t: _loss(nl.token_logprobs(linear(t.hidden, t.weight), t.targets, TOP_P)),
            memory=False,
        ),
        ours("no-filter", _fused()),
        ours("half-zero", _fused(), half_zero=True, memory=False),
        ours("frozen", _fused(weight="frozen"), leaves=HIDDEN, against=("dense-frozen",)),
        ours("sampled", _fused(**SAMPLED)),
        ours("top-p-kl", _fused(TOP_P, unfiltered=True)),
        ours("top-p-kl-sampled", _fused(TOP_P, unfiltered=True, **SAMPLED)),
        ours("top-p", _fused(TOP_P)),
        ours("both", _fused(BOTH)),
        ours("replayed", replayed),
        ours("flat", _fused(TOP_P, "flat"), leaves=FLAT_HEAD),
        ours("flat-sampled", _fused(TOP_P, "flat", **SAMPLED), leaves=FLAT_HEAD),
    ]


def _two_heads(kind: str, hidden: Tensor, weight: Tensor, teacher: Tensor, teacher_weight: Tensor) -> Tensor:
    return plain_divergence(kind, linear(hidden, weight), linear(teacher, teacher_weight))


def _liger_jsd(*heads: Tensor) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    labels = heads[0].new_zeros(len(heads[0]), dtype=torch.int64)
    return LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0)(*heads, labels)


def _of_logits(loss: Callable[..., Tensor], *first: Any, **options: Any) -> Score:
    return lambda t: loss(*first, t.logits, t.teacher_logits, **options)


def _of_heads(loss: Callable[..., Tensor], *first: Any, **options: Any) -> Score:
    return lambda t: loss(*first, t.hidden, t.weight, t.teacher, t.frozen, **options)


def divergences() -> list[Entry]:
    entries: list[Entry] = []
    kinds: tuple[Kind, ...] = ("reverse_kl", "jsd")
    for kind in kinds:
        on_logits = functools.partial(Entry, leaves=LOGITS, setting=kind, memory=True, compared=True)
        entries += [
            on_logits("divergence", _of_logits(nl.divergence, kind=kind), against=("eager", "compiled")),
            on_logits("eager", _of_logits(plain_divergence, kind)),
            on_logits("compiled", _of_logits(torch.compile(plain_divergence), kind)),
        ]
    dense = functools.partial(Entry, leaves=HEAD, setting="reverse_kl")
    fused = functools.partial(dense, against=("two-heads", "two-heads-compiled"), memory=True)
    return [
        *entries,
        dense("two-heads", _of_heads(_two_heads, "reverse_kl")),
        dense("two-heads-compiled", _of_heads(torch.compile(_two_heads), "reverse_kl")),
        fused("fused-both", _of_heads(nl.linear_divergence, sampling=BOTH)),
        fused("fused", _of_heads(nl.linear_divergence)),
        fused("fused-sampled", _of_heads(nl.linear_divergence, **SAMPLED)),
        Entry("liger", _of_heads(_liger_jsd), HEAD, setting="jsd"),
        Entry("fused", _of_heads(nl.linear_divergence, kind="jsd"), HEAD, ("liger",), "jsd", memory=True),
    ]


def every_call() -> list[Entry]:
    """Plain torch casts logits to float32, to give the precision that ours do. Its heads don't."""
    worker = SamplingLogprobsMixin()
    worker.cfg = {"generation": {"backend": "vllm", "temperature": 1.0}}

    def no_filter(t: Tensors) -> Tensor:
        return plain_logprobs(t.logits.float(), t.targets)

    def whole(t: Tensors) -> Tensor:
        return t.logits.float().log_softmax(-1)

    def with_entropy(t: Tensors) -> Tensor:
        logprobs = whole(t)
        return logprobs.gather(1, t.targets[:, None])[:, 0] - KL_WEIGHT * (logprobs.exp() * logprobs).sum(1)

    def over_sets(t: Tensors) -> Tensor:
        return t.logits.gather(1, t.top_ids).float().log_softmax(1)[:, 0]

    def shifted(t: Tensors) -> Tensor:
        return plain_logprobs(t.logits.float(), torch.nn.functional.pad(t.targets[1:], (0, 1), value=-100))

    # For each call: ours, plain torch's, and what gets a gradient.
    pairs: dict[str, tuple[Score, Score, tuple[str, ...]]] = {
        "token_logprobs": (_on_logits(), no_filter, LOGITS),
        "with entropy": (_on_logits(entropy=True), with_entropy, LOGITS),
        "with top-p": (_on_logits(TOP_P), no_filter, LOGITS),
        "with top-p and unfiltered": (_on_logits(TOP_P, unfiltered=True), no_filter, LOGITS),
        "with kept": (
            lambda t: nl.token_logprobs(t.logits, t.targets, kept=t.kept).logprobs,
            over_sets,
            LOGITS,
        ),
        "mixin": (
            lambda t: worker.compute_logprobs(t.logits[None], t.targets[None]).logprobs,
            shifted,
            LOGITS,
        ),
        "log_softmax": (lambda t: nl.log_softmax(t.logits), whole, LOGITS),
        "kept_sets": (lambda t: nl.kept_sets(t.logits, TOP_K).ids, lambda t: t.logits.topk(TOP).indices, ()),
        "top_logprobs": (
            lambda t: nl.top_logprobs(t.logits, TOP).logprobs,
            lambda t: whole(t).topk(TOP).values,
            LOGITS,
        ),
        "gather_logprobs": (
            lambda t: nl.gather_logprobs(t.logits, t.top_ids),
            lambda t: whole(t).gather(1, t.top_ids),
            LOGITS,
        ),
        "divergence": (_of_logits(nl.divergence), _of_logits(plain_divergence, "reverse_kl"), LOGITS),
        "linear_token_logprobs": (_fused(), _dense, HEAD),
        "with a frozen head": (_fused(weight="frozen"), _dense_frozen, HIDDEN),
        "with top-p and a KL term": (_fused(TOP_P, unfiltered=True), _dense, HEAD),
        "linear_gather_logprobs": (
            lambda t: nl.linear_gather_logprobs(t.hidden, t.weight, t.top_ids),
            lambda t: linear(t.hidden, t.weight).log_softmax(-1).gather(1, t.top_ids),
            HEAD,
        ),
        "linear_divergence": (_of_heads(nl.linear_divergence), _of_heads(_two_heads, "reverse_kl"), HEAD),
    }
    entries = []
    for call, (ours, plain, leaves) in pairs.items():
        entries += [Entry("ours", ours, leaves, ("plain",), call), Entry("plain", plain, leaves, (), call)]
    return entries
