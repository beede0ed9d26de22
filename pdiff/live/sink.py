"""The Sink interface, and the notices that sinks receive."""

import json
from abc import abstractmethod
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Literal

from pdiff.core.component import Component

if TYPE_CHECKING:
    from av import VideoFrame

Fault = Literal["lost", "frozen", "covered"]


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
    """Why a fault began, or why it ended if the camera did not recover."""

    def to_json(self) -> str:
        """One line, without the fields that don't apply."""
        return json.dumps({name: v for name, v in asdict(self).items() if v is not None})


class Sink(Component):
    """Receives a watch's notices.

    Each sink has a thread of its own, so it may block. Its errors are reported, and stop nothing.
    """

    kind = "sink"
    picture_side = 0
    """Set it to have `see` called. Pictures are scaled down to the largest that any sink sets."""

    @abstractmethod
    def send(self, notice: Notice) -> None:
        """Take the next notice."""

    def see(self, video: str, time: float, picture: "VideoFrame") -> None:
        """Take a working frame, just before any notice that it raises. Don't change it."""

    def close(self) -> None:
        """Nothing more will come."""
