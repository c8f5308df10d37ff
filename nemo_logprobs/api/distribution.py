"""The whole filtered distribution, and the tokens that it keeps."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..kept import KeptSets
from ..ops import compiled
from ..ops.autograd import eagerly, is_plain
from ..ops.operation import LogSoftmax, ScoreLogits, launch_early
from ..ops.selection import find_sets
from ..prepare.agreement import Exchange
from ..prepare.arguments import Checks, Options
from ..sampling import Sampling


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
    options = Options(group, vocab_start, vocab_size, check, backend)
    return _log_softmax(logits, sampling, targets, options)


def _log_softmax(logits: Tensor, sampling: Sampling, targets: Tensor | None, options: Options) -> Tensor:
    if torch.compiler.is_compiling() and not options.can_trace(logits):
        return eagerly(_log_softmax, logits, sampling, targets, options)

    with Checks("log_softmax", logits, options) as checks:
        call = checks.new_call(sampling, targets)
        # Backward takes a collective, so either every rank runs it or none does.
        checks.must_match["requires_grad"] = call.logits.requires_grad and torch.is_grad_enabled()

    with Exchange(checks, call):
        launch_early(call)

    if is_plain(call.logits):
        (local,) = ScoreLogits.apply(call.logits, call, LogSoftmax(call))
    else:
        local = compiled.log_softmax(call)
    return local if checks.layout is None else checks.layout.like_logits(local)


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
    options = Options(group, vocab_start, vocab_size, check, backend)
    return _kept_sets(logits, sampling, targets, options)


def _kept_sets(logits: Tensor, sampling: Sampling, targets: Tensor | None, options: Options) -> KeptSets:
    if torch.compiler.is_compiling():
        return eagerly(_kept_sets, logits, sampling, targets, options)

    with Checks("kept_sets", logits, options) as checks:
        call = checks.new_call(sampling, targets)

    with Exchange(checks, call):
        launch_early(call)

    return find_sets(call)


def _compute_distributed_log_softmax_with_sampling(
    vocab_parallel_logits: Tensor,
    group: ProcessGroup | None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Tensor:
    """`log_softmax` under the signature proposed for NeMo RL's V0 workers. It takes tempered logits."""
    return log_softmax(vocab_parallel_logits, Sampling(top_k=top_k, top_p=top_p), group=group)
