"""Notices, the Sink interface, and the threads that keep sinks from holding scoring up."""

import json
import logging
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

from pdiff.core.component import Component
from pdiff.errors import PdiffError

if TYPE_CHECKING:
    from av import VideoFrame

logger = logging.getLogger(__name__)

Fault = Literal["lost", "frozen", "covered"]

_MOST_PICTURES = 256
_MOST_NOTICES = 10_000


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


class SinkWorker:
    """A sink and its backlog, which is bounded: what doesn't fit is counted and left out."""

    def __init__(self, sink: Sink, stop: Callable[[], None]) -> None:
        self.sink, self._stop = sink, stop
        self._backlog: deque[tuple[Callable[[], None], bool]] = deque()
        self._changed = threading.Condition()
        self._closing = self._abandoned = False
        self._notices = self._missed_notices = self._missed_pictures = 0
        self._last_error = ""
        self._thread = threading.Thread(target=self._run, name=f"pdiff-{sink.name}", daemon=True)
        self._thread.start()

    def send(self, notice: Notice) -> None:
        with self._changed:
            if self._notices >= _MOST_NOTICES:
                self._missed_notices += 1
                return
            self._notices += 1
            self._backlog.append((partial(self.sink.send, notice), True))
            self._changed.notify_all()

    def see(self, video: str, seconds: float, picture: "VideoFrame") -> None:
        with self._changed:
            if self._pictures() >= _MOST_PICTURES:
                self._missed_pictures += 1
                return
            self._backlog.append((partial(self.sink.see, video, seconds, picture), False))
            self._changed.notify_all()

    @property
    def busy(self) -> bool:
        """Whether a recording, which can wait, should wait for this sink."""
        return self._pictures() > _MOST_PICTURES // 4

    def close(self, deadline: float) -> None:
        """Let the sink catch up until a time on the monotonic clock, and say what it missed."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(max(deadline - time.monotonic(), 1))
        self._abandoned = True
        missed = {"notices": self._missed_notices + self._notices, "frames": self._missed_pictures}
        for what, count in missed.items():
            if count:
                logger.warning(
                    f"the sink '{self.sink.name}' fell behind. Missed {what}: {count:,}."
                )

    def _pictures(self) -> int:
        return len(self._backlog) - self._notices

    def _run(self) -> None:
        while not self._abandoned:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._closing)
                if not self._backlog:
                    break
            call, is_notice = self._backlog[0]
            self._attempt(call, always_report=is_notice)
            with self._changed:
                self._backlog.popleft()
                if is_notice:
                    self._notices -= 1
        self._attempt(self.sink.close, always_report=True)

    def _attempt(self, call: Callable[[], None], *, always_report: bool) -> None:
        try:
            call()
        except BrokenPipeError:  # Whoever read our output has gone, as `head` does.
            self._stop()
        except Exception as error:
            reason = str(error) if isinstance(error, PdiffError | OSError) else repr(error)
            if always_report or reason != self._last_error:
                logger.warning(f"the sink '{self.sink.name}' failed: {reason}")
            self._last_error = reason
