"""Prompts: their three forms, a file of them, and a few to start with."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from .reader import open_text, read_values
from .record import bad, plain, split_keys, token_ids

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
    """A prompt in plain Python types."""
    if not isinstance(prompt := plain(prompt), str | list | tuple) or not prompt:
        raise bad(name, prompt, "text, a list of token ids or a list of messages, and not empty")
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt[0], Mapping):
        return token_ids(name, prompt)
    messages = []
    for index, message in enumerate(prompt):
        known, others = split_keys(f"{name}[{index}]", message, ("role", "content"))
        if "role" not in known or not (
            "content" in known or others.get("tool_calls") or "content" in message
        ):
            raise bad(f"{name}[{index}]", message, "a message, with a role and content")
        messages.append(
            {"role": str(known["role"]).strip().lower(), "content": known.get("content", "")} | others
        )
    return messages


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt[0], Mapping)


def read_prompts(path: str | os.PathLike[str]) -> list[Any]:
    """A .txt file has a prompt on each line. Any other is JSON, laid out as a rollout file may be."""
    if str(path).lower().endswith(".txt"):
        with open_text(path) as file:
            lines = [
                (at, line.strip("\ufeff\n")) for at, line in enumerate(file, 1) if line.strip("\ufeff \t\n")
            ]
    else:
        lines = list(read_values(path, _from_json))
    for line, prompt in lines:
        if "\ufffd" in str(prompt):
            raise ValueError(f"{path}, line {line}: Some of the text is not UTF-8. Save the file as UTF-8.")
    if not lines:
        raise ValueError(f"{path} has no prompts. Write one on each line.")
    return [prompt for _, prompt in lines]


def _from_json(value: object) -> Any:
    if isinstance(value, str):
        return checked("The prompt", value)
    given = split_keys("A prompt", value, _KEYS)[0] if isinstance(value, Mapping) else {}
    if (key := next((key for key in _KEYS if key in given), None)) is None:
        raise bad("A prompt", value, f"a string, or an object with one of {', '.join(_KEYS)}")
    if key in _KEYS[:2] and isinstance(given[key], str):
        raise bad(key, given[key], "a list")
    return checked(key, given[key])
