"""Notices, the Sink interface, and the threads that keep sinks from holding scoring up."""

import json
import logging
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

from pdiff.console import counted
from pdiff.core.component import Component
from pdiff.errors import PdiffError

if TYPE_CHECKING:
    from av import VideoFrame

logger = logging.getLogger(__name__)

Fault = Literal["lost", "frozen", "covered", "unscored", "overloaded", "moved", "unknown-view"]

_MOST_PICTURES = 256
_MOST_NOTICES = 10_000
_SECONDS_BEFORE_COMPLAINING = 2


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

    def to_json(self) -> str:
        """One line, without the fields that don't apply."""
        return json.dumps({name: v for name, v in asdict(self).items() if v not in (None, ())})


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
    """A sink, its thread and its backlog, which is bounded: what doesn't fit is counted."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.waiting = 0
        """Notices in the backlog."""
        self.progressed_at = time.monotonic()
        """When the sink last finished with something, on the monotonic clock."""
        self._backlog: deque[Notice | Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._closing = self._abandoned = False
        self._failed = self._overflowed = self._missed_pictures = 0
        self._last_error = ""
        self.thread = threading.Thread(target=self._run, name=f"pdiff-{sink.name}", daemon=True)
        self.thread.start()

    @property
    def busy(self) -> bool:
        """Whether a recording, which can wait, should wait for this sink."""
        return self._pictures > _MOST_PICTURES // 4 or self.waiting > _MOST_NOTICES // 2

    @property
    def _pictures(self) -> int:
        return len(self._backlog) - self.waiting

    def send(self, notice: Notice) -> None:
        with self._changed:
            if self.waiting < _MOST_NOTICES:
                self.waiting += 1
                self._backlog.append(notice)
                self._changed.notify()
                return
        if not self._overflowed:
            logger.warning(f"the sink '{self.sink.name}' is full, and is missing notices.")
        self._overflowed += 1

    def see(self, video: str, seconds: float, picture: "VideoFrame") -> None:
        with self._changed:
            if self._pictures < _MOST_PICTURES:
                self._backlog.append(partial(self.sink.see, video, seconds, picture))
                self._changed.notify()
            else:
                self._missed_pictures += 1

    def close(self) -> None:
        """Have the thread close the sink and end, once the backlog is empty."""
        with self._changed:
            self._closing = True
            self.progressed_at = time.monotonic()
            self._changed.notify()

    def abandon(self) -> int:
        """Leave what is still in the backlog, and give how many notices the sink never took."""
        self._abandoned = True
        if self._missed_pictures:
            frames = counted(self._missed_pictures, "frame")
            logger.warning(f"the sink '{self.sink.name}' fell behind, and missed {frames}.")
        undelivered = self.waiting + self._failed + self._overflowed
        if undelivered:
            logger.error(f"the sink '{self.sink.name}' missed {counted(undelivered, 'notice')}.")
        return undelivered

    def _run(self) -> None:
        while not self._abandoned:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._closing)
                if not self._backlog:
                    break
            item = self._backlog[0]
            if not isinstance(item, Notice):
                self._attempt(item, always_report=False)
            elif not self._attempt(partial(self.sink.send, item), always_report=True):
                self._failed += 1
            with self._changed:
                self._backlog.popleft()
                self.progressed_at = time.monotonic()
                if isinstance(item, Notice):
                    self.waiting -= 1
        self._attempt(self.sink.close, always_report=True)

    def _attempt(self, call: Callable[[], None], *, always_report: bool) -> bool:
        try:
            call()
        except (Exception, SystemExit) as error:
            reason = str(error) if isinstance(error, PdiffError | OSError) else repr(error)
            if always_report or reason != self._last_error:
                logger.warning(f"the sink '{self.sink.name}' failed: {reason}")
            self._last_error = reason
            return False
        return True


def drain(workers: Sequence[SinkWorker], patience: Callable[[], float]) -> int:
    """Close the sinks, and give the number of notices that they never took.

    Each is waited for until it is done, or has made no progress for `patience()` seconds.
    """
    for worker in workers:
        worker.close()
    for worker in workers:
        worker.thread.join(min(_SECONDS_BEFORE_COMPLAINING, patience()))
        if worker.waiting:
            notices = counted(worker.waiting, "notice")
            logger.info(f"Waiting for the sink '{worker.sink.name}' to take {notices}.")
        while worker.thread.is_alive() and time.monotonic() - worker.progressed_at < patience():
            worker.thread.join(0.1)
    return sum(worker.abandon() for worker in workers)
