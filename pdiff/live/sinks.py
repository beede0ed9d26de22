"""Notices, and the Sink interface that receives them."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from pdiff.core.component import Component
from pdiff.report.marked import attach_event
from pdiff.results import Event

if TYPE_CHECKING:
    from av import VideoFrame

Fault = Literal["lost", "frozen", "covered", "unscored", "overloaded", "moved", "unknown-view"]


@dataclass(frozen=True)
class Notice:
    """The start or the end of an event. An anomaly has the fields of `events.json` too."""

    kind: Literal["anomaly"] | Fault
    state: Literal["start", "end"]
    id: str
    """Shared by an event's start and end, and fit for a file's name."""
    at: str
    """When this was announced, in ISO 8601."""
    video: str
    """The source's name, which never holds a password."""
    start: float
    """Seconds into a recording, or since a live source was first tried."""
    end: float | None = None
    first_frame: int | None = None
    last_frame: int | None = None
    peak: float | None = None
    peak_frame: int | None = None
    box: tuple[int, int, int, int] | None = None
    model: str | None = None
    reason: str | None = None
    """Why a fault began, or why it ended if the camera did not recover. Why an anomaly ended."""
    description: str | None = None
    """What was unusual, in plain words."""
    track: tuple[tuple[int, int, int, int, int], ...] | None = None
    pieces: tuple[tuple[str, int, int], ...] | None = None
    began: str | None = None
    """The date and time of `start`, in ISO 8601. A recording may not tell them."""
    zones: tuple[str, ...] | None = None
    """The watched zones that it has been in."""
    snapshot: str | None = None
    """The path of its marked picture."""
    clip: str | None = None
    """The path that its clip has once it is whole, a little after the event ends."""
    picture: bytes | None = field(default=None, repr=False)
    """A JPEG of an anomaly's peak so far, with its box. Only a sink with `picture_side` gets it."""
    size: tuple[int, int] | None = None
    """The width and height of the picture that an anomaly's boxes refer to."""

    def to_json(self) -> str:
        """One line, without the picture and the fields that don't apply."""
        fields = asdict(replace(self, picture=None))
        return json.dumps({name: v for name, v in fields.items() if v not in (None, ())})

    def attach_to(self, clip: Path, times: Sequence[float], size: tuple[int, int]) -> None:
        """Write into this anomaly's finished MP4 when and where it is, for `pdiff accept`.

        `times` are those that `Sink.see` gave with the clip's frames, and `size` is theirs.
        """
        if self.box is None or self.size is None or self.first_frame is None:
            return
        end = times[-1] if self.end is None else self.end
        frames = (self.first_frame, self.last_frame or self.first_frame)
        zoom = np.divide(size * 2, self.size * 2)

        def frame_at(time: float) -> int:
            return int(np.abs(np.subtract(times, time)).argmin())

        def scaled(box: Sequence[int]) -> tuple[int, int, int, int]:
            return tuple((zoom * box).round().astype(int).tolist())

        event = Event(
            video=self.id,
            start=round(max(self.start - times[0], 0), 3),
            end=round(min(end, times[-1]) - times[0], 3),
            first_frame=frame_at(self.start),
            last_frame=frame_at(end),
            peak=self.peak or 0,
            box=scaled(self.box),
            track=tuple(
                (frame_at(time), *scaled(box))
                for frame, *box in self.track or ()
                if (time := float(np.interp(frame, frames, (self.start, end)))) <= times[-1]
            ),
            id=self.id,
        )
        attach_event(clip, event)

    def cut_short(self, reason: str) -> "Notice":
        """An end for this start, where the true one will never be known."""
        ended = replace(self, state="end", at=timestamp(), reason=reason, picture=None)
        return replace(ended, end=self.start, last_frame=self.first_frame)


def timestamp() -> str:
    """The present, as notices give it."""
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


class Sink(Component):
    """Receives a watch's notices.

    Each sink has a thread of its own, so it may block. Its errors are reported, and stop nothing.
    """

    kind = "sink"
    picture_side = 0
    """Set it to get pictures. They are scaled down to the largest side that any sink sets."""
    is_abandoned = False
    """Turns true when the watch stops waiting for this sink. A `send` that retries should raise."""

    @abstractmethod
    def send(self, notice: Notice) -> None:
        """Take the next notice."""

    def see(self, video: str, time: float, picture: "VideoFrame") -> None:
        """Take a working frame, just before any notice that it raises. Don't change it."""

    def annotate(self, notice: Notice) -> Notice:
        """Add the path of a file that `send` will write, for every sink to see.

        Unlike the other methods it runs on the scoring thread, so it must return at once.
        """
        return notice

    def add_source(self, video: str, delay: float) -> None:
        """A source is watched from now on. Its anomalies are announced `delay` seconds late."""

    def remove_source(self, video: str) -> None:
        """It is no longer watched, and all its events have ended."""

    def close(self) -> None:
        """Nothing more will come."""
