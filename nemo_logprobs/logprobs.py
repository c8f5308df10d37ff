"""The public operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from . import ops
from .agreement import agree
from .arguments import Arguments, Call, parse, require_placed, vocabulary_group
from .dtensor import Layout, is_dtensor
from .result import TokenLogprobs
from .sampling import Sampling

Result = TypeVar("Result")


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
    inplace_backward: bool = False,
    check: bool = True,
    backend: str | None = None,
) -> TokenLogprobs:
    """The targets' logprobs under the tempered, filtered distribution that a sampler draws from.

    The results are the same on every rank of the group, and each rank's copy of a loss stands for the one
    loss, as in Megatron. The backward pass takes no collective, and treats the kept set as constant.
    A row with a NaN, a +inf or nothing but -inf gives NaN, in its gradient too, and doesn't raise.

    Args:
        logits: [..., V]. A whole tensor, this rank's columns with `group`, or a DTensor.
        targets: [...] global token ids, one for each row, with no shift. -100 ignores a row. With DTensor
            logits, DTensor targets give DTensor results, and plain ones stand for this rank's rows.
        sampling: The sampler's settings.
        group: The ranks that share the vocabulary. A DTensor brings its own.
        vocab_start: This rank's first id. By default the shards lie in rank order.
        vocab_size: Columns from this id on are padding.
        outside: For a target that the filters drop: "include" adds it to the kept set, so that its value
            and gradient stay finite; "-inf" gives -inf and no gradient.
        entropy: Also return the entropy.
        unfiltered: Also return the results for the temperature alone.
        inplace_backward: Write the gradient over the logits. Autograd raises if it needs them afterwards.
        check: Validate the tensors' values, and that the ranks agree. False saves a collective and the
            only wait for the device. Then plain shards need `vocab_start`, and a bad id gives NaN.
        backend: "triton", "numba" or "torch". By default, the fastest one installed for the device.

    Raises:
        ValueError: For a bad argument. With `check`, the same one on every rank of the group.
    """
    given = Arguments(
        operation="token_logprobs",
        logits=logits,
        targets=targets,
        sampling=sampling,
        group=group,
        vocab_start=vocab_start,
        vocab_size=vocab_size,
        backend=backend,
        outside=outside,
        entropy=entropy,
        unfiltered=unfiltered,
        inplace_backward=inplace_backward,
    )
    return _dispatch(_token_logprobs, given, check)


def log_softmax(
    logits: Tensor,
    sampling: Sampling = Sampling(),
    *,
    targets: Tensor | None = None,
    group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    check: bool = True,
    backend: str | None = None,
) -> Tensor:
    """The whole filtered distribution, sharded like `logits`, with -inf for each dropped token.

    It is float32, or float64 for float64 logits. The loss is taken to be the sum of the ranks' local
    terms, so the backward pass all-reduces one number a row, and every rank has to run it. Upstream
    gradient on dropped tokens is ignored.

    `targets` are optional: each survives first where a tie is cut, and -100 makes a row all 0. The other
    arguments are those of `token_logprobs`.
    """
    given = Arguments(
        operation="log_softmax",
        logits=logits,
        targets=targets,
        sampling=sampling,
        group=group,
        vocab_start=vocab_start,
        vocab_size=vocab_size,
        backend=backend,
    )
    return _dispatch(_log_softmax, given, check)


def _compute_distributed_log_softmax_with_sampling(
    vocab_parallel_logits: Tensor,
    group: ProcessGroup | None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Tensor:
    """`log_softmax` under the signature proposed for NeMo RL's V0 workers. It takes tempered logits."""
    return log_softmax(vocab_parallel_logits, Sampling(top_k=top_k, top_p=top_p), group=group)


def _token_logprobs(given: Arguments, call: Call, layout: Layout | None) -> TokenLogprobs:
    def shaped(flat: Tensor) -> Tensor:
        local = flat.view(call.logits.shape[:-1])
        return layout.like_targets(local, given.targets) if layout and is_dtensor(given.targets) else local

    out, plan = ops.score_targets(call), call.plan
    return TokenLogprobs(
        logprobs=shaped(out.logprobs),
        in_support=shaped(out.in_support),
        num_kept=shaped(out.num_kept),
        entropy=shaped(out.entropy) if plan.entropy else None,
        unfiltered_logprobs=shaped(out.unfiltered_logprobs) if plan.unfiltered else None,
        unfiltered_entropy=shaped(out.unfiltered_entropy) if plan.entropy and plan.unfiltered else None,
    )


def _log_softmax(given: Arguments, call: Call, layout: Layout | None) -> Tensor:
    local = ops.score_all(call)
    return layout.like_logits(local) if layout else local


def _run(
    operation: Callable[[Arguments, Call, Layout | None], Result], given: Arguments, check: bool
) -> Result:
    layout = Layout(given.logits) if is_dtensor(given.logits) else None
    group = vocabulary_group(given.group, layout)
    if check:
        return operation(given, agree(given, layout, group), layout)
    call = parse(given, layout, group)
    require_placed(call)
    return operation(given, call, layout)


# Unlike torch.compiler.disable, this doesn't import the compiler along with the package.
_run_eagerly = torch._disable_dynamo(_run)


def _dispatch(
    operation: Callable[[Arguments, Call, Layout | None], Result], given: Arguments, check: bool
) -> Result:
    """A compiled graph can't read a check's verdict or overwrite its inputs, so such calls break it."""
    if check not in (True, False):
        raise ValueError(f"check is {check!r}. It must be True or False.")
    traceable = torch.compiler.is_compiling() and not check and not given.inplace_backward
    return _run(operation, given, check) if traceable else _run_eagerly(operation, given, check)
