"""Decoding a video file so that damage never moves a frame from its place.

Timestamps jump both where frames were lost and where the frame rate varies. A jump counts as lost
frames only with evidence: packets that gave no picture, or a break in the file nearby.
"""

import heapq
from collections.abc import Callable, Iterator
from pathlib import Path

import av
from av.container import InputContainer

from pdiff.errors import FootageError
from pdiff.footage.frame_folder import NOMINAL_FPS
from pdiff.footage.preparation import check_size
from pdiff.footage.source import Slot, Source, span

_THREADED_FROM_PIXELS = 640 * 480  # Smaller pictures decode faster than threads hand them over.
_REORDERING = 16  # How many frames a decoder may hold back.
_LONGEST_LOSS = 1_000_000  # Frames. A longer jump is a broken timestamp.
_CHUNK_OVERHEAD = 128  # Bytes that Matroska and AVI may put between two packets.


class VideoFile(Source):
    fps: float

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open() as container:
            stream = _picture_stream(container, path)
            check_size(path, stream.width, stream.height)
            self._format = container.format.name.split(",")[0]
            average = stream.average_rate if self._format == "mov" else None
            self.fps = float(average or stream.guessed_rate or NOMINAL_FPS)
            self._duration = (container.duration or 0) / av.time_base
            if self._format == "avi" and stream.time_base:
                # FFmpeg shortens a truncated AVI's duration to fit; its frame count stays.
                self._duration = float(stream.frames * stream.time_base)
            counted = stream.frames if self._format == "mov" else 0
            self.frames = counted or round(self._duration * self.fps)
        self._origin: float | None = None
        self._awaited: list[float] = []  # A heap of the times of packets not yet seen as frames.
        self._breaks: list[float] = []  # The times at which bytes were missing or corrupt.
        self._reached = 0.0  # The latest time in any of the file's streams.

    def read(self, wanted: Callable[[float], bool]) -> Iterator[Slot]:
        lost_from: tuple[int, float] | None = None
        index = 0
        for index, slot in enumerate(self._slots()):
            if slot.lost:
                lost_from = lost_from or (index, slot.time)
            elif lost_from:
                self._note_loss("is damaged", *lost_from, index - 1)
                lost_from = None
            yield slot
        if lost_from:
            self._note_loss("is cut short or damaged", *lost_from, index)
        elif self._breaks and not self.damaged:
            seconds = max(self._breaks[0] - (self._origin or 0), 0)
            self.note(f"is damaged near {seconds:.1f} s.", damage=True)

    def _note_loss(self, what: str, first: int, time: float, last: int) -> None:
        self.note(f"{what} at {time:.1f} s: lost {span(first, last)}.", damage=True)

    def _slots(self) -> Iterator[Slot]:
        period = 1 / self.fps
        previous: float | None = None  # The last frame's timestamp.
        time = -period
        for frame in self._decode():
            stamp = self._timestamp(frame)
            if previous is None:
                if self._origin is None or (self._format == "avi" and not self._breaks):
                    self._origin = stamp or 0.0
                previous = self._origin - period
            if stamp is None:
                stamp = previous + period
            # Joined recordings start their clocks again, but our time only moves forward.
            step = stamp - previous if stamp > previous else period
            missing = self._missing(previous, stamp, frame.interlaced_frame)
            for place in range(1, missing + 1):
                yield Slot(round(time + step * place / (missing + 1), 6), lost=True)
            previous, time = stamp, time + step
            yield Slot(round(time, 6), None if frame.is_corrupt else frame, frame.is_corrupt)
        if previous is not None:
            for place in range(1, self._missing_at_end(previous) + 1):
                yield Slot(round(time + place * period, 6), lost=True)

    def _timestamp(self, frame: av.VideoFrame) -> float | None:
        # AVI stores no presentation times, and FFmpeg's guesses are out of order with B-frames.
        ticks = frame.dts if self._format == "avi" else frame.pts
        return None if ticks is None else ticks * self._tick

    def _missing(self, previous: float, stamp: float, interlaced: bool) -> int:
        """How many frames were lost between two that were decoded."""
        undecoded = 0
        while self._awaited and self._awaited[0] <= stamp:
            undecoded += previous < heapq.heappop(self._awaited) < stamp
        if stamp < previous:
            self._awaited = [time for time in self._awaited if time < previous]
            heapq.heapify(self._awaited)
        by_clock = round((stamp - previous) * self.fps) - 1
        margin = _REORDERING / self.fps
        broken = any(previous - margin <= time <= stamp + margin for time in self._breaks[-64:])
        # MP4 lists every packet, so none can vanish. Interlaced video may have two a frame.
        if (broken and self._format != "mov") or (undecoded and interlaced):
            return by_clock if 0 < by_clock < _LONGEST_LOSS else 0
        return undecoded

    def _missing_at_end(self, previous: float) -> int:
        undecoded = sum(time > previous + 0.75 / self.fps for time in self._awaited)
        stated = self._format in ("mov", "matroska", "avi")  # The others' durations are guesses.
        if stated and (self._breaks or (self._duration - self._reached) * self.fps > 1.5):
            by_clock = round((self._duration - previous) * self.fps) - 1
            return max(undecoded, min(by_clock, _LONGEST_LOSS))
        return undecoded

    def _decode(self) -> Iterator[av.VideoFrame]:
        with self._open() as container:
            stream = _picture_stream(container, self.path)
            self._tick = float(stream.time_base or 0)
            if stream.width * stream.height >= _THREADED_FROM_PIXELS:
                stream.thread_type = "AUTO"
            else:
                stream.codec_context.thread_count = 1
            for packet in self._packets(container, stream):
                try:
                    yield from stream.decode(packet)
                except av.FFmpegError:
                    # A recording that starts between key frames is not damaged.
                    if self._origin is not None:
                        self._breaks.append(self._reached)

    def _packets(
        self, container: InputContainer, stream: av.VideoStream
    ) -> Iterator[av.Packet | None]:
        """The picture stream's packets, then None to flush. Notes what the file lacks."""
        end: int | None = None
        first = True
        try:
            for packet in container.demux():
                if not packet.size:
                    continue
                ticks = packet.dts if self._format == "avi" else packet.pts
                time = None if ticks is None else ticks * float(packet.time_base)
                if time is not None:
                    length = (packet.duration or 0) * float(packet.time_base)
                    self._reached = max(self._reached, time + length)
                # These demuxers pass over bytes that they can't parse, and say nothing.
                if self._format == "matroska" and packet.pos is not None:
                    if end is not None and packet.pos - end > _CHUNK_OVERHEAD:
                        self._breaks.append(self._reached)
                    end = max(end or 0, packet.pos) + packet.size
                if packet.stream_index != stream.index:
                    continue
                if packet.is_corrupt:
                    self._breaks.append(self._reached)
                if time is not None and not packet.is_discard:
                    if first and packet.is_keyframe:
                        self._origin = time
                    if self._format != "avi":
                        heapq.heappush(self._awaited, time)
                first = False
                yield packet
        except av.FFmpegError:
            self._breaks.append(self._reached)
        yield None

    def _open(self) -> InputContainer:
        try:
            # An absolute path, so that FFmpeg never takes a name with a colon for a protocol.
            return av.open(str(self.path.absolute()), metadata_errors="replace")
        except av.FFmpegError as error:
            raise FootageError(
                f"{self.path} can't be read as a video: {error.strerror}. "
                "It may be incomplete, or not a video."
            ) from error


def _picture_stream(container: InputContainer, path: Path) -> av.VideoStream:
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
        raise FootageError(f"{path} has no video track that can be decoded.")
    return stream
