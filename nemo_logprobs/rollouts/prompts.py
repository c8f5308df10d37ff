"""Validating prompts and reading a file of them, and the built-in ones."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .reader import read_values
from .record import as_python, bad, check_depth, split_keys, token_ids

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or a chat history."""

BUILT_IN = (
    "The night ferry was two hours late, and by the time it docked",
    "To find the area of a triangle with sides 5, 12 and 13, we first",
    "def merge_sorted(left, right):\n    ",
    "Dear committee,\n\nI am writing to explain why the bridge",
    "Question: Why does bread rise?\nAnswer:",
    "Three things to pack for a week in the mountains:\n1.",
    "The trial's main weakness, the authors concede, is that",
    "A tank fills at 4 litres a minute and drains at 1.5. Step by step, after an hour",
    "SELECT customer, SUM(total) FROM orders",
    '"You kept the key all this time?" she asked.',
    "In the fourteenth century, trade along the river",
    "Le marché du village ouvre à sept heures, et",
    "Review: I bought this kettle in March, and",
    "The difference between a process and a thread is",
    "A recipe for lentil soup. Begin by",
    "Some say that cities should ban cars from their centres. Others",
)
"""Plain text, which suits a model with or without a chat template."""

_KEYS = ("prompt_token_ids", "messages", "prompt", "text")


def checked(name: str, prompt: Any) -> Any:
    """The prompt, validated, in plain Python types."""
    if not isinstance(prompt := as_python(prompt), str | list | tuple) or not prompt:
        raise bad(name, prompt, "text, a list of token ids or a list of messages, and not empty")
    if isinstance(prompt, str):
        return _text(name, prompt)
    if isinstance(prompt[0], Mapping):
        return [_message(f"{name}[{index}]", message) for index, message in enumerate(prompt)]
    return token_ids(name, prompt)


def _message(name: str, message: Any) -> dict[str, Any]:
    check_depth(name, [message])
    known, others = split_keys(name, message, ("role", "content"))
    if "role" not in known or not ("content" in known or "content" in message or others.get("tool_calls")):
        raise bad(name, message, "a message, with a role and content")
    role, content = str(known["role"]).strip().lower(), known.get("content", "")
    return {"role": role, "content": _text(name, content), **others}


def _text(name: str, text: Any) -> Any:
    if re.search(r"[\ud800-\udfff]", str(text)):  # half a UTF-16 pair, or a file's byte that is not UTF-8
        raise bad(name, text, "whole characters. Save the text as UTF-8")
    return text


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt[0], Mapping)


def read_prompts(path: str | os.PathLike[str]) -> list[Any]:
    """A .txt file has a prompt on each line. Any other is JSON, laid out as a rollout file may be."""
    text = str(path).lower().endswith((".txt", ".txt.gz"))
    try:
        lines = list(read_values(path, _from_file, text=text, errors="surrogateescape"))
    except ValueError as error:
        if isinstance(error.__cause__, json.JSONDecodeError):
            raise ValueError(f"{error} For plain text, end the file's name in .txt.") from None
        raise
    if not lines:
        raise ValueError(f"{path} has no prompts. Write one on each line.")
    return [prompt for _, prompt in lines]


def _from_file(value: object) -> Any:
    if isinstance(value, str | list):
        return checked("The prompt", value)
    given = split_keys("A prompt", value, _KEYS)[0] if isinstance(value, Mapping) else {}
    if (key := next((key for key in _KEYS if key in given), None)) is None:
        expected = f"a string, or an object with one of {', '.join(_KEYS)}"
        raise bad("A prompt", value, f"{expected}. A bare list on a line is read as a list of prompts")
    if key in _KEYS[:2] and isinstance(given[key], str):
        raise bad(key, given[key], "a list")
    return checked(key, given[key])
