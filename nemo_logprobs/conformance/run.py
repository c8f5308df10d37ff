"""Runs one case through the public operations."""

from __future__ import annotations

import dataclasses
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

OPTIONAL_OUTPUTS = ("entropy", "unfiltered_logprobs", "unfiltered_entropy")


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
) -> None:
    """Raise `Mismatch` unless every output and gradient agrees with the reference.

    There are three calls, each with its backward: `token_logprobs` bare, the same with every optional
    output, and `log_softmax`. Every rank of the group must call this. They pool their results before
    comparing, so they all pass or all raise, and can go on to the next case.
    """
    case, generator = case.to(dtype), torch.Generator().manual_seed(0)
    shards = Shards(case.logits.shape[-1], group, sharding, case.padding)
    shard, targets = shards.take(case.logits), case.targets.to(device)
    settings = {name: getattr(case.sampling, name) for name in OFF}
    moved: dict[str, Any] = {name: x.to(device) for name, x in settings.items() if isinstance(x, Tensor)}
    sampling = dataclasses.replace(case.sampling, **moved)
    keywords = {"backend": backend, **shards.keywords(check)}

    def random(shape: torch.Size) -> Tensor:
        return torch.randn(shape, generator=generator).to(torch.promote_types(dtype, torch.float32))

    def fresh_logits() -> Tensor:
        return LAYOUTS[case.layout](shard.to(device, copy=True)).detach().requires_grad_()

    def backward(logits: Tensor, outputs: list[Tensor], upstream: list[Tensor]) -> Tensor:
        return torch.autograd.grad(outputs, logits, [weight.to(device) for weight in upstream])[0].cpu()

    def score(upstream: dict[str, Tensor]) -> dict[str, Tensor]:
        logits, more = fresh_logits(), len(upstream) > 1
        options: dict[str, Any] = {"entropy": more, "unfiltered": more, "inplace_backward": inplace_backward}
        out = token_logprobs(logits, targets, sampling, outside=case.outside, **options, **keywords)
        gradient = backward(logits, [getattr(out, name) for name in upstream], list(upstream.values()))
        outputs = {name: getattr(out, name).detach().cpu() for name in ("in_support", "num_kept", *upstream)}
        return {**outputs, "gradient": gradient}

    def distribution() -> dict[str, Tensor]:
        logits = fresh_logits()
        out = log_softmax(logits, sampling, targets=targets, **keywords)
        return {"log_softmax": out.detach().cpu(), "gradient": backward(logits, [out], [shards.take(dense)])}

    every = {name: random(targets.shape) for name in ("logprobs", *OPTIONAL_OUTPUTS)}
    bare = {"logprobs": torch.ones_like(every["logprobs"]) if case.answers else every["logprobs"]}
    dense = random(case.logits.shape)
    by_call = list(zip(*shards.exchange([score(bare), score(every), distribution()]), strict=True))

    try:
        for upstream, ranks in zip((bare, every), by_call, strict=False):
            call = "token_logprobs" if upstream is bare else "token_logprobs with every output"
            outputs, gradient = ranks[0], shards.join([results.pop("gradient") for results in ranks])
            for rank, results in enumerate(ranks[1:], 1):
                for name in outputs:
                    expect(f"unlike rank 0's, rank {rank}'s {name}", results[name], outputs[name])
            compare_token_logprobs(case, outputs, gradient, upstream)
            of_the_sum = {"gradient": gradient[..., : shards.vocab_size]} if upstream is bare else {}
            compare_answers(case, outputs | of_the_sum)
        call = "log_softmax"
        output, gradient = (shards.join([results[name] for results in by_call[2]]) for name in by_call[2][0])
        compare_log_softmax(case, output, gradient, dense)
    except Mismatch as error:
        where = f"backend {backend}, {device}, {dtype}, {len(shards.columns)} {sharding} shard(s)"
        raise Mismatch(f"Case {case.name} ({where}), {call}: {error}.") from None
