"""The notices that each sink has yet to take and the events that have yet to end, kept on disk.

After a stop, a crash or a power cut, the next watch delivers the first and ends the second.
"""

import json
import logging
import sqlite3
import threading
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import TypeAdapter

from pdiff.console import counted
from pdiff.errors import PdiffError
from pdiff.files import locked
from pdiff.live.sinks import Notice

logger = logging.getLogger(__name__)

FILE = "outbox.sqlite"
_SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA wal_autocheckpoint = 64;
CREATE TABLE IF NOT EXISTS notices (sink TEXT, id TEXT, body TEXT, was_taken INTEGER DEFAULT 0);
CREATE INDEX IF NOT EXISTS by_event ON notices (sink, id);
"""


class Outbox:
    """Get one from `open_outbox`. Any thread may use it, and a failing disk stops nothing."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self.is_whole = True
        """False once something could not be saved."""
        self._is_closed = False
        try:
            self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._database.executescript(_SETUP)
        except sqlite3.Error as error:
            raise PdiffError(
                f"{path} can't be used: {error}. Delete it if it is damaged."
            ) from None

    def add(self, sink: str, notice: Notice) -> None:
        self._run("INSERT INTO notices VALUES (?, ?, ?, 0)", sink, notice.id, notice.to_json())

    def settle(self, sink: str, notice: Notice) -> None:
        """The sink has had its turn. A start is remembered until its end has had one too."""
        if notice.state == "end":
            self._run("DELETE FROM notices WHERE sink = ? AND id = ?", sink, notice.id)
        else:
            start = "SELECT min(rowid) FROM notices WHERE sink = ? AND id = ?"
            self._run(f"UPDATE notices SET was_taken = 1 WHERE rowid = ({start})", sink, notice.id)

    def unfinished(self, sink: str) -> list[tuple[Notice, bool]]:
        """In order, each with whether the sink has taken it."""
        rows = self._run("SELECT body, was_taken FROM notices WHERE sink = ? ORDER BY rowid", sink)
        notices = TypeAdapter(Notice)
        return [(notices.validate_python(json.loads(body)), bool(taken)) for body, taken in rows]

    def forget(self, sink: str) -> None:
        self._run("DELETE FROM notices WHERE sink = ?", sink)

    def keep_only(self, sinks: Collection[str]) -> None:
        for sink, count in self._run("SELECT sink, count(*) FROM notices GROUP BY sink"):
            if sink not in sinks:
                logger.warning(f"the sink '{sink}' is gone, with {counted(count, 'notice')}.")
                self.forget(sink)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True  # An abandoned sink's thread may still be running.
            self._database.close()

    def _run(self, statement: str, *values: str) -> list[tuple]:
        with self._lock:
            try:
                return (
                    [] if self._is_closed else self._database.execute(statement, values).fetchall()
                )
            except sqlite3.Error as error:
                if self.is_whole:
                    logger.error(f"{self._path}: {error}. A restart may now lose notices.")
                self.is_whole = False
                return []


@contextmanager
def open_outbox(folder: Path, sinks: Collection[str]) -> Iterator[Outbox]:
    """For these sinks, in a folder that no other watch may use meanwhile."""
    with locked(folder), closing(Outbox(folder / FILE)) as outbox:
        outbox.keep_only(sinks)
        yield outbox
