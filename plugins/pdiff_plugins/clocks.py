"""Finding a clock burnt into the picture.

Its seconds give it away: they jump about once a second and hold still between. The hours and the
date may never change in training, so the whole line of text that the seconds sit in is marked.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from torch import Tensor

import pdiff

_RUNS, _RUN_LENGTH = 8, 60
_JUMP, _STILL = 30, 12
"""In grey levels."""
_LEAST_SHARE_OF_SECONDS = 0.6
_STROKE = 40
_TALLEST = 0.15


def find_clocks(segments: Sequence[pdiff.Segment], background: Tensor) -> np.ndarray:
    """A mask (H, W) of the clocks in one camera's footage."""
    brightness = background.amax(0).numpy()
    ticking = _ticking(segments, brightness.shape)
    mask = np.zeros(ticking.shape, bool)
    strokes = cv2.morphologyEx(brightness, cv2.MORPH_GRADIENT, np.ones((1, 3), np.uint8)) > _STROKE
    for x, y, width, height, _ in cv2.connectedComponentsWithStats(ticking.astype(np.uint8))[2][1:]:
        if height <= _TALLEST * max(ticking.shape):
            left, right = _line_of_text(strokes[y : y + height], x, x + width)
            mask[max(y - 1, 0) : y + height + 1, max(left - 3, 0) : right + 3] = True
    return mask


def _ticking(segments: Sequence[pdiff.Segment], shape: tuple[int, ...]) -> np.ndarray:
    """Where, in most seconds, the picture jumps between two frames and is still on either side."""
    runs = [
        (segment, range(start, min(start + _RUN_LENGTH, len(segment))))
        for segment in segments
        for start in range(0, len(segment), _RUN_LENGTH)
    ]
    ticks, seconds = np.zeros(shape), 0.0
    for segment, run in runs[:: math.ceil(len(runs) / _RUNS)]:
        if len(run) < 4:
            continue
        pixels = segment.read(run)
        frames = pixels[:, pixels.shape[1] // 2].contiguous().numpy()
        changes = map(cv2.absdiff, frames[1:], frames[:-1])
        near = np.stack([cv2.dilate(change, np.ones((5, 5), np.uint8)) for change in changes])
        calm = np.maximum(near[:-2], near[2:]) < np.maximum(near[1:-1] // 4, _STILL)
        ticks += ((near[1:-1] > _JUMP) & calm).sum(0)
        seconds += segment.times[run[-2]] - segment.times[run[1]]
    return (ticks >= _LEAST_SHARE_OF_SECONDS * seconds) & (ticks >= 3)


def _line_of_text(strokes: np.ndarray, left: int, right: int) -> tuple[int, int]:
    """Grow the columns from `left` to `right` over strokes with no more than a space between."""
    inked = strokes.mean(0) > 0.15
    inked[left:right] = True
    columns = np.flatnonzero(inked)
    words = np.split(columns, np.flatnonzero(np.diff(columns) > len(strokes)) + 1)
    line = next(word for word in words if word[0] <= left <= word[-1])
    return int(line[0]), int(line[-1]) + 1
