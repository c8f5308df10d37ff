"""From a `Sampling`, and the outputs that were asked for, to what the kernels take."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed.dtensor import broadcasts
from ..kernels.state import Plan, Settings
from ..sampling import FLAGS, MAX_VOCAB, OFF, Sampling, checked_setting
from .validation import describe, is_dense, require_choice, require_local

_CACHEABLE = frozenset({bool, int, float, str, type(None)})


class Asked(NamedTuple):
    """What `token_logprobs` is to return. The defaults are those of the other operations."""

    outside: str = "-inf"
    entropy: bool = False
    unfiltered: bool = False
    token_rank: bool = False
    logsumexp: bool = False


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
