"""Small copies of pictures, and H.264 files of them that any browser plays."""

import threading
from fractions import Fraction
from pathlib import Path
from typing import Self

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from pdiff.video.preprocess import Picture, picture_size, to_rgb, with_known_colours

_NARROWEST = 160
_TICK = Fraction(1, 1000)
_ENCODING = {"preset": "ultrafast", "g": "50", "threads": "2", "chromaoffset": "-8"}
_per_thread = threading.local()  # Holds a scaler, which costs more to set up than to use.


def snapshot(picture: Picture, longest: int, size: tuple[int, int] | None = None) -> av.VideoFrame:
    """An upright YUV 4:2:0 copy of this `size`, or else at most `longest` pixels a side."""
    width, height = picture_size(picture)
    if size is None:
        zoom = max(min(longest / max(width, height), 1), _NARROWEST / width)
        size = max(round(width * zoom / 4), 1) * 4, max(round(height * zoom / 4), 1) * 4
    if isinstance(picture, np.ndarray) or picture.rotation:
        pixels = cv2.resize(to_rgb(picture), size, interpolation=cv2.INTER_AREA)
        planes: np.ndarray = cv2.cvtColor(pixels, cv2.COLOR_RGB2YUV_I420)
        return av.VideoFrame.from_ndarray(planes, "yuv420p")
    if not hasattr(_per_thread, "scaler"):
        _per_thread.scaler = VideoReformatter()
    scaled = _per_thread.scaler.reformat(
        with_known_colours(picture),
        *size,
        "yuv420p",
        dst_colorspace=Colorspace.ITU601,
        dst_color_range=ColorRange.MPEG,
        threads=1,
    )
    return av.VideoFrame.from_ndarray(scaled.to_ndarray().copy(), "yuv420p")


class Recording:
    """An MP4 file that takes the size of its first picture, and shows each at its own time."""

    def __init__(self, path: Path, crf: int = 27) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = av.open(str(path.absolute()), "w", format="mp4")
        self._stream = self._file.add_stream("libx264", 10, _ENCODING | {"crf": str(crf)})
        self._stream.cctx.thread_type = "FRAME"  # So that `add` doesn't wait for the encoder.
        self._stamp = -1

    def add(self, picture: av.VideoFrame, seconds: float) -> None:
        """`picture` is left as it is, so several recordings can share it."""
        codec = self._stream.cctx
        if self._stamp < 0:
            codec.width, codec.height, codec.time_base = picture.width, picture.height, _TICK
            codec.colorspace, codec.color_range = Colorspace.ITU601, ColorRange.MPEG
        frame = av.VideoFrame.from_numpy_buffer(picture.to_ndarray(), picture.format.name)
        self._stamp = max(round(seconds / _TICK), self._stamp + 1)
        frame.pts, frame.time_base = self._stamp, _TICK
        self._file.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._file:
            if self._stamp >= 0:
                self._file.mux(self._stream.encode())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
