"""The one table of sampling parameters, behind configs, rollout files and requests.

`PARAMETERS` are those we read. `REFUSED` cannot be reproduced, and `HARMLESS` don't matter.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ..edits import Edits
from ..sampling import EXPECTED, FLAGS, OFF, in_range

# Values as people write them, turned into numbers, flags and ids. Each raises TypeError or ValueError.


def is_null(given: Any) -> bool:
    return given is None or (isinstance(given, str) and given.strip().lower() in ("", "null", "none", "~"))


def number(given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real | str):
        raise TypeError
    return within(math.isfinite, float)(given)


def flag(given: Any) -> bool:
    spellings = "false", "true", "0", "1", "no", "yes", "off", "on"  # any other raises ValueError
    return spellings.index(word(given)) % 2 == 1


def within(accepts: Callable[[Any], bool], convert: Callable[[Any], Any] = number) -> Callable[[Any], Any]:
    def checked(given: Any) -> Any:
        if not accepts(value := convert(given)):
            raise ValueError
        return value

    return checked


def integer(given: Any) -> int:
    return int(within(float.is_integer)(given))


natural = within(lambda value: value >= 0, integer)


def _items(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        raise TypeError
    return list(given) if isinstance(given, Collection) and not isinstance(given, str) else [given]


def ids(given: Any) -> tuple[int, ...]:
    return tuple(sorted({natural(item) for item in _items(given)}))


def biases(given: Any) -> tuple[tuple[int, float], ...]:
    pairs = given.items() if isinstance(given, Mapping) else given
    found = sorted((natural(token), number(bias)) for token, bias in pairs)
    return within(lambda pairs: len(dict(pairs)) == len(pairs), tuple)(found)


def words(given: Any) -> tuple[str | tuple[int, ...], ...]:
    found = (item if isinstance(item, str) else tuple(map(natural, item)) for item in _items(given))
    return within(all, tuple)(found)


def texts(given: Any) -> list[str]:
    found = [given] if isinstance(given, str) else given
    if not isinstance(found, list | tuple) or not all(text and isinstance(text, str) for text in found):
        raise ValueError
    return list(found)


def version(given: Any) -> tuple[int, ...]:
    if not isinstance(given, str) or not (match := re.match(r"[vV]?(\d+)\.(\d+)(?:\.(\d+))?", given.strip())):
        raise ValueError
    return tuple(int(part or 0) for part in match.groups())


def word(given: Any) -> str:
    if isinstance(given, Collection) and not isinstance(given, str):
        raise TypeError
    return str(getattr(given, "value", given)).strip().lower()  # vLLM 0.10 has enums


# The table.

ANY_VOCABULARY = 10**8
"""A top_k from here up is a way to say "off", as AReaL and SGLang do."""

DTYPES = {
    **dict.fromkeys(["float32", "fp32", "float"], "float32"),
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **dict.fromkeys(["float16", "fp16", "half"], "float16"),
}
"""Each spelling of the logits' dtype, with the usual one."""


class Setting(NamedTuple):
    value: Any
    origin: str  # for messages: "policy.generation.top_p in run.yaml:4", or "the default of verl"
    section: str | None = None  # "policy.generation.", or "" at the top level. None if no key states it.


Settings = dict[str, Setting]


class Caution(str):
    """A note on a config that the mixin also gives as a warning: something was assumed or left out."""


class Rule(NamedTuple):
    """How to read a value. `read` raises TypeError or ValueError unless it is as `expected`."""

    read: Callable[[Any], Any]
    expected: str


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One parameter, under vLLM's name."""

    rule: Rule  # for a config or a request. A filter that is off reads as None
    off: Any = None  # the value that changes nothing, if that is not None or an empty list
    aliases: tuple[str, ...] = ()  # its names in transformers and SGLang
    recorded: Rule | None = None  # for a rollout file: what any engine might have taken, kept as written
    shapes_distribution: bool = True


def _in_range(name: str, read: Callable[[Any], Any] = number) -> Rule:
    return Rule(within(lambda value: in_range(name, value), read), EXPECTED[name])


def _filter(name: str, is_on: Callable[[Any], bool], read: Callable[[Any], Any] = number) -> Parameter:
    ranged = _in_range(name, read)
    rule = ranged._replace(read=lambda given: value if is_on(value := ranged.read(given)) else None)
    return Parameter(rule, OFF[name], recorded=ranged)


def _count(least: int) -> Rule:
    def read(given: Any) -> int:  # not through a float, which would round a seed
        if isinstance(given, bool) or not isinstance(given, numbers.Integral) or int(given) < least:
            raise ValueError
        return int(given)

    return Rule(read, f"a whole number, {least} or more")


_FLAG = Rule(flag, "true or false")
_IDS = Rule(ids, "a list of token ids")
_NUMBER = Rule(number, "a number")
_PENALTY = Rule(within(lambda value: -2 <= value <= 2), "a number in [-2, 2]")
_ENGINE = Rule(word, "an engine's name")
_MODES = ("raw_logprobs", "processed_logprobs")
_TEXTS = Rule(texts, "a string that is not empty, or a list of them")

PARAMETERS: dict[str, Parameter] = {
    # The temperature and the filters.
    "temperature": Parameter(_in_range("temperature"), OFF["temperature"], recorded=_in_range("temperature")),
    "top_k": _filter("top_k", lambda k: 0 < k < ANY_VOCABULARY, integer),
    "top_p": _filter("top_p", lambda p: p < 1),
    "min_p": _filter("min_p", lambda p: p > 0),
    "do_sample": Parameter(_FLAG, True),
    "greedy": Parameter(_FLAG, False),
    **dict.fromkeys(FLAGS, Parameter(_FLAG)),
    # Logits processors.
    "repetition_penalty": Parameter(
        Rule(within(lambda value: value > 0), "a positive number"), Edits.repetition_penalty, recorded=_NUMBER
    ),
    "presence_penalty": Parameter(_PENALTY, Edits.presence_penalty, recorded=_NUMBER),
    "frequency_penalty": Parameter(_PENALTY, Edits.frequency_penalty, recorded=_NUMBER),
    "logit_bias": Parameter(Rule(biases, "a mapping from token ids to finite numbers")),
    "allowed_token_ids": Parameter(Rule(within(bool, ids), "a list of at least one token id, or None")),
    "bad_words": Parameter(Rule(words, "a list of words, each as text or as a list of token ids")),
    "_bad_words_token_ids": Parameter(Rule(words, "a list of lists of token ids")),
    "min_tokens": Parameter(
        Rule(natural, "a whole number, 0 or more"),
        Edits.min_tokens,
        aliases=("min_new_tokens",),
        recorded=Rule(integer, "a whole number"),
    ),
    **dict.fromkeys(["suppress_tokens", "stop_token_ids", "_all_stop_token_ids"], Parameter(_IDS)),
    "eos_token_id": Parameter(_IDS, aliases=("_eos_token_id",)),
    # The engine.
    **dict.fromkeys(["engine_kind", "backend"], Parameter(_ENGINE)),
    "engine_version": Parameter(Rule(version, "a version as text, such as '0.10.2'")),
    "logprobs_mode": Parameter(
        Rule(within(_MODES.__contains__, word), f"{' or '.join(_MODES)}: logits are not logprobs")
    ),
    "dtype": Parameter(Rule(lambda given: word(given).removeprefix("torch."), "a dtype")),
    "model": Parameter(Rule(lambda given: given, "a checkpoint's folder or name")),
    # What chooses SGLang's sampler, and so its ties.
    "sampling_backend": Parameter(Rule(word, "the name of one of SGLang's sampling backends")),
    "enable_deterministic_inference": Parameter(_FLAG),
    "sampling_seed": Parameter(Rule(integer, "a whole number")),
    "sampler_type": Parameter(Rule(word, "the name of one of TensorRT-LLM's samplers")),
    # What a request has besides. A config may give these any value.
    "max_tokens": Parameter(_count(1), aliases=("max_new_tokens",), shapes_distribution=False),
    "n": Parameter(_count(1), aliases=("num_return_sequences",), shapes_distribution=False),
    "seed": Parameter(_count(0), shapes_distribution=False),
    "stop": Parameter(_TEXTS, aliases=("stop_strings",), shapes_distribution=False),
    "ignore_eos": Parameter(_FLAG, shapes_distribution=False),
}

ALIASES = {alias: name for name, parameter in PARAMETERS.items() for alias in parameter.aliases}

READ = tuple(name for name, parameter in PARAMETERS.items() if parameter.shapes_distribution)
"""Those that are read from a config."""

PENALTIES: dict[str, float] = {name: one.off for name, one in PARAMETERS.items() if name.endswith("_penalty")}
"""Each penalty, with the value that turns it off."""

EDITS = (*PENALTIES, "logit_bias", "allowed_token_ids", "bad_words", "min_tokens")


def is_on(settings: Settings, name: str) -> bool:
    return name in settings and settings[name].value not in (None, (), PARAMETERS[name].off)


def parse(name: str, given: Any, origin: str, *, recorded: bool = False) -> Setting:
    """The value, or a ValueError that names `origin`. `recorded` takes the rule for rollout files."""
    if name in REFUSED:
        if not _is_neutral(name, given):
            raise ValueError(
                f"{origin} is {reprlib.repr(given)}, which changes the distribution in a way that cannot be "
                "reproduced from the logits and the tokens. Sample without it."
            )
        return Setting(None, origin)
    if name == "bad_words" and not recorded and "\ufffd" in str(given):  # see files.decode
        raise ValueError(
            f"{origin} has U+FFFD, which stands for a byte that is not UTF-8. Save the file as UTF-8, or "
            "give that word as token ids."
        )
    parameter = PARAMETERS[name]
    read, expected = (recorded and parameter.recorded) or parameter.rule
    try:
        return Setting(read(given), origin)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{origin} is {reprlib.repr(given)}. It must be {expected}.") from None


REFUSED: dict[str, float | None] = {
    # Grammars, and the user's own code.
    **dict.fromkeys(["structured_outputs", "guided_decoding", "vllm_structured_outputs_regex"]),
    "structured_outputs_regex": None,
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"]),
    **dict.fromkeys(["grammar", "json_schema", "regex", "ebnf", "response_format", "tool_choice"]),
    **dict.fromkeys(["logits_processors", "logits_processor", "custom_logit_processor", "extra_args"]),
    **dict.fromkeys(["vllm_xargs", "prefix_allowed_tokens_fn", "constraints", "force_words_ids"]),
    # Beam search and contrastive search.
    **{"use_beam_search": 0, "num_beams": 1, "beam_width": 1, "num_beam_groups": 1, "penalty_alpha": 0},
    # Other filters.
    **{"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "top_a": 0},
    **{"top_p_decay": 1, "embedding_bias": None, "bad": None, "bad_token_ids": None},  # TensorRT-LLM's
    # Other logits processors.
    **{"no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1},
    **{
        "min_length": 0,
        "guidance_scale": 1,
        "watermarking": 0,
        "watermark": 0,
        "token_healing": 0,
        "dola_layers": None,
    },
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "begin_suppress_tokens", "watermarking_config"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["thinking_token_budget", "trace_decode_token_ids", "assistant_ensemble_weight"]),
}
"""Keys that change the distribution in a way that we cannot reproduce, each with its neutral value."""


def _is_neutral(name: str, given: Any) -> bool:
    if isinstance(given, Collection) and len(given) == 0:
        return True
    if name == "response_format":
        return isinstance(given, Mapping) and given.get("type") == "text"
    if name == "tool_choice":  # any other is enforced by a grammar
        return given == "auto"
    for read in (number, flag):
        with contextlib.suppress(TypeError, ValueError):
            return read(given) == REFUSED[name]
    return False


HARMLESS = {
    *(key for name, one in PARAMETERS.items() if name not in READ for key in (name, *one.aliases)),
    *("best_of", "_real_n", "max_completion_tokens", "stop_regex", "custom_params"),
    *("max_length", "max_time", "truncate_prompt_tokens", "repetition_detection", "length_penalty"),
    *("_stop_token_ids_set", "bos_token_id", "pad_token_id"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "flat_logprobs", "logprob_token_ids"),
    *("prompt_logprob_token_ids", "prompt_logprob_start", "_detokenize_logprobs", "return_token_ids"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("output_kind", "output_text_buffer_length", "stream", "stream_interval", "stream_options", "echo"),
    *("skip_clone", "skip_reading_prefix_cache", "routed_experts_prompt_start", "_watermarking_skipped"),
    *("prompt", "messages", "user", "sampling_type"),
    *("stop_strs", "stop_regex_strs", "stop_str_max_len", "stop_regex_max_len", "is_normalized"),
    *("ebnf_full_assistant", "chat_template_kwargs"),
    *("use_cache", "return_logprob", "no_stop_trim"),
}
"""Keys that leave each token's distribution alone, whatever their value."""
