"""Read the rollouts into a plan: decide which tokens are compared, and under which distribution.

The input is read once, so it may be a pipe. What the ranks need of it goes to a temporary file.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...edits import Edits
from ...policy import SamplingConfig
from ...rollouts.dumps.file import RolloutFile
from ...rollouts.record import Rollout, unread_version
from ...sampling import OFF, Sampling
from ...text import near_miss
from .engine import TrainerConfig, mode_remedies, read_engine, with_settings, without_grammar
from .files import step_of
from .plan import MAX_LABELS, MAX_NOTES, NEUTRAL, NO_ROOM, NO_VERSION, CheckPlan, Comparison, Distributions
from .sources import Source

_SHORT = {"temperature": "T", "top_k": "k", "top_p": "p", "min_p": "min_p"}
_SHORT |= {"repetition_penalty": "rep", "presence_penalty": "pres", "frequency_penalty": "freq"}
_MANY_STEPS = (
    "The files are of several steps, and the model is one checkpoint, so a later step differs from it by "
    "whatever was learnt. Pass --no-model to compare only the trainer with the sampler."
)
_REMEMBERED = 4096  # recent rollouts, among which duplicates are found


def plan_files(
    source: str,
    files: Sequence[RolloutFile],
    spool: Path,
    overrides: Mapping[str, str],
    config: TrainerConfig | None = None,
    use_model: bool = True,
    params: Mapping[str, Any] | None = None,
) -> CheckPlan:
    """Read every rollout. `overrides` supplies or replaces the keys that say what produced them.

    `params` are the sampling settings of rollouts that state none. With a config, it has them already.
    """
    sources = [Source(name=file.name, unit=file.unit, step=step_of(file.name)) for file in files]
    plan = CheckPlan(source=source, files=sources, spool=spool)
    for name in (*NEUTRAL, "logprobs_mode"):
        plan.keys[name] = config.key(name) if config else name
    try:
        with open(spool, "wb") as out:
            for comparison in _comparisons(plan, files, overrides, config, use_model, params or {}):
                pickle.dump(comparison, out)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        problem = f"Cannot write the temporary file {spool}: {error.strerror}."
        raise OSError(f"{problem} Make room, or set TMPDIR to another folder.") from error

    notes = sum((file.notes for file in files), collections.Counter[str]())
    remarks = [f"{text}: {count:,}." for text, count in notes.items()]
    if not plan.labels:
        counts = {"masked by loss_mask": plan.masked, "without a logprob": plan.missing}
        counts |= {f"left out ({reason})": count["tokens"] for reason, count in plan.not_compared.items()}
        account = "; ".join(f"{count:,} {why}" for why, count in counts.items() if count)
        problem = f"{source}: nothing compared. Its completion tokens: {account or 'none'}."
        raise ValueError(" ".join([problem, *remarks]))
    if plan.model is None and not plan.has_trainer:
        remedy = "Pass --model, with the weights of that step" if use_model else "Leave out --no-model"
        problem = f"{source} has the sampler's logprobs, but not the trainer's, and there is no model."
        raise ValueError(" ".join([problem, *remarks, f"{remedy}. slime's train dumps have both sides'."]))
    plan.notes[:0] = remarks
    if plan.has_versions:
        plan.judges_updated = all(one.excused and one.excused[0] for one in plan.comparisons())
        plan.excused = sum(sum(one.excused or ()) for one in plan.comparisons())
    if plan.has_trainer and plan.without_trainer:
        plan.note(f"The trainer is not checked on {plan.without_trainer:,} tokens: no trainer_logprobs.")
    if copies := plan.copies.total():
        plan.note(f"{copies:,} tokens are in exact copies of other rollouts, and add nothing to the means.")
    if plan.model and len({file.step for file in sources} - {None}) > 1:
        plan.notes.insert(0, _MANY_STEPS)
    return plan


def _comparisons(
    plan: CheckPlan,
    files: Sequence[RolloutFile],
    overrides: Mapping[str, str],
    config: TrainerConfig | None,
    use_model: bool,
    params: Mapping[str, Any],
) -> Iterator[Comparison]:
    first = None
    # Maps a hash to the number of the first rollout that had it: the cache keeps the first answer.
    first_with = functools.lru_cache(2 * _REMEMBERED)(lambda _: plan.rollouts)
    for file, source in zip(files, plan.files, strict=True):
        source.first = plan.rollouts + 1
        for line, rollout in file.rollouts:
            number = plan.rollouts = plan.rollouts + 1
            named = rollout.model is not None and "model" not in overrides
            rollout = _overridden(plan, rollout, overrides)
            rollout = with_settings(rollout, file, config, params)
            if (fields := _select(plan, rollout, config)) is None:
                continue
            origin = {"model": rollout.model if use_model else None, "dtype": rollout.dtype}
            if first is None:
                first, plan.model, plan.dtype = (line, number), origin["model"], origin["dtype"]
                plan.model_place = first if named else None
            for name, value in origin.items():
                if value != (earlier := getattr(plan, name)):
                    problem = f"{name} is {value!r}, but on {plan.where([first])} it is {earlier!r}."
                    raise plan.error(line, f"{problem} Split the file, or pass --{name}.", number)
            if plan.model is None and rollout.trainer_logprobs is None and not file.trainer:
                remedy = "Add that key, or pass --model" if use_model else "Leave out --no-model"
                problem = f"There is no model, and no trainer_logprobs to compare. {remedy}."
                raise plan.error(line, problem, number)
            draws = hash((fields["stated"].label, *fields["ids"]))
            values = hash(repr(fields))  # by repr, since hash(-1.0) == hash(-2.0)
            fields |= {"repeated": first_with(draws) != number, "copied": first_with(values) != number}
            plan.copies[fields["stated"].label] += fields["copied"] * len(fields["compared"])
            yield Comparison(line=line, rollout=number, **fields)


def _overridden(plan: CheckPlan, rollout: Rollout, overrides: Mapping[str, Any]) -> Rollout:
    for name, value in overrides.items():
        if (stated := getattr(rollout, name)) not in (None, value):
            plan.note(f"The file's {name}, {stated}, is replaced by {value}.")
    if rollout.sampling_mask_logprobs and rollout.sampling_mask_logprobs != rollout.logprobs:
        plan.note("The sampler is checked by its logprobs. Its sampling_mask_logprobs are not compared.")
    for key in OFF.keys() & rollout.extra.keys():
        plan.note(f"{key} is ignored outside sampling_params. Move it there.")
    if unread := unread_version(rollout):
        plan.note(unread)
    for key in rollout.extra:
        if (meant := _meant(key)) is None or (unread and unread.startswith(meant)):
            continue
        if getattr(rollout, meant) in (None, {}, [True] * len(rollout.token_ids)):
            plan.note(f"The key {key} is not read. If it is meant as {meant}, rename it.")
    return dataclasses.replace(rollout, **overrides)


@functools.lru_cache(maxsize=256)
def _meant(key: object) -> str | None:
    """The optional key that this may misspell. A typo in one of these would silently change the check."""
    known = ("trainer_logprobs", "sampling_params", "loss_mask", "sampling_mask", "token_versions")
    return near_miss(str(key).lower(), known, cutoff=0.88)


def _select(plan: CheckPlan, rollout: Rollout, trainer_config: TrainerConfig | None) -> dict[str, Any] | None:
    """Count a rollout's tokens in the plan. Returns its `Comparison`'s fields, if any token is compared."""
    sampled = [i for i, on in enumerate(rollout.loss_mask) if on]
    compared = [i for i in sampled if rollout.logprobs[i] is not None]
    plan.masked += len(rollout.token_ids) - len(sampled)
    plan.missing += len(sampled) - len(compared)
    try:
        free = without_grammar(rollout, compared)
        resolved, notes = read_engine(free, trainer_config)
        if free is not rollout:
            _require_replay(resolved.config)
            plan.constrained = True
    except ValueError as error:
        reason = _admitted(str(error).rstrip("."), plan.not_compared, MAX_NOTES)
        plan.not_compared.setdefault(reason, collections.Counter()).update(rollouts=1, tokens=len(compared))
        return None
    config, trainer = resolved.config, rollout.trainer_logprobs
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
    plan.longest = max(plan.longest, compared[-1] + 1)
    plan.longest_prompt = max(plan.longest_prompt, len(rollout.prompt_token_ids))
    label = _admitted(_label(rollout, config), plan.labels, MAX_LABELS)
    plan.labels[label] = plan.labels.get(label, 0) + len(compared)
    drawn, reported = _distributions(config)
    stated = Distributions(
        label=list(plan.labels).index(label),
        drawn=drawn,
        reported=reported,
        edits=config.edits,
        reports_edits=config.reports_edits,
    )
    plan.active |= {name for name in OFF if getattr(config.drawn, name) not in (None, 0, OFF[name])}
    if not stated.reports_drawn:
        plan.declared_gap = "raw_logprobs" if config.reported == Sampling() else "unfiltered"
    if not (stated.reports_drawn and plan.mode_remedies):  # of several engines, the one with the gap
        plan.mode_remedies = mode_remedies(resolved.engine_kind, plan.keys["logprobs_mode"])
    start = len(rollout.prompt_token_ids)
    kept = rollout.sampling_mask if config.drawn.temperature else None  # greedy is scored unfiltered
    plan.outside_own_set += sum(rollout.token_ids[i] not in kept[i] for i in compared if kept and kept[i])
    return {
        "stated": stated,
        "versions": _versions(plan, rollout, compared),
        "trainer_version": rollout.trainer_version,
        "ids": rollout.prompt_token_ids + rollout.token_ids[: compared[-1] + 1],
        "prompt_length": start,
        "sampled": [start + i for i in sampled if i <= compared[-1]],
        "compared": [start + i for i in compared],
        "sampler": [rollout.logprobs[i] for i in compared],
        "trainer": [trainer[i] if trainer else None for i in compared],
        "kept": [kept[i] for i in compared] if kept and any(kept) else None,
    }


def _require_replay(config: SamplingConfig) -> None:
    drawn, reported = _distributions(config)
    if not drawn.temperature or reported != drawn or (config.edits and not config.reports_edits):
        raise ValueError(
            "Kept sets stand in for a grammar only if decoding is not greedy, and the logprobs are processed"
        )


def _versions(plan: CheckPlan, rollout: Rollout, compared: list[int]) -> list[int] | None:
    if rollout.token_versions is None:
        return None
    stated = (rollout.token_versions[i] for i in compared)
    versions = [NO_VERSION if version is None else version for version in stated]
    source = plan.files[plan.file_of(plan.rollouts)]
    source.newest_version = max(source.newest_version, *versions)
    plan.has_versions = True
    return versions


def _distributions(config: SamplingConfig) -> tuple[Sampling, Sampling]:
    """What is drawn from and what is reported, made equal where no logprob could tell them apart."""
    drawn, reported = config.drawn, config.reported
    filtered = drawn.top_k or drawn.top_p or drawn.min_p
    if drawn.temperature == 0 or (not filtered and drawn.temperature == reported.temperature):
        return drawn, drawn  # greedy is scored raw
    # slime's SGLang draws with ties kept, and reports with them cut. Its kept sets are the reported ones.
    ties = {name: getattr(drawn, name) for name in ("keep_top_k_ties", "keep_top_p_ties")}
    return (reported if dataclasses.replace(reported, **ties) == drawn else drawn), reported


def _admitted(key: str, known: Mapping[str, object], limit: int) -> str:
    return key if key in known or len(known) < limit else "others"


def _label(rollout: Rollout, config: SamplingConfig) -> str:
    """The settings as the file states them, before the engine rounds any."""
    neutral = OFF | vars(Edits())
    values = {name: getattr(config.drawn, name) or OFF[name] for name in OFF} | vars(config.edits)
    active = {
        name: x
        for name, x in values.items()
        if x != neutral[name] and name not in ("stop_token_ids", "order")
    }
    words = [] if config.drawn.temperature else ["greedy"]
    for name, value in (active if words else {"temperature": 1} | active).items():
        stated = rollout.sampling_params.get(name, value)
        words.append(f"{_SHORT.get(name, name)}={stated:g}" if isinstance(stated, int | float) else name)
    raw = active and config.logprobs_mode == "raw_logprobs"
    return " ".join(words) + (" (raw)" if raw else "")
