"""The public operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .distributed.dtensor import Layout, is_dtensor
from .kept import KeptSets
from .kernels.state import Results
from .ops import replay, scoring, selection
from .ops.call import Call, Head, Teacher
from .ops.divergence import score_divergence
from .ops.head.function import score_head
from .ops.processors import score_edited
from .prepare.agreement import agree
from .prepare.arguments import Arguments, parse, require_placed, vocabulary_group
from .prepare.head import meta_logits
from .result import TokenLogprobs, TopLogprobs, shaped
from .sampling import Sampling

Kind = Literal["reverse_kl", "forward_kl", "jsd"]
Result = TypeVar("Result")
Operation = Callable[[Arguments, Call, Layout | None], Result]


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
    given = Arguments(
        "token_logprobs",
        logits,
        targets,
        sampling,
        group=group,
        vocab_start=vocab_start,
        vocab_size=vocab_size,
        backend=backend,
        outside=outside,
        entropy=entropy,
        unfiltered=unfiltered,
        kept=kept,
        token_rank=token_rank,
        logsumexp=logsumexp,
        inplace_backward=inplace_backward,
    )
    return run(score_tokens, given, check)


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
    so does forward. It waits for the device, except while a CUDA graph is captured.

    Args:
        hidden: [..., H], the same on every rank of the group. A DTensor is gathered over it if need be.
        weight: [V, H]. Whole, this rank's rows with `group`, or a DTensor with Shard(0) over the group.
        bias: [V], split as the weight is.
        softcap: The logits are tanh(x / softcap) * softcap.
        logit_scale: Multiplies the logits, after any soft cap, in their dtype.
        logits_dtype: With torch.float32 the logits are never rounded to 16 bits, even under autocast. 16-bit
            hidden states may then have a float32 weight, as well as one of their own dtype.
        max_scratch_bytes: The most that a chunk's logits may take. By default a chunk is 512 rows, or a
            32nd of the scored rows if that is more.
        reduce_hidden_grad: Sum the gradient of `hidden` over the group, so every rank has to run backward.
            Pass False if the caller does, as Megatron's sequence-parallel gather can.
        sample_grad_below: A probability, such as 2**-9. The values stay exact, but the gradient of tokens
            that are less likely is an unbiased sample, which spares backward its dense products.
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
    given = Arguments(
        "linear_token_logprobs",
        meta_logits(head),
        targets,
        sampling,
        group=group,
        vocab_start=vocab_start,
        vocab_size=vocab_size,
        backend=backend,
        outside=outside,
        entropy=entropy,
        unfiltered=unfiltered,
        kept=kept,
        token_rank=token_rank,
        logsumexp=logsumexp,
        inplace_backward=inplace_backward,
        head=head,
    )
    return run(score_tokens, given, check)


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

    `targets` are optional. If only some tied tokens can be kept, the target is kept first, and -100 makes a
    row all 0. The other arguments are those of `token_logprobs`.
    """
    given = Arguments("log_softmax", logits, targets, sampling, group, vocab_start, vocab_size, backend)
    return run(_log_softmax, given, check)


def kept_sets(
    logits: Tensor,
    sampling: Sampling,
    *,
    targets: Tensor | None = None,
    group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    check: bool = True,
    backend: str | None = None,
) -> KeptSets:
    """The ids that the filters keep in each row, in ascending order, the same on every rank of the group.

    Pass them as `kept=` to score later logits against the same sets. Give the `targets` too, so that ties
    break in their favour as in `token_logprobs`. An outside target is not added. An ignored or broken
    row gets an empty set, and a row with no filter its whole vocabulary. It waits for the device.
    """
    given = Arguments("kept_sets", logits, targets, sampling, group, vocab_start, vocab_size, backend)
    return run(lambda _given, call, _layout: selection.find_sets(call), given, check)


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
    given = Arguments("top_logprobs", logits, None, sampling, group, vocab_start, vocab_size, backend, n=n)
    return run(_top_logprobs, given, check)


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
    given = Arguments(
        "gather_logprobs", logits, None, sampling, group, vocab_start, vocab_size, backend, ids=ids
    )
    return run(_gather_logprobs, given, check)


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
    place = group, vocab_start, vocab_size, backend
    given = Arguments("linear_gather_logprobs", meta_logits(head), None, sampling, *place, ids=ids, head=head)
    return run(_gather_logprobs, given, check)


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
        teacher_logits: Shaped and sharded alike. Its dtype may differ.
        kind: "reverse_kl" is KL(q || p), and "forward_kl" is KL(p || q). "jsd" is
            beta KL(p || m) + (1 - beta) KL(q || m), with m = beta p + (1 - beta) q.
        beta: In (0, 1).
        mask: bool [...]. A row that it has off is not read, and gives 0. With DTensor logits, a DTensor mask
            gives a DTensor result. Otherwise the result is a plain tensor, for this rank's rows.

    The other arguments are those of `token_logprobs`.
    """
    teacher, place = Teacher(teacher_logits, None, kind, beta), (group, vocab_start, vocab_size, backend)
    given = Arguments("divergence", logits, None, sampling, *place, kept=kept, teacher=teacher, mask=mask)
    return run(_divergence, given, check)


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
    other = Head(
        teacher_hidden,
        teacher_weight,
        teacher_bias,
        teacher_softcap,
        None,
        False,
        teacher_logit_scale,
        teacher_logits_dtype,
    )
    teacher, place = Teacher(meta_logits(other), other, kind, beta), (group, vocab_start, vocab_size, backend)
    given = Arguments(
        "linear_divergence",
        meta_logits(head),
        None,
        sampling,
        *place,
        kept=kept,
        head=head,
        teacher=teacher,
        mask=mask,
    )
    return run(_divergence, given, check)


def _compute_distributed_log_softmax_with_sampling(
    vocab_parallel_logits: Tensor,
    group: ProcessGroup | None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Tensor:
    """`log_softmax` under the signature proposed for NeMo RL's V0 workers. It takes tempered logits."""
    return log_softmax(vocab_parallel_logits, Sampling(top_k=top_k, top_p=top_p), group=group)


def score(given: Arguments, call: Call, layout: Layout | None) -> Results:
    """The results that were asked for, as plain tensors that are shaped like this rank's rows."""
    results = _score(call)
    if call.plan.unfiltered and not given.logsumexp:  # The kernels give these three together.
        return results._replace(logsumexp=None)
    if call.plan.unfiltered and not given.unfiltered:
        return results._replace(unfiltered_logprobs=None, unfiltered_entropy=None)
    return results


def _score(call: Call) -> Results:
    if call.edits is not None:
        results = score_edited(call)
    elif call.head is not None:
        return Results._make(score_head(call))
    else:
        return scoring.score_targets(call) if call.kept is None else replay.score_replayed(call)
    rows = call.logits.shape[:-1]
    return results.map(lambda each: each if each.shape == rows else shaped(each, rows))


def score_tokens(given: Arguments, call: Call, layout: Layout | None) -> TokenLogprobs:
    results = score(given, call, layout)
    if layout is not None and is_dtensor(given.targets):
        results = results.map(lambda each: layout.like_targets(each, given.targets))
    return wrap(results)


def wrap(results: Results) -> TokenLogprobs:
    fields: dict[str, Any] = dict(zip(Results._fields, results, strict=True))
    return TokenLogprobs(**fields)


def _top_logprobs(given: Arguments, call: Call, layout: Layout | None) -> TopLogprobs:
    assert call.n is not None
    ids, logprobs = (shaped(x, (*call.logits.shape[:-1], call.n)) for x in selection.score_top(call, call.n))
    return TopLogprobs(ids=ids, logprobs=logprobs)


def _gather_logprobs(given: Arguments, call: Call, layout: Layout | None) -> Tensor:
    if call.head is None:
        local = shaped(selection.score_ids(call), (*call.logits.shape[:-1], given.ids.shape[-1]))
    else:
        (local,) = score_head(call)
    return layout.like_targets(local, given.ids) if layout and is_dtensor(given.ids) else local


def _divergence(given: Arguments, call: Call, layout: Layout | None) -> Tensor:
    local = score_divergence(call) if call.head is None else score_head(call)[0]
    return layout.like_targets(local, given.mask) if layout and is_dtensor(given.mask) else local


def _log_softmax(given: Arguments, call: Call, layout: Layout | None) -> Tensor:
    local = scoring.score_all(call)
    return layout.like_logits(local) if layout else local


def _run(operation: Operation[Result], given: Arguments, check: bool) -> Result:
    layout = Layout(given.logits) if is_dtensor(given.logits) else None
    group = vocabulary_group(given.group, layout)
    if check:
        return operation(given, agree(given, layout, group), layout)
    call = parse(given, layout, group)
    require_placed(call)
    return operation(given, call, layout)


# Unlike torch.compiler.disable, this doesn't import the compiler along with the package.
_run_eagerly = torch._disable_dynamo(_run)


def run(operation: Operation[Result], given: Arguments, check: bool) -> Result:
    """Prepares the `Call`, and applies `operation` to it.

    Under torch.compile, a call that reads values on the host, overwrites its logits, or has kept sets or
    logits processors runs eagerly, in a graph break.
    """
    if check not in (True, False):
        raise ValueError(f"check is {check!r}. It must be True or False.")
    traceable = torch.compiler.is_compiling() and not check and not given.inplace_backward
    traceable = traceable and given.kept is None and given.edits is None
    if given.head is None:
        traceable = traceable and given.operation in ("token_logprobs", "log_softmax")
    else:
        is_placed = given.group is None or given.vocab_size is not None
        traceable = traceable and is_placed and not is_dtensor(given.logits)
    return _run(operation, given, check) if traceable else _run_eagerly(operation, given, check)
