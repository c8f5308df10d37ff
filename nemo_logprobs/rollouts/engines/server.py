"""Sample from vLLM's server, or from another with OpenAI's completions route that returns token ids."""

from __future__ import annotations

import json
import math
import os
import re
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import urlsplit

from ...policy.engines import V0_IS_GONE
from ...policy.values import parse
from ..formats import from_openai
from ..prompts import is_chat
from ..record import Rollout, bad, origin_value
from ..request import DEFAULTS, Limits, LogprobRequest, whole
from .base import Engine, Job

_KEY = "VLLM_API_KEY"
_PASSING = (408, 429, 500, 502, 503, 504)


class ServerEngine(Engine):
    """A client. It asks the server at once for its model, its context and its version.

    Args:
        url: Such as http://localhost:8000, with or without /v1. Redirects are not followed.
        model: Which of the server's models to use, if it has several.
        tokenizer: Encodes text and chats. By default the server's /tokenize route does.
        api_key_env: The environment variable that holds the key. By default VLLM_API_KEY, if it is set.
        timeout: How many seconds the server may stay silent.
        retries: How often a request is sent again after a timeout, a lost connection or a passing error.
        concurrency: How many requests are open at once.
        logprobs_mode: What the server reports. By default one short request finds out, if it is vLLM.
    """

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        tokenizer: Any = None,
        api_key_env: str | None = None,
        timeout: float = 300.0,
        retries: int = 2,
        concurrency: int = 16,
        logprobs_mode: str | None = None,
    ) -> None:
        import urllib3

        if "@" in url or "?" in url:  # and so the address is not repeated in this message
            raise ValueError(
                f"The URL may not hold a password or a query. Put the key in {api_key_env or _KEY}."
            )
        if (parts := urlsplit(url)).scheme not in ("http", "https") or not parts.hostname:
            raise bad("The URL", url, "an address such as http://localhost:8000")
        if not 0 < timeout < math.inf:
            raise bad("timeout", timeout, "a positive number of seconds")
        self._url, self._key_name, self._timeout = url.rstrip("/").removesuffix("/v1"), api_key_env, timeout
        self._tokenizer, self._concurrency = tokenizer, whole("concurrency", concurrency, least=1)
        retry = urllib3.Retry(
            total=whole("retries", retries, least=0),
            allowed_methods=None,
            status_forcelist=_PASSING,
            backoff_factor=0.5,
            raise_on_status=False,
            respect_retry_after_header=False,  # which has no bound
        )
        limit = urllib3.Timeout(connect=min(timeout, 10), read=timeout)
        self._http = urllib3.PoolManager(maxsize=concurrency, retries=retry, timeout=limit)

        card = self._card(model)
        self._model = card["id"]
        lacks = ("token_ids for a prompt",)
        self._limits = Limits(
            name=f"The server at {self._url}", context=card.get("max_model_len"), lacks=lacks
        )
        # An adapter's root is its own folder, and not a model that could be loaded.
        self._origin = {"model": (not card.get("parent") and card.get("root")) or card["id"]}
        if card.get("owned_by") == "vllm" and (release := self._version()):
            self._origin["engine_kind"] = "v1" if release >= V0_IS_GONE else None
            logprobs_mode = logprobs_mode or self._find_mode(release)
        self._origin["logprobs_mode"] = logprobs_mode and origin_value("logprobs_mode", logprobs_mode)

    def close(self) -> None:
        super().close()
        self._http.clear()

    def _card(self, model: str | None) -> dict[str, Any]:
        data = self._call("/v1/models").get("data")
        cards = (
            [card for card in data if isinstance(card, dict) and "id" in card]
            if isinstance(data, list)
            else []
        )
        named = (
            [card for key in ("id", "root") for card in cards if card.get(key) == model] if model else cards
        )
        if not named or (model is None and len(cards) > 1):
            served = ", ".join(repr(card["id"]) for card in cards) or "no model"
            raise ValueError(
                f"The model is {model!r}, but {self._url} serves {served}. Name one that it serves."
            )
        return named[0]

    def _version(self) -> tuple[int, ...] | None:
        """None if a gateway hides the route."""
        try:
            version = self._call("/version").get("version")
            release = parse("engine_version", version, "version").value
        except ValueError:
            return None
        self._origin["engine_version"] = version
        return release

    def _find_mode(self, release: tuple[int, ...]) -> str | None:
        """Sample with top_k=1: only processed logprobs then leave one of five tokens without a number."""
        job = Job([1], DEFAULTS | {"top_k": 1, "max_tokens": 1})
        try:
            lists = self._complete(job, LogprobRequest(top=5)).top_logprobs or []
        except ValueError:  # it may list fewer than five. Any other fault will show when it samples
            return None
        values = [entry.logprob for listed in lists for entry in listed]
        if any(value and value > 1e-3 for value in values):
            raise ValueError(f"{self._url} returns logits. Serve with --logprobs-mode processed_logprobs.")
        if None in values:
            return "processed_logprobs"
        return None if (0, 10) <= release < (0, 10, 2) else "raw_logprobs"

    def _encode(self, prompt: Any, reply: bool) -> list[int]:
        if self._tokenizer is not None:
            return super()._encode(prompt, reply)
        body = {"messages": prompt, "add_generation_prompt": reply} if is_chat(prompt) else {"prompt": prompt}
        try:
            return self._call("/tokenize", {"model": self._model, **body})["tokens"]
        except (KeyError, ValueError) as error:
            raise ValueError(f"/tokenize gave no tokens ({error}). Give token ids, or a tokenizer.") from None

    def _sample(self, jobs: list[Job], request: LogprobRequest) -> list[Rollout]:
        # This pool's threads are daemons, so neither an error nor Ctrl-C waits for the other requests.
        with ThreadPool(min(self._concurrency, len(jobs))) as pool:
            done = pool.imap_unordered(lambda at: (at, self._complete(jobs[at], request)), range(len(jobs)))
            return [rollout for _, rollout in sorted(done)]

    def _complete(self, job: Job, request: LogprobRequest) -> Rollout:
        body = {"model": self._model, "prompt": job.prompt, "n": 1, **job.params}
        body |= {"logprobs": request.top or len(request.token_ids)}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        if request.prompt:
            body["prompt_logprobs"] = request.top
        if request.token_ids:
            body["logprob_token_ids"] = request.token_ids
        if (schema := body.pop("json_schema", None)) is not None:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": schema},
            }
        rollouts = from_openai(self._call("/v1/completions", body), prompt_token_ids=job.prompt)
        if len(rollouts) != 1:
            raise ValueError(
                f"{self._url} gave {len(rollouts)} choices, where one was asked for. Check the server."
            )
        return rollouts[0]

    def _call(self, route: str, body: object = None) -> dict[str, Any]:
        """The server's JSON. An OSError says that it is unwell, a ValueError that it refuses."""
        from urllib3 import exceptions

        url, name = self._url + route, self._key_name or _KEY
        key = os.environ.get(name, "").strip()
        if not re.fullmatch(r"[!-~]+" if self._key_name else r"[!-~]*", key):
            raise ValueError(
                "The key's environment variable is unset, or has spaces or the like. Set it to the key."
            )
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            reply = self._http.request(
                "GET" if body is None else "POST", url, json=body, headers=headers, redirect=False
            )
        except exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, exceptions.ReadTimeoutError):
                raise TimeoutError(f"{url} was silent for {self._timeout:g} s. Raise the timeout.") from None
            problem = str(cause).replace(key, "<key>") if key else cause
            raise ConnectionError(
                f"Cannot reach {url}: {problem}. Check the URL, and that it is up."
            ) from None
        text = reply.data.decode(errors="replace")
        try:
            if reply.status == 200 and isinstance(value := json.loads(text), dict):
                return value
        except (ValueError, RecursionError):
            pass
        text = " ".join((text.replace(key, "<key>") if key else text).split())[:500]
        remedy = (
            f"Set {name} to its key." if reply.status in (401, 403) else "Check the URL and the server's log."
        )
        kind = ConnectionError if reply.status in _PASSING else ValueError
        raise kind(f"{url} answered {reply.status}, with {text or 'nothing'}. {remedy}")
