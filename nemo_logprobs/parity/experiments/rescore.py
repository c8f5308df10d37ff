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
from ..scoring.batches import Batch, batches, collate
from ..scoring.noise import Noise
from ..scoring.passes import logit_chunks, scored, sketches
from ..scoring.table import SIDES, Table, cat
from ..scoring.traces import ScoredRollout, Trace, columns
from .variants import Switch, Variant, applied

if TYPE_CHECKING:
    from ..scoring.model import ShardedModel

Result = tuple[ScoredRollout, list[Tensor]] | None  # with the routers' margins; None if the pass failed

_SKETCHED = 256  # the last tokens of a rollout


class Rescorer:
    """The first rank calls its methods inside `leading`, while the others are in `follow`."""

    def __init__(self, plan: CheckPlan, model: ShardedModel, noise: Noise) -> None:
        self.plan, self.model, self.noise = plan, model, noise
        self.config = model.model.config.get_text_config()
        self.has_experts = isinstance(getattr(self.config, "num_experts_per_tok", None), int)
        self.is_rotary = bool(getattr(self.config, "rope_parameters", None))
        # A model in a finer dtype than the file's has no rounding of that size to measure.
        self.measures_rounding = not noise.is_float32 and model.dtype == getattr(torch, noise.dtype)
        self._group = model.place["group"]
        self._in_step = False
        self._known: dict[tuple[int, int, Variant], Result] = {}  # the sides share them
        self._loaded = contextlib.ExitStack()  # holds the one other checkpoint that is in memory
        self._other: tuple[str, ShardedModel] | None = None

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        try:
            with self._loaded:
                yield
        finally:
            if not self._in_step:  # a step that fails does so on every rank, and then none is listening
                self._broadcast(None)

    def follow(self) -> None:
        with self._loaded:
            while step := self._broadcast(None):
                getattr(self, step[0])(*step[1:])

    def rescore(self, side: str, traces: Sequence[Trace], variant: Variant) -> list[Trace] | None:
        """The traces under a variant. None if the model cannot be run that way."""
        results = self._results([trace.one for trace in traces], variant)
        return None if None in results else [scores.trace(side) for scores, _ in results]

    def margins(self, trace: Trace) -> Tensor | None:
        """[routers, positions], or None if no router was seen to choose."""
        (result,) = self._results([trace.one], Variant(swaps=()))
        return torch.stack(result[1]).nan_to_num(torch.inf) if result and result[1] else None

    def sketched(self, traces: Sequence[Trace]) -> Table:
        """The rows of these rollouts, ready for `fit_settings`."""
        return self._on_all_ranks("_sketch", [trace.one for trace in traces]).judged()

    def _results(self, comparisons: list[Comparison], variant: Variant) -> list[Any]:
        keys = [(one.rollout, len(one.ids), variant) for one in comparisons]
        new = {key: one for key, one in zip(keys, comparisons, strict=True) if key not in self._known}
        if new:
            results = self._on_all_ranks("_run", list(new.values()), variant)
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

    def _run(self, comparisons: list[Comparison], variant: Variant) -> list[Result]:
        model = self._checkpoint(variant.checkpoint) if variant.checkpoint else self.model
        if variant.suits_a_batch:
            passes = batches(comparisons, model.device)
        else:
            passes = (collate([one], model.device) for one in comparisons)
        results: dict[int, Result] = {}
        for batch in passes:
            results |= zip(map(id, batch.comparisons), self._score(model, batch, variant), strict=True)
        return [results[id(one)] for one in comparisons]

    def _checkpoint(self, name: str) -> ShardedModel:
        if self._other is None or self._other[0] != name:
            self._loaded.close()
            self._other = name, self._loaded.enter_context(self.model.other(name))
        return self._other[1]

    def _score(self, model: ShardedModel, batch: Batch, variant: Variant) -> list[Result]:
        ids, wanted = variant.inputs(batch.ids[:, :-1], batch.wanted)
        # One rank may fail alone, as when it runs out of memory, and must not go on as if they all had.
        tolerated = Exception if self._group is None else (TypeError, IndexError, NotImplementedError)
        try:
            with applied(variant, model.model, model.head, ids.shape[1]) as margins:
                if variant.switch:
                    chunks = self._across(variant.switch, model, ids, wanted)
                else:
                    chunks = logit_chunks(model, ids, wanted)
                parts = [columns(table, self.noise) for _, table in scored(batch, model, self.noise, chunks)]
        except tolerated as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            self.plan.note(f"An experiment failed, and is left out: {type(error).__name__}: {cause:.200}.")
            return [None] * len(batch.comparisons)
        each = torch.cat(parts, 1).split([len(one.compared) for one in batch.comparisons], 1)
        return [
            None if values.isnan().any() else (ScoredRollout(one, self.noise, values.tolist()), margins)
            for one, values in zip(batch.comparisons, each, strict=True)
        ]

    def _across(self, switch: Switch, other: ShardedModel, ids: Tensor, wanted: Tensor) -> Iterator[Tensor]:
        """One rollout's logits, from one set of weights up to the switch, and from the second after it."""
        first, second = (other, self.model) if switch.other_first else (self.model, other)
        at = switch.position
        cache: dict[str, Any] | None = {} if switch.keeps_cache else None
        yield from logit_chunks(first, ids[:, :at], wanted[:, :at], cache)
        if switch.keeps_cache:
            yield from logit_chunks(second, ids[:, at:], wanted[:, at:], cache)
        else:
            later = torch.arange(ids.shape[1], device=wanted.device) >= at
            yield from logit_chunks(second, ids, wanted & later)

    def _sketch(self, comparisons: list[Comparison]) -> Table:
        tables: list[Table] = []
        for one in comparisons:
            for rows, table in scored(collate([one], self.model.device), self.model, self.noise):
                table = dataclasses.replace(table, group=dict.fromkeys(SIDES, 2 * table.label))
                tables += sketches(
                    rows, table, table.index >= one.compared[-_SKETCHED:][0] - one.prompt_length
                )
        return cat(tables)
