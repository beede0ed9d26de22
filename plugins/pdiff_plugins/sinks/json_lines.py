"""Notices as lines of JSON."""

from pathlib import Path

import pdiff


class JsonLines(pdiff.Sink):
    """Writes each notice as a line of JSON, to standard output or to the end of a file."""

    class Options(pdiff.Options):
        path: Path | None = None
        """The file. It is opened for each line, so it can be rotated."""

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        if path := self.options.path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()  # Fail now, and not at the first alarm.

    def send(self, notice: pdiff.Notice) -> None:
        if self.options.path is None:
            print(notice.to_json(), flush=True)
            return
        with self.options.path.open("a", encoding="utf-8") as file:
            print(notice.to_json(), file=file)
