"""What a run is asked for, and what it finds. The field names are the JSON's keys."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..sampling import Sampling

FORMAT_VERSION = 2

SETTINGS = {
    "top-p": Sampling(top_p=0.95),
    "top-k": Sampling(top_k=50),
    "both": Sampling(temperature=0.6, top_k=20, top_p=0.95),
    "no-filter": Sampling(),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchPlan:
    device: str
    ranks: int
    threads: int
    rows: list[int]
    vocab_size: int | None
    dtypes: list[str]
    settings: dict[str, list[str]]  # For each kind of logits.
    contenders: dict[str, list[str]]  # Likewise.
    allocators: list[str]
    repeats: int
    logits_cache: str | None
    shard_of: tuple[int, ...] = (1,)
    backend: str | None = None
    head: int | None = None  # With --head, the rows at which memory is measured.
    divergence: int | None = None  # The same for --divergence.
    all: bool = False
    model: str | None = None  # For those three: another model's head,
    hidden_size: int | None = None  # or a synthetic one.

    @property
    def has_suite(self) -> bool:
        return bool(self.head or self.divergence or self.all)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    """One tensor of logits."""

    logits: str
    dtype: str
    rows: int
    vocab_size: int
    shard_bytes: int
    shard_of: int = 1  # Above 1: rank 0 of so many, alone on its device, with recorded collectives.
    hidden_size: int | None = None  # With --head, --divergence or --all.

    def __str__(self) -> str:
        alone = f", rank 0 of {self.shard_of} alone" if self.shard_of > 1 else ""
        return f"{self.logits} logits, {self.dtype}, {self.rows:,} x {self.vocab_size:,}{alone}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timing:
    """Forward plus backward. Each repeat counts its slowest rank."""

    median_ms: float
    min_ms: float
    max_ms: float
    repeats: int
    gb_per_s: float  # Of one read and one write of the shard, which is all that a copy does.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Host:
    """The time until forward plus backward return, from an idle device, with any wait for the device."""

    ms: float
    launch_ms: float  # Of a trivial Triton launch, timed in turn with the call.
    launches: float  # The median of each repeat's ms / launch_ms.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """One kernel's share of a call, by the profiler."""

    launches: float
    ms: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collectives:
    count: int
    bytes_per_token: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Agreement:
    against: str
    max_abs_error: float | None  # None if it is not finite.
    rows_apart: int
    agrees: bool


@dataclasses.dataclass(kw_only=True)
class Result:
    """One contender on one case. Memory and collectives are the largest of any rank."""

    case: Case
    setting: (
        str | None
    )  # None for a contender that does not filter. With --divergence the kind, with --all the call.
    contender: str
    status: str = "ok"  # Or "absent" or "failed", with a reason.
    reason: str | None = None
    time: dict[str, Timing] = dataclasses.field(default_factory=dict)  # By allocator.
    peak_bytes: int | None = None  # With --head, beyond the two gradients.
    no_grad_peak_bytes: int | None = None
    forward: Collectives | None = None
    backward: Collectives | None = None
    agreement: Agreement | None = None
    host: Host | None = None
    kernels: dict[str, Kernel] = dataclasses.field(default_factory=dict)  # On rank 0, the slowest first.
    device_ms: float | None = None  # Their sum, without the gaps between them.
    mean_kept: float | None = None
    against: tuple[str, ...] = ()  # Its speed-up is over the fastest of these contenders.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    plan: BenchPlan
    environment: dict[str, Any]
    results: list[Result]
    unavailable: dict[str, str]  # Logits and measurements that could not be had, each with its reason.
