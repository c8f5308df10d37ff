"""The public operations. Each takes the same four steps:

1. check the arguments (`Checks`);
2. agree with the other ranks (`Exchange`);
3. apply one autograd Function (`ScoreLogits`, or `score_head` for the fused head),
4. which launches the kernels.

`kept_sets` has no gradient, and so skips the third.
"""

from ..kept import KeptSets
from ..result import TokenLogprobs
from ..sampling import Sampling
from .distillation import Kind, divergence, linear_divergence
from .distribution import _compute_distributed_log_softmax_with_sampling, kept_sets, log_softmax
from .selection import gather_logprobs, linear_gather_logprobs, top_logprobs
from .tokens import linear_token_logprobs, token_logprobs

__all__ = [
    "KeptSets",
    "Kind",
    "Sampling",
    "TokenLogprobs",
    "_compute_distributed_log_softmax_with_sampling",
    "divergence",
    "gather_logprobs",
    "kept_sets",
    "linear_divergence",
    "linear_gather_logprobs",
    "linear_token_logprobs",
    "log_softmax",
    "token_logprobs",
    "top_logprobs",
]
