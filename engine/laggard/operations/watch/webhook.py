"""Posts messages to a Slack-compatible webhook. Its URL is a secret, and is never shown."""

import base64
import html
import http.client
import json
import logging
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from laggard.errors import UsageError

_RETRY_DELAYS_S = (0.5, 2.0)
_LONGEST_DELAY_S = 30.0
_TIMEOUT_S = 10.0
_MAY_PASS = (408, 425, 429)
_log = logging.getLogger("laggard")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST would arrive as a GET, without the message."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Webhook:
    def __init__(self, url: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url.strip())
            sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            sound = False
        if not sound or not re.fullmatch(r"[!-~]+", url.strip()):
            raise UsageError("the webhook must be an http or https URL")
        login, _, address = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=address).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "laggard"}
        if login:
            encoded = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            self._headers["Authorization"] = f"Basic {encoded}"
        self._opener = urllib.request.build_opener(_NoRedirects)

    def post(self, text: str) -> bool:
        """False if it is worth trying again later. One that is refused for good is dropped."""
        # Escaping keeps a host name from becoming a link or a mention of the whole channel.
        body = json.dumps({"text": html.escape(text, quote=False)}).encode()
        for delay_s in (*_RETRY_DELAYS_S, None):
            asked_s = 0.0
            try:
                request = urllib.request.Request(self._url, body, self._headers)
                self._opener.open(request, timeout=_TIMEOUT_S).close()
                return True
            except urllib.error.HTTPError as error:
                error.close()
                if error.code < 500 and error.code not in _MAY_PASS:
                    _log.warning("the webhook refused an alert with status %d", error.code)
                    return True
                cause, asked = f"status {error.code}", error.headers.get("Retry-After", "")
                asked_s = float(asked) if re.fullmatch("[0-9]{1,9}", asked) else 0.0
            except (OSError, ValueError, http.client.HTTPException) as error:
                # The text of an error can quote the URL, so only its kind is shown.
                cause = type(getattr(error, "reason", error)).__name__
            if delay_s is not None:
                time.sleep(min(max(delay_s, asked_s), _LONGEST_DELAY_S))
        _log.warning("the webhook failed (%s); the alert is kept and will be sent again", cause)
        return False
