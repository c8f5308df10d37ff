"""`Engine`: what the samplers share. It encodes prompts, seeds and batches the samples, and checks them."""

from __future__ import annotations

import abc
import copy
import dataclasses
import random
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from ..prompts import Prompt, checked, is_chat
from ..record import Rollout, bad
from ..request import DEFAULTS, Limits, LogprobRequest, read_arguments, whole_number

Progress = Callable[[int, int], object]
E = TypeVar("E", bound="Engine")


class Job(NamedTuple):
    """One sample. The jobs of a batch differ only in their prompts and seeds."""

    prompt: list[int]
    params: dict[str, Any]


class Engine(abc.ABC):
    """A sampler. Use it in a `with` block, or call `close`."""

    _limits: Limits
    _origin: dict[str, Any]  # the fields that every one of its rollouts has
    _tokenizer: Any = None
    _batch_size = 256
    _max_tokens_to_score = 1  # vLLM returns prompt logprobs only if it also samples a token
    _closed = False

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        logprobs: LogprobRequest = LogprobRequest(),
        batch_size: int | None = None,
        progress: Progress | None = None,
        **sampling: Any,
    ) -> list[Rollout]:
        """Sample. The rollouts are in the prompts' order, with each prompt's samples together.

        Args:
            prompts: Each is text, token ids, or a chat history for the model's chat template.
            batch_size: How many samples the engine is given at once.
            progress: Called after each batch, with the number of samples done and their total.
            sampling: vLLM's or transformers' keywords. `n` may be a count for each prompt. Each sample
                has a seed of its own, drawn from `seed`. What is left out is off, whatever the
                checkpoint says.
        """
        return list(self._generate(prompts, logprobs, batch_size, progress, sampling))

    def score(
        self,
        sequences: Iterable[Prompt | Rollout],
        *,
        logprobs: LogprobRequest = LogprobRequest(),
        batch_size: int | None = None,
        progress: Progress | None = None,
    ) -> list[Rollout]:
        """The logprobs of given tokens under the model's raw distribution: temperature 1, and no filter.

        A sequence's first token has no logprob, and becomes the result's prompt. A `Rollout` keeps its own
        prompt and `loss_mask`.
        """
        given, request = as_list(sequences), dataclasses.replace(_request(logprobs), prompt=True)
        engine = self._ready(None)
        params = DEFAULTS | {"max_tokens": engine._max_tokens_to_score}
        engine._limits.check(params, request)
        full = [s.prompt_token_ids + s.token_ids if isinstance(s, Rollout) else s for s in given]
        jobs = [Job(ids, params) for ids in engine._prompts(full, params, reply=False)]
        results = engine._batches(engine._score, jobs, request, batch_size, progress)
        return [_as_completion(sequence, result) for sequence, result in zip(given, results, strict=True)]

    def close(self) -> None:
        """Free what the engine loaded. A model that it was handed is left as it is."""
        self._closed = True

    def __enter__(self: E) -> E:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abc.abstractmethod
    def _sample(self, jobs: list[Job], request: LogprobRequest) -> list[Rollout]:
        """A rollout for each job, with its tokens and logprobs. The rest is filled in here."""

    def _score(self, jobs: list[Job], request: LogprobRequest) -> list[Rollout]:
        """Like `_sample`, but only the prompt's logprobs are used."""
        return self._sample(jobs, request)

    def _ready(self, params: Mapping[str, Any] | None) -> Engine:
        """Load if need be, and return the engine to use: this one or its fallback. `score` passes None."""
        if self._closed:
            raise ValueError("The engine is closed. Make a new one.")
        return self

    def _encode(self, prompt: Any, reply: bool) -> list[int]:
        """The ids of text or of a chat. With `reply`, a chat ends where the assistant is to speak."""
        if self._tokenizer is None:
            raise ValueError("there is no tokenizer. Give the engine one, or give token ids.")
        if not is_chat(prompt):
            return list(self._tokenizer.encode(prompt))
        if not getattr(self._tokenizer, "chat_template", True):
            raise ValueError("the model has no chat template. Give text or token ids, or use a chat model.")
        try:
            options = {"add_generation_prompt": reply, "tokenize": True, "return_dict": False}
            return list(self._tokenizer.apply_chat_template(prompt, **options))
        except Exception as error:  # a template is a program, and raises what it likes
            raise ValueError(f"the chat template refuses it ({error}). Correct the messages.") from error

    def _generate(
        self, prompts: Any, request: Any, batch_size: int | None, progress: Progress | None, sampling: Any
    ) -> Iterator[Rollout]:
        """`generate`, a batch at a time. Every prompt is checked before the first is run."""
        prompts, request = as_list(prompts), _request(request)
        params, counts = read_arguments(sampling, len(prompts))
        engine = self._ready(params)
        engine._limits.check(params, request)
        seeds = random.Random(params.get("seed"))
        jobs = [
            Job(ids, params | {"seed": seeds.getrandbits(31)})
            for ids, count in zip(engine._prompts(prompts, params, reply=True), counts, strict=True)
            for _ in range(count)
        ]
        return engine._batches(engine._sample, jobs, request, batch_size, progress)

    def _prompts(self, prompts: list[Any], params: Mapping[str, Any], reply: bool) -> Iterator[list[int]]:
        for index, prompt in enumerate(prompts):
            ids, name = checked(f"Prompt {index}", prompt), f"Prompt {index} ({reprlib.repr(prompt)})"
            try:
                ids = ids if isinstance(ids[0], int) else self._encode(ids, reply)
            except ValueError as error:
                raise ValueError(f"{name} cannot be encoded: {error}") from error
            if not ids:
                raise ValueError(f"{name} has no tokens. Give it at least one.")
            self._limits.check_ids(name, ids)
            if (context := self._limits.context) and len(ids) + params["max_tokens"] > context:
                raise ValueError(
                    f"{name} has {len(ids)} tokens, and {params['max_tokens']} may follow, but the context "
                    f"holds {context}. Shorten it{', or lower max_tokens' if reply else ''}."
                )
            yield ids

    def _batches(
        self,
        run: Callable[[list[Job], LogprobRequest], list[Rollout]],
        jobs: list[Job],
        request: LogprobRequest,
        batch_size: int | None,
        progress: Progress | None,
    ) -> Iterator[Rollout]:
        size = whole_number("batch_size", self._batch_size if batch_size is None else batch_size, least=1)
        for start in range(0, len(jobs), size):
            batch = jobs[start : start + size]
            results = zip(batch, run(batch, request), strict=True)
            yield from [self._check_and_label(job, rollout, request) for job, rollout in results]
            if progress:
                progress(start + len(batch), len(jobs))

    def _check_and_label(self, job: Job, rollout: Rollout, request: LogprobRequest) -> Rollout:
        """Check that the engine returned what was asked for, and add the origin and the settings."""
        name, changes = self._limits.name, copy.deepcopy(self._origin)
        if rollout.prompt_token_ids != job.prompt:
            raise ValueError(f"{name} changed the prompt's tokens. Turn off its truncation or its template.")
        count, wanted = len(rollout.token_ids), job.params["max_tokens"]
        if rollout.finish_reason in ("abort", "error"):
            raise ValueError(f"{name} gave up on a sample ({rollout.finish_reason}). Check its log.")
        if count > wanted or (count < wanted and rollout.finish_reason == "length"):
            raise ValueError(
                f"{name} stopped at {count} tokens, but max_tokens is {wanted}. Check its limit."
            )
        if (allowed := job.params.get("allowed_token_ids")) and not {*allowed} >= {*rollout.token_ids}:
            raise ValueError(f"{name} ignored allowed_token_ids. Leave it out, or use another engine.")
        if set(rollout.logprobs) == {None}:
            raise ValueError(f"{name} returned no logprobs, only null or -9999. Check its log and its dtype.")
        if request.prompt and rollout.prompt_logprobs is None:
            raise ValueError(f"{name} returned no logprobs for the prompt. Use an engine that has them.")
        for prefix in ("", "prompt_") if request.prompt else ("",):
            positions = len(getattr(rollout, f"{prefix}logprobs"))
            lists = getattr(rollout, f"{prefix}top_logprobs") or [[]] * positions
            for listed in lists[1:] if prefix else lists:  # a prompt's first token has no logprobs
                if len(listed) < request.top or {*request.token_ids} - {entry.token_id for entry in listed}:
                    raise ValueError(f"{name} listed fewer tokens than {request} asks for. Ask for less.")
            if not request.top and not request.token_ids:
                changes[f"{prefix}top_logprobs"] = None
        if request.prompt:
            mode = "processed_logprobs" if changes.get("engine_kind") == "v0" else "raw_logprobs"
            changes["extra"] = changes.get("extra", {}) | {"prompt_logprobs_mode": mode}
        params = copy.deepcopy(job.params) | rollout.sampling_params
        return dataclasses.replace(rollout, sampling_params=params, **changes)


def as_list(prompts: Any) -> list[Any]:
    """The prompts as a list. A bare prompt is refused, or "abc" would become three prompts."""
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping):
        prompts = list(prompts)
        if not any(isinstance(prompt, int | Mapping) for prompt in prompts):
            return prompts
    raise bad("prompts", prompts, "a list of prompts, even if there is only one")


def _request(logprobs: object) -> LogprobRequest:
    if not isinstance(logprobs, LogprobRequest):
        raise bad("logprobs", logprobs, "a LogprobRequest, such as LogprobRequest(top=5)")
    return logprobs


def _as_completion(sequence: object, result: Rollout) -> Rollout:
    """The engine scored the whole sequence as a prompt. Move the scored tokens into the completion."""
    start = len(sequence.prompt_token_ids) if isinstance(sequence, Rollout) else 1
    fields: dict[str, Any] = dict.fromkeys(
        ["text", "finish_reason", "sampling_mask", "sampling_mask_logprobs"]
    )
    fields["loss_mask"] = list(getattr(sequence, "loss_mask", []))
    for name in ("token_ids", "logprobs", "ranks", "decoded_tokens", "top_logprobs"):
        values = getattr(result, f"prompt_{name}")
        fields |= {name: values and values[start:], f"prompt_{name}": values and values[:start]}
    fields["extra"] = {key: value for key, value in result.extra.items() if key != "prompt_logprobs_mode"}
    return dataclasses.replace(result, sampling_params={}, logprobs_mode="raw_logprobs", **fields)
