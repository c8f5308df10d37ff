"""Score a plan's rows, with or without a model, and have the judge weigh the evidence on each side."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..config.checkpoint import Checkpoint
from ..edits import validate
from .evidence.direct import flips, only_flips
from .evidence.fit import fit_settings
from .evidence.side import Evidence, ModelEvidence, gather_without_model
from .experiments.rescore import Rescorer
from .inputs.plan import NEUTRAL, CheckPlan, Comparison
from .judge import Judgement, judge
from .scoring.batches import Batch, batches
from .scoring.highlights import Highlights
from .scoring.noise import BFLOAT16, USUAL_LOGIT, Noise, noise_of
from .scoring.passes import scored, sketches
from .scoring.stats import RunningStats
from .scoring.table import SIDES, Table
from .scoring.traces import Traces, columns, temporary_traces

if TYPE_CHECKING:
    from .scoring.model import ShardedModel


class Outcome(NamedTuple):
    stats: RunningStats  # of every compared token
    highlights: Highlights
    judgement: Judgement


class _Totals:
    """The report describes every token. The judge sees none that the weights' versions excuse."""

    def __init__(self, plan: CheckPlan, noise: Noise) -> None:
        self.shown = RunningStats(plan, noise)
        self.judged = RunningStats(plan, noise) if plan.has_versions else self.shown

    def add(self, table: Table) -> Table:
        """Returns the rows as the judge sees them, with their `group`."""
        if self.judged is not self.shown:
            self.shown.add(table)
        return self.judged.add(table.judged())


@torch.no_grad()
def examine(plan: CheckPlan, model: ShardedModel, progress: bool = False) -> Outcome | None:
    """Run on every rank. The first gets the outcome."""
    from tqdm import tqdm

    for comparison in plan.comparisons():
        try:
            _require_fit(comparison, model, plan.model)
        except ValueError as error:
            raise plan.error(comparison.line, error, comparison.rollout) from None
    models_noise = noise_of(str(model.dtype).removeprefix("torch."))
    noise = max(
        noise_of(plan.dtype), models_noise, key=lambda one: torch.finfo(getattr(torch, one.dtype)).eps
    )
    totals, highlights, rescorer = _Totals(plan, noise), Highlights(plan), Rescorer(plan, model, noise)
    leads = model.place["group"] is None or not model.place["group"].rank()
    with temporary_traces(noise) as traces:
        with tqdm(
            total=sum(plan.labels.values()), desc="Scoring", unit=" tokens", disable=not progress
        ) as bar:
            for batch in batches(plan.comparisons(), model.device):
                tables = _score(plan, batch, model, totals, bar.update)
                if leads:
                    traces.add(batch.comparisons, [columns(table, noise) for table in tables])
                    highlights.add(batch.comparisons, tables)
        if not leads:
            rescorer.follow()
            return None
        # The expected noise, then bfloat16's. An unstated dtype is first taken to be the model's.
        noises = list(dict.fromkeys([noise if plan.dtype else models_noise, BFLOAT16]))
        with rescorer.leading():
            sides = _gather(rescorer, totals.judged, traces, noises)
            judgement = judge(sides, functools.partial(_side_against_side, plan))
    return Outcome(totals.shown, highlights, judgement)


def _score(
    plan: CheckPlan, batch: Batch, model: ShardedModel, totals: _Totals, progress: Callable[[int], object]
) -> list[Table]:
    """Count a batch, and sketch some of its rows."""
    tables = []
    for rows, table in scored(batch, model, totals.shown.noise):
        broken = ~table.unfiltered.isfinite()
        if broken.any():
            problem = "The model gives a token a logprob that is not finite."
            problem += " Check its weights, and that its dtype does not overflow."
            raise plan.error(int(table.line[broken][0]), problem, int(table.rollout[broken][0]))
        judged = totals.add(table)
        chosen: Tensor = torch.stack(list(judged.group.values())).amax(0) >= 0
        for some in sketches(rows, judged, chosen):
            totals.judged.keep(some)
        tables.append(table)
        progress(len(table))
    return tables


def _gather(
    rescorer: Rescorer, stats: RunningStats, traces: Traces, noises: Sequence[Noise]
) -> dict[str, Evidence]:
    plan, defaults = rescorer.plan, _defaults(rescorer.model.checkpoint)
    sides: dict[str, Evidence] = {}
    for side in SIDES if stats.all.errors["trainer"].count else ["sampler"]:
        lenient = side == "trainer" or plan.dtype is None  # no file states the trainer's dtype
        fit_rows = functools.partial(
            fit_settings, side=side, noises=noises, lenient=lenient, defaults=defaults
        )
        sides[side] = evidence = ModelEvidence(rescorer, stats, traces, side, fit_rows)
        evidence.gather()
    if "trainer" in sides:
        sides["sampler"].other, sides["trainer"].other = sides["trainer"], sides["sampler"]
    return sides


def examine_without_model(plan: CheckPlan) -> Outcome:
    """The trainer's logprobs stand in for ours."""
    totals, highlights = _Totals(plan, noise_of(plan.dtype)), Highlights(plan)
    with temporary_traces(totals.shown.noise) as traces:
        _compare(plan, totals, traces, highlights)
        if not totals.shown.all.errors["sampler"].count:
            raise ValueError(f"{plan.source}: nothing compared. No token has both sides' logprobs.")
        return Outcome(totals.shown, highlights, judge(gather_without_model(plan, totals.judged, traces)))


@contextlib.contextmanager
def _side_against_side(plan: CheckPlan) -> Iterator[dict[str, Evidence]]:
    totals = _Totals(plan, noise_of(plan.dtype))
    with temporary_traces(totals.shown.noise) as traces:
        _compare(plan, totals, traces, None)
        yield gather_without_model(plan, totals.judged, traces)


def _compare(plan: CheckPlan, totals: _Totals, traces: Traces, highlights: Highlights | None) -> None:
    noise, cpu = traces.noise, torch.device("cpu")
    allow_flips = False
    if noise.is_float32 and plan.active & {"top_p", "min_p"}:
        every = (table for batch in batches(plan.comparisons(), cpu) for table in _with_usual_logits(batch))
        allow_flips = only_flips(map(Table.judged, every), noise)
    for batch in batches(plan.comparisons(), cpu):
        tables, parts = [], []
        for table in _with_usual_logits(batch):
            flipped = flips(table, noise) & allow_flips & ~table.excused
            error = (table.trainer - table.sampler).where(~flipped, 0)
            table = dataclasses.replace(table, error={"sampler": error}, neighbouring=flipped)
            judged = totals.add(table)
            totals.judged.keep(judged.take(judged.group["sampler"] >= 0))
            tables.append(table)
            parts.append(columns(judged, noise))
        traces.add(batch.comparisons, parts)
        if highlights:
            highlights.add(batch.comparisons, tables)


def _with_usual_logits(batch: Batch) -> Iterator[Table]:
    for _, span in batch.runs(0, len(batch.rows)):
        table = batch.rows.take(span)
        yield dataclasses.replace(table, max_logit=torch.full_like(table.sampler, USUAL_LOGIT))


def _require_fit(comparison: Comparison, model: ShardedModel, name: str | None) -> None:
    validate(comparison.stated.edits, model.vocab_size)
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
