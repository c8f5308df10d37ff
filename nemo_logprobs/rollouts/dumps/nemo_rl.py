"""NeMo RL's `train_data_step*.jsonl`.

A line is one sample, padded on the right to the batch's length, with each value inside a list of one. The
masks and logprobs span the prompt too, and each stands at the token that it describes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..record import Rollout, bad, split_keys, token_ids
from .file import RolloutFile, count, flags, logprobs, require

_NEEDED = ("token_ids", "token_loss_mask", "generation_logprobs")
_KEYS = (*_NEEDED, "prev_logprobs", "input_lengths", "sample_loss_mask")
_REMEDY = (
    "NeMo RL writes them in the train_data_step*.jsonl of GRPO and PPO, "
    "but not in val_data_step*.jsonl or for distillation."
)
_FAR = 0.2  # a mean |trainer - sampler| that is several times what rounding gives

_MASKED = "Samples left out for a sample_loss_mask of 0"
_MASKED_AND_FAR = (
    f"Left-out samples whose trainer and sampler differ by over {_FAR} a token, "
    "as when seq_logprob_error_threshold masks them"
)
_PLACEHOLDER = (
    "Samples whose prev_logprobs are not checked, being the zeros that force_on_policy_ratio leaves"
)


def wrote(line: Mapping[str, Any]) -> bool:
    return bool(split_keys("A sample", line, _KEYS[1:])[0]) or {"content", "idx"} <= line.keys()


class Reader:
    """Turns one file's lines into rollouts."""

    def __init__(self, file: RolloutFile) -> None:
        self.file = file
        self.trainer_ran = False  # until a prev_logprob is not 0, they are all taken for a placeholder

    def __call__(self, line: Mapping[str, Any]) -> Rollout:
        self.file.trainer = "NeMo RL"
        given, others = split_keys("A sample", line, _KEYS)
        require(others | given, _NEEDED, _REMEDY)
        ids = token_ids("token_ids", _row(given["token_ids"]))
        mask = flags("token_loss_mask", _row(given["token_loss_mask"]), len(ids))
        sampler = logprobs("generation_logprobs", _row(given["generation_logprobs"]), len(ids))
        trainer = logprobs("prev_logprobs", _row(given.get("prev_logprobs", [0] * len(ids))), len(ids))
        end = count("input_lengths", _scalar(given.get("input_lengths", len(ids))), len(ids))
        if any(mask[:1]) or any(mask[end:]):
            raise ValueError(
                f"token_loss_mask marks the first token, or padding after input_lengths, which is {end}. "
                "Neither can have been sampled. Check that the lists are aligned."
            )

        start = mask.index(True) if any(mask) else end
        mask, sampler_now, trainer_now = mask[start:end], sampler[start:end], trainer[start:end]
        self.trainer_ran |= any(trainer)
        if "prev_logprobs" in given and not self.trainer_ran and any(mask):
            self.file.notes[_PLACEHOLDER] += 1
        if not _weight(_scalar(given.get("sample_loss_mask", 1))):
            self.file.notes[_MASKED] += 1
            # With a filter on, NeMo RL zeroes the prev_logprobs of a sample that is masked already.
            pairs = [
                (x, y) for x, y, on in zip(sampler_now, trainer_now, mask, strict=True) if on and x and y
            ]
            self.file.notes[_MASKED_AND_FAR] += sum(abs(x - y) for x, y in pairs) > _FAR * len(pairs)
            mask = [False] * len(mask)
        return Rollout(
            prompt_token_ids=ids[:start],
            token_ids=ids[start:end],
            loss_mask=mask,
            logprobs=sampler_now,
            trainer_logprobs=trainer_now if self.trainer_ran and "prev_logprobs" in given else None,
        )


def _row(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) else value


def _scalar(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _weight(value: Any) -> float:
    """`sample_loss_mask` multiplies the loss, so it need not be 0 or 1."""
    try:
        if (weight := float(value)) >= 0:
            return weight
    except (TypeError, ValueError, OverflowError):
        pass
    raise bad("sample_loss_mask", value, "a number, 0 or more")
