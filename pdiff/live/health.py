"""Noticing a camera's faults, and publishing them and its events as notices."""

import re
import secrets
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import datetime
from typing import NamedTuple

import cv2
import numpy as np

from pdiff.inference.events import Change
from pdiff.live.settings import WatchSettings
from pdiff.live.sinks import Fault, Notice

_COVERED_SHARE = 0.15
_LEAST_DETAIL = 0.2
_PICTURES_REMEMBERED = 64
_CLEAR_SECONDS = 1.0


class CameraFault(NamedTuple):
    kind: Fault
    since: float
    reason: str


class Health:
    """Follows one camera's working frames. `backgrounds` are the model's, (N, H, W, C)."""

    def __init__(self, backgrounds: np.ndarray, settings: WatchSettings) -> None:
        self._settings = settings
        self._least_detail = max(_COVERED_SHARE * min(map(_detail, backgrounds)), _LEAST_DETAIL)
        # An encoder turns one frozen picture into a short cycle of slightly different ones.
        self._seen: deque[int] = deque(maxlen=_PICTURES_REMEMBERED)
        self._new_at = 0.0
        self._blank: tuple[float, float] | None = None

    def check(self, pixels: np.ndarray, time: float) -> CameraFault | None:
        if (digest := zlib.crc32(pixels.tobytes())) not in self._seen:
            self._seen.append(digest)
            self._new_at = time
        if _detail(pixels) < self._least_detail:
            self._blank = self._blank[0] if self._blank else time, time
        elif self._blank and time - self._blank[1] > _CLEAR_SECONDS:
            self._blank = None
        if self._blank and self._blank[1] - self._blank[0] >= self._settings.covered_after:
            self._new_at = time  # A black picture doesn't change either.
            return CameraFault("covered", self._blank[0], "The picture has almost no detail.")
        if time - self._new_at >= self._settings.frozen_after:
            return CameraFault("frozen", self._new_at, "The picture has stopped changing.")
        return None


def _detail(pixels: np.ndarray) -> float:
    """How strong edges are, at a scale that is too coarse for noise and too fine for shading."""
    small = cv2.resize(pixels, (32, 24), interpolation=cv2.INTER_AREA).astype(np.float32)
    return float(np.abs(small - cv2.blur(small, (3, 3))).mean())


class EventPublisher:
    """A source has any number of events, and one fault at a time. Every start gets its end."""

    def __init__(self, video: str, send: Callable[[Notice], None]) -> None:
        self._video, self._send = video, send
        self._ids: dict[int, str] = {}
        self._fault: Notice | None = None

    @property
    def fault(self) -> Fault | None:
        return self._fault.kind if self._fault and self._fault.kind != "anomaly" else None

    def anomaly(self, change: Change) -> None:
        fields = asdict(replace(change.event, video=self._video))
        if change.kind == "start":
            self._ids[change.key] = self._new_id()
            fields |= {"end": None, "last_frame": None}
        own_id = self._ids[change.key] if change.kind == "start" else self._ids.pop(change.key)
        self._send(Notice(state=change.kind, id=own_id, at=_now(), **fields))

    def health(self, fault: CameraFault | None, time: float, reason: str | None = None) -> None:
        """Say how the source is now. `reason` is for a fault that ends with no recovery."""
        if self.fault == (fault.kind if fault else None):
            return
        if ended := self._fault:
            self._fault = None
            end = max(round(time, 3), ended.start)
            why = f"The camera is now {fault.kind}." if fault else reason
            self._send(replace(ended, state="end", at=_now(), end=end, reason=why))
        if fault:
            kind, since, why = fault
            self._fault = Notice(
                kind, "start", self._new_id(), _now(), self._video, round(since, 3), reason=why
            )
            self._send(self._fault)

    def _new_id(self) -> str:
        name = "-".join(re.findall(r"[A-Za-z0-9]+", self._video.rpartition("://")[2]))[-40:]
        return f"{datetime.now():%Y%m%d-%H%M%S}-{name}-{secrets.token_hex(4)}"


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")
