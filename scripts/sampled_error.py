"""The error of each output's sampled gradient, on a real model's rows. It needs the `parity` extra.

Usage: sampled_error.py [ROWS [BELOW]]. The error is the norm of the difference from the exact gradient, over
that gradient's norm, in float32 and with a random upstream gradient.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nemo_logprobs import linear_divergence, linear_gather_logprobs, linear_token_logprobs
from nemo_logprobs.bench.calls import Tensors
from nemo_logprobs.bench.recorded import head_and_targets


def _of_tokens(name: str, **asked: bool) -> Callable[..., Tensor]:
    return lambda t, **options: getattr(
        linear_token_logprobs(t.hidden, t.weight, t.targets, **asked, **options), name
    )


def _divergence(kind: Any) -> Callable[..., Tensor]:
    return lambda t, **options: linear_divergence(
        t.hidden, t.weight, t.teacher, t.frozen, kind=kind, **options
    )


OUTPUTS = {
    "logprobs": _of_tokens("logprobs"),
    "entropy": _of_tokens("entropy", entropy=True),
    "logsumexp": _of_tokens("logsumexp", logsumexp=True),
    "gathered": lambda t, **options: linear_gather_logprobs(t.hidden, t.weight, t.top_ids, **options),
    **{kind: _divergence(kind) for kind in ("reverse_kl", "forward_kl", "jsd")},
}


def errors(rows: int, below: float, names: list[str]) -> Iterator[tuple[str, float, float]]:
    """For each output, those of the hidden states' gradient and of the weight's."""
    tensors = Tensors(*head_and_targets(rows))
    torch.manual_seed(0)
    for name in names:
        exact, sampled = (OUTPUTS[name](tensors, sample_grad_below=each) for each in (None, below))
        assert torch.equal(exact, sampled)
        upstream, leaves = torch.randn_like(exact), (tensors.hidden, tensors.weight)
        pairs = zip(*(torch.autograd.grad(each, leaves, upstream) for each in (sampled, exact)), strict=True)
        of_hidden, of_weight = (float((found - wanted).norm() / wanted.norm()) for found, wanted in pairs)
        yield name, of_hidden, of_weight


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1024
    probability = float(sys.argv[2]) if len(sys.argv) > 2 else 2**-9
    for output, hidden_error, weight_error in errors(count, probability, list(OUTPUTS)):
        print(f"{output}: hidden states {hidden_error:.2%}, weight {weight_error:.2%}", flush=True)
