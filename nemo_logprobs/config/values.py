"""The keys of a sampling config: those we read, those we refuse, and those that don't matter."""

from __future__ import annotations

import contextlib
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ..edits import Edits
from ..sampling import EXPECTED, in_range

ANY_VOCABULARY = 10**8
"""A top_k from here up is a way to say "off", as AReaL and SGLang do."""


class Setting(NamedTuple):
    value: Any
    origin: str  # for messages: "policy.generation.top_p in run.yaml:4", or "the default of verl"
    section: str | None = None  # "policy.generation.", or "" at the top level. None if no key states it.


def parse(name: str, given: Any, origin: str) -> Setting:
    if name in REFUSED:
        if not _is_neutral(name, given):
            raise ValueError(
                f"{origin} is {reprlib.repr(given)}, which changes the distribution in a way that cannot be "
                "reproduced from the logits and the tokens. Sample without it."
            )
        return Setting(None, origin)
    convert, expected = READ[name]
    try:
        return Setting(convert(given), origin)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{origin} is {reprlib.repr(given)}. It must be {expected}.") from None


def is_null(given: Any) -> bool:
    return given is None or (isinstance(given, str) and given.strip().lower() in ("", "null", "none", "~"))


def number(given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real | str):
        raise TypeError
    return _within(math.isfinite, float)(given)


def flag(given: Any) -> bool:
    words = "false", "true", "0", "1", "no", "yes", "off", "on"  # any other raises ValueError
    return words.index(str(given).strip().lower()) % 2 == 1


def _within(accepts: Callable[[Any], bool], convert: Callable[[Any], Any] = number) -> Callable[[Any], Any]:
    def checked(given: Any) -> Any:
        if not accepts(value := convert(given)):
            raise ValueError
        return value

    return checked


def _integer(given: Any) -> int:
    return int(_within(float.is_integer)(given))


_natural = _within(lambda value: value >= 0, _integer)


def _items(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        raise TypeError
    return list(given) if isinstance(given, Collection) and not isinstance(given, str) else [given]


def _ids(given: Any) -> tuple[int, ...]:
    return tuple(sorted({_natural(item) for item in _items(given)}))


def _biases(given: Any) -> tuple[tuple[int, float], ...]:
    pairs = given.items() if isinstance(given, Mapping) else given
    biases = sorted((_natural(token), number(bias)) for token, bias in pairs)
    return _within(lambda pairs: len(dict(pairs)) == len(pairs), tuple)(biases)


def _words(given: Any) -> tuple[str | tuple[int, ...], ...]:
    words = (item if isinstance(item, str) else tuple(map(_natural, item)) for item in _items(given))
    return _within(all, tuple)(words)


def _top_k(given: Any) -> int | None:
    value = _within(lambda value: in_range("top_k", value), _integer)(given)
    return value if 0 < value < ANY_VOCABULARY else None


def _fraction(name: str, off: float) -> Callable[[Any], float | None]:
    checked = _within(lambda value: in_range(name, value))
    return lambda given: None if checked(given) == off else checked(given)


def _version(given: Any) -> tuple[int, ...]:
    if not isinstance(given, str) or not (match := re.match(r"[vV]?(\d+)\.(\d+)(?:\.(\d+))?", given.strip())):
        raise ValueError
    return tuple(int(part or 0) for part in match.groups())


def _word(given: Any) -> str:
    if isinstance(given, Collection) and not isinstance(given, str):
        raise TypeError
    return str(getattr(given, "value", given)).strip().lower()  # vLLM 0.10 has enums


_FLAG = flag, "true or false"
_IDS = _ids, "a list of token ids"
_PENALTY = _within(lambda value: -2 <= value <= 2), "a number in [-2, 2]"
_MODES = ("raw_logprobs", "processed_logprobs")

READ: dict[str, tuple[Callable[[Any], Any], str]] = {
    "temperature": (_within(lambda value: in_range("temperature", value)), EXPECTED["temperature"]),
    "top_k": (_top_k, EXPECTED["top_k"]),
    "top_p": (_fraction("top_p", off=1), EXPECTED["top_p"]),
    "min_p": (_fraction("min_p", off=0), EXPECTED["min_p"]),
    "do_sample": _FLAG,
    "greedy": _FLAG,
    "keep_top_k_ties": _FLAG,
    "keep_top_p_ties": _FLAG,
    "min_p_last": _FLAG,
    "top_p_first": _FLAG,
    "repetition_penalty": (_within(lambda value: value > 0), "a positive number"),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "logit_bias": (_biases, "a mapping from token ids to finite numbers"),
    "allowed_token_ids": (_within(bool, _ids), "a list of at least one token id, or None"),
    "bad_words": (_words, "a list of words, each as text or as a list of token ids"),
    "_bad_words_token_ids": (_words, "a list of lists of token ids"),
    "suppress_tokens": _IDS,
    "min_tokens": (_natural, "a whole number, 0 or more"),
    "stop_token_ids": _IDS,
    "_all_stop_token_ids": _IDS,
    "eos_token_id": _IDS,
    "engine_kind": (_word, "an engine's name"),
    "backend": (_word, "an engine's name"),
    "use_vllm": _FLAG,
    "engine_version": (_version, "a version as text, such as '0.10.2'"),
    "logprobs_mode": (_within(_MODES.__contains__, _word), f"{' or '.join(_MODES)}: logits are not logprobs"),
    "dtype": (lambda given: _word(given).removeprefix("torch."), "a dtype"),
    "model": (lambda given: given, "a checkpoint's folder or name"),
}
"""For each key that is read: its parser, and what an error says the value must be."""

PENALTIES: dict[str, float] = {
    name: getattr(Edits, name) for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")
}
"""Each penalty, with the value that turns it off."""

EDITS = (*PENALTIES, "logit_bias", "allowed_token_ids", "bad_words", "min_tokens")

ALIASES = {"min_new_tokens": "min_tokens", "_eos_token_id": "eos_token_id"}

REFUSED: dict[str, float | None] = {
    # Grammars, and the user's own code.
    **dict.fromkeys(["structured_outputs", "guided_decoding", "vllm_structured_outputs_regex"]),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"]),
    **dict.fromkeys(["grammar", "json_schema", "regex", "ebnf", "response_format", "tool_choice"]),
    **dict.fromkeys(["logits_processors", "logits_processor", "custom_logit_processor", "extra_args"]),
    **dict.fromkeys(["vllm_xargs", "prefix_allowed_tokens_fn", "constraints", "force_words_ids"]),
    # Beam search and contrastive search.
    **{"use_beam_search": 0, "num_beams": 1, "beam_width": 1, "num_beam_groups": 1, "penalty_alpha": 0},
    # Other filters.
    **{"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "top_a": 0},
    # Other logits processors.
    **{"no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1},
    **{"min_length": 0, "guidance_scale": 1, "watermarking": 0, "token_healing": 0, "dola_layers": None},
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
    for convert in (number, flag):
        with contextlib.suppress(TypeError, ValueError):
            return convert(given) == REFUSED[name]
    return False


HARMLESS = {
    *("n", "best_of", "_real_n", "seed", "max_tokens", "max_new_tokens", "max_completion_tokens"),
    *("max_length", "max_time", "truncate_prompt_tokens", "repetition_detection", "length_penalty"),
    *("stop", "stop_strings", "_stop_token_ids_set", "ignore_eos", "bos_token_id", "pad_token_id"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "flat_logprobs", "logprob_token_ids"),
    *("prompt_logprob_token_ids", "prompt_logprob_start", "_detokenize_logprobs", "return_token_ids"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("output_kind", "output_text_buffer_length", "stream", "stream_interval", "stream_options", "echo"),
    *("skip_clone", "skip_reading_prefix_cache", "routed_experts_prompt_start", "_watermarking_skipped"),
    *("prompt", "messages", "user", "sampling_type"),
    *("use_cache", "return_logprob", "no_stop_trim", "sampling_seed"),
}
"""Keys that leave each token's distribution alone, whatever their value."""
