"""What the kernels exchange: a few numbers for each row.

Every field is a contiguous [rows] tensor on the logits' device: int64, or float64 where it says so.
z is (logit - peak) / temperature. A token's mass is exp(z) and its moment is -z exp(z). Both are summed
as integers, in units of 1 / ONE, so that a sum has the same bits in any order and for any sharding.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

BLOCK = 64  # columns that share an entry in the index
ONE = float(1 << 40)  # the mass of the likeliest token
MASSLESS = -32.0  # below this z, a mass and a moment round to 0
ALL = 1 << 62  # a count or mass that sets no limit
NO_TARGET = -(1 << 63)  # the target of every row, in a call that has none

# Values of Rows.state
SCORED, IGNORED, BROKEN = range(3)

# Columns of the settings, float64 [rows, 4]
TEMPERATURE, TOP_K, TOP_P, MIN_P = range(4)

# Columns of the peaks, [rows, 4], which are reduced by their maximum: the keys of the greatest logit and of
# the target's, a key that top-k's cutoff is at or above, and the id after the last token
TOP, TARGET, BOUND, END = range(4)

# Columns of the sums, [limbs, rows, TIES + ranks]: over the tokens above the cutoff's key, over those at
# it, and over all. Column TIES + r is (rank r's first id << 32) + its number of tokens at the key.
# float64 logits have a second limb, with what rounding left of each mass and moment, in units of 1 / ONE^2
COUNT, MASS, MOMENT, TIED_MASS, TIED_MOMENT, ALL_MASS, ALL_MOMENT, TIES = range(8)


class Rows(NamedTuple):
    state: Tensor
    peak: Tensor  # float64: the greatest logit; 0 unless the row is scored
    temperature: Tensor  # float64; 1 for a greedy row


class Cutoff(NamedTuple):
    """A kept set: every token above `key`, and some of those at it."""

    key: Tensor
    limit: Tensor  # at most this many of them,
    need: Tensor  # and only as many as it takes to reach this mass


class Bracket(NamedTuple):
    """Where a cutoff may still lie. A row that is done has the goal 0, and low > high.

    A key in it falls in bin (squash(high, zone) >> shift) - (squash(key, zone) >> shift).
    """

    low: Tensor
    high: Tensor
    zone: Tensor
    shift: Tensor
    goal: Tensor  # the count or mass still to keep, from `high` down


class Ties(NamedTuple):
    """This rank's part of a kept set: every token above `key`, and `quota` of those at it."""

    key: Tensor
    quota: Tensor  # besides the target; ALL when none is dropped
    target: Tensor  # the target's column, or -1 on a rank that doesn't hold it


class Kept(NamedTuple):
    """The same, located: a token at `key` is kept if it lies before the column `stop`, or is the target."""

    key: Tensor
    stop: Tensor
    target: Tensor


class Softmax(NamedTuple):
    """A row's filtered or unfiltered distribution, in float64."""

    logprob: Tensor  # the target's
    log_mass: Tensor
    entropy: Tensor


class Outputs(NamedTuple):
    """The fields of `TokenLogprobs`. The float ones that were not asked for hold nothing of use."""

    logprobs: Tensor
    entropy: Tensor
    unfiltered_logprobs: Tensor
    unfiltered_entropy: Tensor
    in_support: Tensor
    num_kept: Tensor


class Scores(NamedTuple):
    outputs: Outputs
    ties: Ties
    filtered: Softmax
    unfiltered: Softmax


class Slopes(NamedTuple):
    """A row's gradient, in float64.

    A token gets exp(z) (all + all_z z), plus exp(z) (kept + kept_z z) if it is kept. The target gets
    `target` instead, which is worked out apart because the formula cancels when it is nearly certain.
    """

    kept: Tensor
    kept_z: Tensor
    all: Tensor
    all_z: Tensor
    target: Tensor
