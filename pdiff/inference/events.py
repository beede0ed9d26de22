"""From scores to events, with hysteresis so that one incident is one event."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import cv2
import numpy as np

from pdiff.inference.stream import FrameScore
from pdiff.model.io import Calibration
from pdiff.results import Event

_MOST_REGIONS = 6
_BLUR = 0.8
"""In cells. It joins the parts of one object, such as a rider and the wheels."""
_EXTENT, _WEAKEST = 0.3, 0.02
"""A box holds what is above the first share of its peak, and a peak the second of the hottest."""


class Region(NamedTuple):
    box: tuple[int, int, int, int]
    """(x_min, y_min, x_max, y_max) in source pixels. It ends just before the maxima."""
    score: float


def find_regions(heat: np.ndarray, size: tuple[int, int]) -> list[Region]:
    """The hottest places, hottest first, for a source of (width, height)."""
    heat = cv2.GaussianBlur(heat, (0, 0), _BLUR)
    across, down = size[0] / heat.shape[1], size[1] / heat.shape[0]
    regions: list[Region] = []
    while len(regions) < _MOST_REGIONS:
        _, peak, _, place = cv2.minMaxLoc(heat)
        if peak <= (_WEAKEST * regions[0].score if regions else 0):
            break
        _, _, _, (x, y, w, h) = cv2.floodFill(
            heat, None, place, (0,), (peak * (1 - _EXTENT),), (0,), 8 | cv2.FLOODFILL_FIXED_RANGE
        )
        # The peak's slopes would otherwise come back as regions of their own.
        heat[max(y - 2, 0) : y + h + 2, max(x - 2, 0) : x + w + 2] = 0
        box = round(x * across), round(y * down), round((x + w) * across), round((y + h) * down)
        regions.append(Region(box, peak))
    return regions


QUIET_SECONDS = 1.0
"""How long the score must stay low before an event ends."""


class Change(NamedTuple):
    kind: Literal["start", "end"]
    event: Event


class EventTracker:
    """Follows one video's scores. `models` names the model behind each term."""

    def __init__(self, video: str, calibration: Calibration, models: Sequence[str]) -> None:
        self._video, self._models = video, models
        self._threshold, self._release = calibration.threshold, calibration.release
        self._open: Event | None = None

    def push(self, result: FrameScore, size: tuple[int, int]) -> list[Change]:
        """`size` is the source's (width, height)."""
        score, changes = result.score, []
        if self._threshold is None or self._release is None:
            return []
        if self._open and not 0 <= result.time - self._open.end <= QUIET_SECONDS + 1e-6:
            # A slow source's next frame may be this far off with no lull between.
            unbroken = result.frame == self._open.last_frame + 1
            if not (unbroken and score is not None and score > self._release):
                changes = self.close()
        if score is None or score <= (self._release if self._open else self._threshold):
            return changes
        if self._open is None:
            self._open = self._at(result, score, size)
            return [*changes, Change("start", self._open)]
        event = self._at(result, score, size) if score > self._open.peak else self._open
        self._open = replace(
            event,
            start=self._open.start,
            first_frame=self._open.first_frame,
            end=round(result.time, 3),
            last_frame=result.frame,
        )
        return changes

    def close(self) -> list[Change]:
        """End the event in progress, if there is one."""
        event, self._open = self._open, None
        return [Change("end", event)] if event else []

    def _at(self, result: FrameScore, score: float, size: tuple[int, int]) -> Event:
        assert result.heat is not None
        assert result.terms is not None
        regions = find_regions(result.heat, size)
        shares = dict.fromkeys(self._models, 0.0)
        for model, share in zip(self._models, result.terms, strict=True):
            shares[model] += share
        time, frame = round(result.time, 3), result.frame
        box = regions[0].box if regions else (0, 0, *size)
        model = max(shares, key=shares.__getitem__)
        return Event(self._video, time, time, frame, frame, round(score, 6), frame, box, model)
