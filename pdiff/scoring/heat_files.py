"""Heat maps on disk: for each video, an `.npz` with an array for each scored working frame."""

from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from urllib.parse import quote
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np


def heat_path(folder: Path, video: str) -> Path:
    return folder / f"{quote(video, safe=' ')}.npz"


class HeatWriter(ZipFile):
    """Adds maps one at a time, under their frame's number. `numpy.load` opens the result."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        super().__init__(path, "w", ZIP_DEFLATED, compresslevel=1)

    def add(self, frame: int, heat: np.ndarray) -> None:
        buffer = BytesIO()
        np.save(buffer, heat)
        self.writestr(f"{frame}.npy", buffer.getvalue())


def read_heat(path: Path) -> Iterator[tuple[int, np.ndarray]]:
    """Each map with its frame, in order."""
    with np.load(path) as maps:
        for name in maps.files:
            yield int(name), maps[name]
