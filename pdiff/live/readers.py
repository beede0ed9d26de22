"""The threads that decode and prepare each source's frames."""

import errno
import threading
import time
from abc import ABC, abstractmethod
from contextlib import closing

import av

from pdiff.errors import FootageError
from pdiff.footage import Frame, FrameReader, Picture, Preparation, Preparer, Video, picture_size
from pdiff.footage.pacing import FRAMES_TO_VET
from pdiff.footage.recording import snapshot
from pdiff.live.connection import Connection
from pdiff.live.inbox import Arrival, Break, Inbox, afresh
from pdiff.live.settings import WatchSettings
from pdiff.live.sources import LiveSource

_FIRST_RETRY = 0.5
_SETTLED = 10.0
"""A connection that lasted this many seconds earns a quick retry."""


class Reader(threading.Thread, ABC):
    """Fills an inbox until it is closed. The last thing that it puts there is a final `Break`."""

    def __init__(self, preparation: Preparation, picture_side: int) -> None:
        super().__init__(daemon=True)
        self.inbox = Inbox()
        self._preparation, self._picture_side = preparation, picture_side
        self._time = 0.0

    def run(self) -> None:
        reason = None
        try:
            self._read()
        except Exception as error:
            reason = _explained(error)
        self.inbox.put(Break(self._time, reason, final=True))

    def now(self) -> float:
        """The time on the source's own scale."""
        return self._time

    @abstractmethod
    def _read(self) -> None: ...

    def _put(self, frame: Frame, size: tuple[int, int], picture: Picture | None) -> None:
        copy, self._time = None, frame.time
        if self._picture_side and picture is not None and frame.pixels is not None:
            copy = snapshot(picture, self._picture_side)
        self.inbox.put(Arrival(frame, size, copy))


class RecordingReader(Reader):
    """Reads a file or a frame folder exactly as `score` does."""

    def __init__(self, video: Video, preparation: Preparation, picture_side: int) -> None:
        super().__init__(preparation, picture_side)
        self._video = video

    def _read(self) -> None:
        shown: list[Picture] = []
        reader = FrameReader(self._video, self._preparation, lambda _, seen: shown.append(seen))
        for frame in reader:
            if self.inbox.closed.is_set():
                return
            self._put(frame, reader.size, shown.pop() if shown else None)
        reader.require_intact()


class LiveReader(Reader):
    """Reconnects for as long as the watch lasts. Frames are numbered as they are received."""

    def __init__(
        self,
        source: LiveSource,
        preparation: Preparation,
        picture_side: int,
        settings: WatchSettings,
    ) -> None:
        super().__init__(preparation, picture_side)
        self._source, self._settings = source, settings
        self._began, self._index = time.monotonic(), 0
        self._has_worked = False
        self.inbox.max_lag = settings.max_lag

    def now(self) -> float:
        # A burst of buffered frames puts a stream's time ahead, and time must never run back.
        return max(time.monotonic() - self._began, self._time)

    def _read(self) -> None:
        settings, wait = self._settings, _FIRST_RETRY
        while not self.inbox.closed.is_set():
            tried, before = time.monotonic(), self._index
            try:
                connection = Connection(
                    self._source, self.now, settings.lost_after, settings.max_lag
                )
                with closing(connection):
                    self._follow(connection)
                if connection.is_recording:
                    return
                reason = "The stream ended."
            except Exception as error:
                if isinstance(error, FootageError) and not self._has_worked:
                    raise  # The wrong camera, which trying again won't mend.
                reason = _explained(error)
            self.inbox.put(Break(self._time, reason))
            if self._index > before and time.monotonic() - tried > _SETTLED:
                wait = _FIRST_RETRY
            self.inbox.closed.wait(min(wait, settings.longest_retry))
            wait = min(2 * wait, settings.longest_retry)

    def _follow(self, connection: Connection) -> None:
        self.inbox.max_lag = None if connection.is_recording else self._settings.max_lag
        preparer, size, gap = Preparer(self._preparation, self._source.name), (0, 0), True
        for count, shot in enumerate(connection.shots()):
            if self.inbox.closed.is_set():
                return
            index, self._index, gap = self._index, self._index + 1, gap or shot.after_gap
            if shot.dropped:
                self.inbox.count_dropped()
            elif shot.picture is None:
                self._put(Frame(index, shot.time, lost=True), size, None)
            else:
                frame = preparer.push(shot.picture, index, shot.time)
                if frame.pixels is not None:
                    frame = afresh(frame) if gap else frame
                    size, gap = picture_size(shot.picture), False
                self._put(frame, size, shot.picture)
                self._has_worked |= count > FRAMES_TO_VET


def _explained(error: Exception) -> str:
    """Never a library's own text, which may hold the address and so a password."""
    if isinstance(error, FootageError):
        return str(error)
    if isinstance(error, av.ExitError):
        return "The stream went silent."
    if getattr(error, "errno", None) == errno.EIO:
        return "The connection broke."
    return f"{getattr(error, 'strerror', None) or type(error).__name__}."
