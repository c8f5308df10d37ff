"""The opening exchange of a checked call: at most one collective, and one wait for the device.

The ranks compare digests of their arguments. If those match, each rank can check its own copy of the ids
and settings, and all reach the same verdict. So none is left waiting in a collective.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import kernels
from ..distributed import exchange
from ..distributed.dtensor import Layout
from ..distributed.exchange import Facts, Record, Report
from ..distributed.shard import lay_out
from ..kept import NO_TOKEN
from ..kernels.state import Settings
from ..ops import scoring
from ..ops.autograd import is_plain
from ..ops.call import Call
from ..sampling import EXPECTED, IGNORE_INDEX, MAX_VOCAB, OFF, in_range
from . import selfcheck
from .arguments import Arguments, parse, require_enough_tokens
from .head import describe_head

KIND = "vocabulary"


def agree(given: Arguments, layout: Layout | None, group: dist.ProcessGroup | None) -> Call:
    """The call, with its place in the vocabulary and its backend settled."""
    with exchange.reported(group, KIND, given.logits):
        call = parse(given, layout, group)
        logits, start = call.logits, call.vocab_start
        call.backend = backend = kernels.choose(call.backend, logits.device.type, logits.dtype)
        distrust = selfcheck.failure(backend, logits.device, logits.dtype, sharded=group is not None)
        record = Record(distrust=distrust is not None, width=logits.shape[-1], start=start or 0)
        wanted = _summaries(given, call)
        if group is not None:
            options = _options(given, call)
            packed = _pack(record, given, call, options, exchange.device_for(group, logits))
    if group is not None:
        wanted["records"] = exchange.gather(group, packed).to(logits.device)

    wait = _start_reading(wanted)
    try:
        if backend == "triton" and distrust is None:
            _begin(call)
    finally:  # whatever the kernels did, the other ranks may be about to ask for a report
        found = wait()
        records = [record] if group is None else exchange.unpack(found["records"])
        if group is not None and not exchange.alike(records):
            _reconcile(given, call, options, group)

    if given.rows is not None and any(found.get("suspect", ())):
        given.rows.verify()
    if given.rows is not None and "cu_seqlens" in found:
        given.rows.verify_bounds(found["cu_seqlens"])
    if any(found.get("invalid", ())):
        raise ValueError(_invalid_setting(call))
    starts, size = lay_out(
        [each.width for each in records],
        None if start is None else [each.start for each in records],
        call.vocab_size,
    )
    _require_in_vocabulary(call, found, size)
    if call.kept is not None and not found["recomputed"][0]:
        call.plan = call.plan.without_filters()
    for rank in [rank for rank, each in enumerate(records) if each.distrust][:1]:
        reason = distrust or f"it failed its self-check on rank {rank} of the group"
        _warn_of_fallback(backend, logits.dtype, reason)
        call.backend = "torch"
    call.vocab_start, call.vocab_size = starts[_rank(group)], size
    return call


def _summaries(given: Arguments, call: Call) -> dict[str, Tensor]:
    """The few numbers that the host needs from the device to check this rank's tensors."""
    wanted, rows, targets, listed = {}, given.rows, call.targets, None
    if rows is not None and rows.bounds is not None:
        wanted["cu_seqlens"] = rows.bounds
    if rows is not None and rows.suspects and call.group is None:  # With a group, the digests tell.
        wanted["suspect"] = torch.stack([each.any() for each in rows.suspects])
    if given.targets is not None and targets.numel():
        ids = targets.masked_fill(targets == IGNORE_INDEX, 0)
        wanted["lowest"], wanted["highest"] = ids.aminmax(dim=0, keepdim=True)
    if call.settings.table is not None:
        wanted["invalid"] = _invalid(call).any(1)
    if call.kept is not None:
        listed = call.kept.ids
        wanted["recomputed"] = ((call.kept.counts == 0) & (targets != IGNORE_INDEX)).any(0, keepdim=True)
    elif call.ids is not None:
        listed = call.ids.masked_fill((call.ids == IGNORE_INDEX) | (call.ids == NO_TOKEN), 0).flatten()
    if listed is not None and listed.numel():
        wanted["lowest listed"], wanted["highest listed"] = listed.aminmax(dim=0, keepdim=True)
    return wanted


def _options(given: Arguments, call: Call) -> dict[str, Any]:
    """What the ranks must agree on, of what the host knows."""
    logits, backward = call.logits, given.operation == "log_softmax"  # which alone has a collective there
    return {
        "operation": given.operation,
        "dtype": logits.dtype,
        "backend": call.backend,
        "shape of the rows": tuple(logits.shape[:-1]),
        "vocab_size": call.vocab_size,
        "passing vocab_start": call.vocab_start is not None,
        "the number of ids in a row": call.n if call.ids is None else call.ids.shape[1],
        "the head": None if call.head is None else describe_head(call.head),
        "requires_grad": backward and logits.requires_grad and torch.is_grad_enabled(),
        "kind of device": logits.device.type,
    }


def _listed(call: Call) -> list[Tensor]:
    if call.kept is not None:
        return [call.kept.offsets + 1, call.kept.ids]
    return [] if call.ids is None else [call.ids]


def _pack(record: Record, given: Arguments, call: Call, options: Facts, device: torch.device) -> Tensor:
    (*numbers, table), (text, tensors) = call.settings, exchange.split_facts(given.facts or {})
    text += repr((*options.values(), *call.plan, *numbers, table is None, call.kept is None))
    tensors += [call.targets, *_listed(call), *([] if table is None else [table.view(torch.int32)])]
    if given.rows is not None:  # Rank 0 hashes these twice, so the digests differ unless all are False.
        tensors += given.rows.suspects * (1 if _rank(call.group) else 2)
    return exchange.pack(record._replace(host_digest=exchange.text_digest(text)), tensors, device)


def _start_reading(wanted: dict[str, Tensor]) -> Callable[[], dict[str, list[int]]]:
    """Starts one copy of these flat tensors to the host. The function that it returns waits for no more."""
    if not wanted:
        return dict
    flat, copied = torch.cat(list(wanted.values())), None
    if flat.is_cuda:
        stream = torch.cuda.current_stream(flat.device)
        flat = flat.to("cpu", non_blocking=True)  # into pinned memory
        copied = stream.record_event()

    def wait() -> dict[str, list[int]]:
        if copied is not None:
            copied.synchronize()
        numbers, found, end = flat.tolist(), {}, 0
        for name, tensor in wanted.items():
            found[name] = numbers[end : (end := end + tensor.numel())]
        return found

    return wait


def _begin(call: Call) -> None:
    """Launches the first pass, if the call starts with one. Shards of unknown place are taken to be even."""
    searches = call.kept is None and call.head is None and call.edits is None and call.n is None
    width = call.logits.shape[-1]
    if call.vocab_start is None:
        call.vocab_start = _rank(call.group) * width
    if searches and is_plain(call.logits) and call.vocab_start + call.shard.columns <= MAX_VOCAB:
        call.begun = scoring.begin(call)


def _rank(group: dist.ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()


def _reconcile(given: Arguments, call: Call, options: Facts, group: dist.ProcessGroup) -> None:
    """Finds out why the records differ, and raises unless the same values were given in other forms."""
    problem, plan = None, call.plan._asdict()
    plan |= {name: "on" if plan[name] else "off" for name in ("top_k", "top_p", "min_p")}
    plan["include_outside"] = f"outside={given.outside!r}"
    try:
        if given.rows is not None:
            given.rows.verify()
    except ValueError as error:
        problem = str(error)
    table = call.settings.per_row(call.targets)
    columns = (table.T + 0.0).contiguous().view(torch.int32)  # -0 becomes +0
    values = dict(zip(OFF, columns, strict=True)) | {"targets": call.targets}
    values["kept or ids"] = exchange.digest(_listed(call)) if _listed(call) else None
    details = (
        _invalid_setting(call),
        {n: str(v) for n, v in (options | plan).items()},
        exchange.digests_of(values),
    )

    report = Report(problem, exchange.digests_of(given.facts or {}), details)
    invalid, texts, digests = zip(*exchange.compare(group, KIND, report), strict=True)
    exchange.require_no_problem(invalid, KIND)
    for name in texts[0]:
        if len(set(theirs := [each[name] for each in texts])) > 1:
            raise ValueError(_disagreement(name, f"in rank order, {', '.join(theirs)}"))
    for name in values:
        for rank, each in enumerate(digests):
            if each[name] != digests[0][name]:
                raise ValueError(_disagreement(name, f"rank {rank}'s values differ from rank 0's"))
    call.settings = Settings(table=table)  # on every rank, since having a table decides the collectives


def _invalid(call: Call) -> Tensor:
    """[settings, rows]: where one is out of range. An ignored row may hold anything, such as zero padding."""
    columns = zip(OFF, call.settings.per_row(call.targets).T, strict=True)
    return ~torch.stack([in_range(name, column) for name, column in columns]) & (call.targets != IGNORE_INDEX)


def _invalid_setting(call: Call) -> str | None:
    for column, row in _invalid(call).nonzero()[:1].tolist():
        name, value = list(OFF)[column], call.settings.per_row(call.targets)[row, column].item()
        return (
            f"{name} is {int(value) if name == 'top_k' else value} in row {row}. It must be {EXPECTED[name]}."
        )
    return None


def _require_in_vocabulary(call: Call, found: dict[str, list[int]], size: int) -> None:
    for target in found.get("lowest", []) + found.get("highest", []):
        if not 0 <= target < size:
            raise ValueError(
                f"targets holds the id {target}, but the vocabulary has the ids 0 to {size - 1}. Use global "
                f"ids, and {IGNORE_INDEX} for a row to ignore. If the logits are a shard, pass its group."
            )
    for listed in found.get("lowest listed", []) + found.get("highest listed", []):
        if not 0 <= listed < size:
            raise ValueError(
                f"{'ids' if call.kept is None else 'kept'} holds the id {listed}, but the vocabulary has the "
                f"ids 0 to {size - 1}. Use global ids, from the same tokenizer. If the logits are a shard, "
                "pass its group."
            )
    require_enough_tokens(call.n, size)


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
