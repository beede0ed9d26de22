"""Training data: frames decoded once into a file, a held-out share, and the clips of each step."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from pdiff.console import progress
from pdiff.core.clips import Clips, Track, TrainingRandom
from pdiff.core.signals import Signal
from pdiff.errors import FootageError
from pdiff.files import replacing
from pdiff.model.ensemble import Ensemble
from pdiff.prefetch import prefetched
from pdiff.video.frames import Frame, Preprocessing, batches
from pdiff.video.reader import FrameReader
from pdiff.video.source import Video, stated_frames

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

    def __init__(self, folder: Path, key: str, preprocessing: Preprocessing) -> None:
        self.key, self.preprocessing = key, preprocessing
        shape = (preprocessing.height, preprocessing.width, preprocessing.channels)
        self.pixels = RowFile(folder / f"{key}.frames", shape, np.uint8)
        self.rows = np.load(folder / f"{key}.npy")

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def open(
        cls,
        folder: Path,
        videos: Mapping[Video, str],
        preprocessing: Preprocessing,
        history: int,
        excerpt: int | None = None,
    ) -> "FrameStore":
        """Open the store of these videos and fingerprints. The first process to ask builds it."""
        identity = json.dumps([list(videos.values()), preprocessing.model_dump(), excerpt])
        key = hashlib.sha256(identity.encode()).hexdigest()[:24]
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not (folder / f"{key}.npy").exists():
                for stale in set(folder.iterdir()) - {folder / "lock"}:
                    stale.unlink()
                with (folder / f"{key}.frames").open("wb") as file:
                    rows = _decode(list(videos), preprocessing, history, excerpt, file)
                with replacing(folder / f"{key}.npy") as scratch, scratch.open("wb") as file:
                    np.save(file, rows)
        return cls(folder, key, preprocessing)

    def segments(self) -> list[range]:
        """The unbroken runs of rows."""
        starts = np.flatnonzero(self.rows["fresh"]).tolist()
        return list(map(range, starts, [*starts[1:], len(self.rows)]))

    def seconds(self) -> float:
        times = self.rows["time"]
        return float(sum(times[run[-1]] - times[run[0]] for run in self.segments()))

    def frames(self, run: range) -> Iterator[Frame]:
        for row in run:
            index, time, elapsed, _, _ = self.rows[row].tolist()
            yield Frame(index, time, self.pixels.read([row])[0], False, elapsed, row == run.start)


def _decode(
    videos: Sequence[Video],
    preprocessing: Preprocessing,
    history: int,
    excerpt: int | None,
    file: BinaryIO,
) -> np.ndarray:
    tables = []
    with progress("Decoding", stated_frames(videos)) as advance:
        for video in videos:
            reader = FrameReader(video, preprocessing)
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
            moved = (
                cv2.absdiff(small, small if before is None or frame.discontinuity else before)
                > _MOVED
            )
            before = small
            yield frame.index, frame.time, frame.elapsed, frame.discontinuity, moved.mean()


_LONGEST_PIECE = 600
_SHORTEST_PIECE_IN_CLIPS = 4


class Split(NamedTuple):
    """Runs of rows in the frame store."""

    training: list[range]
    held_back: list[range]

    def clip_ends(self, history: int) -> np.ndarray:
        """The last row of every clip that lies wholly in training footage."""
        return np.concatenate([np.arange(run.start + history, run.stop) for run in self.training])


def split_footage(
    segments: Sequence[range], cameras: Sequence[int], share: float, history: int
) -> Split:
    """Hold back evenly spaced pieces of each camera, and never most of one."""
    split = Split([], [])
    for camera in sorted(set(cameras)):
        own = [s for s, c in zip(segments, cameras, strict=True) if c == camera]
        own = [stretch for stretch in own if len(stretch) > history]
        shortest = _SHORTEST_PIECE_IN_CLIPS * (history + 1)
        length = min(max(sum(map(len, own)) * share / 2, shortest), _LONGEST_PIECE)
        pieces = [p for s in own for p in (_cut(s, max(length, shortest)) if share else [s])]
        count = min(round(len(pieces) * share + 0.25), len(pieces) // 2)
        held = {int((i + 0.5) * len(pieces) / count) for i in range(count)}
        for index, piece in enumerate(pieces):
            (split.held_back if index in held else split.training).append(piece)
    return split


def calibration_runs(split: Split, activity: np.ndarray, frames: int) -> list[tuple[range, bool]]:
    """Up to `frames` rows, and whether each run is unseen: held-back ones, then the busiest."""
    busiest = sorted(split.training, key=lambda run: -activity[run.start : run.stop].mean())
    runs = []
    # Half at most is held-back, while there is other footage: it may hold all that ever moves.
    spare = min(frames // 2, sum(map(len, busiest)))
    for group, unseen, keep in ((split.held_back, True, spare), (busiest, False, 0)):
        for run in group:
            if taken := run[: max(frames - keep, 0)]:
                runs.append((taken, unseen))
                frames -= len(taken)
    return runs


def _cut(stretch: range, length: float) -> list[range]:
    count = max(int(len(stretch) / length), 1)
    edges = np.linspace(stretch.start, stretch.stop, count + 1).round().astype(int).tolist()
    return [range(start, stop) for start, stop in pairwise(edges)]


class Loaded(NamedTuple):
    """Some of one step's clips, as read from disk."""

    step: int
    indices: Sequence[int]
    """Their places in the global batch."""
    pixels: Tensor
    elapsed: Tensor
    signals: dict[Signal, Tensor]


class ClipSource:
    def __init__(self, ensemble: Ensemble, store: FrameStore, ends: np.ndarray, seed: int) -> None:
        self._ensemble, self._store, self._ends, self._seed = ensemble, store, ends, seed
        self._history, settings = ensemble.setup.history, ensemble.recipe.train
        self.cached: dict[Signal, RowFile] = {}
        # The root keeps small, distant movement from being drowned by large.
        activity = np.sqrt(store.rows["activity"][ends], dtype=float) + 1e-9
        bias = settings.motion_bias
        self._cumulative = np.cumsum(bias * activity / activity.sum() + (1 - bias) / len(ends))

    def __len__(self) -> int:
        return len(self._ends)

    def seed_of(self, step: int, process: int) -> int:
        return int(np.random.SeedSequence([self._seed, step, process, 1]).generate_state(1)[0])

    def load(self, step: int, indices: Sequence[int]) -> Loaded:
        """Read clips from disk. This is safe on another thread."""
        draws = np.random.default_rng([self._seed, step]).random(max(indices) + 1)[list(indices)]
        return self.read(draws, step, indices)

    def read(self, draws: np.ndarray, step: int, indices: Sequence[int]) -> Loaded:
        """The clips that lie so far, from 0 to 1, through the weighted footage."""
        chosen = np.searchsorted(self._cumulative, draws * self._cumulative[-1])
        starts, length = (self._ends[chosen] - self._history).tolist(), self._history + 1
        elapsed = self._store.rows["elapsed"][np.add.outer(starts, np.arange(length)).ravel()]
        pixels = self._tensor(self._store.pixels.read(starts, length))
        signals = {s: self._tensor(file.read(starts, length)) for s, file in self.cached.items()}
        return Loaded(step, indices, pixels, torch.from_numpy(elapsed), signals)

    def clips(self, loaded: Loaded) -> Clips:
        buffer = self._ensemble.buffer(loaded.pixels, loaded.elapsed)
        device = buffer.pixels.device
        for signal, values in loaded.signals.items():
            on_device = values.to(device, non_blocking=True).float()
            buffer.tracks[signal] = Track(on_device, np.ones(len(buffer), bool))
        ends = np.arange(self._history, len(buffer), self._history + 1)
        random = TrainingRandom(self._seed, loaded.step, loaded.indices, device)
        return Clips(buffer, ends, self._history, random)

    def sample(self, count: int, step: int = 0) -> Clips:
        return self.clips(self.load(step, range(count)))

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self._ensemble.cameras.watched.is_cuda else tensor


class Sample(Sequence[Clips]):
    """Batches of clips for parts to measure, in order. Each is read when it is asked for."""

    _CLIPS, _MOST_BATCHES = 16, 192

    def __init__(self, source: ClipSource) -> None:
        self._source = source
        count = min(len(source) // self._CLIPS + 1, self._MOST_BATCHES)
        self._draws = np.linspace(0, 1, count * self._CLIPS, endpoint=False).reshape(count, -1)

    def __len__(self) -> int:
        return len(self._draws)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return self._source.clips(self._source.read(self._draws[index], 0, range(self._CLIPS)))
