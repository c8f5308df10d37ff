"""Each rollout's errors, token by token. They wait on disk until the size of rounding is known."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
import pickle
import tempfile
from collections.abc import Container, Iterator, Sequence
from typing import IO

import torch
from torch import Tensor

from ..inputs.plan import NO_ROOM, Comparison
from .noise import UNCERTAIN, Noise
from .table import SIDES, Table

_GOLDEN = (math.sqrt(5) - 1) / 2
_REMEMBERED = 2**17  # recent contexts, among which those that rollouts share are found


@dataclasses.dataclass(frozen=True)
class Trace:
    """Two sets of logprobs for the compared tokens of one rollout."""

    one: Comparison
    noise: Noise
    ours: Tensor  # without a model, the other side's
    theirs: Tensor  # NaN where there is none
    unfiltered: Tensor
    unit: Tensor  # of noise
    shared: int = 0  # this many tokens follow a context that an earlier rollout had, and share its rounding

    @functools.cached_property
    def sizes(self) -> Tensor:
        """The absolute errors, in units of noise. A missing logprob has none."""
        errors = self.noise.stabilise(self.ours) - self.noise.stabilise(self.theirs)
        return (errors.abs() / self.unit).nan_to_num(0)

    @functools.cached_property
    def uncertain(self) -> Tensor:
        return self.ours.minimum(self.theirs) < UNCERTAIN

    @functools.cached_property
    def coordinates(self) -> dict[str, Tensor]:
        """Where each token is. A turn is a run of sampled tokens, and the first is number 1."""
        sampled, position = torch.tensor(self.one.sampled), torch.tensor(self.one.compared)
        breaks = sampled.diff() > 1
        firsts, lasts = (
            torch.cat([sampled[:1], sampled[1:][breaks]]),
            torch.cat([sampled[:-1][breaks], sampled[-1:]]),
        )
        turn = torch.searchsorted(firsts, position, right=True)
        return {
            "position": position,
            "index": position - self.one.prompt_length,
            "turn": turn,
            "after_start": position - firsts[turn - 1],
            "before_end": lasts[turn - 1] - position,
        }

    @property
    def place(self) -> tuple[int, int]:
        return self.one.line, self.one.rollout

    def cut(self, count: int) -> Trace:
        """Its first `count` tokens, which a causal model scores as it did before."""
        one = self.one
        if count >= len(one.compared):
            return self
        end = one.compared[count - 1] + 1
        short = dataclasses.replace(
            one,
            ids=one.ids[:end],
            sampled=one.sampled[: bisect.bisect_left(one.sampled, end)],
            compared=one.compared[:count],
            sampler=one.sampler[:count],
            trainer=one.trainer[:count],
            kept=one.kept and one.kept[:count],
            versions=one.versions and one.versions[:count],
            excused=one.excused and one.excused[:count],
        )
        columns = {name: getattr(self, name)[:count] for name in ("ours", "theirs", "unfiltered", "unit")}
        return dataclasses.replace(self, one=short, **columns)


@dataclasses.dataclass(frozen=True)
class ScoredRollout:
    """What scoring gave for one rollout, in lists, which pickle quickly."""

    one: Comparison
    noise: Noise
    columns: list[list[float]]  # as `columns` gives them
    shared: int = 0

    def trace(self, side: str) -> Trace:
        *ours, unfiltered, unit = torch.tensor(self.columns, dtype=torch.float64)
        theirs = unit.new_tensor([math.nan if x is None else x for x in getattr(self.one, side)])
        if side == "sampler" and self.one.excused:
            theirs = theirs.masked_fill(torch.tensor(self.one.excused), math.nan)
        return Trace(self.one, self.noise, ours[SIDES.index(side)], theirs, unfiltered, unit, self.shared)


def columns(table: Table, noise: Noise) -> Tensor:
    """[4, rows]: what each side is compared with, our unfiltered logprobs, and the unit of noise."""
    if table.reported is None:
        error = table.error["sampler"]
        ours = [table.sampler + error, table.sampler.where(error != 0, table.trainer)]
        return torch.stack([*ours, torch.full_like(error, math.nan), noise.unit(table)])
    ours = [(table[side] + table.error[side]).where(~table[side].isnan(), table.reported) for side in SIDES]
    return torch.stack([*ours, table.unfiltered, noise.unit(table)])


@contextlib.contextmanager
def temporary_traces(noise: Noise) -> Iterator[Traces]:
    """In a file that has no name, so that nothing can be left behind."""
    try:
        with tempfile.TemporaryFile() as file:
            yield Traces(file, noise)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        problem = f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}."
        raise OSError(f"{problem} Make room, or set TMPDIR to another folder.") from error


class Traces:
    """The scores of every rollout, in `file`. They come back in the order of the batches, not the input's."""

    def __init__(self, file: IO[bytes], noise: Noise) -> None:
        self.noise, self.count, self.ids, self._file = noise, 0, 0, file
        self._contexts: set[int] = set()

    def add(self, comparisons: Sequence[Comparison], parts: Sequence[Tensor]) -> None:
        """`parts` are the `columns` of a batch's rows, in order."""
        each = torch.cat(list(parts), 1).split([len(one.compared) for one in comparisons], 1)
        for one, values in zip(comparisons, each, strict=True):
            pickle.dump(ScoredRollout(one, self.noise, values.tolist(), self._shared(one)), self._file)
            self.count, self.ids = self.count + 1, self.ids + len(one.ids)

    def of(self, side: str, count: int | None = None) -> Iterator[Trace]:
        """The side's traces, or `count` of them, evenly spread. Only one such iterator may be in use.

        They are picked by the golden ratio's multiples, so that a larger sample holds each smaller one.
        """
        chosen: Container[int] = range(self.count)
        if count is not None and count < self.count:
            chosen = set()
            for step in itertools.count():
                if len(chosen) == count:
                    break
                chosen.add(int((0.5 + step * _GOLDEN) % 1 * self.count))
        self._file.seek(0)
        for number in range(self.count):
            scores = pickle.load(self._file)
            if number in chosen:
                yield scores.trace(side)

    def _shared(self, one: Comparison) -> int:
        if len(self._contexts) > _REMEMBERED:
            self._contexts.clear()
        prefixes = list(itertools.accumulate(one.ids, lambda before, token: hash((before, token))))
        contexts = [prefixes[position - 1] for position in one.compared]
        count = sum(1 for _ in itertools.takewhile(self._contexts.__contains__, contexts))
        self._contexts.update(contexts)
        return count
