"""Noticing a source's faults, and publishing them and its events as notices."""

import re
import secrets
import zlib
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import datetime

import cv2
import numpy as np

from pdiff.inference.events import Change
from pdiff.live.sinks import Fault, Notice
from pdiff.live.sources import WatchSettings

_COVERED_SHARE = 0.15
_LEAST_DETAIL = 0.2
_PICTURES_REMEMBERED = 64
_CLEAR_SECONDS = 1.0


class EventPublisher:
    """Turns one source's events and faults into notices. Every start gets its end."""

    def __init__(self, video: str, send: Callable[[Notice], None]) -> None:
        self._send = send
        self._pieces = [(video, 0.0)]
        self._ids: dict[int, str] = {}
        self._faults: dict[Fault, tuple[Notice, float]] = {}

    def enter(self, video: str, offset: float) -> None:
        """A recording goes on in this piece, from so many seconds in."""
        self._pieces = [*self._pieces[-1:], (video, offset)]

    def event(self, change: Change) -> None:
        """Publish what the stream has found."""
        fields = asdict(change.event)
        del fields["id"], fields["began"]
        if change.kind == "start":
            identifier = self._ids[change.key] = _new_id(change.event.video)
            fields |= {"end": None, "last_frame": None, "track": None}
        else:
            identifier = self._ids.pop(change.key)
        self._send(Notice(state=change.kind, id=identifier, at=_now(), **fields))

    def has(self, kind: Fault) -> bool:
        return kind in self._faults

    def start(self, kind: Fault, since: float, reason: str) -> None:
        """Announce a fault, unless it is open already."""
        if self.has(kind):
            return
        video, offset = self._pieces[-1] if since >= self._pieces[-1][1] else self._pieces[0]
        start = round(since - offset, 3)
        notice = Notice(kind, "start", _new_id(video), _now(), video, start, reason=reason)
        self._faults[kind] = notice, offset
        self._send(notice)

    def end(self, kind: Fault, time: float, reason: str | None = None) -> None:
        """End a fault, if it is open. `reason` is for one that ends with no recovery."""
        if not self.has(kind):
            return
        notice, offset = self._faults.pop(kind)
        end = max(round(time - offset, 3), notice.start)
        self._send(replace(notice, state="end", at=_now(), end=end, reason=reason))


class Health:
    """Notices frozen and covered pictures. `backgrounds` are the model's, (N, H, W, C)."""

    def __init__(
        self, backgrounds: np.ndarray, settings: WatchSettings, publisher: EventPublisher
    ) -> None:
        self._settings, self._publisher = settings, publisher
        self._least_detail = max(_COVERED_SHARE * min(map(_detail, backgrounds)), _LEAST_DETAIL)
        # An encoder turns one frozen picture into a short cycle of slightly different ones.
        self._seen: deque[int] = deque(maxlen=_PICTURES_REMEMBERED)
        self._new_at = self._blank_at = 0.0
        self._blank_since: float | None = None

    def check(self, pixels: np.ndarray, time: float) -> None:
        """Take the next working frame."""
        publisher = self._publisher
        if (digest := zlib.crc32(pixels.tobytes())) not in self._seen:
            self._seen.append(digest)
            self._new_at = time
        if _detail(pixels) < self._least_detail:
            self._blank_at = time
            if self._blank_since is None:
                self._blank_since = time
        elif time - self._blank_at > _CLEAR_SECONDS:
            self._blank_since = None

        since = self._blank_since
        if since is not None and self._blank_at - since >= self._settings.covered_after:
            self._new_at = time  # A black picture doesn't change either.
            publisher.end("frozen", time, "The camera is now covered.")
            publisher.start("covered", since, "The picture has almost no detail.")
            return
        publisher.end("covered", time)
        if time - self._new_at >= self._settings.frozen_after:
            publisher.start("frozen", self._new_at, "The picture has stopped changing.")
        else:
            publisher.end("frozen", time)

    def close(self, time: float, reason: str) -> None:
        """The frames have stopped. End any fault, and forget them."""
        self._publisher.end("frozen", time, reason)
        self._publisher.end("covered", time, reason)
        self._seen.clear()
        self._blank_since = None


class IntermittentFault:
    """Trouble that may come and go, announced as one fault.

    It starts once the trouble adds up to `after` seconds, and ends after `calm` seconds with none.
    """

    def __init__(self, kind: Fault, after: float, calm: float, publisher: EventPublisher) -> None:
        self._kind, self._publisher = kind, publisher
        self._after, self._calm = after, calm
        self._seconds = defaultdict[str, float](float)  # For each cause.
        self._since = self._until = 0.0
        self._previous: float | None = None
        self._is_troubled = False

    def note(self, time: float, cause: str | None) -> None:
        """Take the next frame, with what is wrong with it, if anything."""
        previous = time if self._previous is None else self._previous
        if cause or self._is_troubled:
            self._until = time
        self._previous = time
        self._is_troubled = cause is not None
        if cause:
            if not self._seconds:
                self._since = previous
            self._seconds[cause] += time - previous
            if sum(self._seconds.values()) >= self._after:
                chief = max(self._seconds, key=self._seconds.__getitem__)
                self._publisher.start(self._kind, self._since, chief)
        elif self._seconds and time - self._until >= self._calm:
            self._publisher.end(self._kind, self._until)
            self._seconds.clear()

    def close(self, reason: str) -> None:
        """The frames have stopped. End the fault, and forget them."""
        self._publisher.end(self._kind, self._until, reason)
        self._seconds.clear()
        self._previous = None
        self._is_troubled = False


def _detail(pixels: np.ndarray) -> float:
    """How strong edges are, at a scale that is too coarse for noise and too fine for shading."""
    small = cv2.resize(pixels, (32, 24), interpolation=cv2.INTER_AREA).astype(np.float32)
    return float(np.abs(small - cv2.blur(small, (3, 3))).mean())


def _new_id(video: str) -> str:
    name = "-".join(re.findall(r"[A-Za-z0-9]+", video.rpartition("://")[2]))[-40:]
    return f"{datetime.now():%Y%m%d-%H%M%S}-{name}-{secrets.token_hex(4)}"


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")
