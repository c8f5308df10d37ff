"""What the FSDP and Megatron adapters share: the scores that verl asks for, and its KL terms."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...result import TokenLogprobs
from ...sampling import Sampling
from ..seams import Host

HOST = Host("verl", "0.9.1")

UNFILTERED = "unfiltered_log_probs"
"""Our own key in a model's output. It is there only on the way to a loss, which removes it."""


def has_filter(sampling: Sampling) -> bool:
    return any(value is not None for value in (sampling.top_k, sampling.top_p, sampling.min_p))


def kl_in_reward_error() -> ValueError:
    return ValueError(
        "algorithm.use_kl_in_reward takes the KL term from old_log_probs, which top_k and top_p make "
        "filtered, so it would not be 0 for equal policies. Turn it off, and set "
        "actor_rollout_ref.actor.use_kl_loss=True."
    )


def flag(batch: Any, name: str, default: bool = False) -> bool:
    from verl.utils.tensordict_utils import get_non_tensor_data

    return get_non_tensor_data(batch, name, default)


@dataclasses.dataclass
class Scorer:
    """One engine's settings."""

    sampling: Sampling  # the rollout's. Its temperature is not used, since each batch brings its own
    vocab_size: int | None  # where the sampler's vocabulary ends
    is_reference: bool
    kl_in_loss: bool
    for_loss: bool = False  # whether the batch in hand goes on to a loss

    @property
    def filters(self) -> bool:
        return has_filter(self.sampling) and not self.is_reference

    def outputs(
        self, score: Callable[..., TokenLogprobs], width: int, temperature: Tensor | float, batch: Any
    ) -> dict[str, Tensor]:
        """Under verl's names. `score` is `token_logprobs` or the fused head, with its tensors bound."""
        score = functools.partial(score, vocab_size=self.vocab_size and min(self.vocab_size, width))
        sampling = dataclasses.replace(self.sampling if self.filters else Sampling(), temperature=temperature)
        entropy = flag(batch, "calculate_entropy")
        out = score(sampling, entropy=entropy, unfiltered=self.filters and (entropy or self.for_loss))
        outputs = {
            "log_probs": out.logprobs,
            "entropy": out.unfiltered_entropy if self.filters else out.entropy,
            UNFILTERED: out.unfiltered_logprobs if self.for_loss else None,
        }
        if flag(batch, "calculate_sum_pi_squared"):
            # verl combines this with old_log_probs, so it is over the same kept set. For any token,
            # p(T)^2 / p(T/2) is the sum of the squared probabilities at T.
            top_k = out.num_kept if self.filters else None
            with torch.no_grad():
                sharper = score(Sampling(temperature=temperature / 2, top_k=top_k, keep_top_k_ties=False))
                outputs["sum_pi_squared"] = (2 * out.logprobs - sharper.logprobs).exp()
        return {name: value for name, value in outputs.items() if value is not None}


class EngineScoring:
    """Goes in front of one of verl's engine classes."""

    scorer: Scorer

    def forward_backward_batch(self, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        scorer = self.scorer
        if scorer.is_reference and has_filter(scorer.sampling) and not scorer.kl_in_loss:
            raise kl_in_reward_error()  # the only other use of a reference, in case the driver missed it
        scorer.for_loss = loss_function is not None
        loss = functools.partial(_loss, loss_function) if scorer.for_loss else None
        return super().forward_backward_batch(data, loss, forward_only)  # type: ignore[misc]

    @contextlib.contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """Under LoRA, the actor's engine without its adapter is the reference."""
        actor, self.scorer = self.scorer, dataclasses.replace(self.scorer, is_reference=True)
        try:
            with super().disable_adapter():  # type: ignore[misc]
                yield
        finally:
            self.scorer = actor


def _loss(loss_function: Callable[..., Any], *, data: Any, **arguments: Any) -> Any:
    """verl's own loss, with the other policies' logprobs moved by as much as the filters move the actor's.

    Its KL terms are functions of (other - log_probs). That difference is then what it is without the filters,
    in value and in gradient.
    """
    from verl.workers.utils.padding import no_padding_2_padding

    output = arguments.get("model_output") or {}  # top-k distillation also calls it, with logits instead
    if UNFILTERED in output:
        filtered, unfiltered, data = output["log_probs"], output.pop(UNFILTERED), data.copy()
        if (reference := data.get("ref_log_prob", None)) is not None:
            reference = reference.to_padded_tensor(0.0) if reference.is_nested else reference
            log_ratio = reference - no_padding_2_padding(unfiltered, data)
            data["ref_log_prob"] = no_padding_2_padding(filtered, data) + log_ratio
        if "teacher_logprobs" in data and not flag(data, "distillation_use_topk"):
            teacher = data["teacher_logprobs"]  # [B, ragged, 1]
            moved = filtered.values()[:, None] + (teacher.values() - unfiltered.values()[:, None])
            data["teacher_logprobs"] = torch.nested.nested_tensor_from_jagged(moved, teacher.offsets())
    return loss_function(data=data, **arguments)
