"""`Rollout`: one completion, and its conversion to and from JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..config.engines import ENGINES
from ..config.values import DTYPES, PARAMETERS, Setting, parse

FORMAT_VERSION = 1

NO_LOGPROB = -9999.0
"""What vLLM's server writes for -inf. A value this low is read as a missing logprob."""

MAX_DEPTH = 100
"""How deep lists and objects may be nested in the parts of a rollout that have no fixed shape."""

CHOICES = {
    "dtype": tuple(dict.fromkeys(DTYPES.values())),
    "engine_kind": tuple(ENGINES),
    "logprobs_mode": ("processed_logprobs", "raw_logprobs", "processed_logits", "raw_logits"),
}

ORIGIN = ("model", "dtype", "engine_kind", "engine_version", "logprobs_mode")
"""The keys that say what produced a rollout."""

_REQUIRED = ("prompt_token_ids", "token_ids", "logprobs")
_NUMERIC = tuple(name for name, parameter in PARAMETERS.items() if parameter.recorded)


class Logprob(NamedTuple):
    """One token at one position. A field is None if the engine did not give it."""

    token_id: int | None
    logprob: float | None
    rank: int | None = None
    decoded_token: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rollout:
    """A prompt, the tokens drawn after it, and the sampler's logprobs for them.

    The lists from `logprobs` to `top_logprobs` have an entry for each of `token_ids`. Those that begin with
    `prompt_` say the same of each of `prompt_token_ids`, the first of which has no logprob.

    Attributes:
        logprobs: The sampler's. None where it gave no usable number.
        trainer_logprobs: The user's own trainer's, to be checked too.
        loss_mask: False where the token was not sampled, as in tool output. All True if left out.
        sampling_mask: The ids that the sampler kept. Empty where they are not known.
        token_versions: Of the weights that sampled each token, such as the number of updates so far.
        sampling_mask_logprobs: Renormalised over those sets, from an engine whose `logprobs` are not.
        ranks: 1 + the number of likelier tokens.
        top_logprobs: The tokens that the engine listed at that position, likeliest first.
        sampling_params: Under vLLM's names. A missing one is off.
        eos_token_id: The ids that end a text, which are masked until `min_tokens`.
        trainer_version: Of the weights that gave `trainer_logprobs`.
        extra: The file's other keys, as they were written.
    """

    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float | None]
    trainer_logprobs: list[float | None] | None = None
    loss_mask: list[bool] = dataclasses.field(default_factory=list)
    sampling_mask: list[list[int]] | None = None
    sampling_mask_logprobs: list[float | None] | None = None
    token_versions: list[int | None] | None = None
    ranks: list[int | None] | None = None
    decoded_tokens: list[str | None] | None = None
    top_logprobs: list[list[Logprob]] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_ranks: list[int | None] | None = None
    prompt_decoded_tokens: list[str | None] | None = None
    prompt_top_logprobs: list[list[Logprob]] | None = None
    text: str | None = None
    finish_reason: str | None = None
    sampling_params: dict[str, Any] = dataclasses.field(default_factory=dict)
    model: str | None = None
    dtype: str | None = None
    engine_kind: str | None = None
    engine_version: str | None = None
    logprobs_mode: str | None = None
    eos_token_id: list[int] | None = None
    trainer_version: int | None = None
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.loss_mask) == 0:
            object.__setattr__(self, "loss_mask", [True] * len(self.token_ids))

    @property
    def cumulative_logprob(self) -> float | None:
        """The sum over the sampled tokens, or None if one of them has no logprob."""
        sampled: list[Any] = [value for value, on in zip(self.logprobs, self.loss_mask, strict=True) if on]
        return None if None in sampled else math.fsum(sampled)


_KEYS = ("format_version", *(field.name for field in dataclasses.fields(Rollout) if field.name != "extra"))
_WITHOUT_TRAINER_VERSION = tuple(key for key in _KEYS if key != "trainer_version")
_WITHOUT_VERSIONS = tuple(key for key in _WITHOUT_TRAINER_VERSION if key != "token_versions")


def from_stored_json(value: object) -> Rollout:
    """As `from_json`, for a user's file: what is no version of the weights stays in `extra`."""
    for keys in (_KEYS, _WITHOUT_TRAINER_VERSION):
        with contextlib.suppress(ValueError):
            return from_json(value, keys)
    return from_json(value, _WITHOUT_VERSIONS)  # If anything else was wrong, this raises it.


def unread_version(rollout: Rollout) -> str | None:
    """What to tell the user if `from_stored_json` left a key about versions in `extra`."""
    name, needed = "trainer_version", "a whole number, 0 or more"
    if rollout.token_versions is None:
        name, needed = "token_versions", f"{needed}, or null, for each of token_ids"
    if any(_known_name(key, (name,)) and _is_set(value) for key, value in rollout.extra.items()):
        return f"{name} is kept in extra, and not read as a version of the weights. For that, give {needed}."
    return None


def from_json(value: object, keys: tuple[str, ...] = _KEYS) -> Rollout:
    """Validate a decoded JSON object. Keys may be in any letter case, and numbers may be strings."""
    given, extra = split_keys("A rollout", value, keys)
    if "token_versions" not in given:  # Then trainer_version is the user's own, such as a release.
        given, extra = split_keys("A rollout", value, _WITHOUT_VERSIONS)
    if (version := given.pop("format_version", None)) is not None and _number(version) != FORMAT_VERSION:
        raise bad("format_version", version, f"{FORMAT_VERSION}. A later format needs a later nemo-logprobs")
    if absent := [name for name in _REQUIRED if name not in given]:
        raise ValueError(f"There is no {' or '.join(absent)}. Every rollout needs {', '.join(_REQUIRED)}.")

    fields: dict[str, Any] = {name: token_ids(name, given[name]) for name in _REQUIRED[:2]}
    if not fields["prompt_token_ids"]:
        raise bad("prompt_token_ids", [], "at least one token, for the first logprob to follow from")
    for name in (name for name in given if name.removeprefix("prompt_") in PER_TOKEN):
        fields[name] = list_of(name, given[name], PER_TOKEN[name.removeprefix("prompt_")])
        ids, part = ("prompt_token_ids", "prompt") if "prompt" in name else ("token_ids", "completion")
        if len(fields[name]) != len(fields[ids]):
            raise ValueError(
                f"{ids} has {len(fields[ids])} entries but {name} has {len(fields[name])}. "
                f"Give one for each token of the {part}, and for no other."
            )

    if isinstance(reason := given.get("finish_reason"), Mapping):  # as SGLang writes it
        given["finish_reason"] = reason.get("type", reason)
    if str(given.get("engine_kind")).strip().lower() == "vllm":  # V0 or V1 then follows from the version
        del given["engine_kind"]
    fields |= {name: origin_value(name, given[name]) for name in (*ORIGIN, "finish_reason") if name in given}
    if not isinstance(text := given.get("text"), str | None):
        raise bad("text", text, "a string")
    try:
        fields["trainer_version"] = _version(as_python(given.get("trainer_version")))
    except ValueError as expected:
        raise bad("trainer_version", given["trainer_version"], str(expected)) from None
    check_depth("The rollout", [given.get("sampling_params"), *extra.values()])
    params = _sampling_params(given.get("sampling_params", {}))
    ends = as_python(given.get("eos_token_id", []))
    ends = token_ids("eos_token_id", ends if isinstance(ends, list | tuple) else [ends])
    return Rollout(**fields, text=text, sampling_params=params, eos_token_id=ends or None, extra=extra)


def to_json(rollout: Rollout) -> dict[str, Any]:
    """The object for a file, validated as the reader will validate it. What is unset is left out."""
    if not isinstance(rollout, Rollout):
        raise bad("A rollout", rollout, "a Rollout")
    require_token_versions(rollout.trainer_version, rollout.token_versions)
    keys = _WITHOUT_TRAINER_VERSION if rollout.trainer_version is None else _KEYS
    keys = _WITHOUT_VERSIONS if rollout.token_versions is None else keys
    if taken := split_keys("extra", rollout.extra, keys)[0]:
        raise ValueError(f"extra has the key {next(iter(taken))}, which is a rollout's own. Rename it.")
    check_depth("extra", list(rollout.extra.values()))
    fields = vars(from_json({name: getattr(rollout, name) for name in keys[1:]})).copy()
    fields["loss_mask"] = None if all(fields["loss_mask"]) else list(map(int, fields["loss_mask"]))
    stated = {name: value for name, value in fields.items() if value not in (None, {})}
    return {"format_version": FORMAT_VERSION, **stated, **rollout.extra}


def require_token_versions(trainer_version: object, token_versions: object) -> None:
    if trainer_version is not None and token_versions is None:
        raise ValueError("trainer_version means nothing without token_versions. Give both, or neither.")


def validated(rollouts: Iterable[Rollout]) -> list[Rollout]:
    """Validated copies, as if written to a file and read back."""
    return [from_stored_json(to_json(rollout)) for rollout in rollouts]


def origin_value(name: str, value: object) -> str:
    """The value of one of the ORIGIN keys, in its usual spelling."""
    if not isinstance(value, str):
        raise bad(name, value, "a string")
    if name == "engine_version" and not re.match(r"\s*[vV]?\d+\.\d+", value):
        raise bad(name, value, "a version, such as '0.9.2'")
    if name not in CHOICES:
        return value.strip().lower() if name == "finish_reason" else value.strip()
    word = value.strip().lower().removeprefix("torch.")
    if (word := DTYPES.get(word, word)) not in CHOICES[name]:
        raise bad(name, value, f"one of {', '.join(CHOICES[name])}")
    return word


def configured_origin(settings: Mapping[str, Setting], names: Iterable[str]) -> dict[str, Any]:
    """A trainer config's model or dtype, unless it is "auto". fp8 weights give bfloat16 logits."""
    found = {}
    for name in names:
        value, where, _ = settings[name]
        try:
            if value != "auto":
                found[name] = origin_value(name, "bf16" if (name, value) == ("dtype", "fp8") else value)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
    return found


def unique_dict(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Like `dict`, but a key with two different values is an error."""
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries and entries[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values. Keep one.")
        entries[key] = value
    return entries


def split_keys(what: str, value: object, known: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """(Known entries that are not null or "", unknown entries). Spelling is lenient: topP matches top_p."""
    if not isinstance(value, Mapping):
        raise bad(what, value, "a JSON object")
    names = [(_known_name(key, known), key, item) for key, item in value.items()]
    found = unique_dict((name, item) for name, _, item in names if name and _is_set(item))
    return found, {key: item for name, key, item in names if not name}


@functools.lru_cache(maxsize=1024)
def _known_name(key: object, known: tuple[str, ...]) -> str | None:
    letters = re.sub(r"[\W_]", "", str(key).lower())
    return next((name for name in known if name.replace("_", "") == letters), None)


def _is_set(value: object) -> bool:
    return value is not None and not (isinstance(value, str) and value == "")


def token_ids(name: str, value: object) -> list[int]:
    value = as_python(value)
    if isinstance(value, list) and set(map(type, value)) == {int} and 0 <= min(value) <= max(value) < 2**53:
        return value.copy()  # the usual case, at C's speed: kept sets can be long
    return list_of(name, value, _token_id)


def as_python(value: Any) -> Any:
    """A tensor or an array as lists and numbers. Anything else is returned as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def list_of(name: str, value: object, convert: Callable[[Any], Any]) -> list[Any]:
    """Convert each item. `convert` refuses one by raising a ValueError that says what it must be."""
    if not isinstance(value := as_python(value), list | tuple):
        raise bad(name, value, "a list")
    items: list[Any] = []
    try:
        for item in value:
            items.append(convert(item))
    except ValueError as expected:
        raise bad(f"{name}[{len(items)}]", item, str(expected)) from None
    return items


def _number(value: object) -> float | None:
    if isinstance(value, float | int | str | numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    return None


def _token_id(value: object) -> int:
    number = _number(value)
    if number is None or not number.is_integer() or not 0 <= number < 2**53:
        raise ValueError("a token id: a whole number, 0 or more")
    return int(number)


def as_logprob(value: object) -> float | None:
    number = math.nan if value is None else _number(value)
    if number is None or number >= -NO_LOGPROB:
        raise ValueError("the sampled token's logprob as a plain number, or null if there is none")
    return number if number > NO_LOGPROB else None


def _flag(value: object) -> bool:
    if isinstance(value, bool):
        return value
    number = {"true": 1, "false": 0}.get(str(value).strip().lower(), _number(value))
    if number not in (0, 1):
        raise ValueError("0 or 1")
    return number == 1


def _rank(value: object) -> int | None:
    number = _number(value)
    if value is not None and (number is None or not number.is_integer() or number < 1):
        raise ValueError("a rank: a whole number, 1 or more, or null")
    return None if number is None else int(number)


def _version(value: object) -> int | None:
    try:
        return None if value is None else _token_id(value)
    except ValueError:
        raise ValueError("a version of the weights: a whole number, 0 or more, or null") from None


def _text(value: object) -> str | None:
    if not isinstance(value, str | None):
        raise ValueError("a string, or null")
    return value


def _kept_set(value: object) -> list[int]:
    try:
        return [] if value is None else token_ids("", value)
    except ValueError:
        raise ValueError("a list of the token ids that were kept, without padding") from None


def _top_logprobs(value: Any) -> list[Logprob]:
    def entry(token: object, logprob: object, rank: object = None, text: object = None) -> Logprob:
        if isinstance(logprob, Mapping):  # as vLLM writes it
            return entry(token, logprob["logprob"], logprob.get("rank"), logprob.get("decoded_token"))
        token_id = None if token is None else _token_id(token)
        return Logprob(token_id, as_logprob(logprob), _rank(rank), _text(text))

    try:
        pairs = value.items() if isinstance(value, Mapping) else value or []
        return [entry(*list_of("", pair, as_python)) for pair in pairs]
    except (KeyError, TypeError, ValueError):
        raise ValueError("a list of [id, logprob], each of which may go on with a rank and a text") from None


PER_TOKEN: dict[str, Callable[[Any], Any]] = {
    "logprobs": as_logprob,
    "trainer_logprobs": as_logprob,
    "loss_mask": _flag,
    "sampling_mask": _kept_set,
    "sampling_mask_logprobs": as_logprob,
    "token_versions": _version,
    "ranks": _rank,
    "decoded_tokens": _text,
    "top_logprobs": _top_logprobs,
}


def _sampling_params(value: object) -> dict[str, Any]:
    """What an engine was given. It may have allowed more than a request does, such as any penalty."""
    numeric, others = split_keys("sampling_params", value, _NUMERIC)
    params = unique_dict((name.strip().lower(), item) for name, item in others.items() if _is_set(item))
    for name in params.keys() & {"max_tokens", "seed", "n"}:  # they don't change the distribution
        with contextlib.suppress(ValueError):
            params[name] = _token_id(params[name])
    return {
        name: parse(name, as_python(v), name, recorded=True).value for name, v in numeric.items()
    } | params


def check_depth(what: str, values: Iterable[Any]) -> None:
    """Raise if any of the values is nested deeper than `MAX_DEPTH`, since copying and writing recurse."""
    for _ in range(MAX_DEPTH + 1):
        nested = {id(value): value for value in values if isinstance(value, (list, tuple, dict))}
        if not nested:
            return
        values = itertools.chain.from_iterable(
            v.values() if isinstance(v, dict) else v for v in nested.values()
        )
    raise ValueError(f"{what} is nested too deeply. Lists and objects may be {MAX_DEPTH} levels deep.")


def bad(name: str, value: object, expected: str) -> ValueError:
    return ValueError(f"{name} is {reprlib.repr(value)}. It must be {expected}.")
