"""Bringing a stream's pictures to the working size and frame rate."""

import threading
from typing import NamedTuple

import cv2
import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from pdiff.errors import FootageError
from pdiff.video.frames import Frame, Preprocessing, check_size

Picture = VideoFrame | np.ndarray
"""A decoded frame, or an HxW or HxWxC array (RGB or RGBA) of uint8 or uint16."""

ASPECT_TOLERANCE = 0.03
# With the last two flags, the same picture gives the same pixels in any pixel format.
_AREA = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT

# In working periods. Just under 0.8, so that at 10 fps a 12.5 fps camera keeps every frame.
_DUE = 0.78
_GAP = 2.5
_SLOW = 2.05  # Half the working rate, with room for rounded timestamps.
_SLOW_STEPS_TO_REFUSE = 8
FRAMES_TO_VALIDATE = 20
"""By then a camera that is too slow has been refused."""


class _Scalers(threading.local):
    """Setting a scaler up costs more than using it, so each thread keeps its own."""

    def __init__(self) -> None:
        self.whole, self.luma, self.resized = (VideoReformatter() for _ in range(3))


_scalers = _Scalers()


class Resizer:
    """Brings pictures to the working size. It keeps no history, and threads can share one."""

    def __init__(self, preprocessing: Preprocessing, name: str) -> None:
        self._preprocessing = preprocessing
        self._name = name

    def __call__(self, picture: Picture) -> np.ndarray:
        """The picture as uint8 (H, W, C), in memory of its own."""
        wanted = self._preprocessing
        if isinstance(picture, np.ndarray):
            picture = _as_bytes(picture, self._name)
        self._check_shape(*picture_size(picture))
        if wanted.resize == "area":
            frame = _as_frame(picture)
            return _scale(_scalers.resized, frame, wanted.width, wanted.height, wanted.channels)
        size = (wanted.width, wanted.height)
        pixels = cv2.resize(to_rgb(picture), size, interpolation=cv2.INTER_LINEAR)
        if wanted.channels == 1:
            return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
        return pixels

    def _check_shape(self, width: int, height: int) -> None:
        check_size(self._name, width, height)
        aspect = self._preprocessing.aspect
        prepared = (width, height) == (self._preprocessing.width, self._preprocessing.height)
        if self._preprocessing.stretch or aspect is None or prepared:
            return
        if abs(width / height / aspect - 1) > ASPECT_TOLERANCE:
            raise FootageError(
                f"{self._name} is {width}x{height} ({width / height:.2f}:1), but the model's "
                f"footage is {aspect:.2f}:1. Use footage of the same view, or a recipe that "
                "stretches."
            )


def picture_size(picture: Picture) -> tuple[int, int]:
    """Width and height as shown, after any rotation."""
    if isinstance(picture, np.ndarray):
        return picture.shape[1], picture.shape[0]
    if _quarter_turns(picture) % 2:
        return picture.height, picture.width
    return picture.width, picture.height


def to_rgb(picture: Picture) -> np.ndarray:
    """The picture at its own size, upright, as uint8 (H, W, 3)."""
    if isinstance(picture, VideoFrame):
        return _scale(_scalers.whole, picture, *picture_size(picture), channels=3)
    pixels = _as_bytes(picture, "The picture")
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels


def to_luma(frame: VideoFrame) -> np.ndarray:
    """A decoded frame's brightness at its own size, upright, as uint8 (H, W)."""
    return _scale(_scalers.luma, frame, *picture_size(frame), channels=1)[..., 0]


def _quarter_turns(frame: VideoFrame) -> int:
    return round(frame.rotation / 90) % 4


def _scale(
    scaler: VideoReformatter, frame: VideoFrame, width: int, height: int, channels: int
) -> np.ndarray:
    """Scale and convert in one pass, and only then rotate the smaller picture."""
    turns = _quarter_turns(frame)
    if turns % 2:
        width, height = height, width
    scaled = scaler.reformat(
        frame,
        width,
        height,
        "gray" if channels == 1 else "gbrp",  # The same values as rgb24, in half the time.
        interpolation=_AREA,
        dst_color_range=ColorRange.JPEG,
        threads=1,
    )
    pixels = scaled.to_ndarray().reshape(height, width, channels)
    if channels == 3 and not turns:
        return pixels  # Already a copy: PyAV has just interleaved the planes.
    return np.rot90(pixels, turns).copy()


def _as_bytes(array: np.ndarray, name: str) -> np.ndarray:
    """An array as contiguous uint8, HxW or HxWx3."""
    channels = array.shape[2] if array.ndim == 3 else 1
    shaped = array.ndim in (2, 3) and channels in (1, 3, 4) and array.size > 0
    if not shaped or array.dtype not in (np.uint8, np.uint16):
        raise FootageError(
            f"{name}: a frame must be an HxW or HxWxC (RGB) array of uint8 or uint16, "
            f"not {array.dtype} of shape {array.shape}."
        )
    if array.ndim == 3:
        array = array[..., 0] if channels == 1 else array[..., :3]
    array = np.ascontiguousarray(array)
    return cv2.convertScaleAbs(array, alpha=1 / 257) if array.dtype == np.uint16 else array


def _as_frame(picture: Picture) -> VideoFrame:
    if isinstance(picture, VideoFrame):
        return picture
    frame = VideoFrame.from_numpy_buffer(picture, "gray" if picture.ndim == 2 else "rgb24")
    frame.color_range = ColorRange.JPEG
    return frame


class Tick(NamedTuple):
    """How a working frame follows the one before. The fields are those of `Frame`."""

    elapsed: float
    discontinuity: bool


class RateSampler:
    """Picks one stream's working frames. Without a working rate, it picks them all."""

    def __init__(self, fps: float | None, name: str) -> None:
        self._fps, self._name = fps, name
        self._last: tuple[int, float] | None = None
        self._steps = self._slow_steps = 0

    def due(self, time: float) -> bool:
        """Whether `take` would pick a frame at this time. It changes nothing."""
        if self._fps is None or self._last is None:
            return True
        return not 0 <= (time - self._last[1]) * self._fps < _DUE

    def take(self, index: int, time: float) -> Tick | None:
        """Offer the next frame that has a picture. None means that it is not a working frame."""
        if not self.due(time):
            return None
        last, self._last = self._last, (index, time)
        if last is None:
            return Tick(1.0, discontinuity=True)
        frames, seconds = index - last[0], time - last[1]
        if self._fps is None:
            return Tick(1.0, discontinuity=frames != 1)
        # Frames that were lost or dropped on the way say nothing about the camera's rate.
        self._refuse_if_slow(seconds / max(frames, 1), self._fps)
        elapsed = seconds * self._fps
        if 0 < elapsed <= _GAP:
            return Tick(elapsed, discontinuity=False)
        return Tick(1.0, discontinuity=True)

    def _refuse_if_slow(self, period: float, fps: float) -> None:
        self._steps += 1
        if period * fps <= _SLOW:
            return
        self._slow_steps += 1
        if self._slow_steps >= max(_SLOW_STEPS_TO_REFUSE, self._steps / 2):
            raise FootageError(
                f"{self._name} runs at {1 / period:.3g} fps, under half of the {fps:g} fps that "
                "the model works at, so its motion can't be compared. Record at "
                f"{fps / 2:g} fps or more, or train with a lower working rate."
            )


class Preprocessor:
    """Prepares one stream's pictures, in order. `name` is what errors call the stream."""

    def __init__(self, preprocessing: Preprocessing, name: str) -> None:
        self.sampler = RateSampler(preprocessing.fps, name)
        self.resize = Resizer(preprocessing, name)
        self._size: tuple[int, int] | None = None

    def push(self, picture: Picture, index: int, time: float) -> Frame:
        tick = self.sampler.take(index, time)
        if tick is None:
            return Frame(index, time)
        pixels = self.resize(picture)
        # A change of resolution alters every pixel a little, which would pass for motion.
        before, self._size = self._size, picture_size(picture)
        discontinuity = tick.discontinuity or before != self._size
        return Frame(index, time, pixels, elapsed=tick.elapsed, discontinuity=discontinuity)
