"""`scores.csv`: a row for every frame."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pdiff.errors import LabelError
from pdiff.tables import Table, TableWriter

_MAX_FRAMES = 100_000_000  # Over a month at 30 fps: a larger number is not a frame's.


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
        values = (score, *extras, *[None] * (self._extras - len(extras)))
        cells = ("" if value is None or math.isnan(value) else f"{value:.8g}" for value in values)
        self._write_row(video, (frame, f"{time:.3f}", *cells))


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
    filled = {name: v for name, v in zip(columns, values, strict=True) if not np.isnan(v).all()}
    return VideoScores(values[0], filled.get("time"), filled.get("raw"), listed)
