"""Decoding a video file so that damage never moves a frame from its place.

Timestamps jump both where frames were lost and where the frame rate varies. A jump counts as lost
frames only with evidence: packets that gave no picture, or a break in the file nearby. FFmpeg
passes over most damage without a word, so each kind of container needs its own evidence.
"""

import io
import re
import warnings
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags
from av.video.frame import PictureType

from pdiff.errors import FootageError
from pdiff.video.clock import Clock
from pdiff.video.frames import check_size
from pdiff.video.listing import fragments_after
from pdiff.video.source import NOMINAL_FPS, Slot, Source, Wanted, always, span

_CHUNK_OVERHEAD = 128  # Bytes that Matroska may put between two packets.
_AVI_CHUNK_HEADER = 8
_TS_PACKET_SIZES = (188, 192, 204)
_TS_SYNC_BYTE = 0x47

_OPTIONS = {
    "resync_size": str(2**31 - 1),  # By default MPEG-TS gives up 64 kB into a hole.
    "merge_pmt_versions": "1",  # Follow the pictures when a recorder gives them a new PID.
    "correct_ts_overflow": "0",  # It takes a clock that is set back for one that leaps a day ahead.
}
# A format is known only once it is open, so each is also given the options meant for the others.
warnings.filterwarnings("ignore", category=av.error.UnusedOptionWarning, module=r"pdiff\.")

_THREADED_FROM_PIXELS = 640 * 480  # Smaller pictures decode faster than threads hand them over.
_HIDES_BLOCK_EDGES = 7  # Shrinking by this much smooths them as the decoder would have.
_REORDERING = 16  # How many frames a decoder may hold back.
_LONGEST_LOSS = 1_000_000  # Frames. A longer jump is a broken timestamp.
_LONGEST_KEY_INTERVAL = 10.0  # Seconds.
_LONGEST_DROPOUT = 10.0  # Seconds. A longer jump in an intact MPEG-TS file is a gap, not a loss.


class Demuxer:
    """An open video file. Times are in seconds on the file's own clock.

    `fps` is the rate of a bare stream, which has no timestamps. Other files ignore it.
    """

    def __init__(self, path: Path, fps: float | None = None) -> None:
        self._path = path
        fragments = fragments_after(path)
        # An absolute path, so that FFmpeg never takes a name with a colon for a protocol.
        file = _JoinedFiles([path, *fragments]) if fragments else str(path.absolute())
        try:
            self._container = av.open(file, "r", container_options=_OPTIONS)
        except av.FFmpegError as error:
            hint = "It may be incomplete, or not a video."
            if path.suffix.lower() == ".m4s":
                hint = "Give the folder that holds all the fragments and their init file."
            raise FootageError(
                f"{path} can't be read as a video: {error.strerror}. {hint}"
            ) from error
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.cctx is None:
            raise FootageError(f"{path} has no video track that can be decoded.")
        check_size(path, stream.cctx.width, stream.cctx.height)
        self.stream = stream
        self.format = self._container.format.name.split(",")[0]
        average = stream.average_rate if self.format == "mov" else None
        self.fps = float(average or stream.guessed_rate or NOMINAL_FPS)
        self.tick = float(stream.time_base or 0)
        self.rate_is_known = True
        if Flags.no_timestamps in Flags(self._container.format.flags) or "_pipe" in self.format:
            # FFmpeg makes up a bare stream's stamps, at 25 fps unless the codec states a rate.
            self.rate_is_known = bool(fps or stream.cctx.framerate)
            if fps:
                self.tick *= self.fps / fps
                self.fps = fps
        self.start = (stream.start_time or 0) * self.tick
        """The first stamp, by the header."""
        self.origin: float | None = None
        """The time of frame 0, unless the recording starts between key frames."""
        self.breaks: list[float] = []
        """The times at which packets may have gone missing."""
        self.damage_at: float | None = None
        """The first break that was certainly damage."""
        self._positions: deque[int] = deque(maxlen=4 * _REORDERING)  # In MPEG-TS, of the latest.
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
        return round(self.duration() * self.fps)

    def duration(self) -> float:
        """How many seconds of pictures the header implies."""
        seconds = self._picture_duration() or (self._container.duration or 0) / av.time_base
        if self.format == "matroska" and seconds > self.start:
            return seconds - self.start  # It states when the pictures end.
        return seconds

    def created(self) -> datetime | None:
        """When the recording was made, if the header says."""
        with suppress(KeyError, ValueError):
            time = datetime.fromisoformat(self._container.metadata["creation_time"])
            return time if time.tzinfo else time.replace(tzinfo=UTC)
        return None

    def last_pictures(self, count: int) -> list[av.VideoFrame]:
        """Decode the end of the file, in place of reading it through."""
        near_end = self.start + self.duration() - 2 * count / self.fps
        if self.format == "mpegts":  # It seeks to any frame, and decoding needs a key frame.
            near_end -= _LONGEST_KEY_INTERVAL
        if near_end > self.start:
            self._container.seek(round(near_end / self.tick), stream=self.stream)
        pictures: deque[av.VideoFrame] = deque(maxlen=count)
        for packet in self._all_packets():
            if packet.stream_index == self.stream.index:
                pictures += self.stream.decode(packet)
        pictures += self.stream.decode(None)
        return list(pictures)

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

    def lost_sync(self) -> bool:
        """Whether the bytes of an MPEG-TS file are destroyed anywhere among the latest packets."""
        if not self._positions:
            return True
        data = self._bytes(self._positions[0], self._positions[-1])
        return not any((data[n - 188 :: n] == _TS_SYNC_BYTE).all() for n in _TS_PACKET_SIZES)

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
        for packet in self._all_packets():
            if self.format == "matroska" and packet.pos is not None:
                self._skipped |= end is not None and packet.pos - end > _CHUNK_OVERHEAD
                end = max(end or 0, packet.pos) + packet.size
            ours = packet.stream_index == self.stream.index
            if ours and self.format == "avi" and packet.dts is not None:
                if packet.pos in index:
                    self._skipped = index[packet.pos] - packet.dts > drift
                    drift = index[packet.pos] - packet.dts
                packet.pts = packet.dts + drift
            if ours and self.format == "asf":  # It stores only these, and FFmpeg guesses the rest.
                packet.pts = packet.dts
            if packet.pts is not None:
                ticks = packet.pts + (packet.duration or 0)
                self._reached = max(self._reached, ticks * float(packet.time_base))
            if ours:
                yield packet, self._skipped
                self._skipped = False

    def _all_packets(self) -> Iterator[av.Packet]:
        """Those of every track, in the order in which they lie in the file."""
        for packet in _demux(self._container):
            ours = packet.stream_index == self.stream.index
            if ours and self.format == "mpegts" and packet.pos is not None:
                latest = self._positions[-1] if self._positions else packet.pos
                if packet.pos < latest:
                    continue  # It has been fetched already.
                if packet.is_keyframe and self._pid(packet.pos) != self._pid(latest):
                    yield from self._held_back(packet.pos)
                self._positions.append(packet.pos)
            yield packet

    def _pid(self, position: int) -> int:
        header = self._bytes(position, position + 8).tobytes().partition(bytes([_TS_SYNC_BYTE]))[2]
        return int.from_bytes(header[:2]) & 0x1FFF

    def _held_back(self, seam: int) -> list[av.Packet]:
        """The last packets under an old PID, which FFmpeg would give only at the file's end."""
        start, latest = self._positions[0], self._positions[-1]
        with av.open(io.BytesIO(self._bytes(start, seam)), "r", format="mpegts") as before:
            pictures = [p for p in _demux(before) if isinstance(p.stream, av.VideoStream)]
        held = [packet for packet in pictures if start + (packet.pos or 0) > latest]
        for packet in held:
            packet.stream = self.stream
        return held

    def _bytes(self, start: int, stop: int) -> Any:
        return np.memmap(self._path, np.uint8, "r")[start:stop]


def use_threads(stream: av.VideoStream, kind: str) -> None:
    """Decode on several threads, of FFmpeg's kind `AUTO` or `SLICE`, if the pictures are large."""
    stream.cctx.thread_type = kind
    if stream.cctx.width * stream.cctx.height < _THREADED_FROM_PIXELS:
        stream.cctx.thread_count = 1


def _demux(container: InputContainer) -> Iterator[av.Packet]:
    # After the last packet, PyAV trips over any stream that began midway, such as late sound.
    with suppress(IndexError):
        yield from (packet for packet in container.demux() if packet.size)


class _JoinedFiles(io.RawIOBase):
    """Several files, read as one."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self._starts = [0, *accumulate(path.stat().st_size for path in paths)]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._starts[-1])[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        place = bisect_right(self._starts, self._position) - 1
        if place == len(self._paths):
            return 0
        with self._paths[place].open("rb") as file:
            file.seek(self._position - self._starts[place])
            count = file.readinto(buffer)
        self._position += count
        return count


class VideoFile(Source):
    """A video file, with a note of each run of frames that it has lost."""

    def __init__(self, path: Path, fps: float | None = None) -> None:
        super().__init__(path)
        self._given_fps = fps
        with Demuxer(path, fps) as file:
            self.fps = file.fps if file.rate_is_known else None
            self.frames = file.frames()
            self.pixel_aspect = float(file.stream.sample_aspect_ratio or 1)

    def read(self, wanted: Wanted = always) -> Iterator[Slot]:
        lost_from: tuple[int, float] | None = None
        with Demuxer(self.path, self._given_fps) as file:
            if self.averaged_to and file.stream.cctx.width >= _HIDES_BLOCK_EDGES * self.averaged_to:
                # Errors in B-frames die out within a few frames. In others they would build up.
                file.stream.cctx.options = {"skip_loop_filter": "bidir"}
            decoding = _Decoding(file, self.first_needed)
            for index, (time, picture) in enumerate(Clock[Any](file.fps).run(decoding.pictures())):
                if picture is None:
                    lost_from = lost_from or (index, time)
                elif lost_from == (0, 0) and decoding.starts_between_key_frames:
                    lost = span(0, index - 1)
                    self.note(f"starts between key frames: lost {lost}.", damage=False)
                    lost_from = None
                elif lost_from:
                    self._note_loss("is damaged", *lost_from, index - 1)
                    lost_from = None
                yield Slot(time, picture, lost=picture is None)
        if lost_from:
            self._note_loss("is cut short or damaged", *lost_from, index)
        elif file.damage_at is not None and not self.damaged:
            seconds = max(file.damage_at - (file.origin or 0), 0)
            self.note(f"is cut short or damaged near {seconds:.1f} s.", damage=True)

    def _note_loss(self, what: str, first: int, time: float, last: int) -> None:
        self.note(f"{what} at {time:.1f} s: lost {span(first, last)}.", damage=True)


class _Decoding:
    """One pass through a file. Stamps are on the file's clock, however odd that is."""

    def __init__(self, file: Demuxer, first_needed: int) -> None:
        self.starts_between_key_frames = False
        self._file, self._first_needed = file, first_needed
        self._period = 1 / file.fps
        self._awaited: list[float] = []  # The stamps of packets that have given no frame yet.
        self._incomplete: set[int] = set()  # Such packets decode, but to half a picture.

    def pictures(self) -> Iterator[tuple[float, av.VideoFrame | None]]:
        """The stamp and the picture of every frame. A lost one has no picture."""
        period = self._period
        previous: float | None = None
        for frame in self._frames():
            if previous is None:
                previous = self._origin(frame) - period
            stamp = self._stamp(frame, previous)
            late = 0 <= previous - stamp <= _REORDERING * period and not frame.key_frame
            if late and self._broken(stamp, previous):
                continue  # It came out of order, and its place has been given up as lost.
            missing = self._missing(previous, stamp, frame)
            for place in range(1, missing + 1):
                yield previous + (stamp - previous) * place / (missing + 1), None
            previous = stamp
            lost = frame.is_corrupt or frame.pts in self._incomplete
            yield stamp, None if lost else frame
        if previous is not None:
            for place in range(1, self._missing_at_end(previous) + 1):
                yield previous + place * period, None

    def _origin(self, first: av.VideoFrame) -> float:
        """The stamp of frame 0, given the first frame that could be decoded."""
        file = self._file
        if file.origin is None:
            file.origin = (first.pts or 0) * file.tick
            # A broadcast has no start, but other files count the frames before their first key one.
            if file.format not in ("mpegts", "mpeg"):
                self.starts_between_key_frames = True
                file.origin = min([file.origin, *self._awaited])
        return file.origin

    def _frames(self) -> Iterator[av.VideoFrame]:
        use_threads(self._file.stream, "AUTO")
        held: deque[av.Packet] = deque()  # Since the last key frame, while none is needed yet.
        passing = True
        for count, packet in enumerate(self._file.packets()):
            is_expected = self._file.origin is None or not self._in_decoding_order()
            if packet.pts is not None and not packet.is_discard and is_expected:
                self._awaited.append(packet.pts * self._file.tick)
            if packet.is_corrupt and packet.pts is not None:
                self._incomplete.add(packet.pts)
            passing = passing and count < self._first_needed and self._can_pass(packet, held)
            if passing and packet.is_keyframe:
                held.clear()
            held.append(packet)
            while held and not passing:
                yield from self._decode(held.popleft())
        for last in (*held, None):
            yield from self._decode(last)

    def _can_pass(self, packet: av.Packet, held: deque[av.Packet]) -> bool:
        """Whether the frames up to here would keep their places with no decoding."""
        file = self._file
        if packet.pts is None or file.origin is None or file.breaks or self._in_decoding_order():
            return False
        step = (packet.pts - (held[-1].pts or 0)) * file.tick if held else 0
        return -_REORDERING * self._period < step < _LONGEST_DROPOUT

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
        return self._file.format in ("avi", "asf") and self._file.stream.cctx.has_b_frames

    def _broken(self, start: float, end: float) -> bool:
        margin = _REORDERING * self._period
        return any(start - margin <= stamp <= end + margin for stamp in self._file.breaks[-64:])

    def _missing(self, previous: float, stamp: float, frame: av.VideoFrame) -> int:
        """How many frames were lost between two that were decoded."""
        slack = self._period / 1000
        between = [other for other in self._awaited if previous + slack < other < stamp - slack]
        # If this stamp leaps far past them, it is a bad one, and their frames are yet to come.
        undecoded = len(between) if stamp - max(between, default=stamp) < _LONGEST_DROPOUT else 0
        if stamp < previous:
            self._awaited = [other for other in self._awaited if other < previous]
        self._awaited = [other for other in self._awaited if other > stamp + slack]
        by_clock = self._by_clock(previous, stamp)
        if undecoded and frame.interlaced_frame:  # It may have two packets a frame.
            return by_clock
        # MP4 lists every packet, so none can vanish.
        if self._file.format == "mov" or not by_clock or not self._broken(previous, stamp):
            return undecoded
        if self._file.format == "mpegts":
            # Where two recordings were joined, the second starts cleanly, or long after.
            starts_cleanly = frame.key_frame and not undecoded
            is_seam = starts_cleanly or stamp - previous > _LONGEST_DROPOUT
            if is_seam and not self._file.lost_sync():
                return undecoded
        return by_clock

    def _missing_at_end(self, previous: float) -> int:
        undecoded = len([s for s in self._awaited if s > previous + 0.75 * self._period])
        end = self._file.missed_end()
        return max(undecoded, self._by_clock(previous, end) if end else 0)

    def _by_clock(self, start: float, end: float) -> int:
        between = round((end - start) / self._period) - 1
        return between if 0 < between < _LONGEST_LOSS else 0
