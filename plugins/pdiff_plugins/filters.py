"""Small image filters as sums of slices, which CPUs run far faster than thin convolutions."""

from torch import Tensor
from torch.nn import functional


def halve(images: Tensor) -> Tensor:
    """The mean of each 2×2 block of the last two axes, whose lengths must be even."""
    rows = images[..., 0::2, :] + images[..., 1::2, :]
    return (rows[..., 0::2] + rows[..., 1::2]).mul_(0.25)


def shrink(images: Tensor, factor: int) -> Tensor:
    """The mean of each block, whose side is a power of two."""
    return images if factor == 1 else shrink(halve(images), factor // 2)


def blur(images: Tensor) -> Tensor:
    """A 3×3 binomial blur of (N, C, H, W)."""
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    rows = (padded[..., :-2, :] + padded[..., 2:, :]).add_(padded[..., 1:-1, :], alpha=2)
    return (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2).div_(16)
