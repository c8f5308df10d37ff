"""Run experiments on all the ranks. The first decides, and sends each step to the others."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..inputs.plan import CheckPlan, Comparison
from ..scoring.batches import collate
from ..scoring.noise import Noise
from ..scoring.passes import scored, sketches
from ..scoring.table import SIDES, Table, cat
from ..scoring.traces import Scores, Trace, columns
from .variants import Variant, applied

if TYPE_CHECKING:
    from ..scoring.model import ShardedModel

Job = tuple[Comparison, Variant]

_SKETCHED = 256  # the last tokens of a rollout


class Lab:
    """The first rank calls its methods inside `leading`, while the others are in `follow`."""

    def __init__(self, plan: CheckPlan, model: ShardedModel, noise: Noise) -> None:
        self.plan, self.model, self.noise = plan, model, noise
        self.config = model.model.config.get_text_config()
        self.has_experts = isinstance(getattr(self.config, "num_experts_per_tok", None), int)
        # A model in a finer dtype than the file's has no rounding of that size to measure.
        self.measures_rounding = not noise.exact and model.dtype == getattr(torch, noise.dtype)
        self._group = model.place["group"]
        self._in_step = False
        self._known: dict[tuple[object, ...], tuple[Scores, list[Tensor]] | None] = {}  # the sides share them

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        try:
            yield
        finally:
            if not self._in_step:  # a step that fails does so on every rank, and then none is listening
                self._broadcast(None)

    def follow(self) -> None:
        while step := self._broadcast(None):
            getattr(self, step[0])(*step[1:])

    def rescore(
        self, side: str, traces: Sequence[Trace], variant: Variant, checkpoint: str | None = None
    ) -> list[Trace] | None:
        """The traces under a variant, or another checkpoint. None if the model cannot be run that way."""
        results = self._results([(trace.one, variant) for trace in traces], checkpoint)
        return None if None in results else [scores.trace(side) for scores, _ in results]

    def margins(self, trace: Trace) -> Tensor | None:
        """[routers, positions], or None if no router was seen to choose."""
        (result,) = self._results([(trace.one, Variant(swaps=()))], None)
        return torch.stack(result[1]).nan_to_num(torch.inf) if result and result[1] else None

    def sketched(self, traces: Sequence[Trace]) -> Table:
        """The rows of these rollouts, ready for `diagnose`."""
        return self._on_all_ranks("_sketch", [trace.one for trace in traces])

    def _results(self, jobs: list[Job], checkpoint: str | None) -> list[Any]:
        keys = [(one.rollout, len(one.ids), variant, checkpoint) for one, variant in jobs]
        if new := {key: job for key, job in zip(keys, jobs, strict=True) if key not in self._known}:
            results = self._on_all_ranks("_run", list(new.values()), checkpoint)
            self._known.update(zip(new, results, strict=True))
        return [self._known[key] for key in keys]

    def _on_all_ranks(self, method: str, *args: Any) -> Any:
        self._broadcast((method, *args))
        self._in_step = True
        result = getattr(self, method)(*args)
        self._in_step = False
        return result

    def _broadcast(self, step: Any) -> Any:
        box = [step]
        if self._group is not None:
            dist.broadcast_object_list(box, group=self._group, group_src=0)
        return box[0]

    def _run(self, jobs: list[Job], checkpoint: str | None) -> list[tuple[Scores, list[Tensor]] | None]:
        with self.model.other(checkpoint) if checkpoint else contextlib.nullcontext(self.model) as model:
            return [self._score(model, *job) for job in jobs]

    def _score(self, model: ShardedModel, one: Comparison, variant: Variant) -> Any:
        batch = collate([one], model.device)
        ids, wanted = variant.inputs(batch.ids[:, :-1], batch.wanted)
        # One rank may fail alone, as when it runs out of memory, and must not go on as if they all had.
        tolerated = Exception if self._group is None else (TypeError, IndexError, NotImplementedError)
        try:
            with applied(variant, model.model, model.head, ids.shape[1]) as margins:
                parts = [
                    columns(table, self.noise) for _, table in scored(batch, model, self.noise, (ids, wanted))
                ]
        except tolerated as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            self.plan.note(f"An experiment failed, and is left out: {type(error).__name__}: {cause:.200}.")
            return None
        values = torch.cat(parts, 1)
        return None if values.isnan().any() else (Scores(one, self.noise, values.tolist()), margins)

    def _sketch(self, comparisons: list[Comparison]) -> Table:
        tables: list[Table] = []
        for one in comparisons:
            for rows, table in scored(collate([one], self.model.device), self.model, self.noise):
                table = dataclasses.replace(table, group=dict.fromkeys(SIDES, 2 * table.label))
                tables += sketches(
                    rows, table, table.index >= one.compared[-_SKETCHED:][0] - one.prompt_length
                )
        return cat(tables)
