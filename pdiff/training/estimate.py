"""Finding the micro-batch that fits in memory, and estimating how long a run will take."""

import math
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
from pdiff.training.prepare import Prepared, fingerprints_of, prepare
from pdiff.video.source import NOMINAL_FPS, Video

# Larger passes are no quicker on a CPU. A fixed figure also keeps a resumed run's sums the same.
_CPU_BYTES = 2 * 2**30
_SHARE_OF_FREE_GPU_MEMORY = 0.5
_SLOW_PASS_SECONDS = 2.0
_LONG_RUN_SECONDS = 12 * 3600

_PIXELS_DECODED_QUICKLY = 2e9
_EXCERPT_VIDEOS = 4
_EXCERPT_CLIPS = 32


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
        if self.training + self.caching < _LONG_RUN_SECONDS:
            return text
        return f"Warning: {text} For less, try --size reduced, --set train.steps=N, or 'fast'."


class FootageSize(NamedTuple):
    """How much footage there is, by its headers."""

    seconds: float
    working_frames: int
    source_pixels: int

    @classmethod
    def of(cls, videos: Sequence[Video], working_fps: float | None) -> "FootageSize":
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
    """Time a few passes, and scale them to what is left of so many steps on so many frames."""
    ensemble = prepared.ensemble
    processes = accelerator.num_processes
    precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
    devices = accelerator.device.type
    if processes > 1:
        devices += f" x {processes}"
    hardware = f"{devices}, {precision}"
    if not prepared.steps:
        return TimeEstimate(1, 0, 0, hardware)
    share = math.ceil(ensemble.recipe.train.batch / processes)
    slow = prepared.worth_caching(steps, frames)
    with stand_ins(slow, ensemble, prepared.store, prepared.source.cached) as seconds_per_frame:
        micro_batch, seconds_per_clip = find_micro_batch(
            ensemble, prepared.source, precision, share
        )
    training = seconds_per_clip * share * (steps - done)
    return TimeEstimate(micro_batch, training, seconds_per_frame * frames, hardware)


def preview(
    recipe: Recipe, videos: Sequence[Video], size: FootageSize, accelerator: Accelerator
) -> str:
    """A run's size and length. Footage that is slow to decode is judged by an excerpt."""
    if size.is_slow_to_decode:
        excerpt = recipe.footage.history + _EXCERPT_CLIPS
        chosen = videos[:: math.ceil(len(videos) / _EXCERPT_VIDEOS)]
        # An excerpt must never be mistaken for the footage that a cache was made from.
        known = dict.fromkeys(chosen, "excerpt")
    else:
        excerpt = None
        known = fingerprints_of(recipe, videos)
    with tempfile.TemporaryDirectory(prefix="pdiff-") as scratch:
        prepared = prepare(recipe, known, 0, Path(scratch), accelerator.device, excerpt)
        frames = len(prepared.store)
        steps = prepared.steps
        summary = prepared.summary()
        if excerpt:
            frames = size.working_frames
            clips = frames * (1 - recipe.calibration.holdout) - len(videos) * recipe.footage.history
            steps = prepared.steps_for(max(round(clips), 1))
            summary = (
                f"By its headers, {duration(size.seconds)} of footage: {frames:,} frames.\n"
                f"About {prepared.ensemble.parameter_count():,} parameters and {steps:,} steps."
            )
        return f"{summary}\n{estimate_time(prepared, accelerator, steps, frames)}"


def find_micro_batch(
    ensemble: Ensemble, source: ClipSource, precision: str, share: int
) -> tuple[int, float]:
    """How many of `share` clips fit in one pass, and the seconds that a clip then takes.

    The ensemble is left as it was.
    """
    device = ensemble.device
    buffers = [buffer.clone() for buffer in ensemble.buffers()]

    def timed_pass(count: int) -> float:
        started = time.monotonic()
        with autocast(precision, device):
            losses = ensemble.train()(source.sample(count))
            loss = torch.stack(list(losses.values())).sum()
        loss.backward()
        loss.item()  # Waits for the GPU.
        return (time.monotonic() - started) / count

    # One clip's memory is its frames, and the activations that autograd keeps for it.
    weights = {parameter.data_ptr() for parameter in ensemble.parameters()}
    activations: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            activations[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        seconds = timed_pass(1)
    setup = ensemble.setup
    frame_bytes = 4 * (setup.history + 1) * setup.channels * setup.height * setup.width
    fitting = max(memory_budget(device) // (sum(activations.values()) + frame_bytes), 1)
    asked_for = ensemble.recipe.train.micro_batch
    micro_batch = min(asked_for or fitting, share)

    while seconds < _SLOW_PASS_SECONDS or device.type == "cuda":
        try:
            seconds = min(timed_pass(micro_batch) for _ in range(2))
            break
        except torch.OutOfMemoryError:
            # Jobs that start together each see the same memory as free.
            if asked_for or micro_batch == 1:
                raise
            micro_batch //= 2

    ensemble.zero_grad()
    for buffer, before in zip(ensemble.buffers(), buffers, strict=True):
        buffer.copy_(before)
    return micro_batch, seconds


def memory_budget(device: torch.device) -> int:
    """The bytes that one pass may take. Other jobs may hold most of a GPU."""
    if device.type != "cuda":
        return _CPU_BYTES
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int((free + cached) * _SHARE_OF_FREE_GPU_MEMORY)
