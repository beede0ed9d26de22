"""What a benchmark run works on, and how it times things."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pdiff.calibrating import open_recalibrated
from pdiff.demo.scene import SECONDS, actors, film, record, walkers
from pdiff.inference.detector import Detector
from pdiff.model.ensemble import Ensemble, preprocessing_for
from pdiff.model.hardware import pick_device
from pdiff.model.io import ModelMetadata
from pdiff.recipes.load import load_recipe
from pdiff.scoring import score_videos
from pdiff.training.train import train
from pdiff.video.datasets import find_videos
from pdiff.video.reader import source_pictures
from pdiff.video.source import Video

_BRIEF_TRAINING = ("train.steps=300", "calibration.frames=600")
_SENSOR_NOISE = 2  # Grey levels.


class Figure(NamedTuple):
    name: str
    value: float
    unit: str


class Models(NamedTuple):
    """Trained models that spare a run its own training."""

    fast: Path | None = None
    reduced: Path | None = None
    accurate: Path | None = None


class Workload:
    """Footage and models, each made when it is first needed. `folder` is scratch space."""

    def __init__(
        self,
        folder: Path,
        data: Sequence[Path],
        models: Models,
        device: str | None,
        hours: float = 24,
    ) -> None:
        self.folder = folder
        self.hours = hours
        """How long the simulated day lasts."""
        self.device = pick_device(device)
        self.on_gpu = self.device.type == "cuda"
        self._data = data
        self._models = models

    @cached_property
    def videos(self) -> list[Video]:
        if self._data:
            return find_videos(self._data, split="test")
        generated = record(self.folder / "street.mp4", film(actors(), SECONDS))
        return find_videos(generated, split="test")

    @cached_property
    def normal(self) -> list[Path]:
        """Footage to train on. Speed doesn't depend on whether it is really normal."""
        if self._data:
            return list(self._data)
        return [record(self.folder / "normal.mp4", film(walkers(60, 0), 60))]

    @cached_property
    def fast_folder(self) -> Path:
        return self._models.fast or self._trained("fast", overrides=_BRIEF_TRAINING)

    @cached_property
    def reduced_folder(self) -> Path:
        return self._models.reduced or self._trained("ma-pdm", size="reduced")

    def _trained(self, recipe: str, **options: Any) -> Path:
        train(recipe, self.normal, self.folder / recipe, device=str(self.device), **options)
        return self.folder / recipe

    def fast(self, overrides: Iterable[str] = ()) -> Detector:
        detector = open_recalibrated(self.fast_folder, overrides, self.videos[:1], self.device)
        detector.runtime.tune_process()
        return detector

    def accurate(self) -> Detector:
        folder = self._models.accurate or self._trained("accurate", overrides=_BRIEF_TRAINING)
        detector = Detector.load(folder, device=self.device)
        detector.runtime.tune_process()
        return detector

    def paper(self, overrides: Iterable[str] = (), *, plain: bool = False) -> Detector:
        """Full-size MA-PDM with random weights, which cost as much as trained ones."""
        recipe = load_recipe("ma-pdm", overrides)
        metadata = ModelMetadata(preprocessing=preprocessing_for(recipe.footage))
        return Detector(
            Ensemble(recipe, metadata.preprocessing), metadata, self.device, plain=plain
        )

    def pictures(self, count: int) -> list[np.ndarray]:
        """The footage's first frames, at their own size."""
        every = (p for v in self.videos for _, _, p in source_pictures(v) if p is not None)
        return list(islice(every, count))

    def still_pictures(self, count: int) -> list[np.ndarray]:
        """The first frame, again and again, with new sensor noise on each."""
        (first,) = self.pictures(1)
        random = np.random.default_rng(0)
        noises = (random.normal(0, _SENSOR_NOISE, (*first.shape[:2], 1)) for _ in range(count))
        return [(first + noise).round().clip(0, 255).astype(np.uint8) for noise in noises]

    @cached_property
    def fps(self) -> float:
        return self.videos[0].probe().fps or 10

    def file_rate(self, detector: Detector, videos: Sequence[Video] = ()) -> float:
        """Frames a second, from video files to the files that `pdiff score` writes."""
        out = self.folder / "scores"
        return best_rate(lambda: score_videos(detector, videos or self.videos, out).frames)

    def paper_rate(self, detector: Detector, frames: int) -> float:
        """Frames a second for MA-PDM, whose decoding time is too small to count."""
        pictures = np.stack(self.pictures(frames + detector.recipe.footage.history))
        return best_rate(lambda: int(np.isfinite(detector.score(pictures).score).sum()))

    @cached_property
    def baseline(self) -> float:
        """Plain MA-PDM's frames a second: eager, fp32, every patch."""
        return self.paper_rate(self.paper(plain=True), 32 if self.on_gpu else 1)


def best_rate(
    work: Callable[[], int], repeats: int = 3, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The best of a few runs, the first of which warms up. `work` says how much it did."""
    rates = []
    for _ in range(repeats):
        started = clock()
        rates.append(work() / (clock() - started))
    return max(rates)
