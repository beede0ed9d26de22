"""Everything before the first step: decoding, estimating backgrounds, building and fitting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from pdiff.console import duration
from pdiff.core.registry import blaming
from pdiff.core.signals import Part, Signal, parts_in
from pdiff.errors import PluginError
from pdiff.model.ensemble import Ensemble, preprocessing_for, side_fingerprints
from pdiff.recipes.schema import Recipe
from pdiff.training.cache import cached_signal
from pdiff.training.data import ClipSource, FrameStore, Sample, Split, split_footage
from pdiff.training.starting import Start, own_weights
from pdiff.video.reader import working_rate
from pdiff.video.source import Video

_VIDEOS_TO_PROBE = 64
_BLACK = 20  # Grey levels.


@dataclass
class Prepared:
    ensemble: Ensemble
    store: FrameStore
    split: Split
    source: ClipSource
    videos: list[Video]

    def video_of(self, rows: range) -> Video:
        return self.videos[self.store.rows["video"][rows.start]]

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
        """The sequential signals, and the slow ones unless the run reads too few frames."""
        reads = steps * self.ensemble.recipe.train.batch * self.ensemble.setup.history
        signals = [s for s in self.ensemble.parts(Signal) if s not in self.ensemble.aliases]
        return [s for s in signals if s.is_sequential or (s.cached and reads > frames)]

    def cache_signals(self) -> None:
        for signal in self.worth_caching(self.steps, len(self.store)):
            self.source.cached[signal] = cached_signal(signal, self.ensemble, self.store)

    def summary(self) -> str:
        setup, held = self.ensemble.setup, sum(map(len, self.split.held_back))
        cameras = f" from {setup.cameras} cameras" if setup.cameras > 1 else ""
        masked = float((~self.ensemble.scene.watched).float().mean((1, 2)).max())
        mask = f" {masked:.1%} of the picture, such as a clock, will be ignored." if masked else ""
        return (
            f"{duration(self.store.seconds())} of footage{cameras}: {len(self.store):,} frames at "
            f"{setup.width}x{setup.height}, {held:,} held out for calibration."
            f"{mask}{self._remark()}\n"
            f"{self.ensemble.parameter_count():,} parameters, {self.steps:,} steps."
        )

    def _remark(self) -> str:
        """On footage that has little to teach."""
        if self.store.rows["activity"].any():
            return ""
        is_black = self.store.pixels.read([0, len(self.store) - 1]).mean() < _BLACK
        what = "The footage is all black" if is_black else "Nothing moves in the footage"
        return f"\n{what}, so the model will treat any movement as an anomaly."


def fingerprints_of(recipe: Recipe, videos: Sequence[Video]) -> dict[Video, str]:
    """Each video's fingerprint, and after a `+` that of any side data that the recipe reads."""
    side = side_fingerprints(recipe, videos)
    return {v: v.fingerprint() + (f"+{side[v]}" if v in side else "") for v in videos}


def of_video(fingerprint: str) -> str:
    """Without the side data's."""
    return fingerprint.partition("+")[0]


def prepare(
    recipe: Recipe,
    videos: Mapping[Video, str],
    seed: int,
    folder: Path,
    device: torch.device,
    excerpt: int | None = None,
    start: Start | None = None,
) -> Prepared:
    """`videos` maps each to its fingerprint, and `folder` takes the frame store.

    An `excerpt` is so many working frames from the start of each video. `start` gives weights
    that take the place of what fitting leaves.
    """
    probed = list(videos)[:: math.ceil(len(videos) / _VIDEOS_TO_PROBE)]
    footage = recipe.footage.model_copy(update={"fps": working_rate(probed, recipe.footage.fps)})
    preprocessing = preprocessing_for(footage, [video.probe(as_shown=True) for video in probed])
    # Parts that don't fit are refused here, before any decoding.
    unfitted = Ensemble(recipe, preprocessing)
    if start:
        start(unfitted)
    scene = unfitted.scene
    del unfitted
    history = recipe.footage.history
    store = FrameStore.open(folder, videos, preprocessing, history, excerpt)
    rows = store.segments()
    segments = [store.segment(own) for own in rows]
    with blaming(scene):
        cameras = scene.group(segments)
    if len(cameras) != len(segments) or set(cameras) != set(range(max(cameras) + 1)):
        raise PluginError(f"The scene '{scene.name}' must number every segment's camera from 0.")
    store.cameras = np.repeat(cameras, list(map(len, rows)))
    split = split_footage(rows, cameras, recipe.calibration.holdout, history)

    torch.manual_seed(seed)
    ensemble = Ensemble(recipe, preprocessing, max(cameras) + 1)
    for camera in range(ensemble.setup.cameras):
        own = [segment for segment, c in zip(segments, cameras, strict=True) if c == camera]
        with blaming(scene), torch.no_grad():
            ensemble.scene.estimate(camera, own)
    ensemble.to(device).eval().use_channels_last()
    source = ClipSource(ensemble, store, split.clip_ends(history), seed)
    source.make_cache = partial(cached_signal, ensemble=ensemble, store=store)
    taken = start(ensemble) if start else {}
    for part in ensemble.parts(Part):
        within = parts_in(part)
        # A part that is given all of its weights needs no download.
        is_given = all(own_weights(p).keys() == taken.get(p, {}).keys() for p in within)
        with blaming(part), torch.no_grad():
            if not (is_given and taken.get(part)):
                part.fit(Sample(source))
            for inner in taken.keys() & within:
                inner.load_state_dict(taken[inner], strict=False)
        source.cached.clear()  # Fitting may have changed what the part gives.
    ensemble.share_signals()
    return Prepared(ensemble, store, split, source, list(videos))
