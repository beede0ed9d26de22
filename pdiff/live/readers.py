"""The threads that decode and preprocess each source's frames, and queue them for scoring."""

import errno
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from contextlib import closing
from typing import NamedTuple

import av
from av import VideoFrame

from pdiff.errors import FootageError
from pdiff.live.connection import Connection
from pdiff.live.settings import WatchSettings
from pdiff.live.sources import LiveSource
from pdiff.video.frames import Frame, Preprocessing
from pdiff.video.preprocess import Picture, Preprocessor, picture_size
from pdiff.video.reader import FrameReader
from pdiff.video.source import Video
from pdiff.video.writer import snapshot

_MOST_WORKING_FRAMES = 128
_FIRST_RETRY = 0.5
_SETTLED = 10.0
"""A connection that lasted this many seconds earns a quick retry."""


class Arrival(NamedTuple):
    frame: Frame
    size: tuple[int, int]
    """The source's width and height."""
    picture: VideoFrame | None = None
    """A copy for the sinks, if any wants one."""


class Break(NamedTuple):
    """The frames have stopped."""

    time: float
    reason: str | None = None
    """None at a recording's end."""
    final: bool = False


class FrameQueue:
    """A source waits when this is full. Live frames are dropped once they have waited too long."""

    def __init__(self) -> None:
        self.max_lag: float | None = None
        """None for a recording, whose frames are never dropped."""
        self.dropped = 0
        self.closed = threading.Event()
        self._items: deque[tuple[float, Arrival | Break]] = deque()
        self._working = 0
        self._gap = False
        self._room = threading.Condition()

    def __len__(self) -> int:
        return len(self._items)

    @property
    def backed_up(self) -> bool:
        return self._working > _MOST_WORKING_FRAMES // 8

    def put(self, item: Arrival | Break) -> None:
        with self._room:
            self._drop_stale()
            while self._working >= _MOST_WORKING_FRAMES and not self.closed.is_set():
                self._room.wait(0.2)
                self._drop_stale()
            self._items.append((time.monotonic(), item))
            if _is_working(item):
                self._working += 1

    def count_dropped(self) -> None:
        """For a frame that its source passed over."""
        with self._room:
            self.dropped += 1

    def take(self, most: int) -> list[Arrival | Break]:
        """What has come, up to so many working frames. A drop leaves a discontinuity."""
        taken: list[Arrival | Break] = []
        with self._room:
            self._drop_stale()
            while self._items and most:
                _, item = self._items.popleft()
                if isinstance(item, Arrival) and _is_working(item):
                    if self._gap:
                        item = item._replace(frame=afresh(item.frame))
                    self._gap = False
                    self._working -= 1
                    most -= 1
                taken.append(item)
            self._room.notify()
        return taken

    def _drop_stale(self) -> None:
        if self.max_lag is None:
            return
        oldest, breaks = time.monotonic() - self.max_lag, []
        while self._items and self._items[0][0] < oldest:
            when, item = self._items.popleft()
            if isinstance(item, Break):
                breaks.append((when, item))
                continue
            self.dropped += 1
            if _is_working(item):
                self._working -= 1
                self._gap = True
        self._items.extendleft(reversed(breaks))


def afresh(frame: Frame) -> Frame:
    """Marked so that it is not compared with the frames before it."""
    return frame._replace(discontinuity=True, elapsed=1.0)


def _is_working(item: Arrival | Break) -> bool:
    return isinstance(item, Arrival) and item.frame.pixels is not None


class Reader(threading.Thread, ABC):
    """Fills a frame queue until it is closed. Its last item is a final `Break`."""

    def __init__(self, preprocessing: Preprocessing, picture_side: int) -> None:
        super().__init__(daemon=True)
        self.queue = FrameQueue()
        self._preprocessing, self._picture_side = preprocessing, picture_side
        self._time = 0.0

    def run(self) -> None:
        reason = None
        try:
            self._read()
        except Exception as error:
            reason = _explained(error)
        self.queue.put(Break(self._time, reason, final=True))

    def now(self) -> float:
        """The time on the source's own scale."""
        return self._time

    @abstractmethod
    def _read(self) -> None: ...

    def _put(self, frame: Frame, size: tuple[int, int], picture: Picture | None) -> None:
        self._time = frame.time
        copy = None
        if self._picture_side and picture is not None and frame.pixels is not None:
            copy = snapshot(picture, self._picture_side)
        self.queue.put(Arrival(frame, size, copy))


class RecordingReader(Reader):
    """Reads a file or a frame folder exactly as `score` does."""

    def __init__(self, video: Video, preprocessing: Preprocessing, picture_side: int) -> None:
        super().__init__(preprocessing, picture_side)
        self._video = video

    def _read(self) -> None:
        shown: list[Picture] = []
        reader = FrameReader(self._video, self._preprocessing, lambda _, seen: shown.append(seen))
        for frame in reader:
            if self.queue.closed.is_set():
                return
            self._put(frame, reader.size, shown.pop() if shown else None)
        reader.require_intact()


class LiveReader(Reader):
    """Reconnects for as long as the watch lasts. Frames are numbered as they are received."""

    def __init__(
        self,
        source: LiveSource,
        preprocessing: Preprocessing,
        picture_side: int,
        settings: WatchSettings,
    ) -> None:
        super().__init__(preprocessing, picture_side)
        self._source, self._settings = source, settings
        self._began = time.monotonic()
        self._index = 0
        self._has_worked = False
        self.queue.max_lag = settings.max_lag

    def now(self) -> float:
        # A burst of buffered frames puts a stream's time ahead, and time must never run back.
        return max(time.monotonic() - self._began, self._time)

    def _read(self) -> None:
        settings, wait = self._settings, _FIRST_RETRY
        while not self.queue.closed.is_set():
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
            self.queue.put(Break(self._time, reason))
            if self._index > before and time.monotonic() - tried > _SETTLED:
                wait = _FIRST_RETRY
            self.queue.closed.wait(min(wait, settings.longest_retry))
            wait = min(2 * wait, settings.longest_retry)

    def _follow(self, connection: Connection) -> None:
        self.queue.max_lag = None if connection.is_recording else self._settings.max_lag
        preprocessor, size, gap = Preprocessor(self._preprocessing, self._source.name), (0, 0), True
        for decoded in connection.pictures():
            if self.queue.closed.is_set():
                return
            index = self._index
            self._index += 1
            gap = gap or decoded.after_gap
            if decoded.dropped:
                self.queue.count_dropped()
            elif decoded.picture is None:
                self._put(Frame(index, decoded.time, lost=True), size, None)
            else:
                frame = preprocessor.push(decoded.picture, index, decoded.time)
                if frame.pixels is not None:
                    frame = afresh(frame) if gap else frame
                    size, gap = picture_size(decoded.picture), False
                self._put(frame, size, decoded.picture)
                self._has_worked |= frame.pixels is not None


def _explained(error: Exception) -> str:
    """Never a library's own text, which may hold the address and so a password."""
    if isinstance(error, FootageError):
        return str(error)
    if isinstance(error, av.ExitError):
        return "The stream went silent."
    if getattr(error, "errno", None) == errno.EIO:
        return "The connection broke."
    return f"{getattr(error, 'strerror', None) or type(error).__name__}."
