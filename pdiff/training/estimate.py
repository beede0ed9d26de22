"""Finding the micro-batch that fits in memory, and estimating how long a run will take."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from pdiff.console import duration
from pdiff.model.ensemble import Ensemble
from pdiff.model.hardware import autocast
from pdiff.recipes.schema import Recipe
from pdiff.training.cache import stand_ins
from pdiff.training.data import ClipSource
from pdiff.training.prepare import Prepared, prepare
from pdiff.video.source import NOMINAL_FPS, Video

# Larger passes are no quicker on a CPU. A fixed figure also keeps a resumed run's sums the same.
_CPU_BYTES = 2 * 2**30
_SHARE_OF_A_GPU = 0.5
_SLOW_PASS = 2.0


class Trial(NamedTuple):
    micro_batch: int
    seconds_per_clip: float


def find_batch_size(ensemble: Ensemble, source: ClipSource, precision: str, share: int) -> Trial:
    """Try passes of up to `share` clips. The network is left as it was."""
    device = ensemble.cameras.watched.device
    buffers = [buffer.clone() for buffer in ensemble.buffers()]

    def timed_pass(count: int) -> float:
        started = time.monotonic()
        with autocast(precision, device):
            loss = torch.stack([*ensemble.train()(source.sample(count)).values()]).sum()
        loss.backward()
        loss.item()
        return (time.monotonic() - started) / count

    weights = {parameter.data_ptr() for parameter in ensemble.parameters()}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        seconds = timed_pass(1)
    budget = _CPU_BYTES
    if device.type == "cuda":
        budget = int(torch.cuda.get_device_properties(device).total_memory * _SHARE_OF_A_GPU)
    setup = ensemble.setup
    frames = 4 * (setup.history + 1) * setup.channels * setup.height * setup.width
    fitting = max(budget // (sum(kept.values()) + frames), 1)
    micro_batch = min(ensemble.recipe.train.micro_batch or fitting, share)
    if seconds < _SLOW_PASS or device.type == "cuda":
        seconds = min(timed_pass(micro_batch) for _ in range(2))

    ensemble.zero_grad()
    for buffer, before in zip(ensemble.buffers(), buffers, strict=True):
        buffer.copy_(before)
    return Trial(micro_batch, seconds)


_LONG_RUN = 12 * 3600
_PIXELS_DECODED_QUICKLY = 2e9
_EXCERPT_VIDEOS, _EXCERPT_CLIPS = 4, 32


class TimeEstimate(NamedTuple):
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


def estimate_time(
    prepared: Prepared, accelerator: Accelerator, steps: int, frames: int, done: int = 0
) -> TimeEstimate:
    """Time a trial, and scale it to what is left of so many steps on so many frames."""
    ensemble, count = prepared.ensemble, accelerator.num_processes
    precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
    hardware = f"{accelerator.device.type}{f' x {count}' if count > 1 else ''}, {precision}"
    if not prepared.steps:
        return TimeEstimate(1, 0, 0, hardware)
    share = -(-ensemble.recipe.train.batch // count)
    slow = prepared.worth_caching(steps, frames)
    with stand_ins(slow, ensemble, prepared.store, prepared.source.cached) as seconds_per_frame:
        trial = find_batch_size(ensemble, prepared.source, precision, share)
    training = trial.seconds_per_clip * share * (steps - done)
    return TimeEstimate(trial.micro_batch, training, seconds_per_frame * frames, hardware)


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
                f"About {prepared.ensemble.parameter_count():,} parameters and {steps:,} steps."
            )
        return f"{summary}\n{estimate_time(prepared, accelerator, steps, frames)}"
