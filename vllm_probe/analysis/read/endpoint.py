"""Reads a server's /metrics, or Prometheus's API, over HTTP, within a time and a size."""

import http.client
import re
import time
from base64 import b64encode
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlencode, urlsplit, urlunsplit

from vllm_probe.analysis.read.errors import InputError
from vllm_probe.redact.redactor import redact_secrets
from vllm_probe.redact.urls import credential_spans

TIMEOUT_S = 5.0
MAX_BYTES = 16_000_000

_SCHEME = re.compile(r"[a-zA-Z][\w+.-]*://")
_HOST_AND_PORT = re.compile(r"(?:.*@)?(?:[\w.-]+|\[[\w:.%]+\]):\d+(?:[/?].*)?", re.DOTALL)
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


class ScrapeError(Exception):
    """The message says why, and holds nothing of the URL or of the server's reply."""


class Reply(NamedTuple):
    status: int
    body: bytes

    @property
    def fault(self) -> str | None:
        if self.status == 200:
            return None
        text = f"it answered with HTTP status {self.status}"
        if self.status in (401, 403):
            return f"{text}, which refuses the login. A user and password go in the URL"
        return text + ", a redirect, which is never followed" * (300 <= self.status < 400)


def is_url(argument: str) -> bool:
    return bool(_SCHEME.match(argument) or _HOST_AND_PORT.fullmatch(argument))


class Endpoint:
    """A /metrics URL, a server's base URL, or `host:port`. `name` is safe to print."""

    def __init__(self, argument: str) -> None:
        url = argument if _SCHEME.match(argument) else f"http://{argument}"
        self._headers = {"Accept": "text/plain"}
        # Not urlsplit, which takes part of a password that holds a / or # for the host.
        start, end = next(credential_spans(url), (0, 0))
        if end and start == url.index("://") + 3:
            user, _, password = url[start:end].partition(":")
            pair = b64encode(unquote_to_bytes(f"{user}:{password}".encode(errors="replace")))
            self._headers["Authorization"] = f"Basic {pair.decode()}"
            url = url[:start] + url[end + 1 :]
        try:
            parts = urlsplit(url)
            self._connect, self._port = _CONNECTIONS[parts.scheme], parts.port
            self._host = (parts.hostname or "").encode("idna").decode()
            if not self._host or "@" in parts.netloc:
                raise ValueError
        except (KeyError, ValueError):
            # The URL is not quoted: in one that cannot be parsed, a password cannot be found.
            raise InputError(
                "A URL must look like http://host:8000/metrics, https://host or host:8000."
            ) from None
        path = parts.path.rstrip("/").removesuffix("/v1")
        self._request = urlunsplit(("", "", parts.path if path else "/metrics", parts.query, ""))
        # The address of Prometheus's own page, as a browser shows it, will do too.
        self._root = re.sub("/(?:metrics|graph|query|api(?:/query(?:_range)?)?)$", "", path)
        self.name = redact_secrets(parts.netloc + path.removesuffix("/metrics"))

    def fetch(self) -> bytes:
        reply = self.get()
        if reply.fault:
            raise ScrapeError(reply.fault)
        return reply.body

    def get(
        self,
        route: str | None = None,
        fields: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
        max_bytes: int = MAX_BYTES,
    ) -> Reply:
        """The page of metrics, or a route below the URL.

        It follows no redirect and uses no proxy, so credentials reach only the host named.
        """
        request = f"{self._root}{route}?{urlencode(fields or {})}" if route else self._request
        timeout_s, body = timeout_s or TIMEOUT_S, bytearray()
        deadline_s = time.monotonic() + timeout_s
        try:
            port = self._port or self._connect.default_port
            with closing(self._connect(self._host, port, timeout=timeout_s)) as connection:
                connection.request("GET", request, headers={**self._headers, **(headers or {})})
                with connection.getresponse() as response:
                    while block := response.read1(1 << 16):
                        body += block
                        if len(body) > max_bytes:
                            raise ScrapeError(f"its reply is over {max_bytes // 10**6} MB")
                        if time.monotonic() > deadline_s:
                            raise TimeoutError
                    if response.length:
                        raise http.client.IncompleteRead(b"")
        except TimeoutError:
            raise ScrapeError(f"it did not answer within {timeout_s:g} s") from None
        except OSError as error:
            raise ScrapeError(error.strerror or "it closed the connection") from None
        except (http.client.InvalidURL, UnicodeError):
            raise ScrapeError("its URL has a space or another character to escape") from None
        except http.client.HTTPException:
            raise ScrapeError("its reply is cut short, or is not HTTP") from None
        return Reply(response.status, bytes(body))
