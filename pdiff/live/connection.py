"""One connection to a live source, from its opening until it fails."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import av
from av.format import Flags

from pdiff.errors import FootageError
from pdiff.footage.preparation import check_size
from pdiff.live.clocks import ArrivalClock, StampedClock
from pdiff.live.sources import LiveSource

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
