"""The sampler's logprobs for one batch, where TRL itself keeps none."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .sampler import has_rollout_func, uses_generate


class Recording:
    """Each request that a trainer makes of its sampler. A completion with tool calls takes several."""

    def __init__(self) -> None:
        self._outputs: dict[tuple[int, ...], list[tuple[list[int], list[float]]]] = defaultdict(list)

    def of(self, trainer: Any) -> contextlib.AbstractContextManager[None]:
        """Records what is generated in this block, unless TRL will put the logprobs in its batch."""
        if has_rollout_func(trainer) or (trainer.use_vllm and trainer.vllm_generation.logprobs is not None):
            return contextlib.nullcontext()
        if trainer.use_vllm:
            return self._of_vllm(trainer.vllm_generation)
        # The model under any PEFT or distributed wrapper is the one that generates.
        model = next(module for module in trainer.model.modules() if hasattr(type(module), "generate_batch"))
        if uses_generate(trainer):
            return self._of_generate(model)
        return self._of_continuous_batching(model, trainer.continuous_batching_config)

    def logprobs(self, batch: dict[str, Any], sampled: Tensor) -> Tensor:
        """[B, T] for a batch of TRL's. They are NaN where `sampled` is off, or no request matches."""
        result = torch.full(sampled.shape, torch.nan)
        for row, mask in enumerate(sampled.tolist()):
            prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist()
            completion = batch["completion_ids"][row].tolist()
            for start, end in _runs(mask):
                for tokens, logprobs in self._outputs[(*prompt, *completion[:start])]:
                    if tokens[: end - start] == completion[start:end]:
                        result[row, start:end] = torch.tensor(logprobs[: end - start])
        return result.to(sampled.device)

    def _add(self, prompt: list[int], tokens: list[int], logprobs: list[float]) -> None:
        self._outputs[tuple(prompt)].append((list(tokens), logprobs))

    @contextlib.contextmanager
    def _of_vllm(self, vllm: Any) -> Iterator[None]:
        stock = vllm.generate

        def generate(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            for prompt, tokens, tops in zip(*result[:3], strict=True):
                self._add(prompt, tokens, [torch.nan if top[0] is None else top[0] for top in tops])
            return result

        with mock.patch.multiple(vllm, generate=generate, logprobs=0):
            yield

    @contextlib.contextmanager
    def _of_continuous_batching(self, model: Any, config: Any) -> Iterator[None]:
        stock = model.generate_batch

        def generate_batch(*args: Any, **kwargs: Any) -> Any:
            outputs = stock(*args, **kwargs)
            for output in outputs.values():
                self._add(output.prompt_ids, output.generated_tokens, output.logprobs)
            return outputs

        asks_for_logprobs = mock.patch.object(config, "return_logprobs", True)
        with asks_for_logprobs, mock.patch.object(model, "generate_batch", generate_batch):
            yield

    @contextlib.contextmanager
    def _of_generate(self, model: Any) -> Iterator[None]:
        """With `output_scores`, `generate` would hold B x T x V numbers. This holds one step's."""
        stock_generate, stock_processors = model.generate, model._get_logits_processor
        last = _LastProcessor()

        def processors(*args: Any, **kwargs: Any) -> Any:
            found = stock_processors(*args, **kwargs)
            found.append(last)  # A processor that is passed to `generate` runs before the filters.
            return found

        def generate(*args: Any, **kwargs: Any) -> Any:
            sequences = stock_generate(*args, **kwargs)
            prompts, present = kwargs["input_ids"], kwargs["attention_mask"].bool()
            completions, logprobs = sequences[:, prompts.shape[1] :], last.finish(sequences)
            for row, prompt in enumerate(prompts):
                self._add(prompt[present[row]].tolist(), completions[row].tolist(), logprobs[row].tolist())
            return sequences

        with mock.patch.multiple(model, generate=generate, _get_logits_processor=processors):
            yield


class _LastProcessor:
    """A logits processor that changes nothing, and notes the logprob of each token that is then drawn."""

    def __init__(self) -> None:
        self._steps: list[Tensor] = []  # each [B, 1]
        self._pending: Tensor | None = None  # [B, V], for the token that is being drawn

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._take(input_ids)
        self._pending = scores.float().log_softmax(-1)
        return scores

    def finish(self, sequences: Tensor) -> Tensor:
        """[B, T], after which it is ready for another `generate`."""
        self._take(sequences)
        steps, self._steps = self._steps, []
        return torch.cat(steps, 1)

    def _take(self, ids: Tensor) -> None:
        if self._pending is not None:
            self._steps.append(self._pending.gather(1, ids[:, -1:]))
        self._pending = None


def _runs(mask: list[int]) -> Iterator[tuple[int, int]]:
    """Where each run of ones starts and ends."""
    padded = [0, *mask, 0]
    edges = [at for at in range(len(mask) + 1) if bool(padded[at]) != bool(padded[at + 1])]
    return zip(edges[::2], edges[1::2], strict=True)
