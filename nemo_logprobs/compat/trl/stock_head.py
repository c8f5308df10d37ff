"""TRL's own fused head: where its models call it, and whether it still computes what ours does."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..seams import Host, arguments, original

HOST = Host("TRL", "1.16.0 to 1.21.0")
HOST.require("trl.kernels:ChunkedLogProbFunction", "trl.trainer.utils:add_fused_lm_head")

_FUNCTION = original("trl.kernels:ChunkedLogProbFunction")
_CALLER = inspect.getmodule(original("trl.trainer.utils:add_fused_lm_head"))
_PARAMETERS = inspect.signature(_FUNCTION.forward).parameters

# The arguments that we apply, or leave to a pass of TRL's head.
_KNOWN = {"ctx", "hidden", "weight", "bias", "targets", "temperature", "final_logit_softcapping"}
_KNOWN |= {"logit_scale", "vocab_size", "chunk_size", "outputs", "support_ids", "score_ids"}
_harmless: set[str] = set()  # the others that have passed the probe


class _StandIn:
    """Takes the place of TRL's function. There is only one, so that a compiled model needn't recompile."""

    head: Callable[[dict[str, Any]], Any] | None = None

    @staticmethod
    @torch.compiler.disable
    def apply(*args: Any) -> Any:
        named = arguments(_FUNCTION.forward, None, *args).arguments
        _check_unknown(named)
        assert _StandIn.head is not None
        return _StandIn.head(named)


@contextlib.contextmanager
def replaced_by(head: Callable[[dict[str, Any]], Any]) -> Iterator[None]:
    """In this block TRL's models call `head`, with the arguments of TRL's function by name."""
    names = [name for name, value in vars(_CALLER).items() if value is _FUNCTION]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(_StandIn, "head", head))
        for name in names:
            stack.enter_context(mock.patch.object(_CALLER, name, _StandIn))
        yield


def run(named: dict[str, Any]) -> tuple[Tensor | None, ...]:
    """TRL's own results: the logprobs, the entropy, and any others."""
    call = arguments(_FUNCTION.forward, **named)
    return _FUNCTION.apply(*call.args[1:])  # without `ctx`


def _check_unknown(named: dict[str, Any]) -> None:
    """An argument that a later TRL adds is fine if it is left at its default, or changes no result."""
    unknown = {
        name: value
        for name, value in named.items()
        if name not in _KNOWN and name not in _harmless and value is not _PARAMETERS[name].default
    }
    if unknown:
        claim = f"its fused head gives the same logprobs whatever its {' and '.join(unknown)}"
        HOST.probe(claim, lambda: _is_a_plain_head(**unknown))
        _harmless.update(unknown)


def _on_a_tiny_input(**others: Any) -> tuple[dict[str, Any], tuple[Any, ...]]:
    numbers = torch.arange(40, dtype=torch.float32, device="cpu").square().sin().view(10, 4)
    named: dict[str, Any] = {
        "ctx": None,
        "hidden": numbers[:3],
        "weight": numbers[3:],
        "bias": numbers[3:, 0],
        "targets": torch.tensor([6, 0, 2], device="cpu"),
        "temperature": 0.5,
        "chunk_size": 4,
        "final_logit_softcapping": 2.0,
        "logit_scale": 3.0,
        "outputs": ("log_probs", "entropy"),
    }
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return named, run(named | others)


def _is_a_plain_head(**others: Any) -> bool:
    """Whether it scales, caps and tempers the logits in that order, and returns logprobs, then entropy."""
    named, (logprobs, entropy, *_) = _on_a_tiny_input(**others)
    with torch.autocast("cpu", enabled=False):
        logits = named["logit_scale"] * (named["hidden"] @ named["weight"].T + named["bias"])
    cap = named["final_logit_softcapping"]
    expected = torch.distributions.Categorical(logits=cap * torch.tanh(logits / cap) / named["temperature"])
    wanted = torch.stack([expected.log_prob(named["targets"]), expected.entropy()])
    return torch.allclose(torch.stack([logprobs, entropy]), wanted, atol=1e-3)


HOST.probe("its fused head returns the logprobs and the entropy of a linear head", _is_a_plain_head)
NUM_RESULTS = len(_on_a_tiny_input()[1])
