"""Megatron's vocabulary-parallel cross-entropy, under a sampler's settings."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from ..api import log_softmax, run, score_tokens
from ..distributed.exchange import report_failure
from ..prepare.arguments import Arguments, vocabulary_group
from ..sampling import Sampling

__all__ = ["vocab_parallel_cross_entropy"]


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float | dist.ProcessGroup | None = 0.0,
    tp_group: dist.ProcessGroup | None = None,
    *,
    sampling: Sampling = Sampling(),
) -> Tensor:
    """Minus each target's logprob. Unlike Megatron's, it leaves the logits as they were.

    It also fits the `vocab_parallel_cross_entropy` slot of megatron-core 0.21's `LanguageModule`, which is
    called as `(logits, labels, tp_group)`: a group, or None, in third place is taken for `tp_group`.

    Args:
        vocab_parallel_logits: [S, B, V / TP], not tempered.
        target: [S, B], aligned with the rows. -100 gives a loss of 0.
        label_smoothing: The mass that is spread over the other tokens of the whole vocabulary.
        tp_group: By default, the tensor-parallel group in Megatron's `parallel_state`.
        sampling: The sampler's settings. A target that the filters drop is added to the kept set.
    """
    logits = vocab_parallel_logits
    if tp_group is None and isinstance(label_smoothing, dist.ProcessGroup):
        tp_group = label_smoothing
        label_smoothing = 0.0
    elif tp_group is None and label_smoothing is None:
        label_smoothing = 0.0
    group = vocabulary_group(_megatron_group() if tp_group is None else tp_group, None)
    with report_failure(group, "vocabulary", logits):
        if not isinstance(label_smoothing, int | float) or not 0 <= label_smoothing < 1:
            raise ValueError(f"label_smoothing is {label_smoothing!r}. It must be a number in [0, 1).")
    facts = {"label_smoothing": label_smoothing}
    given = Arguments("token_logprobs", logits, target, sampling, group, outside="include", facts=facts)
    out = run(score_tokens, given, check=True)
    if not label_smoothing:
        return -out.logprobs

    # Megatron averages over each rank's own columns, so its ranks disagree. This averages over all.
    local = log_softmax(logits, sampling, targets=target, group=group).sum(-1)
    totals = torch.stack([local.detach(), torch.full_like(local, logits.shape[-1])])
    if group is not None:
        dist.all_reduce(totals, group=group)
    if bool(totals[0].isneginf().any()):
        raise ValueError(
            f"label_smoothing is {label_smoothing}, but {sampling} or a logit of -inf gives some tokens no "
            "probability, so the loss is infinite. Turn off the smoothing or the filters."
        )
    others = (totals[0] + (local - local.detach()) - out.logprobs) / (totals[1] - 1)
    return -(1 - label_smoothing) * out.logprobs - label_smoothing * others


def _megatron_group() -> dist.ProcessGroup:
    try:
        from megatron.core import parallel_state
    except ImportError as error:
        raise ValueError("tp_group is None and megatron-core is not installed. Pass tp_group.") from error
    group = parallel_state.get_tensor_model_parallel_group(check_initialized=False)
    if group is None:
        raise ValueError(
            "tp_group is None and Megatron has no tensor-parallel group. Call "
            "parallel_state.initialize_model_parallel first, or pass tp_group."
        )
    return group
