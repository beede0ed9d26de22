"""Holding back whole stretches of the training footage, to calibrate on."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_LONGEST_PIECE = 600
_SHORTEST_PIECE_IN_CLIPS = 4


class Split(NamedTuple):
    """Runs of rows in the frame store."""

    training: list[range]
    held_back: list[range]

    def clip_ends(self, history: int) -> np.ndarray:
        """The last row of every clip that lies wholly in training footage."""
        return np.concatenate([np.arange(run.start + history, run.stop) for run in self.training])


def split_footage(
    stretches: Sequence[range], cameras: Sequence[int], share: float, history: int
) -> Split:
    """Hold back evenly spaced pieces of each camera, and never most of one."""
    split = Split([], [])
    for camera in sorted(set(cameras)):
        own = [s for s, c in zip(stretches, cameras, strict=True) if c == camera]
        own = [stretch for stretch in own if len(stretch) > history]
        shortest = _SHORTEST_PIECE_IN_CLIPS * (history + 1)
        length = min(max(sum(map(len, own)) * share / 2, shortest), _LONGEST_PIECE)
        pieces = [p for s in own for p in (_cut(s, max(length, shortest)) if share else [s])]
        count = min(round(len(pieces) * share + 0.25), len(pieces) // 2)
        held = {int((i + 0.5) * len(pieces) / count) for i in range(count)}
        for index, piece in enumerate(pieces):
            (split.held_back if index in held else split.training).append(piece)
    return split


def calibration_runs(split: Split, activity: np.ndarray, frames: int) -> list[tuple[range, bool]]:
    """Up to `frames` rows, and whether each run is unseen: held-back ones, then the busiest."""
    busiest = sorted(split.training, key=lambda run: -activity[run.start : run.stop].mean())
    runs = []
    # Half at most is held-back, while there is other footage: it may hold all that ever moves.
    spare = min(frames // 2, sum(map(len, busiest)))
    for group, unseen, keep in ((split.held_back, True, spare), (busiest, False, 0)):
        for run in group:
            if taken := run[: max(frames - keep, 0)]:
                runs.append((taken, unseen))
                frames -= len(taken)
    return runs


def _cut(stretch: range, length: float) -> list[range]:
    count = max(int(len(stretch) / length), 1)
    edges = np.linspace(stretch.start, stretch.stop, count + 1).round().astype(int).tolist()
    return [range(start, stop) for start, stop in pairwise(edges)]
