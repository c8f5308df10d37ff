"""What the head needs to know about an operation: how it scores rows, and the gradient in their logits."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ... import kernels
from ...kept import KeptSets
from ...kernels.contract import Kernels
from ..call import Call
from .listed import Listed
from .projection import Logits

PerRow = Sequence[Tensor]
"""Tensors whose first dimension is the rows."""

PerOutput = Sequence[Tensor | None]
"""The same for each output of an operation, or for its gradient. None is an absent one, or zeros."""


class Scored(NamedTuple):
    """A chunk's results."""

    outputs: PerOutput
    state: PerRow  # what backward needs of every row
    listed: Listed | None = None  # the kept tokens' logits, if those are few
    overflowed: Tensor | None = None  # a bool on the device, if the list's length was a guess


class Rows(NamedTuple):
    """Some rows that have been scored."""

    indices: Tensor  # among the call's rows
    logits: Sequence[Logits]  # the head's, then any teacher's
    state: PerRow
    kept: KeptSets | None  # if they were replayed


class Scorer(abc.ABC):
    """One call's operation. It holds none of the call's tensors, since it lives until backward.

    A row's gradient in its logits is a sum of *terms*, plus a few listed tokens. A term is a dense row times
    a coefficient that only backward knows: usually an output's gradient, times the upstream one.
    """

    scores_lists = False  # whether the outputs come from the listed tokens, and not only the gradient
    keeps_gradient = False  # whether to keep the one term in place of the logits, which would not be enough
    least_norm = 1.0  # see `Kernels.sample`: with 1, tokens are sampled by their probability

    def __init__(self, call: Call) -> None:
        self.backend: type[Kernels] = kernels.for_logits(call.backend, call.logits)
        self.shard, self.plan = call.shard, call.plan
        self.keeps_every_token = not call.plan.filters and call.kept is None
        self.is_edited = False  # whether logits processors come between the logits and the scores

    @abc.abstractmethod
    def new_outputs(self, call: Call) -> PerOutput:
        """As if no row were scored. The first is NaN in a broken row."""

    @abc.abstractmethod
    def new_state(self, call: Call, rows: int) -> PerRow: ...

    @abc.abstractmethod
    def score(self, call: Call, logits: Sequence[Logits], room: int, projects: bool) -> Scored:
        """`call` has only a chunk's rows. It may list up to `room` kept tokens, counted over all the ranks.

        Unless it `projects`, the rows are replayed, and only their listed tokens' logits are computed.
        """

    @abc.abstractmethod
    def terms(self, is_listed: bool) -> list[int]:
        """The terms of a chunk's gradient, with or without a list of its kept tokens."""

    def coefficient(self, state: PerRow, upstream: PerOutput, term: int) -> Tensor | None:
        return upstream[term]

    def is_constant(self, state: PerRow, term: int) -> Tensor | None:
        """The rows in which a term is 0 even if its coefficient is NaN, as an infinite output's may be."""
        return None

    @abc.abstractmethod
    def gradient(self, rows: Rows, upstream: PerOutput, out: Tensor) -> None:
        """The whole gradient. `out` may be the logits."""

    def term_gradient(self, rows: Rows, term: int, coefficient: Tensor, out: Tensor) -> None:
        self.gradient(rows, [None] * term + [coefficient], out)

    @abc.abstractmethod
    def slab_gradient(
        self, logits: Sequence[Tensor], first: int, state: PerRow, upstream: PerOutput, out: Tensor
    ) -> None:
        """The gradient in the columns from `first` on, if the rows are listed or `keeps_every_token`.

        What it gives for a token of `listed_gradient` is overwritten.
        """

    @abc.abstractmethod
    def listed_gradient(
        self, state: PerRow, listed: Listed | None, upstream: PerOutput, with_terms: bool
    ) -> tuple[Listed, Tensor] | None:
        """The listed tokens with their logits, and their gradient: all of it, or what the terms leave out."""
