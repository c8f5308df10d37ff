"""A real model's hidden states and logits on the completions of the bundled recording."""

from __future__ import annotations

import contextlib
from pathlib import Path

import torch
from torch import Tensor

from ..rollouts.reader import read_rollouts

RECORDING = Path(__file__).parent.parent / "data" / "v0_float32.jsonl"


def logits_and_targets(rows: int, cache: str | Path | None) -> tuple[Tensor, Tensor]:
    """The first `rows` positions, or all that there are. A cache that holds too few is written again."""
    targets = _targets(rows)
    logits = read_cache(cache)
    if logits is None or len(logits) < len(targets):
        hidden, weight, _ = head_and_targets(rows)
        logits = hidden @ weight.T
        if cache:
            partial = Path(f"{cache}.partial")  # An interrupted write leaves no broken cache.
            torch.save({RECORDING.name: logits}, partial)
            partial.replace(cache)
    return logits[: len(targets)], targets


def read_cache(cache: str | Path | None) -> Tensor | None:
    if not cache or not Path(cache).exists():
        return None
    with contextlib.suppress(Exception):  # torch.load has no one error for a file of another kind.
        logits = torch.load(cache, mmap=True, weights_only=True)[RECORDING.name]
        if logits.ndim == 2 and logits.dtype == torch.float32:
            return logits
    raise ValueError(
        f"{cache} exists, but is not a logits cache that this command wrote. "
        "Give --logits-cache such a file, or a new name."
    )


@torch.no_grad()
def head_and_targets(rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The last hidden states at the first `rows` positions or all that there are, the weight, and the ids."""
    from transformers import AutoModelForCausalLM

    rollouts = list(read_rollouts(RECORDING))
    model = AutoModelForCausalLM.from_pretrained(rollouts[0].model, dtype=torch.float32)
    parts: list[Tensor] = []
    for rollout in rollouts:
        ids = torch.tensor([[*rollout.prompt_token_ids, *rollout.token_ids[:-1]]])
        parts.append(model.model(ids, use_cache=False).last_hidden_state[0, -len(rollout.token_ids) :])
        if sum(map(len, parts)) >= rows:
            break
    return torch.cat(parts)[:rows], model.lm_head.weight.detach(), _targets(rows)


def _targets(rows: int) -> Tensor:
    return torch.tensor([token for rollout in read_rollouts(RECORDING) for token in rollout.token_ids][:rows])
