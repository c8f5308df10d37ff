"""Sample from vLLM's server, SGLang's, or another with OpenAI's completions route that returns token ids."""

from __future__ import annotations

from collections.abc import Mapping
from multiprocessing.pool import ThreadPool
from typing import Any

from ..pretrained import as_tokenizer
from ..prompts import is_chat
from ..record import Rollout, origin_value, token_ids
from ..request import Limits, LogprobRequest, whole_number
from .base import Engine, Job
from .client import Client
from .routes import Completions, Generate


class ServerEngine(Engine):
    """A client. It asks the server at once for its model, its context, its engine and its version.

    Args:
        url: Such as http://localhost:8000, with or without /v1. Redirects are not followed.
        model: Which of the server's models to use, if it has several.
        tokenizer: One, or its name, to encode text and chats. By default the server's /tokenize route does.
        api_key_env: The environment variable that holds the key. By default VLLM_API_KEY, if it is set.
        timeout: How many seconds the server may stay silent.
        retries: How often a request is sent again after a timeout, a lost connection or a transient error.
        concurrency: How many requests are open at once.
        logprobs_mode: What the server reports. By default one short request finds out, on vLLM and SGLang.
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
        self._concurrency = whole_number("concurrency", concurrency, least=1)
        self._client = Client(url, api_key_env, timeout, retries, self._concurrency)
        self._tokenizer = as_tokenizer(tokenizer)
        mode = origin_value("logprobs_mode", logprobs_mode) if logprobs_mode else None

        card = self._model_card(model)
        self._model, context = card["id"], card.get("max_model_len")
        self._route = (Generate if card.get("owned_by") == "sglang" else Completions)(
            self._client, card, mode
        )
        self._origin = self._route.origin
        self._limits = Limits(
            name=f"The server at {self._client.url}",
            context=context if isinstance(context, int) else None,
            unsupported=self._route.unsupported,
        )

    def close(self) -> None:
        super().close()
        self._client.close()

    def _model_card(self, model: str | None) -> dict[str, Any]:
        data = self._client.call("/v1/models").get("data")
        cards = [c for c in data if isinstance(c, dict) and "id" in c] if isinstance(data, list) else []
        named = [c for key in ("id", "root") for c in cards if c.get(key) == model] if model else cards
        if not named or (model is None and len(cards) > 1):
            served = f"{', '.join(repr(card['id']) for card in cards) or 'no model':.500}"
            raise ValueError(f"The model is {model!r}, but {self._client.url} serves {served}. Name one.")
        return named[0]

    def _ready(self, params: Mapping[str, Any] | None) -> Engine:
        super()._ready(params)
        if params is not None:
            self._route.check(params)
        return self

    def _encode(self, prompt: Any, reply: bool) -> list[int]:
        if self._tokenizer is not None:
            return super()._encode(prompt, reply)
        body = {"messages": prompt, "add_generation_prompt": reply} if is_chat(prompt) else {"prompt": prompt}
        room = 32 * len(str(prompt))  # a character can take four tokens
        try:
            answer = self._client.call("/tokenize", {"model": self._model, **body}, room=room)
            return token_ids("tokens", answer.get("tokens"))
        except ValueError as error:
            raise ValueError(f"/tokenize gave no tokens ({error}). Give token ids, or a tokenizer.") from None

    def _sample(self, jobs: list[Job], request: LogprobRequest) -> list[Rollout]:
        # This pool's threads are daemons, so neither an error nor Ctrl-C waits for the other requests.
        with ThreadPool(min(self._concurrency, len(jobs))) as pool:
            done = pool.imap_unordered(
                lambda at: (at, self._route.sample(jobs[at], request)), range(len(jobs))
            )
            return [rollout for _, rollout in sorted(done)]
