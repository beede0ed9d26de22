"""Messages and progress. They go to stderr, which leaves stdout to results."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from pdiff.urls import redacted, resembles_url

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 15
# What a terminal obeys: control codes other than tab and newline, and changes of direction.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With its control codes spelt out, so that a name can't command the terminal."""
    return _CONTROL.sub(lambda code: code[0].encode("unicode_escape").decode(), text)


class _Terminal(logging.Handler):
    """Writes to `sys.stderr` as it is at the time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # A terminal that has hung up must not stop the work.
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def show_messages() -> None:
    """Print pdiff's messages on stderr. Other programs configure the logger `pdiff` themselves."""
    root = logging.getLogger("pdiff")
    root.handlers, root.propagate = [_Terminal()], False
    root.setLevel(logging.INFO)


class _FilteredStream:
    """A text stream that changes whatever is written to it."""

    def __init__(self, stream: TextIO, change: Callable[[str], str]) -> None:
        self._stream, self._change = stream, change

    def write(self, text: str) -> int:
        self._stream.write(self._change(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def guard_output(arguments: Iterable[str]) -> None:
    """Keep the arguments' secrets off both streams, and control codes off stdout.

    Libraries quote arguments in their own errors, so this is done to the streams themselves.
    Progress bars need control codes on stderr, where each message is made `printable` instead.
    """
    safe_forms = {}
    for argument in arguments:
        value = re.sub(r"^--[\w-]+=", "", argument)
        is_address = resembles_url(value) and not os.path.exists(value)  # noqa: PTH110
        safe = printable(redacted(value) if is_address else value)
        if safe != value:
            for form in (value, str(Path(value))):
                safe_forms[form] = safe_forms[repr(form)[1:-1]] = safe

    def censored(text: str) -> str:
        for form in sorted(safe_forms, key=len, reverse=True):
            text = text.replace(form, safe_forms[form])
        return text

    sys.stdout = _FilteredStream(sys.stdout, lambda text: printable(censored(text)))
    sys.stderr = _FilteredStream(sys.stderr, censored)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """A length of time in the unit that suits it."""
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{max(seconds, 1):.0f} s"


@contextmanager
def progress(
    title: str, total: float | None, *, done: float = 0, shown: bool = True
) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar with the time left. Logs get occasional lines."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    hidden = not (shown and console.is_terminal)
    with Progress(
        *columns, console=console, disable=hidden, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(escape(printable(title)), total=total, completed=int(done))
        last_line = time.monotonic()

        def advance(amount: float) -> None:
            nonlocal last_line
            bar.advance(task, amount)
            if shown and hidden and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line, state = time.monotonic(), bar.tasks[0]
                left = f", {duration(state.time_remaining)} left" if state.time_remaining else ""
                share = f" of {total:,.0f}" if total else ""
                logger.info(f"{title}: {state.completed:,.0f}{share}{left}")

        yield advance
