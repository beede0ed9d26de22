"""Where `pdiff watch` sends its notices: lines of JSON, a webhook, and a clip of each anomaly."""

from base64 import b64encode
from collections import defaultdict, deque
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from time import sleep
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, SecretStr

import pdiff

if TYPE_CHECKING:
    from av import VideoFrame

_FIRST_RETRY = 0.5
_WORTH_RETRYING = (408, 429)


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
            sleep(_FIRST_RETRY * 2 ** (attempt - 1) if attempt else 0)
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
