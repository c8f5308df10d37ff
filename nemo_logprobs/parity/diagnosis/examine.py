"""Score a plan's rows, with or without a model, and diagnose each side."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ...config.checkpoint import Checkpoint
from ...edits import validate
from ..inputs.plan import NEUTRAL, CheckPlan, Comparison
from ..scoring.batches import Batch, batches
from ..scoring.noise import Noise
from ..scoring.score import LogitRows, score
from ..scoring.sketch import sketch
from ..scoring.stats import RunningStats
from ..scoring.table import SIDES
from .diagnose import Finding, diagnose
from .direct import compare

if TYPE_CHECKING:
    from ..scoring.model import ShardedModel

CHUNK_LOGITS = 2**26
"""The most logits held at once, summed over the ranks."""

_SKETCH_ROWS = 128
_TRAINER_DTYPE = "bfloat16"  # assumed where a dtype is not stated, since it rounds most coarsely
_USUAL_LOGIT = 32.0  # the top logit that is assumed without a model; it sets the size of rounding


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What was found. A side that was not checked has no findings."""

    stats: RunningStats
    findings: dict[str, list[Finding]]


@torch.no_grad()
def examine(plan: CheckPlan, model: ShardedModel, progress: bool = False) -> Outcome | None:
    """Run on every rank. The first gets the outcome."""
    from tqdm import tqdm

    for comparison in plan.comparisons():
        try:
            _require_fit(comparison, model, plan.model)
        except ValueError as error:
            raise plan.error(comparison.line, error, comparison.rollout) from None
    dtypes = [plan.dtype or _TRAINER_DTYPE, str(model.dtype).removeprefix("torch.")]
    noise = Noise(max(dtypes, key=lambda name: torch.finfo(getattr(torch, name)).eps))
    stats = RunningStats(plan, noise)
    with tqdm(total=sum(stats.sizes), desc="Scoring", unit=" tokens", disable=not progress) as bar:
        for batch in batches(plan.comparisons(), model.device):
            _add(plan, batch, model, stats, bar.update)

    if model.place["group"] is not None and model.place["group"].rank():
        return None

    # The expected noise, then bfloat16's. An unstated dtype is first taken to be the model's.
    noises = list(dict.fromkeys([noise if plan.dtype else Noise(dtypes[1]), Noise(_TRAINER_DTYPE)]))
    findings = {}
    for side in SIDES:
        if side == "sampler" or stats.all.errors[side].count:
            table = stats.sample(side)
            findings[side] = [Finding(cause="none")]
            if table is not None and stats.all.sums[f"{side}_inexact"]:
                lenient = side == "trainer" or plan.dtype is None
                findings[side] = diagnose(table, side, noises, lenient, _defaults(model.checkpoint))
    return Outcome(stats, findings)


def examine_without_model(plan: CheckPlan) -> Outcome:
    """The trainer's logprobs stand in for ours."""
    noise = Noise(plan.dtype or _TRAINER_DTYPE)
    stats = RunningStats(plan, noise)
    for batch in batches(plan.comparisons(), torch.device("cpu")):
        for _, span in batch.runs(0, len(batch.rows)):
            table = batch.rows.take(span)
            max_logit, error = torch.full_like(table.sampler, _USUAL_LOGIT), table.trainer - table.sampler
            table = dataclasses.replace(table, max_logit=max_logit, error={"sampler": error})
            table = stats.add(table, batch.comparisons)
            stats.keep(table.take(table.group["sampler"] >= 0))
    if not stats.all.errors["sampler"].count:
        raise ValueError(f"{plan.source}: nothing compared. No token has both sides' logprobs.")
    return Outcome(stats, compare(stats.sample("sampler"), noise))


def _add(plan: CheckPlan, batch: Batch, model: ShardedModel, stats: RunningStats, progress: Callable) -> None:
    start = 0
    for logits in model.logits(batch.ids[:, :-1], batch.wanted, max(CHUNK_LOGITS // model.vocab_size, 1)):
        for claim, span in batch.runs(start, start + len(logits)):
            table, own = batch.rows.take(span), logits[span.start - start : span.stop - start]
            targets = table.tokens_near[:, 1].to(own.device)
            rows = LogitRows(own, model.place, claim, batch.history.select(span), targets)
            table = score(rows, table, batch.kept(span), stats.noise)
            if (broken := ~table.unfiltered.isfinite()).any():
                problem = "The model gives a token a logprob that is not finite."
                problem += " Check its weights, and that its dtype does not overflow."
                raise plan.error(int(table.line[broken][0]), problem, int(table.rollout[broken][0]))
            table = stats.add(table, batch.comparisons)
            chosen = (torch.stack(list(table.group.values())).amax(0) >= 0).nonzero()[:, 0]
            for some in chosen.split(_SKETCH_ROWS) if len(chosen) else ():
                stats.keep(sketch(rows.select(some), table.take(some)))
        start += len(logits)
        progress(len(logits))


def _require_fit(comparison: Comparison, model: ShardedModel, name: str | None) -> None:
    validate(comparison.claim.edits, model.vocab_size)
    hint = f"Is {name!r} the sampler's model?"
    largest = max(max(ids) for ids in (comparison.ids, *(comparison.kept or ())) if ids)
    if largest >= model.vocab_size:
        raise ValueError(f"Token id {largest} is beyond the model's vocabulary of {model.vocab_size}. {hint}")
    if (length := len(comparison.ids)) - 1 > (model.max_length or math.inf):
        raise ValueError(f"Its {length} tokens exceed the model's context of {model.max_length}. {hint}")


def _defaults(checkpoint: Checkpoint | None) -> dict[str, float]:
    """The sampling settings in the checkpoint's generation_config.json."""
    try:
        found = {name: checkpoint.setting(name) for name in NEUTRAL} if checkpoint else {}
    except ValueError:  # as when a loaded model's folder is gone: there are none to suspect
        return {}
    return {name: setting.value for name, setting in found.items() if setting and setting.value}
