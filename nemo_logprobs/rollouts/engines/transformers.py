"""Sample with transformers: its `generate`, and its own penalty, temperature and filters, in its order."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...config.engines import ENGINES
from ...config.values import EDITS
from ..formats.steps import columns
from ..pretrained import as_tokenizer, evaluating, load_model
from ..record import Logprob, Rollout, as_logprob, bad, origin_value
from ..request import Limits, LogprobRequest
from .base import Engine, Job

_UNSUPPORTED = ("json_schema", *(name for name in EDITS if name not in ENGINES["transformers"].edits))


class TransformersEngine(Engine):
    """A causal language model in this process.

    Args:
        model: A folder, a hub name, or a loaded model.
        tokenizer: One, or its name. A loaded model without one takes only token ids.
        dtype: By default the checkpoint's on a GPU, and float32 on a CPU.
        device: By default a GPU if there is one.
        logprobs_mode: "processed_logprobs" are of the distribution drawn from, "raw_logprobs" the model's.
        trust_remote_code: Run the code that comes with the checkpoint.
    """

    _batch_size, _max_tokens_to_score = 16, 0

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
        logprobs_mode: str = "processed_logprobs",
        trust_remote_code: bool = False,
    ) -> None:
        import transformers

        if logprobs_mode not in ENGINES["transformers"].modes:
            raise bad("logprobs_mode", logprobs_mode, "processed_logprobs or raw_logprobs")
        if isinstance(model, str | os.PathLike):
            model = _load(os.fspath(model), dtype, device, trust_remote_code)
            tokenizer = model.name_or_path if tokenizer is None else tokenizer
        elif dtype or device:
            raise ValueError("dtype and device are for a model given by name. Move a loaded one yourself.")
        self._model, self._tokenizer = model, as_tokenizer(tokenizer, trust_remote_code)
        config = model.config.get_text_config()
        self._limits = Limits(
            name="transformers",
            context=getattr(config, "max_position_embeddings", None),
            vocab_size=config.vocab_size,
            max_top=config.vocab_size,
            unsupported=_UNSUPPORTED,
        )
        self._origin = {
            "model": model.name_or_path or None,
            "dtype": origin_value("dtype", str(model.dtype)),
            "engine_kind": "transformers",
            "engine_version": transformers.__version__,
            "logprobs_mode": logprobs_mode,
            "eos_token_id": eos_token_ids(model.generation_config.eos_token_id, self._tokenizer),
        }

    def close(self) -> None:
        super().close()
        self._model = None
        torch.cuda.empty_cache()

    def _sample(self, jobs: list[Job], request: LogprobRequest) -> list[Rollout]:
        if jobs[0].params.get("stop") and self._tokenizer is None:
            raise ValueError("Stop strings need a tokenizer. Give the engine one, or use stop_token_ids.")
        width, device = max(len(job.prompt) for job in jobs), self._model.device
        # Each row is padded with its own first token, which the repetition penalty counts anyway.
        ids = torch.tensor([[job.prompt[0]] * (width - len(job.prompt)) + job.prompt for job in jobs])
        present = torch.tensor([[at >= width - len(job.prompt) for at in range(width)] for job in jobs])
        sampler = _Sampler(self, jobs, request, width)
        with self._plain_model() as model:
            model.generate(
                input_ids=ids.to(device),
                attention_mask=present.long().to(device),
                max_new_tokens=jobs[0].params["max_tokens"],
                logits_processor=[sampler.draw],
                stopping_criteria=[sampler.finished],
            )
        return [
            Rollout(
                **self._prompt(job.prompt, request),
                **columns(steps),
                text=self._text(steps, job.params.get("stop", ()) if reason == "stop" else ()),
                finish_reason=reason or "length",
                sampling_params={"do_sample": job.params["temperature"] > 0},
            )
            for job, steps, reason in zip(jobs, sampler.steps, sampler.reasons, strict=True)
        ]

    def _score(self, jobs: list[Job], request: LogprobRequest) -> list[Rollout]:
        return [Rollout(**self._prompt(job.prompt, request), token_ids=[], logprobs=[]) for job in jobs]

    @contextlib.contextmanager
    def _plain_model(self) -> Iterator[Any]:
        """The model, with dropout, gradients and its checkpoint's generation settings turned off."""
        model = self._model
        config = model.generation_config
        model.generation_config = type(config)(do_sample=False, use_cache=True, pad_token_id=0)
        try:
            with evaluating(model):
                yield model
        finally:
            model.generation_config = config

    def _prompt(self, ids: list[int], request: LogprobRequest) -> dict[str, Any]:
        if not request.prompt:
            return {"prompt_token_ids": list(ids)}
        with self._plain_model() as model:
            logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0]
        steps = [self._step(row, token, request) for row, token in zip(logits, ids[1:], strict=False)]
        return columns([(Logprob(ids[0], None), []), *steps], "prompt_")

    def _step(self, logits: Tensor, token: int, request: LogprobRequest) -> tuple[Logprob, list[Logprob]]:
        """A token's entry, and those of the tokens to be listed at its position."""
        ids = [token, *request.token_ids, *logits.topk(request.top).indices.tolist()]
        entries = {}
        for id_, value in zip(ids, logits.float().log_softmax(-1)[ids].tolist(), strict=True):
            logprob = as_logprob(value)
            text = None if self._tokenizer is None else self._tokenizer.decode([id_])
            rank = None if logprob is None else 1 + int((logits > logits[id_]).sum())
            entries[id_] = Logprob(id_, logprob, rank, text)
        return entries[token], list(entries.values())

    def _text(self, steps: list[Any], stops: Any = ()) -> str | None:
        """The decoded tokens, up to the first of the stop strings."""
        if self._tokenizer is None:
            return None
        text = self._tokenizer.decode([entry.token_id for entry, _ in steps], skip_special_tokens=True)
        return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


class _Sampler:
    """Samples inside a logits processor, so that each row has its own seed and no full scores are stored."""

    def __init__(
        self, engine: TransformersEngine, jobs: list[Job], request: LogprobRequest, width: int
    ) -> None:
        self.engine, self.request, self.params = engine, request, jobs[0].params
        device, ends = engine._model.device, engine._origin["eos_token_id"] or []
        stops = self.params.get("stop_token_ids", [])
        self.stops = {*stops, *([] if self.params.get("ignore_eos") else ends)}
        self.processors = list(_processors(self.params, width, [*stops, *ends], device))
        self.generators = [torch.Generator(device).manual_seed(job.params["seed"]) for job in jobs]
        self.steps: list[list[Any]] = [[] for _ in jobs]
        self.reasons: list[str | None] = [None] * len(jobs)

    def draw(self, ids: Tensor, raw: Tensor) -> Tensor:
        """Sample a token for each row, and return scores that force `generate` to pick it."""
        scores, forced = raw, torch.full_like(raw, -torch.inf)
        for processor in self.processors:
            scores = processor(ids, scores)
        reported = raw if self.engine._origin["logprobs_mode"] == "raw_logprobs" else scores
        for row, generator in enumerate(self.generators):
            token = 0
            if self.reasons[row] is None:
                if not scores[row].max().isfinite():
                    raise ValueError("The logits hold a NaN or an infinity. Check the weights and the dtype.")
                drawn = scores[row].softmax(-1).multinomial(1, generator=generator)
                token = int(drawn if self.params["temperature"] else scores[row].argmax())
                self.steps[row].append(self.engine._step(reported[row], token, self.request))
                if token in self.stops or self._completes_stop_string(self.steps[row]):
                    self.reasons[row] = "stop"
            forced[row, token] = 0
        return forced

    def finished(self, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([reason is not None for reason in self.reasons], device=ids.device)

    def _completes_stop_string(self, steps: list[Any]) -> bool:
        """Only the tail is decoded: a stop string of n bytes spans at most n tokens."""
        for stop in self.params.get("stop", ()) if len(steps) > self.params["min_tokens"] else ():
            tail = steps[-len(stop.encode()) - 2 :]
            now, before = (self.engine._text(part) or "" for part in (tail, tail[:-1]))
            if now.count(stop) > before.count(stop):
                return True
        return False


def _processors(
    params: Mapping[str, Any], width: int, ends: list[int], device: torch.device
) -> Iterator[Any]:
    import transformers

    if params["repetition_penalty"] != 1:
        yield transformers.RepetitionPenaltyLogitsProcessor(params["repetition_penalty"])
    if params["min_tokens"] and ends:
        yield transformers.MinNewTokensLengthLogitsProcessor(width, params["min_tokens"], ends, device=device)
    if params["temperature"]:
        yield transformers.TemperatureLogitsWarper(params["temperature"])
        if params["top_k"] > 0:
            yield transformers.TopKLogitsWarper(params["top_k"])
        if params["top_p"] < 1:
            yield transformers.TopPLogitsWarper(params["top_p"])
        if params["min_p"]:
            yield transformers.MinPLogitsWarper(params["min_p"])


def eos_token_ids(configured: Any, tokenizer: Any) -> list[int] | None:
    """The ids that end a text: the generation config's, and the tokenizer's."""
    ids = configured if isinstance(configured, list) else [configured]
    ids = [*ids, getattr(tokenizer, "eos_token_id", None)]
    return sorted({id_ for id_ in ids if id_ is not None}) or None


def _load(name: str, dtype: Any, device: Any, trust_remote_code: bool) -> Any:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.empty(0, device=device).device
    except (AssertionError, RuntimeError):
        raise bad("device", device, "one that torch can use here, such as 'cpu'") from None
    dtype = origin_value("dtype", str(dtype)) if dtype else "float32" if device.type == "cpu" else "auto"
    return load_model(name, dtype, trust_remote_code).to(device)
