"""Inject seeded faults into real recordings, and count how often the parity checker names them.

    PYTHONPATH=tests python -m parity_suites.faults --seed 1 --only v1 distilgpt2-float32

The model runs once for each recording, and its logits serve every fault. Each case is a line of JSON on
stderr. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import itertools
import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_logprobs import token_logprobs
from nemo_logprobs.config.values import PENALTIES
from nemo_logprobs.edits import History
from nemo_logprobs.ops.processors import edited_rows
from nemo_logprobs.parity.evidence.hypotheses import SIMPLEST_FIRST
from nemo_logprobs.parity.examine import examine
from nemo_logprobs.parity.inputs.engine import read_engine
from nemo_logprobs.parity.inputs.files import open_inputs
from nemo_logprobs.parity.inputs.read import plan_files
from nemo_logprobs.parity.report.summary import summarise
from nemo_logprobs.parity.scoring.model import ShardedModel, load
from nemo_logprobs.rollouts import Rollout

from .recordings import MODELS, SETTINGS, TOKENS, VLLM, Recording, from_transformers, from_vllm

MIN_MOVED, MOVE = 10, 1e-3
"""A fault counts if it moves this many tokens' logprobs by this much."""

CPU = torch.device("cpu")
NO_FILTER = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
Change = Callable[[Rollout], Rollout]


class CachingModel(ShardedModel):
    """Runs each sequence once, and reuses its logits for every fault."""

    def __init__(self, name: str, dtype: str) -> None:
        self.known: dict[tuple[object, ...], Tensor] = {}
        super().__init__(load(name, getattr(torch, dtype), CPU), CPU)

    def logits(self, ids: Tensor, wanted: Tensor, max_rows: int, cache: Any = None) -> Iterator[Tensor]:
        # Experiments change the model with hooks. The one on the embedding always makes the same change.
        if self.model._forward_pre_hooks or self.head._forward_hooks or self.model.training:
            return super().logits(ids, wanted, max_rows, cache)
        dithered = bool(self.model.get_input_embeddings()._forward_hooks)
        rows = zip(ids, wanted, strict=True)
        keys = [(dithered, *row[: int(on.nonzero()[-1]) + 1].tolist()) for row, on in rows]
        if not all(key in self.known for key in keys):
            logits = torch.cat(list(super().logits(ids, wanted, max_rows)))
            self.known.update(zip(keys, logits.split(wanted.sum(1).tolist()), strict=True))
        return iter(torch.cat([self.known[key] for key in keys]).split(max_rows))


@dataclasses.dataclass
class Case:
    fault: str
    side: str
    cause: str  # the fault's own, unless an earlier one gives the same logprobs
    rollouts: list[Rollout]
    moved: int = 0
    temperatures: dict[float, float] = dataclasses.field(default_factory=dict)  # the true one, by the stated


def rescore(rollout: Rollout, logits: Tensor) -> Tensor:
    """The logprobs that a rollout's settings give."""
    config, ids = read_engine(rollout)[0].config, torch.tensor(rollout.prompt_token_ids + rollout.token_ids)
    ends = torch.arange(len(rollout.prompt_token_ids), len(ids))
    if config.edits and config.reports_edits:
        history = History(ids, torch.zeros_like(ends), torch.full_like(ends, int(ends[0])), ends)
        logits = edited_rows(logits, (torch.arange(len(ends)),), config.edits, history)
    return token_logprobs(logits, ids[ends], config.reported).logprobs


def having(**values: Any) -> Change:
    """Other settings, each a value or a function of the old one. Greedy rollouts stay as they are."""

    def change(one: Rollout) -> Rollout:
        old = one.sampling_params
        new = {name: value(old[name]) if callable(value) else value for name, value in values.items()}
        return dataclasses.replace(one, sampling_params=old | new) if old["temperature"] else one

    return change


def other_order(one: Rollout) -> Rollout:
    change = having(min_p_last=not read_engine(one)[0].config.drawn.min_p_last)
    return change(one) if one.sampling_params.get("min_p") else one


class Injector:
    def __init__(self, recording: Recording, seed: int) -> None:
        self.recording, self.random = recording, random.Random(f"{seed} {recording.name}")
        self.rollouts = recording.rollouts
        self.sound = self.scores(lambda one: one)
        self.simple = {
            "raw_logprobs": having(temperature=1.0, min_tokens=0, **NO_FILTER, **PENALTIES),
            "unfiltered": having(**NO_FILTER),
        }
        self.simple_scores = {cause: self.scores(change) for cause, change in self.simple.items()}

    def scores(self, change: Change) -> list[Tensor]:
        return [rescore(change(one), x) for one, x in zip(self.rollouts, self.recording.logits, strict=True)]

    def cases(self) -> Iterator[Case]:
        yield Case("clean", "both", "none", self.written("trainer", self.sound))
        if self.rollouts[0].logprobs_mode == "raw_logprobs":
            processed = functools.partial(dataclasses.replace, logprobs_mode="processed_logprobs")
            yield self.misstated("raw logprobs", "raw_logprobs", processed)
            return
        pick, side = self.random.choice, lambda: self.random.choice(["sampler", "trainer"])
        yield self.computed("raw logprobs", "raw_logprobs", side(), self.simple["raw_logprobs"])
        yield self.computed("filter missing", "unfiltered", side(), self.simple["unfiltered"])
        yield self.computed("temperature twice", "temperature", side(), having(temperature=lambda t: t * t))
        yield self.computed("min-p's order", "min_p_order", "trainer", other_order)
        yield self.misstated("min-p's order", "min_p_order", other_order)

        # A trainer's fault strikes all of a recording's settings. Of the sampler's, one is misstated.
        factor = pick([-1, 1]) * self.random.uniform(0.03, 0.35)
        changes = {
            "temperature": {"temperature": lambda t: round(t * (1 + factor), 3)},
            "top-k": {"top_k": pick([3, 5, 10, 20, 100])},
            "top-p": {"top_p": pick([0.7, 0.8, 0.85, 0.92, 0.97, 0.99])},
            "min-p": {"min_p": pick([0.01, 0.03, 0.1, 0.2])},
            "penalty": pick(
                [
                    {"repetition_penalty": pick([1.02, 1.05, 1.1, 1.3])},
                    {"presence_penalty": pick([0.1, 0.5, 1.5])},
                    {"frequency_penalty": pick([0.05, 0.1, 0.5])},
                ]
            ),
        }
        for name, values in changes.items():
            cause = name if name in ("temperature", "penalty") else "filter"
            yield self.computed(f"another {name}", cause, "trainer", having(**values))
            yield self.misstated(f"another {name}", cause, self.somewhere(having(**values)))
        yield self.misstated("undeclared penalties", "penalty", having(**PENALTIES))

        shift, shifted_side = pick([-1, 1]), side()
        recorded = [torch.tensor(one.logprobs) for one in self.rollouts]
        values = recorded if shifted_side == "sampler" else self.sound
        rolled = [torch.nn.functional.pad(x, (shift, -shift)) for x in values]
        rollouts = self.written(shifted_side, rolled)
        yield Case("shift by one", shifted_side, "shifted", rollouts, _moved(values, rolled))

    def somewhere(self, change: Change) -> Change:
        """The change, for the rollouts of one random setting that is not greedy."""
        sampled = [one for one in self.rollouts if one.sampling_params["temperature"]]
        chosen = self.random.choice(sampled).sampling_params | {"seed": None}
        return lambda one: change(one) if one.sampling_params | {"seed": None} == chosen else one

    def written(self, side: str, values: list[Tensor]) -> list[Rollout]:
        key = "logprobs" if side == "sampler" else "trainer_logprobs"
        pairs = zip(self.rollouts, values, strict=True)
        return [dataclasses.replace(one, **{key: x.tolist()}) for one, x in pairs]

    def computed(self, fault: str, cause: str, side: str, change: Change) -> Case:
        """The side computes its logprobs with other settings than the stated, true ones."""
        values = self.scores(change)
        same = {other for other, scores in self.simple_scores.items() if not _moved(values, scores, 1e-4)}
        cause = min({cause} | same, key=SIMPLEST_FIRST.index)
        temperatures = _temperatures((one, change(one)) for one in self.rollouts)
        return Case(fault, side, cause, self.written(side, values), _moved(values, self.sound), temperatures)

    def misstated(self, fault: str, cause: str, change: Change) -> Case:
        """The sampler's own logprobs, under other settings than it had."""
        stated = [change(one) for one in self.rollouts]
        changed = [(new, old) for new, old in zip(stated, self.rollouts, strict=True) if new != old]

        def sampled_by(one: Rollout) -> tuple[object, ...]:
            config = read_engine(one)[0].config
            return config.drawn, config.edits

        # The true settings may be the stated ones with no filter, or with nothing at all.
        same = {
            other
            for other, simple in self.simple.items()
            if all(sampled_by(simple(new)) == sampled_by(old) for new, old in changed)
        }
        cause, moved = min({cause} | same, key=SIMPLEST_FIRST.index), _moved(self.scores(change), self.sound)
        return Case(fault, "sampler", cause, stated, moved, _temperatures(changed))


def _temperatures(pairs: Iterable[tuple[Rollout, Rollout]]) -> dict[float, float]:
    """The true temperatures by the stated ones, each as its engine rounds it."""
    values = ([float(read_engine(one)[0].config.drawn.temperature) for one in pair] for pair in pairs)
    return {float(f"{stated:.6g}"): true for stated, true in values}


def _moved(first: Iterable[Tensor], second: Iterable[Tensor], by: float = MOVE) -> int:
    return sum(int(((a - b).abs() > by).sum()) for a, b in zip(first, second, strict=True))


def check(rollouts: list[Rollout], model: ShardedModel) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        plan = plan_files(*open_inputs(rollouts)[:2], Path(folder, "plan"), {})
        outcome = examine(plan, model)
        assert outcome is not None
        return summarise(plan, outcome, 1, "cpu", None).to_dict()


@torch.no_grad()
def run(recording: Recording, seed: int, faults: Callable[[Case], bool] = bool) -> Iterator[dict[str, Any]]:
    """A result for each case that moves enough tokens."""
    first = recording.rollouts[0]
    model = CachingModel(str(first.model), str(first.dtype))
    for case in filter(faults, Injector(recording, seed).cases()):
        if case.fault != "clean" and case.moved < MIN_MOVED:
            continue
        report = check(case.rollouts, model)
        found = {side: entry or {"cause": "none"} for side, entry in report["diagnosis"].items()}
        right = all(
            entry["cause"] == (case.cause if side == case.side else "none") for side, entry in found.items()
        )
        entry = found["sampler" if case.side == "both" else case.side]
        error = None
        if right and entry["cause"] == "temperature":
            true = case.temperatures[entry["declared"]["temperature"]]
            error = abs(entry["fitted"]["temperature"] / true - 1)
        yield {
            "recording": recording.name,
            "dtype": first.dtype,
            "fault": case.fault,
            "side": case.side,
            "moved": case.moved,
            "expected": case.cause,
            "right": right and (report["verdict"] == "mismatch") == (case.fault != "clean"),
            "verdict": report["verdict"],
            "found": {
                side: [one["cause"], one.get("fitted"), one.get("evidence")] for side, one in found.items()
            },
            "temperature_error": error,
        }


def recordings(seed: int) -> Iterator[tuple[str, Callable[[], Recording]]]:
    yield from ((name, functools.partial(from_vllm, name)) for name in VLLM)
    for model, dtype, setting in itertools.product(MODELS, TOKENS, range(len(SETTINGS))):
        if (model, dtype) != ("smollm2", "bfloat16"):  # vLLM's recordings are of that
            record = functools.partial(from_transformers, model, dtype, setting, seed)
            yield f"{model}-{dtype}-{setting}", record


def tabulate(results: list[dict[str, Any]]) -> bool:
    """Print the table, and return whether the targets are met."""
    cells: dict[str, dict[str, list[bool]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for result in results:
        for row in [result["fault"], *["all faults"] * (result["fault"] != "clean")]:
            cells[row][result["dtype"]].append(result["right"])
    print(f"| Fault | {' | '.join(TOKENS)} |\n|---|---|---|")
    for fault in sorted(cells, key=lambda name: name in ("all faults", "clean")):
        counts = (f"{sum(cells[fault][d])} of {len(cells[fault][d])}" for d in TOKENS)
        print(f"| {fault} | {' | '.join(counts)} |")
    errors = {d: [r["temperature_error"] or 0 for r in results if r["dtype"] == d] for d in TOKENS}
    print("Largest error of a fitted temperature:", {d: f"{max(errors[d], default=0):.2%}" for d in TOKENS})
    exact, half = (cells["all faults"][dtype] for dtype in TOKENS)
    no_false_alarm = all(all(rights) for rights in cells["clean"].values())
    faults_named = all(exact) and sum(half) >= 0.9 * len(half)
    return no_false_alarm and faults_named and max(itertools.chain(*errors.values())) <= 0.02


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1, help="of the faults, and of transformers' recordings")
    parser.add_argument("--only", nargs="+", default=[""], help="the recordings whose names contain these")
    args, results = parser.parse_args(), []
    for name, record in recordings(args.seed):
        if not any(text in name for text in args.only):
            continue
        for result in run(record(), args.seed):
            results.append(result)
            print(json.dumps(result), file=sys.stderr)
    if not results:
        parser.error(f"no recording's name contains any of {args.only}")
    return 0 if tabulate(results) else 1


if __name__ == "__main__":
    sys.exit(main())
