"""A trainer's sampling config, and the worker mixin that scores by it."""

from ..config.load import SamplingConfig, load_sampling
from .mixin import SamplingLogprobsMixin

__all__ = ["SamplingConfig", "SamplingLogprobsMixin", "load_sampling"]
