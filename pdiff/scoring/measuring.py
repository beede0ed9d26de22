"""From working frames to each term's pooled error."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pdiff.core.clips import Clips, Reel
from pdiff.core.filters import box_mean, shrink
from pdiff.core.randomness import ScoringRandom
from pdiff.errors import ModelError
from pdiff.footage import Frame
from pdiff.recipes.schema import Term
from pdiff.scoring.runtime import Runtime

CELL = 4
"""The side of a heat map's cell, in working pixels."""
_DISPLAY_WINDOW = 16


class Measurer:
    """Measures one unbroken run of working frames, a batch at a time."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._network = runtime, runtime.network
        self._reel: Reel | None = None

    @torch.inference_mode()
    def measure(self, frames: Sequence[Frame], ignored: np.ndarray | None = None) -> Tensor | None:
        """(B, terms, h, w) for the last B frames, which have a full history.

        A map's peak is the term's pooled error, and the rest shows where that lies.
        """
        history = self._network.setup.history
        pixels = self._runtime.stack([frame.pixels for frame in frames])
        reel = self._network.reel(pixels, torch.tensor([frame.elapsed for frame in frames]))
        self._reel = reel = reel if self._reel is None else reel.continuing(self._reel, history)
        ends = np.arange(history, len(reel))
        if not len(ends):
            return None
        indices = reel.index(np.array([frame.index for frame in frames[-len(ends) :]]))
        clips = Clips(reel, ends, history, ScoringRandom(self._runtime.seed, indices))
        errors, watched = self._runtime.errors(clips), self._runtime.watched(clips.cameras, ignored)
        grid = (self._network.setup.height // CELL, self._network.setup.width // CELL)
        terms = self._network.terms
        pooled = [_pool(errors[name], term, watched, grid) for name, term in terms.items()]
        maps = torch.stack(pooled, dim=1)
        if not (finite := maps.sum((0, 2, 3)).isfinite()).all():
            name = list(terms)[int(finite.int().argmin())]
            raise ModelError(f"The term '{name}' is not finite near frame {frames[-1].index}.")
        return maps


def _pool(error: Tensor, term: Term, watched: Tensor | None, grid: tuple[int, int]) -> Tensor:
    error = error[:, None].float()
    cells = _to_grid(error, grid)
    if watched is not None:
        # A coarse cell that holds any ignored pixel is ignored whole.
        coarsest = min(error.shape[2:], cells.shape[2:])
        cells = cells * _to_grid(1 - functional.adaptive_max_pool2d(1 - watched, coarsest), grid)
    windows = box_mean(cells, max(round((term.window or _DISPLAY_WINDOW) / CELL), 1))[:, 0]
    if term.window:
        return windows
    return windows * (cells.mean((1, 2, 3)) / windows.amax((1, 2)).clamp(min=1e-30))[:, None, None]


def _to_grid(error: Tensor, grid: tuple[int, int]) -> Tensor:
    if error.shape[2] <= grid[0]:
        return functional.interpolate(error, grid)
    if error.shape[2:] == (grid[0] * CELL, grid[1] * CELL):
        return shrink(error, CELL)
    return functional.adaptive_avg_pool2d(error, grid)
