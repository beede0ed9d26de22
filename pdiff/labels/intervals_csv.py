"""The label file that people write: a CSV with a row for each interval."""

import re
import unicodedata
from pathlib import Path

from pdiff.labels.annotations import Annotation, Intervals, Periods
from pdiff.labels.matching import NamedLabels
from pdiff.tables import Row, Table

_FRAME_COLUMNS = ("first_frame", "last_frame")
_TIME_COLUMNS = {
    ("start", "end"): 1,
    ("start_ms", "end_ms"): 0.001,
    ("start_min", "end_min"): 60,
}
"""Each pair of columns, and its unit in seconds."""

_START = r"(start|begin|beginning|from|onset)"
_END = r"(end|stop|finish|to|until)"
_SECONDS = r"(s|secs?|seconds?)"
_MILLISECONDS = r"(ms|msecs?|millis|milliseconds?)"
_MINUTES = r"(m|mins?|minutes?)"
_TIME = r"(t|time|timestamp)?"
_FRAME = r"frames?(no|number|index|idx|id)?"
_SPELLINGS = {
    "video": r"(video|clip|file|recording)(file)?(name|path|id)?",
    "first_frame": rf"({_START}|first)(in)?{_FRAME}|{_FRAME}({_START}|first)",
    "last_frame": rf"({_END}|last)(in)?{_FRAME}|{_FRAME}({_END}|last)",
    "start": rf"{_TIME}{_START}{_TIME}(in)?({_SECONDS}|h*m+ss)?",
    "end": rf"{_TIME}{_END}{_TIME}(in)?({_SECONDS}|h*m+ss)?",
    "start_ms": rf"{_TIME}{_START}{_TIME}(in)?{_MILLISECONDS}",
    "end_ms": rf"{_TIME}{_END}{_TIME}(in)?{_MILLISECONDS}",
    "start_min": rf"{_TIME}{_START}{_TIME}(in)?{_MINUTES}",
    "end_min": rf"{_TIME}{_END}{_TIME}(in)?{_MINUTES}",
}
"""How people head each column, once all but letters and digits are removed."""

_NUMBER = r"\d+(?:[.,]\d+)?"
_CLOCK = re.compile(r"(?:(?P<h>\d+):(?=[0-5]?\d:))?(?P<m>\d+):(?P<s>[0-5]\d(?:[.,]\d+)?)")
_WITH_UNITS = re.compile(
    rf"""(?:(?P<h>{_NUMBER}) \s* (h|hrs?|hours?) \s*)?
    (?:(?P<m>{_NUMBER}) \s* {_MINUTES} \s*)?
    (?:(?P<s>{_NUMBER}) \s* {_SECONDS} \s*)?
    (?:(?P<ms>{_NUMBER}) \s* {_MILLISECONDS})?""",
    re.IGNORECASE | re.VERBOSE,
)
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}

_FLAG_COLUMN = re.compile(r"(is_?)?(anomaly|anomalous|abnormal|incident)\??|label|gt|ground_truth")
_NORMAL_FLAG_COLUMN = re.compile(r"(is_?)?normal\??")
_CLASS_COLUMN = re.compile(r"((event|anomaly)_)?(class|type|category|kind|label|event|verdict)")
_YES = re.compile(r"1([.,]0+)?|y|yes|true|x")
_NO = re.compile(r"0([.,]0+)?|n|no|false")
_NORMAL = re.compile(
    r"normal|negative|benign|ok|none|nothing|background|false[ _-](alarm|positive)"
    r"|(no|not|non|not an)[ _-]?(anomaly|anomalous|abnormal|incident|event)"
)


def read_interval_csv(path: Path) -> NamedLabels:
    layouts = [("video", *pair) for pair in (_FRAME_COLUMNS, *_TIME_COLUMNS)]
    table = Table(path, *layouts, spellings=_SPELLINGS)
    return NamedLabels(path, [(table.name(row), _annotation(table, row)) for row in table])


def _annotation(table: Table, row: Row) -> Annotation:
    interval = _interval(table, row)
    anomalous = _is_anomalous(table, row)
    if interval is None and anomalous:
        raise table.error("it marks an anomaly, but gives no start and end")
    if interval is None or anomalous is False:
        return Intervals()
    return interval


def _interval(table: Table, row: Row) -> Annotation | None:
    """In frames if the row gives them, or else in time. None if it gives neither."""
    for pair in (_FRAME_COLUMNS, *_TIME_COLUMNS):
        if not any(row.get(column, "").strip() for column in pair):
            continue
        if not all(column in row for column in pair):
            continue
        interval: Annotation
        if pair == _FRAME_COLUMNS:
            first, last = (table.frame(row, column) for column in pair)
            interval, in_order = Intervals([(first, last)]), first <= last
        else:
            start, end = (_seconds(table, row, column, _TIME_COLUMNS[pair]) for column in pair)
            interval, in_order = Periods([(start, end)]), 0 <= start <= end
        if not in_order:
            raise table.error(f"it runs from {row[pair[0]]} to {row[pair[1]]}")
        return interval
    for column in _SPELLINGS:
        if column != "video" and row.get(column, "").strip():
            raise table.error(f"it gives {column}, and no column has the interval's other end")
    return None


def _seconds(table: Table, row: Row, column: str, unit: float) -> float:
    """From a number of the column's units, `m:ss`, `h:mm:ss`, or the like of `1m 30s`."""
    cell = unicodedata.normalize("NFKC", row[column]).strip()
    spelled = _CLOCK.fullmatch(cell) or _WITH_UNITS.fullmatch(cell)
    if cell and spelled:
        parts = {name: text for name, text in spelled.groupdict().items() if text}
        if spelled.re is _CLOCK:  # A comma there can only mark decimals.
            parts["s"] = parts["s"].replace(",", ".")
        return sum(_SECONDS_IN[name] * table.parse(text, column) for name, text in parts.items())
    if ":" in cell:
        raise table.error(f"{column} is '{cell}'. Write the time into the video as m:ss or h:mm:ss")
    return unit * table.number({column: cell}, column)


def _is_anomalous(table: Table, row: Row) -> bool | None:
    """What the row's other columns say of it, if anything."""
    verdicts = {_verdict(table, column, cell.strip().casefold()) for column, cell in row.items()}
    if {True, False} <= verdicts:
        raise table.error("one column calls it normal, and another anomalous")
    verdicts.discard(None)
    return verdicts.pop() if verdicts else None


def _verdict(table: Table, column: str, cell: str) -> bool | None:
    if not cell or column in _SPELLINGS:
        return None
    says_normal = _NORMAL.fullmatch(cell) or re.match(r"normal[\s_-]", cell)
    if _NORMAL_FLAG_COLUMN.fullmatch(column):
        return not (says_normal or _YES.fullmatch(cell))
    if _FLAG_COLUMN.fullmatch(column):
        return not (says_normal or _NO.fullmatch(cell))
    is_class = _CLASS_COLUMN.fullmatch(column)
    if is_class and says_normal:
        return False
    # Class 0 may be the first kind of anomaly, and it may be the weather that is normal.
    if cell == "normal" or (is_class and _NO.fullmatch(cell)):
        raise table.error(
            f"{column or 'a cell'} is '{cell}', which may mean that the interval is normal. If so, "
            "name that column 'label'. If not, remove the column"
        )
    return None
