"""Turning SIGINT and SIGTERM into a request to stop at the end of a step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pdiff.errors import TrainingError


class Interrupted(TrainingError):
    """Training was asked to stop, and saved a checkpoint first."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    requested = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    before = {number: signal.signal(number, lambda *_: requested.set()) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
