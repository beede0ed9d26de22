"""Running a sink on its own thread, so that it can't hold scoring up."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from av import VideoFrame

from pdiff.console import say
from pdiff.errors import PdiffError
from pdiff.live.sink import Notice, Sink

_MOST_PICTURES = 256
_MOST_NOTICES = 10_000


class Outlet:
    """A sink and its backlog, which is bounded: what doesn't fit is counted and left out."""

    def __init__(self, sink: Sink, stop: Callable[[], None]) -> None:
        self.sink, self._stop = sink, stop
        self._backlog: deque[tuple[Callable[[], None], bool]] = deque()
        self._changed = threading.Condition()
        self._closing = self._abandoned = False
        self._notices = self._missed_notices = self._missed_pictures = 0
        self._last_error = ""
        self._thread = threading.Thread(target=self._run, name=f"pdiff-{sink.name}", daemon=True)
        self._thread.start()

    def send(self, notice: Notice) -> None:
        with self._changed:
            if self._notices >= _MOST_NOTICES:
                self._missed_notices += 1
                return
            self._notices += 1
            self._backlog.append((partial(self.sink.send, notice), True))
            self._changed.notify_all()

    def see(self, video: str, seconds: float, picture: VideoFrame) -> None:
        with self._changed:
            if self._pictures() >= _MOST_PICTURES:
                self._missed_pictures += 1
                return
            self._backlog.append((partial(self.sink.see, video, seconds, picture), False))
            self._changed.notify_all()

    @property
    def busy(self) -> bool:
        """Whether a recording, which can wait, should wait for this sink."""
        return self._pictures() > _MOST_PICTURES // 4

    def close(self, deadline: float) -> None:
        """Let the sink catch up until a time on the monotonic clock, and say what it missed."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(max(deadline - time.monotonic(), 1))
        self._abandoned = True
        missed = {"notices": self._missed_notices + self._notices, "frames": self._missed_pictures}
        for what, count in missed.items():
            if count:
                say(f"Warning: the sink '{self.sink.name}' fell behind. Missed {what}: {count:,}.")

    def _pictures(self) -> int:
        return len(self._backlog) - self._notices

    def _run(self) -> None:
        while not self._abandoned:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._closing)
                if not self._backlog:
                    break
            call, is_notice = self._backlog[0]
            self._attempt(call, always_report=is_notice)
            with self._changed:
                self._backlog.popleft()
                self._notices -= is_notice
        self._attempt(self.sink.close, always_report=True)

    def _attempt(self, call: Callable[[], None], *, always_report: bool) -> None:
        try:
            call()
        except BrokenPipeError:  # Whoever read our output has gone, as `head` does.
            self._stop()
        except Exception as error:
            reason = str(error) if isinstance(error, PdiffError | OSError) else repr(error)
            if always_report or reason != self._last_error:
                say(f"Warning: the sink '{self.sink.name}' failed: {reason}")
            self._last_error = reason
