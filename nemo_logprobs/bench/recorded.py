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
def head_and_targets(rows: int, name: str | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The last hidden states at the first `rows` positions or all that there are, the weight, and the ids.

    Given the `name` of another model, they are that model's on the recording's text.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rollouts = list(read_rollouts(RECORDING))
    sequences = [(list(each.prompt_token_ids), list(each.token_ids)) for each in rollouts]
    if name is not None:
        recorded, own = (AutoTokenizer.from_pretrained(each) for each in (rollouts[0].model, name))
        texts = [[recorded.decode(ids, skip_special_tokens=True) for ids in each] for each in sequences]
        sequences = [
            (own.encode(prompt), own.encode(rest, add_special_tokens=False)) for prompt, rest in texts
        ]
    model = AutoModelForCausalLM.from_pretrained(name or rollouts[0].model, dtype=torch.float32)
    parts, targets = [], []
    for prompt, completion in sequences:
        states = model.base_model(torch.tensor([prompt + completion[:-1]]), use_cache=False).last_hidden_state
        parts.append(states[0, len(prompt) - 1 :][: len(completion)])
        targets += completion
        if len(targets) >= rows:
            break
    return (
        torch.cat(parts)[:rows],
        model.get_output_embeddings().weight.detach(),
        torch.tensor(targets[:rows]),
    )


def _targets(rows: int) -> Tensor:
    return torch.tensor([token for rollout in read_rollouts(RECORDING) for token in rollout.token_ids][:rows])
