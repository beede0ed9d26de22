"""Turning SIGINT and SIGTERM into a request to stop at the end of a step."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pdiff.errors import TrainingError

# Wrappers such as `timeout` deliver one Ctrl-C twice.
_SECONDS_OF_ECHO = 1


class Interrupted(TrainingError):
    """Training was asked to stop, and saved a checkpoint first."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """A step may take minutes, so a second Ctrl-C leaves at once."""
    requested, requested_at = threading.Event(), 0.0

    def request(number: int, _: object) -> None:
        nonlocal requested_at
        if not requested.is_set():
            requested_at = time.monotonic()
            requested.set()
            # Not `print`, which the signal may have interrupted. The reader may be gone too.
            with suppress(OSError):
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to leave without.\n")
        elif number == signal.SIGINT and time.monotonic() - requested_at > _SECONDS_OF_ECHO:
            raise KeyboardInterrupt

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    before = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
