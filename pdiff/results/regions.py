"""`regions.csv`: scored boxes in source pixels. A box ends just before `x_max` and `y_max`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pdiff.tables import Table, TableWriter

BOX_COLUMNS = ("x_min", "y_min", "x_max", "y_max")
_COLUMNS = ("video", "frame", *BOX_COLUMNS, "score")


class RegionsWriter(TableWriter):
    """Use it in a `with` block."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, _COLUMNS)

    def write(self, video: str, frame: int, box: Sequence[float], score: float) -> None:
        """Add one region. `box` is (x_min, y_min, x_max, y_max)."""
        self._write_row(video, (frame, *(f"{edge:.6g}" for edge in box), f"{score:.8g}"))


def read_box(table: Table, row: dict[str, str]) -> list[float]:
    box = [table.number(row, column) for column in BOX_COLUMNS]
    if box[2] < box[0] or box[3] < box[1]:
        raise table.error("the box's maximum is below its minimum")
    return box


def read_regions(path: Path) -> dict[str, np.ndarray]:
    """For each video, rows of (frame, x_min, y_min, x_max, y_max, score)."""
    table = Table(path, _COLUMNS)
    regions = defaultdict(list)
    for row in table:
        region = (table.frame(row, "frame"), *read_box(table, row), table.number(row, "score"))
        regions[table.name(row)].append(region)
    return {video: np.array(rows) for video, rows in regions.items()}
