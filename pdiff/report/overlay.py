"""Packing a heat map into a strip under its picture.

One video then carries both, in step, and the page can still switch the heat off. A page that is
opened from disk may not read a video's pixels, so the strip has two tiles that a canvas can blend
unread: the picture is multiplied by the first, and the second is added.
"""

import cv2
import numpy as np
from av import VideoFrame

TILE = (80, 48)
_HOTTEST = 4.0
"""The end of the scale, in thresholds."""
_STOPS = np.array(
    # Heat in thresholds, then red, green, blue and opacity.
    [
        (0.3, 255, 225, 70, 0.0),
        (0.7, 255, 205, 40, 0.35),
        (1.2, 255, 140, 20, 0.48),
        (_HOTTEST, 230, 30, 30, 0.55),
    ]
)


def _palettes() -> tuple[np.ndarray, np.ndarray]:
    heats = np.linspace(0, _HOTTEST, 256)
    ramp = np.stack([np.interp(heats, _STOPS[:, 0], column) for column in _STOPS.T[1:]], axis=1)
    colour, opacity = ramp[:, None, :3], ramp[:, None, 3:]
    kept = np.repeat(255 * (1 - opacity), 3, axis=2)
    return kept.round().astype(np.uint8), (colour * opacity).round().astype(np.uint8)


_PALETTES = _palettes()


def with_heat(picture: VideoFrame, heat: np.ndarray | None, threshold: float | None) -> VideoFrame:
    """Both pictures are YUV 4:2:0. With no threshold, each map is scaled to its own peak."""
    width, (across, down) = picture.width, TILE
    levels: np.ndarray = np.zeros((down, across), np.uint8)
    if heat is not None:
        hottest = _HOTTEST * threshold if threshold else float(heat.max()) or 1
        smooth = cv2.GaussianBlur(cv2.resize(heat, TILE), (3, 3), 0)
        levels = cv2.convertScaleAbs(smooth, alpha=255 / hottest)
    strip = np.zeros((down, width, 3), np.uint8)
    for place, palette in enumerate(_PALETTES):
        strip[:, place * across : (place + 1) * across] = cv2.applyColorMap(levels, palette)
    parts = picture.to_ndarray(), cv2.cvtColor(strip, cv2.COLOR_RGB2YUV_I420)
    planes = [plane for pair in zip(*map(_planes, parts), strict=True) for plane in pair]
    return VideoFrame.from_numpy_buffer(np.concatenate(planes).reshape(-1, width), "yuv420p")


def _planes(packed: np.ndarray) -> tuple[np.ndarray, ...]:
    flat, sixth = packed.reshape(-1), packed.size // 6
    return flat[: 4 * sixth], flat[4 * sixth : 5 * sixth], flat[5 * sixth :]
