"""Saying what a run will take, before any of its slow parts has begun."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from accelerate import Accelerator

from pdiff.console import duration
from pdiff.footage import Video
from pdiff.footage.source import NOMINAL_FPS
from pdiff.recipes import Recipe
from pdiff.training.preparing import Prepared, prepare
from pdiff.training.signal_cache import stand_ins
from pdiff.training.trial import run_trial

_LONG_RUN = 12 * 3600
_PIXELS_DECODED_QUICKLY = 2e9
_EXCERPT_VIDEOS, _EXCERPT_CLIPS = 4, 32


class Forecast(NamedTuple):
    micro_batch: int
    training: float
    """Seconds."""
    caching: float
    """Seconds to work out the slow signals that are not on disk yet."""
    hardware: str

    def __str__(self) -> str:
        cache = f", after {duration(self.caching)} to fill its cache" if self.caching else ""
        text = f"Training will take about {duration(self.training)}{cache} ({self.hardware})."
        if self.training + self.caching < _LONG_RUN:
            return text
        return f"Warning: {text} For less, try --size reduced, --set train.steps=N, or 'fast'."


class Extent(NamedTuple):
    """How much footage there is, by its headers."""

    seconds: float
    working_frames: int
    source_pixels: int

    @classmethod
    def of(cls, videos: Sequence[Video], working_fps: float | None) -> "Extent":
        seconds = working = frames = 0.0
        for video in videos:
            source = video.open()
            fps = source.fps or working_fps or NOMINAL_FPS
            seconds += source.frames / fps
            working += source.frames * min((working_fps or fps) / fps, 1)
            frames += source.frames
        first = videos[0].probe()
        return cls(seconds, round(working), round(frames) * first.width * first.height)

    @property
    def is_slow_to_decode(self) -> bool:
        return self.source_pixels > _PIXELS_DECODED_QUICKLY


def forecast(
    prepared: Prepared, accelerator: Accelerator, steps: int, frames: int, done: int = 0
) -> Forecast:
    """Time a trial, and scale it to what is left of so many steps on so many frames."""
    network, count = prepared.network, accelerator.num_processes
    precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
    hardware = f"{accelerator.device.type}{f' x {count}' if count > 1 else ''}, {precision}"
    if not prepared.steps:
        return Forecast(1, 0, 0, hardware)
    share = -(-network.recipe.train.batch // count)
    slow = prepared.worth_caching(steps, frames)
    with stand_ins(slow, network, prepared.store, prepared.source.cached) as seconds_per_frame:
        trial = run_trial(network, prepared.source, precision, share)
    training = trial.seconds_per_clip * share * (steps - done)
    return Forecast(trial.micro_batch, training, seconds_per_frame * frames, hardware)


def preview(
    recipe: Recipe, videos: Sequence[Video], extent: Extent, accelerator: Accelerator
) -> str:
    """A run's size and length. Footage that is slow to decode is judged by an excerpt."""
    excerpt = recipe.footage.history + _EXCERPT_CLIPS if extent.is_slow_to_decode else None
    chosen = videos[:: -(-len(videos) // _EXCERPT_VIDEOS)] if excerpt else videos
    # An excerpt must never be mistaken for the footage that a cache was made from.
    known = {video: "excerpt" if excerpt else video.fingerprint() for video in chosen}
    with tempfile.TemporaryDirectory(prefix="pdiff-") as scratch:
        prepared = prepare(recipe, known, 0, Path(scratch), accelerator.device, excerpt)
        frames, steps, summary = len(prepared.store), prepared.steps, prepared.summary()
        if excerpt:
            frames = extent.working_frames
            clips = frames * (1 - recipe.calibration.holdout) - len(videos) * recipe.footage.history
            steps = prepared.steps_for(max(round(clips), 1))
            summary = (
                f"By its headers, {duration(extent.seconds)} of footage: {frames:,} frames.\n"
                f"About {prepared.network.parameter_count():,} parameters and {steps:,} steps."
            )
        return f"{summary}\n{forecast(prepared, accelerator, steps, frames)}"
