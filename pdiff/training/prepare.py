"""Everything before the first step: decoding, estimating backgrounds, building and fitting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from pdiff.console import duration
from pdiff.core.signals import Signal
from pdiff.model.ensemble import Ensemble, outlines, preprocessing_for
from pdiff.recipes.schema import FootageSettings, Recipe
from pdiff.training.cache import cached_signal
from pdiff.training.data import ClipSource, FrameStore, Sample, Split, split_footage
from pdiff.video.reader import working_rate
from pdiff.video.source import Video

_RUNS, _RUN_LENGTH = 8, 60
_JUMP, _STILL = 30, 12
"""In grey levels."""
_LEAST_SHARE_OF_SECONDS = 0.6
_STROKE = 40
_TALLEST = 0.15


def find_clocks(store: FrameStore, segments: Sequence[range], background: np.ndarray) -> np.ndarray:
    """A mask (H, W) of the clocks in one camera's stretches."""
    ticking = _ticking(store, segments)
    mask = np.zeros(ticking.shape, bool)
    brightness = np.ascontiguousarray(background.max(axis=2))
    strokes = cv2.morphologyEx(brightness, cv2.MORPH_GRADIENT, np.ones((1, 3), np.uint8)) > _STROKE
    for x, y, width, height, _ in cv2.connectedComponentsWithStats(ticking.astype(np.uint8))[2][1:]:
        if height <= _TALLEST * max(ticking.shape):
            left, right = _line_of_text(strokes[y : y + height], x, x + width)
            mask[max(y - 1, 0) : y + height + 1, max(left - 3, 0) : right + 3] = True
    return mask


def _ticking(store: FrameStore, segments: Sequence[range]) -> np.ndarray:
    """Where, in most seconds, the picture jumps between two frames and is still on either side."""
    runs = [s[i : i + _RUN_LENGTH] for s in segments for i in range(0, len(s), _RUN_LENGTH)]
    ticks, seconds = np.zeros(store.pixels.shape[:2]), 0.0
    for run in runs[:: -(-len(runs) // _RUNS)]:
        if len(run) < 4:
            continue
        frames = store.pixels.read([run.start], len(run))[..., store.pixels.shape[2] // 2]
        changes = map(cv2.absdiff, frames[1:], frames[:-1])
        near = np.stack([cv2.dilate(change, np.ones((5, 5), np.uint8)) for change in changes])
        calm = np.maximum(near[:-2], near[2:]) < np.maximum(near[1:-1] // 4, _STILL)
        ticks += ((near[1:-1] > _JUMP) & calm).sum(0)
        times = store.rows["time"][run.start : run.stop]
        seconds += times[-2] - times[1]
    return (ticks >= _LEAST_SHARE_OF_SECONDS * seconds) & (ticks >= 3)


def _line_of_text(strokes: np.ndarray, left: int, right: int) -> tuple[int, int]:
    """Grow the columns from `left` to `right` over strokes with no more than a space between."""
    inked = strokes.mean(0) > 0.15
    inked[left:right] = True
    columns = np.flatnonzero(inked)
    words = np.split(columns, np.flatnonzero(np.diff(columns) > len(strokes)) + 1)
    line = next(word for word in words if word[0] <= left <= word[-1])
    return int(line[0]), int(line[-1]) + 1


_SAME_CAMERA = 0.6
"""The least correlation between the outlines of two stretches from one camera."""
_FRAMES_FOR_A_GLANCE, _FRAMES_FOR_A_BACKGROUND = 5, 101


class Survey(NamedTuple):
    cameras: list[int]
    """The camera of each of the store's stretches."""
    backgrounds: Tensor
    watched: Tensor


def survey(store: FrameStore, settings: FootageSettings) -> Survey:
    segments = store.segments()
    cameras = _group(store, segments, settings.cameras)
    backgrounds, watched = [], []
    for camera in range(max(cameras) + 1):
        own = [stretch for stretch, c in zip(segments, cameras, strict=True) if c == camera]
        backgrounds.append(_median_frame(store, own, _FRAMES_FOR_A_BACKGROUND))
        clocks = np.zeros(store.pixels.shape[:2], bool)
        if settings.ignore_clocks:
            clocks = find_clocks(store, own, backgrounds[-1].permute(1, 2, 0).numpy())
        watched.append(torch.from_numpy(~clocks))
    return Survey(cameras, torch.stack(backgrounds), torch.stack(watched))


def _group(store: FrameStore, segments: Sequence[range], most: int) -> list[int]:
    if most == 1:
        return [0] * len(segments)
    leaders: list[Tensor] = []
    cameras = []
    for stretch in segments:
        outline = outlines(_median_frame(store, [stretch], _FRAMES_FOR_A_GLANCE)[None])[0]
        likeness = [float(leader @ outline) for leader in leaders]
        is_new = max(likeness, default=0) < _SAME_CAMERA and bool(outline.any())
        if not leaders or (is_new and len(leaders) < most):
            leaders.append(outline)
            likeness.append(np.inf)
        cameras.append(int(np.argmax(likeness)))
    return cameras


def _median_frame(store: FrameStore, runs: Sequence[range], count: int) -> Tensor:
    rows = np.concatenate([np.arange(run.start, run.stop) for run in runs])
    chosen = rows[np.linspace(0, len(rows) - 1, count).astype(int)]
    return torch.from_numpy(store.pixels.read(chosen.tolist())).median(0).values.permute(2, 0, 1)


_VIDEOS_TO_PROBE = 64


@dataclass
class Prepared:
    ensemble: Ensemble
    store: FrameStore
    split: Split
    source: ClipSource

    @property
    def steps(self) -> int:
        return self.steps_for(len(self.source))

    def steps_for(self, clips: int) -> int:
        """The length of the run, if the footage held so many clips."""
        settings = self.ensemble.recipe.train
        if not self.ensemble.trainable():
            return 0
        by_epochs = math.ceil(settings.epochs * clips / settings.batch)
        return by_epochs if settings.steps is None else settings.steps

    def worth_caching(self, steps: int, frames: int) -> list[Signal]:
        """The slow signals, unless the run is too short to read each frame once."""
        reads = steps * self.ensemble.recipe.train.batch * self.ensemble.setup.history
        return [
            signal for signal in self.ensemble.parts(Signal) if signal.cached and reads > frames
        ]

    def cache_signals(self) -> None:
        for signal in self.worth_caching(self.steps, len(self.store)):
            self.source.cached[signal] = cached_signal(signal, self.ensemble, self.store)

    def summary(self) -> str:
        setup, held = self.ensemble.setup, sum(map(len, self.split.held_back))
        cameras = f" from {setup.cameras} cameras" if setup.cameras > 1 else ""
        clocks = "" if self.ensemble.cameras.watched.all() else " A burnt-in clock will be ignored."
        return (
            f"{duration(self.store.seconds())} of footage{cameras}: {len(self.store):,} frames at "
            f"{setup.width}x{setup.height}, {held:,} held back.{clocks}\n"
            f"{self.ensemble.parameter_count():,} parameters, {self.steps:,} steps."
        )


def prepare(
    recipe: Recipe,
    videos: Mapping[Video, str],
    seed: int,
    folder: Path,
    device: torch.device,
    excerpt: int | None = None,
) -> Prepared:
    """`videos` maps each to its fingerprint, and `folder` takes the frame store.

    An `excerpt` is so many working frames from the start of each video.
    """
    probed = list(videos)[:: -(-len(videos) // _VIDEOS_TO_PROBE)]
    footage = recipe.footage.model_copy(update={"fps": working_rate(probed, recipe.footage.fps)})
    preprocessing = preprocessing_for(footage, [video.probe(as_shown=True) for video in probed])
    Ensemble(recipe, preprocessing)  # Parts that don't fit are refused before any decoding.
    history = recipe.footage.history
    store = FrameStore.open(folder, videos, preprocessing, history, excerpt)
    found = survey(store, recipe.footage)
    split = split_footage(store.segments(), found.cameras, recipe.calibration.holdout, history)

    torch.manual_seed(seed)
    ensemble = Ensemble(recipe, preprocessing, len(found.backgrounds))
    ensemble.cameras.load_state_dict({"backgrounds": found.backgrounds, "watched": found.watched})
    ensemble.to(device).eval().use_channels_last()
    source = ClipSource(ensemble, store, split.clip_ends(history), seed)
    ensemble.fit(Sample(source))
    return Prepared(ensemble, store, split, source)
