"""The opening exchange of a checked call.

Each rank sends one fixed-size record, even if its own arguments are bad. All ranks judge the same
records, so they all raise the same error, and none is left waiting in a collective.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import kernels, selfcheck
from .arguments import Arguments, Call, parse, require_enough_tokens
from .dtensor import Layout
from .exchange import column_digests, device_for, first_problem, problem_of, sets_digest, text_digest
from .kept import NO_TOKEN
from .kernels.state import Plan
from .sampling import EXPECTED, IGNORE_INDEX, OFF, in_range
from .shard import lay_out

# What the ranks must agree on. A record has a digest of each.
OPTIONS: tuple[str, ...] = (
    "operation",
    "dtype",
    "backend",
    "shape of the rows",
    "vocab_size",
    "passing vocab_start",
    "the number of ids in a row",
    "the head",
)
OPTIONS += ("requires_grad", "kind of device", *Plan._fields)
VALUES = (*OFF, "targets")
LISTED = ("value kept or ids", "lowest listed", "highest listed", "recomputed")  # 0 in a call with neither

# The record: what the host knows, then what is worked out on the device.
FIELDS: tuple[str, ...] = ("bad", "distrust", "width", "start", *(f"option {name}" for name in OPTIONS))
FIELDS += (*(f"value {name}" for name in VALUES), *(f"invalid {name}" for name in OFF), "lowest", "highest")
FIELDS += LISTED


def agree(given: Arguments, layout: Layout | None, group: dist.ProcessGroup | None) -> Call:
    """The call, with its place in the vocabulary and its backend settled. It reads the device once."""
    try:
        call = parse(given, layout, group)
        backend = kernels.choose(call.backend, call.logits.device.type, call.logits.dtype)
        options = _options(given, call, backend)
        distrust = selfcheck.failure(backend, call.logits.device, call.logits.dtype)
        record, problem = _record(given, call, options, distrust is not None), None
    except Exception as error:
        if group is None:
            raise
        record = torch.ones(len(FIELDS), dtype=torch.int64)
        problem = problem_of(error)

    if group is not None:
        record = record.to(device_for(group, given.logits))
        parts = [torch.empty_like(record) for _ in range(group.size())]
        dist.all_gather(parts, record, group)
        record = torch.stack(parts)
    ranks = dict(zip(FIELDS, record.view(-1, len(FIELDS)).T.tolist(), strict=True))

    def gather(detail: Any) -> list[Any]:
        """On the way to an error, fetch what the records had no room for."""
        details = [detail] * len(ranks["bad"])
        if group is not None:
            dist.all_gather_object(details, detail, group)
        return details

    if any(ranks["bad"]):
        raise ValueError(first_problem(gather(problem), "vocabulary"))
    if any(any(ranks[f"invalid {name}"]) for name in OFF):
        raise ValueError(first_problem(gather(_invalid_setting(call)), "vocabulary"))
    for name in OPTIONS:
        if len(set(ranks[f"option {name}"])) > 1:
            raise ValueError(_disagreement(name, f"in rank order, {', '.join(gather(options[name]))}"))
    for name in (*VALUES, "kept or ids"):
        if len(set(digests := ranks[f"value {name}"])) > 1:
            other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
            raise ValueError(_disagreement(name, f"rank {other}'s values differ from rank 0's"))

    starts, size = lay_out(
        ranks["width"], None if call.vocab_start is None else ranks["start"], call.vocab_size
    )
    for target in (ranks["lowest"][0], ranks["highest"][0]):
        if not 0 <= target < size:
            raise ValueError(
                f"targets holds the id {target}, but the vocabulary has the ids 0 to {size - 1}. Use global "
                f"ids, and {IGNORE_INDEX} for a row to ignore. If the logits are a shard, pass its group."
            )
    for listed in (ranks["lowest listed"][0], ranks["highest listed"][0]):
        if not 0 <= listed < size:
            raise ValueError(
                f"{'ids' if call.kept is None else 'kept'} holds the id {listed}, but the vocabulary has the "
                f"ids 0 to {size - 1}. Use global ids, from the same tokenizer. If the logits are a shard, "
                "pass its group."
            )
    require_enough_tokens(call.n, size)
    if call.kept is not None and not ranks["recomputed"][0]:
        call = dataclasses.replace(call, plan=call.plan.without_filters())
    if any(ranks["distrust"]):
        reason = distrust or f"it failed its self-check on rank {ranks['distrust'].index(1)} of the group"
        _warn_of_fallback(backend, call.logits.dtype, reason)
        backend = "torch"
    start = starts[0 if group is None else group.rank()]
    return dataclasses.replace(call, vocab_start=start, vocab_size=size, backend=backend)


def _options(given: Arguments, call: Call, backend: str) -> dict[str, str]:
    # Only log_softmax has a collective in its backward pass.
    backward = given.operation == "log_softmax" and call.logits.requires_grad and torch.is_grad_enabled()
    values = (given.operation, call.logits.dtype, backend, tuple(call.logits.shape[:-1]), call.vocab_size)
    n = call.n if call.ids is None else call.ids.shape[1]
    head = None if call.head is None else call.head.summary()
    more = (call.vocab_start is not None, n, head, backward, call.logits.device.type, *call.plan)
    options = dict(zip(OPTIONS, map(str, (*values, *more)), strict=True))
    for name in ("top_k", "top_p", "min_p"):
        options[name] = "on" if getattr(call.plan, name) else "off"
    return options | {"include_outside": f"outside={given.outside!r}"}


def _record(given: Arguments, call: Call, options: dict[str, str], distrust: bool) -> Tensor:
    known = [0, distrust, call.logits.shape[-1], call.vocab_start or 0, *map(text_digest, options.values())]
    head = torch.tensor(known, dtype=torch.int64, device="cpu").to(call.targets.device, non_blocking=True)
    if not len(call.targets):
        return torch.nn.functional.pad(head, (0, len(FIELDS) - len(known)))
    table = torch.cat(
        [(call.settings.per_row(call.targets) + 0.0).view(torch.int64), call.targets[:, None]], 1
    )  # -0 becomes +0
    ids = call.targets.masked_fill((call.targets == IGNORE_INDEX) | (given.targets is None), 0)
    per_row = any(isinstance(getattr(given.sampling, name), Tensor) for name in OFF)  # `parse` checks numbers
    invalid = _invalid(call).sum(1) if per_row else ids.new_zeros(len(OFF))
    return torch.cat([head, column_digests(table), invalid, torch.stack(ids.aminmax()), _listed(call)])


def _listed(call: Call) -> Tensor:
    """The LISTED fields."""
    fields = call.targets.new_zeros(len(LISTED))
    if call.kept is not None:
        fields[0], ids = sets_digest(call.kept), call.kept.ids
        fields[3] = ((call.kept.counts == 0) & (call.targets != IGNORE_INDEX)).sum()
    elif call.ids is not None:
        fields[0] = column_digests(call.ids.view(-1, 1))[0]
        ids = call.ids.masked_fill((call.ids == IGNORE_INDEX) | (call.ids == NO_TOKEN), 0).flatten()
    else:
        return fields
    if len(ids):
        fields[1:3] = torch.stack(ids.aminmax())
    return fields


def _invalid(call: Call) -> Tensor:
    """[settings, rows]: where one is out of range. An ignored row may hold anything, such as zero padding."""
    valid = torch.stack(
        [
            in_range(name, column)
            for name, column in zip(OFF, call.settings.per_row(call.targets).T, strict=True)
        ]
    )
    return ~valid & (call.targets != IGNORE_INDEX)


def _invalid_setting(call: Call) -> str | None:
    for column, row in _invalid(call).nonzero()[:1].tolist():
        name, value = list(OFF)[column], call.settings.per_row(call.targets)[row, column].item()
        return (
            f"{name} is {int(value) if name == 'top_k' else value} in row {row}. It must be {EXPECTED[name]}."
        )
    return None


@functools.cache
def _warn_of_fallback(backend: str, dtype: torch.dtype, reason: str) -> None:
    warnings.warn(
        f"nemo_logprobs can't trust its {backend} backend for {dtype}: {reason}. Every rank of the group "
        "falls back to the torch backend, which is right but much slower. Calls with check=False don't fall "
        "back: give them backend='torch'. Please report this, with the output of `nemo-logprobs doctor`.",
        RuntimeWarning,
        stacklevel=2,
    )


def _disagreement(name: str, detail: str) -> str:
    return (
        f"The ranks disagree on {name}: {detail}. Every rank of the vocabulary group must make the same call "
        "on the same rows. Check that the group is the tensor-parallel one."
    )
