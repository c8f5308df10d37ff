"""A small hard case that a backend must get right, once for each device and dtype, before it is trusted."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .. import kernels as backends
from ..distributed.shard import Shard
from ..kernels.contract import FusedKernels, Kernels
from ..kernels.divergence import JSD, REVERSE_KL, Pair, Row
from ..kernels.state import Plan, Query, Scores, Settings, Upstream
from ..search import by_gathering, by_rounds, gathers, search

PLAN = Plan(
    top_k=True,
    top_p=True,
    min_p=False,
    keep_top_k_ties=True,
    keep_top_p_ties=False,
    min_p_last=False,
    include_outside=True,
    entropy=False,
    unfiltered=False,
)
CASES = (
    (PLAN._replace(entropy=True, unfiltered=True, token_rank=True), Settings(1.5, 140, 0.91)),  # in rounds
    (PLAN, Settings(0.7, 12, 0.83)),  # in one all-gather, skipping most blocks
    (PLAN._replace(top_k=False), Settings(1.5, 0, 0.91)),  # top-p alone sums the whole row's mass
    (PLAN.without_filters()._replace(entropy=True), Settings(0.7)),  # has a kernel of its own
)
GPU_WIDTH, CPU_WIDTH = 140_003, 2_501  # on a GPU, wide enough to give every warp work


@functools.cache
def failure(backend: str, device: torch.device, dtype: torch.dtype, sharded: bool = False) -> str | None:
    """Why the backend can't be trusted here, if it can't. This is local: no collective is involved.

    `sharded` chooses the kernels that a call with a group runs, in place of those for whole rows.
    """
    if not backends.load(backend).checks_itself:
        return None

    def results(name: str, plan: Plan, settings: Settings) -> dict[str, Tensor]:
        logits, targets = _rows(device, dtype)
        return _results(backends.load(name), logits, Query(targets, settings, plan), sharded)

    return _first_difference(backend, dtype, results, CASES)


@functools.cache
def divergence_failure(
    backend: str, device: torch.device, dtype: torch.dtype, of_teacher: torch.dtype
) -> str | None:
    """The same for the divergence's own kernels."""
    if not backends.load(backend).checks_itself or of_teacher not in backends.load(backend).dtypes:
        return None

    def results(name: str, kind: int) -> dict[str, Tensor]:
        logits = _rows(device, dtype)[0][:2, :-2]
        pair, width = (
            Pair(name, kind, 0.3, logits, logits.roll(1, 0).clamp(min=-30).to(of_teacher)),
            logits.shape[1],
        )
        row = Row(width, -21, width // 2, 0.8, 4, 4, 1.5, 1.25, 0.5, 2, 0)
        table = torch.tensor([row, row._replace(edge=-math.inf)], dtype=torch.float64, device=device)
        named = {"normalisers": pair.normalisers(table), "terms": pair.terms(table)}
        named["gradient"] = pair.gradient(table, torch.empty_like(logits))
        return {name: value.cpu().double() for name, value in named.items()}

    return _first_difference(backend, dtype, results, [(REVERSE_KL,), (JSD,)])


@functools.cache
def head_failure(backend: str, device: torch.device, dtype: torch.dtype, samples: bool) -> str | None:
    """The same for the fused head's: the sparse products, and on request the kernel that samples."""
    if not backends.load(backend).checks_itself:
        return None

    def results(name: str) -> dict[str, Tensor]:
        # Small multiples of 2^-12, so that every sum and every probability is exact.
        generator, kernels = torch.Generator().manual_seed(0), backends.load(name)
        matrix = torch.randint(-4, 5, (4, 640), generator=generator, device="cpu").to(device, dtype) / 4096
        index = torch.arange(600, dtype=torch.int32, device=device) % len(matrix)
        bounds = torch.tensor([0, 0, 3, 590], dtype=torch.int32, device=device)
        named = {
            "sparse products": kernels.gather_dot(matrix, matrix, index, index.flip(0)) * 4096,
            "gradient": kernels.segment_sums(matrix, index, index.float(), bounds),
        }
        if samples:
            columns, values = (
                index.new_full((len(matrix), 20), -1),
                matrix.new_zeros((len(matrix), 20)).float(),
            )
            arguments = index[: len(matrix)].long(), values[:, 0] + 0.3, 2**-4, 1.0, columns, values
            kernels(matrix, Shard(0, matrix.shape[1], None)).sample(*arguments)
            named |= {"sampled columns": columns, "sampled values": values}
        return {name: value.cpu().double() for name, value in named.items()}

    return _first_difference(backend, dtype, results, [()])


def _first_difference(
    backend: str,
    dtype: torch.dtype,
    results: Callable[..., dict[str, Tensor]],
    cases: Iterable[tuple[Any, ...]],
) -> str | None:
    """Between `results(backend, *case)` and the same for the torch backend."""
    # Hidden from dispatch modes: selective checkpointing expects the same operations when it recomputes.
    with _disable_current_modes(), torch.no_grad():
        for case in cases:
            expected = results("torch", *case)
            try:
                found = results(backend, *case)
            except torch.OutOfMemoryError:  # This says nothing of the kernels, so it must not be cached.
                raise
            except Exception as error:
                return f"its kernels don't compile or run ({type(error).__name__}: {error})"
            if difference := _difference(found, expected, dtype):
                return difference
    return None


def _difference(found: dict[str, Tensor], expected: dict[str, Tensor], dtype: torch.dtype) -> str | None:
    for name, value in found.items():
        rtol = 1e-6 + (torch.finfo(dtype).eps if name == "gradient" else 0)
        if not torch.allclose(value, expected[name], rtol=rtol, atol=1e-5, equal_nan=True):
            return f"its {name} on a test case is {value}, where the torch backend has {expected[name]}"
    return None


def _search_as_shard(kernels: Kernels, query: Query) -> Scores:
    """With the kernels that a group runs, though there is none."""
    if isinstance(kernels, FusedKernels) and gathers(kernels, query):
        return by_gathering(kernels, query, kernels.candidates(query))
    return by_rounds(kernels, query, kernels.row_stats(query))


def _rows(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Unaligned rows with padding, -inf, NaN, ties at the cutoff and a target outside the kept set.

    The likely tokens are few and far apart. Each has so much mass that rounding can't move a cutoff.
    """
    generator, width = torch.Generator().manual_seed(0), CPU_WIDTH if device.type == "cpu" else GPU_WIDTH
    logits = (torch.randn((3, width), generator=generator, dtype=torch.float32, device="cpu") * 4).round() / 4
    logits -= 20
    logits[:, ::197] += 20
    logits[0, 1::3], logits[:, -2:], logits[2, 77] = -math.inf, math.nan, math.nan
    targets = torch.tensor([int(logits[0, :-2].argmax()), int(logits[1, :-2].argmin()), 0], device=device)
    return logits.to(device, dtype), targets


def _results(backend: type[Kernels], logits: Tensor, query: Query, sharded: bool) -> dict[str, Tensor]:
    kernels = backend(logits.clone(), Shard(0, logits.shape[1] - 2, None))
    results, state = (_search_as_shard if sharded else search)(kernels, query)
    weights = zip(results, (1, -0.5, 0.25, 0.7, 0.1), strict=False)
    upstream = Upstream(
        *(each if each is None else torch.full_like(each, weight) for each, weight in weights)
    )
    out = torch.empty_like(logits) if query.plan.entropy else kernels.logits  # in place too
    kernels.gradient(state, upstream, out)
    named = results._asdict() | {"gradient": out}
    return {name: value.cpu().double() for name, value in named.items() if value is not None}
