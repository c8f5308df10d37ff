"""SGLang's /generate: its request's body, and its reply, which has (logprob, id, text) for each token."""

from __future__ import annotations

import array
import base64
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...config.values import ALIASES
from ...kept import KeptSets
from ..record import Logprob, Rollout, as_python, bad, from_json, validated
from ..request import LogprobRequest
from .steps import Step, as_entry, columns, id_of, reading, steps_of, zip_tokens

_SPELLINGS = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
_MASK, _MASK_LOGPROBS = "output_token_sampling_mask", "output_token_sampling_logprobs"
_SLIME = ("top_p_token_ids", "top_p_token_offsets")


def generate_body(prompt: list[int], params: Mapping[str, Any], request: LogprobRequest) -> dict[str, Any]:
    """The request for one sample. `params` has vLLM's names, and nothing that SGLang lacks."""
    sampling = {_SPELLINGS.get(name, name): value for name, value in params.items()}
    if "json_schema" in sampling:
        sampling["json_schema"] = json.dumps(sampling["json_schema"])
    if "logit_bias" in sampling:
        sampling["logit_bias"] = {str(token): bias for token, bias in sampling["logit_bias"].items()}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
    body |= {"logprob_start_len": 0 if request.prompt else -1, "top_logprobs_num": request.top}
    return body | ({"token_ids_logprob": list(request.token_ids)} if request.token_ids else {})


@reading("a reply from SGLang's generate")
def from_sglang(
    reply: Mapping[str, Any],
    *,
    prompt_token_ids: Sequence[int] | None = None,
    request: Mapping[str, Any] | None = None,
) -> Rollout:
    """One result of SGLang's `generate`, asked for with `return_logprob`, with its kept sets or slime's.

    Args:
        prompt_token_ids: Needed unless `request` has them, or the reply covers the whole prompt, as with
            `logprob_start_len=0`.
        request: The body that was sent for this one prompt. It gives the rollout its `sampling_params`.
    """
    meta = reply["meta_info"]
    if meta.get("output_token_logprobs") is None:
        raise ValueError("The reply has no logprobs. Ask for them with return_logprob.")
    sent, params = _read_body(request or {})
    known = reply.get("prompt_token_ids") or as_python(prompt_token_ids) or sent
    completion = columns(_from_tuples(meta, "output"))
    fields = _prompt_fields(meta, known) | completion | sampler_fields(meta, completion["token_ids"])
    ending = {"text": reply.get("text"), "finish_reason": meta.get("finish_reason")}
    return from_json(fields | ending | {"sampling_params": params})


def _read_body(body: Mapping[str, Any]) -> tuple[list[int] | None, dict[str, Any]]:
    """The prompt's ids, and the sampling parameters under vLLM's names."""
    ids, params = as_python(body.get("input_ids")), body.get("sampling_params") or {}
    if body and not body.keys() & {"input_ids", "text", "sampling_params"}:
        raise bad("request", body, "the whole body of the request, with its sampling_params")
    if isinstance(params, list) or (ids and isinstance(ids[0], list)):
        raise ValueError("The request is for a batch. Pass this reply's own input_ids and sampling_params.")
    beside = {name: body[name] for name in ("custom_logit_processor", "watermark") if body.get(name)}
    return ids, {ALIASES.get(name, name): value for name, value in params.items()} | beside


def _prompt_fields(meta: Mapping[str, Any], known: Sequence[int] | None) -> dict[str, Any]:
    inputs = _from_tuples(meta, "input")
    ids = list(known or [id_of(entry) for entry, _ in inputs if len(inputs) == meta["prompt_tokens"]])
    if not ids:
        raise ValueError("The reply lacks the prompt's token ids. Pass prompt_token_ids.")
    if all(entry.logprob is None for entry, _ in inputs):
        return {"prompt_token_ids": ids}
    # The logprobs may cover only the prompt's end.
    earlier: list[Step] = [(Logprob(token, None), []) for token in ids[: len(ids) - len(inputs)]]
    if (fields := columns(earlier + inputs, "prompt_"))["prompt_token_ids"] != ids:
        raise ValueError("The reply's input is not the end of prompt_token_ids. Pass its own prompt.")
    return fields


def _from_tuples(meta: Mapping[str, Any], side: str) -> list[Step]:
    def entry(item: Sequence[Any]) -> Logprob:
        return as_entry(item[1], item[0], None, item[2] if len(item) > 2 else None)

    if any(name.startswith(f"{side}_top_logprobs_val_flat") for name in meta):
        raise ValueError("The reply's top logprobs are flat arrays. Ask without the return_flat_raw flags.")
    steps: list[Step] = [(entry(item), []) for item in meta.get(f"{side}_token_logprobs") or []]
    for lists in filter(None, (meta.get(f"{side}_top_logprobs"), meta.get(f"{side}_token_ids_logprobs"))):
        for (_, listed), items in zip_tokens(steps, lists):
            seen = set(listed)
            listed += [other for other in map(entry, items or []) if other not in seen]
    return steps


def sampler_fields(meta: Mapping[str, Any], tokens: Sequence[int]) -> dict[str, Any]:
    """The engine, the kept sets and the logprobs over them, from a `meta_info` in any of its layouts."""
    if meta.get(_SLIME[0]) is not None:
        nuclei = KeptSets.from_offsets(*(meta[name] for name in _SLIME))
        return {"engine_kind": "slime", "sampling_mask": nuclei.to_lists()}
    sets: Any = meta.get(_MASK)
    values: Any = meta.get(_MASK_LOGPROBS)
    for suffix in ("", "_b64"):  # from return_flat_raw_sampling_mask
        if (ids := meta.get(f"{_MASK}_flat{suffix}")) is not None:
            sets = KeptSets.from_counts(ids, meta[f"{_MASK}_row_lengths{suffix}"]).to_lists()
            values = meta[f"{_MASK_LOGPROBS}_flat{suffix}"]
            values = array.array("f", base64.b64decode(values)).tolist() if suffix else values
            if len(values) != len(sets):  # there is one for each kept token
                rest = iter(values)
                values = [list(itertools.islice(rest, len(kept))) for kept in sets]
    if values and isinstance(values[0], list):  # from sampling_logprobs_mode="support"
        rows = (dict(zip_tokens(kept, row)) for kept, row in zip_tokens(sets, values))
        values = [row.get(token) for token, row in zip_tokens(tokens, list(rows))]
    return {"engine_kind": "sglang", "sampling_mask": sets, "sampling_mask_logprobs": values}


def to_sglang(rollout: Rollout) -> dict[str, Any]:
    """A result as SGLang's `generate` gives it, in strict JSON. A missing logprob is null.

    Kept sets are written in slime's fields if the `engine_kind` is "slime".
    """
    (rollout,) = validated([rollout])
    meta: dict[str, Any] = {"finish_reason": rollout.finish_reason and {"type": rollout.finish_reason}}
    meta |= {"prompt_tokens": len(rollout.prompt_token_ids), "completion_tokens": len(rollout.token_ids)}
    for side, steps in (("input", steps_of(rollout, "prompt_")), ("output", steps_of(rollout))):
        tuples = [[[e.logprob, id_of(e), e.decoded_token] for e in (entry, *top)] for entry, top in steps]
        meta[f"{side}_token_logprobs"] = [row[0] for row in tuples]
        meta[f"{side}_top_logprobs"] = [row[1:] or None for row in tuples]
    if (sets := rollout.sampling_mask) is not None and rollout.engine_kind == "slime":
        parts = itertools.chain.from_iterable(sets), itertools.accumulate(map(len, sets), initial=0)
        meta |= zip(_SLIME, map(_base64, parts), strict=True)
    elif sets is not None:
        meta |= {_MASK: sets, _MASK_LOGPROBS: rollout.sampling_mask_logprobs}
    return {"text": rollout.text or "", "output_ids": rollout.token_ids, "meta_info": meta}


def _base64(numbers: Iterable[int]) -> str:
    return base64.b64encode(array.array("i", numbers)).decode()
