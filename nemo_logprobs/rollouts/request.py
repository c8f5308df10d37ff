"""What is asked of an engine: how to sample, and which logprobs to report. Both are validated here."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ..config.values import ALIASES, EDITS, PARAMETERS, PENALTIES, READ, parse
from ..sampling import OFF
from ..text import near_miss
from .record import as_python, bad, check_depth, token_ids

DEFAULTS: dict[str, Any] = OFF | {"top_k": -1} | PENALTIES | {"min_tokens": 0, "max_tokens": 64}
"""Always sent and recorded, or an engine would use the checkpoint's generation_config.json instead."""

PROMPT_TOKEN_IDS = "token_ids for a prompt"
"""In `Limits.unsupported`: a `LogprobRequest` with both `token_ids` and `prompt`."""

_NAMES = (*OFF, *EDITS, "stop_token_ids", "do_sample", *(name for name in PARAMETERS if name not in READ))
_KEYWORDS = (*_NAMES, "json_schema", *(alias for alias, name in ALIASES.items() if name in _NAMES))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogprobRequest:
    """Which logprobs to report, beside each sampled token's.

    Attributes:
        top: List this many of the likeliest tokens at each position.
        prompt: Report on the prompt's tokens too.
        token_ids: List these tokens at each position, in place of the likeliest.
    """

    top: int = 0
    prompt: bool = False
    token_ids: Sequence[int] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "top", whole_number("top", self.top, least=0))
        object.__setattr__(self, "token_ids", tuple(dict.fromkeys(token_ids("token_ids", self.token_ids))))
        if not isinstance(self.prompt, bool):
            raise bad("prompt", self.prompt, "True or False")
        if self.top and self.token_ids:
            raise ValueError("An engine lists either the top tokens or the chosen token_ids. Ask for one.")


def vllm_fields(request: LogprobRequest) -> dict[str, Any]:
    """The request as `SamplingParams` and vLLM's server both spell it."""
    fields: dict[str, Any] = {"logprobs": request.top or len(request.token_ids)}
    if request.prompt:
        fields["prompt_logprobs"] = request.top
    if request.token_ids:
        fields["logprob_token_ids"] = list(request.token_ids)
    return fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """What one engine can do. A size that we don't know is None, and is left to the engine to check."""

    name: str
    context: int | None = None
    vocab_size: int | None = None
    max_top: int | None = None
    unsupported: tuple[str, ...] = ()

    def check(self, params: Mapping[str, Any], request: LogprobRequest) -> None:
        asked = {name for name, value in params.items() if value != DEFAULTS.get(name)}
        if request.token_ids:
            asked.add(PROMPT_TOKEN_IDS if request.prompt else "token_ids")
        if refused := sorted(asked.intersection(self.unsupported)):
            raise ValueError(f"{self.name} does not take {refused[0]}. Leave it out, or use another engine.")
        if self.max_top is not None and request.top > self.max_top:
            raise bad("top", request.top, f"at most {self.max_top}, which is all that {self.name} lists")
        self.check_ids("token_ids", request.token_ids)
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self.check_ids(name, params.get(name, ()))

    def check_ids(self, what: str, ids: Sequence[int]) -> None:
        if self.vocab_size and max(ids, default=0) >= self.vocab_size:
            raise ValueError(
                f"{what} has the id {max(ids)}, but the model has {self.vocab_size} tokens. "
                "Use ids from this model's tokenizer."
            )


def read_arguments(arguments: Mapping[str, Any], prompts: int) -> tuple[dict[str, Any], list[int]]:
    """From vLLM's or transformers' keywords: the parameters under vLLM's names, and each prompt's count."""
    given: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for key, value in arguments.items():
        if key not in _KEYWORDS:
            expected = near_miss(key, _KEYWORDS) or ", ".join(_KEYWORDS)
            raise ValueError(f"{key} is not a sampling argument. Expected {expected}.")
        if value is not None:
            name = ALIASES.get(key, key)
            value = _read(name, as_python(value), key)
            first = spelled.setdefault(name, key)
            if given.setdefault(name, value) != value:
                raise ValueError(f"{first} is {given[name]}, but {key} is {value}. Pass one of the two.")

    do_sample, counts = given.pop("do_sample", None), given.pop("n", 1)
    if do_sample is not None and (given.setdefault("temperature", float(do_sample)) > 0) != do_sample:
        raise ValueError(
            f"do_sample is {do_sample}, but temperature is {given['temperature']}, and only 0 is greedy. "
            "Pass one of the two."
        )
    counts = counts if isinstance(counts, list) else [counts] * prompts
    if len(counts) != prompts:
        raise bad("n", counts, f"one count, or one for each of the {prompts} prompts")
    params = DEFAULTS | {name: value for name, value in given.items() if value not in (None, [])}
    if params["min_tokens"] > params["max_tokens"]:
        raise bad("min_tokens", params["min_tokens"], f"at most max_tokens, which is {params['max_tokens']}")
    return params, counts


def _read(name: str, value: Any, key: str) -> Any:
    if name == "n" and isinstance(value, list | tuple):
        return [whole_number(f"{key}[{index}]", count, least=0) for index, count in enumerate(value)]
    if name == "json_schema":
        if not isinstance(value, Mapping):
            raise bad(key, value, "a JSON schema, as a dict")
        check_depth(key, [dict(value)])
        return dict(value)
    # An engine takes bad words only as text, like stop strings. A config may give their ids.
    value = parse("stop" if name == "bad_words" else name, value, key).value
    if name == "ignore_eos":
        return value or None
    if isinstance(value, tuple):
        return (dict(value) or None) if name == "logit_bias" else list(value)
    return value


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise bad(name, value, f"a whole number, {least} or more")
    return int(value)
