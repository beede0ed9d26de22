"""Cutting frames into patches and putting them back together."""

import math
from typing import NamedTuple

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
    return _windows(images, size, stride=1)[corners.clip, corners.top, corners.left]


def starts(length: int, size: int, stride: int) -> list[int]:
    """Where sliding windows start. The last is aligned to the edge, so none of it is lost."""
    return sorted({*range(0, length - size + 1, stride), length - size})


class _Layer(NamedTuple):
    """Patches with the same offset from the grid. They can't overlap, so they take one write."""

    down: int
    right: int
    members: Tensor | slice
    tiles: tuple[Tensor, ...]
    """Each member's clip, and its row and column in the grid."""


class Tiling:
    """Splits images into patches at given corners, and averages patches back (MA-PDM Eq. 13)."""

    def __init__(self, corners: Corners, size: int, shape: tuple[int, int, int]) -> None:
        """`shape` is the images' (batch, height, width). No corner may be given twice."""
        self._corners, self._size, self._shape = corners, size, shape
        self._layers = _layers(corners, size)
        # Every patch starts and ends on a grid of this pitch, so they are counted on that grid.
        shifts = (shift for layer in self._layers for shift in (layer.down, layer.right))
        self._pitch = pitch = math.gcd(size, *shape[1:], *shifts)
        ones = corners.top.new_ones(len(corners.top), 1, size // pitch, size // pitch).float()
        self._counts = self._sum(ones, pitch).repeat_interleave(pitch, dim=3)[:, 0, :, None]

    def split(self, images: Tensor) -> Tensor:
        return crop(images, self._corners, self._size)

    def merge(self, patches: Tensor) -> Tensor:
        """The mean of the patches over each pixel, and 0 where there is none."""
        images = self._sum(patches)
        if len(self._layers) > 1:
            images.unflatten(2, (-1, self._pitch)).div_(self._counts.clamp(min=1)[:, None])
        return images

    def where_covered(self, maps: Tensor) -> Tensor:
        """Maps (B, H, W), with 0 where there is no patch."""
        return (maps.unflatten(1, (-1, self._pitch)) * self._counts.clamp(max=1)).flatten(1, 2)

    def _sum(self, patches: Tensor, shrunk_by: int = 1) -> Tensor:
        (batch, height, width), size = self._shape, self._size // shrunk_by
        images = patches.new_zeros(batch, patches.shape[1], height // shrunk_by, width // shrunk_by)
        for layer in self._layers:
            shifted = images[..., layer.down // shrunk_by :, layer.right // shrunk_by :]
            tiles = _windows(shifted, size, stride=size)
            earlier = None if layer is self._layers[0] else tiles[layer.tiles]
            given = patches[layer.members]
            tiles[layer.tiles] = given if earlier is None else earlier.add_(given)
        return images


def _layers(corners: Corners, size: int) -> list[_Layer]:
    offsets = corners.top % size * size + corners.left % size
    distinct, layers = offsets.unique().tolist(), []
    for offset in distinct:
        members = (offsets == offset).nonzero()[:, 0] if len(distinct) > 1 else slice(None)
        clip, top, left = (values[members] for values in corners)
        down, right = divmod(offset, size)
        layers.append(_Layer(down, right, members, (clip, top // size, left // size)))
    return layers


def _windows(images: Tensor, size: int, stride: int) -> Tensor:
    """A view (B, rows, columns, K, size, size)."""
    return images.unfold(2, size, stride).unfold(3, size, stride).permute(0, 2, 3, 1, 4, 5)
