"""Goes around each engine's batches, so that verl's losses compare logprobs of one kind."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..seams import arguments
from .driver import require_adapted_driver
from .scoring import HOST, REPORTED, UNFILTERED, Scorer, flag


class AroundBatches:
    """Goes in front of one of verl's engine classes."""

    scorer: Scorer

    def forward_backward_batch(self, *args: Any, **kwargs: Any) -> Any:
        stock = super().forward_backward_batch  # type: ignore[misc]
        call = arguments(stock, *args, **kwargs)
        loss_function = call.arguments["loss_function"]
        self.scorer.for_loss = loss_function is not None
        if self.scorer.for_loss:
            call.arguments["loss_function"] = functools.partial(_loss, loss_function)
        else:
            require_adapted_driver(self.scorer, call.arguments["data"])
        return stock(*call.args, **call.kwargs)

    @contextlib.contextmanager
    def disable_adapter(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Under LoRA, the actor's engine without its adapter is the reference."""
        actor, self.scorer = self.scorer, dataclasses.replace(self.scorer, is_reference=True)
        try:
            with super().disable_adapter(*args, **kwargs):  # type: ignore[misc]
                yield
        finally:
            self.scorer = actor


def _loss(loss_function: Callable[..., Any], *, data: Any, **given: Any) -> Any:
    """verl's own loss, with the other policies' logprobs moved by as much as the filters move the actor's.

    Its KL terms are functions of (other - log_probs). That difference is then what it is without the filters,
    in value and in gradient.
    """
    from verl.workers.utils.padding import no_padding_2_padding

    output = given.get("model_output") or {}  # top-k distillation also calls it, with logits instead
    if UNFILTERED not in output and REPORTED not in output:
        return loss_function(data=data, **given)
    filtered, data = output["log_probs"], data.copy()
    unfiltered, reported = output.pop(UNFILTERED, None), output.pop(REPORTED, None)
    responses = functools.partial(no_padding_2_padding, data=data)

    if unfiltered is not None and "ref_log_prob" in data:
        log_ratio = _padded(data["ref_log_prob"]) - responses(unfiltered)
        data["ref_log_prob"] = responses(filtered) + log_ratio
    if unfiltered is not None and "teacher_logprobs" in data and not flag(data, "distillation_use_topk"):
        teacher = data["teacher_logprobs"]  # [B, ragged, 1]
        moved = filtered.values()[:, None] + (teacher.values() - unfiltered.values()[:, None])
        data["teacher_logprobs"] = torch.nested.nested_tensor_from_jagged(moved, teacher.offsets())
    if reported is not None:
        # The old logprobs are the rollout's. The ratio's value compares like with like, and its gradient
        # stays that of the distribution that was drawn from.
        log_ratio = _padded(data["old_log_probs"]) - responses(reported)
        data["old_log_probs"] = responses(filtered).detach() + log_ratio
    return loss_function(data=data, **given)


def _padded(tensor: Tensor) -> Tensor:
    return torch.nested.to_padded_tensor(tensor, 0.0) if tensor.is_nested else tensor


def probe_loss() -> None:
    """On one token, whose filtered logprob is -1, unfiltered -2, and reference -5."""

    def takes_the_kl_from_our_values() -> bool:
        from verl.utils.tensordict_utils import get_tensordict
        from verl.workers.config import ActorConfig
        from verl.workers.utils.losses import ppo_loss

        def sequence(value: float) -> Tensor:
            return torch.nested.nested_tensor([torch.tensor([value, 0.0])], layout=torch.jagged)

        one, zero = torch.ones(1, 1, dtype=torch.long), torch.zeros(1, 1)
        tensors = {"prompts": one, "responses": one, "attention_mask": one.repeat(1, 2), "response_mask": one}
        tensors |= {"old_log_probs": zero, "advantages": zero, "ref_log_prob": zero - 5}
        data = get_tensordict(tensors, {"dp_size": 1, "batch_num_tokens": 1, "global_batch_size": 1})
        kl = {"use_kl_loss": True, "kl_loss_type": "k1", "kl_loss_coef": 1.0}
        config = ActorConfig(strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, **kl)
        output = {"log_probs": sequence(-1), UNFILTERED: sequence(-2)}
        return (
            _loss(functools.partial(ppo_loss, config=config), data=data, model_output=output)[0].item() == 3
        )

    HOST.probe("ppo_loss takes its KL term from log_probs and ref_log_prob", takes_the_kl_from_our_values)
