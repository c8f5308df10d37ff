"""How far a trainer's logprobs are from its sampler's, and the weights that correct a loss for it."""

from __future__ import annotations

import math
import numbers
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .distributed import exchange
from .distributed.dtensor import is_dtensor
from .distributed.shard import checked_group
from .result import TokenLogprobs

__all__ = ["importance_weights", "mismatch_metrics"]

_FLAGS = ("failed", "with_support", "with_mass", "with_sequences")
_TOKEN_SUMS = (
    *("tokens", "finite", "d", "abs_d", "exp_abs_d", "k3", "reverse_k3", "w", "w_squared", "probs_diff"),
    *("outside", "inside", "mass"),
)
_SEQUENCE_SUMS = ("sequences", "sequence_error", "over_threshold")
_MAXIMA = ("max_abs_d", "max_sequence_error", "max_mean_d", "max_minus_mean_d")  # -inf over no tokens
_TOTALS = (*_FLAGS, *_TOKEN_SUMS, *_SEQUENCE_SUMS, *_MAXIMA)
"""What one rank sends."""


@torch.no_grad()
def mismatch_metrics(
    trainer: TokenLogprobs | Tensor,
    sampler_logprobs: Tensor,
    token_mask: Tensor | None = None,
    *,
    group: ProcessGroup | None = None,
    seq_logprob_error_threshold: float = 2.0,
) -> dict[str, float]:
    """Metrics of d, the trainer's logprob minus the sampler's, by token and, given [B, S], by sequence.

    A token whose d is not finite counts in `non_finite_rate`, and in no mean of d. A mean over no tokens
    is NaN. The call takes one small collective, and waits for the device.

    Args:
        trainer: The trainer's logprobs. A whole `TokenLogprobs` adds `outside_rate`, and `kept_mass` too
            if it was computed with `unfiltered=True`.
        sampler_logprobs: The engine's, of the same shape.
        token_mask: 1 at the sampled tokens and 0 elsewhere. By default every token counts.
        group: The data-parallel ranks. All must call, and all get the same result.
        seq_logprob_error_threshold: A sequence whose mean exp(|d|) is greater is counted, as is one with a d
            that is not finite.

    Raises:
        ValueError: For a bad argument, on every rank of the group.
    """
    group = checked_group("group", group, "dp")
    logprobs = trainer.logprobs if isinstance(trainer, TokenLogprobs) else trainer
    with exchange.report_failure(group, "data-parallel", logprobs, size=len(_TOTALS)):
        _validate_logprobs(trainer=logprobs, sampler_logprobs=sampler_logprobs)
        if token_mask is None:
            on = torch.ones_like(logprobs, dtype=torch.bool)
        else:
            on = _checked_mask("token_mask", token_mask, logprobs)
        _require_number("seq_logprob_error_threshold", seq_logprob_error_threshold, least=1)
        ours, theirs = logprobs.double(), sampler_logprobs.to(logprobs.device, torch.float64)
        own = _token_totals(trainer, ours[on], theirs[on], on)
        if logprobs.dim() >= 2:
            own |= _sequence_totals(ours - theirs, on, seq_logprob_error_threshold)
    ranks = _gather(own, group, logprobs)
    total = {name: column.sum().item() for name, column in ranks.items()}

    def mean(name: str, over: str = "finite") -> float:
        return total[name] / total[over] if total[over] else math.nan

    def maximum(name: str) -> float:
        return ranks[name].max().item() if total["finite"] else math.nan

    metrics = {
        "tokens": total["tokens"],
        "non_finite_rate": 1 - mean("finite", "tokens"),
        "mean_error": mean("d"),
        "max_abs_error": maximum("max_abs_d"),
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
    if ranks["with_sequences"].all():
        metrics["max_seq_mult_prob_error"] = maximum("max_sequence_error")
        metrics["mean_seq_mult_prob_error"] = mean("sequence_error", "sequences")
        metrics["num_masked_seqs_by_logprob_error"] = total["over_threshold"] if total["tokens"] else math.nan
        metrics["log_ppl_diff_max"] = maximum("max_minus_mean_d")
        metrics["log_ppl_diff_min"] = -maximum("max_mean_d")
    return metrics


@torch.no_grad()
def importance_weights(
    trainer: TokenLogprobs | Tensor,
    sampler: Tensor,
    mask: Tensor,
    *,
    level: Literal["token", "sequence"] = "token",
    upper: float | None = None,
    lower: float | None = None,
    mode: Literal["truncate", "mask"] = "truncate",
) -> Tensor:
    """The trainer's probability over the sampler's, to multiply each token's loss by.

    The weights are detached, shaped like `mask` and 0 where it is off, in float32 or wider. A token for which
    the sampler gave no logprob, as NaN, has a ratio of 1. With a bool mask it doesn't wait for the device.

    Args:
        trainer: The trainer's logprobs, under the weights that sampled.
        sampler: The engine's, of the same shape.
        mask: 1 at the sampled tokens and 0 elsewhere.
        level: Each token's own ratio, or the product over its sequence, which is a row of [B, S].
        upper: The greatest ratio that is left as it is.
        lower: The least.
        mode: A ratio beyond a bound becomes that bound, or with "mask" 0.

    Raises:
        ValueError: For a bad argument.
    """
    logprobs = trainer.logprobs if isinstance(trainer, TokenLogprobs) else trainer
    _validate_logprobs(trainer=logprobs, sampler=sampler)
    on = _checked_mask("mask", mask, logprobs)
    if level not in ("token", "sequence"):
        raise ValueError(f"level is {level!r}. It must be 'token' or 'sequence'.")
    if mode not in ("truncate", "mask"):
        raise ValueError(f"mode is {mode!r}. It must be 'truncate' or 'mask'.")
    if level == "sequence" and logprobs.dim() < 2:
        raise ValueError(
            f"level is 'sequence', but the logprobs have the shape {list(logprobs.shape)}. Pass a row for "
            "each sequence."
        )
    lower = 0 if lower is None else lower
    upper = math.inf if upper is None else upper
    _require_number("lower", lower, least=0)
    _require_number("upper", upper, least=lower)

    dtype = torch.promote_types(torch.result_type(logprobs, sampler), torch.float32)
    ours, theirs = logprobs.to(dtype), sampler.to(logprobs.device, dtype)
    # Where both are -inf, their difference would be NaN. A NaN of the trainer's is a fault, and stays one.
    has_ratio = on & ~theirs.isnan() & (ours != theirs)
    log_ratio = (ours - theirs).where(has_ratio, 0)
    if level == "sequence":
        log_ratio = log_ratio.sum(-1, keepdim=True)
    ratio = log_ratio.exp()
    if mode == "truncate":
        ratio = ratio.clamp(lower, upper)
    else:
        ratio = ratio.masked_fill((ratio < lower) | (ratio > upper), 0)
    return ratio.where(on, 0)


def _require_number(name: str, value: Any, least: float) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= least:
        raise ValueError(f"{name} is {value!r}. It must be a ratio of probabilities, and at least {least}.")


def _require_tokens(name: str, tensor: Any, logprobs: Tensor) -> None:
    if not isinstance(tensor, Tensor) or is_dtensor(tensor):
        raise ValueError(f"{name} is a {type(tensor).__name__}. Pass a plain tensor of this rank's tokens.")
    if tensor.shape != logprobs.shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, and the trainer's logprobs {list(logprobs.shape)}. "
            "They must match token for token: check that both are shifted alike."
        )


def _validate_logprobs(**logprobs: Tensor) -> None:
    for name, tensor in logprobs.items():
        _require_tokens(name, tensor, logprobs["trainer"])
        if not tensor.is_floating_point():
            raise ValueError(f"{name} is {tensor.dtype}. Pass floating-point logprobs.")


def _checked_mask(name: str, mask: Tensor, logprobs: Tensor) -> Tensor:
    _require_tokens(name, mask, logprobs)
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise ValueError(f"{name} has a value other than 0 and 1. Pass a mask, not weights.")
    return mask.to(logprobs.device, torch.bool)


def _token_totals(
    trainer: TokenLogprobs | Tensor, ours: Tensor, theirs: Tensor, on: Tensor
) -> dict[str, Tensor | float]:
    """`ours` and `theirs` are the logprobs of the tokens that are `on`."""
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
    totals: dict[str, Tensor | float] = {"tokens": len(ours), "max_abs_d": _greatest(d.abs())}
    if isinstance(trainer, TokenLogprobs):
        inside = trainer.in_support[on]
        terms["outside"], totals["with_support"] = ~inside, 1
        if trainer.unfiltered_logprobs is not None:
            # Filtering divides each kept token's probability by the kept mass.
            mass = (trainer.unfiltered_logprobs[on] - ours)[inside].exp()
            terms["inside"], terms["mass"], totals["with_mass"] = inside, mass, 1
    return totals | {name: term.sum() for name, term in terms.items()}


def _sequence_totals(d: Tensor, on: Tensor, threshold: float) -> dict[str, Tensor | float]:
    """`d` and `on` are [B, S]. A sequence with no finite d is in no mean or maximum."""
    finite = on & d.isfinite()
    lengths = finite.sum(-1)
    mean_d = d.where(finite, 0).sum(-1) / lengths
    error = d.abs().exp().where(finite, 0).sum(-1) / lengths
    over_threshold = (error > threshold) | (on & ~finite).any(-1)
    mean_d, error = mean_d[lengths > 0], error[lengths > 0]
    return {
        "with_sequences": 1,
        "sequences": len(error),
        "sequence_error": error.sum(),
        "over_threshold": over_threshold.sum(),
        "max_sequence_error": _greatest(error),
        "max_mean_d": _greatest(mean_d),
        "max_minus_mean_d": _greatest(-mean_d),
    }


def _greatest(values: Tensor) -> Tensor | float:
    return values.max() if len(values) else -math.inf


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
