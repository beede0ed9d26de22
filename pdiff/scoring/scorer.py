"""The one streaming scorer, behind files, arrays and live cameras alike."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pdiff.background import prefetched
from pdiff.footage import Frame
from pdiff.scoring.fusion import Fusion
from pdiff.scoring.measuring import Measurer
from pdiff.scoring.runtime import Runtime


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

    def __init__(self, runtime: Runtime, fusion: Fusion) -> None:
        self._runtime, self._fusion = runtime, fusion
        self._restart()

    def feed(self, frames: Iterable[Frame]) -> list[FrameScore]:
        """Take any number of frames. More at once is quicker, and gives the same scores."""
        results: list[FrameScore] = []
        for batch in batches(frames, self._runtime.batch):
            if batch[0].fresh:
                results += self.flush()
            self._measure(batch)
            results += self._release(self._fusion.reach)
        return results

    def flush(self) -> list[FrameScore]:
        """Give the results that were waiting for later frames, and forget the history."""
        results = self._release(0)
        self._restart()
        return results

    def run(self, frames: Iterable[Frame]) -> Iterator[FrameScore]:
        """Score frames to their end, while another thread makes them."""
        for batch in prefetched(batches(frames, self._runtime.batch)):
            yield from self.feed(batch)
        yield from self.flush()

    def _restart(self) -> None:
        self._measurer = Measurer(self._runtime)
        self._waiting: deque[tuple[Frame, np.ndarray | None]] = deque()
        # Rows of scaled terms: some already released, as context, and then the waiting ones.
        self._terms = np.empty((0, len(self._runtime.network.terms)))
        self._released = 0
        self._latest = FrameScore(0, 0.0)

    def _measure(self, batch: list[Frame]) -> None:
        working = [frame for frame in batch if frame.pixels is not None]
        heats = {}
        if working and (measured := self._measurer.measure(working)):
            terms = self._fusion.scaled(measured.values.cpu().double()).numpy()
            self._terms = np.concatenate([self._terms, terms])
            indices = (frame.index for frame in working[-len(terms) :])
            heats = dict(zip(indices, self._fusion.heat(measured.maps).cpu().numpy(), strict=True))
        self._waiting.extend((frame, heats.get(frame.index)) for frame in batch)

    def _release(self, lookahead: int) -> list[FrameScore]:
        ready, row = len(self._terms) - lookahead, self._released
        if row < ready:
            fused = self._fusion.fuse(self._terms)
            scores, raws = fused.score.tolist(), fused.raw.tolist()
        results = []
        while self._waiting and (self._waiting[0][1] is None or row < ready):
            frame, heat = self._waiting.popleft()
            place = frame.index, frame.time
            if heat is not None:
                self._latest = FrameScore(*place, scores[row], raws[row], fused.terms[row], heat)
                results.append(self._latest)
                row += 1
            else:
                results.append(FrameScore(*place, *(() if frame.lost else self._latest[2:])))
        self._released = min(row, self._fusion.reach)
        self._terms = self._terms[row - self._released :]
        return results


def batches(frames: Iterable[Frame], size: int) -> Iterator[list[Frame]]:
    """Runs of frames with at most `size` working ones. A fresh frame always opens a run."""
    batch: list[Frame] = []
    working = 0
    for frame in frames:
        if batch and (frame.fresh or working == size):
            yield batch
            batch, working = [], 0
        batch.append(frame)
        working += frame.pixels is not None
    if batch:
        yield batch
