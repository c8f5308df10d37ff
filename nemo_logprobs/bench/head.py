"""The trials of `bench --head`: the fused LM head on one rank, beside a dense head."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from .. import KeptSets, Sampling, kept_sets, linear_token_logprobs, token_logprobs
from . import meters, recorded
from .records import SETTINGS, BenchPlan, Case, Result
from .team import Team
from .trial import Trial

MEMORY_ROWS = 16_384
DENSE = ("dense", "dense-float32")
FUSED = {
    "both": SETTINGS["both"],
    "top-p": SETTINGS["top-p"],
    "replayed": Sampling(top_k=20),
    "flat": SETTINGS["top-p"],
    "no-filter": SETTINGS["no-filter"],
}


@dataclasses.dataclass
class HeadTrial(Trial):
    """From hidden states to logprobs, and back to the gradients of the hidden states and the weight."""

    hidden: Tensor
    weight: Tensor
    kept: KeptSets | None = None

    def _load(self) -> None:
        weight = self.weight.detach()
        if self.result.contender == "replayed":
            parts = zip(self.hidden.detach().split(512), self.targets.split(512), strict=True)
            sets = (kept_sets(linear(h, weight), FUSED["replayed"], targets=t) for h, t in parts)
            self.kept = KeptSets.cat(sets)
        if self.result.contender == "flat":
            # Noise that gives logits a standard deviation of about 1, so that top-p keeps most of each row.
            noise = torch.randn(self.hidden.shape, generator=torch.Generator().manual_seed(0)).to(weight)
            self.hidden = (noise / weight.float().var(0).sum().sqrt()).requires_grad_()

    def memory(self) -> None:
        if peaks := self._each(self._measure, meters.peak_bytes, True):
            self.result.peak_bytes = peaks[0] - self.hidden.nbytes - self.weight.nbytes

    def _call(self, gradient: bool) -> Callable[[], object]:
        return lambda: torch.autograd.grad(self._forward().sum(), (self.hidden, self.weight))

    def _forward(self) -> Tensor:
        name, hidden, weight = self.result.contender, self.hidden, self.weight
        if name == "dense":
            return cross_entropy(linear(hidden, weight), self.targets, reduction="none")
        if name == "dense-float32":
            return cross_entropy(linear(hidden, weight).float(), self.targets, reduction="none")
        if name == "unfused-top-p":
            out = token_logprobs(linear(hidden, weight), self.targets, SETTINGS["top-p"])
        else:
            out = linear_token_logprobs(hidden, weight, self.targets, FUSED[name], kept=self.kept)
        if self.result.mean_kept is None:
            self.result.mean_kept = float(out.num_kept.double().mean())
        return out.logprobs


def trials(team: Team, device: torch.device, plan: BenchPlan, memory_rows: int) -> Iterator[list[Trial]]:
    """Every head is timed at the plan's rows. The fused head's memory is measured at `memory_rows`."""
    all_hidden, weight, all_targets = recorded.head_and_targets(max(*plan.rows, memory_rows))
    weights = {name: weight.to(device, getattr(torch, name), copy=True) for name in plan.dtypes}
    for dtype, rows in itertools.product(plan.dtypes, dict.fromkeys([*plan.rows, memory_rows])):
        weight = weights[dtype].requires_grad_()
        picks = torch.arange(rows) % len(all_hidden)  # A short recording repeats.
        hidden, targets = all_hidden[picks].to(weight).requires_grad_(), all_targets[picks].to(device)
        case = Case(
            logits="real",
            dtype=dtype,
            rows=rows,
            vocab_size=len(weight),
            shard_bytes=rows * len(weight) * weight.itemsize,
            hidden_size=weight.shape[1],
        )
        timed = rows in plan.rows
        yield [
            HeadTrial(
                team,
                Result(case=case, setting=None, contender=name),
                targets,
                hidden,
                weight,
                timed=timed,
                measures_memory=rows == memory_rows and name in FUSED,
            )
            for name in ((*DENSE, "unfused-top-p", *FUSED) if timed else FUSED)
        ]
