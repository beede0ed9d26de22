"""pdiff's own label format: a CSV of intervals, in frames or in time."""

import re
from pathlib import Path

from pdiff.labels.annotations import Annotation, Intervals, Periods
from pdiff.labels.matching import NamedLabels
from pdiff.tables import Table

_IN_FRAMES = ("video", "first_frame", "last_frame")
_IN_TIME = ("video", "start", "end")
_CLOCK = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)")


def read_interval_csv(path: Path) -> NamedLabels:
    table = Table(path, _IN_FRAMES, _IN_TIME)
    return NamedLabels(path, [(table.name(row), _interval(table, row)) for row in table])


def _interval(table: Table, row: dict[str, str]) -> Annotation:
    _, opening, closing = table.layout
    if not (row[opening] + row[closing]).strip():
        return Intervals()
    in_frames = table.layout == _IN_FRAMES
    start, end = (
        table.frame(row, column) if in_frames else _seconds(table, row, column)
        for column in (opening, closing)
    )
    if not 0 <= start <= end:
        raise table.error(f"it runs from {row[opening]} to {row[closing]}")
    return Intervals([(int(start), int(end))]) if in_frames else Periods([(start, end)])


def _seconds(table: Table, row: dict[str, str], column: str) -> float:
    """From seconds, m:ss or h:mm:ss."""
    if clock := _CLOCK.fullmatch(row[column].strip()):
        hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups("0"))
        return 3600 * hours + 60 * minutes + seconds
    return table.number(row, column)
