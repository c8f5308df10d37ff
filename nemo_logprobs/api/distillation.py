"""A student's divergence from a teacher, from logits or from hidden states."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..kept import KeptSets
from ..ops.autograd import eagerly
from ..ops.call import Head, Teacher
from ..ops.divergence import Divergence
from ..ops.head.function import score_head
from ..ops.operation import ScoreLogits
from ..prepare.agreement import Exchange
from ..prepare.arguments import Checks, Options
from ..prepare.head import stand_in_logits
from ..prepare.teacher import gather_teacher, local_teacher
from ..prepare.validation import checked_kept, checked_mask
from ..sampling import IGNORE_INDEX, Sampling

Kind = Literal["reverse_kl", "forward_kl", "jsd"]


def divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    sampling: Sampling = Sampling(),
    *,
    kind: Kind = "reverse_kl",
    beta: float = 0.5,
    mask: Tensor | None = None,
    kept: KeptSets | None = None,
    group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    check: bool = True,
    backend: str | None = None,
) -> Tensor:
    """Each row's divergence between the student's distribution q and the teacher's p, at one temperature.

    The filters, or `kept`, choose the student's kept set, and both sides are renormalised over it. The result
    is float32, or float64 if either side is, and the same on every rank. The teacher gets no gradient.

    Args:
        logits: The student's, [..., V].
        teacher_logits: Shaped and sharded alike. Its dtype may differ, and with `vocab_size` its padding.
        kind: "reverse_kl" is KL(q || p), and "forward_kl" is KL(p || q). "jsd" is
            beta KL(p || m) + (1 - beta) KL(q || m), with m = beta p + (1 - beta) q.
        beta: In (0, 1).
        mask: bool [...]. A row that it has off is not read, and gives 0. With DTensor logits, a DTensor mask
            gives a DTensor result. Otherwise the result is a plain tensor, for this rank's rows.

    The other arguments are those of `token_logprobs`.
    """
    options = Options(group, vocab_start, vocab_size, check, backend)
    return _divergence(logits, Teacher(teacher_logits, None, kind, beta), sampling, mask, kept, options)


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    sampling: Sampling = Sampling(),
    *,
    kind: Kind = "reverse_kl",
    beta: float = 0.5,
    mask: Tensor | None = None,
    kept: KeptSets | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float | None = None,
    logits_dtype: torch.dtype | None = None,
    teacher_bias: Tensor | None = None,
    teacher_softcap: float | None = None,
    teacher_logit_scale: float | None = None,
    teacher_logits_dtype: torch.dtype | None = None,
    max_scratch_bytes: int | None = None,
    reduce_hidden_grad: bool = True,
    sample_grad_below: float | None = None,
    group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    check: bool = True,
    backend: str | None = None,
) -> Tensor:
    """`divergence` between two heads, in a fraction of their logits' memory.

    Each head's arguments are those of `linear_token_logprobs`, and their hidden sizes may differ. With a
    filter or `kept`, the teacher's forward pass and all of backward read only the kept tokens' rows of the
    weights, unless those are many. `max_scratch_bytes` is for both sides.
    """
    head = Head(
        hidden,
        weight,
        bias,
        softcap,
        max_scratch_bytes,
        reduce_hidden_grad,
        logit_scale,
        logits_dtype,
        sample_grad_below,
    )
    teacher_head = Head(
        teacher_hidden,
        teacher_weight,
        teacher_bias,
        teacher_softcap,
        logit_scale=teacher_logit_scale,
        logits_dtype=teacher_logits_dtype,
    )
    teacher = Teacher(stand_in_logits(teacher_head), teacher_head, kind, beta)
    options = Options(group, vocab_start, vocab_size, check, backend)
    return _divergence(head, teacher, sampling, mask, kept, options)


def _divergence(
    source: Tensor | Head,
    teacher: Teacher,
    sampling: Sampling,
    mask: Tensor | None,
    kept: KeptSets | None,
    options: Options,
) -> Tensor:
    if torch.compiler.is_compiling() and not (
        isinstance(source, Head) and options.can_trace(source) and kept is None
    ):
        return eagerly(_divergence, source, teacher, sampling, mask, kept, options)

    with Checks("divergence", source, options) as checks:
        teacher, local_mask = gather_teacher(teacher), checks.local_rows("mask", mask)
        call = checks.new_call(sampling)
        call.teacher = local_teacher(teacher, checks.logits, checks.layout, options.vocab_size)
        call.kept = checked_kept(kept, call.logits, checks.layout)
        if local_mask is not None:
            call.targets = call.targets.where(checked_mask(local_mask, call.logits).flatten(), IGNORE_INDEX)

    with Exchange(checks, call):
        pass

    if call.head is None:
        (values,) = ScoreLogits.apply(call.logits, call, Divergence(call))
    else:
        (values,) = score_head(call)
    return checks.like_rows(values, mask)
