"""The routes that a server samples on: OpenAI's completions, as vLLM extends it, and SGLang's /generate."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import json
import warnings
from collections.abc import Mapping
from typing import Any

from ...config.engines import SGLANG_1, Version, engine_spec, vllm_kind_reporting
from ...config.values import DTYPES, EDITS, HARMLESS, parse
from ..formats.openai import from_openai
from ..formats.sglang import from_sglang, generate_body
from ..record import Rollout, bad
from ..request import DEFAULTS, PROMPT_TOKEN_IDS, Limits, LogprobRequest, vllm_fields
from .base import Job
from .client import Client

_BYTES_PER_ENTRY = 256  # a token's id, logprob, rank and text take about 90 in vLLM's replies
_BYTES_PER_KEPT_ID = 16
_MAX_VLLM_BIAS = 100


class Route(abc.ABC):
    """One kind of server.

    Attributes:
        origin: The fields that each of its rollouts has.
        unsupported: As in `Limits`.
    """

    def __init__(self, client: Client, card: Mapping[str, Any], logprobs_mode: str | None) -> None:
        self._client, self._card = client, card
        # An adapter's root is its own folder, and not a model that could be loaded.
        model = (not card.get("parent") and card.get("root")) or card["id"]
        self.origin: dict[str, Any] = {"model": model, "logprobs_mode": logprobs_mode}
        self.unsupported: tuple[str, ...] = ()

    @abc.abstractmethod
    def check(self, params: Mapping[str, Any]) -> None:
        """Raise or warn if the server would sample otherwise than `params` say."""

    @abc.abstractmethod
    def sample(self, job: Job, request: LogprobRequest) -> Rollout: ...

    def _ask(self, *routes: str) -> dict[str, Any]:
        """The reply from the first of these routes that the server has. A gateway may hide them all."""
        for route in routes:
            with contextlib.suppress(ValueError):
                return self._client.call(route)
        return {}

    def _note_version(self, version: object) -> Version | None:
        try:
            release = parse("engine_version", version, "version").value
        except ValueError:
            return None
        self.origin["engine_version"] = version
        return release

    def _post(self, route: str, body: object, job: Job, request: LogprobRequest, kept: int = 0) -> Any:
        """`kept` is the size of the kept sets that were asked for."""
        listed, sampled = request.top + len(request.token_ids), job.params["max_tokens"]
        entries = (sampled + len(job.prompt) * request.prompt) * (2 + listed) + len(job.prompt)
        room = entries * _BYTES_PER_ENTRY + sampled * kept * _BYTES_PER_KEPT_ID
        return self._client.call(route, body, room=room, samples=True)

    def _top_logprobs(self, top: int, **params: Any) -> list[float | None]:
        """Those of one token, or none if that is refused. Any other fault will show when it samples."""
        try:
            rollout = self.sample(Job([1], DEFAULTS | params | {"max_tokens": 1}), LogprobRequest(top=top))
        except ValueError:
            return []
        return [entry.logprob for listed in rollout.top_logprobs or [] for entry in listed]


class Completions(Route):
    """/v1/completions, on vLLM or on another server that returns token ids."""

    def __init__(self, client: Client, card: Mapping[str, Any], logprobs_mode: str | None) -> None:
        super().__init__(client, card, logprobs_mode)
        self._is_vllm = card.get("owned_by") == "vllm"
        self._release = release = self._note_version(self._is_vllm and self._ask("/version").get("version"))
        self.unsupported = (PROMPT_TOKEN_IDS, *engine_spec("v1", release).completions_ignore)
        if release:
            self.origin["logprobs_mode"] = mode = logprobs_mode or self._find_mode(release)
            if kind := vllm_kind_reporting(release, mode):
                self.origin["engine_kind"] = kind

    def _find_mode(self, release: Version) -> str | None:
        """Ask for the top 5 with top_k=1. Some processed logprobs are then -inf, and no raw one is."""
        values = self._top_logprobs(5, top_k=1)
        if any(value and value > 1e-3 for value in values):
            remedy = "Serve with --logprobs-mode processed_logprobs."
            raise ValueError(f"{self._client.url} returns logits. {remedy}")
        if None in values:
            return "processed_logprobs"
        return None if not values or (0, 10) <= release < (0, 10, 2) else "raw_logprobs"

    def check(self, params: Mapping[str, Any]) -> None:
        biases = params.get("logit_bias", {})
        if self._is_vllm and any(abs(bias) > _MAX_VLLM_BIAS for bias in biases.values()):
            raise bad("logit_bias", biases, f"within ±{_MAX_VLLM_BIAS}, to which vLLM's server clamps it")
        if "bad_words" in params and not self._release:
            message = (
                f"{self._client.url} may ignore bad_words: it doesn't say that it is vLLM 0.26 or later."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=5)

    def sample(self, job: Job, request: LogprobRequest) -> Rollout:
        body = {"model": self._card["id"], "prompt": job.prompt, "n": 1, **job.params, **vllm_fields(request)}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        if (schema := body.pop("json_schema", None)) is not None:
            named = {"name": "reply", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        rollouts = from_openai(self._post("/v1/completions", body, job, request), prompt_token_ids=job.prompt)
        if len(rollouts) != 1:
            raise ValueError(f"{self._client.url} gave {len(rollouts)} choices, and not one. Check it.")
        if rollouts[0].engine_kind == "sglang":  # behind a gateway that has its own list of models
            limits = Limits(name=f"SGLang at {self._client.url}", unsupported=_sglang_lacks(None))
            limits.check(job.params, request)
        return rollouts[0]


class Generate(Route):
    """SGLang's /generate. Unlike its completions route, it returns kept sets and chosen tokens' logprobs."""

    def __init__(self, client: Client, card: Mapping[str, Any], logprobs_mode: str | None) -> None:
        super().__init__(client, card, logprobs_mode)
        self._info = info = self._ask("/server_info", "/get_server_info")
        for flag in ("watermark_default_enabled", "watermark_enforce_all", "dllm_algorithm"):
            if info.get(flag):
                raise self._alters(flag)
        for flag in ("speculative_accept_threshold_single", "speculative_accept_threshold_acc"):
            if info.get("speculative_algorithm") and info.get(flag, 1) != 1:
                raise self._alters(flag)
        release = self._note_version(info.get("version"))
        self.unsupported = _sglang_lacks(release)
        is_old, speculates = bool(release and release < SGLANG_1), bool(info.get("speculative_algorithm"))
        self._takes_seeds = info.get("enable_deterministic_inference") or not (speculates or is_old)
        self._speculation_alters_filters = speculates and is_old
        self.origin |= {"engine_kind": "sglang", "dtype": DTYPES.get(str(info.get("dtype")))}
        if not card.get("parent"):  # the card has only the served name, and a trainer may swap the weights
            path = self._ask("/model_info", "/get_model_info").get("model_path")
            self.origin["model"] = path if isinstance(path, str) else self.origin["model"]
        self.origin["logprobs_mode"] = logprobs_mode or self._find_mode()

    def _alters(self, flag: str) -> ValueError:
        return ValueError(
            f"{self._client.url} runs with --{flag.replace('_', '-')}, which changes how it samples in a way "
            "that a rollout cannot record. Serve without it."
        )

    def _find_mode(self) -> str | None:
        """A bias of 5,000 at a temperature of 10,000 leads by about 0.5 if the logprobs are tempered."""
        values = self._top_logprobs(2, temperature=1e4, logit_bias={0: 5e3})
        if len(values) < 2 or values[0] is None or values[1] is None:
            return None
        return "processed_logprobs" if values[0] - values[1] < 1 else "raw_logprobs"

    def check(self, params: Mapping[str, Any]) -> None:
        preferred = self._info.get("preferred_sampling_params") or {}
        preferred = json.loads(preferred) if isinstance(preferred, str) else preferred
        sent = generate_body([], params, LogprobRequest())["sampling_params"]
        if left := sorted(set(preferred) - sent.keys() - HARMLESS - {"sampling_seed"}):
            raise ValueError(
                f"{self._client.url} adds {left[0]} to each request that has none. "
                "Set it yourself, or serve without it in --preferred-sampling-params."
            )
        both = params["top_k"] > 1 and params["top_p"] < 1
        if self._speculation_alters_filters and params["temperature"] > 0 and (both or params["min_p"]):
            raise ValueError(
                f"{self._client.url} decodes speculatively, and before SGLang 1.0 that ignores min_p and "
                "applies top_k before top_p. Use top_k or top_p alone, or serve without "
                "--speculative-algorithm."
            )
        if "seed" in params and not self._takes_seeds:
            remedy = "For samples that repeat, serve with --enable-deterministic-inference."
            warnings.warn(f"{self._client.url} ignores the seed. {remedy}", RuntimeWarning, stacklevel=5)

    def sample(self, job: Job, request: LogprobRequest) -> Rollout:
        params = dict(job.params)
        sampler: dict[str, Any] = {}  # what decides the ties: see config/engines.py
        if (seed := params.pop("seed", None)) is not None and self._takes_seeds:
            sampler["sampling_seed"] = seed
        body = generate_body(job.prompt, params | sampler, request)
        if self._card.get("parent"):
            body["lora_path"] = self._card["id"]
        if kept := self._kept_set_size(params):
            body["return_sampling_mask"] = True
        reply = self._post("/generate", body, job, request, kept)
        rollout = from_sglang(reply, prompt_token_ids=job.prompt)
        if reply["meta_info"].get("prompt_tokens", len(job.prompt)) != len(job.prompt):
            raise ValueError(f"{self._client.url} cut the prompt. Shorten it.")
        if request.prompt and len(job.prompt) == 1:  # its one token has no logprob, so the reply has none
            rollout = dataclasses.replace(rollout, prompt_logprobs=[None])
        if isinstance(backend := self._info.get("sampling_backend"), str):
            sampler["sampling_backend"] = backend
        return dataclasses.replace(rollout, sampling_params=sampler)

    def _kept_set_size(self, params: Mapping[str, Any]) -> int:
        """The top_k, if the server can return kept sets for this request, and otherwise 0."""
        info, most = self._info, self._info.get("sampling_mask_max_tokens")
        plain = not info.get("speculative_algorithm") and info.get("disaggregation_mode", "null") == "null"
        fits = isinstance(most, int) and 0 < params["top_k"] <= most
        return params["top_k"] if plain and fits and params["temperature"] > 0 else 0


def _sglang_lacks(release: Version | None) -> tuple[str, ...]:
    engine = engine_spec("sglang", release)
    return (*(name for name in EDITS if name not in engine.edits), *engine.ignores)
