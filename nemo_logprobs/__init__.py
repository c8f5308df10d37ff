"""Top-k/top-p logprobs over vocabulary-sharded logits that match the sampler's."""

from .result import TokenLogprobs
from .sampling import Sampling

__all__ = ["Sampling", "TokenLogprobs"]
