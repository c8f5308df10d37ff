"""The one call to the mixin that all of NeMo RL's logprob functions end in."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...distributed.dtensor import is_dtensor
from ...policy import SamplingLogprobsMixin
from ...sampling import Sampling
from .engine import Engine

Words = tuple[tuple[int, ...], ...]


def score(
    logits: Tensor, ids: Tensor, sampling: Sampling, engine: Engine, unfiltered: bool = False, **layout: Any
) -> tuple[Tensor, Tensor | None]:
    """Float32 [B, S] logprobs, and if asked for those without the filters. `layout` is for the mixin."""
    if not engine.bad_words:
        out = _worker(()).compute_logprobs(
            logits, ids, sampling=sampling, outside=engine.outside, unfiltered=unfiltered, **layout
        )
        return _whole(out.logprobs).float(), _whole(out.unfiltered_logprobs).float() if unfiltered else None

    if is_dtensor(ids) and layout.get("seq_index") is not None:  # They are in the order of the logits.
        ids = _whole(ids)[:, _whole(layout["seq_index"]).argsort()]
    banned = functools.partial(_without_bad_words, logits, _whole(ids), engine, layout)
    # The mixin's own unfiltered logprobs would have no bad words, unlike the reference policy's.
    return banned(sampling), banned(Sampling(temperature=sampling.temperature)) if unfiltered else None


def _without_bad_words(
    logits: Tensor, ids: Tensor, engine: Engine, layout: dict[str, Any], sampling: Sampling
) -> Tensor:
    """NeMo RL passes no token mask, and its prompts hold bad words, such as an image's placeholders.

    Their logprob would be -inf, and its loss multiplies by the mask, which gives NaN.
    """
    options = {"sampling": sampling, "outside": engine.outside, **layout}
    phrases = tuple(word for word in engine.bad_words if len(word) > 1)
    tokens = tuple(word for word in engine.bad_words if len(word) == 1)
    never_sampled = _ends_of(tokens, ids)
    ends_phrase = _ends_of(phrases, ids) & ~never_sampled

    mask = ~(never_sampled | ends_phrase)
    logprobs = _worker(engine.bad_words).compute_logprobs(logits, ids, token_mask=mask, **options).logprobs
    if phrases:  # The engine does sample a word's last token if the word began in the prompt.
        rest = _worker(tokens).compute_logprobs(logits, ids, token_mask=ends_phrase, **options)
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
def _worker(bad_words: Words) -> SamplingLogprobsMixin:
    worker = SamplingLogprobsMixin()
    if bad_words:  # Only vLLM is sent any.
        generation = {"backend": "v1", "logprobs_mode": "processed_logprobs", "bad_words": bad_words}
        worker.cfg = {"generation": generation}
    return worker


def _whole(value: Any) -> Tensor:
    return value.full_tensor() if is_dtensor(value) else value
