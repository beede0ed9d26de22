"""The files that scoring writes and evaluation reads."""

import hashlib
import math
from base64 import b32encode
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from pdiff.errors import LabelError
from pdiff.files import write_json
from pdiff.tables import Row, Table, TableWriter

SCORES = "scores.csv"
REGIONS = "regions.csv"
EVENTS = "events.json"
COVERAGE = "coverage.json"
METRICS = "metrics.json"
ROC = "roc.png"
PAGE = "report.html"

BOX_COLUMNS = ("x_min", "y_min", "x_max", "y_max")
_REGION_COLUMNS = ("video", "frame", *BOX_COLUMNS, "score")
_MAX_FRAMES = 100_000_000  # Over a month at 30 fps: a larger number is not a frame's.

VIDEOS_A_PAGE = 40
"""How many videos' timelines an evaluation draws in one picture."""


def timeline_pages(videos: int) -> list[str]:
    pages = range(2, math.ceil(videos / VIDEOS_A_PAGE) + 1)
    return ["timelines.png", *(f"timelines-{page}.png" for page in pages)]


def evaluation_files(videos: int) -> list[str]:
    """What an evaluation of so many videos writes."""
    return [METRICS, ROC, *timeline_pages(videos)]


@dataclass(frozen=True)
class Event:
    """A segment of a video that raised an alarm. Times are in seconds, and frames inclusive."""

    video: str
    start: float
    end: float
    first_frame: int
    last_frame: int
    peak: float
    """The highest score."""
    peak_frame: int | None = None
    box: tuple[int, int, int, int] | None = None
    """Where it was at its peak: (x_min, y_min, x_max, y_max) in source pixels."""
    model: str | None = None
    """Which of the recipe's models raised it."""
    kind: str = "anomaly"
    """Any other kind is a fault of the camera."""
    description: str | None = None
    """What was unusual, in plain words."""
    reason: str | None = None
    """Why it ended."""
    track: tuple[tuple[int, int, int, int, int], ...] = ()
    """Where it went: a frame and its box, for some of the frames at which the box changed."""
    pieces: tuple[tuple[str, int, int], ...] = ()
    """If it runs on from `video` into a recorder's next files: each one's name, and its first and
    last frame there. The other fields count on from the start of `video`."""
    id: str | None = None
    """Names it within a folder of results. Scoring again gives the same event the same id."""
    began: str | None = None
    """The date and time of its start in ISO 8601, if the video's name or metadata tells them."""

    @property
    def parts(self) -> tuple[tuple[str, int, int], ...]:
        """Its first and last frame in each video that it runs over."""
        return self.pieces or ((self.video, self.first_frame, self.last_frame),)


def event_id(event: Event, taken: Container[str]) -> str:
    """A digest of when and where it starts. A number would pass to another event on rescoring."""
    digest = repr((event.video, event.kind, event.first_frame, event.track[:1])).encode()
    while True:
        digest = hashlib.sha256(digest).digest()
        if (name := b32encode(digest[:5]).decode().lower()) not in taken:
            return name


def write_events(path: Path, events: Iterable[Event]) -> None:
    write_json(path, [asdict(event) for event in events])


def read_events(path: Path) -> list[Event]:
    try:
        return TypeAdapter(list[Event]).validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part!r}]" for part in first["loc"])
        raise LabelError(f"{path}{place} is not a list of events: {first['msg']}.") from error


class ScoresWriter(TableWriter):
    """Writes `video,frame,time,score`, then the extra columns. Use it in a `with` block."""

    def __init__(self, path: Path, extra_columns: Sequence[str] = ()) -> None:
        super().__init__(path, ("video", "frame", "time", "score", *extra_columns))
        self._extras = len(extra_columns)

    def write(
        self,
        video: str,
        frame: int,
        time: float,
        score: float | None,
        extras: Sequence[float | None] = (),
    ) -> None:
        """Add a frame. None, NaN and extras that are left out become empty cells."""
        cells = [_cell(value) for value in (score, *extras)]
        padding = [""] * (self._extras - len(extras))
        self._write_row(video, (frame, f"{time:.3f}", *cells, *padding))


def _cell(value: float | None) -> str:
    return "" if value is None or math.isnan(value) else f"{value:.8g}"


@dataclass(frozen=True)
class VideoScores:
    """One video's columns, indexed by frame. NaN stands for an empty cell or a missing row."""

    score: np.ndarray
    time: np.ndarray | None = None
    raw: np.ndarray | None = None
    """The score before smoothing."""
    listed: np.ndarray | None = None
    """Which frames have a row. None means all of them."""

    def __len__(self) -> int:
        return len(self.score)


def read_scores(path: Path) -> dict[str, VideoScores]:
    """Read any tool's CSV that has the columns `video`, `frame` and `score`, in any row order."""
    table = Table(path, ("video", "frame", "score"))
    columns = [name for name in ("score", "time", "raw") if name in table.columns]
    rows: dict[str, dict[int, list[float]]] = defaultdict(dict)
    for row in table:
        video, frame = table.name(row), table.frame(row, "frame")
        if frame in rows[video]:
            raise table.error(f"frame {frame} of '{video}' already has a row")
        if frame > _MAX_FRAMES:
            raise table.error(f"frame {frame} is beyond the limit of {_MAX_FRAMES:,}")
        rows[video][frame] = [table.optional_number(row, name) for name in columns]
    if not rows:
        raise LabelError(f"{path} has no scores.")
    return {video: _by_frame(columns, frames) for video, frames in rows.items()}


def _by_frame(columns: Sequence[str], rows: dict[int, list[float]]) -> VideoScores:
    frames = list(rows)
    values = np.full((len(columns), max(frames) + 1), np.nan)
    values[:, frames] = np.array(list(rows.values())).T
    listed = np.zeros(values.shape[1], bool)
    listed[frames] = True
    by_name = zip(columns, values, strict=True)
    filled = {name: column for name, column in by_name if not np.isnan(column).all()}
    return VideoScores(values[0], filled.get("time"), filled.get("raw"), listed)


class RegionsWriter(TableWriter):
    """Writes a row for each box of each frame. Use it in a `with` block."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, _REGION_COLUMNS)

    def write(self, video: str, frame: int, box: Sequence[float], score: float) -> None:
        """Add one region. `box` is (x_min, y_min, x_max, y_max)."""
        self._write_row(video, (frame, *(f"{edge:.6g}" for edge in box), f"{score:.8g}"))


def read_box(table: Table, row: Row) -> list[float]:
    box = [table.number(row, column) for column in BOX_COLUMNS]
    if box[2] < box[0] or box[3] < box[1]:
        raise table.error("the box's maximum is below its minimum")
    return box


def read_regions(path: Path) -> dict[str, np.ndarray]:
    """For each video, rows of (frame, x_min, y_min, x_max, y_max, score)."""
    table = Table(path, _REGION_COLUMNS)
    regions = defaultdict(list)
    for row in table:
        region = (table.frame(row, "frame"), *read_box(table, row), table.number(row, "score"))
        regions[table.name(row)].append(region)
    return {video: np.array(rows) for video, rows in regions.items()}
