"""One completion, and how a JSON object becomes one."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

from ..sampling import EXPECTED, OFF, in_range

FORMAT_VERSION = 1

NO_LOGPROB = -9999.0
"""What vLLM's server writes for -inf. This or less is not a measurement."""

CHOICES = {
    "dtype": ("float32", "bfloat16", "float16"),
    "engine_kind": ("v0", "v1"),
    "logprobs_mode": ("processed_logprobs", "raw_logprobs", "processed_logits", "raw_logits"),
}
_ALIASES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}

ORIGIN = ("model", "dtype", "engine_kind", "engine_version", "logprobs_mode")
"""The keys that say what produced a rollout."""

_REQUIRED = ("prompt_token_ids", "token_ids", "logprobs")
_READ = (*_REQUIRED, *ORIGIN, "sampling_params", "loss_mask", "eos_token_id", "format_version")
_NUMERIC = (*OFF, "repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rollout:
    """A prompt, the tokens drawn after it, and what the sampler said of them.

    Attributes:
        logprobs: One for each of `token_ids`. None where the sampler gave no usable number.
        loss_mask: One for each of `token_ids`. False where the token was not sampled, as in tool output.
        sampling_params: Under vLLM's names. A missing one is off.
        eos_token_id: The ids that end a text, which `min_tokens` holds back.
        other_keys: The names of the keys that were given a value, but have no field here.
    """

    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float | None]
    loss_mask: list[bool]
    sampling_params: dict[str, Any]
    model: str | None = None
    dtype: str | None = None
    engine_kind: str | None = None
    engine_version: str | None = None
    logprobs_mode: str | None = None
    eos_token_id: list[int] | None = None
    other_keys: tuple[str, ...] = ()


def from_json(value: object) -> Rollout:
    """Validate a decoded JSON object. Keys may be in any letter case, and numbers may be strings."""
    fields = _fields("A rollout", value, _READ)
    if (version := fields.get("format_version")) is not None and _number(version) != FORMAT_VERSION:
        raise _bad("format_version", version, f"{FORMAT_VERSION}. A later format needs a later nemo-logprobs")
    if absent := [name for name in _REQUIRED if name not in fields]:
        raise ValueError(f"There is no {' or '.join(absent)}. Every rollout needs {', '.join(_REQUIRED)}.")

    prompt, tokens = (_items(name, fields[name], _token_id) for name in _REQUIRED[:2])
    logprobs = _items("logprobs", fields["logprobs"], _logprob)
    mask = _items("loss_mask", fields.get("loss_mask", [True] * len(tokens)), _flag)
    if not prompt:
        raise _bad("prompt_token_ids", prompt, "at least one token, for the first logprob to follow from")
    for name, items in (("logprobs", logprobs), ("loss_mask", mask)):
        if len(items) != len(tokens):
            raise ValueError(
                f"token_ids has {len(tokens)} entries but {name} has {len(items)}. "
                "Give one for each completion token, and none for the prompt."
            )

    params = _fields("sampling_params", fields.get("sampling_params", {}), _NUMERIC)
    origin = {name: origin_value(name, fields[name]) for name in ORIGIN if name in fields}
    ends = fields.get("eos_token_id", [])
    return Rollout(
        prompt_token_ids=prompt,
        token_ids=tokens,
        logprobs=logprobs,
        loss_mask=mask,
        sampling_params={name: _parameter(name, given) for name, given in params.items()},
        eos_token_id=_items("eos_token_id", ends if isinstance(ends, list) else [ends], _token_id) or None,
        other_keys=tuple(name for name in fields if name not in _READ),
        **origin,
    )


def origin_value(name: str, value: object) -> str:
    """The value of one of the ORIGIN keys, in its usual spelling."""
    if not isinstance(value, str):
        raise _bad(name, value, "a string")
    if name == "engine_version" and not re.match(r"\s*[vV]?\d+\.\d+", value):
        raise _bad(name, value, "vLLM's version, such as '0.9.2'")
    if name not in CHOICES:
        return value.strip()
    word = value.strip().lower().removeprefix("torch.")
    if (word := _ALIASES.get(word, word)) not in CHOICES[name]:
        raise _bad(name, value, f"one of {', '.join(CHOICES[name])}")
    return word


def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Like `dict`, but a second value for a key is an error, rather than the winner."""
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries and entries[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values. Keep one.")
        entries[key] = value
    return entries


def _fields(what: str, value: object, known: Iterable[str]) -> dict[str, Any]:
    """An object's entries, less those that are null or blank. topP and Top-P both become top_p."""
    if not isinstance(value, dict):
        raise _bad(what, value, "a JSON object")
    spellings = {name.replace("_", ""): name for name in known}
    return without_repeats(
        (spellings.get(re.sub(r"[\W_]", "", key.lower()), key.strip().lower()), item)
        for key, item in value.items()
        if item not in (None, "")
    )


def _items(name: str, value: object, convert: Callable[[object], Any]) -> list[Any]:
    if not isinstance(value, list):
        raise _bad(name, value, "a list")
    items: list[Any] = []
    try:
        for item in value:
            items.append(convert(item))
    except ValueError as expected:
        raise _bad(f"{name}[{len(items)}]", item, str(expected)) from None
    return items


def _number(value: object) -> float | None:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    return None


def _token_id(value: object) -> int:
    number = _number(value)
    if number is None or not number.is_integer() or number < 0:
        raise ValueError("a token id: a whole number, 0 or more")
    return int(number)


def _logprob(value: object) -> float | None:
    number = math.nan if value is None else _number(value)
    if number is None or number >= -NO_LOGPROB:
        raise ValueError("the sampled token's logprob as a plain number, or null if there is none")
    return number if number > NO_LOGPROB else None


def _flag(value: object) -> bool:
    number = {"true": 1, "false": 0}.get(str(value).strip().lower(), _number(value))
    if number not in (0, 1):
        raise ValueError("0 or 1")
    return number == 1


def _parameter(name: str, value: object) -> object:
    if name not in _NUMERIC:
        return value
    number, whole = _number(value), name in ("top_k", "min_tokens")
    expected = EXPECTED.get(name, "a whole number" if whole else "a number")
    if number is None or not math.isfinite(number) or (whole and not number.is_integer()):
        raise _bad(name, value, expected)
    if name in OFF and not in_range(name, number):
        raise _bad(name, value, expected)
    return int(number) if whole else number


def _bad(name: str, value: object, expected: str) -> ValueError:
    return ValueError(f"{name} is {reprlib.repr(value)}. It must be {expected}.")
