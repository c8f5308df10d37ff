"""Megatron's vocabulary-parallel cross-entropy, under a sampler's settings."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..api import log_softmax, token_logprobs
from ..distributed.exchange import raise_on_all_ranks
from ..distributed.shard import checked_group
from ..prepare.validation import describe, whole_number
from ..sampling import Sampling

__all__ = ["install", "vocab_parallel_cross_entropy"]


def install(
    model: nn.Module | Sequence[nn.Module], sampling: Sampling, *, vocab_size: int | None = None
) -> None:
    """Makes `model(..., labels=labels)` return minus each label's logprob under `sampling`.

    Only this model changes, whichever cross-entropy its config chooses. A second call replaces the settings.

    Args:
        model: A `GPTModel` or other `LanguageModule` in any wrappers, or a list of pipeline chunks.
        sampling: The sampler's settings. A label that the filters drop is added to the kept set.
        vocab_size: Columns from this id on are padding. By default the size before padding, from
            Megatron-Bridge's `config.vocab_size`, or else from Megatron-LM's tokenizer and `--vocab-size`.
            For a model that is built with neither, pass it.

    Raises:
        ValueError: For a bad argument. Nothing is changed.
    """
    if not isinstance(sampling, Sampling):
        raise ValueError(f"sampling is {describe(sampling)}. Pass a Sampling, such as Sampling(top_p=0.9).")
    sizes = {module: _unpadded_size(module, vocab_size) for module in _language_modules(model)}
    for module, size in sizes.items():
        if not isinstance(module.compute_language_model_loss, _Loss):
            module.compute_language_model_loss = _Loss(module)
        module.compute_language_model_loss.sampling = sampling
        module.compute_language_model_loss.vocab_size = size


def _language_modules(model: Any) -> list[Any]:
    chunks = model if isinstance(model, Sequence) else [model]
    modules = [module for chunk in chunks if isinstance(chunk, nn.Module) for module in chunk.modules()]
    found = [module for module in modules if hasattr(type(module), "compute_language_model_loss")]
    if not found:
        raise ValueError(
            f"{type(model).__name__} holds no module with Megatron's compute_language_model_loss. Pass a "
            "GPTModel or other LanguageModule, or a list of them."
        )
    for module in found:
        if "labels" not in inspect.signature(module.forward).parameters:
            raise ValueError(
                f"{type(module).__name__}.forward takes no labels. Call vocab_parallel_cross_entropy on its "
                "logits instead."
            )
    return found


def _unpadded_size(module: Any, vocab_size: int | None) -> int:
    if vocab_size is None:
        vocab_size = getattr(module.config, "vocab_size", None) or _size_in_megatron_lm()
    vocab_size = whole_number("vocab_size", vocab_size, 1)
    if vocab_size is None:
        raise ValueError(
            "The model's config has no vocab_size, so Megatron's padding can't be told from tokens, and "
            "would take some of their probability. Pass vocab_size: the number of tokens before padding."
        )
    if vocab_size > getattr(module, "vocab_size", vocab_size):
        raise ValueError(
            f"vocab_size is {vocab_size}, but the model has only {module.vocab_size} columns. Pass the "
            "number of tokens before padding."
        )
    return vocab_size


def _size_in_megatron_lm() -> int | None:
    """Megatron-LM's training scripts keep the size before padding in their global state."""
    state = sys.modules.get("megatron.training.global_vars")
    if state is None:
        return None
    try:
        tokenizer, arguments = state.get_tokenizer(), state.get_args()
    except AssertionError:  # It was imported, but never initialised.
        return None
    # A checkpoint may have more tokens than its tokenizer, as Qwen's do, and the engine samples those too.
    return max(tokenizer.vocab_size, getattr(arguments, "vocab_size", None) or 0)


class _Loss:
    """One model's `compute_language_model_loss`, which every version calls, above its choice of kernel.

    Multi-token prediction calls it too, on shifted copies of the labels. No token was sampled from those
    heads, so they keep Megatron's loss. Hooks on the model's forward tell which labels are the caller's.
    """

    sampling: Sampling
    vocab_size: int

    def __init__(self, module: Any) -> None:
        self.module = module
        self.megatrons_loss = module.compute_language_model_loss
        self.signature = inspect.signature(module.forward)
        self.in_forward = False
        self.unscored_labels: Tensor | None = None
        module.register_forward_pre_hook(self._before_forward, with_kwargs=True)
        module.register_forward_hook(self._after_forward, always_call=True)

    def __call__(self, labels: Tensor, logits: Tensor) -> Tensor:
        """[B, S] labels and [S, B, V / TP] logits give a [B, S] loss."""
        if getattr(self.module.config, "mtp_num_layers", None):
            if not self.in_forward:
                raise ValueError(
                    "Outside model(..., labels=labels), the policy's loss can't be told from those of "
                    "multi-token prediction. Make that call, with overlap_moe_expert_parallel_comm off."
                )
            if labels is not self.unscored_labels:
                return self.megatrons_loss(labels, logits)
        self.unscored_labels = None

        is_gathered = logits.shape[-1] == getattr(self.module, "vocab_size", None)  # parallel_output=False
        group = None if is_gathered else self.module.tp_group
        shard = _shard(logits, group, self.vocab_size)
        return -token_logprobs(logits.transpose(0, 1), labels, self.sampling, **shard).logprobs

    def _before_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.unscored_labels = self.signature.bind(*args, **kwargs).arguments.get("labels")
        self.in_forward = True

    def _after_forward(self, module: Any, args: tuple[Any, ...], output: Any) -> None:
        """`output` is None if forward raised."""
        labels = self.unscored_labels
        self.unscored_labels = None
        self.in_forward = False
        is_last_stage = getattr(module, "post_process", True)
        if labels is not None and output is not None and is_last_stage:
            raise ValueError(
                f"{type(module).__name__} did not pass its labels to compute_language_model_loss, so the "
                "sampler's settings were not applied. Turn off any loss that is fused with the output layer, "
                "or leave out labels and call vocab_parallel_cross_entropy on the logits."
            )


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float | dist.ProcessGroup | None = 0.0,
    tp_group: dist.ProcessGroup | None = None,
    *,
    sampling: Sampling = Sampling(),
    vocab_size: int | None = None,
) -> Tensor:
    """Minus each target's logprob. Unlike Megatron's, it leaves the logits as they were.

    It also fits the `vocab_parallel_cross_entropy` slot of megatron-core 0.21's `LanguageModule`, which is
    called as `(logits, labels, tp_group)`: a group, or None, in third place is taken for `tp_group`.

    Args:
        vocab_parallel_logits: [S, B, V / TP], not tempered.
        target: [S, B], aligned with the rows. -100 gives a loss of 0.
        label_smoothing: The mass that is spread over the other tokens of the whole vocabulary.
        tp_group: By default, the tensor-parallel group in Megatron's `parallel_state`.
        sampling: The sampler's settings. A target that the filters drop is added to the kept set.
        vocab_size: Columns from this id on are padding.
    """
    logits = vocab_parallel_logits
    if tp_group is None and isinstance(label_smoothing, dist.ProcessGroup):
        tp_group = label_smoothing
        label_smoothing = 0.0
    elif tp_group is None and label_smoothing is None:
        label_smoothing = 0.0
    group = checked_group("tp_group", _megatron_group() if tp_group is None else tp_group, "tp")
    shard = _shard(logits, group, vocab_size)
    if isinstance(label_smoothing, int | float) and label_smoothing == 0:
        return -token_logprobs(logits, target, sampling, **shard).logprobs

    # A rank that has no smoothing meets this exchange with the one that opens its call, so all raise.
    with raise_on_all_ranks(group, "vocabulary", logits, {"label_smoothing": label_smoothing}):
        if not isinstance(label_smoothing, int | float) or not 0 < label_smoothing < 1:
            raise ValueError(f"label_smoothing is {label_smoothing!r}. It must be a number in [0, 1).")
    logprobs = token_logprobs(logits, target, sampling, **shard).logprobs

    # Megatron averages over each rank's own columns, so its ranks disagree. This averages over all.
    columns = log_softmax(logits, sampling, targets=target, **shard)
    possible = ~columns.isneginf()  # neither padding nor dropped
    own_sum = columns.where(possible, 0).sum(-1)
    totals = torch.stack([own_sum.detach(), possible.sum(-1), torch.full_like(own_sum, logits.shape[-1])])
    if group is not None:
        dist.all_reduce(totals, group=group)
    whole_sum, num_possible, num_columns = totals
    num_tokens = num_columns if vocab_size is None else vocab_size
    if bool((num_possible < num_tokens).any()):
        raise ValueError(
            f"label_smoothing is {label_smoothing}, but {sampling} or a logit of -inf gives some tokens no "
            "probability, so the loss is infinite. Turn off the smoothing or the filters."
        )
    whole_sum = whole_sum + (own_sum - own_sum.detach())  # with the gradient of this rank's part
    mean_of_others = (whole_sum - logprobs) / (num_tokens - 1)
    return -(1 - label_smoothing) * logprobs - label_smoothing * mean_of_others


def _shard(logits: Any, group: dist.ProcessGroup | None, vocab_size: int | None) -> dict[str, Any]:
    """The keywords that place this rank's columns, which may all be padding if the vocabulary is small."""
    vocab_start = None
    if group is not None and vocab_size is not None and isinstance(logits, Tensor) and logits.dim():
        vocab_start = group.rank() * logits.shape[-1]  # Megatron pads so that the shards are equal.
    return {"group": group, "vocab_start": vocab_start, "vocab_size": vocab_size}


def _megatron_group() -> dist.ProcessGroup:
    try:
        from megatron.core import parallel_state
    except ImportError as error:
        raise ValueError("tp_group is None and megatron-core is not installed. Pass tp_group.") from error
    group = parallel_state.get_tensor_model_parallel_group(check_initialized=False)
    if group is None:
        raise ValueError(
            "tp_group is None and Megatron has no tensor-parallel group. Call "
            "parallel_state.initialize_model_parallel first, or pass tp_group."
        )
    return group
