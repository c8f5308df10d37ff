"""TRL's trainers, with the sampler's distribution in their importance ratios. See docs/trainers.md."""

from .grpo import GRPOTrainer
from .rloo import RLOOTrainer

__all__ = ["GRPOTrainer", "RLOOTrainer"]
