"""Everything before the first step: decoding, surveying, building and fitting."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from pdiff.console import duration
from pdiff.core.signal import Signal
from pdiff.footage import Video
from pdiff.network.network import Network
from pdiff.network.sizing import preparation_for
from pdiff.recipes import Recipe
from pdiff.training.batches import ClipSource, Sample
from pdiff.training.holdout import Split, split_footage
from pdiff.training.signal_cache import cached_signal
from pdiff.training.store import FrameStore
from pdiff.training.survey import survey

_VIDEOS_TO_PROBE = 64


@dataclass
class Prepared:
    network: Network
    store: FrameStore
    split: Split
    source: ClipSource

    @property
    def steps(self) -> int:
        return self.steps_for(len(self.source))

    def steps_for(self, clips: int) -> int:
        """The length of the run, if the footage held so many clips."""
        settings = self.network.recipe.train
        if not self.network.trainable():
            return 0
        by_epochs = math.ceil(settings.epochs * clips / settings.batch)
        return by_epochs if settings.steps is None else settings.steps

    def worth_caching(self, steps: int, frames: int) -> list[Signal]:
        """The slow signals, unless the run is too short to read each frame once."""
        reads = steps * self.network.recipe.train.batch * self.network.setup.history
        return [signal for signal in self.network.parts(Signal) if signal.cached and reads > frames]

    def cache_signals(self) -> None:
        for signal in self.worth_caching(self.steps, len(self.store)):
            self.source.cached[signal] = cached_signal(signal, self.network, self.store)

    def summary(self) -> str:
        setup, held = self.network.setup, sum(map(len, self.split.held_back))
        cameras = f" from {setup.cameras} cameras" if setup.cameras > 1 else ""
        clocks = "" if self.network.cameras.watched.all() else " A burnt-in clock will be ignored."
        return (
            f"{duration(self.store.seconds())} of footage{cameras}: {len(self.store):,} frames at "
            f"{setup.width}x{setup.height}, {held:,} held back.{clocks}\n"
            f"{self.network.parameter_count():,} parameters, {self.steps:,} steps."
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
    preparation = preparation_for(recipe.footage, [video.probe() for video in probed])
    Network(recipe, preparation)  # Parts that don't fit are refused before any decoding.
    history = recipe.footage.history
    store = FrameStore.open(folder, videos, preparation, history, excerpt)
    found = survey(store, recipe.footage)
    split = split_footage(store.stretches(), found.cameras, recipe.calibration.holdout, history)

    torch.manual_seed(seed)
    network = Network(recipe, preparation, len(found.backgrounds))
    network.cameras.load_state_dict({"backgrounds": found.backgrounds, "watched": found.watched})
    network.to(device).eval().use_channels_last()
    source = ClipSource(network, store, split.clip_ends(history), seed)
    network.fit(Sample(source))
    return Prepared(network, store, split, source)
