"""Pictures and clips of events, cut from a video's preview, to pass on without the report."""

from fractions import Fraction
from pathlib import Path
from typing import Self

import av
import cv2
import numpy as np
from av.bitstream import BitStreamFilterContext

from pdiff.report.preview import TILE

_LEAST_SIDE = 512
_RED, _WHITE, _BLACK = (87, 69, 255), (255, 255, 255), (0, 0, 0)  # Blue, green and red.
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_MACROBLOCK = 16
_MARGIN = 2.0  # Seconds that a clip runs before and after its event.
_LONGEST_CLIP = 20.0
_ROUNDING = 0.002

Box = tuple[float, ...]
"""Left, top, right and bottom, as shares of the picture's sides."""


def marked_jpeg(pixels: np.ndarray, box: Box | None, caption: str) -> bytes:
    """A BGR picture, with a box drawn on it and a caption in its corner."""
    zoom = max(_LEAST_SIDE / max(pixels.shape), 1)
    pixels = cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
    height, width = pixels.shape[:2]
    (across, down), _ = cv2.getTextSize(caption, _FONT, 0.45, 1)
    cv2.rectangle(pixels, (0, height - down - 10), (across + 10, height), _BLACK, cv2.FILLED)
    cv2.putText(pixels, caption, (5, height - 5), _FONT, 0.45, _WHITE, 1, cv2.LINE_AA)
    if box:
        left, top, right, bottom = np.multiply(box, [width, height] * 2).astype(int).tolist()
        cv2.rectangle(pixels, (left - 2, top - 2), (right + 1, bottom + 1), _RED, 4)
    return cv2.imencode(".jpg", pixels, (cv2.IMWRITE_JPEG_QUALITY, 80))[1].tobytes()


class Excerpts:
    """An open preview. Use it in a `with` block."""

    def __init__(self, preview: Path) -> None:
        self._file = av.open(str(preview.absolute()))
        self._stream = self._file.streams.video[0]
        self._tick = self._stream.time_base or Fraction(1, 1000)
        self._height = self._stream.cctx.height - TILE[1]

    def save_picture(self, path: Path, time: float, box: Box | None, caption: str) -> None:
        path.write_bytes(marked_jpeg(self._frame_at(time), box, caption))

    def save_clip(self, path: Path, start: float, end: float, peak: float) -> None:
        """Round an event, or round the peak of a long one. Nothing is encoded again."""
        start = max(start - _MARGIN, min(peak - _LONGEST_CLIP / 2, end + _MARGIN - _LONGEST_CLIP))
        end = min(end + _MARGIN, start + _LONGEST_CLIP)
        self._seek(start)
        with av.open(str(path.absolute()), "w", format="mp4") as clip:
            stream = clip.add_stream_from_template(self._stream)
            # H.264 can tell players to crop the strip of heat, along with the encoder's padding.
            hidden = TILE[1] + -self._stream.cctx.height % _MACROBLOCK
            crop = f"h264_metadata=crop_bottom={hidden}"
            cropper = BitStreamFilterContext(crop, self._stream, stream)
            stream.cctx.height = self._height
            first = None
            for packet in self._file.demux(self._stream):
                if packet.pts is None or packet.pts * self._tick > end:
                    break
                first = packet.pts if first is None else first
                packet.pts = packet.dts = packet.pts - first
                for cropped in cropper.filter(packet):
                    cropped.stream = stream
                    clip.mux(cropped)

    def _seek(self, time: float) -> None:
        """To the key frame before."""
        self._file.seek(int(max(time, 0) / self._tick), stream=self._stream)

    def _frame_at(self, time: float) -> np.ndarray:
        self._seek(time + _ROUNDING)
        frames = self._file.decode(self._stream)
        shown = next(frames)
        for frame in frames:
            if (frame.time or 0) > time + _ROUNDING:
                break
            shown = frame
        return shown.to_ndarray(format="bgr24")[: self._height]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
