"""OpenAI's replies. Tokens go by their text, or as "token_id:7". vLLM and SGLang add fields for the ids."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..record import NO_LOGPROB, Logprob, Rollout, bad, from_json, validated
from .sglang import sampler_fields
from .steps import (
    Step,
    as_entry,
    columns,
    id_of,
    reading,
    same_prompt,
    steps_of,
    with_shared_ranks,
    zip_tokens,
)
from .vllm import prompt_fields, to_dicts

_OPENAI_REASONS = ("stop", "length", "content_filter")


@reading("a completion or a chat completion")
def from_openai(reply: Any, *, prompt_token_ids: Sequence[int] | None = None) -> list[Rollout]:
    """The choices in a reply from the completions route, the chat route, or vLLM's /inference/v1/generate.

    Args:
        reply: Its JSON, or the `openai` client's object.
        prompt_token_ids: For a reply that does not repeat them.
    """
    reply, rollouts = reply.model_dump() if hasattr(reply, "model_dump") else reply, []
    for choice in sorted(reply["choices"], key=lambda choice: choice.get("index", 0)):
        ids, dicts = (choice.get(name) or reply.get(name) for name in ("prompt_token_ids", "prompt_logprobs"))
        fields = prompt_fields(ids or prompt_token_ids, dicts) | columns(_choice_steps(choice))
        fields |= {name: choice.get(name) for name in ("finish_reason", "sampling_mask")}
        if "matched_stop" in choice:  # a field of SGLang's alone
            fields |= sampler_fields(choice.get("meta_info") or {}, fields["token_ids"])
        text = choice["message"].get("content") if "message" in choice else choice.get("text")
        rollouts.append(from_json(fields | {"text": text, "model": reply.get("model")}))
    return rollouts


def _choice_steps(choice: Mapping[str, Any]) -> list[Step]:
    logprobs = choice.get("logprobs") or {}
    if (items := logprobs.get("content")) is None:
        if logprobs.get("token_logprobs") is None:
            raise ValueError("The reply has no logprobs. Ask for them, from a server that returns them.")
        pairs = zip_tokens(logprobs["tokens"], logprobs["token_logprobs"])
        items = [{"token": name, "logprob": value} for name, value in pairs]
        for item, by_name in zip_tokens(items, logprobs.get("top_logprobs") or [None] * len(items)):
            item["top_logprobs"] = [{"token": k, "logprob": v} for k, v in (by_name or {}).items()]
    ids, steps = choice.get("token_ids", choice.get("response_token_ids")), []
    for token, item in zip_tokens([None] * len(items) if ids is None else ids, items):
        entry, listed = _from_item(item), list(map(_from_item, item.get("top_logprobs") or []))
        if entry.token_id is None and token is None:
            raise ValueError(
                "The reply has no token ids, and encoding its text again could give other tokens. "
                "Ask with return_token_ids, from a server that has it, such as vLLM or SGLang."
            )
        if None not in (token, entry.token_id) and token != entry.token_id:
            raise ValueError(f"The logprob of token {token} is labelled {entry.token_id}. Check the server.")
        named = entry._replace(token_id=entry.token_id if token is None else token)
        steps.append(with_shared_ranks(named, [named if other == entry else other for other in listed]))
    return steps


def _from_item(item: Mapping[str, Any]) -> Logprob:
    token, text = item.get("token_id"), item.get("token")
    if spelled := re.fullmatch(r"token_id:(\d+)", text or ""):
        token, text = spelled[1], None
    return as_entry(token, item["logprob"], item.get("rank"), text)


def to_openai(rollouts: Iterable[Rollout], *, chat: bool = False) -> dict[str, Any]:
    """A reply in strict JSON, with the ids where vLLM's server has them. A missing logprob is -9999.

    With `chat` it is a chat completion, which holds one prompt's samples.
    """
    rollouts, choices = (same_prompt if chat else validated)(rollouts), []
    kind = "chat.completion" if chat else "text_completion"
    reply = {"id": "rollouts", "object": kind, "created": 0, "model": (rollouts and rollouts[0].model) or ""}
    for index, rollout in enumerate(rollouts):
        if (reason := rollout.finish_reason or "stop") not in (*_OPENAI_REASONS, *["tool_calls"] * chat):
            raise bad("finish_reason", reason, f"one of OpenAI's: {', '.join(_OPENAI_REASONS)}")
        choice: dict[str, Any] = {"index": index, "finish_reason": reason, "token_ids": rollout.token_ids}
        choice["sampling_mask"] = rollout.sampling_mask
        steps = steps_of(rollout)
        if chat:
            content = [_to_item(entry) | {"top_logprobs": list(map(_to_item, top))} for entry, top in steps]
            choice["message"] = {"role": "assistant", "content": rollout.text}
            choice["logprobs"] = {"content": content}
        else:
            choice |= {"text": rollout.text or "", "logprobs": _to_completion(steps)}
        prompt = to_dicts(rollout, "prompt_", dict, str, NO_LOGPROB)
        (reply if chat else choice).update(prompt_token_ids=rollout.prompt_token_ids, prompt_logprobs=prompt)
        choices.append(choice)
    return reply | {"choices": choices}


def _to_item(entry: Logprob) -> dict[str, Any]:
    name = f"token_id:{id_of(entry)}" if entry.decoded_token is None else entry.decoded_token
    logprob = NO_LOGPROB if entry.logprob is None else entry.logprob
    return {"token": name, "logprob": logprob, "bytes": None, "token_id": entry.token_id, "rank": entry.rank}


def _to_completion(steps: list[Step]) -> dict[str, Any]:
    items = [_to_item(entry) for entry, _ in steps]
    lists: list[dict[str, float]] = [{} for _ in steps]
    for (_, listed), by_name in zip(steps, lists, strict=True):
        for entry, item in zip(listed, map(_to_item, listed), strict=True):
            # Two tokens can have one text, such as the halves of a character.
            by_name[f"token_id:{id_of(entry)}" if item["token"] in by_name else item["token"]] = item[
                "logprob"
            ]
    return {
        "tokens": [item["token"] for item in items],
        "token_logprobs": [item["logprob"] for item in items],
        "top_logprobs": lists,
        "text_offset": [0, *itertools.accumulate(len(item["token"]) for item in items)][:-1],
    }
