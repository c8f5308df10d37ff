"""The opening exchange of a checked call: at most one collective, and one wait for the device.

The ranks compare digests of their arguments. If those match, each rank can check its own copy of the ids
and settings, and all reach the same verdict. So none is left waiting in a collective.
"""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import kernels
from ..distributed import exchange
from ..distributed.exchange import MustMatch, Record, Report
from ..distributed.shard import lay_out, require_supported_size
from ..kept import NO_TOKEN, lacks_set
from ..kernels.state import Settings
from ..ops.call import Call
from ..sampling import EXPECTED, IGNORE_INDEX, OFF, in_range
from . import selfcheck
from .arguments import KIND, Checks
from .head import describe_head
from .teacher import describe_teacher, require_aligned

FEW_IDS = 512  # The host reads so many in less time than it takes to launch their reduction.
PLACEHOLDERS = {"targets": (IGNORE_INDEX,), "kept": (), "ids": (IGNORE_INDEX, NO_TOKEN)}
"""The arguments that hold ids, and the values that each may hold in place of one."""

Summary = dict[str, Sequence[Tensor]]
"""Flat tensors for the host to read. Those of one name arrive as one list."""


class BatchChecks(NamedTuple):
    """Checks of the mixin's batch. They are put off, so that they share the exchange's one wait."""

    must_match: MustMatch
    invalid_masks: list[Tensor]  # If any holds a True, `verify` raises.
    verify: Callable[[], None]
    cu_seqlens: Tensor | None  # copied to the host for `verify_cu_seqlens`
    verify_cu_seqlens: Callable[[list[int]], None]


class Exchange:
    """Starts the exchange, and at the end of its block waits for it. The block may give the device work.

    Afterwards the call is valid on every rank, and its `vocab_start`, `vocab_size` and backend are settled.
    Inside the block `vocab_start` may be a guess. Without `check`, there is no exchange.
    """

    def __init__(self, checks: Checks, call: Call, batch: BatchChecks | None = None) -> None:
        self.checks, self.call, self.batch = checks, call, batch

    def __enter__(self) -> None:
        call, group = self.call, self.call.group
        if not self.checks.options.check:
            _require_placed(call)
            return
        logits, self.has_start = call.logits, call.vocab_start is not None
        with self.checks:
            self.backend = call.backend = kernels.choose(call.backend, logits.device.type, logits.dtype)
            self.self_check_failure = _self_check(call, self.backend)
            self.record = Record(
                self_check_failed=self.self_check_failure is not None,
                width=logits.shape[-1],
                teacher_width=(logits if call.teacher is None else call.teacher.logits).shape[-1],
                start=call.vocab_start or 0,
            )
            summary = self._summarise()
            if group is not None:
                self.options = self.checks.must_match | _options(call)
                packed = self._pack(group)
        if group is not None:
            summary["records"] = [exchange.gather(group, packed).to(logits.device)]
        self.copy = _HostCopy(summary)

        if self.self_check_failure is not None:
            call.backend = "torch"
        if call.vocab_start is None:  # For now, guess that the shards are even.
            call.vocab_start = _rank(group) * logits.shape[-1]

    def __exit__(self, *_: object) -> None:
        """It runs even if the block raised, since other ranks may need this one in the second exchange."""
        if not self.checks.options.check:
            return
        call, batch, summary = self.call, self.batch, self.copy.wait()
        records = [self.record] if call.group is None else exchange.unpack(summary["records"])
        if call.group is not None and not exchange.alike(records):
            self._reconcile(call.group)

        if batch is not None and any(summary.get("batch_is_invalid", ())):
            batch.verify()
        if batch is not None and summary.get("cu_seqlens"):
            batch.verify_cu_seqlens(summary["cu_seqlens"])
        if any(summary.get("setting_is_invalid", ())):
            raise ValueError(_invalid_setting(call))
        starts = [each.start for each in records]
        if call.group is not None:
            widths = [each.width for each in records]
            starts, call.vocab_size = lay_out(widths, starts if self.has_start else None, call.vocab_size)
            call.vocab_start = starts[call.group.rank()]
        if call.teacher is not None:
            for start, each in zip(starts, records, strict=True):
                require_aligned(start, each.width, each.teacher_width, call.vocab_size)
        _require_in_vocabulary(call, summary)

        if "needs_search" in summary and not any(summary["needs_search"]):
            call.plan = call.plan.without_filters()
        failed = [rank for rank, each in enumerate(records) if each.self_check_failed]
        if failed:
            reason = self.self_check_failure or f"it failed its self-check on rank {failed[0]} of the group"
            _warn_of_fallback(self.backend, call.logits.dtype, reason)
            call.backend = "torch"

    def _summarise(self) -> Summary:
        """All that the host needs from this rank's tensors."""
        call, batch = self.call, self.batch
        summary: Summary = {}
        if batch is not None and batch.cu_seqlens is not None:
            summary["cu_seqlens"] = [batch.cu_seqlens]
        if batch is not None and batch.invalid_masks and call.group is None:  # With one, see `_pack`.
            summary["batch_is_invalid"] = [torch.stack([each.any() for each in batch.invalid_masks])]
        if self.checks.has_targets:
            summary["targets"] = _ids_to_check(call.targets, PLACEHOLDERS["targets"])
        if call.settings.table is not None:
            summary["setting_is_invalid"] = [_invalid(call).any(1)]
        if call.ids is not None:
            summary["ids"] = _ids_to_check(call.ids.view(-1), PLACEHOLDERS["ids"])
        if call.kept is not None:
            summary["kept"] = _ids_to_check(call.kept.ids, PLACEHOLDERS["kept"])
        if call.kept is not None and call.plan.filters:
            summary["needs_search"] = [lacks_set(call.kept, call.targets).any(0, keepdim=True)]
        return summary

    def _pack(self, group: dist.ProcessGroup) -> Tensor:
        """The record on the device, with its two digests."""
        call, batch = self.call, self.batch
        *numbers, table = call.settings
        text, tensors = exchange.split({} if batch is None else batch.must_match)
        text += repr((*self.options.values(), *call.plan, *numbers, table is None, call.kept is None))
        tensors += [call.targets, *_listed(call), *([] if table is None else [table.view(torch.int32)])]
        if batch is not None:
            # A True in `invalid_masks` must make the digests differ, even if every rank has it: `_reconcile`
            # then raises. So rank 0 hashes a second copy. False adds 0 to a digest, so good batches still
            # match. This saves the launches of an `any()`.
            tensors += batch.invalid_masks * (2 if group.rank() == 0 else 1)
        record = self.record._replace(host_digest=exchange.text_digest(text))
        return exchange.pack(record, tensors, exchange.device_for(group, call.logits))

    def _reconcile(self, group: dist.ProcessGroup) -> None:
        """Raises an error that says why the records differ, unless only as top_k=5 and tensor(5) do."""
        call, batch, problem = self.call, self.batch, None
        plan = call.plan._asdict()
        plan |= {name: "on" if plan[name] else "off" for name in ("top_k", "top_p", "min_p")}
        plan["include_outside"] = "outside='include'" if call.plan.include_outside else "outside='-inf'"
        try:
            if batch is not None:
                batch.verify()
        except ValueError as error:
            problem = str(error)
        table = call.settings.per_row(call.targets)
        columns = (table.T + 0.0).flatten().view(torch.int32).view(len(OFF), -1)  # -0 becomes +0
        values: MustMatch = dict(zip(OFF, columns, strict=True))
        values["targets" if call.teacher is None else "mask"] = call.targets
        values["kept or ids"] = exchange.digest(_listed(call)) if _listed(call) else None
        texts = {name: str(value) for name, value in (self.options | plan).items()}
        details = _invalid_setting(call), texts, exchange.digests_of(values)

        report = Report(problem, exchange.digests_of({} if batch is None else batch.must_match), details)
        invalid, all_texts, digests = zip(*exchange.compare(group, KIND, report), strict=True)
        exchange.require_no_problem(invalid, KIND)
        for name in texts:
            theirs = [each[name] for each in all_texts]
            if len(set(theirs)) > 1:
                raise ValueError(_disagreement(name, f"in rank order, {', '.join(theirs)}"))
        for name in values:
            for rank, each in enumerate(digests):
                if each[name] != digests[0][name]:
                    raise ValueError(_disagreement(name, f"rank {rank}'s values differ from rank 0's"))
        call.settings = Settings(table=table)  # on every rank, since having a table decides the collectives


class _HostCopy:
    """One copy of a summary to the host. `wait` waits for it, but not for later kernels."""

    def __init__(self, summary: Summary) -> None:
        self.summary, self.flat, self.copied = summary, None, None
        tensors = [each for parts in summary.values() for each in parts]
        if tensors:
            self.flat = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        if self.flat is not None and self.flat.is_cuda:
            stream = torch.cuda.current_stream(self.flat.device)
            self.flat = self.flat.to("cpu", non_blocking=True)  # into pinned memory
            self.copied = stream.record_event()

    def wait(self) -> dict[str, list[int]]:
        if self.copied is not None:
            self.copied.synchronize()
        numbers = iter(() if self.flat is None else self.flat.tolist())
        return {
            name: list(islice(numbers, sum(map(Tensor.numel, parts)))) for name, parts in self.summary.items()
        }


def _ids_to_check(ids: Tensor, placeholders: tuple[int, ...]) -> Sequence[Tensor]:
    """All of a few flat ids. Of many, the least and the greatest, not counting the placeholders."""
    if ids.numel() <= FEW_IDS:
        return [ids]
    if placeholders:
        ids = ids.masked_fill(functools.reduce(operator.or_, (ids == each for each in placeholders)), 0)
    return ids.aminmax(dim=0, keepdim=True)


def _require_placed(call: Call) -> None:
    """For check=False, where no exchange tells a rank where its shard starts."""
    if call.vocab_start is None:
        raise ValueError(
            "With check=False the ranks don't exchange their widths, so plain shards need vocab_start. "
            "Pass this rank's first id."
        )
    width = call.logits.shape[-1]
    require_supported_size(call.vocab_size or max(call.vocab_start + width, 1))
    if call.teacher is not None:
        require_aligned(call.vocab_start, width, call.teacher.logits.shape[-1], call.vocab_size)


def _self_check(call: Call, backend: str) -> str | None:
    device, dtype = call.logits.device, call.logits.dtype
    failure = selfcheck.failure(backend, device, dtype, sharded=call.group is not None)
    if failure is None and call.teacher is not None:
        failure = selfcheck.divergence_failure(backend, device, dtype, call.teacher.logits.dtype)
    if failure is None and call.head is not None:
        samples = call.head.sample_grad_below is not None
        failure = selfcheck.head_failure(backend, device, call.head.weight.dtype, samples)
    return failure


def _options(call: Call) -> dict[str, Any]:
    """What the ranks of any operation must agree on, under the names that an error gives them."""
    logits = call.logits
    return {
        "dtype": logits.dtype,
        "backend": call.backend,
        "shape of the rows": tuple(logits.shape[:-1]),
        "vocab_size": call.vocab_size,
        "passing vocab_start": call.vocab_start is not None,
        "the head": None if call.head is None else describe_head(call.head),
        "the outputs that the head returns": None if call.head is None else call.returned,
        "the divergence": None if call.teacher is None else describe_teacher(call.teacher),
        "kind of device": logits.device.type,
    }


def _listed(call: Call) -> list[Tensor]:
    """The ids to hash. The 1 is added since zeros don't change a digest, and empty sets must."""
    if call.kept is not None:
        return [call.kept.offsets + 1, call.kept.ids]
    return [] if call.ids is None else [call.ids]


def _rank(group: dist.ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()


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


def _require_in_vocabulary(call: Call, summary: dict[str, list[int]]) -> None:
    size = call.vocab_size
    assert size is not None
    for name, placeholders in PLACEHOLDERS.items():
        if name not in summary:
            continue
        ids = set(summary[name]).difference(placeholders)
        for extreme in (min(ids), max(ids)) if ids else ():
            if not 0 <= extreme < size:
                advice = (
                    f"and {IGNORE_INDEX} for a row to ignore"
                    if name == "targets"
                    else "from the same tokenizer"
                )
                raise ValueError(
                    f"{name} holds the id {extreme}, but the vocabulary has the ids 0 to {size - 1}. Use "
                    f"global ids, {advice}. If the logits are a shard, pass its group."
                )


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
