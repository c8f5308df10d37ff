"""Rollouts to and from vLLM's objects, OpenAI's replies and SGLang's tuples.

A `Step` is one position: the `Logprob` of the token there, and those of the top tokens at that position.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .record import NO_LOGPROB, Logprob, Rollout, as_logprob, bad, from_json, validated

Step = tuple[Logprob, list[Logprob]]

_COLUMNS = ("token_ids", "logprobs", "ranks", "decoded_tokens", "top_logprobs")
_OPENAI_REASONS = ("stop", "length", "content_filter")


def columns(steps: Sequence[Step], prefix: str = "") -> dict[str, Any]:
    """Steps as a rollout's fields, less the empty ones. `prefix` is "prompt_", or "" for the completion."""
    lists: list[Any] = [[entry[field] for entry, _ in steps] for field in range(4)]
    lists.append(
        [sorted(listed, key=lambda e: math.inf if e.logprob is None else -e.logprob) for _, listed in steps]
    )
    return {
        prefix + name: values
        for name, values in zip(_COLUMNS, lists, strict=True)
        if name in _COLUMNS[:2] or any(value not in (None, []) for value in values)
    }


def _steps(rollout: Rollout, prefix: str = "") -> list[Step]:
    lists = [getattr(rollout, prefix + name) or itertools.repeat(None) for name in _COLUMNS[1:]]
    rows = zip(getattr(rollout, f"{prefix}token_ids"), *lists, strict=False)
    return [(Logprob(*entry), listed or []) for *entry, listed in rows]


@contextlib.contextmanager
def _reading(shape: str) -> Iterator[None]:
    """Turn a missing key or a wrong type in another project's data into a ValueError."""
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"This is not {shape} ({error!r}). Pass one, whole.") from error


def _entry(token: Any, logprob: Any, rank: Any = None, text: Any = None) -> Logprob:
    try:
        logprob = as_logprob(logprob)
    except ValueError as expected:
        raise bad(f"The logprob of token {token}", logprob, str(expected)) from None
    return Logprob(None if token is None else int(token), logprob, None if logprob is None else rank, text)


def _with_shared_ranks(entry: Logprob, listed: list[Logprob]) -> Step:
    """Give tokens of equal logprob the best of their ranks: a tie that vLLM V1 ranks 2, 3 becomes 2, 2."""
    best = {e.logprob: e.rank for e in sorted((entry, *listed), key=lambda e: -(e.rank or 0)) if e.rank}
    entry, *listed = (e._replace(rank=best.get(e.logprob)) for e in (entry, *listed))
    return entry, listed


def _zip_tokens(ids: Sequence[Any], entries: Sequence[Any]) -> Iterable[tuple[Any, Any]]:
    if len(ids) != len(entries):
        raise ValueError(
            f"There are {len(ids)} tokens but {len(entries)} logprobs. Pass a whole reply, without echo."
        )
    return zip(ids, entries, strict=True)


def _same_prompt(rollouts: Iterable[Rollout]) -> list[Rollout]:
    rollouts = validated(rollouts)
    if not rollouts or any(other.prompt_token_ids != rollouts[0].prompt_token_ids for other in rollouts):
        raise ValueError("This format holds one prompt. Pass one or more samples of the same prompt.")
    return rollouts


# vLLM: for each position, a dict from ids to entries. The prompt's have this form in its server's JSON too.


def _from_dicts(ids: Sequence[int], dicts: Sequence[Any], prefix: str = "") -> dict[str, Any]:
    steps = []
    for token, given in _zip_tokens(ids, dicts):
        listed = {}
        for id_, entry in (given or {}).items():
            get = entry.get if isinstance(entry, Mapping) else functools.partial(getattr, entry)
            listed[int(id_)] = _entry(id_, *map(get, Logprob._fields[1:]))
        steps.append(_with_shared_ranks(listed.get(token, Logprob(token, None)), list(listed.values())))
    return columns(steps, prefix)


def _to_dicts(rollout: Rollout, prefix: str, make: Any, key: type, absent: float) -> list[Any] | None:
    def made(entry: Logprob) -> Any:
        logprob = absent if entry.logprob is None else entry.logprob
        return make(logprob=logprob, rank=entry.rank, decoded_token=entry.decoded_token)

    if getattr(rollout, f"{prefix}logprobs") is None:
        return None
    dicts = [{key(_id(e)): made(e) for e in (*listed, entry)} for entry, listed in _steps(rollout, prefix)]
    return [None, *dicts[1:]] if prefix else dicts


def _prompt(ids: Sequence[int] | None, dicts: Sequence[Any] | None) -> dict[str, Any]:
    if not ids:
        raise ValueError("The reply lacks the prompt's token ids. Pass prompt_token_ids.")
    return _from_dicts(ids, dicts, "prompt_") if dicts else {"prompt_token_ids": list(ids)}


def _id(entry: Logprob) -> int:
    if entry.token_id is None:
        raise ValueError(f"This format needs an id for {entry.decoded_token!r}. Ask the server for ids.")
    return entry.token_id


@_reading("a vLLM RequestOutput")
def from_vllm(output: Any) -> list[Rollout]:
    """The samples in a `RequestOutput`."""
    prompt, rollouts = _prompt(output.prompt_token_ids, output.prompt_logprobs), []
    for sample in output.outputs:
        if sample.logprobs is None:
            raise ValueError("The output has no logprobs. Sample with SamplingParams(logprobs=0).")
        kept = getattr(getattr(sample, "sampling_mask", None), "token_ids", None)
        ending = {"text": sample.text, "finish_reason": sample.finish_reason, "sampling_mask": kept}
        rollouts.append(from_json(prompt | _from_dicts(sample.token_ids, sample.logprobs) | ending))
    return rollouts


def to_vllm(rollouts: Iterable[Rollout]) -> Any:
    """One prompt's samples as a `RequestOutput` of the installed vLLM. A missing logprob is -inf."""
    from vllm import outputs

    try:
        from vllm.logprobs import Logprob as Entry
    except ImportError:
        from vllm.sequence import Logprob as Entry

    rollouts, how, samples = _same_prompt(rollouts), (Entry, int, -math.inf), []
    for index, rollout in enumerate(rollouts):
        logprobs = _to_dicts(rollout, "", *how)
        sample = outputs.CompletionOutput(
            index, rollout.text or "", rollout.token_ids, rollout.cumulative_logprob, logprobs
        )
        sample.finish_reason = rollout.finish_reason
        if rollout.sampling_mask is not None:
            if not hasattr(outputs, "SamplingMask"):
                raise ValueError("This vLLM has no place for kept sets. Set sampling_mask to None first.")
            sample.sampling_mask = outputs.SamplingMask(rollout.sampling_mask)
        samples.append(sample)
    prompt = _to_dicts(rollouts[0], "prompt_", *how)
    return outputs.RequestOutput("0", None, rollouts[0].prompt_token_ids, prompt, samples, True)


# OpenAI: tokens go by their text, or as "token_id:7". The ids are in fields that vLLM adds.


@_reading("a completion or a chat completion")
def from_openai(reply: Any, *, prompt_token_ids: Sequence[int] | None = None) -> list[Rollout]:
    """The choices in a reply from the completions route, the chat route, or vLLM's /inference/v1/generate.

    Args:
        reply: Its JSON, or the `openai` client's object.
        prompt_token_ids: For a reply that does not repeat them.
    """
    reply, rollouts = reply.model_dump() if hasattr(reply, "model_dump") else reply, []
    for choice in sorted(reply["choices"], key=lambda choice: choice.get("index", 0)):
        ids, dicts = (choice.get(name) or reply.get(name) for name in ("prompt_token_ids", "prompt_logprobs"))
        fields = _prompt(ids or prompt_token_ids, dicts) | columns(_choice_steps(choice))
        fields |= {name: choice.get(name) for name in ("finish_reason", "sampling_mask")}
        text = choice["message"].get("content") if "message" in choice else choice.get("text")
        rollouts.append(from_json(fields | {"text": text, "model": reply.get("model")}))
    return rollouts


def _choice_steps(choice: Mapping[str, Any]) -> list[Step]:
    logprobs = choice.get("logprobs") or {}
    if (items := logprobs.get("content")) is None:
        if logprobs.get("token_logprobs") is None:
            raise ValueError("The reply has no logprobs. Ask for them, from a server that returns them.")
        pairs = _zip_tokens(logprobs["tokens"], logprobs["token_logprobs"])
        items = [{"token": name, "logprob": value} for name, value in pairs]
        for item, by_name in _zip_tokens(items, logprobs.get("top_logprobs") or [None] * len(items)):
            item["top_logprobs"] = [{"token": k, "logprob": v} for k, v in (by_name or {}).items()]
    ids, steps = choice.get("token_ids"), []
    for token, item in _zip_tokens([None] * len(items) if ids is None else ids, items):
        entry, listed = _from_item(item), list(map(_from_item, item.get("top_logprobs") or []))
        if entry.token_id is None and token is None:
            raise ValueError(
                "The reply has no token ids, and encoding its text again could give other tokens. "
                "Ask with return_token_ids, from a server that has it, such as vLLM."
            )
        if None not in (token, entry.token_id) and token != entry.token_id:
            raise ValueError(f"The logprob of token {token} is labelled {entry.token_id}. Check the server.")
        named = entry._replace(token_id=entry.token_id if token is None else token)
        steps.append(_with_shared_ranks(named, [named if other == entry else other for other in listed]))
    return steps


def _from_item(item: Mapping[str, Any]) -> Logprob:
    token, text = item.get("token_id"), item.get("token")
    if spelled := re.fullmatch(r"token_id:(\d+)", text or ""):
        token, text = spelled[1], None
    return _entry(token, item["logprob"], item.get("rank"), text)


def to_openai(rollouts: Iterable[Rollout], *, chat: bool = False) -> dict[str, Any]:
    """A reply in strict JSON, with the ids where vLLM's server has them. A missing logprob is -9999.

    With `chat` it is a chat completion, which holds one prompt's samples.
    """
    rollouts, choices = (_same_prompt if chat else validated)(rollouts), []
    kind = "chat.completion" if chat else "text_completion"
    reply = {"id": "rollouts", "object": kind, "created": 0, "model": (rollouts and rollouts[0].model) or ""}
    for index, rollout in enumerate(rollouts):
        if (reason := rollout.finish_reason or "stop") not in (*_OPENAI_REASONS, *["tool_calls"] * chat):
            raise bad("finish_reason", reason, f"one of OpenAI's: {', '.join(_OPENAI_REASONS)}")
        choice: dict[str, Any] = {"index": index, "finish_reason": reason, "token_ids": rollout.token_ids}
        choice["sampling_mask"] = rollout.sampling_mask
        steps = _steps(rollout)
        if chat:
            content = [_to_item(entry) | {"top_logprobs": list(map(_to_item, top))} for entry, top in steps]
            choice["message"] = {"role": "assistant", "content": rollout.text}
            choice["logprobs"] = {"content": content}
        else:
            choice |= {"text": rollout.text or "", "logprobs": _to_completion(steps)}
        prompt = _to_dicts(rollout, "prompt_", dict, str, NO_LOGPROB)
        (reply if chat else choice).update(prompt_token_ids=rollout.prompt_token_ids, prompt_logprobs=prompt)
        choices.append(choice)
    return reply | {"choices": choices}


def _to_item(entry: Logprob) -> dict[str, Any]:
    name = f"token_id:{_id(entry)}" if entry.decoded_token is None else entry.decoded_token
    logprob = NO_LOGPROB if entry.logprob is None else entry.logprob
    return {"token": name, "logprob": logprob, "bytes": None, "token_id": entry.token_id, "rank": entry.rank}


def _to_completion(steps: list[Step]) -> dict[str, Any]:
    items = [_to_item(entry) for entry, _ in steps]
    lists: list[dict[str, float]] = [{} for _ in steps]
    for (_, listed), by_name in zip(steps, lists, strict=True):
        for entry, item in zip(listed, map(_to_item, listed), strict=True):
            # Two tokens can have one text, such as the halves of a character.
            by_name[f"token_id:{_id(entry)}" if item["token"] in by_name else item["token"]] = item["logprob"]
    return {
        "tokens": [item["token"] for item in items],
        "token_logprobs": [item["logprob"] for item in items],
        "top_logprobs": lists,
        "text_offset": [0, *itertools.accumulate(len(item["token"]) for item in items)][:-1],
    }


# SGLang: (logprob, id, text) for each token, in meta_info.


@_reading("a reply from SGLang's generate")
def from_sglang(reply: Mapping[str, Any], *, prompt_token_ids: Sequence[int] | None = None) -> Rollout:
    """One result of SGLang's `generate`, asked for with `return_logprob`.

    Args:
        prompt_token_ids: Needed unless the reply covers the whole prompt, as with `logprob_start_len=0`.
    """
    meta = reply["meta_info"]
    if meta.get("output_token_logprobs") is None:
        raise ValueError("The reply has no logprobs. Ask for them with return_logprob.")
    inputs, given = _from_tuples(meta, "input"), reply.get("prompt_token_ids") or prompt_token_ids
    ids = list(given or [entry.token_id for entry, _ in inputs if len(inputs) == meta["prompt_tokens"]])
    prompt = _prompt(ids, None)  # type: ignore[arg-type]
    if any(entry.logprob is not None for entry, _ in inputs):  # they may cover only the prompt's end
        earlier: list[Step] = [(Logprob(token, None), []) for token in ids[: len(ids) - len(inputs)]]
        if (prompt := columns(earlier + inputs, "prompt_"))["prompt_token_ids"] != ids:
            raise ValueError("The reply's input is not the end of prompt_token_ids. Pass its own prompt.")
    ending = {"text": reply.get("text"), "finish_reason": meta.get("finish_reason"), "engine_kind": "sglang"}
    return from_json(prompt | columns(_from_tuples(meta, "output")) | ending)


def _from_tuples(meta: Mapping[str, Any], side: str) -> list[Step]:
    def entry(item: Sequence[Any]) -> Logprob:
        return _entry(item[1], item[0], None, item[2] if len(item) > 2 else None)

    steps: list[Step] = [(entry(item), []) for item in meta.get(f"{side}_token_logprobs") or []]
    for lists in filter(None, (meta.get(f"{side}_top_logprobs"), meta.get(f"{side}_token_ids_logprobs"))):
        for (_, listed), items in _zip_tokens(steps, lists):
            listed += [other for other in map(entry, items or []) if other not in listed]
    return steps


def to_sglang(rollout: Rollout) -> dict[str, Any]:
    """A result as SGLang's `generate` gives it, in strict JSON. A missing logprob is null."""
    (rollout,) = validated([rollout])
    meta: dict[str, Any] = {"finish_reason": rollout.finish_reason and {"type": rollout.finish_reason}}
    meta |= {"prompt_tokens": len(rollout.prompt_token_ids), "completion_tokens": len(rollout.token_ids)}
    for side, steps in (("input", _steps(rollout, "prompt_")), ("output", _steps(rollout))):
        tuples = [[[e.logprob, _id(e), e.decoded_token] for e in (entry, *listed)] for entry, listed in steps]
        meta[f"{side}_token_logprobs"] = [row[0] for row in tuples]
        meta[f"{side}_top_logprobs"] = [row[1:] or None for row in tuples]
    return {"text": rollout.text or "", "output_ids": rollout.token_ids, "meta_info": meta}
