"""vLLM's objects: for each position, a dict from ids to entries. Its server writes the prompt's so too."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..record import Logprob, Rollout, from_json
from .steps import (
    as_entry,
    columns,
    id_of,
    reading,
    same_prompt,
    steps_of,
    with_shared_ranks,
    zip_tokens,
)


def _from_dicts(ids: Sequence[int], dicts: Sequence[Any], prefix: str = "") -> dict[str, Any]:
    steps = []
    for token, given in zip_tokens(ids, dicts):
        listed = {}
        for id_, entry in (given or {}).items():
            get = entry.get if isinstance(entry, Mapping) else functools.partial(getattr, entry)
            listed[int(id_)] = as_entry(id_, *map(get, Logprob._fields[1:]))
        steps.append(with_shared_ranks(listed.get(token, Logprob(token, None)), list(listed.values())))
    return columns(steps, prefix)


def to_dicts(rollout: Rollout, prefix: str, make: Any, key: type, absent: float) -> list[Any] | None:
    def made(entry: Logprob) -> Any:
        logprob = absent if entry.logprob is None else entry.logprob
        return make(logprob=logprob, rank=entry.rank, decoded_token=entry.decoded_token)

    if getattr(rollout, f"{prefix}logprobs") is None:
        return None
    dicts = [
        {key(id_of(e)): made(e) for e in (*listed, entry)} for entry, listed in steps_of(rollout, prefix)
    ]
    return [None, *dicts[1:]] if prefix else dicts


def prompt_fields(ids: Sequence[int] | None, dicts: Sequence[Any] | None) -> dict[str, Any]:
    if not ids:
        raise ValueError("The reply lacks the prompt's token ids. Pass prompt_token_ids.")
    return _from_dicts(ids, dicts, "prompt_") if dicts else {"prompt_token_ids": list(ids)}


@reading("a vLLM RequestOutput")
def from_vllm(output: Any) -> list[Rollout]:
    """The samples in a `RequestOutput`."""
    prompt, rollouts = prompt_fields(output.prompt_token_ids, output.prompt_logprobs), []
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

    rollouts, how, samples = same_prompt(rollouts), (Entry, int, -math.inf), []
    for index, rollout in enumerate(rollouts):
        logprobs = to_dicts(rollout, "", *how)
        sample = outputs.CompletionOutput(
            index, rollout.text or "", rollout.token_ids, rollout.cumulative_logprob, logprobs
        )
        sample.finish_reason = rollout.finish_reason
        if rollout.sampling_mask is not None:
            if not hasattr(outputs, "SamplingMask"):
                raise ValueError("This vLLM has no place for kept sets. Set sampling_mask to None first.")
            sample.sampling_mask = outputs.SamplingMask(rollout.sampling_mask)
        samples.append(sample)
    prompt = to_dicts(rollouts[0], "prompt_", *how)
    return outputs.RequestOutput("0", None, rollouts[0].prompt_token_ids, prompt, samples, True)
