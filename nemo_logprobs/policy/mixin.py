"""The base class that gives a policy worker the sampler's logprobs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..api.tokens import score_tokens
from ..distributed.dtensor import Layout, is_dtensor
from ..distributed.exchange import MustMatch, digest, raise_on_all_ranks, report_failure
from ..edits import Edits, ProcessorInputs
from ..kept import KeptSets
from ..kernels.state import Results
from ..ops.call import Head
from ..prepare.agreement import BatchChecks
from ..prepare.arguments import Asked, Options, vocabulary_group
from ..prepare.head import gather_head, stand_in_logits, validate_head
from ..result import TokenLogprobs
from ..sampling import Sampling
from .distribution import choose_distribution
from .override import for_rows, for_tokens, sampling_to_match
from .sequence import align, context_group, like_ids


class SamplingLogprobsMixin:
    """Scores tokens as the inference engine drew them, from the settings in `self.cfg["generation"]`.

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
        distribution: Literal["drawn", "reported"] | None = None,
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
        sample_grad_below: float | None = None,
        group: ProcessGroup | None = None,
        vocab_start: int | None = None,
        vocab_size: int | None = None,
        outside: Literal["include", "-inf"] = "include",
        entropy: bool = False,
        unfiltered: bool = False,
        kept: KeptSets | None = None,
        token_rank: bool = False,
        logsumexp: bool = False,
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
            distribution: The one that the engine draws from, or the one that its logprobs describe. By
                default the first, with one warning if the two differ.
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
        options = Options(group, vocab_start, vocab_size, check, backend)
        asked = Asked(outside, entropy, unfiltered, token_rank, logsumexp)
        head_options = (
            bias,
            softcap,
            max_scratch_bytes,
            reduce_hidden_grad,
            logit_scale,
            logits_dtype,
            sample_grad_below,
        )
        head = None if weight is None else Head(logits, weight, *head_options)
        if head is not None:
            logits = stand_in_logits(head)
        layout = Layout(logits) if is_dtensor(logits) else None
        tp, cp = vocabulary_group(group, layout), context_group(cp_group, logits)
        must_match: MustMatch = {}

        with raise_on_all_ranks(cp if check else None, "context-parallel", logits, must_match):
            with report_failure(tp if check else None, "vocabulary", logits):
                try:  # first, since these may take collectives
                    head = None if head is None else gather_head(head, layout)
                    rows = align(logits, input_ids, token_mask, cu_seqlens, cp_group, seq_index, check)
                finally:
                    _check_head_arguments(head, head_options)

                replays = kept is not None and not reference
                chosen = choose_distribution(
                    self, distribution, reference, tempered, replays, sampling is not None
                )
                if sampling is not None:
                    sampling = for_tokens(sampling, rows, reference, tempered)
                if chosen.edits is not None and token_mask is None:
                    raise ValueError(
                        f"The generation config edits the logits ({_changes(chosen.edits)}), which depends "
                        "on where each output starts. Pass token_mask, with 1 at the sampled tokens."
                    )
                sets = rows.sets(kept, input_ids, logits) if replays else None
                processor_inputs = (
                    None
                    if chosen.edits is None
                    else ProcessorInputs(chosen.edits, rows.history(), chosen.divided_by)
                )
                targets = rows.targets()
                row_sampling = chosen.sampling if sampling is None else for_rows(sampling, rows)

                if check and (tp is not None or cp is not None):
                    must_match |= asked._asdict() | {
                        "inplace_backward": inplace_backward,
                        "vocab_size": vocab_size,
                        "passing kept": kept is not None,
                        **rows.must_match(),
                        "the settings": chosen.digest,
                        "dtype": logits.dtype,
                        "softcap and bias": (softcap and float(softcap), bias is None),
                        "logit_scale": float(logit_scale or 1),
                        "logits_dtype": logits_dtype,
                        "passing sampling": sampling is not None,
                        **({} if sampling is None else sampling_to_match(sampling)),
                        "kept": digest([kept.offsets + 1, kept.ids])
                        if kept is not None and replays
                        else None,
                    }
            batch = BatchChecks(must_match, rows.invalid_masks, rows.verify, rows.bounds, rows.verify_bounds)
            source = logits if head is None else head
            scores = score_tokens(
                source, targets, row_sampling, options, asked, sets, inplace_backward, processor_inputs, batch
            )

        results = rows.restore(Results(**vars(scores)))
        if cp is None and is_dtensor(input_ids):
            results = like_ids(results, input_ids, logits)
        return TokenLogprobs(**results._asdict())

    def _get_top_k_top_p_params(self) -> tuple[int | None, float | None]:
        """The filters behind the engine's logprobs. Each is None if it is off, or if those are raw."""
        sampling: Any = choose_distribution(self, "reported", False, False).sampling
        return sampling.top_k, sampling.top_p


def _check_head_arguments(head: Head | None, head_options: tuple[Any, ...]) -> None:
    if head is not None:
        validate_head(head)
        return
    for (name, default), given in zip(Head._field_defaults.items(), head_options, strict=True):
        if given is not default:
            raise ValueError(
                f"{name} and the like describe the LM head, so they need its weight. Pass that with the "
                "hidden states, or leave them out."
            )


def _changes(edits: Edits) -> str:
    return ", ".join(name for name, value in vars(edits).items() if value != getattr(Edits(), name))
