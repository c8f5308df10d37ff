"""How far a trainer's logprobs are from its sampler's, under the names that trainers already log."""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .distributed.dtensor import is_dtensor
from .distributed.exchange import device_for
from .result import TokenLogprobs

__all__ = ["mismatch_metrics"]

_TOTALS = (
    *("bad", "tokens", "finite", "largest", "d", "abs_d", "exp_abs_d", "k3", "reverse_k3", "w", "w_squared"),
    *("probs_diff", "with_support", "outside", "with_mass", "inside", "mass"),
)
"""What one rank sends. All are sums over its tokens, except `largest` and the flags."""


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
    if group is not None and not isinstance(group, ProcessGroup):
        raise ValueError(
            f"group is {group!r}. It must be None or a ProcessGroup that this rank belongs to, such as "
            "mesh.get_group('dp')."
        )
    logprobs = trainer.logprobs if isinstance(trainer, TokenLogprobs) else trainer
    problem = _problem(logprobs, sampler_logprobs, token_mask)
    own = {"bad": 1} if problem else _totals(trainer, logprobs, sampler_logprobs, token_mask)
    ranks = _gather(own, group, logprobs)
    if bad := ranks["bad"].nonzero().flatten().tolist():
        raise ValueError(
            problem or f"mismatch_metrics was given a bad argument on ranks {bad}: see their error."
        )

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


def _problem(logprobs: Tensor, sampler: Tensor, mask: Tensor | None) -> str | None:
    given = {"trainer": logprobs, "sampler_logprobs": sampler} | (
        {} if mask is None else {"token_mask": mask}
    )
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor) or is_dtensor(tensor):
            return f"{name} is a {type(tensor).__name__}. Pass a plain tensor of this rank's tokens."
        if tensor.shape != logprobs.shape:
            return (
                f"{name} has shape {list(tensor.shape)}, and the trainer's logprobs {list(logprobs.shape)}. "
                "They must match token for token: check that both are shifted alike."
            )
        if name != "token_mask" and not tensor.is_floating_point():
            return f"{name} is {tensor.dtype}. Pass floating-point logprobs."
    if mask is not None and ((mask != 0) & (mask != 1)).any():
        return "token_mask has a value other than 0 and 1. Pass a mask, not weights."
    return None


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
    device = torch.device("cpu") if group is None else device_for(group, like)
    rows = [
        torch.stack([torch.as_tensor(own.get(n, 0), dtype=torch.float64, device=device) for n in _TOTALS])
    ]
    if group is not None:
        row, rows = rows[0], [torch.empty_like(rows[0]) for _ in range(group.size())]
        dist.all_gather(rows, row, group=group)
    return dict(zip(_TOTALS, torch.stack(rows, dim=1).cpu(), strict=True))
