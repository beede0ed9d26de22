"""One connection to a camera: opening it with FFmpeg, and decoding and timing its pictures."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from statistics import median
from typing import NamedTuple

import av
from av.format import Flags

from pdiff.errors import FootageError
from pdiff.live.sources import LiveSource
from pdiff.video.frames import check_size

_PERIODS_KEPT = 50
_LONGEST_STEP = 10.0
_PULL = 0.05
_SLIP = 0.5
_BURST = 0.002
_OPTIONS = {
    "rtsp_transport": "tcp",  # UDP loses packets, and a smeared picture looks like an anomaly.
    "allowed_media_types": "video",
    "protocol_whitelist": "http,https,httpproxy,rtsp,rtsps,rtp,tcp,tls,crypto",
    # By default FFmpeg studies five seconds of a stream before it gives a frame.
    "analyzeduration": "200000",
    "fpsprobesize": "0",
}
_WAITED = 0.005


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


class Decoded(NamedTuple):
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

    def pictures(self) -> Iterator[Decoded]:
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise FootageError(f"{self._name} has no video track that can be decoded.")
        check_size(self._name, stream.width, stream.height)
        stream.thread_type = "SLICE"  # Frame threads each hold a frame back.
        clock = StampedClock() if self._stamped or self.is_recording else ArrivalClock()
        latest = 0.0
        skipping = resumed = False
        for packet, lag in self._packets(stream):
            if lag > self._max_lag or (skipping and not packet.is_keyframe):
                skipping = True
                yield Decoded(latest, None, dropped=True)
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
                yield Decoded(latest, None if picture.is_corrupt else picture, gap or resumed)
                resumed = False

    def _packets(self, stream: av.VideoStream) -> Iterator[tuple[av.Packet, float]]:
        """Each with how far decoding has fallen behind since it last had to wait for one."""
        asked = time.monotonic()
        for packet in self._container.demux(stream):
            now = time.monotonic()
            lag = 0.0
            if self._stamped and not self.is_recording and packet.pts is not None:
                lead = now - float(packet.pts * packet.time_base)
                if self._lead is None or now - asked > _WAITED or lead < self._lead:
                    self._lead = lead
                lag = lead - self._lead
            yield packet, lag
            asked = time.monotonic()
