"""One rank's arguments, validated as far as they can be without reading a tensor or asking another rank."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed.dtensor import Layout, broadcasts, is_dtensor
from ..distributed.shard import checked_group, lay_out, require_supported_size
from ..edits import Editing
from ..kept import KeptSets
from ..kernels import BACKENDS
from ..kernels.state import NO_TARGET, Plan, Settings
from ..ops.autograd import is_plain, may_overwrite
from ..ops.call import Call, Head, Teacher
from ..sampling import FLAGS, IGNORE_INDEX, MAX_VOCAB, OFF, Sampling, checked_setting, is_integer
from .head import gather_head, local_head
from .teacher import gather_teacher, local_teacher, require_mask
from .validation import describe, is_dense, require_choice, require_logits, whole_number

_CACHEABLE = frozenset({bool, int, float, str, type(None)})


class BatchChecks(Protocol):
    """Checks of a batch's values that are put off, so that they share the opening exchange's one wait."""

    bounds: Tensor | None  # cu_seqlens, which is copied to the host for `verify_bounds`
    suspects: list[Tensor]  # masks of bad values. If any is True, `verify` raises

    def verify(self) -> None: ...
    def verify_bounds(self, bounds: list[int]) -> None: ...


class Arguments(NamedTuple):
    """A call as the user made it."""

    operation: str
    logits: Any
    targets: Any
    sampling: Any
    group: Any = None
    vocab_start: Any = None
    vocab_size: Any = None
    backend: Any = None
    outside: Any = "-inf"
    entropy: Any = False
    unfiltered: Any = False
    kept: Any = None
    token_rank: Any = False
    inplace_backward: Any = False
    ids: Any = None  # of gather_logprobs
    n: Any = None  # of top_logprobs
    head: Head | None = None  # of linear_token_logprobs, whose `logits` are then `meta_logits(head)`
    edits: Editing | None = None
    rows: BatchChecks | None = None  # of the batch that the targets came from
    facts: dict[str, Any] | None = None  # what else the ranks must agree on
    logsumexp: Any = False
    teacher: Teacher | None = None  # of a divergence,
    mask: Any = None  # and which of its rows to score


def vocabulary_group(group: Any, layout: Layout | None) -> dist.ProcessGroup | None:
    """The ranks that share the vocabulary, if there are several."""
    return checked_group("group", group, "tp") if layout is None else layout.group


def parse(given: Arguments, layout: Layout | None, group: dist.ProcessGroup | None) -> Call:
    logits, targets, ids, sampling = given.logits, given.targets, given.ids, given.sampling
    # DTensors are redistributed before anything can raise, since no rank may miss those collectives.
    head = None if given.head is None else gather_head(given.head, layout)
    teacher, mask = None if given.teacher is None else gather_teacher(given.teacher), given.mask
    try:
        if layout is not None:
            logits, targets = logits.to_local(), layout.local_rows("targets", targets)
            ids, mask = layout.local_rows("ids", ids), layout.local_rows("mask", mask)
            if isinstance(sampling, Sampling):
                local = {name: layout.local_rows(name, getattr(sampling, name)) for name in OFF}
                sampling = dataclasses.replace(sampling, **local)
    finally:  # If the head is bad too, raise its error: the logits' shape came from it.
        head = None if head is None else local_head(head, layout)

    require_logits("logits", logits)
    if teacher is not None:
        teacher = local_teacher(teacher, given.logits, layout)
    if not isinstance(sampling, Sampling):
        raise ValueError(f"sampling is {describe(sampling)}. Pass a Sampling, such as Sampling(top_p=0.9).")
    require_choice("backend", given.backend, (None, *BACKENDS))
    require_choice("inplace_backward", given.inplace_backward, (False, True))
    inplace = bool(given.inplace_backward) and head is None
    if inplace and (not is_plain(logits) or logits.is_neg() or _may_overlap(logits)):
        raise ValueError(
            f"The logits ({type(logits).__name__}, strides {logits.stride()}) don't own memory for each "
            "element, so they can't hold their gradient. Pass inplace_backward=False, or clone them."
        )

    start = whole_number("vocab_start", given.vocab_start, 0)
    size = whole_number("vocab_size", given.vocab_size, 1)
    if layout is not None:
        _require_own_layout(given.group, start, layout)
        start, size = layout.start, lay_out([given.logits.shape[-1]], None, size)[1]
    elif group is None and not start and size is None:
        start, size = 0, logits.shape[-1]
        require_supported_size(size)
    elif group is None:
        start, size = 0, lay_out([logits.shape[-1]], [start or 0], size)[1]

    key: tuple[Any, ...] = (given.outside, given.entropy, given.unfiltered, given.token_rank)
    key += (given.logsumexp, size)
    key += (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
    key += (sampling.keep_top_k_ties, sampling.keep_top_p_ties, sampling.min_p_last, sampling.top_p_first)
    cacheable = not torch.compiler.is_compiling() and _CACHEABLE.issuperset(map(type, key))
    plan, values, settings = (_cached_plan if cacheable else _plan)(*key)
    targets = _targets(targets, logits, required=given.operation.endswith("token_logprobs"))
    if mask is not None:
        require_mask(mask, logits)
        targets = targets.where(mask.flatten(), IGNORE_INDEX)
    if given.operation.endswith("gather_logprobs"):
        ids = _ids("ids", ids, logits, several=True).view(len(targets), given.ids.shape[-1])
        targets = targets.masked_fill((ids == IGNORE_INDEX).all(1), IGNORE_INDEX)
    return Call(
        logits=logits,
        targets=targets,
        settings=_table(values, logits) if settings is None else settings,
        plan=plan,
        group=group,
        vocab_start=start,
        vocab_size=size,
        backend=given.backend,
        inplace_backward=inplace and may_overwrite(given.logits, logits),
        kept=None if given.kept is None else _kept(given.kept, logits, layout),
        ids=ids,
        n=_top_count(given.n) if given.operation == "top_logprobs" else None,
        head=head,
        edits=given.edits,
        teacher=teacher,
        returns_unfiltered=bool(given.unfiltered),
        returns_logsumexp=bool(given.logsumexp),
    )


def _plan(
    outside: Any,
    entropy: Any,
    unfiltered: Any,
    token_rank: Any,
    logsumexp: Any,
    vocab_size: int | None,
    *fields: Any,
) -> tuple[Plan, dict[str, Any], Settings | None]:
    """From a Sampling's `fields`: the plan, the four numbers, and `Settings` unless one is a tensor."""
    flags = dict(zip(FLAGS, fields[len(OFF) :], strict=True))
    flags.update(entropy=entropy, unfiltered=unfiltered, token_rank=token_rank, logsumexp=logsumexp)
    require_choice("outside", outside, ("include", "-inf"))
    for name, flag in flags.items():
        require_choice(name, flag, (False, True))

    values = {name: checked_setting(name, value) for name, value in zip(OFF, fields[: len(OFF)], strict=True)}
    greedy = not isinstance(values["temperature"], Tensor) and values["temperature"] == 0
    if not isinstance(values["top_k"], Tensor) and values["top_k"] >= (vocab_size or MAX_VOCAB):
        values["top_k"] = 0
    for name in ("top_k", "top_p", "min_p"):
        flags[name] = not greedy and (isinstance(values[name], Tensor) or values[name] != OFF[name])
    flags["unfiltered"] = flags.pop("logsumexp") or unfiltered  # the same sums give both
    flags["min_p_last"] |= flags["top_p_first"]  # top-p then measures the mass before min-p too
    plan = Plan(include_outside=outside == "include", **{name: bool(flag) for name, flag in flags.items()})
    if any(isinstance(value, Tensor) for value in values.values()):
        return plan, values, None
    temperature, top_k, top_p, min_p = map(float, values.values())
    return plan, values, Settings(temperature, top_k, top_p, min_p)


_cached_plan = functools.lru_cache(maxsize=256, typed=True)(_plan)


def require_placed(call: Call) -> None:
    """For check=False, where no exchange tells a rank where its shard starts."""
    if call.vocab_start is None:
        raise ValueError(
            "With check=False the ranks don't exchange their widths, so plain shards need vocab_start. "
            "Pass this rank's first id."
        )
    require_supported_size(call.vocab_size or max(call.vocab_start + call.logits.shape[-1], 1))
    require_enough_tokens(call.n, call.vocab_size)


def require_enough_tokens(n: int | None, vocab_size: int | None) -> None:
    if n is not None and vocab_size is not None and n > vocab_size:
        raise ValueError(f"n is {n}, but the vocabulary has {vocab_size} tokens. Ask for at most that many.")


def _targets(targets: Any, logits: Tensor, required: bool) -> Tensor:
    if targets is None and not required:
        return logits.new_full((math.prod(logits.shape[:-1]),), NO_TARGET, dtype=torch.int64)
    return _ids("targets", targets, logits, several=False).flatten()


def _ids(name: str, ids: Any, logits: Tensor, several: bool) -> Tensor:
    """Validated, contiguous int64 ids: one for each row, or `several`."""
    rows = logits.shape[:-1]
    if not isinstance(ids, Tensor) or not is_integer(ids.dtype) or not is_dense(ids):
        raise ValueError(f"{name} is {describe(ids)}. It must be a tensor of integer token ids.")
    _require_plain(name, ids)
    if ids.dim() != len(rows) + several or (ids.shape[:-1] if several else ids.shape) != rows:
        needed = f"({', '.join([*map(str, rows), 'n'])}): n ids" if several else f"{tuple(rows)}: one id"
        raise ValueError(
            f"{name} has the shape {tuple(ids.shape)}, but this rank's logits {tuple(logits.shape)} "
            f"need {needed} for each row. To shift them, use F.pad(ids[:, 1:], (0, 1), value=-100)."
        )
    if ids.device != logits.device:
        raise ValueError(f"{name} is on {ids.device} and logits on {logits.device}. Move the {name}.")
    if type(ids) is not Tensor or ids.dtype != torch.int64:
        ids = ids.to(torch.int64, copy=True)
    return ids.contiguous()


def require_sets(kept: Any) -> None:
    if not isinstance(kept, KeptSets):
        raise ValueError(f"kept is {describe(kept)}. Pass a KeptSets, such as KeptSets.from_lists(lists).")


def _kept(kept: Any, logits: Tensor, layout: Layout | None) -> KeptSets:
    require_sets(kept)
    kept, rows = kept.to(logits.device, non_blocking=not logits.is_cpu), logits.shape[:-1]
    if len(kept) == rows.numel():
        return kept
    if layout is not None and len(kept) == layout.logits.shape[:-1].numel():
        return kept[layout.row_numbers()]
    raise ValueError(
        f"kept has {len(kept):,} sets, but there are {rows.numel():,} rows, of the shape {tuple(rows)}. Give "
        "one set for each target, in row-major order, and an empty one wherever there is none to replay."
    )


def _top_count(n: Any) -> int:
    if isinstance(n, bool) or not isinstance(n, numbers.Integral) or not 0 < int(n) <= MAX_VOCAB:
        raise ValueError(f"n is {n!r}. It must be an integer from 1 to the vocabulary's size.")
    return int(n)


def _table(values: dict[str, float | Tensor], logits: Tensor) -> Settings:
    rows = logits.shape[:-1]
    table = logits.new_empty((*rows, len(values)), dtype=torch.float64)
    for column, (name, value) in enumerate(values.items()):
        if isinstance(value, Tensor):
            _require_plain(name, value)
            if not broadcasts(value.shape, rows):
                raise ValueError(
                    f"{name} has the shape {tuple(value.shape)}, which doesn't broadcast to this rank's "
                    f"rows, {tuple(rows)}. One value for each sequence of [B, S] rows has the shape [B, 1]."
                )
            if not is_dense(value) or (value.is_meta and not logits.is_meta):
                raise ValueError(f"{name} is a sparse, nested or meta tensor. Pass a dense one with data.")
            table[..., column].copy_(value.to(logits.device, non_blocking=not logits.is_cpu))
        else:
            table[..., column].fill_(value)
    return Settings(table=table.view(-1, len(values)))


def _require_own_layout(group: Any, start: int | None, layout: Layout) -> None:
    if group is not None:
        given = vocabulary_group(group, None)
        ranks = [None if g is None else dist.get_process_group_ranks(g) for g in (given, layout.group)]
        if ranks[0] != ranks[1]:
            raise ValueError(
                f"group has the ranks {ranks[0]}, but the DTensor's vocabulary is split over {ranks[1]}. "
                "A DTensor brings its own group: pass none."
            )
    if start is not None and start != layout.start and layout.start < layout.logits.shape[-1]:
        raise ValueError(
            f"vocab_start is {start}, but this rank's shard of the DTensor starts at {layout.start}. "
            "A DTensor knows its own: pass none."
        )


def _require_plain(name: str, tensor: Tensor) -> None:
    if is_dtensor(tensor):
        raise ValueError(
            f"{name} is a DTensor, but the logits are not. Pass this rank's rows, with to_local()."
        )


def _may_overlap(tensor: Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return tensor.numel() > 0
        span += (size - 1) * stride
    return False
