"""Rollouts as a trainer's tensors. Masks come from lengths, so the pad id may be a real token."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .record import PER_TOKEN, Rollout, validated
from .request import whole_number

_TORCHRL = {
    ("tokens", "prompt"): "prompt_ids",
    ("tokens", "response"): "response_ids",
    ("tokens", "full"): "input_ids",
    ("masks", "all_attention_mask"): "attention_mask",
    ("masks", "all_assistant_mask"): "assistant_mask",
    ("log_probs", "response"): "response_logprobs",
}


def to_tensors(rollouts: Iterable[Rollout], *, pad_token_id: int = 0, ragged: bool = False) -> dict[str, Any]:
    """A batch, with prompts padded on the left and responses on the right, or with `ragged` a list per key.

    Returns:
        `prompt_ids` [B, P]; `response_ids` and `response_logprobs` [B, R]; and `input_ids`, `attention_mask`,
        `assistant_mask` and `logprobs` [B, P + R]. The assistant mask marks the sampled tokens. Logprobs
        are not shifted. They are 0 outside that mask and NaN where the sampler gave none.
    """
    rollouts, pad = _nonempty(rollouts), whole_number("pad_token_id", pad_token_id, least=0)
    prompts, responses = [r.prompt_token_ids for r in rollouts], [r.token_ids for r in rollouts]
    logprobs = [
        [x if on else 0.0 for x, on in zip(_none_as_nan(r.logprobs), r.loss_mask, strict=True)]
        for r in rollouts
    ]

    def full(over_prompts: Any, rows: Any, fill: Any) -> Any:
        left = _stack([[over_prompts] * len(ids) for ids in prompts], fill, "left", ragged)
        return _join(left, _stack(rows, fill, "right", ragged))

    prompt_ids, response_ids = _stack(prompts, pad, "left", ragged), _stack(responses, pad, "right", ragged)
    return {
        "prompt_ids": prompt_ids,
        "response_ids": response_ids,
        "response_logprobs": _stack(logprobs, 0.0, "right", ragged),
        "input_ids": _join(prompt_ids, response_ids),
        "attention_mask": full(True, [[True] * len(ids) for ids in responses], False),
        "assistant_mask": full(False, [r.loss_mask for r in rollouts], False),
        "logprobs": full(0.0, logprobs, 0.0),
    }


def to_tensordict(rollouts: Iterable[Rollout], *, pad_token_id: int = 0, ragged: bool = False) -> Any:
    """The same under the keys of TorchRL's `vLLMWrapper`. With `ragged` it is a lazy stack."""
    try:
        from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack
    except ImportError as error:
        raise ImportError("to_tensordict needs tensordict: pip install tensordict") from error

    rollouts = list(rollouts)
    batch = to_tensors(rollouts, pad_token_id=pad_token_id, ragged=ragged)
    entries = {key: batch[name] for key, name in _TORCHRL.items()}
    if all(rollout.prompt_logprobs for rollout in rollouts):
        rows = [[0.0, *_none_as_nan((r.prompt_logprobs or [])[1:])] for r in validated(rollouts)]
        prompt = entries["log_probs", "prompt"] = _stack(rows, 0.0, "left", ragged)
    else:  # TorchRL's losses read the full length, and skip NaN
        prompt = _stack([[math.nan] * len(r.prompt_token_ids) for r in rollouts], math.nan, "left", ragged)
    entries["log_probs", "full"] = _join(prompt, batch["response_logprobs"])
    if ragged:
        out = lazy_stack([TensorDict({k: v[at] for k, v in entries.items()}) for at in range(len(rollouts))])
    else:
        out = TensorDict(entries, batch_size=[len(rollouts)])
    for group in ("tokens", "masks", "log_probs"):
        out[group, "padded"] = NonTensorData(not ragged, batch_size=out.batch_size)
    if all(rollout.text is not None for rollout in rollouts):
        out["text", "response"] = NonTensorStack(*(NonTensorData(rollout.text) for rollout in rollouts))
    return out


def join_turns(turns: Iterable[Rollout]) -> Rollout:
    """One rollout for a conversation in which each turn's prompt extends the turn before.

    The tokens that were put between the turns, such as a tool's output, get a `loss_mask` of False.
    """
    first, *later = turns = _nonempty(turns)
    names = [name for name in PER_TOKEN if any(getattr(turn, name) is not None for turn in turns)]
    lists: dict[str, Any] = {name: [] for name in ("token_ids", *names)}
    for index, turn in enumerate(turns):
        so_far = first.prompt_token_ids + lists["token_ids"]
        if turn.prompt_token_ids[: len(so_far)] != so_far:
            raise ValueError(
                f"Turn {index}'s prompt does not begin with the tokens before it, as happens when text is "
                "encoded again. Build each prompt from the last turn's ids."
            )
        if _settings(turn) != _settings(first):
            raise ValueError(f"Turn {index} was sampled with other settings than turn 0. Keep them apart.")
        between = turn.prompt_token_ids[len(so_far) :]
        lists["token_ids"] += between + turn.token_ids
        for name in names:
            blank = False if name == "loss_mask" else None
            lists[name] += [blank] * len(between) + (getattr(turn, name) or [None] * len(turn.token_ids))
    lists |= {"text": None, "finish_reason": later[-1].finish_reason} if later else {}
    return validated([dataclasses.replace(first, **lists)])[0]


def _settings(turn: Rollout) -> object:
    varying = ("seed", "sampling_seed", "max_tokens", "stop")
    params = {k: v for k, v in turn.sampling_params.items() if k not in varying}
    return params, turn.model, turn.logprobs_mode


def _nonempty(rollouts: Iterable[Rollout]) -> list[Rollout]:
    if not (rollouts := validated(rollouts)):
        raise ValueError("There are no rollouts. Pass one or more.")
    return rollouts


def _none_as_nan(logprobs: list[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in logprobs]


def _stack(rows: Sequence[Sequence[Any]], fill: Any, side: str, ragged: bool) -> Any:
    dtype = {bool: torch.bool, int: torch.int64, float: torch.float32}[type(fill)]
    tensors = [torch.tensor(row, dtype=dtype) for row in rows]
    return tensors if ragged else torch.nn.utils.rnn.pad_sequence(tensors, True, fill, side)


def _join(left: Any, right: Any) -> Any:
    if isinstance(left, list):
        return [torch.cat(pair) for pair in zip(left, right, strict=True)]
    return torch.cat([left, right], dim=1)
