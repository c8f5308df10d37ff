"""Stream a plan's rows through a model, or past none, and diagnose each side."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ...config.checkpoint import Checkpoint
from ...edits import validate
from ..inputs.plan import CheckPlan, Comparison
from ..scoring.batches import Batch, batches
from ..scoring.noise import Noise
from ..scoring.score import LogitRows, score
from ..scoring.sketch import NEUTRAL, sketch
from ..scoring.stats import RunningStats
from ..scoring.table import SIDES, take
from .diagnose import Finding, diagnose
from .direct import compare

if TYPE_CHECKING:
    from ..scoring.model import ShardedModel

CHUNK_LOGITS = 2**26
"""The most logits that the ranks hold between them."""

_SKETCH_ROWS = 128
_TRAINER_DTYPE = "bfloat16"  # the coarsest that an unstated dtype is taken to be
_USUAL_LOGIT = 32.0  # for the size of rounding, where there is no model to say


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
        _check_fit(plan, comparison, model)
    dtypes = [plan.dtype or _TRAINER_DTYPE, str(model.dtype).removeprefix("torch.")]
    noise = Noise(max(dtypes, key=lambda name: torch.finfo(getattr(torch, name)).eps))
    stats = RunningStats(plan, noise)
    with tqdm(total=sum(stats.sizes), desc="Scoring", unit=" tokens", disable=not progress) as bar:
        for batch in batches(plan.comparisons(), model.device):
            for count in _add(plan, batch, model, stats):
                bar.update(count)

    if model.place["group"] is not None and model.place["group"].rank():
        return None

    # An unstated dtype may be float32, in which much more can be told apart.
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
        for claim, span in batch.runs(0, len(batch.rows["line"])):
            table = take(batch.rows, span)
            declared = {
                name: getattr(claim.drawn, name) or NEUTRAL[name] for name in ("top_k", "top_p", "min_p")
            }
            declared |= {"largest": _USUAL_LOGIT, "scale": claim.reported.temperature or 1}
            declared |= {
                "temperature": claim.drawn.temperature or 1,
                "reports_drawn": claim.reports_drawn,
            }
            table |= {name: torch.full_like(table["sampler"], float(x)) for name, x in declared.items()}
            table["sampler_error"] = table["trainer"] - table["sampler"]
            groups = stats.add(table, batch.comparisons)
            stats.keep(take(table | groups, groups["sampler_group"] >= 0))
    if not stats.all.errors["sampler"].count:
        raise ValueError(f"{plan.source}: nothing compared. No token has both sides' logprobs.")
    return Outcome(stats, compare(stats.sample("sampler"), noise))


def _add(plan: CheckPlan, batch: Batch, model: ShardedModel, stats: RunningStats) -> Iterator[int]:
    """Yields the number of rows done, as it goes."""
    start = 0
    for logits in model.logits(batch.ids[:, :-1], batch.wanted, max(CHUNK_LOGITS // model.vocab_size, 1)):
        for claim, span in batch.runs(start, start + len(logits)):
            table, own = take(batch.rows, span), logits[span.start - start : span.stop - start]
            rows = LogitRows(
                own, model.place, claim, batch.history.select(span), table["token"].to(own.device)
            )
            table = score(rows, table, batch.kept(span), stats.noise)
            if (broken := ~table["unfiltered"].isfinite()).any():
                raise plan.error(
                    int(table["line"][broken][0]),
                    "The model gives a token a logprob that is not finite. Check its weights, and that its "
                    "dtype does not overflow.",
                    int(table["rollout"][broken][0]),
                )
            groups = stats.add(table, batch.comparisons)
            chosen = (torch.stack(list(groups.values())).amax(0) >= 0).nonzero()[:, 0]
            for some in chosen.split(_SKETCH_ROWS) if len(chosen) else ():
                stats.keep(sketch(rows.select(some), take(table | groups, some)))
        start += len(logits)
        yield len(logits)


def _check_fit(plan: CheckPlan, comparison: Comparison, model: ShardedModel) -> None:
    try:
        validate(comparison.claim.edits, model.vocab_size)
    except ValueError as error:
        raise plan.error(comparison.line, error, comparison.rollout) from None
    largest = max(max(ids) for ids in (comparison.ids, *(comparison.kept or ())) if ids)
    if largest >= model.vocab_size:
        problem = f"Token id {largest} is beyond the model's vocabulary of {model.vocab_size}"
    elif len(comparison.ids) - 1 > (model.max_length or math.inf):
        problem = f"Its {len(comparison.ids)} tokens exceed the model's context of {model.max_length}"
    else:
        return
    raise plan.error(
        comparison.line, f"{problem}. Is {plan.model!r} the sampler's model?", comparison.rollout
    )


def _defaults(checkpoint: Checkpoint | None) -> dict[str, float]:
    """The sampling settings in the checkpoint's generation_config.json."""
    try:
        found = {name: checkpoint.setting(name) for name in NEUTRAL} if checkpoint else {}
    except ValueError:  # as when a loaded model's folder is gone: there are none to suspect
        return {}
    return {name: setting.value for name, setting in found.items() if setting and setting.value}
