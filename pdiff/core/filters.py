"""Small image filters in the forms that CPUs run far faster than thin convolutions."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

_MOST_FOR_SHORTS = 11


def shrink(images: Tensor, factor: int) -> Tensor:
    """The mean of each square block of the last two axes, which `factor` must divide."""
    if images.dtype == torch.uint8:  # Summed as short integers, they take half the memory.
        images = images.short() if factor <= _MOST_FOR_SHORTS else images.float()
    rows = reduce(torch.add, (images[..., start::factor, :] for start in range(factor)))
    return reduce(torch.add, (rows[..., start::factor] for start in range(factor))) / factor**2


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


def _over_squares(
    combine: Callable[[Tensor, Tensor], Tensor], images: Tensor, side: int, beyond: float
) -> Tensor:
    height, width = images.shape[-2:]
    padded = functional.pad(images, ((side - 1) // 2, side // 2) * 2, value=beyond)
    rows = reduce(combine, (padded[..., top : top + height, :] for top in range(side)))
    return reduce(combine, (rows[..., left : left + width] for left in range(side)))
