"""The head's autograd Function, behind all three of its operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kept import KeptSets, from_parts
from ...kernels.edits import Processors
from ...result import shaped
from ..autograd import first_order, restore, save
from ..call import Call
from .backward import Backward
from .divergence import DivergenceScorer
from .forward import Forward, new_saved
from .gather import GatherScorer
from .schedule import Strategy, choose, without_ignored_rows
from .scorer import Scorer
from .tokens import TokenScorer


def score_head(call: Call, processors: Processors | None = None) -> list[Any]:
    """The outputs of the call's `Scorer`, shaped like its rows."""
    head = call.head
    assert head is not None
    needed = tuple(
        torch.is_grad_enabled() and each is not None and each.requires_grad for each in head.tensors()
    )
    noise = None
    if head.sample_grad_below is not None:
        # Drawn for every row, with or without a gradient, so that the generator advances alike on every rank
        # and when checkpointing repeats the call.
        noise = torch.rand(call.targets.shape, dtype=torch.float32, device=call.targets.device)

    if torch.compiler.is_compiling():
        from .compiled import score_compiled

        outputs = score_compiled(call, needed, noise)
    else:
        call = without_ignored_rows(call)
        assert call.head is not None
        with torch.autocast(head.weight.device.type, enabled=False):
            outputs = _FusedHead.apply(
                *call.head.tensors(), call, scorer_for(call, processors), needed, noise
            )
    rows = head.hidden.shape[:-1]
    return [None if each is None else shaped(each, (*rows, *each.shape[1:])) for each in outputs]


def scorer_for(call: Call, processors: Processors | None = None) -> Scorer:
    if call.teacher is not None:
        return DivergenceScorer(call)
    return TokenScorer(call, processors) if call.ids is None else GatherScorer(call)


class _FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: Call,
        scorer: Scorer,
        needed: tuple[bool, ...],
        noise: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        schedule, row_indices = choose(call, scorer, needed)
        saved = new_saved(call, scorer, schedule, row_indices)
        outputs, saved, ctx.schedule, ctx.may_be_broken = Forward(call, scorer, schedule, saved, noise).run()
        if schedule.strategy is not Strategy.NO_GRADIENT:
            relists = any(chunk.replayed and scorer.terms(chunk.is_listed) for chunk in ctx.schedule.chunks)
            save(ctx, (call.heads, _savable(call.kept) if relists else None, saved))
        ctx.set_materialize_grads(False)
        ctx.scorer, ctx.logits_are_spent = scorer, False
        return tuple(outputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        heads, sets, saved = restore(ctx, tensors)
        if ctx.logits_are_spent:  # by an earlier backward pass with retain_graph, so this one recomputes them
            saved = saved._replace(logits=None)
        ctx.logits_are_spent = True
        kept, needed = None if sets is None else from_parts(sets), ctx.needs_input_grad[:3]
        with torch.autocast(heads[0].weight.device.type, enabled=False):
            grads = Backward(heads, kept, ctx.scorer, ctx.schedule, saved, upstream, needed).run(
                ctx.may_be_broken
            )
        return *grads, None, None, None, None


def _savable(kept: KeptSets | None) -> tuple[Tensor, ...]:
    """Clones tensors that were made in inference mode, which autograd refuses to save."""
    assert kept is not None
    return tuple(each.clone() if each.is_inference() else each for each in (kept.ids, kept.offsets))
