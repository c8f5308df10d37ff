"""The one call to the mixin that all of NeMo RL's logprob functions end in."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...distributed.dtensor import is_dtensor
from ...edits import Edits
from ...policy import SamplingLogprobsMixin
from ...sampling import Sampling
from ..seams import arguments
from .engine import Engine

Words = tuple[tuple[int, ...], ...]

# The DTensor workers score a pack as one sequence, but a repetition penalty has to know where each begins.
# So the packed ids carry their boundaries, as this attribute.
_BOUNDARIES = "nemo_logprobs_cu_seqlens"


def marking_boundaries(pack_sequences: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the v1 worker's packing, since that worker scores inline."""

    @functools.wraps(pack_sequences)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        lengths = arguments(pack_sequences, *args, **kwargs).arguments["input_lengths"]
        results = pack_sequences(*args, **kwargs)
        setattr(results[0], _BOUNDARIES, F.pad(lengths.cumsum(0), (1, 0)))
        return results

    return wrapped


def with_pack_boundaries(process: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps the v2 worker's post-processor."""

    @functools.wraps(process)
    def wrapped(*args: Any, **kwargs: Any) -> Tensor:
        given = arguments(process, *args, **kwargs).arguments
        if given["self"].enable_seq_packing:
            inputs = given["processed_inputs"]
            setattr(inputs.input_ids, _BOUNDARIES, inputs.flash_attn_kwargs.cu_seqlens_q)
        return process(*args, **kwargs)

    return wrapped


def score(
    logits: Tensor, ids: Tensor, sampling: Sampling, engine: Engine, unfiltered: bool = False, **layout: Any
) -> tuple[Tensor, Tensor | None]:
    """Float32 [B, S] logprobs, and if asked for those without top-k and top-p. `layout` is for the mixin."""
    if not engine.edits and engine.rules.min_p is None:
        out = _worker(engine.edits).compute_logprobs(
            logits, ids, sampling=sampling, outside=engine.outside, unfiltered=unfiltered, **layout
        )
        return _whole(out.logprobs).float(), _whole(out.unfiltered_logprobs).float() if unfiltered else None

    if is_dtensor(ids) and layout.get("seq_index") is not None:  # They are in the order of the logits.
        ids = _whole(ids)[:, _whole(layout["seq_index"]).argsort()]
    bounds = getattr(ids, _BOUNDARIES, None)
    if bounds is not None:  # Any rows after the last sequence are padding.
        layout["cu_seqlens"] = F.pad(bounds, (0, 1), value=ids.shape[1])
    edited = functools.partial(_with_edits, logits, _whole(ids), engine, layout)
    if not unfiltered:
        return edited(sampling), None
    # The mixin's own unfiltered logprobs would have the temperature alone, unlike the reference policy's.
    return edited(sampling), edited(dataclasses.replace(sampling, top_k=None, top_p=None))


def _with_edits(
    logits: Tensor, ids: Tensor, engine: Engine, layout: dict[str, Any], sampling: Sampling
) -> Tensor:
    """NeMo RL passes no token mask, and its prompts hold bad words, such as an image's placeholders.

    Their logprob would be -inf, and its loss multiplies by the mask, which gives NaN. The repetition penalty
    treats prompt and output alike, so it needs no mask.
    """
    options = {"sampling": sampling, "outside": engine.outside, **layout}
    phrases = tuple(word for word in engine.edits.bad_words if len(word) > 1)
    tokens = tuple(word for word in engine.edits.bad_words if len(word) == 1)
    never_sampled = _ends_of(tokens, ids)
    ends_phrase = _ends_of(phrases, ids) & ~never_sampled

    mask = ~(never_sampled | ends_phrase)
    logprobs = _worker(engine.edits).compute_logprobs(logits, ids, token_mask=mask, **options).logprobs
    if phrases:  # The engine does sample a word's last token if the word began in the prompt.
        worker = _worker(dataclasses.replace(engine.edits, bad_words=tokens))
        rest = worker.compute_logprobs(logits, ids, token_mask=ends_phrase, **options)
        logprobs = logprobs + rest.logprobs
    return logprobs.float()


def _ends_of(words: Words, ids: Tensor) -> Tensor:
    """Bool [B, S]: the tokens that complete one of the words."""
    ends = torch.zeros_like(ids, dtype=torch.bool)
    for word in words:
        windows = F.pad(ids, (len(word) - 1, 0), value=-1).unfold(1, len(word), 1)  # [B, S, len(word)]
        ends |= (windows == ids.new_tensor(word)).all(2)
    return ends


@functools.cache
def _worker(edits: Edits) -> SamplingLogprobsMixin:
    worker = SamplingLogprobsMixin()
    if edits:  # Only vLLM has any.
        stated = {"bad_words": edits.bad_words, "repetition_penalty": edits.repetition_penalty}
        worker.cfg = {"generation": {"backend": "v1", "logprobs_mode": "processed_logprobs", **stated}}
    return worker


def _whole(value: Any) -> Tensor:
    return value.full_tensor() if is_dtensor(value) else value
