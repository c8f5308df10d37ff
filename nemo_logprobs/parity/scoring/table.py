"""The checker's one table: a row for each compared token."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

SIDES = ("sampler", "trainer")  # whose logprobs are checked
_LATER: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """Each stage fills in more columns. "Stated" is what the file claims, and "ours" what the model gives."""

    # From the file, by `batches`. The first five are as in `Comparison` and `Distributions`.
    line: Tensor
    rollout: Tensor
    label: Tensor
    repeated: Tensor
    copied: Tensor
    index: Tensor  # in the completion
    version: Tensor  # of the sampler's weights, or -1
    after_update: Tensor  # an earlier token of the rollout has another version
    excused: Tensor  # the sampler is expected to be off here, as the versions show
    tokens_near: Tensor  # [rows, 3]: the token before, the row's own, and the one after
    sampler: Tensor  # logprobs, NaN where there is none
    trainer: Tensor
    logprobs_near: dict[str, Tensor]  # by side, [rows, 3]
    stated: dict[str, Tensor]  # the sampling settings and the penalties, by name
    sglang_edits: Tensor  # the logits processors follow SGLang's rules, not vLLM's
    reports_drawn: Tensor
    reported_temperature: Tensor

    # By `score`. Without a model there are only the first two.
    max_logit: Tensor = _LATER
    error: dict[str, Tensor] = _LATER  # by side: our logprob minus that side's
    drawn: Tensor = _LATER  # our logprobs under the distribution that the tokens were drawn from,
    reported: Tensor = _LATER  # under the one that the engine reports,
    recomputed: Tensor = _LATER  # the same, ignoring the file's kept sets,
    unfiltered: Tensor = _LATER  # and with the reported temperature alone
    outside: Tensor = _LATER  # the token is not in the kept set,
    impossible: Tensor = _LATER  # and is further outside than rounding could put it
    neighbouring: Tensor = _LATER  # the sampler agrees once the filter's edge moves by a rounding error
    kept_size: Tensor = _LATER  # of the file's kept set, or 0
    recomputed_size: Tensor = _LATER
    recomputed_outside: Tensor = _LATER
    recomputes: dict[str, Tensor] = _LATER  # by side: it fits the stated filters, and not the file's kept set
    log_ratio: dict[str, Tensor] = _LATER  # by name in RIVALS: its likelihood over the stated temperature's

    # By `RunningStats.add`, for each side: 2 * label, plus 1 in a suspect rollout. -1 is not diagnosed.
    group: dict[str, Tensor] = _LATER

    # By `sketch`, for the rows that are diagnosed.
    raw: Tensor = _LATER  # our logprobs with no sampling setting,
    tempered: Tensor = _LATER  # with the drawn temperature alone,
    unedited: Tensor = _LATER  # and with all but the logits processors
    logits: Tensor = _LATER  # [rows, entries]: the listed tokens, then the tail's bins
    counts: Tensor = _LATER  # [rows, entries]: the tokens in each
    floor: Tensor = _LATER  # [rows, 1]: the logit at which the tail begins
    target_logits: Tensor = _LATER  # [rows, 3]: of `tokens_near`
    seen: Tensor = _LATER  # [rows, listed + 3]: the repetition penalty applies to the token
    late_bias: Tensor = _LATER  # [rows, listed + 3]: the part of its logit that is added after the penalties
    repeats: Tensor = _LATER  # [rows, listed + 3]: how often it is in the output
    seen_in_tail: Tensor = _LATER  # the share of the tail's mass that a penalty would touch

    def __len__(self) -> int:
        return len(self.line)

    def __getitem__(self, name: str) -> Tensor:
        """A column whose name is in a variable, such as a side."""
        return getattr(self, name)

    def take(self, rows: Tensor | slice) -> Table:
        return map_columns(lambda column: column[rows], self)

    def judged(self) -> Table:
        """As if the sampler had given no logprob where it is excused. The trainer's are left as they are."""
        excused = self.excused
        if not excused.any():
            return self
        near = self.logprobs_near["sampler"].masked_fill(excused[:, None], math.nan)
        return dataclasses.replace(
            self,
            sampler=self.sampler.masked_fill(excused, math.nan),
            logprobs_near=self.logprobs_near | {"sampler": near},
            error=self.error
            and self.error | {"sampler": self.error["sampler"].masked_fill(excused, math.nan)},
            repeated=self.repeated | excused,  # they are no draws from our distribution
        )


def cat(tables: Sequence[Table]) -> Table:
    return map_columns(lambda *columns: torch.cat(columns), *tables)


def map_columns(function: Callable[..., Tensor], *tables: Any) -> Any:
    """Apply `function` to the tables' matching columns, those in dicts included."""
    if isinstance(tables[0], Table):
        return Table(**map_columns(function, *map(vars, tables)))
    if isinstance(tables[0], dict):
        return {name: map_columns(function, *(table[name] for table in tables)) for name in tables[0]}
    return None if tables[0] is None else function(*tables)
