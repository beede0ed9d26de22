"""Preparing frames that are already in memory."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdiff.core.signal import to_grey
from pdiff.footage import Frame, Pacer, Preparation, Resizer, picture_size
from pdiff.scoring.runtime import Runtime

_NAME = "The array"
_BYTES_AT_ONCE = 2**27


class ArrayReader:
    """Yields a `Frame` for each picture, as `FrameReader` does for a file."""

    def __init__(
        self, pictures: np.ndarray | Sequence[np.ndarray], fps: float, runtime: Runtime
    ) -> None:
        self._pictures, self._fps, self._runtime = pictures, fps, runtime
        self._preparation = runtime.network.preparation
        self._resize = Resizer(self._preparation, _NAME)
        self.size = (0, 0)
        self.problems: list[str] = []

    def __iter__(self) -> Iterator[Frame]:
        if not len(self._pictures):
            return
        self._resize(first := self._pictures[0])  # It refuses what isn't a picture of this view.
        self.size, pacer = picture_size(first), Pacer(self._preparation.fps, _NAME)
        ticks = [pacer.take(index, index / self._fps) for index in range(len(self._pictures))]
        working = (index for index, tick in enumerate(ticks) if tick)
        resized = self._on_gpu(working) if self._suits_a_gpu() else self._on_threads(working)
        for index, tick in enumerate(ticks):
            content = (next(resized), False, *tick) if tick else ()
            yield Frame(index, index / self._fps, *content)

    def _suits_a_gpu(self) -> bool:
        pictures, wanted = self._pictures, self._preparation
        return (
            self._runtime.device.type == "cuda"
            and isinstance(pictures, np.ndarray)
            and pictures.dtype == np.uint8
            and wanted.resize == "area"
            and self.size[0] >= wanted.width
            and self.size[1] >= wanted.height
        )

    def _on_threads(self, indices: Iterator[int]) -> Iterator[Any]:
        with ThreadPoolExecutor(2) as pool:
            while block := list(islice(indices, self._runtime.batch)):
                yield from pool.map(lambda index: self._resize(self._pictures[index]), block)

    def _on_gpu(self, indices: Iterator[int]) -> Iterator[Any]:
        """Resizing a frame at a time would take longer than a GPU takes to score it."""
        pictures = np.asarray(self._pictures)
        while block := list(islice(indices, _BYTES_AT_ONCE // pictures[0].nbytes + 1)):
            staged = self._runtime.staging(len(block), *pictures.shape[1:])
            pictures.take(block, axis=0, out=staged.numpy(), mode="clip")
            on_device = staged.to(self._runtime.device, non_blocking=True)
            yield from shrink_by_area(on_device, self._preparation).unbind()


def shrink_by_area(pictures: Tensor, wanted: Preparation) -> Tensor:
    """Bytes (F, H, W) or (F, H, W, C) as (F, h, w, c): what `Resizer` gives, to rounding."""
    planes = pictures.view(*pictures.shape[:3], -1)[..., :3].permute(0, 3, 1, 2).float()
    planes = to_grey(planes) if wanted.channels == 1 else planes
    rows = _coverage(planes.shape[2], wanted.height, planes.device)
    columns = _coverage(planes.shape[3], wanted.width, planes.device)
    small = (rows @ (planes @ columns.T)).round_().byte()
    return small.expand(-1, wanted.channels, -1, -1).permute(0, 2, 3, 1)


def _coverage(length: int, new_length: int, device: torch.device) -> Tensor:
    """(new_length, length): the share of each new pixel that each old one covers."""
    edges = torch.linspace(0, length, new_length + 1, device=device)[:, None]
    return (
        (edges - torch.arange(length, device=device)).clamp(0, 1).diff(dim=0) * new_length / length
    )
