"""Accounting for every second of a video: which spans get no score, and why."""

from typing import Literal, NamedTuple

from pdiff.video.frames import Frame
from pdiff.video.source import span

Cause = Literal["lost", "gap", "warm-up", "failed"]

EXPLANATIONS = {
    "lost": "damaged or missing",
    "gap": "nothing was recorded",
    "warm-up": "the model is warming up",
    "failed": "unreadable, or unsuited to the model",
}


class Unscored(NamedTuple):
    """A span of a video that has no score. Frames are inclusive, and a gap has none."""

    video: str
    first_frame: int | None
    last_frame: int | None
    start: float
    end: float
    cause: Cause

    def describe(self) -> str:
        where = f"{self.video}, {self.start:.1f} s to {self.end:.1f} s"
        if self.first_frame is not None and self.last_frame is not None:
            where += f" ({span(self.first_frame, self.last_frame)})"
        return f"{where}: {EXPLANATIONS[self.cause]}."


class Coverage:
    """Follows a video's frames, for a model that scores each after `history` working frames."""

    def __init__(self, video: str, history: int) -> None:
        self.spans: list[Unscored] = []
        self.run = 0
        """How many working frames have come since the last discontinuity."""
        self._video = video
        self._history = history
        self._time: float | None = None
        self._step = 0.0
        self._open: Cause | None = None  # Why the previous frame had no score, if it had none.

    def continuing(self, video: str) -> "Coverage":
        """For the next piece of the same recording."""
        following = Coverage(video, self._history)
        following.run = self.run
        following._step = self._step
        return following

    def add(self, frame: Frame) -> None:
        if self._time is not None:
            self._advance(self._time, frame)
        self._time = frame.time
        if frame.discontinuity:
            self.run = 0
        if frame.pixels is not None:
            self.run += 1
        if not frame.lost and self.run > self._history:
            self._open = None
            return
        cause: Cause = "lost" if frame.lost else "warm-up"
        end = round(frame.time + self._step, 6)
        if cause == self._open:
            self.spans[-1] = self.spans[-1]._replace(last_frame=frame.index, end=end)
        else:
            self.spans.append(
                Unscored(self._video, frame.index, frame.index, frame.time, end, cause)
            )
        self._open = cause

    def _advance(self, time: float, frame: Frame) -> None:
        """Account for the time between the previous frame and this one."""
        step = frame.time - time
        if frame.discontinuity and self.run and step > 2 * self._step:
            start = round(time + self._step, 6)
            self.spans.append(Unscored(self._video, None, None, start, frame.time, "gap"))
            self._open = None
            return
        self._step = step
        if self._open:
            self.spans[-1] = self.spans[-1]._replace(end=frame.time)
