"""What the kernels take and give: a call's settings, and tables with a few numbers for each row.

z is (logit - peak) / temperature. A token's mass is exp(z) and its moment is -z exp(z). Both are summed
as integers, in units of 1 / ONE, so that a sum has the same bits in any order and for any sharding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK = 64  # columns that share an entry in `block_max`
ONE = float(1 << 40)  # the mass of the likeliest token
MASSLESS = -32.0  # below this z, a mass and a moment round to 0
ALL = 1 << 62  # a count or mass that sets no limit
NO_TARGET = -(1 << 63)  # the target of every row, in a call that has none
MAX_BINS = 64  # of a histogram
MAX_CANDIDATES = 1024  # the longest list of one row's greatest keys
LEAST_STEP = 1e-30  # of a sampled gradient, so that 1 / step is an ordinary float32

# A row's status
SCORED, IGNORED, BROKEN = range(3)

# Columns of the row statistics, [rows, 4], which are reduced by their maximum: the keys of the greatest logit
# and of the target's, a key that top-k's cutoff is at or above, and the id after the last token
TOP, TARGET, BOUND, END = range(4)

# Columns of a rank's candidates for top-k, [rows, CANDIDATES + k - 1]. The first four are its statistics,
# with its k-th greatest key as the bound. Then come its first id, how many of its tokens have that key, and
# the keys above that one, in any order and filled up with `Format.missing`
FIRST_ID, BOUND_TIES, CANDIDATES = range(4, 7)

# Columns of the sums, [limbs, rows, TIES + ranks]: over the tokens above the cutoff's key, over those at it,
# over all, and the number above the target. Column TIES + r is (rank r's first id << 32) + its number of
# tokens at the key. Limb 0 is the sum. float64 adds limb 1: what rounding left, in units of 1 / ONE^2
COUNT, MASS, MOMENT, TIED_MASS, TIED_MOMENT, ALL_MASS, ALL_MOMENT, ABOVE_TARGET, TIES = range(9)


class Plan(NamedTuple):
    """What a call does. It is known on the host, and is the same on every rank."""

    top_k: bool  # whether any row may have this filter
    top_p: bool
    min_p: bool
    keep_top_k_ties: bool
    keep_top_p_ties: bool
    min_p_last: bool
    include_outside: bool
    entropy: bool
    unfiltered: bool
    token_rank: bool = False
    top_p_first: bool = False  # it implies `min_p_last`

    @property
    def filters(self) -> bool:
        return self.top_k or self.top_p or self.min_p

    def without_filters(self) -> Plan:
        return self._replace(top_k=False, top_p=False, min_p=False)


class Settings(NamedTuple):
    """The sampler's four numbers, as kernel arguments. If they vary by row, `table` stands in for them all.

    The ranks of a group must agree on whether there is a table, since that decides their collectives.
    """

    temperature: float = 1.0
    top_k: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    table: Tensor | None = None  # contiguous float64 [rows, 4]

    def select(self, rows: Tensor | slice) -> Settings:
        return self if self.table is None else self._replace(table=self.table[rows])

    def per_row(self, targets: Tensor) -> Tensor:
        """As a table, with a row for each target."""
        if self.table is not None:
            return self.table
        table = targets.new_empty((len(targets), 4), dtype=torch.float64)
        for column, value in enumerate(self[:4]):
            table[:, column].fill_(value)  # copying a list to a GPU would wait for it
        return table


class Query(NamedTuple):
    """What is asked of some rows of logits."""

    targets: Tensor  # contiguous int64 [rows]
    settings: Settings
    plan: Plan


class Results(NamedTuple):
    """The fields of `TokenLogprobs`, shaped like the logits' rows. Those that were not asked for are None."""

    logprobs: Tensor
    entropy: Tensor | None
    unfiltered_logprobs: Tensor | None
    unfiltered_entropy: Tensor | None
    logsumexp: Tensor | None  # it comes with `Plan.unfiltered`
    in_support: Tensor
    num_kept: Tensor
    token_rank: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> Results:
        mapped: list[Any] = [each if each is None else function(each) for each in self]
        return Results(*mapped)  # torch 2.7 can't trace `_make`

    def with_unfiltered(self, raw: Results) -> Results:
        """With the unfiltered results of another search, that of the logits before any processor."""
        return self._replace(
            unfiltered_logprobs=raw.unfiltered_logprobs,
            unfiltered_entropy=raw.unfiltered_entropy,
            logsumexp=raw.logsumexp,
        )


def result_dtypes(real: torch.dtype) -> list[torch.dtype]:
    """Of each field of `Results`, given that of the floats."""
    return [real] * len(Upstream._fields) + [torch.bool, torch.int64, torch.int64]


class Upstream(NamedTuple):
    """The loss's gradient for each float result, shaped like it. None stands for zeros."""

    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    unfiltered_logprobs: Tensor | None = None
    unfiltered_entropy: Tensor | None = None
    logsumexp: Tensor | None = None

    @classmethod
    def of(cls, grads: Sequence[Tensor | None]) -> Upstream:
        """From a gradient for each field of `Results`."""
        return cls(*grads[: len(cls._fields)])

    def map(self, function: Callable[[Tensor], Tensor]) -> Upstream:
        return Upstream(*(each if each is None else function(each) for each in self))

    def only_filtered(self) -> Upstream:
        return Upstream(self.logprobs, self.entropy)

    def only_unfiltered(self) -> Upstream:
        return self._replace(logprobs=None, entropy=None)

    @property
    def filtered(self) -> bool:
        return self.logprobs is not None or self.entropy is not None

    @property
    def unfiltered(self) -> bool:
        """Whether dropped tokens get a gradient too."""
        return not (self.unfiltered_logprobs is self.unfiltered_entropy is self.logsumexp is None)


class Round(NamedTuple):
    """One round of a radix select."""

    by_mass: bool  # top-p's, rather than top-k's
    number: int  # from 0, within that filter's search
    bins: int

    @property
    def first(self) -> bool:
        return self.number == 0


# The records below hold a [rows] tensor in each field, or inside a kernel one row's number. The numbers are
# integers, except where they are said to be float64.


class Stats(NamedTuple):
    """The row statistics' columns."""

    top: Any
    target_key: Any
    bound: Any
    end: Any


class Sums(NamedTuple):
    """The sums' columns, with those for the ties worked out."""

    above: Any  # how many tokens are above the cutoff's key
    mass: Any
    moment: Any
    each_mass: Any  # of one token at the cutoff's key
    each_moment: Any
    all_mass: Any
    all_moment: Any
    above_target: Any
    tied: Any  # how many tokens are at that key,
    tied_ahead: Any  # and how many of those are on ranks with lower ids


class Cutoff(NamedTuple):
    """A kept set: every token above `key`, and some of those at it."""

    key: Any
    limit: Any  # at most this many of them, for top-k,
    need: Any  # and for top-p only as many as it takes to reach this mass


class Bracket(NamedTuple):
    """The keys among which a cutoff may still lie. When a search is over, nothing remains and low > high.

    Bins run down from `high`, all of one width except within `zero_band` of 0: see `keys.compress`.
    """

    low: Any
    high: Any
    zero_band: Any
    remaining: Any  # the count or mass still to keep, from `high` down


SEARCH_COLUMNS = len(Bracket._fields) + len(Cutoff._fields)
"""Between rounds, a search is an int64 table of a Bracket and a Cutoff."""


class RowState(NamedTuple):
    """What the forward pass leaves for the backward pass. It travels as one int64 table, [rows, fields]."""

    status: Any
    key: Any  # this rank keeps every token above the key,
    quota: Any  # the first so many at it, which is ALL when none is dropped,
    tied_target: Any  # and besides those this column, if the target is a kept tie; otherwise -1
    target: Any  # the target's column, or -1 on a rank that doesn't hold it
    peak: Any  # the greatest logit, or 0 if the row isn't scored. It is float64, as are all the rest
    temperature: Any  # 1 for a greedy row
    logprob: Any  # the target's, in the filtered distribution
    log_mass: Any
    entropy: Any
    all_logprob: Any  # the same three for the unfiltered distribution
    all_log_mass: Any
    all_entropy: Any


STATE_COLUMNS, STATE_INTEGERS = len(RowState._fields), RowState._fields.index("peak")


def fields(state: Tensor) -> RowState:
    """Views of a state table's columns."""
    return RowState(*state.unbind(1)[:STATE_INTEGERS], *state.view(torch.float64).unbind(1)[STATE_INTEGERS:])


def without_cutoff(state: Tensor, infinity: int) -> Tensor:
    """A copy of a state table in which every finite logit is kept. `infinity` is that key of the dtype."""
    state = state.clone()
    row = fields(state)
    row.key.fill_(-infinity)
    row.quota.zero_()
    row.tied_target.fill_(-1)
    return state


class Scores(NamedTuple):
    results: Results
    state: Tensor  # the table of a RowState
