"""Where `pdiff watch` sends its notices: lines of JSON, a webhook, and a clip of each anomaly."""

import logging
from base64 import b64encode
from collections import defaultdict, deque
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, SecretStr

import pdiff

if TYPE_CHECKING:
    from av import VideoFrame
    from urllib3 import BaseHTTPResponse, PoolManager

logger = logging.getLogger("pdiff.webhook")

_LONGEST_BACKOFF = 10
_WORTH_RETRYING = (408, 429, *range(500, 600))


class JsonLines(pdiff.Sink):
    """Writes each notice as a line of JSON, to standard output or to the end of a file."""

    class Options(pdiff.Options):
        path: Path | None = None
        """The file. It is opened for each line, so it can be rotated."""

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        if path := self.options.path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()  # Fail now, and not at the first alarm.

    def send(self, notice: pdiff.Notice) -> None:
        if self.options.path is None:
            print(notice.to_json(), flush=True)
            return
        with self.options.path.open("a", encoding="utf-8") as file:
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
        while True:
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
            try:
                retry.sleep(answer)
            except InvalidHeader:  # A Retry-After that is neither seconds nor a date.
                retry.sleep()
        raise pdiff.PdiffError(f"the {notice.state} of {notice.id} was not delivered: {reason}.")

    def _post(self, notice: pdiff.Notice) -> "BaseHTTPResponse":
        try:
            answer = self._pool.request(
                "POST",
                self._url,
                body=notice.to_json().encode(),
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
    return f"Basic {b64encode(unquote(login).encode()).decode()}"


def _reason(error: BaseException) -> str:
    """The system's own words for a failure. urllib3's hold the URL."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or type(error).__name__


class Clip(pdiff.Sink):
    """Saves each anomaly as an MP4 that is named after its id, from a little before it began."""

    class Options(pdiff.Options):
        folder: Path
        """Where clips go."""
        before: NonNegativeFloat = 3
        """Seconds to keep from before an event."""
        after: NonNegativeFloat = 2
        """Seconds to keep from after it."""
        longest: PositiveFloat = 300
        """A clip is cut at this many seconds, so that an endless event can't fill the disk."""
        side: int = Field(960, ge=160)
        """Larger pictures are scaled down to this many pixels on their longer side."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.picture_side = options.side
        options.folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=options.folder).close()  # Fail now, and not at the first alarm.
        self._recent: dict[str, deque[tuple[float, VideoFrame]]] = defaultdict(deque)
        self._open: dict[str, _OpenClip] = {}

    def see(self, video: str, time: float, picture: "VideoFrame") -> None:
        recent = self._recent[video]
        recent.append((time, picture))
        while recent[0][0] < time - self.options.before - 1e-6:
            recent.popleft()
        for event, clip in list(self._open.items()):
            if clip.video == video:
                del self._open[event]  # So that one which fails is not tried again.
                if time > clip.until:
                    clip.finish()
                else:
                    clip.add(time, picture)
                    self._open[event] = clip

    def send(self, notice: pdiff.Notice) -> None:
        if notice.kind == "lost":  # No more pictures will come to finish its clips.
            self._finish(notice.video)
        elif notice.kind == "anomaly" and notice.state == "start":
            recent = self._recent[notice.video]
            began = recent[0][0] if recent else notice.start
            path = self.options.folder / f"{notice.id}.mp4"
            clip = _OpenClip(path, notice.video, began, began + self.options.longest)
            for time, picture in recent:
                clip.add(time, picture)
            self._open[notice.id] = clip
        elif notice.id in self._open and notice.end is not None:
            clip = self._open[notice.id]
            clip.until = min(clip.until, notice.end + self.options.after)

    def close(self) -> None:
        self._finish(None)

    def _finish(self, video: str | None) -> None:
        with ExitStack() as stack:
            for event in [e for e, clip in self._open.items() if video in (None, clip.video)]:
                stack.callback(self._open.pop(event).finish)


class _OpenClip:
    """A clip in the making. It gets its name only once it can be played."""

    def __init__(self, path: Path, video: str, began: float, until: float) -> None:
        self.video, self.until, self._began = video, until, began
        self._path, self._partial = path, path.with_suffix(".partial")
        self._recording = pdiff.Recording(self._partial)

    def add(self, time: float, picture: "VideoFrame") -> None:
        self._recording.add(picture, time - self._began)

    def finish(self) -> None:
        self._recording.close()
        self._partial.replace(self._path)
