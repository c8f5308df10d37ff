"""The base class that gives a policy worker the sampler's logprobs."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..api import run, score, wrap
from ..config.load import Resolved, load_sampling, resolve
from ..config.recognise import refuse_misplaced_generation
from ..config.tree import snapshot
from ..config.watch import remembered
from ..distributed.dtensor import Layout, is_dtensor
from ..distributed.exchange import digest, raise_on_all_ranks, report_failure, text_digest
from ..edits import Editing, Edits
from ..kept import KeptSets
from ..ops.call import Head
from ..prepare.arguments import Arguments, vocabulary_group
from ..prepare.head import gather_head, meta_logits, validate_head
from ..result import TokenLogprobs
from ..sampling import OFF, Sampling
from .override import for_rows, for_tokens, sampling_facts
from .sequence import align, context_group, like_ids

_KEYWORDS = tuple(inspect.signature(load_sampling).parameters)[1:]


class SamplingLogprobsMixin:
    """Scores tokens as the inference engine does, from the settings in `self.cfg["generation"]`.

    It needs no `__init__`, and follows changes to the config. With no generation config it scores raw.

    Attributes:
        sampling_overrides: Keywords for `load_sampling`, such as {"engine_kind": "v0"}.
    """

    cfg: Any
    sampling_overrides: Mapping[str, Any] | None = None
    _warned_of: frozenset[str] = frozenset()

    def compute_logprobs(
        self,
        logits: Tensor,
        input_ids: Tensor,
        *,
        token_mask: Tensor | None = None,
        sampling: Sampling | None = None,
        distribution: Literal["reported", "drawn"] = "reported",
        reference: bool = False,
        tempered: bool = False,
        cu_seqlens: Tensor | None = None,
        cp_group: ProcessGroup | None = None,
        seq_index: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        softcap: float | None = None,
        logit_scale: float | None = None,
        logits_dtype: torch.dtype | None = None,
        max_scratch_bytes: int | None = None,
        reduce_hidden_grad: bool = True,
        group: ProcessGroup | None = None,
        vocab_start: int | None = None,
        vocab_size: int | None = None,
        outside: Literal["include", "-inf"] = "include",
        entropy: bool = False,
        unfiltered: bool = False,
        kept: KeptSets | None = None,
        token_rank: bool = False,
        inplace_backward: bool = False,
        check: bool = True,
        backend: str | None = None,
    ) -> TokenLogprobs:
        """Each token's logprob given those before it, for scoring and for training alike.

        The results are shaped like `input_ids`, with 0 at each sequence's first token and wherever
        `token_mask` is off. Under context parallelism they are plain tensors in sequence order on every
        rank, and gradients are not scaled by the group's size.

        Args:
            logits: [B, S, V]: whole, a DTensor, or this rank's part. Packed ones are [1, T, V]. With
                `weight`, the hidden states instead, [B, S, H].
            input_ids: [B, S] whole sequences, with no shift. -100 marks padding that was not in the prompt.
            token_mask: [B, S], on at the sampled tokens. Logits processors need it, and take each run of
                ones to be one request's output.
            sampling: Replaces the config's temperature and filters, but not its logits processors. Each
                number may be a tensor with a value for each sequence, or for each token of `input_ids`.
            distribution: The one that the engine's logprobs describe, or the one that it draws from.
            reference: That distribution with the temperature alone, as for `unfiltered_logprobs`.
            tempered: The logits are already divided by the config's temperature.
            cu_seqlens: The padded boundaries of packed sequences. `input_ids` then has a right-padded row
                for each sequence, or is packed too.
            cp_group: The ranks that share the sequences, in Megatron's zigzag unless `seq_index` is given.
                A DTensor split along the sequence brings its own.
            seq_index: The position of each row, for all those ranks in order.
            weight: The LM head's. With it, the logits never exist whole: see `linear_token_logprobs`.
            kept: The set that each token was drawn from, in row-major order: one for every token of
                `input_ids`, or for every one that `token_mask` has on.

        The other arguments are those of `linear_token_logprobs`.

        Raises:
            ValueError: For a bad argument or config. With `check`, on every rank of both groups.
        """
        head = None
        if weight is not None:
            head = Head(
                logits,
                weight,
                bias,
                softcap,
                max_scratch_bytes,
                reduce_hidden_grad,
                logit_scale,
                logits_dtype,
            )
            logits = meta_logits(head)
        layout = Layout(logits) if is_dtensor(logits) else None  # type: ignore[arg-type]
        tp, cp = vocabulary_group(group, layout), context_group(cp_group, logits)
        facts: dict[str, Any] = {}

        with raise_on_all_ranks(cp if check else None, "context-parallel", logits, facts):
            with report_failure(tp if check else None, "vocabulary", logits):
                try:  # first, since these may take collectives
                    head = None if head is None else gather_head(head, layout)
                    rows = align(logits, input_ids, token_mask, cu_seqlens, cp_group, seq_index, check)
                finally:
                    others = bias, softcap, logit_scale, logits_dtype, max_scratch_bytes
                    _check_head_arguments(head, reduce_hidden_grad, *others)
                replays = kept is not None and not reference
                chosen = _distribution(self, distribution, reference, tempered, replays, sampling is not None)
                if sampling is not None:
                    sampling = for_tokens(sampling, rows, reference, tempered)
                edits = chosen.edits
                if edits is not None and token_mask is None:
                    raise ValueError(
                        f"The generation config edits the logits ({_changes(edits)}), which depends "
                        "on where each output starts. Pass token_mask, with 1 at the sampled tokens."
                    )
                sets = rows.sets(kept, input_ids, logits) if replays else None
                editing = None if edits is None else Editing(edits, rows.history(), chosen.divided_by)
                if check and (tp is not None or cp is not None):
                    facts.update(outside=outside, entropy=entropy, unfiltered=unfiltered)
                    facts.update(token_rank=token_rank, inplace_backward=inplace_backward)
                    facts |= {"vocab_size": vocab_size, "passing kept": kept is not None, **rows.facts()}
                    facts |= {"the settings": chosen.digest, "dtype": logits.dtype}
                    facts["softcap and bias"] = softcap and float(softcap), bias is None
                    facts.update(logit_scale=float(logit_scale or 1), logits_dtype=logits_dtype)
                    facts["passing sampling"] = sampling is not None
                    facts |= {} if sampling is None else sampling_facts(sampling)
                    facts["kept"] = (
                        digest([kept.offsets + 1, kept.ids]) if kept is not None and replays else None
                    )
                given = Arguments(
                    "token_logprobs" if head is None else "linear_token_logprobs",
                    logits,
                    rows.targets(),
                    chosen.sampling if sampling is None else for_rows(sampling, rows),
                    group=group,
                    vocab_start=vocab_start,
                    vocab_size=vocab_size,
                    backend=backend,
                    outside=outside,
                    entropy=entropy,
                    unfiltered=unfiltered,
                    kept=sets,
                    token_rank=token_rank,
                    inplace_backward=inplace_backward,
                    head=head,
                    edits=editing,
                    rows=rows,
                    facts=facts,
                )
            results = run(score, given, check)
        results = rows.restore(results)
        return wrap(like_ids(results, input_ids, logits) if cp is None and is_dtensor(input_ids) else results)

    def _get_top_k_top_p_params(self) -> tuple[int | None, float | None]:
        """The filters behind the engine's logprobs. Each is None if it is off, or if those are raw."""
        sampling: Any = _distribution(self, "reported", False, False).sampling
        return sampling.top_k, sampling.top_p


def _check_head_arguments(head: Head | None, reduce_hidden_grad: Any, *others: Any) -> None:
    if head is not None:
        validate_head(head)
    elif reduce_hidden_grad is not True or any(other is not None for other in others):
        raise ValueError(
            "bias, softcap, logit_scale, logits_dtype, max_scratch_bytes and reduce_hidden_grad describe the "
            "LM head, so they need its weight. Pass that with the hidden states, or leave them out."
        )


class _Distribution(NamedTuple):
    """The distribution that a call scores under."""

    sampling: Sampling  # for the logits as they were given
    edits: Edits | None = None
    divided_by: float = 1.0  # the temperature that those logits are already divided by
    digest: int = 0  # of the three above
    warnings: tuple[str, ...] = ()


_RAW = _Distribution(Sampling(), digest=text_digest(repr((Sampling(), None, 1.0))))


def _distribution(
    worker: SamplingLogprobsMixin,
    distribution: str,
    reference: bool,
    tempered: bool,
    replays: bool = False,
    overridden: bool = False,
) -> _Distribution:
    """If the call has `overridden` the settings, only the logits processors matter, and `cfg` is optional."""
    if distribution not in ("reported", "drawn"):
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
def _cached_choice(*arguments: Any) -> _Distribution:
    return remembered(snapshot(arguments), _choose, *arguments)


def _choose(
    generation: Any, overrides: Any, distribution: str, reference: bool, tempered: bool, replays: bool
) -> _Distribution:
    resolved, warning = _load(generation, overrides), None
    loaded = resolved.config
    sampling, edits = loaded.drawn, loaded.edits
    if distribution == "reported":
        sampling, edits = loaded.reported, edits if loaded.reports_edits else Edits()
        if replays and any(getattr(loaded.reported, name) != getattr(loaded.drawn, name) for name in OFF):
            raise ValueError(
                f"kept was given, but the engine's logprobs ({loaded.logprobs_mode}) are not of the "
                "distribution that those sets filter. Set logprobs_mode to processed_logprobs, or pass "
                "distribution='drawn'."
            )
        warning = _warning(resolved)

    stated = resolved.stated["temperature"].value if "temperature" in resolved.stated else None
    divided_by = (stated or loaded.drawn.temperature or 1.0) if tempered else 1.0
    if reference or sampling.temperature == 0:
        sampling = Sampling(temperature=sampling.temperature or 1.0)
    sampling = dataclasses.replace(sampling, temperature=sampling.temperature / divided_by)
    chosen = sampling, _interned(edits) if edits and not reference else None, float(divided_by)
    return _Distribution(*chosen, text_digest(repr(chosen)), (*resolved.cautions, *filter(None, [warning])))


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


def _warning(resolved: Resolved) -> str | None:
    loaded, gap = resolved.config, resolved.gap_note
    return gap and (
        f"With {loaded.logprobs_mode}, {gap} The scores match the engine's, so a policy gradient taken from "
        "them is biased. Pass distribution='drawn' to score the distribution of the tokens instead."
    )


def _changes(edits: Edits) -> str:
    return ", ".join(name for name, value in vars(edits).items() if value != getattr(Edits(), name))
