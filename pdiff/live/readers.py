"""The threads that decode and preprocess each source's frames, and queue them for scoring."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from av import VideoFrame

from pdiff.errors import FootageError
from pdiff.live.connection import Connection, explained
from pdiff.live.sources import LiveSource, WatchSettings
from pdiff.video.frames import Frame, Preprocessing
from pdiff.video.preprocess import Picture, Preprocessor
from pdiff.video.reader import FrameReader
from pdiff.video.sampling import LONGEST_STEP
from pdiff.video.source import Video
from pdiff.video.writer import snapshot

_MOST_WORKING_FRAMES = 128
_FIRST_RETRY = 0.5
_SETTLED = 10.0  # A connection that lasted this many seconds earns a quick retry.
_SECONDS_BETWEEN_LOOKS = 0.3  # At a still picture.
_PREPROCESSING = threading.Lock()
"""Cameras take turns. Otherwise their threads, which all contend for the GIL, starve scoring."""


class Arrival(NamedTuple):
    frame: Frame
    picture: VideoFrame | None = None
    """A copy for the sinks, if any wants one."""
    offset: float = 0.0
    """The seconds of its recording that came before its video, if that is a later piece."""
    dropped: bool = False
    """Whether it is passed over to catch up."""
    received: float = 0.0
    """When it was decoded, as a Unix time."""

    @property
    def time(self) -> float:
        """Seconds from the start of the source."""
        return self.offset + self.frame.time

    @property
    def is_working(self) -> bool:
        return self.frame.pixels is not None


class Break(NamedTuple):
    """The frames have stopped."""

    time: float
    reason: str | None = None
    """None at a recording's end."""
    final: bool = False


class FrameQueue:
    """One source's frames on their way to be scored. The source waits when it is full."""

    def __init__(self) -> None:
        self.max_lag: float | None = None
        """How long a frame may wait. None for a recording, whose frames are never late."""
        self.backlog = 0
        """How many working frames are waiting."""
        self.closed = threading.Event()
        self._items: deque[tuple[float, Arrival | Break]] = deque()
        self._room = threading.Condition()

    def __len__(self) -> int:
        return len(self._items)

    @property
    def lateness(self) -> float:
        """How long the oldest frame has waited, as a share of `max_lag`."""
        with self._room:
            if self.max_lag is None or not self._items:
                return 0.0
            return (time.monotonic() - self._items[0][0]) / self.max_lag

    def put(self, item: Arrival | Break) -> None:
        with self._room:
            while self.backlog >= _MOST_WORKING_FRAMES and not self.closed.is_set():
                self._room.wait(0.2)
            self._items.append((time.monotonic(), item))
            if isinstance(item, Arrival) and item.is_working:
                self.backlog += 1

    def take(self, most: int) -> list[Arrival | Break]:
        """What has come, up to so many working frames, and no further than a break."""
        taken: list[Arrival | Break] = []
        with self._room:
            while self._items and most:
                _, item = self._items.popleft()
                taken.append(item)
                if isinstance(item, Break):
                    break
                if item.is_working:
                    self.backlog -= 1
                    most -= 1
            self._room.notify()
        return taken


class Reader(threading.Thread, ABC):
    """Fills a frame queue until it is closed. Its last item is a final `Break`."""

    def __init__(self, preprocessing: Preprocessing, picture_side: int) -> None:
        super().__init__(daemon=True)
        self.queue = FrameQueue()
        self.picture_side = picture_side
        """The longest side of the pictures for sinks, or 0 for none. It may change at any time."""
        self.is_idle = False
        """Whether the picture is known to be still, so that a camera's need be looked at less."""
        self._preprocessing = preprocessing
        self._time = 0.0

    def run(self) -> None:
        reason = None
        try:
            self._read()
        except Exception as error:
            reason = explained(error)
        self.queue.put(Break(self._time, reason, final=True))

    def now(self) -> float:
        """The time on the source's own scale."""
        return self._time

    @abstractmethod
    def _read(self) -> None: ...

    def _put(self, arrival: Arrival, picture: Picture | None) -> None:
        self._time = arrival.time
        if (side := self.picture_side) and picture is not None and arrival.is_working:
            arrival = arrival._replace(picture=snapshot(picture, side))
        self.queue.put(arrival._replace(received=time.time()))


class RecordingReader(Reader):
    """Reads a file, a frame folder or a recorder's pieces exactly as `score` does."""

    def __init__(
        self, pieces: Sequence[Video], preprocessing: Preprocessing, picture_side: int
    ) -> None:
        super().__init__(preprocessing, picture_side)
        self._pieces = pieces

    def _read(self) -> None:
        shown: list[Picture] = []
        errors = []
        readers = FrameReader.for_pieces(
            self._pieces, self._preprocessing, lambda _, picture: shown.append(picture)
        )
        for reader in readers:
            offset = None
            try:
                for frame in reader:
                    if self.queue.closed.is_set():
                        return
                    if offset is None:  # A reader starts from 0 after a piece that failed.
                        offset = max(reader.offset, self._time)
                    self._put(Arrival(frame, offset=offset), shown.pop() if shown else None)
                reader.require_intact()
            except FootageError as error:
                errors.append(str(error))
        if errors:
            raise FootageError(" ".join(errors))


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
        settings = self._settings
        wait = _FIRST_RETRY
        open_timeout = settings.lost_after
        while not self.queue.closed.is_set():
            tried, before = time.monotonic(), self._index
            with ExitStack() as stack:  # Closing may take a while, so the break comes first.
                reason = self._attempt(stack, open_timeout)
                if reason is None:
                    return
                self.queue.put(Break(self._time, reason))
            open_timeout = 2 * settings.lost_after  # The loss is known, and a camera may be slow.
            if self._index > before and time.monotonic() - tried > _SETTLED:
                wait = _FIRST_RETRY
            self.queue.closed.wait(min(wait, settings.longest_retry))
            wait = min(2 * wait, settings.longest_retry)

    def _attempt(self, stack: ExitStack, open_timeout: float) -> str | None:
        """Follow one connection, and give why it was lost. None for a recording that ended."""
        connection = None
        before = self._index
        try:
            connection = Connection(self._source, self._settings, self.now, open_timeout)
            stack.callback(connection.close)
            self._follow(connection)
            if connection.is_recording:
                return None
            reason = "The stream ended." if self._index > before else "It sent no picture."
        except Exception as error:
            if isinstance(error, FootageError) and not self._has_worked:
                raise  # The wrong camera, which trying again won't mend.
            reason = explained(error)
        if connection and connection.played_to_its_end:
            return None
        if connection and connection.is_recording and self._index > before:
            # Trying again would raise its alarms again.
            raise FootageError(f"The recording broke off at {self._time:.1f} s. {reason}")
        return reason

    def _follow(self, connection: Connection) -> None:
        self.queue.max_lag = None if connection.is_recording else connection.max_lag
        preprocessor = Preprocessor(self._preprocessing, self._source.name, connection.pixel_aspect)
        for seconds, (picture, dropped) in connection.pictures():
            if self.queue.closed.is_set():
                return
            if picture is None:
                frame = Frame(self._index, seconds, lost=True)
            elif self._can_pass_over(seconds, preprocessor):
                frame = Frame(self._index, seconds)
            else:
                with _PREPROCESSING:
                    frame = preprocessor.push(picture, self._index, seconds)
                self._has_worked = True
            self._index += 1
            self._put(Arrival(frame, dropped=dropped), picture)

    def _can_pass_over(self, seconds: float, preprocessor: Preprocessor) -> bool:
        if not self.is_idle or self.queue.max_lag is None:
            return False
        periods = round(_SECONDS_BETWEEN_LOOKS * (self._preprocessing.fps or 0))
        return not preprocessor.sampler.wants(seconds, min(periods, int(LONGEST_STEP) - 1))
