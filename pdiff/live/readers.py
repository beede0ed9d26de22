"""The threads that decode and preprocess each source's frames, and queue them for scoring."""

import errno
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from statistics import median
from typing import NamedTuple

import av
from av import VideoFrame
from av.format import Flags

from pdiff.errors import FootageError
from pdiff.live.settings import WatchSettings
from pdiff.live.sources import LiveSource
from pdiff.video.frames import Frame, Preprocessing, check_size
from pdiff.video.preprocess import FRAMES_TO_VALIDATE, Picture, Preprocessor, picture_size
from pdiff.video.reader import FrameReader
from pdiff.video.source import Video
from pdiff.video.writer import snapshot

_MOST_WORKING_FRAMES = 128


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
            self._working += _is_working(item)

    def count_dropped(self) -> None:
        """For a frame that its source passed over."""
        with self._room:
            self.dropped += 1

    def take(self, most: int) -> list[Arrival | Break]:
        """What has come, up to so many working frames. The first after a drop is marked fresh."""
        taken: list[Arrival | Break] = []
        with self._room:
            self._drop_stale()
            while self._items and most:
                _, item = self._items.popleft()
                if isinstance(item, Arrival) and _is_working(item):
                    if self._gap:
                        item = item._replace(frame=afresh(item.frame))
                    self._gap, self._working, most = False, self._working - 1, most - 1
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
            self._working -= _is_working(item)
            self._gap |= _is_working(item)
        self._items.extendleft(reversed(breaks))


def afresh(frame: Frame) -> Frame:
    """Marked so that it is not compared with the frames before it."""
    return frame._replace(discontinuity=True, elapsed=1.0)


def _is_working(item: Arrival | Break) -> bool:
    return isinstance(item, Arrival) and item.frame.pixels is not None


_PERIODS_KEPT = 50
_LONGEST_STEP = 10.0
_PULL = 0.05
_SLIP = 0.5
_BURST = 0.002


class StampedClock:
    """Follows a stream's timestamps, which are steady however unevenly frames arrive."""

    def __init__(self) -> None:
        self._stamp: float | None = None
        self._time = 0.0
        self._steps: deque[float] = deque(maxlen=_PERIODS_KEPT)

    def tick(self, arrival: float, stamp: float | None) -> tuple[float, bool]:
        """The frame's time, and whether frames are missing before it."""
        usual = median(self._steps) if self._steps else 0.1
        if self._stamp is None:
            self._stamp, self._time = stamp or 0.0, arrival
            return arrival, True
        step = usual if stamp is None or stamp == self._stamp else stamp - self._stamp
        self._stamp = self._stamp + step if stamp is None else stamp
        if not 0 < step <= _LONGEST_STEP:  # The camera's clock was set, or its file looped.
            self._time = max(arrival, self._time + usual)
            return self._time, True
        self._steps.append(step)
        self._time += step
        return self._time, step > 2.5 * usual


class ArrivalClock:
    """For MJPEG and other streams with no timestamps: arrival times, with their jitter removed."""

    def __init__(self) -> None:
        self._arrivals: deque[float] = deque(maxlen=_PERIODS_KEPT)
        self._period = 0.0
        self._time = 0.0

    def tick(self, arrival: float, stamp: float | None) -> tuple[float, bool]:
        """As `StampedClock.tick`. Until the rate is known, every frame counts as after a gap."""
        arrivals = self._arrivals
        expected = self._time + self._period
        if abs(arrival - expected) > max(_SLIP, self._period) and self._period:
            arrivals.clear()
            self._period = 0.0
        if not self._period and arrivals and arrival - arrivals[-1] < _BURST:
            arrivals.clear()  # Frames that were buffered on the way say nothing of the rate.
        arrivals.append(arrival)
        known = bool(self._period)
        if len(arrivals) > 3:
            self._period = (arrival - arrivals[0]) / (len(arrivals) - 1)
        steady = expected + _PULL * (arrival - expected) if known else arrival
        self._time = max(steady, self._time + 1e-3)
        return self._time, not known


_OPTIONS = {
    "rtsp_transport": "tcp",  # UDP loses packets, and a smeared picture looks like an anomaly.
    "allowed_media_types": "video",
    "protocol_whitelist": "http,https,httpproxy,rtsp,rtsps,rtp,tcp,tls,crypto",
    # By default FFmpeg studies five seconds of a stream before it gives a frame.
    "analyzeduration": "200000",
    "fpsprobesize": "0",
}
_WAITED = 0.005


class Shot(NamedTuple):
    time: float
    picture: av.VideoFrame | None
    """None if it was damaged, or was passed over to catch up."""
    after_gap: bool = False
    dropped: bool = False


class Connection:
    """`now` gives the watch's own time. Errors are FFmpeg's, and their text holds the address."""

    def __init__(
        self, source: LiveSource, now: Callable[[], float], timeout: float, max_lag: float
    ) -> None:
        self._name, self._now, self._max_lag = source.name, now, max_lag
        options = {"framerate": "30"} if source.driver == "avfoundation" else {}
        self._container = av.open(
            source.address,
            format=source.driver,
            container_options=options if source.driver else _OPTIONS,
            timeout=(2 * timeout, timeout),
            metadata_errors="replace",
        )
        self.is_recording = bool(self._container.duration) and (
            self._container.format.name == "hls" or (self._container.size or 0) > 0
        )
        """Whether it is a file on a server, which has an end and can wait."""
        self._stamped = Flags.no_timestamps not in Flags(self._container.format.flags)
        self._lead: float | None = None

    def close(self) -> None:
        self._container.close()

    def shots(self) -> Iterator[Shot]:
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise FootageError(f"{self._name} has no video track that can be decoded.")
        check_size(self._name, stream.width, stream.height)
        stream.thread_type = "SLICE"  # Frame threads each hold a frame back.
        clock = StampedClock() if self._stamped or self.is_recording else ArrivalClock()
        latest, skipping, resumed = 0.0, False, False
        for packet, lag in self._packets(stream):
            if lag > self._max_lag or (skipping and not packet.is_keyframe):
                skipping = True
                yield Shot(latest, None, dropped=True)
                continue
            if skipping:
                stream.codec_context.flush_buffers()
                skipping, resumed = False, True
            try:
                pictures = stream.decode(packet)
            except av.InvalidDataError:
                continue  # Joining between key frames does this. Real loss shows in the clock.
            for picture in pictures:
                latest, gap = clock.tick(0.0 if self.is_recording else self._now(), picture.time)
                yield Shot(latest, None if picture.is_corrupt else picture, gap or resumed)
                resumed = False

    def _packets(self, stream: av.VideoStream) -> Iterator[tuple[av.Packet, float]]:
        """Each with how far decoding has fallen behind since it last had to wait for one."""
        asked = time.monotonic()
        for packet in self._container.demux(stream):
            now, lag = time.monotonic(), 0.0
            if self._stamped and not self.is_recording and packet.pts is not None:
                lead = now - float(packet.pts * packet.time_base)
                if self._lead is None or now - asked > _WAITED or lead < self._lead:
                    self._lead = lead
                lag = lead - self._lead
            yield packet, lag
            asked = time.monotonic()


_FIRST_RETRY = 0.5
_SETTLED = 10.0
"""A connection that lasted this many seconds earns a quick retry."""


class Reader(threading.Thread, ABC):
    """Fills an inbox until it is closed. The last thing that it puts there is a final `Break`."""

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
        copy, self._time = None, frame.time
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
        self._began, self._index = time.monotonic(), 0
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
        for count, shot in enumerate(connection.shots()):
            if self.queue.closed.is_set():
                return
            index, self._index, gap = self._index, self._index + 1, gap or shot.after_gap
            if shot.dropped:
                self.queue.count_dropped()
            elif shot.picture is None:
                self._put(Frame(index, shot.time, lost=True), size, None)
            else:
                frame = preprocessor.push(shot.picture, index, shot.time)
                if frame.pixels is not None:
                    frame = afresh(frame) if gap else frame
                    size, gap = picture_size(shot.picture), False
                self._put(frame, size, shot.picture)
                self._has_worked |= count > FRAMES_TO_VALIDATE


def _explained(error: Exception) -> str:
    """Never a library's own text, which may hold the address and so a password."""
    if isinstance(error, FootageError):
        return str(error)
    if isinstance(error, av.ExitError):
        return "The stream went silent."
    if getattr(error, "errno", None) == errno.EIO:
        return "The connection broke."
    return f"{getattr(error, 'strerror', None) or type(error).__name__}."
