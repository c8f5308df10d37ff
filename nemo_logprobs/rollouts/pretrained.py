"""Loading transformers' models and tokenizers, and borrowing a user's.

A checkpoint's own code runs only with `trust_remote_code`. It is always passed, so transformers never asks.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_MODEL = "a whole causal language model, or a vision-language model, that transformers supports"
_CAUSAL, _VISION = "AutoModelForCausalLM", "AutoModelForImageTextToText"


def load_model(name: str, dtype: torch.dtype | str, trust_remote_code: bool = False) -> Any:
    """A causal language model or a vision-language model on the host, from its folder or hub name.

    A PEFT adapter is loaded on its base, unmerged.
    """
    with _loading("model", name, _MODEL) as source:
        adapter = _adapter_config(source)
        base = adapter.base_model_name_or_path if adapter else source
        model, report = _choose_class(base, trust_remote_code)[0].from_pretrained(
            base, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
        )
        missing = report["missing_keys"]
        if adapter and not missing:
            import peft

            wrapped = peft.PeftModel(
                model, adapter, autocast_adapter_dtype=False
            )  # it changes `model` in place
            loaded = wrapped.load_adapter(source, "default", torch_device="cpu", autocast_adapter_dtype=False)
            missing = loaded.missing_keys
        if missing:
            raise ValueError(
                f"it lacks {len(missing)} weights, such as {min(missing)}, which would be random"
            )
    return model


def model_config(name: str, trust_remote_code: bool = False) -> Any:
    """The config of a model that `load_model` should be able to load. No weights are read."""
    with _loading("model", name, _MODEL) as source:
        adapter = _adapter_config(source)
        config = _choose_class(adapter.base_model_name_or_path if adapter else source, trust_remote_code)[1]
        weights = (Path(source).glob(pattern) for pattern in ("*.safetensors", "*_model*.bin"))
        if os.path.isdir(source) and not any(map(any, weights)):
            raise FileNotFoundError("the folder has no weights")
    return config


def _adapter_config(source: str) -> Any:
    """PEFT's config, if the checkpoint is an adapter with no model beside it."""
    import transformers
    from transformers.utils import find_adapter_config_file

    if transformers.PretrainedConfig.get_config_dict(source)[0] or not find_adapter_config_file(source):
        return None
    import peft

    adapter = peft.PeftConfig.from_pretrained(source)
    base = adapter.base_model_name_or_path
    if adapter.is_prompt_learning:
        raise ValueError("it is an adapter that adds tokens to the prompt, which is not supported")
    if not base or (base.startswith(("/", ".")) and not os.path.isdir(base)):
        raise ValueError(
            f"it is an adapter whose base model, {base!r}, is not there. Correct "
            "base_model_name_or_path in its "
            "adapter_config.json"
        )
    return adapter


class _HasOwnCodeError(Exception):
    pass


def _choose_class(source: str, trust_remote_code: bool) -> tuple[Any, Any]:
    """The auto class that loads a checkpoint, and its config."""
    import transformers

    stated = transformers.PretrainedConfig.get_config_dict(source)[0]
    own = stated.get("auto_map") or {}
    if own and not trust_remote_code and stated.get("model_type") not in transformers.CONFIG_MAPPING:
        raise _HasOwnCodeError
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    causal = _CAUSAL in own or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    vision = _VISION in own or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return getattr(transformers, _VISION if vision and not causal else _CAUSAL), config


def as_tokenizer(tokenizer: Any, trust_remote_code: bool = False) -> Any:
    """A tokenizer that is given by its folder or hub name, loaded."""
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    from transformers import AutoTokenizer

    with _loading("tokenizer", os.fspath(tokenizer), "a tokenizer") as source:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)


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
    except _HasOwnCodeError:
        raise ValueError(
            f"Cannot load the {what} {name!r}: it has code of its own, which is not run unless you ask. "
            "If you trust that code, pass --trust-remote-code, or trust_remote_code=True in Python."
        ) from None
    except Exception as error:  # the hub, safetensors and each architecture have error types of their own
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        remedy = f"Give the folder or hub name of {expected}."
        raise ValueError(f"Cannot load the {what} {name!r}: {cause}. {remedy}") from error
