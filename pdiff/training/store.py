"""Training footage, decoded once into a file, so that memory doesn't grow with it."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from filelock import FileLock

from pdiff.background import prefetched
from pdiff.console import progress
from pdiff.errors import FootageError
from pdiff.files import replacing
from pdiff.footage import Frame, FrameReader, Preparation, Video, batches, stated_frames

_ROW = np.dtype(
    [("index", "i8"), ("time", "f8"), ("elapsed", "f4"), ("fresh", "?"), ("activity", "f4")]
)
_MOVED = 8
"""The change in grey levels, after averaging, that counts as movement."""


class RowFile:
    """A file of equal arrays. Rows are read rather than mapped, to keep them out of memory."""

    def __init__(self, path: Path, shape: Sequence[int], dtype: type) -> None:
        self.path, self.shape, self.dtype = path, tuple(shape), dtype

    def read(self, starts: Sequence[int], count: int = 1) -> np.ndarray:
        """`count` rows from each start, end to end."""
        rows: np.ndarray = np.empty((len(starts), count, *self.shape), self.dtype)
        with self.path.open("rb") as file:
            for start, run in zip(starts, rows, strict=True):
                file.seek(int(start) * run[0].nbytes)
                if file.readinto(run.data) != run.nbytes:
                    raise FootageError(f"{self.path} has been cut short. Delete it and try again.")
        return rows.reshape(-1, *self.shape)


class FrameStore:
    """Every working frame, as rows in order."""

    def __init__(self, folder: Path, key: str, preparation: Preparation) -> None:
        self.key, self.preparation = key, preparation
        shape = (preparation.height, preparation.width, preparation.channels)
        self.pixels = RowFile(folder / f"{key}.frames", shape, np.uint8)
        self.rows = np.load(folder / f"{key}.npy")

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def open(
        cls,
        folder: Path,
        videos: Mapping[Video, str],
        preparation: Preparation,
        history: int,
        excerpt: int | None = None,
    ) -> "FrameStore":
        """Open the store of these videos and fingerprints. The first process to ask builds it."""
        identity = json.dumps([list(videos.values()), preparation.model_dump(), excerpt])
        key = hashlib.sha256(identity.encode()).hexdigest()[:24]
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not (folder / f"{key}.npy").exists():
                for stale in set(folder.iterdir()) - {folder / "lock"}:
                    stale.unlink()
                with (folder / f"{key}.frames").open("wb") as file:
                    rows = _decode(list(videos), preparation, history, excerpt, file)
                with replacing(folder / f"{key}.npy") as scratch, scratch.open("wb") as file:
                    np.save(file, rows)
        return cls(folder, key, preparation)

    def stretches(self) -> list[range]:
        """The unbroken runs of rows."""
        starts = np.flatnonzero(self.rows["fresh"]).tolist()
        return list(map(range, starts, [*starts[1:], len(self.rows)]))

    def seconds(self) -> float:
        times = self.rows["time"]
        return float(sum(times[run[-1]] - times[run[0]] for run in self.stretches()))

    def frames(self, run: range) -> Iterator[Frame]:
        for row in run:
            index, time, elapsed, _, _ = self.rows[row].tolist()
            yield Frame(index, time, self.pixels.read([row])[0], False, elapsed, row == run.start)


def _decode(
    videos: Sequence[Video],
    preparation: Preparation,
    history: int,
    excerpt: int | None,
    file: BinaryIO,
) -> np.ndarray:
    tables = []
    with progress("Decoding", stated_frames(videos)) as advance:
        for video in videos:
            reader = FrameReader(video, preparation)
            tables.append(np.fromiter(islice(_write_frames(reader, file, advance), excerpt), _ROW))
            reader.require_intact()
            if reader.longest_run <= history and len(tables[-1]) != excerpt:
                raise FootageError(
                    f"{video.path} is too short: the recipe needs more than {history} working "
                    "frames in a row."
                )
    return np.concatenate(tables)


def _write_frames(
    reader: FrameReader, file: BinaryIO, advance: Callable[[float], None]
) -> Iterator[tuple[float, ...]]:
    before = None
    for batch in prefetched(batches(reader, 32)):
        advance(len(batch))
        for frame in batch:
            if frame.pixels is None:
                continue
            file.write(np.ascontiguousarray(frame.pixels).data)
            small = cv2.resize(frame.pixels, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
            moved = cv2.absdiff(small, small if before is None or frame.fresh else before) > _MOVED
            before = small
            yield frame.index, frame.time, frame.elapsed, frame.fresh, moved.mean()
