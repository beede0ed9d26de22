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
from pdiff.core.clips import Clips, FrameBuffer, Run, StreamState, TrainingRandom
from pdiff.core.scene import Segment
from pdiff.core.signals import Origin, Signal
from pdiff.errors import FootageError
from pdiff.files import replacing
from pdiff.model.ensemble import Ensemble
from pdiff.prefetch import prefetched
from pdiff.video.frames import Frame, Preprocessing, batches
from pdiff.video.reader import FrameReader
from pdiff.video.recordings import group_recordings
from pdiff.video.source import Video, stated_frames

_ROW = np.dtype(
    [
        ("video", "i4"),
        ("index", "i8"),
        ("time", "f8"),
        ("elapsed", "f4"),
        ("discontinuity", "?"),
        ("activity", "f4"),
    ]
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

    def __init__(
        self, folder: Path, key: str, preprocessing: Preprocessing, videos: Sequence[Video]
    ) -> None:
        self.key, self.preprocessing, self.videos = key, preprocessing, videos
        shape = (preprocessing.height, preprocessing.width, preprocessing.channels)
        self.pixels = RowFile(folder / f"{key}.frames", shape, np.uint8)
        self.rows = np.load(folder / f"{key}.npy")
        self.folder = folder
        self.cameras = np.zeros(len(self.rows), int)
        """Each row's camera, once the scene has told them apart."""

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
        identity = json.dumps(
            [list(videos.values()), preprocessing.model_dump(), excerpt, _ROW.names]
        )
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
        return cls(folder, key, preprocessing, list(videos))

    def segments(self) -> list[range]:
        """The unbroken runs of rows."""
        starts = np.flatnonzero(self.rows["discontinuity"]).tolist()
        return list(map(range, starts, [*starts[1:], len(self.rows)]))

    def seconds(self) -> float:
        times = self.rows["time"]
        return float(sum(times[run[-1]] - times[run[0]] for run in self.segments()))

    def segment(self, rows: range) -> Segment:
        def read(numbers: Sequence[int]) -> Tensor:
            return torch.from_numpy(self.pixels.read([rows[n] for n in numbers])).permute(
                0, 3, 1, 2
            )

        return Segment(self.rows["time"][rows], read)

    def buffer(
        self, ensemble: Ensemble, rows: np.ndarray, pixels: Tensor, runs: list[Run]
    ) -> FrameBuffer:
        """Some rows, whose pixels have been read, on the ensemble's device."""
        own = self.rows[rows]
        elapsed = own["elapsed"].copy()
        videos = [self.videos[number] for number in own["video"].tolist()]
        origins = [Origin(v.name, i, v) for v, i in zip(videos, own["index"].tolist(), strict=True)]
        return ensemble.buffer(
            ensemble.on_device(pixels), elapsed, self.cameras[rows], own["time"], runs, origins
        )

    def frames(self, run: range) -> Iterator[Frame]:
        for row in run:
            video, index, time, elapsed, is_first, _ = self.rows[row].tolist()
            pixels = self.pixels.read([row])[0]
            yield Frame(index, time, pixels, False, elapsed, is_first, source=self.videos[video])


def _decode(
    videos: Sequence[Video],
    preprocessing: Preprocessing,
    history: int,
    excerpt: int | None,
    file: BinaryIO,
) -> np.ndarray:
    tables = []
    with progress("Decoding", stated_frames(videos)) as advance:
        for number, video in enumerate(videos):
            reader = FrameReader(video, preprocessing)
            rows = ((number, *row) for row in _write_frames(reader, file, advance))
            tables.append(np.fromiter(islice(rows, excerpt), _ROW))
            reader.require_intact()
            is_short = reader.longest_run <= history and len(tables[-1]) != excerpt
            # A recorder's last piece may be of any length.
            if is_short and [video] in group_recordings(videos):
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
            if before is None or frame.discontinuity:
                before = small
            moved = cv2.absdiff(small, before) > _MOVED
            before = small
            yield frame.index, frame.time, frame.elapsed, frame.discontinuity, moved.mean()


_LEAST_FRAMES_A_CAMERA = 1200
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
        own = [segment for segment in own if len(segment) > history]
        shortest = _SHORTEST_PIECE_IN_CLIPS * (history + 1)
        length = min(max(sum(map(len, own)) * share / 2, shortest), _LONGEST_PIECE)
        pieces = [p for s in own for p in (_cut(s, max(length, shortest)) if share else [s])]
        count = min(round(len(pieces) * share + 0.25), len(pieces) // 2)
        held = {int((i + 0.5) * len(pieces) / count) for i in range(count)}
        for index, piece in enumerate(pieces):
            (split.held_back if index in held else split.training).append(piece)
    return split


def calibration_runs(
    split: Split, store: FrameStore, frames: int, excerpt: int | None = None
) -> list[tuple[range, bool]]:
    """Each camera's share of so many rows, and whether each run is unseen.

    With an `excerpt`, the runs are that long, and evenly spread.
    """
    cameras = np.unique(store.cameras)
    share = max(frames // len(cameras), min(frames, _LEAST_FRAMES_A_CAMERA))
    runs = []
    for camera in cameras:
        own = ([run for run in group if store.cameras[run.start] == camera] for group in split)
        if excerpt:
            own = (_excerpts(group, excerpt, share) for group in own)
        runs += _first_rows(Split(*own), store.rows["activity"], share)
    return runs


def _excerpts(runs: list[range], length: int, frames: int) -> list[range]:
    pieces = [piece[:length] for run in runs for piece in _cut(run, length)]
    count = min(-(-frames // length), len(pieces))
    return [pieces[int((i + 0.5) * len(pieces) / count)] for i in range(count)]


def _first_rows(split: Split, activity: np.ndarray, frames: int) -> list[tuple[range, bool]]:
    """Held-back rows, and then the busiest."""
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


def _cut(segment: range, length: float) -> list[range]:
    count = max(int(len(segment) / length), 1)
    edges = np.linspace(segment.start, segment.stop, count + 1).round().astype(int).tolist()
    return [range(start, stop) for start, stop in pairwise(edges)]


class Loaded(NamedTuple):
    """Some of one step's clips, as read from disk."""

    step: int
    indices: Sequence[int]
    """Their places in the global batch."""
    starts: list[int]
    """Their first rows in the store."""
    pixels: Tensor
    signals: dict[Signal, Tensor]


class ClipSource:
    def __init__(self, ensemble: Ensemble, store: FrameStore, ends: np.ndarray, seed: int) -> None:
        self._ensemble, self._store, self._ends, self._seed = ensemble, store, ends, seed
        self._history, settings = ensemble.setup.history, ensemble.recipe.train
        self.cached: dict[Signal, RowFile] = {}
        """The signals that are read from disk."""
        self.make_cache: Callable[[Signal], RowFile] | None = None
        """Called for a sequential signal, which a clip by itself can't give."""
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
        starts = (self._ends[chosen] - self._history).tolist()
        pixels = self._rows_of(self._store.pixels, starts)
        signals = {signal: self._rows_of(file, starts) for signal, file in self.cached.items()}
        return Loaded(step, indices, starts, pixels, signals)

    def clips(self, loaded: Loaded) -> Clips:
        length, device = self._history + 1, self._ensemble.device
        rows = np.add.outer(loaded.starts, np.arange(length)).ravel()
        runs = [Run(range(at, at + length), StreamState()) for at in range(0, len(rows), length)]
        buffer = self._store.buffer(self._ensemble, rows, loaded.pixels, runs)

        def load(signal: Signal) -> Tensor | None:
            values = loaded.signals.get(signal)
            if values is None and signal.is_sequential and self.make_cache:
                if signal not in self.cached:
                    self.cached[signal] = self.make_cache(signal)
                values = self._rows_of(self.cached[signal], loaded.starts)
            return None if values is None else values.to(device, non_blocking=True).float()

        buffer.load = load
        ends = np.arange(self._history, len(rows), length)
        random = TrainingRandom(self._seed, loaded.step, loaded.indices, device)
        return Clips(buffer, ends, self._history, random)

    def sample(self, count: int, step: int = 0) -> Clips:
        return self.clips(self.load(step, range(count)))

    def _rows_of(self, file: RowFile, starts: list[int]) -> Tensor:
        tensor = torch.from_numpy(file.read(starts, self._history + 1))
        return tensor.pin_memory() if self._ensemble.device.type == "cuda" else tensor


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
