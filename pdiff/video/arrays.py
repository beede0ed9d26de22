"""Frames in memory, as a video."""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pdiff.errors import FootageError
from pdiff.video.source import NOMINAL_FPS, Slot, Source, Video, Wanted, always

_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class ArrayVideo(Video):
    """Its `path` is only what messages call it."""

    frames: Any = field(default=(), repr=False, compare=False)
    digest: str = field(default="", repr=False)

    @classmethod
    def of(cls, frames: Iterable[Any], name: str, fps: float | None) -> "ArrayVideo":
        pictures = [as_picture(frame, name) for frame in frames]
        if not pictures:
            raise FootageError(f"The array '{name}' has no frames.")
        digest = hashlib.sha256()
        for picture in pictures:
            digest.update(repr(picture.shape).encode())
            digest.update(np.ascontiguousarray(picture).data)
        return cls(name, Path(f"<{name}>"), fps, frames=pictures, digest=digest.hexdigest())

    @property
    def is_in_memory(self) -> bool:
        return True

    def open(self) -> Source:
        return _Frames(self)

    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.digest} {float(self.fps or 0)}".encode()).hexdigest()[:32]


class _Frames(Source):
    def __init__(self, video: ArrayVideo) -> None:
        super().__init__(video.path)
        self._pictures = video.frames
        self.fps, self.frames = video.fps, len(video.frames)

    def read(self, wanted: Wanted = always) -> Iterator[Slot]:
        for index, picture in enumerate(self._pictures):
            yield Slot(index / (self.fps or NOMINAL_FPS), picture)


def is_array(value: object) -> bool:
    torch = sys.modules.get("torch")  # Without it there are no tensors, and it is slow to import.
    return isinstance(value, np.ndarray) or (torch is not None and torch.is_tensor(value))


def is_picture(value: Any) -> bool:
    """Whether this is one frame, as opposed to a run of grey ones."""
    if not is_array(value):
        return False
    return value.ndim == 2 or (value.ndim == 3 and _channel_axis(value) is not None)


def as_picture(frame: Any, name: str) -> np.ndarray:
    """An array or a tensor, with its channels first or last, as (H, W) or (H, W, C) integers."""
    if not is_picture(frame):
        given = tuple(frame.shape) if is_array(frame) else type(frame).__name__
        raise FootageError(
            f"'{name}': a frame must be an array or a tensor of shape (H, W), (H, W, C) or "
            f"(C, H, W), with 1, 3 or 4 channels, not {given}."
        )
    if not isinstance(frame, np.ndarray):
        frame = (frame.float() if frame.is_floating_point() else frame).numpy(force=True)
    if frame.ndim == 3 and _channel_axis(frame) == 0:
        frame = np.moveaxis(frame, 0, 2)
    if frame.dtype.kind != "f":
        return frame
    if not (frame.min() >= 0 and frame.max() <= 1):
        raise FootageError(
            f"'{name}': frames of floats must lie in [0, 1], and one runs from {frame.min():g} to "
            f"{frame.max():g}. Scale them, or give uint8."
        )
    return (frame * 255).round().astype(np.uint8, order="C")


def _channel_axis(frame: Any) -> int | None:
    return next((axis for axis in (2, 0) if frame.shape[axis] in _CHANNELS), None)
