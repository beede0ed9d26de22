"""CSV files: writing them for spreadsheets, and reading them as spreadsheets save them."""

import csv
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

from pdiff.errors import LabelError

_LINES_BEFORE_HEADER = 30
_SECONDS_BETWEEN_FLUSHES = 1
_MISSING = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none"})
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_QUANTITY = re.compile(r"\d[\d.,:]*\s*[a-z]{0,3}")
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
"""1,234 and 1.234, whose mark may be for thousands or for decimals."""

Row = dict[str, str]


@lru_cache(maxsize=256)
def as_text(name: str) -> str:
    """A name, after an apostrophe if a spreadsheet would otherwise run it as a formula."""
    return f"'{name}" if _FORMULA.match(name) else name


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


class Table:
    """The rows under a CSV file's header, which is the first line to hold one of `layouts`.

    Iterating gives each row as a mapping from column to cell. The methods that parse a cell name
    the current line in their errors. `spellings` has a pattern for each column's other names. With
    `header_optional`, a file may start with its numbers.
    """

    def __init__(
        self,
        path: Path,
        *layouts: Sequence[str],
        spellings: Mapping[str, str] | None = None,
        header_optional: bool = False,
    ) -> None:
        self.path = path
        self.line = 0
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                self._lines = file.readlines()
        except FileNotFoundError as error:
            raise LabelError(f"{path} does not exist.") from error
        except UnicodeDecodeError as error:
            raise LabelError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
        if header_optional and self._lines and re.fullmatch(r"\d[\d\s,.e+-]*", self._lines[0]):
            header = _Header(0, ",", list(layouts[0]))
        else:
            header = self._find_header(layouts, spellings or {})
        self.header_line, self._delimiter, self.columns = header
        for number, line in enumerate(self._lines[: self.header_line], 1):
            if number < self.header_line and self._is_row(line):
                self.line = number
                raise self.error(f"this row is above the header, which is line {self.header_line}")

    def _find_header(
        self, layouts: Sequence[Sequence[str]], spellings: Mapping[str, str]
    ) -> _Header:
        for number, line in enumerate(islice(self._lines, _LINES_BEFORE_HEADER), 1):
            for delimiter in ",;\t|":
                columns = _column_names(_cells(line, delimiter), spellings)
                for layout in layouts:
                    if all(columns.count(name) == 1 for name in layout):
                        return _Header(number, delimiter, columns)
        wanted = " or ".join(f"'{','.join(layout)}'" for layout in layouts[:2])
        raise LabelError(f"{self.path} needs a header row with the columns {wanted}, once each.")

    def _is_row(self, line: str) -> bool:
        """Whether a line holds data, as a title or a note doesn't."""
        cells = [cell.strip('" \r\n') for cell in line.split(self._delimiter)]
        return len(cells) > 2 and sum(bool(_QUANTITY.fullmatch(cell)) for cell in cells) >= 2

    def __iter__(self) -> Iterator[Row]:
        body = islice(self._lines, self.header_line, None)
        reader = csv.reader(body, delimiter=self._delimiter, skipinitialspace=True)
        width = len(self.columns)
        self.line = self.header_line + 1
        try:
            for cells in reader:
                last_line = self.header_line + reader.line_num
                if last_line > self.line:
                    self._require_no_rows(cells)
                if "".join(cells[width:]).strip():
                    raise self.error("it has more cells than the header. Quote any commas")
                if "".join(cells).strip():
                    yield dict(zip(self.columns, cells + [""] * (width - len(cells)), strict=False))
                self.line = last_line + 1
        except csv.Error as error:
            raise self.error(f"what follows is not CSV ({error})") from error

    def _require_no_rows(self, cells: Sequence[str]) -> None:
        """A note may run over several lines, but so does a cell whose quote was left open."""
        if any(self._is_row(line) for cell in cells for line in cell.splitlines()[1:]):
            raise self.error('a quote (") is left open, and would swallow the rows that follow')

    def error(self, problem: str) -> LabelError:
        return LabelError(f"{self.path}, line {self.line}: {problem}.")

    def name(self, row: Row, column: str = "video") -> str:
        """A cell as text, less the apostrophe that keeps a formula or a number from being one."""
        cell = row[column].strip()
        if not cell:
            raise self.error(f"{column} is empty")
        if cell[0] == "'" and (_FORMULA.match(cell, 1) or cell[1:2].isdecimal()):
            return cell[1:]
        return cell

    @cached_property
    def _thousands_mark(self) -> str:
        """A point where decimals follow a comma, as is usual in files with semicolons."""
        if self._delimiter == ";" and any(re.search(r"\d,\d", line) for line in self._lines):
            return "."
        return ","

    def parse(self, text: str, column: str) -> float:
        """A finite number, with a decimal point or comma."""
        if self._thousands_mark in text and _GROUPED.fullmatch(text):
            raise self.error(f"the mark in {column} '{text}' may be for thousands or decimals")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"{column} is '{text}', which is not a finite number")
        return value

    def optional_number(self, row: Row, column: str) -> float:
        """A cell as a finite number, or NaN if it is empty."""
        cell = row[column].strip()
        return math.nan if cell.lower() in _MISSING else self.parse(cell, column)

    def number(self, row: Row, column: str) -> float:
        if math.isnan(value := self.optional_number(row, column)):
            raise self.error(f"{column} is empty")
        return value

    def frame(self, row: Row, column: str) -> int:
        """A cell as a 0-based frame number."""
        cell = row[column].strip()
        if not cell.isdecimal() and _GROUPED.fullmatch(cell):
            raise self.error(f"{column} is '{cell}'. Write frame numbers without separators")
        value = self.number(row, column)
        if value < 0 or not value.is_integer():
            raise self.error(f"{column} is '{cell}', but frames are whole numbers from 0")
        return int(value)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # Longer than any header.
        return []


def _column_names(cells: Sequence[str], spellings: Mapping[str, str]) -> list[str]:
    """In snake case. Another spelling of a column counts only if its own name is absent."""
    names = [re.sub(r"[\s-]+", "_", cell.strip().strip("'").strip().lower()) for cell in cells]
    absent = {column: pattern for column, pattern in spellings.items() if column not in names}
    for place, name in enumerate(names):
        letters = re.sub(r"[\W_]", "", name)
        for column, pattern in absent.items():
            if re.fullmatch(pattern, letters):
                names[place] = column
    return names
