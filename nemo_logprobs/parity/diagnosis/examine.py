"""Score a plan's rows, with or without a model, and diagnose each side."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from ...config.checkpoint import Checkpoint
from ...edits import validate
from ..experiments.lab import Lab
from ..inputs.plan import NEUTRAL, CheckPlan, Comparison
from ..scoring.batches import Batch, batches
from ..scoring.noise import Noise
from ..scoring.passes import scored, sketches
from ..scoring.stats import RunningStats
from ..scoring.table import SIDES, Table
from ..scoring.traces import Traces, columns, temporary_traces
from .diagnose import Finding, diagnose
from .direct import compare, flips, locate, only_flips
from .explain import Inquiry
from .extent import Extent

if TYPE_CHECKING:
    from ..scoring.model import ShardedModel

_TRAINER_DTYPE = "bfloat16"  # assumed where a dtype is not stated, since it rounds most coarsely
_USUAL_LOGIT = 32.0  # the top logit that is assumed without a model; it sets the size of rounding

Findings = dict[str, list[Finding]]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What was found. A side that was not checked has no findings."""

    stats: RunningStats
    findings: Findings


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
    stats, lab = RunningStats(plan, noise), Lab(plan, model, noise)
    leads = model.place["group"] is None or not model.place["group"].rank()
    with temporary_traces(noise) as traces:
        with tqdm(total=sum(stats.sizes), desc="Scoring", unit=" tokens", disable=not progress) as bar:
            for batch in batches(plan.comparisons(), model.device):
                parts = _add(plan, batch, model, stats, bar.update)
                if leads:
                    traces.add(batch.comparisons, parts)
        if not leads:
            lab.follow()
            return None
        # The expected noise, then bfloat16's. An unstated dtype is first taken to be the model's.
        noises = list(dict.fromkeys([noise if plan.dtype else Noise(dtypes[1]), Noise(_TRAINER_DTYPE)]))
        with lab.leading():
            return Outcome(stats, _findings(lab, stats, traces, noises))


def _findings(lab: Lab, stats: RunningStats, traces: Traces, noises: list[Noise]) -> Findings:
    plan, defaults = lab.plan, _defaults(lab.model.checkpoint)
    sizes = {name: x.absolute / x.count for name, x in stats.all.errors.items() if x.count}
    findings = {side: [Finding(cause="none")] for side in SIDES if side == "sampler" or side in sizes}
    inquiries = {}
    for side in (side for side in findings if stats.all.sums[f"{side}_inexact"] and side in sizes):
        lenient = side == "trainer" or plan.dtype is None
        fit = functools.partial(diagnose, side=side, noises=noises, lenient=lenient, defaults=defaults)
        inquiries[side] = Inquiry(Extent(lab, stats, traces, side), fit)
        findings[side] = inquiries[side].findings()
    if not inquiries or "direct" not in sizes:
        return findings

    causes, further = {found[0].cause for found in findings.values()}, max(inquiries, key=sizes.__getitem__)
    if causes == {"none"} and not traces.noise.exact:
        # The sides may be nearer to each other than to us, and then a small fault shows only between them.
        direct = {side: found[0] for side, found in examine_without_model(plan).findings.items()}
        if fault := next((one for one in direct.values() if one.cause != "none"), None):
            findings[further] = inquiries[further].between_the_sides(fault, fault is direct[further])
    elif causes in ({"weights"}, {"prompt"}) and sizes["direct"] < sizes[further] / 3:
        for side, (first, *others) in findings.items():
            findings[side] = [dataclasses.replace(first, remarks=(*first.remarks, "both")), *others]
    return findings


def examine_without_model(plan: CheckPlan) -> Outcome:
    """The trainer's logprobs stand in for ours."""
    noise = Noise(plan.dtype or _TRAINER_DTYPE)
    stats, read = RunningStats(plan, noise), functools.partial(batches, device=torch.device("cpu"))
    tables = (table for batch in read(plan.comparisons()) for table in _with_usual_logits(batch))
    allow_flips = noise.exact and bool(plan.active & {"top_p", "min_p"}) and only_flips(tables, noise)
    with temporary_traces(noise) as traces:
        for batch in read(plan.comparisons()):
            parts = []
            for table in _with_usual_logits(batch):
                flipped = flips(table, noise) & allow_flips
                error = (table.trainer - table.sampler).where(~flipped, 0)
                table = dataclasses.replace(table, error={"sampler": error}, neighbouring=flipped)
                table = stats.add(table, batch.comparisons)
                stats.keep(table.take(table.group["sampler"] >= 0))
                parts.append(columns(table, noise))
            traces.add(batch.comparisons, parts)
        if not stats.all.errors["sampler"].count:
            raise ValueError(f"{plan.source}: nothing compared. No token has both sides' logprobs.")
        findings = compare(stats.sample("sampler"), noise)
        return Outcome(
            stats, locate(plan, traces, findings) if stats.all.sums["sampler_inexact"] else findings
        )


def _with_usual_logits(batch: Batch) -> Iterator[Table]:
    for _, span in batch.runs(0, len(batch.rows)):
        table = batch.rows.take(span)
        yield dataclasses.replace(table, max_logit=torch.full_like(table.sampler, _USUAL_LOGIT))


def _add(
    plan: CheckPlan, batch: Batch, model: ShardedModel, stats: RunningStats, progress: Callable
) -> list[torch.Tensor]:
    """Count a batch, and sketch some of its rows. Returns the parts for `Traces.add`."""
    parts = []
    for rows, table in scored(batch, model, stats.noise):
        if (broken := ~table.unfiltered.isfinite()).any():
            problem = "The model gives a token a logprob that is not finite."
            problem += " Check its weights, and that its dtype does not overflow."
            raise plan.error(int(table.line[broken][0]), problem, int(table.rollout[broken][0]))
        table = stats.add(table, batch.comparisons)
        for some in sketches(rows, table, torch.stack(list(table.group.values())).amax(0) >= 0):
            stats.keep(some)
        parts.append(columns(table, stats.noise))
        progress(len(table))
    return parts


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
