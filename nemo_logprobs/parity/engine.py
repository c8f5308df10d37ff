"""What vLLM's logprobs mean, by engine, version and mode."""

from __future__ import annotations

import re

import torch

from ..rollouts.record import Rollout
from ..sampling import OFF, Sampling

MIN_TEMPERATURE = 0.01
"""vLLM raises any lower temperature, other than 0, to this."""

_HARMLESS = {
    *("n", "best_of", "_real_n", "seed", "max_tokens", "max_new_tokens", "truncate_prompt_tokens"),
    *("stop", "stop_token_ids", "_all_stop_token_ids", "_eos_token_id", "ignore_eos"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "flat_logprobs", "return_token_ids", "output_kind"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("output_text_buffer_length", "skip_clone", "skip_reading_prefix_cache", "stream"),
}
"""Sampling keys that leave each token's distribution alone, whatever their value."""

_NEUTRAL = {
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_tokens": 0,
    "use_beam_search": False,
    "do_sample": True,
}
"""Sampling keys that leave it alone at this value."""


def obstacle(rollout: Rollout) -> str | None:
    """Why a rollout cannot be compared. A sampling key that we don't know might edit the logits."""
    if rollout.logprobs_mode in ("raw_logits", "processed_logits"):
        return f"{rollout.logprobs_mode} are not logprobs"
    keys = [
        key
        for key, value in rollout.sampling_params.items()
        if key not in OFF and key not in _HARMLESS and value not in (_NEUTRAL.get(key), [], {})
    ]
    return f"not supported: {', '.join(sorted(keys))}" if keys else None


def reported_sampling(rollout: Rollout) -> tuple[Sampling, str | None]:
    """The distribution that the engine's logprobs describe, and anything the user should know about that."""
    temperature, top_k, top_p, min_p = (rollout.sampling_params.get(name, off) for name, off in OFF.items())
    if temperature == 0 or (temperature, max(top_k, 0), top_p, min_p) == tuple(OFF.values()):
        return Sampling(), None

    version = tuple(int(part) for part in re.findall(r"\d+", rollout.engine_version or "")[:3])
    kind, mode, note = rollout.engine_kind, rollout.logprobs_mode, None
    if kind is None and version and not (0, 8) <= version < (0, 11):  # in between, both engines shipped
        kind = "v0" if version < (0, 8) else "v1"
    if kind is None and (mode is None or (min_p and mode != "raw_logprobs")):
        note = (
            "The engine is not stated, so logprobs are taken to be processed, with min-p first. "
            "If they are not, pass --engine-kind or --logprobs-mode."
        )
    if kind == "v1" and mode is None:
        mode, note = "raw_logprobs", "No logprobs_mode is stated, so V1's default is assumed: raw. "
    if kind != "v0" and mode == "processed_logprobs" and (0, 10) <= version < (0, 10, 2):
        mode, note = "raw_logprobs", "vLLM 0.10.0 and 0.10.1 call logprobs processed that are not. "
    if mode == "raw_logprobs":
        return Sampling(), (note or "") + (
            "Raw logprobs leave out the temperature and filters that drew the tokens, so they are compared "
            "without them. V1 includes them with logprobs_mode='processed_logprobs', from 0.10.2."
        )

    # V0 holds its parameters in the logits' dtype, so that in bfloat16 0.9 is 0.8984375.
    dtype = getattr(torch, rollout.dtype) if kind == "v0" and rollout.dtype else torch.float32
    limits = torch.finfo(dtype)
    exact = [min(max(temperature, MIN_TEMPERATURE), limits.max, 1e29), max(top_p, limits.tiny), min_p]
    temperature, top_p, min_p = torch.tensor(exact, dtype=dtype).tolist()
    top_k = min(max(top_k, 0), 2**31 - 1)
    return Sampling(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, min_p_last=kind == "v0"
    ), note
