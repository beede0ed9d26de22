"""A video of each anomaly."""

from collections import defaultdict, deque
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

from pydantic import Field, NonNegativeFloat, PositiveFloat

import pdiff

if TYPE_CHECKING:
    from av import VideoFrame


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
        side: int = Field(960, ge=160)
        """Larger pictures are scaled down to this many pixels on their longer side."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.picture_side = options.side
        options.folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=options.folder).close()  # Fail now, and not at the first alarm.
        self._recent: dict[str, deque[tuple[float, VideoFrame]]] = defaultdict(deque)
        self._takes: dict[str, _Take] = {}

    def see(self, video: str, time: float, picture: "VideoFrame") -> None:
        recent = self._recent[video]
        recent.append((time, picture))
        while recent[0][0] < time - self.options.before - 1e-6:
            recent.popleft()
        for event, take in list(self._takes.items()):
            if take.video == video:
                del self._takes[event]  # So that one which fails is not tried again.
                if time > take.until:
                    take.finish()
                else:
                    take.add(time, picture)
                    self._takes[event] = take

    def send(self, notice: pdiff.Notice) -> None:
        if notice.kind == "lost":  # No more pictures will come to finish its clips.
            self._finish(notice.video)
        elif notice.kind == "anomaly" and notice.state == "start":
            recent = self._recent[notice.video]
            began = recent[0][0] if recent else notice.start
            path = self.options.folder / f"{notice.id}.mp4"
            take = _Take(path, notice.video, began, began + self.options.longest)
            for time, picture in recent:
                take.add(time, picture)
            self._takes[notice.id] = take
        elif notice.id in self._takes and notice.end is not None:
            take = self._takes[notice.id]
            take.until = min(take.until, notice.end + self.options.after)

    def close(self) -> None:
        self._finish(None)

    def _finish(self, video: str | None) -> None:
        with ExitStack() as stack:
            for event in [e for e, take in self._takes.items() if video in (None, take.video)]:
                stack.callback(self._takes.pop(event).finish)


class _Take:
    """A clip in the making. It gets its name only once it can be played."""

    def __init__(self, path: Path, video: str, began: float, until: float) -> None:
        self.video, self.until, self._began = video, until, began
        self._path, self._partial = path, path.with_suffix(".partial")
        self._recording = pdiff.Recording(self._partial)

    def add(self, time: float, picture: "VideoFrame") -> None:
        self._recording.add(picture, time - self._began)

    def finish(self) -> None:
        self._recording.close()
        self._partial.replace(self._path)
