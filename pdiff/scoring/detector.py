"""A trained model, ready to score files, arrays and frames pushed one at a time."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from pdiff.errors import FootageError, ModelError, PdiffError
from pdiff.footage import (
    Frame,
    FrameReader,
    Picture,
    Preparer,
    Video,
    find_videos,
    picture_size,
)
from pdiff.footage.source import NOMINAL_FPS
from pdiff.network.card import Card
from pdiff.network.exported import use_export
from pdiff.network.folder import load_model
from pdiff.network.hardware import pick_device
from pdiff.network.network import Network
from pdiff.recipes.merging import Overrides
from pdiff.results import Event
from pdiff.scoring.arrays import ArrayReader
from pdiff.scoring.events import EventTracker
from pdiff.scoring.fusion import Fusion
from pdiff.scoring.ignoring import Ignore, Ignored
from pdiff.scoring.runtime import Runtime
from pdiff.scoring.scorer import FrameScore, Scorer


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
        network: Network,
        card: Card,
        device: str | torch.device | None = None,
        *,
        plain: bool = False,
    ) -> None:
        self.network, self.card = network, card
        self.recipe, self.preparation = network.recipe, card.preparation
        self.runtime = Runtime(network, card.seed, pick_device(device), plain)
        self.ignored = Ignored((), self.preparation)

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
        network, card = load_model(Path(folder), overrides)
        if not plain:
            use_export(network, Path(folder))
        return cls(network, card, device, plain=plain)

    def ignoring(self, *regions: Ignore) -> "Detector":
        """The same model, blind to these rectangles (in source pixels) and masks as well."""
        other = copy(self)
        other.ignored = Ignored((*self.ignored.regions, *regions), self.preparation)
        return other

    @property
    def threshold(self) -> float | None:
        """The score above which an event starts."""
        return self.card.calibration.threshold

    @property
    def terms(self) -> list[str]:
        return list(self.network.terms)

    @property
    def unscaled_terms(self) -> list[str]:
        """Those that need a scale, and have none."""
        terms, scales = self.network.terms.items(), self.card.calibration.scales
        return [name for name, term in terms if term.scale != "none" and name not in scales]

    def scorer(self, size: Callable[[], tuple[int, int]] | None = None) -> Scorer:
        """A scorer of one video's prepared frames. `size` gives the source's, once it is known."""
        self.require_scales()
        fusion = Fusion(self.network.terms, self.recipe.score, self.card.calibration.scales)
        if not self.ignored.regions:
            return Scorer(self.runtime, fusion)
        if size is None:
            raise PdiffError("Ignored regions are in source pixels, so the scorer needs `size`.")
        return Scorer(self.runtime, fusion, lambda: self.ignored.mask(size()))

    def tracker(self, video: str) -> EventTracker:
        """A tracker of one video's events."""
        models = [str(term.model) for term in self.network.terms.values()]
        return EventTracker(video, self.card.calibration, models)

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
            reader = FrameReader(source, self.preparation)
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
        self._preparer = Preparer(detector.preparation, name)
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
    if fps is None and detector.preparation.fps is not None:
        raise FootageError(f"{name} has no frame rate, and motion depends on it. Give fps=...")
    if fps is not None and not fps > 0:
        raise FootageError(f"fps must be above 0, not {fps}.")
    return fps or NOMINAL_FPS
