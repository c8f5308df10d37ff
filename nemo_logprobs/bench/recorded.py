"""A real model's logits on the completions of the bundled recording."""

from __future__ import annotations

import contextlib
from pathlib import Path

import torch
from torch import Tensor

from ..rollouts.reader import read_rollouts
from ..rollouts.record import Rollout

RECORDING = Path(__file__).parent.parent / "data" / "v0_float32.jsonl"


def logits_and_targets(rows: int, cache: Path | None) -> tuple[Tensor, Tensor]:
    """The first `rows` positions, or all that there are. A cache that holds too few is written again."""
    rollouts = list(read_rollouts(RECORDING))
    targets = torch.tensor([token for rollout in rollouts for token in rollout.token_ids][:rows])
    logits = read_cache(cache) if cache and cache.exists() else None
    if logits is None or len(logits) < len(targets):
        logits = _run_model(rollouts, len(targets))
        if cache:
            partial = cache.with_name(f"{cache.name}.partial")  # An interrupted write leaves no broken cache.
            torch.save({RECORDING.name: logits}, partial)
            partial.replace(cache)
    return logits[: len(targets)], targets


def read_cache(cache: Path) -> Tensor:
    with contextlib.suppress(Exception):  # torch.load has no one error for a file of another kind.
        logits = torch.load(cache, mmap=True, weights_only=True)[RECORDING.name]
        if logits.ndim == 2 and logits.dtype == torch.float32:
            return logits
    raise ValueError(
        f"{cache} exists, but is not a logits cache that this command wrote. "
        "Give --logits-cache such a file, or a new name."
    )


@torch.no_grad()
def _run_model(rollouts: list[Rollout], rows: int) -> Tensor:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(rollouts[0].model, dtype=torch.float32)
    parts: list[Tensor] = []
    for rollout in rollouts:
        ids = torch.tensor([[*rollout.prompt_token_ids, *rollout.token_ids[:-1]]])
        parts.append(model(ids, logits_to_keep=len(rollout.token_ids), use_cache=False).logits[0])
        if sum(map(len, parts)) >= rows:
            break
    return torch.cat(parts)
