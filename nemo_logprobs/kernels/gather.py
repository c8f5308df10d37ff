"""The logprobs of several tokens in each row, in torch operations, for backends with no kernel for that."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..kept import NO_TOKEN
from ..sampling import IGNORE_INDEX
from . import state as s
from .indexing import put, take
from .keys import key_of, z_of
from .state import Upstream

if TYPE_CHECKING:
    from .contract import Kernels


class Gathered(NamedTuple):
    """What backward needs of a gather."""

    state: Tensor
    columns: Tensor  # [rows, n], with -1 unless this rank holds the token and it is kept
    logprobs: Tensor  # in float64


def look_up(kernels: Kernels, state: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    form, row, columns = kernels.format, s.fields(state), kernels.shard.columns_of(ids)
    stop = kernels.locate(state)  # tokens tied at the cutoff are kept below this column
    keys = key_of(take(kernels.logits, torch.arange(len(ids), device=ids.device), columns)).to(form.wire)
    keys.masked_fill_(columns < 0, form.missing)
    is_kept = (keys > row.key[:, None]) | ((keys == row.key[:, None]) & (columns < stop[:, None]))
    is_kept &= (row.status == s.SCORED)[:, None]
    return torch.stack([keys, is_kept.to(form.wire)]), columns.where(is_kept, -1)


def score_found(kernels: Kernels, state: Tensor, ids: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
    form, row, keys, is_kept = kernels.format, s.fields(state), found[0], found[1] > 0
    z = z_of(keys.long().T, row.peak, row.temperature, kernels.logits.dtype).T
    exact = (z - row.log_mass[:, None]).where(is_kept, -math.inf)
    out = exact.clamp(min=torch.finfo(form.compute).min).where(is_kept, exact).to(form.compute)
    is_unknown = (keys == form.missing) & (ids != NO_TOKEN)
    out.masked_fill_(is_unknown | (row.status == s.BROKEN)[:, None], math.nan)
    row.logprob.zero_()
    return out.masked_fill_(ids == IGNORE_INDEX, 0), exact


def total_gradient(gathered: Gathered, grad: Tensor) -> Tensor:
    """[rows]: the upstream gradient of each row's normaliser, in float64."""
    return grad.double().where(gathered.logprobs > -math.inf, 0).sum(1)


def own_gradient(gathered: Gathered, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[rows, n]: the gathered columns in order, their logprobs, and their gradient, summed over repeats."""
    grad = grad.double().where(gathered.logprobs > -math.inf, 0)
    columns, order = gathered.columns.sort(dim=1, stable=True)
    run = (columns.diff(dim=1, prepend=columns[:, :1]) != 0).cumsum(1)
    summed = torch.zeros_like(grad).scatter_add_(1, run, grad.gather(1, order)).gather(1, run)
    logprobs, temperature = gathered.logprobs.gather(1, order), s.fields(gathered.state).temperature
    return columns, logprobs, (summed - grad.sum(1, keepdim=True) * logprobs.exp()) / temperature[:, None]


def gather_gradient(kernels: Kernels, gathered: Gathered, grad: Tensor, out: Tensor) -> None:
    kernels.gradient(gathered.state, Upstream(total_gradient(gathered, grad).to(kernels.format.compute)), out)
    columns, _, values = own_gradient(gathered, grad)
    put(out, torch.arange(len(columns), device=columns.device), columns, values)
