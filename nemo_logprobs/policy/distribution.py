"""From a worker's config to the distribution that a call of the mixin scores under."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..config.files import remembered
from ..config.load import Resolved, load_sampling, resolve
from ..config.settings import refuse_misplaced_generation
from ..config.tree import snapshot
from ..distributed.exchange import text_digest
from ..edits import Edits
from ..sampling import OFF, Sampling

_KEYWORDS = tuple(inspect.signature(load_sampling).parameters)[1:]


class Distribution(NamedTuple):
    """The distribution that a call scores under."""

    sampling: Sampling  # for the logits as they were given
    edits: Edits | None = None
    divided_by: float = 1.0  # the temperature that those logits are already divided by
    digest: int = 0  # of the three above
    warnings: tuple[str, ...] = ()


_RAW = Distribution(Sampling(), digest=text_digest(repr((Sampling(), None, 1.0))))


def choose_distribution(
    worker: Any,
    distribution: str | None,
    reference: bool,
    tempered: bool,
    replays: bool = False,
    overridden: bool = False,
) -> Distribution:
    """If the call has `overridden` the settings, only the logits processors matter, and `cfg` is optional."""
    if distribution not in (None, "reported", "drawn"):
        raise ValueError(f"distribution is {distribution!r}. It must be 'reported' or 'drawn'.")
    for name, value in (("reference", reference), ("tempered", tempered)):
        if not isinstance(value, bool):
            raise ValueError(f"{name} is {value!r}. It must be True or False.")
    if (cfg := getattr(worker, "cfg", None)) is None:
        if overridden:
            return _RAW
        raise ValueError(
            f"{type(worker).__name__} has no cfg. Set self.cfg to a config whose 'generation' holds the "
            "sampler's settings, or to {} for raw logprobs."
        )
    if isinstance(cfg, str | os.PathLike):
        raise ValueError(f"cfg is the path {cfg}. Set self.cfg to {{'generation': that path}}.")
    generation = cfg.get("generation") if isinstance(cfg, Mapping) else getattr(cfg, "generation", None)
    if generation is None:
        if torch.compiler.is_compiling():
            refuse_misplaced_generation(cfg)
        else:
            remembered(snapshot(cfg), refuse_misplaced_generation, cfg)
        return _RAW

    overrides = worker.sampling_overrides or {}
    chosen = _cached_choice(
        generation, overrides, distribution, reference, tempered, replays and not overridden
    )
    for warning in () if overridden else chosen.warnings:
        if warning not in worker._warned_of:
            worker._warned_of |= {warning}
            warnings.warn(warning, stacklevel=3)
    return chosen


@torch._disable_dynamo
def _cached_choice(*arguments: Any) -> Distribution:
    return remembered(snapshot(arguments), _choose, *arguments)


def _choose(
    generation: Any, overrides: Any, distribution: str | None, reference: bool, tempered: bool, replays: bool
) -> Distribution:
    resolved = _load(generation, overrides)
    loaded = resolved.config
    sampling, edits = loaded.drawn, loaded.edits
    if distribution == "reported":
        sampling, edits = loaded.reported, edits if loaded.reports_edits else Edits()
        if replays and any(getattr(loaded.reported, name) != getattr(loaded.drawn, name) for name in OFF):
            raise ValueError(
                f"kept was given, but the engine's logprobs ({loaded.logprobs_mode}) are not of the "
                "distribution that those sets filter. Set logprobs_mode to processed_logprobs, or leave "
                "distribution out."
            )

    stated = resolved.stated["temperature"].value if "temperature" in resolved.stated else None
    divided_by = (stated or loaded.drawn.temperature or 1.0) if tempered else 1.0
    if reference or sampling.temperature == 0:
        sampling = Sampling(temperature=sampling.temperature or 1.0)
    sampling = dataclasses.replace(sampling, temperature=sampling.temperature / divided_by)
    chosen = sampling, _interned(edits) if edits and not reference else None, float(divided_by)
    return Distribution(*chosen, text_digest(repr(chosen)), _warnings(resolved, distribution))


@functools.lru_cache(maxsize=16)
def _interned(edits: Edits) -> Edits:
    """The first of several equal ones: their tables are cached by identity, and each parse makes another."""
    return edits


def _load(generation: Any, overrides: Any) -> Resolved:
    """Turns every failure into a ValueError, so that all ranks raise the same one."""
    if not isinstance(overrides, Mapping) or not set(overrides) <= set(_KEYWORDS):
        raise ValueError(
            f"sampling_overrides is {overrides!r}. It must be a mapping with keys from {_KEYWORDS}."
        )
    try:
        return resolve(generation, overrides)
    except (OSError, ImportError) as error:
        raise ValueError(f"The generation config cannot be read: {error}") from error


def _warnings(resolved: Resolved, distribution: str | None) -> tuple[str, ...]:
    """A caller who names "drawn" knows that the engine may report something else, and is not told."""
    if resolved.gap_note is None or distribution == "drawn":
        return resolved.cautions
    if distribution == "reported":
        advice = (
            "The scores match the engine's, so a policy gradient taken from them is biased. Leave "
            "distribution out to score the one that the tokens were drawn from."
        )
    else:
        advice = (
            "The scores are of the one that they were drawn from. So take a ratio's old logprobs from this "
            "same call on the old weights, and not from the engine. distribution='drawn' silences this."
        )
    return (*resolved.cautions, f"With {resolved.config.logprobs_mode}, {resolved.gap_note} {advice}")
