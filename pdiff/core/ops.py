"""Tensor operations: cutting and merging patches, and small image filters.

The filters are written in the forms that CPUs run far faster than thin convolutions.
"""

import math
from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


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
    windows = _windows(images, size, stride=1)
    if images.is_cpu and not images.requires_grad and images.dtype != torch.bfloat16:
        # NumPy copies a row at a time, where torch looks up each pixel.
        return torch.from_numpy(windows.numpy()[tuple(values.numpy() for values in corners)])
    return windows[corners.clip, corners.top, corners.left]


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
        self._corners, self.size, self._shape = corners, size, shape
        self._layers = _layers(corners, size)

    @cached_property
    def _pitch(self) -> int:
        """Every patch starts and ends on a grid of this pitch, so they are counted on that grid."""
        shifts = (shift for layer in self._layers for shift in (layer.down, layer.right))
        return math.gcd(self.size, *self._shape[1:], *shifts)

    @cached_property
    def _counts(self) -> Tensor:
        top, side = self._corners.top, self.size // self._pitch
        ones = torch.ones(len(top), 1, side, side, device=top.device)
        return self._sum(ones, self._pitch).repeat_interleave(self._pitch, dim=3)[:, 0, :, None]

    def split(self, images: Tensor) -> Tensor:
        return crop(images, self._corners, self.size)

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
        (batch, height, width), size = self._shape, self.size // shrunk_by
        images = patches.new_zeros(batch, patches.shape[1], height // shrunk_by, width // shrunk_by)
        for layer in self._layers:
            shifted = images[..., layer.down // shrunk_by :, layer.right // shrunk_by :]
            tiles = _windows(shifted, size, stride=size)
            earlier = None if layer is self._layers[0] else tiles[layer.tiles]
            given = patches[layer.members]
            tiles[layer.tiles] = given if earlier is None else earlier.add_(given)
        return images


def _layers(corners: Corners, size: int) -> list[_Layer]:
    if size == 1:
        return [_Layer(0, 0, slice(None), corners)]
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


_MOST_FOR_SHORTS = 11


def to_float(pixels: Tensor) -> Tensor:
    """Values from 0 to 255 as floats in [-1, 1]."""
    return pixels.to(torch.float32, copy=True).div_(127.5).sub_(1)


def to_grey(images: Tensor) -> Tensor:
    """The brightness of images (..., C, H, W), as one channel of floats."""
    if images.shape[-3] == 1:
        return images if images.is_floating_point() else images.float()
    red, green, blue = images.split(1, dim=-3)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def shrink(images: Tensor, factor: int) -> Tensor:
    """The mean of each square block of the last two axes, which `factor` must divide."""
    if images.dtype == torch.uint8:  # Summed as short integers, they take half the memory.
        images = images.short() if factor <= _MOST_FOR_SHORTS else images.float()
    rows = reduce(torch.add, images.unflatten(-2, (-1, factor)).unbind(-2))
    return reduce(torch.add, rows.unflatten(-1, (-1, factor)).unbind(-1)) / factor**2


def enlarge(images: Tensor, height: int, width: int) -> Tensor:
    """Bilinear interpolation of the last two axes, as two matrix products."""
    with torch.autocast(images.device.type, enabled=False):
        return _lerps(images, -2, height).T @ (images @ _lerps(images, -1, width))


def _lerps(images: Tensor, axis: int, length: int) -> Tensor:
    ones = torch.eye(images.shape[axis], dtype=images.dtype, device=images.device)
    return functional.interpolate(ones[None], length, mode="linear")[0]


def blur(images: Tensor) -> Tensor:
    """A 3×3 binomial blur of (N, C, H, W)."""
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    rows = (padded[..., :-2, :] + padded[..., 2:, :]).add_(padded[..., 1:-1, :], alpha=2)
    return (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2).div_(16)


def box_mean(images: Tensor, side: int) -> Tensor:
    """The mean of the square round each pixel, with zeros beyond the edges."""
    return _over_squares(torch.add, images, side, 0) / side**2


def dilate(images: Tensor, side: int) -> Tensor:
    """The greatest value of the square round each pixel."""
    return _over_squares(torch.maximum, images, side, -torch.inf)


def to_grid(maps: Tensor, grid: tuple[int, int], watched: Tensor | None = None) -> Tensor:
    """Maps (B, h, w) on another grid, by averaging or repeating, with 0 where not `watched`."""
    maps = maps[:, None].float()
    cells = _regridded(maps, grid)
    if watched is not None:
        # A coarse cell that holds any ignored pixel is ignored whole.
        coarsest = min((maps.shape[2], maps.shape[3]), grid)
        cells = cells * _regridded((_regridded(1 - watched, coarsest) == 0).float(), grid)
    return cells[:, 0]


def _regridded(images: Tensor, grid: tuple[int, int]) -> Tensor:
    if images.shape[2:] == grid:
        return images
    factor = images.shape[2] // grid[0]
    if images.shape[2] <= grid[0]:
        return functional.interpolate(images, grid)
    if images.shape[2:] == (grid[0] * factor, grid[1] * factor):
        return shrink(images, factor)
    return functional.adaptive_avg_pool2d(images, grid)


def _over_squares(
    combine: Callable[[Tensor, Tensor], Tensor], images: Tensor, side: int, beyond: float
) -> Tensor:
    padded = functional.pad(images, ((side - 1) // 2, side // 2) * 2, value=beyond)
    rows = reduce(combine, padded.unfold(-2, side, 1).unbind(-1))
    return reduce(combine, rows.unfold(-1, side, 1).unbind(-1))


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    """What nested dictionaries and tuples hold, under names such as `guidance.0.channels`."""
    if not isinstance(value, dict | tuple | list):
        return {name: value}
    keys = value if isinstance(value, dict) else getattr(value, "_fields", range(len(value)))
    items = value.values() if isinstance(value, dict) else value
    found: dict[str, Any] = {}
    for key, item in zip(keys, items, strict=True):
        found |= leaves(item, f"{name}.{key}" if name else str(key))
    return found
