"""Noticing a source's faults."""

import math
import zlib
from collections import defaultdict, deque

import cv2
import numpy as np

from pdiff.live.publisher import EventPublisher
from pdiff.live.sinks import Fault
from pdiff.live.sources import WatchSettings

_COVERED_SHARE = 0.15
_LEAST_DETAIL = 0.2
_PICTURES_REMEMBERED = 64
_CLEAR_SECONDS = 1.0
_SECONDS_BETWEEN_MEASURES = 0.45  # Of a picture that has detail.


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
        self._measured_at, self._is_blank = -math.inf, False
        self._blank_since: float | None = None

    def check(self, pixels: np.ndarray, time: float) -> None:
        """Take the next working frame."""
        publisher = self._publisher
        if (digest := zlib.crc32(np.ascontiguousarray(pixels).data)) not in self._seen:
            self._seen.append(digest)
            self._new_at = time
        is_due = not 0 <= time - self._measured_at < _SECONDS_BETWEEN_MEASURES
        if is_due or self._blank_since is not None:
            self._measured_at, self._is_blank = time, _detail(pixels) < self._least_detail
        if self._is_blank:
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
        self._measured_at = -math.inf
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
