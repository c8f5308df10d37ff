"""What a checkpoint adds to sampling: its default settings, its end-of-text ids and its tokenizer."""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path
from typing import Any

from .files import Section, decode, observe
from .tree import Node
from .values import Setting, is_null, parse

_MAX_JSON_BYTES = 32_000_000


class Checkpoint:
    """A folder, or a name on the Hugging Face Hub. Nothing is opened until it is needed."""

    def __init__(self, model: Setting) -> None:
        self.model = model
        self._read: dict[str, Node] = {}

    def is_at_hand(self) -> bool:
        """Whether the caller named it, or it is a folder here. Any other would be a download unasked for."""
        model, _, section = self.model
        is_path = isinstance(model, str | os.PathLike)
        return section is None or (is_path and observe(os.path.isdir, os.path.expanduser(model)))

    def setting(self, name: str, file: str = "generation_config.json") -> Setting | None:
        node = self._json(file)
        if name in ("presence_penalty", "frequency_penalty") and node.fields.get("_from_model_config"):
            return None  # vLLM loads the file with transformers, which then keeps only the names that it has
        key = "min_new_tokens" if name == "min_tokens" else name
        return None if is_null(node.fields.get(key)) else parse(name, node.fields[key], node.where(key))

    def end_ids(self) -> list[Setting]:
        """The ids that vLLM masks under `min_tokens`: the tokenizer's and the generation config's."""
        stated = self.setting("eos_token_id") or self.setting("eos_token_id", "config.json")
        found = [stated] if stated else []
        config = self._json("tokenizer_config.json")
        token = config.fields.get("eos_token")
        text = token.get("content") if isinstance(token, dict) else token
        if text and self._file("tokenizer.json"):
            found.append(Setting(tuple(self._encode(text)), config.where("eos_token")))
        return found

    def spell(self, word: str) -> list[tuple[int, ...]]:
        """The token sequences that vLLM bans for a word: as it begins a text, and as it follows a space."""
        bare, spaced = (tuple(self._encode(space + word.lstrip())) for space in ("", " "))
        if not bare:
            raise ValueError(f"The bad word {word!r} has no tokens in {self.model.value}. Remove it.")
        return [bare, spaced] if len(spaced) == len(bare) and spaced[0] != bare[0] else [bare]

    def tokenizer(self) -> Any | None:
        """The `tokenizers.Tokenizer` in its tokenizer.json, if it has one."""
        path = self._file("tokenizer.json")
        return path and _tokenizer(path, observe(os.path.getmtime, path))

    def _encode(self, text: str) -> list[int]:
        if (tokenizer := self.tokenizer()) is None:
            raise ValueError(
                f"{self.model.origin} is {self.model.value!r}, which has no tokenizer.json. "
                "Give bad_words as lists of token ids, or name a checkpoint that has one."
            )
        return tokenizer.encode(text, add_special_tokens=False).ids

    def _json(self, name: str) -> Node:
        if name not in self._read:
            path = self._file(name)
            self._read[name] = Node(_read_json(path) if path else Section())
        return self._read[name]

    def _file(self, name: str) -> Path | None:
        model, origin, _ = self.model
        if not isinstance(model, str | os.PathLike):
            raise ValueError(f"{origin} is a {type(model).__name__}. Expected a checkpoint's folder or name.")
        if observe(Path.is_dir, folder := Path(model).expanduser()):
            return folder / name if observe(Path.is_file, folder / name) else None
        return _download(str(model), origin, name)


def _read_json(path: Path) -> Section:
    """Not under a config's limits: a tokenizer's file may list hundreds of thousands of added tokens."""
    if observe(os.path.getsize, path) > _MAX_JSON_BYTES:
        raise ValueError(f"{path} has over {_MAX_JSON_BYTES:,} bytes. Download the checkpoint again.")
    try:
        fields = json.loads(decode(observe(Path.read_bytes, path)))
        return Section((key, value, str(path)) for key, value in fields.items())
    except (json.JSONDecodeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path} is not valid JSON with keys at its top level: {error}. Correct it."
        ) from None


@functools.lru_cache(maxsize=2)  # a worker reads its config at every step
def _tokenizer(path: Path, modified: float) -> Any:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(decode(path.read_bytes()))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{path} is not a tokenizer: {error}. Download it again.") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


@functools.lru_cache(maxsize=64)
def _download(model: str, origin: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        if cached := try_to_load_from_cache(model, name):  # a path, or a marker for a file known to be absent
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(model, name))
    except Exception as error:
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError):
            return None
        raise ValueError(
            f"{origin} is {model!r}, which is not a folder, and its {name} could not be fetched from the "
            f"Hugging Face Hub ({type(error).__name__}). Give the checkpoint's folder as the model."
        ) from error
