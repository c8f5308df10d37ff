"""Loading transformers' models and tokenizers, and borrowing a user's. A checkpoint's code is never run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch


def load_model(name: str, dtype: torch.dtype | str) -> Any:
    """A causal language model on the host, from its folder or hub name."""
    from transformers import AutoModelForCausalLM

    with _loading("model", name, "a whole causal language model that transformers supports") as source:
        model, report = AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        if missing := report["missing_keys"]:
            raise ValueError(
                f"it lacks {len(missing)} weights, such as {min(missing)}, which would be random"
            )
    return model


def as_tokenizer(tokenizer: Any) -> Any:
    """A tokenizer that is given by its folder or hub name, loaded."""
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    from transformers import AutoTokenizer

    with _loading("tokenizer", os.fspath(tokenizer), "a tokenizer") as source:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Without dropout or gradients. Afterwards each layer is in the mode that it was in."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def _loading(what: str, name: str, expected: str) -> Iterator[str]:
    try:
        source = os.path.expanduser(name)
        if name.startswith(("/", ".", "~")) and not os.path.isdir(source):
            raise FileNotFoundError("there is no such folder")
        yield source
    except Exception as error:  # the hub, safetensors and each architecture have error types of their own
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        remedy = f"Give the folder or hub name of {expected}."
        raise ValueError(f"Cannot load the {what} {name!r}: {cause}. {remedy}") from error
