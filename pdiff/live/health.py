"""Noticing that a camera still sends frames, but no longer shows the scene."""

import zlib
from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from pdiff.live.settings import WatchSettings
from pdiff.live.sink import Fault

_COVERED_SHARE = 0.15
_LEAST_DETAIL = 0.2
_PICTURES_REMEMBERED = 64
_CLEAR_SECONDS = 1.0


class Symptom(NamedTuple):
    fault: Fault
    since: float
    reason: str


class Health:
    """Follows one camera's working frames. `scenes` are the model's empty ones, (N, H, W, C)."""

    def __init__(self, scenes: np.ndarray, settings: WatchSettings) -> None:
        self._settings = settings
        self._least = max(_COVERED_SHARE * min(map(_detail, scenes)), _LEAST_DETAIL)
        # An encoder turns one frozen picture into a short cycle of slightly different ones.
        self._seen: deque[int] = deque(maxlen=_PICTURES_REMEMBERED)
        self._new_at = 0.0
        self._blank: tuple[float, float] | None = None

    def check(self, pixels: np.ndarray, time: float) -> Symptom | None:
        if (digest := zlib.crc32(pixels.tobytes())) not in self._seen:
            self._seen.append(digest)
            self._new_at = time
        if _detail(pixels) < self._least:
            self._blank = self._blank[0] if self._blank else time, time
        elif self._blank and time - self._blank[1] > _CLEAR_SECONDS:
            self._blank = None
        if self._blank and self._blank[1] - self._blank[0] >= self._settings.covered_after:
            self._new_at = time  # A black picture doesn't change either.
            return Symptom("covered", self._blank[0], "The picture has almost no detail.")
        if time - self._new_at >= self._settings.frozen_after:
            return Symptom("frozen", self._new_at, "The picture has stopped changing.")
        return None


def _detail(pixels: np.ndarray) -> float:
    """How strong edges are, at a scale that is too coarse for noise and too fine for shading."""
    small = cv2.resize(pixels, (32, 24), interpolation=cv2.INTER_AREA).astype(np.float32)
    return float(np.abs(small - cv2.blur(small, (3, 3))).mean())
