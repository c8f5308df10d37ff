"""The plan of a check, made before a model loads: which tokens are compared, under which distribution."""

from __future__ import annotations

import collections
import dataclasses
import errno
import itertools
import pickle
from collections.abc import Iterator
from pathlib import Path

from ...config.values import PENALTIES
from ...edits import Edits
from ...sampling import FLAGS, OFF, Sampling
from .sources import Sources

NEUTRAL = OFF | PENALTIES  # every numeric sampling setting, with the value at which it does nothing
MAX_LABELS, MAX_NOTES = 32, 64  # further distinct settings, notes or reasons are pooled
NO_VERSION = -1
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distributions:
    """The distributions that a rollout's settings imply, as in `SamplingConfig`."""

    label: int  # an index into `CheckPlan.labels`
    drawn: Sampling
    reported: Sampling
    edits: Edits
    reports_edits: bool

    @property
    def reports_drawn(self) -> bool:
        return self.reported == self.drawn and (self.reports_edits or not self.edits)

    def settings(self) -> dict[str, float]:
        """The settings of the draws. Greedy decoding is scored at temperature 1."""
        numbers = {name: float(getattr(self.drawn, name) or off) for name, off in OFF.items()}
        numbers |= {name: float(getattr(self.edits, name)) for name in PENALTIES}
        return numbers | {name: getattr(self.drawn, name) for name in FLAGS}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """The tokens to compare in one rollout. A position is an index into `ids`."""

    line: int
    rollout: int  # its number in the input, from 1: a JSON array may have them all on one line
    stated: Distributions
    ids: list[int]  # the prompt and the completion, up to the last token compared
    prompt_length: int
    sampled: list[int]  # positions; each run of them is one request
    compared: list[int]  # the positions that the lists below describe
    sampler: list[float]
    trainer: list[float | None]
    kept: list[list[int]] | None
    versions: list[int] | None  # of the sampler's weights, if the rollout states any
    trainer_version: int | None
    excused: list[bool] | None = None  # the versions explain the sampler's errors. `comparisons` fills it in
    repeated: bool  # an earlier rollout has the same tokens, so these are not independent draws
    copied: bool  # and the same logprobs, so the errors are not independent either


@dataclasses.dataclass(kw_only=True)
class CheckPlan(Sources):
    """What to compare, and counts of all that is left out. The comparisons wait on disk, in `spool`."""

    spool: Path
    model: str | None = None
    model_place: tuple[int, int] | None = None  # the line and the rollout that name it, if no argument does
    also_models: list[str] = dataclasses.field(default_factory=list)  # checkpoints that a side may have run
    trust_remote_code: bool = False
    dtype: str | None = None
    labels: dict[str, int] = dataclasses.field(default_factory=dict)  # tokens, by "T=0.7 p=0.9" or such
    not_compared: dict[str, collections.Counter] = dataclasses.field(default_factory=dict)  # by reason
    copies: collections.Counter = dataclasses.field(default_factory=collections.Counter)  # tokens, by label
    engines: list[str] = dataclasses.field(default_factory=list)  # those that the rollouts name
    rollouts: int = 0  # all that were read
    longest: int = 0  # the most tokens that a completion has, up to its last compared one
    longest_prompt: int = 0
    left_out: set[int] = dataclasses.field(default_factory=set)  # rollouts in the spool that are not compared
    masked: int = 0
    missing: int = 0
    trainer_missing: int = 0
    has_trainer: bool = False
    without_trainer: int = 0  # compared tokens in rollouts that have no trainer_logprobs
    outside_own_set: int = 0  # compared tokens that their own kept sets lack
    constrained: bool = False  # some rollouts were drawn under a grammar, which their kept sets stand for
    has_versions: bool = False
    judges_updated: bool = False  # no rollout begins with the trainer's version, so later tokens are judged
    excused: int = 0  # compared tokens whose errors the versions explain
    declared_gap: str | None = None  # "raw_logprobs" or "unfiltered", if some are stated to be that
    mode_remedies: dict[str, str] = dataclasses.field(default_factory=dict)  # for those, and "processed"
    keys: dict[str, str] = dataclasses.field(default_factory=dict)  # the user's names for the settings
    active: set[str] = dataclasses.field(default_factory=set)  # those of them that some rollout turns on
    notes: list[str] = dataclasses.field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) <= MAX_NOTES:
            self.notes.append(text if len(self.notes) < MAX_NOTES else "Further notes are left out.")

    def comparisons(self) -> Iterator[Comparison]:
        with open(self.spool, "rb") as file:
            while file.peek(1):
                one = pickle.load(file)
                if one.rollout in self.left_out:
                    continue
                yield dataclasses.replace(one, excused=self._excused(one)) if one.versions else one

    def _excused(self, one: Comparison) -> list[bool]:
        """Tokens from other weights than the trainer's, and those after them: an engine that keeps its KV
        cache through an update carries the old weights' errors on to the end of the request."""
        current = one.trainer_version
        if current is None:
            current = self.files[self.file_of(one.rollout)].newest_version
        stale = [version not in (current, NO_VERSION) for version in one.versions or ()]
        return stale if self.judges_updated else list(itertools.accumulate(stale, max))

    def leave_out(self, one: Comparison, reason: str) -> None:
        """Take back a comparison that the model turns out not to suit."""
        tokens = len(one.compared)
        self.left_out.add(one.rollout)
        self.labels[list(self.labels)[one.stated.label]] -= tokens
        self.copies[one.stated.label] -= one.copied * tokens
        self.not_compared.setdefault(reason, collections.Counter()).update(rollouts=1, tokens=tokens)
