"""The logits that contenders are measured on. Each kind is the same for any number of ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from . import recorded
from .records import BenchPlan
from .team import Team

VOCAB_SIZES = {"synthetic": 151_936, "randn": 49_152}
"""Unless the user names one: Qwen's, and that of the model behind the real logits."""

KINDS = ("real", *VOCAB_SIZES)
CHUNK_ROWS = 64


def load(team: Team, device: torch.device, plan: BenchPlan, kind: str) -> tuple[Tensor, Tensor, int]:
    """This rank's float32 shard with the most rows that the plan needs, the targets, and the vocabulary."""
    rows = max(plan.rows)
    if kind == "real":
        logits, targets = _from_rank_zero(team, rows, plan.logits_cache)
        vocab_size = logits.shape[1]
        picks = (torch.arange(rows) % len(logits)).split(CHUNK_ROWS)  # A short recording repeats.
        chunks: Iterator[tuple[Tensor, Tensor]] = ((logits[pick], targets[pick]) for pick in picks)
    else:
        vocab_size = plan.vocab_size or VOCAB_SIZES[kind]
        chunks = generate(kind, rows, vocab_size, device)

    def cut() -> None:
        # The vocabulary is padded to equal shards, which Megatron, Liger and the sort baselines require.
        width = math.ceil(vocab_size / team.size)
        made.append(torch.full((rows, width), -math.inf, device=device))
        made.append(torch.empty(rows, dtype=torch.int64, device=device))
        for part, ids, (whole, drawn) in zip(*(t.split(CHUNK_ROWS) for t in made), chunks, strict=True):
            mine = whole[:, team.rank * width : (team.rank + 1) * width]
            part[:, : mine.shape[1]], ids[:] = mine, drawn

    made: list[Tensor] = []
    team.each(cut)
    return made[0], made[1], vocab_size


def split(logits: Tensor, ranks: int, dtype: torch.dtype) -> list[Tensor]:
    """Contiguous copies of equal shards, padded as in `load`."""
    width = math.ceil(logits.shape[1] / ranks)
    shards = [logits.new_full((len(logits), width), -math.inf, dtype=dtype) for _ in range(ranks)]
    for shard, part in zip(shards, logits.split(width, 1), strict=False):
        shard[:, : part.shape[1]] = part
    return shards


def generate(kind: str, rows: int, vocab_size: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Chunks of whole rows, with a target drawn from each row's likeliest tokens."""
    generator = torch.Generator(device).manual_seed(0)

    def exponential(*shape: int) -> Tensor:
        return torch.rand(shape, device=device, generator=generator).neg_().log1p_().neg_()

    for start in range(0, rows, CHUNK_ROWS):
        count = min(CHUNK_ROWS, rows - start)
        if kind == "randn":
            logits = torch.randn(count, vocab_size, device=device, generator=generator)
        else:
            # Exponential logits of scale s follow Zipf's law with exponent s. This spread of exponents gives
            # a language model's kept sets at p=0.95: about 8 tokens in most rows, and thousands in a few.
            logits = exponential(count, vocab_size).mul_(1.33 + 0.85 * exponential(count, 1))
        top = logits.topk(min(20, vocab_size))
        yield logits, top.indices.gather(1, top.values.softmax(1).multinomial(1, generator=generator))[:, 0]


def synthetic_head(rows: int, plan: BenchPlan, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Hidden states, a weight and targets. The logits are normal, and peaked by a spread of 4 to 10."""
    assert plan.hidden_size is not None
    generator, size = torch.Generator(device).manual_seed(0), plan.hidden_size
    hidden, weight = (
        torch.randn(count, size, device=device, generator=generator)
        for count in (rows, plan.vocab_size or VOCAB_SIZES["synthetic"])
    )
    hidden *= 4 + 6 * torch.rand(rows, 1, device=device, generator=generator)
    weight /= math.sqrt(size)
    targets = [
        (part @ weight.T).softmax(1).multinomial(1, generator=generator) for part in hidden.split(CHUNK_ROWS)
    ]
    return hidden, weight, torch.cat(targets)[:, 0]


def _from_rank_zero(team: Team, rows: int, cache: str | None) -> list[Tensor]:
    """The model runs on one rank. If that fails, every rank raises."""
    tensors: list[Tensor] = []

    def read() -> list[torch.Size]:
        if team.rank == 0:
            tensors.extend(recorded.logits_and_targets(rows, cache))
        return [tensor.shape for tensor in tensors]

    shapes = team.each(read)[0]
    tensors = tensors or [torch.empty(shapes[0]), torch.empty(shapes[1], dtype=torch.int64)]
    for tensor in tensors:
        dist.broadcast(tensor, 0, group=team.control)
    return tensors
