"""What the formats share.

A `Step` is one position: the `Logprob` of the token there, and those of the top tokens at that position.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..record import Logprob, Rollout, as_logprob, bad, validated

Step = tuple[Logprob, list[Logprob]]

_COLUMNS = ("token_ids", "logprobs", "ranks", "decoded_tokens", "top_logprobs")


def columns(steps: Sequence[Step], prefix: str = "") -> dict[str, Any]:
    """Steps as a rollout's fields, less the empty ones. `prefix` is "prompt_", or "" for the completion."""
    lists: list[Any] = [[entry[field] for entry, _ in steps] for field in range(4)]
    lists.append(
        [sorted(listed, key=lambda e: math.inf if e.logprob is None else -e.logprob) for _, listed in steps]
    )
    return {
        prefix + name: values
        for name, values in zip(_COLUMNS, lists, strict=True)
        if name in _COLUMNS[:2] or any(value not in (None, []) for value in values)
    }


def steps_of(rollout: Rollout, prefix: str = "") -> list[Step]:
    lists = [getattr(rollout, prefix + name) or itertools.repeat(None) for name in _COLUMNS[1:]]
    rows = zip(getattr(rollout, f"{prefix}token_ids"), *lists, strict=False)
    return [(Logprob(*entry), listed or []) for *entry, listed in rows]


@contextlib.contextmanager
def reading(shape: str) -> Iterator[None]:
    """Turn a missing key or a wrong type in another project's data into a ValueError."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, TypeError) as error:
        raise ValueError(f"This is not {shape} ({error!r}). Pass one, whole.") from error


def as_entry(token: Any, logprob: Any, rank: Any = None, text: Any = None) -> Logprob:
    try:
        logprob = as_logprob(logprob)
    except ValueError as expected:
        raise bad(f"The logprob of token {token}", logprob, str(expected)) from None
    return Logprob(None if token is None else int(token), logprob, None if logprob is None else rank, text)


def with_shared_ranks(entry: Logprob, listed: list[Logprob]) -> Step:
    """Give tokens of equal logprob the best of their ranks: a tie that vLLM V1 ranks 2, 3 becomes 2, 2."""
    best = {e.logprob: e.rank for e in sorted((entry, *listed), key=lambda e: -(e.rank or 0)) if e.rank}
    entry, *listed = (e._replace(rank=best.get(e.logprob)) for e in (entry, *listed))
    return entry, listed


def zip_tokens(ids: Sequence[Any], entries: Sequence[Any]) -> Iterable[tuple[Any, Any]]:
    if len(ids) != len(entries):
        raise ValueError(
            f"There are {len(ids)} tokens but {len(entries)} logprobs. Pass a whole reply, without echo."
        )
    return zip(ids, entries, strict=True)


def same_prompt(rollouts: Iterable[Rollout]) -> list[Rollout]:
    rollouts = validated(rollouts)
    if not rollouts or any(other.prompt_token_ids != rollouts[0].prompt_token_ids for other in rollouts):
        raise ValueError("This format holds one prompt. Pass one or more samples of the same prompt.")
    return rollouts


def id_of(entry: Logprob) -> int:
    if entry.token_id is None:
        raise ValueError(f"This format needs an id for {entry.decoded_token!r}. Ask the server for ids.")
    return entry.token_id
