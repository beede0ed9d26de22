"""Decoding a video file so that damage never moves a frame from its place.

Timestamps jump both where frames were lost and where the frame rate varies. A jump counts as lost
frames only with evidence: packets that gave no picture, or a break in the file nearby.
"""

from collections.abc import Iterator
from pathlib import Path

import av
from av.video.frame import PictureType

from pdiff.footage.demuxing import Demuxer
from pdiff.footage.source import Slot, Source, Wanted, always, span

_THREADED_FROM_PIXELS = 640 * 480  # Smaller pictures decode faster than threads hand them over.
_HIDES_BLOCK_EDGES = 7  # Shrinking by this much smooths them as the decoder would have.
_REORDERING = 16  # How many frames a decoder may hold back.
_LONGEST_LOSS = 1_000_000  # Frames. A longer jump is a broken timestamp.


class VideoFile(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with Demuxer(path) as file:
            self.fps, self.frames = file.fps, file.frames()

    def read(self, wanted: Wanted = always) -> Iterator[Slot]:
        lost_from: tuple[int, float] | None = None
        with Demuxer(self.path) as file:
            if self.averaged_to and file.stream.width >= _HIDES_BLOCK_EDGES * self.averaged_to:
                # Errors in B-frames die out within a few frames. In others they would build up.
                file.stream.codec_context.options = {"skip_loop_filter": "bidir"}
            for index, slot in enumerate(_Decoding(file).slots()):
                if slot.lost:
                    lost_from = lost_from or (index, slot.time)
                elif lost_from:
                    self._note_loss("is damaged", *lost_from, index - 1)
                    lost_from = None
                yield slot
        if lost_from:
            self._note_loss("is cut short or damaged", *lost_from, index)
        elif file.damage_at is not None and not self.damaged:
            seconds = max(file.damage_at - (file.origin or 0), 0)
            self.note(f"is cut short or damaged near {seconds:.1f} s.", damage=True)

    def _note_loss(self, what: str, first: int, time: float, last: int) -> None:
        self.note(f"{what} at {time:.1f} s: lost {span(first, last)}.", damage=True)


class _Decoding:
    """One pass through a file. A stamp is on the file's clock, and a time counts from frame 0."""

    def __init__(self, file: Demuxer) -> None:
        self._file, self._period = file, 1 / file.fps
        self._awaited: list[float] = []  # The stamps of packets that have given no frame yet.
        self._incomplete: set[int] = set()  # Such packets decode, but to half a picture.

    def slots(self) -> Iterator[Slot]:
        file, period = self._file, self._period
        previous: float | None = None
        time = -period
        for frame in self._frames():
            if previous is None:
                if file.origin is None:
                    file.origin = (frame.pts or 0) * file.tick
                previous = file.origin - period
            stamp = self._stamp(frame, previous)
            late = 0 <= previous - stamp <= _REORDERING * period and not frame.key_frame
            if late and self._broken(stamp, previous):
                continue  # It came out of order, and its place has been given up as lost.
            # Joined recordings start their clocks again, but our time only moves forward.
            step = stamp - previous if stamp > previous else period
            missing = self._missing(previous, stamp, frame.interlaced_frame)
            for place in range(1, missing + 1):
                yield Slot(round(time + step * place / (missing + 1), 6), lost=True)
            previous, time = stamp, time + step
            lost = frame.is_corrupt or frame.pts in self._incomplete
            yield Slot(round(time, 6), None if lost else frame, lost)
        if previous is not None:
            for place in range(1, self._missing_at_end(previous) + 1):
                yield Slot(round(time + place * period, 6), lost=True)

    def _frames(self) -> Iterator[av.VideoFrame]:
        stream = self._file.stream
        if stream.width * stream.height >= _THREADED_FROM_PIXELS:
            stream.thread_type = "AUTO"
        else:
            stream.codec_context.thread_count = 1
        for packet in self._file.packets():
            if packet.pts is not None and not packet.is_discard and not self._in_decoding_order():
                self._awaited.append(packet.pts * self._file.tick)
            if packet.is_corrupt and packet.pts is not None:
                self._incomplete.add(packet.pts)
            yield from self._decode(packet)
        yield from self._decode(None)

    def _decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            return self._file.stream.decode(packet)
        except av.FFmpegError:
            if self._file.origin is not None:  # Starting between key frames is no damage.
                self._file.note_damage()
            return []

    def _stamp(self, frame: av.VideoFrame, previous: float) -> float:
        following = previous + self._period
        if frame.pts is None:
            return following
        stamp = frame.pts * self._file.tick
        if self._in_decoding_order():
            # Such a stamp may be too late for a B-frame, but never for the others.
            return following if frame.pict_type == PictureType.B else max(stamp, following)
        return stamp

    def _in_decoding_order(self) -> bool:
        """Whether stamps say when packets are decoded, and not when their frames are shown."""
        return self._file.format == "avi" and self._file.stream.codec_context.has_b_frames

    def _broken(self, start: float, end: float) -> bool:
        margin = _REORDERING * self._period
        return any(start - margin <= stamp <= end + margin for stamp in self._file.breaks[-64:])

    def _missing(self, previous: float, stamp: float, interlaced: bool) -> int:
        """How many frames were lost between two that were decoded."""
        slack = self._period / 1000
        undecoded = sum(previous + slack < other < stamp - slack for other in self._awaited)
        if stamp < previous:
            self._awaited = [other for other in self._awaited if other < previous]
        self._awaited = [other for other in self._awaited if other > stamp + slack]
        # MP4 lists every packet, so none can vanish. Interlaced video may have two a frame.
        vanished = self._file.format != "mov" and self._broken(previous, stamp)
        return (
            self._by_clock(previous, stamp) if vanished or (undecoded and interlaced) else undecoded
        )

    def _missing_at_end(self, previous: float) -> int:
        undecoded = sum(stamp > previous + 0.75 * self._period for stamp in self._awaited)
        end = self._file.missed_end()
        return max(undecoded, self._by_clock(previous, end) if end else 0)

    def _by_clock(self, start: float, end: float) -> int:
        between = round((end - start) / self._period) - 1
        return between if 0 < between < _LONGEST_LOSS else 0
