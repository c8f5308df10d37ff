"""One engine for a process group."""

from __future__ import annotations

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist

from ...distributed.exchange import gather_or_raise
from ..prompts import Prompt, checked
from ..record import Rollout
from ..request import read_arguments
from .base import Engine, Progress, as_list

_KINDS = (ValueError, ImportError, TimeoutError, ConnectionError, OSError)


class CollectiveEngine:
    """An engine's `generate` and `score`, which every rank calls together, each with its own prompts or none.

    Ranks whose other arguments are the same share batches. An error anywhere is raised on every rank.
    The others wait in a collective while the engine runs, so the group's timeout must allow for that.

    Args:
        load: Makes the engine. It is called once, on `src` alone, by the first call.
        src: The rank in `group` that holds the engine. Only its `progress` is called.
    """

    def __init__(
        self, load: Callable[[], Engine], *, group: dist.ProcessGroup | None = None, src: int = 0
    ) -> None:
        if not dist.is_initialized():
            raise ValueError("There is no process group. Call init_process_group, or use the engine itself.")
        if not 0 <= src < (size := dist.get_world_size(group)):
            raise ValueError(f"src is {src}. It must be a rank of the group, which has {size}.")
        self._load, self._group, self._src = load, group, src
        self._engine: Engine | None = None

    def generate(self, prompts: Iterable[Prompt], **arguments: Any) -> list[Rollout]:
        """This rank's rollouts. The arguments are `Engine.generate`'s."""
        return self._call("generate", prompts, arguments)

    def score(self, sequences: Iterable[Prompt | Rollout], **arguments: Any) -> list[Rollout]:
        """This rank's scores. The arguments are `Engine.score`'s."""
        return self._call("score", sequences, arguments)

    def close(self) -> None:
        """Close the engine, on the rank that holds it. This is not a collective."""
        if self._engine:
            self._engine.close()

    def __enter__(self) -> CollectiveEngine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, prompts: Any, arguments: dict[str, Any]) -> list[Rollout]:
        progress = arguments.pop("progress", None)
        options = {name: arguments.pop(name) for name in ("logprobs", "batch_size") if name in arguments}
        rank, size = dist.get_rank(self._group), dist.get_world_size(self._group)
        with self._raising_everywhere(f"rank {rank}"):
            given = enumerate(as_list(prompts))
            prompts = [p if isinstance(p, Rollout) else checked(f"Prompt {at}", p) for at, p in given]
            params, counts = read_arguments(arguments, len(prompts))
            keywords = options | (params if method == "generate" else arguments)
            call = pickle.dumps(((method, keywords), prompts, counts))
        calls: Any = [None] * size if rank == self._src else None
        dist.gather_object(call, calls, group=self._group, group_dst=self._src)
        with self._raising_everywhere(f"rank {rank}, with every rank's prompts"):
            results = self._run(list(map(pickle.loads, calls)), progress) if rank == self._src else None
        mine: list[Any] = [None]
        dist.scatter_object_list(mine, results, group=self._group, group_src=self._src)
        return mine[0]

    @contextlib.contextmanager
    def _raising_everywhere(self, where: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # Ctrl-C and sys.exit too: the others are waiting
            gather_or_raise(_portable(error, where), self._group, cause=error)
        else:
            gather_or_raise(None, self._group)

    def _run(self, calls: list[Any], progress: Progress | None) -> list[list[Rollout]]:
        self._engine = self._engine or self._load()
        kinds = [kind for kind, _, _ in calls]
        streams: dict[int, Iterator[Rollout]] = {}
        for first in dict.fromkeys(map(kinds.index, kinds)):
            (method, keywords), alike = kinds[first], [call for call in calls if call[0] == kinds[first]]
            prompts, counts = ([item for call in alike for item in call[part]] for part in (1, 2))
            counted = {"n": counts} if method == "generate" else {}
            run = getattr(self._engine, method)
            streams[first] = iter(run(prompts, progress=progress, **keywords, **counted))
        return [list(itertools.islice(streams[kinds.index(kind)], sum(counts))) for kind, _, counts in calls]


def _portable(error: BaseException, where: str) -> Exception:
    """An error of a built-in type, which is sure to unpickle."""
    kind = next((kind for kind in _KINDS if isinstance(error, kind)), None)
    return kind(f"On {where}: {error}") if kind else RuntimeError(f"On {where}: {error!r}")
