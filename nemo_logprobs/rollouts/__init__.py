"""Completions as a sampler drew them: the record, its file, the engines, and other projects' formats."""

from .reader import read_rollouts
from .record import Logprob, Rollout
from .writer import write_rollouts

__all__ = ["Logprob", "Rollout", "read_rollouts", "write_rollouts"]
