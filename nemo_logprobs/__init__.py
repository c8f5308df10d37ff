"""Top-k/top-p logprobs over vocabulary-sharded logits that match the sampler's."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import (
        _compute_distributed_log_softmax_with_sampling,
        divergence,
        gather_logprobs,
        kept_sets,
        linear_divergence,
        linear_gather_logprobs,
        linear_token_logprobs,
        log_softmax,
        token_logprobs,
        top_logprobs,
    )
    from .kept import KeptSets
    from .result import TokenLogprobs
    from .sampling import Sampling

__version__ = "0.1.0"

__all__ = [
    "KeptSets",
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

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        """Import torch on first use, so that `nemo-logprobs --help` need not."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import api

        globals().update({public: getattr(api, public) for public in __all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
