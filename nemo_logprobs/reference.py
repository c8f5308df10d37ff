"""The specification: sort whole rows in float64, and let autograd differentiate.

Logits are [rows, vocabulary], without padding, ignored rows or broken rows. Nothing is validated.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .result import TokenLogprobs
from .sampling import OFF, Sampling, setting


def kept_mask(logits: Tensor, sampling: Sampling, targets: Tensor | None = None) -> Tensor:
    """Which tokens survive the filters."""
    temperature, top_k, top_p, min_p = _columns(sampling, logits)
    place = torch.arange(logits.shape[1], device=logits.device).expand(logits.shape)

    # Descending order. Among equals the target comes first, then the lowest ids.
    order = place if targets is None else (place != targets[:, None]).byte().argsort(dim=1, stable=True)
    x, by_value = logits.detach().double().gather(1, order).sort(dim=1, descending=True, stable=True)
    order = order.gather(1, by_value)

    def with_ties(keep: Tensor, wanted: bool) -> Tensor:
        return x >= x.where(keep, math.inf).amin(1, keepdim=True) if wanted else keep

    likely = x - x[:, :1] >= temperature * min_p.log()
    finite = x > -math.inf
    keep = finite & (likely | sampling.min_p_last)
    keep &= with_ties(keep & (place < top_k), sampling.keep_top_k_ties) | (top_k <= 0)
    measured = finite if sampling.top_p_first else keep
    probs = ((x - x[:, :1]) / temperature).where(measured, -math.inf).softmax(1)
    before = probs.cumsum(1) - probs
    keep &= with_ties(measured & (before < top_p), sampling.keep_top_p_ties) | (top_p == 1)
    return torch.zeros_like(keep).scatter(1, order, keep & likely)


def log_softmax(logits: Tensor, sampling: Sampling, kept: Tensor) -> Tensor:
    """The tempered distribution over the tokens in `kept`, and -inf elsewhere."""
    x = logits.double()
    z = (x - x.detach().amax(1, keepdim=True)) / _columns(sampling, logits)[0]
    lowest = torch.finfo(torch.promote_types(logits.dtype, torch.float32)).min
    z = torch.where(z >= lowest, z, lowest + (x - x.detach()) / _columns(sampling, logits)[0])
    return z.where(kept, -math.inf).log_softmax(1).where(kept, -math.inf)


def token_logprobs(
    logits: Tensor,
    targets: Tensor,
    sampling: Sampling,
    outside: str = "include",
    replayed: list[list[int]] | None = None,
) -> TokenLogprobs:
    """Every output of the real `token_logprobs`, in float64."""
    kept, finite = kept_mask(logits, sampling, targets), logits > -math.inf
    for row, ids in enumerate(replayed or []):
        if ids:
            kept[row] = False
            kept[row, ids] = finite[row, ids]
    is_target = torch.zeros_like(kept).scatter(1, targets[:, None], True)
    scored = kept | (is_target & finite) if outside == "include" else kept
    filtered, unfiltered = log_softmax(logits, sampling, scored), log_softmax(logits, sampling, finite)
    return TokenLogprobs(
        logprobs=filtered[is_target],
        in_support=kept[is_target],
        num_kept=kept.sum(1),
        entropy=_entropy(filtered),
        unfiltered_logprobs=unfiltered[is_target],
        unfiltered_entropy=_entropy(unfiltered),
        token_rank=1 + (logits > logits[is_target][:, None]).sum(1),
    )


def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs.where(logprobs.exp() > 0, 0)).sum(1)


def _columns(sampling: Sampling, logits: Tensor) -> list[Tensor]:
    """Temperature, top-k, top-p and min-p as [rows, 1]. A greedy row has them all off."""
    values = [torch.as_tensor(setting(sampling, name), dtype=torch.float64) for name in OFF]
    values = [value.to(logits.device).expand(len(logits))[:, None] for value in values]
    return [value.where(values[0] != 0, off) for value, off in zip(values, OFF.values(), strict=True)]
