"""Runs one case through the public operations."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import log_softmax, token_logprobs
from ..sampling import OFF
from .cases import Case
from .compare import Mismatch, compare_answers, compare_log_softmax, compare_token_logprobs, expect
from .shards import LAYOUTS, Shards

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

CALLS = ("token_logprobs", "token_logprobs with every output", "log_softmax")

OPTIONAL_OUTPUTS = ("entropy", "unfiltered_logprobs", "unfiltered_entropy", "logsumexp")


def check_case(
    case: Case,
    *,
    backend: str | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    group: dist.ProcessGroup | None = None,
    sharding: str = "even",
    check: bool = True,
    inplace_backward: bool = False,
    calls: Sequence[str] = CALLS,
) -> None:
    """Raise `Mismatch` unless every output and gradient agrees with the reference.

    Each of `calls` runs with its backward. Every rank of the group must call this. They pool their results
    before comparing, so they all pass or all raise, and can go on to the next case.
    """
    case, generator = case.to(dtype), torch.Generator().manual_seed(0)
    shards = Shards(case.logits.shape[-1], group, sharding, case.padding)
    shard, targets = shards.take(case.logits), case.targets.to(device)
    settings = {name: getattr(case.sampling, name) for name in OFF}
    moved: dict[str, Any] = {name: x.to(device) for name, x in settings.items() if isinstance(x, Tensor)}
    sampling = dataclasses.replace(case.sampling, **moved)
    keywords: dict[str, Any] = {"backend": backend, **shards.keywords(check)}

    def random(shape: torch.Size) -> Tensor:
        return torch.randn(shape, generator=generator).to(torch.promote_types(dtype, torch.float32))

    def fresh_logits() -> Tensor:
        return LAYOUTS[case.layout](shard.to(device, copy=True)).detach().requires_grad_()

    def backward(logits: Tensor, outputs: list[Tensor], upstream: list[Tensor]) -> Tensor:
        return torch.autograd.grad(outputs, logits, [weight.to(device) for weight in upstream])[0].cpu()

    def check_scores(bare: bool) -> None:
        upstream = {name: random(targets.shape) for name in ("logprobs", *(() if bare else OPTIONAL_OUTPUTS))}
        if bare and case.answers:  # The worked answers give the gradient of logprobs.sum().
            upstream["logprobs"].fill_(1)
        logits = fresh_logits()
        options: dict[str, Any] = dict(keywords, outside=case.outside, inplace_backward=inplace_backward)
        options |= dict.fromkeys(("entropy", "unfiltered", "logsumexp"), not bare)
        out = token_logprobs(logits, targets, sampling, **options)
        gradient = backward(logits, [getattr(out, name) for name in upstream], list(upstream.values()))
        mine = {name: getattr(out, name).detach().cpu() for name in ("in_support", "num_kept", *upstream)}

        (outputs, *others), parts = zip(*shards.exchange((mine, gradient)), strict=True)
        gradient = shards.join(list(parts))
        for rank, results in enumerate(others, 1):
            for name in outputs:
                expect(f"unlike rank 0's, rank {rank}'s {name}", results[name], outputs[name])
        compare_token_logprobs(case, outputs, gradient, upstream)
        compare_answers(case, outputs | ({"gradient": gradient[..., : shards.vocab_size]} if bare else {}))

    def check_distribution() -> None:
        logits, dense = fresh_logits(), random(case.logits.shape)
        out = log_softmax(logits, sampling, targets=targets, **keywords)
        ranks = shards.exchange((out.detach().cpu(), backward(logits, [out], [shards.take(dense)])))
        output, gradient = (shards.join(list(parts)) for parts in zip(*ranks, strict=True))
        compare_log_softmax(case, output, gradient, dense)

    for call in calls:
        try:
            if call == "log_softmax":
                check_distribution()
            else:
                check_scores(bare=call == "token_logprobs")
        except Mismatch as error:
            where = f"backend {backend}, {device}, {dtype}, {len(shards.columns)} {sharding} shard(s)"
            raise Mismatch(f"Case {case.name} ({where}), {call}: {error}.") from None
