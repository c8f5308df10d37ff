"""From one rank's arguments to a `Call`, without reading a tensor or asking another rank."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed.dtensor import Layout, broadcasts, is_dtensor
from ..distributed.exchange import MustMatch, report_failure
from ..distributed.shard import checked_group, lay_out, require_supported_size
from ..kernels import BACKENDS
from ..kernels.state import NO_TARGET, Plan, Settings
from ..ops.call import Call, Head
from ..sampling import FLAGS, MAX_VOCAB, OFF, Sampling, checked_setting
from .head import gather_head, local_head, stand_in_logits, validate_head
from .validation import (
    checked_ids,
    describe,
    is_dense,
    require_choice,
    require_local,
    require_logits,
    whole_number,
)

KIND = "vocabulary"  # of the group, in errors
_CACHEABLE = frozenset({bool, int, float, str, type(None)})


class Asked(NamedTuple):
    """What `token_logprobs` is to return. The defaults are those of the other operations."""

    outside: str = "-inf"
    entropy: bool = False
    unfiltered: bool = False
    token_rank: bool = False
    logsumexp: bool = False


NOTHING_MORE = Asked()


class Options(NamedTuple):
    """The keywords that every operation takes."""

    group: dist.ProcessGroup | None = None
    vocab_start: int | None = None
    vocab_size: int | None = None
    check: bool = True
    backend: str | None = None

    def can_trace(self, source: Tensor | Head) -> bool:
        """Whether torch.compile could trace the call. If not, it runs eagerly, in a graph break."""
        if self.check is not False:  # the checks read values on the host
            return False
        if not isinstance(source, Head):
            return True
        return not is_dtensor(source.weight) and (self.group is None or self.vocab_size is not None)


class Checks(report_failure):
    """The block in which an operation checks its arguments. With `check`, an error raises on every rank.

    Inside it, take every DTensor's `local_rows` before `new_call`. Those are collectives, and no rank may
    miss one by raising first. An `Exchange` must follow the block.
    """

    def __init__(self, operation: str, source: Tensor | Head, options: Options) -> None:
        if options.check not in (True, False):
            raise ValueError(f"check is {options.check!r}. It must be True or False.")
        self.options, self.has_targets = options, False
        self.head = source if isinstance(source, Head) else None
        logits: Any = stand_in_logits(source) if isinstance(source, Head) else source
        self.layout = Layout(logits) if is_dtensor(logits) else None
        self.vocabulary_group = vocabulary_group(options.group, self.layout)
        self.must_match: MustMatch = {"operation": operation if self.head is None else f"linear_{operation}"}
        super().__init__(self.vocabulary_group if options.check else None, KIND, logits)

    def local_rows(self, name: str, value: Any) -> Any:
        """This rank's rows of a DTensor. Any other value is taken to be local already."""
        if self.layout is None:
            return value
        try:
            return self.layout.local_rows(name, value)
        except ValueError:
            if self.head is not None:  # If it is bad too, raise its error: the rows' shape came from it.
                validate_head(self.head)
            raise

    def like_rows(self, local: Tensor, given: Any) -> Tensor:
        """The reverse, for a result: a DTensor if the `given` argument was one."""
        return self.layout.like_targets(local, given) if self.layout and is_dtensor(given) else local

    def new_call(self, sampling: Sampling, targets: Tensor | None = None, asked: Asked | None = None) -> Call:
        """From the arguments that the operations share."""
        if asked is None:  # torch 2.7 can't trace a NamedTuple as a method's default
            asked = NOTHING_MORE
        logits, head, layout, options = self.logits, self.head, self.layout, self.options
        if layout is not None:
            head = None if head is None else gather_head(head, layout)
            logits, targets = logits.to_local(), self.local_rows("targets", targets)
            if isinstance(sampling, Sampling):
                local = {name: self.local_rows(name, getattr(sampling, name)) for name in OFF}
                sampling = dataclasses.replace(sampling, **local)
        if head is not None:
            head = local_head(head, layout)
        require_logits("logits", logits)
        require_choice("backend", options.backend, (None, *BACKENDS))
        start, size = self._place(logits.shape[-1])
        plan, settings = checked_plan(sampling, asked, size, logits)

        self.has_targets = targets is not None
        if targets is None:
            targets = logits.new_full((math.prod(logits.shape[:-1]),), NO_TARGET, dtype=torch.int64)
        else:
            targets = checked_ids("targets", targets, logits, several=False).flatten()
        call = Call(
            logits, targets, settings, plan, self.vocabulary_group, start, size, options.backend, head=head
        )
        call.returns_unfiltered, call.returns_logsumexp = bool(asked.unfiltered), bool(asked.logsumexp)
        return call

    def _place(self, width: int) -> tuple[int | None, int | None]:
        """This rank's first id and the vocabulary's size. For plain shards, the exchange fills in a None."""
        start = whole_number("vocab_start", self.options.vocab_start, 0)
        size = whole_number("vocab_size", self.options.vocab_size, 1)
        if self.layout is not None:
            _require_own_layout(self.options.group, start, self.layout)
            return self.layout.start, lay_out([self.logits.shape[-1]], None, size)[1]
        if self.vocabulary_group is not None:
            return start, size
        size = width if size is None else size
        if start or size > width:  # This raises. It also sorts, which can't be traced with dynamic shapes.
            lay_out([width], [start or 0], size)
        require_supported_size(size)
        return 0, size


def vocabulary_group(group: Any, layout: Layout | None) -> dist.ProcessGroup | None:
    """The ranks that share the vocabulary, if there are several."""
    return checked_group("group", group, "tp") if layout is None else layout.group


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


def checked_plan(
    sampling: Sampling, asked: Asked, vocab_size: int | None, logits: Tensor
) -> tuple[Plan, Settings]:
    if not isinstance(sampling, Sampling):
        raise ValueError(f"sampling is {describe(sampling)}. Pass a Sampling, such as Sampling(top_p=0.9).")
    numbers = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
    flags = sampling.keep_top_k_ties, sampling.keep_top_p_ties, sampling.min_p_last, sampling.top_p_first
    key = vocab_size, *numbers, *flags, *asked  # flat, so that the cache can tell 1 from True
    is_cacheable = not torch.compiler.is_compiling() and _CACHEABLE.issuperset(map(type, key))
    plan, values, settings = _cached_plan(*key) if is_cacheable else _plan(*key)
    return plan, _table(values, logits) if settings is None else settings


def _plan(vocab_size: int | None, *fields: Any) -> tuple[Plan, dict[str, float | Tensor], Settings | None]:
    """The plan, the four numbers, and `Settings` unless one of those is a tensor."""
    given = dict(zip((*OFF, *FLAGS, *Asked._fields), fields, strict=True))
    require_choice("outside", given["outside"], ("include", "-inf"))
    flags = {name: given[name] for name in (*FLAGS, *Asked._fields[1:])}
    for name, flag in flags.items():
        require_choice(name, flag, (False, True))

    values = {name: checked_setting(name, given[name]) for name in OFF}
    is_greedy = not isinstance(values["temperature"], Tensor) and values["temperature"] == 0
    if not isinstance(values["top_k"], Tensor) and values["top_k"] >= (vocab_size or MAX_VOCAB):
        values["top_k"] = 0
    for name in ("top_k", "top_p", "min_p"):
        flags[name] = not is_greedy and (isinstance(values[name], Tensor) or values[name] != OFF[name])
    flags["unfiltered"] = flags.pop("logsumexp") or flags["unfiltered"]  # the same sums give both
    flags["min_p_last"] |= flags["top_p_first"]  # top-p then measures the mass before min-p too
    flags["include_outside"] = given["outside"] == "include"
    plan = Plan(**{name: bool(flag) for name, flag in flags.items()})

    if any(isinstance(value, Tensor) for value in values.values()):
        return plan, values, None
    temperature, top_k, top_p, min_p = map(float, values.values())
    return plan, values, Settings(temperature, top_k, top_p, min_p)


_cached_plan = functools.lru_cache(maxsize=256, typed=True)(_plan)


def _table(values: dict[str, float | Tensor], logits: Tensor) -> Settings:
    rows = logits.shape[:-1]
    table = logits.new_empty((*rows, len(values)), dtype=torch.float64)
    for column, (name, value) in enumerate(values.items()):
        if isinstance(value, Tensor):
            require_local(name, value)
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
