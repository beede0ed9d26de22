"""Reading one video's pixel masks from an array, a video or a folder of pictures."""

from collections.abc import Iterator
from functools import reduce
from pathlib import Path

import cv2
import numpy as np

from pdiff.errors import LabelError
from pdiff.footage import Picture, Video, to_luma, to_rgb
from pdiff.footage.listing import frame_files
from pdiff.labels.annotations import LengthError, Timeline
from pdiff.labels.arrays import load_cells, load_npy

_HALF = 127
_LUMA_OF_HALF_BLUE = 14


def read_masks(path: Path, name: str, timeline: Timeline) -> Iterator[np.ndarray]:
    """A mask (H, W) for each frame. They must fit the video in size and number."""
    count = 0
    for mask in _masks(path):
        if mask.ndim != 2:
            raise LabelError(f"{path} holds no pixel masks: their shape must be (frames, H, W).")
        if timeline.size not in (None, size := mask.shape[::-1]):
            raise LabelError(f"The masks {path} are {size}, but '{name}' is {timeline.size}.")
        count += 1
        yield mask
    if count != timeline.frames:
        raise LengthError(
            f"{path} has {count:,} masks, but '{name}' has {timeline.frames:,} frames."
        )


def _masks(path: Path) -> Iterator[np.ndarray]:
    if path.suffix in (".npy", ".mat"):
        yield from load_npy(path) if path.suffix == ".npy" else load_cells(path, "volLabel")
        return
    lossless = path.is_dir() and not any(f.suffix.lower()[:3] == ".jp" for f in frame_files(path))
    for index, (_, picture, _) in enumerate(Video(path.name, path).open().read()):
        if picture is None:
            raise LabelError(f"{path}: the mask of frame {index} is missing or unreadable.")
        yield _marked(picture, lossless)


def _marked(picture: Picture, lossless: bool) -> np.ndarray:
    """Where any channel is above zero or, after lossy compression, above half."""
    if isinstance(picture, np.ndarray):
        brightest = reduce(np.maximum, np.atleast_3d(picture).transpose(2, 0, 1))
        return brightest > (0 if lossless else np.iinfo(picture.dtype).max // 2)
    # Converting to RGB costs more than all the rest, and only a dark colour needs it.
    luma = to_luma(picture)
    may_be_coloured = cv2.inRange(luma, np.array(_LUMA_OF_HALF_BLUE), np.array(_HALF)).any()
    return _marked(to_rgb(picture) if may_be_coloured else luma, lossless)
