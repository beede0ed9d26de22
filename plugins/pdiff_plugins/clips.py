"""The sinks that save a clip or a snapshot of each anomaly, in folders of a limited size."""

import os
import re
from collections import defaultdict, deque
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

from pydantic import Field, NonNegativeFloat, PositiveFloat

import pdiff
from pdiff_plugins.sinks import PICTURE_SIDE

if TYPE_CHECKING:
    from av import VideoFrame

_LONGEST_DELAY = 15
"""Seconds. Pictures wait in memory for an announcement, so a longer wait costs a clip its start."""
_UNFINISHED = re.compile(r"\d{8}-\d{6}-[A-Za-z0-9-]*-[0-9a-f]{8}(\.jpg)?\.partial")
_STALE_SECONDS = 24 * 3600


class _Archive:
    """A folder in which pdiff's oldest files of one kind make way for new ones.

    A file is pdiff's if it ends in a mark that holds its name. So one that the user has put there,
    renamed or edited is neither counted nor deleted.
    """

    def __init__(self, folder: Path, suffix: str, limit_mb: float | None) -> None:
        self._folder, self._suffix, self._limit_mb = (
            folder.expanduser().absolute(),
            suffix,
            limit_mb,
        )
        self._known: dict[str, tuple[int, int] | None] = {}  # An own file's time and size.
        self._folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=self._folder).close()  # Fail now, and not at the first alarm.

    def path(self, notice: pdiff.Notice) -> Path:
        return self._folder / f"{notice.id}{self._suffix}"

    def add(self, written: Path, path: Path) -> None:
        """Give a finished file its name, and make room for it."""
        with written.open("ab") as file:
            file.write(_mark(path))
        written.replace(path)
        self._known.pop(path.name, None)
        if self._limit_mb is not None:
            self._trim(self._limit_mb * 1e6, path.name)

    def _trim(self, limit: float, newest: str) -> None:
        # The folder is listed each time, since other sinks and the user may change it.
        names = [path.name for path in self._folder.iterdir()]
        self._known = {
            name: self._known[name] if name in self._known else _own(self._folder / name)
            for name in names
            if name.endswith(self._suffix)
        }
        own = sorted((*facts, name) for name, facts in self._known.items() if facts)
        total = sum(size for _, size, _ in own)
        for _, size, name in own:
            if total > limit and name != newest:
                if _own(self._folder / name):
                    (self._folder / name).unlink(missing_ok=True)
                del self._known[name]
                total -= size
        now = datetime.now().timestamp()
        for name in filter(_UNFINISHED.fullmatch, names):  # Left by a watch that was killed.
            with suppress(FileNotFoundError):
                if now - (self._folder / name).stat().st_mtime > _STALE_SECONDS:
                    (self._folder / name).unlink()


def _mark(path: Path) -> bytes:
    """An MP4 box of free space. Players pass over it, as viewers do whatever follows a JPEG."""
    content = b"free" + b"Saved by pdiff as " + os.fsencode(path.name)
    return (4 + len(content)).to_bytes(4) + content


def _own(path: Path) -> tuple[int, int] | None:
    """The time and size of a file that is as pdiff wrote it."""
    mark = _mark(path)
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                file.seek(-len(mark), os.SEEK_END)
                if file.read() == mark:
                    return os.fstat(file.fileno()).st_mtime_ns, file.tell()
    return None


class Snapshot(pdiff.Sink):
    """Saves a JPEG of each anomaly with its box: as it starts, and of its peak once it ends."""

    class Options(pdiff.Options):
        folder: Path
        """Where snapshots go."""
        limit_mb: PositiveFloat | None = 1000
        """Beyond this, pdiff's oldest snapshots in the folder are deleted. With null, none is."""
        side: int = Field(PICTURE_SIDE, ge=160)
        """Larger pictures are scaled down to this many pixels on their longer side."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.picture_side = options.side
        self._archive = _Archive(options.folder, ".jpg", options.limit_mb)

    def annotate(self, notice: pdiff.Notice) -> pdiff.Notice:
        if notice.picture is None:
            return notice
        return replace(notice, snapshot=str(self._archive.path(notice)))

    def send(self, notice: pdiff.Notice) -> None:
        if notice.picture is not None:
            path = self._archive.path(notice)
            written = path.with_suffix(".jpg.partial")
            written.parent.mkdir(parents=True, exist_ok=True)  # The user may have cleared it away.
            written.write_bytes(notice.picture)
            self._archive.add(written, path)


class Clip(pdiff.Sink):
    """Saves each anomaly as an MP4 that is named after its id, from a little before it began."""

    class Options(pdiff.Options):
        folder: Path
        """Where clips go."""
        before: NonNegativeFloat = 3
        """Seconds to keep from before an event."""
        after: NonNegativeFloat = 2
        """Seconds to keep from after it."""
        longest: PositiveFloat = 300
        """A clip is cut at this many seconds, so that an endless event can't fill the disk."""
        limit_mb: PositiveFloat | None = 10_000
        """Beyond this, pdiff's oldest clips in the folder are deleted. With null, none is."""
        side: int = Field(PICTURE_SIDE, ge=160)
        """Larger pictures are scaled down to this many pixels on their longer side."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.picture_side = options.side
        self._archive = _Archive(options.folder, ".mp4", options.limit_mb)
        self._recent: dict[str, deque[tuple[float, VideoFrame]]] = defaultdict(deque)
        self._delays: dict[str, float] = {}
        self._open: dict[str, _OpenClip] = {}

    def add_source(self, video: str, delay: float) -> None:
        self._delays[video] = min(delay, _LONGEST_DELAY)

    def remove_source(self, video: str) -> None:
        self._recent.pop(video, None)
        self._finish(video)

    def annotate(self, notice: pdiff.Notice) -> pdiff.Notice:
        if notice.kind != "anomaly":
            return notice
        return replace(notice, clip=str(self._archive.path(notice)))

    def see(self, video: str, time: float, picture: "VideoFrame") -> None:
        recent = self._recent[video]
        recent.append((time, picture))
        while recent[0][0] < time - self.options.before - self._delays.get(video, 0) - 1e-6:
            recent.popleft()
        for event, clip in list(self._open.items()):
            if clip.video == video:
                del self._open[event]  # So that one which fails is not tried again.
                if time > clip.until:
                    clip.finish(self._archive)
                else:
                    clip.add(time, picture)
                    self._open[event] = clip

    def send(self, notice: pdiff.Notice) -> None:
        if notice.kind == "lost":  # No more pictures will come to finish its clips.
            self._finish(notice.video)
        elif notice.kind == "anomaly" and notice.state == "start":
            path = self._archive.path(notice)
            if not path.exists():  # The sink that this one has replaced may have saved it.
                clip = _OpenClip(path, notice, self.options.longest)
                for time, picture in self._recent[notice.video]:
                    clip.add(time, picture)
                self._open[notice.id] = clip
        elif notice.id in self._open and notice.end is not None:
            clip = self._open[notice.id]
            clip.notice = notice
            clip.until = min(clip.until, notice.end + self.options.after)
            if not self._recent[notice.video]:  # It is an earlier watch's, and has no pictures.
                del self._open[notice.id]

    def close(self) -> None:
        self._finish(None)

    def _finish(self, video: str | None) -> None:
        with ExitStack() as stack:
            for event in [e for e, clip in self._open.items() if video in (None, clip.video)]:
                stack.callback(self._open.pop(event).finish, self._archive)


class _OpenClip:
    """A clip in the making. It gets its name only once it can be played."""

    def __init__(self, path: Path, notice: pdiff.Notice, longest: float) -> None:
        self.notice, self.video, self.until = notice, notice.video, float("inf")
        self._path, self._partial = path, path.with_suffix(".partial")
        self._longest, self._size = longest, (0, 0)
        self._times: list[float] = []
        self._recording: pdiff.Recording | None = None

    def add(self, time: float, picture: "VideoFrame") -> None:
        if self._recording is None:
            self._recording = pdiff.Recording(self._partial)
            self._size = picture.width, picture.height
            self.until = min(self.until, time + self._longest)
        self._times.append(time)
        self._recording.add(picture, time - self._times[0])

    def finish(self, archive: _Archive) -> None:
        if self._recording:
            self._recording.close()
            self.notice.attach_to(self._partial, self._times, self._size)
            archive.add(self._partial, self._path)
