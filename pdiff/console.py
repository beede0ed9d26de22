"""Messages and progress. They go to stderr, which leaves stdout to results."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)


_SECONDS_BETWEEN_LINES = 15


class _Terminal(logging.Handler):
    """Writes to `sys.stderr` as it is at the time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def show_messages() -> None:
    """Print pdiff's messages on stderr. Other programs configure the logger `pdiff` themselves."""
    root = logging.getLogger("pdiff")
    root.handlers, root.propagate = [_Terminal()], False
    root.setLevel(logging.INFO)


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
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    hidden = not (shown and console.is_terminal)
    with Progress(
        *columns, console=console, disable=hidden, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=total, completed=int(done))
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
