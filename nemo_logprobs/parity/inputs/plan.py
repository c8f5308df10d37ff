"""Decide, before a model loads, which tokens are compared, and under which distribution.

The input is read once, so it may be a pipe. What the ranks need of it goes to a temporary file.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...config.text import near_miss
from ...config.values import PENALTIES
from ...edits import Edits
from ...policy import SamplingConfig
from ...rollouts.record import Rollout
from ...sampling import FLAGS, OFF, Sampling
from .engine import TrainerConfig, read_engine
from .sources import Source, Sources

NEUTRAL = OFF | PENALTIES  # every numeric sampling setting, with the value at which it does nothing
MAX_LABELS, MAX_NOTES = 32, 64  # further distinct settings, notes or reasons are pooled
_SHORT = {"temperature": "T", "top_k": "k", "top_p": "p", "min_p": "min_p"}
_SHORT |= {"repetition_penalty": "rep", "presence_penalty": "pres", "frequency_penalty": "freq"}
_REMEMBERED = 4096  # recent rollouts, among which duplicates are found


@dataclasses.dataclass(frozen=True, kw_only=True)
class Claim:
    """The distributions that a rollout's settings imply, as in `SamplingConfig`."""

    label: int  # an index into `CheckPlan.labels`
    drawn: Sampling
    reported: Sampling
    edits: Edits
    reports_edits: bool

    @property
    def reports_drawn(self) -> bool:
        return self.reported == self.drawn and (self.reports_edits or not self.edits)

    def stated(self) -> dict[str, float]:
        """The settings of the draws. Greedy decoding is scored at temperature 1."""
        numbers = {name: float(getattr(self.drawn, name) or off) for name, off in OFF.items()}
        numbers |= {name: float(getattr(self.edits, name)) for name in PENALTIES}
        return numbers | {name: getattr(self.drawn, name) for name in FLAGS}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """The tokens to compare in one rollout. A position is an index into `ids`."""

    line: int
    rollout: int  # its number in the input, from 1: a JSON array may have them all on one line
    claim: Claim
    ids: list[int]  # the prompt and the completion, up to the last token compared
    prompt_length: int
    sampled: list[int]  # positions; each run of them is one request
    compared: list[int]  # the positions that the lists below describe
    sampler: list[float]
    trainer: list[float | None]
    kept: list[list[int]] | None
    repeated: bool  # an earlier rollout has the same tokens, so these are not independent draws
    copied: bool  # and the same logprobs, so the errors are not independent either


@dataclasses.dataclass(kw_only=True)
class CheckPlan(Sources):
    """What to compare, and counts of all that is left out. The comparisons wait on disk, in `spool`."""

    spool: Path
    model: str | None = None
    model_line: int | None = None  # where the input names it, if no argument does
    also_models: list[str] = dataclasses.field(
        default_factory=list
    )  # other checkpoints that a side may have run
    trust_remote_code: bool = False
    dtype: str | None = None
    labels: dict[str, int] = dataclasses.field(default_factory=dict)  # tokens, by "T=0.7 p=0.9" or such
    not_compared: dict[str, collections.Counter] = dataclasses.field(default_factory=dict)  # by reason
    copies: collections.Counter = dataclasses.field(default_factory=collections.Counter)  # tokens, by label
    engines: list[str] = dataclasses.field(default_factory=list)  # those that the rollouts name
    masked: int = 0
    missing: int = 0
    trainer_missing: int = 0
    has_trainer: bool = False
    without_trainer: int = 0  # compared tokens in rollouts that have no trainer_logprobs
    strays: int = 0  # compared tokens that their own kept sets lack
    declared_gap: str | None = None  # "raw_logprobs" or "unfiltered", if some are stated to be that
    keys: dict[str, str] = dataclasses.field(default_factory=dict)  # the user's names for the settings
    active: set[str] = dataclasses.field(default_factory=set)  # those of them that some rollout turns on
    notes: list[str] = dataclasses.field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) <= MAX_NOTES:
            self.notes.append(text if len(self.notes) < MAX_NOTES else "Further notes are left out.")

    def comparisons(self) -> Iterator[Comparison]:
        with open(self.spool, "rb") as file:
            while file.peek(1):
                yield pickle.load(file)


def make_plan(
    source: str,
    rollouts: Iterable[tuple[int, Rollout]],
    spool: Path,
    overrides: Mapping[str, str],
    config: TrainerConfig | None = None,
    use_model: bool = True,
) -> CheckPlan:
    """Read every numbered rollout. `overrides` supplies or replaces the keys that say what produced them."""
    plan, first_line = CheckPlan(source=source, files=[Source(name=source)], spool=spool), None
    for name in (*NEUTRAL, "logprobs_mode"):
        plan.keys[name] = config.key(name) if config else name
    # Maps a hash to the number of the first rollout that had it: the cache keeps the first answer.
    first_with = functools.lru_cache(2 * _REMEMBERED)(lambda _: number)
    with open(spool, "wb") as file:
        for number, (line, rollout) in enumerate(rollouts, 1):
            named = rollout.model is not None and "model" not in overrides
            rollout = _overridden(plan, rollout, overrides)
            rollout = config.fill(rollout) if config else rollout
            if (fields := _select(plan, rollout, config)) is None:
                continue
            origin = {"model": rollout.model if use_model else None, "dtype": rollout.dtype}
            if first_line is None:
                first_line, plan.model, plan.dtype = line, origin["model"], origin["dtype"]
                plan.model_line = line if named else None
            for name, value in origin.items():
                if value != (first := getattr(plan, name)):
                    problem = f"{name} is {value!r}, but on line {first_line} it is {first!r}."
                    raise plan.error(line, f"{problem} Split the file, or pass --{name}.", number)
            if plan.model is None and rollout.trainer_logprobs is None:
                remedy = "Add that key, or pass --model" if use_model else "Leave out --no-model"
                problem = f"There is no model, and no trainer_logprobs to compare. {remedy}."
                raise plan.error(line, problem, number)
            draws = hash((fields["claim"].label, *fields["ids"]))
            values = hash(repr(fields))  # by repr, since hash(-1.0) == hash(-2.0)
            fields |= {"repeated": first_with(draws) != number, "copied": first_with(values) != number}
            plan.copies[fields["claim"].label] += fields["copied"] * len(fields["compared"])
            pickle.dump(Comparison(line=line, rollout=number, **fields), file)

    if first_line is None:
        counts = {"masked by loss_mask": plan.masked, "without a logprob": plan.missing}
        counts |= {f"left out ({reason})": count["tokens"] for reason, count in plan.not_compared.items()}
        account = "; ".join(f"{count:,} {why}" for why, count in counts.items() if count)
        raise ValueError(f"{source}: nothing compared. Its completion tokens: {account or 'none'}.")
    if plan.has_trainer and plan.without_trainer:
        plan.note(f"The trainer is not checked on {plan.without_trainer:,} tokens: no trainer_logprobs.")
    if copies := plan.copies.total():
        plan.note(f"{copies:,} tokens are in exact copies of other rollouts, and add nothing to the means.")
    return plan


def _overridden(plan: CheckPlan, rollout: Rollout, overrides: Mapping[str, Any]) -> Rollout:
    for name, value in overrides.items():
        if (stated := getattr(rollout, name)) not in (None, value):
            plan.note(f"The file's {name}, {stated}, is replaced by {value}.")
    for key in OFF.keys() & rollout.extra.keys():
        plan.note(f"{key} is ignored outside sampling_params. Move it there.")
    for key in rollout.extra:
        if (meant := _meant(key)) and getattr(rollout, meant) in (None, {}, [True] * len(rollout.token_ids)):
            plan.note(f"The key {key} is not read. If it is meant as {meant}, rename it.")
    return dataclasses.replace(rollout, **overrides)


@functools.lru_cache(maxsize=256)
def _meant(key: object) -> str | None:
    """The optional key that this may misspell. A typo in one of these would silently change the check."""
    known = ("trainer_logprobs", "sampling_params", "loss_mask", "sampling_mask")
    return near_miss(str(key).lower(), known, cutoff=0.88)


def _select(plan: CheckPlan, rollout: Rollout, trainer_config: TrainerConfig | None) -> dict[str, Any] | None:
    """Count a rollout's tokens in the plan. Returns its `Comparison`'s fields, if any token is compared."""
    sampled = [i for i, on in enumerate(rollout.loss_mask) if on]
    compared = [i for i in sampled if rollout.logprobs[i] is not None]
    plan.masked += len(rollout.token_ids) - len(sampled)
    plan.missing += len(sampled) - len(compared)
    try:
        config, notes = read_engine(rollout, trainer_config)
    except ValueError as error:
        reason = _admitted(str(error).rstrip("."), plan.not_compared, MAX_NOTES)
        plan.not_compared.setdefault(reason, collections.Counter()).update(rollouts=1, tokens=len(compared))
        return None
    trainer = rollout.trainer_logprobs
    if trainer is not None:
        plan.has_trainer = True
        plan.trainer_missing += sum(trainer[i] is None for i in sampled)
    else:
        plan.without_trainer += len(compared)
    if not compared:
        return None

    for note in notes:
        plan.note(note)
    engine = config.engine if rollout.engine_kind or rollout.engine_version else None
    if engine and engine not in plan.engines and len(plan.engines) < MAX_LABELS:
        plan.engines.append(engine)
    label = _admitted(_label(rollout, config), plan.labels, MAX_LABELS)
    plan.labels[label] = plan.labels.get(label, 0) + len(compared)
    ties = {name: getattr(config.drawn, name) for name in ("keep_top_k_ties", "keep_top_p_ties")}
    only_ties_differ = dataclasses.replace(config.reported, **ties) == config.drawn  # as under slime
    claim = Claim(
        label=list(plan.labels).index(label),
        drawn=config.reported if only_ties_differ else config.drawn,
        reported=config.reported if config.drawn.temperature else config.drawn,  # greedy is scored raw
        edits=config.edits,
        reports_edits=config.reports_edits,
    )
    plan.active |= {name for name in OFF if getattr(config.drawn, name) not in (None, 0, OFF[name])}
    if not claim.reports_drawn:
        plan.declared_gap = "raw_logprobs" if config.reported == Sampling() else "unfiltered"
    start = len(rollout.prompt_token_ids)
    kept = rollout.sampling_mask if config.drawn.temperature else None  # greedy is scored unfiltered
    plan.strays += sum(rollout.token_ids[i] not in kept[i] for i in compared if kept and kept[i])
    return {
        "claim": claim,
        "ids": rollout.prompt_token_ids + rollout.token_ids[: compared[-1] + 1],
        "prompt_length": start,
        "sampled": [start + i for i in sampled if i <= compared[-1]],
        "compared": [start + i for i in compared],
        "sampler": [rollout.logprobs[i] for i in compared],
        "trainer": [trainer[i] if trainer else None for i in compared],
        "kept": [kept[i] for i in compared] if kept and any(kept) else None,
    }


def _admitted(key: str, known: Mapping[str, object], limit: int) -> str:
    return key if key in known or len(known) < limit else "others"


def _label(rollout: Rollout, config: SamplingConfig) -> str:
    """The settings as the file states them, before the engine rounds any."""
    neutral = OFF | vars(Edits())
    values = {name: getattr(config.drawn, name) or OFF[name] for name in OFF} | vars(config.edits)
    active = {name: x for name, x in values.items() if x != neutral[name]}
    active = {name: x for name, x in active.items() if name not in ("stop_token_ids", "order")}
    words = [] if config.drawn.temperature else ["greedy"]
    for name, value in (active if words else {"temperature": 1} | active).items():
        stated = rollout.sampling_params.get(name, value)
        words.append(f"{_SHORT.get(name, name)}={stated:g}" if isinstance(stated, int | float) else name)
    raw = active and config.logprobs_mode == "raw_logprobs"
    return " ".join(words) + (" (raw)" if raw else "")
