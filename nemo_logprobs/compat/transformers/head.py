"""Reads a transformers model's head as the arguments of the fused one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...distributed.dtensor import is_dtensor


class Unsupported(ValueError):
    """Why the fused head can't stand in for a model's. `run_with_head` adds the model's name."""


class LinearHead(NamedTuple):
    """A head and its input, under the names that `linear_token_logprobs` takes."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    softcap: float | None = None
    logit_scale: float | None = None
    logits_dtype: torch.dtype | None = None
    vocab_size: int | None = None

    def keywords(self) -> dict[str, Any]:
        """All but `hidden`."""
        return {name: value for name, value in self._asdict().items() if name != "hidden"}


def find_head(model: nn.Module) -> tuple[Any, Any]:
    """The transformers model inside any wrappers, and the module that makes its logits."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner: Any = next((each for each in modules if hasattr(type(each), "get_output_embeddings")), None)
    head = None if inner is None else inner.get_output_embeddings()
    if head is None:
        raise ValueError(
            f"{type(model).__name__} has no LM head. Pass a transformers model that generates text, such as "
            "one from AutoModelForCausalLM."
        )
    return inner, getattr(head, "_fsdp_wrapped_module", head)


def after_the_head(model: Any) -> dict[str, Any]:
    """The soft cap, scale and vocabulary that the config states for the head's output, if any."""
    config = model.config.get_text_config()

    def read(*names: str) -> Any:
        values = (getattr(config, name, None) for name in names)
        return next((value for value in values if isinstance(value, int | float)), None)

    softcap = read("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
    scale = read("logit_scale", "lm_head_multiplier")  # Cohere, and Falcon-H1
    if scaling := read("logits_scaling"):  # Granite divides by it
        scale = scaling if config.model_type.startswith("hyperclovax") else 1 / scaling
    if softcap and (before := read("output_multiplier")):  # a scale before the cap equals this one after it
        softcap, scale = softcap / before, before
    stated = {"softcap": softcap, "logit_scale": scale, "vocab_size": read("unpadded_vocab_size")}
    return {name: value for name, value in stated.items() if value}


def base_layer(head: Any) -> Any:
    """The linear layer that a head runs, under any of PEFT's wrappers."""
    if isinstance(getattr(head, "modules_to_save", None), nn.ModuleDict):
        active = [] if head.disable_adapters else head.active_adapters
        copied = active and all(name in head.modules_to_save for name in active)
        head = head.modules_to_save[active[0]] if copied else head.original_module
    elif _is_lora(head):
        head = head.base_layer
    if not isinstance(head, nn.Linear):
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise Unsupported(f"its head is a {kind}, and not a linear layer, with or without LoRA")
    own = ("weight", "bias", "parametrizations")
    for name, _ in head.named_parameters():
        if name.partition(".")[0] not in own:
            raise Unsupported(f"its head has the parameter {name}, besides a weight and a bias")
    return head


def linear_head(head: Any, hidden: Tensor, options: dict[str, Any]) -> LinearHead:
    """Call it inside the head's forward, where FSDP has gathered the parameters.

    LoRA widens the product: h W' + s (h A') B' is [h, s h A'] [W, B]', where ' transposes.
    """
    base = base_layer(head)
    weight = base.weight
    hiddens, weights = [hidden.to(weight.device, weight.dtype)], [weight]
    for name in adapters(head):
        down, up = head.lora_A[name], head.lora_B[name]
        if name in getattr(head, "lora_variant", ()) or head.use_dora.get(name) or up.bias is not None:
            raise Unsupported(
                f"the adapter {name!r} on its head is not plain LoRA: it has a bias, DoRA or the like"
            )
        if is_dtensor(weight):
            raise Unsupported("its head has both LoRA and tensor parallelism")
        low = down(head.lora_dropout[name](hidden.to(weight.device, down.weight.dtype)))
        identity = torch.eye(low.shape[-1], dtype=low.dtype, device=low.device)
        hiddens.append((low * head.scaling[name]).to(weight.dtype))
        weights.append(up(identity).T.to(weight.dtype))  # by a call, in case FSDP has wrapped it alone
    if len(weights) == 1:
        return LinearHead(hiddens[0], weight, base.bias, **options)
    return LinearHead(torch.cat(hiddens, -1), torch.cat(weights, 1), base.bias, **options)


def adapters(head: Any) -> list[str]:
    """The LoRA adapters whose terms the head adds to its base layer's output."""
    if not _is_lora(head) or head.disable_adapters or head.merged:
        return []
    return [name for name in head.active_adapters if name in head.lora_A]


def _is_lora(head: Any) -> bool:
    return isinstance(getattr(head, "lora_A", None), nn.ModuleDict) and hasattr(head, "base_layer")
