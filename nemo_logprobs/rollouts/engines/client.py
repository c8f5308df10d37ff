"""JSON over HTTP, with bounded retries, waits and replies, and a key that no message shows."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ..record import bad
from ..request import whole_number

REPLY_BYTES = 2**22
"""The size that any reply may have. A request for tokens adds room for them."""

_KEY = "VLLM_API_KEY"
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_SHORT_WAIT = 30  # seconds: the limit for a route that samples nothing, and for Retry-After


class _Reply(NamedTuple):
    status: int
    text: str
    retry_after: str


class Client:
    """One server. The arguments are `ServerEngine`'s."""

    def __init__(self, url: str, api_key_env: str | None, timeout: float, retries: int, size: int) -> None:
        import urllib3

        if "@" in url or "?" in url:  # the message leaves the URL out, as it may hold a secret
            raise ValueError(f"The URL may not hold a password or a query. Put the key in {_KEY}.")
        if (parts := urlsplit(url)).scheme not in ("http", "https") or not parts.hostname:
            raise bad("The URL", url, "an address such as http://localhost:8000")
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise bad("timeout", timeout, "a positive number of seconds")
        self.url = url.rstrip("/").removesuffix("/v1")
        self._key_name, self._timeout = api_key_env, timeout
        self._retries = whole_number("retries", retries, least=0)
        # urllib3's own retries would read a failed reply to its end, however long it is.
        self._http = urllib3.PoolManager(maxsize=size, retries=False)

    def close(self) -> None:
        self._http.clear()

    def call(
        self, route: str, body: object = None, *, room: int = 0, samples: bool = False
    ) -> dict[str, Any]:
        """The server's JSON. An OSError means that it is down or overloaded, a ValueError that it refuses.

        Args:
            room: The bytes that the reply may have beyond `REPLY_BYTES`.
            samples: Whether the route runs the model, and so may take the whole timeout.
        """
        url, name = self.url + route, self._key_name or _KEY
        key = os.environ.get(name, "").strip()
        if not re.fullmatch(r"[!-~]+" if self._key_name else r"[!-~]*", key):
            # The message leaves out the variable's name, in case the key itself was passed as the name.
            raise ValueError("The key's variable is unset, or has spaces or the like. Set it to the key.")
        wait = self._timeout if samples else min(self._timeout, _SHORT_WAIT)
        status, text, _ = self._send_until_answered(url, body, key, wait, REPLY_BYTES + room)
        with contextlib.suppress(ValueError, RecursionError):
            if status == 200 and isinstance(value := json.loads(text), dict) and not value.get("error"):
                return value
        remedies = dict.fromkeys([401, 403], f"Set {name} to its key.") | {429: "Lower the concurrency."}
        remedy = remedies.get(status, "Check the URL and the server's log.")
        kind = ConnectionError if status in _TRANSIENT else ValueError
        raise kind(f"{url} answered {status}, with {_redacted(key, text) or 'nothing'}. {remedy}")

    def _send_until_answered(self, url: str, body: object, key: str, wait: float, limit: int) -> _Reply:
        for attempt in range(self._retries):
            pause = 0.5 * 2 ** min(attempt, 8) if attempt else 0.0
            with contextlib.suppress(ConnectionError, TimeoutError):
                if (reply := self._send(url, body, key, wait, limit)).status not in _TRANSIENT:
                    return reply
                pause = _seconds(reply.retry_after) or pause
            time.sleep(min(pause, _SHORT_WAIT))
        return self._send(url, body, key, wait, limit)

    def _send(self, url: str, body: object, key: str, wait: float, limit: int) -> _Reply:
        from urllib3 import Timeout, exceptions

        try:
            response = self._http.request(
                "GET" if body is None else "POST",
                url,
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=Timeout(connect=min(wait, 10), read=wait),
                redirect=False,
                preload_content=False,
            )
            data = bytearray()
            for chunk in response.stream(2**16):
                data += chunk
                if len(data) > limit:
                    response.close()
                    raise ValueError(
                        f"{url} answered {response.status}, with over {limit:,} bytes, which is more than "
                        "the request can need. Check the URL and the server's log."
                    )
        except exceptions.ReadTimeoutError:
            remedy = "Raise the timeout." if wait == self._timeout else "Check the server."
            raise TimeoutError(f"{url} was silent for {wait:g} s. {remedy}") from None
        except exceptions.HTTPError as error:
            unreached = isinstance(error, exceptions.ConnectTimeoutError | exceptions.SSLError)
            problem = f"Cannot reach {url}" if unreached else f"{url} gave no whole reply"
            cause = _redacted(key, str(error))
            raise ConnectionError(f"{problem}: {cause}. Check the URL, and that it is up.") from None
        text = data.decode("utf-8-sig", errors="replace")
        return _Reply(response.status, text, response.headers.get("Retry-After", ""))


def _seconds(retry_after: str) -> float:
    """The wait that a Retry-After header asks for, as seconds or as a date. 0 if it is neither."""
    from urllib3 import Retry, exceptions

    if re.fullmatch(r"\s*\d*\.?\d+\s*", retry_after):  # the standard has no fractions, but gateways do
        return float(retry_after)
    try:
        return Retry().parse_retry_after(retry_after)
    except (exceptions.InvalidHeader, OverflowError, ValueError):
        return 0.0


def _redacted(key: str, text: str) -> str:
    """The start of a server's message, on one line, with the key hidden even if JSON- or URL-escaped."""
    spelled = "".join(rf"(?:\\?{re.escape(char)}|(?:\\u00|%)(?i:{ord(char):x}))" for char in key)
    return " ".join((re.sub(spelled, "<key>", text) if key else text).split(maxsplit=500)[:500])[:500]
