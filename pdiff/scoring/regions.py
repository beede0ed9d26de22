"""Boxes round the peaks of a heat map."""

from typing import NamedTuple

import cv2
import numpy as np

_MOST_REGIONS = 6
_BLUR = 0.8
"""In cells. It joins the parts of one object, such as a rider and the wheels."""
_EXTENT, _WEAKEST = 0.3, 0.02
"""A box holds what is above the first share of its peak, and a peak the second of the hottest."""


class Region(NamedTuple):
    box: tuple[int, int, int, int]
    """(x_min, y_min, x_max, y_max) in source pixels. It ends just before the maxima."""
    score: float


def find_regions(heat: np.ndarray, size: tuple[int, int]) -> list[Region]:
    """The hottest places, hottest first, for a source of (width, height)."""
    heat = cv2.GaussianBlur(heat, (0, 0), _BLUR)
    across, down = size[0] / heat.shape[1], size[1] / heat.shape[0]
    regions: list[Region] = []
    while len(regions) < _MOST_REGIONS:
        _, peak, _, place = cv2.minMaxLoc(heat)
        if peak <= (_WEAKEST * regions[0].score if regions else 0):
            break
        _, _, _, (x, y, w, h) = cv2.floodFill(
            heat, None, place, (0,), (peak * (1 - _EXTENT),), (0,), 8 | cv2.FLOODFILL_FIXED_RANGE
        )
        # The peak's slopes would otherwise come back as regions of their own.
        heat[max(y - 2, 0) : y + h + 2, max(x - 2, 0) : x + w + 2] = 0
        box = round(x * across), round(y * down), round((x + w) * across), round((y + h) * down)
        regions.append(Region(box, peak))
    return regions
