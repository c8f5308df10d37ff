"""How far a trainer's logprobs are from its sampler's, under the names that trainers already log."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .distributed import exchange
from .distributed.dtensor import is_dtensor
from .distributed.shard import checked_group
from .result import TokenLogprobs

__all__ = ["mismatch_metrics"]

_TOTALS = (
    *("failed", "tokens", "finite", "largest", "d", "abs_d", "exp_abs_d", "k3", "reverse_k3", "w"),
    *("w_squared", "probs_diff", "with_support", "outside", "with_mass", "inside", "mass"),
)
"""What one rank sends. All are sums over its tokens, except `largest` and the flags `failed` and `with_*`."""


@torch.no_grad()
def mismatch_metrics(
    trainer: TokenLogprobs | Tensor,
    sampler_logprobs: Tensor,
    token_mask: Tensor | None = None,
    *,
    group: ProcessGroup | None = None,
) -> dict[str, float]:
    """Metrics of d, the trainer's logprob minus the sampler's, in which every token weighs the same.

    A token whose d is not finite counts in `non_finite_rate`, and in no mean of d. A mean over no tokens
    is NaN. The call takes one small collective, and waits for the device.

    Args:
        trainer: The trainer's logprobs. A whole `TokenLogprobs` adds `outside_rate`, and `kept_mass` too
            if it was computed with `unfiltered=True`.
        sampler_logprobs: The engine's, of the same shape.
        token_mask: 1 at the sampled tokens and 0 elsewhere. By default every token counts.
        group: The data-parallel ranks. All must call, and all get the same result.

    Raises:
        ValueError: For a bad argument, on every rank of the group.
    """
    group = checked_group("group", group, "dp")
    logprobs = trainer.logprobs if isinstance(trainer, TokenLogprobs) else trainer
    with exchange.report_failure(group, "data-parallel", logprobs, size=len(_TOTALS)):
        _validate(logprobs, sampler_logprobs, token_mask)
        own = _totals(trainer, logprobs, sampler_logprobs, token_mask)
    ranks = _gather(own, group, logprobs)
    total = {name: column.sum().item() for name, column in ranks.items()}

    def mean(name: str, over: str = "finite") -> float:
        return total[name] / total[over] if total[over] else math.nan

    metrics = {
        "tokens": total["tokens"],
        "non_finite_rate": 1 - mean("finite", "tokens"),
        "mean_error": mean("d"),
        "max_abs_error": ranks["largest"].max().item() if total["finite"] else math.nan,
        "token_mult_prob_error": mean("exp_abs_d"),
        "gen_kl_error": mean("k3"),
        "k3_kl": mean("k3"),
        "policy_kl_error": mean("reverse_k3"),
        "sampling_importance_ratio": mean("w"),
        "rollout_probs_diff_mean": mean("probs_diff"),
        "rollout_is_eff_sample_size": mean("w") * mean("w", "w_squared"),
        "sampling_logp_difference": mean("abs_d"),
    }
    if ranks["with_support"].all():
        metrics["outside_rate"] = mean("outside", "tokens")
    if ranks["with_mass"].all():
        metrics["kept_mass"] = mean("mass", "inside")
    return metrics


def _validate(logprobs: Tensor, sampler: Tensor, mask: Tensor | None) -> None:
    masks = {} if mask is None else {"token_mask": mask}
    for name, tensor in {"trainer": logprobs, "sampler_logprobs": sampler, **masks}.items():
        if not isinstance(tensor, Tensor) or is_dtensor(tensor):
            raise ValueError(
                f"{name} is a {type(tensor).__name__}. Pass a plain tensor of this rank's tokens."
            )
        if tensor.shape != logprobs.shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, and the trainer's logprobs {list(logprobs.shape)}. "
                "They must match token for token: check that both are shifted alike."
            )
        if name != "token_mask" and not tensor.is_floating_point():
            raise ValueError(f"{name} is {tensor.dtype}. Pass floating-point logprobs.")
    if mask is not None and ((mask != 0) & (mask != 1)).any():
        raise ValueError("token_mask has a value other than 0 and 1. Pass a mask, not weights.")


def _totals(
    trainer: TokenLogprobs | Tensor, logprobs: Tensor, sampler: Tensor, mask: Tensor | None
) -> dict[str, Tensor | int]:
    on = torch.ones_like(logprobs, dtype=torch.bool) if mask is None else mask.to(logprobs.device, torch.bool)
    ours, theirs = logprobs[on].double(), sampler.to(logprobs.device)[on].double()
    finite = (ours - theirs).isfinite()
    d = (ours - theirs)[finite]
    terms = {
        "finite": finite,
        "d": d,
        "abs_d": d.abs(),
        "exp_abs_d": d.abs().exp(),
        "k3": d.expm1() - d,
        "reverse_k3": (-d).expm1() + d,
        "w": d.exp(),
        "w_squared": (2 * d).exp(),
        "probs_diff": (ours.exp() - theirs.exp())[finite].abs(),
    }
    totals: dict[str, Tensor | int] = {"tokens": len(ours), "largest": d.abs().max() if len(d) else 0}
    if isinstance(trainer, TokenLogprobs):
        inside = trainer.in_support[on]
        terms["outside"], totals["with_support"] = ~inside, 1
        if trainer.unfiltered_logprobs is not None:
            # Filtering divides each kept token's probability by the kept mass.
            mass = (trainer.unfiltered_logprobs[on] - ours)[inside].exp()
            terms["inside"], terms["mass"], totals["with_mass"] = inside, mass, 1
    return totals | {name: term.sum() for name, term in terms.items()}


def _gather(own: dict, group: ProcessGroup | None, like: Tensor) -> dict[str, Tensor]:
    """For each total, every rank's value, on the host."""
    device = torch.device("cpu") if group is None else exchange.device_for(group, like)
    row = torch.stack([torch.as_tensor(own.get(n, 0), dtype=torch.float64, device=device) for n in _TOTALS])
    bits = row.view(torch.int64)  # the dtype that a failed rank sends
    bits = bits if group is None else exchange.gather(group, bits)
    bits = bits.view(-1, len(_TOTALS)).T.contiguous().cpu()
    if failed := bits[0].nonzero().flatten().tolist():
        problem = exchange.gather_or_raise(exchange.Report(None, {}), group)[failed[0]].problem
        raise ValueError(f"mismatch_metrics failed on ranks {failed}: {problem}")
    return dict(zip(_TOTALS, bits.view(torch.float64), strict=True))
