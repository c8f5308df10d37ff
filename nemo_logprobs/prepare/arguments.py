"""One rank's arguments, validated as far as they can be without reading a tensor or asking another rank."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed.dtensor import Layout, is_dtensor
from ..distributed.exchange import MustMatch, report_failure
from ..distributed.shard import checked_group, lay_out, require_supported_size
from ..kernels import BACKENDS
from ..kernels.state import NO_TARGET
from ..ops.call import Call, Head
from ..sampling import OFF, Sampling
from .head import gather_head, local_head, meta_logits, validate_head
from .plan import Asked, checked_plan
from .rows import checked_ids
from .validation import require_choice, require_logits, whole_number

KIND = "vocabulary"  # of the group, in errors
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
        logits: Any = meta_logits(source) if isinstance(source, Head) else source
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
