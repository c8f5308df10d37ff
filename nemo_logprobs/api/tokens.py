"""The sampled tokens' logprobs, from logits or from hidden states."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..edits import ProcessorInputs
from ..kept import KeptSets
from ..kernels.state import Results
from ..ops import compiled
from ..ops.autograd import eagerly, is_plain
from ..ops.call import Head
from ..ops.head.function import score_head
from ..ops.operation import Outputs, ScoreLogits, TargetLogprobs, launch_early
from ..ops.processors import processors_for, score_edited
from ..prepare.agreement import BatchChecks, Exchange
from ..prepare.arguments import Asked, Checks, Options
from ..prepare.validation import checked_inplace, checked_kept
from ..result import TokenLogprobs
from ..sampling import Sampling


def token_logprobs(
    logits: Tensor,
    targets: Tensor,
    sampling: Sampling = Sampling(),
    *,
    group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    outside: Literal["include", "-inf"] = "include",
    entropy: bool = False,
    unfiltered: bool = False,
    kept: KeptSets | None = None,
    token_rank: bool = False,
    logsumexp: bool = False,
    inplace_backward: bool = False,
    check: bool = True,
    backend: str | None = None,
) -> TokenLogprobs:
    """The targets' logprobs under the tempered, filtered distribution that a sampler draws from.

    The results are the same on every rank of the group, and gradients are not scaled by its size, as in
    Megatron. The backward pass takes no collective, and treats the kept set as constant. A "broken" row,
    with a NaN, a +inf or nothing but -inf, gives NaN, in its gradient too, and doesn't raise.

    Args:
        logits: [..., V]. A whole tensor, this rank's columns with `group`, or a DTensor.
        targets: [...] global token ids, one for each row, with no shift. -100 ignores a row. With DTensor
            logits, DTensor targets give DTensor results, and plain ones are those of this rank's rows.
        sampling: The sampler's settings.
        group: The ranks that share the vocabulary. A DTensor brings its own.
        vocab_start: This rank's first id. By default the shards lie in rank order.
        vocab_size: Columns from this id on are padding.
        outside: For a target that the filters drop: "include" adds it to the kept set, so that its value
            and gradient stay finite; "-inf" gives -inf and no gradient.
        entropy: Also return the entropy.
        unfiltered: Also return the results for the temperature alone.
        kept: The sampler's own sets, one for each row. A set replaces the filters for its row, and only
            its logits are read. The temperature still applies. An empty set leaves its row to `sampling`.
        token_rank: Also return each target's rank in its row: 1 for the likeliest token.
        logsumexp: Also return the log of the tempered, unfiltered softmax's normaliser.
        inplace_backward: Write the gradient over the logits. Autograd raises if it needs them afterwards.
        check: Validate the tensors' values, and that the ranks agree. False saves a collective and the
            only wait for the device. Then plain shards need `vocab_start`, and a bad id gives NaN.
        backend: "triton", "numba" or "torch". By default, the fastest one installed for the device.

    Raises:
        ValueError: For a bad argument. With `check`, the same one on every rank of the group.
    """
    options = Options(group, vocab_start, vocab_size, check, backend)
    asked = Asked(outside, entropy, unfiltered, token_rank, logsumexp)
    return score_tokens(logits, targets, sampling, options, asked, kept, inplace_backward)


def linear_token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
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
    outside: Literal["include", "-inf"] = "include",
    entropy: bool = False,
    unfiltered: bool = False,
    kept: KeptSets | None = None,
    token_rank: bool = False,
    logsumexp: bool = False,
    inplace_backward: bool = False,
    check: bool = True,
    backend: str | None = None,
) -> TokenLogprobs:
    """`token_logprobs(linear(hidden, weight, bias), ...)`, in a fraction of the logits' memory.

    It computes logits only for the scored rows, a chunk at a time, and keeps them only if they are small.
    With a filter, backward reads only the kept tokens' rows of the weight unless they are many. With `kept`,
    so does forward. It waits for the device, except with check=False while a CUDA graph is captured.

    Args:
        hidden: [..., H], the same on every rank of the group. A DTensor is gathered over it if need be.
        weight: [V, H]. Whole, this rank's rows with `group`, or a DTensor with Shard(0) over the group.
        bias: [V], split as the weight is.
        softcap: The logits are tanh(x / softcap) * softcap.
        logit_scale: Multiplies the logits, after any soft cap, in their dtype.
        logits_dtype: With torch.float32 the logits are never rounded to 16 bits, even under autocast. 16-bit
            hidden states may then have a float32 weight, as well as one of their own dtype.
        max_scratch_bytes: The most that a chunk's logits may take. By default a chunk is 512 rows, or a
            32nd of the scored rows if that is more, and on a GPU at least 128 MiB. A 16-bit weight that gets
            a gradient may then also keep logits of up to twice its size.
        reduce_hidden_grad: Sum the gradient of `hidden` over the group, so every rank has to run backward.
            Pass False if the caller does, as Megatron's sequence-parallel gather can.
        sample_grad_below: A probability, such as 2**-9. The values stay exact, but the gradient of tokens
            that are less likely is an unbiased sample, which spares backward its dense products. Below
            both 2**-10 and 32 / V, the exact gradient costs less, and is used.
        inplace_backward: Changes nothing, as there are no logits to overwrite.

    The other arguments are those of `token_logprobs`.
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
    options = Options(group, vocab_start, vocab_size, check, backend)
    asked = Asked(outside, entropy, unfiltered, token_rank, logsumexp)
    return score_tokens(head, targets, sampling, options, asked, kept, inplace_backward)


def score_tokens(
    source: Tensor | Head,
    targets: Tensor,
    sampling: Sampling,
    options: Options,
    asked: Asked,
    kept: KeptSets | None,
    inplace_backward: bool,
    processor_inputs: ProcessorInputs | None = None,
    batch: BatchChecks | None = None,
) -> TokenLogprobs:
    """Both of the above, and the mixin's call, which adds logits processors and the checks of its batch."""
    if torch.compiler.is_compiling() and not (
        options.can_trace(source) and kept is None and processor_inputs is None and not inplace_backward
    ):
        return eagerly(
            score_tokens,
            source,
            targets,
            sampling,
            options,
            asked,
            kept,
            inplace_backward,
            processor_inputs,
            batch,
        )

    with Checks("token_logprobs", source, options) as checks:
        call = checks.new_call(sampling, targets, asked)
        if targets is None:
            raise ValueError("targets is of type NoneType. It must be a tensor of integer token ids.")
        call.kept = checked_kept(kept, call.logits, checks.layout)
        call.inplace_backward = checked_inplace(inplace_backward, checks.logits, call)

    with Exchange(checks, call, batch):
        if call.head is None and call.kept is None and processor_inputs is None:
            launch_early(call)

    outputs: Outputs
    if call.head is not None:
        outputs = score_head(
            call, None if processor_inputs is None else processors_for(call, processor_inputs)
        )
    elif processor_inputs is not None:
        outputs = score_edited(call, processors_for(call, processor_inputs))
    elif call.kept is None and not is_plain(call.logits):
        outputs = compiled.token_logprobs(call)
    else:
        outputs = ScoreLogits.apply(call.logits, call, TargetLogprobs(call))

    fields: Iterable[tuple[str, Any, bool]] = zip(Results._fields, outputs, call.returned, strict=True)
    return TokenLogprobs(
        **{name: checks.like_rows(value, targets) for name, value, is_asked in fields if is_asked}
    )
