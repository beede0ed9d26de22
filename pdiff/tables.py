"""CSV files: writing them for spreadsheets, and reading them as spreadsheets save them."""

import csv
import math
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

from pdiff.errors import LabelError

_LINES_BEFORE_HEADER = 30
_SECONDS_BETWEEN_FLUSHES = 1
_MISSING = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none"})
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value;
# and what reading would strip.
_NOT_TEXT = re.compile(
    r"""[=+\-@'\s].* | .*\s | [\d\s.,:/%$()-]+ (e[+-]?\d+ | [ap]m)? | true | false
    | [\d\s/-]* (jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]* [\s/-]* \d[\d\s,/-]*""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


@lru_cache(maxsize=256)
def as_text(name: str) -> str:
    """A name with the leading apostrophe that keeps it text in a spreadsheet, if it needs one."""
    return f"'{name}" if _NOT_TEXT.fullmatch(name) else name


class TableWriter:
    """Writes rows as they come, so that a run that is stopped keeps what it had done."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
        self._writer = csv.writer(self._file, lineterminator="\n")
        self._writer.writerow(map(as_text, columns))
        self.flush()

    def _write_row(self, video: str, cells: Iterable[object]) -> None:
        self._writer.writerow((as_text(video), *cells))
        if time.monotonic() - self._flushed > _SECONDS_BETWEEN_FLUSHES:
            self.flush()

    def flush(self) -> None:
        self._file.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]
    layout: Sequence[str]


class Table:
    """The rows under a CSV file's header, which is the first line to hold one of `layouts`.

    Iterating gives each row as a mapping from column to cell. The methods that parse a cell name
    the current line in their errors. With `header_optional`, a file may start with its numbers.
    """

    def __init__(self, path: Path, *layouts: Sequence[str], header_optional: bool = False) -> None:
        self.path = path
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                self._lines = file.readlines()
        except FileNotFoundError as error:
            raise LabelError(f"{path} does not exist.") from error
        except UnicodeDecodeError as error:
            raise LabelError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
        self.line = 0
        if header_optional and self._lines and re.fullmatch(r"\d[\d\s,.e+-]*", self._lines[0]):
            header = _Header(0, ",", list(layouts[0]), layouts[0])
        else:
            header = self._find_header(layouts)
        self._header_line, self._delimiter, self.columns, self.layout = header

    def _find_header(self, layouts: Sequence[Sequence[str]]) -> _Header:
        for number, line in enumerate(islice(self._lines, _LINES_BEFORE_HEADER), 1):
            for delimiter in ",;\t|":
                columns = [_column_name(cell) for cell in line.split(delimiter)]
                for layout in layouts:
                    if all(columns.count(name) == 1 for name in layout):
                        return _Header(number, delimiter, columns, layout)
        wanted = " or ".join(f"'{','.join(layout)}'" for layout in layouts)
        raise LabelError(f"{self.path} needs a header row with the columns {wanted}, once each.")

    def __iter__(self) -> Iterator[dict[str, str]]:
        body = islice(self._lines, self._header_line, None)
        reader = csv.reader(body, delimiter=self._delimiter, skipinitialspace=True)
        width = len(self.columns)
        try:
            for cells in reader:
                self.line = self._header_line + reader.line_num
                if not "".join(cells).strip():
                    continue
                if "".join(cells[width:]).strip():
                    raise self.error("it has more cells than the header. Quote any commas")
                yield dict(zip(self.columns, cells + [""] * (width - len(cells)), strict=False))
        except csv.Error as error:
            raise self.error(f"what follows is not CSV ({error})") from error

    def error(self, problem: str) -> LabelError:
        return LabelError(f"{self.path}, line {self.line}: {problem}.")

    def name(self, row: dict[str, str], column: str = "video") -> str:
        """A cell as text, with `as_text` undone."""
        cell = row[column]
        if not cell.strip():
            raise self.error(f"{column} is empty")
        return cell[1:] if cell.startswith("'") else cell.strip()

    def optional_number(self, row: dict[str, str], column: str) -> float:
        """A cell as a finite number, or NaN if it is empty."""
        cell = row[column].strip()
        if cell.lower() in _MISSING:
            return math.nan
        if "," in cell and self._delimiter != ";" and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
            raise self.error(f"the comma in {column} '{cell}' may mark thousands or decimals")
        try:
            if math.isfinite(value := float(cell.replace(",", "."))):
                return value
        except ValueError:
            pass
        raise self.error(f"{column} is '{cell}', which is not a finite number")

    def number(self, row: dict[str, str], column: str) -> float:
        if math.isnan(value := self.optional_number(row, column)):
            raise self.error(f"{column} is empty")
        return value

    def frame(self, row: dict[str, str], column: str) -> int:
        """A cell as a 0-based frame number."""
        cell = row[column].strip()
        if not cell.isdecimal() and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
            raise self.error(f"{column} is '{cell}'. Write frame numbers without separators")
        value = self.number(row, column)
        if value < 0 or not value.is_integer():
            raise self.error(f"{column} is '{cell}', but frames are whole numbers from 0")
        return int(value)


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip("\"'").strip().lower())
