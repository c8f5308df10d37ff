"""The logprobs of several tokens in each row: the likeliest, or any that the caller names."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..ops.autograd import eagerly
from ..ops.call import Head
from ..ops.head.function import score_head
from ..ops.operation import ScoreLogits, launch_early
from ..ops.selection import GatherLogprobs, find_greatest
from ..prepare.agreement import Exchange
from ..prepare.arguments import Checks, Options
from ..prepare.validation import checked_ids, checked_top_count, require_enough_tokens
from ..result import TopLogprobs, shaped
from ..sampling import IGNORE_INDEX, Sampling


def top_logprobs(
    logits: Tensor,
    n: int,
    sampling: Sampling = Sampling(),
    *,
    group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    check: bool = True,
    backend: str | None = None,
) -> TopLogprobs:
    """The `.ids` of each row's n greatest logits, and their `.logprobs`, as `gather_logprobs` gives them.

    Both are [..., n], likeliest first, and among equals the lowest id first. A row with fewer than n finite
    logits is filled up with the id -1. It waits for the device.
    """
    options = Options(group, vocab_start, vocab_size, check, backend)
    return _top_logprobs(logits, n, sampling, options)


def _top_logprobs(logits: Tensor, n: int, sampling: Sampling, options: Options) -> TopLogprobs:
    if torch.compiler.is_compiling():
        return eagerly(_top_logprobs, logits, n, sampling, options)

    with Checks("top_logprobs", logits, options) as checks:
        call = checks.new_call(sampling)
        n = checks.must_match["the number of ids in a row"] = checked_top_count(n)

    with Exchange(checks, call):
        pass
    require_enough_tokens(n, call.vocab_size)

    call.ids = find_greatest(call, n)  # [rows, n], in ascending ids
    logprobs, keys = ScoreLogits.apply(call.logits, call, GatherLogprobs(call))
    order, shape = keys.argsort(dim=1, descending=True, stable=True), (*call.logits.shape[:-1], n)
    return TopLogprobs(
        ids=shaped(call.ids.gather(1, order), shape), logprobs=shaped(logprobs.gather(1, order), shape)
    )


def gather_logprobs(
    logits: Tensor,
    ids: Tensor,
    sampling: Sampling = Sampling(),
    *,
    group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    check: bool = True,
    backend: str | None = None,
) -> Tensor:
    """The entries of `log_softmax` at [..., n] global ids, without making it. It is differentiable.

    A token that the filters drop has -inf and no gradient, as has the id -1. The id -100 has 0, and a row
    with nothing else is not read. As with `token_logprobs`, the result is the same on every rank of the
    group, and the backward pass takes no collective.
    """
    options = Options(group, vocab_start, vocab_size, check, backend)
    return _gather(logits, ids, sampling, options)


def linear_gather_logprobs(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    sampling: Sampling = Sampling(),
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float | None = None,
    logits_dtype: torch.dtype | None = None,
    max_scratch_bytes: int | None = None,
    reduce_hidden_grad: bool = True,
    sample_grad_below: float | None = None,
    group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    check: bool = True,
    backend: str | None = None,
) -> Tensor:
    """`gather_logprobs` for the head of `linear_token_logprobs`, whose other arguments it takes."""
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
    options = Options(group, vocab_start, vocab_size, check, backend)
    return _gather(head, ids, sampling, options)


def _gather(source: Tensor | Head, ids: Tensor, sampling: Sampling, options: Options) -> Tensor:
    if torch.compiler.is_compiling() and not (isinstance(source, Head) and options.can_trace(source)):
        return eagerly(_gather, source, ids, sampling, options)

    with Checks("gather_logprobs", source, options) as checks:
        local_ids = checks.local_rows("ids", ids)
        call = checks.new_call(sampling)
        local_ids = checked_ids("ids", local_ids, call.logits, several=True)
        call.ids = local_ids.view(len(call.targets), local_ids.shape[-1])
        call.targets.masked_fill_((call.ids == IGNORE_INDEX).all(1), IGNORE_INDEX)
        checks.must_match["the number of ids in a row"] = local_ids.shape[-1]

    with Exchange(checks, call):
        if call.head is None:
            launch_early(call)

    if call.head is None:
        logprobs = shaped(ScoreLogits.apply(call.logits, call, GatherLogprobs(call))[0], local_ids.shape)
    else:
        (logprobs,) = score_head(call)
    return checks.like_rows(logprobs, ids)
