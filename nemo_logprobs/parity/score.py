"""Run on every rank: the model's logprobs for the planned tokens, less the sampler's."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .. import token_logprobs
from ..dtensor import Layout
from ..edits import Edits, History, edited_rows, validate
from ..sampling import FLAGS, IGNORE_INDEX, OFF, Sampling, setting
from ..sequence import align
from .plan import Comparison, Plan

TOLERANCE = 1e-4
"""Two logprobs this close agree."""

MASS_MARGIN, MIN_P_MARGIN = 1e-5, 1e-4
"""Rounding may put a token on either side of top_p ± the first, or of min_p times 1 ± the second."""

BATCH_TOKENS = 1024
"""The most tokens in a forward pass, padding included, unless a single rollout is longer."""

CHUNK_LOGITS = 2**26
"""The most logits that the ranks hold between them."""


@dataclasses.dataclass(frozen=True)
class Errors:
    """One entry for each compared token. An error is our logprob less the sampler's."""

    filtered: Tensor  # -inf for a token that the edits mask
    unfiltered: Tensor  # with the temperature alone
    outside: Tensor  # the token is not in our kept set
    neighbouring: Tensor  # it agreed under a neighbouring kept set, from which `filtered` then comes

    @staticmethod
    def cat(parts: list[Errors]) -> Errors:
        return Errors(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def split(self, sizes: list[int]) -> list[Errors]:
        columns = (column.split(sizes) for column in vars(self).values())
        return [Errors(*part) for part in zip(*columns, strict=True)]


@torch.no_grad()
def score(device: torch.device, plan: Plan) -> tuple[list[Errors], int]:
    """The errors of each of the plan's comparisons, in its order, and the number of ranks."""
    from tqdm import tqdm

    from .model import ShardedModel, load  # only the ranks pay for importing transformers

    quiet = dist.get_rank() != 0
    if not quiet:
        print(f"Loading {plan.model!a}", file=sys.stderr)
    model = ShardedModel(load(plan.model, getattr(torch, plan.dtype or "float32"), device))
    for comparison in plan.comparisons:
        _check_fit(plan, comparison, model.vocab_size, model.max_length)

    errors: dict[int, Errors] = {}
    total = sum(len(comparison.recorded) for comparison in plan.comparisons)
    with tqdm(total=total, desc="Scoring", unit=" tokens", disable=quiet) as progress:
        for indices in batches(plan.comparisons):
            batch = [plan.comparisons[index] for index in indices]
            ids, present, wanted, rows, history = _collate(batch, device)
            parts, start = [], 0
            for logits in model.logits(ids, present, wanted, max(CHUNK_LOGITS // model.vocab_size, 1)):
                span = slice(start, start + len(logits))
                chunk = {name: column[span] for name, column in rows.items()}
                edited = _edited(logits, batch[0].edits, history.select(span))
                parts.append(_compare(logits, edited, chunk, batch[0].sampling, model.vocab_size))
                start += len(logits)
                progress.update(len(logits))
            sizes = [len(comparison.recorded) for comparison in batch]
            for index, part in zip(indices, Errors.cat(parts).split(sizes), strict=True):
                if not part.unfiltered.isfinite().all():
                    raise ValueError(
                        f"{plan.path}, line {plan.comparisons[index].line}: The model gives a token a "
                        "logprob that is not finite. Check its weights, and that its dtype does not overflow."
                    )
                errors[index] = part
    return [errors[index] for index in range(len(errors))], dist.get_world_size()


def batches(comparisons: list[Comparison]) -> Iterator[list[int]]:
    """Indices of comparisons of similar length that can share a forward pass, its edits and a `Sampling`."""
    alike: dict[tuple[object, ...], list[int]] = {}
    for index, one in enumerate(comparisons):
        alike.setdefault((one.edits, *(getattr(one.sampling, flag) for flag in FLAGS)), []).append(index)
    for indices in alike.values():
        indices.sort(key=lambda i: -len(comparisons[i].ids))
        start = 0
        while start < len(indices):
            size = max(BATCH_TOKENS // len(comparisons[indices[start]].ids), 1)
            yield indices[start : start + size]
            start += size


def _check_fit(plan: Plan, comparison: Comparison, vocab_size: int, max_length: int | None) -> None:
    try:
        validate(comparison.edits, vocab_size)
    except ValueError as error:
        raise ValueError(f"{plan.path}, line {comparison.line}: {error}") from None
    if max(comparison.ids) >= vocab_size:
        problem = f"Token id {max(comparison.ids)} is beyond the model's vocabulary of {vocab_size}"
    elif len(comparison.ids) - 1 > (max_length or math.inf):
        problem = f"Its {len(comparison.ids)} tokens exceed the model's context of {max_length}"
    else:
        return
    raise ValueError(
        f"{plan.path}, line {comparison.line}: {problem}. Is {plan.model!r} the sampler's model?"
    )


def _collate(
    batch: list[Comparison], device: torch.device
) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor], History]:
    """The input padded right, its mask, where it predicts a compared token, those rows and their history."""
    ids = pad_sequence([torch.tensor(one.ids) for one in batch], batch_first=True, padding_value=-1)
    compared, sampled = torch.zeros((2, *ids.shape), dtype=torch.bool)
    for row, one in enumerate(batch):
        compared[row, list(one.recorded)] = sampled[row, one.sampled] = True
    rows = {
        "target": ids[compared],
        "recorded": torch.tensor([x for one in batch for x in one.recorded.values()], dtype=torch.float64),
    }
    for name in OFF:
        values = [setting(one.sampling, name) for one in batch]
        column = torch.tensor(values, dtype=torch.int64 if name == "top_k" else torch.float64)
        rows[name] = column.repeat_interleave(compared.sum(1))
    inputs, wanted = ids[:, :-1].to(device), compared[:, 1:].to(device)
    alignment = align(torch.empty((*ids.shape, 0), device=device), ids, token_mask=sampled)
    history = alignment.only(wanted.nonzero(as_tuple=True)).history()
    return inputs.clamp(min=0), inputs >= 0, wanted, {name: rows[name].to(device) for name in rows}, history


def _edited(logits: Any, edits: Edits, history: History) -> Tensor:
    if not edits:
        return logits
    layout, every_row = Layout(logits), torch.arange(len(logits), device=logits.device)
    return layout.like_logits(edited_rows(logits.to_local(), (every_row,), edits, history, layout.start))


def _compare(
    logits: Tensor, edited: Tensor, rows: dict[str, Tensor], flags: Sampling, vocab_size: int
) -> Errors:
    targets, recorded, top_p, min_p = (rows[name] for name in ("target", "recorded", "top_p", "min_p"))
    sampling = dataclasses.replace(flags, **{name: rows[name] for name in OFF})  # type: ignore[arg-type]
    out = token_logprobs(edited, targets, sampling, vocab_size=vocab_size)
    tempered = token_logprobs(
        logits, targets, Sampling(temperature=rows["temperature"]), vocab_size=vocab_size
    )
    error, outside = out.logprobs - recorded, ~out.in_support
    neighbouring = torch.zeros_like(outside)

    # Logprobs have the same bits on every rank, so the ranks agree on which rows to try again.
    for sign in (1, -1):
        for movable, moved in (
            (top_p < 1, {"top_p": (top_p + sign * MASS_MARGIN).clamp(1e-30, 1)}),
            (min_p > 0, {"min_p": (min_p * (1 + sign * MIN_P_MARGIN)).clamp(max=1)}),
        ):
            if (retry := movable & (error.abs() > TOLERANCE)).any():
                neighbour = dataclasses.replace(sampling, **moved)  # type: ignore[arg-type]
                chosen = targets.where(retry, IGNORE_INDEX)
                other = token_logprobs(edited, chosen, neighbour, vocab_size=vocab_size)
                agrees = retry & other.in_support & ((other.logprobs - recorded).abs() <= TOLERANCE)
                error = torch.where(agrees, other.logprobs - recorded, error)
                neighbouring |= agrees
    columns = (error, tempered.logprobs - recorded, outside & ~neighbouring, neighbouring)
    return Errors(*(column.cpu() for column in columns))
