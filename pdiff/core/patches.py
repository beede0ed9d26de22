"""Cutting frames into patches and putting them back together."""

from typing import NamedTuple

import torch
from torch import Tensor


class Corners(NamedTuple):
    """Where patches are, one entry each: the clip in the batch, and the top-left corner."""

    clip: Tensor
    top: Tensor
    left: Tensor


class Places(NamedTuple):
    """Where patches are in the scene: the camera, and the top-left corner in frame pixels."""

    camera: Tensor
    top: Tensor
    left: Tensor


def crop(images: Tensor, corners: Corners, size: int) -> Tensor:
    """Square patches (..., K, size, size) of images (B, K, H, W). The corners broadcast."""
    windows = images.unfold(2, size, 1).unfold(3, size, 1).permute(0, 2, 3, 1, 4, 5)
    return windows[corners.clip, corners.top, corners.left]


def starts(length: int, size: int, stride: int) -> list[int]:
    """Where sliding windows start. The last is aligned to the edge, so none of it is lost."""
    return sorted({*range(0, length - size + 1, stride), length - size})


class Tiling:
    """Splits images into patches at given corners, and averages patches back (MA-PDM Eq. 13)."""

    def __init__(self, corners: Corners, size: int, shape: tuple[int, int, int]) -> None:
        """`shape` is the images' (batch, height, width). No corner may be given twice."""
        self._corners, self._size, self._shape = corners, size, shape
        # Patches with the same offset from the grid can't overlap, so each such layer is one write.
        offsets = corners.top % size * size + corners.left % size
        self._layers = [
            (*divmod(offset, size), (offsets == offset).nonzero()[:, 0])
            for offset in offsets.unique().tolist()
        ]
        counts = self._sum(torch.ones(len(offsets), 1, size, size, device=offsets.device))
        self.covered = counts[:, 0] > 0
        self._counts = counts.clamp(min=1)

    def split(self, images: Tensor) -> Tensor:
        return crop(images, self._corners, self._size)

    def merge(self, patches: Tensor) -> Tensor:
        """The mean of the patches over each pixel, and 0 where there is none."""
        return self._sum(patches).div_(self._counts)

    def _sum(self, patches: Tensor) -> Tensor:
        size, (batch, height, width) = self._size, self._shape
        images = patches.new_zeros(batch, patches.shape[1], height, width)
        for down, right, members in self._layers:
            clip, top, left = (values[members] for values in self._corners)
            tiles = images[..., down:, right:].unfold(2, size, size).unfold(3, size, size)
            tiles.permute(0, 2, 3, 1, 4, 5)[clip, top // size, left // size] += patches[members]
        return images
