"""Top-k/top-p logprobs over vocabulary-sharded logits that match the sampler's."""

from .logprobs import _compute_distributed_log_softmax_with_sampling, log_softmax, token_logprobs
from .result import TokenLogprobs
from .sampling import Sampling

__all__ = [
    "Sampling",
    "TokenLogprobs",
    "_compute_distributed_log_softmax_with_sampling",
    "log_softmax",
    "token_logprobs",
]
