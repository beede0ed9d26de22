"""Where a source's thread leaves frames for the scoring thread."""

import threading
import time
from collections import deque
from typing import NamedTuple

from av import VideoFrame

from pdiff.footage import Frame

_MOST_WORKING_FRAMES = 128


class Arrival(NamedTuple):
    frame: Frame
    size: tuple[int, int]
    """The source's width and height."""
    picture: VideoFrame | None = None
    """A copy for the sinks, if any wants one."""


class Break(NamedTuple):
    """The frames have stopped."""

    time: float
    reason: str | None = None
    """None at a recording's end."""
    final: bool = False


class Inbox:
    """A source waits when this is full. Live frames are dropped once they have waited too long."""

    def __init__(self) -> None:
        self.max_lag: float | None = None
        """None for a recording, whose frames are never dropped."""
        self.dropped = 0
        self.closed = threading.Event()
        self._items: deque[tuple[float, Arrival | Break]] = deque()
        self._working = 0
        self._gap = False
        self._room = threading.Condition()

    def __len__(self) -> int:
        return len(self._items)

    @property
    def backed_up(self) -> bool:
        return self._working > _MOST_WORKING_FRAMES // 8

    def put(self, item: Arrival | Break) -> None:
        with self._room:
            self._drop_stale()
            while self._working >= _MOST_WORKING_FRAMES and not self.closed.is_set():
                self._room.wait(0.2)
                self._drop_stale()
            self._items.append((time.monotonic(), item))
            self._working += _is_working(item)

    def count_dropped(self) -> None:
        """For a frame that its source passed over."""
        with self._room:
            self.dropped += 1

    def take(self, most: int) -> list[Arrival | Break]:
        """What has come, up to so many working frames. The first after a drop is marked fresh."""
        taken: list[Arrival | Break] = []
        with self._room:
            self._drop_stale()
            while self._items and most:
                _, item = self._items.popleft()
                if isinstance(item, Arrival) and _is_working(item):
                    if self._gap:
                        item = item._replace(frame=afresh(item.frame))
                    self._gap, self._working, most = False, self._working - 1, most - 1
                taken.append(item)
            self._room.notify()
        return taken

    def _drop_stale(self) -> None:
        if self.max_lag is None:
            return
        oldest, breaks = time.monotonic() - self.max_lag, []
        while self._items and self._items[0][0] < oldest:
            when, item = self._items.popleft()
            if isinstance(item, Break):
                breaks.append((when, item))
                continue
            self.dropped += 1
            self._working -= _is_working(item)
            self._gap |= _is_working(item)
        self._items.extendleft(reversed(breaks))


def afresh(frame: Frame) -> Frame:
    """Marked so that it is not compared with the frames before it."""
    return frame._replace(fresh=True, elapsed=1.0)


def _is_working(item: Arrival | Break) -> bool:
    return isinstance(item, Arrival) and item.frame.pixels is not None
