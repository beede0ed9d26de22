"""A video's preview for the report, made while it is scored so that nothing is decoded twice.

The anomaly map is packed into a strip under the picture. One video then carries both, in step, and
the page can still switch the map off. A page that is opened from disk may not read a video's
pixels, so the strip has two tiles that a canvas can blend unread: the picture is multiplied by the
first, and the second is added.
"""

import hashlib
import math
from array import array
from pathlib import Path

import cv2
import numpy as np
from av import VideoFrame

from pdiff.inference.recorders import Recorder
from pdiff.inference.stream import FrameScore
from pdiff.video.frames import Frame
from pdiff.video.preprocess import Picture
from pdiff.video.source import Video
from pdiff.video.writer import Recording, snapshot

TILE = (80, 48)
"""The size of the anomaly map in the strip under a preview."""
_LONGEST_SIDE = 512
_HOTTEST = 4.0
"""The end of the colour scale, in thresholds."""
_STOPS = np.array(
    # The anomaly map in thresholds, then red, green, blue and opacity.
    [
        (0.3, 255, 225, 70, 0.0),
        (0.7, 255, 205, 40, 0.35),
        (1.2, 255, 140, 20, 0.48),
        (_HOTTEST, 230, 30, 30, 0.55),
    ]
)


def _palettes() -> tuple[np.ndarray, np.ndarray]:
    """Colour maps for the two tiles: what to multiply the picture by, and what to add."""
    heats = np.linspace(0, _HOTTEST, 256)
    ramp = np.stack([np.interp(heats, _STOPS[:, 0], column) for column in _STOPS.T[1:]], axis=1)
    colour, opacity = ramp[:, None, :3], ramp[:, None, 3:]
    kept = np.repeat(255 * (1 - opacity), 3, axis=2)
    return kept.round().astype(np.uint8), (colour * opacity).round().astype(np.uint8)


_PALETTES = _palettes()


def with_heat(picture: VideoFrame, heat: np.ndarray | None, threshold: float | None) -> VideoFrame:
    """Both pictures are YUV 4:2:0. With no threshold, each map is scaled to its own peak."""
    width = picture.width
    across, down = TILE
    levels: np.ndarray = np.zeros((down, across), np.uint8)
    if heat is not None:
        hottest = _HOTTEST * threshold if threshold else (float(heat.max()) or 1)
        smooth = cv2.GaussianBlur(cv2.resize(heat, TILE), (3, 3), 0)
        levels = cv2.convertScaleAbs(smooth, alpha=255 / hottest)
    strip = np.zeros((down, width, 3), np.uint8)
    for place, palette in enumerate(_PALETTES):
        strip[:, place * across : (place + 1) * across] = cv2.applyColorMap(levels, palette)
    parts = picture.to_ndarray(), cv2.cvtColor(strip, cv2.COLOR_RGB2YUV_I420)
    planes = [plane for pair in zip(*map(_planes, parts), strict=True) for plane in pair]
    return VideoFrame.from_numpy_buffer(np.concatenate(planes).reshape(-1, width), "yuv420p")


def _planes(packed: np.ndarray) -> tuple[np.ndarray, ...]:
    """The Y, U and V planes of a YUV 4:2:0 picture, each flat."""
    flat, sixth = packed.reshape(-1), packed.size // 6
    return flat[: 4 * sixth], flat[4 * sixth : 5 * sixth], flat[5 * sixth :]


def video_key(name: str) -> str:
    """What a video's files are called. Its name might not suit a file or a URL."""
    return hashlib.sha256(name.encode()).hexdigest()[:16]


class Preview(Recorder):
    """Writes a small video with its anomaly map, and leaves its scores for `take_scores`."""

    def __init__(self, folder: Path, threshold: float | None, video: Video) -> None:
        self._threshold = threshold
        self._stem = folder / video_key(video.name)
        self._recording = Recording(self._stem.with_suffix(".mp4"))
        self._waiting: dict[int, VideoFrame] = {}
        self._size: tuple[int, int] | None = None
        self._times = array("d")
        self._scores = array("d")

    def see(self, frame: Frame, picture: Picture) -> None:
        self._waiting[frame.index] = small = snapshot(picture, _LONGEST_SIDE, self._size)
        self._size = small.width, small.height

    def add(self, result: FrameScore) -> None:
        self._times.append(result.time)
        self._scores.append(math.nan if result.score is None else result.score)
        if picture := self._waiting.pop(result.frame, None):
            self._recording.add(with_heat(picture, result.heat, self._threshold), result.time)

    def close(self) -> None:
        self._recording.close()
        # Through a file, since the page may be written by another process.
        np.save(self._stem.with_suffix(".npy"), [self._times, self._scores])


def take_scores(folder: Path, video: str) -> np.ndarray:
    """(2, frames): the times and the scores that a `Preview` left. Their file is deleted."""
    path = folder / f"{video_key(video)}.npy"
    if not path.exists():
        return np.empty((2, 0))
    columns = np.load(path)
    path.unlink()
    return columns
