"""An ensemble made ready to score on a device."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from pdiff.core.clips import Clips, FrameBuffer, ScoringRandom
from pdiff.core.postprocessing import Errors
from pdiff.core.registry import blaming
from pdiff.core.signals import Part, Signal, parts_in
from pdiff.errors import ModelError
from pdiff.inference.idle import IdleGate
from pdiff.model.ensemble import Ensemble
from pdiff.model.hardware import autocast, fewer_threads, keep_freed_memory, pick_precision

_GPU_BATCH_FACTOR = 16
_WORTH_THREADS = 8


class Runtime:
    """Runs the models, and keeps nothing of any stream. `plain` is eager, fp32 and every map."""

    def __init__(self, ensemble: Ensemble, seed: int, device: torch.device, plain: bool) -> None:
        settings = ensemble.recipe.inference
        self.ensemble, self.seed, self.device = ensemble.to(device).eval(), seed, device
        on_gpu = device.type == "cuda"
        self.batch = settings.batch * (_GPU_BATCH_FACTOR if on_gpu and not plain else 1)
        self.precision = "fp32"
        if not (plain or ensemble.runs_onnx):
            self.precision = pick_precision(settings.precision, device)
            if settings.compile:
                ensemble.compile_stages()
        if not plain:
            ensemble.use_channels_last()
            keep_freed_memory()
        # Side data can change while the picture doesn't.
        has_side_data = any(part.reads_side_files for part in ensemble.parts(Part))
        self._idle = None if plain or has_side_data else settings.idle
        self._wanted = ensemble.wanted_maps()
        if plain:
            self._wanted = {name: set(ensemble.models[name].maps) for name in self._wanted}
        self._sequential = {
            name: [p for p in parts_in(model) if isinstance(p, Signal) and p.is_sequential]
            for name, model in ensemble.models.items()
        }
        self.passes_observations = False
        """Whether the post-processor gets the models' observations even if it doesn't ask."""
        self._threads = None
        if settings.threads == "per-model" and not (on_gpu or plain):
            self._threads = ThreadPoolExecutor(torch.get_num_threads(), "pdiff-model")

    def idle_gate(self) -> IdleGate | None:
        """A new one for a stream, if the recipe spares still frames."""
        if self._idle is None:
            return None
        ensemble = self.ensemble
        watched = ensemble.scene.watched.any(0).cpu().numpy()
        history, lookahead = ensemble.setup.history, ensemble.postprocessor.lookahead
        return IdleGate(self._idle, watched, history, lookahead)

    def tune_process(self) -> None:
        """Suit the libraries to small models. It lasts for the process, so only commands ask."""
        if self._threads:
            cv2.setNumThreads(1)  # Handing a small picture over costs more than filtering it.
            # Gated batches differ in size, and oneDNN would keep a kernel for a thousand of them.
            for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
                os.environ.setdefault(cache, "32")

    def staging(self, *shape: int) -> Tensor:
        """Empty bytes, in memory that the device reads quickly."""
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")

    def stack(self, pictures: Sequence[Any]) -> Tensor:
        """Arrays, or tensors that are on the device already, as one tensor."""
        if isinstance(pictures[0], Tensor):
            return torch.stack(list(pictures))
        stacked = self.staging(len(pictures), *pictures[0].shape)
        np.stack(pictures, out=stacked.numpy())
        return stacked

    @contextmanager
    def working(self) -> Iterator[None]:
        """The state of torch that scoring needs on this thread."""
        with fewer_threads(1 if self._threads else None), torch.inference_mode():
            yield

    def pool(
        self, buffer: FrameBuffer, numbers: Sequence[int], watched: Sequence[Tensor | None]
    ) -> Errors | None:
        """The pooled errors of every clip in a buffer, given each one's frame number and mask."""
        return self.pool_errors(self.errors(buffer, numbers), watched)

    def errors(self, buffer: FrameBuffer, numbers: Sequence[int]) -> Errors | None:
        """What the models give for every clip in a buffer."""
        history = self.ensemble.setup.history
        ends = np.array([row for run in buffer.runs for row in run.rows[history:]], int)
        each = self._threads.map if self._threads and len(ends) >= _WORTH_THREADS else map
        run = partial(self._errors_of, buffer, ends, buffer.index(np.array(numbers, int)))
        found = {name: error for own in each(run, self._wanted) for name, error in own.items()}
        if not len(ends):
            return None
        wanted = self.ensemble.postprocessor.wanted
        maps = {name: found[name] for name in wanted if found[name].ndim == 3}
        maps |= {name: values for name, values in found.items() if values.ndim == 4}
        scalars = {name: found[name] for name in wanted if found[name].ndim == 1}
        cameras = buffer.take(buffer.cameras, ends - 1)
        elapsed = buffer.take(buffer.elapsed, ends[:, None] + np.arange(1 - history, 1))
        return Errors(maps, scalars, cameras, buffer.times[ends], elapsed)

    def pool_errors(self, errors: Errors | None, watched: Sequence[Tensor | None]) -> Errors | None:
        if errors is None:
            return None
        postprocessor = self.ensemble.postprocessor
        with blaming(postprocessor):
            pooled = postprocessor.pool(errors, _stacked(watched))
        for name, values in (*pooled.maps.items(), *pooled.scalars.items()):
            self.require_finite(values.numpy(force=True), f"The term '{name}'", pooled.times)
        return pooled

    def advance(self, buffer: FrameBuffer) -> None:
        """Show a buffer to the sequential signals, and compute no errors."""
        with autocast(self.precision, self.device):
            for name in self._wanted:
                self._advance(buffer, name)

    def _advance(self, buffer: FrameBuffer, name: str) -> None:
        """A model's sequential signals must see every frame, whether or not a clip asks for it."""
        for signal in self._sequential[name]:
            buffer.values(signal)

    def with_every_map(self) -> "Runtime":
        """One that also computes the maps which the score doesn't use."""
        other = copy(self)
        other._wanted = {name: set(model.maps) for name, model in self.ensemble.models.items()}
        return other

    @staticmethod
    def require_finite(values: np.ndarray, subject: str, times: np.ndarray) -> None:
        """NaN is never above a threshold, so it would pass for normal."""
        if not (finite := np.isfinite(values)).all():
            time = times[np.argwhere(~finite)[0, 0]]
            raise ModelError(f"{subject} is not finite at {time:.1f} s.")

    @torch.inference_mode()
    def _errors_of(
        self, buffer: FrameBuffer, ends: np.ndarray, numbers: Tensor, name: str
    ) -> dict[str, Tensor]:
        model = self.ensemble.models[name]
        # Each model draws from the start, so that its noise doesn't depend on the others.
        clips = Clips(buffer, ends, model.setup.history, ScoringRandom(self.seed, numbers))
        with autocast(self.precision, self.device), blaming(model):
            self._advance(buffer, name)
            if not len(ends):
                return {}
            errors = model.errors(clips, self._wanted[name])
            observes = self.passes_observations or self.ensemble.postprocessor.reads_observations
            observed = model.observed(clips) if observes else None
        for title, error in errors.items():
            grid = error.shape[-2:] if error.ndim > 1 else ()
            model.require_shape(error, (len(clips), *grid))
            if model.is_inspected:
                model.record(f"errors.{title}", error[0])
        if observed is not None:
            errors = errors | {"observed": observed}
        return {f"{name}.{title}": error.float() for title, error in errors.items()}


def _stacked(masks: Sequence[Tensor | None]) -> Tensor | None:
    """(B or 1, 1, H, W), or None if no frame has a mask."""
    given = next((mask for mask in masks if mask is not None), None)
    if given is None:
        return None
    if all(mask is given for mask in masks):
        return given[None, None]
    return torch.stack([torch.ones_like(given) if m is None else m for m in masks])[:, None]
