"""Notices as HTTP requests."""

import time
from base64 import b64encode
from urllib.parse import quote, unquote, urlsplit

from pydantic import NonNegativeInt, PositiveFloat, SecretStr

import pdiff

_FIRST_RETRY = 0.5
_WORTH_RETRYING = (408, 429)


class Webhook(pdiff.Sink):
    """Posts each notice as JSON, in order. Messages never show the URL, which is often a secret."""

    class Options(pdiff.Options):
        url: SecretStr
        """Where to post. A user and password in it are sent as basic authentication."""
        headers: dict[str, SecretStr] = {}
        """More headers, such as Authorization."""
        timeout: PositiveFloat = 5
        """Seconds to wait for an answer."""
        retries: NonNegativeInt = 3
        """How often to try a notice again, after half a second and then twice as long each time."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        try:
            parts = urlsplit(options.url.get_secret_value().strip())
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise pdiff.PdiffError(
                "A webhook is a URL such as https://HOST/PATH. Escape any / ? # in a password."
            ) from None
        login, _, host = parts.netloc.rpartition("@")
        self._url = quote(parts._replace(netloc=host).geturl(), safe="%/:=&?~#+!$,;'@()*[]")
        self._headers = {"Content-Type": "application/json", "User-Agent": "pdiff"}
        if login:
            self._headers["Authorization"] = f"Basic {b64encode(unquote(login).encode()).decode()}"
        self._headers |= {name: value.get_secret_value() for name, value in options.headers.items()}

    def send(self, notice: pdiff.Notice) -> None:
        for attempt in range(self.options.retries + 1):
            time.sleep(_FIRST_RETRY * 2 ** (attempt - 1) if attempt else 0)
            try:
                status = self._post(notice.to_json().encode())
            except ConnectionError as error:
                reason = str(error)
                continue
            if status < 300:
                return
            reason = f"it answered {status}"
            if status < 500 and status not in _WORTH_RETRYING:
                break
        raise pdiff.PdiffError(f"the {notice.state} of {notice.id} was not delivered: {reason}.")

    def _post(self, body: bytes) -> int:
        from http.client import HTTPException
        from urllib import request

        # No redirect is followed: it would turn the post into a GET, and seem to succeed.
        opener = request.OpenerDirector()
        for handler in (request.ProxyHandler, request.HTTPHandler, request.HTTPSHandler):
            opener.add_handler(handler())
        post = request.Request(self._url, body, self._headers)
        try:
            with opener.open(post, timeout=self.options.timeout) as answer:
                return int(answer.status)
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            raise ConnectionError(
                getattr(cause, "strerror", None) or type(cause).__name__
            ) from None
