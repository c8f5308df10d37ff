"""The opening exchange of a checked call: at most one collective, and one wait for the device.

The ranks compare digests of their arguments. If those match, each rank can check its own copy of the ids
and settings, and all reach the same verdict. So none is left waiting in a collective.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from itertools import islice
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
from .teacher import describe_teacher

KIND = "vocabulary"


@dataclasses.dataclass
class _Summary:
    """All that the host needs from the device. Each field is a flat tensor, and after the copy a list."""

    records: Any = ()  # every rank's `Record`, end to end
    cu_seqlens: Any = ()
    bad_batch: Any = ()  # for each of the batch's `suspects`, whether any is True
    bad_settings: Any = ()  # for each per-row setting, whether any row's is out of range
    needs_search: Any = ()  # with `kept`, whether any scored row has no set
    min_target: Any = ()
    max_target: Any = ()
    min_listed: Any = ()  # of `kept` or `ids`
    max_listed: Any = ()


def agree(given: Arguments, layout: Layout | None, group: dist.ProcessGroup | None) -> Call:
    """Validates the call on all ranks, and settles its `vocab_start`, `vocab_size` and backend."""
    with exchange.report_failure(group, KIND, given.logits):
        call = parse(given, layout, group)
        logits, start = call.logits, call.vocab_start
        call.backend = backend = kernels.choose(call.backend, logits.device.type, logits.dtype)
        failure = selfcheck.failure(backend, logits.device, logits.dtype, sharded=group is not None)
        if call.teacher is not None and failure is None:
            failure = selfcheck.divergence_failure(
                backend, logits.device, logits.dtype, call.teacher.logits.dtype
            )
        record = Record(self_check_failed=failure is not None, width=logits.shape[-1], start=start or 0)
        summary = _summarise(given, call)
        if group is not None:
            options = _options(given, call)
            packed = _pack(record, given, call, options, exchange.device_for(group, logits))
    if group is not None:
        summary.records = exchange.gather(group, packed).to(logits.device)

    wait = _start_copy(summary)
    try:
        if backend == "triton" and failure is None:
            _begin(call)
    finally:  # Even if that launch raised, the other ranks may need this one in the second exchange.
        summary = wait()
        records = [record] if group is None else exchange.unpack(summary.records)
        if group is not None and not exchange.alike(records):
            _reconcile(given, call, options, group)

    if given.rows is not None and any(summary.bad_batch):
        given.rows.verify()
    if given.rows is not None and summary.cu_seqlens:
        given.rows.verify_bounds(summary.cu_seqlens)
    if any(summary.bad_settings):
        raise ValueError(_invalid_setting(call))
    starts = None if start is None else [each.start for each in records]
    starts, size = lay_out([each.width for each in records], starts, call.vocab_size)
    _require_in_vocabulary(call, summary, size)
    if call.kept is not None and not any(summary.needs_search):
        call.plan = call.plan.without_filters()
    if failed := [rank for rank, each in enumerate(records) if each.self_check_failed]:
        reason = failure or f"it failed its self-check on rank {failed[0]} of the group"
        _warn_of_fallback(backend, logits.dtype, reason)
        call.backend = "torch"
    call.vocab_start, call.vocab_size = starts[_rank(group)], size
    return call


def _summarise(given: Arguments, call: Call) -> _Summary:
    summary, rows, targets, listed = _Summary(), given.rows, call.targets, None
    if rows is not None and rows.bounds is not None:
        summary.cu_seqlens = rows.bounds
    if rows is not None and rows.suspects and call.group is None:  # With a group, `_pack` covers these.
        summary.bad_batch = torch.stack([each.any() for each in rows.suspects])
    if given.targets is not None and targets.numel():
        ids = targets.masked_fill(targets == IGNORE_INDEX, 0)
        summary.min_target, summary.max_target = ids.aminmax(dim=0, keepdim=True)
    if call.settings.table is not None:
        summary.bad_settings = _invalid(call).any(1)
    if call.kept is not None:
        listed = call.kept.ids
        summary.needs_search = ((call.kept.counts == 0) & (targets != IGNORE_INDEX)).any(0, keepdim=True)
    elif call.ids is not None:
        listed = call.ids.masked_fill((call.ids == IGNORE_INDEX) | (call.ids == NO_TOKEN), 0).flatten()
    if listed is not None and listed.numel():
        summary.min_listed, summary.max_listed = listed.aminmax(dim=0, keepdim=True)
    return summary


def _options(given: Arguments, call: Call) -> dict[str, Any]:
    """The options that the ranks must agree on, under the names that an error gives them."""
    logits = call.logits
    backward_communicates = given.operation == "log_softmax"
    return {
        "operation": given.operation,
        "dtype": logits.dtype,
        "backend": call.backend,
        "shape of the rows": tuple(logits.shape[:-1]),
        "vocab_size": call.vocab_size,
        "passing vocab_start": call.vocab_start is not None,
        "the number of ids in a row": call.n if call.ids is None else call.ids.shape[1],
        "the head": None if call.head is None else describe_head(call.head),
        "the divergence": None if call.teacher is None else describe_teacher(call.teacher),
        "requires_grad": backward_communicates and logits.requires_grad and torch.is_grad_enabled(),
        "kind of device": logits.device.type,
    }


def _listed(call: Call) -> list[Tensor]:
    """The ids to hash. The 1 is added since zeros don't change a digest, and empty sets must."""
    if call.kept is not None:
        return [call.kept.offsets + 1, call.kept.ids]
    return [] if call.ids is None else [call.ids]


def _pack(record: Record, given: Arguments, call: Call, options: Facts, device: torch.device) -> Tensor:
    """The record on the device, with its two digests."""
    *numbers, table = call.settings
    text, tensors = exchange.split_facts(given.facts or {})
    text += repr((*options.values(), *call.plan, *numbers, table is None, call.kept is None))
    tensors += [call.targets, *_listed(call), *([] if table is None else [table.view(torch.int32)])]
    if given.rows is not None:
        # A True in `suspects` must make the digests differ, even if every rank has it: `_reconcile` then
        # raises. So rank 0 hashes a second copy. False adds 0 to a digest, so good batches still match.
        # This saves the launches of an `any()`.
        tensors += given.rows.suspects * (2 if _rank(call.group) == 0 else 1)
    return exchange.pack(record._replace(host_digest=exchange.text_digest(text)), tensors, device)


def _start_copy(summary: _Summary) -> Callable[[], _Summary]:
    """Starts one copy to the host. Returns a function that waits for it, but not for later kernels."""
    tensors = {name: value for name, value in vars(summary).items() if type(value) is not tuple}
    if not tensors:
        return _Summary
    flat, copied = torch.cat(list(tensors.values())), None
    if flat.is_cuda:
        stream = torch.cuda.current_stream(flat.device)
        flat = flat.to("cpu", non_blocking=True)  # into pinned memory
        copied = stream.record_event()

    def wait() -> _Summary:
        if copied is not None:
            copied.synchronize()
        numbers = iter(flat.tolist())
        return _Summary(**{name: list(islice(numbers, each.numel())) for name, each in tensors.items()})

    return wait


def _begin(call: Call) -> None:
    """Launches the first kernel before the wait. Without `vocab_start`, it guesses that shards are even."""
    searches = call.kept is None and call.head is None and call.edits is None and call.n is None
    searches = searches and call.teacher is None
    width = call.logits.shape[-1]
    if call.vocab_start is None:
        call.vocab_start = _rank(call.group) * width
    if searches and is_plain(call.logits) and call.vocab_start + call.shard.columns <= MAX_VOCAB:
        call.begun = scoring.begin(call)


def _rank(group: dist.ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()


def _reconcile(given: Arguments, call: Call, options: Facts, group: dist.ProcessGroup) -> None:
    """Raises an error that says why the records differ, unless only as top_k=5 and tensor(5) do."""
    problem, plan = None, call.plan._asdict()
    plan |= {name: "on" if plan[name] else "off" for name in ("top_k", "top_p", "min_p")}
    plan["include_outside"] = f"outside={given.outside!r}"
    try:
        if given.rows is not None:
            given.rows.verify()
    except ValueError as error:
        problem = str(error)
    table = call.settings.per_row(call.targets)
    columns = (table.T + 0.0).flatten().view(torch.int32).view(len(OFF), -1)  # -0 becomes +0
    values = dict(zip(OFF, columns, strict=True)) | {
        "targets" if call.teacher is None else "mask": call.targets
    }
    values["kept or ids"] = exchange.digest(_listed(call)) if _listed(call) else None
    texts = {name: str(value) for name, value in (options | plan).items()}
    details = _invalid_setting(call), texts, exchange.digests_of(values)

    report = Report(problem, exchange.digests_of(given.facts or {}), details)
    invalid, all_texts, digests = zip(*exchange.compare(group, KIND, report), strict=True)
    exchange.require_no_problem(invalid, KIND)
    for name in texts:
        if len(set(theirs := [each[name] for each in all_texts])) > 1:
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
        value = int(value) if name == "top_k" else value
        return f"{name} is {value} in row {row}. It must be {EXPECTED[name]}."
    return None


def _require_in_vocabulary(call: Call, summary: _Summary, size: int) -> None:
    for target in (*summary.min_target, *summary.max_target):
        if not 0 <= target < size:
            raise ValueError(
                f"targets holds the id {target}, but the vocabulary has the ids 0 to {size - 1}. Use global "
                f"ids, and {IGNORE_INDEX} for a row to ignore. If the logits are a shard, pass its group."
            )
    for listed in (*summary.min_listed, *summary.max_listed):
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
