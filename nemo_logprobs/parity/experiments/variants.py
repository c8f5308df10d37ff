"""What an experiment can change. Each change is a hook or a flag, and is undone even if the pass fails."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SCALES = ("logit_scale", "logits_scaling", "output_multiplier", "lm_head_multiplier")
_CAPS = ("final_logit_softcapping", "logits_soft_cap")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    """Another way to run the model on a rollout. The default changes nothing."""

    prefix: tuple[int, ...] = ()  # ids that come before the prompt, and are attended to
    dropped: int = 0  # ids that are cut from the prompt's start
    first_position: int = 0
    restarts: tuple[int, ...] = ()  # the places at which the positions go back to 0
    dithered: bool = False  # everything is rounded anew
    adapters_off: bool = False
    unscaled: bool = False  # the logits are the head's output, with no scale or soft cap
    swaps: tuple[tuple[int, int], ...] | None = None  # (router, position) pairs; () only records the margins

    def inputs(self, ids: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """For a batch of one rollout."""
        prefix = ids.new_tensor([self.prefix])
        unwanted = torch.zeros_like(prefix, dtype=torch.bool)
        return torch.cat([prefix, ids[:, self.dropped :]], 1), torch.cat(
            [unwanted, wanted[:, self.dropped :]], 1
        )


def after_the_head(config: Any) -> dict[str, float]:
    """The scale and the soft cap that the model applies to its logits, by their names in its config."""
    values = {name: getattr(config, name, None) for name in (*_SCALES, *_CAPS)}
    return {name: x for name, x in values.items() if x and (x != 1 or name in _CAPS)}


def adapters(model: nn.Module) -> list[Any]:
    """PEFT's layers that are on. There are none to try if one is merged: turning it off would unmerge it."""
    layers = [module for module in model.modules() if getattr(module, "_disable_adapters", None) is False]
    return [] if any(getattr(layer, "merged", False) for layer in layers) else layers


@contextlib.contextmanager
def applied(variant: Variant, model: Any, head: nn.Module, length: int) -> Iterator[list[Tensor]]:
    """Change the model for one pass over `length` ids. The list fills with each router's margins."""
    margins: list[Tensor] = []
    with contextlib.ExitStack() as undo:
        if variant.first_position or variant.restarts:
            undo.enter_context(model.register_forward_pre_hook(_positions(variant), with_kwargs=True))
        if variant.dithered:
            undo.enter_context(model.get_input_embeddings().register_forward_hook(_dither))
        if variant.adapters_off:  # by the flag, since PEFT's own switch changes requires_grad for good
            for layer in adapters(model):
                undo.callback(setattr, layer, "_disable_adapters", False)
                layer._disable_adapters = True
        if variant.unscaled:
            outputs: list[Tensor] = []
            undo.enter_context(head.register_forward_hook(lambda _, __, out: outputs.append(out.clone())))
            undo.enter_context(
                model.register_forward_hook(lambda _, __, out: setattr(out, "logits", outputs.pop()))
            )
        if variant.swaps is not None:
            experts = model.config.get_text_config().num_experts_per_tok
            routers = undo.enter_context(_Routers(experts, length, variant.swaps, margins))
            undo.enter_context(head.register_forward_hook(lambda *_: setattr(routers, "done", True)))
        yield margins


def _positions(variant: Variant) -> Callable[..., Any]:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ids = kwargs["input_ids"]
        positions = variant.first_position + torch.arange(ids.shape[1], device=ids.device)
        for place in (place for place in variant.restarts if place < len(positions)):
            positions[place:] -= int(positions[place])
        return args, kwargs | {"position_ids": positions[None]}

    return hook


def _dither(_: nn.Module, __: Any, embeddings: Tensor) -> Tensor:
    """Move about one number in six to its neighbour. Each later step then rounds differently, as it would in
    another kernel, so the change in the logprobs is a sample of this model's rounding error."""
    noise = torch.rand(embeddings.shape, generator=torch.Generator().manual_seed(0)).to(embeddings.device)
    steps = (noise < 1 / 12).float() - (noise > 11 / 12).float()
    return (embeddings.float() * (1 + steps * 0.75 * torch.finfo(embeddings.dtype).eps)).to(embeddings.dtype)


class _Routers(TorchFunctionMode):
    """Intercepts the routers' `topk`, which every architecture calls, whatever it names its modules.

    A margin is the lead of the last expert that is chosen over the first that is not, in standard
    deviations of that token's scores. A swap takes the second in place of the first.
    """

    def __init__(
        self, experts: int, length: int, swaps: tuple[tuple[int, int], ...], margins: list[Tensor]
    ) -> None:
        super().__init__()
        self.experts, self.length, self.swaps, self.margins = experts, length, swaps, margins
        self.done = False  # the head has run, so any further topk is the scoring's

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        chosen = func(*args, **(kwargs or {}))
        if self.done or func not in (torch.topk, Tensor.topk) or not args:
            return chosen
        scores, k = args[0], self.experts
        routes = (
            chosen.indices.shape[-1] == k < scores.shape[-1] and chosen.indices.numel() == self.length * k
        )
        if not routes or not scores.is_floating_point():
            return chosen
        rows = scores.reshape(self.length, -1)
        values, indices = (x.reshape(self.length, k).clone() for x in chosen)
        runner_up = rows.scatter(1, indices, -math.inf).max(1)
        last = values.min(1)
        for position in (position for router, position in self.swaps if router == len(self.margins)):
            values[position, last.indices[position]] = runner_up.values[position]
            indices[position, last.indices[position]] = runner_up.indices[position]
        scale = torch.log if (rows >= 0).all() else torch.clone  # probabilities, or logits
        spread = scale(rows.float()).nan_to_num(0, 0, 0).std(1)
        self.margins.append(((scale(last.values.float()) - scale(runner_up.values.float())) / spread).cpu())
        return type(chosen)((values.view_as(chosen.values), indices.view_as(chosen.indices)))
