"""The one streaming scorer, behind files, arrays and live cameras alike."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from pdiff.background import prefetched
from pdiff.footage import Frame, batches
from pdiff.scoring.fusion import Fusion
from pdiff.scoring.measuring import Measurer
from pdiff.scoring.runtime import Runtime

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
            if batch[0].fresh:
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
