"""Noticing that a camera's picture is still, so that most of its frames need no network."""

import math
from enum import Enum, auto

import cv2
import numpy as np

from pdiff.recipes.schema import IdleSettings

_HALVINGS = 2
"""Pixels are compared in blocks of four by four, which averages sensor noise away."""
_NEIGHBOURS = np.ones((3, 3), np.uint8)
_EDGE_SHARE = 0.06
"""The share of an edge's contrast by which compression and tremor may alter it."""
_NOISE_MARGIN = 3
"""The tolerance grows by so many times the mean difference, which noise sets, to at most twice."""
_SOON_AFTER = 0.45  # Seconds.
_DIM = 40
"""Under this grey level the tolerance shrinks, to half in the black, since contrast does too."""
_FRAMES_FOR_A_SCORE = 3
"""So many are scored before a score is held, so that a lone spike can be filtered out."""
_CHECKS_IN_A_STILLNESS = 8
"""The time between checks is at most the time that the picture has been still, over this."""


class Activity(Enum):
    """What a stream does with a frame."""

    BUSY = auto()
    CHECK = auto()
    """The picture is still, and the frame is scored to follow the light and what has stopped."""
    IDLE = auto()
    """The picture is still, and the frame keeps the latest score."""


class IdleGate:
    """Compares one stream's working frames with the last that was checked or showed a change."""

    def __init__(
        self, settings: IdleSettings, watched: np.ndarray, history: int, lookahead: int
    ) -> None:
        """`watched` is (H, W). `history` and `lookahead` are the model's, in working frames."""
        self.activity = Activity.BUSY
        """That of the latest working frame."""
        self._settings = settings
        self._frames_to_start = history + _FRAMES_FOR_A_SCORE
        # A change must leave the history, and then the reach of the filters over time.
        self._frames_to_pass = max(history + 2 * lookahead, self._frames_to_start)
        self._is_ignored = _blocks(255 * (~watched).astype(np.uint8)) > 0
        shares = np.minimum(0.5 + np.arange(256) / (2 * _DIM), 1)
        self._tolerance_by_level = (settings.tolerance * shares).round().astype(np.uint8)
        self._reference: np.ndarray | None = None
        self._tolerance: np.ndarray = np.zeros(0, np.uint8)
        self._differed_at = self._changed_at = self._scored_at = -math.inf
        self._busy_frames_left = self._frames_to_start

    def restart(self) -> None:
        """The stream's history has to fill again. A still picture is idle as soon as it has."""
        self.activity = Activity.BUSY
        self._busy_frames_left = max(self._busy_frames_left, self._frames_to_start)

    def push(self, pixels: np.ndarray, time: float) -> None:
        """Take the next working frame, (H, W, C) as bytes."""
        if time < self._scored_at:  # The caller's clock has been set back.
            self._differed_at = self._changed_at = time
        blocks = _blocks(pixels)
        excess = self._excess(blocks)
        if excess:
            # Key frames and flicker make slight changes, but not one straight after another.
            is_again = time - self._differed_at < _SOON_AFTER
            if is_again or excess > self._settings.tolerance:
                self._changed_at, self._busy_frames_left = time, self._frames_to_pass + 1
            self._differed_at = time

        still_for = time - self._changed_at
        between_checks = min(still_for / _CHECKS_IN_A_STILLNESS, self._settings.check)
        if self._busy_frames_left or still_for < self._settings.after:
            self.activity, self._scored_at = Activity.BUSY, time
            self._busy_frames_left = max(self._busy_frames_left - 1, 0)
        elif excess or time - self._scored_at >= between_checks:
            self.activity, self._scored_at = Activity.CHECK, time
        else:
            self.activity = Activity.IDLE
        if excess or self.activity is Activity.CHECK or self._reference is None:
            self._compare_with(blocks)

    def _excess(self, blocks: np.ndarray) -> float:
        """The grey levels by which the most changed block is beyond its tolerance, or 0."""
        if self._reference is None:
            return 0
        difference = cv2.absdiff(blocks, self._reference)
        excess = cv2.norm(cv2.subtract(difference, self._tolerance), cv2.NORM_INF)
        if excess and excess <= min(_NOISE_MARGIN * difference.mean(), self._settings.tolerance):
            return 0
        return excess

    def _compare_with(self, blocks: np.ndarray) -> None:
        edges = cv2.morphologyEx(blocks, cv2.MORPH_GRADIENT, _NEIGHBOURS)
        by_level = cv2.LUT(blocks, self._tolerance_by_level)
        self._reference = blocks
        self._tolerance = cv2.addWeighted(by_level, 1, edges, _EDGE_SHARE, 0)
        self._tolerance[self._is_ignored] = 255


def _blocks(pixels: np.ndarray) -> np.ndarray:
    for _ in range(_HALVINGS):  # OpenCV halves far more quickly than it quarters.
        pixels = cv2.resize(pixels, None, None, 0.5, 0.5, cv2.INTER_AREA)
    return pixels
