"""Bringing a stream's pictures to the working size and frame rate."""

import threading
from functools import partial

import cv2
import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from pdiff.errors import FootageError
from pdiff.video.frames import Frame, Preprocessing, check_size
from pdiff.video.sampling import RateSampler

Picture = VideoFrame | np.ndarray
"""A decoded frame, or an HxW or HxWxC array (RGB or RGBA) of uint8 or uint16."""

ASPECT_TOLERANCE = 0.03
_KNOWN_MATRICES = {0, 1, 2, 4, 5, 6, 7, 9}  # As ITU-T H.273 numbers them.
_UNSPECIFIED_MATRIX = 2
_THUMBNAIL = (128, 96)
_BYTE_LUMA = {"gray", "nv12", "yuv420p", "yuv422p", "yuv444p", "yuvj420p", "yuvj422p", "yuvj444p"}
# With the last two flags, the same picture gives the same pixels in any pixel format.
_AREA = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class _Scalers(threading.local):
    """Setting a scaler up costs more than using it, so each thread keeps its own."""

    def __init__(self) -> None:
        self.whole = VideoReformatter()
        self.luma = VideoReformatter()
        self.resized = VideoReformatter()
        self.thumbnail = VideoReformatter()


_scalers = _Scalers()


class Resizer:
    """Brings pictures to the working size. It keeps no history, and threads can share one.

    `pixel_aspect` is a stored pixel's width over its height, which anamorphic video is tagged with.
    """

    def __init__(self, preprocessing: Preprocessing, name: str, pixel_aspect: float = 1.0) -> None:
        self._pixel_aspect = pixel_aspect
        self._preprocessing = preprocessing
        self._name = name

    def __call__(self, picture: Picture) -> np.ndarray:
        """The picture as uint8 (H, W, C), in memory of its own."""
        wanted = self._preprocessing
        if isinstance(picture, np.ndarray):
            picture = _as_bytes(picture, self._name)
        self._check_shape(picture)
        if wanted.resize == "area":
            frame = _as_frame(picture)
            return _scale(_scalers.resized, frame, wanted.width, wanted.height, wanted.channels)
        size = (wanted.width, wanted.height)
        pixels = cv2.resize(to_rgb(picture), size, interpolation=cv2.INTER_LINEAR)
        if wanted.channels == 1:
            return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
        return pixels

    def _check_shape(self, picture: Picture) -> None:
        width, height = picture_size(picture)
        check_size(self._name, width, height)
        aspect = self._preprocessing.aspect
        prepared = (width, height) == (self._preprocessing.width, self._preprocessing.height)
        if self._preprocessing.stretch or aspect is None or prepared:
            return
        shown = shown_aspect(picture, self._pixel_aspect)
        # A tag may be missing from the training footage, or wrong.
        if all(abs(shape / aspect - 1) > ASPECT_TOLERANCE for shape in (shown, width / height)):
            raise FootageError(
                f"{self._name} is {width}x{height} ({shown:.2f}:1), but the model's "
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


def shown_aspect(picture: Picture, pixel_aspect: float) -> float:
    """Width over height as a player shows it."""
    width, height = picture_size(picture)
    if isinstance(picture, VideoFrame) and _quarter_turns(picture) % 2:
        return width / (height * pixel_aspect)
    return width * pixel_aspect / height


def with_known_colours(frame: VideoFrame) -> VideoFrame:
    """The frame, less any colour matrix tag that FFmpeg can't convert. Cameras set them wrongly."""
    if frame.colorspace not in _KNOWN_MATRICES:
        frame.colorspace = _UNSPECIFIED_MATRIX
    return frame


def to_rgb(picture: Picture) -> np.ndarray:
    """The picture at its own size, upright, as uint8 (H, W, 3)."""
    if isinstance(picture, VideoFrame):
        return _scale(_scalers.whole, picture, *picture_size(picture), channels=3)
    pixels = _as_bytes(picture, "The picture")
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels


def to_luma(frame: VideoFrame) -> np.ndarray:
    """A decoded frame's brightness at its own size, upright, as uint8 (H, W)."""
    return _scale(_scalers.luma, frame, *picture_size(frame), channels=1)[..., 0]


def thumbnail(picture: Picture) -> np.ndarray:
    """A small grey sample of a picture, for seeing how much it changes. It is quick, not smooth."""
    if isinstance(picture, np.ndarray):
        small = cv2.resize(_as_bytes(picture, "The picture"), _THUMBNAIL)
        return small if small.ndim == 2 else cv2.cvtColor(small, cv2.COLOR_RGB2GRAY)
    if picture.format.name not in _BYTE_LUMA:
        picture = _scalers.thumbnail.reformat(
            with_known_colours(picture),
            *_THUMBNAIL,
            "gray",
            interpolation=Interpolation.POINT,
            threads=1,
        )
    plane = picture.planes[0]
    rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)  # type: ignore[call-overload]
    return cv2.resize(rows[:, : plane.width], _THUMBNAIL)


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
        with_known_colours(frame),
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
    return (np.rot90(pixels, turns) if turns else pixels).copy()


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


class Preprocessor:
    """Prepares one stream's pictures, in order. `name` is what errors call the stream."""

    def __init__(self, preprocessing: Preprocessing, name: str, pixel_aspect: float = 1.0) -> None:
        self.sampler = RateSampler(preprocessing.fps)
        self.resize = Resizer(preprocessing, name, pixel_aspect)
        self._size: tuple[int, int] | None = None

    def push(self, picture: Picture, index: int, time: float) -> Frame:
        tick = self.sampler.take(index, time, partial(thumbnail, picture))
        if tick is None:
            return Frame(index, time)
        pixels = self.resize(picture)
        # A change of resolution alters every pixel a little, which would pass for motion.
        before, self._size = self._size, picture_size(picture)
        discontinuity = tick.discontinuity or before != self._size
        return Frame(
            index, time, pixels, elapsed=tick.elapsed, discontinuity=discontinuity, size=self._size
        )
