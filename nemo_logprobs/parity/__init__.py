"""Whether a sampler's logprobs, a trainer's and the model's agree, and if not, why."""

from .check import assert_parity, check_parity
from .report.result import ParityReport

__all__ = ["ParityReport", "assert_parity", "check_parity"]
