"""Decide, before any rank starts, which tokens of a file are compared, and under which distribution."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from ..edits import Edits
from ..policy import SamplingConfig
from ..rollouts.reader import numbered
from ..rollouts.record import Rollout
from ..sampling import OFF, Sampling
from .engine import read_engine

_SHORT = {"temperature": "T", "top_k": "k", "top_p": "p", "min_p": "min_p"}
_SHORT |= {"repetition_penalty": "rep", "presence_penalty": "pres", "frequency_penalty": "freq"}

_UNREAD = {
    "trainer_logprobs": "trainer_logprobs are not checked: only the sampler's logprobs are.",
    "sampling_mask": "sampling_mask is not replayed: the kept sets are recomputed.",
    **{name: f"{name} is ignored outside sampling_params. Move it there." for name in OFF},
}
"""Keys that a user could fairly expect to count, and that don't."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """One rollout's share of the work."""

    line: int
    setting: str
    sampling: Sampling
    edits: Edits  # those that the sampler's logprobs include
    ids: list[int]  # the prompt and the completion, up to the last token compared
    prompt_length: int
    sampled: list[int]  # positions in `ids`; each run of them is one request
    recorded: dict[int, float]  # the sampler's logprob, by position in `ids`


@dataclasses.dataclass(kw_only=True)
class Plan:
    """What to compare, and an account of every token that is left out."""

    path: str
    model: str = ""
    dtype: str | None = None
    comparisons: list[Comparison] = dataclasses.field(default_factory=list)
    not_compared: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # reason: tokens by rollout
    masked: int = 0
    missing: int = 0
    notes: list[str] = dataclasses.field(default_factory=list)

    def note(self, text: str | None) -> None:
        if text and text not in self.notes:
            self.notes.append(text)


def make_plan(path: str, overrides: Mapping[str, str]) -> Plan:
    """Read a whole file. `overrides` supplies or replaces the keys that say what produced it."""
    plan = Plan(path=path)
    for line, rollout in numbered(path):
        for name, value in overrides.items():
            if (stated := getattr(rollout, name)) not in (None, value):
                plan.note(f"The file's {name}, {stated}, is replaced by {value}.")
        for key in rollout.extra:
            plan.note(_UNREAD.get(key))
        _add(plan, line, dataclasses.replace(rollout, **overrides))  # type: ignore[arg-type]

    if not plan.comparisons:
        counts = {"masked by loss_mask": plan.masked, "without a logprob": plan.missing}
        counts |= {f"left out ({reason})": sum(sizes) for reason, sizes in plan.not_compared.items()}
        account = "; ".join(f"{count:,} {why}" for why, count in counts.items() if count)
        raise ValueError(f"{path}: nothing compared. Its completion tokens: {account or 'none'}.")
    return plan


def _add(plan: Plan, line: int, rollout: Rollout) -> None:
    start = len(rollout.prompt_token_ids)
    sampled = {start + i: logprob for i, logprob in enumerate(rollout.logprobs) if rollout.loss_mask[i]}
    recorded = {position: logprob for position, logprob in sampled.items() if logprob is not None}
    plan.masked += len(rollout.token_ids) - len(sampled)
    plan.missing += len(sampled) - len(recorded)
    try:
        config, notes = read_engine(rollout)
    except ValueError as reason:
        plan.not_compared.setdefault(str(reason).rstrip("."), []).append(len(recorded))
        return
    if not recorded:
        return

    if not rollout.model:
        raise ValueError(f"{plan.path}, line {line}: There is no model. Add that key, or pass --model.")
    if not plan.comparisons:
        plan.model, plan.dtype = rollout.model, rollout.dtype
    for name in ("model", "dtype"):
        if getattr(rollout, name) != getattr(plan, name):
            raise ValueError(
                f"{plan.path}, line {line}: {name} is {getattr(rollout, name)!r}, but on line "
                f"{plan.comparisons[0].line} it is {getattr(plan, name)!r}. Split the file, or pass --{name}."
            )
    for note in notes:
        plan.note(note)
    last = max(recorded)
    comparison = Comparison(
        line=line,
        setting=_label(rollout, config),
        sampling=config.reported,
        edits=config.edits if config.reports_edits else Edits(),
        ids=(rollout.prompt_token_ids + rollout.token_ids)[: last + 1],
        prompt_length=start,
        sampled=[position for position in sampled if position <= last],
        recorded=recorded,
    )
    plan.comparisons.append(comparison)


def _label(rollout: Rollout, config: SamplingConfig) -> str:
    """The settings as the file states them, before the engine rounds any."""
    idle = {**OFF, **vars(Edits())}
    active = {name: getattr(config.drawn, name) or OFF[name] for name in OFF} | vars(config.edits)
    active = {
        name: value for name, value in active.items() if value != idle[name] and name != "stop_token_ids"
    }
    words = [] if config.drawn.temperature else ["greedy"]
    for name, value in (active if words else {"temperature": 1} | active).items():
        stated = rollout.sampling_params.get(name, value)
        words.append(f"{_SHORT.get(name, name)}={stated:g}" if isinstance(stated, int | float) else name)
    raw = active and config.logprobs_mode == "raw_logprobs"
    return " ".join(words) + (" (raw)" if raw else "")
