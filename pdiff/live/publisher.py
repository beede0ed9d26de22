"""Turning one source's events and faults into notices, with their times and marked pictures."""

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

import numpy as np
from av import VideoFrame

from pdiff.inference.events import Change
from pdiff.inference.stream import FrameScore
from pdiff.live.delivery import SinkWorker
from pdiff.live.sinks import Fault, Notice, timestamp
from pdiff.report.excerpts import marked_jpeg
from pdiff.results import Event
from pdiff.video.preprocess import to_rgb
from pdiff.video.recordings import time_of_day

TimeOfDay = Callable[[str, float], datetime | None]
"""The date and time at so many seconds into a video, if they are known."""


class EventPublisher:
    """Sends one source's notices to its sinks. Every start that a sink gets is given its end."""

    def __init__(self, video: str, clock: TimeOfDay) -> None:
        self.open: dict[str, Notice] = {}
        """The starts that have yet to end, by id. It is replaced, so any thread may read it."""
        self._clock = clock
        self._workers: Sequence[SinkWorker] = ()
        self._pieces = [(video, 0.0)]
        self._ids: dict[int, str] = {}
        self._faults: dict[Fault, tuple[Notice, float]] = {}

    def connect(self, workers: Sequence[SinkWorker], videos: Sequence[str], delay: float) -> None:
        """Send to these sinks from now on. A new one first hears of the events that are open."""
        before, self._workers = self._workers, workers
        for video in videos:
            for worker in before:
                if worker not in workers:
                    worker.remove_source(video)
            for worker in workers:
                worker.add_source(video, delay)
        for start in self.open.values():
            _send(start, [worker for worker in workers if worker not in before])

    def enter(self, video: str, offset: float) -> None:
        """A recording goes on in this piece, from so many seconds in."""
        self._pieces = [*self._pieces[-1:], (video, offset)]

    def event(
        self,
        change: Change,
        zones: tuple[str, ...] = (),
        picture: bytes | None = None,
        size: tuple[int, int] | None = None,
    ) -> None:
        """Publish what the stream has found."""
        event = change.event
        fields: dict[str, Any] = asdict(event) | {"zones": zones or None, "picture": picture}
        fields["size"] = size
        if change.kind == "start":
            fields["id"] = self._ids[change.key] = _new_id(event.video)
            fields["began"] = time_of_day(self._clock(event.video, event.start), 0)
            fields |= {"end": None, "last_frame": None, "track": None}
        else:
            start = self.open[self._ids.pop(change.key)]
            fields |= {"id": start.id, "began": start.began}
        self._publish(Notice(state=change.kind, at=timestamp(), **fields))

    def has(self, kind: Fault) -> bool:
        return kind in self._faults

    def start(self, kind: Fault, since: float, reason: str) -> None:
        """Announce a fault, unless it is open already."""
        if self.has(kind):
            return
        video, offset = self._pieces[-1] if since >= self._pieces[-1][1] else self._pieces[0]
        start = round(since - offset, 3)
        notice = Notice(kind, "start", _new_id(video), timestamp(), video, start, reason=reason)
        notice = replace(notice, began=time_of_day(self._clock(video, start), 0))
        self._faults[kind] = notice, offset
        self._publish(notice)

    def end(self, kind: Fault, time: float, reason: str | None = None) -> None:
        """End a fault, if it is open. `reason` is for one that ends with no recovery."""
        if not self.has(kind):
            return
        notice, offset = self._faults.pop(kind)
        end = max(round(time - offset, 3), notice.start)
        self._publish(replace(notice, state="end", at=timestamp(), end=end, reason=reason))

    def _publish(self, notice: Notice) -> None:
        if notice.state == "start":
            self.open = self.open | {notice.id: notice}
        else:
            self.open = {key: start for key, start in self.open.items() if key != notice.id}
        _send(notice, self._workers)


def _send(notice: Notice, workers: Sequence[SinkWorker]) -> None:
    """The sinks that write the notice's files go first, so that the others find them there."""
    writers = []
    for worker in workers:
        if (annotated := worker.annotate(notice)) is not notice:
            notice = annotated
            writers.append(worker)
    written = [worker.send(notice) for worker in writers]
    for worker in workers:
        if worker not in writers:
            worker.send(notice, written)


def _new_id(video: str) -> str:
    name = "-".join(re.findall(r"[A-Za-z0-9]+", video.rpartition("://")[2]))[-40:]
    return f"{datetime.now():%Y%m%d-%H%M%S}-{name}-{secrets.token_hex(4)}"


class PeakPictures:
    """Holds on to the picture at each ongoing event's peak."""

    def __init__(self) -> None:
        self._count = 0
        self._firsts: dict[str, int] = {}  # The count at each video's first frame.
        self._pictures: dict[int, tuple[str, float, VideoFrame]] = {}

    def add(self, result: FrameScore, picture: VideoFrame | None) -> None:
        self._firsts.setdefault(result.video, self._count - result.frame)
        if picture is not None:
            self._pictures[self._count] = result.video, result.time, picture
        self._count += 1

    def keep_only(self, events: Iterable[Event]) -> None:
        """And the latest, which the frames that repeat its score stand for."""
        kept = {max(self._pictures, default=-1), *map(self._peak_of, events)}
        self._pictures = {count: p for count, p in self._pictures.items() if count in kept}

    def marked(self, event: Event, size: tuple[int, int], clock: TimeOfDay) -> bytes | None:
        """A JPEG with the event's box, the source's name and the time."""
        if (count := self._peak_of(event)) < 0:
            return None
        video, seconds, picture = self._pictures[count]
        moment = clock(video, seconds)
        when = f"{moment:%Y-%m-%d %H:%M:%S %Z}" if moment else f"{seconds:.1f} s"
        box = event.box and tuple(np.divide(event.box, size * 2))
        name = f"{video}  " if video.isascii() else ""  # The font has no other letters.
        return marked_jpeg(to_rgb(picture)[..., ::-1], box, f"{name}{when}".strip())

    def _peak_of(self, event: Event) -> int:
        peak = self._firsts.get(event.video, 0) + (event.peak_frame or 0)
        return max((count for count in self._pictures if count <= peak), default=-1)
