"""Top-k/top-p logprobs over vocabulary-sharded logits that match the sampler's."""

from .api import (
    _compute_distributed_log_softmax_with_sampling,
    gather_logprobs,
    kept_sets,
    linear_token_logprobs,
    log_softmax,
    token_logprobs,
    top_logprobs,
)
from .kept import KeptSets
from .result import TokenLogprobs
from .sampling import Sampling

__all__ = [
    "KeptSets",
    "Sampling",
    "TokenLogprobs",
    "_compute_distributed_log_softmax_with_sampling",
    "gather_logprobs",
    "kept_sets",
    "linear_token_logprobs",
    "log_softmax",
    "token_logprobs",
    "top_logprobs",
]
