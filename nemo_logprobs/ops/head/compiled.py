"""The head under torch.compile: the same passes, inside two operators that the compiler sees as opaque.

An operator takes only tensors and numbers, and its results' shapes can't depend on the data. So the strategy
is chosen by the number of rows, scored or not, and what forward saves is padded to the most that it can be.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from ...kernels.divergence import KINDS
from ...kernels.keys import FORMATS
from ...kernels.pages import row_stride
from ...kernels.state import Plan, Settings, Upstream
from ..call import Call, Head, Teacher
from .backward import Backward
from .forward import Forward, Saved, unit_of
from .function import scorer_for
from .listed import Listed
from .schedule import Schedule, Strategy, choose, for_shapes, without_ignored_rows
from .scorer import PerOutput, Scorer

# The operators wait for the device where that saves work, so the compiler's CUDA graphs must avoid them.
TAGS = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


class _Options(NamedTuple):
    """A call's integers. -1 is None."""

    vocab_start: int
    vocab_size: int
    max_scratch_bytes: int
    reduce_hidden_grad: int
    float32_logits: int
    teacher_float32_logits: int
    kind: int
    returns_unfiltered: int
    returns_logsumexp: int
    needs_hidden: int
    needs_weight: int
    needs_bias: int


def score_compiled(call: Call, needed: tuple[bool, ...], noise: Tensor | None) -> PerOutput:
    head, teacher = call.heads[0], call.heads[-1]
    options = [
        call.shard.start,
        call.vocab_size or -1,
        head.max_scratch_bytes or -1,
        int(head.reduce_hidden_grad),
        int(head.logits_dtype is not None),
        int(teacher.logits_dtype is not None),
        -1 if call.teacher is None else KINDS.index(call.teacher.kind),
        int(call.returns_unfiltered),
        int(call.returns_logsumexp),
        *(int(each) for each in needed),
    ]
    optional = head.softcap, head.logit_scale, head.sample_grad_below, teacher.softcap, teacher.logit_scale
    *settings, table = call.settings
    numbers = [*settings, *(each or 0.0 for each in optional)]
    numbers.append(0.0 if call.teacher is None else call.teacher.beta)
    teachers = (None, None, None) if call.teacher is None else teacher.tensors()
    tensors = *head.tensors(), *teachers, call.targets, call.ids, table
    group = "" if call.group is None else call.group.group_name
    found = iter(forward_op(*tensors, options, numbers, list(call.plan), group, call.backend or "", noise))
    return [next(found) if is_there else None for is_there in _outputs_of(call)]


def _outputs_of(call: Call) -> list[bool]:
    return call.returned if call.teacher is None and call.ids is None else [True]


def _call(arguments: Sequence[Any]) -> tuple[Call, tuple[bool, ...]]:
    """The reverse of `score_compiled`: the call, and which of its head's tensors need a gradient."""
    targets, ids, table, integers, numbers, plan, group, backend = arguments[6:]
    options = _Options(*integers)
    softcap, scale, below, teacher_softcap, teacher_scale = (each or None for each in numbers[4:-1])
    budget = None if options.max_scratch_bytes < 0 else options.max_scratch_bytes

    def head_of(
        tensors: Sequence[Tensor], cap: Any, logit_scale: Any, is_float32: int
    ) -> tuple[Head, Tensor]:
        dtype = torch.float32 if is_float32 else None
        hidden, weight, bias = tensors
        head = Head(
            hidden, weight, bias, cap, budget, bool(options.reduce_hidden_grad), logit_scale, dtype, below
        )
        one = head.weight.new_empty((), dtype=head.dtype)
        return head, one.expand(*head.hidden.shape[:-1], head.weight.shape[0])

    head, logits = head_of(arguments[:3], softcap, scale, options.float32_logits)
    teacher = None
    if options.kind >= 0:
        other, its_logits = head_of(
            arguments[3:6], teacher_softcap, teacher_scale, options.teacher_float32_logits
        )
        teacher = Teacher(its_logits, other, KINDS[options.kind], numbers[-1])
    call = Call(
        logits=logits,
        targets=targets,
        settings=Settings._make([*numbers[:4], table]),
        plan=Plan(*plan),
        group=distributed_c10d._resolve_process_group(group) if group else None,
        vocab_start=options.vocab_start,
        vocab_size=None if options.vocab_size < 0 else options.vocab_size,
        backend=backend or None,
        ids=ids,
        head=head,
        teacher=teacher,
        returns_unfiltered=bool(options.returns_unfiltered),
        returns_logsumexp=bool(options.returns_logsumexp),
    )
    return without_ignored_rows(call), tuple(map(bool, options[-3:]))


class _Padded(NamedTuple):
    """A `Saved` with room for every row and for the longest lists."""

    state: list[Tensor]
    broken: Tensor
    is_listed: Tensor  # for each scored row, whether its chunk is
    logits: Tensor | None
    products: list[Tensor]
    listed: Listed | None
    samples: Listed | None

    def saved(self, call: Call, scorer: Scorer, schedule: Schedule, row_indices: Tensor) -> Saved:
        """Views of the scored rows."""
        rows, terms = len(row_indices), scorer.terms(is_listed=False)
        logits = None
        if self.logits is not None and schedule.strategy.keeps:
            logits = self.logits[:rows, : call.shard.columns]
        products = {term: table[:rows] for term, table in zip(terms, self.products, strict=False)}
        state, unit = [table[:rows] for table in self.state], unit_of(call, schedule, row_indices)
        return Saved(row_indices, state, self.broken, logits, unit, products, self.listed, self.samples)


def _new_padded(call: Call, scorer: Scorer, needed: tuple[bool, ...], device: torch.device) -> _Padded:
    head, rows, columns = call.heads[0], call.targets.shape[0], call.shard.columns
    schedule = for_shapes(call, scorer, needed, rows, call.even_width, static=True)
    strategy, terms = schedule.strategy, len(scorer.terms(is_listed=False))

    def new_list(slots: int, dtypes: list[torch.dtype]) -> Listed:
        row, column = (torch.full((slots,), fill, dtype=torch.int32, device=device) for fill in (0, -1))
        return Listed(row, column, *(torch.zeros(slots, dtype=dtype, device=device) for dtype in dtypes))

    logits, products, listed, samples = None, [], None, None
    if strategy.keeps:
        logits = torch.empty((rows, row_stride(columns)), dtype=head.dtype, device=device)
    if strategy is Strategy.MULTIPLY:
        shape = rows, head.weight.shape[1]
        products = [torch.zeros(shape, dtype=head.weight.dtype, device=device) for _ in range(terms)]
    if any(needed) and call.plan.filters and call.ids is None:
        listed = new_list(rows * (schedule.room + 1), [each.dtype for each in call.heads])
    if strategy is Strategy.SAMPLE:
        samples = new_list(rows * schedule.samples * terms, [FORMATS[head.dtype].compute])
    state = list(scorer.new_state(call, rows)) if any(needed) else []
    broken, is_listed = (torch.zeros(rows, dtype=torch.bool, device=device) for _ in range(2))
    return _Padded(state, broken, is_listed, logits, products, listed, samples)


def _tensors_in(record: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(record) if leaf is not None]


@torch.library.custom_op("nemo_logprobs::head_forward", mutates_args=(), **TAGS)  # type: ignore[call-overload]
def forward_op(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_hidden: Tensor | None,
    teacher_weight: Tensor | None,
    teacher_bias: Tensor | None,
    targets: Tensor,
    ids: Tensor | None,
    table: Tensor | None,
    options: Sequence[int],
    numbers: Sequence[float],
    plan: Sequence[bool],
    group: str,
    backend: str,
    noise: Tensor | None,
) -> list[Tensor]:
    """The outputs that were asked for, and then what backward needs."""
    heads = hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias
    call, needed = _call((*heads, targets, ids, table, options, numbers, plan, group, backend))
    scorer = scorer_for(call)
    schedule, row_indices = choose(call, scorer, needed, static=True)
    padded = _new_padded(call, scorer, needed, weight.device)
    saved = padded.saved(call, scorer, schedule, row_indices)
    with torch.autocast(weight.device.type, enabled=False):
        outputs, saved, schedule, _ = Forward(call, scorer, schedule, saved, noise).run()

    padded.broken.copy_(saved.broken)
    for chunk in schedule.chunks:
        padded.is_listed[chunk.span].fill_(chunk.is_listed)
    for room, found in ((padded.listed, saved.listed), (padded.samples, saved.samples)):
        for whole, part in zip(_tensors_in(room), _tensors_in(found), strict=False):
            whole[: len(part)] = part
    return _tensors_in([list(outputs), padded])


@torch.library.custom_op("nemo_logprobs::head_backward", mutates_args=(), **TAGS)  # type: ignore[call-overload]
def backward_op(
    tensors: Sequence[Tensor | None],
    options: Sequence[int],
    numbers: Sequence[float],
    plan: Sequence[bool],
    group: str,
    backend: str,
    from_forward: Sequence[Tensor],
    upstream: Sequence[Tensor | None],
) -> list[Tensor]:
    """The gradients that are needed. `tensors` are the forward operator's first nine arguments."""
    call, needed = _call((*tensors, options, numbers, plan, group, backend))
    scorer, given = scorer_for(call), iter(from_forward)
    padded = tree_map_only(
        Tensor, lambda _: next(given), _new_padded(call, scorer, needed, torch.device("meta"))
    )
    schedule, row_indices = choose(call, scorer, needed, static=True)
    saved = padded.saved(call, scorer, schedule, row_indices)

    may_be_broken = True
    if schedule.may_wait:
        lists = [each for each in (saved.listed, saved.samples) if each is not None]
        flags = [padded.broken.any(), *(padded.is_listed[chunk.span.start] for chunk in schedule.chunks)]
        found = iter(torch.stack([*flags, *(each.count() for each in lists)]).tolist())
        may_be_broken = bool(next(found))
        chunks = [chunk._replace(is_listed=bool(next(found))) for chunk in schedule.chunks]
        listed, samples = (each and each.compact(next(found)) for each in (saved.listed, saved.samples))
        schedule, saved = schedule._replace(chunks=chunks), saved._replace(listed=listed, samples=samples)
    if not any(chunk.is_listed for chunk in schedule.chunks):
        saved = saved._replace(listed=None)
    if saved.logits is not None and any(scorer.terms(chunk.is_listed) for chunk in schedule.chunks):
        saved = saved._replace(logits=padded.logits.clone()[: len(row_indices), : call.shard.columns])

    with torch.autocast(row_indices.device.type, enabled=False):
        return _tensors_in(
            Backward(call.heads, None, scorer, schedule, saved, upstream, needed).run(may_be_broken)
        )


@forward_op.register_fake
def _(*arguments: Any) -> list[Tensor]:
    call, needed = _call(arguments[:-1])
    scorer = scorer_for(call)
    return _tensors_in(
        [list(scorer.new_outputs(call)), _new_padded(call, scorer, needed, call.targets.device)]
    )


@backward_op.register_fake
def _(tensors: Sequence[Tensor], options: Sequence[int], *_: Any) -> list[Tensor]:
    return [
        each.new_empty(each.shape)
        for each, is_needed in zip(tensors, options[-3:], strict=False)
        if is_needed
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    call, ctx.needed = _call(inputs[:-1])
    ctx.outputs, ctx.constants = _outputs_of(call), inputs[9:-1]
    from_forward = output[sum(ctx.outputs) :]
    ctx.save_for_backward(*inputs[:9], *from_forward)
    ctx.mark_non_differentiable(*from_forward)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    given, saved = iter(grads), list(ctx.saved_tensors)
    upstream = [next(given) if is_there else None for is_there in ctx.outputs][: len(Upstream._fields)]
    found = iter(backward_op(saved[:9], *ctx.constants, saved[9:], upstream))
    return *(next(found) if is_needed else None for is_needed in ctx.needed), *[None] * 12


forward_op.register_autograd(_differentiate, setup_context=_save)
