"""The threads that keep sinks from holding scoring up, and the notices that wait for them."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from av import VideoFrame

from pdiff.console import counted
from pdiff.errors import reason_for
from pdiff.live.outbox import Outbox
from pdiff.live.sinks import Notice, Sink

logger = logging.getLogger(__name__)

_MOST_PICTURES = 256
_MOST_NOTICES = 10_000
_MOST_NOTICES_WITH_PICTURES = 200
_SECONDS_BEFORE_COMPLAINING = 2
_SECONDS_FOR_FILES = 2
_KILLED = "Watching was cut short, so its true end is not known."
_DISCONNECTED = "The camera no longer has this sink, so its true end is not known."


class _Delivery(NamedTuple):
    notice: Notice
    done: threading.Event
    after: Sequence[threading.Event] = ()
    """Other sinks' deliveries, which write the files that the notice names."""
    deadline: float = 0.0
    """When to stop waiting for those, on the monotonic clock."""


class _Picture(NamedTuple):
    video: str
    seconds: float
    picture: VideoFrame


class _Source(NamedTuple):
    video: str
    delay: float | None
    """None when it is removed."""


class SinkWorker:
    """A sink, its thread and its backlog, which is bounded: what doesn't fit is counted.

    With an `outbox`, it begins with what an earlier watch left undelivered or unended.
    """

    def __init__(self, sink: Sink, name: str | None = None, outbox: Outbox | None = None) -> None:
        self.sink, self.name = sink, name or sink.name
        self.waiting = 0
        """Notices in the backlog."""
        self.progressed_at = time.monotonic()
        """When the sink last finished with something, on the monotonic clock."""
        self._outbox = outbox
        self._backlog: deque[_Delivery | _Picture | _Source] = deque()
        self._unended: dict[str, Notice] = {}
        self._changed = threading.Condition()
        self._closing = self._abandoned = False
        self._pictures = self._failed = self._overflowed = self._missed_pictures = 0

        # Only the thread uses these. They are what a sink that takes this one's place must learn.
        self._serving = sink
        self._sources: dict[str, float] = {}
        self._announced: dict[str, Notice] = {}
        self._last_error = ""

        for notice, was_taken in outbox.unfinished(self.name) if outbox else ():
            _track(self._unended, notice)
            if not was_taken:
                self._put(_Delivery(notice, threading.Event()))
        for start in list(self._unended.values()):
            self.send(replace(start.cut_short(_KILLED), clip=None))  # Its clip was never finished.
        self.thread = threading.Thread(target=self._run, name=f"pdiff-{sink.name}", daemon=True)
        self.thread.start()

    @property
    def busy(self) -> bool:
        """Whether a recording, which can wait, should wait for this sink."""
        return self._pictures > _MOST_PICTURES // 4 or self.waiting > _MOST_NOTICES // 2

    @property
    def missed(self) -> int:
        """How many notices the sink has failed to take, or had no room for."""
        return self._failed + self._overflowed

    def annotate(self, notice: Notice) -> Notice:
        try:
            return self.sink.annotate(notice)
        except Exception as error:
            logger.warning(f"the sink '{self.name}' failed: {reason_for(error)}")
            return notice

    def send(self, notice: Notice, after: Sequence[threading.Event] = ()) -> threading.Event:
        """Give an event that is set once the sink has had it. It waits briefly for `after`."""
        done = threading.Event()
        # There is always room for the end of a start that was taken, and never for another's.
        has_room = self.waiting < _MOST_NOTICES
        if not (has_room if notice.state == "start" else notice.id in self._unended):
            if not self._overflowed:
                logger.warning(f"the sink '{self.name}' is full, and is missing notices.")
            self._overflowed += 1
            done.set()
            return done
        if not self.sink.picture_side or self.waiting > _MOST_NOTICES_WITH_PICTURES:
            notice = replace(notice, picture=None)
        _track(self._unended, notice)
        if self._outbox:
            self._outbox.add(self.name, notice)
        self._put(_Delivery(notice, done, after, time.monotonic() + _SECONDS_FOR_FILES))
        return done

    def see(self, video: str, seconds: float, picture: VideoFrame) -> None:
        if not self.sink.picture_side or type(self.sink).see is Sink.see:
            return
        if self._pictures < _MOST_PICTURES:
            self._put(_Picture(video, seconds, picture))
        else:
            self._missed_pictures += 1

    def add_source(self, video: str, delay: float) -> None:
        self._put(_Source(video, delay))

    def remove_source(self, video: str) -> None:
        for start in [notice for notice in self._unended.values() if notice.video == video]:
            self.send(start.cut_short(_DISCONNECTED))
        self._put(_Source(video, None))

    def replace(self, sink: Sink) -> None:
        """Close the sink, and give this one its backlog, its sources and its open events."""
        with self._changed:
            if sink is not self.sink:
                self.sink.is_abandoned, self.sink = True, sink
                self._changed.notify()

    def close(self) -> None:
        """Have the thread close the sink and end, once the backlog is empty."""
        with self._changed:
            self._closing = True
            self.progressed_at = time.monotonic()
            self._changed.notify()

    def abandon(self, *, is_for_good: bool = False) -> int:
        """Leave what is still in the backlog, and give how many notices the sink will never get."""
        self._abandoned = True
        if self.thread.is_alive():
            self.sink.is_abandoned = True
        if self._missed_pictures:
            frames = counted(self._missed_pictures, "frame")
            logger.warning(f"the sink '{self.name}' fell behind, and missed {frames}.")
        undelivered = self.waiting + self.missed
        if self._outbox and is_for_good:
            self._outbox.forget(self.name)
        elif self._outbox and self._outbox.is_whole and self.waiting:
            undelivered = self.missed
            notices = counted(self.waiting, "notice")
            logger.warning(f"the sink '{self.name}' will get {notices} when watching starts again.")
        if undelivered:
            logger.error(f"the sink '{self.name}' missed {counted(undelivered, 'notice')}.")
        return undelivered

    def _put(self, item: _Delivery | _Picture | _Source) -> None:
        with self._changed:
            if not self._backlog:
                self.progressed_at = time.monotonic()
            self._backlog.append(item)
            self._count(item, 1)
            self._changed.notify()

    def _count(self, item: _Delivery | _Picture | _Source, step: int) -> None:
        if isinstance(item, _Delivery):
            self.waiting += step
        elif isinstance(item, _Picture):
            self._pictures += step

    def _run(self) -> None:
        while not self._abandoned:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._backlog or self._closing or self._serving is not self.sink
                )
            if self._serving is not self.sink:
                self._hand_over()
            elif not self._backlog:
                break
            elif self._serve(self._backlog[0]):
                with self._changed:
                    self._count(self._backlog.popleft(), -1)
                    self.progressed_at = time.monotonic()
        self._attempt(self._serving.close)

    def _serve(self, item: _Delivery | _Picture | _Source) -> bool:
        """False if the sink was abandoned before it took the item."""
        sink = self._serving
        if isinstance(item, _Picture):
            self._attempt(partial(sink.see, *item), always_report=False)
        elif isinstance(item, _Delivery):
            return self._deliver(item)
        elif item.delay is None:
            self._sources.pop(item.video, None)
            self._attempt(partial(sink.remove_source, item.video))
        else:
            self._sources[item.video] = item.delay
            self._attempt(partial(sink.add_source, item.video, item.delay))
        return True

    def _deliver(self, delivery: _Delivery) -> bool:
        for other in delivery.after:
            other.wait(max(delivery.deadline - time.monotonic(), 0))
        if not self._attempt(partial(self._serving.send, delivery.notice)):
            if self._serving.is_abandoned:
                return False
            self._failed += 1
        _track(self._announced, delivery.notice)
        if self._outbox:
            self._outbox.settle(self.name, delivery.notice)
        delivery.done.set()
        return True

    def _hand_over(self) -> None:
        self._attempt(self._serving.close)
        self._serving = sink = self.sink
        for video, delay in self._sources.items():
            self._attempt(partial(sink.add_source, video, delay))
        for start in self._announced.values():
            self._attempt(partial(sink.send, start))

    def _attempt(self, call: Callable[[], None], *, always_report: bool = True) -> bool:
        try:
            call()
        except (Exception, SystemExit) as error:
            reason = reason_for(error)
            if not self._serving.is_abandoned and (always_report or reason != self._last_error):
                logger.warning(f"the sink '{self.name}' failed: {reason}")
            self._last_error = reason
            return False
        return True


def _track(unended: dict[str, Notice], notice: Notice) -> None:
    if notice.state == "start":
        unended[notice.id] = notice
    else:
        unended.pop(notice.id, None)


def drain(workers: Sequence[SinkWorker], patience: Callable[[], float]) -> int:
    """Close the sinks, and give the number of notices that they will never get.

    Each is waited for until it is done, or has made no progress for `patience()` seconds.
    """
    for worker in workers:
        worker.close()
    for worker in workers:
        worker.thread.join(min(_SECONDS_BEFORE_COMPLAINING, patience()))
        if worker.waiting:
            notices = counted(worker.waiting, "notice")
            logger.info(f"Waiting for the sink '{worker.name}' to take {notices}.")
        while worker.thread.is_alive() and time.monotonic() - worker.progressed_at < patience():
            worker.thread.join(0.1)
    return sum(worker.abandon() for worker in workers)
