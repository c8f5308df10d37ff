"""The three kernels of a divergence between two sets of logits. Each backend has its own `divergence.py`.

q is the student's distribution, p the teacher's, and m the one that a side is compared with: the other side,
or for the JSD their mixture. KL(q || m) is summed as q ln(q / m) - q + m. Those terms are never negative, and
an error in a normaliser changes their sum only to second order, so a small divergence keeps its digits.
"""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

KINDS = ("reverse_kl", "forward_kl", "jsd")
REVERSE_KL, FORWARD_KL, JSD = range(3)

NEAR = 0.25  # where |ln(q / m)| is less than this, a term cancels, and its Taylor series takes over


class Row(NamedTuple):
    """The columns of a float64 table, or inside a kernel one row's numbers."""

    columns: Any  # how many to read: 0 skips the row
    edge: Any  # a token counts if the student's logit is above this,
    stop: Any  # or equals it in a column before this
    scale: Any  # 1 / temperature
    peak: Any  # from here on, known after `normalisers`
    teacher_peak: Any
    log_mass: Any
    teacher_log_mass: Any
    baseline: Any  # from here on, known after `terms`: KL(q || m)
    factor: Any  # of the gradient
    rest: Any  # the gradient of a column that doesn't count: 0, or NaN in a broken row


class Pair(NamedTuple):
    """Both sides' logits on one rank: [..., width], with any strides, dtypes and padding."""

    backend: str
    kind: int
    beta: float
    student: Tensor
    teacher: Tensor

    def normalisers(self, table: Tensor) -> Tensor:
        """[rows, 4]: each side's greatest logit, then each side's sum of exp((logit - that) * scale).

        With no finite logit they are the lowest float and 0. With a NaN or +inf the sum is NaN.
        """
        return self._run("normalisers", table, table.new_empty((len(table), 4)))

    def terms(self, table: Tensor) -> Tensor:
        """[rows, 2]: this rank's parts of KL(q || m) and KL(p || m). One that the kind lacks is 0."""
        return self._run("terms", table, table.new_empty((len(table), 2)))

    def gradient(self, table: Tensor, out: Tensor) -> Tensor:
        """Fill `out`, which may be the student's logits, with `factor` times the following.

        It is q - p for the forward KL, and otherwise q (ln(q / m) - baseline).
        """
        return self._run("gradient", table, out)

    @property
    def compute(self) -> torch.dtype:
        return torch.promote_types(torch.promote_types(self.student.dtype, self.teacher.dtype), torch.float32)

    def _run(self, name: str, table: Tensor, out: Tensor) -> Tensor:
        if out.numel():
            getattr(importlib.import_module(f"{__package__}.{self.backend}.divergence"), name)(
                self, table, out
            )
        return out
