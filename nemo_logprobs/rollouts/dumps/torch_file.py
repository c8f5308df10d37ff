"""Load a `torch.save` file for its lists and tensors, without importing or calling anything that it names."""

from __future__ import annotations

import collections
import warnings
import zipfile
from typing import Any

import torch

MAX_PICKLE_BYTES = 2**30
"""Of all but the tensors, which are mapped from the file. Numbers take several times that as Python lists."""

MAX_NUMBERS = 2**28
"""In one tensor that is turned into a list."""


class UnreadObject:
    """Stands in for each class and function that `weights_only` refuses, as for an enum or an image."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


_STAND_INS: dict[str, Any] = {
    "builtins.getattr": lambda *_: UnreadObject,  # how a pickle names a nested class, such as Sample.Status
    "collections.defaultdict": lambda *_: collections.OrderedDict(),  # the pickle goes on to fill it
}


def load(path: str) -> Any:
    try:
        _check_size(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins = [(_STAND_INS.get(name, UnreadObject), name) for name in names]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged pickle can raise anything
        # torch's own message advises turning weights_only off. The error under it has the cause alone.
        cause = str(error.__context__ or error).strip().partition("\n")[0].rstrip(".") or "it ends early"
        raise ValueError(
            f"{path} cannot be read as a torch.save file of plain data and tensors: {cause[:300]}. "
            "If it is cut off, copy it again. If you trust it, load it yourself and write a rollout file."
        ) from None


def _check_size(path: str) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("it is a compressed archive, which torch.save does not write. Unpack it")
    if sum(member.file_size for member in members if member.filename.endswith(".pkl")) > MAX_PICKLE_BYTES:
        raise ValueError(f"it has over {MAX_PICKLE_BYTES:,} bytes besides its tensors. Dump fewer samples")


def plain(name: str, value: Any) -> Any:
    """A loaded value that is needed, with a tensor as a list or a number."""
    if isinstance(value, torch.Tensor):
        if value.dim() > 1 or value.numel() > MAX_NUMBERS or value.layout != torch.strided or value.is_meta:
            expected = f"one dimension, and at most {MAX_NUMBERS:,} numbers"
            raise ValueError(f"{name} is a tensor of shape {list(value.shape)}. It must have {expected}.")
        return value.tolist()
    kinds = set(map(type, value)) if isinstance(value, list | tuple) else {type(value)}
    if UnreadObject in kinds:
        raise ValueError(
            f"{name} holds an object that is not loaded, such as NumPy's. Store Python numbers, or a tensor."
        )
    if others := kinds - {int, float, bool, str, type(None)}:
        raise ValueError(
            f"{name} holds a {others.pop().__name__}. Store a flat list of numbers, or a tensor."
        )
    return value
