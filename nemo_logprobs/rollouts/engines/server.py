"""Sample from vLLM's server, or from another with OpenAI's completions route that returns token ids."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import urlsplit

from ...config.engines import vllm_kind_reporting
from ...config.values import parse
from ..formats import from_openai
from ..pretrained import as_tokenizer
from ..prompts import is_chat
from ..record import Rollout, bad, origin_value, token_ids
from ..request import DEFAULTS, PROMPT_TOKEN_IDS, Limits, LogprobRequest, vllm_fields, whole_number
from .base import Engine, Job

_KEY = "VLLM_API_KEY"
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_SHORT_WAIT = 30  # seconds: the limit for a route that samples nothing, and for Retry-After


class ServerEngine(Engine):
    """A client. It asks the server at once for its model, its context and its version.

    Args:
        url: Such as http://localhost:8000, with or without /v1. Redirects are not followed.
        model: Which of the server's models to use, if it has several.
        tokenizer: One, or its name, to encode text and chats. By default the server's /tokenize route does.
        api_key_env: The environment variable that holds the key. By default VLLM_API_KEY, if it is set.
        timeout: How many seconds the server may stay silent.
        retries: How often a request is sent again after a timeout, a lost connection or a transient error.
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

        class Retry(urllib3.Retry):
            def parse_retry_after(self, retry_after: str) -> float:
                return min(super().parse_retry_after(retry_after), _SHORT_WAIT)

        if "@" in url or "?" in url:  # the message leaves the URL out, as it may hold a secret
            raise ValueError(f"The URL may not hold a password or a query. Put the key in {_KEY}.")
        if (parts := urlsplit(url)).scheme not in ("http", "https") or not parts.hostname:
            raise bad("The URL", url, "an address such as http://localhost:8000")
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise bad("timeout", timeout, "a positive number of seconds")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._key_name, self._timeout = api_key_env, timeout
        self._tokenizer = as_tokenizer(tokenizer)
        self._concurrency = whole_number("concurrency", concurrency, least=1)
        retry = Retry(
            total=whole_number("retries", retries, least=0),
            allowed_methods=None,
            status_forcelist=_TRANSIENT,
            backoff_factor=0.5,
            raise_on_status=False,
        )
        self._http = urllib3.PoolManager(maxsize=concurrency, retries=retry)

        card = self._model_card(model)
        self._model, context = card["id"], card.get("max_model_len")
        # An adapter's root is its own folder, and not a model that could be loaded.
        self._origin = {"model": (not card.get("parent") and card.get("root")) or card["id"]}
        release = self._version() if card.get("owned_by") == "vllm" else None
        # Up to 0.9.2 the completions route has no bad_words, and silently ignores it.
        unsupported = (PROMPT_TOKEN_IDS, *["bad_words"] * bool(release and release <= (0, 9, 2)))
        self._limits = Limits(name=f"The server at {self._url}", context=context, unsupported=unsupported)
        mode = logprobs_mode or (release and self._find_mode(release))
        self._origin["logprobs_mode"] = mode = mode and origin_value("logprobs_mode", mode)
        if release and (kind := vllm_kind_reporting(release, self._origin["logprobs_mode"])):
            self._origin["engine_kind"] = kind

    def close(self) -> None:
        super().close()
        self._http.clear()

    def _model_card(self, model: str | None) -> dict[str, Any]:
        data = self._call("/v1/models").get("data")
        cards = [c for c in data if isinstance(c, dict) and "id" in c] if isinstance(data, list) else []
        named = [c for key in ("id", "root") for c in cards if c.get(key) == model] if model else cards
        if not named or (model is None and len(cards) > 1):
            served = ", ".join(repr(card["id"]) for card in cards) or "no model"
            raise ValueError(f"The model is {model!r}, but {self._url} serves {served}. Name one of those.")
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
        """Ask for the top 5 with top_k=1. Some processed logprobs are then -inf, and no raw one is."""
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
            return token_ids("tokens", self._call("/tokenize", {"model": self._model, **body}).get("tokens"))
        except ValueError as error:
            raise ValueError(f"/tokenize gave no tokens ({error}). Give token ids, or a tokenizer.") from None

    def _sample(self, jobs: list[Job], request: LogprobRequest) -> list[Rollout]:
        # This pool's threads are daemons, so neither an error nor Ctrl-C waits for the other requests.
        with ThreadPool(min(self._concurrency, len(jobs))) as pool:
            done = pool.imap_unordered(lambda at: (at, self._complete(jobs[at], request)), range(len(jobs)))
            return [rollout for _, rollout in sorted(done)]

    def _complete(self, job: Job, request: LogprobRequest) -> Rollout:
        body = {"model": self._model, "prompt": job.prompt, "n": 1, **job.params, **vllm_fields(request)}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        if (schema := body.pop("json_schema", None)) is not None:
            named = {"name": "reply", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        rollouts = from_openai(self._call("/v1/completions", body), prompt_token_ids=job.prompt)
        if len(rollouts) != 1:
            raise ValueError(f"{self._url} gave {len(rollouts)} choices, and not one. Check the server.")
        return rollouts[0]

    def _call(self, route: str, body: object = None) -> dict[str, Any]:
        """The server's JSON. An OSError means that it is down or overloaded, a ValueError that it refuses."""
        from urllib3 import Timeout, exceptions

        url, name = self._url + route, self._key_name or _KEY
        key = os.environ.get(name, "").strip()
        if not re.fullmatch(r"[!-~]+" if self._key_name else r"[!-~]*", key):
            # The message leaves out the variable's name, in case the key itself was passed as the name.
            raise ValueError("The key's variable is unset, or has spaces or the like. Set it to the key.")
        wait = self._timeout if route == "/v1/completions" else min(self._timeout, _SHORT_WAIT)
        try:
            reply = self._http.request(
                "GET" if body is None else "POST",
                url,
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=Timeout(connect=min(wait, 10), read=wait),
                redirect=False,
            )
        except exceptions.HTTPError as error:
            if isinstance(cause := getattr(error, "reason", error), exceptions.ReadTimeoutError):
                remedy = "Raise the timeout." if wait == self._timeout else "Check the server."
                raise TimeoutError(f"{url} was silent for {wait:g} s. {remedy}") from None
            problem = f"Cannot reach {url}: {_redacted(key, str(cause))}"
            raise ConnectionError(f"{problem}. Check the URL, and that it is up.") from None
        text = reply.data.decode(errors="replace")
        with contextlib.suppress(ValueError, RecursionError):
            if reply.status == 200 and isinstance(value := json.loads(text), dict) and not value.get("error"):
                return value
        remedies = dict.fromkeys([401, 403], f"Set {name} to its key.") | {429: "Lower the concurrency."}
        remedy = remedies.get(reply.status, "Check the URL and the server's log.")
        kind = ConnectionError if reply.status in _TRANSIENT else ValueError
        raise kind(f"{url} answered {reply.status}, with {_redacted(key, text) or 'nothing'}. {remedy}")


def _redacted(key: str, text: str) -> str:
    """The start of a server's message, on one line, with the key hidden even if JSON- or URL-escaped."""
    spelled = "".join(rf"(?:\\?{re.escape(char)}|(?:\\u00|%)(?i:{ord(char):x}))" for char in key)
    return " ".join((re.sub(spelled, "<key>", text) if key else text).split())[:500]
