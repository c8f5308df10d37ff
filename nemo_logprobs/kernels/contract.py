"""The kernels that read the logits. A backend implements each of them.

They take and return per-row tensors (see `state.py`), run no collective, and need no value on the host.
They skip the rows that are not scored, and the blocks that the index shows to hold nothing of interest.
"""

from __future__ import annotations

import abc
import math

import torch
from torch import Tensor

from ..shard import Shard
from .keys import FORMATS, Format
from .state import BLOCK, TIES, Bracket, Kept, Rows, Slopes, Ties
from .steps import Steps


class Scans(abc.ABC):
    """The kernels that it takes to score rows with no filter, and to differentiate any."""

    logits: Tensor
    blocks: Tensor  # the index
    shard: Shard
    steps: Steps
    dtype: torch.dtype
    format: Format

    def new_like_logits(self, dtype: torch.dtype) -> Tensor:
        return self.logits.new_empty(self.logits.shape, dtype=dtype)

    @abc.abstractmethod
    def index(self, targets: Tensor, settings: Tensor, top_k: bool) -> Tensor:
        """Fill `blocks` with each block's greatest key, and return this rank's peaks.

        A peak that this rank knows nothing of is `Format.missing`. With `top_k`, BOUND is at most the
        k-th greatest entry of the index: k blocks, so k tokens, reach it.
        """

    @abc.abstractmethod
    def sums(self, rows: Rows, key: Tensor, entropy: bool, unfiltered: bool) -> Tensor:
        """This rank's sums for a cutoff at `key`. Moments need `entropy`, and ALL_* need `unfiltered`."""

    @abc.abstractmethod
    def locate(self, ties: Ties) -> Kept:
        """Find the column after the last tied token that the quota covers."""

    @abc.abstractmethod
    def gradient(
        self, rows: Rows, kept: Kept, slopes: Slopes, unfiltered: bool, upstream: Tensor | None, out: Tensor
    ) -> None:
        """Write the gradient to `out`, which may be the logits: 0 in ignored rows, NaN in broken ones.

        `slopes.all` and `.all_z` count only with `unfiltered`. Given a dense `upstream`, each kept token
        gets its entry over the temperature too, and the target is a token like any other.
        """


class Kernels(Scans):
    """All the kernels of one backend, bound to one shard of logits: [..., width], with any strides."""

    dtypes: tuple[torch.dtype, ...] = tuple(FORMATS)  # logits of any other go to the torch backend
    steps_type: type[Steps] = Steps
    checks_itself = False  # whether to compare with the torch backend on first use

    def __init__(self, logits: Tensor, shard: Shard, blocks: Tensor | None = None) -> None:
        """`blocks` is the index, if `index` has already run on these logits."""
        self.logits, self.shard = logits.detach().resolve_neg(), shard
        self.dtype, self.format = logits.dtype, FORMATS[logits.dtype]
        self.steps = self.steps_type(logits.dtype, shard)
        self.row_count = math.prod(logits.shape[:-1])
        self.blocks = self.empty_index(logits, shard.columns) if blocks is None else blocks

    @classmethod
    def require_device(cls, device_type: str) -> None:
        """Raise ValueError if these kernels can't run on such a device."""

    @classmethod
    def empty_index(cls, logits: Tensor, columns: int) -> Tensor:
        shape = (math.prod(logits.shape[:-1]), (columns + BLOCK - 1) // BLOCK)
        return logits.new_empty(shape, dtype=FORMATS[logits.dtype].integer)

    @property
    def free_to_read(self) -> bool:
        """Whether the host can look at a tensor without waiting for a device."""
        return self.logits.device.type == "cpu"

    def new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """An uninitialised [rows, *shape] tensor."""
        return self.logits.new_empty((self.row_count, *shape), dtype=dtype)

    def new_sums(self) -> Tensor:
        return self.logits.new_empty(
            (self.format.limbs, self.row_count, TIES + self.shard.ranks), dtype=torch.int64
        )

    def reindex(self) -> None:
        """Fill `blocks` for a backward pass that wasn't given them."""
        self.index(self.new(torch.int64).zero_(), self.new(torch.float64, 4).zero_(), top_k=False)

    def live_blocks(self, key: Tensor) -> tuple[Tensor, Tensor]:
        """A [rows, blocks] mask of the blocks that may reach `key`, and the column where each row's begin."""
        return self.blocks >= key.to(self.blocks.dtype)[:, None], torch.zeros_like(key)

    @abc.abstractmethod
    def tally(self, rows: Rows, bracket: Bracket, bins: int, by_mass: bool, floor: Tensor | None) -> Tensor:
        """[rows, bins]: the count (int32) or mass (int64) of each bin of the bracket.

        Given `floor`, one more column has the mass of every token above that key, and the bracket reaches
        the top. Between two calls of `begin_search`, each bracket lies within the one before.
        """

    def begin_search(self) -> None:
        """Forget whatever `tally` has learnt about which blocks reach the brackets."""

    @abc.abstractmethod
    def log_softmax(self, rows: Rows, kept: Kept, log_mass: Tensor) -> Tensor:
        """z - log_mass for kept tokens and -inf for the rest; 0 in ignored rows, NaN in broken ones."""

    @abc.abstractmethod
    def sum_kept(self, rows: Rows, kept: Kept, upstream: Tensor) -> Tensor:
        """The float64 sum of a dense `upstream` over each row's kept tokens."""
