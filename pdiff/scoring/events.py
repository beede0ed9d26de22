"""From scores to events, with hysteresis so that one incident is one event."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from pdiff.network.card import Calibration
from pdiff.results import Event
from pdiff.scoring.regions import find_regions
from pdiff.scoring.scorer import FrameScore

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
