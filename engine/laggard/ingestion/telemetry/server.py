"""A Prometheus server's query endpoint. No message of this module shows a secret of its URL."""

import base64
import http.client
import os
import time
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import msgspec

from laggard.errors import InputError, UsageError
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import message
from laggard.readers.telemetry.prometheus_api import Reply

_ATTEMPTS = 4
# Prometheus gives up on a query after two minutes, and says so.
_TIMEOUT_S = 150
_LARGEST_REPLY_BYTES = 256 * 2**20
_PASSING = (408, 429, 500, 502, 503, 504)


class TooMuchError(InputError):
    """The query may work over a shorter period."""


class _PassingError(InputError):
    """The same query may work in a moment."""


class Server:
    def __init__(self, url: str, first_retry_s: float) -> None:
        try:
            parts = urlsplit(url.strip())
            address = parts.netloc.rpartition("@")[2]
            # A password with a bare slash, ? or # in it leaves an @ outside the host part.
            stray = "@" in parts.path + parts.fragment + parts.query.partition("=")[0]
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = stray = False
        if not usable or stray or not address.isprintable() or " " in address:
            raise UsageError(
                "--prometheus needs a URL such as http://prometheus:9090, with any special "
                "characters of a password percent-encoded"
            )
        name = f"{parts.scheme}://{address}"
        self.file = InputFile(Path(), origin=name)
        root = parts.path.rstrip("/").removesuffix("/graph").removesuffix("/api/v1")
        self._endpoint = f"{name}{quote(root, safe='/%:')}/api/v1/query"
        self._parameters = parse_qsl(parts.query)
        self._first_retry_s = first_retry_s
        login = [unquote(parts.username or ""), unquote(parts.password or "")]
        token = os.environ.get("LAGGARD_PROMETHEUS_TOKEN", "").strip()
        self._authorization = f"Bearer {quote(token, safe='+/=')}" if token else None
        if any(login):
            token = base64.b64encode(":".join(login).encode()).decode()
            self._authorization = f"Basic {token}"
        secrets = [*login, token, root.strip("/"), *(value for _, value in self._parameters)]
        spellings = {form for one in secrets for form in (one, quote(one, safe="")) if len(one) > 2}
        self._secrets = sorted(spellings, key=len, reverse=True)

    def query(self, expression: str, at_ms: int) -> tuple[Reply, int]:
        """The reply and its size in bytes."""
        asked = [("query", expression), ("time", f"{at_ms // 1000}.{at_ms % 1000:03d}")]
        request = urllib.request.Request(f"{self._endpoint}?{urlencode(self._parameters + asked)}")
        if self._authorization:
            request.add_unredirected_header("Authorization", self._authorization)
        for attempt in range(_ATTEMPTS - 1):
            try:
                return self._ask(request)
            except _PassingError:
                time.sleep(self._first_retry_s * 2**attempt)
        try:
            return self._ask(request)
        except _PassingError as error:
            raise InputError(error.source, f"{error.cause}; tried {_ATTEMPTS} times") from None

    def scrubbed(self, text: str) -> str:
        """What the server said, less anything that it echoed from the URL."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return message(text)

    def _ask(self, request: urllib.request.Request) -> tuple[Reply, int]:
        name = self.file.name
        status, body = self._fetch(request)
        if len(body) > _LARGEST_REPLY_BYTES:
            raise TooMuchError(name, f"its reply is over {_LARGEST_REPLY_BYTES >> 20} MiB")
        try:
            reply = msgspec.json.decode(body, type=Reply)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            reply = Reply("error", error="the reply is not that of the Prometheus API")
            if status == 200 and body.startswith(b"{"):
                raise _PassingError(name, "its reply is cut off or damaged") from None
        if status == 200 and reply.status == "success":
            return reply, len(body)
        cause = f"HTTP {status}: {self.scrubbed(reply.error)}"
        if status in (401, 403):
            advice = "put user:password@ in the URL, or a token in LAGGARD_PROMETHEUS_TOKEN"
            raise InputError(name, f"HTTP {status}: access refused; {advice}")
        if status in (413, 422) or reply.error_type == "timeout":
            raise TooMuchError(name, cause)
        raise (_PassingError if status in _PASSING else InputError)(name, cause)

    def _fetch(self, request: urllib.request.Request) -> tuple[int, bytes]:
        try:
            try:
                response = urllib.request.urlopen(request, timeout=_TIMEOUT_S)
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                return response.status, response.read(_LARGEST_REPLY_BYTES + 1)
        except (OSError, http.client.HTTPException, ValueError) as error:
            reason = self.scrubbed(str(getattr(error, "reason", error)))
            raise _PassingError(self.file.name, f"no answer ({reason})") from None
