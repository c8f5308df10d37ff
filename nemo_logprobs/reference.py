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
    kept, finite = _with_replayed(kept_mask(logits, sampling, targets), logits, replayed), logits > -math.inf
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
        logsumexp=(logits.double() / _columns(sampling, logits)[0]).logsumexp(1),
    )


def divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    sampling: Sampling,
    kind: str = "reverse_kl",
    beta: float = 0.5,
    replayed: list[list[int]] | None = None,
) -> Tensor:
    """Between the two distributions on the student's kept set, or on the whole of a row with no filter."""
    temperature, top_k, top_p, min_p = _columns(sampling, logits)
    whole = ((top_k <= 0) | (top_k >= logits.shape[1])) & (top_p == 1) & (min_p == 0)
    kept = _with_replayed(kept_mask(logits, sampling) | whole, logits, replayed)
    masks = [kept & (side > -math.inf) for side in (logits, teacher_logits)]
    # Where one side has nothing in the set, it is as far from the other as can be.
    apart = ~(masks[0].any(1) & masks[1].any(1))
    log_q, log_p = (
        log_softmax(side.where(mask, -math.inf).where(~apart[:, None], 0), sampling, mask | apart[:, None])
        for side, mask in zip((logits, teacher_logits.detach()), masks, strict=True)
    )
    if kind == "jsd":
        either = masks[0] | masks[1] | apart[:, None]
        log_m = (log_p.where(either, 0) + math.log(beta)).logaddexp(
            log_q.where(either, 0) + math.log1p(-beta)
        )
        value = beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)
        return value.where(~apart, -beta * math.log(beta) - (1 - beta) * math.log1p(-beta))
    if kind == "reverse_kl":
        value = _kl(log_q, log_p)
        return value.where(~apart & (value < math.inf), math.inf)  # which has no gradient
    # ln q is spelt out, so that the gradient is q - p even where the student has -inf.
    x = logits.double().where(kept & ~apart[:, None], torch.where(apart[:, None], 0, -math.inf))
    z, live = (x - x.detach().amax(1, keepdim=True)) / temperature, log_p > -math.inf
    terms = log_p.exp() * (log_p.where(live, 0) - z.where(live, 0) + z.logsumexp(1, keepdim=True))
    return terms.sum(1).where(~apart, math.inf)


def _kl(log_u: Tensor, log_m: Tensor) -> Tensor:
    both = (log_u > -math.inf) & (log_m > -math.inf)
    value = (log_u.exp() * (log_u.where(both, 0) - log_m.where(both, 0))).sum(1)
    return value + torch.where(((log_u > -math.inf) & ~both).any(1), math.inf, 0)


def _with_replayed(kept: Tensor, logits: Tensor, replayed: list[list[int]] | None) -> Tensor:
    for row, ids in enumerate(replayed or []):
        if ids:
            kept[row] = False
            kept[row, ids] = logits[row, ids] > -math.inf
    return kept


def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs.where(logprobs.exp() > 0, 0)).sum(1)


def _columns(sampling: Sampling, logits: Tensor) -> list[Tensor]:
    """Temperature, top-k, top-p and min-p as [rows, 1]. A greedy row has them all off."""
    values = [torch.as_tensor(setting(sampling, name), dtype=torch.float64) for name in OFF]
    values = [value.to(logits.device).expand(len(logits))[:, None] for value in values]
    return [value.where(values[0] != 0, off) for value, off in zip(values, OFF.values(), strict=True)]
