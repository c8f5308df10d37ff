"""What every engine's adapter shares: the scores that verl asks for, under the rollout's distribution."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ...api import linear_gather_logprobs, linear_token_logprobs, token_logprobs
from ...distributed.dtensor import Layout, is_dtensor
from ...result import TokenLogprobs
from ...sampling import IGNORE_INDEX, Sampling
from ..seams import Host

HOST = Host("verl", "0.9.1 or 0.10.0")

# Our own keys in a model's output, for wherever verl compares the actor with logprobs of another kind.
UNFILTERED = "unfiltered_log_probs"  # the temperature alone, like the reference's and the teacher's
REPORTED = "log_probs_as_reported"  # like the rollout's, if those aren't of the distribution it drew from


def has_filter(sampling: Sampling) -> bool:
    return any(value is not None for value in (sampling.top_k, sampling.top_p, sampling.min_p))


def flag(batch: Any, name: str, default: bool = False) -> bool:
    from verl.utils.tensordict_utils import get_non_tensor_data

    return get_non_tensor_data(batch, name, default)


def is_left_to_verl(batch: Any) -> bool:
    """Top-k distillation alone wants no logprobs. Score centering filters them, by the engine's own sets."""
    return flag(batch, "distillation_only") or flag(batch, "score_centering")


def bypasses(batch: Any) -> bool:
    """Whether the old logprobs are the rollout's, as in `bypass_mode`. No worker is told of it."""
    if "old_log_probs" not in batch or "rollout_log_probs" not in batch:
        return False
    old, rollout = batch["old_log_probs"], batch["rollout_log_probs"]
    if old.is_nested and rollout.is_nested:
        return torch.equal(old.values(), rollout.values())
    return torch.equal(old, rollout)


@dataclasses.dataclass
class Scorer:
    """One engine's settings."""

    drawn: Sampling  # its temperature multiplies each batch's own. That is 1 unless the engine alters it
    reports: str | None  # "tempered" or "raw", if the rollout's logprobs aren't of `drawn`
    vocab_size: int | None  # where the sampler's vocabulary ends
    banned: tuple[int, ...]  # the ids before that which it never samples
    is_reference: bool
    kl_in_loss: bool
    sample_grad_below: float | None = None  # for the fused head
    for_loss: bool = False  # whether the batch in hand goes on to a loss

    @property
    def filters(self) -> bool:
        return has_filter(self.drawn) and not self.is_reference

    def of_logits(
        self,
        logits: Tensor,
        targets: Tensor,
        temperature: Tensor | float,
        batch: Any,
        group: ProcessGroup | None = None,
    ) -> dict[str, Tensor]:
        """It overwrites the logits. With `group`, they are this rank's equal share of the columns."""
        local: Any = logits.detach()
        width, start = logits.shape[-1], 0
        if is_dtensor(logits):
            local, start = local.to_local(), Layout(local).start
        elif group is not None:
            width, start = width * group.size(), width * group.rank()
        # Autograd need not know, since a logit of -inf gets no gradient.
        for token in self.banned:
            if start <= token < start + local.shape[-1]:
                local[..., token - start] = -math.inf
        score = functools.partial(token_logprobs, logits, group=group, inplace_backward=True)
        return self._outputs(score, width, targets, temperature, batch)

    def of_head(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, batch: Any, **head: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The logprobs that verl expects of its fused head, and all of our outputs.

        `labels` has each row's target, and for top-k distillation a last dimension in which the teacher's ids
        follow it. `head` has further arguments of `linear_token_logprobs`.
        """
        head["sample_grad_below"] = self.sample_grad_below
        if labels.dim() == hidden.dim():
            tempered = Sampling(temperature=temperature)
            top_k = linear_gather_logprobs(hidden, weight, labels[..., 1:].long(), tempered, **head)
            logprobs, outputs = self.of_head(hidden, weight, labels[..., 0], temperature, batch, **head)
            return torch.cat([logprobs[..., None], top_k], -1), outputs

        group, rows = head.get("group"), len(weight)
        width, start = (rows, 0) if group is None else (rows * group.size(), rows * group.rank())
        if self.banned:
            bias = weight.new_zeros(rows)
            bias[[token - start for token in self.banned if start <= token < start + rows]] = -math.inf
            head["bias"] = bias if head.get("bias") is None else bias + head["bias"]
        score = functools.partial(linear_token_logprobs, hidden, weight, **head)
        outputs = self._outputs(score, width, labels, temperature, batch)
        return outputs["log_probs"], outputs

    def _outputs(
        self,
        score: Callable[..., TokenLogprobs],
        width: int,
        targets: Tensor,
        temperature: Tensor | float,
        batch: Any,
    ) -> dict[str, Tensor]:
        """Under verl's names."""
        # A prompt does hold such ids, as an image's placeholders. Their logprob would be -inf.
        vocab_size = min(self.vocab_size or width, width)
        never_sampled = (targets >= vocab_size) & (targets < width)
        for token in self.banned:
            never_sampled |= targets == token
        targets = targets.masked_fill(never_sampled, IGNORE_INDEX)
        score = functools.partial(score, targets, vocab_size=vocab_size)

        temperature = temperature * self.drawn.temperature
        sampling = dataclasses.replace(self.drawn if self.filters else Sampling(), temperature=temperature)
        entropy = flag(batch, "calculate_entropy")
        reports = None
        if self.reports and not self.is_reference and (not self.for_loss or bypasses(batch)):
            reports = self.reports
        # The unfiltered values read the whole vocabulary in backward, so a loss gets them only at need.
        compared = (
            not self.for_loss or self.kl_in_loss or "teacher_logprobs" in batch or reports == "tempered"
        )
        out = score(sampling, entropy=entropy, unfiltered=self.filters and (entropy or compared))

        outputs = {
            "log_probs": out.logprobs,
            "entropy": out.unfiltered_entropy if self.filters else out.entropy,
            UNFILTERED: out.unfiltered_logprobs,
        }
        with torch.no_grad():
            if reports == "raw":
                outputs[REPORTED] = score(Sampling()).logprobs
            elif reports == "tempered" and out.unfiltered_logprobs is not None:
                outputs[REPORTED] = out.unfiltered_logprobs.detach()
            if flag(batch, "calculate_sum_pi_squared"):
                # verl combines this with old_log_probs, so it is over the same kept set. For any token,
                # p(T)^2 / p(T/2) is the sum of the squared probabilities at T.
                top_k = out.num_kept if self.filters else None
                sharper = score(Sampling(temperature=temperature / 2, top_k=top_k, keep_top_k_ties=False))
                outputs["sum_pi_squared"] = (2 * out.logprobs - sharper.logprobs).exp()
        return {name: value for name, value in outputs.items() if value is not None}
