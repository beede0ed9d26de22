"""One connection to a camera: decoding and timing its pictures, and noticing when they stop."""

import errno
import ssl
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import av
from av.container import InputContainer
from av.format import Flags

from pdiff.errors import FootageError
from pdiff.live.sources import LiveSource, WatchSettings
from pdiff.live.transport import StreamError, open_source
from pdiff.video.clock import Clock
from pdiff.video.decode import use_threads
from pdiff.video.frames import check_size

_SILENT = "The stream went silent."
_WAITED = 0.005  # A read that took this many seconds found nothing buffered.
_POLL_SECONDS = 0.005
_REORDERING = 16  # How many frames a decoder may hold back.
_TS_PACKET = 188
_END_SLACK = 1.0  # Seconds by which a recording's pictures may miss its stated length.


class Decoded(NamedTuple):
    picture: av.VideoFrame | None = None
    """None if it was damaged or dropped."""
    dropped: bool = False
    """Whether it was passed over to catch up."""


class Connection:
    """`now` gives the watch's own time. Show errors through `explained`: they hold the address."""

    def __init__(
        self,
        source: LiveSource,
        settings: WatchSettings,
        now: Callable[[], float],
        open_timeout: float,
    ) -> None:
        self._now = now
        began = time.monotonic()
        self._container, pause = open_source(
            source, settings.trust, open_timeout, settings.lost_after
        )
        try:
            timed_out = time.monotonic() - began >= open_timeout + pause
            self._stream = _video_stream(self._container, source.name, timed_out)
        except Exception:
            self.close()
            raise
        self.pixel_aspect = float(self._stream.sample_aspect_ratio or 1)
        self._timeout = settings.lost_after + pause
        self.max_lag = settings.max_lag + pause
        """How long its frames may wait to be scored."""
        self._format = self._container.format.name
        self._duration = (self._container.duration or 0) / av.time_base
        self.is_recording = self._is_file()
        """Whether it is a file on a server, which has an end and can wait."""
        self._stamped = Flags.no_timestamps not in Flags(self._container.format.flags)
        self._played = 0.0

    @property
    def played_to_its_end(self) -> bool:
        """Whether it stated a length, and has sent that much. An RTSP recording ends so."""
        return self._duration > 0 and abs(self._played - self._duration) <= _END_SLACK

    def close(self) -> None:
        self._container.close()

    def pictures(self) -> Iterator[tuple[float, Decoded]]:
        """Each frame with its time, until the stream ends or fails."""
        start = 0.0 if self.is_recording else None
        for seconds, decoded in self._timed():
            self._played = seconds
            if start is None:
                start = self._now()
            yield start + seconds, decoded

    def _is_file(self) -> bool:
        size = max(self._container.size or 0, 0)
        if self._format == "mpegts":  # Some cameras state a made-up size, such as 99999999.
            return size > 0 and (self._duration > 0 or size % _TS_PACKET == 0)
        return self._duration > 0 and (size > 0 or self._format == "hls")

    def _timed(self) -> Iterator[tuple[float, Decoded]]:
        is_stamped = self._stamped or self.is_recording
        clock = Clock[Decoded]()
        try:
            for stamp, decoded in self._decoded(self._stream):
                yield from clock.push(stamp if is_stamped else time.monotonic(), decoded)
        except Exception:
            yield from clock.flush()
            raise
        yield from clock.flush()

    def _decoded(self, stream: av.VideoStream) -> Iterator[tuple[float | None, Decoded]]:
        use_threads(stream, "SLICE")  # Frame threads each hold a frame back.
        skipping = False
        fruitless = 0  # Packets since the last picture.
        for packet, lag in self._packets(stream):
            if lag > self.max_lag or (skipping and not packet.is_keyframe):
                skipping = True
                yield _stamp(packet), Decoded(dropped=True)
                continue
            if skipping:
                stream.cctx.flush_buffers()
                skipping = False
            try:
                pictures = stream.decode(packet)
            except av.InvalidDataError:
                yield _stamp(packet), Decoded()
                continue
            fruitless = 0 if pictures else fruitless + 1
            if fruitless > _REORDERING:
                yield _stamp(packet), Decoded()
            for picture in pictures:
                yield picture.time, Decoded(None if picture.is_corrupt else picture)

    def _packets(self, stream: av.VideoStream) -> Iterator[tuple[av.Packet, float]]:
        """The video's, each with how far decoding has fallen behind since it last had to wait."""
        asked = time.monotonic()
        least_delay: float | None = None
        for packet in self._demux():
            now = time.monotonic()
            is_video = packet is not None and packet.stream_index == stream.index
            # Sound keeps FFmpeg's own timeout from ever passing. When that does pass, FFmpeg
            # hands over the packet that it was holding, and would then wait all over again.
            if now - asked >= self._timeout:
                is_other = packet is not None and not is_video
                raise StreamError(
                    "The picture stopped, but not the sound." if is_other else _SILENT
                )
            if packet is None or not is_video:
                continue
            lag = 0.0
            if self._stamped and not self.is_recording and (stamp := _stamp(packet)) is not None:
                delay = now - stamp
                if least_delay is None or now - asked > _WAITED or delay < least_delay:
                    least_delay = delay
                lag = delay - least_delay
            yield packet, lag
            asked = time.monotonic()

    def _demux(self) -> Iterator[av.Packet | None]:
        """Every stream's packets, with None for each read that gave none but may be repeated."""
        while True:
            try:
                yield from self._container.demux()
                return
            except IndexError:  # PyAV's, after the last packet, if a track began midway.
                return
            except av.BlockingIOError:  # Webcams on macOS say "try again" between frames.
                time.sleep(_POLL_SECONDS)
            except av.InvalidDataError:
                if self._format != "mpjpeg":  # There, it is a part that is no picture.
                    raise
            yield None


def _video_stream(container: InputContainer, name: str, timed_out: bool) -> av.VideoStream:
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.cctx is None:
        if timed_out:
            raise StreamError(_SILENT)
        raise FootageError(f"{name} has no video track that can be decoded.")
    if timed_out and not stream.cctx.width:
        raise StreamError(_SILENT)
    check_size(name, stream.cctx.width, stream.cctx.height)
    return stream


def _stamp(packet: av.Packet) -> float | None:
    return None if packet.pts is None else float(packet.pts * packet.time_base)


def explained(error: Exception) -> str:
    """Never a library's own text, which may hold the address and so a password."""
    if isinstance(error, FootageError | StreamError):
        return str(error)
    if isinstance(error, av.ExitError | TimeoutError):
        return _SILENT
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"Its certificate was refused: {error.verify_message.rstrip('.')}."
    if getattr(error, "errno", None) == errno.EIO:
        return "The connection broke."
    return f"{getattr(error, 'strerror', None) or type(error).__name__}."
