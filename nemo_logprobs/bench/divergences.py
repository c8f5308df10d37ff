"""The trials of `bench --divergence`: on one rank, beside the same loss in plain torch and Liger's."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import linear

from .. import divergence, linear_divergence
from ..api import Kind
from . import meters, recorded
from .records import SETTINGS, BenchPlan, Case, Result
from .team import Team
from .trial import Trial

KINDS = ("reverse_kl", "jsd")
ON_LOGITS = ("divergence", "eager", "compiled")
DENSE = ("two-heads", "two-heads-compiled")
FUSED = {"fused-both": SETTINGS["both"], "fused": SETTINGS["no-filter"]}
NOISE = 0.2  # The teacher is the student, with noise of this share of their size on its hidden states.


def plain(kind: str, logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """The loss as a trainer would write it."""
    log_q, log_p = logits.float().log_softmax(-1), teacher_logits.float().log_softmax(-1)
    q = log_q.exp()
    if kind == "reverse_kl":
        return (q * (log_q - log_p)).sum(-1)
    log_m = log_q.logaddexp(log_p) - math.log(2)
    return (q * (log_q - log_m) + log_p.exp() * (log_p - log_m)).sum(-1) / 2


def two_heads(
    kind: str, hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor
) -> Tensor:
    return plain(kind, linear(hidden, weight), linear(teacher_hidden, teacher_weight))


def liger(*heads: Tensor) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    labels = heads[0].new_zeros(len(heads[0]), dtype=torch.int64)
    return LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0)(*heads, labels)


@dataclasses.dataclass
class DivergenceTrial(Trial):
    """From both sides' logits, or from both heads, to the student's gradients."""

    inputs: list[Any]
    loss: Callable[..., Tensor] = dataclasses.field(init=False)

    def _load(self) -> None:
        name, kind = self.result.contender, cast(Kind, self.result.setting)
        if name == "divergence":
            self.loss = functools.partial(divergence, kind=kind)
        elif name in FUSED:
            self.loss = functools.partial(linear_divergence, sampling=FUSED[name], kind=kind)
        elif name == "liger":
            self.loss = liger
        else:
            loss = plain if name in ON_LOGITS else two_heads
            self.loss = functools.partial(torch.compile(loss) if name.endswith("compiled") else loss, kind)
        if name in ON_LOGITS:
            self.values = self.loss(*self.inputs).detach()

    def memory(self) -> None:
        if peaks := self._each(self._measure, meters.peak_bytes, True):
            gradients = sum(each.nbytes for each in self.inputs if each.requires_grad)
            self.result.peak_bytes = peaks[0] - (0 if self.result.contender in ON_LOGITS else gradients)

    def _call(self, gradient: bool) -> Callable[[], object]:
        leaves = [each for each in self.inputs if each.requires_grad]
        return lambda: torch.autograd.grad(self.loss(*self.inputs).sum(), leaves)


def trials(team: Team, device: torch.device, plan: BenchPlan, memory_rows: int) -> Iterator[list[Trial]]:
    """All are timed at the plan's rows. The fused heads' memory is measured at `memory_rows`."""
    hidden, weight, _ = recorded.head_and_targets(max(*plan.rows, memory_rows))
    noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)) * (
        NOISE * hidden.abs().median()
    )
    for dtype, rows in itertools.product(plan.dtypes, dict.fromkeys([*plan.rows, memory_rows])):
        picks, timed = torch.arange(rows) % len(hidden), rows in plan.rows  # A short recording repeats.
        sides = hidden[picks], weight, (hidden + noise)[picks], weight
        heads = [each.to(device, getattr(torch, dtype), copy=True) for each in sides]
        size = rows * len(weight) * heads[0].itemsize
        case = Case(logits="real", dtype=dtype, rows=rows, vocab_size=len(weight), shard_bytes=size)
        entries = [(KINDS[0], name, heads) for name in (*DENSE * timed, *FUSED)]
        if timed:
            logits = [linear(*heads[:2]).requires_grad_(), linear(*heads[2:])]
            entries = [(kind, name, logits) for kind in KINDS for name in ON_LOGITS] + entries
            entries += [("jsd", name, heads) for name in ("liger", "fused")]
        for leaf in heads[:2]:
            leaf.requires_grad_()
        yield [
            DivergenceTrial(
                team,
                Result(case=case, setting=kind, contender=name),
                picks.to(device),
                inputs,
                timed=timed,
                measures_memory=name in ON_LOGITS or (name in FUSED and rows == memory_rows),
            )
            for kind, name, inputs in entries
        ]
