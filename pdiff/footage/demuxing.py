"""Taking a video's packets out of its container, and noticing where some are missing.

FFmpeg passes over most damage without a word, so each kind of container needs its own evidence.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import av

from pdiff.errors import FootageError
from pdiff.footage.preparation import check_size
from pdiff.footage.source import NOMINAL_FPS

_CHUNK_OVERHEAD = 128  # Bytes that Matroska may put between two packets.
_AVI_CHUNK_HEADER = 8
_TS_PACKET_SIZES = (188, 192, 204)
_OPTIONS = {"resync_size": str(2**31 - 1)}  # By default MPEG-TS gives up 64 kB into a hole.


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
        """The sound may last longer."""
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
                    after_break, packet.is_corrupt = True, False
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
        """Each with whether something was skipped to reach it."""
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
                    before, drift = drift, index[packet.pos] - packet.dts
                    self._skipped = drift > before
                packet.pts = packet.dts + drift
            if packet.pts is not None:
                ticks = packet.pts + (packet.duration or 0)
                self._reached = max(self._reached, ticks * float(packet.time_base))
            if ours:
                yield packet, self._skipped
                self._skipped = False
