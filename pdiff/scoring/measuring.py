"""From working frames to each term's pooled error."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pdiff.core.clips import Clips, Reel
from pdiff.core.randomness import ScoringRandom
from pdiff.errors import ModelError
from pdiff.footage import Frame
from pdiff.recipes.schema import Term
from pdiff.scoring.runtime import Runtime

CELL = 4
"""The side of a heat map's cell, in working pixels."""
_DISPLAY_WINDOW = 16


class Measurement(NamedTuple):
    """For B frames and T terms."""

    values: Tensor
    """(B, T): each term's pooled error."""
    maps: Tensor
    """(B, T, h, w): where it lies. A map's peak is its value."""


class Measurer:
    """Measures one unbroken run of working frames, a batch at a time."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._network = runtime, runtime.network
        self._reel: Reel | None = None

    @torch.inference_mode()
    def measure(self, frames: Sequence[Frame]) -> Measurement | None:
        """Measure those of the frames that have a full history, which are the last B."""
        history = self._network.setup.history
        pixels = self._runtime.stack([frame.pixels for frame in frames])
        reel = self._network.reel(pixels, torch.tensor([frame.elapsed for frame in frames]))
        self._reel = reel = reel if self._reel is None else reel.continuing(self._reel, history)
        ends = np.arange(history, len(reel))
        if not len(ends):
            return None
        indices = reel.index(np.array([frame.index for frame in frames[-len(ends) :]]))
        clips = Clips(reel, ends, history, ScoringRandom(self._runtime.seed, indices))
        errors, watched = self._runtime.errors(clips), self._runtime.watched(clips.cameras)
        grid = (self._network.setup.height // CELL, self._network.setup.width // CELL)
        terms = self._network.terms
        pooled = [_pool(errors[name], term, watched, grid) for name, term in terms.items()]
        values, maps = (torch.stack(column, dim=1) for column in zip(*pooled, strict=True))
        if not (finite := values.isfinite().all(0)).all():
            name = list(terms)[int(finite.int().argmin())]
            raise ModelError(f"The term '{name}' is not finite near frame {frames[-1].index}.")
        return Measurement(values, maps)


def _pool(
    error: Tensor, term: Term, watched: Tensor | None, grid: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    error = error[:, None].float()
    if watched is not None:
        # A coarse cell that holds any ignored pixel is ignored whole.
        error = error * (1 - functional.adaptive_max_pool2d(1 - watched, error.shape[2:]))
    cells = _to_grid(error, grid)
    side = max(round((term.window or _DISPLAY_WINDOW) / CELL), 1)
    windows = _window_means(cells, side)[:, 0]
    peak = windows.amax((1, 2))
    if term.window:
        return peak, windows
    mean = error.mean((1, 2, 3))
    return mean, windows * (mean / peak.clamp(min=1e-30))[:, None, None]


def _to_grid(error: Tensor, grid: tuple[int, int]) -> Tensor:
    if error.shape[2] <= grid[0]:
        return functional.interpolate(error, grid)
    return functional.adaptive_avg_pool2d(error, grid)


def _window_means(cells: Tensor, side: int) -> Tensor:
    if side == 1:
        return cells
    padded = functional.pad(cells, ((side - 1) // 2, side // 2) * 2)
    return functional.avg_pool2d(padded, side, stride=1)
