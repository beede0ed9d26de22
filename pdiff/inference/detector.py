"""A trained model, ready to score files, arrays and frames pushed one at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdiff.core.signals import to_grey
from pdiff.errors import FootageError, ModelError, PdiffError
from pdiff.inference.events import EventTracker
from pdiff.inference.fusion import Fusion
from pdiff.inference.masks import Ignore, Ignored
from pdiff.inference.runtime import Runtime
from pdiff.inference.stream import FrameScore, Scorer
from pdiff.model.ensemble import Ensemble
from pdiff.model.hardware import pick_device
from pdiff.model.io import ModelMetadata, load_model
from pdiff.model.onnx import use_export
from pdiff.recipes.document import Overrides
from pdiff.results import Event
from pdiff.video.datasets import find_videos
from pdiff.video.frames import Frame, Preprocessing
from pdiff.video.preprocess import Picture, Preprocessor, Resizer, picture_size
from pdiff.video.reader import FrameReader
from pdiff.video.sampling import RateSampler
from pdiff.video.source import NOMINAL_FPS, Video

_NAME = "The array"
_BYTES_AT_ONCE = 2**27


class ArrayReader:
    """Yields a `Frame` for each picture, as `FrameReader` does for a file."""

    def __init__(
        self, pictures: np.ndarray | Sequence[np.ndarray], fps: float, runtime: Runtime
    ) -> None:
        self._pictures, self._fps, self._runtime = pictures, fps, runtime
        self._preprocessing = runtime.ensemble.preprocessing
        self._resize = Resizer(self._preprocessing, _NAME)
        self.size = (0, 0)
        self.problems: list[str] = []

    def __iter__(self) -> Iterator[Frame]:
        if not len(self._pictures):
            return
        self._resize(first := self._pictures[0])  # It refuses what isn't a picture of this view.
        self.size, sampler = picture_size(first), RateSampler(self._preprocessing.fps)
        ticks = [sampler.take(index, index / self._fps) for index in range(len(self._pictures))]
        working = (index for index, tick in enumerate(ticks) if tick)
        resized = self._on_gpu(working) if self._suits_a_gpu() else self._on_threads(working)
        for index, tick in enumerate(ticks):
            content = (next(resized), False, *tick) if tick else ()
            yield Frame(index, index / self._fps, *content)

    def _suits_a_gpu(self) -> bool:
        pictures, wanted = self._pictures, self._preprocessing
        return (
            self._runtime.device.type == "cuda"
            and isinstance(pictures, np.ndarray)
            and pictures.dtype == np.uint8
            and wanted.resize == "area"
            and self.size[0] >= wanted.width
            and self.size[1] >= wanted.height
        )

    def _on_threads(self, indices: Iterator[int]) -> Iterator[Any]:
        with ThreadPoolExecutor(2) as pool:
            while block := list(islice(indices, self._runtime.batch)):
                yield from pool.map(lambda index: self._resize(self._pictures[index]), block)

    def _on_gpu(self, indices: Iterator[int]) -> Iterator[Any]:
        """Resizing a frame at a time would take longer than a GPU takes to score it."""
        pictures = np.asarray(self._pictures)
        while block := list(islice(indices, _BYTES_AT_ONCE // pictures[0].nbytes + 1)):
            staged = self._runtime.staging(len(block), *pictures.shape[1:])
            pictures.take(block, axis=0, out=staged.numpy(), mode="clip")
            on_device = staged.to(self._runtime.device, non_blocking=True)
            yield from shrink_by_area(on_device, self._preprocessing).unbind()


def shrink_by_area(pictures: Tensor, wanted: Preprocessing) -> Tensor:
    """Bytes (F, H, W) or (F, H, W, C) as (F, h, w, c): what `Resizer` gives, to rounding."""
    planes = pictures.view(*pictures.shape[:3], -1)[..., :3].permute(0, 3, 1, 2).float()
    planes = to_grey(planes) if wanted.channels == 1 else planes
    rows = _coverage(planes.shape[2], wanted.height, planes.device)
    columns = _coverage(planes.shape[3], wanted.width, planes.device)
    small = (rows @ (planes @ columns.T)).round_().byte()
    return small.expand(-1, wanted.channels, -1, -1).permute(0, 2, 3, 1)


def _coverage(length: int, new_length: int, device: torch.device) -> Tensor:
    """(new_length, length): the share of each new pixel that each old one covers."""
    edges = torch.linspace(0, length, new_length + 1, device=device)[:, None]
    return (
        (edges - torch.arange(length, device=device)).clamp(0, 1).diff(dim=0) * new_length / length
    )


@dataclass(frozen=True)
class Scores:
    """One video's results, with an entry for every frame. A frame with no score has NaN."""

    score: np.ndarray
    time: np.ndarray
    raw: np.ndarray
    """The score with no filtering over time."""
    events: list[Event] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Damage and gaps in the footage."""


class Detector:
    """Open one with `Detector.load(folder)`."""

    def __init__(
        self,
        ensemble: Ensemble,
        metadata: ModelMetadata,
        device: str | torch.device | None = None,
        *,
        plain: bool = False,
    ) -> None:
        self.ensemble, self.metadata = ensemble, metadata
        self.recipe, self.preprocessing = ensemble.recipe, metadata.preprocessing
        self.runtime = Runtime(ensemble, metadata.seed, pick_device(device), plain)
        self.ignored = Ignored((), self.preprocessing)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        *,
        device: str | torch.device | None = None,
        overrides: Overrides = (),
        plain: bool = False,
    ) -> "Detector":
        """`overrides` change the saved recipe. `plain` turns every speed-up off."""
        ensemble, metadata = load_model(Path(folder), overrides)
        if not plain:
            use_export(ensemble, Path(folder))
        return cls(ensemble, metadata, device, plain=plain)

    def ignoring(self, *regions: Ignore) -> "Detector":
        """The same model, blind to these rectangles (in source pixels) and masks as well."""
        other = copy(self)
        other.ignored = Ignored((*self.ignored.regions, *regions), self.preprocessing)
        return other

    @property
    def threshold(self) -> float | None:
        """The score above which an event starts."""
        return self.metadata.calibration.threshold

    @property
    def terms(self) -> list[str]:
        return list(self.ensemble.terms)

    @property
    def unscaled_terms(self) -> list[str]:
        """Those that need a scale, and have none."""
        terms, scales = self.ensemble.terms.items(), self.metadata.calibration.scales
        return [name for name, term in terms if term.scale != "none" and name not in scales]

    def scorer(self, size: Callable[[], tuple[int, int]] | None = None) -> Scorer:
        """A scorer of one video's prepared frames. `size` gives the source's, once it is known."""
        self.require_scales()
        fusion = Fusion(self.ensemble.terms, self.recipe.score, self.metadata.calibration.scales)
        if not self.ignored.regions:
            return Scorer(self.runtime, fusion)
        if size is None:
            raise PdiffError("Ignored regions are in source pixels, so the scorer needs `size`.")
        return Scorer(self.runtime, fusion, lambda: self.ignored.mask(size()))

    def tracker(self, video: str) -> EventTracker:
        """A tracker of one video's events."""
        models = [str(term.model) for term in self.ensemble.terms.values()]
        return EventTracker(video, self.metadata.calibration, models)

    def stream(self, fps: float | None = None, name: str = "stream", batch: int = 1) -> "Stream":
        """Score frames pushed one at a time. Gathering a `batch` of them is quicker, but later."""
        return Stream(self, fps, name, batch)

    def score(
        self,
        source: str | Path | Video | np.ndarray | Sequence[np.ndarray],
        fps: float | None = None,
    ) -> Scores:
        """Score a video file, a folder of frames, or frames in memory: (F, H, W) or RGB."""
        if isinstance(source, str | Path):
            videos = find_videos(source, split="test", fps=fps)
            if len(videos) > 1:
                raise FootageError(
                    f"{source} holds {len(videos)} videos. Score each of pdiff.find_videos(...)."
                )
            source = videos[0]
        if isinstance(source, Video):
            reader = FrameReader(source, self.preprocessing)
            return self._collect(source.name, str(source.path), reader, reader)
        frames = ArrayReader(source, _rate(self, fps, "The array"), self.runtime)
        return self._collect("array", "The array", frames, frames)

    def require_scales(self) -> None:
        for name in self.unscaled_terms:
            raise ModelError(f"The term '{name}' has no scale yet. Run `pdiff calibrate`.")

    def require_history(self, reader: FrameReader) -> None:
        """Refuse a video if what has been read of it is too short to score."""
        self.require_scored(reader.longest_run > self.recipe.footage.history, reader.video.path)

    def require_scored(self, anything_scored: bool, name: object) -> None:
        if not anything_scored:
            raise FootageError(
                f"{name} is too short: the model needs more than {self.recipe.footage.history} "
                "working frames in a row."
            )

    def _collect(
        self, name: str, place: str, frames: Iterable[Frame], reader: FrameReader | ArrayReader
    ) -> Scores:
        tracker, rows, changes = self.tracker(name), [], []
        for result in self.scorer(lambda: reader.size).run(frames):
            rows.append((result.score, result.time, result.raw))
            changes += tracker.push(result, reader.size)
        score, time, raw = np.array(rows, dtype=float).reshape(-1, 3).T
        self.require_scored(not np.isnan(score).all(), place)
        events = [event for kind, event in changes + tracker.close() if kind == "end"]
        return Scores(score, time, raw, events, reader.problems)


class Stream:
    """Scores frames as they come. A frame's result follows once its look-ahead has arrived."""

    def __init__(self, detector: Detector, fps: float | None, name: str, batch: int) -> None:
        self._detector, self._fps, self._name, self._batch = detector, fps, name, batch
        self._gathered: list[Frame] = []
        self._preparer = Preprocessor(detector.preprocessing, name)
        self._scorer, self._tracker = detector.scorer(lambda: self._size), detector.tracker(name)
        self._count, self._size = 0, (0, 0)
        self.events: list[Event] = []
        """The events that have ended."""

    def push(self, picture: Picture, time: float | None = None) -> list[FrameScore]:
        """Take a grey or RGB picture, and give the results that are now known."""
        if time is None:
            time = self._count / _rate(self._detector, self._fps, self._name)
        frame = self._preparer.push(picture, self._count, time)
        self._count, self._size = self._count + 1, picture_size(picture)
        self._gathered.append(frame)
        return self._feed() if len(self._gathered) >= self._batch else []

    def close(self) -> list[FrameScore]:
        """Give the remaining results, and end any event."""
        results = self._feed() + self._track(self._scorer.flush())
        self.events += [event for _, event in self._tracker.close()]
        return results

    def _feed(self) -> list[FrameScore]:
        frames, self._gathered = self._gathered, []
        return self._track(self._scorer.feed(frames))

    def _track(self, results: list[FrameScore]) -> list[FrameScore]:
        changes = (change for r in results for change in self._tracker.push(r, self._size))
        self.events += [event for kind, event in changes if kind == "end"]
        return results


def _rate(detector: Detector, fps: float | None, name: str) -> float:
    if fps is None and detector.preprocessing.fps is not None:
        raise FootageError(f"{name} has no frame rate, and motion depends on it. Give fps=...")
    if fps is not None and not fps > 0:
        raise FootageError(f"fps must be above 0, not {fps}.")
    return fps or NOMINAL_FPS
