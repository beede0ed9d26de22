"""Where `pdiff watch` sends its notices: lines of JSON, and a webhook."""

import json
import logging
import time
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from pydantic import NonNegativeInt, PositiveFloat, SecretStr

import pdiff

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse, PoolManager

logger = logging.getLogger("pdiff.webhook")

PICTURE_SIDE = 960
_LONGEST_BACKOFF = 10
_LONGEST_WAIT = 60
"""Seconds, whatever Retry-After says. Every later notice, and a reload, waits as long."""
_WORTH_RETRYING = (408, 429, *range(500, 600))


class JsonLines(pdiff.Sink):
    """Writes each notice as a line of JSON, to standard output or to the end of a file."""

    class Options(pdiff.Options):
        path: Path | None = None
        """The file. It is opened for each line, so it can be rotated."""

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        self._path = self.options.path and self.options.path.expanduser()
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.open("a").close()  # Fail now, and not at the first alarm.

    def send(self, notice: pdiff.Notice) -> None:
        if self._path is None:
            print(notice.to_json(), flush=True)
            return
        with self._path.open("a", encoding="utf-8") as file:
            print(notice.to_json(), file=file)


class Webhook(pdiff.Sink):
    """Posts each notice as JSON, in order. Messages never show the URL, which is often a secret."""

    class Options(pdiff.Options):
        url: SecretStr
        """Where to post. A user and password in it are sent as basic authentication."""
        headers: dict[str, SecretStr] = {}
        """More headers, such as Authorization."""
        timeout: PositiveFloat = 5
        """Seconds to wait for an answer."""
        retries: NonNegativeInt = 360
        """How often to try a notice again. Waits grow to 10 s, so 360 last about an hour."""
        picture: bool = False
        """Add an anomaly's marked JPEG as `picture`, in base64, for a distant receiver."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.picture_side = PICTURE_SIDE if options.picture else 0
        try:
            parts = urlsplit(options.url.get_secret_value().strip())
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise pdiff.PdiffError(
                "A webhook is a URL such as https://HOST/PATH. Escape any / ? # in a password."
            ) from None
        login, _, host = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=host).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "pdiff"}
        if login:
            self._headers["Authorization"] = _basic(login)
        self._headers |= {name: value.get_secret_value() for name, value in options.headers.items()}
        self._pool = _pool(parts.scheme, host)

    def send(self, notice: pdiff.Notice) -> None:
        from urllib3 import Retry
        from urllib3.exceptions import HTTPError, InvalidHeader, MaxRetryError

        # The policy is applied here, since a pool that is given one logs the URL at each retry.
        retry = Retry(
            self.options.retries,
            allowed_methods=None,
            status_forcelist=_WORTH_RETRYING,
            backoff_factor=0.25,
            backoff_max=_LONGEST_BACKOFF,
        )
        reason = "it was given up"
        while not self.is_abandoned:
            answer = None
            try:
                answer = self._post(notice)
            except HTTPError as error:
                reason = _reason(error)
            else:
                if answer.status < 300:
                    return
                reason = f"it answered {answer.status}"
                if not retry.is_retry("POST", answer.status):
                    break
            try:
                retry = retry.increment("POST")
            except MaxRetryError:
                break
            if len(retry.history) == 1:
                logger.warning(f"a webhook failed: {reason}. Its notices will wait.")
            asked = None
            with suppress(InvalidHeader):  # A Retry-After that is neither seconds nor a date.
                asked = retry.get_retry_after(answer) if answer else None
            if wait := min(asked or retry.get_backoff_time(), _LONGEST_WAIT):
                time.sleep(wait)
        raise pdiff.PdiffError(f"the {notice.state} of {notice.id} was not delivered: {reason}.")

    def _post(self, notice: pdiff.Notice) -> "BaseHTTPResponse":
        fields = json.loads(notice.to_json())
        if notice.picture:
            fields["picture"] = b64encode(notice.picture).decode()
        try:
            answer = self._pool.request(
                "POST",
                self._url,
                body=json.dumps(fields).encode(),
                headers=self._headers,
                timeout=self.options.timeout,
                retries=False,
                redirect=False,  # It would turn the post into a GET, and seem to succeed.
                preload_content=False,
            )
        except ValueError:  # Its text quotes the secret.
            raise pdiff.PdiffError("its URL or a header holds a forbidden character.") from None
        answer.close()  # The body is of no use, and may never end.
        return answer


def _pool(scheme: str, host: str) -> "PoolManager":
    """Connections to a host, through the proxy that the environment names for it."""
    from urllib.request import getproxies, proxy_bypass

    from urllib3 import PoolManager, ProxyManager

    proxy = getproxies().get(scheme)
    if not proxy or proxy_bypass(host):
        return PoolManager()
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if parts.scheme not in ("http", "https"):
        raise pdiff.PdiffError(f"A webhook needs an HTTP proxy, but {scheme}_proxy is not one.")
    login, _, address = parts.netloc.rpartition("@")
    headers = {"Proxy-Authorization": _basic(login)} if login else None
    return ProxyManager(f"{parts.scheme}://{address}", proxy_headers=headers)


def _basic(login: str) -> str:
    user, _, password = login.partition(":")
    return f"Basic {b64encode(unquote(f'{user}:{password}').encode()).decode()}"


def _reason(error: BaseException) -> str:
    """The system's own words for a failure. urllib3's hold the URL."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or type(error).__name__
