"""TRL's `GRPOTrainer`, with the sampler's distribution in its importance ratios. See docs/trl.md."""

from .trainer import GRPOTrainer

__all__ = ["GRPOTrainer"]
