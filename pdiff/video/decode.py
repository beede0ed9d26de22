"""Decoding a video file so that damage never moves a frame from its place.

Timestamps jump both where frames were lost and where the frame rate varies. A jump counts as lost
frames only with evidence: packets that gave no picture, or a break in the file nearby. FFmpeg
passes over most damage without a word, so each kind of container needs its own evidence.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import av
from av.video.frame import PictureType

from pdiff.errors import FootageError
from pdiff.video.frames import check_size
from pdiff.video.source import NOMINAL_FPS, Slot, Source, Wanted, always, span

_CHUNK_OVERHEAD = 128  # Bytes that Matroska may put between two packets.
_AVI_CHUNK_HEADER = 8
_TS_PACKET_SIZES = (188, 192, 204)
_OPTIONS = {"resync_size": str(2**31 - 1)}  # By default MPEG-TS gives up 64 kB into a hole.

_THREADED_FROM_PIXELS = 640 * 480  # Smaller pictures decode faster than threads hand them over.
_HIDES_BLOCK_EDGES = 7  # Shrinking by this much smooths them as the decoder would have.
_REORDERING = 16  # How many frames a decoder may hold back.
_LONGEST_LOSS = 1_000_000  # Frames. A longer jump is a broken timestamp.


class Demuxer:
    """An open video file. Times are in seconds on the file's own clock."""

    def __init__(self, path: Path) -> None:
        try:
            # An absolute path, so that FFmpeg never takes a name with a colon for a protocol.
            self._container = av.open(
                str(path.absolute()), container_options=_OPTIONS, metadata_errors="replace"
            )
        except av.FFmpegError as error:
            raise FootageError(
                f"{path} can't be read as a video: {error.strerror}. "
                "It may be incomplete, or not a video."
            ) from error
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise FootageError(f"{path} has no video track that can be decoded.")
        check_size(path, stream.width, stream.height)
        self.stream = stream
        self.format = self._container.format.name.split(",")[0]
        average = stream.average_rate if self.format == "mov" else None
        self.fps = float(average or stream.guessed_rate or NOMINAL_FPS)
        self.tick = float(stream.time_base or 0)
        self.origin: float | None = None
        """The time of frame 0, unless the recording starts between key frames."""
        self.breaks: list[float] = []
        """The times at which packets may have gone missing."""
        self.damage_at: float | None = None
        """The first break that was certainly damage."""
        self._latest = 0.0  # The last picture packet's time.
        self._reached = 0.0  # The latest time in any stream.
        self._skipped = False  # Whether anything was passed over since the last picture packet.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    def frames(self) -> int:
        """How many frames the header implies."""
        if self.format == "mov" and self.stream.frames:
            return self.stream.frames
        seconds = self._picture_duration() or (self._container.duration or 0) / av.time_base
        return round(seconds * self.fps)

    def missed_end(self) -> float | None:
        """After the last packet: when the pictures should have ended, if the file ended early."""
        if self.format not in ("mov", "matroska", "avi"):  # The others' durations are guesses.
            return None
        whole = (self._container.duration or 0) / av.time_base
        end = self._picture_duration() or whole
        if self.format == "mov":  # Its durations count from the first frame; Matroska's from 0.
            end += self.origin or 0
        short = (max(end, whole) - self._reached) * self.fps > 1.5
        # Sound may carry on past a break that ended the pictures.
        return end if short or self._skipped else None

    def _picture_duration(self) -> float:
        """The length of the video track, which the sound may outlast."""
        if self.format == "avi":  # FFmpeg shortens a truncated AVI's duration, but not its count.
            return self.stream.frames * self.tick
        if tag := re.fullmatch(
            r"(\d+):(\d+):(\d+\.?\d*)", self.stream.metadata.get("DURATION", "")
        ):
            return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
        return (self.stream.duration or 0) * self.tick

    def note_damage(self) -> None:
        self.breaks.append(self._latest)
        if self.damage_at is None:
            self.damage_at = self._latest

    def packets(self) -> Iterator[av.Packet]:
        first = True
        try:
            for packet, after_break in self._picture_packets():
                if packet.is_corrupt and self.format == "mpegts":
                    # The seam between two joined recordings looks the same, and loses nothing.
                    after_break = True
                    packet.is_corrupt = False
                before = self._latest
                if packet.pts is not None:
                    self._latest = packet.pts * self.tick
                    if first and packet.is_keyframe and not packet.is_discard:
                        self.origin = self._latest
                if after_break:
                    self.breaks += [before, self._latest]
                    if first and self.format != "mpegts":
                        self.origin = 0.0
                if packet.is_corrupt:
                    self.note_damage()
                first = False
                yield packet
        except av.FFmpegError:
            self.note_damage()
        size = self._container.size or 0
        if self.format == "mpegts" and all(size % length for length in _TS_PACKET_SIZES):
            self.note_damage()

    def _picture_packets(self) -> Iterator[tuple[av.Packet, bool]]:
        """The video track's packets, each with whether bytes were skipped to reach it."""
        # AVI has no timestamps: FFmpeg counts the chunks that it finds. The index knows better.
        entries = self.stream.index_entries if self.format == "avi" else ()
        index = {entry.pos + _AVI_CHUNK_HEADER: entry.timestamp for entry in entries}
        end: int | None = None
        drift = 0
        for packet in self._container.demux():
            if not packet.size:
                continue
            if self.format == "matroska" and packet.pos is not None:
                self._skipped |= end is not None and packet.pos - end > _CHUNK_OVERHEAD
                end = max(end or 0, packet.pos) + packet.size
            ours = packet.stream_index == self.stream.index
            if ours and self.format == "avi" and packet.dts is not None:
                if packet.pos in index:
                    self._skipped = index[packet.pos] - packet.dts > drift
                    drift = index[packet.pos] - packet.dts
                packet.pts = packet.dts + drift
            if packet.pts is not None:
                ticks = packet.pts + (packet.duration or 0)
                self._reached = max(self._reached, ticks * float(packet.time_base))
            if ours:
                yield packet, self._skipped
                self._skipped = False


class VideoFile(Source):
    """A video file, with a note of each run of frames that it has lost."""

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
        self._file = file
        self._period = 1 / file.fps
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
            previous = stamp
            time += step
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
        undecoded = len([s for s in self._awaited if previous + slack < s < stamp - slack])
        if stamp < previous:
            self._awaited = [other for other in self._awaited if other < previous]
        self._awaited = [other for other in self._awaited if other > stamp + slack]
        # MP4 lists every packet, so none can vanish. Interlaced video may have two a frame.
        vanished = self._file.format != "mov" and self._broken(previous, stamp)
        if vanished or (undecoded and interlaced):
            return self._by_clock(previous, stamp)
        return undecoded

    def _missing_at_end(self, previous: float) -> int:
        undecoded = len([s for s in self._awaited if s > previous + 0.75 * self._period])
        end = self._file.missed_end()
        return max(undecoded, self._by_clock(previous, end) if end else 0)

    def _by_clock(self, start: float, end: float) -> int:
        between = round((end - start) / self._period) - 1
        return between if 0 < between < _LONGEST_LOSS else 0
