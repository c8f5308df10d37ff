"""What an experiment can change. Each change is a hook or a flag, and is undone even if the pass fails."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_DITHERED = 1 / 6  # the share of the embeddings' numbers that are moved


class Switch(NamedTuple):
    """The weights change before the id at `position` is read."""

    position: int
    other_first: bool  # from the other checkpoint to ours, and not the reverse
    keeps_cache: bool  # the later tokens attend to keys and values that the first weights made


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    """Another way to run the model on a rollout. The default changes nothing."""

    prefix: tuple[int, ...] = ()  # ids that come before the prompt, and are attended to
    dropped: int = 0  # ids that are cut from the prompt's start
    first_position: int = 0
    restarts: tuple[int, ...] = ()  # the places at which the positions go back to 0
    dithered: bool = False  # everything is rounded anew
    adapters_off: bool = False
    dropout: bool = False  # the model is in training mode
    unscaled: bool = False  # the logits are the head's output, with no scale or soft cap
    swaps: tuple[tuple[int, int], ...] | None = None  # (router, position) pairs; () only records the margins
    checkpoint: str | None = None  # other weights
    switch: Switch | None = None  # which run only on one side of this

    @property
    def suits_a_batch(self) -> bool:
        """Whether it treats every position of every rollout alike."""
        moves = self.prefix or self.dropped or self.first_position or self.restarts
        return not moves and self.swaps is None and self.switch is None

    def inputs(self, ids: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        prefix = ids.new_tensor([self.prefix] * len(ids))
        unwanted = torch.zeros_like(prefix, dtype=torch.bool)
        return torch.cat([prefix, ids[:, self.dropped :]], 1), torch.cat(
            [unwanted, wanted[:, self.dropped :]], 1
        )


def has_dropout(model: Any) -> bool:
    """In a layer of its own, as LoRA's is, or as a rate in the config, as attention's usually is."""
    if any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules()):
        return True
    config = model.config.get_text_config().to_dict()
    return any("drop" in name and isinstance(rate, float) and rate > 0 for name, rate in config.items())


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
        if variant.dropout:  # every rank draws the same masks, and the caller's generators are put back
            gpus = list({weight.device for weight in model.parameters() if weight.is_cuda})
            undo.enter_context(torch.random.fork_rng(gpus))
            torch.default_generator.manual_seed(length)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(length)
            for module in model.modules():
                undo.callback(setattr, module, "training", module.training)
                module.training = True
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
    steps = (noise < _DITHERED / 2).float() - (noise > 1 - _DITHERED / 2).float()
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
