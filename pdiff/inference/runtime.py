"""A network made ready to score on a device."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdiff.core.clips import Clips
from pdiff.model.ensemble import Ensemble
from pdiff.model.hardware import autocast, pick_precision

_GPU_BATCH_FACTOR = 16
_WORTH_THREADS = 8


class Runtime:
    """Gives each term's error map. `plain` is the papers' way: eager, fp32, every map."""

    def __init__(self, ensemble: Ensemble, seed: int, device: torch.device, plain: bool) -> None:
        settings = ensemble.recipe.score
        self.ensemble, self.seed, self.device = ensemble.to(device).eval(), seed, device
        on_gpu = device.type == "cuda"
        self.batch = settings.batch * (_GPU_BATCH_FACTOR if on_gpu and not plain else 1)
        self.precision = "fp32" if plain else pick_precision(settings.precision, device)
        self._wanted: dict[str, set[str]] = {}
        for term in ensemble.terms.values():
            model = str(term.model)
            maps = ensemble.models[model].maps if plain else [term.map]
            self._wanted.setdefault(model, set()).update(maps)
        if not plain:
            ensemble.use_channels_last()
            if settings.compile:
                ensemble.compile_stages()
        self._pool = None
        if settings.threads == "per-model" and not (on_gpu or plain):
            self._pool = ThreadPoolExecutor(torch.get_num_threads(), "pdiff-model")
            # Gated batches differ in size, and torch would keep a kernel for a thousand of them.
            for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
                os.environ.setdefault(cache, "32")
        self._has_clocks = not ensemble.cameras.watched.all()

    def watched(self, cameras: Tensor, ignored: np.ndarray | None) -> Tensor | None:
        """(B or 1, 1, H, W): 1 where pixels are neither a clock nor ignored. None if all are."""
        if ignored is None and not self._has_clocks:
            return None
        watched = self.ensemble.cameras.watched
        if ignored is not None:
            watched = watched & ~torch.from_numpy(ignored).to(self.device)
        return (watched if len(watched) == 1 else watched[cameras])[:, None].float()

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
        before = torch.get_num_threads()
        alone = self._pool is not None and before > 1
        if alone:
            torch.set_num_threads(1)
        try:
            with torch.inference_mode():
                yield
        finally:
            if alone:
                torch.set_num_threads(before)

    def errors(self, clips: Clips) -> dict[str, Tensor]:
        each = self._pool.map if self._pool and len(clips) >= _WORTH_THREADS else map
        found = each(partial(self._errors_of, clips), self._wanted)
        maps = dict(zip(self._wanted, found, strict=True))
        return {name: maps[str(term.model)][term.map] for name, term in self.ensemble.terms.items()}

    @torch.inference_mode()
    def _errors_of(self, clips: Clips, name: str) -> dict[str, Tensor]:
        model = self.ensemble.models[name]
        # Each model draws from the start, so that its noise doesn't depend on the others.
        own = replace(clips, random=copy(clips.random))
        with autocast(self.precision, self.device):
            maps = model.errors(own, self._wanted[name])
        for error in maps.values():
            model.require_shape(error, (len(clips), *error.shape[-2:]))
        return maps
