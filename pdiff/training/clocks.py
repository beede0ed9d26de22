"""Finding a clock burnt into the picture.

Its seconds give it away: they jump about once a second and hold still between. The hours and the
date may never change in training, so the whole line of text that the seconds sit in is marked.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from pdiff.training.store import FrameStore

_RUNS, _RUN_LENGTH = 8, 60
_JUMP, _STILL = 30, 12
"""In grey levels."""
_LEAST_SHARE_OF_SECONDS = 0.6
_STROKE = 40
_TALLEST = 0.15


def find_clocks(
    store: FrameStore, stretches: Sequence[range], background: np.ndarray
) -> np.ndarray:
    """A mask (H, W) of the clocks in one camera's stretches."""
    ticking = _ticking(store, stretches)
    mask = np.zeros(ticking.shape, bool)
    brightness = np.ascontiguousarray(background.max(axis=2))
    strokes = cv2.morphologyEx(brightness, cv2.MORPH_GRADIENT, np.ones((1, 3), np.uint8)) > _STROKE
    for x, y, width, height, _ in cv2.connectedComponentsWithStats(ticking.astype(np.uint8))[2][1:]:
        if height <= _TALLEST * max(ticking.shape):
            left, right = _line_of_text(strokes[y : y + height], x, x + width)
            mask[max(y - 1, 0) : y + height + 1, max(left - 3, 0) : right + 3] = True
    return mask


def _ticking(store: FrameStore, stretches: Sequence[range]) -> np.ndarray:
    """Where, in most seconds, the picture jumps between two frames and is still on either side."""
    runs = [s[i : i + _RUN_LENGTH] for s in stretches for i in range(0, len(s), _RUN_LENGTH)]
    ticks, seconds = np.zeros(store.pixels.shape[:2]), 0.0
    for run in runs[:: -(-len(runs) // _RUNS)]:
        if len(run) < 4:
            continue
        frames = store.pixels.read([run.start], len(run))[..., store.pixels.shape[2] // 2]
        changes = map(cv2.absdiff, frames[1:], frames[:-1])
        near = np.stack([cv2.dilate(change, np.ones((5, 5), np.uint8)) for change in changes])
        calm = np.maximum(near[:-2], near[2:]) < np.maximum(near[1:-1] // 4, _STILL)
        ticks += ((near[1:-1] > _JUMP) & calm).sum(0)
        times = store.rows["time"][run.start : run.stop]
        seconds += times[-2] - times[1]
    return (ticks >= _LEAST_SHARE_OF_SECONDS * seconds) & (ticks >= 3)


def _line_of_text(strokes: np.ndarray, left: int, right: int) -> tuple[int, int]:
    """Grow the columns from `left` to `right` over strokes with no more than a space between."""
    inked = strokes.mean(0) > 0.15
    inked[left:right] = True
    columns = np.flatnonzero(inked)
    words = np.split(columns, np.flatnonzero(np.diff(columns) > len(strokes)) + 1)
    line = next(word for word in words if word[0] <= left <= word[-1])
    return int(line[0]), int(line[-1]) + 1
