"""One camera's run."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pdiff.core.clips import Clips, FrameBuffer, ScoringRandom
from pdiff.core.ops import box_mean, shrink
from pdiff.errors import ModelError
from pdiff.inference.fusion import Fusion
from pdiff.inference.runtime import Runtime
from pdiff.prefetch import prefetched
from pdiff.recipes.schema import Term
from pdiff.video.frames import Frame, batches

CELL = 4
"""The side of a heat map's cell, in working pixels."""
_DISPLAY_WINDOW = 16


class Measurer:
    """Measures one unbroken run of working frames, a batch at a time."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._ensemble = runtime, runtime.ensemble
        self._buffer: FrameBuffer | None = None

    @torch.inference_mode()
    def measure(self, frames: Sequence[Frame], ignored: np.ndarray | None = None) -> Tensor | None:
        """(B, terms, h, w) for the last B frames, which have a full history.

        A map's peak is the term's pooled error, and the rest shows where that lies.
        """
        history = self._ensemble.setup.history
        pixels = self._runtime.stack([frame.pixels for frame in frames])
        buffer = self._ensemble.buffer(pixels, torch.tensor([frame.elapsed for frame in frames]))
        self._buffer = buffer = (
            buffer if self._buffer is None else buffer.continuing(self._buffer, history)
        )
        ends = np.arange(history, len(buffer))
        if not len(ends):
            return None
        indices = buffer.index(np.array([frame.index for frame in frames[-len(ends) :]]))
        clips = Clips(buffer, ends, history, ScoringRandom(self._runtime.seed, indices))
        errors, watched = self._runtime.errors(clips), self._runtime.watched(clips.cameras, ignored)
        grid = (self._ensemble.setup.height // CELL, self._ensemble.setup.width // CELL)
        terms = self._ensemble.terms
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


_BATCHES_AHEAD = 4


class FrameScore(NamedTuple):
    """One source frame's result. A frame between working frames repeats the earlier one's."""

    frame: int
    time: float
    score: float | None = None
    """Higher is more anomalous. None for a lost frame, and while history fills."""
    raw: float | None = None
    """The score with no filtering over time."""
    terms: np.ndarray | None = None
    """Each term's part of the score, in the order of `Detector.terms`."""
    heat: np.ndarray | None = None
    """A coarse map over the whole frame of how far each place is above normal."""


class Scorer:
    """Scores one video or camera. Results come in order, each as soon as its look-ahead is in."""

    def __init__(
        self,
        runtime: Runtime,
        fusion: Fusion,
        ignored: Callable[[], np.ndarray | None] = lambda: None,
    ) -> None:
        """`ignored` gives a mask of the working size. It is asked when frames are scored."""
        self._runtime, self._fusion, self._ignored = runtime, fusion, ignored
        self._restart()

    def feed(self, frames: Iterable[Frame]) -> list[FrameScore]:
        """Take any number of frames. More at once is quicker, and gives the same scores."""
        results: list[FrameScore] = []
        for batch in batches(frames, self._runtime.batch):
            if batch[0].discontinuity:
                results += self.flush()
            with self._runtime.working():
                self._measure(batch)
                results += self._release(self._fusion.reach)
        return results

    def flush(self) -> list[FrameScore]:
        """Give the results that were waiting for later frames, and forget the history."""
        with self._runtime.working():
            results = self._release(0)
        self._restart()
        return results

    def run(self, frames: Iterable[Frame]) -> Iterator[FrameScore]:
        """Score frames to their end, while another thread makes them. That one starts at once."""
        return self._through(prefetched(batches(frames, self._runtime.batch), _BATCHES_AHEAD))

    def _through(self, ready: Iterable[list[Frame]]) -> Iterator[FrameScore]:
        for batch in ready:
            yield from self.feed(batch)
        yield from self.flush()

    def _restart(self) -> None:
        self._measurer = Measurer(self._runtime)
        self._waiting: deque[tuple[Frame, bool]] = deque()
        # Scaled maps: some of frames already released, as context, and then the waiting ones'.
        self._maps = torch.empty(0, device=self._runtime.device)
        self._released = 0
        self._latest = FrameScore(0, 0.0)

    def _measure(self, batch: list[Frame]) -> None:
        working = [frame for frame in batch if frame.pixels is not None]
        measured = set()
        if working and (maps := self._measurer.measure(working, self._ignored())) is not None:
            self._maps = torch.cat([self._maps, self._fusion.scaled(maps)])
            measured = {frame.index for frame in working[-len(maps) :]}
        self._waiting.extend((frame, frame.index in measured) for frame in batch)

    def _release(self, lookahead: int) -> list[FrameScore]:
        rows = range(self._released, len(self._maps) - lookahead)
        fused = self._fusion.fuse(self._maps, slice(rows.start, rows.stop)) if rows else ()
        ready = deque(zip(*fused, strict=True))
        results = []
        while self._waiting and (ready or not self._waiting[0][1]):
            frame, measured = self._waiting.popleft()
            if measured:
                self._latest = FrameScore(frame.index, frame.time, *ready.popleft())
            repeated = () if frame.lost else self._latest[2:]
            results.append(FrameScore(frame.index, frame.time, *repeated))
        released = rows.start + len(rows)
        self._released = min(released, self._fusion.reach)
        self._maps = self._maps[released - self._released :]
        return results
